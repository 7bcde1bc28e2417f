//! PD and the voters of every region, as one logical leader each.
//!
//! An entry is proposed, reaches the learner or not, and is later committed and applied in one step, unless
//! a new leader overwrites it first. The guards on proposals are TiKV's.

use std::collections::BTreeMap;

use prost::Message as _;
use tideline_codec::mvcc::{Write, WriteKind};
use tideline_codec::{key, region};
use tideline_proto::eraftpb::{ConfChangeType, ConfChangeV2, Entry, EntryType};
use tideline_proto::kvrpcpb::ReadState;
use tideline_proto::metapb::{Peer, PeerRole, Region, RegionEpoch};
use tideline_proto::raft_cmdpb::{
    AdminCmdType, AdminRequest, BatchSplitRequest, ChangePeerRequest, ChangePeerV2Request, CmdType,
    CommitMergeRequest, PrepareMergeRequest, RaftCmdRequest, RaftRequestHeader, Request, SplitRequest,
};
use tideline_safets::Timestamp;

use crate::environment::{Environment, Seen};
use crate::leader::{STORE, put};
use crate::replication::Progress;
use crate::storage::{Key, Row, Storage, TABLES};
use crate::transactions::{Step, Transaction};

/// The index and the term after which a new region's log begins.
pub const LOG_START: u64 = 5;
pub const VOTERS: u64 = 3;
const MAX_REGIONS: usize = 6;
const MAX_COLUMNS: i64 = 5;
/// No merge is proposed while a peer lacks more entries than this.
const MAX_MERGE_LAG: u64 = 10;

#[derive(Clone)]
pub enum Command {
    Nothing,
    Write(Step, Vec<Request>),
    Ingest,
    Compact(u64),
    ChangePeer(ChangePeerRequest),
    Split(BatchSplitRequest),
    PrepareMerge(PrepareMergeRequest),
    CommitMerge(CommitMergeRequest),
    RollbackMerge,
}

impl Command {
    fn request(&self, region_id: u64, epoch: RegionEpoch) -> Option<RaftCmdRequest> {
        let mut request = RaftCmdRequest {
            header: Some(RaftRequestHeader { region_id, region_epoch: Some(epoch), ..Default::default() }),
            ..RaftCmdRequest::default()
        };
        let mut admin = AdminRequest::default();
        let kind = match self.clone() {
            Self::Nothing => return None,
            Self::Write(_, requests) => return Some(RaftCmdRequest { requests, ..request }),
            Self::Ingest => {
                request.requests.push(Request { cmd_type: CmdType::IngestSst.into(), ..Request::default() });
                return Some(request);
            }
            Self::Compact(_) => AdminCmdType::CompactLog,
            Self::ChangePeer(change) => {
                admin.change_peer_v2 = Some(ChangePeerV2Request { changes: vec![change] });
                AdminCmdType::ChangePeerV2
            }
            Self::Split(splits) => {
                admin.splits = Some(splits);
                AdminCmdType::BatchSplit
            }
            Self::PrepareMerge(prepare) => {
                admin.prepare_merge = Some(prepare);
                AdminCmdType::PrepareMerge
            }
            Self::CommitMerge(commit) => {
                admin.commit_merge = Some(commit);
                AdminCmdType::CommitMerge
            }
            Self::RollbackMerge => AdminCmdType::RollbackMerge,
        };
        admin.set_cmd_type(kind);
        Some(RaftCmdRequest { admin_request: Some(admin), ..request })
    }

    fn is_stale(&self, proposed: RegionEpoch, now: RegionEpoch) -> bool {
        match self {
            Self::Nothing | Self::Compact(_) => false,
            Self::Write(..) => proposed.version != now.version,
            Self::ChangePeer(_) => proposed.conf_ver != now.conf_ver,
            Self::Ingest
            | Self::Split(_)
            | Self::PrepareMerge(_)
            | Self::CommitMerge(_)
            | Self::RollbackMerge => proposed != now,
        }
    }
}

