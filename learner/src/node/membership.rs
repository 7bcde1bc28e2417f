//! The replica's standing in PD: its store record, its heartbeats and its placement rules.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tideline_cluster::detach::{self, MIN_SILENCE};
use tideline_cluster::rules::ReplicaSet;
use tideline_cluster::survey::version_to_mirror;
use tideline_cluster::{self as cluster, Pd};
use tideline_proto::metapb::Store;
use tideline_proto::pdpb::{StoreStats, TimeInterval};
use tokio::sync::watch;

use super::{Config, Shared};
use crate::disk::{DataDir, DiskCondition, DiskUsage, Identity};
use crate::{Error, Result};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
const BOOTSTRAP_POLL: Duration = Duration::from_millis(100);
const RULES_RETRY: Duration = Duration::from_secs(2);

/// This store, as PD knows it.
pub(super) struct Member {
    pd: Pd,
    store: Store,
    reported_at: u64,
    regions: usize,
}

impl Member {
    /// Waits for a first TiKV, then gives the directory a store id or checks the one that it has.
    pub(super) async fn new(pd: Pd, dir: &mut DataDir, config: &Config) -> Result<Self> {
        let (set, address) = (&config.replica_set, config.advertise_addr.clone());
        let (cluster_id, replica_set) = (pd.cluster_id(), set.to_string());
        let refuse = |reason| Err(Error::Directory { dir: dir.path().to_owned(), reason });
        match &dir.identity {
            Some(ours) if ours.cluster_id != cluster_id => {
                return refuse(format!(
                    "it belongs to cluster {}, and PD serves cluster {cluster_id}",
                    ours.cluster_id
                ));
            }
            Some(ours) if ours.replica_set != replica_set => {
                return refuse(format!("it belongs to replica set {}, not {replica_set}", ours.replica_set));
            }
            _ => {}
        }
        if !pd.is_bootstrapped().await? {
            tracing::info!("waiting for a TiKV to join PD");
            while !pd.is_bootstrapped().await? {
                tokio::time::sleep(BOOTSTRAP_POLL).await;
            }
        }
        let stores = pd.stores().await?;
        let version = version_to_mirror(&stores)?;
        check_storage(&pd, &stores).await?;
        let id = match &dir.identity {
            Some(ours) => ours.store_id,
            None => {
                pd.check_placement().await?;
                make_room(&pd, config).await?;
                let store_id = pd.allocate_id().await?;
                dir.set_identity(Identity { cluster_id, store_id, replica_set })?;
                store_id
            }
        };
        check_attached(&stores, id)?;
        let store = Store {
            id,
            labels: set.labels(),
            version,
            // CheckLeader dials `peer_address` and nothing else.
            peer_address: address.clone(),
            status_address: address.clone(),
            address,
            start_timestamp: unix_seconds().cast_signed(),
            ..Store::default()
        };
        Ok(Self { pd, store, reported_at: unix_seconds(), regions: 0 })
    }

    pub(super) fn store_id(&self) -> u64 {
        self.store.id
    }

    pub(super) async fn register(&self) -> Result<()> {
        Ok(self.pd.put_store(&self.store).await?)
    }

