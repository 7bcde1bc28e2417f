//! How a query is timed, and Tideline as an engine to time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tideline_bench::answer::Answer;
use tideline_bench::server::Server;
use tideline_bench::session::Session;

use crate::setup::Setup;

/// Untimed runs of each query, which fill the engine's caches.
const WARM_UP_RUNS: usize = 2;
const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);

/// An answer, and how long it took to arrive whole.
#[derive(serde::Deserialize)]
pub struct Timed {
    pub answer: Answer,
    pub seconds: f64,
}

pub trait Engine {
    /// Runs a query once.
    async fn query(&mut self, sql: &str) -> Result<Timed>;

    /// The median time of a query, and the answer that every run gave.
    async fn measure(&mut self, sql: &str, runs: usize) -> Result<Timed> {
        let first = self.query(sql).await?;
        let mut seconds = vec![first.seconds];
        while seconds.len() < WARM_UP_RUNS + runs {
            let next = self.query(sql).await?;
            next.answer.check(&first.answer).with_context(|| format!("two runs of `{sql}` differ"))?;
            seconds.push(next.seconds);
        }
        let timed = &mut seconds[WARM_UP_RUNS..];
        timed.sort_by(f64::total_cmp);
        Ok(Timed { answer: first.answer, seconds: (timed[(runs - 1) / 2] + timed[runs / 2]) / 2.0 })
    }
}

/// A playground with TPC-H loaded and every setting at its default, seen from a Flight SQL client.
pub struct Tideline {
    pub server: Server,
    pub session: Session,
    /// From starting the process to the first answer from the replica.
    pub load_seconds: f64,
}

impl Tideline {
    pub const NAME: &str = "Tideline";

    pub async fn load(setup: &Setup) -> Result<Self> {
        eprintln!("Loading {}", Self::NAME);
        let start = Instant::now();
        let mut server = Server::playground(&setup.tideline, &["--tpch", &setup.scale_factor.to_string()])?;
        server.ready(LOAD_TIMEOUT).await?;
        let mut session = server.session().await?;
        session.integer("SELECT count(*) FROM lineitem").await?;
        Ok(Self { server, session, load_seconds: start.elapsed().as_secs_f64() })
    }
}

impl Engine for Tideline {
    async fn query(&mut self, sql: &str) -> Result<Timed> {
        let start = Instant::now();
        let batches = self.session.batches(sql).await?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(Timed { answer: Answer::from_batches(&batches)?, seconds })
    }
}
