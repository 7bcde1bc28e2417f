//! The leader's queue of work that goes through the log.
//!
//! A region has one proposal in flight at most. Each job is therefore worked out from fully applied
//! state, and stays valid until it is applied: no latches, and no entry that fails for its epoch.

use bytes::Bytes;
use prost::Message;
use tideline_codec::region;
use tideline_proto::kvrpcpb::Context;
use tideline_proto::metapb::{self, Region, RegionEpoch};
use tideline_proto::pdpb::{self, RegionHeartbeatResponse};
use tideline_proto::raft_cmdpb::{
    AdminCmdType, AdminRequest, BatchSplitRequest, ChangePeerRequest, ChangePeerV2Request,
    CommitMergeRequest, CompactLogRequest, RaftCmdRequest, RaftRequestHeader, Request, RollbackMergeRequest,
    SplitRequest,
};
use tideline_proto::{eraftpb, errorpb};
use tokio::sync::oneshot;

use super::peer::Peer;
use super::{Node, Shared};
use crate::engine::{Cf, Map};
use crate::txn::{self, Changes, Refusal, Txn};

/// The jobs that can wait in one region. A client is told that the store is busy beyond that.
const JOBS_QUEUED_MAX: usize = 16 << 10;
const ENTRY_BYTES_MAX: usize = 8 << 20;
/// The pessimistic locks that one entry moves from memory to the log.
const LOCKS_PER_ENTRY_MAX: usize = 4096;
const FLAG_ONE_PHASE: u64 = 1;

type Done = oneshot::Sender<txn::Result<()>>;
type Run = Box<dyn FnOnce(&mut Txn) -> txn::Result<()> + Send>;

/// A client's transactional command.
pub struct Command {
    pub context: Context,
    pub run: Run,
    /// Told once the changes are applied or refused, and dropped if that cannot be known.
    pub done: Done,
}

pub enum Admin {
    Split(Vec<Bytes>),
    ChangePeers(Vec<ChangePeerRequest>),
    TransferLeader(metapb::Peer),
    CompactLog(u64),
    PrepareMerge(Region),
    CommitMerge(CommitMergeRequest),
    RollbackMerge(u64),
}

pub enum Job {
    Command(Command),
    /// Dropped unless the region still has this epoch at its turn. Whoever wants it asks again.
    Admin(RegionEpoch, Admin),
}

/// The entry in flight.
pub struct Proposal {
    index: u64,
    term: u64,
    pub memory_locks: Map,
    done: Option<Done>,
}

impl Node {
    pub fn submit(&mut self, command: Command) {
        match self.addressed(&command.context) {
            Ok((peer, _)) if peer.queue.len() < JOBS_QUEUED_MAX => {
                peer.queue.push_back(Job::Command(command))
            }
            Ok(_) => {
                let server_is_busy = Some(errorpb::ServerIsBusy::default());
                let error = errorpb::Error {
                    message: "too many commands wait".into(),
                    server_is_busy,
                    ..Default::default()
                };
                _ = command.done.send(Err(error.into()));
            }
            Err(refusal) => _ = command.done.send(Err(refusal)),
        }
    }

    /// Takes an order from PD.
    pub fn order(&mut self, order: RegionHeartbeatResponse) {
        let change = |pdpb::ChangePeer { change_type, peer }| ChangePeerRequest { change_type, peer };
        let admin = (order.split_region.map(|split| Admin::Split(split.keys)))
            .or(order
                .change_peer_v2
                .map(|all| Admin::ChangePeers(all.changes.into_iter().map(change).collect())))
            .or(order.transfer_leader.and_then(|transfer| transfer.peer).map(Admin::TransferLeader))
            .or(order.merge.and_then(|merge| merge.target).map(Admin::PrepareMerge));
        if let (Some(admin), Some((peer, _))) = (admin, self.touch(order.region_id))
            && order.region_epoch == Some(peer.epoch())
        {
            peer.enqueue(admin);
        }
    }
}

