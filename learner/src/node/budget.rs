//! How a replica shares out its memory. Each user has a bounded share, and the cache gets the rest.

use tideline_columnar::Config;

/// A larger delta makes fewer files, but a longer replay.
const MAX_DELTA_BYTES: usize = 128 << 20;
const MAX_QUEUE_BYTES: usize = 64 << 20;
const MIN_PACK_BYTES: usize = 256 << 10;

pub(super) struct Budget {
    /// The machine holds up to three times as much.
    pub(super) delta_bytes: usize,
    /// Raft messages that are not in the log yet. Each is copied twice on its way there.
    pub(super) queue_bytes: usize,
    /// How many snapshots are decoded at once.
    pub(super) stagings: usize,
    pub(super) columnar: Config,
}

impl Budget {
    pub(super) fn new(memory_bytes: usize, threads: usize) -> Self {
        let delta_bytes = (memory_bytes / 8).min(MAX_DELTA_BYTES);
        let queue_bytes = (memory_bytes / 32).min(MAX_QUEUE_BYTES);
        let pack_bytes = (memory_bytes / 128).clamp(MIN_PACK_BYTES, Config::default().pack_bytes);
        let staging_bytes = Config::STAGING_PACKS * pack_bytes;
        let stagings = (memory_bytes / 10 / staging_bytes).min(threads).max(1);
        let shares = 3 * delta_bytes
            + 3 * queue_bytes
            + stagings * staging_bytes
            + Config::COMPACTION_PACKS * pack_bytes;
        let cache_bytes = memory_bytes.saturating_sub(shares);
        Self {
            delta_bytes,
            queue_bytes,
            stagings,
            columnar: Config { pack_bytes, cache_bytes, ..Config::default() },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_a_fifth_of_a_small_budget_and_most_of_a_large_one() {
        for threads in [1, 2, 64] {
            let percent = |bytes: usize| Budget::new(bytes, threads).columnar.cache_bytes * 100 / bytes;
            assert!(percent(32 << 20) >= 20 && percent(256 << 20) >= 20 && percent(16 << 30) >= 80);
        }
    }
}
