//! The embedded stand-in for PD and TiKV: in memory, throwaway, and true to their wire protocol.
//!
//! It exists so that the replica can be tried and tested with nothing else installed. Clients and
//! learners reach it only over gRPC and PD's HTTP API, and its defaults and quirks are a real TiKV's.
//! With `stores: 0` it is PD alone, and a real `tikv-server` can join it.
//!
//! | Module | Job |
//! |---|---|
//! | `pd` | Timestamps, the map of the cluster, placement rules, orders |
//! | `store` | One TiKV's sockets and timers |
//! | `node` | Its regions: Raft, splits, merges, read index, resolved ts |
//! | `txn` | Percolator |
//! | `engine` | A region's column families |

mod engine;
mod keys;
mod node;
mod pd;
mod server;
mod store;
mod txn;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tideline_proto::metapb::PeerRole;
use tideline_proto::pdpb;
use tokio::runtime::Runtime;

use crate::engine::{Cf, Data};
use crate::pd::{Cluster, Order, Pd, Report};
use crate::store::Store;

/// The voters of each region when all the stores are real ones: PD's default.
const DEFAULT_VOTERS: usize = 3;
const STORES_MAX: usize = 64;
const WORKER_THREADS: usize = 4;
/// How long a split, a merge or a transfer may take.
const ORDER_TIMEOUT: Duration = Duration::from_secs(30);

/// How to run the row store. The defaults are TiKV's.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// Where PD listens; port 0 picks a free one. The stores take free ports on the same host.
    pub pd_addr: SocketAddr,
    /// How many embedded stores to start. Each is a voter of every region.
    pub stores: usize,
    /// A region that grows to one and a half times this size is cut into parts of this size.
    pub region_split_bytes: u64,
    /// The time between rounds of resolved ts and `CheckLeader`.
    pub advance_ts_interval: Duration,
    /// Raft's clock. A heartbeat takes 2 ticks, an election 10, and falling asleep 20.
    pub tick_interval: Duration,
    /// A longer Raft log is cut even if a peer then needs a snapshot.
    pub log_entries_max: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pd_addr: (Ipv4Addr::LOCALHOST, 0).into(),
            stores: 1,
            region_split_bytes: 96 << 20,
            advance_ts_interval: Duration::from_secs(20),
            tick_interval: Duration::from_secs(1),
            log_entries_max: 73_728,
        }
    }
}

/// Why the row store could not do as asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options make no sense.
    #[error("the row store needs intervals and a region size above zero, and at most {STORES_MAX} stores")]
    Options,
    /// Its threads did not start.
    #[error("cannot start the row store: {0}")]
    Start(#[source] io::Error),
    /// A port is taken or not ours to use.
    #[error("cannot listen on {addr}: {source}")]
    Listen {
        /// The address that was tried.
        addr: SocketAddr,
        /// What the system said.
        source: io::Error,
    },
    /// PD refused an embedded store.
    #[error("cannot register a store: {0}")]
    Register(String),
    /// The stores did not carry out an order in time, or cannot.
    #[error("the row store did not {0} within {ORDER_TIMEOUT:?}")]
    Timeout(String),
    /// A bulk load found no embedded store.
    #[error("a bulk load needs an embedded store")]
    NoStore,
    /// A bulk load was out of order.
    #[error("the keys of a bulk load must strictly ascend")]
    Unsorted,
    /// A bulk load would have been missed by a peer of this region.
    #[error("region {0} has a learner or is being copied, and that peer would miss a bulk load")]
    LearnerAttached(u64),
}

/// A running PD with its stores. It has threads of its own, and dropping it stops everything.
pub struct RowStore {
    pd: Arc<Pd>,
    stores: Vec<Arc<Store>>,
    threads: Threads,
}

