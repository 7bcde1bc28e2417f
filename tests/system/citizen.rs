//! A replica's coming and going, as the cluster sees it: `check`, `detach`, a lost disk, and imports.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::routing::get;
use serde_json::json;
use tideline_bench::server::ANY_PORT;
use tideline_cluster::detach::Footprint;
use tideline_proto::import_sstpb::import_sst_client::ImportSstClient;
use tideline_proto::import_sstpb::import_sst_server::{ImportSst, ImportSstServer};
use tideline_proto::import_sstpb::{
    DownloadRequest, DownloadResponse, MultiIngestRequest, Pair, Range, SstMeta, WriteBatch, WriteRequest,
    write_request,
};
use tideline_proto::metapb::Store;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Request, Response};

use crate::fixture::{eventually, execute_all, refusal};
use crate::outside::{Cluster, ends, total};

#[tokio::test]
async fn detach_removes_one_running_set_and_nothing_else() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (other, _other_dir) = cluster.attach(&["--replica-set", "default-2"]).await?;
    let before = cluster.state().await?;
    let (set, dir) = ("default".parse()?, tempfile::tempdir()?);
    let running = cluster.spawn_serve(&dir, &[])?;
    let has_peer = async || {
        Ok(cluster.pd.footprint(&set).await?.stores.iter().any(|(_, peers)| *peers > 0).then_some(()))
    };
    eventually("a peer", has_peer).await?;

    let attached = cluster.state().await?;
    ends(cluster.spawn("detach", &[])?, 1, &["tideline-default (rules: 1)", "peers: 1", "--yes"]).await?;
    ends(cluster.spawn("detach", &["--yes", "--replica-set", "typo"])?, 1, &["default or default-2"]).await?;
    assert_eq!(cluster.state().await?, attached);

    ends(cluster.spawn("detach", &["--yes"])?, 0, &["is detached"]).await?;
    assert!(cluster.pd.place_tables(&set, &[1]).await.is_err());
    ends(running, 1, &["was detached"]).await?;
    ends(cluster.spawn_serve(&dir, &[])?, 1, &["was detached"]).await?;
    assert_eq!(cluster.state().await?, before);
    cluster.server.session().await?.execute("INSERT INTO t VALUES (3, 30)").await?;
    assert_eq!(total(&other).await?, 60);
    Ok(())
}

#[tokio::test]
async fn a_dead_replica_holds_up_a_merge_until_it_is_detached() -> Result<()> {
    let cluster = Cluster::start().await?;
    let mut writer = cluster.server.session().await?;
    writer.execute("SPLIT TABLE t BY (2), (3)").await?;
    let (replica, _dir) = cluster.attach(&[]).await?;
    let table = replica.session().await?.table_status("t", "table_id").await?;
    let [first, second, third] = [1, 2, 3].map(|row| cluster.region_of(table, row));
    cluster.store.merge(third, second).await?;

    // As in TiKV, a merge starts only if every peer is within ten entries of its leader.
    drop(replica);
    execute_all(&mut writer, &["UPDATE t SET v = v + 1 WHERE id = 1"; 12]).await?;
    let merge = cluster.store.merge(first, second);
    assert!(tokio::time::timeout(Duration::from_secs(2), merge).await.is_err());
    assert_eq!(cluster.region_of(table, 1), first);

    ends(cluster.spawn("detach", &["--yes"])?, 0, &["is detached"]).await?;
    cluster.store.merge(first, second).await?;
    assert_eq!((cluster.region_of(table, 1), total(&cluster.server).await?), (second, 42));
    Ok(())
}

