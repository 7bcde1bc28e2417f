//! A running `tideline playground` or `tideline serve`, on free loopback ports.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;

use crate::process::{POLL_INTERVAL, Process};
use crate::session::Session;

/// Asks a listener to choose its own port.
pub const ANY_PORT: &str = "127.0.0.1:0";
const LISTEN_TIMEOUT: Duration = Duration::from_secs(120);

/// A server process. Dropping it sends SIGKILL.
pub struct Server {
    process: Process,
    /// The lines of its output that have the form `Label: value`.
    printed: watch::Receiver<HashMap<String, String>>,
}

impl Server {
    /// Starts `tideline playground` with more arguments.
    pub fn playground(executable: &Path, args: &[&str]) -> Result<Self> {
        Self::start(executable, "playground", &[&["--pd-addr", ANY_PORT], args].concat())
    }

    /// Starts `tideline playground` with no tables, in front of the cluster at `pd`.
    pub fn writer(executable: &Path, pd: &str, args: &[&str]) -> Result<Self> {
        Self::start(executable, "playground", &[&["--empty", "--pd", pd], args].concat())
    }

    /// Starts `tideline serve` with more arguments.
    pub fn serve(executable: &Path, args: &[&str]) -> Result<Self> {
        Self::start(executable, "serve", args)
    }

    fn start(executable: &Path, subcommand: &str, args: &[&str]) -> Result<Self> {
        let mut command = Command::new(executable);
        command.arg(subcommand).args(["--flight-addr", ANY_PORT, "--http-addr", ANY_PORT]).args(args);
        let (sender, printed) = watch::channel(HashMap::new());
        let process = Process::spawn(subcommand, &mut command, move |line| {
            if let Some((label, value)) = line.split_once(':') {
                sender.send_modify(|printed| {
                    printed.entry(label.trim().to_owned()).or_insert_with(|| value.trim().to_owned());
                });
            }
        })?;
        Ok(Self { process, printed })
    }

    /// The playground's PD address.
    pub async fn pd_addr(&self) -> Result<String> {
        self.address("PD").await
    }

    /// The Flight SQL address.
    pub async fn flight_addr(&self) -> Result<String> {
        self.address("Flight SQL").await
    }

    /// The dashboard's URL, without a final slash.
    pub async fn http_url(&self) -> Result<String> {
        self.address("HTTP").await
    }

    /// Opens a new session.
    pub async fn session(&self) -> Result<Session> {
        Session::connect(&self.flight_addr().await?).await
    }

    /// Waits until `GET /ready` gives 200.
    pub async fn ready(&mut self, timeout: Duration) -> Result<()> {
        let url = format!("{}/ready", self.http_url().await?);
        let http = reqwest::Client::builder().no_proxy().timeout(timeout).build()?;
        let start = Instant::now();
        loop {
            let response = http.get(&url).send().await;
            self.process.check_running()?;
            let response = response?;
            if response.status().is_success() {
                return Ok(());
            }
            ensure!(start.elapsed() < timeout, "not ready after {timeout:?}: {}", response.text().await?);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// One sample of `GET /metrics`, named with its labels.
    pub async fn metric(&self, name: &str) -> Result<f64> {
        let url = format!("{}/metrics", self.http_url().await?);
        let text = reqwest::Client::builder().no_proxy().build()?.get(url).send().await?.text().await?;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no metric {name}"))?.parse()?)
    }

    /// Sends SIGKILL, and fails unless the server ran until then.
    pub fn kill(mut self) -> Result<()> {
        self.process.check_running()
    }

    /// The process, to look at.
    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    /// Sends SIGTERM, and fails unless the server ran until then and ends cleanly.
    pub async fn stop(self) -> Result<()> {
        let status = self.process.terminate().await?;
        ensure!(status.success(), "after SIGTERM the server ended with {status}");
        Ok(())
    }

    async fn address(&self, label: &str) -> Result<String> {
        let mut printed = self.printed.clone();
        let found = tokio::time::timeout(LISTEN_TIMEOUT, printed.wait_for(|lines| lines.contains_key(label)))
            .await
            .with_context(|| format!("the server printed no {label} address in {LISTEN_TIMEOUT:?}"))?
            .with_context(|| format!("the server ended before it printed its {label} address"))?;
        Ok(found[label].clone())
    }
}
