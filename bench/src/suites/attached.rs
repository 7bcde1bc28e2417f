//! A playground without a replica, and a separate `tideline serve` that comes and goes on one directory.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tideline_bench::server::{ANY_PORT, Server};
use tideline_cluster::{Kv, Pd};

/// The bound on every wait.
pub const PATIENCE: Duration = Duration::from_secs(30 * 60);
const POLL: Duration = Duration::from_millis(100);

pub struct Cluster<'a> {
    pub writer: Server,
    tideline: &'a Path,
    dir: TempDir,
}

impl<'a> Cluster<'a> {
    pub async fn start(tideline: &'a Path) -> Result<Self> {
        Self::with(tideline, &["--empty"]).await
    }

    /// Starts the playground with these arguments.
    pub async fn with(tideline: &'a Path, args: &[&str]) -> Result<Self> {
        let mut writer = Server::playground(tideline, &[args, &["--replicas", "0"]].concat())?;
        writer.ready(PATIENCE).await?;
        Ok(Self { writer, tideline, dir: tempfile::tempdir()? })
    }

    /// Starts the replica, and does not wait for it.
    pub async fn serve(&self, more: &[&str]) -> Result<Server> {
        self.serve_at(ANY_PORT, "test.*", more).await
    }

    /// As [`Self::serve`], with its Raft address and its tables.
    pub async fn serve_at(&self, addr: &str, tables: &str, more: &[&str]) -> Result<Server> {
        let (pd, dir) =
            (self.writer.pd_addr().await?, self.dir.path().to_str().context("a name is not UTF-8")?);
        let args = ["--pd", &pd, "--dir", dir, "--tables", tables, "--addr", addr];
        Server::serve(self.tideline, &[&args, more].concat())
    }

    /// The replica's data directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A client of the row store.
    pub async fn kv(&self) -> Result<Kv> {
        Ok(Kv::new(Pd::connect(&[self.writer.pd_addr().await?]).await?))
    }
}

/// Repeats a query that gives one integer until that is at least `least`, and returns it.
pub async fn reaches(server: &mut Server, sql: &str, least: i64) -> Result<i64> {
    let (start, mut session) = (Instant::now(), server.session().await?);
    loop {
        let answer = session.integer(sql).await;
        server.process().check_running()?;
        match answer {
            Ok(value) if value >= least => return Ok(value),
            other => ensure!(start.elapsed() < PATIENCE, "{sql} still gives {other:?}"),
        }
        tokio::time::sleep(POLL).await;
    }
}
