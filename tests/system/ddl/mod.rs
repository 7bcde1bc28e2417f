//! DDL, as a separate `tideline serve` follows it. The stand-ins run inside the test, which can so keep the
//! schema from the replica while rows go on arriving.

mod model;
mod random;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;
use tempfile::TempDir;
use tideline_bench::server::{ANY_PORT, Server};
use tideline_bench::session::Session;
use tideline_playground::Playground;
use tideline_rowstore::{Options, RowStore};
use tonic::Code;

use crate::fixture::{PATIENCE, TIDELINE, eventually, refusal};

struct Cluster {
    store: Arc<RowStore>,
    playground: Arc<Playground>,
    writer: tideline_query::Session,
    dir: TempDir,
    replica: Option<Server>,
    reader: Session,
}

/// A replica of the `tables`, and a patient session on it.
async fn serve(store: &RowStore, dir: &TempDir, tables: &str) -> Result<(Server, Session)> {
    let (pd, dir) = (store.pd_addr().to_string(), dir.path().to_string_lossy());
    let args = ["--pd", &pd, "--dir", &dir, "--tables", tables, "--addr", ANY_PORT];
    let server = Server::serve(Path::new(TIDELINE), &args)?;
    let mut reader = server.session().await?;
    reader.execute(&format!("SET tideline_max_wait = {}", PATIENCE.as_millis())).await?;
    Ok((server, reader))
}

impl Cluster {
    const TABLES: &str = "test.*,other.*";

    async fn start() -> Result<Self> {
        let options = Options { tick_interval: Duration::from_millis(100), ..Options::default() };
        let store = Arc::new(RowStore::start(options).await?);
        let playground = Arc::new(Playground::start(vec![store.pd_addr().to_string()]).await?);
        let (mut writer, dir) = (tideline_query::Session::new("test"), tempfile::tempdir()?);
        playground.execute("CREATE TABLE scratch (id INT)", &mut writer).await?;
        let (replica, reader) = serve(&store, &dir, Self::TABLES).await?;
        Ok(Self { store, playground, writer, dir, replica: Some(replica), reader })
    }

    async fn execute(&mut self, sql: &str) -> Result<u64> {
        self.playground.execute(sql, &mut self.writer).await.context(sql.to_owned())
    }

    async fn execute_all(&mut self, statements: &[&str]) -> Result<()> {
        for sql in statements {
            self.execute(sql).await?;
        }
        Ok(())
    }

    async fn lines(&mut self, sql: &str) -> Result<Vec<String>> {
        Ok(self.reader.query(sql).await?.lines())
    }

    /// Kills the replica, unless it is down, and starts it again.
    async fn restart(&mut self) -> Result<()> {
        self.replica = None;
        let (replica, reader) = serve(&self.store, &self.dir, Self::TABLES).await?;
        (self.replica, self.reader) = (Some(replica), reader);
        Ok(())
    }

    /// A new table comes by snapshot, and its log follows only once a checkpoint holds that.
    async fn flush(&mut self) -> Result<()> {
        for (change, rows) in [("TRUNCATE TABLE scratch", 0), ("INSERT INTO scratch VALUES (1)", 1)] {
            self.execute(change).await?;
            assert_eq!(self.reader.integer("SELECT count(*) FROM scratch").await?, rows);
        }
        Ok(())
    }

    /// How many regions have a peer on the replica, as well as on the one store.
    fn placed(&self) -> usize {
        self.store
            .regions()
            .iter()
            .filter_map(|each| each.region.as_ref())
            .filter(|region| region.peers.len() > 1)
            .count()
    }

    fn column_bytes(&self) -> Result<u64> {
        let files = std::fs::read_dir(self.dir.path().join("columns"))?;
        Ok(files.flatten().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum())
    }

