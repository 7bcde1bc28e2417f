//! Bare calls to PD and to a region's leader.

use bytes::Bytes;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tideline_codec::key;
use tideline_proto::kvrpcpb::*;
use tideline_proto::metapb::{Store, StoreLabel};
use tideline_proto::pdpb::{self, pd_client::PdClient};
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tideline_rowstore::RowStore;
use tonic::transport::Channel;

pub struct Pd {
    pub grpc: PdClient<Channel>,
    pub header: Option<pdpb::RequestHeader>,
    url: String,
}

impl Pd {
    pub async fn connect(store: &RowStore) -> Self {
        let url = format!("http://{}", store.pd_addr());
        let mut grpc = PdClient::connect(url.clone()).await.unwrap();
        let members = grpc.get_members(pdpb::GetMembersRequest::default()).await.unwrap().into_inner();
        let header =
            Some(pdpb::RequestHeader { cluster_id: members.header.unwrap().cluster_id, sender_id: 0 });
        Self { grpc, header, url }
    }

    pub async fn http(&self, method: Method, path: &str, body: Value) -> (StatusCode, Value) {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let response =
            client.request(method, format!("{}/pd/api/v1{path}", self.url)).json(&body).send().await.unwrap();
        (response.status(), response.json().await.unwrap_or_default())
    }

    pub async fn post(&self, path: &str, body: Value) -> StatusCode {
        self.http(Method::POST, path, body).await.0
    }

    pub async fn delete(&self, path: &str) -> StatusCode {
        self.http(Method::DELETE, path, Value::Null).await.0
    }

    pub async fn store(&mut self, store_id: u64) -> Store {
        let request = pdpb::GetStoreRequest { header: self.header, store_id };
        self.grpc.get_store(request).await.unwrap().into_inner().store.unwrap()
    }

    pub async fn put_store(&mut self, store: Store) -> Option<pdpb::Error> {
        let request = pdpb::PutStoreRequest { header: self.header, store: Some(store) };
        self.grpc.put_store(request).await.unwrap().into_inner().header.unwrap().error
    }

    /// Registers a store with a replica's labels, and makes it eligible for peers.
    pub async fn join(&mut self, peer_address: String) -> Store {
        let id =
            self.grpc.alloc_id(pdpb::AllocIdRequest { header: self.header }).await.unwrap().into_inner().id;
        let labels = [("engine", "tiflash"), ("engine_role", "write"), ("$tideline", "r1")];
        let labels = labels.map(|(key, value)| StoreLabel { key: key.into(), value: value.into() }).into();
        // Not an address at all, so that a call to it can only fail.
        let address = format!("store {id}");
        let store = Store { id, address, peer_address, labels, version: "8.5.0".into(), ..Store::default() };
        assert_eq!(self.put_store(store.clone()).await, None);
        let stats = Some(pdpb::StoreStats { store_id: id, ..Default::default() });
        self.grpc.store_heartbeat(pdpb::StoreHeartbeatRequest { header: self.header, stats }).await.unwrap();
        store
    }
}

/// A rule for one learner on the raw keys from `start` to `end`.
pub fn learner_rule(start: &[u8], end: &[u8]) -> Value {
    json!({
        "group_id": "tideline", "id": "rule", "role": "learner", "count": 1,
        "start_key": hex::encode(key::encode(start)), "end_key": hex::encode(key::encode(end)),
        "label_constraints": [
            {"key": "engine", "op": "in", "values": ["tiflash"]},
            {"key": "$tideline", "op": "in", "values": ["r1"]},
        ],
    })
}

/// A region's leader, addressed as PD knew it when connecting.
#[derive(Clone)]
pub struct Leader {
    pub grpc: TikvClient<Channel>,
    pub context: Option<Context>,
}

pub fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

impl Leader {
    pub async fn of(store: &RowStore, raw_key: &str) -> Self {
        let mut pd = Pd::connect(store).await;
        let request =
            pdpb::GetRegionRequest { header: pd.header, region_key: key::encode(raw_key.as_bytes()).into() };
        let found = pd.grpc.get_region(request).await.unwrap().into_inner();
        let (region, peer) = (found.region.unwrap(), found.leader);
        let address = pd.store(peer.unwrap().store_id).await.address;
        let context =
            Context { region_id: region.id, region_epoch: region.region_epoch, peer, ..Default::default() };
        Self { grpc: TikvClient::connect(format!("http://{address}")).await.unwrap(), context: Some(context) }
    }

    /// Prewrites puts, of which the first is the primary unless `settings` names one.
    pub async fn prewrite(
        &mut self,
        start_ts: u64,
        puts: &[(&str, &str)],
        settings: PrewriteRequest,
    ) -> PrewriteResponse {
        let put = |(key, value): &(&str, &str)| Mutation {
            op: Op::Put.into(),
            key: bytes(key),
            value: bytes(value),
        };
        let request = PrewriteRequest {
            context: self.context.clone(),
            mutations: puts.iter().map(put).collect(),
            primary_lock: if settings.primary_lock.is_empty() {
                bytes(puts[0].0)
            } else {
                settings.primary_lock.clone()
            },
            start_version: start_ts,
            lock_ttl: 60_000,
            ..settings
        };
        self.grpc.kv_prewrite(request).await.unwrap().into_inner()
    }

    /// Commits one put in one phase, and returns its commit_ts.
    pub async fn put(&mut self, start_ts: u64, key: &str, value: &str) -> u64 {
        let response = self
            .prewrite(start_ts, &[(key, value)], PrewriteRequest { try_one_pc: true, ..Default::default() })
            .await;
        assert_ne!(response.one_pc_commit_ts, 0, "{response:?}");
        response.one_pc_commit_ts
    }

    pub async fn commit(&mut self, start_version: u64, key: &str, commit_version: u64) -> Option<KeyError> {
        let request = CommitRequest {
            context: self.context.clone(),
            start_version,
            keys: vec![bytes(key)],
            commit_version,
        };
        let response = self.grpc.kv_commit(request).await.unwrap().into_inner();
        assert_eq!(response.region_error, None);
        response.error
    }

    pub async fn get(&mut self, key: &str, version: u64) -> GetResponse {
        self.grpc
            .kv_get(GetRequest { context: self.context.clone(), key: bytes(key), version })
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn pessimistic_lock(&mut self, start_ts: u64, key: &str) -> PessimisticLockResponse {
        let request = PessimisticLockRequest {
            context: self.context.clone(),
            mutations: vec![Mutation {
                op: Op::PessimisticLock.into(),
                key: bytes(key),
                value: Bytes::new(),
            }],
            primary_lock: bytes(key),
            start_version: start_ts,
            for_update_ts: start_ts,
            lock_ttl: 60_000,
            ..Default::default()
        };
        self.grpc.kv_pessimistic_lock(request).await.unwrap().into_inner()
    }
}
