//! Benchmarks of the `tideline` executable, which they use from outside.
//!
//! A suite with peers runs its engines one after another, each alone on the machine, so that no engine's
//! background work slows another. All get the same rows, statements and threads, and their answers must agree.

mod apply;
mod attached;
mod chart;
mod clickbench;
mod copy;
mod data;
mod engine;
mod features;
mod footprint;
mod freshness;
mod htap;
mod leader;
mod loader;
mod memory;
mod peer;
mod regions;
mod replica;
mod report;
mod scan;
mod setup;
mod soak;
mod tpch;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use setup::Setup;

/// Measures Tideline, and fails if an answer is wrong
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    suite: Suite,

    /// The executable to measure [default: build it with `cargo build --release`]
    #[arg(long, value_name = "PATH", global = true)]
    tideline: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Suite {
    /// Seven queries on `lineitem`, with 0%, 1% and 10% of its rows updated, beside DuckDB and ClickHouse
    Scan(scan::Args),
    /// TPC-H's 22 queries beside DuckDB and DataFusion: warm, cold and with a small cache; reads by key; `SELECT *`
    Tpch(tpch::Args),
    /// ClickBench's 43 query shapes on generated rows, beside DuckDB
    Clickbench(clickbench::Args),
    /// Collations, JSON, wide tables, regions, partitions, AS OF, commands and HTTP, on small and large tables
    Features(features::Args),
    /// Random updates from the Raft log, as fast as they are taken, beside ClickHouse's inserts
    Apply(apply::Args),
    /// The first copy of `lineitem` from snapshots, beside DuckDB's load from CSV
    Copy(copy::Args),
    /// CH-benCHmark's 22 queries with and without TPC-C's writes, checked against DuckDB
    Htap(htap::Args),
    /// Peak memory through a transaction, a copy and a backlog that do not fit in it
    Memory(memory::Args),
    /// Restart time, idle CPU and memory with thousands of tables
    Regions(regions::Args),
    /// How soon a commit can be read: idle, under load, behind locks and across GC
    Freshness(freshness::Args),
    /// Bank transfers on real PDs and TiKVs while processes are killed. It needs Go, and times nothing
    Soak(soak::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let tideline = args.tideline.map_or_else(setup::build_tideline, Ok)?;
    match args.suite {
        Suite::Scan(args) => scan::run(args, &Setup::prepare(tideline)?).await,
        Suite::Tpch(args) => tpch::run(args, &Setup::prepare(tideline)?).await,
        Suite::Features(args) => features::run(args, &Setup::prepare(tideline)?).await,
        Suite::Clickbench(args) => clickbench::run(args, &Setup::prepare(tideline)?).await,
        Suite::Apply(args) => apply::run(args, &Setup::prepare(tideline)?).await,
        Suite::Copy(args) => copy::run(args, &Setup::prepare(tideline)?).await,
        Suite::Htap(args) => htap::run(args, &Setup::prepare(tideline)?).await,
        Suite::Memory(args) => memory::run(&args, &tideline).await,
        Suite::Regions(args) => regions::run(&args, &tideline).await,
        Suite::Freshness(args) => freshness::run(&args, &tideline).await,
        Suite::Soak(args) => soak::run(args, tideline).await,
    }
}
