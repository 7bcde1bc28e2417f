//! What other stores send: which messages create, reach or remove a peer, and which are stale.

use std::time::Duration;

use tideline_codec::region::is_stale;
use tideline_proto::eraftpb::{Message, MessageType};
use tideline_proto::kvrpcpb::{CheckLeaderRequest, CheckLeaderResponse};
use tideline_proto::metapb::{self, Region, RegionEpoch};
use tideline_proto::raft_serverpb::{ExtraMessage, ExtraMessageType, RaftMessage};
use tideline_safets::{LogIndex, RegionId, Timestamp};

use super::admin::SPLIT_INDEX;
use super::log::{Outline, PeerId};
use super::peer::{Extra, Peer};
use super::{Effect, Machine, RegionState};
use crate::Rejected;
use crate::rows::KeyRange;

/// Past this, the oldest is dropped. Its leader sends it again after a heartbeat.
const MAX_EARLY_MESSAGES: usize = 256;
/// Building a snapshot is costly for a leader, so one that failed here is not asked for again at once.
const PAUSE_AFTER_REFUSED_SNAPSHOT: Duration = Duration::from_secs(5);

/// Who a message is from and for, once that is known to make sense.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub(super) region: RegionId,
    pub(super) from: metapb::Peer,
    pub(super) to: PeerId,
    epoch: RegionEpoch,
}

impl Machine {
    /// Takes one Raft message. A stale one is dropped in silence; an error means that it was malformed.
    pub fn receive(&mut self, mut envelope: RaftMessage) -> Result<(), Rejected> {
        let address = self.address(&envelope)?;
        if self.is_replaying {
            return Ok(());
        }
        let id = address.region;
        let ours = self.peers.get(&id).filter(|peer| peer.state.peer_id() == address.to);
        if envelope.is_tombstone {
            if ours.is_some_and(|peer| is_stale(&peer.state.epoch(), &address.epoch)) {
                self.destroy(id, "its region has removed it");
            }
            return Ok(());
        }
        if let Some(target) = envelope.merge_target {
            if ours.is_some() {
                self.merged_away(id, target);
            }
            return Ok(());
        }

        let kind =
            envelope.message.as_ref().map(|message| (message.msg_type(), message.index, message.commit));
        let range = match kind {
            // Only a heartbeat with commit 0 says what range the region has.
            Some((MessageType::MsgHeartbeat, _, 0)) => {
                Some(KeyRange { start: envelope.start_key.clone(), end: envelope.end_key.clone() })
            }
            // Any other is for a peer that once had data. If that is lost, it must ask for a snapshot.
            Some((MessageType::MsgHeartbeat, ..)) => Some(KeyRange::NOTHING),
            _ => None,
        };
        if !self.admit(address, range)? {
            if matches!(kind, Some((MessageType::MsgAppend, index, _)) if index == SPLIT_INDEX.0) {
                if self.early.len() == MAX_EARLY_MESSAGES {
                    self.early.pop_front();
                }
                self.early.push_back(envelope);
            }
            return Ok(());
        }
        let has_entries =
            |message: &Message| message.msg_type() == MessageType::MsgAppend && !message.entries.is_empty();
        let is_new = self.peers.get(&id).is_some_and(|peer| !peer.state.is_initialised());
        if self.intake.is_disk_full && envelope.message.as_ref().is_some_and(has_entries)
            || is_new && !self.intake.invites(id, self.now)
        {
            return Ok(());
        }
        match (envelope.extra_msg.take(), envelope.message.take()) {
            (Some(extra), _) => self.receive_extra(address, &extra),
            (None, Some(message)) => {
                self.receive_raft(address, message).map_err(|cause| Rejected::new(id, cause))?
            }
            (None, None) => return Err(Rejected::new(id, "a Raft message is empty")),
        }
        Ok(())
    }

    pub(super) fn address(&self, envelope: &RaftMessage) -> Result<Address, Rejected> {
        let region = RegionId(envelope.region_id);
        let (Some(from), Some(to), Some(epoch)) =
            (envelope.from_peer, envelope.to_peer, envelope.region_epoch)
        else {
            return Err(Rejected::new(region, "a Raft message lacks its sender, receiver or epoch"));
        };
        if to.store_id != self.settings.store_id {
            let ours = self.settings.store_id;
            return Err(Rejected::new(
                region,
                format!("a message for store {} came to store {ours}", to.store_id),
            ));
        }
        if region.0 == 0 || from.id == 0 || to.id == 0 || from.id == to.id {
            return Err(Rejected::new(region, "a Raft message has an impossible region or peer id"));
        }
        Ok(Address { region, from, to: PeerId(to.id), epoch })
    }

    /// Whether the message is for a live peer. With `range` it may create one.
    pub(super) fn admit(&mut self, address: Address, range: Option<KeyRange>) -> Result<bool, Rejected> {
        let id = address.region;
        if let Some(RegionState { region, peer, .. }) = self.peers.get(&id).map(|peer| &peer.state) {
            let epoch = region.region_epoch.unwrap_or_default();
            let is_member = region.peers.iter().any(|peer| peer.store_id == address.from.store_id);
            let is_successor = address.to.0 > *peer && address.epoch.conf_ver > epoch.conf_ver;
            if is_successor {
                self.destroy(id, "a newer peer replaces it");
            } else if address.to.0 != *peer || is_stale(&address.epoch, &epoch) && !is_member {
                return Ok(false);
            }
        }
        if !self.peers.contains_key(&id) {
            let is_buried = self.tombstones.get(&id).is_some_and(|last| address.to <= *last);
            // A region that overlaps ours is most likely the child of a split that we have yet to apply.
            let Some(range) = range
                .filter(|range| !is_buried && (range.is_empty() || self.make_way(id, range, address.epoch)))
            else {
                return Ok(false);
            };
            let (start_key, end_key, region_epoch) = (range.start, range.end, Some(address.epoch));
            let region = Region { id: id.0, start_key, end_key, region_epoch, ..Region::default() };
            let state = RegionState { region, peer: address.to.0, ..RegionState::default() };
            let peer =
                Peer::new(state, Outline::after(LogIndex::default(), 0), self.settings.store_id, self.now);
            self.peers.insert(id, peer.map_err(|error| Rejected::new(id, error))?);
        }
        self.peers.entry(id).and_modify(|peer| {
            peer.meet(address.from);
            peer.heard_at = self.now;
        });
        Ok(true)
    }