    pub(super) async fn keep_reporting(mut self, shared: Arc<Shared>) -> Result<()> {
        loop {
            match self.report(&shared).await {
                Err(removed @ Error::Cluster(cluster::Error::StoreRemoved)) => return Err(removed),
                Err(error) => tracing::warn!("cannot report to PD: {error}"),
                Ok(()) => {}
            }
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    async fn report(&mut self, shared: &Shared) -> Result<()> {
        self.regions = shared.mailbox.ask(|machine| machine.region_count()).await.unwrap_or(self.regions);
        let disk = *shared.disk.borrow();
        let now = unix_seconds();
        let start_timestamp = std::mem::replace(&mut self.reported_at, now);
        let stats = StoreStats {
            store_id: self.store.id,
            capacity: disk.capacity_bytes,
            available: disk.available_bytes,
            used_size: disk.used_bytes,
            is_busy: disk.condition != DiskCondition::Sound,
            region_count: self.regions as u32,
            receiving_snap_count: shared.snapshots.in_hand() as u32,
            start_time: self.store.start_timestamp as u32,
            interval: Some(TimeInterval { start_timestamp, end_timestamp: now }),
            ..StoreStats::default()
        };
        self.pd.store_heartbeat(stats).await?;
        let stores = self.pd.stores().await?;
        check_attached(&stores, self.store.id)?;
        let version = version_to_mirror(&stores)?;
        if version != self.store.version {
            self.pd.put_store(&Store { version: version.clone(), ..self.store.clone() }).await?;
            self.store.version = version;
        }
        Ok(())
    }
}

/// Refuses a cluster whose data we cannot read. A firewall in front of TiKV's status port is no reason to.
async fn check_storage(pd: &Pd, stores: &[Store]) -> Result<()> {
    match pd.storage(stores).await {
        Ok(storage) => storage.check()?,
        Err(error) => tracing::info!("cannot rule out raftstore v2 and API v2: {error}"),
    }
    Ok(())
}

/// PD would share a set's peers out among its stores, and none would hold a whole table. So a new store joins
/// only a set that has no other.
async fn make_room(pd: &Pd, config: &Config) -> Result<()> {
    let set = &config.replica_set;
    let Some(holder) = pd.stores_of(set).await?.into_iter().next() else { return Ok(()) };
    let taken = format!("replica set {set} already has store {} at {}", holder.id, holder.address);
    if !config.replace_lost_store {
        return Err(Error::Unsupported(format!(
            "{taken}. For a further replica, choose another --replica-set; if that store's disk is lost, add \
             --replace-lost-store"
        )));
    }
    tracing::info!("{taken}; retiring it if it stays silent for {MIN_SILENCE:?}");
    if !pd.stays_silent(set, MIN_SILENCE).await? {
        return Err(Error::Unsupported(format!("{taken}, which is still running")));
    }
    Ok(pd.detach(set, |step| tracing::info!("{step}")).await?)
}

/// Fails once a detach of the store has begun.
fn check_attached(stores: &[Store], id: u64) -> Result<()> {
    if stores.iter().any(|store| store.id == id && detach::is_fenced(store)) {
        return Err(cluster::Error::StoreRemoved.into());
    }
    Ok(())
}

/// Keeps PD's rules equal to the tables that are kept, or to none while they are withdrawn.
pub(super) async fn keep_placing(shared: Arc<Shared>, set: ReplicaSet, mut placed: Vec<i64>) -> Result<()> {
    let (mut tables, mut disk) = (shared.layouts.placed(), shared.disk.clone());
    loop {
        let mut wanted = tables.borrow_and_update().clone();
        if disk.borrow_and_update().condition == DiskCondition::Withdrawn {
            wanted.clear();
        }
        if wanted != placed {
            if !try_placing(shared.kv.pd(), &set, &wanted).await {
                continue;
            }
            placed = wanted;
        }
        if tokio::select! { changed = tables.changed() => changed, changed = disk.changed() => changed }
            .is_err()
        {
            return Ok(());
        }
    }
}

/// Withdraws the rules of a replica whose disk is too full for it to start. It never returns.
pub(super) async fn withdraw_if_stuck<T>(
    pd: &Pd,
    set: &ReplicaSet,
    mut disk: watch::Receiver<DiskUsage>,
) -> T {
    if disk.wait_for(|disk| disk.condition == DiskCondition::Withdrawn).await.is_ok() {
        while !try_placing(pd, set, &[]).await {}
    }
    std::future::pending().await
}

/// Returns false after a pause if PD did not take the rules.
async fn try_placing(pd: &Pd, set: &ReplicaSet, tables: &[i64]) -> bool {
    let Err(error) = pd.place_tables(set, tables).await else { return true };
    tracing::warn!("cannot set placement rules: {error}");
    tokio::time::sleep(RULES_RETRY).await;
    false
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
