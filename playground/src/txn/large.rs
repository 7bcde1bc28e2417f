//! Two-phase commit for a transaction that is too big for `tikv-client`.
//!
//! That client copies the list of all keys into each 16 KiB request: gigabytes for 60,000 rows. Here each key
//! is sent once a phase. As with TiDB's large transactions, readers push the commit past them and do not wait.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use tideline_cluster::Kv;
use tideline_codec::{key, region};
use tideline_proto::kvrpcpb::prewrite_request::PessimisticAction;
use tideline_proto::kvrpcpb::{
    BatchRollbackRequest, CommitRequest, Context, KeyError, Mutation, Op, PrewriteRequest,
};
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tideline_query::ErrorKind;
use tikv_client::TimestampExt;
use tonic::transport::Channel;

use super::errors::conflict;
use super::{CALL_TIMEOUT, Held, Mode, Retry, Txn};
use crate::{Result, unavailable};

/// With one more row of the largest size, a request still fits a Raft entry.
const BATCH_BYTES: usize = 256 << 10;
/// Longer than the largest transaction takes to commit, so it needs no heartbeat.
const LOCK_TTL_MS: u64 = 600_000;

#[derive(Clone, Copy)]
enum Phase {
    Prewrite { for_update_ts: Option<u64> },
    Commit { commit_ts: u64 },
    Rollback,
}

struct Committer {
    kv: Kv,
    start_ts: u64,
    lock_ttl_ms: u64,
    primary: Mutation,
    stores: HashMap<u64, TikvClient<Channel>>,
}

/// Commits a transaction that holds at least one key.
pub async fn commit(txn: &Txn) -> Result<()> {
    let mutation = |(key, held): (&Bytes, &Held)| {
        let (op, value) = match (held.changed, &held.value) {
            (true, Some(value)) => (Op::Put, value.clone()),
            (true, None) => (Op::Del, Bytes::new()),
            (false, _) => (Op::Lock, Bytes::new()),
        };
        Mutation { op: op.into(), key: key.clone(), value }
    };
    let mutations: Vec<_> = txn.held.iter().map(mutation).collect();
    let primary = mutations.iter().find(|mutation| Some(&mutation.key) == txn.first_locked.as_ref());
    let mut committer = Committer {
        kv: txn.cluster.kv.clone(),
        start_ts: txn.inner.start_timestamp().version(),
        lock_ttl_ms: txn.started.elapsed().as_millis() as u64 + LOCK_TTL_MS,
        primary: primary.unwrap_or(&mutations[0]).clone(),
        stores: HashMap::new(),
    };
    let for_update_ts = if txn.mode == Mode::Pessimistic { Some(committer.now().await?) } else { None };
    let decided = match committer.send_all(Phase::Prewrite { for_update_ts }, &mutations).await {
        Ok(None) => committer.commit_primary().await,
        Ok(Some(_)) => Err(conflict("write conflict with another transaction")),
        Err(error) => Err(conflict(&error.message)),
    };
    let last_phase = match &decided {
        Ok(commit_ts) => Phase::Commit { commit_ts: *commit_ts },
        Err(error) if error.kind == ErrorKind::Conflict => Phase::Rollback,
        Err(unknown) => return Err(unknown.clone()),
    };
    if !matches!(committer.send_all(last_phase, &mutations).await, Ok(None)) {
        tracing::warn!("a large transaction left some locks for readers to settle");
    }
    decided.map(drop)
}

impl Committer {
    async fn now(&self) -> Result<u64> {
        Ok(self.kv.pd().timestamp().await.map_err(unavailable)?.get().0)
    }

    async fn commit_primary(&mut self) -> Result<u64> {
        let (primary, mut retry) = ([self.primary.clone()], Retry::new(ErrorKind::Conflict));
        loop {
            let commit_ts = self.now().await?;
            match self.send_all(Phase::Commit { commit_ts }, &primary).await? {
                None => return Ok(commit_ts),
                Some(error) if error.commit_ts_expired.is_some() => {
                    retry.after(conflict("readers kept pushing the commit back")).await?;
                }
                Some(_) => return Err(conflict("another client rolled the transaction back")),
            }
        }
    }

