//! TPC-H at a tiny scale. The official answers exist only for SF1: the `tpch` benchmark checks those.

use anyhow::Result;
use tideline_bench::tpch::{QUERIES, query};

use crate::fixture::{agreed, playground};

const SCALE_FACTOR: f64 = 0.01;

#[tokio::test]
async fn the_replica_answers_all_22_queries_as_the_row_store_does() -> Result<()> {
    let server = playground(&["--tpch", &SCALE_FACTOR.to_string(), "--region-size", "1MiB"]).await?;
    let mut session = server.session().await?;
    assert_eq!(session.integer("SELECT count(*) FROM orders").await?, 15_000);
    assert!(session.table_status("lineitem", "regions").await? > 1);
    // Scans must combine stable rows, the marks on them and the delta.
    assert!(session.execute("UPDATE lineitem SET l_tax = l_tax + 0.01 WHERE l_partkey % 50 = 0").await? > 0);
    assert!(session.execute("DELETE FROM orders WHERE o_custkey % 97 = 0").await? > 0);
    let mut empty = Vec::new();
    for number in QUERIES {
        if agreed(&mut session, &query(number, SCALE_FACTOR)).await?.is_empty() {
            empty.push(number);
        }
    }
    assert_eq!(empty, [0; 0], "these queries compared no rows");
    server.stop().await
}

#[tokio::test]
async fn a_playground_with_tables_and_no_replica_becomes_ready() -> Result<()> {
    let server = playground(&["--tpch", "0.001", "--replicas", "0"]).await?;
    assert_eq!(server.session().await?.integer("SELECT count(*) FROM nation").await?, 25);
    server.stop().await
}
