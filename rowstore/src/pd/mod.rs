//! The stand-in for PD: time, ids, the map of the cluster, and orders that make it fit the rules.
//!
//! Leaders report their regions and get orders back. An order is worked out afresh from the last
//! report and carries its epoch, so a lost or repeated one does no harm and no operator needs to be
//! remembered. Embedded stores call these methods directly; a real TiKV reaches them through
//! [`grpc`]. PD never calls a store, so a store may call it while holding its own lock.

mod cluster;
mod gc;
mod grpc;
mod http;
mod rules;
mod schedule;
mod tso;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tideline_codec::key;
use tideline_proto::metapb::Region;
use tideline_proto::pdpb::{self, RegionHeartbeatRequest, RegionHeartbeatResponse, pd_server::PdServer};
use tokio::sync::{Notify, mpsc};
use tonic::service::Routes;

pub use self::cluster::{Cluster, Refusal, Report};
use self::gc::SafePoints;
use self::rules::Rules;
pub use self::schedule::Order;
use self::tso::Tso;
pub use self::tso::physical_ms;
use crate::{Error, ORDER_TIMEOUT};

/// How often an order that somebody waits for is repeated.
const ORDER_INTERVAL: Duration = Duration::from_millis(250);
/// How often orders that had no effect are given again.
const PATROL_INTERVAL: Duration = Duration::from_secs(1);
/// Orders waiting for one store. Any more are dropped until the next patrol.
const ORDERS_QUEUED_MAX: usize = 4096;

/// The placement driver.
pub struct Pd {
    addr: SocketAddr,
    cluster_id: u64,
    tso: Tso,
    last_id: AtomicU64,
    state: Mutex<State>,
    safe_points: Mutex<SafePoints>,
    /// Starts a patrol ahead of time.
    patrol_now: Notify,
    /// Wakes those who wait for the map to change.
    reported: Notify,
}

struct State {
    cluster: Cluster,
    rules: Rules,
    /// By store id: the way back to the leaders on that store.
    orders: HashMap<u64, OrderSender>,
}

/// Where a store takes its orders.
pub type OrderSender = mpsc::Sender<RegionHeartbeatResponse>;

/// The queue of orders to one store.
pub fn order_channel() -> (OrderSender, mpsc::Receiver<RegionHeartbeatResponse>) {
    mpsc::channel(ORDERS_QUEUED_MAX)
}

impl Pd {
    /// A PD that is reached at `addr` and wants `voters` voters for each region.
    pub fn new(addr: SocketAddr, voters: usize) -> Self {
        let tso = Tso::default();
        let state = State { cluster: Cluster::default(), rules: Rules::new(voters), orders: HashMap::new() };
        Self {
            addr,
            // Every start is a new cluster, and stores that outlive it must notice.
            cluster_id: tso.issue(1),
            tso,
            last_id: AtomicU64::new(0),
            state: Mutex::new(state),
            safe_points: Mutex::default(),
            patrol_now: Notify::new(),
            reported: Notify::new(),
        }
    }

