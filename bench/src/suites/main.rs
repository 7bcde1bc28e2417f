//! Benchmarks beside DuckDB and ClickHouse.
//!
//! A suite runs its engines one after another, each alone on the machine, so that no engine's background work
//! slows another. All get the same rows, statements and threads, and their answers must agree.

mod data;
mod engine;
mod peer;
mod report;
mod scan;
mod setup;
mod soak;
mod tpch;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use setup::Setup;

/// Times Tideline beside its peers, and fails if their answers differ
#[derive(Parser)]
struct Args {
    suite: Suite,

    /// The TPC-H scale factor
    #[arg(long, default_value_t = 1.0)]
    sf: f64,

    /// Timed runs of each query, after the warm-up; the median is reported
    #[arg(long, default_value = "11")]
    runs: NonZeroUsize,

    /// The executable to measure [default: build it with `cargo build --release`]
    #[arg(long, value_name = "PATH")]
    tideline: Option<PathBuf>,

    /// Where to write the results [default: target/bench/SUITE.json]
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,

    #[command(flatten)]
    soak: soak::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// Seven queries on `lineitem`, with 0%, 1% and 10% of its rows updated
    Scan,
    /// The time to load TPC-H, and its 22 queries
    Tpch,
    /// Bank transfers on real PDs and TiKVs while processes are killed. It needs Go, and times nothing
    Soak,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(args.sf > 0.0 && args.sf.is_finite(), "--sf must be a positive number");
    let tideline = args.tideline.map_or_else(setup::build_tideline, Ok)?;
    let setup = |tideline| Setup::prepare(args.sf, args.runs.get(), tideline);
    let report = match args.suite {
        Suite::Scan => scan::run(&setup(tideline)?).await?,
        Suite::Tpch => tpch::run(&setup(tideline)?).await?,
        Suite::Soak => return soak::run(args.soak, tideline).await,
    };
    print!("{report}");
    let path = args.json.unwrap_or(setup::directory()?.join(format!("{}.json", report.suite)));
    std::fs::write(&path, serde_json::to_string_pretty(&report)?)
        .with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("Wrote {}", path.display());
    ensure!(report.differences.is_empty(), "{} answers differ", report.differences.len());
    Ok(())
}
