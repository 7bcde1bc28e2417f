//! The replica's standing in PD: its store record, its heartbeats and its placement rules.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tideline_cluster::rules::{self, ReplicaSet};
use tideline_cluster::{self as cluster, Pd};
use tideline_proto::metapb::Store;
use tideline_proto::pdpb::{StoreStats, TimeInterval};

use super::Shared;
use crate::disk::{DataDir, Identity};
use crate::{Error, Result};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
const BOOTSTRAP_POLL: Duration = Duration::from_millis(100);
const RULES_RETRY: Duration = Duration::from_secs(2);

/// This store, as PD knows it.
pub(super) struct Member {
    pd: Pd,
    store: Store,
    reported_at: u64,
}

impl Member {
    /// Waits for a first TiKV, then gives the directory a store id or checks the one that it has.
    pub(super) async fn new(pd: Pd, dir: &mut DataDir, set: &ReplicaSet, address: String) -> Result<Self> {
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
        let version = version_to_mirror(&pd.stores().await?)?;
        let id = match &dir.identity {
            Some(ours) => ours.store_id,
            None => {
                let store_id = pd.allocate_id().await?;
                dir.set_identity(Identity { cluster_id, store_id, replica_set })?;
                store_id
            }
        };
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
        Ok(Self { pd, store, reported_at: unix_seconds() })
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
        let Ok(regions) = shared.mailbox.call(|machine| machine.region_count()).await else { return Ok(()) };
        let dir = shared.dir.path().to_owned();
        let measured = tokio::task::spawn_blocking(move || (disk_space(&dir), bytes_under(&dir))).await;
        let ((capacity, available), used_size) = measured.map_err(Error::storage)?;
        let now = unix_seconds();
        let start_timestamp = std::mem::replace(&mut self.reported_at, now);
        let stats = StoreStats {
            store_id: self.store.id,
            capacity,
            available,
            used_size,
            region_count: regions as u32,
            receiving_snap_count: shared.snapshots.in_hand() as u32,
            start_time: self.store.start_timestamp as u32,
            interval: Some(TimeInterval { start_timestamp, end_timestamp: now }),
            ..StoreStats::default()
        };
        self.pd.store_heartbeat(stats).await?;
        let version = version_to_mirror(&self.pd.stores().await?)?;
        if version != self.store.version {
            self.pd.put_store(&Store { version: version.clone(), ..self.store.clone() }).await?;
            self.store.version = version;
        }
        Ok(())
    }
}

/// The cluster's version is the lowest of its stores', ours included, and it gates TiKV's features. So we
/// claim that of the newest TiKV.
fn version_to_mirror(stores: &[Store]) -> Result<String> {
    if stores.iter().any(|store| rules::label(store, "engine") == Some("tiflash_compute")) {
        let why = "the cluster runs disaggregated TiFlash, whose compute nodes would send their queries to this replica";
        return Err(Error::Unsupported(why.into()));
    }
    let tikvs =
        stores.iter().filter(|store| matches!(rules::label(store, "engine"), None | Some("" | "tikv")));
    let versions =
        tikvs.filter_map(|store| semver::Version::parse(store.version.trim_start_matches('v')).ok());
    let newest = versions
        .max()
        .ok_or_else(|| Error::Unsupported("no TiKV in the cluster reports a version".into()))?;
    Ok(newest.to_string())
}

/// Keeps PD's rules equal to the replicated tables of the latest schema.
pub(super) async fn keep_placing(shared: Arc<Shared>, set: ReplicaSet, mut placed: Vec<i64>) -> Result<()> {
    let mut catalogs = shared.schemas.watch();
    loop {
        let wanted = catalogs.borrow_and_update().replicated_ids();
        if wanted != placed {
            if let Err(error) = shared.kv.pd().place_tables(&set, &wanted).await {
                tracing::warn!("cannot set placement rules: {error}");
                tokio::time::sleep(RULES_RETRY).await;
                continue;
            }
            placed = wanted;
        }
        if catalogs.changed().await.is_err() {
            return Ok(());
        }
    }
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The capacity and the free bytes of the file system that holds `dir`.
fn disk_space(dir: &Path) -> (u64, u64) {
    fs4::statvfs(dir).map_or((0, 0), |stats| (stats.total_space(), stats.available_space()))
}

fn bytes_under(dir: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_under(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

#[cfg(test)]
mod tests {
    use tideline_proto::metapb::StoreLabel;

    use super::*;

    fn store(version: &str, engine: Option<&str>) -> Store {
        let labels = engine.map(|engine| StoreLabel { key: "engine".into(), value: engine.into() });
        Store { version: version.into(), labels: labels.into_iter().collect(), ..Store::default() }
    }

    #[test]
    fn we_claim_the_version_of_the_newest_tikv() {
        let stores = [store("8.5.10", None), store("v8.5.9", None), store("9.0.0", Some("tiflash"))];
        assert_eq!(version_to_mirror(&stores).unwrap(), "8.5.10");
    }

    #[test]
    fn disaggregated_tiflash_is_refused() {
        let stores = [store("8.5.0", None), store("8.5.0", Some("tiflash_compute"))];
        assert!(version_to_mirror(&stores).unwrap_err().to_string().contains("disaggregated"));
    }
}
