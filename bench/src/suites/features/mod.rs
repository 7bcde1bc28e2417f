//! The `features` suite: what collations, JSON, width, regions, partitions and history cost, on small tables and
//! on large ones. Each query goes through Flight SQL, through `tideline sql`, and to DuckDB if it has the like.

mod interfaces;
mod tables;

use anyhow::Result;

use crate::attached::Cluster;
use crate::data;
use crate::engine::{Engine, Measured, Options, Query};
use crate::peer::{Kind, Peer};
use crate::replica::Replica;
use crate::report::Report;
use crate::setup::Setup;
use interfaces::Cli;

const PEERS: [Kind; 1] = [Kind::DuckDbFile];
const SMALL_ROWS: u64 = 1000;
const MAX_ROWS: u64 = 10_000_000;
/// Stands for the clause that reads `changed` as it was before its update.
const BEFORE: &str = "{before}";

const QUERIES: [(&str, &str); 27] = [
    ("Plain sum", "SELECT sum(v) FROM plain"),
    ("Plain groups", "SELECT k, sum(v) FROM plain GROUP BY k ORDER BY k"),
    ("Plain point", "SELECT v FROM plain WHERE id = 777"),
    ("Regions sum", "SELECT sum(v) FROM sliced"),
    ("Regions groups", "SELECT k, sum(v) FROM sliced GROUP BY k ORDER BY k"),
    ("Regions point", "SELECT v FROM sliced WHERE id = 777"),
    ("Partitions sum", "SELECT sum(v) FROM parted"),
    ("Partitions groups", "SELECT k, sum(v) FROM parted GROUP BY k ORDER BY k"),
    ("Partitions point", "SELECT v FROM parted WHERE id = 777"),
    ("Updated sum", "SELECT sum(v) FROM changed"),
    ("AS OF sum", "SELECT sum(v) FROM changed {before}"),
    ("Collated equality", "SELECT count(*) FROM people WHERE (city) = 'Geneva'"),
    ("Collated few groups", "SELECT min(id) AS m, count(*) FROM people GROUP BY (city) ORDER BY m"),
    ("Collated LIKE", "SELECT count(*) FROM people WHERE (name_general) LIKE '%Ab%'"),
    ("Collated top 10", "SELECT id FROM people ORDER BY (name_unicode) DESC, id LIMIT 10"),
    (
        "Collated join",
        "SELECT count(*) FROM people JOIN (SELECT name_general AS n FROM people WHERE id < 500) few ON (name_general) = n",
    ),
    ("Distinct bin", "SELECT count(DISTINCT name_bin) FROM people"),
    ("Distinct general_ci", "SELECT count(DISTINCT (name_general)) FROM people"),
    ("Distinct unicode_ci", "SELECT count(DISTINCT (name_unicode)) FROM people"),
    ("Distinct 0900_ai_ci", "SELECT count(DISTINCT (name_0900)) FROM people"),
    ("JSON filter", "SELECT count(*) FROM events WHERE (doc->>'$.kind') = 'buy'"),
    (
        "JSON groups",
        "SELECT doc->>'$.kind' AS kind, sum(CAST(doc->>'$.amount' AS SIGNED)) FROM events GROUP BY kind ORDER BY kind",
    ),
    ("JSON nested", "SELECT count(DISTINCT doc->>'$.user.id') FROM events"),
    ("JSON contains", "SELECT count(*) FROM events WHERE json_contains(doc->'$.tags', '7')"),
    ("Wide one column", "SELECT sum(c77) FROM wide"),
    ("Wide point", "SELECT * FROM wide WHERE id = 77"),
    ("Wide top 10", "SELECT * FROM wide ORDER BY c0, id LIMIT 10"),
];

/// These have no counterpart in DuckDB.
const CATALOG_QUERIES: [(&str, &str); 3] = [
    ("SHOW TABLES", "SHOW TABLES"),
    ("information_schema", "SELECT count(*) FROM information_schema.columns"),
    ("tideline.regions", "SELECT count(*) FROM tideline.regions"),
];

