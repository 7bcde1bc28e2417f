//! How soon a commit can be read: idle, under load, behind a large transaction, and across GC.
//!
//! Each case starts a row store and a separate `tideline serve`. A wrong answer fails it; a time is only
//! reported.

mod history;
mod latency;
mod locks;
mod rig;
mod samples;
mod writer;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use self::rig::Rig;

#[derive(clap::Args)]
pub struct Args {
    /// The cases to run
    #[arg(long, value_delimiter = ',', default_value = "idle,loaded,pairs,locks,history")]
    cases: Vec<Case>,
    /// A tikv-server executable, to take the place of the embedded store
    #[arg(long, value_name = "PATH")]
    tikv_server: Option<PathBuf>,
    /// How long each measurement of latency lasts, and the large transaction stays open
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Transactions a second beside the scans
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    rate: u32,
    /// The rows that are scanned, and the locks of the large transaction
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    rows: u32,
    /// Writes that are each followed by a read
    #[arg(long, default_value_t = 100_000)]
    pairs: u32,
    /// Updates of the same 1,000 rows, made twice. The default is an hour's worth at 1,000 a second
    #[arg(long, default_value_t = 3_600_000)]
    updates: u32,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Case {
    /// Fresh reads, stamped commits and lone commits, with nothing else running
    Idle,
    /// Stamped commits beside scans on every core and --rate transactions a second
    Loaded,
    /// Write, then read, under every commit protocol
    Pairs,
    /// Fresh reads beside one transaction with --rows locks
    Locks,
    /// Disk use through --updates updates, with a reader pinned across GC
    History,
}

impl Args {
    fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }
}

pub async fn run(args: &Args, tideline: &Path) -> Result<()> {
    for case in &args.cases {
        println!("\n### {case:?}\n");
        let gc_life_time = if matches!(case, Case::History) { history::GC_LIFE_TIME } else { "10m" };
        let mut rig = Rig::start(tideline, args.tikv_server.as_deref(), gc_life_time).await?;
        match case {
            Case::Idle => latency::idle(&mut rig, args).await?,
            Case::Loaded => latency::loaded(&mut rig, args).await?,
            Case::Pairs => latency::pairs(&mut rig, args).await?,
            Case::Locks => locks::run(&mut rig, args).await?,
            Case::History => history::run(&mut rig, args).await?,
        }
        rig.stop().await?;
    }
    Ok(())
}
