//! How a query is timed, and the options of the suites that time queries.

use std::collections::HashMap;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use tideline_bench::answer::Answer;

use crate::peer::Kind;
use crate::report::Output;

/// Untimed runs of each query, which fill the engine's caches.
const WARM_UP_RUNS: usize = 2;

#[derive(clap::Args)]
pub struct Options {
    /// Timed runs of each query, after the warm-up; the median is reported
    #[arg(long, default_value = "11")]
    pub runs: NonZeroUsize,

    /// The peers to run, such as duckdb-file,datafusion-parquet, or none [default: all of the suite's]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    peers: Vec<String>,

    /// The queries to run, such as Q1,Q6 [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,

    /// Time nothing: load Tideline, print its addresses, write out the queries, and wait this long or for a signal
    #[arg(long, value_name = "SECONDS")]
    pub stay: Option<u64>,

    #[command(flatten)]
    pub output: Output,
}

impl Options {
    /// Those of a suite's peers that were asked for.
    pub fn peers(&self, all: &[Kind]) -> Result<Vec<Kind>> {
        if self.peers == ["none"] {
            Ok(Vec::new())
        } else {
            choose(all.to_vec(), &self.peers, |kind| kind.flag())
        }
    }

    /// Those of a suite's queries that were asked for.
    pub fn queries(&self, all: impl IntoIterator<Item = Query>) -> Result<Vec<Query>> {
        choose(all.into_iter().collect(), &self.only, |query| query.name.clone())
    }
}

fn choose<T>(mut all: Vec<T>, wanted: &[String], name: impl Fn(&T) -> String) -> Result<Vec<T>> {
    let names: Vec<_> = all.iter().map(&name).collect();
    for each in wanted {
        ensure!(names.contains(each), "this suite has no {each:?}, only {}", names.join(", "));
    }
    all.retain(|each| wanted.is_empty() || wanted.contains(&name(each)));
    Ok(all)
}

#[derive(Clone)]
pub struct Query {
    pub name: String,
    pub sql: String,
}

impl Query {
    pub fn new(name: impl Into<String>, sql: impl Into<String>) -> Self {
        Self { name: name.into(), sql: sql.into() }
    }

    /// The same query in another dialect, where each pair is a piece of text and what stands for it there.
    pub fn translate(&self, dialect: &[(&str, &str)]) -> Self {
        Self::new(
            &self.name,
            dialect.iter().fold(self.sql.clone(), |sql, (ours, theirs)| sql.replace(ours, theirs)),
        )
    }
}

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
        let mut all = Vec::new();
        for _ in 0..WARM_UP_RUNS + runs {
            all.push(self.query(sql).await?);
        }
        summarise(all, WARM_UP_RUNS)
    }
}

/// The answer that all the runs gave, and the median time of those after the first `untimed`.
fn summarise(mut runs: Vec<Timed>, untimed: usize) -> Result<Timed> {
    runs[1..].iter().try_for_each(|run| run.answer.check(&runs[0].answer)).context("two runs differ")?;
    let seconds = median(&mut runs[untimed..].iter().map(|run| run.seconds).collect::<Vec<_>>());
    Ok(Timed { answer: runs.swap_remove(0).answer, seconds })
}

/// Of at least one value.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// One engine's outcome for each query, by name. A failure does not keep the next query from running.
pub struct Measured {
    pub engine: &'static str,
    pub outcomes: HashMap<String, Result<Timed>>,
    /// Checks another engine's answer against one of these.
    pub check: fn(&Answer, &Answer) -> Result<()>,
}

impl Measured {
    pub fn new(engine: &'static str) -> Self {
        eprintln!("Timing {engine}");
        Self { engine, outcomes: HashMap::new(), check: Answer::check }
    }

    pub async fn of(
        name: &'static str,
        engine: &mut impl Engine,
        queries: &[Query],
        runs: NonZeroUsize,
    ) -> Self {
        let mut measured = Self::new(name);
        for query in queries {
            measured.outcomes.insert(query.name.clone(), engine.measure(&query.sql, runs.get()).await);
        }
        measured
    }

    /// Runs the whole list `runs` times with no warm-up, so that a query meets the cache as the others left it.
    pub async fn in_turn(
        name: &'static str,
        engine: &mut impl Engine,
        queries: &[Query],
        runs: NonZeroUsize,
    ) -> Self {
        let mut measured = Self::new(name);
        let mut all: Vec<Vec<_>> = queries.iter().map(|_| Vec::new()).collect();
        for _ in 0..runs.get() {
            for (query, runs) in queries.iter().zip(&mut all) {
                runs.push(engine.query(&query.sql).await);
            }
        }
        for (query, runs) in queries.iter().zip(all) {
            let outcome = runs.into_iter().collect::<Result<_>>().and_then(|runs| summarise(runs, 0));
            measured.outcomes.insert(query.name.clone(), outcome);
        }
        measured
    }
}
