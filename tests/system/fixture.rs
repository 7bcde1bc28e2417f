//! The servers that tests start, and the checks that they share.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tideline_bench::client::StatementError;
use tideline_bench::process::POLL_INTERVAL;
use tideline_bench::server::{ANY_PORT, Server};
use tideline_bench::session::Session;

pub const TIDELINE: &str = env!("CARGO_BIN_EXE_tideline");
/// The bound on every wait. Only a failing test reaches it, so it allows for a debug build on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A playground that is ready.
pub async fn playground(args: &[&str]) -> Result<Server> {
    let mut server = Server::playground(Path::new(TIDELINE), args)?;
    server.ready(PATIENCE).await?;
    Ok(server)
}

/// A separate `tideline serve` of the playground's tables, once it is ready.
pub async fn replica(playground: &Server, dir: &Path) -> Result<Server> {
    replica_with(playground, dir, &[]).await
}

/// The same, with more arguments.
pub async fn replica_with(playground: &Server, dir: &Path, more: &[&str]) -> Result<Server> {
    let pd = playground.pd_addr().await?;
    let dir = dir.to_str().context("the directory's name is not UTF-8")?;
    let args = ["--pd", &pd, "--dir", dir, "--tables", "test.*", "--addr", ANY_PORT];
    let mut server = Server::serve(Path::new(TIDELINE), &[&args, more].concat())?;
    server.ready(PATIENCE).await?;
    Ok(server)
}

/// Runs writes and settings in order.
pub async fn execute_all(session: &mut Session, statements: &[&str]) -> Result<()> {
    for statement in statements {
        session.execute(statement).await?;
    }
    Ok(())
}

/// The replica's answer, as lines, once it is known to equal the row store's.
pub async fn agreed(session: &mut Session, sql: &str) -> Result<Vec<String>> {
    let replica = session.query(sql).await?;
    session.execute("SET read_engine = 'rowstore'").await?;
    let rowstore = session.query(sql).await?;
    session.execute("SET read_engine = 'replica'").await?;
    assert_eq!(replica, rowstore, "the replica and the row store differ on {sql}");
    Ok(replica.lines())
}

/// The status of a statement that the server must have refused.
pub fn refusal<T: std::fmt::Debug>(result: Result<T>) -> Result<tonic::Status> {
    match result {
        Ok(value) => bail!("expected an error, and got {value:?}"),
        Err(error) => Ok(error.downcast::<StatementError>()?.0),
    }
}

/// Repeats `attempt` until it gives a value.
pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(value) = attempt().await? {
            return Ok(value);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    bail!("waited {PATIENCE:?} for {what}")
}
