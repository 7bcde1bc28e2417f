//! The regions of one store, as a deterministic state machine.
//!
//! Messages, snapshots, reads and the time go in through methods. [`Machine::drive`] then stores what Raft
//! wants stored, in one write for all regions, and applies what is committed. Whatever else is to be done
//! comes out as [`Effect`]s. The machine has no thread, socket or clock, and its disks are passed in.
//!
//! Initialised regions never overlap, and the columnar store holds rows only inside them. Between calls,
//! rows, locks and applied indexes agree, which makes checking the gate and taking a view one step.

mod admin;
mod apply;
mod checkpoint;
mod inbox;
mod intake;
mod lag;
mod life;
mod log;
mod memory;
mod observe;
mod open;
mod pace;
mod peer;
mod reads;
mod rounds;
mod spill;
mod state;
mod transactions;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use apply::row_of;
use bytes::Bytes;
pub use checkpoint::{Checkpoint, Edit, MetaStore};
pub use intake::CopyLimit;
pub(crate) use lag::RECENT_SECONDS;
pub use lag::{CommitDelays, Lag, delay_histogram};
pub use log::{LogChange, LogStore, Outline, PeerId};
pub use memory::TransactionBytes;
pub(crate) use observe::{Observation, Pause, SeenRegion, SeenTransaction};
use peer::{Extra, Peer};
pub use reads::{Read, ReadCounters, ReadId};
pub(crate) use spill::{SpillMap, Spills};
pub(crate) use state::{Fault, RegionState, Scope, Source};
use tideline_cluster::{Blocker, IssuedTs};
use tideline_columnar::{Files, Store, View};
use tideline_proto::raft_serverpb::RaftMessage;
use tideline_safets::{RegionId, Timestamp};
pub(crate) use transactions::Transactions;
pub use window::{Collectable, Window};

use crate::rows::{Converter, KeyRange, Layouts};
use crate::snapshot::Stores;
use crate::{ReadError, Result};

/// Bytes of entries and long values applied in one drive, so that messages and reads get their turn during a backlog.
pub(crate) const APPLY_BYTES_PER_DRIVE: usize = 4 << 20;
/// How often a peer that needs a snapshot checks that its leader knows.
const SNAPSHOT_REMINDER: Duration = Duration::from_secs(1);

/// The entries that one drive has stored. It applies them from memory if it can.
type Appended = BTreeMap<PeerId, Vec<raft::eraftpb::Entry>>;

/// Where a machine keeps things.
#[derive(Clone)]
pub struct Disks {
    /// Raft logs, which are the write-ahead log.
    pub log: Arc<dyn LogStore>,
    /// Region states and the columnar manifest, as of the last checkpoint.
    pub meta: Arc<dyn MetaStore>,
    /// The columnar store's files.
    pub columns: Arc<dyn Files>,
    /// Open transactions: what has spilled, and the rest as of the last checkpoint.
    pub transactions: Arc<dyn Files>,
}

/// How a machine is set up.
#[derive(Clone, Debug)]
pub struct Settings {
    /// This store's id in PD.
    pub store_id: u64,
    /// Must differ from one start to the next.
    pub nonce: u64,
    /// A checkpoint is due at this much unflushed delta. The machine holds about three times as much in all.
    pub delta_bytes: usize,
    /// For the columnar store.
    pub columnar: tideline_columnar::Config,
}

/// Something that the machine wants done.
pub enum Effect {
    /// Send this to its `to_peer`'s store. It may be lost.
    Send(Box<RaftMessage>),
    /// A read is over.
    Answer(ReadId, Result<View, ReadError>),
    /// Ask what became of a transaction, then call [`Machine::resolved`], whatever the outcome.
    Resolve {
        /// The region whose reads it blocks.
        region: RegionId,
        /// One of its locks.
        blocker: Blocker,
        /// The timestamp to push it past.
        read_ts: IssuedTs,
    },
    /// Confirm the schema at a fresh timestamp, then call [`Machine::schema_confirmed`].
    ConfirmSchema,
    /// Ask PD about a silent or missing region, and pass any answer to [`Machine::reported`].
    AskPd(RegionId),
    /// [`Checkpoint::write`] this, away from the machine, and hand it to [`Machine::checkpointed`].
    Checkpoint(Box<Checkpoint>),
}

