//! Commands that change a region itself: its members, its range, or its mode.
//!
//! Rows are stored by table and not by region, so a split or a merge moves none. Only the open transactions
//! and the readable window are divided or joined.

use tideline_codec::region;
use tideline_proto::metapb::Region;
use tideline_proto::raft_cmdpb::{
    AdminCmdType, AdminRequest, BatchSplitRequest, BatchSwitchWitnessRequest, ChangePeerRequest,
    CommitMergeRequest,
};
use tideline_safets::{LogIndex, RegionId};

use super::apply::{Failure, Stop};
use super::log::Outline;
use super::peer::Peer;
use super::{LogChange, Machine, RegionState};
use crate::Result;
use crate::rows::KeyRange;

/// Where the log of a region made by a split begins, in index and in term.
pub(super) const SPLIT_INDEX: LogIndex = LogIndex(5);
const SPLIT_TERM: u64 = 5;

/// The disk's verdict outside, and the command's inside.
type Applied = Result<Result<(), Failure>>;

impl Machine {
    pub(super) fn apply_admin(&mut self, id: RegionId, admin: AdminRequest) -> Applied {
        use AdminCmdType::*;
        let Some(state) = self.state_mut(id) else { return Ok(Ok(())) };
        let Ok(kind) = AdminCmdType::try_from(admin.cmd_type) else {
            return Ok(Err(Failure::Here(format!("unknown admin command {}", admin.cmd_type))));
        };
        match kind {
            ChangePeer => return Ok(self.change_peers(id, &[admin.change_peer.unwrap_or_default()])),
            ChangePeerV2 => {
                return Ok(self.change_peers(id, &admin.change_peer_v2.unwrap_or_default().changes));
            }
            Split => {
                let split = admin.split.unwrap_or_default();
                return self.split(
                    id,
                    &BatchSplitRequest { right_derive: split.right_derive, requests: vec![split] },
                );
            }
            BatchSplit => return self.split(id, &admin.splits.unwrap_or_default()),
            CommitMerge => return self.commit_merge(id, admin.commit_merge.unwrap_or_default()),
            PrepareMerge | RollbackMerge => {
                state.is_merging = kind == PrepareMerge;
                let epoch = state.region.region_epoch.get_or_insert_default();
                epoch.version = epoch.version.saturating_add(1);
                epoch.conf_ver = epoch.conf_ver.saturating_add(state.is_merging.into());
            }
            PrepareFlashback | FinishFlashback => {
                state.region.is_in_flashback = kind == PrepareFlashback;
                state.region.flashback_start_ts = admin.prepare_flashback.unwrap_or_default().start_ts;
            }
            BatchSwitchWitness => {
                return Ok(switch_witnesses(&mut state.region, &admin.switch_witnesses.unwrap_or_default()));
            }
            // We cut our log at our own checkpoints, whatever the leader does with its.
            CompactLog | TransferLeader | ComputeHash | VerifyHash | UpdateGcPeer => {}
            InvalidAdmin => return Ok(Err(Failure::Everywhere("an admin command has no kind".into()))),
        }
        Ok(Ok(()))
    }

    fn change_peers(&mut self, id: RegionId, changes: &[ChangePeerRequest]) -> Result<(), Failure> {
        let Some(state) = self.state_mut(id) else { return Ok(()) };
        state.region = region::change_peers(&state.region, changes)?;
        if state.region.peers.iter().all(|peer| peer.id != state.peer) {
            self.destroy(id, "a conf change removed it");
        }
        Ok(())
    }

    fn split(&mut self, id: RegionId, request: &BatchSplitRequest) -> Applied {
        let Some(state) = self.state_mut(id) else { return Ok(Ok(())) };
        let parts = match region::split(&state.region, request) {
            Ok(parts) => parts,
            Err(error) => return Ok(Err(error.into())),
        };
        let mut ids: Vec<u64> = parts.iter().map(|part| part.id).collect();
        ids.sort_unstable();
        let has_impossible_peer = parts.iter().flat_map(|part| &part.peers).any(|peer| peer.id == 0);
        if ids.windows(2).any(|pair| pair[0] == pair[1]) || has_impossible_peer {
            return Ok(Err(Failure::Here("a split gives out impossible ids".into())));
        }
        let mut whole = std::mem::take(state);
        self.ranges.remove(&whole.region.start_key);
        for region in parts {
            let part = whole.part(region);
            match self.state_mut(id) {
                Some(parent) if part.id() == id => {
                    *parent = part;
                    self.occupy(id);
                }
                _ => self.adopt(part)?,
            }
        }
        for early in std::mem::take(&mut self.early) {
            // It was checked on arrival, and waits again if its region has still not come.
            let _ = self.receive(early);
        }
        Ok(Ok(()))
    }

