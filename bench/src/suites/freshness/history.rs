//! What the replica stores while the same rows are updated over and over and GC follows behind.
//!
//! Time is compressed: the updates come as fast as they can, and the cluster keeps a few seconds of them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use tideline_bench::session::Session;
use tokio::time::sleep;

use super::Args;
use super::rig::Rig;
use crate::attached::PATIENCE;

pub const GC_LIFE_TIME: &str = "2s";
const ROWS: i64 = 1000;
const SUM: &str = "SELECT sum(v) FROM hot";
/// Long enough for a checkpoint, which is what frees the files that compaction has replaced.
const CHECKPOINT_TIME: Duration = Duration::from_secs(65);
const POLL: Duration = Duration::from_millis(200);

pub async fn run(rig: &mut Rig, args: &Args) -> Result<()> {
    let table = rig.create("hot", ROWS).await?;
    let (mut session, mut pinned) = (rig.replica.session().await?, rig.replica.session().await?);
    pinned.execute("START TRANSACTION READ ONLY").await?;
    let rounds = (i64::from(args.updates) / ROWS).max(1);
    let mut update = async |name: &str, span: Range<i64>| {
        for round in span.clone() {
            table.set(0..ROWS, |row| row + round + 1).await?;
        }
        let (updates, sum) = (span.end * ROWS, session.integer(SUM).await?);
        ensure!(sum == (0..ROWS).sum::<i64>() + updates, "after {updates} updates the sum is {sum}");
        collected(rig).await?;
        report(rig, &mut session, name, updates).await
    };
    println!("| After GC | Updates so far | The table's files | The data directory |\n|---|--:|--:|--:|");
    update("With a reader pinned at the start", 0..rounds).await?;
    let sum = pinned.integer(SUM).await?;
    ensure!(sum == (0..ROWS).sum::<i64>(), "the pinned reader's sum is {sum}");
    pinned.execute("COMMIT").await?;
    update("With none", rounds..2 * rounds).await?;
    println!("\nThe pinned reader got its snapshot.");
    Ok(())
}

/// Waits until the cluster's GC has passed every update so far, and the replica has had time to follow.
async fn collected(rig: &Rig) -> Result<()> {
    let (pd, start) = (rig.kv.pd(), Instant::now());
    let now = pd.timestamp().await?.get();
    while pd.gc_safe_point().await? < now {
        ensure!(start.elapsed() < PATIENCE, "GC does not pass {now}");
        sleep(POLL).await;
    }
    sleep(CHECKPOINT_TIME).await;
    Ok(())
}

async fn report(rig: &Rig, session: &mut Session, name: &str, updates: i64) -> Result<()> {
    let files = ByteSize(session.table_status("hot", "disk_bytes").await?.cast_unsigned());
    let directory = ByteSize(rig.replica.metric("tideline_disk_used_bytes").await? as u64);
    println!("| {name} | {updates} | {files} | {directory} |");
    Ok(())
}
