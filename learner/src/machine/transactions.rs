//! What a region holds besides committed versions: locks, the long values written with them, and committed
//! rows that wait for their schema. Only row keys are tracked, and all keys here are encoded.
//!
//! What is known of each transaction stays in memory. Its keys and values [spill](super::spill), so an
//! error here is a file that cannot be read, and the region then needs a snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use tideline_cluster::{Blocker, Fate};
use tideline_codec::key;
use tideline_codec::mvcc::{LockKind, LockRecord};
use tideline_columnar::Result;
use tideline_safets::{LockBounds, Timestamp};

use super::pace::Pace;
use super::spill::{NamedFiles, Restorer, SavedMap, SpillMap, Spills};
use crate::rows::KeyRange;

/// Most locks in a reader's way are gone within a millisecond or two, with no help from us.
const ASK_AFTER: Duration = Duration::from_millis(2);
const ASK_AT_LEAST_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Transactions {
    /// The `start_ts` of each locked key.
    locks: SpillMap,
    holders: BTreeMap<Timestamp, Holder>,
    bounds: LockBounds,
    /// By key and `start_ts`. A commit does not repeat a long value.
    values: SpillMap,
    pub(super) raw_rows: Vec<RawRow>,
}

/// What a transaction's locks say of it.
#[derive(Clone, PartialEq, prost::Message)]
struct Terms {
    #[prost(uint64, tag = 1)]
    start_ts: u64,
    #[prost(uint64, tag = 2)]
    min_commit_ts: u64,
    #[prost(bytes = "vec", tag = 3)]
    primary: Vec<u8>,
    #[prost(uint64, tag = 4)]
    ttl_ms: u64,
}

/// A transaction with locks here, and when to ask after it.
struct Holder {
    terms: Terms,
    some_key: Vec<u8>,
    pace: Pace,
    is_being_asked: bool,
}

/// A committed version as TiKV wrote it.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct RawRow {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(uint64, tag = 2)]
    pub(super) commit_ts: u64,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub(super) row: Option<Bytes>,
}

/// The form in which transactions are checkpointed.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Saved {
    #[prost(message, repeated, tag = 1)]
    holders: Vec<Terms>,
    #[prost(message, required, tag = 2)]
    locks: SavedMap,
    #[prost(message, required, tag = 3)]
    values: SavedMap,
    #[prost(message, repeated, tag = 4)]
    raw_rows: Vec<RawRow>,
}

fn start_ts_in(mut lock: &[u8]) -> Timestamp {
    Timestamp(lock.get_u64())
}

fn versioned(key: &[u8], start_ts: Timestamp) -> Vec<u8> {
    let mut versioned_key = key.to_vec();
    key::append_ts(&mut versioned_key, start_ts.0);
    versioned_key
}

impl Transactions {
    pub(super) fn is_empty(&self) -> bool {
        self.locks.is_empty() && self.values.is_empty() && self.raw_rows.is_empty()
    }

    pub(super) fn bounds(&self) -> &LockBounds {
        &self.bounds
    }

    /// The primary key of an open transaction, and the time to live in its locks.
    pub(super) fn terms(&self, start_ts: Timestamp) -> Option<(&[u8], Duration)> {
        let Terms { primary, ttl_ms, .. } = &self.holders.get(&start_ts)?.terms;
        Some((primary, Duration::from_millis(*ttl_ms)))
    }

    /// Takes a record of the lock CF. Only one that can become a version is kept.
    pub(crate) fn put_lock(&mut self, key: &[u8], record: LockRecord) -> Result<()> {
        let lock = match record {
            LockRecord::Exclusive(lock) if matches!(lock.kind, LockKind::Put | LockKind::Delete) => lock,
            LockRecord::Exclusive(_) | LockRecord::Shared { .. } => return self.unlock(key),
        };
        let (start_ts, min_commit_ts, ttl_ms) = (lock.start_ts, lock.min_commit_ts, lock.ttl_ms);
        let terms = || Terms { start_ts, min_commit_ts, ttl_ms, primary: lock.primary.to_vec() };
        let terms = self.count_lock(Timestamp(start_ts), key, terms);
        (terms.ttl_ms, terms.min_commit_ts) =
            (terms.ttl_ms.max(ttl_ms), terms.min_commit_ts.max(min_commit_ts));
        self.bounds.raise(Timestamp(start_ts), Timestamp(min_commit_ts));
        if let Some(replaced) = self.locks.insert(key, &start_ts.to_be_bytes()) {
            self.release(start_ts_in(&replaced));
        }
        Ok(())
    }

