//! Failures of a replica, of one read and of one message, each by what the caller can do next.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tideline_safets::{RegionId, Timestamp};

/// Why a replica could not start, or has stopped.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// PD or TiKV could not be reached, or said no.
    #[error(transparent)]
    Cluster(#[from] tideline_cluster::Error),
    /// The local disk failed.
    #[error("local storage failed: {0}")]
    Storage(Arc<dyn std::error::Error + Send + Sync>),
    /// A store's own files fail their checks. What it held can be copied again.
    #[error("local storage is damaged: {0}")]
    Damaged(String),
    /// A write found no room. It can be made again.
    #[error("the disk is full")]
    DiskFull,
    /// The data directory cannot be used as it is. Nothing in it was changed.
    #[error("cannot use the data directory {}: {reason}", dir.display())]
    Directory {
        /// The directory.
        dir: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The configuration or the cluster is one that the replica does not work with.
    #[error("{0}")]
    Unsupported(String),
    /// One of the replica's own tasks failed.
    #[error("{0} stopped unexpectedly; this is a bug")]
    Crashed(&'static str),
}

/// The result of starting or running a replica.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Wraps a failure of local storage.
    pub fn storage(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        let cause = match error.downcast_ref() {
            Some(tideline_columnar::Error::Io { cause, .. }) => Some(cause.as_ref()),
            _ => error.downcast_ref::<io::Error>(),
        };
        match cause.map(io::Error::kind) {
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Self::DiskFull,
            _ => Self::Storage(error.into()),
        }
    }
}

/// Why a read got no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    /// The table was defined otherwise at the read's timestamp. Plan again with the snapshot's catalog.
    #[error("the table's definition changed while the query was planned")]
    SchemaChanged,
    /// The replica was not told to keep this table.
    #[error("table {0} is not replicated; add it to --tables")]
    NotReplicated(String),
    /// The replica did not catch up in time. A later read may work.
    #[error("cannot read at timestamp {read_ts} by the deadline: {reason}")]
    Timeout {
        /// The read's timestamp.
        read_ts: Timestamp,
        /// Which region held it up, and how.
        reason: String,
    },
    /// The versions that the read needs are gone.
    #[error("timestamp {} is too old: region {region} can be read from {} to now", dated(*read_ts), dated(*oldest))]
    TooOld {
        /// The read's timestamp.
        read_ts: Timestamp,
        /// The region.
        region: RegionId,
        /// Its lowest readable timestamp.
        oldest: Timestamp,
    },
    /// The timestamp is in the future, or older than the history that is kept.
    #[error(
        "timestamp {} is {}: the readable range is {} to {}",
        dated(*read_ts), if read_ts > now { "in the future" } else { "too old" }, dated(*oldest), dated(*now)
    )]
    OutsideWindow {
        /// The read's timestamp.
        read_ts: Timestamp,
        /// The lowest readable timestamp. A region that was copied since has a higher one.
        oldest: Timestamp,
        /// The highest.
        now: Timestamp,
    },
    /// The row store no longer has the versions that the read needs.
    #[error("timestamp {} is too old: the row store can be read from {} to now", dated(*read_ts), dated(*oldest))]
    Collected {
        /// The read's timestamp.
        read_ts: Timestamp,
        /// The cluster's GC safe point.
        oldest: Timestamp,
    },
    /// The reader held its snapshot for too long, and has lost it.
    #[error(
        "the snapshot at timestamp {read_ts} was held for over {after:?} (--max-pin-age), and has expired"
    )]
    Expired {
        /// The read's timestamp.
        read_ts: Timestamp,
        /// The longest that a snapshot may be held.
        after: Duration,
    },
    /// The table holds something that the replica cannot decode.
    #[error("the table has stopped serving: {0}")]
    Stopped(String),
    /// PD or TiKV could not be reached, or the replica is shutting down.
    #[error("{0}")]
    Unavailable(String),
}

/// A timestamp with the time that it stands for.
fn dated(timestamp: Timestamp) -> String {
    format!("{timestamp} ({})", chrono::DateTime::UNIX_EPOCH + timestamp.physical())
}

impl From<tideline_cluster::Error> for ReadError {
    fn from(error: tideline_cluster::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// A message or snapshot that was not taken. Nothing of it was applied.
#[derive(Clone, Debug, thiserror::Error)]
#[error("region {region}: {cause}")]
pub struct Rejected {
    /// The region that it was for.
    pub region: RegionId,
    /// What was wrong with it.
    pub cause: String,
}

impl Rejected {
    pub(crate) fn new(region: RegionId, cause: impl ToString) -> Self {
        Self { region, cause: cause.to_string() }
    }
}
