//! Percolator's clients and TiKV's scheduler: transactions that advance one Raft command at a time.
//!
//! A transaction has one command under way at most, which latches its keys. Anything may come between two
//! of its commands, and a command may be overwritten or fail at apply, to be made afresh.

use tideline_cluster::{Blocker, Fate};
use tideline_codec::mvcc::{Lock, LockKind, PROTECTED_ROLLBACK, Write, WriteKind};
use tideline_proto::raft_cmdpb::{CmdType, DeleteRequest, Request};
use tideline_safets::Timestamp;

use crate::cluster::{Cluster, Command};
use crate::environment::{Environment, Seen};
use crate::leader::put;
use crate::storage::{Key, Row};

const MAX_OPEN: usize = 5;
const TTL_MS: u64 = 3000;

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    /// Some clients leave `min_commit_ts` at zero, and then no reader can push them.
    TwoPhase {
        is_pushable: bool,
    },
    Async,
    /// Falls back to async commit when its keys are in several regions.
    OnePhase,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Untouched,
    Reserved,
    Prewritten,
    Finished,
}

#[derive(Clone, Copy)]
struct Mutation {
    key: Key,
    row: Option<Row>,
    /// Its row goes to the default CF. The learner never looks at the length that made TiKV put it there.
    is_long: bool,
    stage: Stage,
}

pub struct Transaction {
    protocol: Protocol,
    is_pessimistic: bool,
    /// The first is the primary.
    mutations: Vec<Mutation>,
    min_commit_ts: u64,
    /// Fetched from PD, and not yet sent.
    commit_ts: Option<u64>,
    fate: Option<Fate>,
    /// Its client is gone, so it moves only when someone runs into it.
    pub is_abandoned: bool,
}

/// What one command does to its transaction, if it is applied.
#[derive(Clone)]
pub struct Step {
    pub start_ts: u64,
    pub keys: Vec<Key>,
    /// Until it is applied, its keys are locked in the leader's memory.
    pub locks_memory: bool,
    stage: Stage,
    min_commit_ts: u64,
    commit_ts: Option<u64>,
}

fn delete(cf: &str, key: Vec<u8>) -> Request {
    let delete = DeleteRequest { cf: cf.into(), key: key.into() };
    Request { cmd_type: CmdType::Delete.into(), delete: Some(delete), ..Request::default() }
}

impl Mutation {
    fn value(&self, is_long: bool) -> Option<Vec<u8>> {
        self.row.filter(|_| self.is_long == is_long).map(|row| row.encode(self.key.table))
    }

    fn long_value(&self, start_ts: u64) -> Option<Request> {
        self.value(true).map(|value| put("", (self.key.at(start_ts), value)))
    }

    fn lock(&self, stage: Stage, primary: Key, start_ts: u64, min_commit_ts: u64) -> Request {
        let (kind, short_value) = match (stage, self.row) {
            (Stage::Reserved, _) => (LockKind::Pessimistic, None),
            (_, Some(_)) => (LockKind::Put, self.value(false)),
            (_, None) => (LockKind::Delete, None),
        };
        let (primary, short_value) = (primary.raw(), short_value.as_deref());
        let lock = Lock { short_value, min_commit_ts, ..Lock::new(kind, &primary, start_ts, TTL_MS) };
        put("lock", (self.key.encoded(), lock.encode()))
    }

    fn commit(&self, start_ts: u64, commit_ts: u64) -> [Request; 2] {
        let kind = if self.row.is_some() { WriteKind::Put } else { WriteKind::Delete };
        let record = Write::new(kind, start_ts, self.value(false).as_deref()).encode();
        [put("write", (self.key.at(commit_ts), record)), delete("lock", self.key.encoded())]
    }
}

