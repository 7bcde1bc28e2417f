//! The time from a commit to its first appearance, and the proof that it always appears.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tideline_bench::bank::Protocol;
use tokio::time::{interval, sleep};

use super::Args;
use super::rig::Rig;
use super::samples::{Applied, Samples, print_heading};
use super::writer::Table;
use crate::footprint::Footprint;

const SMALL_ROWS: i64 = 1000;
const STAMP_INTERVAL: Duration = Duration::from_millis(10);
/// Shorter than a leader's heartbeat of 2 s and out of step with it, and far longer than a commit takes.
const QUIET: Duration = Duration::from_millis(730);
/// The transactions of the load that can be under way at once. Each writer has rows of its own.
const WRITERS: u32 = 50;
const SCANNERS_PER_CORE: usize = 2;
const SCAN: &str = "SELECT v % 1000 AS g, count(*), sum(v), max(id) FROM big GROUP BY g ORDER BY g LIMIT 1";

pub async fn idle(rig: &mut Rig, args: &Args) -> Result<()> {
    let table = rig.create("stamps", SMALL_ROWS).await?;
    let (mut reader, mut reads, end) = (rig.replica.session().await?, Samples::default(), deadline(args));
    while Instant::now() < end {
        let start = Instant::now();
        let sum = reader.integer("SELECT sum(v) FROM stamps").await?;
        reads.since(start);
        ensure!(sum == (0..SMALL_ROWS).sum::<i64>(), "the sum is {sum}");
    }
    print_heading();
    reads.print("A fresh read of 1,000 rows");
    stamp(rig, &table, deadline(args)).await?.print("Acknowledged to read");

    sleep(QUIET).await;
    let (before, end) = (Applied::read(&rig.replica).await?, deadline(args));
    while Instant::now() < end {
        table.fill(0..1).await?;
        sleep(QUIET).await;
    }
    Applied::read(&rig.replica).await?.print_since(&before, "A lone commit to applied, with no reader");
    Ok(())
}

pub async fn loaded(rig: &mut Rig, args: &Args) -> Result<()> {
    rig.create("big", args.rows.into()).await?;
    let (stamps, busy) = (rig.create("stamps", SMALL_ROWS).await?, rig.create("busy", 0).await?);
    let cores = std::thread::available_parallelism()?.get();
    let (before, cpu_before) =
        (Applied::read(&rig.replica).await?, Footprint::of(&mut rig.replica)?.cpu_time);
    let (start, end, commits, scans) = (Instant::now(), deadline(args), Cell::new(0), Cell::new(0));

    let period = Duration::from_secs(WRITERS.into()) / args.rate;
    let write = async |writer: u32| {
        sleep(period * writer / WRITERS).await;
        let (mut turns, mut row) = (interval(period), i64::from(writer));
        while turns.tick().await.into_std().max(Instant::now()) < end {
            busy.fill(row..row + 1).await?;
            row += i64::from(WRITERS);
            commits.update(|count| count + 1);
        }
        anyhow::Ok(())
    };
    let scan = async |_| {
        let mut session = rig.replica.session().await?;
        while Instant::now() < end {
            session.batches(SCAN).await?;
            scans.update(|count| count + 1);
        }
        anyhow::Ok(())
    };
    let (writers, scanners) = ((0..WRITERS).map(write), (0..cores * SCANNERS_PER_CORE).map(scan));
    let (.., stamped) =
        tokio::try_join!(try_join_all(writers), try_join_all(scanners), stamp(rig, &stamps, end))?;
    let (seconds, cpu) =
        (start.elapsed().as_secs_f64(), Footprint::of(&mut rig.replica)?.cpu_time - cpu_before);
    let found = rig.replica.session().await?.integer("SELECT count(*) FROM busy").await?;
    ensure!(found == i64::from(commits.get()), "{found} of {} commits can be read", commits.get());

    print_heading();
    stamped.print("Acknowledged to read");
    Applied::read(&rig.replica).await?.print_since(&before, "Commit to applied");
    let [commits, scans] = [commits, scans].map(|count: Cell<u32>| f64::from(count.get()) / seconds);
    let busy_cores = cpu.as_secs_f64() / seconds;
    println!(
        "\n{commits:.0} transactions and {scans:.0} scans a second. The replica took {busy_cores:.2} of {cores} cores."
    );
    Ok(())
}

fn deadline(args: &Args) -> Instant {
    Instant::now() + args.duration()
}

/// Commits rising stamps, and times each from its acknowledgement until a reader has it.
async fn stamp(rig: &Rig, table: &Table, end: Instant) -> Result<Samples> {
    let (mut reader, mut samples) = (rig.replica.session().await?, Samples::default());
    for stamp in (1..).take_while(|_| Instant::now() < end) {
        table.set(0..1, |_| stamp).await?;
        let acknowledged = Instant::now();
        let seen = reader.integer("SELECT v FROM stamps WHERE id = 0").await?;
        samples.since(acknowledged);
        ensure!(seen == stamp, "stamp {stamp} was acknowledged, and the next read gave {seen}");
        sleep(STAMP_INTERVAL).await;
    }
    Ok(samples)
}

/// All protocols run at once in the same two regions, so that each reader meets the others' locks. Every
/// other write spans both regions, and is acknowledged while its secondary is still locked.
pub async fn pairs(rig: &mut Rig, args: &Args) -> Result<()> {
    const FAR: usize = 500;
    rig.create("pairs", SMALL_ROWS).await?;
    rig.playground.session().await?.execute(&format!("SPLIT TABLE pairs BY ({FAR})")).await?;
    let each = i64::from(args.pairs.div_ceil(Protocol::ALL.len() as u32));
    let run = async |(near, protocol): (usize, Protocol)| {
        let (mut writer, mut reader) = (rig.playground.session().await?, rig.replica.session().await?);
        protocol.select(&mut writer).await?;
        let mut samples = Samples::default();
        for stamp in 0..each {
            let ids = if stamp % 2 == 0 { format!("{near}") } else { format!("{near}, {}", near + FAR) };
            let update = format!("UPDATE pairs SET v = {} WHERE id IN ({ids})", -1 - stamp);
            // A statement on its own is first tried optimistically, in either mode.
            for statement in ["BEGIN", &update, "COMMIT"] {
                writer.execute(statement).await?;
            }
            let acknowledged = Instant::now();
            let seen = -1 - reader.integer(&format!("SELECT max(v) FROM pairs WHERE id IN ({ids})")).await?;
            samples.since(acknowledged);
            ensure!(seen == stamp, "{protocol:?} acknowledged {stamp}, and the next read gave {seen}");
        }
        Ok((protocol, samples))
    };
    let outcomes = try_join_all(Protocol::ALL.into_iter().enumerate().map(run)).await?;
    print_heading();
    outcomes.into_iter().for_each(|(protocol, samples)| samples.print(&format!("{protocol:?}")));
    println!("\nAll {} reads saw their write.", each * Protocol::ALL.len() as i64);
    Ok(())
}
