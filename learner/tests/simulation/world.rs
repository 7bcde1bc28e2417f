//! One run, in three acts, and what must hold in it.
//!
//! 1. **Storm.** Anything happens. An entry that the learner acknowledges is on its disks by then, and stays
//!    there. Nothing that it sends could harm TiKV.
//! 2. **Calm.** Faults stop, and a fresh read of each table must succeed.
//! 3. **Departure.** PD removes every peer, and the learner must be left with no region, log or file.
//!
//! At the end all transactions finish, and every answer must equal the history at its timestamp. So an
//! answer is also wrong if something committed beneath it later.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::time::Duration;

use tideline_learner::CopyLimit;
use tideline_learner::machine::PeerId;
use tideline_proto::eraftpb::MessageType;
use tideline_proto::raft_serverpb::RaftMessage;

use crate::cluster::{Cluster, Command, Group, LOG_START};
use crate::disks::Hardware;
use crate::environment::{Environment, Outcome, Packet, Seen};
use crate::host::{Answer, Process, Query};
use crate::storage::{HANDLES, Key, TABLES};

const STORM_TURNS: usize = 900;
/// For a storm that is run once for each of its writes.
const SHORT_STORM_TURNS: usize = 150;
/// The learner takes two minutes to doubt a silent peer, and one more to checkpoint its removal.
const RECOVERY: Duration = Duration::from_secs(200);
const STORM_HEARTBEAT: Duration = Duration::from_millis(150);
const CALM_HEARTBEAT: Duration = Duration::from_secs(1);

type Action = fn(&mut World);

/// What can happen in a turn of the storm, by weight.
const ACTIONS: [(u64, Action); 22] = [
    (110, |world| world.cluster.begin(&mut world.env)),
    (500, |world| world.cluster.advance(&mut world.env)),
    (100, World::read),
    (12, |world| world.cluster.check_leader(&mut world.env)),
    (8, |world| world.cluster.change_leader(&mut world.env)),
    (10, |world| world.in_any_region(Cluster::split)),
    (20, |world| world.cluster.prepare_merge(&mut world.env)),
    (40, |world| world.cluster.conclude_merges()),
    (10, |world| world.in_any_region(|cluster, id, _| cluster.compact_log(id))),
    (2, |world| world.in_any_region(|cluster, id, _| cluster.propose(id, Command::Ingest))),
    (2, |world| world.in_any_region(|cluster, id, _| cluster.toggle_learner(id))),
    (40, |world| world.place_learner(true)),
    (3, |world| world.cluster.add_column(&mut world.env)),
    (10, |world| world.cluster.collect_garbage(&mut world.env)),
    (20, |world| world.process.collect(world.cluster.gc_safe_point, &mut world.env)),
    (8, |world| world.process.call(&mut world.env).request_checkpoint()),
    (2, World::crash),
    (2, World::partition),
    (4, |world| world.in_any_region(stall)),
    (3, |world| world.process.call(&mut world.env).set_busy(world.env.chance(0.2))),
    (4, fill_or_free_disk),
    (4, limit_copy),
];

fn fill_or_free_disk(World { env, process, .. }: &mut World) {
    let is_full = env.chance(0.2);
    env.saw_if(is_full, Seen::DiskFull);
    process.call(env).set_disk_full(is_full);
}

fn limit_copy(World { env, process, .. }: &mut World) {
    let limit =
        CopyLimit { is_paused: env.chance(0.15), bytes_per_second: NonZero::new(env.within(0..2) * 5000) };
    env.saw_if(limit != CopyLimit::default(), Seen::CopyHeldBack);
    process.call(env).limit_copy(limit);
}

fn stall(_: &mut Cluster, id: u64, env: &mut Environment) {
    env.saw(Seen::Stall);
    env.stalled = (id, env.soon(3000) + Duration::from_millis(200));
}

struct World {
    env: Environment,
    cluster: Cluster,
    hardware: Hardware,
    process: Process,
    heartbeat: Duration,
    next_heartbeat: Duration,
    /// By region and peer: the index and term of the last entry acknowledged.
    acknowledged: BTreeMap<(u64, PeerId), (u64, u64)>,
    answers: Vec<Answer>,
    /// A process ended before the power cut that was planned for it.
    was_spared: bool,
}

pub fn run(seed: u64) -> Outcome {
    let mut world = World::new(seed);
    world.storm(STORM_TURNS);
    world.calm();
    world.depart();
    world.check_answers();
    world.env.finish()
}