impl Cluster {
    pub fn begin(&mut self, env: &mut Environment) {
        if self.transactions.len() >= MAX_OPEN {
            let Some(stuck) = env.pick(self.transactions.values_mut()) else { return };
            return stuck.is_abandoned = false;
        }
        let start_ts = self.timestamp();
        let mut mutations: Vec<Mutation> = Vec::new();
        for _ in 0..env.within(1..5) {
            let key = Key::any(env);
            let row = env.chance(0.75).then_some(Row { value: start_ts as i64, columns: self.columns });
            if mutations.iter().all(|other| other.key != key) {
                mutations.push(Mutation { key, row, is_long: env.chance(0.3), stage: Stage::Untouched });
            }
        }
        let two_phase = Protocol::TwoPhase { is_pushable: env.chance(0.7) };
        let transaction = Transaction {
            protocol: env.pick([two_phase, two_phase, Protocol::Async, Protocol::OnePhase]).unwrap(),
            is_pessimistic: env.chance(0.3),
            mutations,
            min_commit_ts: 0,
            commit_ts: None,
            fate: None,
            is_abandoned: false,
        };
        self.transactions.insert(start_ts, transaction);
    }

    /// Has the client of some transaction take its next step.
    pub fn advance(&mut self, env: &mut Environment) {
        let live = self.transactions.iter().filter(|(_, open)| !open.is_abandoned);
        let idle = live.map(|(start_ts, _)| *start_ts).filter(|start_ts| !self.is_busy(*start_ts));
        let Some(start_ts) = env.pick(idle) else { return };
        let transaction = self.transaction(start_ts);
        transaction.is_abandoned = env.fault(0.03);
        let mutations = transaction.mutations.clone();
        let before = |stage| mutations.iter().filter(move |mutation| mutation.stage < stage);
        if transaction.fate.is_some() {
            match env.pick(before(Stage::Finished).filter(|mutation| mutation.stage > Stage::Untouched)) {
                Some(mutation) => self.finish(start_ts, &mutation.key.encoded()),
                None => drop(self.transactions.remove(&start_ts)),
            }
        } else if env.chance(0.03) {
            self.roll_back(start_ts, env);
        } else if let Some(mutation) = env.pick(before(Stage::Prewritten)) {
            self.prewrite(start_ts, mutation.key, env);
        } else {
            self.commit_primary(start_ts);
        }
    }

    fn transaction(&mut self, start_ts: u64) -> &mut Transaction {
        self.transactions.get_mut(&start_ts).unwrap()
    }

    fn is_busy(&self, start_ts: u64) -> bool {
        self.steps().any(|step| step.start_ts == start_ts)
    }

    fn roll_back(&mut self, start_ts: u64, env: &mut Environment) {
        self.transaction(start_ts).fate = Some(Fate::RolledBack);
        env.saw(Seen::Rollback);
    }

    /// The transaction's mutations at `stages` in the region of `encoded`, if they can be latched now.
    fn latch(&self, start_ts: u64, encoded: &[u8], stages: &[Stage]) -> Option<(u64, Vec<Mutation>)> {
        let group = self.group_of(encoded);
        let mut here = self.transactions[&start_ts].mutations.clone();
        here.retain(|mutation| stages.contains(&mutation.stage) && mutation.key.is_in(&group.region));
        let is_free = here.iter().all(|mutation| !self.is_latched(mutation.key));
        (group.takes_proposals() && is_free && !here.is_empty()).then_some((group.region.id, here))
    }

    pub fn is_latched(&self, key: Key) -> bool {
        self.steps().any(|step| step.keys.contains(&key))
    }

