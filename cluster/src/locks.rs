//! Getting past a lock, as any reader of TiKV does: ask the primary key what became of the transaction.
//!
//! These calls write to the user's cluster. They push a live transaction's `min_commit_ts` and never abort
//! it; only one whose time to live has run out, by PD's clock, is rolled back.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tideline_codec::{key, region};
use tideline_proto::kvrpcpb::{
    Action, CheckSecondaryLocksRequest, CheckTxnStatusRequest, CheckTxnStatusResponse, LockInfo,
    ResolveLockRequest,
};
use tideline_safets::Timestamp;

use crate::kv::refusal;
use crate::routing::Route;
use crate::{IssuedTs, Kv, Result};

/// Past this many transactions, those that nobody is asking after are forgotten.
const MAX_REMEMBERED: usize = 1024;

/// A lock that stands in a reader's way. Keys are raw.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocker {
    /// Names the transaction.
    pub start_ts: Timestamp,
    /// The key whose lock decides the transaction.
    pub primary: Bytes,
    /// The locked key.
    pub key: Bytes,
    /// How long after `start_ts` the lock may be taken for abandoned.
    pub ttl: Duration,
}

impl From<LockInfo> for Blocker {
    fn from(lock: LockInfo) -> Self {
        Self {
            start_ts: Timestamp(lock.lock_version),
            primary: lock.primary_lock,
            key: lock.key,
            ttl: Duration::from_millis(lock.lock_ttl),
        }
    }
}

/// What became of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It committed at this timestamp.
    Committed(Timestamp),
    /// It will never commit.
    RolledBack,
    /// It is still running.
    Open {
        /// It cannot commit below this. Zero if its client lets nobody push it.
        min_commit_ts: Timestamp,
    },
}

impl Fate {
    /// Reads below this need not wait for the transaction.
    pub fn earliest_commit_ts(self) -> Timestamp {
        match self {
            Self::Committed(commit_ts) => commit_ts,
            Self::RolledBack => Timestamp::MAX,
            Self::Open { min_commit_ts } => min_commit_ts,
        }
    }
}

/// The last answer about each transaction, by `start_ts` and primary key. One with locks in many regions is
/// then asked after once for a read, and not once for each region.
#[derive(Default)]
pub(crate) struct Inquiries(Mutex<HashMap<(Timestamp, Bytes), Arc<LastAnswer>>>);

type LastAnswer = tokio::sync::Mutex<Option<Answer>>;

#[derive(Clone, Copy)]
struct Answer {
    fate: Fate,
    read_ts: IssuedTs,
    came_at: Instant,
}

impl Inquiries {
    fn about(&self, blocker: &Blocker) -> Arc<LastAnswer> {
        let mut known = self.0.lock();
        if known.len() >= MAX_REMEMBERED {
            known.retain(|_, answer| Arc::strong_count(answer) > 1);
        }
        known.entry((blocker.start_ts, Bytes::copy_from_slice(&blocker.primary))).or_default().clone()
    }
}

impl Answer {
    /// Whether asking again for `read_ts`, which has waited since `arrived_at`, would tell no more.
    fn serves(&self, read_ts: IssuedTs, arrived_at: Instant) -> bool {
        match self.fate {
            Fate::Committed(_) | Fate::RolledBack => true,
            Fate::Open { min_commit_ts } => {
                min_commit_ts > read_ts.get() || self.read_ts >= read_ts && self.came_at > arrived_at
            }
        }
    }
}

impl Kv {
    /// Learns a transaction's fate, pushing it past `read_ts` if it can be pushed. If it is over and
    /// matters to the read, clears its locks from the region of the blocked key.
    pub async fn resolve(&self, blocker: &Blocker, read_ts: IssuedTs) -> Result<Fate> {
        let fate = self.shared_fate(blocker, read_ts).await?;
        match fate {
            Fate::Committed(commit_ts) if commit_ts <= read_ts.get() => {
                self.finish(&blocker.key, blocker.start_ts, commit_ts).await?;
            }
            Fate::RolledBack => self.finish(&blocker.key, blocker.start_ts, Timestamp::ZERO).await?,
            Fate::Committed(_) | Fate::Open { .. } => {}
        }
        Ok(fate)
    }

    async fn shared_fate(&self, blocker: &Blocker, read_ts: IssuedTs) -> Result<Fate> {
        let (arrived_at, turn) = (Instant::now(), self.inquiries.about(blocker));
        let mut last = turn.lock().await;
        if let Some(answer) = last.filter(|answer| answer.serves(read_ts, arrived_at)) {
            return Ok(answer.fate);
        }
        let fate = self.fate(blocker, read_ts).await?;
        Ok(last.insert(Answer { fate, read_ts, came_at: Instant::now() }).fate)
    }

