//! Ending transactions: commit and rollback, by their own client or by one that met their locks.
//!
//! The primary key decides. Once a transaction has ended on a key a record says so, which makes a
//! repeated request harmless and stops a prewrite that arrives late.

use std::collections::HashMap;

use bytes::Bytes;
use itertools::Itertools;
use tideline_codec::mvcc::{Lock, LockKind, PROTECTED_ROLLBACK, Write, WriteKind};
use tideline_proto::kvrpcpb::{
    Action, CheckSecondaryLocksRequest, CheckSecondaryLocksResponse, CheckTxnStatusRequest,
    CheckTxnStatusResponse, CleanupRequest, CommitRequest, CommitTsExpired, KeyError, LockInfo,
    PrimaryMismatch, ScanLockRequest, TxnHeartBeatRequest, TxnNotFound,
};

use super::{Ending, Result, Txn, abort, commit_record, encode_bound, key_in, lock_info, locked};
use crate::engine::{self, Cf};
use crate::pd::physical_ms;

/// The most locks that one log entry resolves.
const RESOLVE_BATCH_MAX: usize = 1024;

/// By start_ts: a transaction's commit_ts, or 0 if it rolled back.
pub type Outcomes = HashMap<u64, u64>;

impl<'a> Txn<'a> {
    pub fn commit(&mut self, request: &CommitRequest) -> Result<()> {
        let start_ts = request.start_version;
        for raw_key in &request.keys {
            let key = key_in(self.region, raw_key)?;
            if let Some(lock) = self.own_lock(&key, start_ts) {
                self.commit_lock(&key, &lock, request.commit_version)?;
            } else if !matches!(self.ending(&key, start_ts), Some(Ending::Committed(_))) {
                let retryable = format!("TxnLockNotFound: transaction {start_ts} does not hold the key");
                return Err(KeyError { retryable, ..KeyError::default() }.into());
            }
        }
        Ok(())
    }

    fn commit_lock(&mut self, key: &[u8], lock: &Lock, commit_ts: u64) -> Result<()> {
        let Lock { start_ts, min_commit_ts, .. } = *lock;
        if commit_ts <= start_ts {
            return Err(abort(format!("commit_ts {commit_ts} is not after start_ts {start_ts}")));
        }
        // A pessimistic lock that was never prewritten has no part in the commit.
        if let Some(write) = commit_record(lock) {
            if commit_ts < min_commit_ts {
                let key = engine::raw_key(key);
                let expired =
                    CommitTsExpired { start_ts, attempted_commit_ts: commit_ts, key, min_commit_ts };
                return Err(KeyError { commit_ts_expired: Some(expired), ..KeyError::default() }.into());
            }
            let overlapped_rollback = lock.rollback_ts.contains(&commit_ts);
            self.put_write(key, commit_ts, &Write { overlapped_rollback, ..write });
        }
        self.unlock(key);
        Ok(())
    }

    pub fn batch_rollback(&mut self, raw_keys: &[Bytes], start_ts: u64) -> Result<()> {
        for raw_key in raw_keys {
            if let Ending::Committed(commit_ts) =
                self.roll_back(&key_in(self.region, raw_key)?, start_ts, false)
            {
                return Err(abort(format!("transaction {start_ts} was committed at {commit_ts}")));
            }
        }
        Ok(())
    }

    /// The older way to settle a primary key. Returns the commit_ts, or 0 after a rollback.
    pub fn cleanup(&mut self, request: &CleanupRequest) -> Result<u64> {
        let key = key_in(self.region, &request.key)?;
        match self.own_lock(&key, request.start_version) {
            Some(lock) if request.current_ts != 0 && !is_expired(&lock, request.current_ts) => {
                Err(locked(&key, &lock).into())
            }
            Some(_) | None => Ok(self.roll_back(&key, request.start_version, true).commit_ts()),
        }
    }

