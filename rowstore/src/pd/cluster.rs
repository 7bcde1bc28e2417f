//! PD's map of the cluster: the stores, and each region as its leader last reported it.
//!
//! Regions in the map never overlap. Between the reports of a split's parts there can be a gap.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use tideline_codec::region;
use tideline_proto::metapb::{NodeState, Peer, Region, Store, StoreState};
use tideline_proto::pdpb::{self, ErrorType, RegionHeartbeatRequest, StoreStats};

use crate::keys;

/// A store that has been silent for this long gets no new peers.
const DISCONNECTED_AFTER: Duration = Duration::from_secs(20);

/// Why PD would not do something.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: ErrorType,
    pub message: String,
}

impl Refusal {
    pub fn new(kind: ErrorType, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

pub struct StoreInfo {
    pub meta: Store,
    pub stats: StoreStats,
    last_heartbeat: Option<Instant>,
}

impl StoreInfo {
    pub fn takes_new_peers(&self) -> bool {
        let connected = self.last_heartbeat.is_some_and(|at| at.elapsed() < DISCONNECTED_AFTER);
        connected && self.meta.state() == StoreState::Up && !self.stats.is_busy
    }
}

/// A region as last reported.
pub struct Report {
    pub region: Region,
    pub leader: Option<Peer>,
    pub pending_peers: Vec<Peer>,
    down_peers: Vec<pdpb::PeerStats>,
    term: u64,
}

impl Report {
    pub fn to_wire(&self) -> pdpb::Region {
        pdpb::Region {
            region: Some(self.region.clone()),
            leader: self.leader,
            down_peers: self.down_peers.clone(),
            pending_peers: self.pending_peers.clone(),
        }
    }
}

#[derive(Default)]
pub struct Cluster {
    stores: BTreeMap<u64, StoreInfo>,
    regions: HashMap<u64, Report>,
    /// Region ids by start key.
    starts: BTreeMap<Bytes, u64>,
}

impl Cluster {
    pub fn is_bootstrapped(&self) -> bool {
        !self.regions.is_empty()
    }

    pub fn bootstrap(&mut self, store: Store, region: Region) -> Result<(), Refusal> {
        if self.is_bootstrapped() {
            return Err(Refusal::new(ErrorType::AlreadyBootstrapped, "the cluster is already bootstrapped"));
        }
        let whole = region.start_key.is_empty() && region.end_key.is_empty();
        if !whole || !matches!(region.peers[..], [peer] if peer.store_id == store.id) {
            let message = "the first region must cover all keys and have one peer, on the first store";
            return Err(Refusal::new(ErrorType::Unknown, message));
        }
        self.put_store(store)?;
        self.put_region(RegionHeartbeatRequest { region: Some(region), ..Default::default() });
        Ok(())
    }

    pub fn stores(&self) -> impl Iterator<Item = &StoreInfo> {
        self.stores.values()
    }

    /// The stores that are not tombstones.
    pub fn live_stores(&self) -> impl Iterator<Item = &Store> {
        self.stores().map(|store| &store.meta).filter(|store| store.state() != StoreState::Tombstone)
    }

    pub fn store(&self, id: u64) -> Result<&StoreInfo, Refusal> {
        self.stores.get(&id).ok_or_else(|| unknown_store(id))
    }

    fn live_store_mut(&mut self, id: u64) -> Result<&mut StoreInfo, Refusal> {
        let store = self.stores.get_mut(&id).ok_or_else(|| unknown_store(id))?;
        if store.meta.state() == StoreState::Tombstone {
            return Err(Refusal::new(ErrorType::StoreTombstone, format!("store {id} is tombstone")));
        }
        Ok(store)
    }

    /// Registers a store, or updates it. Labels are merged with the old ones; an empty one goes.
    pub fn put_store(&mut self, mut store: Store) -> Result<(), Refusal> {
        self.check_store(&store).map_err(|message| Refusal::new(ErrorType::Unknown, message))?;
        store.set_state(StoreState::Up);
        store.set_node_state(NodeState::Serving);
        let new = || StoreInfo { meta: store.clone(), stats: StoreStats::default(), last_heartbeat: None };
        self.stores.entry(store.id).or_insert_with(new);
        let old = &mut self.live_store_mut(store.id)?.meta;
        old.labels.retain(|label| store.labels.iter().all(|new| new.key != label.key));
        store.labels.append(&mut old.labels);
        store.labels.retain(|label| !label.value.is_empty());
        let Store { state, node_state, last_heartbeat, physically_destroyed, .. } = *old;
        *old = Store { state, node_state, last_heartbeat, physically_destroyed, ..store };
        Ok(())
    }

    fn check_store(&self, store: &Store) -> Result<(), String> {
        if store.id == 0 {
            return Err("invalid store id 0".into());
        }
        let version =
            release(&store.version).ok_or_else(|| format!("invalid version {:?}", store.version))?;
        if release(&self.version()).is_some_and(|cluster| version[..2] < cluster[..2]) {
            return Err(format!("version {} is too old for a cluster at {}", store.version, self.version()));
        }
        let mut others =
            self.live_stores().filter(|other| other.id != store.id && !other.physically_destroyed);
        if let Some(other) = others.find(|other| other.address == store.address) {
            return Err(format!(
                "duplicated store address {}, already used by store {}",
                store.address, other.id
            ));
        }
        let engines = ["", "tikv", "tiflash", "tiflash_compute"];
        match store.labels.iter().find(|label| label.key == "engine" && !engines.contains(&&*label.value)) {
            Some(label) => Err(format!("unknown engine {:?}", label.value)),
            None => Ok(()),
        }
    }

    /// The lowest version among the live stores.
    pub fn version(&self) -> String {
        let lowest = self.live_stores().min_by_key(|store| release(&store.version));
        lowest.map(|store| store.version.trim_start_matches('v').to_owned()).unwrap_or_default()
    }

    pub fn store_heartbeat(&mut self, stats: StoreStats) -> Result<(), Refusal> {
        let store = self.live_store_mut(stats.store_id)?;
        (store.stats, store.last_heartbeat) = (stats, Some(Instant::now()));
        store.meta.last_heartbeat = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
        Ok(())
    }

    /// Starts a store's removal. It becomes a tombstone once it has no peers.
    pub fn take_offline(&mut self, id: u64, physically_destroyed: bool) -> Result<(), Refusal> {
        let store = &mut self.live_store_mut(id)?.meta;
        store.set_state(StoreState::Offline);
        store.set_node_state(NodeState::Removing);
        store.physically_destroyed |= physically_destroyed;
        Ok(())
    }

    pub fn bury_empty_stores(&mut self) {
        for StoreInfo { meta: store, .. } in self.stores.values_mut() {
            let mut peers = self.regions.values().flat_map(|report| &report.region.peers);
            if store.state() == StoreState::Offline && peers.all(|peer| peer.store_id != store.id) {
                store.set_state(StoreState::Tombstone);
                store.set_node_state(NodeState::Removed);
            }
        }
    }

    pub fn region(&self, id: u64) -> Option<&Report> {
        self.regions.get(&id)
    }

    pub fn region_of(&self, key: &[u8]) -> Option<&Report> {
        self.regions_from(key).next().filter(|report| region::contains(&report.region, key))
    }

    /// The regions that end after `key`, in order.
    pub fn regions_from<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = &'a Report> + use<'a> {
        keys::from_floor(&self.starts, key).map(|(_, id)| &self.regions[id]).skip_while({
            let key = key.to_vec();
            move |report| !keys::is_before(&key, &report.region.end_key)
        })
    }

    /// Records a report in place of those that it overlaps, unless any of them is newer.
    pub fn put_region(&mut self, heartbeat: RegionHeartbeatRequest) {
        let RegionHeartbeatRequest { region: Some(region), leader, down_peers, pending_peers, term, .. } =
            heartbeat
        else {
            return;
        };
        let epoch = region.region_epoch.unwrap_or_default();
        let epoch_of = |report: &Report| report.region.region_epoch.unwrap_or_default();
        let previous = self.regions.get(&region.id);
        let replaced: Vec<&Report> = self
            .regions_from(&region.start_key)
            .take_while(|other| keys::is_before(&other.region.start_key, &region.end_key))
            .chain(previous)
            .collect();
        if previous.is_some_and(|old| term < old.term || region::is_stale(&epoch, &epoch_of(old)))
            || replaced.iter().any(|old| epoch.version < epoch_of(old).version)
        {
            return;
        }
        for id in replaced.iter().map(|old| old.region.id).collect::<Vec<_>>() {
            if let Some(old) = self.regions.remove(&id) {
                self.starts.remove(&old.region.start_key);
            }
        }
        self.starts.insert(region.start_key.clone(), region.id);
        self.regions.insert(region.id, Report { region, leader, pending_peers, down_peers, term });
    }
}

fn unknown_store(id: u64) -> Refusal {
    // TiKV and its clients recognise a removed store by these words.
    Refusal::new(ErrorType::Unknown, format!("invalid store ID {id}, not found"))
}

/// The major, minor and patch numbers of a version such as `v9.0.0-beta.2`.
fn release(version: &str) -> Option<[u64; 3]> {
    let numbers = version.trim_start_matches('v').split(['-', '+']).next()?.split('.');
    numbers.map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?.try_into().ok()
}
