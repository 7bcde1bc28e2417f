//! CH-benCHmark: its 22 queries on the replica, while TPC-C's transactions write as fast as they can.
//!
//! The row store and the terminals keep to one half of the cores. The replica and its reader keep to the
//! other, with or without writes, so a query loses only what replication itself takes.

mod random;
mod tables;
mod terminal;
mod warehouse;

use std::num::NonZero;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use arrow::array::RecordBatch;
use futures::future::try_join_all;
use tables::{Definition, Row, Table};
use tideline_cluster::{Kv, Pd};
use warehouse::Warehouse;

use crate::attached::Cluster;
use crate::data;
use crate::engine::{Engine, Measured, Options, Query, median};
use crate::loader::Loader;
use crate::peer::{Kind, Peer};
use crate::replica::Replica;
use crate::report::{Report, Unit};
use crate::setup::{self, Setup};

const BATCH_ROWS: usize = 8192;
/// Each row holds two numbers that TPC-C's transactions keep equal.
const CONDITIONS: &str = "SELECT (SELECT sum(w_ytd) FROM warehouse), (SELECT sum(d_ytd) FROM district)
    UNION ALL SELECT (SELECT sum(w_ytd) FROM warehouse), (SELECT sum(h_amount) FROM history)
    UNION ALL SELECT (SELECT sum(d_next_o_id - 1) FROM district), (SELECT count(*) FROM orders)
    UNION ALL SELECT (SELECT sum(o_ol_cnt) FROM orders), (SELECT count(*) FROM order_line)
    UNION ALL SELECT (SELECT count(*) FROM orders WHERE o_carrier_id IS NULL), (SELECT count(*) FROM new_order)";

#[derive(clap::Args)]
pub struct Args {
    /// TPC-C's warehouses. Each has one terminal
    #[arg(long, default_value = "4")]
    warehouses: NonZero<u16>,
    /// How long the terminals write before the replica attaches
    #[arg(long, default_value = "10")]
    seconds: NonZero<u64>,
    #[command(flatten)]
    options: Options,
}

pub async fn run(args: Args, setup: &Setup) -> Result<()> {
    let (options, cores) = (&args.options, setup::threads());
    ensure!(cores >= 2, "this suite needs two cores");
    let (for_writes, for_reads) = (0..cores / 2, cores / 2..cores);
    let conditions = format!(
        "{} warehouses, medians of {} runs, replica on half the cores",
        args.warehouses, options.runs
    );
    let mut report = Report::new("htap", conditions);
    let texts = include_str!("queries.sql").trim_end().split_terminator(';');
    let queries =
        options.queries((1..).zip(texts).map(|(number, sql)| Query::new(format!("Q{number}"), sql)))?;
    let peers = options.peers(&[Kind::DuckDbFile])?;

    keep_to(&for_writes)?;
    let cluster = Cluster::start(&setup.tideline).await?;
    let mut database = Database::load(&cluster, args.warehouses.get().into()).await?;
    keep_to(&for_reads)?;
    eprintln!("Writing without a replica");
    let pause = tokio::time::sleep(Duration::from_secs(args.seconds.get()));
    let (alone, ()) = database.write_during(&cluster, &for_writes, pause).await?;

    let mut replica = Replica::start(&cluster, &[]).await?;
    if let Some(seconds) = options.stay {
        return replica.stay(&cluster, "htap", &queries, seconds).await;
    }
    let before = Measured::of("Before the writes", &mut replica, &queries, options.runs).await;
    let reads = time_under_writes(&mut replica, &queries, options.runs);
    let (attached, loaded) = database.write_during(&cluster, &for_writes, reads).await?;
    let after = Measured::of(Replica::NAME, &mut replica, &queries, options.runs).await;
    report_slowdown(&mut report, &queries, loaded?, [&before, &after]);
    let rates =
        [("Transactions", attached.transactions, alone.transactions), ("Rows", attached.rows, alone.rows)];
    let rates = rates.map(|(name, with, without)| (name.to_owned(), vec![Some(with), Some(without)]));
    report.table("Writes", Unit::PerSecond, &["With the replica", "Without"], rates);
    replica.report_footprint(&mut report).await?;
    drop((replica, cluster));

    let mut engines = vec![after];
    for kind in peers {
        let mut peer = Peer::with_tables(setup, kind, &database.export(setup)?, &mut report).await?;
        engines.push(Measured::of(kind.name(), &mut peer, &queries, options.runs).await);
        peer.stop().await?;
    }
    report.compare("After the writes", &queries, &engines);
    report.publish(&options.output)
}

/// Confines this thread to some cores, with the threads and processes that it starts from now on.
fn keep_to(cores: &Range<usize>) -> Result<()> {
    let thread = std::fs::read_link("/proc/thread-self")?;
    let (list, id) =
        (format!("{}-{}", cores.start, cores.end - 1), thread.file_name().context("it has no id")?);
    setup::output(Command::new("taskset").args(["--cpu-list", "--pid", &list]).arg(id)).map(drop)
}

