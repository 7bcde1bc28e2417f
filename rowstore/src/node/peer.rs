//! One replica of one region: its Raft group, its data, and the messages that it sends.

use std::collections::{HashMap, HashSet, VecDeque};

use raft::eraftpb::{Entry, Message, MessageType, Snapshot};
use raft::{RawNode, ReadOnlyOption, StateRole};
use tideline_codec::region;
use tideline_proto::eraftpb;
use tideline_proto::kvrpcpb::ReadState;
use tideline_proto::metapb::{self, Region, RegionEpoch};
use tideline_proto::pdpb::RegionHeartbeatRequest;
use tideline_proto::raft_serverpb::{ExtraMessage, ExtraMessageType, RaftMessage};

use super::log::Log;
use super::merge::Merging;
use super::propose::{Job, Proposal};
use super::timers::{ELECTION_TICKS, HEARTBEAT_TICKS, Timers};
use super::{Outgoing, Shared};
use crate::engine::{Data, Map};

const APPEND_BYTES_MAX: u64 = 1 << 20;
const APPENDS_IN_FLIGHT_MAX: usize = 256;

/// What PD is told again whenever it changes: the epoch, the term and the pending peers.
type Reported = (RegionEpoch, u64, Vec<metapb::Peer>);

pub struct Peer {
    pub meta: metapb::Peer,
    /// Without peers or a range until the first snapshot.
    pub region: Region,
    pub raft: RawNode<Log>,
    pub data: Data,
    pub applied_index: u64,
    pub last_admin_index: u64,
    pub merging: Option<Merging>,
    pub timers: Timers,
    /// The senders that we have heard from, which the region may not list yet.
    pub senders: HashMap<u64, metapb::Peer>,

    // The rest matters only in a leader.
    pub queue: VecDeque<Job>,
    pub in_flight: Option<Proposal>,
    pub pessimistic_locks: Map,
    pub read_state: ReadState,
    /// The size that the region must pass before it is searched for split keys again.
    pub split_checked_bytes: u64,
    /// The peers that were asked in this tick whether they can take a snapshot.
    pub prechecked: HashSet<u64>,
    reported: Option<Reported>,
}

impl Peer {
    /// This store's peer of a region made by the bootstrap or by a split.
    pub fn new(store_id: u64, region: Region, data: Data) -> Self {
        let meta = *region
            .peers
            .iter()
            .find(|peer| peer.store_id == store_id)
            .expect("a part has its parent's stores");
        let log = Log::initial(region::conf_state(&region).into());
        Self { data, ..Self::with_log(meta, region, log) }
    }

    /// A peer that waits for its first snapshot.
    pub fn uninitialised(meta: metapb::Peer, region_id: u64) -> Self {
        Self::with_log(meta, Region { id: region_id, ..Region::default() }, Log::default())
    }

    fn with_log(meta: metapb::Peer, region: Region, log: Log) -> Self {
        let config = raft::Config {
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            applied: log.truncated_index(),
            max_size_per_msg: APPEND_BYTES_MAX,
            max_inflight_msgs: APPENDS_IN_FLIGHT_MAX,
            check_quorum: true,
            pre_vote: true,
            // All voters tick by one process's clock, so a leader's lease needs no confirming.
            read_only_option: ReadOnlyOption::LeaseBased,
            skip_bcast_commit: true,
            ..raft::Config::new(meta.id)
        };
        let silent = slog::Logger::root(slog::Discard, slog::o!());
        Self {
            meta,
            region,
            applied_index: config.applied,
            raft: RawNode::new(&config, log, &silent)
                .expect("the settings are fixed, and a peer's id is not 0"),
            data: Data::default(),
            last_admin_index: 0,
            merging: None,
            timers: Timers::default(),
            senders: HashMap::new(),
            queue: VecDeque::new(),
            in_flight: None,
            pessimistic_locks: Map::default(),
            read_state: ReadState::default(),
            split_checked_bytes: 0,
            prechecked: HashSet::new(),
            reported: None,
        }
    }

    pub fn epoch(&self) -> RegionEpoch {
        self.region.region_epoch.unwrap_or_default()
    }

    pub fn is_initialised(&self) -> bool {
        !self.region.peers.is_empty()
    }

    pub fn is_member(&self) -> bool {
        self.member(self.meta.id).is_some()
    }

    pub fn member(&self, peer_id: u64) -> Option<metapb::Peer> {
        self.region.peers.iter().find(|peer| peer.id == peer_id).copied()
    }

    pub fn others(&self) -> impl Iterator<Item = metapb::Peer> {
        self.region.peers.iter().copied().filter(|peer| peer.id != self.meta.id)
    }

    /// Whether it leads, and is not handing that over.
    pub fn is_leader(&self) -> bool {
        self.raft.raft.state == StateRole::Leader && self.raft.raft.lead_transferee.is_none()
    }

    /// Whether it leads and has applied all that earlier leaders committed.
    pub fn is_serving(&self) -> bool {
        self.is_leader() && self.raft.raft.apply_to_current_term()
    }

    pub fn last_index(&self) -> u64 {
        self.raft.raft.raft_log.last_index()
    }

    /// The index up to which every peer has the leader's log.
    pub fn replicated_index(&self) -> u64 {
        self.raft.raft.prs().iter().map(|(_, progress)| progress.matched).min().unwrap_or(0)
    }

    /// Whether every other peer is known to have committed `index`.
    pub fn all_committed(&self, index: u64) -> bool {
        self.raft
            .raft
            .prs()
            .iter()
            .all(|(id, progress)| *id == self.meta.id || progress.committed_index >= index)
    }