    async fn fate(&self, blocker: &Blocker, read_ts: IssuedTs) -> Result<Fate> {
        let now = self.pd().timestamp().await?.get();
        let expired = |ttl: Duration| blocker.start_ts.physical().saturating_add(ttl) < now.physical();
        let mut request = CheckTxnStatusRequest {
            primary_key: blocker.primary.clone(),
            lock_ts: blocker.start_ts.0,
            caller_start_ts: read_ts.get().0,
            current_ts: now.0,
            rollback_if_not_exist: expired(blocker.ttl),
            verify_is_primary: true,
            ..CheckTxnStatusRequest::default()
        };
        loop {
            let reply = self.check_primary(&request).await?;
            if let Some(error) = &reply.error {
                let primary_is_on_its_way = error.txn_not_found.is_some();
                let unknown = Fate::Open { min_commit_ts: Timestamp::ZERO };
                return if primary_is_on_its_way { Ok(unknown) } else { Err(refusal(error)) };
            }
            let is_abandoned = |lock: &&LockInfo| {
                lock.use_async_commit
                    && !request.force_sync_commit
                    && expired(Duration::from_millis(reply.lock_ttl))
            };
            let Some(primary) = reply.lock_info.as_ref().filter(is_abandoned) else {
                return Ok(read_status(&reply, read_ts));
            };
            if let Some(fate) = self.decide_async_commit(blocker, primary).await? {
                return Ok(fate);
            }
            request.force_sync_commit = true;
        }
    }

    async fn check_primary(&self, request: &CheckTxnStatusRequest) -> Result<CheckTxnStatusResponse> {
        let send = |mut route: Route| {
            let request = CheckTxnStatusRequest { context: Some(route.context()), ..request.clone() };
            async move { route.client.kv_check_txn_status(request).await }
        };
        Ok(self.router.call(&request.primary_key, send).await?.0)
    }

    /// An abandoned async commit has committed if and only if all its keys were locked. `None` if it fell
    /// back to two phases, where the primary decides. Checking a missing key rolls it back.
    async fn decide_async_commit(&self, blocker: &Blocker, primary: &LockInfo) -> Result<Option<Fate>> {
        let mut commit_ts = primary.min_commit_ts;
        let mut unchecked = primary.secondaries.clone();
        while let Some(first) = unchecked.first().cloned() {
            let send = |mut route: Route| {
                let here = |raw: &&Bytes| region::contains(&route.region, &key::encode(raw));
                let request = CheckSecondaryLocksRequest {
                    context: Some(route.context()),
                    keys: unchecked.iter().filter(here).cloned().collect(),
                    start_version: blocker.start_ts.0,
                };
                async move { route.client.kv_check_secondary_locks(request).await }
            };
            let (reply, region) = self.router.call(&first, send).await?;
            if let Some(error) = &reply.error {
                return Err(refusal(error));
            }
            let before = unchecked.len();
            unchecked.retain(|raw| !region::contains(&region, &key::encode(raw)));
            if reply.locks.len() < before - unchecked.len() {
                commit_ts = reply.commit_ts;
                break;
            }
            if reply.locks.iter().any(|lock| !lock.use_async_commit) {
                return Ok(None);
            }
            commit_ts = reply.locks.iter().map(|lock| lock.min_commit_ts).fold(commit_ts, u64::max);
        }
        self.finish(&blocker.primary, blocker.start_ts, Timestamp(commit_ts)).await?;
        Ok(Some(if commit_ts == 0 { Fate::RolledBack } else { Fate::Committed(Timestamp(commit_ts)) }))
    }

    /// Commits a decided transaction's locks in `key`'s region, or rolls them back if `commit_ts` is zero.
    async fn finish(&self, key: &[u8], start_ts: Timestamp, commit_ts: Timestamp) -> Result<()> {
        let send = |mut route: Route| {
            let request = ResolveLockRequest {
                context: Some(route.context()),
                start_version: start_ts.0,
                commit_version: commit_ts.0,
                ..ResolveLockRequest::default()
            };
            async move { route.client.kv_resolve_lock(request).await }
        };
        let (reply, _) = self.router.call(key, send).await?;
        reply.error.map_or(Ok(()), |error| Err(refusal(&error)))
    }
}

fn read_status(reply: &CheckTxnStatusResponse, read_ts: IssuedTs) -> Fate {
    if reply.commit_version > 0 {
        return Fate::Committed(Timestamp(reply.commit_version));
    }
    // A lock may have a time to live of zero, and is alive for the rest of its millisecond.
    if reply.lock_ttl == 0 && reply.lock_info.is_none() {
        return Fate::RolledBack;
    }
    let recorded = Timestamp(reply.lock_info.as_ref().map_or(0, |lock| lock.min_commit_ts));
    let pushed = reply.action() == Action::MinCommitTsPushed;
    Fate::Open { min_commit_ts: if pushed { recorded.max(read_ts.get().next()) } else { recorded } }
}