    /// Rolls a transaction back on a key, unless it has ended there. Returns how it ends.
    fn roll_back(&mut self, key: &[u8], start_ts: u64, is_protected: bool) -> Ending {
        // No commit that chooses its own timestamp may now land on the rollback record.
        self.max_ts.raise(start_ts);
        match (self.lock(key), self.ending(key, start_ts)) {
            (Some(lock), ending) if lock.start_ts == start_ts => {
                if lock.kind == LockKind::Put && lock.short_value.is_none() {
                    self.changes.requests.push(Cf::Default.delete(engine::version(key, start_ts)));
                }
                if ending.is_none() {
                    let is_pessimistic_primary =
                        lock.for_update_ts != 0 && engine::raw_key(key) == lock.primary;
                    self.put_rollback(key, start_ts, is_protected || is_pessimistic_primary);
                }
                self.unlock(key);
            }
            (_, Some(ending)) => return ending,
            (other, None) => {
                // But one that has already chosen still may, and must then carry the rollback along.
                let may_land =
                    |lock: &Lock| lock.async_secondaries.is_some() && lock.min_commit_ts <= start_ts;
                if let Some(mut other) = other.filter(may_land) {
                    other.rollback_ts.push(start_ts);
                    self.put_lock(key, &other);
                }
                self.put_rollback(key, start_ts, is_protected);
            }
        }
        Ending::RolledBack
    }

    fn put_rollback(&mut self, key: &[u8], start_ts: u64, is_protected: bool) {
        let previous = self.data.history(key, start_ts).next();
        if let Some((_, commit)) = previous.filter(|(commit_ts, _)| *commit_ts == start_ts) {
            // Another transaction's commit has the record's place, and is marked instead.
            let later = self.data.history(key, u64::MAX).take_while(|(commit_ts, _)| *commit_ts > start_ts);
            let next_ts =
                later.filter(|(_, write)| engine::changes_value(write)).last().map_or(0, |next| next.0);
            return self.put_write(
                key,
                start_ts,
                &Write { overlapped_rollback: true, gc_fence: Some(next_ts), ..commit },
            );
        }
        let mark = is_protected.then_some(PROTECTED_ROLLBACK);
        self.put_write(key, start_ts, &Write::new(WriteKind::Rollback, start_ts, mark));
        // The new record stops older prewrites too, so an ordinary rollback just below it can go.
        if let Some((older_ts, Write { kind: WriteKind::Rollback, short_value: None, .. })) = previous {
            self.changes.requests.push(Cf::Write.delete(engine::version(key, older_ts)));
        }
    }

    /// Extends the life of a primary lock, and returns it.
    pub fn heart_beat(&mut self, request: &TxnHeartBeatRequest) -> Result<u64> {
        let key = key_in(self.region, &request.primary_lock)?;
        let not_found = || txn_not_found(request.start_version, &request.primary_lock);
        let mut lock = self.own_lock(&key, request.start_version).ok_or_else(not_found)?;
        if lock.ttl_ms < request.advise_lock_ttl {
            lock.ttl_ms = request.advise_lock_ttl;
            self.put_lock(&key, &lock);
        }
        Ok(lock.ttl_ms)
    }

    pub fn check_txn_status(&mut self, request: &CheckTxnStatusRequest) -> Result<CheckTxnStatusResponse> {
        let CheckTxnStatusRequest {
            lock_ts, caller_start_ts, current_ts, resolving_pessimistic_lock, ..
        } = *request;
        let key = key_in(self.region, &request.primary_key)?;
        [lock_ts, caller_start_ts, current_ts].into_iter().for_each(|ts| self.max_ts.raise(ts));
        let done =
            |action: Action| Ok(CheckTxnStatusResponse { action: action.into(), ..Default::default() });
        let Some(mut lock) = self.own_lock(&key, lock_ts) else {
            return match self.ending(&key, lock_ts) {
                Some(ending) => {
                    Ok(CheckTxnStatusResponse { commit_version: ending.commit_ts(), ..Default::default() })
                }
                None if !request.rollback_if_not_exist => {
                    Err(txn_not_found(lock_ts, &request.primary_key).into())
                }
                None if resolving_pessimistic_lock => done(Action::LockNotExistDoNothing),
                None => {
                    self.roll_back(&key, lock_ts, true);
                    done(Action::LockNotExistRollback)
                }
            };
        };
        if request.verify_is_primary && request.primary_key != lock.primary {
            let primary_mismatch = Some(PrimaryMismatch { lock_info: Some(lock_info(&key, &lock)) });
            return Err(KeyError { primary_mismatch, ..KeyError::default() }.into());
        }

        let mut action = Action::NoAction;
        // An async commit is decided by all of its keys together, so its primary is left alone.
        if lock.async_secondaries.is_none() || request.force_sync_commit {
            if is_expired(&lock, current_ts)
                && resolving_pessimistic_lock
                && lock.kind == LockKind::Pessimistic
            {
                self.unlock(&key);
                return done(Action::TtlExpirePessimisticRollback);
            } else if is_expired(&lock, current_ts) {
                self.roll_back(&key, lock_ts, false);
                return done(Action::TtlExpireRollback);
            }
            // A min_commit_ts of 0 marks a client that cannot be pushed.
            if caller_start_ts != u64::MAX && (1..=caller_start_ts).contains(&lock.min_commit_ts) {
                lock.min_commit_ts = current_ts.max(caller_start_ts + 1);
                self.put_lock(&key, &lock);
            }
            if caller_start_ts == u64::MAX || (1..lock.min_commit_ts).contains(&caller_start_ts) {
                action = Action::MinCommitTsPushed;
            }
        }
        let lock_info = Some(lock_info(&key, &lock));
        Ok(CheckTxnStatusResponse {
            lock_ttl: lock.ttl_ms,
            lock_info,
            action: action.into(),
            ..Default::default()
        })
    }

