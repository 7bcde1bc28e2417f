//! Failures, by what the caller can do about them.

/// Why a call to the cluster failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// It may work later: a server is down, a leader moved or a lock is held.
    #[error("{0}")]
    Unavailable(String),
    /// The cluster understood and said no. Asking again will not help.
    #[error("{0}")]
    Refused(String),
    /// This store has left the cluster for good, or is on its way out.
    #[error(
        "this replica was detached from the cluster; to attach again, start with an empty data directory"
    )]
    StoreRemoved,
}

/// The result of a call to the cluster.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// A failed call to `server`, with the innermost cause, which is the one that says what happened.
    pub(crate) fn unreachable(server: impl std::fmt::Display, error: &dyn std::error::Error) -> Self {
        let mut cause = error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        Self::Unavailable(format!("{server} did not answer: {cause}"))
    }
}
