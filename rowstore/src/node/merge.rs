//! Merging a source region into its neighbour, the target.
//!
//! The source commits PrepareMerge and stops serving. The store that leads the target then proposes
//! CommitMerge, with the source's last entries for any peer that lacks them. If the target's epoch
//! has moved on, that can never succeed, and the source commits RollbackMerge instead.

use raft::eraftpb::Entry;
use tideline_codec::region;
use tideline_proto::kvrpcpb::ReadState;
use tideline_proto::metapb::{Region, RegionEpoch};
use tideline_proto::raft_cmdpb::{CommitMergeRequest, PrepareMergeRequest};

use super::Node;
use super::apply::Failure;
use super::peer::Peer;
use super::propose::Admin;

/// How many entries a peer of the source may be behind.
const LOG_GAP_MAX: u64 = 10;

/// A source's state after PrepareMerge.
pub struct Merging {
    target: Region,
    /// Every peer has the entries before this one.
    min_index: u64,
    /// The index of the PrepareMerge.
    commit: u64,
}

impl Peer {
    /// The request to merge into `target`, if the two fit together and every peer is close behind.
    pub fn prepare_merge(&mut self, target: Region) -> Option<PrepareMergeRequest> {
        region::merged(&target, &self.region).ok()?;
        let placement = |region: &Region| {
            region
                .peers
                .iter()
                .map(|peer| (peer.store_id, peer.role))
                .collect::<std::collections::BTreeSet<_>>()
        };
        let replicated_index = self.replicated_index();
        let is_close = replicated_index > 0 && replicated_index + LOG_GAP_MAX >= self.last_index();
        // The entries that the target's peers replay must be plain writes.
        let is_ready = is_close && self.all_committed(self.last_admin_index);
        (is_ready && placement(&target) == placement(&self.region))
            .then_some(PrepareMergeRequest { min_index: replicated_index + 1, target: Some(target) })
    }

    pub fn start_merging(&mut self, request: PrepareMergeRequest, index: u64) {
        let target = request.target.unwrap_or_default();
        self.merging = Some(Merging { target, min_index: request.min_index, commit: index });
        let RegionEpoch { version, conf_ver } = self.epoch();
        self.set_epoch(RegionEpoch { version: version + 1, conf_ver: conf_ver + 1 });
    }

    pub fn stop_merging(&mut self) {
        self.merging = None;
        self.set_epoch(RegionEpoch { version: self.epoch().version + 1, ..self.epoch() });
    }

    fn set_epoch(&mut self, epoch: RegionEpoch) {
        self.set_region(Region { region_epoch: Some(epoch), ..self.region.clone() });
    }
}

impl Node {
    /// Does this store's part to finish or undo the merge of a source.
    pub(super) fn advance_merge(&mut self, source_id: u64) {
        let source = &self.peers[&source_id];
        let Some(Merging { target: expected, min_index, commit }) = &source.merging else { return };
        let expected_epoch = expected.region_epoch.unwrap_or_default();
        let (region_id, admin) = match self.peers.get(&expected.id) {
            Some(target) if target.epoch() == expected_epoch && target.is_leader() => {
                let entries = (*min_index..=*commit).filter_map(|index| source.raft.store().get(index));
                let entries = entries.map(|entry| entry.clone().into()).collect();
                let request =
                    CommitMergeRequest { source: Some(source.region.clone()), commit: *commit, entries };
                (expected.id, Admin::CommitMerge(request))
            }
            Some(target) if !region::is_stale(&expected_epoch, &target.epoch()) => return,
            None if !self.tombstones.contains_key(&expected.id) => return,
            Some(_) | None if source.is_serving() && source.is_quiet() => {
                (source_id, Admin::RollbackMerge(*commit))
            }
            Some(_) | None => return,
        };
        // Two regions that were each told to merge into the other both have newer epochs by now.
        if let Some((peer, _)) = self.touch(region_id) {
            peer.enqueue(admin);
        }
    }

    pub(super) fn commit_merge(
        &mut self,
        target: &mut Peer,
        request: CommitMergeRequest,
    ) -> Result<(), Failure> {
        let source_region = request.source.unwrap_or_default();
        let merged = region::merged(&target.region, &source_region)?;
        let source = self.peers.get(&source_region.id).ok_or("the source is not on this store")?;
        let carried = request.entries.into_iter().map(Entry::try_from).collect::<Result<Vec<_>, _>>()?;
        let find = |index| {
            carried.iter().find(|entry| entry.index == index).or_else(|| source.raft.store().get(index))
        };
        let missing: Option<Vec<Entry>> =
            (source.applied_index + 1..=request.commit).map(|index| find(index).cloned()).collect();
        let missing = missing.ok_or("the source's log has a gap")?;

        let mut source = self.peers.remove(&source_region.id).expect("it was just found");
        missing.iter().for_each(|entry| self.apply(&mut source, entry));
        target.data.absorb(&source.data);
        self.destroy(*source, Some(target.region.clone()));
        self.unindex(&target.region);
        self.starts.insert(merged.start_key.clone(), merged.id);
        target.set_region(merged);
        // The source's leader may have been elsewhere, with reads and locks that this store never saw.
        target.read_state = ReadState::default();
        self.shared.max_ts.raise(self.shared.pd.timestamp());
        Ok(())
    }
}
