//! Replays what a real TiKV sent, and expects the rows that TiKV itself returned.
//!
//! Each read goes through the gate. The test answers the learner's ReadIndex with the index at which TiKV
//! was asked, and expects to be asked about exactly the transactions whose locks TiKV's scan met.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde_json::Value;
use tideline_cluster::Fate;
use tideline_codec::read_index::Reply;
use tideline_learner::ReadError;
use tideline_proto::kvrpcpb::CheckLeaderRequest;
use tideline_proto::raft_serverpb::{RaftMessage, SnapshotChunk};
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_safets::Timestamp;

use crate::harness::{DEADLINE, Learner, read_index_reply, rows, table};

const TABLE: i64 = 100;

#[derive(Deserialize)]
struct Manifest {
    learner_store: u64,
    reads: Vec<Truth>,
}

#[derive(Deserialize)]
struct Truth {
    label: String,
    read_ts: u64,
    at_seq: u64,
    applied_index: BTreeMap<u64, u64>,
    file: String,
    locks: Vec<Lock>,
    not_derivable_from_the_log: Option<String>,
}

#[derive(Deserialize)]
struct Lock {
    handle: i64,
    start_ts: u64,
}

#[derive(Deserialize)]
struct Record {
    seq: u64,
    dir: String,
    rpc: Option<String>,
    call: Option<u64>,
    #[serde(rename = "type")]
    kind: Option<String>,
    offset: usize,
    length: usize,
    summary: String,
    #[serde(default)]
    ignored: Vec<usize>,
}

struct Recording {
    dir: PathBuf,
    manifest: Manifest,
    records: Vec<Record>,
    bytes: Bytes,
}

struct Replay {
    learner: Learner,
    snapshots: BTreeMap<u64, Vec<SnapshotChunk>>,
    /// The highest term that each region's leaders have used.
    terms: BTreeMap<u64, u64>,
    rejections: Vec<String>,
}

fn own_recordings() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/recordings")
}

fn json_lines<T: serde::de::DeserializeOwned>(path: &Path) -> Vec<T> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl Recording {
    fn all() -> impl Iterator<Item = Self> {
        // Cargo runs tests in the crate's folder, and a relative path is meant from the workspace's.
        let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let root =
            std::env::var_os("TIDELINE_RECORDINGS").map_or_else(own_recordings, |dir| workspace.join(dir));
        let entries = fs::read_dir(&root).unwrap_or_else(|error| panic!("{}: {error}", root.display()));
        let dirs =
            entries.map(|entry| entry.unwrap().path()).filter(|dir| dir.join("manifest.json").exists());
        let dirs: BTreeSet<PathBuf> = dirs.collect();
        assert!(!dirs.is_empty(), "{} holds no recording", root.display());
        dirs.into_iter().map(Self::open)
    }

    fn open(dir: PathBuf) -> Self {
        Self {
            manifest: serde_json::from_slice(&fs::read(dir.join("manifest.json")).unwrap()).unwrap(),
            records: json_lines(&dir.join("index.jsonl")),
            bytes: fs::read(dir.join("messages.bin")).unwrap().into(),
            dir,
        }
    }

    fn message(&self, record: &Record) -> Bytes {
        self.bytes.slice(record.offset..record.offset + record.length)
    }

    fn has_before(&self, seq: u64, word: &str) -> bool {
        let is_it = |record: &Record| record.dir == "in" && record.summary.to_lowercase().contains(word);
        self.records.iter().any(|record| record.seq <= seq && is_it(record))
    }

    /// Checks every read at its point in the recording, after `before_read`.
    fn replay(&self, mut before_read: impl FnMut(Learner) -> Learner) -> Replay {
        let mut replay = Replay::new(self.manifest.learner_store);
        let mut checked = 0;
        for record in &self.records {
            replay.feed(record, self.message(record));
            for truth in self.manifest.reads.iter().filter(|truth| truth.at_seq == record.seq) {
                replay.learner = before_read(replay.learner);
                self.check(&mut replay, truth, &truth.applied_index);
                checked += 1;
            }
        }
        assert_eq!(checked, self.manifest.reads.len(), "{}", self.dir.display());
        assert_eq!(replay.rejections, [""; 0], "{}", self.dir.display());
        replay
    }

    fn check(&self, replay: &mut Replay, truth: &Truth, applied_index: &BTreeMap<u64, u64>) {
        let place = format!("{}, read {:?}", self.dir.display(), truth.label);
        if let Some(why) = &truth.not_derivable_from_the_log {
            return println!("left out {place}: {why}");
        }
        let (answer, blockers) = replay.read(truth.read_ts, applied_index);
        // The log names imported files and does not carry them, so only a new snapshot could answer.
        if let (Err(error), true) = (&answer, self.has_before(truth.at_seq, "ingest")) {
            let error = error.to_string();
            assert!(error.contains("region") && error.contains("imported"), "{place}: {error}");
            return println!("refused {place}: {error}");
        }
        let mut rows = answer.unwrap_or_else(|error| panic!("{place}: {error}"));
        let met: BTreeSet<u64> = truth.locks.iter().map(|lock| lock.start_ts).collect();
        assert_eq!(blockers, met, "the transactions in the way of {place}");
        rows.retain(|row| truth.locks.iter().all(|lock| row[0] != lock.handle));
        let expected: Vec<Value> = json_lines(&self.dir.join(&truth.file));
        let difference = rows.iter().zip(&expected).find(|(ours, theirs)| ours != theirs);
        assert_eq!((difference, rows.len()), (None, expected.len()), "ours and TiKV's in {place}");
    }
}

