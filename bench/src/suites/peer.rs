//! DuckDB and ClickHouse, each embedded in a Python process (`peer.py`) that times it from within.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::engine::{Engine, Timed};
use crate::setup::{SOURCES, Setup};

/// DuckDB compresses a database in a file but not one in memory. Neither is faster on every query, so both
/// are timed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    DuckDbFile,
    DuckDbMemory,
    ClickHouse,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::DuckDbFile => "DuckDB file",
            Self::DuckDbMemory => "DuckDB memory",
            Self::ClickHouse => "ClickHouse",
        }
    }
}

pub struct Peer {
    kind: Kind,
    child: Child,
    statements: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
    _database: TempDir,
}

impl Peer {
    /// Starts a peer on an empty database.
    pub fn start(setup: &Setup, kind: Kind) -> Result<Self> {
        eprintln!("Loading {}", kind.name());
        let database = tempfile::tempdir_in(&setup.scratch)?;
        let mut child = Command::new(&setup.python)
            .arg(Path::new(SOURCES).join("peer.py"))
            .arg(kind.name().to_lowercase().replace(' ', "-"))
            .arg(database.path())
            .arg(setup.threads.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let statements = child.stdin.take().expect("it is piped");
        let replies = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        Ok(Self { kind, child, statements, replies, _database: database })
    }

    /// Copies a Parquet file into a new native table of DuckDB.
    pub async fn import(&mut self, table: &str, file: &Path) -> Result<()> {
        self.query(&format!("CREATE TABLE {table} AS FROM read_parquet({})", literal(file))).await.map(drop)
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
        Ok(serde_json::from_str(&reply.with_context(|| format!("{} failed on `{sql}`", self.kind.name()))?)?)
    }
}

/// A path as an SQL string.
pub fn literal(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', "''"))
}
