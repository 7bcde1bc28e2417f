//! How many random updates a second the replica stores, applies and compacts, beside ClickHouse's inserts.

mod feeder;
mod rows;

use std::num::NonZero;
use std::time::Instant;

use anyhow::{Context, Result};
use feeder::Feeder;
use prost::encoding::encode_varint;
use rows::{CHECK, ROW_BYTES, Row, Table};

use crate::attached::Cluster;
use crate::engine::Engine;
use crate::footprint::Cost;
use crate::leader::Leader;
use crate::peer::{Kind, Peer, literal};
use crate::replica::{MIB, Replica};
use crate::report::{Output, Report, Unit};
use crate::setup::Setup;

/// In a transaction of ours, and in an insert of ClickHouse's.
const BATCH_ROWS: usize = 1000;
/// The run is cut into this many, to show how steady it is.
const WINDOWS: usize = 10;
/// ClickHouse keeps no history. TiDB's ten minutes would keep every version of the run.
const GC_LIFE_TIME: &str = "2s";

#[derive(clap::Args)]
pub struct Args {
    /// The rows of the table
    #[arg(long, default_value = "2000000", value_parser = clap::value_parser!(u32).range(2 * BATCH_ROWS as i64..))]
    rows: u32,
    /// How long the replica is fed
    #[arg(long, default_value = "300")]
    seconds: NonZero<u64>,
    /// How long ClickHouse is fed
    #[arg(long, default_value = "60")]
    peer_seconds: NonZero<u64>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args, setup: &Setup) -> Result<()> {
    let Args { rows, seconds, peer_seconds, .. } = args;
    let conditions = format!(
        "{rows} rows of {ROW_BYTES} bytes, updated for {seconds} s, and {peer_seconds} s in the peer"
    );
    let mut report = Report::new("apply", conditions);
    let runs = [tideline(&args, setup).await?, clickhouse(&args, setup, &mut report).await?];
    let engines = [Replica::NAME, Kind::ClickHouse.name()];
    let row = |name: &str, value: &dyn Fn(&(Cost, Feed)) -> f64| {
        (name.to_owned(), runs.iter().map(value).map(Some).collect())
    };
    let mut rates = vec![row("The whole run", &|(_, feed)| feed.whole().rate())];
    rates.extend((0..WINDOWS).map(|n| row(&format!("Tenth {}", n + 1), &|(_, feed)| feed.windows[n].rate())));
    report.table("Updates", Unit::RowsPerSecond, &engines, rates);
    let millions = |feed: &Feed| feed.whole().rows as f64 / 1e6;
    let cpu = row("CPU time", &|(cost, feed)| cost.cpu_time.as_secs_f64() / millions(feed));
    report.table("For a million updates", Unit::Seconds, &engines, [cpu]);
    let amplification =
        |(cost, feed): &(Cost, Feed)| cost.written_bytes as f64 / (feed.whole().rows * ROW_BYTES) as f64;
    report.table(
        "Written to disk",
        Unit::BytesPerByte,
        &engines,
        [row("Write amplification", &amplification)],
    );
    let sizes = [
        row("On disk at the end", &|(cost, _)| cost.disk_bytes as f64 / MIB),
        row("Peak resident memory", &|(cost, _)| cost.peak_resident_bytes as f64 / MIB),
    ];
    report.table("Sizes", Unit::Mebibytes, &engines, sizes);
    report.publish(&args.output)
}

/// How fast an engine took its rows.
struct Feed {
    windows: [Window; WINDOWS],
    /// From the last row sent until all were durable and readable.
    drain_seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct Window {
    rows: usize,
    seconds: f64,
}

impl Window {
    fn rate(self) -> f64 {
        self.rows as f64 / self.seconds
    }
}

impl Feed {
    /// Calls `batch`, which returns the seconds that it took, until those add up to `seconds`.
    async fn run(seconds: NonZero<u64>, mut batch: impl AsyncFnMut() -> Result<f64>) -> Result<Self> {
        let mut windows = [Window::default(); WINDOWS];
        for window in &mut windows {
            while window.seconds < seconds.get() as f64 / WINDOWS as f64 {
                window.seconds += batch().await?;
                window.rows += BATCH_ROWS;
            }
        }
        Ok(Self { windows, drain_seconds: 0.0 })
    }