    fn prewrite(&mut self, start_ts: u64, key: Key, env: &mut Environment) {
        let stages = [Stage::Untouched, Stage::Reserved];
        let Some((id, here)) = self.latch(start_ts, &key.encoded(), &stages) else { return };
        let Transaction { protocol, is_pessimistic, ref mutations, .. } = self.transactions[&start_ts];
        let (primary, is_whole) = (mutations[0].key, here.len() == mutations.len());
        let for_update_ts = if is_pessimistic { self.timestamp() } else { start_ts };
        let conflicts = |mutation: &Mutation| {
            self.storage.lock(mutation.key).is_some_and(|lock| lock.start_ts != start_ts)
                || self.storage.last_commit_ts(mutation.key) > for_update_ts
        };
        if here.iter().any(conflicts) {
            return self.roll_back(start_ts, env);
        }
        let mut step = Step::new(start_ts, &here, Stage::Prewritten);
        // Otherwise its pessimistic locks stay in the leader's memory, and the log never sees them.
        if is_pessimistic && here.iter().all(|mutation| mutation.stage == Stage::Untouched) && env.chance(0.5)
        {
            env.saw(Seen::PessimisticLock);
            step.stage = Stage::Reserved;
        } else if let Protocol::TwoPhase { is_pushable } = protocol {
            step.min_commit_ts = if is_pushable { for_update_ts + 1 } else { 0 };
        } else {
            (step.min_commit_ts, step.locks_memory) = (self.groups[&id].max_ts.max(for_update_ts) + 1, true);
            if protocol == Protocol::OnePhase && is_whole {
                (step.stage, step.commit_ts) = (Stage::Finished, Some(step.min_commit_ts));
            }
        }
        let long_values = here.iter().filter(|_| step.stage != Stage::Reserved);
        let mut requests = Vec::from_iter(long_values.filter_map(|mutation| mutation.long_value(start_ts)));
        env.saw_if(!requests.is_empty(), Seen::LongValue);
        for mutation in &here {
            match step.commit_ts {
                Some(commit_ts) => requests.extend(mutation.commit(start_ts, commit_ts)),
                None => requests.push(mutation.lock(step.stage, primary, start_ts, step.min_commit_ts)),
            }
        }
        self.propose(id, Command::Write(step, requests));
    }

    fn commit_primary(&mut self, start_ts: u64) {
        let transaction = self.transaction(start_ts);
        let (primary, min_commit_ts) = (transaction.mutations[0], transaction.min_commit_ts);
        let Some(commit_ts) = transaction.commit_ts.take().filter(|ts| *ts >= min_commit_ts) else {
            return self.transaction(start_ts).commit_ts = Some(self.timestamp());
        };
        let Some((id, _)) = self.latch(start_ts, &primary.key.encoded(), &[Stage::Prewritten]) else {
            return;
        };
        let step = Step { commit_ts: Some(commit_ts), ..Step::new(start_ts, &[primary], Stage::Finished) };
        self.propose(id, Command::Write(step, primary.commit(start_ts, commit_ts).into()));
    }

    /// Commits or rolls back the locks in one region of a transaction whose fate is sealed.
    fn finish(&mut self, start_ts: u64, encoded: &[u8]) {
        let Some((id, here)) = self.latch(start_ts, encoded, &[Stage::Reserved, Stage::Prewritten]) else {
            return;
        };
        let requests = here.iter().flat_map(|mutation| match self.transactions[&start_ts].fate {
            Some(Fate::Committed(commit_ts)) => mutation.commit(start_ts, commit_ts.0).into(),
            _ => self.rollback_of(mutation.key, start_ts),
        });
        self.propose(id, Command::Write(Step::new(start_ts, &here, Stage::Finished), requests.collect()));
    }

    fn rollback_of(&self, key: Key, start_ts: u64) -> Vec<Request> {
        let record = match self.storage.write(key, start_ts) {
            Some(commit) => {
                let gc_fence = Some(self.storage.next_commit_ts(key, start_ts).unwrap_or(0));
                Write { overlapped_rollback: true, gc_fence, ..commit }
            }
            None => Write::new(WriteKind::Rollback, start_ts, Some(PROTECTED_ROLLBACK)),
        };
        let record = put("write", (key.at(start_ts), record.encode()));
        vec![delete("", key.at(start_ts)), record, delete("lock", key.encoded())]
    }

