//! The read modes: fresh, `AS OF TIMESTAMP`, bounded staleness and read-only transactions.

use std::time::Duration;

use anyhow::{Context, Result};
use arrow_flight::sql::client::FlightSqlServiceClient;
use tideline_bench::bank::Protocol;
use tideline_bench::server::Server;
use tideline_bench::session::Session;
use tonic::Code;

use crate::fixture::{eventually, execute_all, playground, refusal, replica};

/// A playground whose table `t` has the rows 1 and 200, in two regions and with the value 0.
pub async fn two_rows(args: &[&str]) -> Result<(Server, Session)> {
    let server = playground(&[&["--empty"], args].concat()).await?;
    let mut session = server.session().await?;
    let statements = [
        "CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)",
        "INSERT INTO t VALUES (1, 0), (200, 0)",
        "SPLIT TABLE t BY (100)",
    ];
    execute_all(&mut session, &statements).await?;
    Ok((server, session))
}

pub const SUM: &str = "SELECT sum(v) FROM t";

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, code: Code, words: &[&str]) {
    let status = refusal(result).unwrap();
    assert!(status.code() == code && words.iter().all(|word| status.message().contains(word)), "{status}");
}

#[tokio::test]
async fn a_fresh_read_sees_the_write_before_it_under_every_protocol() -> Result<()> {
    let (server, mut writer) = two_rows(&[]).await?;
    let mut reader = server.session().await?;
    let mut value = 0;
    for protocol in Protocol::ALL {
        protocol.select(&mut writer).await?;
        for rows in ["id = 1", "id > 0"].repeat(5) {
            value += 1;
            writer.execute(&format!("UPDATE t SET v = {value} WHERE {rows}")).await?;
            assert_eq!(reader.integer(&format!("SELECT min(v) FROM t WHERE {rows}")).await?, value);
        }
    }
    server.stop().await
}

#[tokio::test]
async fn as_of_reads_the_rows_and_the_schema_of_its_time() -> Result<()> {
    let (server, mut session) = two_rows(&[]).await?;
    let first = session.read_ts(SUM).await?;
    let changes =
        ["UPDATE t SET v = 5", "ALTER TABLE t ADD COLUMN w BIGINT DEFAULT 7", "DELETE FROM t WHERE id = 1"];
    execute_all(&mut session, &changes).await?;
    let second = session.read_ts(SUM).await?;
    session.execute("TRUNCATE TABLE t").await?;
    for engine in ["replica", "rowstore"] {
        session.execute(&format!("SET read_engine = '{engine}'")).await?;
        let old = format!("SELECT * FROM t AS OF TIMESTAMP {first} ORDER BY id");
        assert_eq!(session.query(&old).await?.lines(), ["1|0", "200|0"]);
        assert_eq!(session.read_ts(&old).await?, first);
        let newer = session.query(&format!("SELECT * FROM t AS OF TIMESTAMP '{second}'")).await?;
        assert_eq!(newer.lines(), ["200|5|7"]);
        assert_eq!(session.integer("SELECT count(*) FROM t").await?, 0);
    }
    server.stop().await
}

#[tokio::test]
async fn a_time_is_read_in_the_zone_of_the_session_and_checked_against_the_window() -> Result<()> {
    let (server, mut session) = two_rows(&[]).await?;
    // A time names the start of its millisecond, which must come after the rows.
    tokio::time::sleep(Duration::from_millis(2)).await;
    let physical_ms = session.read_ts(SUM).await? >> 18;
    let nine_hours_on = std::time::UNIX_EPOCH + Duration::from_millis(physical_ms + 9 * 3_600_000);
    let tokyo =
        humantime::format_rfc3339_millis(nine_hours_on).to_string().replace('T', " ").replace('Z', "");
    let sql = format!("{SUM} AS OF TIMESTAMP '{tokyo}'");
    assert_refused(session.query(&sql).await, Code::InvalidArgument, &["in the future", "readable range"]);
    let endless = session.query(&format!("{SUM} AS OF TIMESTAMP {}", u64::MAX)).await;
    assert_refused(endless, Code::InvalidArgument, &["in the future"]);
    let before = session.query(&format!("{SUM} AS OF TIMESTAMP NOW() - INTERVAL 1 HOUR")).await;
    assert_refused(before, Code::NotFound, &["does not exist"]);

    // Had either future timestamp reached the store, this commit would have been pushed out of sight.
    session.execute("UPDATE t SET v = 1").await?;
    assert_eq!(session.integer(SUM).await?, 2);

    let channel = tonic::transport::Endpoint::new(format!("http://{}", server.flight_addr().await?))?;
    let mut sessionless = FlightSqlServiceClient::new(channel.connect().await?);
    sessionless.set_header("time-zone", "Asia/Tokyo");
    let schema = sessionless.execute(sql.clone(), None).await?.try_decode_schema()?;
    assert_eq!(schema.metadata["read_ts"], (physical_ms << 18).to_string());
    sessionless.set_header("tidb_read_staleness", "5");
    let refused =
        sessionless.execute(SUM.into(), None).await.err().context("a positive staleness was taken")?;
    assert!(refused.to_string().contains("negative number"), "{refused}");

    session.execute("SET time_zone = '+09:00'").await?;
    assert_eq!(session.integer(&sql).await?, 0);
    server.stop().await
}

