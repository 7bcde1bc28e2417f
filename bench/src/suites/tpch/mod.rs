//! The `tpch` suite: the 22 queries beside DuckDB and DataFusion, reads by key, and whole tables sent to Python.
//!
//! Its cases share one loaded row store and one data directory. Answers are checked against the peers' at any
//! scale, and against the official ones at SF1.

mod point;
mod stream;

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::Result;
use tideline_bench::answer::Answer;
use tideline_bench::tpch::{self, QUERIES};

use crate::attached::Cluster;
use crate::data::{self, Scale};
use crate::engine::{Engine, Measured, Options, Query, Timed};
use crate::peer::{Kind, Peer};
use crate::replica::{MIB, Replica};
use crate::report::Report;
use crate::setup::Setup;

const PEERS: [Kind; 4] =
    [Kind::DuckDbFile, Kind::DuckDbMemory, Kind::DataFusionMemory, Kind::DataFusionParquet];
/// The shares of the data that count as a quarter, and how many limits are tried to get there.
const QUARTER: std::ops::Range<f64> = 0.22..0.26;
const MAX_LIMITS_TRIED: usize = 5;
/// The least that `--memory-limit` takes.
const MIN_LIMIT_MIB: f64 = 64.0;
/// The most timed runs in the cases `stream`, `cold` and `quarter`.
const MAX_SLOW_RUNS: NonZeroUsize = NonZeroUsize::new(3).unwrap();

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scale: Scale,

    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "warm,point,stream,cold,quarter")]
    cases: Vec<Case>,

    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Case {
    /// The queries with default settings
    Warm,
    /// Point and short-range queries by key
    Point,
    /// `SELECT *` to Python, beside a bare Flight server
    Stream,
    /// Each query as the first after a restart
    Cold,
    /// The queries under a memory limit at which the cache holds a quarter of what they read
    Quarter,
}

impl Case {
    fn is_beside(self, peer: Kind) -> bool {
        match self {
            Self::Warm => true,
            Self::Point => matches!(peer, Kind::DuckDbFile | Kind::DuckDbMemory),
            Self::Stream => false,
            Self::Cold | Self::Quarter => peer == Kind::DataFusionParquet,
        }
    }
}

/// Tideline's times for the 22 queries in one case.
struct Comparison {
    case: Case,
    title: String,
    ours: Measured,
}

impl Comparison {
    fn report(&self, queries: &[Query], peers: &[(Kind, Measured)], sf: f64, report: &mut Report) {
        let Self { case, title, ours } = self;
        for number in QUERIES.filter(|_| sf == 1.0) {
            if let Some(Ok(timed)) = ours.outcomes.get(&format!("Q{number}"))
                && let Err(error) = tpch::check_official(number, &timed.answer)
            {
                report.differences.push(format!("{title}, Q{number}: against the official answer, {error}"));
            }
        }
        let beside = peers.iter().filter(|(kind, _)| case.is_beside(*kind)).map(|(_, peer)| peer);
        report.compare(title, queries, [ours].into_iter().chain(beside));
    }
}