/// A short storm with no fault of chance, and a power cut after `writes` writes. Returns false if the process
/// did not live to make so many.
pub fn run_with_power_cut(seed: u64, writes: u64) -> bool {
    let mut world = World::new(seed);
    world.env.hostility = 0.0;
    world.process.doom(Some(writes));
    world.storm(SHORT_STORM_TURNS);
    world.was_spared |= world.process.doom(None);
    world.calm();
    world.check_answers();
    !world.was_spared
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut env, mut cluster, hardware) = (Environment::new(seed), Cluster::new(), Hardware::default());
        Self {
            process: Process::start(&hardware, &mut cluster, &mut env),
            env,
            cluster,
            hardware,
            heartbeat: STORM_HEARTBEAT,
            next_heartbeat: Duration::ZERO,
            acknowledged: BTreeMap::new(),
            answers: Vec::new(),
            was_spared: false,
        }
    }

    fn storm(&mut self, turns: usize) {
        // Each seed has its own mix, so that some are all merges and others all crashes.
        let mut mix = Vec::new();
        for (weight, action) in ACTIONS {
            let factor = if weight < 40 { self.env.pick([0, 1, 1, 3]).unwrap() } else { 1 };
            mix.extend((0..weight * factor).map(|_| action));
        }
        let commit_chance = self.env.pick([0.3, 0.6, 0.9]).unwrap();
        for _ in 0..turns {
            mix[self.env.within(0..mix.len() as u64) as usize](self);
            self.replicate();
            let until = self.env.soon(50);
            self.pass_time(until);
            self.commit(commit_chance);
        }
    }

    fn calm(&mut self) {
        self.env.trace(format_args!("faults stop"));
        (self.env.hostility, self.env.partitioned_until) = (0.0, self.env.now);
        (self.heartbeat, self.env.stalled.1) = (CALM_HEARTBEAT, self.env.now);
        let machine = self.process.call(&mut self.env);
        machine.set_busy(false);
        machine.set_disk_full(false);
        machine.limit_copy(CopyLimit::default());
        let deadline = self.env.now + RECOVERY;
        for table in TABLES {
            let (handles, read_ts) = (Query::ALL_HANDLES, self.cluster.timestamp());
            let query = Query { table, handles, read_ts, is_fresh: true, must_succeed: true };
            self.process.read(query, deadline, &mut self.env);
        }
        self.run_until(true, |world| {
            world.answers.iter().filter(|answer| answer.query.must_succeed).count() == TABLES.len()
        });
        assert!(self.env.now <= deadline, "a read outlived its deadline");
    }

    fn depart(&mut self) {
        self.env.trace(format_args!("the learner is removed"));
        self.run_until(false, |world| world.process.machine.region_count() == 0);
        assert_eq!(self.process.machine.region_count(), 0, "removed peers are still there");
        // A file that reached across a region with none of its rows goes only with a compaction.
        self.process.collect(self.cluster.gc_safe_point, &mut self.env);
        self.pass_time(self.env.now + Duration::from_secs(5));
        // A file whose removal failed is swept only at the next start.
        self.process.call(&mut self.env).request_checkpoint();
        self.pass_time(self.env.now + Duration::from_secs(5));
        self.crash();
        let is_clean = |world: &Self| world.hardware.contents().is_empty();
        self.run_until(false, is_clean);
        assert!(is_clean(self), "the disks still hold {:?}", self.hardware.contents());
    }

    /// Lets the cluster work without faults, for [`RECOVERY`] at most.
    fn run_until(&mut self, wants_learner: bool, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.env.now + RECOVERY;
        while !is_done(self) && self.env.now <= deadline {
            self.cluster.advance(&mut self.env);
            self.cluster.conclude_merges();
            self.place_learner(wants_learner);
            let is_idle = self.cluster.groups.values().all(|group| group.commit == group.last());
            self.commit(1.0);
            self.replicate();
            self.pass_time(self.env.now + Duration::from_millis(if is_idle { 500 } else { 20 }));
        }
    }

    fn check_answers(&mut self) {
        while !self.cluster.transactions.is_empty() {
            self.cluster.transactions.values_mut().for_each(|open| open.is_abandoned = false);
            self.cluster.advance(&mut self.env);
            self.cluster.conclude_merges();
            self.commit(1.0);
        }
        for Answer { query, columns, rows } in &self.answers {
            let keys = query.handles.clone().map(|handle| Key { table: query.table, handle });
            let expected = keys.filter_map(|key| self.cluster.storage.visible(key, query.read_ts, *columns));
            let [got, expected] = [rows.clone(), expected.collect()].map(serde_json::Value::from);
            assert!(got == expected, "a wrong answer to {query:?}\n     got {got}\nexpected {expected}");
        }
    }

    fn in_any_region(&mut self, act: fn(&mut Cluster, u64, &mut Environment)) {
        if let Some(id) = self.cluster.any_region(&mut self.env, |_| true) {
            act(&mut self.cluster, id, &mut self.env);
        }
    }

    fn place_learner(&mut self, is_wanted: bool) {
        let is_misplaced = |group: &Group| group.learner().is_some() != is_wanted;
        if let Some(id) = self.cluster.any_region(&mut self.env, is_misplaced) {
            self.cluster.toggle_learner(id);
        }
    }

    fn read(&mut self) {
        let env = &mut self.env;
        let (is_fresh, now) = (env.chance(0.65), self.cluster.timestamp());
        let age = if is_fresh { 0 } else { env.pick([8, 40, now]).unwrap().min(now - 1) };
        let first = env.within(0..HANDLES);
        let some_handles = first as i64..env.within(first..HANDLES) as i64 + 1;
        let query = Query {
            table: env.pick(TABLES).unwrap(),
            handles: if env.chance(0.4) { Query::ALL_HANDLES } else { some_handles },
            read_ts: now - env.within(0..age + 1),
            is_fresh,
            must_succeed: false,
        };
        let deadline = env.soon(2000) + Duration::from_millis(100);
        if !is_fresh && env.chance(0.4) {
            self.process.read_bounded(query, now, deadline, env);
        } else {
            self.process.read(query, deadline, env);
        }
    }

    fn partition(&mut self) {
        self.env.saw(Seen::Partition);
        self.env.partitioned_until = self.env.soon(1500) + Duration::from_millis(200);
    }

    fn crash(&mut self) {
        self.env.saw(Seen::Crash);
        self.was_spared |= self.process.doom(None);
        self.process.kill();
        self.hardware.crash(&mut self.env);
        self.process = Process::start(&self.hardware, &mut self.cluster, &mut self.env);
        self.acknowledged.keys().for_each(|(region, peer)| self.check_durable(*region, *peer));
    }

    fn commit(&mut self, chance: f64) {
        for id in Vec::from_iter(self.cluster.groups.keys().copied()) {
            let has_uncommitted = |group: &Group| group.commit < group.last();
            while self.cluster.groups.get(&id).is_some_and(has_uncommitted) && self.env.chance(chance) {
                self.cluster.commit(id, &mut self.env);
            }
        }
    }

    fn replicate(&mut self) {
        self.cluster.groups.values_mut().for_each(|group| group.replicate(false, &mut self.env));
    }

    fn pass_time(&mut self, until: Duration) {
        loop {
            let next = self.env.network.next_at().min(self.process.next_at()).min(self.next_heartbeat);
            self.env.now = next.min(until);
            if next > until {
                return;
            }
            if let Some(packet) = self.env.network.take_due(next) {
                self.deliver(packet);
            } else if next == self.next_heartbeat {
                self.next_heartbeat += self.heartbeat;
                self.cluster.groups.values_mut().for_each(|group| group.tick(&mut self.env));
            } else {
                self.process.step(&mut self.cluster, &mut self.env);
                self.answers.append(&mut self.process.answers);
                std::mem::take(&mut self.process.outbox).into_iter().for_each(|message| self.send(message));
                if self.process.is_dead() {
                    self.crash();
                }
            }
        }
    }

    fn deliver(&mut self, packet: Packet) {
        let env = &mut self.env;
        env.trace(format_args!("{packet}"));
        match packet {
            Packet::ToLearner(message) => self.process.call(env).receive(message).expect("it is well formed"),
            Packet::Snapshot(message, stream) => self.process.receive_snapshot(message, &stream, env),
            Packet::CheckLeader(request) => drop(self.process.call(env).check_leader(&request)),
            Packet::ToCluster(message) => self.cluster.receive(&message, env),
            Packet::SnapshotOver(message, is_delivered) => self.cluster.snapshot_over(&message, is_delivered),
        }
    }

    fn send(&mut self, envelope: RaftMessage) {
        if let Some(reply) = &envelope.message
            && reply.msg_type() == MessageType::MsgAppendResponse
            && !reply.reject
            && reply.index > LOG_START
            && let Some(group) = self.cluster.groups.get(&envelope.region_id)
            && group.term == reply.term
        {
            let acknowledged = self.acknowledged.entry((envelope.region_id, PeerId(reply.from))).or_default();
            if acknowledged.0 < reply.index {
                *acknowledged = (reply.index, group.term_at(reply.index));
                self.check_durable(envelope.region_id, PeerId(reply.from));
            }
        }
        self.env.send(Packet::ToCluster(envelope));
    }

    /// The last entry that a member acknowledged must be durable, unless a new leader has overwritten it.
    fn check_durable(&self, region: u64, peer: PeerId) {
        let (index, term) = self.acknowledged[&(region, peer)];
        let Some(group) = self.cluster.groups.get(&region) else { return };
        let is_member = group.learner().is_some_and(|learner| learner.id == peer.0);
        if is_member && index <= group.last() && group.term_at(index) == term {
            let durable = self.hardware.durable_index(region, peer);
            assert!(
                durable >= index,
                "{peer:?} of region {region} acknowledged {index}, and holds {durable}"
            );
        }
    }
}