/// Each query's median seconds. Its answer keeps changing, so [`CONDITIONS`] are checked after each.
async fn time_under_writes(
    replica: &mut Replica,
    queries: &[Query],
    runs: NonZero<usize>,
) -> Result<Vec<f64>> {
    eprintln!("Timing under writes");
    let mut seconds = vec![Vec::new(); queries.len()];
    for (query, seconds) in queries.iter().zip(&mut seconds) {
        for _ in 0..runs.get() {
            seconds.push(replica.query(&query.sql).await?.seconds);
        }
        let pairs = replica.query(CONDITIONS).await?.answer;
        ensure!(
            pairs.0.iter().all(|pair| pair[0] == pair[1]),
            "a read breaks TPC-C's conditions: {:?}",
            pairs.0
        );
    }
    Ok(seconds.iter_mut().map(|seconds| median(seconds)).collect())
}

/// The tables grow under the writes, so the time without them is the mean of before and after.
fn report_slowdown(report: &mut Report, queries: &[Query], loaded: Vec<f64>, quiet: [&Measured; 2]) {
    let row = |(query, loaded): (&Query, f64)| {
        let seconds =
            quiet.iter().map(|measured| Some(measured.outcomes[&query.name].as_ref().ok()?.seconds));
        let without = seconds.sum::<Option<f64>>().map(|sum| sum / quiet.len() as f64);
        (query.name.clone(), [Some(loaded), without].map(|seconds| Some(seconds? * 1e3)).into())
    };
    report.times("Queries", &["With writes", "Without"], queries.iter().zip(loaded).map(row).collect());
}

/// What the row store must hold.
struct Database {
    /// In the order of [`Table`].
    tables: Vec<(Definition, Loader)>,
    fixed_rows: Vec<(Table, Row)>,
    warehouses: Vec<Warehouse>,
}

/// What was committed in a second.
struct Rate {
    transactions: f64,
    rows: f64,
}

impl Database {
    async fn load(cluster: &Cluster<'_>, warehouses: i64) -> Result<Self> {
        eprintln!("Loading the row store");
        let mut tables = Vec::new();
        for definition in Definition::all() {
            let loader = Loader::create(&cluster.writer, definition.name, definition.sql).await?;
            tables.push((definition, loader));
        }
        let warehouses = (1..=warehouses).map(Warehouse::new).collect();
        let database = Self { tables, fixed_rows: warehouse::fixed_rows(), warehouses };
        for (position, (_, loader)) in database.tables.iter().enumerate() {
            loader.load(database.batches(position)?.into_iter()).await?;
        }
        Ok(database)
    }

    fn batches(&self, position: usize) -> Result<Vec<RecordBatch>> {
        let fixed = self.fixed_rows.iter().map(|(table, row)| (*table, row));
        let all = fixed.chain(self.warehouses.iter().flat_map(Warehouse::rows));
        let rows = Vec::from_iter(all.filter(|(table, _)| *table as usize == position).map(|(_, row)| row));
        rows.chunks(BATCH_ROWS).map(|rows| self.tables[position].0.batch(rows)).collect()
    }

    /// Writes each table as Parquet.
    fn export(&self, setup: &Setup) -> Result<Vec<(&'static str, PathBuf)>> {
        let write = |(position, (Definition { name, .. }, _)): (usize, &(Definition, Loader))| {
            Ok((*name, data::write(setup, name, self.batches(position)?.into_iter())?))
        };
        self.tables.iter().enumerate().map(write).collect()
    }

    /// Runs the terminals on a thread of their own, until `work` is done.
    async fn write_during<T>(
        &mut self,
        cluster: &Cluster<'_>,
        cores: &Range<usize>,
        work: impl Future<Output = T>,
    ) -> Result<(Rate, T)> {
        let (pd, cores, working) = (cluster.writer.pd_addr().await?, cores.clone(), Arc::new(()));
        let goes_on = Arc::downgrade(&working);
        let (tables, mut warehouses) =
            (std::mem::take(&mut self.tables), std::mem::take(&mut self.warehouses));
        let terminals = std::thread::spawn(move || {
            keep_to(&cores)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let rate = runtime.block_on(write(pd, &tables, &mut warehouses, &goes_on))?;
            anyhow::Ok((rate, tables, warehouses))
        });
        let done = work.await;
        drop(working);
        let rate;
        (rate, self.tables, self.warehouses) =
            terminals.join().map_err(|_| anyhow!("a terminal panicked"))??;
        Ok((rate, done))
    }
}

async fn write(
    pd: String,
    tables: &[(Definition, Loader)],
    warehouses: &mut [Warehouse],
    goes_on: &Weak<()>,
) -> Result<Rate> {
    let (kv, start) = (Kv::new(Pd::connect(&[pd]).await?), Instant::now());
    let terminal = async |warehouse: &mut Warehouse| {
        let mut sizes = Vec::new();
        while goes_on.strong_count() > 0 {
            let changes = warehouse.transact();
            terminal::commit(&kv, tables, &changes).await?;
            sizes.push(changes.len());
        }
        anyhow::Ok(sizes)
    };
    let sizes = try_join_all(warehouses.iter_mut().map(terminal)).await?.concat();
    let rate = |count: usize| count as f64 / start.elapsed().as_secs_f64();
    Ok(Rate { transactions: rate(sizes.len()), rows: rate(sizes.iter().sum()) })
}
