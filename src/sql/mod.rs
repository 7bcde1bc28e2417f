//! `tideline sql`: runs statements from its argument, from standard input or from a shell.
//!
//! One run is one session. Results go to standard output and everything else to standard error. Outside the
//! shell, the first statement that fails ends the run.

mod client;
mod output;
mod script;
mod shell;

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, anyhow, ensure};

pub use client::{Batches, Client, Outcome, StatementError};
use output::Format;
use script::Script;

/// The arguments of `tideline sql`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Statements, separated by semicolons. Without them: a script on standard input, or a shell
    query: Option<String>,

    #[command(flatten)]
    server: Server,

    /// How to print results
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

/// The flag that says which running server a command is for.
#[derive(Debug, clap::Args)]
pub struct Server {
    /// The server's Flight SQL address
    #[arg(global = true)]
    #[arg(long, value_name = "HOST:PORT", env = "TIDELINE_FLIGHT_ADDR", default_value = "127.0.0.1:50051")]
    flight_addr: String,
}

impl Server {
    pub async fn connect(&self) -> Result<Client> {
        Client::connect(&self.flight_addr).await.map_err(|error| {
            anyhow!("{error:#}. Start `tideline playground` or `tideline serve`, or pass --flight-addr")
        })
    }
}

/// Runs `tideline sql`.
pub async fn run(args: Args) -> Result<()> {
    let client = args.server.connect().await?;
    let mut session = Session { client, format: args.format };
    let result = match args.query {
        Some(query) => session.run_script([Ok(query)]).await,
        None if io::stdin().is_terminal() => shell::run(&mut session).await,
        None => session.run_script(io::stdin().lines()).await,
    };
    match result {
        Err(error) if output::is_closed_pipe(&error) => Ok(()),
        result => result,
    }
}

struct Session {
    client: Client,
    format: Format,
}

impl Session {
    /// Runs a statement and prints its result. Returns the number of rows if it was a query.
    async fn run(&mut self, statement: &str) -> Result<Option<usize>> {
        output::print(self.client.run(statement).await?, self.format).await
    }

    /// Runs each statement as soon as it is complete. The last needs no semicolon.
    async fn run_script(&mut self, lines: impl IntoIterator<Item = io::Result<String>>) -> Result<()> {
        let mut script = Script::default();
        for (index, line) in lines.into_iter().enumerate() {
            let number = index + 1;
            let line = line.with_context(|| format!("cannot read line {number} of the script"))?;
            let line = if number == 1 { line.trim_start_matches('\u{feff}') } else { &line };
            // With such line ends, a comment would swallow the rest of the script.
            ensure!(
                !line.trim_end().contains('\r'),
                "line {number} holds a carriage return: end lines with LF or CRLF, and write \\r in a string"
            );
            for statement in script.push(line) {
                let result = self.run(&statement).await;
                match number {
                    1 => result?,
                    _ => {
                        result.with_context(|| format!("the statement that ends on line {number} failed"))?
                    }
                };
            }
        }
        if let Some(statement) = script.finish() {
            self.run(&statement).await?;
        }
        Ok(())
    }
}
