//! One learner peer: a `raft` follower that is never ticked, so it never campaigns or votes.
//!
//! Everything that we send to TiKV is built here, and nothing can unseat a leader: a message from an older
//! term is dropped in silence. Everything that `raft` would abort on is refused before it gets there.

use std::time::Duration;

use raft::RawNode;
use tideline_proto::eraftpb::{ConfState, Entry, Message, MessageType};
use tideline_proto::metapb::{self, PeerRole, Region};
use tideline_proto::raft_serverpb::{ExtraMessage, ExtraMessageType, RaftMessage};
use tideline_safets::LogIndex;

use super::log::{LogChange, Outline, PeerId};
use super::rounds::Rounds;
use super::state::RegionState;
use crate::{Error, Result};

/// Senders remembered beyond the region's members: the only way back before a snapshot or conf change.
const MAX_STRANGERS: usize = 16;
/// Far above any real index or term, and low enough that adding to one cannot overflow.
const MAX_COUNTER: u64 = 1 << 62;

pub(super) struct Peer {
    pub(super) state: RegionState,
    pub(super) rounds: Rounds,
    raft: RawNode<Outline>,
    store_id: u64,
    strangers: Vec<metapb::Peer>,
    /// The checkpoint that makes its snapshot durable. Until then it acknowledges and applies nothing.
    pub(super) awaits_checkpoint: Option<u64>,
    /// The target that TiKV says it was merged into.
    pub(super) merged_into: Option<Region>,
    /// When its last snapshot was refused, and why.
    pub(super) refused_snapshot: Option<(Duration, String)>,
    /// The range version in the leader's last CheckLeader.
    pub(super) leader_version: Option<u64>,
    pub(super) heard_at: Duration,
    pub(super) alarm: Option<Duration>,
}

/// What a peer must store, and may send once that is done.
pub(super) struct Pending {
    ready: raft::Ready,
    pub(super) must_sync: bool,
}

