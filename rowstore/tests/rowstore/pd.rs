//! PD's rules for stores and placement.

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tideline_proto::metapb::{self, Store, StoreLabel, StoreState};
use tideline_proto::pdpb::*;
use tideline_rowstore::{Options, RowStore};
use tokio_stream::wrappers::ReceiverStream;

use crate::eventually;
use crate::wire::{Pd, learner_rule};

async fn start(stores: usize) -> (RowStore, Pd) {
    let store = RowStore::start(Options { stores, ..Options::default() }).await.unwrap();
    let pd = Pd::connect(&store).await;
    (store, pd)
}

#[tokio::test]
async fn faulty_rules_are_refused_and_change_nothing() {
    let (_store, mut pd) = start(1).await;
    let rule = learner_rule(b"a", b"b");
    assert_eq!(pd.post("/config/rule", rule.clone()).await, StatusCode::BAD_REQUEST, "no store matches yet");
    pd.join(String::new()).await;
    for (field, value) in [
        ("id", json!("")),
        ("count", json!(0)),
        ("role", json!("observer")),
        ("start_key", json!("xy")),
        ("start_key", json!("61")),
        ("end_key", rule["start_key"].clone()),
        ("label_constraints", json!([{"key": "engine", "op": "like"}])),
        // It does not name the store's exclusive `$` label.
        ("label_constraints", json!([{"key": "engine", "op": "exists"}])),
    ] {
        let mut faulty = rule.clone();
        faulty[field] = value;
        assert_eq!(pd.post("/config/rule", faulty.clone()).await, StatusCode::BAD_REQUEST, "{faulty}");
    }
    let bundle = |cancels: bool| json!({"group_id": "tideline", "group_index": 121, "group_override": cancels, "rules": [rule]});
    let path = "/config/placement-rule/tideline";
    assert_eq!(
        pd.post(path, bundle(true)).await,
        StatusCode::INTERNAL_SERVER_ERROR,
        "it would cancel the voters"
    );
    assert_eq!(pd.post("/config/placement-rule/other", bundle(false)).await, StatusCode::BAD_REQUEST);
    assert_eq!(pd.delete("/config/rule/pd/default").await, StatusCode::INTERNAL_SERVER_ERROR);
    assert_eq!(pd.post("/no/such/call", Value::Null).await, StatusCode::NOT_FOUND);
    assert_eq!(pd.http(Method::GET, "/config/rules/group/tideline", Value::Null).await.1, Value::Null);

    assert_eq!(pd.post(path, bundle(false)).await, StatusCode::OK);
    let stored = pd.http(Method::GET, path, Value::Null).await.1;
    assert_eq!((&stored["group_index"], &stored["rules"][0]["end_key"]), (&json!(121), &rule["end_key"]));
    assert_eq!(pd.delete(path).await, StatusCode::OK);
    assert_eq!(pd.http(Method::GET, path, Value::Null).await.1["rules"], Value::Null);
}

#[tokio::test]
async fn a_store_is_checked_when_it_joins_and_buried_once_it_is_empty() {
    let (store, mut pd) = start(1).await;
    let joined = pd.join(String::new()).await;
    let label = |key: &str, value: &str| vec![StoreLabel { key: key.into(), value: value.into() }];
    for faulty in [
        Store { id: joined.id + 100, ..joined.clone() },
        Store { version: "7.5.0".into(), ..joined.clone() },
        Store { version: "new".into(), ..joined.clone() },
        Store { labels: label("engine", "tideline"), ..joined.clone() },
    ] {
        assert!(pd.put_store(faulty.clone()).await.is_some(), "{faulty:?}");
    }
    assert_eq!(pd.put_store(Store { labels: label("engine_role", ""), ..joined.clone() }).await, None);
    assert_eq!(pd.store(joined.id).await.labels.len(), 2);

    assert_eq!(pd.post("/config/rule", learner_rule(b"a", b"b")).await, StatusCode::OK);
    let peer_counts =
        || store.regions().into_iter().map(|found| found.region.unwrap().peers.len()).collect::<Vec<_>>();
    eventually(async || peer_counts() == [1, 2, 1]).await;
    assert_eq!(store.regions()[1].pending_peers[0].store_id, joined.id);
    let voter_id = store.regions()[0].leader.unwrap().store_id;
    assert_eq!(pd.delete(&format!("/store/{voter_id}")).await, StatusCode::BAD_REQUEST);
    assert_eq!(pd.delete(&format!("/store/{}", joined.id)).await, StatusCode::OK);
    assert_eq!(pd.store(joined.id).await.state(), StoreState::Offline);
    assert_eq!(pd.delete("/config/rule/tideline/rule").await, StatusCode::OK);
    eventually(async || pd.store(joined.id).await.state() == StoreState::Tombstone).await;
    assert_eq!(peer_counts(), [1, 1, 1]);
    assert_eq!(pd.put_store(joined).await.unwrap().r#type(), ErrorType::StoreTombstone);
}

#[tokio::test]
async fn an_outside_store_bootstraps_the_cluster_and_gets_its_orders() {
    let (store, mut pd) = start(0).await;
    let header = pd.header;
    let stores = pd.grpc.get_all_stores(GetAllStoresRequest { header, ..Default::default() }).await.unwrap();
    assert_eq!(stores.into_inner().header.unwrap().error.unwrap().r#type(), ErrorType::NotBootstrapped);
    assert!(pd.grpc.alloc_id(AllocIdRequest::default()).await.is_err(), "it lacks the cluster id");

    let leader = metapb::Peer { id: 903, store_id: 901, ..Default::default() };
    let region_epoch = Some(metapb::RegionEpoch { conf_ver: 1, version: 1 });
    let region = Some(metapb::Region { id: 902, region_epoch, peers: vec![leader], ..Default::default() });
    let first =
        Some(Store { id: 901, address: "first".into(), version: "9.0.0-beta.2".into(), ..Store::default() });
    for expected in [None, Some(ErrorType::AlreadyBootstrapped)] {
        let response = pd
            .grpc
            .bootstrap(BootstrapRequest { header, store: first.clone(), region: region.clone() })
            .await;
        assert_eq!(
            response.unwrap().into_inner().header.unwrap().error.map(|error| error.r#type()),
            expected
        );
    }
    let (heartbeats, queued) = tokio::sync::mpsc::channel(1);
    heartbeats
        .send(RegionHeartbeatRequest { header, region, leader: Some(leader), ..Default::default() })
        .await
        .unwrap();
    let mut orders = pd.grpc.region_heartbeat(ReceiverStream::new(queued)).await.unwrap().into_inner();
    store.bootstrapped().await;

    let rule =
        json!({"group_id": "g", "id": "r", "role": "voter", "count": 1, "start_key": "6100000000000000f8"});
    assert_eq!(pd.post("/config/rule", rule).await, StatusCode::OK);
    let order = orders.message().await.unwrap().unwrap();
    assert_eq!((order.region_id, order.region_epoch, order.target_peer), (902, region_epoch, Some(leader)));
    assert_eq!(order.split_region.unwrap().keys, [tideline_codec::key::encode(b"a")]);
}
