//! The `tideline` binary: the command line, and the wiring of the crates behind each command.

mod admin;
mod check;
mod cluster;
mod copy;
mod dashboard;
mod detach;
mod endpoints;
mod http;
mod playground;
mod resources;
mod retention;
mod serve;
mod sql;
mod status;
mod verify;

use std::io::IsTerminal;

use clap::Parser;
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What is logged unless `RUST_LOG` says otherwise. `raft_engine` calls the end of its log corrupt after every kill.
const DEFAULT_LOG: &str = "warn,tideline=info,tikv_client=off,raft_engine=error,rustls=error";

/// A columnar analytical replica for TiKV and TiDB.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run a throwaway row store with a replica and sample data.
    Playground(playground::Args),
    /// Attach a replica to a cluster, and answer SQL over Arrow Flight SQL.
    Serve(serve::Args),
    /// Report what attaching to a cluster would do, and change nothing.
    Check(check::Args),
    /// Remove a replica set's rules, peers and stores from a cluster. It needs only PD.
    Detach(detach::Args),
    /// Run SQL on a server: one query, a script on standard input, or a shell.
    Sql(sql::Args),
    /// Show how fresh a running server's tables are, and what holds them back.
    Status(status::Args),
    /// Compare a server's tables with the row store, and print the rows that differ.
    Verify(verify::Args),
    /// Have a server copy one table again from the row store.
    Resync(copy::ResyncArgs),
    /// Pause, resume or limit a server's copying of regions, until it restarts.
    Copy(copy::Args),
}

#[tokio::main]
async fn main() {
    let command = Command::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| DEFAULT_LOG.into()))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    let outcome = match command {
        Command::Playground(args) => playground::run(args).await,
        Command::Serve(args) => until_signalled(serve::run(args)).await,
        Command::Check(args) => check::run(args).await,
        Command::Detach(args) => detach::run(args).await,
        Command::Sql(args) => sql::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::Verify(args) => verify::run(args).await,
        Command::Resync(args) => copy::resync(args).await,
        Command::Copy(args) => copy::run(args).await,
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    // Threads in the middle of a checkpoint or a scan are not waited for: a restart replays the log.
    std::process::exit(outcome.is_err().into())
}

/// Runs a server until it fails, or until Ctrl-C or SIGTERM.
async fn until_signalled(server: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = server => outcome,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
