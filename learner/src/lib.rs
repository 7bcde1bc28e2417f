//! The replica as a member of a TiKV cluster: a Raft learner that keeps chosen tables in columnar form.
//!
//! ```text
//! Raft messages ─▶ machine ─ committed rows ─▶ columnar store
//! snapshots ─▶ staging ─▶ ┘ └─ gate ─▶ Snapshot::view
//! ```
//!
//! [`Replica`] is the whole of it, running. It hands out one thing, a [`Snapshot`], whose views have passed
//! the gate. The [`machine`], [`snapshot`] and [`disk`] modules are public so that tests can drive the same
//! region logic from a recording or a simulation, with no network.

pub mod disk;
mod error;
pub mod machine;
mod node;
mod rows;
mod schema;
pub mod snapshot;

pub use error::{Error, ReadError, Rejected, Result};
pub use machine::CopyLimit;
pub use node::{
    Config, DiskLimits, Part, Replica, Retention, Snapshot, TablePreview, Usage, preview, status,
};
pub use rows::Layouts;
pub use schema::{Catalog, Table, TableFilter};
pub use tideline_cluster::rules::ReplicaSet;
