//! SQL over the replica: DataFusion behind Arrow Flight SQL.
//!
//! ```text
//! flight ─ text ─▶ sql ─ query ─▶ engine ─▶ plan ─▶ table ─ gated views ─▶ scan, fuse, stage
//!                   └─ anything else ─▶ the session, or the Writer
//! ```
//!
//! Rows are reached only through the learner's snapshot, one for each query.

mod admin;
mod engine;
mod error;
pub mod flight;
mod fuse;
mod listing;
mod moment;
mod mysql;
mod partitions;
mod plan;
mod read;
pub mod rows;
mod scan;
mod session;
mod sql;
mod stage;
mod system;
mod table;
#[cfg(test)]
mod tests;
mod view;
mod writer;
mod zone;

pub use engine::{Engine, Options};
pub use error::{Error, ErrorKind};
pub use session::{InvalidValues, ReadEngine, Session, Settings};
pub use system::{Queries, QueryReport, QueryState, QueryStatus, QueryTotals};
pub use writer::{Write, Writer};
pub use zone::TimeZone;
