//! How early each open transaction of a region could still commit.
//!
//! A transaction commits all its keys at one timestamp, which is at or above the `min_commit_ts` of each
//! of its locks. So one bound per transaction is enough, however many keys it holds: locks with
//! `start_ts` 10 and `min_commit_ts` 11 and 15 leave reads up to 14 alone.

use std::collections::BTreeMap;

use crate::Timestamp;

/// The open transactions of one region, by `start_ts`. Only put and delete locks belong here.
#[derive(Clone, Debug, Default)]
pub struct LockBounds {
    open: BTreeMap<Timestamp, Bound>,
}

#[derive(Clone, Copy, Debug)]
struct Bound {
    locks: usize,
    earliest_commit_ts: Timestamp,
}

impl LockBounds {
    /// Counts one more lock of a transaction.
    pub fn lock(&mut self, start_ts: Timestamp, min_commit_ts: Timestamp) {
        self.open.entry(start_ts).or_insert(Bound { locks: 0, earliest_commit_ts: start_ts }).locks += 1;
        self.raise(start_ts, min_commit_ts);
    }

    /// Counts one lock fewer. Returns whether that was the transaction's last.
    pub fn unlock(&mut self, start_ts: Timestamp) -> bool {
        let Some(bound) = self.open.get_mut(&start_ts) else { return false };
        bound.locks -= 1;
        bound.locks == 0 && self.open.remove(&start_ts).is_some()
    }

    /// Notes that a transaction cannot commit below `earliest_commit_ts`, as its primary lock told us.
    pub fn raise(&mut self, start_ts: Timestamp, earliest_commit_ts: Timestamp) {
        if let Some(bound) = self.open.get_mut(&start_ts) {
            bound.earliest_commit_ts = bound.earliest_commit_ts.max(earliest_commit_ts);
        }
    }

    /// Each transaction's `start_ts`, its earliest commit and its number of locks, oldest first.
    pub fn open(&self) -> impl Iterator<Item = (Timestamp, Timestamp, usize)> + '_ {
        self.open.iter().map(|(start_ts, bound)| (*start_ts, bound.earliest_commit_ts, bound.locks))
    }

    /// The transactions that could still commit at or below `read_ts`, oldest first.
    pub fn blockers(&self, read_ts: Timestamp) -> impl Iterator<Item = Timestamp> + '_ {
        let started = self.open.range(..=read_ts);
        started.filter(move |(_, bound)| bound.earliest_commit_ts <= read_ts).map(|(start_ts, _)| *start_ts)
    }

    /// The highest timestamp up to `limit` that no open transaction can commit at or below.
    pub fn clear_up_to(&self, limit: Timestamp) -> Timestamp {
        let bounds = self.open.range(..=limit).map(|(_, bound)| bound.earliest_commit_ts.previous());
        bounds.fold(limit, Timestamp::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_blocks_from_the_later_of_its_two_timestamps() {
        let mut locks = LockBounds::default();
        locks.lock(Timestamp(10), Timestamp::ZERO);
        assert_eq!(locks.clear_up_to(Timestamp(20)), Timestamp(9));
        locks.lock(Timestamp(10), Timestamp(15));
        assert_eq!(locks.clear_up_to(Timestamp(20)), Timestamp(14));
        assert_eq!(locks.blockers(Timestamp(14)).count(), 0);
        assert_eq!(locks.blockers(Timestamp(15)).collect::<Vec<_>>(), [Timestamp(10)]);
    }

    #[test]
    fn a_transaction_blocks_until_its_last_lock_goes_or_it_is_pushed() {
        let mut locks = LockBounds::default();
        locks.lock(Timestamp(10), Timestamp(11));
        locks.lock(Timestamp(10), Timestamp(11));
        assert!(!locks.unlock(Timestamp(10)));
        assert_eq!(locks.clear_up_to(Timestamp(30)), Timestamp(10));
        locks.raise(Timestamp(10), Timestamp(21));
        assert_eq!(locks.clear_up_to(Timestamp(30)), Timestamp(20));
        assert!(locks.unlock(Timestamp(10)));
        assert_eq!(locks.clear_up_to(Timestamp(30)), Timestamp(30));
    }
}
