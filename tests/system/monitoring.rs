//! What a server says about itself: system tables, `tideline status`, `/metrics` and `EXPLAIN ANALYZE`.

use anyhow::{Context, Result};
use reqwest::StatusCode;
use tideline_bench::server::Server;
use tideline_bench::session::Session;
use tideline_proto::kvrpcpb::PrewriteRequest;
use tokio::process::Command;

use crate::fixture::{TIDELINE, eventually, execute_all, playground, refusal};
use crate::wire::Table;

/// The name of a table.
pub const MARKUP: &str = "<u>\"b\"</u>";
const LOCKED_ROW: i64 = 200;
/// Longer than any run of a test.
const TTL_MS: u64 = 3_600_000;

/// A playground with `orders`, in two regions, and a table named [`MARKUP`].
pub struct Scene {
    pub server: Server,
    pub session: Session,
    orders: Table,
}

impl Scene {
    pub async fn new() -> Result<Self> {
        let server = playground(&["--empty", "--http-host", "replica.test"]).await?;
        let mut session = server.session().await?;
        let statements = [
            &format!("CREATE TABLE `{MARKUP}` (id BIGINT PRIMARY KEY)"),
            "CREATE TABLE orders (id BIGINT PRIMARY KEY, v BIGINT)",
            "INSERT INTO orders VALUES (1, 0), (2, 0), (200, 0)",
            "SPLIT TABLE orders BY (100)",
        ];
        execute_all(&mut session, &statements).await?;
        session.query(&format!("SELECT count(*) FROM `{MARKUP}`")).await?;
        let orders = Table::find(&server, "orders").await?;
        Ok(Self { server, session, orders })
    }

    /// Locks a row in a way that no reader can push aside. Returns the transaction and the region.
    pub async fn hold_a_lock(&self) -> Result<(u64, u64)> {
        Ok((self.lock(false).await?, self.orders.region(LOCKED_ROW).await?.0.id))
    }

    async fn lock(&self, is_pushable: bool) -> Result<u64> {
        let row = self.orders.get(LOCKED_ROW).await?;
        let start_version = self.orders.timestamp().await?;
        let lock = PrewriteRequest {
            start_version,
            min_commit_ts: if is_pushable { start_version + 1 } else { 0 },
            primary_lock: self.orders.key(LOCKED_ROW).into(),
            lock_ttl: TTL_MS,
            ..Default::default()
        };
        self.orders.prewrite(LOCKED_ROW, &row, &lock).await?;
        Ok(start_version)
    }

    pub async fn release(&self, start_ts: u64) -> Result<()> {
        self.orders.commit(LOCKED_ROW, start_ts).await
    }

    /// Waits until `sql` gives rows, and returns them.
    async fn rows(&mut self, sql: &str) -> Result<Vec<String>> {
        eventually(sql, async || {
            Ok(Some(self.session.query(sql).await?.lines()).filter(|rows| !rows.is_empty()))
        })
        .await
    }

    async fn get(&self, path: &str, host: &str) -> Result<reqwest::Response> {
        let client = reqwest::Client::builder().no_proxy().build()?;
        Ok(client.get(format!("{}{path}", self.server.http_url().await?)).header("host", host).send().await?)
    }
}

