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

/// The start of one of TiKV's messages, which may be logged. TiKV quotes keys in hex, or among the fields of
/// an error, and they are the user's data.
pub(crate) fn before_keys(message: &str) -> String {
    /// A timestamp has fewer digits, and a row's key has more.
    const KEY_DIGITS: usize = 20;
    let is_key = |word: &str| word.split(|c: char| !c.is_ascii_hexdigit()).any(|run| run.len() >= KEY_DIGITS);
    let start = message.split(['{', '[']).next().unwrap_or_default();
    Vec::from_iter(start.split_whitespace().map(|word| if is_key(word) { "?" } else { word })).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_left_out_of_tikvs_messages() {
        let key = "7480000000000000FF075F728000000000FF0000010000000000FA";
        let outside = format!("key {key} is not in region key range [{key}, {key}) for region 4");
        assert_eq!(before_keys(&outside), "key ? is not in region key range");
        let fields = "Error(Mvcc(TxnLockNotFound { start_ts: TimeStamp(5), key: [116, 128] }))";
        assert_eq!(before_keys(fields), "Error(Mvcc(TxnLockNotFound");
        assert_eq!(before_keys("peer is not leader for region 4"), "peer is not leader for region 4");
    }
}
