//! Taking locks: pessimistic locks, and the prewrite of two-phase, async and one-phase commits.
//!
//! Unlike TiKV, a pessimistic lock does not wait for another: the client backs off and asks again.

use bytes::Bytes;
use tideline_codec::mvcc::{Lock, LockKind};
use tideline_proto::kvrpcpb::prewrite_request::PessimisticAction;
use tideline_proto::kvrpcpb::{
    AlreadyExist, KeyError, Mutation, Op, PessimisticLockRequest, PessimisticLockResponse,
    PessimisticRollbackRequest, PrewriteRequest, PrewriteResponse, WriteConflict,
};

use super::{Ending, Refusal, Result, Txn, abort, commit_record, key_in, locked};
use crate::engine::{self, Cf};

/// The state of a key that a prewrite may go on with.
enum Verdict<'a> {
    /// It may be locked, in place of the transaction's pessimistic lock if there is one.
    Free(Option<Lock<'a>>),
    Busy(Lock<'a>),
    /// The request is a repeat. This is the commit_ts, or the least that it can be.
    Done(u64),
}

/// A key that the prewrite will write.
struct Intent<'a> {
    key: Vec<u8>,
    value: &'a Bytes,
    lock: Lock<'a>,
    was_locked: bool,
}

impl<'a> Txn<'a> {
    pub fn pessimistic_lock(&mut self, request: &PessimisticLockRequest) -> Result<PessimisticLockResponse> {
        let PessimisticLockRequest { start_version: start_ts, for_update_ts, .. } = *request;
        self.max_ts.raise(for_update_ts);
        let mut response = PessimisticLockResponse::default();
        for mutation in &request.mutations {
            let key = key_in(self.region, &mutation.key)?;
            let mut lock = match self.lock(&key) {
                Some(lock) if lock.start_ts != start_ts => return Err(locked(&key, &lock).into()),
                Some(lock) if lock.kind != LockKind::Pessimistic => {
                    return Err(abort(format!("transaction {start_ts} has already prewritten the key")));
                }
                Some(lock) => lock,
                None => {
                    self.check_unwritten(&key, &request.primary_lock, start_ts, for_update_ts)?;
                    Lock::new(LockKind::Pessimistic, &request.primary_lock, start_ts, request.lock_ttl)
                }
            };
            lock.for_update_ts = lock.for_update_ts.max(for_update_ts);
            lock.min_commit_ts = lock.min_commit_ts.max(request.min_commit_ts);
            self.put_lock(&key, &lock);
            if request.return_values {
                let value = self.data.value_at(&key, for_update_ts);
                response.not_founds.push(value.is_none());
                response.values.push(Bytes::copy_from_slice(value.unwrap_or_default()));
            }
        }
        Ok(response)
    }

    pub fn pessimistic_rollback(&mut self, request: &PessimisticRollbackRequest) -> Result<()> {
        for raw_key in &request.keys {
            let key = key_in(self.region, raw_key)?;
            if let Some(lock) = self.own_lock(&key, request.start_version)
                && lock.kind == LockKind::Pessimistic
                && lock.for_update_ts <= request.for_update_ts
            {
                self.unlock(&key);
            }
        }
        Ok(())
    }

    pub fn prewrite(&mut self, request: &PrewriteRequest) -> Result<PrewriteResponse> {
        let (mut intents, mut busy, mut done_ts) = (Vec::new(), Vec::new(), None);
        for (index, mutation) in request.mutations.iter().enumerate() {
            let key = key_in(self.region, &mutation.key)?;
            match self.examine(request, index, &key)? {
                Verdict::Free(held) => intents.extend(self.intent(request, mutation, key, held)?),
                Verdict::Busy(lock) => busy.push(locked(&key, &lock)),
                Verdict::Done(ts) => done_ts = done_ts.max(Some(ts)),
            }
        }
        if !busy.is_empty() {
            return Err(Refusal::Keys(busy));
        }

        self.max_ts.raise(request.start_version.max(request.for_update_ts));
        let least = intents.iter().map(|intent| intent.lock.min_commit_ts).chain([self.max_ts.0 + 1]).max();
        let allowed = |ts: &u64| request.max_commit_ts == 0 || *ts <= request.max_commit_ts;
        let chosen_ts = least.filter(|ts| (request.use_async_commit || request.try_one_pc) && allowed(ts));
        let mut response = PrewriteResponse::default();
        match (chosen_ts, done_ts) {
            (Some(_), Some(commit_ts)) if request.try_one_pc && intents.is_empty() => {
                response.one_pc_commit_ts = commit_ts
            }
            (Some(commit_ts), None) if request.try_one_pc => {
                self.commit_in_one_phase(intents, commit_ts);
                response.one_pc_commit_ts = commit_ts;
            }
            (Some(chosen_ts), _) if request.use_async_commit => {
                // A repeat must give the same answer, since a reader may already have committed at it.
                response.min_commit_ts = done_ts.filter(|_| intents.is_empty()).unwrap_or(chosen_ts);
                self.lock_for_async_commit(intents, chosen_ts, &request.secondaries);
            }
            _ => intents.iter().for_each(|intent| self.put_intent(intent)),
        }
        Ok(response)
    }

