//! The lower end of the window: GC, pins, `--retain`, and the hold that a read of the row store takes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::TryStreamExt;
use tideline_bench::server::{ANY_PORT, Server};
use tideline_cluster::Pd;
use tonic::Code;

use crate::fixture::{PATIENCE, TIDELINE, eventually, execute_all};
use crate::modes::{SUM, assert_refused, two_rows};

/// Waits until the cluster's GC has passed everything that has happened so far.
async fn collected(cluster: &Server) -> Result<()> {
    let pd = Pd::connect(&[cluster.pd_addr().await?]).await?;
    let now = pd.timestamp().await?.get();
    eventually("GC to pass", async || Ok((pd.gc_safe_point().await? > now).then_some(()))).await
}

#[tokio::test]
async fn a_pin_holds_the_replica_back_and_not_the_cluster() -> Result<()> {
    let (server, mut writer) = two_rows(&["--gc-life-time", "2s"]).await?;
    let mut reader = server.session().await?;
    reader.execute("START TRANSACTION READ ONLY").await?;
    let pinned = reader.read_ts(SUM).await?;
    execute_all(&mut writer, &["UPDATE t SET v = 1", "DELETE FROM t WHERE id = 1"]).await?;
    collected(&server).await?;
    let mut oldest = async || {
        // This GC outruns CheckLeader, so without a read the window would be empty.
        writer.query(SUM).await?;
        anyhow::Ok(writer.table_status("t", "coalesce(oldest, 0)").await?.cast_unsigned())
    };
    eventually("the window to reach the pin", async || Ok((oldest().await? == pinned).then_some(()))).await?;
    assert_eq!(reader.query("SELECT * FROM t ORDER BY id").await?.lines(), ["1|0", "200|0"]);

    reader.execute("SET read_engine = 'rowstore'").await?;
    assert_refused(reader.query(SUM).await, Code::InvalidArgument, &["too old", "row store"]);
    execute_all(&mut reader, &["SET read_engine = 'replica'", "COMMIT"]).await?;
    eventually("the window to move on", async || anyhow::Ok((oldest().await? > pinned).then_some(())))
        .await?;
    let late = reader.query(&format!("{SUM} AS OF TIMESTAMP {pinned}")).await;
    assert_refused(late, Code::InvalidArgument, &["too old", "readable range"]);
    assert_eq!(reader.integer(SUM).await?, 1);
    server.stop().await
}

#[tokio::test]
async fn retained_history_outlives_the_gc_of_the_cluster_and_a_crash() -> Result<()> {
    let (cluster, mut writer) = two_rows(&["--replicas", "0", "--gc-life-time", "10s"]).await?;
    let (pd, dir) = (cluster.pd_addr().await?, tempfile::tempdir()?);
    let path = dir.path().to_str().context("the directory's name is not UTF-8")?;
    let start = async || {
        let args = ["--pd", &pd, "--dir", path, "--tables", "test.*", "--addr", ANY_PORT, "--retain", "1h"];
        let mut server = Server::serve(Path::new(TIDELINE), &args)?;
        server.ready(PATIENCE).await.map(|()| server)
    };
    let server = start().await?;
    // The replica is not asked meanwhile, so it must find these schemas by itself.
    let mut moments = Vec::new();
    for change in [
        "UPDATE t SET v = 1",
        "ALTER TABLE t ADD COLUMN w BIGINT DEFAULT 7",
        "UPDATE t SET w = 8 WHERE id = 1",
        "ALTER TABLE t DROP COLUMN w",
        "DELETE FROM t WHERE id = 1",
    ] {
        writer.execute(change).await?;
        let sql = format!("SELECT * FROM t AS OF TIMESTAMP {} ORDER BY id", writer.read_ts(SUM).await?);
        moments.push((writer.query(&sql).await?, sql));
    }
    collected(&cluster).await?;
    assert_refused(writer.query(&moments[0].1).await, Code::InvalidArgument, &["too old"]);

    server.kill()?;
    let server = start().await?;
    let mut session = server.session().await?;
    for (expected, sql) in &moments {
        assert_eq!(session.query(sql).await?, *expected, "{sql}");
    }
    assert_eq!(moments[2].0.lines(), ["1|1|8", "200|1|7"]);
    server.stop().await?;
    cluster.stop().await
}

#[tokio::test]
async fn a_read_of_the_row_store_holds_the_gc_of_the_cluster_until_it_ends() -> Result<()> {
    // More pages than the server computes ahead of its client.
    const ROWS: usize = 10_000;
    let (cluster, mut writer) = two_rows(&["--replicas", "0", "--gc-life-time", "2s"]).await?;
    let rows = Vec::from_iter((1000..).take(ROWS - 2).map(|id| format!("({id}, 0)")));
    writer.execute(&format!("INSERT INTO t VALUES {}", rows.join(","))).await?;
    let channel = tonic::transport::Endpoint::new(format!("http://{}", cluster.flight_addr().await?))?;
    let mut client = FlightSqlServiceClient::new(channel.connect().await?);
    let mut unread = client.execute("SELECT id FROM t".into(), None).await?;
    let ticket = unread.endpoint[0].ticket.take().context("no ticket")?;
    let read_ts: u64 = unread.try_decode_schema()?.metadata["read_ts"].parse()?;

    let pd = Pd::connect(&[cluster.pd_addr().await?]).await?;
    let safe_point = async || anyhow::Ok(pd.gc_safe_point().await?.0);
    eventually("GC to reach the read", async || Ok((safe_point().await? >= read_ts).then_some(()))).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(safe_point().await?, read_ts);
    let batches: Vec<_> = client.do_get(ticket).await?.try_collect().await?;
    assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), ROWS);
    collected(&cluster).await?;
    cluster.stop().await
}
