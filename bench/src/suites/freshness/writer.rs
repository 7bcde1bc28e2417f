//! Writes to a table of `id` and `v` straight over TiKV's protocol, as TiDB would send them.
//!
//! No SQL layer then competes for the cores, and a transaction can stop between its phases.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use tideline_cluster::{Kv, Route, Routed};
use tideline_codec::datum::Datum;
use tideline_codec::{key, region};
use tideline_proto::kvrpcpb::{CommitRequest, Mutation, Op, PrewriteRequest, PrewriteResponse};
use tideline_proto::metapb::Region;

/// The column id of `v`.
const V: i64 = 2;
const BATCH_ROWS: usize = 1024;
const LOCK_TTL_MS: u64 = 3_600_000;

pub struct Table {
    kv: Kv,
    id: i64,
}

impl Table {
    pub fn new(kv: Kv, id: i64) -> Self {
        Self { kv, id }
    }

    fn key(&self, row: i64) -> Bytes {
        key::record(self.id, &key::int_handle(row)).into()
    }

    pub async fn timestamp(&self) -> Result<u64> {
        Ok(self.kv.pd().timestamp().await?.get().0)
    }

    /// Sets each row's `v` to its `id`.
    pub async fn fill(&self, rows: Range<i64>) -> Result<()> {
        self.set(rows, |row| row).await
    }

    /// Sets `v` in one-phase commits, one for each batch of rows.
    pub async fn set(&self, mut rows: Range<i64>, value: impl Fn(i64) -> i64) -> Result<()> {
        while !rows.is_empty() {
            let terms =
                PrewriteRequest { try_one_pc: true, ..self.terms(rows.start, self.timestamp().await?) };
            let reply = self.prewrite(&mut rows, &terms, &value).await?;
            ensure!(reply.one_pc_commit_ts != 0, "the store did not commit in one phase");
        }
        Ok(())
    }

    /// Locks the rows with `v` set to 1, in a transaction that readers can push. The first is its primary.
    pub async fn lock(&self, mut rows: Range<i64>, start_ts: u64) -> Result<()> {
        let terms = self.terms(rows.start, start_ts);
        while !rows.is_empty() {
            self.prewrite(&mut rows, &terms, &|_| 1).await?;
        }
        Ok(())
    }

    /// Commits locked rows. Returns false if readers have pushed the transaction past `commit_ts`.
    pub async fn commit(&self, mut rows: Range<i64>, start_ts: u64, commit_ts: u64) -> Result<bool> {
        while !rows.is_empty() {
            let send = |mut route: Route, batch: Range<i64>| {
                let (context, keys) = (Some(route.context()), batch.map(|row| self.key(row)).collect());
                let request =
                    CommitRequest { context, start_version: start_ts, keys, commit_version: commit_ts };
                async move { route.client.kv_commit(request).await }
            };
            if let Some(error) = self.send_batch(&mut rows, send).await?.error {
                ensure!(error.commit_ts_expired.is_some(), "the commit was refused: {error:?}");
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn terms(&self, primary: i64, start_ts: u64) -> PrewriteRequest {
        PrewriteRequest {
            primary_lock: self.key(primary),
            start_version: start_ts,
            min_commit_ts: start_ts + 1,
            lock_ttl: LOCK_TTL_MS,
            ..PrewriteRequest::default()
        }
    }

    async fn prewrite(
        &self,
        rows: &mut Range<i64>,
        terms: &PrewriteRequest,
        value: &impl Fn(i64) -> i64,
    ) -> Result<PrewriteResponse> {
        let put = |row: i64| {
            let mut cells = Vec::new();
            [V, value(row)].into_iter().for_each(|number| Datum::Int(number).put_short(&mut cells));
            Mutation { op: Op::Put.into(), key: self.key(row), value: cells.into() }
        };
        let send = |mut route: Route, batch: Range<i64>| {
            let (context, mutations) = (Some(route.context()), batch.map(put).collect());
            let request = PrewriteRequest { context, mutations, ..terms.clone() };
            async move { route.client.kv_prewrite(request).await }
        };
        let reply = self.send_batch(rows, send).await?;
        ensure!(reply.errors.is_empty(), "a prewrite was refused: {:?}", reply.errors[0]);
        Ok(reply)
    }

    /// Takes the first rows off `rows`, as many as fit a request to one region, and sends them.
    async fn send_batch<R: Routed, F: Future<Output = tonic::Result<tonic::Response<R>>>>(
        &self,
        rows: &mut Range<i64>,
        send: impl Fn(Route, Range<i64>) -> F,
    ) -> Result<R> {
        let batch = |region: &Region| {
            let is_here = |row: &i64| region::contains(region, &key::encode(&self.key(*row)));
            rows.start..rows.start + rows.clone().take(BATCH_ROWS).take_while(is_here).count() as i64
        };
        let routed = |route: Route| {
            let batch = batch(&route.region);
            send(route, batch)
        };
        let (reply, region) = self.kv.call(&self.key(rows.start), routed).await?;
        rows.start = batch(&region).end;
        Ok(reply)
    }
}
