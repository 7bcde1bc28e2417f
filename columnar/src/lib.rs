//! Versioned columnar tables that pay for MVCC when writing, not when scanning.
//!
//! ```text
//! table ── segments, by key range ── layers, oldest first ── run ── packs ── columns
//!                                    (stable, then deltas)   marks
//! ```
//!
//! A version of a row is visible in `[begin_ts, end_ts)`. A *run* is an immutable, sorted list of
//! versions, in memory or in a Parquet file, and knows the `end_ts` of those superseded within it.
//! The others get theirs from *marks*, by position, when a later run arrives. So a scan can judge
//! every *pack* of a run alone.
//!
//! Writers only append to a table's log, which readers and [`Cut`]s work off. [`Store`] is the way
//! in, and [`scan`] the way out. `docs/storage.md` describes the files.

mod cache;
mod compact;
mod context;
mod cut;
mod error;
mod files;
mod key;
mod manifest;
mod marks;
mod merge;
mod range;
mod run;
pub mod scan;
mod search;
mod segment;
mod stats;
mod store;
mod table;
mod value;
mod versions;

pub use context::Config;
pub use cut::{Cut, ManifestChange};
pub use error::{Error, Result};
pub use files::owned::{Directory, Extent, NewFile, OwnedFile};
pub use files::{DiskFiles, FileWriter, Files, MemoryFiles};
pub use range::HandleRange;
pub use run::writer::{Staged, Stager};
pub use scan::View;
pub use store::{Store, TableId, TableStats};
pub use value::{Comparison, FloatKey, Value};
pub use versions::{Column, ColumnId, Versions};
