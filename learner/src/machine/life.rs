//! How a region's data comes and goes outside its log: by a snapshot, and by the removal of its peer.
//!
//! A removed learner is often never told, so a peer that hears nothing for long asks the other peers, and
//! then PD.

use std::time::Duration;

use tideline_codec::region::is_stale;
use tideline_columnar::{HandleRange, Staged, TableId};
use tideline_proto::metapb::{self, Region, RegionEpoch};
use tideline_safets::{LogIndex, ReadProgress, RegionId};

use super::peer::{Extra, Peer};
use super::{Effect, Machine, Outline, RegionState, Scope, Source};
use crate::Rejected;
use crate::rows::KeyRange;
use crate::snapshot::{Offer, StagedSnapshot};

const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(30);
/// CheckLeader names even a hibernating region every 20 s.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(90);

impl Machine {
    /// Says whether a snapshot would be taken, before its files are read. This may create its peer.
    pub fn consider_snapshot(&mut self, offer: &Offer) -> Result<(), Rejected> {
        let address = self.address(&offer.envelope)?;
        let (id, range) = (address.region, KeyRange::of_region(&offer.region));
        if self.is_replaying {
            return Err(Rejected::new(id, "the logs are still being replayed"));
        }
        if self.intake.is_disk_full {
            return Err(Rejected::new(id, "the disk is full"));
        }
        if !self.admit(address, Some(range.clone()))? {
            return Err(Rejected::new(id, "the snapshot is for a removed peer, or overlaps another region"));
        }
        if !self.make_way(id, &range, offer.region.region_epoch.unwrap_or_default()) {
            return Err(Rejected::new(id, "the snapshot overlaps another region"));
        }
        Ok(())
    }

    /// Notes that a snapshot failed, so that reads can say why, and its leader is asked to pause.
    pub fn snapshot_failed(&mut self, failure: &Rejected) {
        self.intake.received(failure.region, 0);
        if let Some(peer) = self.peers.get_mut(&failure.region) {
            peer.refused_snapshot = Some((self.now, failure.cause.clone()));
        }
    }

    /// Replaces a region with a snapshot. The leader hears of it after the next checkpoint, so a crash
    /// before then loses nothing that was promised.
    pub fn install(&mut self, snapshot: StagedSnapshot) -> Result<(), Rejected> {
        let StagedSnapshot { offer, mut state, tables, gc_safe_point } = snapshot;
        self.intake.received(offer.region_id(), offer.bytes);
        self.growth.unweighed_bytes += state.transactions.memory_bytes();
        self.consider_snapshot(&offer)?;
        let address = self.address(&offer.envelope)?;
        let id = address.region;
        let Some(peer) = self.peers.get_mut(&id) else { return Ok(()) };
        self.active.insert(id);
        let mut message = offer.envelope.message.unwrap_or_default();
        (message.from, message.to) = (address.from.id, address.to.0);
        if !peer.step_snapshot(message).map_err(|cause| Rejected::new(id, cause))? {
            return Ok(());
        }
        tracing::debug!("region {id} takes a snapshot at index {}", state.applied);
        state.progress = ReadProgress::after_snapshot(state.applied, gc_safe_point.max(self.horizon));
        (peer.refused_snapshot, peer.leader_version) = (None, None);
        peer.awaits_checkpoint = Some(self.unsaved.next_number());
        let range = state.range();
        let old = std::mem::replace(&mut peer.state, state);
        self.vacate(&old);
        for (table, staged) in tables {
            self.replace_rows(table, &range, Some(staged));
        }
        self.occupy(id);
        Ok(())
    }

    /// Stops serving some rows of a table, and has their regions copied again. Returns how many those are.
    pub fn distrust(&mut self, table: TableId, handles: &HandleRange, cause: &str) -> usize {
        let regions = self.overlapping(&KeyRange::of_rows(table, handles)).map(|peer| peer.state.id());
        let regions = Vec::from_iter(regions);
        for id in regions.iter().copied() {
            self.peers.entry(id).and_modify(|Peer { state, .. }| {
                // Even one that came in the last snapshot is worth another try.
                state.faults.retain(|fault| fault.is_curable || fault.scope != Scope::Table(table.0));
                state.fault(Scope::Table(table.0), Source::Disk, cause);
            });
            self.unsaved.changed(id);
            self.active.insert(id);
        }
        regions.len()
    }

