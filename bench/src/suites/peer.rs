//! DuckDB, DataFusion and ClickHouse, each embedded in a Python process (`peer.py`) that times it from within.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::engine::{Engine, Timed};
use crate::report::Report;
use crate::setup::{self, SOURCES, Setup};

/// DuckDB compresses a database in a file but not one in memory. Neither is faster on every query, so both
/// are timed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    DuckDbFile,
    DuckDbMemory,
    DataFusionMemory,
    DataFusionParquet,
    ClickHouse,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::DuckDbFile => "DuckDB file",
            Self::DuckDbMemory => "DuckDB memory",
            Self::DataFusionMemory => "DataFusion memory",
            Self::DataFusionParquet => "DataFusion Parquet",
            Self::ClickHouse => "ClickHouse",
        }
    }

    /// Its name on a command line.
    pub fn flag(self) -> String {
        self.name().to_lowercase().replace(' ', "-")
    }
}

pub struct Peer {
    kind: Kind,
    child: Child,
    statements: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
    database: TempDir,
}

impl Peer {
    /// Starts a peer on an empty database.
    pub fn start(setup: &Setup, kind: Kind) -> Result<Self> {
        eprintln!("Loading {}", kind.name());
        let database = tempfile::tempdir_in(&setup.scratch)?;
        let mut child = Command::new(&setup.python)
            .arg(Path::new(SOURCES).join("peer.py"))
            .arg(kind.flag())
            .arg(database.path())
            .arg(setup::threads().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let statements = child.stdin.take().expect("it is piped");
        let replies = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        Ok(Self { kind, child, statements, replies, database })
    }

    /// Starts a peer with a table for each Parquet file, and reports its version.
    pub async fn with_tables(
        setup: &Setup,
        kind: Kind,
        files: &[(&str, PathBuf)],
        report: &mut Report,
    ) -> Result<Self> {
        let mut peer = Self::start(setup, kind)?;
        for (table, file) in files {
            peer.import(table, file).await?;
        }
        report.versions.insert(kind.name(), peer.version().await?);
        Ok(peer)
    }

    /// Makes a table of a Parquet file. All but DataFusion on Parquet copy it into their own form.
    pub async fn import(&mut self, table: &str, file: &Path) -> Result<()> {
        let file = literal(file);
        let external = |name: &str| format!("CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION {file}");
        let sql = match self.kind {
            Kind::DuckDbFile | Kind::DuckDbMemory => {
                format!("CREATE TABLE {table} AS FROM read_parquet({file})")
            }
            Kind::DataFusionMemory => {
                self.query(&external(&format!("{table}_file"))).await?;
                format!("CREATE TABLE {table} AS SELECT * FROM {table}_file")
            }
            Kind::DataFusionParquet => external(table),
            Kind::ClickHouse => bail!("a table of ClickHouse needs a definition of its own"),
        };
        self.query(&sql).await.map(drop)
    }

    pub fn process_id(&self) -> Result<u32> {
        self.child.id().context("the peer has ended")
    }

    /// Where its database is.
    pub fn dir(&self) -> &Path {
        self.database.path()
    }

    pub async fn version(&mut self) -> Result<String> {
        Ok(self.query("SELECT version()").await?.answer.lines().concat())
    }

    /// Returns once the process is gone, and takes no more of the machine.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.statements);
        let status = self.child.wait().await?;
        ensure!(status.success(), "{} ended with {status}", self.kind.name());
        Ok(())
    }
}

impl Engine for Peer {
    async fn query(&mut self, sql: &str) -> Result<Timed> {
        self.statements.write_all(format!("{}\n", serde_json::to_string(sql)?).as_bytes()).await?;
        let reply = self.replies.next_line().await?;
        let reply = reply.with_context(|| format!("{} ended on `{sql}`", self.kind.name()))?;
        serde_json::from_str::<Result<Timed, String>>(&reply)?.map_err(|error| anyhow!("`{sql}`: {error}"))
    }
}

/// A path as an SQL string.
pub fn literal(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', "''"))
}
