//! Checkpoints, and the restart from one.
//!
//! A checkpoint is one consistent cut of all regions: their states, their open transactions and the columnar
//! manifest. Its files are written and synced first, then one atomic write names them. Only after that are
//! logs cut, dead peers' logs removed and snapshots acknowledged. A restart goes back to the cut and replays,
//! so a split child is never durable before its split, nor a merge source gone before its merge.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tideline_columnar::{Cut, Store};
use tideline_safets::{LogIndex, RegionId};

use super::log::{LogChange, PeerId};
use super::transactions::Saved;
use super::{Disks, Effect, Machine, RegionState, Scope, Settings, Source, rounds};
use crate::rows::{Converter, Layouts};
use crate::{Error, Result};

/// Bounds the replay after a crash, with [`MAX_UNSAVED_LOG_BYTES`].
const INTERVAL: Duration = Duration::from_secs(60);
const MAX_UNSAVED_LOG_BYTES: usize = 256 << 20;

const REGION: &[u8] = b"region/";
const TOMBSTONE: &[u8] = b"tombstone/";
const HORIZON: &[u8] = b"horizon";
const COLUMNS: &[u8] = b"columns/";
/// Holds a [`TransactionsFile`], if any are open.
const TRANSACTIONS: &[u8] = b"transactions";
const TRANSACTIONS_FORMAT: u32 = 1;

/// A key with its new value, or with none if it is to go.
pub type Edit = (Vec<u8>, Option<Vec<u8>>);

/// Keeps what is small and must change atomically.
pub trait MetaStore: Send + Sync {
    /// The keys that start with `prefix`, without it, and their values.
    fn scan(&self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>>;
    /// Makes all the edits or none, durably.
    fn commit(&self, edits: Vec<Edit>) -> Result<()>;
}

/// What has changed since the last cut.
#[derive(Default)]
pub(super) struct Unsaved {
    cuts: u64,
    is_writing: bool,
    regions: BTreeSet<RegionId>,
    dead_logs: Vec<PeerId>,
    log_bytes: usize,
    is_urgent: bool,
    since: Option<Duration>,
    /// Logs that no peer owned at start. Replay may yet create their peers by a split.
    unclaimed_logs: Vec<PeerId>,
}

impl Unsaved {
    pub(super) fn changed(&mut self, id: RegionId) {
        self.regions.insert(id);
    }

    pub(super) fn applied(&mut self, bytes: usize) {
        self.log_bytes += bytes;
    }

    pub(super) fn buried(&mut self, id: RegionId, peer: PeerId) {
        self.changed(id);
        self.dead_logs.push(peer);
    }

