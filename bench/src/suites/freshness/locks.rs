//! Fresh reads of a table while one transaction locks many rows of it, waits, and commits.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::Args;
use super::rig::Rig;
use super::samples::{Samples, print_heading};

const OLD_ROWS: i64 = 1000;
const READ_INTERVAL: Duration = Duration::from_millis(10);
const USUAL_TIME: Duration = Duration::from_secs(5);
const MAX_COMMIT_ATTEMPTS: usize = 100;

pub async fn run(rig: &mut Rig, args: &Args) -> Result<()> {
    let table = rig.create("locked", OLD_ROWS).await?;
    let (rows, start_ts) = (OLD_ROWS..OLD_ROWS + i64::from(args.rows), table.timestamp().await?);
    print_heading();
    let wait = async |time| {
        sleep(time).await;
        Ok(())
    };
    read_during(rig, "A read before", &[OLD_ROWS], wait(USUAL_TIME)).await?;
    read_during(rig, "While the locks come", &[OLD_ROWS], table.lock(rows.clone(), start_ts)).await?;
    read_during(rig, "While they are held", &[OLD_ROWS], wait(args.duration())).await?;

    let commit = async {
        for _ in 0..MAX_COMMIT_ATTEMPTS {
            let commit_ts = table.timestamp().await?;
            if table.commit(rows.start..rows.start + 1, start_ts, commit_ts).await? {
                ensure!(table.commit(rows.clone(), start_ts, commit_ts).await?, "a secondary was pushed");
                return Ok(());
            }
        }
        anyhow::bail!("readers pushed the commit back {MAX_COMMIT_ATTEMPTS} times")
    };
    read_during(rig, "While they commit", &[OLD_ROWS, rows.end], commit).await?;
    read_during(rig, "After", &[rows.end], wait(USUAL_TIME)).await?;
    println!("\nThe transaction committed, and every read saw all of its {} rows or none.", args.rows);
    Ok(())
}

/// Times reads for as long as `work` lasts. Each must count one of the `right` numbers of rows.
async fn read_during(
    rig: &Rig,
    name: &str,
    right: &[i64],
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut reader, mut samples, is_done) =
        (rig.replica.session().await?, Samples::default(), Cell::new(false));
    reader.execute("SET tideline_max_wait = 600000").await?;
    let read = async {
        while !is_done.get() {
            let start = Instant::now();
            let count = reader.integer("SELECT count(*) FROM locked").await?;
            samples.since(start);
            ensure!(right.contains(&count), "{name}: there are {count} rows");
            sleep(READ_INTERVAL).await;
        }
        Ok(())
    };
    tokio::try_join!(read, async { work.await.map(|()| is_done.set(true)) })?;
    samples.print(name);
    Ok(())
}
