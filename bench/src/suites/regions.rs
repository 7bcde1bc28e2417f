//! What many idle tables cost, each with one row in a region of its own.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use crate::attached::{Cluster, PATIENCE, reaches};
use crate::footprint::Footprint;

/// A leader falls asleep after 20 s without work.
const FALLING_ASLEEP: Duration = Duration::from_secs(35);
/// Three rounds of CheckLeader.
const IDLE: Duration = Duration::from_secs(60);
const MAX_RESTART: Duration = Duration::from_secs(10);
const MAX_IDLE_PERCENT: f64 = 2.0;
const MAX_REGION_BYTES: u64 = 20 << 10;
const MAX_OPEN_FILES: usize = 100;
const ROWS_PER_TRANSACTION: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of tables to measure, in rising order
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_value = "1000,10000")]
    tables: Vec<usize>,
}

struct Figures {
    tables: usize,
    copy: Duration,
    first_answer: Duration,
    ready: Duration,
    idle_percent: f64,
    idle: Footprint,
}

pub async fn run(args: &Args, tideline: &Path) -> Result<()> {
    ensure!(args.tables.is_sorted() && args.tables.first() > Some(&1), "--tables must rise, from 2 or more");
    let cluster = Cluster::start(tideline).await?;
    let baseline = grow(&cluster, 0, 1, Duration::ZERO).await?.idle.resident_bytes;
    let mut all: Vec<Figures> = Vec::new();
    for tables in &args.tables {
        all.push(grow(&cluster, all.last().map_or(1, |last| last.tables), *tables, IDLE).await?);
    }
    println!("With one table, the replica holds {}.\n", ByteSize(baseline));
    println!(
        "| Tables | Copy of the new ones | Restart to first answer | To ready | Idle CPU | Memory a region | Open files |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut is_met = true;
    for Figures { tables, copy, first_answer, ready, idle_percent, idle } in all {
        let region_bytes = idle.resident_bytes.saturating_sub(baseline) / tables as u64;
        println!(
            "| {tables} | {copy:.1?} | {first_answer:.2?} | {ready:.2?} | {idle_percent:.2}% | {} | {} |",
            ByteSize(region_bytes),
            idle.open_files
        );
        is_met &=
            first_answer < MAX_RESTART && idle_percent < MAX_IDLE_PERCENT && idle.open_files < MAX_OPEN_FILES;
        // With few tables, what any replica allocates once outweighs them.
        is_met &= region_bytes < MAX_REGION_BYTES || Some(&tables) != args.tables.last();
    }
    ensure!(is_met, "a target is missed");
    Ok(())
}

/// Adds tables, has them copied, kills the replica, and measures the one that follows.
async fn grow(cluster: &Cluster<'_>, from: usize, tables: usize, idle_for: Duration) -> Result<Figures> {
    eprintln!("Creating tables up to {tables}");
    let (mut writer, numbers) = (cluster.writer.session().await?, Vec::from_iter(from..tables));
    for n in &numbers {
        let columns = "id BIGINT PRIMARY KEY, v BIGINT, name VARCHAR(40), price DECIMAL(12, 2), at DATETIME";
        writer.execute(&format!("CREATE TABLE t{n} ({columns})")).await?;
    }
    for numbers in numbers.chunks(ROWS_PER_TRANSACTION) {
        writer.execute("BEGIN OPTIMISTIC").await?;
        for n in numbers {
            writer.execute(&format!("INSERT INTO t{n} VALUES (1, {n}, 'a name', 1.5, '2020-01-01')")).await?;
        }
        writer.execute("COMMIT").await?;
    }
    eprintln!("Copying");
    let start = Instant::now();
    cluster.serve(&[]).await?.ready(PATIENCE).await?;
    let copy = start.elapsed();

    eprintln!("Restarting");
    let (start, last) = (Instant::now(), tables as i64 - 1);
    let mut replica = cluster.serve(&[]).await?;
    ensure!(reaches(&mut replica, &format!("SELECT v FROM t{last}"), 0).await? == last, "a wrong answer");
    let first_answer = start.elapsed();
    replica.ready(PATIENCE).await?;
    let ready = start.elapsed();
    tokio::time::sleep(FALLING_ASLEEP.min(idle_for)).await;
    let before = Footprint::of(&mut replica)?;
    tokio::time::sleep(idle_for).await;
    let idle = Footprint::of(&mut replica)?;
    let idle_percent = 100.0 * (idle.cpu_time - before.cpu_time).div_duration_f64(idle_for);
    Ok(Figures { tables, copy, first_answer, ready, idle_percent, idle })
}