    /// Whether `range` is free for region `id`, after removing regions known to be merged away.
    pub(super) fn make_way(&mut self, id: RegionId, range: &KeyRange, epoch: RegionEpoch) -> bool {
        let (mut superseded, mut is_free) = (Vec::new(), !range.is_empty());
        let mut questions = Vec::new();
        for other in self.overlapping(range).filter(|other| other.state.id() != id) {
            let is_older = other.state.epoch().version < epoch.version;
            if is_older && other.merged_into.is_some() {
                superseded.push(other.state.id());
            } else {
                is_free = false;
                // If it has been merged away or removed, this brings the notice.
                if is_older && self.now >= other.heard_at + Duration::from_secs(2) {
                    questions.extend(other.to_voters(Extra::AmIStale));
                }
            }
        }
        self.effects.extend(questions.into_iter().map(Effect::send));
        if is_free {
            superseded.into_iter().for_each(|source| self.destroy(source, "the region it merged into came"));
        }
        is_free
    }

    /// TiKV says that a region is gone into `target`. Our target still needs it if it has yet to get there.
    pub(super) fn merged_away(&mut self, id: RegionId, target: Region) {
        let ours = self.peers.get(&RegionId(target.id)).filter(|ours| ours.state.is_initialised());
        let version = target.region_epoch.unwrap_or_default().version;
        if ours.is_some_and(|ours| ours.state.epoch().version <= version) {
            self.peers.entry(id).and_modify(|source| source.merged_into = Some(target));
        } else {
            self.destroy(id, "it was merged away");
        }
    }

    /// Takes PD's record of a region that has been silent, or whose leader names it though we lack it.
    pub fn reported(&mut self, region: &Region) {
        let id = RegionId(region.id);
        let Some(state) = self.peers.get(&id).map(|peer| &peer.state) else {
            return self.wake_for_lost(region);
        };
        let is_current = !is_stale(&region.region_epoch.unwrap_or_default(), &state.epoch());
        if is_current && region.peers.iter().all(|peer| peer.id != state.peer) {
            self.destroy(id, "PD no longer lists it");
        }
    }

    /// A leader that sleeps sends no heartbeat, which is what would bring a lost peer back.
    fn wake_for_lost(&mut self, region: &Region) {
        let (store_id, last) = (self.settings.store_id, self.tombstones.get(&RegionId(region.id)));
        let is_ours =
            |peer: &&metapb::Peer| peer.store_id == store_id && peer.id > last.map_or(0, |last| last.0);
        let Some(ours) = region.peers.iter().find(is_ours) else { return };
        let state = RegionState { region: region.clone(), peer: ours.id, ..RegionState::default() };
        if let Ok(lost) = Peer::new(state, Outline::after(LogIndex::default(), 0), store_id, self.now) {
            self.effects.extend(lost.to_voters(Extra::WakeUp).into_iter().map(Effect::send));
        }
    }

    pub(super) fn roll_call(&mut self) {
        if self.now < self.next_roll_call {
            return;
        }
        self.next_roll_call = self.now + ROLL_CALL_INTERVAL;
        for (id, peer) in &self.peers {
            if self.now >= peer.heard_at + SUSPICIOUS_SILENCE {
                self.effects.extend(peer.to_voters(Extra::AmIStale).into_iter().map(Effect::send));
                self.effects.push(Effect::AskPd(*id));
            }
        }
    }

    /// Removes a peer and its rows.
    pub(super) fn destroy(&mut self, id: RegionId, reason: &str) {
        if let Some(state) = self.bury(id) {
            tracing::debug!("region {id} loses peer {}: {reason}", state.peer);
            self.vacate(&state);
        }
    }

    /// Removes a peer for good, and leaves its range and rows to the caller.
    pub(super) fn bury(&mut self, id: RegionId) -> Option<RegionState> {
        let state = self.peers.remove(&id)?.state;
        self.tombstones.insert(id, state.peer_id());
        self.unsaved.buried(id, state.peer_id());
        Some(state)
    }

    /// Frees a region's range and drops its rows.
    fn vacate(&mut self, state: &RegionState) {
        if state.is_initialised() {
            self.ranges.remove(&state.region.start_key);
            self.drop_rows(state, &state.range());
            self.reads.reshaped();
        }
    }

    /// Enters a region whose range is new.
    pub(super) fn occupy(&mut self, id: RegionId) {
        let Some(peer) = self.peers.get(&id) else { return };
        self.ranges.insert(peer.state.region.start_key.clone(), id);
        if !peer.state.transactions.raw_rows.is_empty() {
            self.await_schema(id);
        }
        self.active.insert(id);
        self.unsaved.changed(id);
        self.reads.reshaped();
    }

    pub(super) fn drop_rows(&mut self, state: &RegionState, range: &KeyRange) {
        state.tables.iter().for_each(|table| self.replace_rows(TableId(*table), range, None));
    }

    pub(super) fn replace_rows(&mut self, table: TableId, range: &KeyRange, with: Option<Staged>) {
        self.publish_rows();
        if let Some(handles) = range.handles(table) {
            self.columns.replace(table, &handles, with);
        }
    }
}