impl Effect {
    fn send(message: RaftMessage) -> Self {
        Self::Send(Box::new(message))
    }
}

/// See the [module](self).
pub struct Machine {
    settings: Settings,
    disks: Disks,
    columns: Arc<Store>,
    layouts: Arc<Layouts>,
    spills: Arc<Spills>,
    /// The files of open transactions that the last checkpoint names.
    open_files: spill::NamedFiles,
    converter: Converter,
    growth: memory::Growth,
    intake: intake::Intake,
    now: Duration,
    peers: BTreeMap<RegionId, Peer>,
    /// The initialised regions, by start key.
    ranges: BTreeMap<Bytes, RegionId>,
    /// The last peer that each removed region had here. Messages for it, or an earlier one, are stale.
    tombstones: BTreeMap<RegionId, PeerId>,
    /// First appends for regions that we lack, which a split may be about to create.
    early: VecDeque<RaftMessage>,
    /// Regions with something to store, apply or ask.
    active: BTreeSet<RegionId>,
    alarms: BTreeSet<(Duration, RegionId)>,
    /// Apply starts after this region, so that one backlog cannot starve the others.
    last_applied: RegionId,
    /// Counts entries, and parts of entries, that were applied.
    steps: u64,
    /// What this drive may still apply.
    allowance_bytes: usize,
    /// From the start until a round finds nothing that it can apply. Logs replay one after another, not in
    /// the order in which their entries first came, so until then a region may be missing for a while. No
    /// message is taken meanwhile: one judged by that absence could remove a peer that is still needed.
    is_replaying: bool,
    /// Regions with rows that wait for the schema.
    awaiting_schema: BTreeSet<RegionId>,
    reads: reads::Reads,
    meter: lag::Meter,
    unsaved: checkpoint::Unsaved,
    ids: rounds::Ids,
    /// How far collection has been allowed to go.
    horizon: Timestamp,
    next_roll_call: Duration,
    effects: Vec<Effect>,
}

impl Machine {
    /// The columnar store, for compacting. Rows are read only through [`Self::read`].
    pub fn columns(&self) -> &Arc<Store> {
        &self.columns
    }

    /// What snapshots are staged with.
    pub fn stores(&self) -> Stores {
        Stores { columns: self.columns.clone(), layouts: self.layouts.clone(), spills: self.spills.clone() }
    }

    /// How many regions have data here.
    pub fn region_count(&self) -> usize {
        self.ranges.len()
    }

    /// Sets the time, as a duration since any fixed moment. It never goes back.
    pub fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    /// Takes what the calls so far have asked for.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Does one bounded round of work. Returns when to call again if nothing else happens, which may be at
    /// once. After an error from the disk, the machine must be opened anew.
    pub fn drive(&mut self) -> Result<Duration> {
        while let Some((_, id)) = self.alarms.first().copied().filter(|(at, _)| *at <= self.now) {
            self.alarms.pop_first();
            self.active.insert(id);
            self.peers.entry(id).and_modify(|peer| peer.alarm = None);
        }
        self.roll_call();
        let appended = self.store_logs()?;
        self.note_arrivals();
        self.apply_committed(appended)?;
        self.spill();
        for id in std::mem::take(&mut self.active) {
            self.attend(id);
        }
        self.settle_backlog();
        self.review_reads();
        let next_checkpoint = self.consider_checkpoint();

        let has_work = |id| self.peers.get(id).is_some_and(|peer| self.has_work(peer));
        let goes_on = self.is_replaying && !self.is_full();
        let at_once = (goes_on || self.active.iter().any(has_work)).then_some(self.now);
        let alarm = self.alarms.first().map(|(at, _)| *at);
        let wakes = [at_once, alarm, self.reads.next_deadline(), next_checkpoint, self.growth.spill_at];
        Ok(wakes.into_iter().flatten().fold(self.next_roll_call, Duration::min))
    }