impl Replay {
    fn new(store_id: u64) -> Self {
        let learner = Learner::new(store_id, &[table(TABLE)]);
        learner.layouts.confirm(Timestamp::MAX);
        Self { learner, snapshots: BTreeMap::new(), terms: BTreeMap::new(), rejections: Vec::new() }
    }

    /// Bytes that are not the message they should be are dropped, as gRPC would.
    fn feed(&mut self, record: &Record, bytes: Bytes) {
        let call = record.call.unwrap_or_default();
        match (record.dir.as_str(), record.kind.as_deref().unwrap_or_default()) {
            ("in", "tikvpb.BatchRaftMessage") => {
                let messages =
                    BatchRaftMessage::decode(bytes).unwrap_or_default().msgs.into_iter().enumerate();
                messages
                    .filter(|(at, _)| !record.ignored.contains(at))
                    .for_each(|(_, message)| self.deliver(message));
            }
            ("in", "raft_serverpb.RaftMessage") if record.ignored.is_empty() => {
                RaftMessage::decode(bytes).into_iter().for_each(|message| self.deliver(message));
            }
            ("in", "raft_serverpb.SnapshotChunk") => {
                self.snapshots
                    .entry(call)
                    .or_default()
                    .push(SnapshotChunk::decode(bytes).unwrap_or_default());
            }
            ("in", "kvrpcpb.CheckLeaderRequest") => {
                self.learner.machine.check_leader(&CheckLeaderRequest::decode(bytes).unwrap_or_default());
            }
            ("out", "raft_serverpb.Done") if record.rpc.as_deref() == Some("Snapshot") => {
                let outcome = self.learner.receive_snapshot(&self.snapshots.remove(&call).unwrap());
                self.rejections
                    .extend(outcome.err().map(|rejected| format!("record {}: {rejected}", record.seq)));
            }
            _ => {}
        }
    }

    fn deliver(&mut self, envelope: RaftMessage) {
        let term = self.terms.entry(envelope.region_id).or_default();
        *term = envelope.message.as_ref().map_or(0, |message| message.term).max(*term);
        self.rejections.extend(self.learner.receive(envelope).err().map(|rejected| rejected.to_string()));
    }