    /// Takes keys through a phase in order, up to the first that the store objects to. Requests can be repeated.
    async fn send_all(&mut self, phase: Phase, mut rest: &[Mutation]) -> Result<Option<KeyError>> {
        let mut retry = Retry::new(ErrorKind::Unavailable);
        while !rest.is_empty() {
            let attempt = tokio::time::timeout(CALL_TIMEOUT, self.send_first(phase, rest)).await;
            match attempt.unwrap_or_else(|elapsed| Err(unavailable(elapsed))) {
                Ok((sent, None)) => (rest, retry) = (&rest[sent..], Retry::new(ErrorKind::Unavailable)),
                Ok((_, objection)) => return Ok(objection),
                Err(error) => retry.after(error).await?,
            }
        }
        Ok(None)
    }

    /// Sends one batch to the region of the first key, and says how many keys that took.
    async fn send_first(&mut self, phase: Phase, rest: &[Mutation]) -> Result<(usize, Option<KeyError>)> {
        let start = Bytes::from(key::encode(&rest[0].key));
        let found =
            self.kv.pd().regions(&start, &[&start[..], &[0]].concat().into()).await.map_err(unavailable)?;
        let Some((region, leader)) = found.into_iter().find_map(|found| found.region.zip(found.leader))
        else {
            return Err(unavailable("a region has no leader"));
        };
        let mut bytes = 0;
        let fits = |pair: &&[Mutation]| {
            bytes += pair[0].key.len() + pair[0].value.len();
            bytes < BATCH_BYTES && region::contains(&region, &key::encode(&pair[1].key))
        };
        let batch = &rest[..1 + rest.windows(2).take_while(fits).count()];
        let client = match self.stores.entry(leader.store_id) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                new.insert(self.kv.raft_client(leader.store_id).await.map_err(unavailable)?).clone()
            }
        };
        let context = Context {
            region_id: region.id,
            region_epoch: region.region_epoch,
            peer: Some(leader),
            ..Context::default()
        };
        Ok((batch.len(), self.call(client, Some(context), phase, batch).await?))
    }

    async fn call(
        &self,
        mut client: TikvClient<Channel>,
        context: Option<Context>,
        phase: Phase,
        batch: &[Mutation],
    ) -> Result<Option<KeyError>> {
        let (start_version, keys) =
            (self.start_ts, || batch.iter().map(|mutation| mutation.key.clone()).collect());
        let (region_error, key_error) = match phase {
            Phase::Prewrite { for_update_ts } => {
                let checks = for_update_ts.map_or(0, |_| batch.len());
                let request = PrewriteRequest {
                    context,
                    mutations: batch.to_vec(),
                    primary_lock: self.primary.key.clone(),
                    start_version,
                    lock_ttl: self.lock_ttl_ms,
                    pessimistic_actions: vec![PessimisticAction::DoPessimisticCheck.into(); checks],
                    txn_size: batch.len() as u64,
                    for_update_ts: for_update_ts.unwrap_or(0),
                    min_commit_ts: for_update_ts.unwrap_or(start_version) + 1,
                    ..PrewriteRequest::default()
                };
                let mut reply = client.kv_prewrite(request).await.map_err(unavailable)?.into_inner();
                (reply.region_error, reply.errors.pop())
            }
            Phase::Commit { commit_ts } => {
                let request =
                    CommitRequest { context, start_version, keys: keys(), commit_version: commit_ts };
                let reply = client.kv_commit(request).await.map_err(unavailable)?.into_inner();
                (reply.region_error, reply.error)
            }
            Phase::Rollback => {
                let request = BatchRollbackRequest { context, start_version, keys: keys() };
                let reply = client.kv_batch_rollback(request).await.map_err(unavailable)?.into_inner();
                (reply.region_error, reply.error)
            }
        };
        region_error.map_or(Ok(key_error), |error| Err(unavailable(error.message)))
    }
}
