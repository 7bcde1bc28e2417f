//! Reads that meet a transaction whose client stopped half-way.
//!
//! The table has rows 1 and 200 in two regions, both with the value 0. The transaction sets both to 1, with
//! row 1 as its primary.

use anyhow::Result;
use tideline_bench::server::Server;
use tideline_bench::session::Session;
use tideline_proto::kvrpcpb::PrewriteRequest;
use tonic::Code;

use crate::fixture::{execute_all, playground, refusal};
use crate::wire::Table;

const PRIMARY: i64 = 1;
const SECONDARY: i64 = 200;
/// Longer than any run of a test.
const LIVE_TTL_MS: u64 = 3_600_000;
const EXPIRING_TTL_MS: u64 = 100;

struct Scene {
    server: Server,
    session: Session,
    table: Table,
    /// The bytes of a row whose value is 1.
    one: Vec<u8>,
}

impl Scene {
    async fn new() -> Result<Self> {
        let server = playground(&["--empty"]).await?;
        let mut session = server.session().await?;
        let statements = [
            "CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)",
            "SET tidb_enable_1pc = 1",
            "INSERT INTO t VALUES (0, 1), (1, 0), (200, 0)",
            "SPLIT TABLE t BY (100)",
        ];
        execute_all(&mut session, &statements).await?;
        let table = Table::find(&server, "t").await?;
        Ok(Self { one: table.get(0).await?, server, session, table })
    }

    /// Locks `rows`, in a transaction that `adjust` may change. Returns its start timestamp.
    async fn prewrite(&self, rows: &[i64], adjust: impl FnOnce(&mut PrewriteRequest)) -> Result<u64> {
        let mut lock = PrewriteRequest {
            start_version: self.table.timestamp().await?,
            primary_lock: self.table.key(PRIMARY).into(),
            lock_ttl: LIVE_TTL_MS,
            ..Default::default()
        };
        adjust(&mut lock);
        for &row in rows {
            self.table.prewrite(row, &self.one, &lock).await?;
        }
        Ok(lock.start_version)
    }

    async fn sum(&mut self) -> Result<i64> {
        self.session.integer("SELECT sum(v) FROM t WHERE id > 0").await
    }

    /// Turns a transaction into an async commit whose client is gone.
    fn abandoned_async_commit(&self) -> impl FnOnce(&mut PrewriteRequest) {
        |lock| {
            lock.lock_ttl = EXPIRING_TTL_MS;
            lock.use_async_commit = true;
            lock.min_commit_ts = lock.start_version + 1;
            lock.secondaries = vec![self.table.key(SECONDARY).into()];
        }
    }
}

#[tokio::test]
async fn a_read_behind_a_live_lock_fails_at_its_deadline_and_names_the_region() -> Result<()> {
    let mut scene = Scene::new().await?;
    // Without a `min_commit_ts`, a reader cannot push the commit past its own timestamp.
    let start_ts = scene.prewrite(&[PRIMARY], |_| {}).await?;
    scene.session.execute("SET max_execution_time = 2000").await?;
    let status = refusal(scene.sum().await)?;
    let region = scene.table.region(PRIMARY).await?.0.id;
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");
    assert!(status.message().contains(&format!("region {region}")), "{status}");

    // The reader left the transaction alive.
    scene.session.execute("SET max_execution_time = DEFAULT").await?;
    scene.table.commit(PRIMARY, start_ts).await?;
    assert_eq!(scene.sum().await?, 1);
    scene.server.stop().await
}

#[tokio::test]
async fn a_committed_transaction_is_seen_while_its_secondary_is_locked() -> Result<()> {
    let mut scene = Scene::new().await?;
    let start_ts =
        scene.prewrite(&[PRIMARY, SECONDARY], |lock| lock.min_commit_ts = lock.start_version + 1).await?;
    assert_eq!(scene.sum().await?, 0, "the read pushes the live transaction and goes past it");
    scene.table.commit(PRIMARY, start_ts).await?;
    assert_eq!(scene.sum().await?, 2);
    scene.server.stop().await
}

#[tokio::test]
async fn an_expired_transaction_counts_only_if_it_was_an_async_commit_with_every_lock_written() -> Result<()>
{
    let mut scene = Scene::new().await?;
    scene.prewrite(&[PRIMARY, SECONDARY], |lock| lock.lock_ttl = EXPIRING_TTL_MS).await?;
    assert_eq!(scene.sum().await?, 0);
    scene.prewrite(&[PRIMARY], scene.abandoned_async_commit()).await?;
    assert_eq!(scene.sum().await?, 0);
    scene.prewrite(&[SECONDARY, PRIMARY], scene.abandoned_async_commit()).await?;
    assert_eq!(scene.sum().await?, 2);
    scene.server.stop().await
}

#[tokio::test]
async fn a_session_may_choose_the_row_store_or_an_older_timestamp_over_failing() -> Result<()> {
    let mut scene = Scene::new().await?;
    assert_eq!(scene.sum().await?, 0);
    let start_ts = scene.prewrite(&[PRIMARY], |_| {}).await?;
    // The lock holds back its whole region on the replica, and only its own row in the row store.
    let neighbour = "SELECT v FROM t WHERE id = 0";
    scene.session.execute("SET tideline_max_wait = 1000").await?;
    let status = refusal(scene.session.query(neighbour).await)?;
    let leader = scene.table.region(PRIMARY).await?.1.store_id;
    let names = [format!("start_ts {start_ts}"), format!("leader is on store {leader}")];
    assert!(names.iter().all(|name| status.message().contains(name)), "{status}");

    scene.session.execute("SET tideline_rowstore_fallback = ON").await?;
    assert_eq!(scene.session.integer(neighbour).await?, 1);
    scene.session.execute("SET tideline_rowstore_fallback = OFF, tidb_read_staleness = -3600").await?;
    assert_eq!(scene.session.read_ts(neighbour).await?, start_ts - 1);
    scene.server.stop().await
}
