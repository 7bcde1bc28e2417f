//! The bank, with one teller for each commit protocol.

use std::cell::Cell;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tideline_bench::bank::{self, Audit, Protocol};
use tideline_bench::server::Server;
use tideline_bench::session::Session;
use tonic::Code;

use crate::fixture::{agreed, eventually, playground, refusal};

const TELLERS: usize = Protocol::ALL.len();
/// How many transfers each teller commits in a round.
const ROUND: i64 = 3;

pub struct Bank {
    flight_addr: String,
    /// The transfers that each teller has committed.
    committed: [Cell<i64>; TELLERS],
    is_open: Cell<bool>,
}

impl Bank {
    pub async fn create(playground: &Server) -> Result<Self> {
        bank::create(&mut playground.session().await?).await?;
        Ok(Self {
            flight_addr: playground.flight_addr().await?,
            committed: Default::default(),
            is_open: Cell::new(false),
        })
    }

    /// Keeps the tellers at work until `work` ends.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.is_open.set(true);
        let tellers = try_join_all((0..TELLERS).map(|teller| self.teller(teller)));
        let (value, _) =
            tokio::try_join!(async { work.await.inspect(|_| self.is_open.set(false)) }, tellers)?;
        Ok(value)
    }

    /// Audits each of `auditors` over and over, until every teller has committed some more.
    pub async fn round(&self, auditors: &mut [Session]) -> Result<()> {
        let goals = self.committed.each_ref().map(|count| count.get() + ROUND);
        eventually("every teller to commit", async || {
            for auditor in auditors.iter_mut() {
                self.audit(auditor).await?;
            }
            Ok(self.committed.iter().zip(goals).all(|(count, goal)| count.get() >= goal).then_some(()))
        })
        .await
    }

    /// Splits the table at each of `accounts`, while transfers and audits go on.
    pub async fn split(
        &self,
        accounts: impl IntoIterator<Item = i64>,
        auditors: &mut [Session],
    ) -> Result<()> {
        let mut session = Session::connect(&self.flight_addr).await?;
        for account in accounts {
            let split = format!("SPLIT TABLE accounts BY ({account})");
            tokio::try_join!(session.execute(&split), self.round(auditors))?;
        }
        Ok(())
    }

    /// With the tellers gone: the replica holds exactly the committed transfers, in at least `regions` regions.
    pub async fn close(&self, auditor: &mut Session, regions: i64) -> Result<()> {
        assert_eq!(self.audit(auditor).await?, self.transfers());
        assert!(self.committed.iter().all(|count| count.get() >= ROUND), "{:?}", self.committed);
        agreed(auditor, "SELECT * FROM accounts ORDER BY id").await?;
        let found = auditor.table_status("accounts", "regions").await?;
        assert!(found >= regions, "{found} regions instead of {regions}");
        Ok(())
    }

    fn transfers(&self) -> i64 {
        self.committed.iter().map(Cell::get).sum()
    }

    /// Returns the number of transfers that the query saw.
    async fn audit(&self, auditor: &mut Session) -> Result<i64> {
        let acknowledged = self.transfers();
        Audit::take(auditor).await?.transfers(acknowledged)
    }

    async fn teller(&self, teller: usize) -> Result<()> {
        let mut session = Session::connect(&self.flight_addr).await?;
        Protocol::ALL[teller].select(&mut session).await?;
        let mut random = StdRng::seed_from_u64(teller as u64);
        while self.is_open.get() {
            match bank::transfer(&mut session, &mut random).await {
                Ok(()) => self.committed[teller].update(|count| count + 1),
                failed => {
                    let status = refusal(failed)?;
                    ensure!(status.code() == Code::Aborted, "{:?}: {status}", Protocol::ALL[teller]);
                    session.execute("ROLLBACK").await?;
                }
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn every_query_finds_the_same_total_while_regions_split() -> Result<()> {
    let server = playground(&["--empty", "--stores", "3"]).await?;
    let bank = Bank::create(&server).await?;
    let mut auditors = [server.session().await?];
    let splits = [200, 100, 300, 350, 50, 250, 150, 201, 375, 25, 125, 275];
    bank.during(bank.split(splits, &mut auditors)).await?;
    bank.close(&mut auditors[0], splits.len() as i64 + 1).await?;
    server.stop().await
}

#[tokio::test]
async fn every_query_finds_the_same_total_while_regions_outgrow_their_size() -> Result<()> {
    let server = playground(&["--empty", "--region-size", "32KiB"]).await?;
    let bank = Bank::create(&server).await?;
    let mut auditors = [server.session().await?];
    let regions = auditors[0].table_status("accounts", "regions").await? + 2;
    bank.during(eventually("two more regions", async || {
        bank.round(&mut auditors).await?;
        Ok((auditors[0].table_status("accounts", "regions").await? >= regions).then_some(()))
    }))
    .await?;
    bank.close(&mut auditors[0], regions).await?;
    server.stop().await
}
