//! What a replica says about itself. Ages are on PD's clock, and everything about data hangs from its table.

use std::sync::Arc;
use std::time::Duration;

use tideline_columnar::TableStats;
use tideline_safets::{LogIndex, PinStatus, RegionId, Timestamp};

use crate::machine::{CommitDelays, Lag, ReadCounters};
use crate::{Table, Usage};

/// The replica at one moment.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// The time since 1970, on PD's clock.
    pub now: Duration,
    /// The seconds by which this host's clock is ahead of PD's.
    pub clock_skew_seconds: f64,
    /// How long ago PD last gave a timestamp. It is asked for one every second.
    pub pd_silence: Duration,
    /// Whether the logs are still being replayed after a start.
    pub is_replaying: bool,
    /// Every replicated table, in id order.
    pub tables: Vec<TableStatus>,
    /// The timestamps that readers hold, lowest first.
    pub pins: Vec<PinStatus>,
    /// How much of all tables is here.
    pub copy: CopyProgress,
    /// Its memory and disk, and any limit on the copy.
    pub usage: Usage,
    /// What holds back all tables at once: the disk, or a Raft thread that does not answer.
    pub stall: Option<String>,
    /// What the gate has done since the start, and the delays of all commits, if the Raft thread answered.
    pub totals: Option<(ReadCounters, CommitDelays)>,
}

/// How a table or a region is doing, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// A fresh read is answered at once.
    #[default]
    Fresh,
    /// Its data is not all here yet.
    Copying,
    /// Its lag reached a second just now, but nothing holds it up any more.
    Lagging,
    /// Something has held it up for a second or more, and still does.
    Blocked,
    /// The cluster has said nothing of it for too long, so commits may be missing.
    Silent,
    /// It is not served, and will not heal by itself.
    Stopped,
}

impl State {
    /// From best to worst.
    pub const ALL: [Self; 6] =
        [Self::Fresh, Self::Copying, Self::Lagging, Self::Blocked, Self::Silent, Self::Stopped];

    /// Its name in system tables and labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fresh => "fresh",
            Self::Copying => "copying",
            Self::Lagging => "lagging",
            Self::Blocked => "blocked",
            Self::Silent => "silent",
            Self::Stopped => "stopped",
        }
    }
}

/// One replicated table.
#[derive(Clone, Debug)]
pub struct TableStatus {
    /// Its definition.
    pub table: Arc<Table>,
    /// How far it can be read, and what holds it back.
    pub freshness: Freshness,
    /// The lowest timestamp in its window that a reader holds.
    pub pinned: Option<Timestamp>,
    /// The sum of its partitions.
    pub size: TableStats,
    /// Whether its history holds a commit or a wait.
    pub was_active: bool,
}

/// How far a table can be read, and what holds it back.
#[derive(Clone, Debug)]
pub struct Freshness {
    /// The state of its worst region.
    pub state: State,
    /// What there is to say of that region, as a sentence without its full stop.
    pub reason: Option<String>,
    /// Why it is not served, or why its copy fails.
    pub error: Option<String>,
    /// The share of its regions that are here, from 0 to 1. It is 0 if that cannot be told.
    pub progress: f64,
    /// What can be read without asking the cluster. There is none until all regions are here.
    pub window: Option<Window>,
    /// The lag of its worst region.
    pub lag: Option<Lag>,
    /// Its regions in key order, with those that PD lists and are still to come.
    pub regions: Vec<RegionStatus>,
}

/// The timestamps that can be read without asking the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The lowest.
    pub oldest: Timestamp,
    /// The highest.
    pub safe_ts: Timestamp,
    /// The age of the highest. It is 20 to 40 s on a healthy table that nobody reads.
    pub safe_ts_age: Duration,
}

