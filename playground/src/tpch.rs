//! The TPC-H tables, generated on all cores and loaded straight into the row store.
//!
//! A table's rows go in before its schema does. The replica then copies it by snapshot, as it would a table
//! in a running cluster, and does so while the next one is generated.

use std::num::NonZero;
use std::sync::Arc;

use arrow::array::RecordBatchReader;
use datafusion::sql::sqlparser::ast::Statement;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use tideline_codec::key;
use tideline_codec::row::{HandleEncoder, RowEncoder, RowFormat};
use tideline_codec::schema::TableInfo;
use tideline_query::Error;
use tideline_rowstore::RowStore;
use tpchgen::generators as rows;
use tpchgen_arrow as batches;

use crate::{DEFAULT_DATABASE, Playground, Result, sql, unavailable};

/// Below this there are too few suppliers for the generator. Above it the rows cannot fit in memory.
const SCALE_FACTORS: std::ops::RangeInclusive<f64> = 0.001..=1000.0;
/// About how many rows a thread generates and loads at a time.
const PART_ROWS: f64 = 100_000.0;

struct Source {
    definition: &'static str,
    /// About how many rows it has at scale factor 1, or 0 if it does not grow.
    scaled_rows: f64,
    /// Generates one part, counted from 1, of so many at a scale factor.
    generate: fn(f64, i32, i32) -> Box<dyn RecordBatchReader>,
}

macro_rules! source {
    ($batches:ident, $rows:ident, $scaled_rows:literal, $definition:literal) => {
        Source {
            definition: $definition,
            scaled_rows: $scaled_rows,
            generate: |scale, part, parts| {
                Box::new(batches::$batches::new(rows::$rows::new(scale, part, parts)))
            },
        }
    };
}

/// The largest first, since its copy takes the longest.
#[rustfmt::skip]
const SOURCES: [Source; 8] = [
    source!(LineItemArrow, LineItemGenerator, 6e6, "CREATE TABLE lineitem (
        l_orderkey BIGINT, l_partkey BIGINT, l_suppkey BIGINT, l_linenumber INT, l_quantity DECIMAL(15,2),
        l_extendedprice DECIMAL(15,2), l_discount DECIMAL(15,2), l_tax DECIMAL(15,2), l_returnflag CHAR(1),
        l_linestatus CHAR(1), l_shipdate DATE, l_commitdate DATE, l_receiptdate DATE, l_shipinstruct CHAR(25),
        l_shipmode CHAR(10), l_comment VARCHAR(44), PRIMARY KEY (l_orderkey, l_linenumber))"),
    source!(OrderArrow, OrderGenerator, 1.5e6, "CREATE TABLE orders (
        o_orderkey BIGINT PRIMARY KEY, o_custkey BIGINT, o_orderstatus CHAR(1), o_totalprice DECIMAL(15,2),
        o_orderdate DATE, o_orderpriority CHAR(15), o_clerk CHAR(15), o_shippriority INT, o_comment VARCHAR(79))"),
    source!(PartSuppArrow, PartSuppGenerator, 8e5, "CREATE TABLE partsupp (
        ps_partkey BIGINT, ps_suppkey BIGINT, ps_availqty INT, ps_supplycost DECIMAL(15,2),
        ps_comment VARCHAR(199), PRIMARY KEY (ps_partkey, ps_suppkey))"),
    source!(PartArrow, PartGenerator, 2e5, "CREATE TABLE part (
        p_partkey BIGINT PRIMARY KEY, p_name VARCHAR(55), p_mfgr CHAR(25), p_brand CHAR(10), p_type VARCHAR(25),
        p_size INT, p_container CHAR(10), p_retailprice DECIMAL(15,2), p_comment VARCHAR(23))"),
    source!(CustomerArrow, CustomerGenerator, 1.5e5, "CREATE TABLE customer (
        c_custkey BIGINT PRIMARY KEY, c_name VARCHAR(25), c_address VARCHAR(40), c_nationkey BIGINT,
        c_phone CHAR(15), c_acctbal DECIMAL(15,2), c_mktsegment CHAR(10), c_comment VARCHAR(117))"),
    source!(SupplierArrow, SupplierGenerator, 1e4, "CREATE TABLE supplier (
        s_suppkey BIGINT PRIMARY KEY, s_name CHAR(25), s_address VARCHAR(40), s_nationkey BIGINT,
        s_phone CHAR(15), s_acctbal DECIMAL(15,2), s_comment VARCHAR(101))"),
    source!(NationArrow, NationGenerator, 0.0, "CREATE TABLE nation (
        n_nationkey BIGINT PRIMARY KEY, n_name CHAR(25), n_regionkey BIGINT, n_comment VARCHAR(152))"),
    source!(RegionArrow, RegionGenerator, 0.0, "CREATE TABLE region (
        r_regionkey BIGINT PRIMARY KEY, r_name CHAR(25), r_comment VARCHAR(152))"),
];

