//! What a region holds besides committed versions: locks, the long values written with them, and committed
//! rows that wait for their schema. Only row keys are tracked, and all keys here are encoded.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use tideline_cluster::{Blocker, Fate};
use tideline_codec::key;
use tideline_codec::mvcc::{LockKind, LockRecord};
use tideline_safets::{LockBounds, Timestamp};

use super::pace::Pace;
use crate::rows::KeyRange;

/// Most locks in a reader's way are gone within a millisecond or two, with no help from us.
const ASK_AFTER: Duration = Duration::from_millis(2);
const ASK_AT_LEAST_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Transactions {
    locks: BTreeMap<Bytes, HeldLock>,
    holders: BTreeMap<Timestamp, Holder>,
    bounds: LockBounds,
    /// By key and `start_ts`. A commit does not repeat a long value.
    values: BTreeMap<Bytes, Bytes>,
    pub(super) raw_rows: Vec<RawRow>,
}

#[derive(Clone, Copy)]
struct HeldLock {
    start_ts: Timestamp,
    min_commit_ts: Timestamp,
}

/// A transaction with locks here, and when to ask after it.
struct Holder {
    primary: Bytes,
    ttl_ms: u64,
    some_key: Bytes,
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

/// The form in which transactions are checkpointed, and pass from one region to another.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Saved {
    #[prost(message, repeated, tag = 1)]
    locks: Vec<SavedLock>,
    #[prost(message, repeated, tag = 2)]
    values: Vec<SavedValue>,
    #[prost(message, repeated, tag = 3)]
    raw_rows: Vec<RawRow>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct SavedLock {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(uint64, tag = 2)]
    start_ts: u64,
    #[prost(uint64, tag = 3)]
    min_commit_ts: u64,
    #[prost(bytes = "bytes", tag = 4)]
    primary: Bytes,
    #[prost(uint64, tag = 5)]
    ttl_ms: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct SavedValue {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

impl Transactions {
    pub(super) fn is_empty(&self) -> bool {
        self.locks.is_empty() && self.values.is_empty() && self.raw_rows.is_empty()
    }

    pub(super) fn bounds(&self) -> &LockBounds {
        &self.bounds
    }

    /// Takes a record of the lock CF. Only one that can become a version is kept.
    pub(crate) fn put_lock(&mut self, key: Bytes, record: &Bytes) -> tideline_codec::Result<()> {
        let lock = match LockRecord::parse(record)? {
            LockRecord::Exclusive(lock) if matches!(lock.kind, LockKind::Put | LockKind::Delete) => lock,
            LockRecord::Exclusive(_) | LockRecord::Shared { .. } => {
                self.unlock(&key);
                return Ok(());
            }
        };
        let (start_ts, min_commit_ts, ttl_ms) = (lock.start_ts, lock.min_commit_ts, lock.ttl_ms);
        self.lock(SavedLock {
            key,
            start_ts,
            min_commit_ts,
            ttl_ms,
            primary: record.slice_ref(lock.primary),
        });
        Ok(())
    }

    fn lock(&mut self, lock: SavedLock) {
        let held =
            HeldLock { start_ts: Timestamp(lock.start_ts), min_commit_ts: Timestamp(lock.min_commit_ts) };
        self.bounds.lock(held.start_ts, held.min_commit_ts);
        let holder = self.holders.entry(held.start_ts).or_insert_with(|| Holder {
            primary: lock.primary,
            ttl_ms: 0,
            some_key: lock.key.clone(),
            pace: Pace::new(ASK_AFTER, ASK_AT_LEAST_EVERY),
            is_being_asked: false,
        });
        holder.ttl_ms = holder.ttl_ms.max(lock.ttl_ms);
        if let Some(replaced) = self.locks.insert(lock.key, held) {
            self.release(replaced);
        }
    }

    /// Removes a key's lock, if we hold one: pessimistic locks often never reach the log.
    pub(super) fn unlock(&mut self, key: &[u8]) {
        let Some(held) = self.locks.remove(key) else { return };
        self.release(held);
        // A pipelined flush can leave a long value behind that no commit or rollback names.
        self.take_value(key, held.start_ts);
    }

    fn release(&mut self, held: HeldLock) {
        if self.bounds.unlock(held.start_ts) {
            self.holders.remove(&held.start_ts);
        }
    }

    /// The transaction that holds `key`.
    pub(crate) fn holder_of(&self, key: &[u8]) -> Option<Timestamp> {
        self.locks.get(key).map(|held| held.start_ts)
    }

    pub(crate) fn put_value(&mut self, versioned_key: Bytes, value: Bytes) {
        self.values.insert(versioned_key, value);
    }

    pub(super) fn delete_value(&mut self, versioned_key: &[u8]) {
        self.values.remove(versioned_key);
    }

    pub(super) fn take_value(&mut self, key: &[u8], start_ts: Timestamp) -> Option<Bytes> {
        if self.values.is_empty() {
            return None;
        }
        let mut versioned_key = key.to_vec();
        key::append_ts(&mut versioned_key, start_ts.0);
        self.values.remove(&versioned_key[..])
    }

    pub(super) fn delete_locks(&mut self, range: &KeyRange) {
        let keys: Vec<Bytes> = self.locks.range(range.bounds()).map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.unlock(key));
    }

    pub(super) fn delete_values(&mut self, range: &KeyRange) {
        self.values.retain(|key, _| !range.contains(key));
    }

    /// The commit of the oldest row that waits for its schema.
    pub(super) fn oldest_raw_row(&self) -> Option<Timestamp> {
        self.raw_rows.iter().map(|row| Timestamp(row.commit_ts)).min()
    }

    /// A copy of what lies in `range`.
    pub(super) fn save(&self, range: &KeyRange) -> Saved {
        let locks = self.locks.range(range.bounds()).filter_map(|(key, held)| {
            let Holder { primary, ttl_ms, .. } = self.holders.get(&held.start_ts)?;
            let (start_ts, min_commit_ts) = (held.start_ts.0, held.min_commit_ts.0);
            Some(SavedLock {
                key: key.clone(),
                start_ts,
                min_commit_ts,
                primary: primary.clone(),
                ttl_ms: *ttl_ms,
            })
        });
        let values = self.values.range(range.bounds());
        Saved {
            locks: locks.collect(),
            values: values
                .map(|(key, value)| SavedValue { key: key.clone(), value: value.clone() })
                .collect(),
            raw_rows: self.raw_rows.iter().filter(|row| range.contains(&row.key)).cloned().collect(),
        }
    }

    pub(super) fn restore(&mut self, saved: Saved) {
        saved.locks.into_iter().for_each(|lock| self.lock(lock));
        self.values.extend(saved.values.into_iter().map(|saved| (saved.key, saved.value)));
        self.raw_rows.extend(saved.raw_rows);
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
                let (primary, key) = (holder.primary.clone(), key::raw_bound(&holder.some_key).into());
                overdue.push(Blocker { start_ts, primary, key, ttl: Duration::from_millis(holder.ttl_ms) });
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