    pub fn set_region(&mut self, region: Region) {
        self.region = region;
        self.meta = self.member(self.meta.id).unwrap_or(self.meta);
        self.split_checked_bytes = 0;
    }

    /// Stands for election in a new region, and claims it at PD already, so that PD's map has no gap.
    pub fn campaign(&mut self, shared: &mut Shared) {
        self.raft.campaign().expect("a new region has no conf change under way");
        self.report(shared, self.pending_peers());
    }

    fn pending_peers(&self) -> Vec<metapb::Peer> {
        let truncated_index = self.raft.store().truncated_index();
        let progress = self.raft.raft.prs();
        self.others()
            .filter(|peer| progress.get(peer.id).is_none_or(|peer| peer.matched < truncated_index))
            .collect()
    }

    pub fn report_if_changed(&mut self, shared: &mut Shared) {
        if self.is_serving() {
            let pending_peers = self.pending_peers();
            let state = Some((self.epoch(), self.raft.raft.term, pending_peers.clone()));
            if self.reported != state {
                self.reported = state;
                self.report(shared, pending_peers);
            }
        }
    }

    fn report(&self, shared: &mut Shared, pending_peers: Vec<metapb::Peer>) {
        shared.heartbeats.push(RegionHeartbeatRequest {
            region: Some(self.region.clone()),
            leader: Some(self.meta),
            term: self.raft.raft.term,
            pending_peers,
            ..RegionHeartbeatRequest::default()
        });
    }

    /// Stores and sends what Raft has ready, and returns the entries to apply.
    pub fn take_committed(&mut self, shared: &mut Shared) -> Vec<Entry> {
        let mut ready = self.raft.ready();
        match ready.ss().map(|soft| soft.raft_state) {
            // An earlier leader may have served reads up to now.
            Some(StateRole::Leader) => shared.max_ts.raise(shared.pd.timestamp()),
            Some(StateRole::Follower) => self.pessimistic_locks = Map::default(),
            Some(StateRole::PreCandidate | StateRole::Candidate) | None => {}
        }
        if !ready.snapshot().is_empty() {
            let metadata = ready.snapshot().get_metadata();
            self.raft.mut_store().restart(metadata.index, metadata.term);
            self.applied_index = metadata.index;
        }
        self.raft.mut_store().append(ready.entries());
        let (mut messages, mut committed) = (ready.take_messages(), ready.take_committed_entries());
        messages.append(&mut ready.take_persisted_messages());
        let mut light = self.raft.advance_append(ready);
        messages.append(&mut light.take_messages());
        committed.append(&mut light.take_committed_entries());
        messages.into_iter().for_each(|message| self.send(shared, message));
        committed
    }

    pub fn envelope(&self, to: metapb::Peer) -> RaftMessage {
        let (from_peer, to_peer, region_epoch) = (Some(self.meta), Some(to), Some(self.epoch()));
        RaftMessage { region_id: self.region.id, from_peer, to_peer, region_epoch, ..RaftMessage::default() }
    }

    fn send(&self, shared: &mut Shared, message: Message) {
        let Some(to) = self.member(message.to).or_else(|| self.senders.get(&message.to).copied()) else {
            return;
        };
        let is_snapshot = message.msg_type == MessageType::MsgSnapshot;
        let mut envelope = RaftMessage { message: Some(message.into()), ..self.envelope(to) };
        if envelope.message.as_ref().is_some_and(can_create_peer) {
            (envelope.start_key, envelope.end_key) =
                (self.region.start_key.clone(), self.region.end_key.clone());
        }
        shared.outbox.push(match is_snapshot {
            true => Outgoing::Snapshot(envelope, self.region.clone(), self.data.clone()),
            false => Outgoing::Message(envelope),
        });
    }

    pub fn send_extra(&self, shared: &mut Shared, to: metapb::Peer, kind: ExtraMessageType) {
        // The only precheck answer that we give is yes.
        let snap_gen_precheck_passed = kind == ExtraMessageType::MsgSnapGenPrecheckResponse;
        let extra = ExtraMessage { r#type: kind.into(), snap_gen_precheck_passed, ..ExtraMessage::default() };
        shared.outbox.push(Outgoing::Message(RaftMessage { extra_msg: Some(extra), ..self.envelope(to) }));
    }

    /// Asks each peer that needs a snapshot whether it can take one.
    pub fn ask_before_snapshots(&mut self, shared: &mut Shared) {
        for peer_id in self.raft.store().snapshot_wanted.take() {
            if let Some(to) = self.member(peer_id)
                && self.prechecked.insert(peer_id)
            {
                self.send_extra(shared, to, ExtraMessageType::MsgSnapGenPrecheckRequest);
            }
        }
    }

    /// Lets Raft send a snapshot of the applied state to a peer, if it still wants to. The message
    /// leaves before anything more is applied, and takes a view of the data with it.
    pub fn offer_snapshot(&mut self, peer_id: u64) {
        // A snapshot could not tell its receiver that the region is merging.
        if !self.is_serving() || self.merging.is_some() || self.member(peer_id).is_none() {
            return;
        }
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.applied_index, self.raft.raft.term);
        metadata.set_conf_state(region::conf_state(&self.region).into());
        self.raft.mut_store().offered_snapshot = Some(snapshot);
        self.raft.raft.send_append(peer_id);
        self.raft.mut_store().offered_snapshot = None;
    }
}

/// Whether a message may create its receiver. Only these carry the region's bounds.
pub fn can_create_peer(message: &eraftpb::Message) -> bool {
    use eraftpb::MessageType::{MsgHeartbeat, MsgRequestPreVote, MsgRequestVote};
    let kind = message.msg_type();
    kind == MsgRequestVote || kind == MsgRequestPreVote || (kind == MsgHeartbeat && message.commit == 0)
}