impl Peer {
    pub fn enqueue(&mut self, admin: Admin) {
        if self.is_leader() && self.queue.len() < JOBS_QUEUED_MAX {
            self.queue.push_back(Job::Admin(self.epoch(), admin));
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_none()
    }

    pub fn refuse_queued(&mut self, error: errorpb::Error) {
        for job in self.queue.drain(..) {
            match job {
                Job::Command(command) => _ = command.done.send(Err(error.clone().into())),
                Job::Admin(..) => {}
            }
        }
    }

    /// Runs queued jobs until one of them gives Raft something to do. Returns whether one did.
    pub fn propose_next(&mut self, shared: &mut Shared) -> bool {
        if !self.is_leader() && !self.queue.is_empty() {
            self.refuse_queued(self.not_leader());
        }
        if !self.is_serving() {
            return false;
        }
        self.split_if_large(shared.options.region_split_bytes);
        while self.in_flight.is_none()
            && !self.raft.has_ready()
            && let Some(job) = self.queue.pop_front()
        {
            match job {
                Job::Command(command) => self.run_command(shared, command),
                Job::Admin(epoch, admin) if epoch == self.epoch() => self.run_admin(shared, admin),
                Job::Admin(..) => {}
            }
        }
        self.raft.has_ready()
    }

    fn split_if_large(&mut self, split_bytes: u64) {
        let bytes = self.data.bytes();
        if bytes > split_bytes.saturating_add(split_bytes / 2).max(self.split_checked_bytes) {
            self.split_checked_bytes = bytes + split_bytes / 16;
            self.enqueue(Admin::Split(self.data.split_keys(split_bytes)));
        }
    }

    fn run_command(&mut self, shared: &mut Shared, Command { context, run, done }: Command) {
        let (region, data, pessimistic_locks) = (&self.region, &self.data, &self.pessimistic_locks);
        let mut txn =
            Txn { region, data, pessimistic_locks, max_ts: &mut shared.max_ts, changes: Changes::default() };
        let outcome = self.check_request(&context).and_then(|()| run(&mut txn));
        let Changes { requests, is_one_phase, pessimistic_locks, memory_locks } = txn.changes;
        if outcome.is_ok() {
            self.pessimistic_locks.absorb(&pessimistic_locks);
        }
        if outcome.is_err() || requests.is_empty() {
            _ = done.send(outcome);
            return;
        }
        match self.propose_writes(requests, if is_one_phase { FLAG_ONE_PHASE } else { 0 }) {
            Ok(proposal) => (proposal.memory_locks, proposal.done) = (memory_locks, Some(done)),
            Err(refusal) => _ = done.send(Err(refusal)),
        }
    }

    fn run_admin(&mut self, shared: &mut Shared, admin: Admin) {
        if self.merging.is_some() && !matches!(admin, Admin::RollbackMerge(_)) {
            return;
        }
        // Locks in memory would not survive these two, so they go through the log first.
        if matches!(admin, Admin::TransferLeader(_) | Admin::PrepareMerge(_))
            && !self.pessimistic_locks.is_empty()
        {
            let locks = self.pessimistic_locks.iter().take(LOCKS_PER_ENTRY_MAX);
            let puts = locks.map(|(key, lock)| Cf::Lock.put(key.to_vec(), lock.to_vec())).collect();
            if self.propose_writes(puts, 0).is_ok() {
                self.queue.push_front(Job::Admin(self.epoch(), admin));
            }
            return;
        }
        if let Some(request) = self.admin_request(shared, admin) {
            // TiKV announces the commit of an admin command at once, but not that of a write.
            self.raft.skip_bcast_commit(false);
            if let Err(refusal) =
                self.propose(RaftCmdRequest { admin_request: Some(request), ..self.command(0) })
            {
                tracing::warn!(region = self.region.id, ?refusal, "an admin command was not proposed");
            }
        }
    }

    /// The entry that carries out a job, if it needs one and is valid.
    fn admin_request(&mut self, shared: &mut Shared, admin: Admin) -> Option<AdminRequest> {
        let mut request = AdminRequest::default();
        let kind = match admin {
            Admin::Split(keys) => {
                let part = |split_key| {
                    let pdpb::SplitId { new_region_id, new_peer_ids } = shared.pd.split_id(&self.region);
                    SplitRequest { split_key, new_region_id, new_peer_ids, right_derive: false }
                };
                let splits =
                    BatchSplitRequest { requests: keys.into_iter().map(part).collect(), right_derive: true };
                region::split(&self.region, request.splits.insert(splits)).ok()?;
                AdminCmdType::BatchSplit
            }
            Admin::ChangePeers(changes) => {
                region::change_peers(&self.region, &changes).ok()?;
                request.change_peer_v2 = Some(ChangePeerV2Request { changes });
                AdminCmdType::ChangePeerV2
            }
            Admin::TransferLeader(to) => {
                self.wake();
                self.raft.transfer_leader(to.id);
                return None;
            }
            Admin::CompactLog(compact_index) => {
                let compact_term = self.raft.store().get(compact_index)?.term;
                request.compact_log = Some(CompactLogRequest { compact_index, compact_term });
                AdminCmdType::CompactLog
            }
            Admin::PrepareMerge(target) => {
                request.prepare_merge = Some(self.prepare_merge(target)?);
                AdminCmdType::PrepareMerge
            }
            Admin::CommitMerge(commit) => {
                request.commit_merge = Some(commit);
                AdminCmdType::CommitMerge
            }
            Admin::RollbackMerge(commit) => {
                request.rollback_merge = Some(RollbackMergeRequest { commit });
                AdminCmdType::RollbackMerge
            }
        };
        Some(AdminRequest { cmd_type: kind.into(), ..request })
    }

    fn command(&self, flags: u64) -> RaftCmdRequest {
        let (peer, region_epoch) = (Some(self.meta), self.region.region_epoch);
        let header =
            RaftRequestHeader { region_id: self.region.id, peer, region_epoch, flags, ..Default::default() };
        RaftCmdRequest { header: Some(header), ..RaftCmdRequest::default() }
    }

    fn propose_writes(&mut self, requests: Vec<Request>, flags: u64) -> txn::Result<&mut Proposal> {
        self.raft.skip_bcast_commit(true);
        self.propose(RaftCmdRequest { requests, ..self.command(flags) })
    }

    fn propose(&mut self, mut command: RaftCmdRequest) -> txn::Result<&mut Proposal> {
        let admin = command.admin_request.as_ref();
        if let Some(header) = &mut command.header
            && admin.is_some_and(|admin| admin.compact_log.is_some())
        {
            // TiKV leaves it out here, and a learner must cope.
            header.region_epoch = None;
        }
        let data = command.encode_to_vec();
        if data.len() > ENTRY_BYTES_MAX {
            let too_large =
                errorpb::RaftEntryTooLarge { region_id: self.region.id, entry_size: data.len() as u64 };
            let message = format!("a Raft entry may have at most {ENTRY_BYTES_MAX} bytes");
            return Err(errorpb::Error {
                message,
                raft_entry_too_large: Some(too_large),
                ..Default::default()
            }
            .into());
        }
        let proposed = match admin.and_then(|admin| admin.change_peer_v2.as_ref()) {
            Some(request) => self.raft.propose_conf_change(Vec::new(), conf_change(request, data.into())),
            None => self.raft.propose(Vec::new(), data),
        };
        proposed.map_err(|_| Refusal::from(self.not_leader()))?;
        self.wake();
        let (index, term) = (self.last_index(), self.raft.raft.term);
        Ok(self.in_flight.insert(Proposal { index, term, memory_locks: Map::default(), done: None }))
    }

    /// Answers the proposal in flight, if the entry just applied is it or took its place.
    pub fn finish_proposal(&mut self, index: u64, term: u64) {
        let Some(proposal) =
            self.in_flight.take_if(|proposal| proposal.index <= index || proposal.term < term)
        else {
            return;
        };
        let stale_command = Some(errorpb::StaleCommand {});
        let stale =
            || errorpb::Error { message: "stale command".into(), stale_command, ..Default::default() };
        if let Some(done) = proposal.done {
            _ = done.send(if proposal.term == term { Ok(()) } else { Err(stale().into()) });
        }
    }
}

/// Raft's form of a change that [`region::change_peers`] has accepted.
pub fn conf_change(request: &ChangePeerV2Request, context: Bytes) -> raft::eraftpb::ConfChangeV2 {
    let single = |change: &ChangePeerRequest| eraftpb::ConfChangeSingle {
        change_type: change.change_type().into(),
        node_id: change.peer.unwrap_or_default().id,
    };
    let changes = request.changes.iter().map(single).collect();
    eraftpb::ConfChangeV2 { changes, context, ..Default::default() }
        .try_into()
        .expect("its enums are known values")
}
