//! A row store, real or embedded, with a replica in a process of its own.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tideline_bench::process::Process;
use tideline_bench::server::{ANY_PORT, Server};
use tideline_cluster::{Kv, Pd};

use super::writer::Table;
use crate::attached::{PATIENCE, reaches};
use crate::setup::SOURCES;
use crate::soak::free_address;

pub struct Rig {
    pub playground: Server,
    pub replica: Server,
    pub kv: Kv,
    tikv: Option<Process>,
    _dir: TempDir,
}

impl Rig {
    pub async fn start(tideline: &Path, tikv_server: Option<&Path>, gc_life_time: &str) -> Result<Self> {
        let (dir, stores) = (tempfile::tempdir()?, if tikv_server.is_some() { "0" } else { "1" });
        let args = ["--empty", "--replicas", "0", "--stores", stores, "--gc-life-time", gc_life_time];
        let mut playground = Server::playground(tideline, &args)?;
        let pd = playground.pd_addr().await?;
        let start_tikv = |executable| {
            let mut command = Command::new(executable);
            command
                .args(["--pd", &pd, "--addr", &free_address()?, "--data-dir"])
                .arg(dir.path().join("tikv"));
            command.arg("--config").arg(Path::new(SOURCES).join("../tests/system/tikv.toml"));
            Process::spawn("tikv", &mut command, drop)
        };
        let tikv = tikv_server.map(start_tikv).transpose()?;
        playground.ready(PATIENCE).await?;

        let data = dir.path().join("replica");
        let data = data.to_str().context("a name is not UTF-8")?;
        let mut replica =
            Server::serve(tideline, &["--pd", &pd, "--dir", data, "--tables", "test.*", "--addr", ANY_PORT])?;
        replica.ready(PATIENCE).await?;
        Ok(Self { playground, replica, kv: Kv::new(Pd::connect(&[pd]).await?), tikv, _dir: dir })
    }

    /// Creates a table of `id` and `v` with `rows` rows from id 0, and waits until the replica has them.
    pub async fn create(&mut self, name: &str, rows: i64) -> Result<Table> {
        let create = format!("CREATE TABLE {name} (id BIGINT PRIMARY KEY, v BIGINT)");
        self.playground.session().await?.execute(&create).await?;
        let count = format!("SELECT count(*) FROM {name}");
        reaches(&mut self.replica, &count, 0).await?;
        let id = self.replica.session().await?.table_status(name, "table_id").await?;
        let table = Table::new(self.kv.clone(), id);
        table.fill(0..rows).await?;
        reaches(&mut self.replica, &count, rows).await.map(|_| table)
    }

    /// Fails unless every process ran until now.
    pub async fn stop(self) -> Result<()> {
        self.replica.stop().await?;
        self.tikv.map_or(Ok(()), |mut tikv| tikv.check_running())?;
        self.playground.stop().await
    }
}
