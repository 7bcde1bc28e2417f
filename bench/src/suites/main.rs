//! Benchmarks of the `tideline` executable, which they use from outside.
//!
//! A suite with peers runs its engines one after another, each alone on the machine, so that no engine's
//! background work slows another. All get the same rows, statements and threads, and their answers must agree.

mod attached;
mod data;
mod engine;
mod footprint;
mod freshness;
mod memory;
mod peer;
mod regions;
mod report;
mod scan;
mod setup;
mod soak;
mod tpch;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use report::Report;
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
    Scan(BesidePeers),
    /// The time to load TPC-H, and its 22 queries beside DuckDB
    Tpch(BesidePeers),
    /// Peak memory through a transaction, a copy and a backlog that do not fit in it
    Memory(memory::Args),
    /// Restart time, idle CPU and memory with thousands of tables
    Regions(regions::Args),
    /// How soon a commit can be read: idle, under load, behind locks and across GC
    Freshness(freshness::Args),
    /// Bank transfers on real PDs and TiKVs while processes are killed. It needs Go, and times nothing
    Soak(soak::Args),
}

#[derive(clap::Args)]
struct BesidePeers {
    /// The TPC-H scale factor
    #[arg(long, default_value_t = 1.0)]
    sf: f64,

    /// Timed runs of each query, after the warm-up; the median is reported
    #[arg(long, default_value = "11")]
    runs: NonZeroUsize,

    /// Where to write the results [default: target/bench/SUITE.json]
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let tideline = args.tideline.map_or_else(setup::build_tideline, Ok)?;
    match args.suite {
        Suite::Scan(args) => args.run(tideline, scan::run).await,
        Suite::Tpch(args) => args.run(tideline, tpch::run).await,
        Suite::Memory(args) => memory::run(&args, &tideline).await,
        Suite::Regions(args) => regions::run(&args, &tideline).await,
        Suite::Freshness(args) => freshness::run(&args, &tideline).await,
        Suite::Soak(args) => soak::run(args, tideline).await,
    }
}

impl BesidePeers {
    async fn run(self, tideline: PathBuf, suite: impl AsyncFn(&Setup) -> Result<Report>) -> Result<()> {
        ensure!(self.sf > 0.0 && self.sf.is_finite(), "--sf must be a positive number");
        let setup = Setup::prepare(self.sf, self.runs.get(), tideline)?;
        let report = suite(&setup).await?;
        print!("{report}");
        let path = self.json.unwrap_or(setup::directory()?.join(format!("{}.json", report.suite)));
        std::fs::write(&path, serde_json::to_string_pretty(&report)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("Wrote {}", path.display());
        ensure!(report.differences.is_empty(), "{} answers differ", report.differences.len());
        Ok(())
    }
}
