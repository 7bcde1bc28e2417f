//! Messages from other stores: which peer takes one, which create or destroy a peer, and which are
//! answered with the news that their sender has been removed.

use raft::eraftpb::Message;
use tideline_codec::region;
use tideline_proto::eraftpb::{self, MessageType};
use tideline_proto::metapb::{self, Region};
use tideline_proto::raft_serverpb::{ExtraMessage, ExtraMessageType, RaftMessage};

use super::peer::{Peer, can_create_peer};
use super::{Node, Outgoing, Shared};
use crate::engine::Data;

impl Node {
    pub fn receive(&mut self, envelope: RaftMessage) {
        let (Some(from), true) = (envelope.from_peer, self.admit(&envelope)) else { return };
        let Some((peer, shared)) = self.touch(envelope.region_id) else { return };
        peer.senders.insert(from.id, from);
        if let Some(extra) = envelope.extra_msg {
            peer.on_extra(shared, from, &extra);
        } else if let Some(message) = envelope.message
            && let Err(cause) = peer.on_raft(shared, message)
        {
            tracing::warn!(region = envelope.region_id, from = from.id, cause, "dropped a Raft message");
        }
    }

    /// Takes a `MsgSnapshot` with the region and the data that came with it.
    pub fn receive_snapshot(&mut self, envelope: RaftMessage, region: Region, data: Data) {
        if region.id != envelope.region_id || !self.admit(&envelope) {
            return;
        }
        let version = region.region_epoch.unwrap_or_default().version;
        let mut merged_away = Vec::new();
        for other in
            self.overlapping(&region.start_key, &region.end_key).filter(|other| other.region.id != region.id)
        {
            let Region { start_key, end_key, .. } = &other.region;
            let is_inside = *start_key >= region.start_key
                && (*end_key == region.end_key
                    || (!end_key.is_empty() && region::contains(&region, end_key)));
            if !is_inside || other.epoch().version >= version {
                // That region has a split still to apply.
                return;
            }
            merged_away.push(other.region.id);
        }
        let Some(Ok(message)) = envelope.message.map(Message::try_from) else { return };
        let Some(mut peer) = self.peers.remove(&region.id) else { return };
        if peer.raft.step(message).is_ok() && peer.raft.snap().is_some() {
            for source in merged_away.iter().filter_map(|id| self.peers.remove(id)).collect::<Vec<_>>() {
                self.destroy(*source, Some(region.clone()));
            }
            self.unindex(&peer.region);
            peer.set_region(region);
            (peer.data, peer.merging, peer.in_flight) = (data, None, None);
            peer.wake();
        }
        self.insert(*peer);
    }

    /// Whether a message is for a peer here, which it may have just created.
    fn admit(&mut self, envelope: &RaftMessage) -> bool {
        let (Some(to), Some(epoch)) = (envelope.to_peer, envelope.region_epoch) else { return false };
        let region_id = envelope.region_id;
        if envelope.merge_target.is_some() {
            // The target's CommitMerge or its snapshot will destroy our peer.
            return false;
        }
        if let Some(peer) = self.peers.get(&region_id) {
            let is_removed =
                envelope.is_tombstone && to.id == peer.meta.id && region::is_stale(&peer.epoch(), &epoch);
            if let Some(notice) = removal_notice(envelope, &peer.region).filter(|_| !envelope.is_tombstone) {
                self.shared.outbox.push(Outgoing::Message(notice));
                return false;
            } else if !is_removed && to.id <= peer.meta.id {
                return to.id == peer.meta.id && !envelope.is_tombstone;
            }
            let peer = self.peers.remove(&region_id).expect("it was just found");
            self.destroy(*peer, None);
        }
        if envelope.is_tombstone {
            return false;
        }
        if let Some(tombstone) = self.tombstones.get(&region_id)
            && (tombstone.merge_target.is_some() || to.id <= tombstone.peer_id)
        {
            let notice = match tombstone.merge_target.clone() {
                None => removal_notice(envelope, &tombstone.region),
                merge_target => Some(RaftMessage { merge_target, ..reply_to(envelope, &tombstone.region) }),
            };
            self.shared.outbox.extend(notice.map(Outgoing::Message));
            return false;
        }
        // A region that overlaps one of ours is the child of a split that we have yet to apply.
        let creates = to.id != 0
            && envelope.message.as_ref().is_some_and(can_create_peer)
            && self.overlapping(&envelope.start_key, &envelope.end_key).next().is_none();
        if creates {
            self.insert(Peer::uninitialised(to, region_id));
        }
        creates
    }
}