    fn whole(&self) -> Window {
        let add = |sum: Window, next: &Window| Window {
            rows: sum.rows + next.rows,
            seconds: sum.seconds + next.seconds,
        };
        self.windows.iter().fold(Window { rows: 0, seconds: self.drain_seconds }, add)
    }
}

async fn tideline(args: &Args, setup: &Setup) -> Result<(Cost, Feed)> {
    eprintln!("Feeding {}", Replica::NAME);
    let cluster = Cluster::with(&setup.tideline, &["--empty", "--gc-life-time", GC_LIFE_TIME]).await?;
    let create = "CREATE TABLE t (id BIGINT PRIMARY KEY, k BIGINT, c VARCHAR(120), pad VARCHAR(64))";
    cluster.writer.session().await?.execute(create).await?;
    let (leader, mut replica, table_id) = Leader::start(&cluster, "t").await?;
    let mut feeder = Feeder::load(leader, table_id, Table::new(args.rows as usize)).await?;
    let mut session = replica.session().await?;
    let feed = async {
        let transact = async || {
            let start = Instant::now();
            feeder.transact().await.map(|()| start.elapsed().as_secs_f64())
        };
        let (feed, start) = (Feed::run(args.seconds, transact).await?, Instant::now());
        feeder.leader.await_acknowledgements().await?;
        feeder.leader.attend_during(session.integer("SELECT count(*) FROM t")).await?;
        Ok(Feed { drain_seconds: start.elapsed().as_secs_f64(), ..feed })
    };
    let outcome = Cost::of(replica.process().id(), cluster.dir(), feed).await?;
    let answer = feeder.leader.attend_during(session.query(CHECK)).await?;
    answer.check(&feeder.table.expected()).context("Tideline's answer is wrong")?;
    replica.kill().map(|()| outcome)
}

async fn clickhouse(args: &Args, setup: &Setup, report: &mut Report) -> Result<(Cost, Feed)> {
    let (mut peer, mut table) =
        (Peer::with_tables(setup, Kind::ClickHouse, &[], report).await?, Table::new(args.rows as usize));
    // Gathering inserts in the background makes one client's slower.
    peer.query("SET async_insert = 0, final = 1").await?;
    let columns = "id Int64, k Int64, c String, pad String";
    peer.query(&format!("CREATE TABLE t ({columns}) ENGINE = ReplacingMergeTree(k) ORDER BY id")).await?;
    let file = setup.scratch.path().join("rows.bin");
    let insert = format!("INSERT INTO t FROM INFILE {} FORMAT RowBinary", literal(&file));
    std::fs::write(&file, row_binary(&table, table.rows()))?;
    peer.query(&insert).await?;

    let (process_id, dir) = (peer.process_id()?, peer.dir().to_owned());
    let insert = async || {
        let rows = table.update(BATCH_ROWS);
        std::fs::write(&file, row_binary(&table, rows.into_iter()))?;
        Ok(peer.query(&insert).await?.seconds)
    };
    let outcome = Cost::of(process_id, &dir, Feed::run(args.peer_seconds, insert)).await?;
    peer.query(CHECK).await?.answer.check(&table.expected()).context("ClickHouse's answer is wrong")?;
    peer.stop().await.map(|()| outcome)
}

/// ClickHouse's plainest format for rows.
fn row_binary(table: &Table, rows: impl Iterator<Item = Row>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for row in rows {
        bytes.extend([row.id, row.k].map(i64::to_le_bytes).as_flattened());
        for text in table.text(row) {
            encode_varint(text.len() as u64, &mut bytes);
            bytes.extend_from_slice(text.as_bytes());
        }
    }
    bytes
}
