//! Freshness comes back by itself when CheckLeader never comes, a leader moves or a region sleeps.
//!
//! The row store and its SQL writer run in this process, so that the test can set their timers and give orders.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tideline_bench::server::{ANY_PORT, Server};
use tideline_bench::session::Session;
use tideline_learner::Replica;
use tideline_playground::Playground;
use tideline_proto::metapb::PeerRole;
use tideline_query::{Engine, flight};
use tideline_rowstore::{Options, RowStore};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::fixture::{PATIENCE, TIDELINE, execute_all};
use crate::modes::SUM;

const TICK: Duration = Duration::from_millis(100);
/// A region falls asleep after 20 quiet ticks.
const SLEEP: Duration = TICK.saturating_mul(30);

async fn writer(pd: &[String]) -> Result<Session> {
    let playground = Arc::new(Playground::start(pd.to_vec()).await?);
    let engine = Engine::new(Replica::without_tables(pd).await?, Default::default())?;
    let listener = TcpListener::bind(ANY_PORT).await?;
    let addr = listener.local_addr()?.to_string();
    tokio::spawn(flight::serve(listener, engine, Some(playground), CancellationToken::new()));
    Session::connect(&addr).await
}

async fn move_leaders(store: &RowStore) -> Result<()> {
    for known in store.regions() {
        let (region, leader) = known.region.zip(known.leader).context("a region has no leader")?;
        let next = region.peers.iter().find(|peer| peer.role() == PeerRole::Voter && peer.id != leader.id);
        store.transfer_leader(region.id, next.context("a region has one voter")?.store_id).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_stay_fresh_without_check_leader_while_leaders_move_and_regions_sleep() -> Result<()> {
    let never = Duration::from_secs(3600);
    let options =
        Options { stores: 3, advance_ts_interval: never, tick_interval: TICK, ..Options::default() };
    let store = RowStore::start(options).await?;
    let (pd, dir) = ([store.pd_addr().to_string()], tempfile::tempdir()?);
    let mut writer = writer(&pd).await?;
    let create = "CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)";
    execute_all(&mut writer, &[create, "INSERT INTO t VALUES (1, 0), (200, 0)", "SPLIT TABLE t BY (100)"])
        .await?;
    let path = dir.path().to_str().context("the directory's name is not UTF-8")?;
    let args = ["--pd", &pd[0], "--dir", path, "--tables", "test.*", "--addr", ANY_PORT];
    let mut server = Server::serve(Path::new(TIDELINE), &args)?;
    server.ready(PATIENCE).await?;
    let (mut fresh, mut stale) = (server.session().await?, server.session().await?);
    stale.execute("SET tidb_read_staleness = -2").await?;

    for (sum, (moves, sleeps)) in (2..).step_by(2).zip([(false, true), (true, false), (true, true)]) {
        writer.execute("UPDATE t SET v = v + 1").await?;
        if moves {
            move_leaders(&store).await?;
        }
        if sleeps {
            tokio::time::sleep(SLEEP).await;
            // The write is older than the staleness allows, and only a round can have shown it.
            assert_eq!(stale.integer(SUM).await?, sum);
        }
        assert_eq!(fresh.integer(SUM).await?, sum);
    }
    server.stop().await
}
