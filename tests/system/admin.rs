//! The operator's commands for a running replica: `verify`, `resync` and `copy`.

use std::time::Duration;

use anyhow::Result;
use tideline_bench::server::Server;
use tideline_cluster::Kv;
use tideline_codec::key;
use tideline_proto::kvrpcpb::UnsafeDestroyRangeRequest;
use tideline_proto::tikvpb::tikv_client::TikvClient;

use crate::fixture::{eventually, execute_all, refusal};
use crate::outside::{Cluster, ends, spawn, total};

async fn command(server: &Server, args: &[&str], code: i32, phrases: &[&str]) -> Result<()> {
    ends(spawn(&[args, &["--flight-addr", &server.flight_addr().await?]].concat())?, code, phrases).await
}

/// Takes rows out of the row store, and tells no replica.
async fn destroy(cluster: &Cluster, start_key: Vec<u8>, end_key: Vec<u8>) -> Result<()> {
    let mut tikv = TikvClient::connect(format!("http://{}", cluster.tikv().await?.address)).await?;
    let request =
        UnsafeDestroyRangeRequest { start_key: start_key.into(), end_key: end_key.into(), context: None };
    Ok(tikv.unsafe_destroy_range(request).await.map(drop)?)
}

#[tokio::test]
async fn verify_finds_missing_extra_and_changed_rows() -> Result<()> {
    let cluster = Cluster::start().await?;
    let mut writer = cluster.server.session().await?;
    // Several pages and an empty region, with old versions and deletions both in files and in the delta.
    let values = Vec::from_iter((3..=2600).map(|id| format!("({id}, {id})"))).join(",");
    let fill = [&format!("INSERT INTO t VALUES {values}"), "SPLIT TABLE t BY (1500), (5000), (6000)"];
    execute_all(&mut writer, &fill).await?;
    let (replica, _dir) = cluster.attach(&[]).await?;
    execute_all(&mut writer, &["UPDATE t SET v = NULL WHERE id < 5", "DELETE FROM t WHERE id = 9"]).await?;
    command(&replica, &["verify", "test.t"], 0, &["test.t: equal (rows: 2599,"]).await?;

    let id = replica.session().await?.table_status("t", "table_id").await?;
    let key = |row| key::record(id, &key::int_handle(row));
    let kv = Kv::new(cluster.pd.clone());
    let row = kv.get(key(7).into(), cluster.pd.timestamp().await?).await?.expect("row 7").to_vec();
    cluster
        .store
        .tamper(cluster.store.timestamp(), &[-1, 2, 9, 1025, 7000].map(|at| (key(at), row.clone())))?;
    destroy(&cluster, key(1024), key(1025)).await?;
    destroy(&cluster, key(2600), key(2601)).await?;
    let found = [
        "row -1: missing from the replica",
        "row 2: differs in v",
        "row 9: missing from the replica",
        "row 1024: only in the replica",
        "row 1025: differs in v",
        "row 2600: only in the replica",
        "row 7000: missing from the replica",
        "test.t: differences: 7 (rows: 2600,",
    ];
    command(&replica, &["verify"], 1, &found).await?;

    destroy(&cluster, key(100), key(8000)).await?;
    command(&replica, &["verify", "t"], 1, &["differences: 2504, of which 1000 are listed"]).await?;

    command(&replica, &["resync", "test.t"], 0, &["test.t is being copied again (regions: 4)"]).await?;
    command(&replica, &["verify"], 0, &["test.t: equal (rows: 100,"]).await
}

#[tokio::test]
async fn verify_names_any_key_and_goes_on_past_a_table_that_differs() -> Result<()> {
    let cluster = Cluster::start().await?;
    let fill = [
        "CREATE TABLE `a``b` (name VARCHAR(9), n INT, day DATE, PRIMARY KEY (name, n))",
        "INSERT INTO `a``b` VALUES ('it''s', -4, '2024-02-29')",
        "CREATE TABLE big (id BIGINT UNSIGNED PRIMARY KEY)",
        "INSERT INTO big VALUES (18446744073709551615)",
        "CREATE TABLE keyless (price DECIMAL(50, 2), ratio DOUBLE, note TEXT)",
        "INSERT INTO keyless VALUES (1.5, 0.1, 'x'), (1.5, 0.1, 'x'), (NULL, NULL, NULL)",
    ];
    execute_all(&mut cluster.server.session().await?, &fill).await?;
    let (replica, _dir) = cluster.attach(&[]).await?;
    command(&replica, &["verify", "--rate", "1MiB/s"], 0, &["test.a`b: equal", "big: equal (rows: 1,"])
        .await?;

    let mut session = replica.session().await?;
    for table in ["a`b", "big"] {
        let rows = key::record_range(session.table_status(table, "table_id").await?);
        destroy(&cluster, rows.start, rows.end).await?;
    }
    let found = [r"row ('it\'s', -4): only", "row 18446744073709551615: only", "keyless: equal (rows: 3,"];
    command(&replica, &["verify"], 1, &found).await?;

    command(&replica, &["verify", "test.nothing"], 1, &["does not exist"]).await?;
    command(&cluster.server, &["verify", "test.t"], 1, &["not replicated"]).await?;
    command(&replica, &["verify", "--rate", "0"], 2, &["1KiB"]).await?;
    for wrong in ["ADMIN", "ADMIN CHECK TABLE", "ADMIN CHECK TABLE t RATE 0", "ADMIN CHECK TABLE t, u"] {
        assert!(refusal(session.query(wrong).await)?.message().contains("ADMIN CHECK TABLE t ["), "{wrong}");
    }
    Ok(())
}

#[tokio::test]
async fn a_paused_copy_holds_back_a_resync_and_no_other_table() -> Result<()> {
    let cluster = Cluster::start().await?;
    let mut writer = cluster.server.session().await?;
    execute_all(&mut writer, &["CREATE TABLE u (id BIGINT PRIMARY KEY)", "SPLIT TABLE t BY (2)"]).await?;
    let (replica, _dir) = cluster.attach(&[]).await?;
    let mut session = replica.session().await?;
    command(&replica, &["copy", "limit", "1MiB"], 0, &["is on, and limited to 1.0 MiB/s"]).await?;
    command(&replica, &["copy", "pause"], 0, &["is paused, and limited"]).await?;
    command(&replica, &["resync", "t"], 0, &["(regions: 2)"]).await?;

    execute_all(&mut writer, &["INSERT INTO t VALUES (3, 30)", "INSERT INTO u VALUES (7)"]).await?;
    assert_eq!(session.integer("SELECT id FROM u").await?, 7);
    // Unless it is paused, the copy takes about a second.
    tokio::time::sleep(Duration::from_secs(3)).await;
    session.execute("SET max_execution_time = 1000").await?;
    assert!(refusal(session.query("SELECT sum(v) FROM t").await)?.message().contains("resync"));

    command(&replica, &["copy", "resume"], 0, &["is on, and limited"]).await?;
    assert_eq!(eventually("the copy", async || Ok(total(&replica).await.ok())).await?, 60);
    command(&replica, &["copy", "unlimit"], 0, &["is on, and has no limit"]).await?;
    command(&replica, &["resync", "nothing"], 1, &["does not exist"]).await
}