impl Peer {
    pub(super) fn new(state: RegionState, log: Outline, store_id: u64, now: Duration) -> Result<Self> {
        let config = raft::Config { id: state.peer, applied: state.applied.0, ..raft::Config::default() };
        let raft = RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()));
        Ok(Self {
            state,
            rounds: Rounds::default(),
            raft: raft.map_err(Error::storage)?,
            store_id,
            strangers: Vec::new(),
            awaits_checkpoint: None,
            merged_into: None,
            refused_snapshot: None,
            leader_version: None,
            heard_at: now,
            alarm: None,
        })
    }

    pub(super) fn log(&self) -> &Outline {
        self.raft.store()
    }

    pub(super) fn log_mut(&mut self) -> &mut Outline {
        self.raft.mut_store()
    }

    pub(super) fn term(&self) -> u64 {
        self.raft.raft.term
    }

    pub(super) fn leader(&self) -> Option<metapb::Peer> {
        self.find(self.raft.raft.leader_id)
    }

    pub(super) fn committed(&self) -> LogIndex {
        LogIndex(self.raft.raft.raft_log.committed)
    }

    pub(super) fn holds_uncommitted(&self) -> bool {
        self.raft.raft.raft_log.last_index() > self.raft.raft.raft_log.committed
    }

    pub(super) fn has_unapplied(&self) -> bool {
        self.awaits_checkpoint.is_none()
            && !self.state.is_halted()
            && self.state.applied < self.log().applicable()
    }

    /// The other peers that we know of and that could lead.
    pub(super) fn voters(&self) -> Vec<metapb::Peer> {
        let known = self.state.region.peers.iter().chain(&self.strangers);
        known.filter(|peer| peer.id != self.state.peer && peer.role() != PeerRole::Learner).copied().collect()
    }

    fn find(&self, id: u64) -> Option<metapb::Peer> {
        self.state.region.peers.iter().chain(&self.strangers).find(|peer| peer.id == id).copied()
    }

    pub(super) fn meet(&mut self, peer: metapb::Peer) {
        if self.find(peer.id).is_none() {
            if self.strangers.len() == MAX_STRANGERS {
                self.strangers.remove(0);
            }
            self.strangers.push(peer);
        }
    }

    /// Steps a message from a leader. Returns any ReadIndex reply in it, as its index and context.
    pub(super) fn step(&mut self, mut message: Message) -> Result<Option<(LogIndex, Vec<u8>)>, String> {
        if message.term == 0 || message.term.max(message.index).max(message.commit) > MAX_COUNTER {
            return Err(format!("a {:?} has an impossible term or index", message.msg_type()));
        }
        match message.msg_type() {
            MessageType::MsgAppend => check_append(&message)?,
            MessageType::MsgHeartbeat if message.commit > self.raft.raft.raft_log.last_index() => {
                // The leader never sends again what we once acknowledged, so only a snapshot helps.
                if message.term >= self.term() {
                    self.raft.raft.pending_request_snapshot = message.commit;
                }
                message.commit = 0;
            }
            MessageType::MsgSnapshot => {
                let metadata = message.snapshot.get_or_insert_default().metadata.get_or_insert_default();
                if !(1..=message.term).contains(&metadata.term)
                    || !(1..=MAX_COUNTER).contains(&metadata.index)
                {
                    return Err("a snapshot has an impossible term or index".into());
                }
                // While one is asked for, `raft` takes any, and a late one would drop acknowledged entries.
                let raft = &self.raft.raft;
                if metadata.index < raft.pending_request_snapshot
                    && raft.raft_log.match_term(metadata.index, metadata.term)
                {
                    return Ok(None);
                }
                let (voters, learners) = (vec![message.from], vec![self.state.peer]);
                metadata.conf_state = Some(ConfState { voters, learners, ..ConfState::default() });
            }
            _ => {}
        }
        let message = message.try_into().map_err(|unknown| format!("{unknown}"))?;
        self.raft.step(message).map_err(|error| error.to_string())?;
        Ok(self.raft.raft.read_states.pop().map(|reply| (LogIndex(reply.index), reply.request_ctx)))
    }

    /// Steps a snapshot's message. Returns false if the log already leads to the same state.
    pub(super) fn step_snapshot(&mut self, message: Message) -> Result<bool, String> {
        let pending = |raft: &RawNode<Outline>| raft.snap().map(|snapshot| snapshot.get_metadata().index);
        let before = pending(&self.raft);
        self.step(message)?;
        Ok(pending(&self.raft) != before)
    }

    /// Asks the leader for a snapshot, unless one is asked for already or there is no leader to ask.
    pub(super) fn request_snapshot(&mut self) {
        let _ = self.raft.request_snapshot();
    }

    pub(super) fn has_pending(&self) -> bool {
        self.awaits_checkpoint.is_none() && self.raft.has_ready()
    }

    /// Adds what must be stored to `changes`. Pass the result to [`Self::stored`] before anything else.
    pub(super) fn pending(&mut self, changes: &mut Vec<(PeerId, LogChange)>) -> Pending {
        let mut ready = self.raft.ready();
        let (id, is_initialised) = (self.state.peer_id(), self.state.is_initialised());
        let log = self.raft.mut_store();
        let mut is_changed = ready.hs().is_some();
        if !ready.snapshot().is_empty() {
            let metadata = ready.snapshot().get_metadata();
            *log = Outline::after(LogIndex(metadata.index), metadata.term);
            changes.push((id, LogChange::Clear));
            is_changed = true;
        }
        if !ready.entries().is_empty() {
            log.append(ready.entries());
            changes.push((id, LogChange::Append(ready.take_entries())));
            is_changed = true;
        }
        let (term, commit) = (self.term(), self.committed().0);
        self.log_mut().set_hard_state(term, commit);
        // A peer without data has promised nothing, and starts afresh after a restart.
        if is_changed && is_initialised {
            changes.push((id, LogChange::Outline(self.log().clone())));
        }
        Pending { must_sync: ready.must_sync() && is_initialised, ready }
    }

    /// The replies that were waiting for the write.
    pub(super) fn stored(&mut self, Pending { mut ready, .. }: Pending) -> Vec<RaftMessage> {
        let messages = ready.take_persisted_messages();
        self.raft.advance(ready);
        let address = |message: raft::eraftpb::Message| {
            let mut message = Message::from(message);
            // A leader takes a rejection below what we once acknowledged for a stale one.
            message.index = message.index.max(message.request_snapshot);
            Some(self.with_message(self.find(message.to)?, message))
        };
        messages.into_iter().filter_map(address).collect()
    }

    /// TiKV panics on a ReadIndex without exactly one entry, or with a context of under 16 bytes.
    pub(super) fn read_index(
        &self,
        to: metapb::Peer,
        request: &tideline_codec::read_index::Request,
    ) -> RaftMessage {
        let message = Message {
            msg_type: MessageType::MsgReadIndex.into(),
            from: self.state.peer,
            to: to.id,
            entries: vec![Entry { data: request.encode().into(), ..Entry::default() }],
            ..Message::default()
        };
        self.with_message(to, message)
    }

    pub(super) fn extra(&self, to: metapb::Peer, extra: Extra) -> RaftMessage {
        let kind = match extra {
            Extra::WakeUp => ExtraMessageType::MsgRegionWakeUp,
            Extra::AmIStale => ExtraMessageType::MsgCheckStalePeer,
            Extra::SleepWell => ExtraMessageType::MsgHibernateResponse,
            Extra::Precheck { .. } => ExtraMessageType::MsgSnapGenPrecheckResponse,
        };
        let snap_gen_precheck_passed = matches!(extra, Extra::Precheck { passed: true });
        let extra = ExtraMessage { r#type: kind.into(), snap_gen_precheck_passed, ..ExtraMessage::default() };
        RaftMessage { extra_msg: Some(extra), ..self.envelope(to) }
    }

    pub(super) fn to_voters(&self, extra: Extra) -> Vec<RaftMessage> {
        self.voters().into_iter().map(|voter| self.extra(voter, extra)).collect()
    }

    fn with_message(&self, to: metapb::Peer, message: Message) -> RaftMessage {
        RaftMessage { message: Some(message), ..self.envelope(to) }
    }

    fn envelope(&self, to: metapb::Peer) -> RaftMessage {
        let role = PeerRole::Learner.into();
        RaftMessage {
            region_id: self.state.region.id,
            from_peer: Some(metapb::Peer {
                id: self.state.peer,
                store_id: self.store_id,
                role,
                is_witness: false,
            }),
            to_peer: Some(to),
            region_epoch: Some(if self.state.is_initialised() {
                self.state.epoch()
            } else {
                Default::default()
            }),
            ..RaftMessage::default()
        }
    }
}

/// The only extra messages that we send. Another of TiKV's kinds makes it panic.
#[derive(Clone, Copy)]
pub(super) enum Extra {
    WakeUp,
    AmIStale,
    SleepWell,
    Precheck { passed: bool },
}

fn check_append(append: &Message) -> Result<(), String> {
    let (mut index, mut term) = (append.index, append.log_term);
    for entry in &append.entries {
        if entry.index != index + 1 || entry.term < term {
            return Err(format!(
                "entry {} of term {} cannot follow entry {index} of term {term}",
                entry.index, entry.term
            ));
        }
        (index, term) = (entry.index, entry.term);
    }
    if append.index == 0 || append.log_term == 0 || term > append.term {
        return Err(format!("an append after entry {} has impossible terms", append.index));
    }
    Ok(())
}
