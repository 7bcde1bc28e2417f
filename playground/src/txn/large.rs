//! Two-phase commit for a transaction that is too big for `tikv-client`.
//!
//! That client copies the list of all keys into each 16 KiB request: gigabytes for 60,000 rows. Here each key
//! is sent once a phase. As with TiDB's large transactions, readers push the commit past them and do not wait.

use bytes::Bytes;
use tideline_cluster::{Kv, Route, Routed};
use tideline_codec::{key, region};
use tideline_proto::kvrpcpb::prewrite_request::PessimisticAction;
use tideline_proto::kvrpcpb::{BatchRollbackRequest, CommitRequest, KeyError, Mutation, Op, PrewriteRequest};
use tideline_proto::metapb::Region;
use tideline_query::ErrorKind;
use tikv_client::TimestampExt;

use super::errors::conflict;
use super::{Held, Mode, Retry, Txn};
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
    let committer = Committer {
        kv: txn.cluster.kv.clone(),
        start_ts: txn.inner.start_timestamp().version(),
        lock_ttl_ms: txn.started.elapsed().as_millis() as u64 + LOCK_TTL_MS,
        primary: primary.unwrap_or(&mutations[0]).clone(),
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

    async fn commit_primary(&self) -> Result<u64> {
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
    async fn send_all(&self, phase: Phase, mut rest: &[Mutation]) -> Result<Option<KeyError>> {
        let start_version = self.start_ts;
        let keys = |batch: &[Mutation]| batch.iter().map(|mutation| mutation.key.clone()).collect();
        while !rest.is_empty() {
            let objection = match phase {
                Phase::Prewrite { for_update_ts } => {
                    let send = |mut route: Route, batch: &[Mutation]| {
                        let context = Some(route.context());
                        let request = PrewriteRequest { context, ..self.prewrite(batch, for_update_ts) };
                        async move { route.client.kv_prewrite(request).await }
                    };
                    self.send_batch(&mut rest, send).await?.errors.pop()
                }
                Phase::Commit { commit_ts: commit_version } => {
                    let send = |mut route: Route, batch: &[Mutation]| {
                        let (context, keys) = (Some(route.context()), keys(batch));
                        let request = CommitRequest { context, start_version, keys, commit_version };
                        async move { route.client.kv_commit(request).await }
                    };
                    self.send_batch(&mut rest, send).await?.error
                }
                Phase::Rollback => {
                    let send = |mut route: Route, batch: &[Mutation]| {
                        let (context, keys) = (Some(route.context()), keys(batch));
                        let request = BatchRollbackRequest { context, start_version, keys };
                        async move { route.client.kv_batch_rollback(request).await }
                    };
                    self.send_batch(&mut rest, send).await?.error
                }
            };
            if objection.is_some() {
                return Ok(objection);
            }
        }
        Ok(None)
    }

    /// Takes one batch off the front of `rest`, and sends it to its region.
    async fn send_batch<R: Routed, F: Future<Output = tonic::Result<tonic::Response<R>>>>(
        &self,
        rest: &mut &[Mutation],
        send: impl Fn(Route, &[Mutation]) -> F,
    ) -> Result<R> {
        let unsent = *rest;
        let routed = |route: Route| {
            let batch = first_batch(unsent, &route.region);
            send(route, batch)
        };
        let (reply, region) = self.kv.call(&unsent[0].key, routed).await.map_err(unavailable)?;
        *rest = &unsent[first_batch(unsent, &region).len()..];
        Ok(reply)
    }

    fn prewrite(&self, batch: &[Mutation], for_update_ts: Option<u64>) -> PrewriteRequest {
        let checks = for_update_ts.map_or(0, |_| batch.len());
        PrewriteRequest {
            mutations: batch.to_vec(),
            primary_lock: self.primary.key.clone(),
            start_version: self.start_ts,
            lock_ttl: self.lock_ttl_ms,
            pessimistic_actions: vec![PessimisticAction::DoPessimisticCheck.into(); checks],
            txn_size: batch.len() as u64,
            for_update_ts: for_update_ts.unwrap_or(0),
            min_commit_ts: for_update_ts.unwrap_or(self.start_ts) + 1,
            ..PrewriteRequest::default()
        }
    }
}

/// The first mutation, which is in `region`, and as many after it as are too and fit a request.
fn first_batch<'a>(mutations: &'a [Mutation], region: &Region) -> &'a [Mutation] {
    let mut bytes = 0;
    let fits = |pair: &&[Mutation]| {
        bytes += pair[0].key.len() + pair[0].value.len();
        bytes < BATCH_BYTES && region::contains(region, &key::encode(&pair[1].key))
    };
    &mutations[..1 + mutations.windows(2).take_while(fits).count()]
}
