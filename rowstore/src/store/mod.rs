//! The stand-in for one TiKV: the sockets and timers around a [`Node`].
//!
//! There is no Raft thread. Whichever task has an input locks the node and carries the work
//! through. What takes long (scans, snapshot files) happens outside the lock, on a view of the data.

mod gc;
mod service;
mod snapshot;
mod transport;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tideline_proto::metapb;
use tideline_proto::pdpb::{RegionHeartbeatResponse, StoreStats};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use self::snapshot::SnapshotSlots;
use self::transport::Link;
use crate::node::{Node, Outgoing};
use crate::pd::{self, Pd};
use crate::{Error, Options, server};

/// The TiKV release whose behaviour the stand-in has.
const VERSION: &str = "8.5.0";
const STORE_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

pub struct Store {
    id: u64,
    pd: Arc<Pd>,
    runtime: Handle,
    state: Mutex<State>,
    snapshot_slots: SnapshotSlots,
    /// Each `KvGet` waits while this is held for writing.
    pub point_reads: Arc<tokio::sync::RwLock<()>>,
}

struct State {
    node: Node,
    /// By store id. They are used under the node's lock, so that messages leave in order.
    links: HashMap<u64, Link>,
}

/// A store's node, locked. Dropping it finishes the work that was started, and sends the messages.
pub struct Locked<'a> {
    store: &'a Arc<Store>,
    state: MutexGuard<'a, State>,
}

impl Locked<'_> {
    pub fn node(&mut self) -> &mut Node {
        &mut self.state.node
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Self { store, state } = self;
        for outgoing in state.node.settle() {
            match outgoing {
                Outgoing::Message(message) => store.send(&mut state.links, message),
                Outgoing::Snapshot(message, region, data) => {
                    store.runtime.spawn(Arc::clone(store).send_snapshot(message, region, data));
                }
            }
        }
    }
}

impl Store {
    /// Starts a store on a free port of PD's host. The first one bootstraps the cluster.
    pub async fn start(pd: Arc<Pd>, options: Options) -> Result<Arc<Self>, Error> {
        let (listener, addr) = server::listen(SocketAddr::new(pd.addr().ip(), 0)).await?;
        let id = pd.alloc_id();
        let (orders, queued_orders) = pd::order_channel();
        let state =
            Mutex::new(State { node: Node::new(id, options, pd.clone(), orders), links: HashMap::new() });
        let store = Arc::new(Self {
            id,
            pd,
            runtime: Handle::current(),
            state,
            snapshot_slots: SnapshotSlots::default(),
            point_reads: Arc::default(),
        });
        tokio::spawn(server::serve(listener, store.routes()));
        store.register(addr).map_err(|refusal| Error::Register(refusal.message))?;
        tokio::spawn(store.clone().run(options, queued_orders));
        tokio::spawn(store.clone().keep_collecting());
        Ok(store)
    }

    pub fn lock<'a>(self: &'a Arc<Self>) -> Locked<'a> {
        Locked { store: self, state: self.state.lock() }
    }

    fn register(self: &Arc<Self>, addr: SocketAddr) -> Result<(), pd::Refusal> {
        let (address, peer_address) = (addr.to_string(), addr.to_string());
        let meta = metapb::Store {
            id: self.id,
            address,
            peer_address,
            version: VERSION.into(),
            ..Default::default()
        };
        if self.pd.cluster(|cluster| cluster.is_bootstrapped()) {
            self.pd.cluster(|cluster| cluster.put_store(meta))?;
        } else {
            let region = metapb::Region {
                id: self.pd.alloc_id(),
                region_epoch: Some(metapb::RegionEpoch { conf_ver: 1, version: 1 }),
                peers: vec![metapb::Peer { id: self.pd.alloc_id(), store_id: self.id, ..Default::default() }],
                ..Default::default()
            };
            self.pd.cluster(|cluster| cluster.bootstrap(meta, region.clone()))?;
            self.lock().node().bootstrap(region);
        }
        self.heartbeat()
    }

    fn heartbeat(self: &Arc<Self>) -> Result<(), pd::Refusal> {
        let region_count = self.lock().node().region_count() as u32;
        self.pd.store_heartbeat(StoreStats { store_id: self.id, region_count, ..StoreStats::default() })
    }

    async fn run(self: Arc<Self>, options: Options, mut orders: mpsc::Receiver<RegionHeartbeatResponse>) {
        let [mut ticks, mut rounds, mut heartbeats] =
            [options.tick_interval, options.advance_ts_interval, STORE_HEARTBEAT_INTERVAL].map(every);
        loop {
            tokio::select! {
                Some(order) = orders.recv() => self.lock().node().order(order),
                _ = ticks.tick() => self.lock().node().tick(),
                _ = rounds.tick() => self.check_leaders(),
                _ = heartbeats.tick() => if let Err(refusal) = self.heartbeat() {
                    return tracing::info!(store = self.id, %refusal, "the store has left the cluster");
                },
            }
        }
    }
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval_at(Instant::now() + period, period);
    // A burst of ticks after a stall would look like an election timeout.
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
