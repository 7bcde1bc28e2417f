//! What all parts of a simulation share: the clock, the one source of chance, the network and the record.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tideline_proto::kvrpcpb::CheckLeaderRequest;
use tideline_proto::raft_serverpb::RaftMessage;

macro_rules! seen {
    ($($name:ident)*) => {
        /// Something that a run of many seeds must meet, or it has not tested what it claims to.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Seen { $($name),* }

        impl Seen {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

seen! {
    TwoPhaseCommit AsyncCommit OnePhaseCommit PessimisticLock LongValue Rollback Push MemoryLock Resolve
    Split SplitUnderLock Merge MergeUnderLock MergeCarriesEntries MergeRollback MergeNotice
    SnapshotOvertakesMerge Snapshot SnapshotUnderLock SnapshotRequested SnapshotRefused
    LeaderChange EntryOverwritten StaleEpoch LogCompaction Rejection Hibernation CheckLeader
    PeerRemoved PeerAdded Tombstone AskPd Ingest Gc ColumnAdded SchemaAwaited
    Lost Repeated Delayed Partition Stall Checkpoint Compaction Spill Backlog DiskFull CopyHeldBack
    Crash FailedDrive FailedCheckpoint FailedStaging FailedCompaction UnsyncedLogLost
    FreshRead OldRead BoundedRead Hastened RangeRead LateScan ReadTimedOut ReadTooOld
}

pub type Tally = BTreeMap<Seen, u64>;

/// What a run that passed leaves behind.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub tally: Tally,
    /// Covers every message and event, with its time.
    pub digest: u64,
}

/// Things to come, in order of time and then of entry.
pub struct Agenda<T> {
    items: BTreeMap<(Duration, u64), T>,
    count: u64,
}

impl<T> Agenda<T> {
    pub fn new() -> Self {
        Self { items: BTreeMap::new(), count: 0 }
    }

    pub fn add(&mut self, at: Duration, item: T) {
        self.count += 1;
        self.items.insert((at, self.count), item);
    }

    pub fn next_at(&self) -> Duration {
        self.items.first_key_value().map_or(Duration::MAX, |((at, _), _)| *at)
    }

    pub fn take_due(&mut self, now: Duration) -> Option<T> {
        self.items.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}

#[derive(Clone)]
pub enum Packet {
    ToLearner(RaftMessage),
    ToCluster(RaftMessage),
    /// The first chunk's message, and the rest of the stream.
    Snapshot(RaftMessage, Bytes),
    /// How the call that carried this snapshot ended.
    SnapshotOver(RaftMessage, bool),
    CheckLeader(CheckLeaderRequest),
}

pub struct Environment {
    pub now: Duration,
    pub network: Agenda<Packet>,
    pub partitioned_until: Duration,
    /// A region whose leader alone is cut off, and until when. It falls behind its neighbours.
    pub stalled: (u64, Duration),
    /// Scales the chance of every fault. Zero once faults have stopped.
    pub hostility: f64,
    rng: StdRng,
    tally: Tally,
    digest: DefaultHasher,
    is_tracing: bool,
}

impl Environment {
    pub fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            now: Duration::ZERO,
            network: Agenda::new(),
            partitioned_until: Duration::ZERO,
            stalled: Default::default(),
            hostility: rng.random_range(0.1..2.0),
            rng,
            tally: Tally::new(),
            digest: DefaultHasher::new(),
            is_tracing: std::env::var_os("TIDELINE_TRACE").is_some(),
        }
    }

    pub fn finish(self) -> Outcome {
        Outcome { tally: self.tally, digest: self.digest.finish() }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    /// A chance that is gone once faults stop.
    pub fn fault(&mut self, probability: f64) -> bool {
        self.chance(probability * self.hostility)
    }

    pub fn within(&mut self, range: Range<u64>) -> u64 {
        self.rng.random_range(range)
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items = Vec::from_iter(items);
        (!items.is_empty()).then(|| items.swap_remove(self.within(0..items.len() as u64) as usize))
    }

    /// A moment within `millis` from now. Early ones are likelier, so that both races and lags occur.
    pub fn soon(&mut self, millis: u64) -> Duration {
        self.now + Duration::from_millis(millis).mul_f64(self.rng.random::<f64>().powi(3))
    }

    pub fn saw(&mut self, seen: Seen) {
        *self.tally.entry(seen).or_default() += 1;
        (self.now, seen).hash(&mut self.digest);
        self.trace(format_args!("{seen:?}"));
    }

    pub fn saw_if(&mut self, condition: bool, seen: Seen) {
        if condition {
            self.saw(seen);
        }
    }

    pub fn trace(&self, what: fmt::Arguments) {
        if self.is_tracing {
            eprintln!("{:10.4} {what}", self.now.as_secs_f64());
        }
    }

    pub fn is_partitioned(&self) -> bool {
        self.now < self.partitioned_until
    }

    pub fn send(&mut self, packet: Packet) {
        if let Packet::ToLearner(message) | Packet::ToCluster(message) = &packet {
            (self.now, message.encode_to_vec()).hash(&mut self.digest);
            if message.region_id == self.stalled.0 && self.now < self.stalled.1 {
                return;
            }
        }
        if self.is_partitioned() {
            return;
        }
        if self.fault(0.04) {
            return self.saw(Seen::Lost);
        }
        if self.fault(0.04) {
            self.saw(Seen::Repeated);
            let at = self.soon(3000);
            self.network.add(at, packet.clone());
        }
        let is_delayed = self.fault(0.04);
        self.saw_if(is_delayed, Seen::Delayed);
        let at = self.soon(if is_delayed { 1500 } else { 4 }) + Duration::from_micros(200);
        self.network.add(at, packet);
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let envelope = match self {
            Self::ToLearner(envelope) | Self::ToCluster(envelope) | Self::Snapshot(envelope, _) => envelope,
            Self::SnapshotOver(envelope, ok) => {
                return write!(f, "r{} snapshot ok: {ok}", envelope.region_id);
            }
            Self::CheckLeader(request) => return write!(f, "{request:?}"),
        };
        let [from, to] = [envelope.from_peer, envelope.to_peer].map(|peer| peer.unwrap_or_default().id);
        let epoch = envelope.region_epoch.unwrap_or_default();
        write!(f, "r{} {from}>{to} v{} c{} ", envelope.region_id, epoch.version, epoch.conf_ver)?;
        match (&envelope.message, &envelope.extra_msg, &envelope.merge_target) {
            (Some(message), ..) => {
                let (kind, entries) = (message.msg_type(), message.entries.len());
                let metadata = message.snapshot.as_ref().and_then(|snapshot| snapshot.metadata.as_ref());
                let index = metadata.map_or(message.index, |metadata| metadata.index);
                write!(
                    f,
                    "{kind:?} term {} index {index}+{entries} commit {}",
                    message.term, message.commit
                )?;
                match message.reject {
                    true => write!(f, " hint {} snapshot {}", message.reject_hint, message.request_snapshot),
                    false => Ok(()),
                }
            }
            (_, Some(extra), _) => write!(f, "{:?}", extra.r#type()),
            (.., Some(target)) => write!(f, "merged into r{} at {:?}", target.id, target.region_epoch),
            (None, None, None) => write!(f, "tombstone"),
        }
    }
}