    fn count_lock(&mut self, start_ts: Timestamp, key: &[u8], terms: impl FnOnce() -> Terms) -> &mut Terms {
        let holder = self.holders.entry(start_ts).or_insert_with(|| Holder {
            terms: terms(),
            some_key: key.to_vec(),
            pace: Pace::new(ASK_AFTER, ASK_AT_LEAST_EVERY),
            is_being_asked: false,
        });
        self.bounds.lock(start_ts, Timestamp(holder.terms.min_commit_ts));
        &mut holder.terms
    }

    /// Removes a key's lock, if we hold one: pessimistic locks often never reach the log.
    pub(super) fn unlock(&mut self, key: &[u8]) -> Result<()> {
        let mut held = Vec::new();
        self.locks.remove(key, |lock| held.push(start_ts_in(&lock)))?;
        for start_ts in held {
            self.release(start_ts);
            // A pipelined flush can leave a long value behind that no commit or rollback names.
            self.take_value(key, start_ts)?;
        }
        Ok(())
    }

    fn release(&mut self, start_ts: Timestamp) {
        if self.bounds.unlock(start_ts) {
            self.holders.remove(&start_ts);
        }
    }

    /// Takes a value from a snapshot, if its transaction still holds the key.
    pub(crate) fn put_value_if_locked(
        &mut self,
        key: &[u8],
        start_ts: Timestamp,
        value: &[u8],
    ) -> Result<()> {
        if self.holders.contains_key(&start_ts)
            && self.locks.get(key)?.is_some_and(|lock| start_ts_in(&lock) == start_ts)
        {
            self.put_value(&versioned(key, start_ts), value);
        }
        Ok(())
    }

    pub(super) fn put_value(&mut self, versioned_key: &[u8], value: &[u8]) {
        self.values.insert(versioned_key, value);
    }

    pub(super) fn delete_value(&mut self, versioned_key: &[u8]) -> Result<()> {
        self.values.remove(versioned_key, drop)
    }

    pub(super) fn take_value(&mut self, key: &[u8], start_ts: Timestamp) -> Result<Option<Bytes>> {
        let mut newest = None;
        if !self.values.is_empty() {
            self.values.remove(&versioned(key, start_ts), |value| newest = newest.take().or(Some(value)))?;
        }
        Ok(newest)
    }

    /// Their values go too, as nothing can commit them.
    pub(super) fn delete_locks(&mut self, range: &KeyRange) -> Result<()> {
        self.delete_values(range)?;
        self.locks.extract(range)?.for_each(|_, lock| self.release(start_ts_in(lock)))
    }

    pub(super) fn delete_values(&mut self, range: &KeyRange) -> Result<()> {
        self.values.extract(range).map(drop)
    }

    /// The commit of the oldest row that waits for its schema.
    pub(super) fn oldest_raw_row(&self) -> Option<Timestamp> {
        self.raw_rows.iter().map(|row| Timestamp(row.commit_ts)).min()
    }

    /// Hands what lies in `range` to a part of a split. What is left is good only for the other parts.
    pub(super) fn split_off(&mut self, range: &KeyRange) -> Result<Self> {
        let (locks, values) = (self.locks.extract(range)?, self.values.extract(range)?);
        let raw_rows = self.raw_rows.extract_if(.., |row| range.contains(&row.key)).collect();
        Self::holding(locks, values, raw_rows, |start_ts| self.holders[&start_ts].terms.clone())
    }