#[tokio::test]
async fn a_read_at_or_below_safe_ts_asks_nobody_and_outlives_the_cluster() -> Result<()> {
    let (cluster, mut writer) = two_rows(&["--replicas", "0"]).await?;
    let dir = tempfile::tempdir()?;
    let server = replica(&cluster, dir.path()).await?;
    let mut session = server.session().await?;
    let requests = async || server.metric("tideline_read_index_requests_total").await;
    let safe = session.read_ts(SUM).await?;
    writer.execute("UPDATE t SET v = 1").await?;

    let before = requests().await?;
    session.execute("SET tidb_read_staleness = -3600").await?;
    assert!(session.read_ts(SUM).await? >= safe);
    assert_eq!(session.integer(&format!("{SUM} AS OF TIMESTAMP {safe}")).await?, 0);
    assert_eq!(
        session.read_ts(&format!("{SUM} AS OF TIMESTAMP TIDB_BOUNDED_STALENESS(1, {safe})")).await?,
        safe
    );
    assert_eq!(requests().await?, before);

    // Safe-ts is below this range. One round raises it, in the one region that is read.
    let written = writer.read_ts(SUM).await?;
    let bounded = format!("{SUM} AS OF TIMESTAMP TIDB_BOUNDED_STALENESS({written}, NOW() + INTERVAL 1 HOUR)");
    let (one_row, right) = (format!("{bounded} WHERE id = 1"), "SELECT v FROM t WHERE id = 200");
    assert_eq!(session.integer(&one_row).await?, 1);
    let after = requests().await?;
    assert!(after > before);
    assert!(session.read_ts(right).await? < session.read_ts(&one_row).await?);
    assert_eq!(requests().await?, after);

    assert_eq!(session.integer(&bounded).await?, 2);
    cluster.stop().await?;
    assert_eq!(session.integer(SUM).await?, 2);
    assert_eq!(session.integer(&bounded).await?, 2);
    execute_all(&mut session, &["SET tidb_read_staleness = 0", "SET tideline_max_wait = 200"]).await?;
    assert_refused(session.query(SUM).await, Code::Unavailable, &["PD"]);
    server.stop().await
}

#[tokio::test]
async fn a_read_only_transaction_holds_one_snapshot_until_it_ends_or_expires() -> Result<()> {
    let (server, mut writer) = two_rows(&["--max-pin-age", "10s"]).await?;
    let (mut session, mut forgetful) = (server.session().await?, server.session().await?);
    forgetful.execute("START TRANSACTION READ ONLY").await?;
    session.execute("START TRANSACTION READ ONLY").await?;
    execute_all(&mut writer, &["UPDATE t SET v = 1", "ALTER TABLE t ADD COLUMN w BIGINT"]).await?;
    assert_eq!(session.query("SELECT * FROM t WHERE id = 1").await?.lines(), ["1|0"]);
    let held = session.read_ts(SUM).await?;
    assert_eq!(session.read_ts("SELECT 1").await?, held);
    assert_refused(session.execute("DELETE FROM t").await, Code::FailedPrecondition, &["read-only"]);
    let nested = session.query(&format!("{SUM} AS OF TIMESTAMP {held}")).await;
    assert_refused(nested, Code::FailedPrecondition, &["COMMIT"]);
    session.execute("COMMIT").await?;
    assert_eq!(session.integer(SUM).await?, 2);
    session.execute(&format!("START TRANSACTION READ ONLY AS OF TIMESTAMP {held}")).await?;
    assert_eq!(session.integer(SUM).await?, 0);
    session.execute("ROLLBACK").await?;

    let pins = "SELECT count(*) FROM tideline.pins WHERE owner = 'a read-only transaction'";
    assert_eq!(session.integer(pins).await?, 1);
    let expired = eventually("the pin to expire", async || match forgetful.integer(SUM).await {
        Ok(sum) => {
            assert_eq!(sum, 0);
            tokio::time::sleep(Duration::from_millis(500)).await;
            Ok(None)
        }
        failed => Ok(Some(failed)),
    });
    assert_refused(expired.await?, Code::FailedPrecondition, &["expired", "--max-pin-age"]);
    forgetful.execute("COMMIT").await?;
    assert_eq!(forgetful.integer(SUM).await?, 2);
    server.stop().await
}
