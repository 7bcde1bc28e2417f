//! One region's readable window, `oldest ..= safe_ts`.
//!
//! Safe-ts rises in two ways. The leader *promises* that the log up to some index holds every commit up
//! to some timestamp. Or a ReadIndex round *confirms* a timestamp: every transaction that can commit at or
//! below it is then applied here or holds a lock here, and safe-ts follows as those locks go.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{LockBounds, LogIndex, Timestamp};

/// Promises kept for a region that lags. Past this, the newest replaces the one before it.
const MAX_WAITING_PROMISES: usize = 128;

/// The readable window of one region, valid for the rows and locks at its applied index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReadProgress {
    oldest: Timestamp,
    safe_ts: Timestamp,
    confirmed_ts: Timestamp,
    /// Where the range last grew, or may have. An earlier promise speaks of less than the region.
    range_since: LogIndex,
    #[serde(skip)]
    promises: VecDeque<(LogIndex, Timestamp)>,
}

impl ReadProgress {
    /// The window of a region just replaced by a snapshot, which lacks history below `gc_safe_point`.
    pub fn after_snapshot(index: LogIndex, gc_safe_point: Timestamp) -> Self {
        Self { oldest: gc_safe_point, range_since: index, ..Self::default() }
    }

    /// The window of a region just split off this one. Promises name the parent's log, so they stay.
    pub fn for_child(&self) -> Self {
        Self { range_since: LogIndex::default(), promises: VecDeque::new(), ..*self }
    }

    /// Takes in the source of the merge committed at `index`. The window can shrink at both ends.
    pub fn absorb(&mut self, source: &Self, index: LogIndex) {
        self.oldest = self.oldest.max(source.oldest);
        self.safe_ts = self.safe_ts.min(source.safe_ts);
        self.confirmed_ts = self.confirmed_ts.min(source.confirmed_ts);
        self.range_since = index;
        self.promises.retain(|(promised, _)| *promised >= index);
    }

    /// The lowest timestamp that the region's snapshots held all versions for.
    pub fn oldest(&self) -> Timestamp {
        self.oldest
    }

    /// The highest readable timestamp.
    pub fn safe_ts(&self) -> Timestamp {
        self.safe_ts
    }

    /// Up to here, only open locks stand between safe-ts and a read.
    pub fn confirmed_ts(&self) -> Timestamp {
        self.confirmed_ts.max(self.safe_ts)
    }

    /// Notes a leader's `read_state` from CheckLeader. It takes effect in [`Self::advance`].
    ///
    /// An idle leader repeats the index of its last write, which can lie before our snapshot for good.
    /// Such a promise counts only if the caller knows that it was made for the `same_range`.
    pub fn promise(&mut self, index: LogIndex, safe_ts: Timestamp, same_range: bool) {
        let newest_ts = self.promises.back().map_or(self.safe_ts, |(_, ts)| *ts);
        let covers_region = same_range || index >= self.range_since;
        if index == LogIndex::default() || !covers_region || safe_ts <= newest_ts {
            return;
        }
        if self.promises.len() == MAX_WAITING_PROMISES {
            self.promises.pop_back();
        }
        self.promises.push_back((index, safe_ts));
    }

    /// Notes a ReadIndex round at `read_ts` whose index is applied, over an unchanged range.
    pub fn confirm(&mut self, read_ts: Timestamp) {
        self.confirmed_ts = self.confirmed_ts.max(read_ts);
    }

    /// Raises safe-ts as far as `applied` and the locks at that index allow. It never falls: a prewrite
    /// that comes after a confirmation commits above it, however old its `start_ts`.
    pub fn advance(&mut self, applied: LogIndex, locks: &LockBounds) {
        while let Some((_, safe_ts)) = self.promises.pop_front_if(|(index, _)| *index <= applied) {
            self.safe_ts = self.safe_ts.max(safe_ts);
        }
        if self.confirmed_ts > self.safe_ts {
            self.safe_ts = self.safe_ts.max(locks.clear_up_to(self.confirmed_ts));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advanced(progress: &mut ReadProgress, applied: u64) -> u64 {
        progress.advance(LogIndex(applied), &LockBounds::default());
        progress.safe_ts().0
    }

    #[test]
    fn a_promise_waits_for_its_index() {
        let mut progress = ReadProgress::default();
        progress.promise(LogIndex(0), Timestamp(99), false);
        progress.promise(LogIndex(7), Timestamp(10), false);
        progress.promise(LogIndex(9), Timestamp(20), false);
        assert_eq!([6, 8, 9].map(|applied| advanced(&mut progress, applied)), [0, 10, 20]);
    }

    #[test]
    fn a_full_queue_keeps_its_first_promises_and_the_newest() {
        let mut progress = ReadProgress::default();
        (1..=1000).for_each(|n| progress.promise(LogIndex(n), Timestamp(n), false));
        assert_eq!([1, 999, 1000].map(|applied| advanced(&mut progress, applied)), [1, 127, 1000]);
    }

    #[test]
    fn a_confirmation_is_held_back_by_locks_but_not_by_a_late_prewrite() {
        let (mut progress, mut locks) = (ReadProgress::default(), LockBounds::default());
        locks.lock(Timestamp(40), Timestamp::ZERO);
        progress.confirm(Timestamp(50));
        progress.advance(LogIndex(1), &locks);
        assert_eq!(progress.safe_ts(), Timestamp(39));
        locks.lock(Timestamp(5), Timestamp::ZERO);
        progress.advance(LogIndex(2), &locks);
        assert_eq!(progress.safe_ts(), Timestamp(39));
        assert_eq!(advanced(&mut progress, 3), 50);
    }

    #[test]
    fn a_merge_takes_the_narrower_window_and_voids_earlier_promises() {
        let mut source = ReadProgress::after_snapshot(LogIndex(5), Timestamp(8));
        source.confirm(Timestamp(10));
        advanced(&mut source, 5);
        let mut target = ReadProgress::default();
        target.confirm(Timestamp(30));
        advanced(&mut target, 5);
        target.absorb(&source, LogIndex(20));
        target.promise(LogIndex(19), Timestamp(40), false);
        assert_eq!((target.oldest().0, advanced(&mut target, 20)), (8, 10));
        target.promise(LogIndex(19), Timestamp(40), true);
        assert_eq!(advanced(&mut target, 20), 40);
    }

    #[test]
    fn a_child_inherits_the_window_but_no_promise() {
        let mut parent = ReadProgress::default();
        parent.promise(LogIndex(3), Timestamp(10), false);
        advanced(&mut parent, 3);
        parent.promise(LogIndex(5), Timestamp(20), false);
        assert_eq!(advanced(&mut parent.for_child(), 5), 10);
    }
}
