//! The three ways to read consistently: from the leader, after a read index, and below a resolved ts.
//!
//! Each first raises the store's max_ts, so that no later async or one-phase commit can land at or
//! below the timestamp. One that chose its commit_ts earlier and is not applied yet has memory locks.

use std::collections::HashMap;

use tideline_codec::read_index;
use tideline_proto::kvrpcpb::{Context, LeaderInfo, ReadState};
use tideline_proto::metapb::PeerRole;
use tideline_proto::{eraftpb, errorpb};

use super::peer::Peer;
use super::{Node, Shared};
use crate::engine::{self, Cf, Map};
use crate::txn::{self, Reader};

impl Node {
    /// A view for a client's read, to be used outside the store's lock.
    pub fn reader(&mut self, context: Context, read_ts: u64) -> txn::Result<Reader> {
        let (peer, shared) = self.addressed(&context)?;
        peer.check_request(&context)?;
        shared.max_ts.raise(read_ts);
        let mut data = peer.data.clone();
        if let Some(locks) = peer.memory_locks() {
            data[Cf::Lock].absorb(locks);
        }
        Ok(Reader { region: peer.region.clone(), data, context, read_ts })
    }

    /// Starts to advance each led region's resolved ts towards `ts`. Also returns what to tell each learner
    /// store: as in TiKV, the outcome of the round before.
    pub fn resolve_ts(&mut self, ts: u64) -> (Vec<Resolution>, HashMap<u64, Vec<LeaderInfo>>) {
        self.shared.max_ts.raise(ts);
        let (mut resolutions, mut by_store) = (Vec::new(), HashMap::<u64, Vec<LeaderInfo>>::new());
        for peer in self.peers.values().filter(|peer| peer.is_serving()) {
            let info = LeaderInfo {
                region_id: peer.region.id,
                peer_id: peer.meta.id,
                term: peer.raft.raft.term,
                region_epoch: peer.region.region_epoch,
                read_state: Some(peer.read_state),
            };
            for learner in peer.others().filter(|other| other.role() == PeerRole::Learner) {
                by_store.entry(learner.store_id).or_default().push(info);
            }
            resolutions.extend(peer.merging.is_none().then(|| Resolution {
                region_id: peer.region.id,
                version: peer.epoch().version,
                locks: peer.memory_locks().into_iter().chain([&peer.data[Cf::Lock]]).cloned().collect(),
                state: ReadState { applied_index: peer.applied_index, safe_ts: ts },
            }));
        }
        (resolutions, by_store)
    }

    /// Takes in the resolved ts of each region that still has the range that it was worked out for.
    pub fn resolved(&mut self, resolutions: Vec<Resolution>) {
        for Resolution { region_id, version, state, .. } in resolutions {
            let peer = self.peers.get_mut(&region_id).filter(|peer| peer.epoch().version == version);
            if let Some(peer) = peer.filter(|peer| state.safe_ts > peer.read_state.safe_ts) {
                peer.read_state = state;
            }
        }
    }
}

/// A region's next resolved ts. Its locks may be millions, so they are read outside the store's lock.
pub struct Resolution {
    region_id: u64,
    version: u64,
    locks: Vec<Map>,
    state: ReadState,
}

impl Resolution {
    /// Holds it back to the oldest transaction that may yet commit.
    pub fn bound_by_locks(mut self) -> Self {
        let all = std::mem::take(&mut self.locks);
        let locks = all.iter().flat_map(Map::iter).map(|(_, lock)| engine::stored_lock(lock));
        let writers = locks.filter(|lock| lock.blocks(u64::MAX));
        self.state.safe_ts = writers.map(|lock| lock.start_ts).fold(self.state.safe_ts, u64::min);
        self
    }
}

impl Peer {
    /// Fails unless this peer may serve a client that has this picture of the region.
    pub fn check_request(&self, context: &Context) -> txn::Result<()> {
        let error = if !self.is_serving() {
            self.not_leader()
        } else if context.region_epoch.is_none_or(|epoch| epoch.version != self.epoch().version) {
            let epoch_not_match = Some(errorpb::EpochNotMatch { current_regions: vec![self.region.clone()] });
            errorpb::Error { message: "epoch not match".into(), epoch_not_match, ..Default::default() }
        } else if self.merging.is_some() {
            let proposal_in_merging_mode = Some(errorpb::ProposalInMergingMode { region_id: self.region.id });
            errorpb::Error {
                message: "the region is merging".into(),
                proposal_in_merging_mode,
                ..Default::default()
            }
        } else {
            return Ok(());
        };
        Err(error.into())
    }

    pub fn not_leader(&self) -> errorpb::Error {
        let leader = self.others().find(|peer| peer.id == self.raft.raft.leader_id);
        let not_leader = Some(errorpb::NotLeader { region_id: self.region.id, leader });
        errorpb::Error { message: "not leader".into(), not_leader, ..Default::default() }
    }

    fn memory_locks(&self) -> Option<&Map> {
        self.in_flight.as_ref().map(|proposal| &proposal.memory_locks).filter(|locks| !locks.is_empty())
    }

    /// Turns the context of a `MsgReadIndex` into that of its reply, which Raft then echoes.
    pub fn answer_read_index(
        &self,
        shared: &mut Shared,
        entry: &mut eraftpb::Entry,
    ) -> tideline_codec::Result<()> {
        let read_index::Request { id, read } = read_index::Request::parse(&entry.data)?;
        let mut reply = read_index::Reply { id, locked: None, no_memory_lock_ts: None };
        if let Some(read) = read {
            shared.max_ts.raise(read.start_ts);
            match self.memory_locks() {
                Some(locks) => {
                    let asked = read
                        .key_ranges
                        .iter()
                        .flat_map(|range| locks.range(&range.start_key, &range.end_key));
                    let mut asked = asked.map(|(key, lock)| (key, engine::stored_lock(lock)));
                    let blocker = asked.find(|(_, lock)| lock.blocks(read.start_ts));
                    reply.locked = blocker.map(|(key, lock)| txn::lock_info(key, &lock));
                }
                None => reply.no_memory_lock_ts = Some(read.start_ts),
            }
        }
        entry.data = reply.encode().into();
        Ok(())
    }
}