    fn has_work(&self, peer: &Peer) -> bool {
        peer.has_pending() || peer.has_unapplied() && !self.is_full()
    }

    /// One write, and at most one sync, for every active peer. Replies leave only after it.
    fn store_logs(&mut self) -> Result<Appended> {
        let (mut changes, mut pending) = (Vec::new(), Vec::new());
        for id in &self.active {
            if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.has_pending()) {
                pending.push((*id, peer.pending(&mut changes)));
            }
        }
        self.growth.backlog_bytes += changes.iter().map(|(_, change)| change.data_bytes()).sum::<usize>();
        let appended =
            changes.iter().filter_map(|(peer, change)| Some((*peer, change.entries()?.to_vec()))).collect();
        if !changes.is_empty() {
            self.disks.log.write(changes, pending.iter().any(|(_, pending)| pending.must_sync))?;
        }
        for (id, pending) in pending {
            let replies = self.peers.get_mut(&id).map(|peer| peer.stored(pending));
            self.effects.extend(replies.into_iter().flatten().map(Effect::send));
        }
        Ok(appended)
    }

    fn apply_committed(&mut self, mut appended: Appended) -> Result<()> {
        let mut order: Vec<RegionId> = self.active.iter().copied().collect();
        let after_last = order.partition_point(|id| *id <= self.last_applied);
        order.rotate_left(after_last);
        let (could_apply, steps_before) = (!self.is_full(), self.steps);
        self.allowance_bytes = APPLY_BYTES_PER_DRIVE.min(self.settings.delta_bytes / 8);
        for id in order {
            let may_apply = could_apply && self.allowance_bytes > 0;
            if let Some(peer) = self.peers.get(&id).filter(|peer| may_apply && peer.has_unapplied()) {
                let at_hand = appended.remove(&peer.state.peer_id()).unwrap_or_default();
                self.apply_up_to(id, peer.log().applicable(), at_hand)?;
                self.last_applied = id;
            }
        }
        self.publish_rows();
        if could_apply && self.steps == steps_before {
            self.is_replaying = false;
        }
        Ok(())
    }

    /// Does what a peer's state calls for, and keeps it active or sets its alarm if more will be needed.
    fn attend(&mut self, id: RegionId) {
        let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.state.is_initialised()) else { return };
        let mut alarm = peer.pursue(self.now, &mut self.ids, &mut self.effects);
        let is_kept = |scope| !matches!(scope, Scope::Table(id) if !self.layouts.contains(tideline_columnar::TableId(id)));
        if peer.state.faults.iter().any(|fault| fault.is_curable && is_kept(fault.scope)) {
            if peer.alarm.is_none()
                && (peer.leader().is_none() || self.now >= peer.heard_at + SNAPSHOT_REMINDER)
            {
                self.effects.extend(peer.to_voters(Extra::WakeUp).into_iter().map(Effect::send));
            }
            peer.request_snapshot();
            alarm = alarm.into_iter().chain([self.now + SNAPSHOT_REMINDER]).min();
        }
        if let Some(at) = alarm.filter(|at| peer.alarm.is_none_or(|set| *at < set)) {
            if let Some(later) = peer.alarm.replace(at) {
                self.alarms.remove(&(later, id));
            }
            self.alarms.insert((at, id));
        }
        if peer.has_pending() || peer.has_unapplied() {
            self.active.insert(id);
        }
    }

    /// The initialised regions that overlap `range`, in key order.
    fn overlapping<'a>(&'a self, range: &KeyRange) -> impl Iterator<Item = &'a Peer> + use<'a> {
        let start = range.start.clone();
        let before = self.ranges.range::<Bytes, _>(..&start).next_back().filter(|_| !range.is_empty());
        let peers = before
            .into_iter()
            .chain(self.ranges.range(range.bounds()))
            .filter_map(|(_, id)| self.peers.get(id));
        peers.filter(move |peer| peer.state.range().ends_after(&start))
    }
}
