//! A bank in SQL: tellers move money between accounts, and every query must find the same total.
//!
//! Each transfer also counts a move on both its accounts. So an audit can tell that it saw no half of a
//! transfer, and that it saw every transfer acknowledged before it began.

use anyhow::{Context, Result, ensure};
use rand::Rng;

use crate::session::Session;

/// Their ids count from 0.
pub const ACCOUNTS: i64 = 400;
const OPENING_BALANCE: i64 = 1000;

/// A way to commit a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    mode: &'static str,
    async_commit: bool,
    one_phase: bool,
}

impl Protocol {
    /// Every way that TiDB has.
    pub const ALL: [Self; 6] = [
        Self { mode: "optimistic", async_commit: false, one_phase: false },
        Self { mode: "optimistic", async_commit: true, one_phase: false },
        Self { mode: "optimistic", async_commit: true, one_phase: true },
        Self { mode: "pessimistic", async_commit: false, one_phase: false },
        Self { mode: "pessimistic", async_commit: true, one_phase: false },
        Self { mode: "pessimistic", async_commit: true, one_phase: true },
    ];

    /// Has a playground's session commit this way.
    pub async fn select(self, session: &mut Session) -> Result<()> {
        session.execute(&format!("SET tidb_txn_mode = '{}'", self.mode)).await?;
        session.execute(&format!("SET tidb_enable_async_commit = {}", u8::from(self.async_commit))).await?;
        session.execute(&format!("SET tidb_enable_1pc = {}", u8::from(self.one_phase))).await?;
        Ok(())
    }
}

/// Creates and fills the table `accounts`.
pub async fn create(session: &mut Session) -> Result<()> {
    // Every other row is too long to travel inside its lock.
    let row =
        |id| format!("({id}, {OPENING_BALANCE}, 0, '{}')", "x".repeat(if id % 2 == 0 { 300 } else { 3 }));
    let rows = Vec::from_iter((0..ACCOUNTS).map(row)).join(", ");
    let columns = "id BIGINT PRIMARY KEY, balance BIGINT, moves BIGINT, note TEXT";
    session.execute(&format!("CREATE TABLE accounts ({columns})")).await?;
    session.execute(&format!("INSERT INTO accounts VALUES {rows}")).await.map(drop)
}

/// Makes one random transfer. After an error, the session needs a `ROLLBACK`.
pub async fn transfer(session: &mut Session, random: &mut impl Rng) -> Result<()> {
    // The lower account comes first, so that pessimistic tellers cannot deadlock. Neighbours mostly share a
    // region, which a one-phase commit needs.
    let low = random.random_range(0..ACCOUNTS - 1);
    let high = if random.random() { low + 1 } else { random.random_range(low + 1..ACCOUNTS) };
    let amount: i64 = random.random_range(-50..=50);
    session.execute("BEGIN").await?;
    for (id, change) in [(low, -amount), (high, amount)] {
        let sql =
            format!("UPDATE accounts SET balance = balance + {change}, moves = moves + 1 WHERE id = {id}");
        ensure!(session.execute(&sql).await? == 1, "account {id} is gone");
    }
    session.execute("COMMIT").await.map(drop)
}

/// What one query found.
pub struct Audit(Vec<String>);

impl Audit {
    /// Runs the query.
    pub async fn take(session: &mut Session) -> Result<Self> {
        Ok(Self(session.query("SELECT count(*), sum(balance), sum(moves) FROM accounts").await?.0.concat()))
    }

    /// The number of transfers that it saw, or what is wrong with it if `acknowledged` came before it.
    pub fn transfers(&self, acknowledged: i64) -> Result<i64> {
        let cells: Option<Vec<i64>> = self.0.iter().map(|cell| cell.parse().ok()).collect();
        let cells = cells.with_context(|| format!("the query found {:?}", self.0))?;
        ensure!(
            cells[..2] == [ACCOUNTS, ACCOUNTS * OPENING_BALANCE],
            "the accounts and their total: {cells:?}"
        );
        ensure!(cells[2] % 2 == 0, "the query saw half of a transfer");
        let seen = cells[2] / 2;
        ensure!(seen >= acknowledged, "the query saw {seen} of {acknowledged} acknowledged transfers");
        Ok(seen)
    }
}