    /// Counts each transaction's locks, which reads those that have spilled.
    fn holding(
        locks: SpillMap,
        values: SpillMap,
        raw_rows: Vec<RawRow>,
        terms: impl Fn(Timestamp) -> Terms,
    ) -> Result<Self> {
        let mut counted = Self { values, raw_rows, ..Self::default() };
        locks.for_each(|key, lock| {
            counted.count_lock(start_ts_in(lock), key, || terms(start_ts_in(lock)));
        })?;
        Ok(Self { locks, ..counted })
    }

    /// Takes in those of a merge's source.
    pub(super) fn absorb(&mut self, source: Self) -> Result<()> {
        source.locks.for_each(|key, lock| {
            let start_ts = start_ts_in(lock);
            self.count_lock(start_ts, key, || source.holders[&start_ts].terms.clone());
        })?;
        self.locks.absorb(source.locks);
        self.values.absorb(source.values);
        self.raw_rows.extend(source.raw_rows);
        Ok(())
    }

    /// What [`Self::spill`] would free.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.locks.memory_bytes() + self.values.memory_bytes()
    }

    pub(super) fn spilled_bytes(&self) -> u64 {
        self.locks.spilled_bytes() + self.values.spilled_bytes()
    }

    /// Frees at least half of [`Self::memory_bytes`].
    pub(crate) fn spill(&mut self, spills: &Arc<Spills>) -> Result<()> {
        std::cmp::max_by_key(&mut self.locks, &mut self.values, |map| map.memory_bytes()).spill(spills)
    }

    /// Their state now. The files that it needs are added to `files`.
    pub(super) fn save(&self, files: &mut NamedFiles) -> Saved {
        Saved {
            holders: self.holders.values().map(|holder| holder.terms.clone()).collect(),
            locks: self.locks.save(files),
            values: self.values.save(files),
            raw_rows: self.raw_rows.clone(),
        }
    }

    pub(super) fn restore(saved: Saved, restorer: &mut Restorer) -> Result<Self> {
        let holders = BTreeMap::from_iter(saved.holders.into_iter().map(|terms| (terms.start_ts, terms)));
        let (locks, values) = (restorer.restore(saved.locks)?, restorer.restore(saved.values)?);
        Self::holding(locks, values, saved.raw_rows, |start_ts| holders[&start_ts.0].clone())
    }

    /// The transactions in the way of `read_ts` that it is time to ask after, and when the next will be.
    pub(super) fn overdue(&mut self, read_ts: Timestamp, now: Duration) -> (Vec<Blocker>, Option<Duration>) {
        let (mut overdue, mut next) = (Vec::new(), None::<Duration>);
        for start_ts in self.bounds.blockers(read_ts) {
            let Some(holder) = self.holders.get_mut(&start_ts).filter(|holder| !holder.is_being_asked) else {
                continue;
            };
            if holder.pace.is_due(now) {
                holder.is_being_asked = true;
                overdue.push(holder.blocker());
            } else {
                next = next.into_iter().chain(holder.pace.due()).min();
            }
        }
        (overdue, next)
    }

    /// Takes the answer about a transaction that stood in the way of `read_ts`. Its locks go only by the log.
    pub(super) fn asked(
        &mut self,
        start_ts: Timestamp,
        read_ts: Timestamp,
        fate: Option<Fate>,
        now: Duration,
    ) {
        let earliest_commit_ts = fate.map_or(Timestamp::ZERO, Fate::earliest_commit_ts);
        self.bounds.raise(start_ts, earliest_commit_ts);
        if let Some(holder) = self.holders.get_mut(&start_ts) {
            holder.is_being_asked = false;
            if earliest_commit_ts > read_ts { holder.pace.hurry(now) } else { holder.pace.postpone(now) }
        }
    }
}

impl Holder {
    fn blocker(&self) -> Blocker {
        Blocker {
            start_ts: Timestamp(self.terms.start_ts),
            primary: self.terms.primary.clone().into(),
            key: key::raw_bound(&self.some_key).into(),
            ttl: Duration::from_millis(self.terms.ttl_ms),
        }
    }
}