#[derive(Clone)]
pub struct Proposal {
    pub entry: Entry,
    command: Command,
    epoch: RegionEpoch,
}

pub struct Group {
    pub region: Region,
    pub term: u64,
    pub leader: Peer,
    /// Every entry after [`LOG_START`]. Those up to `truncated` are no longer sent.
    log: Vec<Proposal>,
    pub truncated: u64,
    pub commit: u64,
    /// The learner's, while it is a member.
    pub progress: Option<Progress>,
    /// The PrepareMerge in force, and its index.
    pub merging: Option<(PrepareMergeRequest, u64)>,
    pub merged_at: u64,
    /// TiKV keeps one for a store. One for a region is the least that a learner may count on.
    pub max_ts: u64,
    /// The index that a read state names: it stands still while the region is idle.
    pub last_write: u64,
    pub read_state: ReadState,
    pub is_asleep: bool,
}

impl Group {
    fn new(region: Region, max_ts: u64) -> Self {
        let mut group = Self {
            term: LOG_START,
            leader: region.peers[0],
            region,
            log: Vec::new(),
            truncated: LOG_START,
            commit: LOG_START,
            progress: None,
            merging: None,
            merged_at: 0,
            max_ts,
            last_write: LOG_START,
            read_state: ReadState::default(),
            is_asleep: false,
        };
        group.start_term();
        group
    }

    fn start_term(&mut self) {
        self.term += 1;
        self.progress = self.learner().map(|peer| Progress::new(peer, self.last() + 1));
        self.append(Command::Nothing, self.epoch());
    }

    fn append(&mut self, command: Command, epoch: RegionEpoch) {
        let mut entry = Entry { index: self.last() + 1, term: self.term, ..Entry::default() };
        let request = command.request(self.region.id, epoch);
        entry.data = request.map(|request| request.encode_to_vec()).unwrap_or_default().into();
        if matches!(command, Command::ChangePeer(_)) {
            entry.set_entry_type(EntryType::EntryConfChangeV2);
            entry.data = ConfChangeV2 { context: entry.data, ..Default::default() }.encode_to_vec().into();
        }
        self.log.push(Proposal { entry, command, epoch });
        self.is_asleep = false;
    }

    pub fn epoch(&self) -> RegionEpoch {
        self.region.region_epoch.unwrap()
    }

    pub fn learner(&self) -> Option<Peer> {
        self.region.peers.iter().find(|peer| peer.store_id == STORE).copied()
    }

    pub fn last(&self) -> u64 {
        LOG_START + self.log.len() as u64
    }

    pub fn after(&self, index: u64) -> &[Proposal] {
        &self.log[(index - LOG_START) as usize..]
    }

    pub fn term_at(&self, index: u64) -> u64 {
        if index == LOG_START { LOG_START } else { self.after(index - 1)[0].entry.term }
    }

    /// Whether the leader has committed an entry of its own term.
    pub fn is_established(&self) -> bool {
        self.term_at(self.commit) == self.term
    }

    pub fn takes_proposals(&self) -> bool {
        self.is_established() && self.merging.is_none()
    }

    /// The transactions' commands that are proposed and not yet applied.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.after(self.commit).iter().filter_map(|proposal| match &proposal.command {
            Command::Write(step, _) => Some(step),
            _ => None,
        })
    }

    /// The first entry that the learner may lack, if it is close enough for this region to be merged away.
    fn merge_start(&self) -> Option<u64> {
        let (matched, committed) = match &self.progress {
            Some(progress) => progress.position()?,
            None => (self.commit, self.commit),
        };
        let is_close = matched >= self.truncated && self.last() - matched <= MAX_MERGE_LAG;
        let is_plain = |later: &Proposal| matches!(later.command, Command::Nothing | Command::Write(..));
        (is_close && self.after(committed.clamp(LOG_START, self.commit)).iter().all(is_plain))
            .then_some(matched + 1)
    }
}