    /// The answer, and the transactions that the learner asked about. Each is said to be pushed.
    fn read(
        &mut self,
        read_ts: u64,
        applied_index: &BTreeMap<u64, u64>,
    ) -> (Result<Vec<Value>, ReadError>, BTreeSet<u64>) {
        self.learner.sent.clear();
        let id = self.learner.start_read(TABLE, read_ts);
        for (envelope, request) in self.learner.read_index_requests() {
            let region = envelope.region_id;
            let reply = Reply { id: request.id, locked: None, no_memory_lock_ts: None };
            let (index, term) = (applied_index.get(&region), self.terms.get(&region));
            index.zip(term).into_iter().for_each(|(index, term)| {
                let _ = self.learner.receive(read_index_reply(&envelope, &reply, *index, *term));
            });
        }
        self.learner.wait(Duration::from_millis(10));
        let mut blockers = BTreeSet::new();
        for (region, blocker, read_ts) in std::mem::take(&mut self.learner.blockers) {
            let pushed = Fate::Open { min_commit_ts: read_ts.get().next() };
            self.learner.machine.resolved(region, blocker.start_ts, read_ts, Some(pushed));
            blockers.insert(blocker.start_ts.0);
        }
        self.learner.settle();
        let answer = self.learner.answer(id).unwrap_or_else(|| {
            self.learner.wait(DEADLINE);
            self.learner.answer(id).expect("every read is answered by its deadline")
        });
        (answer.map(|view| rows(&view, &table(TABLE), read_ts)), blockers)
    }
}

#[test]
fn recordings_give_the_rows_that_tikv_returned() {
    for recording in Recording::all() {
        let mut replay = recording.replay(|learner| learner);
        // At the end, after compaction, every earlier answer must still stand, unless the past was rewritten.
        let is_rewritten =
            ["deleterange", "delete_range", "ingest"].iter().any(|word| recording.has_before(u64::MAX, word));
        let reads = &recording.manifest.reads;
        if let Some(last) = reads.iter().max_by_key(|truth| truth.at_seq).filter(|_| !is_rewritten) {
            replay.learner.save();
            for truth in reads.iter().filter(|truth| truth.locks.is_empty()) {
                recording.check(&mut replay, truth, &last.applied_index);
            }
        }
        println!("{}: {} reads", recording.dir.display(), reads.len());
    }
}

#[test]
fn recordings_give_the_same_rows_after_a_restart_before_each_read() {
    for recording in Recording::all() {
        let mut is_saved = true;
        recording.replay(|mut learner| {
            is_saved = !is_saved;
            if is_saved {
                learner.save();
            }
            learner.restart()
        });
    }
}

#[test]
fn damaged_traffic_never_panics() {
    let names = [
        "02a-transactions",
        "03a-split-merge",
        "03c-removal",
        "05a-leader-change",
        "05b-delete-range-flashback",
    ];
    let mut rejections = 0;
    for seed in 0..40 {
        let recording = Recording::open(own_recordings().join(names[seed % names.len()]));
        println!("seed {seed}");
        let (mut random, mut replay) =
            (StdRng::seed_from_u64(seed as u64), Replay::new(recording.manifest.learner_store));
        for record in &recording.records {
            let mut bytes = recording.message(record).to_vec();
            // Each damaged copy comes first, so that it is taken and the sound one may still follow it.
            if !bytes.is_empty()
                && record.dir == "in"
                && record.rpc.as_deref() != Some("Snapshot")
                && random.random_bool(0.3)
            {
                let at = random.random_range(0..bytes.len());
                bytes[at] ^= 1 << random.random_range(0..8);
                replay.feed(record, bytes.into());
            }
            replay.feed(record, recording.message(record));
        }
        let last = recording.manifest.reads.last().unwrap();
        replay.learner = replay.learner.restart();
        let _ = replay.read(last.read_ts, &last.applied_index);
        rejections += replay.rejections.len();
    }
    assert!(rejections > 0, "the damage reached the learner");
}