    pub fn apply_step(&mut self, step: &Step, env: &mut Environment) {
        let transaction = self.transactions.get_mut(&step.start_ts).unwrap();
        let touched = transaction.mutations.iter_mut().filter(|mutation| step.keys.contains(&mutation.key));
        touched.for_each(|mutation| mutation.stage = step.stage);
        transaction.min_commit_ts = transaction.min_commit_ts.max(step.min_commit_ts);
        let is_prewritten = transaction.mutations.iter().all(|mutation| mutation.stage == Stage::Prewritten);
        let (commit_ts, seen) = match (step.commit_ts, step.locks_memory) {
            (Some(commit_ts), false) => (commit_ts, Seen::TwoPhaseCommit),
            (Some(commit_ts), true) => (commit_ts, Seen::OnePhaseCommit),
            (None, true) if is_prewritten => (transaction.min_commit_ts, Seen::AsyncCommit),
            (None, _) => return,
        };
        env.saw(seen);
        transaction.fate = Some(Fate::Committed(Timestamp(commit_ts)));
        self.fates.insert(step.start_ts, Timestamp(commit_ts));
        for Mutation { key, row, .. } in &transaction.mutations {
            env.trace(format_args!("transaction {} commits {key:?} at {commit_ts}", step.start_ts));
            self.storage.record(*key, commit_ts, *row);
        }
    }

    /// What a reader that meets a lock does to the cluster, and the fate that it is told.
    pub fn resolve(&mut self, blocker: &Blocker, read_ts: u64, env: &mut Environment) -> Fate {
        let start_ts = blocker.start_ts.0;
        assert!(read_ts <= self.last_timestamp, "a lock is pushed past a timestamp that PD never issued");
        let Some(transaction) = self.transactions.get(&start_ts) else {
            return self
                .fates
                .get(&start_ts)
                .map_or(Fate::RolledBack, |commit_ts| Fate::Committed(*commit_ts));
        };
        let Transaction { protocol, fate, is_abandoned, min_commit_ts, .. } = *transaction;
        let primary = transaction.mutations[0];
        assert_eq!(blocker.primary, primary.key.raw(), "transaction {start_ts} has another primary");
        let open = Fate::Open { min_commit_ts: Timestamp(min_commit_ts) };
        let is_pushable = protocol == Protocol::TwoPhase { is_pushable: true } && min_commit_ts <= read_ts;
        match fate {
            _ if self.is_busy(start_ts) => {}
            Some(Fate::Committed(commit_ts)) if commit_ts.0 > read_ts => {}
            Some(_) => self.finish(start_ts, &tideline_codec::key::encode(&blocker.key)),
            None if is_abandoned && env.chance(0.3) => self.roll_back(start_ts, env),
            None if is_pushable && primary.stage == Stage::Prewritten => {
                self.push(start_ts, primary, read_ts, env)
            }
            None => {}
        }
        fate.unwrap_or(open)
    }

    /// Only the primary's lock is put again.
    fn push(&mut self, start_ts: u64, primary: Mutation, read_ts: u64, env: &mut Environment) {
        let Some((id, _)) = self.latch(start_ts, &primary.key.encoded(), &[Stage::Prewritten]) else {
            return;
        };
        env.saw(Seen::Push);
        let step = Step { min_commit_ts: read_ts + 1, ..Step::new(start_ts, &[primary], Stage::Prewritten) };
        let lock = primary.lock(step.stage, primary.key, start_ts, step.min_commit_ts);
        self.propose(id, Command::Write(step, vec![lock]));
    }
}

impl Step {
    fn new(start_ts: u64, mutations: &[Mutation], stage: Stage) -> Self {
        let keys = mutations.iter().map(|mutation| mutation.key).collect();
        Self { start_ts, keys, locks_memory: false, stage, min_commit_ts: 0, commit_ts: None }
    }

    /// Whether it holds a lock in memory that a read at `read_ts` must not pass.
    pub fn blocks(&self, read_ts: u64) -> bool {
        self.locks_memory && self.min_commit_ts <= read_ts
    }
}