#[tokio::test]
async fn two_sets_gain_and_lose_tables_without_disturbing_each_other() -> Result<()> {
    let cluster = Cluster::start().await?;
    let mut writer = cluster.server.session().await?;
    let (all, _all_dir) = cluster.attach(&["--replica-set", "all"]).await?;
    let (some, _some_dir) = cluster.attach_to("test.a*", &["--replica-set", "some"]).await?;
    let (mut all, mut some) = (all.session().await?, some.session().await?);
    let collector = tikv_client::TransactionClient::new(vec![cluster.store.pd_addr().to_string()]).await?;
    let settles_at = async |set: &str, tables: usize| {
        let is_settled = async || {
            // A dropped table stays until GC has passed it.
            collector.gc(collector.current_timestamp().await?).await?;
            let Footprint { rules, stores } = cluster.pd.footprint(&set.parse()?).await?;
            Ok((rules == tables && stores[0].1 == tables as u64).then_some(()))
        };
        eventually(&format!("{set} to have {tables} rules and peers"), is_settled).await
    };

    for table in ["a1", "a2", "b"] {
        writer.execute(&format!("CREATE TABLE {table} (id BIGINT PRIMARY KEY)")).await?;
        writer.execute(&format!("INSERT INTO {table} VALUES (1), (2)")).await?;
    }
    settles_at("all", 4).await?;
    settles_at("some", 2).await?;
    assert_eq!(some.integer("SELECT count(*) FROM a1, a2").await?, 4);
    assert!(refusal(some.query("SELECT * FROM b").await)?.message().contains("not replicated"));

    execute_all(&mut writer, &["DROP TABLE a1", "INSERT INTO a2 VALUES (3)"]).await?;
    settles_at("all", 3).await?;
    settles_at("some", 1).await?;
    assert_eq!(some.integer("SELECT count(*) FROM a2").await?, 3);
    assert_eq!(all.integer("SELECT count(*) FROM a2, b, t").await?, 12);
    Ok(())
}

#[tokio::test]
async fn a_detach_that_was_cut_short_keeps_the_replica_out_and_can_be_finished() -> Result<()> {
    let cluster = Cluster::start().await?;
    let before = cluster.state().await?;
    let (replica, dir) = cluster.attach(&[]).await?;
    drop(replica);
    let (set, (steps, mut taken)) = ("default".parse()?, mpsc::unbounded_channel());
    tokio::select! {
        biased;
        step = taken.recv() => assert!(step.is_some_and(|step: String| step.contains("rule group"))),
        ended = cluster.pd.detach(&set, |step| drop(steps.send(step))) => panic!("it ended first: {ended:?}"),
    }
    assert!(cluster.pd.place_tables(&set, &[1]).await.is_err());
    ends(cluster.spawn_serve(&dir, &[])?, 1, &["was detached"]).await?;
    ends(cluster.spawn("detach", &["--yes"])?, 0, &["(rules: 0)", "is detached"]).await?;
    ends(cluster.spawn("detach", &["--yes"])?, 0, &["Nothing to do"]).await?;
    assert_eq!(cluster.state().await?, before);
    Ok(())
}

#[tokio::test]
async fn a_watch_detaches_the_dead_and_spares_the_living() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (living, _living_dir) = cluster.attach(&["--replica-set", "living"]).await?;
    let before = cluster.state().await?;
    let watch = |set| cluster.spawn("detach", &["--yes", "--when-silent", "30s", "--replica-set", set]);
    let mut idle = watch("living")?;
    let mut said = BufReader::new(idle.stdout.take().context("no stdout")?).lines();
    while !said.next_line().await?.context("the watch ended")?.starts_with("Watching") {}

    drop(cluster.attach(&["--replica-set", "dead"]).await?);
    ends(watch("dead")?, 0, &["silent for 30s", "is detached"]).await?;
    idle.kill().await?;
    let mut rest = String::new();
    said.into_inner().read_to_string(&mut rest).await?;
    assert_eq!((rest.as_str(), cluster.state().await?), ("", before));
    assert_eq!(total(&living).await?, 30);
    ends(cluster.spawn("detach", &["--when-silent", "5s"])?, 2, &["at least 30s"]).await
}

#[tokio::test]
async fn one_command_replaces_a_lost_store_but_never_a_running_one() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (lost, set, dir) = (cluster.attach(&[]).await?, "default".parse()?, tempfile::tempdir()?);
    let old = cluster.pd.stores_of(&set).await?.remove(0);
    ends(cluster.spawn_serve(&dir, &[])?, 1, &["already has store", "--replace-lost-store"]).await?;
    ends(cluster.spawn_serve(&dir, &["--replace-lost-store"])?, 1, &["still running"]).await?;

    drop(lost);
    cluster.server.session().await?.execute("INSERT INTO t VALUES (3, 30)").await?;
    let (replica, _dir) = cluster.attach(&["--replace-lost-store"]).await?;
    assert_eq!(total(&replica).await?, 60);
    assert!(matches!(&cluster.pd.stores_of(&set).await?[..], [new] if new.id != old.id));
    Ok(())
}