    fn examine(&self, request: &PrewriteRequest, index: usize, key: &[u8]) -> Result<Verdict<'a>> {
        let start_ts = request.start_version;
        let action =
            request.pessimistic_actions.get(index).map(|action| PessimisticAction::try_from(*action));
        let must_be_locked = action == Some(Ok(PessimisticAction::DoPessimisticCheck));
        match self.lock(key) {
            Some(lock) if lock.start_ts != start_ts && must_be_locked => {
                return Err(abort(format!("PessimisticLockNotFound: transaction {start_ts} lost its lock")));
            }
            Some(lock) if lock.start_ts != start_ts => return Ok(Verdict::Busy(lock)),
            Some(lock) if lock.kind == LockKind::Pessimistic => return Ok(Verdict::Free(Some(lock))),
            Some(lock) => return Ok(Verdict::Done(lock.min_commit_ts)),
            None => {}
        }
        // A pessimistic lock that was lost with its leader does not matter if nobody used the chance.
        let skips_check = action == Some(Ok(PessimisticAction::SkipPessimisticCheck));
        let read_ts = if skips_check { request.for_update_ts.max(start_ts) } else { start_ts };
        match self.check_unwritten(key, &request.primary_lock, start_ts, read_ts) {
            Ok(()) => Ok(Verdict::Free(None)),
            Err(conflict) => match self.ending(key, start_ts) {
                Some(Ending::Committed(commit_ts)) => Ok(Verdict::Done(commit_ts)),
                Some(Ending::RolledBack) | None => Err(conflict),
            },
        }
    }

    /// Fails if the key has a record newer than `read_ts`, or this transaction has ended on it.
    fn check_unwritten(&self, key: &[u8], primary: &Bytes, start_ts: u64, read_ts: u64) -> Result<()> {
        match self.data.history(key, u64::MAX).next() {
            Some((commit_ts, write))
                if commit_ts > read_ts || (commit_ts >= start_ts && self.ending(key, start_ts).is_some()) =>
            {
                let conflict = Some(WriteConflict {
                    start_ts,
                    conflict_ts: write.start_ts,
                    conflict_commit_ts: commit_ts,
                    key: engine::raw_key(key),
                    primary: primary.clone(),
                });
                Err(KeyError { conflict, retryable: "write conflict".into(), ..KeyError::default() }.into())
            }
            Some(_) | None => Ok(()),
        }
    }

    /// The lock that a mutation takes, if it is more than a check.
    fn intent<'r>(
        &self,
        request: &'r PrewriteRequest,
        mutation: &'r Mutation,
        key: Vec<u8>,
        held: Option<Lock>,
    ) -> Result<Option<Intent<'r>>> {
        let (kind, must_not_exist) = match Op::try_from(mutation.op) {
            Ok(Op::Put) => (Some(LockKind::Put), false),
            Ok(Op::Insert) => (Some(LockKind::Put), true),
            Ok(Op::Del) => (Some(LockKind::Delete), false),
            Ok(Op::Lock) => (Some(LockKind::Lock), false),
            Ok(Op::CheckNotExists) => (None, true),
            Ok(Op::Rollback | Op::PessimisticLock | Op::SharedLock | Op::SharedPessimisticLock) | Err(_) => {
                return Err(abort(format!("operation {} cannot be prewritten here", mutation.op)));
            }
        };
        if must_not_exist && self.data.value_at(&key, u64::MAX).is_some() {
            let already_exist = Some(AlreadyExist { key: mutation.key.clone() });
            return Err(KeyError { already_exist, ..KeyError::default() }.into());
        }
        let (held_ttl_ms, held_min_commit_ts) =
            held.as_ref().map_or((0, 0), |held| (held.ttl_ms, held.min_commit_ts));
        Ok(kind.map(|kind| {
            let lock = Lock {
                short_value: engine::short(&mutation.value).filter(|_| kind == LockKind::Put),
                for_update_ts: request.for_update_ts,
                txn_size: request.txn_size,
                min_commit_ts: request.min_commit_ts.max(held_min_commit_ts),
                ..Lock::new(
                    kind,
                    &request.primary_lock,
                    request.start_version,
                    request.lock_ttl.max(held_ttl_ms),
                )
            };
            Intent { key, value: &mutation.value, lock, was_locked: held.is_some() }
        }))
    }

    fn put_long_value(&mut self, Intent { key, value, lock, .. }: &Intent) {
        if lock.kind == LockKind::Put && lock.short_value.is_none() {
            self.changes
                .requests
                .push(Cf::Default.put(engine::version(key, lock.start_ts), Bytes::clone(value)));
        }
    }

    fn put_intent(&mut self, intent: &Intent) {
        self.put_long_value(intent);
        self.put_lock(&intent.key, &intent.lock);
    }

    fn lock_for_async_commit<'r>(
        &mut self,
        intents: Vec<Intent<'r>>,
        min_commit_ts: u64,
        secondaries: &'r [Bytes],
    ) {
        for mut intent in intents {
            let is_primary = engine::raw_key(&intent.key) == intent.lock.primary;
            let listed = if is_primary { secondaries } else { &[] };
            intent.lock.async_secondaries = Some(listed.iter().map(|key| &key[..]).collect());
            intent.lock.min_commit_ts = min_commit_ts;
            self.changes.memory_locks.put(&intent.key, &intent.lock.encode());
            self.put_intent(&intent);
        }
    }

    fn commit_in_one_phase(&mut self, intents: Vec<Intent>, commit_ts: u64) {
        self.changes.is_one_phase = true;
        intents.iter().for_each(|intent| self.put_long_value(intent));
        for Intent { key, lock, was_locked, .. } in intents {
            let lock = Lock { min_commit_ts: commit_ts, ..lock };
            self.changes.memory_locks.put(&key, &lock.encode());
            if let Some(write) = commit_record(&lock) {
                self.put_write(&key, commit_ts, &write);
            }
            if was_locked {
                self.unlock(&key);
            }
        }
    }
}