fn reply_to(envelope: &RaftMessage, region: &Region) -> RaftMessage {
    let (from_peer, to_peer, region_epoch) = (envelope.to_peer, envelope.from_peer, region.region_epoch);
    RaftMessage { region_id: region.id, from_peer, to_peer, region_epoch, ..RaftMessage::default() }
}

/// The tombstone for a sender that is behind the region and no longer part of it.
fn removal_notice(envelope: &RaftMessage, region: &Region) -> Option<RaftMessage> {
    let from = envelope.from_peer?;
    let is_behind = region::is_stale(&envelope.region_epoch?, &region.region_epoch?);
    (is_behind && region.peers.iter().all(|peer| peer.store_id != from.store_id))
        .then(|| RaftMessage { is_tombstone: true, ..reply_to(envelope, region) })
}

impl Peer {
    fn on_extra(&mut self, shared: &mut Shared, from: metapb::Peer, extra: &ExtraMessage) {
        use ExtraMessageType::*;
        let Ok(kind) = ExtraMessageType::try_from(extra.r#type) else { return };
        match kind {
            MsgRegionWakeUp if self.is_leader() => {
                self.wake();
                self.raft.ping();
            }
            MsgHibernateRequest => self.on_hibernate_request(shared, from),
            MsgHibernateResponse => self.on_hibernate_response(from),
            MsgSnapGenPrecheckRequest => self.send_extra(shared, from, MsgSnapGenPrecheckResponse),
            MsgSnapGenPrecheckResponse if extra.snap_gen_precheck_passed => self.offer_snapshot(from.id),
            // A stale peer has had its answer before the message got here.
            MsgCheckStalePeer | MsgRegionWakeUp | MsgSnapGenPrecheckResponse => {}
            MsgWantRollbackMerge
            | MsgCheckStalePeerResponse
            | MsgRejectRaftLogCausedByMemoryUsage
            | MsgAvailabilityRequest
            | MsgAvailabilityResponse
            | MsgVoterReplicatedIndexRequest
            | MsgVoterReplicatedIndexResponse
            | MsgGcPeerRequest
            | MsgGcPeerResponse
            | MsgFlushMemtable
            | MsgRefreshBuckets
            | MsgPreLoadRegionRequest
            | MsgPreLoadRegionResponse => {
                tracing::warn!(region = self.region.id, from = from.id, ?kind, "ignored an extra message");
            }
        }
    }

    fn on_raft(
        &mut self,
        shared: &mut Shared,
        mut message: eraftpb::Message,
    ) -> Result<(), super::apply::Failure> {
        use MessageType::*;
        match MessageType::try_from(message.msg_type)? {
            MsgReadIndex => {
                let (0, [entry]) = (message.term, &mut message.entries[..]) else {
                    return Err("a read index must have term 0 and one entry".into());
                };
                if self.is_leader() {
                    self.answer_read_index(shared, entry)?;
                    self.wake();
                } else if self.raft.raft.leader_id == self.meta.id {
                    // The next leader may already be serving.
                    return Ok(());
                }
            }
            MsgAppendResponse if !message.reject && message.index > self.last_index() => {
                return Err("it acknowledges entries that do not exist".into());
            }
            MsgHeartbeat if message.commit > self.last_index() => {
                return Err("it commits entries that we lack".into());
            }
            MsgHeartbeat | MsgHeartbeatResponse => {}
            MsgAppend
            | MsgAppendResponse
            | MsgRequestVote
            | MsgRequestVoteResponse
            | MsgRequestPreVote
            | MsgRequestPreVoteResponse
            | MsgTimeoutNow => self.wake(),
            kind @ (MsgHup | MsgBeat | MsgPropose | MsgSnapshot | MsgUnreachable | MsgSnapStatus
            | MsgCheckQuorum | MsgTransferLeader | MsgReadIndexResp) => {
                return Err(format!("{kind:?} does not belong on this stream").into());
            }
        }
        match self.raft.step(message.try_into()?) {
            // A response can cross its sender's removal.
            Ok(()) | Err(raft::Error::StepPeerNotFound) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
