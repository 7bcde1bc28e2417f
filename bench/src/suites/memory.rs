//! Replicates several times as much data as the replica has memory, three ways, and kills it halfway.

use std::fmt::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tideline_bench::server::Server;
use tideline_bench::session::Session;

use crate::attached::{Cluster, PATIENCE, reaches};
use crate::footprint::Footprint;

/// Peak memory must stay below this many times the limit.
const ALLOWANCE: f64 = 1.25;
const STATEMENT_BYTES: u64 = 2 << 20;
/// A leader keeps 72 MiB of log. With no more than this in a region, a backlog needs no snapshot.
const BACKLOG_REGION_BYTES: u64 = 16 << 20;
/// Rows are pieces of a text of this size, which is too large for compression to see them repeat.
const TEXT_BYTES: usize = 64 << 20;
const ROWS_HERE: &str = "SELECT `rows` FROM tideline.tables";

#[derive(clap::Args)]
pub struct Args {
    /// The replica's memory
    #[arg(long, value_name = "SIZE", default_value = "512MiB")]
    memory_limit: ByteSize,
    /// The data of each case. The row store needs up to five times as much memory
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    size: ByteSize,
    /// The size of a row. Up to 255 bytes, TiKV keeps it in its lock
    #[arg(long, value_name = "SIZE", default_value = "1KiB")]
    row_size: ByteSize,
    /// The cases to run
    #[arg(long, value_delimiter = ',', default_value = "transaction,copy,backlog")]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Case {
    /// One transaction inserts all rows. The kill comes when half of its locks are here
    Transaction,
    /// The replica attaches to a full table
    Copy,
    /// The rows are inserted while the replica is down, and come by the Raft log
    Backlog,
}

pub async fn run(args: &Args, tideline: &Path) -> Result<()> {
    ensure!((1..=args.size.0.min(STATEMENT_BYTES)).contains(&args.row_size.0), "--row-size is out of range");
    let mut lines = Vec::new();
    for case in &args.cases {
        eprintln!("Running {case:?}");
        lines.push((case, args.measure(*case, tideline).await?));
    }
    println!(
        "{} in {} rows of {}, with --memory-limit {}\n",
        args.size,
        args.rows(),
        args.row_size,
        args.memory_limit
    );
    println!(
        "| Case | Killed at | Peak before | Peak after | Of the limit | Seconds |\n|---|---|---|---|---|---|"
    );
    let ratio = |outcome: &Outcome| {
        outcome.peak_bytes[0].max(outcome.peak_bytes[1]) as f64 / args.memory_limit.0 as f64
    };
    for (case, outcome @ Outcome { killed_at, peak_bytes, seconds }) in &lines {
        let ([before, after], percent) = (peak_bytes.map(ByteSize), killed_at * 100 / args.rows());
        println!("| {case:?} | {percent}% | {before} | {after} | {:.2}× | {seconds:.0} |", ratio(outcome));
    }
    ensure!(
        lines.iter().all(|(_, outcome)| ratio(outcome) < ALLOWANCE),
        "a peak is over {ALLOWANCE}× the limit"
    );
    Ok(())
}

struct Outcome {
    killed_at: i64,
    /// Of the replica that was killed, and of the one after it, its final scan included.
    peak_bytes: [u64; 2],
    /// From the first start to the right answer.
    seconds: f64,
}

impl Args {
    fn rows(&self) -> i64 {
        self.size.0.div_ceil(self.row_size.0) as i64
    }

    async fn measure(&self, case: Case, tideline: &Path) -> Result<Outcome> {
        let cluster = Cluster::start(tideline).await?;
        let (mut writer, limit) = (cluster.writer.session().await?, self.memory_limit.0.to_string());
        let serve = async || cluster.serve(&["--memory-limit", &limit]).await;
        writer.execute("CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT, pad LONGTEXT)").await?;
        if case == Case::Backlog {
            let step = BACKLOG_REGION_BYTES / (self.row_size.0 + 100);
            let bounds = Vec::from_iter((0..self.rows()).step_by(step as usize).map(|id| format!("({id})")));
            writer.execute(&format!("SPLIT TABLE t BY {}", bounds.join(","))).await?;
        }
        if case != Case::Copy {
            serve().await?.ready(PATIENCE).await?;
        }
        if case == Case::Transaction {
            writer.execute("BEGIN OPTIMISTIC").await?;
        }
        let last_letters = self.insert(&mut writer).await?;

        let (mut first, start) = (serve().await?, Instant::now());
        let progress = match case {
            Case::Transaction => "SELECT coalesce(sum(locks), 0) FROM tideline.locks",
            Case::Copy | Case::Backlog => ROWS_HERE,
        };
        if case == Case::Transaction {
            first.ready(PATIENCE).await?;
        }
        let commit = async { if case == Case::Transaction { writer.execute("COMMIT").await } else { Ok(0) } };
        let kill = async {
            let killed_at = reaches(&mut first, progress, self.rows() / 2).await?;
            let peak_bytes = Footprint::of(&mut first)?.peak_resident_bytes;
            drop(first);
            Ok((killed_at, peak_bytes, serve().await?))
        };
        let (_, (killed_at, before, mut second)) = tokio::try_join!(commit, kill)?;
        ensure!(killed_at < self.rows(), "the kill came too late; use a larger --size");
        self.check(&mut second, last_letters).await?;
        let peak_bytes = [before, Footprint::of(&mut second)?.peak_resident_bytes];
        Ok(Outcome { killed_at, peak_bytes, seconds: start.elapsed().as_secs_f64() })
    }

    /// Inserts all rows, and returns how many of them end in `x`.
    async fn insert(&self, writer: &mut Session) -> Result<i64> {
        let (mut rng, width) = (StdRng::seed_from_u64(1), self.row_size.0 as usize);
        let text = Alphanumeric.sample_string(&mut rng, TEXT_BYTES);
        let (step, mut count) = (STATEMENT_BYTES / (self.row_size.0 + 20) + 1, 0);
        for first in (0..self.rows()).step_by(step as usize) {
            let mut sql = String::from("INSERT INTO t VALUES ");
            for id in first..self.rows().min(first + step as i64) {
                let pad = &text[rng.random_range(0..TEXT_BYTES - width)..][..width];
                count += i64::from(pad.ends_with('x'));
                write!(sql, "({id},{},'{pad}'),", id % 1000)?;
            }
            writer.execute(sql.trim_end_matches(',')).await?;
        }
        Ok(count)
    }

    /// Reads every byte of the table.
    async fn check(&self, replica: &mut Server, ending_in_x: i64) -> Result<()> {
        let count = reaches(replica, "SELECT count(*) FROM t", 0).await?;
        let mut reader = replica.session().await?;
        let sum = reader.integer("SELECT sum(v) FROM t").await?;
        let found = (count, sum, reader.integer("SELECT count(*) FROM t WHERE pad LIKE '%x'").await?);
        let expected = (self.rows(), (0..self.rows()).map(|id| id % 1000).sum(), ending_in_x);
        ensure!(found == expected, "the replica answers {found:?}, not {expected:?}");
        Ok(())
    }
}