#[tokio::test]
async fn a_held_lock_shows_as_lock_wait_and_is_named_everywhere() -> Result<()> {
    let mut scene = Scene::new().await?;
    let (start_ts, region) = scene.hold_a_lock().await?;
    let blocked =
        "FROM tideline.tables WHERE state = 'blocked' AND lock_wait > 1 AND lock_wait > replication_lag";
    assert_eq!(scene.rows(&format!("SELECT table_name {blocked}")).await?, ["orders"]);
    let regions = scene.rows("SELECT region_id FROM tideline.regions WHERE state = 'blocked'").await?;
    assert_eq!(regions, [region.to_string()]);
    let lock = format!(
        "SELECT start_ts FROM tideline.locks WHERE region_id = {region} AND locks = 1 AND blocks_for > 1"
    );
    assert_eq!(scene.rows(&lock).await?, [start_ts.to_string()]);
    assert!(scene.server.metric("tideline_visibility_lag_seconds{part=\"lock_wait\"}").await? > 0.0);
    assert_eq!(scene.server.metric("tideline_tables{state=\"blocked\"}").await?, 1.0);

    scene.session.execute("SET max_execution_time = 1000").await?;
    refusal(scene.session.query("SELECT sum(v) FROM orders").await)?;
    scene.session.execute("SET max_execution_time = DEFAULT").await?;
    let failed = "SELECT query FROM tideline.queries WHERE state = 'failed' AND safe_ts_wait > 0";
    assert_eq!(scene.rows(failed).await?, ["SELECT sum(v) FROM orders"]);

    let address = scene.server.http_url().await?;
    let printed = Command::new(TIDELINE).args(["status", "--http-addr", &address]).output().await?;
    let text = String::from_utf8(printed.stdout)?;
    let headline =
        format!("test.orders is held back: transaction {start_ts} has blocked region {region} for ");
    assert!(printed.status.success() && text.starts_with(&headline), "{text}");

    scene.release(start_ts).await?;
    scene.rows("SELECT 1 FROM tideline.tables WHERE table_name = 'orders' AND state <> 'blocked'").await?;
    assert_eq!(scene.session.integer("SELECT count(*) FROM tideline.locks").await?, 0);
    scene.server.stop().await?;
    let printed = Command::new(TIDELINE).args(["status", "--http-addr", &address]).output().await?;
    assert_eq!((printed.status.code(), printed.stdout.len()), (Some(1), 0));
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_reads_can_push_is_listed_but_blocks_nothing() -> Result<()> {
    let mut scene = Scene::new().await?;
    let start_ts = scene.lock(true).await?;
    let harmless = "SELECT start_ts FROM tideline.locks WHERE age > 1.5 AND blocks_for IS NULL";
    assert_eq!(scene.rows(harmless).await?, [start_ts.to_string()]);
    assert_eq!(scene.server.metric("tideline_tables{state=\"blocked\"}").await?, 0.0);
    scene.server.stop().await
}

#[tokio::test]
async fn a_reader_is_pinned_inside_the_window_and_its_read_is_accounted_for() -> Result<()> {
    let mut scene = Scene::new().await?;
    let mut reader = scene.server.session().await?;
    reader.execute("START TRANSACTION READ ONLY").await?;
    assert_eq!(reader.integer("SELECT count(*) FROM orders").await?, 3);
    let read_ts =
        scene.rows("SELECT read_ts FROM tideline.pins WHERE owner = 'a read-only transaction'").await?;
    let window =
        "FROM tideline.tables WHERE table_name = 'orders' AND oldest <= pinned AND pinned <= safe_ts";
    assert_eq!(scene.rows(&format!("SELECT pinned {window}")).await?, read_ts);
    let query =
        "SELECT read_ts FROM tideline.queries WHERE state = 'finished' AND result_rows = 1 ORDER BY id DESC";
    assert!(scene.rows(query).await?.contains(&read_ts[0]));

    // The reader's pin keeps the old version, which a scan must mask.
    let commits = scene.server.metric("tideline_commit_to_applied_seconds_count").await?;
    scene.session.execute("UPDATE orders SET v = 1 WHERE id = 1").await?;
    let mut summary = async |sql: &str| {
        let lines = scene.session.query(&format!("EXPLAIN ANALYZE {sql}")).await?.lines();
        lines.last().cloned().context("no rows")
    };
    let masked = summary("SELECT sum(v) FROM orders").await?;
    assert!(masked.contains("queue_time=") && masked.contains("safe_ts_wait="), "{masked}");
    assert!(masked.ends_with("packs_skipped=0, rows_masked=1"), "{masked}");
    let pruned = summary("SELECT id FROM orders WHERE v > 5").await?;
    assert!(pruned.contains("packs_read=0,") && !pruned.contains("packs_skipped=0"), "{pruned}");
    assert!(scene.server.metric("tideline_commit_to_applied_seconds_count").await? > commits);
    scene.server.metric("tideline_commit_to_applied_seconds_bucket{le=\"0.05\"}").await?;
    scene.server.stop().await
}

#[tokio::test]
async fn http_answers_to_its_own_names_and_its_series_are_bounded_and_documented() -> Result<()> {
    let mut scene = Scene::new().await?;
    for path in ["/", "/status", "/metrics", "/dashboard/view", "/dashboard/region?table=1&region=1"] {
        assert_eq!(scene.get(path, "other.test").await?.status(), StatusCode::FORBIDDEN, "{path}");
        assert_eq!(scene.get(path, "replica.test:80").await?.status(), StatusCode::OK, "{path}");
    }
    assert_eq!(scene.get("/ready", "other.test").await?.status(), StatusCode::OK);
    assert_eq!(scene.get("/dashboard/view?table=x", "localhost").await?.status(), StatusCode::BAD_REQUEST);
    let far = format!("/dashboard/view?table=-1&shown=-1&first={}", u64::MAX);
    assert_eq!(scene.get(&far, "localhost").await?.status(), StatusCode::OK);

    for number in 0..100 {
        scene.session.execute(&format!("CREATE TABLE t{number} (id BIGINT PRIMARY KEY)")).await?;
    }
    assert_eq!(scene.session.integer("SELECT count(*) FROM tideline.tables").await?, 102);
    let text = scene.get("/metrics", "localhost").await?.text().await?;
    assert_eq!(text.lines().filter(|line| line.starts_with("tideline_table_rows{")).count(), 100);
    assert!(text.contains(r#"tideline_table_rows{database="test",table="<u>\"b\"</u>"} 0"#), "{text}");
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        let is_documented = include_str!("../../docs/monitoring.md")
            .contains(&format!("`{}`", name.trim_start_matches("tideline_")));
        assert!(is_documented, "{name}");
    }
    scene.server.stop().await
}
