//! What the voters say to the learner and make of its replies, by the rules of `raft-rs` and TiKV.

use std::time::Duration;

use tideline_codec::read_index::{Reply, Request};
use tideline_codec::region::is_stale;
use tideline_proto::eraftpb::{Message, MessageType};
use tideline_proto::kvrpcpb::{CheckLeaderRequest, LeaderInfo, LockInfo, ReadState};
use tideline_proto::metapb::{Peer, Region};
use tideline_proto::raft_serverpb::{ExtraMessage, ExtraMessageType, RaftMessage};

use crate::cluster::{Cluster, Group};
use crate::environment::{Environment, Packet, Seen};
use crate::harness::read_index_reply;
use crate::leader::{STORE, snapshot_of};
use crate::storage::Storage;

const MAX_ENTRIES_PER_APPEND: usize = 6;
/// A snapshot's call that has not ended by then has failed.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_millis(800);

/// What a leader believes of the learner. A new term starts it afresh.
pub struct Progress {
    peer: Peer,
    matched: u64,
    committed: u64,
    next: u64,
    flow: Flow,
    /// The index that the learner has asked a snapshot to reach, or zero.
    requested: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Probe { is_paused: bool },
    Replicate,
    Snapshot { index: u64, deadline: Duration },
}

impl Progress {
    pub fn new(peer: Peer, next: u64) -> Self {
        Self { peer, matched: 0, committed: 0, next, flow: Flow::Probe { is_paused: false }, requested: 0 }
    }

    /// How far the learner's log matches and how far it knows it committed, unless a snapshot is due.
    pub fn position(&self) -> Option<(u64, u64)> {
        let awaits_snapshot = self.requested > 0 || matches!(self.flow, Flow::Snapshot { .. });
        (!awaits_snapshot).then_some((self.matched, self.committed))
    }

    fn accepted(&mut self, index: u64) {
        if index <= self.matched {
            return;
        }
        (self.matched, self.next) = (index, self.next.max(index + 1));
        match self.flow {
            Flow::Probe { .. } => (self.flow, self.next) = (Flow::Replicate, index + 1),
            Flow::Snapshot { index: sent, .. } if index >= sent => self.probe(index + 1, false),
            Flow::Snapshot { .. } | Flow::Replicate => {}
        }
    }

    fn rejected(&mut self, reply: &Message) {
        let is_request = reply.request_snapshot > 0;
        match self.flow {
            Flow::Replicate if reply.index > self.matched || reply.index == self.matched && is_request => {
                self.probe(self.matched + 1, false);
            }
            Flow::Probe { .. } if is_request => self.probe(self.next, false),
            Flow::Probe { .. } if reply.index + 1 == self.next => {
                self.probe(reply.index.min(reply.reject_hint + 1), false);
            }
            Flow::Replicate | Flow::Probe { .. } | Flow::Snapshot { .. } => return,
        }
        if self.requested == 0 {
            self.requested = reply.request_snapshot;
        }
    }

    fn probe(&mut self, next: u64, is_paused: bool) {
        (self.next, self.flow) = (next.max(self.matched + 1), Flow::Probe { is_paused });
    }

    fn snapshot_over(&mut self, is_delivered: bool) {
        if let Flow::Snapshot { index, .. } = self.flow {
            self.probe(if is_delivered { index + 1 } else { 0 }, true);
            self.requested = 0;
        }
    }
}

fn envelope(region: &Region, from: Peer, to: Peer) -> RaftMessage {
    let (from_peer, to_peer, region_epoch) = (Some(from), Some(to), region.region_epoch);
    RaftMessage { region_id: region.id, from_peer, to_peer, region_epoch, ..RaftMessage::default() }
}

impl Group {
    fn message(&self, to: Peer, kind: MessageType, message: Message) -> RaftMessage {
        let message =
            Message { msg_type: kind.into(), from: self.leader.id, to: to.id, term: self.term, ..message };
        RaftMessage { message: Some(message), ..envelope(&self.region, self.leader, to) }
    }