    /// The gRPC service and the HTTP API, which share a port.
    pub fn routes(self: &Arc<Self>) -> Routes {
        let grpc = Routes::new(PdServer::new(grpc::Service(self.clone())));
        grpc.into_axum_router().nest("/pd", http::router(self.clone())).into()
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn timestamp(&self) -> u64 {
        self.tso.issue(1)
    }

    pub fn alloc_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Ids for one new part of `region`.
    pub fn split_id(&self, region: &Region) -> pdpb::SplitId {
        let new_region_id = self.alloc_id();
        pdpb::SplitId { new_region_id, new_peer_ids: region.peers.iter().map(|_| self.alloc_id()).collect() }
    }

    /// Reads or changes the map of the cluster.
    pub fn cluster<T>(&self, action: impl FnOnce(&mut Cluster) -> T) -> T {
        action(&mut self.state.lock().cluster)
    }

    /// Waits until the map meets a condition, looking again after each region heartbeat.
    pub async fn wait_until(&self, condition: impl Fn(&Cluster) -> bool) {
        loop {
            let reported = self.reported.notified();
            if self.cluster(|cluster| condition(cluster)) {
                return;
            }
            reported.await;
        }
    }

    pub fn store_heartbeat(&self, stats: pdpb::StoreStats) -> Result<(), Refusal> {
        self.cluster(|cluster| cluster.store_heartbeat(stats))?;
        self.patrol_now.notify_one();
        Ok(())
    }

    /// Takes leaders' reports, all in one step. Orders for their store go to `orders` from now on.
    pub fn region_heartbeats(&self, heartbeats: Vec<RegionHeartbeatRequest>, orders: &OrderSender) {
        let mut state = self.state.lock();
        for heartbeat in heartbeats {
            let (Some(region), Some(leader)) = (&heartbeat.region, heartbeat.leader) else { continue };
            let region_id = region.id;
            state.orders.insert(leader.store_id, orders.clone());
            state.cluster.put_region(heartbeat);
            if let Some(report) = state.cluster.region(region_id) {
                self.schedule(&state, report);
            }
        }
        self.reported.notify_waiters();
    }

    /// Makes a region start at a raw key.
    pub async fn split(&self, raw_key: &[u8]) -> Result<(), Error> {
        let key = Bytes::from(key::encode(raw_key));
        self.insist(
            format!("split at {}", hex::encode(raw_key)),
            |cluster| {
                let starts_there =
                    cluster.region_of(&key).is_some_and(|report| report.region.start_key == key);
                starts_there && cluster.regions_from(&[]).any(|report| report.region.end_key == key)
            },
            |cluster| Some((cluster.region_of(&key)?, Order::Split(vec![key.clone()]))),
        )
        .await
    }

    /// Repeats an order that no rule calls for, whenever `choose` finds one, until the map shows the outcome.
    pub async fn insist(
        &self,
        what: String,
        is_done: impl Fn(&Cluster) -> bool,
        choose: impl Fn(&Cluster) -> Option<(&Report, Order)>,
    ) -> Result<(), Error> {
        let give = || {
            let state = self.state.lock();
            if let Some((report, order)) = choose(&state.cluster).filter(|_| !is_done(&state.cluster)) {
                self.send(&state, report, order);
            }
        };
        let repeated = async {
            loop {
                give();
                if tokio::time::timeout(ORDER_INTERVAL, self.wait_until(&is_done)).await.is_ok() {
                    return;
                }
            }
        };
        tokio::time::timeout(ORDER_TIMEOUT, repeated).await.map_err(|_| Error::Timeout(what))
    }

    /// Holds every region to the rules, for ever.
    pub async fn patrol(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(PATROL_INTERVAL, self.patrol_now.notified()).await;
            let mut state = self.state.lock();
            state.cluster.bury_empty_stores();
            state.cluster.regions_from(&[]).for_each(|report| self.schedule(&state, report));
        }
    }

    fn schedule(&self, state: &State, report: &Report) {
        if let Some(order) = schedule::next_order(report, &state.cluster, &state.rules) {
            self.send(state, report, order);
        }
    }

    fn send(&self, state: &State, report: &Report, order: Order) {
        let Some((leader, orders)) =
            report.leader.and_then(|leader| Some((leader, state.orders.get(&leader.store_id)?)))
        else {
            return;
        };
        let _ = orders.try_send(RegionHeartbeatResponse {
            header: self.header(None),
            region_id: report.region.id,
            region_epoch: report.region.region_epoch,
            target_peer: Some(leader),
            ..order.into_response(|| self.alloc_id())
        });
    }

    fn header(&self, refusal: Option<Refusal>) -> Option<pdpb::ResponseHeader> {
        let error = refusal.map(|Refusal { kind, message }| pdpb::Error { r#type: kind.into(), message });
        Some(pdpb::ResponseHeader { cluster_id: self.cluster_id, error })
    }
}
