//! The `scan` suite: what a scan of `lineitem` costs, and what updates add to that.
//!
//! A hash of its key puts each row in one of 100 buckets, and one statement updates one bucket, so every
//! engine changes the same scattered rows in the same steps. Queries follow at once: nothing is compacted on
//! request, and nothing waits for an engine's background work.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use tideline_bench::tpch;

use crate::attached::Cluster;
use crate::data::{self, Scale};
use crate::engine::{Engine, Measured, Options, Query};
use crate::peer::{self, Kind, Peer};
use crate::replica::Replica;
use crate::report::Report;
use crate::setup::Setup;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scale: Scale,
    #[command(flatten)]
    options: Options,
}

const PEERS: [Kind; 3] = [Kind::DuckDbFile, Kind::DuckDbMemory, Kind::ClickHouse];

/// The buckets that each level updates, on top of the levels before it.
const LEVELS: [Range<u32>; 3] = [0..0, 0..1, 1..10];

/// The queries after Q1. Q6 spells its bounds out, because ClickHouse adds `0.06 + 0.01` as floats.
const QUERIES: [(&str, &str); 6] = [
    (
        "Q6",
        "SELECT sum(l_extendedprice * l_discount) FROM lineitem
         WHERE l_shipdate >= date '1994-01-01' AND l_shipdate < date '1995-01-01'
           AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24",
    ),
    ("Sum", "SELECT sum(l_extendedprice) FROM lineitem"),
    (
        "Filtered sum",
        "SELECT sum(l_extendedprice) FROM lineitem WHERE l_shipmode = 'AIR' AND l_quantity > 25",
    ),
    (
        "Group by",
        "SELECT l_shipmode, count(*), sum(l_quantity) FROM lineitem GROUP BY l_shipmode ORDER BY l_shipmode",
    ),
    ("Like", "SELECT count(*) FROM lineitem WHERE l_comment LIKE '%special%'"),
    (
        "Top 10",
        "SELECT l_orderkey, l_linenumber, l_extendedprice FROM lineitem
         ORDER BY l_extendedprice DESC, l_orderkey, l_linenumber LIMIT 10",
    ),
];

/// Repetitive strings get dictionaries, as a user of ClickHouse would give them.
const CLICKHOUSE_TABLE: &str = "
    CREATE TABLE lineitem (
        l_orderkey Int64, l_partkey Int64, l_suppkey Int64, l_linenumber Int32,
        l_quantity Decimal(15, 2), l_extendedprice Decimal(15, 2), l_discount Decimal(15, 2), l_tax Decimal(15, 2),
        l_returnflag LowCardinality(String), l_linestatus LowCardinality(String),
        l_shipdate Date, l_commitdate Date, l_receiptdate Date,
        l_shipinstruct LowCardinality(String), l_shipmode LowCardinality(String), l_comment String,
        version UInt32
    ) ENGINE = ReplacingMergeTree(version) ORDER BY (l_orderkey, l_linenumber)";

pub async fn run(Args { scale: Scale { sf }, options }: Args, setup: &Setup) -> Result<()> {
    let mut report = Report::new("scan", format!("SF{sf}, medians of {} runs", options.runs));
    let (peers, q1) = (options.peers(&PEERS)?, tpch::query(1, sf));
    let queries = [("Q1", q1.as_str())].into_iter().chain(QUERIES).map(|(name, sql)| Query::new(name, sql));
    let queries = options.queries(queries)?;
    let mut levels = LEVELS.map(|_| Vec::new());

    let start = Instant::now();
    let cluster = Cluster::with(&setup.tideline, &["--tpch", &sf.to_string()]).await?;
    let mut replica = Replica::attach(&cluster, start, &mut report).await?;
    if let Some(seconds) = options.stay {
        let updates = (0..LEVELS[2].end).map(|bucket| Query::new(format!("Update {bucket}"), update(bucket)));
        return replica.stay(&cluster, "scan", &[queries, updates.collect()].concat(), seconds).await;
    }
    let mut writer = cluster.writer.session().await?;
    for (buckets, level) in LEVELS.into_iter().zip(&mut levels) {
        for bucket in buckets {
            eprintln!("Updated {} rows", writer.execute(&update(bucket)).await?);
        }
        level.push(Measured::of(Replica::NAME, &mut replica, &queries, options.runs).await);
    }
    replica.report_footprint(&mut report).await?;
    replica.server.stop().await?;
    cluster.writer.stop().await?;

    for kind in peers {
        let mut peer = load(setup, kind, &data::generate(setup, sf, "lineitem")?).await?;
        report.versions.insert(kind.name(), peer.version().await?);
        for (buckets, level) in LEVELS.into_iter().zip(&mut levels) {
            for bucket in buckets {
                peer.query(&if kind == Kind::ClickHouse { new_versions(bucket) } else { update(bucket) })
                    .await?;
            }
            level.push(Measured::of(kind.name(), &mut peer, &queries, options.runs).await);
        }
        peer.stop().await?;
    }

    for (buckets, level) in LEVELS.iter().zip(&levels) {
        report.compare(&format!("{}% updated", buckets.end), &queries, level);
    }
    report.publish(&options.output)
}

async fn load(setup: &Setup, kind: Kind, rows: &Path) -> Result<Peer> {
    let mut peer = Peer::start(setup, kind)?;
    if kind == Kind::ClickHouse {
        peer.query(CLICKHOUSE_TABLE).await?;
        peer.query(&format!("INSERT INTO lineitem SELECT *, 0 FROM file({})", peer::literal(rows))).await?;
        // As if every query said FINAL.
        peer.query("SET final = 1").await?;
    } else {
        peer.import("lineitem", rows).await?;
    }
    Ok(peer)
}

/// Changes columns that six of the seven queries read, so that a lost update shows in their answers.
fn update(bucket: u32) -> String {
    let changes = "l_quantity = l_quantity + 1, l_extendedprice = l_extendedprice + 1";
    format!("UPDATE lineitem SET {changes} WHERE {}", in_bucket(bucket))
}

/// The same change as [`update`], in the way of a ReplacingMergeTree.
fn new_versions(bucket: u32) -> String {
    let changes =
        "l_quantity + 1 AS l_quantity, l_extendedprice + 1 AS l_extendedprice, version + 1 AS version";
    format!("INSERT INTO lineitem SELECT * REPLACE ({changes}) FROM lineitem WHERE {}", in_bucket(bucket))
}

/// A quadratic hash modulo a prime, which every engine computes alike within 63 bits.
fn in_bucket(bucket: u32) -> String {
    let mixed = "((l_orderkey * 8 + l_linenumber) * 48271 % 2147483647)";
    format!("{mixed} * {mixed} % 2147483647 % 100 = {bucket}")
}
