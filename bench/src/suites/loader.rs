//! Writes Arrow batches to a playground's table straight over TiKV's protocol, in TiDB's row format.
//!
//! The playground creates the table, and its definition is read back from the meta keys. No SQL is parsed for
//! the rows, so loading costs little more than the row store's own work.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tideline_bench::server::Server;
use tideline_cluster::{Kv, Pd, Route, Routed};
use tideline_codec::key::{self, meta};
use tideline_codec::region;
use tideline_codec::row::{HandleEncoder, RowEncoder, RowFormat};
use tideline_codec::schema::{ColumnInfo, DbInfo, TableInfo};
use tideline_proto::kvrpcpb::{Mutation, Op, PrewriteRequest};
use tideline_proto::metapb::Region;

/// The most rows in one commit, and about the most bytes.
const COMMIT_ROWS: usize = 2048;
const COMMIT_BYTES: usize = 1 << 20;
const BATCHES_IN_FLIGHT: usize = 4;
const LOCK_TTL_MS: u64 = 60_000;

/// A table with a clustered primary key, in the database `test`.
pub struct Loader {
    kv: Kv,
    table: TableInfo,
}

impl Loader {
    /// Runs `definition`, which creates the table `name`.
    pub async fn create(playground: &Server, name: &str, definition: &str) -> Result<Self> {
        playground.session().await?.execute(definition).await?;
        let kv = Kv::new(Pd::connect(&[playground.pd_addr().await?]).await?);
        let databases = read_meta::<DbInfo>(&kv, meta::databases()).await?;
        let database = databases.iter().find(|database| database.name.lower == "test");
        let tables = meta::tables(database.context("there is no database test")?.id);
        let table =
            read_meta::<TableInfo>(&kv, tables).await?.into_iter().find(|table| table.name.lower == name);
        Ok(Self { table: table.with_context(|| format!("there is no table {name}"))?, kv })
    }

    /// Commits the rows of all the batches, which must have no key in common.
    pub async fn load(&self, batches: impl Iterator<Item = RecordBatch>) -> Result<()> {
        let put = async |batch| self.commit(&self.encode(&batch)?).await;
        stream::iter(batches).map(put).buffer_unordered(BATCHES_IN_FLIGHT).try_collect().await
    }

    /// A put for each row. The batch has the table's columns in order, in any types that cast to theirs.
    pub fn encode(&self, batch: &RecordBatch) -> Result<Vec<Mutation>> {
        let shown = |column: &ColumnInfo| -> Result<ArrayRef> {
            let array = batch.columns().get(column.offset as usize).context("the batch lacks a column")?;
            let shown_type = column.shown_type().context("a column cannot be written")?;
            Ok(cast_with_options(array, &shown_type, &CastOptions { safe: false, ..CastOptions::default() })?)
        };
        let keys =
            self.table.handle_kind()?.columns().iter().copied().map(shown).collect::<Result<Vec<_>>>()?;
        let columns = self.table.written_columns().map(shown).collect::<Result<Vec<_>>>()?;
        let mut handles = HandleEncoder::new(&self.table, &keys)?;
        let mut values = RowEncoder::new(&self.table, &columns, RowFormat::V2)?;
        let put = |row| {
            let (mut key, mut value) = (key::record(self.table.id, &[]), Vec::new());
            handles.encode_into(row, &mut key);
            values.encode_into(row, &mut value);
            Mutation { op: Op::Put.into(), key: key.into(), value: value.into() }
        };
        Ok((0..batch.num_rows()).map(put).collect())
    }

    /// Commits in one phase, as many rows at a time as lie together in one region. Key order is quickest.
    pub async fn commit(&self, mut rows: &[Mutation]) -> Result<()> {
        while let Some(first) = rows.first() {
            let start_ts = self.kv.pd().timestamp().await?.get().0;
            let send = |mut route: Route, batch: &[Mutation]| {
                let request = PrewriteRequest {
                    context: Some(route.context()),
                    mutations: batch.to_vec(),
                    primary_lock: first.key.clone(),
                    start_version: start_ts,
                    min_commit_ts: start_ts + 1,
                    lock_ttl: LOCK_TTL_MS,
                    try_one_pc: true,
                    ..PrewriteRequest::default()
                };
                async move { route.client.kv_prewrite(request).await }
            };
            let reply = send_batch(&self.kv, &mut rows, send).await?;
            ensure!(reply.errors.is_empty(), "a prewrite was refused: {:?}", reply.errors[0]);
            ensure!(reply.one_pc_commit_ts != 0, "the store did not commit in one phase");
        }
        Ok(())
    }
}

/// Takes the first rows off `rows`, as many as fit a request to one region, and sends them.
pub async fn send_batch<R: Routed, F: Future<Output = tonic::Result<tonic::Response<R>>>>(
    kv: &Kv,
    rows: &mut &[Mutation],
    send: impl Fn(Route, &[Mutation]) -> F,
) -> Result<R> {
    let routed = |route: Route| {
        let batch = next_commit(rows, &route.region);
        send(route, batch)
    };
    let (reply, region) = kv.call(&rows.first().context("there is no row to send")?.key, routed).await?;
    *rows = &rows[next_commit(rows, &region).len()..];
    Ok(reply)
}

/// The first rows, as many as fit one commit to `region`.
fn next_commit<'a>(rows: &'a [Mutation], region: &Region) -> &'a [Mutation] {
    let (mut bytes, mut encoded) = (0, Vec::new());
    let fits = |row: &&Mutation| {
        let has_room = bytes < COMMIT_BYTES;
        bytes += row.key.len() + row.value.len();
        encoded.clear();
        key::encode_into(&row.key, &mut encoded);
        has_room && region::contains(region, &encoded)
    };
    &rows[..rows.iter().take(COMMIT_ROWS).take_while(fits).count()]
}

async fn read_meta<T: DeserializeOwned>(kv: &Kv, keys: Range<Vec<u8>>) -> Result<Vec<T>> {
    let pairs = kv.scan_all(keys.start.into(), &keys.end.into(), kv.pd().timestamp().await?).await?;
    pairs.iter().map(|(_, value)| Ok(serde_json::from_slice(value)?)).collect()
}
