//! Percolator, as TiKV runs it. Nothing here does I/O.
//!
//! A [`Reader`] answers reads from a view of one region. A [`Txn`] runs one command against the
//! leader's applied data and collects the [`Changes`] to propose. A region runs one command at a
//! time, so no command needs latches, and one that fails changes nothing.

mod prewrite;
mod read;
mod settle;

use bytes::Bytes;
use tideline_codec::mvcc::{Lock, LockKind, Write, WriteKind};
use tideline_codec::{key, region};
use tideline_proto::errorpb;
use tideline_proto::kvrpcpb::{KeyError, LockInfo, Op};
use tideline_proto::metapb::Region;
use tideline_proto::raft_cmdpb::Request;

pub use self::read::Reader;
pub use self::settle::Outcomes;
use crate::engine::{self, Cf, Data, Map};

/// Why a request was not served.
#[derive(Debug)]
pub enum Refusal {
    /// The client should look the region up again, and retry.
    Region(Box<errorpb::Error>),
    /// The transaction must wait, resolve a lock or give up.
    Keys(Vec<KeyError>),
}

pub type Result<T> = std::result::Result<T, Refusal>;

impl From<errorpb::Error> for Refusal {
    fn from(error: errorpb::Error) -> Self {
        Self::Region(Box::new(error))
    }
}

impl From<KeyError> for Refusal {
    fn from(error: KeyError) -> Self {
        Self::Keys(vec![error])
    }
}

/// The highest timestamp that has read from a store. Async and one-phase commits choose their own
/// commit_ts, and stay above it so that no finished read misses them.
#[derive(Default)]
pub struct MaxTs(u64);

impl MaxTs {
    pub fn raise(&mut self, ts: u64) {
        // The greatest timestamp means "the latest version" and is no point in time.
        if ts != u64::MAX {
            self.0 = self.0.max(ts);
        }
    }
}

/// What a command does.
#[derive(Default)]
pub struct Changes {
    /// The puts and deletes of one log entry.
    pub requests: Vec<Request>,
    pub is_one_phase: bool,
    /// Pessimistic locks, which stay in the leader's memory.
    pub pessimistic_locks: Map,
    /// Locks of a write that has chosen its commit_ts. They stop readers until the entry is applied.
    pub memory_locks: Map,
}

/// One command's access to a region.
pub struct Txn<'a> {
    pub region: &'a Region,
    pub data: &'a Data,
    pub pessimistic_locks: &'a Map,
    pub max_ts: &'a mut MaxTs,
    pub changes: Changes,
}

/// How a transaction ended on a key.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Committed(u64),
    RolledBack,
}

impl<'a> Txn<'a> {
    fn lock(&self, key: &[u8]) -> Option<Lock<'a>> {
        self.pessimistic_locks.get(key).or_else(|| self.data[Cf::Lock].get(key)).map(engine::stored_lock)
    }

    fn own_lock(&self, key: &[u8], start_ts: u64) -> Option<Lock<'a>> {
        self.lock(key).filter(|lock| lock.start_ts == start_ts)
    }

    fn ending(&self, key: &[u8], start_ts: u64) -> Option<Ending> {
        let mut since = self.data.history(key, u64::MAX).take_while(|(commit_ts, _)| *commit_ts >= start_ts);
        since.find_map(|(commit_ts, write)| match (write.start_ts == start_ts, write.kind) {
            (true, WriteKind::Rollback) => Some(Ending::RolledBack),
            (true, WriteKind::Put | WriteKind::Delete | WriteKind::Lock) => {
                Some(Ending::Committed(commit_ts))
            }
            (false, _) => (commit_ts == start_ts && write.overlapped_rollback).then_some(Ending::RolledBack),
        })
    }

    fn put_lock(&mut self, key: &[u8], lock: &Lock) {
        if lock.kind == LockKind::Pessimistic {
            self.changes.pessimistic_locks.put(key, &lock.encode());
        } else {
            self.changes.requests.push(Cf::Lock.put(key.to_vec(), lock.encode()));
        }
    }

    fn unlock(&mut self, key: &[u8]) {
        self.changes.requests.push(Cf::Lock.delete(key.to_vec()));
    }

    fn put_write(&mut self, key: &[u8], commit_ts: u64, write: &Write) {
        self.changes.requests.push(Cf::Write.put(engine::version(key, commit_ts), write.encode()));
    }
}

/// The encoding of a client's key, if it belongs to the region.
fn key_in(region: &Region, raw: &Bytes) -> Result<Vec<u8>> {
    let encoded = key::encode(raw);
    if region::contains(region, &encoded) {
        return Ok(encoded);
    }
    let (start_key, end_key) = (region.start_key.clone(), region.end_key.clone());
    let key_not_in_region =
        Some(errorpb::KeyNotInRegion { key: raw.clone(), region_id: region.id, start_key, end_key });
    Err(errorpb::Error { message: "key is not in region".into(), key_not_in_region, ..Default::default() }
        .into())
}

/// The encoding of a bound of a client's range, where empty is unbounded.
pub fn encode_bound(raw: &[u8]) -> Vec<u8> {
    if raw.is_empty() { Vec::new() } else { key::encode(raw) }
}

/// The record that commits a lock, if it has been prewritten.
fn commit_record<'a>(lock: &Lock<'a>) -> Option<Write<'a>> {
    let kind = match lock.kind {
        LockKind::Put => WriteKind::Put,
        LockKind::Delete => WriteKind::Delete,
        LockKind::Lock => WriteKind::Lock,
        LockKind::Pessimistic => return None,
    };
    Some(Write::new(kind, lock.start_ts, lock.short_value))
}

/// The lock on an encoded key, as clients are told of it.
pub fn lock_info(key: &[u8], lock: &Lock) -> LockInfo {
    let lock_type = match lock.kind {
        LockKind::Put => Op::Put,
        LockKind::Delete => Op::Del,
        LockKind::Lock => Op::Lock,
        LockKind::Pessimistic => Op::PessimisticLock,
    };
    LockInfo {
        primary_lock: Bytes::copy_from_slice(lock.primary),
        lock_version: lock.start_ts,
        key: engine::raw_key(key),
        lock_ttl: lock.ttl_ms,
        txn_size: lock.txn_size,
        lock_type: lock_type.into(),
        lock_for_update_ts: lock.for_update_ts,
        use_async_commit: lock.async_secondaries.is_some(),
        min_commit_ts: lock.min_commit_ts,
        secondaries: lock.async_secondaries.iter().flatten().map(|key| Bytes::copy_from_slice(key)).collect(),
    }
}

fn locked(key: &[u8], lock: &Lock) -> KeyError {
    KeyError { locked: Some(lock_info(key, lock)), ..KeyError::default() }
}

fn abort(reason: String) -> Refusal {
    KeyError { abort: reason, ..KeyError::default() }.into()
}
