//! What a tick brings: heartbeats and elections, log compaction, and hibernation.
//!
//! An idle leader asks every peer whether it may sleep. Once all have agreed, it stops ticking, as
//! do the voters that agreed, until a proposal or a message wakes it.

use std::collections::HashSet;

use tideline_proto::metapb;
use tideline_proto::raft_serverpb::ExtraMessageType;

use super::peer::Peer;
use super::propose::Admin;
use super::{Node, Shared};

pub const HEARTBEAT_TICKS: usize = 2;
pub const ELECTION_TICKS: usize = 10;
const COMPACTION_TICKS: usize = 3;
/// Fewer entries than this are not worth a CompactLog.
const COMPACTION_ENTRIES_MIN: u64 = 50;
/// A longer log is cut even if a peer still needs it.
const LOG_BYTES_MAX: u64 = 72 << 20;

#[derive(Default)]
pub struct Timers {
    ticks: usize,
    idle_ticks: usize,
    /// The peers that have agreed to sleep since the leader was last busy.
    agreed: HashSet<u64>,
    is_asleep: bool,
}

impl Node {
    pub fn tick(&mut self) {
        for peer in self.peers.values_mut().filter(|peer| !peer.timers.is_asleep) {
            peer.tick(&mut self.shared);
            self.touched.push(peer.region.id);
        }
    }
}

impl Peer {
    fn tick(&mut self, shared: &mut Shared) {
        self.raft.tick();
        self.prechecked.clear();
        self.timers.ticks += 1;
        if self.is_serving() {
            if self.timers.ticks.is_multiple_of(COMPACTION_TICKS) {
                self.compact_log(shared.options.log_entries_max);
            }
            self.drowse(shared);
        }
    }

    fn compact_log(&mut self, entries_max: u64) {
        let (log, replicated_index) = (self.raft.store(), self.replicated_index().min(self.applied_index));
        let (truncated_index, entries) = (log.truncated_index(), self.applied_index - log.truncated_index());
        if entries > entries_max || log.bytes() > LOG_BYTES_MAX {
            self.enqueue(Admin::CompactLog(replicated_index.max(truncated_index + entries.div_ceil(2))));
        } else if replicated_index >= truncated_index + COMPACTION_ENTRIES_MIN {
            self.enqueue(Admin::CompactLog(replicated_index));
        }
    }

    fn drowse(&mut self, shared: &mut Shared) {
        if !self.is_quiet() || self.merging.is_some() || !self.all_committed(self.last_index()) {
            return self.wake();
        }
        self.timers.idle_ticks += 1;
        if self.timers.idle_ticks.is_multiple_of(ELECTION_TICKS) {
            let awake: Vec<_> = self.others().filter(|peer| !self.timers.agreed.contains(&peer.id)).collect();
            self.timers.is_asleep = awake.is_empty();
            awake
                .into_iter()
                .for_each(|to| self.send_extra(shared, to, ExtraMessageType::MsgHibernateRequest));
        }
    }

    pub fn wake(&mut self) {
        self.timers = Timers { ticks: self.timers.ticks, ..Timers::default() };
    }

    pub fn on_hibernate_request(&mut self, shared: &mut Shared, from: metapb::Peer) {
        if from.id == self.raft.raft.leader_id && self.applied_index == self.last_index() {
            self.timers.is_asleep = true;
            self.send_extra(shared, from, ExtraMessageType::MsgHibernateResponse);
        }
    }

    pub fn on_hibernate_response(&mut self, from: metapb::Peer) {
        if self.timers.idle_ticks >= ELECTION_TICKS {
            self.timers.agreed.insert(from.id);
        }
    }
}