/// One region of one table. One that is still to come has only an id and a state.
#[derive(Clone, Debug, Default)]
pub struct RegionStatus {
    /// Its id.
    pub id: RegionId,
    /// How it is doing.
    pub state: State,
    /// What holds it back, as a sentence without its full stop.
    pub reason: Option<String>,
    /// How far its log has come, once it has its data.
    pub log: Option<LogStatus>,
    /// What can be read without asking the cluster.
    pub window: Option<Window>,
    /// The worst lag of the last five seconds. There is none if nothing was committed or waited for.
    pub lag: Option<Lag>,
    /// The commits that it applied in that time.
    pub commits: u64,
    /// Its oldest open transactions.
    pub locks: Vec<LockStatus>,
}

/// One region's Raft log.
#[derive(Clone, Copy, Debug)]
pub struct LogStatus {
    /// The store of its leader, if one is known.
    pub leader_store: Option<u64>,
    /// The last entry that is known to be committed.
    pub committed: LogIndex,
    /// The last entry that is applied.
    pub applied: LogIndex,
    /// How long ago the cluster last spoke of the region.
    pub silence: Duration,
}

/// The locks of one transaction in one region.
#[derive(Clone, Debug)]
pub struct LockStatus {
    /// The transaction, which is its id in TiDB.
    pub start_ts: Timestamp,
    /// It cannot commit below this, and safe-ts cannot reach it.
    pub min_commit_ts: Timestamp,
    /// How many rows it has locked here.
    pub locks: usize,
    /// The age of `start_ts`.
    pub age: Duration,
    /// The time to live in its locks here. A heartbeat extends only the primary's.
    pub ttl: Duration,
    /// The raw key that decides its fate.
    pub primary: Vec<u8>,
    /// How long it has stood in the way, if a reader waits for it or could not push it.
    pub blocks_for: Option<Duration>,
}

/// How much of the replicated tables is here.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyProgress {
    /// The regions that are here.
    pub regions: usize,
    /// The regions that PD lists and are still to come.
    pub missing_regions: usize,
    /// The tables that are not whole.
    pub incomplete_tables: usize,
    /// How long the rest will take at the pace of the last minute.
    pub estimate: Option<Duration>,
}

/// One second of one table.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// Its end, on PD's clock.
    pub at: Duration,
    /// The worst lag in it.
    pub lag: Option<Lag>,
    /// The commits applied in it, counted once for each region.
    pub commits: u64,
    /// The age of safe-ts at its end.
    pub safe_ts_age: Option<Duration>,
}

impl RegionStatus {
    /// Orders regions by how much they need attention.
    pub fn urgency(&self) -> impl Ord + use<> {
        (self.state, self.reason.is_some(), self.lag.map(Lag::total))
    }
}

impl Freshness {
    /// How many of its regions are here.
    pub fn regions_here(&self) -> usize {
        self.regions.iter().filter(|region| region.log.is_some()).count()
    }

    /// Orders tables by how much they need attention.
    pub(super) fn urgency(&self) -> impl Ord + use<> {
        (self.state, self.reason.is_some(), self.lag.map(Lag::total))
    }
}

impl Status {
    /// The worst lag of any table.
    pub fn lag(&self) -> Option<Lag> {
        Lag::worst(self.tables.iter().filter_map(|table| table.freshness.lag))
    }

    /// The age of the lowest safe-ts of any table that has one.
    pub fn safe_ts_age(&self) -> Option<Duration> {
        self.tables.iter().filter_map(|table| Some(table.freshness.window?.safe_ts_age)).max()
    }

    /// Every region, once for each table that it holds.
    pub fn regions(&self) -> impl Iterator<Item = (&Table, &RegionStatus)> {
        self.tables
            .iter()
            .flat_map(|status| status.freshness.regions.iter().map(|region| (&*status.table, region)))
    }

    /// Every listed transaction, once for each region and table that it holds locks in.
    pub fn locks(&self) -> impl Iterator<Item = (&Table, RegionId, &LockStatus)> {
        self.regions()
            .flat_map(|(table, region)| region.locks.iter().map(move |lock| (table, region.id, lock)))
    }
}
