//! One life of the learner's process: the real [`Machine`], and a shell whose every task takes a while.
//!
//! Any call that writes may meet a failing disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tideline_cluster::{Blocker, Fate, IssuedTs};
use tideline_codec::key;
use tideline_columnar::{Config, HandleRange, TableId, View};
use tideline_learner::machine::{Checkpoint, Collectable, Effect, Machine, Read, ReadId, Settings};
use tideline_learner::snapshot::{Offer, Spool, StagedSnapshot};
use tideline_learner::{Layouts, ReadError, Rejected};
use tideline_proto::metapb::Region;
use tideline_proto::raft_serverpb::RaftMessage;
use tideline_safets::{Pin, Pins, RegionId, Timestamp};

use crate::cluster::Cluster;
use crate::disks::{Failure, Fuse, Hardware};
use crate::environment::{Agenda, Environment, Packet, Seen};
use crate::harness::{harmless, rows};
use crate::leader::STORE;
use crate::storage::{HANDLES, TABLES, definition};

/// The least time that a drive takes.
const DRIVE: Duration = Duration::from_micros(100);

#[derive(Clone, Debug)]
pub struct Query {
    pub table: i64,
    pub handles: Range<i64>,
    pub read_ts: u64,
    pub is_fresh: bool,
    /// Any error fails the test.
    pub must_succeed: bool,
}

/// What a query gave, with the table's first `columns`.
pub struct Answer {
    pub query: Query,
    pub columns: i64,
    pub rows: Vec<Value>,
}

enum Task {
    WriteCheckpoint(Box<Checkpoint>),
    Checkpointed(Box<Checkpoint>),
    Stage(RaftMessage, Box<Spool>),
    Install(RaftMessage, Box<StagedSnapshot>),
    Resolve(RegionId, Blocker, IssuedTs),
    Resolved(RegionId, Timestamp, IssuedTs, Option<Fate>),
    Reported(Region),
    ConfirmSchema,
    Compact,
    Scan(Query, View, Pin),
}

pub struct Process {
    pub machine: Machine,
    layouts: Arc<Layouts>,
    fuse: Arc<Mutex<Fuse>>,
    tasks: Agenda<Task>,
    drive_at: Duration,
    started: Duration,
    pins: Pins,
    readers: BTreeMap<ReadId, (Query, Pin)>,
    collectable: Collectable,
    /// For the world to take, once it has checked them against the disks.
    pub outbox: Vec<RaftMessage>,
    pub answers: Vec<Answer>,
}

