//! The `clickbench` suite: the shapes of ClickBench's 43 queries on generated rows, beside DuckDB.
//!
//! Neither the rows nor the times are ClickBench's own. Each `LIMIT` has an order with no ties, so that every
//! answer can be checked, and thresholds and offsets shrink with the table.

mod hits;

use std::time::Instant;

use anyhow::Result;

use crate::attached::Cluster;
use crate::data;
use crate::engine::{Measured, Options, Query};
use crate::loader::Loader;
use crate::peer::{Kind, Peer};
use crate::replica::Replica;
use crate::report::Report;
use crate::setup::Setup;

const PEERS: [Kind; 2] = [Kind::DuckDbFile, Kind::DuckDbMemory];
/// The size of the table that ClickBench's thresholds and offsets are meant for.
const FULL_ROWS: u64 = 100_000_000;

/// What DuckDB spells otherwise.
const DUCKDB: [(&str, &str); 4] = [
    ("length(", "strlen("),
    ("regexp_like(", "regexp_matches("),
    ("substring_index(substring_index(Referer, '/', 3), '/', -1)", "split_part(Referer, '/', 3)"),
    ("date_format(EventTime, '%Y-%m-%dT%H:%i:00')", "date_trunc('minute', EventTime)"),
];

#[derive(clap::Args)]
#[command(mut_arg("runs", |runs| runs.default_value("3")))]
pub struct Args {
    /// The rows to generate
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1000..=FULL_ROWS))]
    rows: u64,

    /// Another seed gives other rows with the same skew
    #[arg(long, default_value_t = 0)]
    seed: u64,

    #[command(flatten)]
    options: Options,
}

pub async fn run(Args { rows, seed, options }: Args, setup: &Setup) -> Result<()> {
    let conditions = format!("{rows} generated rows of seed {seed}, medians of {} runs", options.runs);
    let mut report = Report::new("clickbench", conditions);
    let (peers, queries) = (options.peers(&PEERS)?, options.queries(queries(rows))?);

    eprintln!("Loading the row store");
    let start = Instant::now();
    let cluster = Cluster::start(&setup.tideline).await?;
    Loader::create(&cluster.writer, "hits", hits::DEFINITION).await?.load(hits::generate(rows, seed)).await?;
    let mut replica = Replica::attach(&cluster, start, &mut report).await?;
    if let Some(seconds) = options.stay {
        return replica.stay(&cluster, "clickbench", &queries, seconds).await;
    }
    let mut engines = vec![Measured::of(Replica::NAME, &mut replica, &queries, options.runs).await];
    replica.report_footprint(&mut report).await?;
    replica.server.stop().await?;
    cluster.writer.stop().await?;

    if !peers.is_empty() {
        let files = [("hits", data::write(setup, "hits", hits::generate(rows, seed))?)];
        let translated: Vec<_> = queries.iter().map(|query| query.translate(&DUCKDB)).collect();
        for kind in peers {
            let mut peer = Peer::with_tables(setup, kind, &files, &mut report).await?;
            engines.push(Measured::of(kind.name(), &mut peer, &translated, options.runs).await);
            peer.stop().await?;
        }
    }
    report.compare("ClickBench's query shapes on generated rows", &queries, &engines);
    report.publish(&options.output)
}

/// Numbered from 0, as ClickBench numbers them.
fn queries(rows: u64) -> Vec<Query> {
    let sums: Vec<_> = (0..90).map(|addend| format!("sum(ResolutionWidth + {addend})")).collect();
    let site =
        format!("CounterID = {} AND EventDate >= '2013-07-01' AND EventDate <= '2013-07-31'", hits::SITE);
    let mut text = include_str!("queries.sql")
        .replace("{sums}", &sums.join(", "))
        .replace("{site in July}", &site)
        .replace("{site}", &hits::SITE.to_string())
        .replace("{user}", &hits::user_id(100).to_string())
        .replace("{referer}", &hits::referer_hash(0).to_string())
        .replace("{url}", &hits::url_hash(hits::SITE, 0).to_string());
    for count in [100, 1000, 10_000, 100_000] {
        text = text.replace(&format!("{{{count}}}"), &(count * rows / FULL_ROWS).to_string());
    }
    let statements = text.trim_end().split_terminator(';').enumerate();
    statements.map(|(number, sql)| Query::new(format!("Q{number}"), sql.trim())).collect()
}