    fn send_extra(&self, to: Peer, kind: ExtraMessageType, env: &mut Environment) {
        let extra_msg = Some(ExtraMessage { r#type: kind.into(), ..ExtraMessage::default() });
        env.send(Packet::ToLearner(RaftMessage { extra_msg, ..envelope(&self.region, self.leader, to) }));
    }

    pub fn heartbeat(&self, env: &mut Environment) {
        let Some(progress) = &self.progress else { return };
        let commit = progress.matched.min(self.commit);
        let message = Message { commit, ..Message::default() };
        let mut heartbeat = self.message(progress.peer, MessageType::MsgHeartbeat, message);
        if commit == 0 {
            (heartbeat.start_key, heartbeat.end_key) =
                (self.region.start_key.clone(), self.region.end_key.clone());
        }
        env.send(Packet::ToLearner(heartbeat));
    }

    pub fn tick(&mut self, env: &mut Environment) {
        let is_idle = self.commit == self.last() && self.merging.is_none();
        let Some(progress) = self.progress.as_mut().filter(|_| !self.is_asleep) else { return };
        if matches!(progress.flow, Flow::Snapshot { deadline, .. } if deadline <= env.now) {
            progress.snapshot_over(false);
        }
        let (peer, is_level) = (progress.peer, progress.matched == self.commit);
        self.heartbeat(env);
        if is_idle && is_level && env.chance(0.2) {
            self.send_extra(peer, ExtraMessageType::MsgHibernateRequest, env);
        }
    }

    fn needs_snapshot(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| match progress.flow {
            Flow::Snapshot { .. } => false,
            Flow::Probe { .. } | Flow::Replicate => progress.requested > 0 || progress.next <= self.truncated,
        })
    }

    /// Sends what the learner lacks. With `even_empty`, an append goes out though it was sent all there is.
    pub fn replicate(&mut self, even_empty: bool, env: &mut Environment) {
        let Some(&Progress { peer, next, flow, .. }) = self.progress.as_ref() else { return };
        if !matches!(flow, Flow::Replicate | Flow::Probe { is_paused: false }) {
            return;
        }
        let mut sent = 0;
        if self.needs_snapshot() {
            self.send_extra(peer, ExtraMessageType::MsgSnapGenPrecheckRequest, env);
        } else if next <= self.last() || even_empty {
            let unsent = self.after(next - 1).iter().take(MAX_ENTRIES_PER_APPEND);
            let entries = Vec::from_iter(unsent.map(|proposal| proposal.entry.clone()));
            sent = entries.len() as u64;
            let (index, log_term, commit) = (next - 1, self.term_at(next - 1), self.commit);
            let append = Message { index, log_term, commit, entries, ..Message::default() };
            env.send(Packet::ToLearner(self.message(peer, MessageType::MsgAppend, append)));
        } else {
            return;
        }
        let is_flowing = flow == Flow::Replicate && !self.needs_snapshot();
        let progress = self.progress.as_mut().unwrap();
        if is_flowing { progress.next += sent } else { progress.probe(next, true) }
    }

    fn send_snapshot(&mut self, storage: &Storage, env: &mut Environment) {
        let Some(&Progress { peer, requested, matched, .. }) = self.progress.as_ref() else { return };
        if !self.needs_snapshot() || self.merging.is_some() || self.commit < requested {
            return;
        }
        env.saw(Seen::Snapshot);
        env.saw_if(requested > 0, Seen::SnapshotRequested);
        env.saw_if(storage.oldest_lock(&self.region).is_some(), Seen::SnapshotUnderLock);
        env.saw_if((1..self.merged_at).contains(&matched), Seen::SnapshotOvertakesMerge);
        let files = storage.files(&self.region);
        let snapshot = Some(snapshot_of(&self.region, self.commit, self.term_at(self.commit), &files));
        let message =
            self.message(peer, MessageType::MsgSnapshot, Message { snapshot, ..Message::default() });
        env.send(Packet::Snapshot(message, files.concat().into()));
        self.progress.as_mut().unwrap().flow =
            Flow::Snapshot { index: self.commit, deadline: env.now + SNAPSHOT_TIMEOUT };
    }

    fn take_response(&mut self, reply: &Message, env: &mut Environment) {
        assert!(reply.term <= self.term, "a response of term {} would unseat the leader", reply.term);
        let last = self.last();
        let is_current = |progress: &&mut Progress| progress.peer.id == reply.from && reply.term == self.term;
        let Some(progress) = self.progress.as_mut().filter(is_current) else { return };
        progress.committed = progress.committed.max(reply.commit);
        let is_heartbeat = reply.msg_type() == MessageType::MsgHeartbeatResponse;
        if is_heartbeat {
            if let Flow::Probe { is_paused } = &mut progress.flow {
                *is_paused = false;
            }
        } else if reply.reject {
            env.saw(Seen::Rejection);
            progress.rejected(reply);
            self.is_asleep = false;
        } else {
            assert!(reply.index <= last, "entry {} is acknowledged, and was never sent", reply.index);
            progress.accepted(reply.index);
        }
        let is_behind = progress.matched < last;
        self.replicate(is_heartbeat && is_behind, env);
    }

    fn answer_read_index(&mut self, envelope: &RaftMessage, issued: u64, env: &mut Environment) {
        let request = Request::parse(&envelope.message.as_ref().unwrap().entries[0].data).unwrap();
        let mut reply = Reply { id: request.id, locked: None, no_memory_lock_ts: None };
        self.is_asleep = false;
        if let Some(read) = request.read {
            assert!(read.start_ts <= issued, "PD never issued timestamp {}", read.start_ts);
            self.max_ts = self.max_ts.max(read.start_ts);
            let is_asked = |key: Vec<u8>| {
                let mut ranges = read.key_ranges.iter();
                ranges
                    .any(|range| range.start_key <= key && (range.end_key.is_empty() || range.end_key > key))
            };
            let mut blocking = self.steps().filter(|step| step.blocks(read.start_ts));
            let lock = blocking.find(|step| step.keys.iter().any(|key| is_asked(key.encoded())));
            reply.locked = lock.map(|step| LockInfo { lock_version: step.start_ts, ..LockInfo::default() });
            env.saw_if(reply.locked.is_some(), Seen::MemoryLock);
        }
        if self.is_established() {
            let reply = read_index_reply(envelope, &reply, self.commit, self.term);
            let (from_peer, region_epoch) = (Some(self.leader), self.region.region_epoch);
            env.send(Packet::ToLearner(RaftMessage { from_peer, region_epoch, ..reply }));
        }
    }
}

impl Cluster {
    pub fn receive(&mut self, message: &RaftMessage, env: &mut Environment) {
        let (from, to) = (message.from_peer.unwrap(), message.to_peer.unwrap());
        let merged = self.merged.get(&message.region_id);
        let region = merged.map_or_else(|| &self.groups[&message.region_id].region, |(source, _)| source);
        assert!(
            region.peers.contains(&to),
            "{to:?} is not of region {}, and might destroy its peer",
            region.id
        );
        let is_member = region.peers.iter().any(|peer| peer.store_id == STORE);
        let notice = envelope(region, to, from);
        if let Some((_, target)) = merged.filter(|_| is_member) {
            env.saw(Seen::MergeNotice);
            return env.send(Packet::ToLearner(RaftMessage { merge_target: Some(target.clone()), ..notice }));
        }
        if !is_member {
            assert!(is_stale(&message.region_epoch.unwrap(), &region.region_epoch.unwrap()));
            env.saw(Seen::Tombstone);
            return env.send(Packet::ToLearner(RaftMessage { is_tombstone: true, ..notice }));
        }
        let group = self.groups.get_mut(&message.region_id).unwrap();
        match (&message.message, &message.extra_msg) {
            (Some(inner), _) if inner.msg_type() == MessageType::MsgReadIndex => {
                group.answer_read_index(message, self.last_timestamp, env);
            }
            _ if to != group.leader => {}
            (Some(reply), _) => group.take_response(reply, env),
            (None, Some(extra)) if extra.snap_gen_precheck_passed => group.send_snapshot(&self.storage, env),
            (None, Some(extra)) if extra.r#type() == ExtraMessageType::MsgRegionWakeUp => {
                group.is_asleep = false;
                group.heartbeat(env);
            }
            (None, Some(extra)) if extra.r#type() == ExtraMessageType::MsgHibernateResponse => {
                let position = group.progress.as_ref().and_then(Progress::position);
                group.is_asleep = position.is_some_and(|(matched, _)| matched == group.last());
                env.saw_if(group.is_asleep, Seen::Hibernation);
            }
            (None, _) => {}
        }
    }

    pub fn snapshot_over(&mut self, snapshot: &RaftMessage, is_delivered: bool) {
        let progress = self.groups.get_mut(&snapshot.region_id).and_then(|group| group.progress.as_mut());
        if let Some(progress) = progress.filter(|progress| Some(progress.peer) == snapshot.to_peer) {
            progress.snapshot_over(is_delivered);
        }
    }

    /// Sends the read states of the round before, and works out the next.
    pub fn check_leader(&mut self, env: &mut Environment) {
        let (ts, mut regions) = (self.timestamp(), Vec::new());
        for group in self.groups.values_mut() {
            regions.extend(group.learner().map(|_| LeaderInfo {
                region_id: group.region.id,
                peer_id: group.leader.id,
                term: group.term,
                region_epoch: group.region.region_epoch,
                read_state: Some(group.read_state),
            }));
            group.max_ts = ts;
            if group.takes_proposals() {
                let in_memory = group.steps().filter(|step| step.locks_memory).map(|step| step.start_ts);
                let safe_ts = in_memory.chain(self.storage.oldest_lock(&group.region)).fold(ts, u64::min);
                if safe_ts > group.read_state.safe_ts {
                    group.read_state = ReadState { applied_index: group.last_write, safe_ts };
                }
            }
        }
        env.saw(Seen::CheckLeader);
        env.send(Packet::CheckLeader(CheckLeaderRequest { regions, ts }));
    }
}