    /// Asks for a checkpoint as soon as can be, and returns its number.
    pub(super) fn next_number(&mut self) -> u64 {
        self.is_urgent = true;
        self.cuts + 1
    }
}

/// A cut on its way to the disk.
pub struct Checkpoint {
    number: u64,
    disks: Disks,
    columns: Cut,
    edits: Vec<Edit>,
    transactions: OpenTransactions,
    file_name: String,
    is_file_written: bool,
    applied: Vec<(RegionId, PeerId, LogIndex)>,
    dead_logs: Vec<PeerId>,
}

/// Names the file of open transactions, and the regions that cannot go on if it is damaged.
#[derive(Default, Serialize, Deserialize)]
struct TransactionsFile {
    name: String,
    regions: BTreeSet<u64>,
}

/// The file holds this message, then its CRC-32.
#[derive(Message)]
struct OpenTransactions {
    #[prost(uint32, tag = 1)]
    format: u32,
    #[prost(btree_map = "uint64, message", tag = 2)]
    regions: BTreeMap<u64, Saved>,
}

impl Checkpoint {
    /// Makes the cut durable. After an error it may be called again.
    pub fn write(&mut self) -> Result<()> {
        let manifest = self.columns.write().map_err(Error::storage)?;
        let mut edits = self.edits.clone();
        edits.extend(manifest.into_iter().map(|(key, value)| ([COLUMNS, &key].concat(), value)));
        let files = &self.disks.transactions;
        let name = (!self.transactions.regions.is_empty()).then_some(&self.file_name);
        // An earlier attempt may have committed its name, so a complete file is never written again.
        if let Some(name) = name.filter(|_| !self.is_file_written) {
            let body = self.transactions.encode_to_vec();
            let mut file = files.create(name).map_err(Error::storage)?;
            let checksum = crc32fast::hash(&body).to_le_bytes();
            file.append(&body)
                .and_then(|()| file.append(&checksum))
                .and_then(|()| file.sync())
                .map_err(Error::storage)?;
            self.is_file_written = true;
        }
        let regions = self.transactions.regions.keys().copied().collect();
        let record = name.cloned().map(|name| to_json(&TransactionsFile { name, regions }));
        edits.push((TRANSACTIONS.to_vec(), record));
        self.disks.meta.commit(edits)?;
        let mut obsolete =
            files.list().map_err(Error::storage)?.into_iter().filter(|other| Some(other) != name);
        obsolete.try_for_each(|other| files.remove(&other)).map_err(Error::storage)?;
        self.disks.log.reclaim()
    }
}

impl Machine {
    /// Goes back to the last checkpoint. Driving the machine then replays its logs.
    pub fn open(settings: Settings, disks: Disks, layouts: Arc<Layouts>) -> Result<Self> {
        let columns =
            Store::open(disks.columns.clone(), disks.meta.scan(COLUMNS)?, settings.columnar.clone());
        let tombstones = records::<(RegionId, u64)>(&disks, TOMBSTONE)?;
        let file = records::<TransactionsFile>(&disks, TRANSACTIONS)?.pop().unwrap_or_default();
        let mut transactions =
            if file.regions.is_empty() { Ok(BTreeMap::new()) } else { read_transactions(&disks, &file.name) };
        let states = records::<RegionState>(&disks, REGION)?;
        let mut machine = Self {
            columns: Arc::new(columns.map_err(Error::storage)?),
            converter: Converter::new(layouts.clone()),
            tombstones: tombstones.into_iter().map(|(id, peer)| (id, PeerId(peer))).collect(),
            ids: rounds::Ids::new(settings.nonce),
            horizon: records(&disks, HORIZON)?.pop().unwrap_or_default(),
            settings,
            disks,
            layouts,
            now: Duration::ZERO,
            peers: BTreeMap::new(),
            ranges: BTreeMap::new(),
            early: Default::default(),
            active: BTreeSet::new(),
            alarms: BTreeSet::new(),
            last_applied: RegionId::default(),
            applied_entries: 0,
            is_replaying: true,
            awaiting_schema: BTreeSet::new(),
            reads: Default::default(),
            meter: Default::default(),
            unsaved: Unsaved::default(),
            is_busy: false,
            next_roll_call: Duration::ZERO,
            effects: Vec::new(),
        };
        for mut state in states {
            let id = state.id();
            match &mut transactions {
                Ok(saved) => state.transactions.restore(saved.remove(&id.0).unwrap_or_default()),
                Err(error) if file.regions.contains(&id.0) => state.fault(Scope::Log, Source::Disk, error),
                Err(_) => {}
            }
            let peer = machine.resume(state)?;
            machine.peers.insert(id, peer);
            machine.occupy(id);
        }
        // The next checkpoint replaces a damaged file, so it must record who lost something by it.
        let regions = if transactions.is_ok() {
            BTreeSet::new()
        } else {
            file.regions.into_iter().map(RegionId).collect()
        };
        machine.unsaved =
            Unsaved { regions, unclaimed_logs: machine.disks.log.peers(), ..Unsaved::default() };
        Ok(machine)
    }

    /// Has the next drive start a checkpoint, or the one after the checkpoint in progress.
    pub fn request_checkpoint(&mut self) {
        self.unsaved.is_urgent = true;
    }

    /// Starts a checkpoint if one is due. Otherwise returns when one will be.
    pub(super) fn consider_checkpoint(&mut self) -> Option<Duration> {
        self.claim_logs();
        let unsaved = &mut self.unsaved;
        let has_changes =
            !unsaved.regions.is_empty() || !unsaved.dead_logs.is_empty() || self.columns.is_dirty();
        if unsaved.is_writing || !has_changes && !unsaved.is_urgent {
            return None;
        }
        let due = *unsaved.since.get_or_insert(self.now) + INTERVAL;
        let is_large = unsaved.log_bytes >= MAX_UNSAVED_LOG_BYTES
            || self.columns.unflushed_bytes() >= self.settings.delta_bytes;
        if self.now < due && !unsaved.is_urgent && !is_large {
            return Some(due);
        }
        let checkpoint = self.cut();
        self.effects.push(Effect::Checkpoint(Box::new(checkpoint)));
        None
    }