#[derive(Default)]
pub struct Cluster {
    pub groups: BTreeMap<u64, Group>,
    /// Each region that was merged away, and its target as it was before.
    pub merged: BTreeMap<u64, (Region, Region)>,
    pub storage: Storage,
    pub transactions: BTreeMap<u64, Transaction>,
    /// The commit of each transaction that has one.
    pub fates: BTreeMap<u64, Timestamp>,
    /// Of every table.
    pub columns: i64,
    pub gc_safe_point: u64,
    pub last_timestamp: u64,
    last_id: u64,
}

impl Cluster {
    /// One region with all keys, and no learner yet.
    pub fn new() -> Self {
        let region = Region {
            id: 1,
            region_epoch: Some(RegionEpoch { conf_ver: 1, version: 1 }),
            peers: (1..=VOTERS)
                .map(|store_id| Peer { id: 1 + store_id, store_id, ..Peer::default() })
                .collect(),
            ..Region::default()
        };
        let groups = BTreeMap::from([(region.id, Group::new(region, 0))]);
        Self { groups, columns: 2, last_timestamp: 1, last_id: 1 + VOTERS, ..Self::default() }
    }

    /// Timestamps are dense, so that a read often falls exactly on a commit or a bound.
    pub fn timestamp(&mut self) -> u64 {
        self.last_timestamp += 1;
        self.last_timestamp
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn group(&mut self, id: u64) -> &mut Group {
        self.groups.get_mut(&id).unwrap()
    }

    pub fn group_of(&self, encoded: &[u8]) -> &Group {
        self.groups.values().find(|group| region::contains(&group.region, encoded)).unwrap()
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.groups.values().flat_map(Group::steps)
    }

    /// A region that takes proposals and passes `filter`.
    pub fn any_region(&self, env: &mut Environment, filter: impl Fn(&Group) -> bool) -> Option<u64> {
        let groups = self.groups.values().filter(|group| group.takes_proposals() && filter(group));
        env.pick(groups.map(|group| group.region.id))
    }

    pub fn propose(&mut self, id: u64, command: Command) {
        let group = self.group(id);
        group.append(command, group.epoch());
    }

    pub fn change_leader(&mut self, env: &mut Environment) {
        let max_ts = self.timestamp();
        let is_unsettled = |group: &Group| group.commit < group.last();
        let id = self.any_region(env, is_unsettled).or(env.pick(self.groups.keys().copied()));
        let group = self.group(id.unwrap());
        let kept = env.within(group.commit..group.last() + 1);
        env.saw(Seen::LeaderChange);
        let sent = group.progress.as_ref().and_then(Progress::position);
        env.saw_if(sent.is_some_and(|(matched, _)| matched > kept), Seen::EntryOverwritten);
        group.log.truncate((kept - LOG_START) as usize);
        (group.leader, group.max_ts) = (group.region.peers[env.within(0..VOTERS) as usize], max_ts);
        group.start_term();
    }

    /// Adds a learner to the region, or removes the one that it has.
    pub fn toggle_learner(&mut self, id: u64) {
        let new =
            Peer { id: self.new_id(), store_id: STORE, role: PeerRole::Learner.into(), is_witness: false };
        let (kind, peer) = match self.groups[&id].learner() {
            Some(old) => (ConfChangeType::RemoveNode, old),
            None => (ConfChangeType::AddLearnerNode, new),
        };
        self.propose(
            id,
            Command::ChangePeer(ChangePeerRequest { change_type: kind.into(), peer: Some(peer) }),
        );
    }

    pub fn split(&mut self, id: u64, env: &mut Environment) {
        let region = self.groups[&id].region.clone();
        let prefixes = TABLES.map(|table| key::encode(&key::table_prefix(table)));
        let mut bounds = Vec::from_iter(Key::all().map(Key::encoded).chain(prefixes));
        bounds.retain(|bound| region::contains(&region, bound) && *bound != region.start_key);
        let mut keys = Vec::from_iter((0..env.within(1..3)).filter_map(|_| env.pick(&bounds).cloned()));
        keys.sort();
        keys.dedup();
        if keys.is_empty() || self.groups.len() >= MAX_REGIONS {
            return;
        }
        let right_derive = env.chance(0.7);
        let request = |key: Vec<u8>| SplitRequest {
            split_key: key.into(),
            new_region_id: self.new_id(),
            new_peer_ids: region.peers.iter().map(|_| self.new_id()).collect(),
            right_derive,
        };
        let requests = keys.into_iter().map(request).collect();
        self.propose(id, Command::Split(BatchSplitRequest { requests, right_derive }));
    }

    pub fn prepare_merge(&mut self, env: &mut Environment) {
        let Some(id) = self.any_region(env, |group| group.merge_start().is_some()) else { return };
        let source = &self.groups[&id];
        let fits = |target: &Group| {
            region::merged(&target.region, &source.region).is_ok()
                && target.learner().is_some() == source.learner().is_some()
        };
        let Some(target) = self.any_region(env, fits) else { return };
        let (min_index, region) = (source.merge_start().unwrap(), self.groups[&target].region.clone());
        self.propose(id, Command::PrepareMerge(PrepareMergeRequest { min_index, target: Some(region) }));
        // A target that changes first is what makes a merge roll back.
        if env.chance(0.15) {
            self.split(target, env);
        }
    }

    /// Proposes the commit of each prepared merge, or its rollback if its target has changed.
    pub fn conclude_merges(&mut self) {
        let merging = self.groups.iter().filter_map(|(id, group)| Some((*id, group.merging.clone()?)));
        for (id, (prepare, commit)) in Vec::from_iter(merging) {
            let (source, expected) = (&self.groups[&id], prepare.target.unwrap());
            match self.groups.get(&expected.id).filter(|target| target.region == expected) {
                Some(target) if target.takes_proposals() => {
                    let carried = source.after(prepare.min_index - 1).iter().map(|later| later.entry.clone());
                    let entries = carried.take_while(|entry| entry.index <= commit).collect();
                    let request = CommitMergeRequest { source: Some(source.region.clone()), commit, entries };
                    self.propose(expected.id, Command::CommitMerge(request));
                }
                Some(_) => {}
                None => self.propose(id, Command::RollbackMerge),
            }
        }
    }

    pub fn compact_log(&mut self, id: u64) {
        self.propose(id, Command::Compact(self.groups[&id].commit));
    }

    pub fn add_column(&mut self, env: &mut Environment) {
        env.saw_if(self.columns < MAX_COLUMNS, Seen::ColumnAdded);
        self.columns = MAX_COLUMNS.min(self.columns + 1);
    }

    pub fn collect_garbage(&mut self, env: &mut Environment) {
        let limit = self.transactions.keys().next().map_or(self.last_timestamp, |start_ts| start_ts - 1);
        self.gc_safe_point = env.within(self.gc_safe_point..limit + 1);
        self.storage.collect(self.gc_safe_point);
        env.saw(Seen::Gc);
    }

    /// Commits and applies the next entry of a region.
    pub fn commit(&mut self, id: u64, env: &mut Environment) {
        let group = self.group(id);
        let Proposal { entry, command, epoch } = group.after(group.commit)[0].clone();
        group.commit = entry.index;
        // Only an entry of the leader's own term is committed by counting, and those before it with it.
        if entry.term < group.term {
            self.apply(id, command, epoch, env);
            return self.commit(id, env);
        }
        self.apply(id, command, epoch, env);
    }

    fn apply(&mut self, id: u64, command: Command, epoch: RegionEpoch, env: &mut Environment) {
        let group = self.groups.get_mut(&id).unwrap();
        env.trace(format_args!("r{id} applies entry {}", group.commit));
        if command.is_stale(epoch, group.epoch()) {
            return env.saw(Seen::StaleEpoch);
        }
        if !matches!(command, Command::Nothing | Command::Compact(_) | Command::ChangePeer(_)) {
            group.last_write = group.commit;
        }
        match command {
            Command::Nothing => {}
            Command::Write(step, requests) => {
                self.storage.apply(&requests);
                self.apply_step(&step, env);
            }
            Command::Ingest => self.ingest(id, env),
            Command::Compact(_) if group.merging.is_some() => {}
            Command::Compact(index) => {
                group.truncated = index;
                env.saw(Seen::LogCompaction);
            }
            Command::ChangePeer(change) => {
                group.region = region::change_peers(&group.region, &[change]).unwrap();
                if env.chance(0.5) {
                    group.heartbeat(env);
                }
                group.progress = group.learner().map(|peer| Progress::new(peer, group.last()));
                env.saw(if group.progress.is_some() { Seen::PeerAdded } else { Seen::PeerRemoved });
            }
            Command::Split(request) => self.apply_split(id, &request, env),
            Command::PrepareMerge(prepare) => {
                let RegionEpoch { conf_ver, version } = epoch;
                group.region.region_epoch =
                    Some(RegionEpoch { conf_ver: conf_ver + 1, version: version + 1 });
                env.trace(format_args!(
                    "r{id} prepares to merge into r{}",
                    prepare.target.as_ref().unwrap().id
                ));
                group.merging = Some((prepare, group.commit));
            }
            Command::CommitMerge(request) => self.apply_merge(id, request.source.unwrap().id, env),
            Command::RollbackMerge => {
                group.region.region_epoch = Some(RegionEpoch { version: epoch.version + 1, ..epoch });
                group.merging = None;
                env.saw(Seen::MergeRollback);
            }
        }
    }

    fn apply_split(&mut self, id: u64, request: &BatchSplitRequest, env: &mut Environment) {
        let Group { region, max_ts, .. } = &self.groups[&id];
        env.saw(Seen::Split);
        env.saw_if(self.storage.oldest_lock(region).is_some(), Seen::SplitUnderLock);
        let max_ts = *max_ts;
        for part in region::split(region, request).unwrap() {
            let keys = Key::all().filter(|key| key.is_in(&part));
            env.trace(format_args!("r{} starts at {:?}", part.id, keys.min()));
            match self.groups.get_mut(&part.id) {
                Some(parent) => parent.region = part,
                None => drop(self.groups.insert(part.id, Group::new(part, max_ts))),
            }
        }
    }

    fn apply_merge(&mut self, id: u64, source: u64, env: &mut Environment) {
        let (source, max_ts) = (self.groups.remove(&source).unwrap(), self.timestamp());
        env.saw(Seen::Merge);
        env.saw_if(self.storage.oldest_lock(&source.region).is_some(), Seen::MergeUnderLock);
        let position = source.progress.as_ref().and_then(Progress::position);
        env.saw_if(position.is_some_and(|(matched, _)| matched < source.commit), Seen::MergeCarriesEntries);
        let target = self.group(id);
        let merged = region::merged(&target.region, &source.region).unwrap();
        let before = std::mem::replace(&mut target.region, merged);
        (target.max_ts, target.merged_at) = (max_ts, target.commit);
        target.read_state.safe_ts = target.read_state.safe_ts.min(source.read_state.safe_ts);
        self.merged.insert(source.region.id, (source.region, before));
    }

    /// Rows that the log does not carry. They are newer than any read so far, or no read could be right.
    fn ingest(&mut self, id: u64, env: &mut Environment) {
        env.saw(Seen::Ingest);
        let (_, commit_ts) = (self.timestamp(), self.timestamp());
        let (region, row) = (self.groups[&id].region.clone(), Row { value: -1, columns: self.columns });
        for key in Key::all().filter(|key| key.is_in(&region)) {
            if self.storage.lock(key).is_none() && !self.is_latched(key) && env.chance(0.5) {
                let record = Write::new(WriteKind::Put, commit_ts, Some(&row.encode(key.table))).encode();
                self.storage.apply(&[put("write", (key.at(commit_ts), record))]);
                self.storage.record(key, commit_ts, Some(row));
            }
        }
    }
}