#[tokio::test]
async fn check_reports_and_changes_nothing_and_like_serve_refuses_other_kinds_of_cluster() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (before, dir) = (cluster.state().await?, tempfile::tempdir()?);
    let report = ["TiKV, version", ", reachable", "test.t: 1 region", "$tideline=default", "(rules: 1)"];
    ends(cluster.spawn("check", &[])?, 0, &report).await?;
    ends(cluster.spawn("check", &["--tables", "shop.*"])?, 1, &["no table matches"]).await?;

    for (engine, api, reason) in [("raft-kv2", 1, "uses raftstore v2"), ("raft-kv", 2, "uses API v2")] {
        let listener = TcpListener::bind(ANY_PORT).await?;
        let status_address = listener.local_addr()?.to_string();
        let config = json!({"storage": {"engine": engine, "api-version": api}}).to_string();
        tokio::spawn(axum::serve(listener, axum::Router::new().route("/config", get(config))).into_future());
        cluster.pd.put_store(&Store { status_address, ..cluster.tikv().await? }).await?;
        ends(cluster.spawn("check", &[])?, 1, &[reason]).await?;
        ends(cluster.spawn_serve(&dir, &[])?, 1, &[reason]).await?;
    }
    assert_eq!(cluster.state().await?, before);
    assert_eq!(std::fs::read_dir(&dir)?.count(), 0);
    Ok(())
}

/// A TiKV's import service that notes each download, and answers with the range that it was asked for.
struct Downloads(mpsc::UnboundedSender<DownloadRequest>);

#[tonic::async_trait]
impl ImportSst for Downloads {
    async fn download(&self, request: Request<DownloadRequest>) -> tonic::Result<Response<DownloadResponse>> {
        let range = request.get_ref().sst.clone().and_then(|file| file.range);
        self.0.send(request.into_inner()).expect("the test listens");
        Ok(Response::new(DownloadResponse { is_empty: range.is_none(), range, ..Default::default() }))
    }
}

#[tokio::test]
async fn importers_get_replies_that_lose_nothing() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (replica, _dir) = cluster.attach(&[]).await?;
    let address = cluster.pd.stores_of(&"default".parse()?).await?.remove(0).address;
    let mut import = ImportSstClient::connect(format!("http://{address}")).await?;
    let everywhere = Default::default();
    let mut regions =
        cluster.pd.regions(&everywhere, &everywhere).await?.into_iter().filter_map(|found| found.region);
    let region = regions.find(|region| region.peers.len() == 2).context("no region has a learner")?;
    let file = SstMeta {
        uuid: vec![7; 16].into(),
        region_id: region.id,
        region_epoch: region.region_epoch,
        range: Some(Range { start: "a".into(), end: "b".into() }),
        ..Default::default()
    };

    let pairs = vec![Pair { key: "key".into(), value: vec![0; 8 << 20].into(), op: 0 }];
    let chunks = [
        write_request::Chunk::Meta(file.clone()),
        write_request::Chunk::Batch(WriteBatch { commit_ts: 1, pairs }),
    ];
    let written =
        import.write(futures::stream::iter(chunks.map(|chunk| WriteRequest { chunk: Some(chunk) })));
    assert_eq!(written.await?.into_inner().error, None);
    assert_eq!(import.multi_ingest(MultiIngestRequest::default()).await?.into_inner().error, None);
    let ingest = import.multi_ingest(MultiIngestRequest { context: None, ssts: vec![file.clone()] }).await;
    assert_eq!(ingest.err().map(|status| status.code()), Some(Code::FailedPrecondition));
    assert_eq!(total(&replica).await?, 30);

    let request =
        DownloadRequest { sst: Some(file.clone()), storage_backend: Some("s3".into()), ..Default::default() };
    assert!(
        import.download(request.clone()).await.is_err(),
        "the stand-in has no import service to relay to"
    );
    let (listener, (noted, mut relayed)) = (TcpListener::bind(ANY_PORT).await?, mpsc::unbounded_channel());
    cluster
        .pd
        .put_store(&Store { address: listener.local_addr()?.to_string(), ..cluster.tikv().await? })
        .await?;
    let service = ImportSstServer::new(Downloads(noted));
    tokio::spawn(
        tonic::transport::Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)),
    );

    let reply = import.download(request.clone()).await?.into_inner();
    assert_eq!((reply.is_empty, &reply.range), (false, &file.range));
    let seen = relayed.recv().await.context("nothing was relayed")?;
    let copy = seen.sst.clone().context("no file")?;
    assert!(copy.uuid.len() == 16 && copy.uuid != file.uuid && copy.region_epoch == Some(Default::default()));
    assert_eq!(DownloadRequest { sst: Some(file.clone()), ..seen }, request);
    let empty = DownloadRequest { sst: Some(SstMeta { range: None, ..file }), ..request };
    assert!(import.download(empty).await?.into_inner().is_empty);
    Ok(())
}