    /// Once replay is over, a log without a peer belongs to one that died around the crash.
    fn claim_logs(&mut self) {
        if !self.is_replaying && !self.unsaved.unclaimed_logs.is_empty() {
            let owned: BTreeSet<PeerId> = self.peers.values().map(|peer| peer.state.peer_id()).collect();
            let unclaimed = std::mem::take(&mut self.unsaved.unclaimed_logs);
            self.unsaved.dead_logs.extend(unclaimed.into_iter().filter(|peer| !owned.contains(peer)));
        }
    }

    fn cut(&mut self) -> Checkpoint {
        let number = self.unsaved.cuts + 1;
        let unclaimed_logs = std::mem::take(&mut self.unsaved.unclaimed_logs);
        let next = Unsaved { cuts: number, is_writing: true, unclaimed_logs, ..Unsaved::default() };
        let Unsaved { regions, dead_logs, .. } = std::mem::replace(&mut self.unsaved, next);
        let (mut edits, mut applied) = (vec![(HORIZON.to_vec(), Some(to_json(&self.horizon)))], Vec::new());
        for id in regions {
            let key = |prefix: &[u8]| [prefix, &id.0.to_be_bytes()].concat();
            let state = self.peers.get(&id).map(|peer| &peer.state).filter(|state| state.is_initialised());
            edits.push((key(REGION), state.map(to_json)));
            edits.extend(self.tombstones.get(&id).map(|peer| (key(TOMBSTONE), Some(to_json(&(id, peer.0))))));
            applied.extend(state.map(|state| (id, state.peer_id(), state.applied)));
        }
        let open = self.peers.values().map(|peer| &peer.state).filter(|state| !state.transactions.is_empty());
        let regions = open.map(|state| (state.region.id, state.transactions.save(&state.range()))).collect();
        Checkpoint {
            number,
            disks: self.disks.clone(),
            columns: self.columns.freeze(),
            edits,
            transactions: OpenTransactions { format: TRANSACTIONS_FORMAT, regions },
            file_name: format!("{:016x}-{number}.open", self.settings.nonce),
            is_file_written: false,
            applied,
            dead_logs,
        }
    }

    /// Takes back a checkpoint that has been written.
    pub fn checkpointed(&mut self, checkpoint: Checkpoint) -> Result<()> {
        checkpoint.columns.committed();
        self.unsaved.is_writing = false;
        let is_live: BTreeSet<PeerId> = match checkpoint.dead_logs.is_empty() {
            true => BTreeSet::new(),
            false => self.peers.values().map(|peer| peer.state.peer_id()).collect(),
        };
        let dead = checkpoint.dead_logs.into_iter().filter(|peer| !is_live.contains(peer));
        let mut changes: Vec<_> = dead.map(|peer| (peer, LogChange::Clear)).collect();
        for (id, peer_id, applied) in checkpoint.applied {
            let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.state.peer_id() == peer_id) else {
                continue;
            };
            if peer.awaits_checkpoint.is_none() && peer.log_mut().cut(applied) {
                changes.push((peer_id, LogChange::Outline(peer.log().clone())));
            }
            if peer.awaits_checkpoint.take_if(|awaited| *awaited <= checkpoint.number).is_some() {
                self.active.insert(id);
            }
        }
        self.disks.log.write(changes, false)
    }
}

fn to_json<T: Serialize>(record: &T) -> Vec<u8> {
    serde_json::to_vec(record).expect("records have no map with keys that are not strings")
}

fn records<T: DeserializeOwned>(disks: &Disks, prefix: &[u8]) -> Result<Vec<T>> {
    let records = disks.meta.scan(prefix)?;
    records.iter().map(|(_, json)| serde_json::from_slice(json).map_err(Error::storage)).collect()
}

fn read_transactions(disks: &Disks, name: &str) -> Result<BTreeMap<u64, Saved>> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::storage(format!("the file of open transactions, {name}: {cause}"))
    };
    let bytes =
        disks.transactions.size(name).and_then(|size| disks.transactions.read_at(name, 0, size as usize));
    let bytes = bytes.map_err(|error| damaged(&error))?;
    let intact =
        bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body) == u32::from_le_bytes(**sum));
    let (body, _) = intact.ok_or_else(|| damaged(&"its checksum is wrong"))?;
    let open = OpenTransactions::decode(body).map_err(|error| damaged(&error))?;
    if open.format != TRANSACTIONS_FORMAT {
        return Err(damaged(&format!("its format is {}, not {TRANSACTIONS_FORMAT}", open.format)));
    }
    Ok(open.regions)
}