impl Process {
    pub fn start(hardware: &Hardware, cluster: &mut Cluster, env: &mut Environment) -> Self {
        let (fuse, layouts) = (Arc::default(), Arc::<Layouts>::default());
        refresh_schema(&layouts, cluster);
        let pack_rows = env.pick([2, 4, 16]).unwrap();
        let settings = Settings {
            store_id: STORE,
            nonce: env.within(0..u64::MAX),
            delta_bytes: env.pick([1 << 10, 4 << 10, 32 << 10, 1 << 20]).unwrap(),
            columnar: Config {
                pack_rows,
                segment_rows: 2 * pack_rows,
                cache_bytes: 1 << 20,
                ..Config::default()
            },
        };
        Self {
            machine: Machine::open(settings, hardware.mount(&fuse), layouts.clone()).expect("it restarts"),
            layouts,
            fuse,
            tasks: Agenda::new(),
            drive_at: env.now,
            started: env.now,
            pins: Pins::default(),
            readers: BTreeMap::new(),
            collectable: Collectable::default(),
            outbox: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// Nothing that it does from now on reaches the disks.
    pub fn kill(&self) {
        self.fuse.lock().is_off = true;
    }

    /// Has the power cut after so many more writes, or calls that off. Returns whether a cut was still due.
    pub fn doom(&self, writes: Option<u64>) -> bool {
        std::mem::replace(&mut self.fuse.lock().doomed_in, writes).is_some()
    }

    pub fn is_dead(&self) -> bool {
        self.fuse.lock().is_off
    }

    pub fn next_at(&self) -> Duration {
        self.drive_at.min(self.tasks.next_at())
    }

    /// The machine, for one call. Others may come before the drive that follows.
    pub fn call(&mut self, env: &mut Environment) -> &mut Machine {
        self.machine.set_time(env.now - self.started);
        self.drive_at = self.drive_at.min(env.soon(3));
        &mut self.machine
    }

    /// Does one thing that is due.
    pub fn step(&mut self, cluster: &mut Cluster, env: &mut Environment) {
        if let Some(task) = self.tasks.take_due(env.now) {
            self.perform(task, cluster, env);
        } else {
            self.machine.set_time(env.now - self.started);
            match self.with_disk(Seen::FailedDrive, env, |process| process.machine.drive()) {
                Some(at) => self.drive_at = (self.started + at).max(env.now + DRIVE),
                None => self.kill(),
            }
            env.saw_if(self.machine.transaction_bytes().spilled > 0, Seen::Spill);
            env.saw_if(self.machine.is_backlogged(), Seen::Backlog);
        }
        if !self.is_dead() {
            self.machine.take_effects().into_iter().for_each(|effect| self.carry_out(effect, cluster, env));
        }
    }

    /// Runs `work`, perhaps with one of its writes failing. No other error is expected of it.
    fn with_disk<T, E: std::fmt::Display>(
        &mut self,
        site: Seen,
        env: &mut Environment,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Option<T> {
        let (probability, writes) = if site == Seen::FailedDrive { (0.006, 2) } else { (0.1, 12) };
        let is_armed = env.fault(probability);
        if is_armed {
            let failure = env.pick([Failure::Refusal, Failure::PowerCutBefore, Failure::PowerCutAfter]);
            let most = env.within(1..2 * writes);
            self.fuse.lock().armed = Some((env.within(0..most), failure.unwrap()));
        }
        let outcome = work(self);
        let has_failed = self.fuse.lock().armed.take().is_none() && is_armed;
        let has_failed = has_failed || self.is_dead();
        env.saw_if(has_failed, site);
        outcome.inspect_err(|error| assert!(has_failed, "an error on a sound disk: {error}")).ok()
    }

    fn carry_out(&mut self, effect: Effect, cluster: &Cluster, env: &mut Environment) {
        match effect {
            Effect::Send(message) => self.outbox.push(harmless(*message)),
            Effect::Answer(id, answer) => self.answered(id, answer, env),
            Effect::Resolve { region, blocker, read_ts } => {
                self.tasks.add(env.soon(20), Task::Resolve(region, blocker, read_ts));
            }
            Effect::ConfirmSchema => {
                env.saw(Seen::SchemaAwaited);
                self.tasks.add(env.soon(1500) + DRIVE, Task::ConfirmSchema);
            }
            Effect::AskPd(id) => {
                env.saw(Seen::AskPd);
                if let Some(group) = cluster.groups.get(&id.0) {
                    self.tasks.add(env.soon(20), Task::Reported(group.region.clone()));
                }
            }
            Effect::Checkpoint(checkpoint) => {
                self.tasks.add(env.soon(300), Task::WriteCheckpoint(checkpoint))
            }
        }
    }

    fn perform(&mut self, task: Task, cluster: &mut Cluster, env: &mut Environment) {
        match task {
            Task::WriteCheckpoint(mut checkpoint) => {
                let next = match self.with_disk(Seen::FailedCheckpoint, env, |_| checkpoint.write()) {
                    Some(()) => Task::Checkpointed,
                    None => Task::WriteCheckpoint,
                };
                self.tasks.add(env.soon(30), next(checkpoint));
            }
            Task::Checkpointed(checkpoint) => {
                env.saw(Seen::Checkpoint);
                self.call(env);
                let finish = |process: &mut Self| process.machine.checkpointed(*checkpoint);
                if self.with_disk(Seen::FailedCheckpoint, env, finish).is_none() {
                    self.kill();
                }
            }
            Task::Stage(envelope, spool) => self.stage(envelope, *spool, cluster, env),
            Task::Install(envelope, staged) => {
                env.trace(format_args!("r{} installs a snapshot", envelope.region_id));
                let outcome = self.call(env).install(*staged);
                self.snapshot_over(envelope, outcome, env);
            }
            Task::Resolve(region, blocker, read_ts) => {
                env.saw(Seen::Resolve);
                let fate = (!env.is_partitioned()).then(|| cluster.resolve(&blocker, read_ts.get().0, env));
                self.tasks.add(env.soon(50), Task::Resolved(region, blocker.start_ts, read_ts, fate));
            }
            Task::Resolved(region, start_ts, read_ts, fate) => {
                self.call(env).resolved(region, start_ts, read_ts, fate);
            }
            Task::Reported(region) => self.call(env).reported(&region),
            Task::ConfirmSchema => {
                refresh_schema(&self.layouts, cluster);
                self.call(env).schema_confirmed();
            }
            Task::Compact => self.compact(env),
            Task::Scan(query, view, _pin) => {
                let columns = cluster.columns;
                let mut rows = rows(&view, &definition(query.table, columns), query.read_ts);
                rows.retain(|row| query.handles.contains(&row[0].as_i64().unwrap()));
                self.answers.push(Answer { query, columns, rows });
            }
        }
    }

    pub fn receive_snapshot(&mut self, envelope: RaftMessage, stream: &Bytes, env: &mut Environment) {
        let offer = Offer::new(envelope.clone()).unwrap();
        if let Err(refusal) = self.call(env).consider_snapshot(&offer) {
            return self.snapshot_over(envelope, Err(refusal), env);
        }
        let mut spool = Spool::new(offer, &std::env::temp_dir());
        spool.write(stream).unwrap();
        self.tasks.add(env.soon(200), Task::Stage(envelope, Box::new(spool)));
    }

    fn stage(&mut self, envelope: RaftMessage, spool: Spool, cluster: &mut Cluster, env: &mut Environment) {
        refresh_schema(&self.layouts, cluster);
        let gc_safe_point = Timestamp(cluster.gc_safe_point);
        let stage = |own: &mut Self| spool.stage(&own.machine.stores(), gc_safe_point);
        match self.with_disk(Seen::FailedStaging, env, stage) {
            Some(staged) => self.tasks.add(env.soon(200), Task::Install(envelope, Box::new(staged))),
            None => {
                let failure =
                    Rejected { region: RegionId(envelope.region_id), cause: "the disk failed".into() };
                self.snapshot_over(envelope, Err(failure), env);
            }
        }
    }

    fn snapshot_over(&mut self, envelope: RaftMessage, outcome: Result<(), Rejected>, env: &mut Environment) {
        if let Err(failure) = &outcome {
            env.saw(Seen::SnapshotRefused);
            env.trace(format_args!("{failure}"));
            self.call(env).snapshot_failed(failure);
        }
        env.send(Packet::SnapshotOver(envelope, outcome.is_ok()));
    }

    /// Follows the cluster's GC as far as readers allow. Compaction uses the limits a while later.
    pub fn collect(&mut self, gc_safe_point: u64, env: &mut Environment) {
        let horizon = self.pins.collectable(Timestamp(gc_safe_point));
        self.collectable = self.call(env).collect(horizon);
        self.tasks.add(env.soon(500), Task::Compact);
    }

    fn compact(&mut self, env: &mut Environment) {
        let step = |own: &mut Self| own.machine.columns().compact(&|table| own.collectable.limit(table));
        if self.with_disk(Seen::FailedCompaction, env, step) == Some(true) {
            env.saw(Seen::Compaction);
            self.call(env);
            self.tasks.add(env.soon(50), Task::Compact);
        }
    }

    pub fn read(&mut self, query: Query, deadline: Duration, env: &mut Environment) {
        let (read_ts, deadline) = (IssuedTs::vouch_for(Timestamp(query.read_ts)), deadline - self.started);
        env.trace(format_args!("{query:?} begins"));
        let id = self.call(env).read(Read {
            table: TableId(query.table),
            handles: query.handle_range(),
            read_ts,
            deadline,
        });
        self.readers.insert(id, (query, self.pins.pin(read_ts.get(), "a reader".into(), Duration::ZERO)));
    }

    /// Reads at any timestamp from the query's up to `now`. At safe-ts, that must cost no ReadIndex.
    pub fn read_bounded(&mut self, query: Query, now: u64, deadline: Duration, env: &mut Environment) {
        let (parts, patience) = ([(TableId(query.table), query.handle_range())], deadline - env.now);
        let window = self.call(env).window(Some(&parts));
        let safe_ts = window.safe_ts.expect("the query names some rows");
        if safe_ts < window.oldest.max(Timestamp(query.read_ts)) {
            env.saw(Seen::Hastened);
            self.call(env).hasten(&parts, IssuedTs::vouch_for(Timestamp(now)), patience);
            return self.read(query, deadline, env);
        }
        assert!(safe_ts.0 <= now, "safe-ts {safe_ts} is in the future");
        let before = self.machine.read_counters();
        self.read(Query { read_ts: safe_ts.0, ..query }, deadline, env);
        let after = self.machine.read_counters();
        // A region with a fault holds the read up, whatever its safe-ts.
        if after.served_without_round > before.served_without_round {
            env.saw(Seen::BoundedRead);
            assert_eq!(after.read_index_sent, before.read_index_sent);
        }
    }

    fn answered(&mut self, id: ReadId, answer: Result<View, ReadError>, env: &mut Environment) {
        let (query, pin) = self.readers.remove(&id).expect("a read is answered once");
        env.trace(format_args!("{query:?} ends with {:?}", answer.as_ref().map(drop)));
        match answer {
            Ok(view) => {
                let is_late = env.chance(0.3);
                env.saw(if query.is_fresh { Seen::FreshRead } else { Seen::OldRead });
                env.saw_if(!query.is_whole(), Seen::RangeRead);
                env.saw_if(is_late, Seen::LateScan);
                self.tasks.add(env.soon(if is_late { 3000 } else { 0 }), Task::Scan(query, view, pin));
            }
            Err(ReadError::Timeout { .. }) if !query.must_succeed => env.saw(Seen::ReadTimedOut),
            Err(ReadError::TooOld { .. }) if !query.must_succeed => env.saw(Seen::ReadTooOld),
            Err(error) => panic!("{query:?} failed: {error}"),
        }
    }
}

impl Query {
    pub const ALL_HANDLES: Range<i64> = 0..HANDLES as i64;

    fn handle_range(&self) -> HandleRange {
        let handle = |handle| key::int_handle(handle).to_vec();
        match self.is_whole() {
            true => HandleRange::all(),
            false => HandleRange { start: handle(self.handles.start), end: Some(handle(self.handles.end)) },
        }
    }

    fn is_whole(&self) -> bool {
        self.handles == Self::ALL_HANDLES
    }
}

fn refresh_schema(layouts: &Layouts, cluster: &mut Cluster) {
    TABLES.iter().for_each(|table| layouts.learn(&definition(*table, cluster.columns)));
    layouts.confirm(Timestamp(cluster.timestamp()));
}
