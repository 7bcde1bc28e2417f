//! The bytes of TiKV and TiDB, read and written with no network and no clock.
//!
//! A row reaches us wrapped three times. TiDB makes a record [`key`] and a [`row`] value under some
//! [`schema`]. TiKV encodes the key, appends a timestamp and wraps the value in an [`mvcc`] record. Raft
//! then carries both in a log entry or in the files of a snapshot.
//!
//! Every parser treats its input as hostile: it returns an error, never panics, and allocates only in
//! proportion to bytes that are really there.

pub mod collation;
pub mod datum;
mod decimal;
mod error;
pub mod json;
pub mod key;
pub mod mvcc;
pub mod read_index;
pub mod region;
pub mod row;
pub mod schema;
pub mod snapshot;
pub mod sst;
pub mod time;
mod wire;

pub use error::{Error, Result};
