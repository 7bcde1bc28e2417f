//! The first copy of `lineitem` from Raft snapshots, beside DuckDB loading the same rows from CSV.
//!
//! Both start from their input ready in memory, and end with the rows on disk and counted.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::num::NonZero;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use tideline_bench::answer::Answer;
use tideline_codec::key;
use tpchgen::csv::LineItemCsv;
use tpchgen::generators::LineItemGenerator;

use crate::attached::Cluster;
use crate::data::Scale;
use crate::engine::{Engine, median};
use crate::footprint::Cost;
use crate::leader::{Leader, Snapshot, Snapshots};
use crate::peer::{Kind, Peer, literal};
use crate::replica::{MIB, Replica};
use crate::report::{Output, Report, Unit};
use crate::setup::Setup;

const COLUMNS: &str = "l_orderkey BIGINT, l_partkey BIGINT, l_suppkey BIGINT, l_linenumber INT,
    l_quantity DECIMAL(15,2), l_extendedprice DECIMAL(15,2), l_discount DECIMAL(15,2), l_tax DECIMAL(15,2),
    l_returnflag CHAR(1), l_linestatus CHAR(1), l_shipdate DATE, l_commitdate DATE, l_receiptdate DATE,
    l_shipinstruct CHAR(25), l_shipmode CHAR(10), l_comment VARCHAR(44)";
const COUNT: &str = "SELECT count(*) FROM lineitem";
/// Reads every column.
const CHECK: &str =
    "SELECT l_returnflag, l_linestatus, l_shipinstruct, l_shipmode, count(*), sum(l_orderkey),
    sum(l_partkey), sum(l_suppkey), sum(l_linenumber), sum(l_quantity), sum(l_extendedprice), sum(l_discount),
    sum(l_tax), min(l_shipdate), max(l_commitdate), max(l_receiptdate), sum(length(l_comment))
    FROM lineitem GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scale: Scale,
    /// Loads of each engine, each into an empty directory; the median is reported
    #[arg(long, default_value = "3")]
    runs: NonZero<usize>,
    #[command(flatten)]
    output: Output,
}

struct Load {
    seconds: f64,
    cost: Cost,
    input_bytes: u64,
    answer: Answer,
}

pub async fn run(args: Args, setup: &Setup) -> Result<()> {
    let mut report = Report::new("copy", format!("SF{}, the median of {} runs", args.scale.sf, args.runs));
    let csv = setup.scratch.path().join("lineitem.csv");
    let mut file = BufWriter::new(File::create(&csv)?);
    for row in LineItemGenerator::new(args.scale.sf, 1, 1) {
        writeln!(file, "{}", LineItemCsv::new(row))?;
    }
    file.into_inner()?.sync_all()?;
    let mut loads = [Vec::new(), Vec::new()];
    for _ in 0..args.runs.get() {
        let (ours, theirs) = (tideline(setup, args.scale.sf).await?, duckdb(setup, &csv, &mut report).await?);
        report.differences.extend(ours.answer.check(&theirs.answer).err().map(|error| error.to_string()));
        loads.iter_mut().zip([ours, theirs]).for_each(|(loads, load)| loads.push(load));
    }
    let row = |name: &str, value: fn(&Load) -> f64| {
        let median = |loads: &Vec<Load>| Some(median(&mut Vec::from_iter(loads.iter().map(value))));
        (name.to_owned(), loads.iter().map(median).collect())
    };
    let engines = [Replica::NAME, Kind::DuckDbFile.name()];
    let times = [row("Time", |load| load.seconds), row("CPU time", |load| load.cost.cpu_time.as_secs_f64())];
    report.table("The load", Unit::Seconds, &engines, times);
    let sizes = [
        row("Input", |load| load.input_bytes as f64 / MIB),
        row("Written", |load| load.cost.written_bytes as f64 / MIB),
        row("On disk", |load| load.cost.disk_bytes as f64 / MIB),
        row("Peak resident memory", |load| load.cost.peak_resident_bytes as f64 / MIB),
    ];
    report.table("Sizes", Unit::Mebibytes, &engines, sizes);
    report.publish(&args.output)
}

async fn tideline(setup: &Setup, sf: f64) -> Result<Load> {
    eprintln!("Loading the row store");
    let cluster = Cluster::with(&setup.tideline, &["--tpch", &sf.to_string()]).await?;
    let (mut leader, mut replica, table_id) = Leader::start(&cluster, "lineitem").await?;
    let (snapshots, mut session) = (snapshots(&cluster, table_id).await?, replica.session().await?);
    eprintln!("Copying {} regions", snapshots.len());
    let load = async {
        let start = Instant::now();
        leader.copy(&snapshots).await?;
        leader.attend_during(session.integer(COUNT)).await.map(|_| start.elapsed().as_secs_f64())
    };
    let (cost, seconds) = Cost::of(replica.process().id(), cluster.dir(), load).await?;
    let answer = leader.attend_during(session.query(CHECK)).await?;
    let input_bytes = snapshots.iter().map(Snapshot::bytes).sum();
    replica.kill().map(|()| Load { seconds, cost, input_bytes, answer })
}

async fn snapshots(cluster: &Cluster<'_>, table_id: i64) -> Result<Vec<Snapshot>> {
    let (kv, keys) = (cluster.kv().await?, key::record_range(table_id));
    let (read_ts, end) = (kv.pd().timestamp().await?, Bytes::from(keys.end));
    let (mut snapshots, mut next) = (Snapshots::new(table_id, read_ts.get().0)?, Some(keys.start.into()));
    while let Some(start) = next {
        let page = kv.scan(start, &end, read_ts).await?;
        page.pairs.iter().try_for_each(|(key, row)| snapshots.push(key, row))?;
        next = page.next;
    }
    snapshots.finish()
}

async fn duckdb(setup: &Setup, csv: &Path, report: &mut Report) -> Result<Load> {
    let mut peer = Peer::with_tables(setup, Kind::DuckDbFile, &[], report).await?;
    peer.query(&format!("CREATE TABLE lineitem ({COLUMNS})")).await?;
    let (process_id, dir) = (peer.process_id()?, peer.dir().to_owned());
    let copy = format!("COPY lineitem FROM {} (HEADER false, AUTO_DETECT false)", literal(csv));
    let load = async { Ok(peer.query(&copy).await?.seconds + peer.query(COUNT).await?.seconds) };
    let (cost, seconds) = Cost::of(process_id, &dir, load).await?;
    let answer = peer.query(CHECK).await?.answer;
    peer.stop().await?;
    Ok(Load { seconds, cost, input_bytes: csv.metadata()?.len(), answer })
}