    fn receive_raft(&mut self, address: Address, message: Message) -> Result<(), String> {
        use MessageType::*;
        match MessageType::try_from(message.msg_type).map_err(|unknown| unknown.to_string())? {
            MsgAppend | MsgHeartbeat | MsgReadIndexResp => {}
            MsgSnapshot => return Err("a snapshot came without its files".into()),
            // These are for voters and leaders.
            MsgHup
            | MsgBeat
            | MsgPropose
            | MsgAppendResponse
            | MsgRequestVote
            | MsgRequestVoteResponse
            | MsgHeartbeatResponse
            | MsgUnreachable
            | MsgSnapStatus
            | MsgCheckQuorum
            | MsgTransferLeader
            | MsgTimeoutNow
            | MsgReadIndex
            | MsgRequestPreVote
            | MsgRequestPreVoteResponse => return Ok(()),
        }
        let Some(peer) = self.peers.get_mut(&address.region) else { return Ok(()) };
        self.active.insert(address.region);
        let reply = peer.step(Message { from: address.from.id, to: address.to.0, ..message })?;
        reply.map_or(Ok(()), |(index, context)| peer.rounds.answered(index, &context, self.now))
    }

    fn receive_extra(&mut self, address: Address, extra: &ExtraMessage) {
        use ExtraMessageType::*;
        let Some(peer) = self.peers.get_mut(&address.region) else { return };
        // TiKV adds kinds freely, and each is a hint that a peer may ignore.
        let Ok(kind) = ExtraMessageType::try_from(extra.r#type) else { return };
        let reply = match kind {
            MsgHibernateRequest => {
                let is_leader = peer.leader().is_some_and(|leader| leader.id == address.from.id);
                let is_content = peer.state.is_initialised() && !peer.holds_uncommitted();
                (is_leader && is_content).then_some(Extra::SleepWell)
            }
            MsgSnapGenPrecheckRequest => {
                let is_pausing = |(at, _): &(Duration, _)| self.now < *at + PAUSE_AFTER_REFUSED_SNAPSHOT;
                let has_room = !self.intake.is_busy && !self.intake.is_disk_full;
                let passed = has_room
                    && !peer.refused_snapshot.as_ref().is_some_and(is_pausing)
                    && (peer.state.faults.is_empty() || self.intake.invites(address.region, self.now));
                Some(Extra::Precheck { passed })
            }
            MsgCheckStalePeerResponse => {
                extra.check_peers.iter().for_each(|other| peer.meet(*other));
                None
            }
            MsgRegionWakeUp
            | MsgWantRollbackMerge
            | MsgCheckStalePeer
            | MsgHibernateResponse
            | MsgRejectRaftLogCausedByMemoryUsage
            | MsgAvailabilityRequest
            | MsgAvailabilityResponse
            | MsgVoterReplicatedIndexRequest
            | MsgVoterReplicatedIndexResponse
            | MsgGcPeerRequest
            | MsgGcPeerResponse
            | MsgFlushMemtable
            | MsgRefreshBuckets
            | MsgSnapGenPrecheckResponse
            | MsgPreLoadRegionRequest
            | MsgPreLoadRegionResponse => None,
        };
        self.effects.extend(reply.map(|reply| Effect::send(peer.extra(address.from, reply))));
    }

    /// Takes the leaders' read states, and names the regions whose leader and epoch we agree on.
    pub fn check_leader(&mut self, request: &CheckLeaderRequest) -> CheckLeaderResponse {
        let mut regions = Vec::new();
        for info in &request.regions {
            let id = RegionId(info.region_id);
            let Some(peer) = self.peers.get_mut(&id) else {
                self.effects.extend((!self.is_replaying).then_some(Effect::AskPd(id)));
                continue;
            };
            let (epoch, read_state) =
                (info.region_epoch.unwrap_or_default(), info.read_state.unwrap_or_default());
            // A merging leader shows its new epoch an instant before it lowers its safe-ts, hence two rounds.
            let was_same = peer.leader_version.replace(epoch.version) == Some(epoch.version);
            let same_range = was_same && epoch.version == peer.state.epoch().version;
            if peer.state.is_initialised() && !peer.state.is_frozen() {
                let (index, safe_ts) = (LogIndex(read_state.applied_index), Timestamp(read_state.safe_ts));
                peer.state.progress.promise(index, safe_ts, same_range);
                self.active.insert(id);
            }
            if epoch == peer.state.epoch() {
                peer.heard_at = self.now;
                if peer.term() == info.term && peer.leader().is_some_and(|leader| leader.id == info.peer_id) {
                    regions.push(id.0);
                }
            }
        }
        CheckLeaderResponse { regions, ts: request.ts }
    }
}