    /// Gives a part split off its own peer, unless that peer has been removed or replaced since.
    fn adopt(&mut self, mut child: RegionState) -> Result<()> {
        let (id, store_id) = (child.id(), self.settings.store_id);
        let ours = child.region.peers.iter().find(|peer| peer.store_id == store_id).map(|peer| peer.id);
        let is_overtaken = |peer: &u64| {
            self.tombstones.get(&id).is_some_and(|last| last.0 >= *peer)
                || self
                    .peers
                    .get(&id)
                    .is_some_and(|known| known.state.peer > *peer || known.state.is_initialised())
        };
        let Some(peer) = ours.filter(|peer| !is_overtaken(peer)) else {
            self.drop_rows(&child, &child.range());
            return Ok(());
        };
        (child.peer, child.applied, child.applied_term) = (peer, SPLIT_INDEX, SPLIT_TERM);
        child.progress = child.progress.for_child();
        let peer = self.resume(child)?;
        self.peers.insert(id, peer);
        self.occupy(id);
        Ok(())
    }

    /// A peer at `state`, with whatever log it had stored past that.
    pub(super) fn resume(&self, state: RegionState) -> Result<Peer> {
        let (id, applied, term) = (state.peer_id(), state.applied, state.applied_term);
        let log = match self.disks.log.outline(id)?.map(|log| log.resumed_at(applied, term)) {
            Some(Some(log)) => log,
            Some(None) => {
                self.disks.log.write(vec![(id, LogChange::Clear)], false)?;
                Outline::after(applied, term)
            }
            None => Outline::after(applied, term),
        };
        Peer::new(state, log, self.settings.store_id, self.now)
    }

    fn commit_merge(&mut self, id: RegionId, request: CommitMergeRequest) -> Applied {
        let expected = request.source.unwrap_or_default();
        let source_id = RegionId(expected.id);
        let is_replaying = self.is_replaying;
        let unready = |why: &str| match is_replaying {
            true => Ok(Err(Failure::Early)),
            false => Ok(Err(Failure::Here(format!("the source of a merge, region {source_id}, {why}")))),
        };
        // Its own turns work off a source's backlog within the limits on memory.
        if source_id != id && self.peers.get(&source_id).is_some_and(Peer::has_unapplied) {
            return Ok(Err(Failure::Early));
        }
        let Some(target) = self.state_mut(id).filter(|_| source_id != id) else {
            return unready("is its target");
        };
        let Ok(merged) = region::merged(&target.region, &expected) else { return unready("is no neighbour") };
        let target_start = target.region.start_key.clone();

        // The request carries the source's last entries. Those before them we have acknowledged.
        let commit = LogIndex(request.commit);
        let carried_from = request.entries.first().map_or(commit.next(), |entry| LogIndex(entry.index));
        while let Some(source) = self.peers.get(&source_id).filter(|source| source.state.is_initialised()) {
            let (next, last) = (source.state.applied.next(), LogIndex(carried_from.0.saturating_sub(1)));
            let can_go_on = next <= last && last <= source.log().last();
            if !can_go_on || !self.apply_from_log(source_id, last, Stop::Never)? {
                break;
            }
        }
        let is_near =
            |source: &&mut RegionState| source.is_initialised() && source.applied.next() >= carried_from;
        let Some(source) = self.state_mut(source_id).filter(is_near) else {
            return unready("is not here, or lacks entries");
        };
        let wanted = source.applied.next().0..=commit.0;
        self.apply_entries(
            source_id,
            request.entries.into_iter().filter(|entry| wanted.contains(&entry.index)),
            Stop::Never,
        )?;

        let is_ready = |source: &RegionState| {
            let same_range = source.range() == KeyRange::of_region(&expected);
            source.is_merging
                && !source.is_halted()
                && same_range
                && source.region.region_epoch == expected.region_epoch
        };
        if !self.state_mut(source_id).is_some_and(|source| is_ready(source)) || !self.peers.contains_key(&id)
        {
            return unready("is not where the merge left it");
        }
        if let Some((source, target)) = self.bury(source_id).zip(self.peers.get_mut(&id)) {
            self.ranges.remove(&source.region.start_key);
            self.ranges.remove(&target_start);
            target.state.absorb(source, merged);
            self.occupy(id);
        }
        Ok(Ok(()))
    }
}

fn switch_witnesses(region: &mut Region, request: &BatchSwitchWitnessRequest) -> Result<(), Failure> {
    let mut switched = region.clone();
    for switch in &request.switch_witnesses {
        let peer = switched
            .peers
            .iter_mut()
            .find(|peer| peer.id == switch.peer_id && peer.is_witness != switch.is_witness);
        peer.ok_or_else(|| Failure::Everywhere("a witness switch changes nothing".into()))?.is_witness =
            switch.is_witness;
        let conf_ver = &mut switched.region_epoch.get_or_insert_default().conf_ver;
        *conf_ver = conf_ver.saturating_add(1);
    }
    *region = switched;
    Ok(())
}