    async fn stop(self) -> Result<()> {
        self.replica.context("the replica is down")?.stop().await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_dropped_stays_until_gc_passes_it() -> Result<()> {
    const TEXT_BYTES: u64 = 200_000;
    let mut cluster = Cluster::start().await?;
    let text = Alphanumeric.sample_string(&mut StdRng::seed_from_u64(0), TEXT_BYTES as usize);
    for table in ["gone", "thinner"] {
        cluster.execute(&format!("CREATE TABLE {table} (id INT PRIMARY KEY, v LONGTEXT)")).await?;
        cluster.execute(&format!("INSERT INTO {table} VALUES (1, '{text}')")).await?;
        assert_eq!(cluster.lines(&format!("SELECT id FROM {table}")).await?, ["1"]);
    }
    let before = cluster.store.timestamp();
    cluster.execute_all(&["DROP TABLE gone", "ALTER TABLE thinner DROP v"]).await?;
    cluster.flush().await?;
    cluster.restart().await?;

    // With no new copy to be had, these answers come from what was kept.
    cluster.reader.query("ADMIN PAUSE COPY").await?;
    let past = |table| format!("SELECT v FROM {table} AS OF TIMESTAMP {before}");
    for table in ["gone", "thinner"] {
        assert!(cluster.lines(&past(table)).await? == [text.as_str()], "{table}");
    }
    cluster.execute("RECOVER TABLE gone").await?;
    assert_eq!(cluster.lines("SELECT id FROM gone").await?, ["1"]);
    cluster.execute("DROP TABLE gone").await?;
    cluster.reader.query("ADMIN RESUME COPY").await?;
    assert!(cluster.column_bytes()? > TEXT_BYTES);

    tokio::spawn(cluster.playground.clone().collect_garbage(cluster.store.clone(), Duration::from_secs(1)));
    let is_withdrawn = async || Ok((cluster.placed() == 2).then_some(()));
    eventually("only the two live tables to be placed", is_withdrawn).await?;
    eventually("the dropped table and column to leave the disk", async || {
        cluster.flush().await?;
        Ok((cluster.column_bytes()? < TEXT_BYTES / 4).then_some(()))
    })
    .await?;
    refusal(cluster.reader.query(&past("thinner")).await)?;
    assert!(cluster.execute("RECOVER TABLE gone").await.is_err());
    assert_eq!(cluster.lines("SELECT * FROM thinner").await?, ["1"]);
    cluster.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_or_table_that_came_and_went_unseen_is_read_as_of_its_time() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.execute("CREATE TABLE logged (id INT PRIMARY KEY)").await?;
    assert!(cluster.lines("SELECT * FROM logged").await?.is_empty());
    cluster.flush().await?;
    cluster.replica = None;
    cluster.execute_all(&["CREATE TABLE copied (id INT PRIMARY KEY)", "CREATE TABLE brief (id INT)"]).await?;
    let tables = ["logged", "copied", "brief"];
    for table in tables {
        cluster.execute(&format!("ALTER TABLE {table} ADD v INT DEFAULT 5")).await?;
        cluster.execute(&format!("INSERT INTO {table} VALUES (1, 7)")).await?;
    }
    let then = cluster.store.timestamp();
    cluster
        .execute_all(&["ALTER TABLE logged DROP v", "ALTER TABLE copied DROP v", "DROP TABLE brief"])
        .await?;
    cluster.restart().await?;
    assert_eq!(cluster.lines("SELECT * FROM logged UNION ALL SELECT * FROM copied").await?, ["1", "1"]);
    for table in tables {
        assert_eq!(cluster.lines(&format!("SELECT * FROM {table} AS OF TIMESTAMP {then}")).await?, ["1|7"]);
    }
    cluster.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_choice_of_tables_follows_renames_and_restarts() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster
        .execute_all(&[
            "CREATE DATABASE aside",
            "CREATE TABLE aside.t (v INT)",
            "INSERT INTO aside.t VALUES (1)",
        ])
        .await?;
    assert_eq!(
        refusal(cluster.reader.query("SELECT * FROM aside.t").await)?.code(),
        Code::FailedPrecondition
    );
    cluster.execute("RENAME TABLE aside.t TO t").await?;
    assert_eq!(cluster.lines("SELECT * FROM t").await?, ["1"]);
    let changes =
        ["RENAME TABLE t TO aside.t", "ALTER TABLE aside.t ADD w INT", "INSERT INTO aside.t VALUES (2, 3)"];
    cluster.execute_all(&changes).await?;
    assert_eq!(
        refusal(cluster.reader.query("SELECT * FROM aside.t").await)?.code(),
        Code::FailedPrecondition
    );
    cluster.execute("RENAME TABLE aside.t TO t").await?;
    assert_eq!(cluster.lines("SELECT * FROM t ORDER BY v").await?, ["1|NULL", "2|3"]);

    cluster.flush().await?;
    cluster.replica = None;
    cluster.replica = Some(serve(&cluster.store, &cluster.dir, "test.t").await?.0);
    eventually("the other tables to go, with no GC", async || Ok((cluster.placed() == 1).then_some(())))
        .await?;
    cluster.stop().await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_waits_for_no_partition_that_its_filter_rules_out() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    let create =
        "CREATE TABLE t (day DATE) PARTITION BY RANGE (YEAR(day)) (PARTITION old VALUES LESS THAN (2020))";
    cluster.execute_all(&[create, "INSERT INTO t VALUES ('2019-06-01'), (NULL)"]).await?;
    assert_eq!(cluster.reader.integer("SELECT count(*) FROM t").await?, 2);
    cluster.reader.query("ADMIN PAUSE COPY").await?;
    let add = "ALTER TABLE t ADD PARTITION (PARTITION new VALUES LESS THAN MAXVALUE)";
    cluster.execute_all(&[add, "INSERT INTO t VALUES ('2020-01-01')"]).await?;
    assert_eq!(cluster.lines("SELECT * FROM t WHERE day <= '2019-12-31'").await?, ["2019-06-01"]);
    let mut hasty = cluster.replica.as_ref().context("the replica is down")?.session().await?;
    hasty.execute("SET tideline_max_wait = 300").await?;
    refusal(hasty.query("SELECT * FROM t WHERE day <= '2020-01-01'").await)?;
    cluster.reader.query("ADMIN RESUME COPY").await?;
    assert_eq!(cluster.reader.integer("SELECT count(*) FROM t WHERE day <= '2020-01-01'").await?, 2);
    cluster.stop().await
}