pub async fn run(Args { scale: Scale { sf }, cases, options }: Args, setup: &Setup) -> Result<()> {
    let mut report = Report::new("tpch", format!("SF{sf}, medians of {} runs", options.runs));
    let peers = options.peers(&PEERS)?;
    let queries =
        options.queries(QUERIES.map(|number| Query::new(format!("Q{number}"), tpch::query(number, sf))))?;

    let start = Instant::now();
    let cluster = Cluster::with(&setup.tideline, &["--tpch", &sf.to_string()]).await?;
    let mut replica = Replica::attach(&cluster, start, &mut report).await?;
    if let Some(seconds) = options.stay {
        return replica.stay(&cluster, "tpch", &queries, seconds).await;
    }
    let (mut comparisons, slow_runs) = (Vec::new(), options.runs.min(MAX_SLOW_RUNS));
    let mut add =
        |case, title: &str, ours| comparisons.push(Comparison { case, title: title.to_owned(), ours });
    if cases.contains(&Case::Warm) {
        add(Case::Warm, "Warm", Measured::of(Replica::NAME, &mut replica, &queries, options.runs).await);
        replica.report_footprint(&mut report).await?;
    }
    let mut points = Vec::new();
    if cases.contains(&Case::Point) {
        points.push(point::measure(Replica::NAME, &mut replica, sf).await);
    }
    if cases.contains(&Case::Stream) {
        stream::run(setup, &replica, sf, slow_runs, &mut report).await?;
    }
    replica.server.stop().await?;
    if cases.contains(&Case::Cold) {
        let measured = Measured::in_turn(Replica::NAME, &mut Restarting(&cluster), &queries, slow_runs).await;
        add(Case::Cold, &format!("The first query after a restart, medians of {slow_runs} runs"), measured);
    }
    if cases.contains(&Case::Quarter) {
        let (title, mut replica) = with_quarter_cache(&cluster, &queries).await?;
        let measured = Measured::in_turn(Replica::NAME, &mut replica, &queries, slow_runs).await;
        add(Case::Quarter, &format!("{title}, medians of {slow_runs} runs"), measured);
        replica.report_peak("Tideline's peak under the memory limit", &mut report)?;
        replica.server.stop().await?;
    }
    cluster.writer.stop().await?;

    let mut theirs = Vec::new();
    for kind in peers {
        let has_queries = comparisons.iter().any(|each| each.case.is_beside(kind));
        let has_points = !points.is_empty() && Case::Point.is_beside(kind);
        if !has_queries && !has_points {
            continue;
        }
        let files = data::TABLES.iter().map(|&table| Ok((table, data::generate(setup, sf, table)?)));
        let mut peer =
            Peer::with_tables(setup, kind, &files.collect::<Result<Vec<_>>>()?, &mut report).await?;
        if has_queries {
            let mut measured = Measured::of(kind.name(), &mut peer, &queries, options.runs).await;
            if matches!(kind, Kind::DataFusionMemory | Kind::DataFusionParquet) {
                measured.check = Answer::check_truncated;
            }
            theirs.push((kind, measured));
        }
        if has_points {
            points.push(point::measure(kind.name(), &mut peer, sf).await);
        }
        peer.stop().await?;
    }

    comparisons.iter().for_each(|each| each.report(&queries, &theirs, sf, &mut report));
    for (pass, name) in point::PASSES.iter().enumerate().filter(|_| !points.is_empty()) {
        let title = format!("By key, medians of {} queries with {name}", point::KEYS);
        report.compare(&title, &point::queries(), points.iter().map(|passes| &passes[pass]));
    }
    report.publish(&options.output)
}

/// A replica that starts anew for each query. Its files stay in the operating system's cache, as a peer's do.
struct Restarting<'a>(&'a Cluster<'a>);

impl Engine for Restarting<'_> {
    async fn query(&mut self, sql: &str) -> Result<Timed> {
        let mut replica = Replica::start(self.0, &[]).await?;
        let timed = replica.query(sql).await;
        replica.server.stop().await.and(timed)
    }
}

/// Starts a replica whose cache holds a quarter of what the queries put in an unlimited one, and describes it.
/// The cache gets what other uses leave of the limit, so the limit is found by trying.
async fn with_quarter_cache(cluster: &Cluster<'_>, queries: &[Query]) -> Result<(String, Replica)> {
    let filled = async |args: &[&str]| {
        let mut replica = Replica::start(cluster, args).await?;
        for query in queries {
            // A query that fails is reported when it is timed.
            drop(replica.query(&query.sql).await);
        }
        anyhow::Ok((replica.cache_bytes().await? / MIB, replica))
    };
    let (data_mib, replica) = filled(&[]).await?;
    replica.server.stop().await?;
    let (mut limit_mib, mut tried) = (data_mib * 1.25, 0);
    loop {
        let limit = format!("{:.0}MiB", limit_mib.max(MIN_LIMIT_MIB));
        let (cache_mib, replica) = filled(&["--memory-limit", &limit]).await?;
        let share = cache_mib / data_mib;
        tried += 1;
        if QUARTER.contains(&share) || tried == MAX_LIMITS_TRIED || limit_mib <= MIN_LIMIT_MIB {
            let title =
                format!("A cache of {:.0}% of {data_mib:.0} MiB, by --memory-limit {limit}", share * 100.0);
            return Ok((title, replica));
        }
        replica.server.stop().await?;
        // The cache grows faster than the limit, so a full step would overshoot.
        limit_mib *= (QUARTER.start.midpoint(QUARTER.end) / share).powf(0.7);
    }
}