impl Source {
    fn parts(&self, scale_factor: f64) -> i32 {
        (self.scaled_rows * scale_factor / PART_ROWS).ceil().max(1.0) as i32
    }
}

impl Playground {
    /// Loads the eight tables into [`DEFAULT_DATABASE`], with a progress bar if standard error is a terminal.
    /// `store` must be the cluster that the playground was started on.
    pub async fn load_tpch(&self, store: &Arc<RowStore>, scale_factor: f64) -> Result<()> {
        if !SCALE_FACTORS.contains(&scale_factor) {
            let (least, most) = SCALE_FACTORS.into_inner();
            return Err(Error::invalid(format!("the scale factor must be from {least} to {most}")));
        }
        let style = ProgressStyle::with_template("Loading TPC-H {msg:8} {wide_bar} {percent}%, {eta} left");
        let all_parts: i32 = SOURCES.iter().map(|source| source.parts(scale_factor)).sum();
        let bar = ProgressBar::new(all_parts as u64).with_style(style.map_err(Error::internal)?);
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        for source in &SOURCES {
            let table = Arc::new(self.define(source).await?);
            bar.set_message(table.name.to_string());
            let (generate, parts, commit_ts) =
                (source.generate, source.parts(scale_factor), store.timestamp());
            let load = |part| {
                let (store, table, bar) = (Arc::clone(store), Arc::clone(&table), bar.clone());
                let work = move || load_part(&store, &table, commit_ts, generate(scale_factor, part, parts));
                async move {
                    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?.map(|()| bar.inc(1))
                }
            };
            stream::iter(1..=parts).map(load).buffer_unordered(threads).try_collect::<()>().await?;
            self.catalog.create_table(DEFAULT_DATABASE, TableInfo::clone(&table)).await?;
        }
        bar.finish_and_clear();
        Ok(())
    }

    /// The specification has no NULLs, so every column is NOT NULL.
    async fn define(&self, source: &Source) -> Result<TableInfo> {
        let Statement::CreateTable(create) = sql::parse(source.definition)? else {
            return Err(Error::internal("a TPC-H definition is not a CREATE TABLE"));
        };
        let mut table = sql::define_table(create, "utf8mb4_bin", &self.evaluator)?;
        for column in &mut table.columns {
            column.field_type.flags |= tideline_codec::schema::FieldType::NOT_NULL;
        }
        Ok(TableInfo { id: self.catalog.allocate_id().await?, ..table })
    }
}

fn load_part(
    store: &RowStore,
    table: &TableInfo,
    commit_ts: u64,
    part: Box<dyn RecordBatchReader>,
) -> Result<()> {
    // Keys and values back to back, and where each key starts, its value starts and its value ends.
    let (mut bytes, mut bounds) = (Vec::new(), Vec::new());
    for batch in part {
        let batch = batch?;
        let mut handles =
            HandleEncoder::new(table, &sql::key_arrays(table, batch.columns())?).map_err(Error::internal)?;
        let mut values = RowEncoder::new(table, batch.columns(), RowFormat::V2).map_err(Error::internal)?;
        for row in 0..batch.num_rows() {
            let start = bytes.len();
            key::record_into(table.id, &[], &mut bytes);
            handles.encode_into(row, &mut bytes);
            let middle = bytes.len();
            values.encode_into(row, &mut bytes);
            bounds.push((start, middle, bytes.len()));
        }
    }
    let mut pairs: Vec<_> =
        bounds.iter().map(|&(start, middle, end)| (&bytes[start..middle], &bytes[middle..end])).collect();
    // A part's suppliers come in no order, and at some small scale factors one comes twice.
    pairs.sort_by_key(|&(key, _)| key);
    pairs.dedup_by_key(|&mut (key, _)| key);
    store.bulk_load(commit_ts, pairs).map_err(unavailable)
}
