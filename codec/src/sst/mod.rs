//! RocksDB's block-based SST files, as TiKV sends the write and default CFs of a snapshot.
//!
//! ```text
//! data blocks | index block | properties block | metaindex block | footer
//! ```
//!
//! The footer locates the index, which locates the data blocks. Each block is followed by its compression
//! type and a checksum. We only ever read a file from start to end, so filters and index keys go unused.
//!
//! Keys go in and come out **without** the `z` that they have in the file. A CF with no entries has no file.

mod block;
mod frame;
mod reader;
mod writer;

pub use reader::Reader;
pub use writer::Writer;

/// What follows every key: the entry's type, a put, then the seven bytes of its sequence number.
const KEY_TRAILER: [u8; 8] = [1, 0, 0, 0, 0, 0, 0, 0];

const PROPERTIES_BLOCK: &[u8] = b"rocksdb.properties";
const ENTRY_COUNT_PROPERTY: &[u8] = b"rocksdb.num.entries";
