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

    /// Advances each led region's resolved ts towards `ts`. Returns what to tell each learner store:
    /// as in TiKV, the outcome of the round before.
    pub fn resolve_ts(&mut self, ts: u64) -> HashMap<u64, Vec<LeaderInfo>> {
        self.shared.max_ts.raise(ts);
        let mut by_store = HashMap::<u64, Vec<LeaderInfo>>::new();
        for peer in self.peers.values_mut().filter(|peer| peer.is_serving()) {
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
            peer.resolve_ts(ts);
        }
        by_store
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

    fn resolve_ts(&mut self, ts: u64) {
        let locks = self.memory_locks().into_iter().chain([&self.data[Cf::Lock]]).flat_map(Map::iter);
        let writers = locks.map(|(_, lock)| engine::stored_lock(lock)).filter(|lock| lock.blocks(u64::MAX));
        let safe_ts = writers.map(|lock| lock.start_ts).fold(ts, u64::min);
        if safe_ts > self.read_state.safe_ts && self.merging.is_none() {
            self.read_state = ReadState { applied_index: self.applied_index, safe_ts };
        }
    }
}