/// DuckDB has no history, and its tables come from Parquet, which has no collations.
const DUCKDB: [(&str, &str); 6] = [
    ("changed {before}", "plain"),
    ("(city)", "(city COLLATE NOCASE.NOACCENT)"),
    ("(name_general)", "(name_general COLLATE NOCASE.NOACCENT)"),
    ("(name_unicode)", "(name_unicode COLLATE NOCASE.NOACCENT)"),
    ("(name_0900)", "(name_0900 COLLATE NOCASE.NOACCENT)"),
    ("AS SIGNED", "AS BIGINT"),
];

#[derive(clap::Args)]
#[command(mut_arg("runs", |runs| runs.default_value("5")))]
pub struct Args {
    /// The rows of each table, in one run of the suite after another
    #[arg(long, value_delimiter = ',', default_value = "1000,1000000", value_parser = clap::value_parser!(u64).range(SMALL_ROWS..=MAX_ROWS))]
    rows: Vec<u64>,

    #[command(flatten)]
    options: Options,
}

pub async fn run(Args { rows, options }: Args, setup: &Setup) -> Result<()> {
    let mut report = Report::new("features", format!("generated rows, medians of {} runs", options.runs));
    let sums: Vec<_> = (0..tables::WIDE_COLUMNS).map(|index| format!("sum(c{index})")).collect();
    let every_column = format!("SELECT {} FROM wide", sums.join(", "));
    let all =
        QUERIES.into_iter().chain([("Wide every column", every_column.as_str())]).chain(CATALOG_QUERIES);
    let (peers, queries) =
        (options.peers(&PEERS)?, options.queries(all.map(|(name, sql)| Query::new(name, sql)))?);
    let has_counterpart = |query: &&Query| CATALOG_QUERIES.iter().all(|(name, _)| *name != query.name);
    let theirs: Vec<_> =
        queries.iter().filter(has_counterpart).map(|query| query.translate(&DUCKDB)).collect();

    for rows in rows {
        eprintln!("Loading tables of {rows} rows");
        let cluster = Cluster::with(&setup.tideline, &["--empty", "--gc-life-time", "24h"]).await?;
        tables::load(&cluster.writer, rows).await?;
        let mut replica = Replica::start(&cluster, &[]).await?;
        let before =
            format!("AS OF TIMESTAMP {}", replica.session.read_ts("SELECT count(*) FROM changed").await?);
        cluster.writer.session().await?.execute(tables::UPDATE).await?;
        let ours: Vec<_> = queries.iter().map(|query| query.translate(&[(BEFORE, &before)])).collect();
        if let Some(seconds) = options.stay {
            return replica.stay(&cluster, "features", &ours, seconds).await;
        }
        let mut cli = Cli::new(&setup.tideline, &replica).await?;
        let mut engines = vec![
            Measured::of(Replica::NAME, &mut replica, &ours, options.runs).await,
            Measured::of(Cli::NAME, &mut cli, &ours, options.runs).await,
        ];
        cli.report(&mut replica, rows, options.runs, &mut report).await?;
        replica.server.stop().await?;
        cluster.writer.stop().await?;

        for &kind in &peers {
            let tables = tables::all(rows);
            let files =
                tables.iter().map(|table| Ok((table.name, data::write(setup, table.name, table.batches())?)));
            let mut peer =
                Peer::with_tables(setup, kind, &files.collect::<Result<Vec<_>>>()?, &mut report).await?;
            peer.query(tables::UPDATE).await?;
            engines.push(Measured::of(kind.name(), &mut peer, &theirs, options.runs).await);
            peer.stop().await?;
        }
        report.compare(&format!("Queries, {rows} rows"), &queries, &engines);
    }
    report.publish(&options.output)
}
