//! The soak's two writers, and the auditor who never stops asking the replica.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures::future::try_join_all;
use tideline_bench::bank::{self, ACCOUNTS, Audit, Protocol};
use tideline_bench::client::StatementError;
use tideline_bench::process::Process;
use tideline_bench::server::Server;
use tideline_bench::session::Session;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::Soak;

/// The pauses keep the load within what unoptimised servers carry on two cores.
const TELLER_PAUSE: Duration = Duration::from_millis(400);
const AUDITOR_PAUSE: Duration = Duration::from_millis(100);
/// TiKV starts an election 10 to 20 s after it loses a leader, and a read that fails began up to 10 s before.
const OUTAGE: Duration = Duration::from_secs(40);
/// A longer read is logged, as a kill may cut it off before its deadline shows that it is stuck.
const SLOW_READ: Duration = Duration::from_secs(3);

impl Soak {
    /// Runs until something fails.
    pub(super) async fn load(&self, playground: &Server, go_writer: &Path) -> Result<()> {
        let tellers = try_join_all(Protocol::ALL.map(|protocol| self.sql_teller(playground, protocol)));
        tokio::try_join!(tellers, self.go_tellers(go_writer), self.audit()).map(drop)
    }

    fn committed(&self, by: &str) {
        self.acknowledged.update(|count| count + 1);
        self.count(&format!("transfers by {by}"));
    }

    async fn sql_teller(&self, playground: &Server, protocol: Protocol) -> Result<()> {
        let mut session = playground.session().await?;
        protocol.select(&mut session).await?;
        loop {
            match bank::transfer(&mut session, &mut rand::rng()).await {
                Ok(()) => self.committed("the playground"),
                Err(error) if error.is::<StatementError>() => drop(session.execute("ROLLBACK").await?),
                Err(error) => return Err(error),
            }
            sleep(TELLER_PAUSE).await;
        }
    }

    async fn go_tellers(&self, executable: &Path) -> Result<()> {
        /// The writer waits for us once it is this many lines ahead.
        const LINES_AHEAD: usize = 1024;
        let (sender, mut lines) = mpsc::channel(LINES_AHEAD);
        let mut command = Command::new(executable);
        command.args([&self.pd, &self.table_id.to_string(), &ACCOUNTS.to_string()]);
        let _writer =
            Process::spawn("client-go", &mut command, move |line| drop(sender.blocking_send(line)))?;
        while let Some(line) = lines.recv().await {
            line.strip_prefix("committed: ")
                .inspect(|teller| self.committed(&format!("client-go, {teller}")));
        }
        bail!("the client-go writer ended")
    }

    /// Starts as soon as each replica listens, and so also reads while one recovers.
    async fn audit(&self) -> Result<()> {
        loop {
            sleep(AUDITOR_PAUSE).await;
            let Some(address) = self.replica.borrow().as_ref().map(|(_, address)| address.clone()) else {
                continue;
            };
            let (acknowledged, began) = (self.acknowledged.get(), Instant::now());
            let outcome = async { Audit::take(&mut Session::connect(&address).await?).await }.await;
            if began.elapsed() > SLOW_READ {
                self.log(format_args!("a read took {:.1?}", began.elapsed()));
            }
            match outcome {
                Ok(audit) => {
                    audit.transfers(acknowledged)?;
                    self.count("right answers");
                }
                Err(error) if error.is::<StatementError>() => {
                    self.log(format_args!("a read failed: {}", error.root_cause()));
                    let is_near = |outage| self.started.elapsed() < outage + OUTAGE;
                    self.count(match self.last_outage.get().is_some_and(is_near) {
                        true => "reads that failed soon after a TiKV or PD was killed",
                        false => "reads that failed at another time",
                    });
                }
                Err(_) => self.count("reads that a kill cut off"),
            }
        }
    }
}
