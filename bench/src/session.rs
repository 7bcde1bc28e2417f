//! A Flight SQL session that waits for whole results.

use anyhow::{Context, Result, bail};
use arrow::array::RecordBatch;

use crate::answer::Answer;
use crate::client::{Client, Outcome};

/// How much of a statement an error quotes.
const QUOTED_CHARS: usize = 200;

/// One connection, with its settings and its open transaction.
pub struct Session(Client);

impl Session {
    /// Opens a session at `HOST:PORT`.
    pub async fn connect(addr: &str) -> Result<Self> {
        Client::connect(addr).await.map(Self)
    }

    /// Runs a write or a setting, and returns the number of rows that it changed.
    pub async fn execute(&mut self, sql: &str) -> Result<i64> {
        match self.0.run(sql).await.with_context(|| quote(sql))? {
            Outcome::Affected(rows) => Ok(rows),
            Outcome::Rows(_) => bail!("{} gave rows", quote(sql)),
        }
    }

    /// Runs a query, and returns its result as it was sent.
    pub async fn batches(&mut self, sql: &str) -> Result<Vec<RecordBatch>> {
        let Outcome::Rows(mut batches) = self.0.run(sql).await.with_context(|| quote(sql))? else {
            bail!("{} is not a query", quote(sql));
        };
        let mut all = Vec::new();
        while let Some(batch) = batches.next().await.with_context(|| quote(sql))? {
            all.push(batch);
        }
        Ok(all)
    }

    /// Runs a query, and returns its result as text.
    pub async fn query(&mut self, sql: &str) -> Result<Answer> {
        Answer::from_batches(&self.batches(sql).await?)
    }

    /// The timestamp that a query reads at.
    pub async fn read_ts(&mut self, sql: &str) -> Result<u64> {
        let Outcome::Rows(batches) = self.0.run(sql).await.with_context(|| quote(sql))? else {
            bail!("{} is not a query", quote(sql));
        };
        Ok(batches.schema.metadata.get("read_ts").context("the result has no read_ts")?.parse()?)
    }

    /// Runs a query that gives one integer.
    pub async fn integer(&mut self, sql: &str) -> Result<i64> {
        let text = self.query(sql).await?.lines().join("\n");
        text.parse().with_context(|| format!("{} gave {text:?} instead of one integer", quote(sql)))
    }

    /// The `column` of `tideline.tables` for the named table.
    pub async fn table_status(&mut self, table: &str, column: &str) -> Result<i64> {
        self.integer(&format!("SELECT {column} FROM tideline.tables WHERE table_name = '{table}'")).await
    }
}

fn quote(sql: &str) -> String {
    format!("`{:.QUOTED_CHARS$}`", sql.trim())
}
