//! Commits a warehouse's transactions in two phases over TiKV's protocol, as TiDB would send them.

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use tideline_cluster::{Kv, Route};
use tideline_proto::kvrpcpb::{CommitRequest, Mutation, Op, PrewriteRequest};

use super::tables::Definition;
use super::warehouse::Change;
use crate::loader::{Loader, send_batch};

const LOCK_TTL_MS: u64 = 60_000;

/// `tables` are in the order of [`super::tables::Table`], and so are the changes.
pub async fn commit(kv: &Kv, tables: &[(Definition, Loader)], changes: &[Change]) -> Result<()> {
    let mut by_table = Vec::new();
    for changes in changes.chunk_by(|one, next| one.table == next.table) {
        let (definition, loader) = &tables[changes[0].table as usize];
        let rows = Vec::from_iter(changes.iter().map(|change| &change.row));
        let mut mutations = loader.encode(&definition.batch(&rows)?)?;
        for (mutation, _) in mutations.iter_mut().zip(changes).filter(|(_, change)| change.is_deleted) {
            (mutation.op, mutation.value) = (Op::Del.into(), Bytes::new());
        }
        by_table.push(mutations);
    }
    let Some((first, others)) = by_table.split_first() else { return Ok(()) };
    let (primary, start_ts) = (&first[0].key, kv.pd().timestamp().await?.get().0);
    try_join_all(by_table.iter().map(|rows| prewrite(kv, rows, primary, start_ts))).await?;
    let commit_ts = loop {
        let commit_ts = kv.pd().timestamp().await?.get().0;
        if commit_rows(kv, first, start_ts, commit_ts).await? {
            break commit_ts;
        }
    };
    let taken = try_join_all(others.iter().map(|rows| commit_rows(kv, rows, start_ts, commit_ts))).await?;
    ensure!(!taken.contains(&false), "a secondary key refused its primary's commit timestamp");
    Ok(())
}

async fn prewrite(kv: &Kv, mut rows: &[Mutation], primary: &Bytes, start_ts: u64) -> Result<()> {
    while !rows.is_empty() {
        let send = |mut route: Route, batch: &[Mutation]| {
            let request = PrewriteRequest {
                context: Some(route.context()),
                mutations: batch.to_vec(),
                primary_lock: primary.clone(),
                start_version: start_ts,
                min_commit_ts: start_ts + 1,
                lock_ttl: LOCK_TTL_MS,
                ..PrewriteRequest::default()
            };
            async move { route.client.kv_prewrite(request).await }
        };
        let reply = send_batch(kv, &mut rows, send).await?;
        ensure!(reply.errors.is_empty(), "a prewrite was refused: {:?}", reply.errors[0]);
    }
    Ok(())
}

/// Returns false if readers have pushed the transaction past `commit_ts`.
async fn commit_rows(kv: &Kv, mut rows: &[Mutation], start_ts: u64, commit_ts: u64) -> Result<bool> {
    while !rows.is_empty() {
        let send = |mut route: Route, batch: &[Mutation]| {
            let (context, keys) = (Some(route.context()), batch.iter().map(|row| row.key.clone()).collect());
            let request = CommitRequest { context, start_version: start_ts, keys, commit_version: commit_ts };
            async move { route.client.kv_commit(request).await }
        };
        if let Some(error) = send_batch(kv, &mut rows, send).await?.error {
            ensure!(error.commit_ts_expired.is_some(), "the commit was refused: {error:?}");
            return Ok(false);
        }
    }
    Ok(true)
}
