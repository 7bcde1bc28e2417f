//! The command line and HTTP. A command's time runs from starting its process to its end.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tideline_bench::answer::Answer;
use tokio::process::Command;

use crate::engine::{Engine, Timed, median};
use crate::replica::Replica;
use crate::report::{Report, Unit};

/// The dashboard reuses a report for half a second, and it is the gathering of one that costs.
const PAUSE_BETWEEN_REQUESTS: Duration = Duration::from_millis(600);
/// High enough not to hold `verify` back.
const VERIFY_RATE: &str = "100GiB";

pub struct Cli<'a> {
    tideline: &'a Path,
    flight_addr: String,
    http_url: String,
}

impl<'a> Cli<'a> {
    pub const NAME: &'static str = "tideline sql";

    pub async fn new(tideline: &'a Path, replica: &Replica) -> Result<Self> {
        Ok(Self {
            tideline,
            flight_addr: replica.server.flight_addr().await?,
            http_url: replica.server.http_url().await?,
        })
    }

    async fn output(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new(self.tideline);
        command.env("TIDELINE_FLIGHT_ADDR", &self.flight_addr);
        command.env("TIDELINE_HTTP_ADDR", self.http_url.trim_start_matches("http://"));
        let output = command.args(args).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Times the commands and pages that have no counterpart. Each must show a word that is expected of it.
    pub async fn report(
        &self,
        replica: &mut Replica,
        rows: u64,
        runs: NonZeroUsize,
        report: &mut Report,
    ) -> Result<()> {
        let (mut lines, last_id) = (Vec::new(), (rows - 1).to_string());
        for format in ["csv", "json", "table"] {
            let args = ["sql", "--format", format, "SELECT * FROM plain"];
            let time = time(runs, Duration::ZERO, &last_id, async || self.output(&args).await).await?;
            lines.push((format!("sql --format {format}, all of plain"), time));
        }
        for table in ["plain", "sliced", "parted", "people", "events", "wide"] {
            let args = ["verify", &format!("test.{table}"), "--rate", VERIFY_RATE];
            let time =
                time(NonZeroUsize::MIN, Duration::ZERO, "equal", async || self.output(&args).await).await?;
            lines.push((format!("verify {table}, once"), time));
        }
        lines.push((
            "status".to_owned(),
            time(runs, Duration::ZERO, "fresh", async || self.output(&["status"]).await).await?,
        ));

        let place = "SELECT table_id, region_id FROM tideline.regions WHERE table_name = 'sliced' LIMIT 1";
        let place = replica.session.query(place).await?.lines().concat().replace('|', "&region=");
        let http = reqwest::Client::builder().no_proxy().build()?;
        for (path, parameters, word) in [
            ("/", String::new(), "Tideline"),
            ("/ready", String::new(), "ready"),
            ("/status", String::new(), "fresh"),
            ("/metrics", String::new(), "sliced"),
            ("/dashboard/view", String::new(), "sliced"),
            ("/dashboard/region", format!("?table={place}"), "sliced"),
        ] {
            let url = format!("{}{path}{parameters}", self.http_url);
            let get = async || Ok(http.get(&url).send().await?.error_for_status()?.text().await?);
            let pause = if path == "/dashboard/view" { PAUSE_BETWEEN_REQUESTS } else { Duration::ZERO };
            lines.push((format!("GET {path}"), time(runs, pause, word, get).await?));
        }
        report.table(&format!("Commands and HTTP, {rows} rows"), Unit::Milliseconds, &[Replica::NAME], lines);
        Ok(())
    }
}

/// The median milliseconds of a call whose text holds `word`, as a line of a table.
async fn time(
    runs: NonZeroUsize,
    pause: Duration,
    word: &str,
    call: impl AsyncFn() -> Result<String>,
) -> Result<Vec<Option<f64>>> {
    let mut milliseconds = Vec::new();
    for _ in 0..runs.get() {
        tokio::time::sleep(pause).await;
        let start = Instant::now();
        let text = call().await?;
        milliseconds.push(start.elapsed().as_secs_f64() * 1e3);
        ensure!(text.contains(word), "there is no {word:?} in {text:.1000}");
    }
    Ok(vec![Some(median(&mut milliseconds))])
}

impl Engine for Cli<'_> {
    /// No cell of the suite's answers is NULL or needs quotes.
    async fn query(&mut self, sql: &str) -> Result<Timed> {
        let start = Instant::now();
        let csv = self.output(&["sql", "--format", "csv", sql]).await?;
        let seconds = start.elapsed().as_secs_f64();
        let rows = csv.lines().skip(1).map(|line| line.split(',').map(str::to_owned).collect());
        Ok(Timed { answer: Answer(rows.collect()), seconds })
    }
}
