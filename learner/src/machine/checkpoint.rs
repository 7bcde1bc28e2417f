//! Checkpoints, and the restart from one.
//!
//! A checkpoint is one consistent cut of all regions: their states, their open transactions and the columnar
//! manifest. Its files are written and synced first, then one atomic write names them. Only after that are
//! logs cut, dead peers' logs removed and snapshots acknowledged. A restart goes back to the cut and replays,
//! so a split child is never durable before its split, nor a merge source gone before its merge.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tideline_columnar::{Cut, Directory, Store};
use tideline_safets::{LogIndex, RegionId};

use super::log::{LogChange, PeerId};
use super::open::{self, OpenRecord, OpenTransactions};
use super::spill::Spills;
use super::{Disks, Effect, Machine, RegionState, Settings, rounds};
use crate::rows::{Converter, Layouts};
use crate::{Error, Result};

/// Bounds the replay after a crash, with [`MAX_UNSAVED_LOG_BYTES`].
const INTERVAL: Duration = Duration::from_secs(60);
const MAX_UNSAVED_LOG_BYTES: usize = 128 << 20;

const REGION: &[u8] = b"region/";
const TOMBSTONE: &[u8] = b"tombstone/";
const HORIZON: &[u8] = b"horizon";
const LAYOUT: &[u8] = b"layout/";
const COLUMNS: &[u8] = b"columns/";
/// Holds an [`OpenRecord`], if any are open.
const TRANSACTIONS: &[u8] = b"transactions";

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
    log_entries: u64,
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
        self.log_entries += 1;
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
    applied: Vec<(RegionId, PeerId, LogIndex)>,
    dead_logs: Vec<PeerId>,
}

impl Checkpoint {
    /// Makes the cut durable. After an error it may be called again.
    pub fn write(&mut self) -> Result<()> {
        let manifest = self.columns.write().map_err(Error::storage)?;
        let mut edits = self.edits.clone();
        edits.extend(manifest.into_iter().map(|(key, value)| ([COLUMNS, &key].concat(), value)));
        let record = self.transactions.write().map_err(Error::storage)?;
        edits.push((TRANSACTIONS.to_vec(), record.map(to_json)));
        self.disks.meta.commit(edits)?;
        self.disks.log.reclaim()
    }
}

impl Machine {
    /// Goes back to the last checkpoint. Driving the machine then replays its logs.
    pub fn open(settings: Settings, disks: Disks, layouts: Arc<Layouts>) -> Result<Self> {
        let columns =
            Store::open(disks.columns.clone(), disks.meta.scan(COLUMNS)?, settings.columnar.clone());
        layouts.restore(records(&disks, LAYOUT)?);
        let tombstones = records::<(RegionId, u64)>(&disks, TOMBSTONE)?;
        let spills =
            Spills::new(Directory::new(disks.transactions.clone()), settings.nonce, settings.share_bytes());
        let mut states = records::<RegionState>(&disks, REGION)?;
        let record = records::<OpenRecord>(&disks, TRANSACTIONS)?.pop();
        let open_files = open::restore(record, &spills, &mut states).map_err(Error::storage)?;
        // The next checkpoint replaces a damaged file, so it must record who lost something by it.
        let regions = states.iter().filter(|state| state.is_halted()).map(RegionState::id).collect();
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
            steps: 0,
            allowance_bytes: 0,
            spills,
            open_files,
            growth: Default::default(),
            intake: Default::default(),
            is_replaying: true,
            awaiting_schema: BTreeSet::new(),
            reads: Default::default(),
            meter: Default::default(),
            unsaved: Unsaved::default(),
            next_roll_call: Duration::ZERO,
            effects: Vec::new(),
        };
        for state in states {
            let (id, peer) = (state.id(), machine.resume(state)?);
            machine.peers.insert(id, peer);
            machine.occupy(id);
        }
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
            || unsaved.log_entries >= self.settings.log_entries()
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
        // After the columns, so that none is left out of them without being retired here.
        let columns = self.columns.freeze();
        for (table, saved) in self.layouts.take_unsaved() {
            edits.push(([LAYOUT, &table.0.to_be_bytes()].concat(), saved.as_ref().map(to_json)));
        }
        Checkpoint {
            number,
            disks: self.disks.clone(),
            columns,
            edits,
            transactions: OpenTransactions::of(self.peers.values().map(|peer| &peer.state), &self.spills),
            applied,
            dead_logs,
        }
    }

    /// Takes back a checkpoint that has been written.
    pub fn checkpointed(&mut self, checkpoint: Checkpoint) -> Result<()> {
        checkpoint.columns.committed();
        checkpoint.transactions.committed(&mut self.open_files);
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