/// A runtime that may be dropped inside another.
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl RowStore {
    /// Starts PD and the stores, and waits until all of them are voters of the first region.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let Options { stores, region_split_bytes, advance_ts_interval, tick_interval, .. } = options;
        if stores > STORES_MAX || region_split_bytes == 0 || advance_ts_interval.min(tick_interval).is_zero()
        {
            return Err(Error::Options);
        }
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(WORKER_THREADS).thread_name("rowstore").enable_all();
        let runtime = builder.build().map_err(Error::Start)?;
        let started = runtime.spawn(start_servers(options));
        let threads = Threads(Some(runtime));
        let (pd, stores) = started.await.map_err(|error| Error::Start(error.into()))??;
        let this = Self { pd, stores, threads };
        let voters = |cluster: &Cluster| {
            let peers = cluster.regions_from(&[]).take(1).flat_map(|report| &report.region.peers);
            peers.filter(|peer| peer.role() == PeerRole::Voter).count()
        };
        this.pd
            .insist("gather its voters".into(), |cluster| voters(cluster) >= options.stores, |_| None)
            .await?;
        Ok(this)
    }

    /// Where PD serves gRPC and HTTP.
    pub fn pd_addr(&self) -> SocketAddr {
        self.pd.addr()
    }

    /// A new timestamp from PD.
    pub fn timestamp(&self) -> u64 {
        self.pd.timestamp()
    }

    /// Waits until the first region has a leader. With no embedded store, that is when a TiKV has joined.
    pub async fn bootstrapped(&self) {
        self.pd
            .wait_until(|cluster| cluster.region_of(&[]).is_some_and(|report| report.leader.is_some()))
            .await;
    }

    /// All regions in key order, as PD knows them.
    pub fn regions(&self) -> Vec<pdpb::Region> {
        self.pd.cluster(|cluster| cluster.regions_from(&[]).map(Report::to_wire).collect())
    }

    /// Announces a GC up to `wanted`, and returns how far the holds of other services let it go.
    pub fn reserve_gc(&self, wanted: u64) -> u64 {
        self.pd.reserve_gc(wanted)
    }

    /// Answers no `KvGet` until the result is dropped. A replica then cannot read the schema, while its log goes on.
    pub async fn hold_point_reads(&self) -> impl Send + use<> {
        let mut holds = Vec::new();
        for store in &self.stores {
            holds.push(store.point_reads.clone().write_owned().await);
        }
        holds
    }

    /// Makes a region start at a raw key.
    pub async fn split(&self, raw_key: &[u8]) -> Result<(), Error> {
        self.pd.split(raw_key).await
    }

    /// Merges a region into its neighbour. They must have peers on the same stores, all caught up.
    pub async fn merge(&self, source_id: u64, target_id: u64) -> Result<(), Error> {
        let existed = self.pd.cluster(|cluster| cluster.region(source_id).is_some());
        self.pd
            .insist(
                format!("merge region {source_id} into region {target_id}"),
                |cluster| existed && cluster.region(source_id).is_none(),
                |cluster| {
                    Some((
                        cluster.region(source_id)?,
                        Order::MergeInto(cluster.region(target_id)?.region.clone()),
                    ))
                },
            )
            .await
    }

    /// Makes a region's voter on the given store its leader.
    pub async fn transfer_leader(&self, region_id: u64, store_id: u64) -> Result<(), Error> {
        self.pd
            .insist(
                format!("move the leader of region {region_id} to store {store_id}"),
                |cluster| {
                    cluster
                        .region(region_id)
                        .and_then(|report| report.leader)
                        .is_some_and(|leader| leader.store_id == store_id)
                },
                |cluster| {
                    let report = cluster.region(region_id)?;
                    let peer = report.region.peers.iter().find(|peer| peer.store_id == store_id)?;
                    Some((report, Order::TransferLeader(*peer)))
                },
            )
            .await
    }

    /// Puts a sorted run of raw pairs straight into the stores, as committed at `commit_ts`.
    ///
    /// The pairs bypass the Raft log, so a learner gets them only in a snapshot, and must attach
    /// afterwards. This blocks while it packs them; runs may be loaded in any order, on several threads.
    pub fn bulk_load(
        &self,
        commit_ts: u64,
        pairs: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    ) -> Result<(), Error> {
        self.load(commit_ts, pairs, true)
    }

    /// Like [`Self::bulk_load`], but behind the back of any learner, which then differs from the row store.
    pub fn tamper(&self, commit_ts: u64, pairs: &[(Vec<u8>, Vec<u8>)]) -> Result<(), Error> {
        self.load(commit_ts, pairs.iter().map(|(key, value)| (key, value)), false)
    }

    fn load(
        &self,
        commit_ts: u64,
        pairs: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
        spares_learners: bool,
    ) -> Result<(), Error> {
        if self.stores.is_empty() {
            return Err(Error::NoStore);
        }
        let run = Data::committed(commit_ts, pairs).ok_or(Error::Unsorted)?;
        let versions = || run[Cf::Write].iter().map(|(version, _)| version);
        let (Some(first), Some(last)) = (versions().next(), versions().next_back()) else { return Ok(()) };
        // All at once, so that no store sends another a snapshot from before the load.
        let mut stores: Vec<_> = self.stores.iter().map(Store::lock).collect();
        if spares_learners
            && let Some(region_id) =
                stores.iter_mut().find_map(|store| store.node().region_unfit_for_load(first, last))
        {
            return Err(Error::LearnerAttached(region_id));
        }
        for store in &mut stores {
            store.node().edit_range(first, last, |region, data| {
                data.absorb(&run.clone().take(&region.start_key, &region.end_key));
            });
        }
        Ok(())
    }

    /// Stops everything, and waits until the ports are closed.
    pub async fn shutdown(mut self) {
        let runtime = self.threads.0.take();
        _ = tokio::task::spawn_blocking(|| drop(runtime)).await;
    }
}

async fn start_servers(options: Options) -> Result<(Arc<Pd>, Vec<Arc<Store>>), Error> {
    let (listener, addr) = server::listen(options.pd_addr).await?;
    let pd = Arc::new(Pd::new(addr, if options.stores == 0 { DEFAULT_VOTERS } else { options.stores }));
    let mut stores = Vec::new();
    for _ in 0..options.stores {
        stores.push(Store::start(pd.clone(), options).await?);
    }
    tokio::spawn(server::serve(listener, pd.routes()));
    tokio::spawn(pd.clone().patrol());
    Ok((pd, stores))
}