    /// Returns all the locks of an async commit, or else how it ends. A missing lock rolls it back.
    pub fn check_secondary_locks(
        &mut self,
        request: &CheckSecondaryLocksRequest,
    ) -> Result<CheckSecondaryLocksResponse> {
        let mut locks = Vec::new();
        for raw_key in &request.keys {
            let key = key_in(self.region, raw_key)?;
            match self.own_lock(&key, request.start_version) {
                Some(lock) if lock.kind != LockKind::Pessimistic => locks.push(lock_info(&key, &lock)),
                Some(_) | None => {
                    let commit_ts = self.roll_back(&key, request.start_version, true).commit_ts();
                    return Ok(CheckSecondaryLocksResponse { commit_ts, ..Default::default() });
                }
            }
        }
        Ok(CheckSecondaryLocksResponse { locks, ..Default::default() })
    }

    pub fn scan_lock(&self, request: &ScanLockRequest) -> Vec<LockInfo> {
        let limit = if request.limit == 0 { usize::MAX } else { request.limit as usize };
        let locks = self.locks_in(&encode_bound(&request.start_key), &encode_bound(&request.end_key));
        let old = locks.filter(|(_, lock)| lock.start_ts <= request.max_version);
        old.take(limit).map(|(key, lock)| lock_info(key, &lock)).collect()
    }

    /// Ends the given transactions on the given keys.
    pub fn resolve_keys(&mut self, outcomes: &Outcomes, raw_keys: &[Bytes]) -> Result<()> {
        for raw_key in raw_keys {
            let key = key_in(self.region, raw_key)?;
            if let Some(lock) = self.lock(&key) {
                self.resolve(outcomes, &key, &lock)?;
            }
        }
        Ok(())
    }

    /// Ends the given transactions on a batch of keys from `start` on. Returns where to go on.
    pub fn resolve_from(&mut self, outcomes: &Outcomes, start: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut locks = self.locks_in(start, &[]).filter(|(_, lock)| outcomes.contains_key(&lock.start_ts));
        for (key, lock) in locks.by_ref().take(RESOLVE_BATCH_MAX) {
            self.resolve(outcomes, key, &lock)?;
        }
        Ok(locks.next().map(|(key, _)| key.to_vec()))
    }

    fn resolve(&mut self, outcomes: &Outcomes, key: &[u8], lock: &Lock) -> Result<()> {
        match outcomes.get(&lock.start_ts) {
            None => {}
            Some(0) => _ = self.roll_back(key, lock.start_ts, false),
            Some(commit_ts) => self.commit_lock(key, lock, *commit_ts)?,
        }
        Ok(())
    }

    fn locks_in(&self, start: &[u8], end: &[u8]) -> impl Iterator<Item = (&'a [u8], Lock<'a>)> + use<'a> {
        let (in_memory, stored) =
            (self.pessimistic_locks.range(start, end), self.data[Cf::Lock].range(start, end));
        let locks = in_memory.merge_by(stored, |a, b| a.0 <= b.0).dedup_by(|a, b| a.0 == b.0);
        locks.map(|(key, record)| (key, engine::stored_lock(record)))
    }
}

impl Ending {
    fn commit_ts(self) -> u64 {
        match self {
            Self::Committed(commit_ts) => commit_ts,
            Self::RolledBack => 0,
        }
    }
}

fn is_expired(lock: &Lock, current_ts: u64) -> bool {
    physical_ms(lock.start_ts).saturating_add(lock.ttl_ms) < physical_ms(current_ts)
}

fn txn_not_found(start_ts: u64, primary_key: &Bytes) -> KeyError {
    KeyError {
        txn_not_found: Some(TxnNotFound { start_ts, primary_key: primary_key.clone() }),
        ..KeyError::default()
    }
}
