//! Measures how long a commit takes to become readable here.
//!
//! ```text
//! commit_ts ── replication ──▶ here, and known to be committed ── apply ──▶ can be scanned
//!     a lock that readers cannot pass ────────────── lock wait is what it adds ──────────────▶ gone
//! ```
//!
//! A delay that is not over counts too, for as long as it has lasted, or a stalled region would look best.
//! Only a region that did something in the last few seconds has a record.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;
use tideline_codec::key;
use tideline_codec::mvcc::{Write, WriteKind};
use tideline_proto::raft_cmdpb::Request;
use tideline_safets::{LogIndex, RegionId, Timestamp};

use super::Machine;
use super::peer::Peer;

/// The seconds that a region's record covers: the one in progress, and five whole ones.
pub(crate) const RECENT_SECONDS: usize = 6;
/// The oldest transactions of a region that are timed and listed.
pub(super) const MAX_TRANSACTIONS: usize = 64;
/// At this many, the arrivals of a backlog are rounded down to about half as many even steps.
const MAX_ARRIVALS: usize = 256;
/// The upper bounds of a histogram of delays, in seconds.
const DELAY_BUCKETS: [f64; 15] =
    [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 120.0];

/// An empty histogram of delays, from 1 ms to two minutes.
pub fn delay_histogram() -> Histogram {
    Histogram::new(DELAY_BUCKETS)
}

/// How long a commit takes to become readable, by where the time goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lag {
    /// From the commit until the replica holds its entry, and knows that to be committed.
    pub replication: Duration,
    /// From then until its rows can be scanned.
    pub apply: Duration,
    /// How much longer than those two a lock stood that readers could not pass.
    pub lock_wait: Duration,
}

impl Lag {
    /// The visibility lag: all three parts.
    pub fn total(self) -> Duration {
        self.replication + self.apply + self.lock_wait
    }

    /// Each part with its name, in the order in which a commit meets them.
    pub fn parts(self) -> [(&'static str, Duration); 3] {
        [("replication", self.replication), ("apply", self.apply), ("lock_wait", self.lock_wait)]
    }

    /// The longest of some lags.
    pub fn worst(lags: impl IntoIterator<Item = Self>) -> Option<Self> {
        lags.into_iter().max_by_key(|lag| lag.total())
    }

    fn with_lock_held(self, held: Duration) -> Self {
        Self { lock_wait: held.saturating_sub(self.replication + self.apply), ..self }
    }
}

/// The delays of all commits since the start, one sample for each commit and region.
#[derive(Clone, Debug)]
pub struct CommitDelays {
    /// From `commit_ts`, on PD's clock, until the rows can be scanned.
    pub commit_to_applied: Histogram,
    /// The part of that after the entry was known to be committed.
    pub apply: Histogram,
}

impl Default for CommitDelays {
    fn default() -> Self {
        Self { commit_to_applied: delay_histogram(), apply: delay_histogram() }
    }
}

#[derive(Default)]
pub(super) struct Meter {
    pub(super) regions: BTreeMap<RegionId, Activity>,
    pub(super) delays: CommitDelays,
    /// The regions that this drive looks at, and the commits that it has applied.
    driven: Vec<RegionId>,
    commits: Vec<Commit>,
}

struct Commit {
    region: RegionId,
    commit_ts: Timestamp,
    /// Its entry is later than this, since a reader confirmed this without it.
    confirmed_ts: Timestamp,
    arrived_at: Duration,
}

/// What one region is waiting for, and what it has waited for of late.
#[derive(Default)]
pub(super) struct Activity {
    /// When the entries up to each index became applicable.
    arrivals: VecDeque<(LogIndex, Duration)>,
    /// Since when it has needed news from its leader, and what it had heard by then.
    unanswered: Option<((LogIndex, Timestamp), Duration)>,
    /// The transactions that readers cannot pass, each with its earliest commit and since when that stood.
    blocking: BTreeMap<Timestamp, (Timestamp, Duration)>,
    newest_commit_ts: Timestamp,
    /// The newest first.
    seconds: [Second; RECENT_SECONDS],
}

#[derive(Clone, Copy, Default)]
struct Second {
    commits: u64,
    worst: Option<Lag>,
    lock_held: Option<Duration>,
}

/// How long each wait that is still going on has lasted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Waits {
    pub(crate) leader: Option<Duration>,
    pub(crate) apply: Option<Duration>,
    pub(crate) lock: Option<Duration>,
}

impl Activity {
    pub(super) fn waits(&self, now: Duration) -> Waits {
        let lasted = |since: Duration| now.saturating_sub(since);
        Waits {
            leader: self.unanswered.map(|(_, since)| lasted(since)),
            apply: self.arrivals.front().map(|(_, since)| lasted(*since)),
            lock: self.blocking.values().map(|(_, since)| lasted(*since)).max(),
        }
    }

    /// How long a transaction has stood in the way of readers.
    pub(super) fn blocks_for(&self, start_ts: Timestamp, now: Duration) -> Option<Duration> {
        self.blocking.get(&start_ts).map(|(_, since)| now.saturating_sub(*since))
    }

    /// The worst lag of the last `seconds`, waits in progress included. There is none if nothing happened.
    pub(super) fn lag(&self, seconds: usize, now: Duration) -> Option<Lag> {
        let (seconds, waits) = (&self.seconds[..seconds], self.waits(now));
        let in_progress = [
            waits.leader.map(|replication| Lag { replication, ..Lag::default() }),
            waits.apply.map(|apply| Lag { apply, ..Lag::default() }),
        ];
        let worst = Lag::worst(seconds.iter().map(|second| second.worst).chain(in_progress).flatten());
        let held = seconds.iter().filter_map(|second| second.lock_held).chain(waits.lock).max();
        held.map(|held| worst.unwrap_or_default().with_lock_held(held)).or(worst)
    }

    pub(super) fn commits(&self, seconds: usize) -> u64 {
        self.seconds[..seconds].iter().map(|second| second.commits).sum()
    }

    fn arrived(&mut self, index: LogIndex, now: Duration) {
        if self.arrivals.back().is_some_and(|(known, _)| index <= *known) {
            return;
        }
        if self.arrivals.len() == MAX_ARRIVALS {
            let step =
                now.saturating_sub(self.arrivals[0].1) * 2 / MAX_ARRIVALS as u32 + Duration::from_nanos(1);
            let slot = |(_, at): &(LogIndex, Duration)| at.as_nanos() / step.as_nanos();
            let runs = self.arrivals.make_contiguous().chunk_by(|a, b| slot(a) == slot(b));
            self.arrivals = runs.map(|run| (run[run.len() - 1].0, run[0].1)).collect();
        }
        self.arrivals.push_back((index, now));
    }

    fn count(&mut self, commit: &Commit, apply: Duration, pd_now: Duration) {
        // The secondary keys of a transaction follow when its client gets to them. Their `commit_ts` says
        // nothing of replication, and their time shows as the lock that they held.
        let is_news = commit.commit_ts > self.newest_commit_ts;
        self.newest_commit_ts = self.newest_commit_ts.max(commit.commit_ts);
        let written_at = commit.commit_ts.max(commit.confirmed_ts).physical();
        let replication = if is_news { pd_now.saturating_sub(written_at + apply) } else { Duration::ZERO };
        let second = &mut self.seconds[0];
        second.commits += 1;
        second.worst =
            Lag::worst(second.worst.into_iter().chain([Lag { replication, apply, ..Lag::default() }]));
    }

    /// Starts and ends the waits, by what `peer` is like after a drive.
    fn follow(&mut self, peer: &Peer, now: Duration) {
        while self.arrivals.pop_front_if(|(index, _)| *index <= peer.state.applied).is_some() {}
        let heard = (peer.committed(), peer.state.progress.confirmed_ts());
        let since = self.unanswered.filter(|(before, _)| *before == heard).map_or(now, |(_, since)| since);
        self.unanswered = peer.needs_news().then_some((heard, since));

        let mut before = std::mem::take(&mut self.blocking);
        for (start_ts, earliest) in peer.impassable() {
            let unchanged = before.get(&start_ts).is_some_and(|(known, _)| *known == earliest);
            let kept = if unchanged { before.remove(&start_ts) } else { None };
            self.blocking.insert(start_ts, kept.unwrap_or((earliest, now)));
        }
        let ended = before.into_values().map(|(_, since)| now.saturating_sub(since)).max();
        self.seconds[0].lock_held = self.seconds[0].lock_held.max(ended);
    }
}

impl Peer {
    /// Whether only its leader can move it on: by committing what it holds, or by answering a reader.
    fn needs_news(&self) -> bool {
        let is_asking =
            self.rounds.wanted().is_some_and(|wanted| wanted > self.state.progress.confirmed_ts());
        self.state.applied >= self.committed() && (is_asking || self.holds_uncommitted())
    }

    /// The start and earliest commit of each transaction that a reader waits for, or could not push aside.
    /// One without a `min_commit_ts` cannot be pushed.
    fn impassable(&self) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        let awaited = self.rounds.wanted().unwrap_or_default().min(self.state.progress.confirmed_ts());
        let open = self.state.transactions.bounds().open().take(MAX_TRANSACTIONS);
        let bounds = open.map(|(start_ts, earliest, _)| (start_ts, earliest));
        bounds.filter(move |(start_ts, earliest)| *earliest <= awaited.max(*start_ts))
    }
}

impl Machine {
    /// Notes the entries that this drive has made applicable.
    pub(super) fn note_arrivals(&mut self) {
        let Meter { regions, driven, commits, .. } = &mut self.meter;
        commits.clear();
        driven.clear();
        driven.extend(&self.active);
        for (id, peer) in self.active.iter().filter_map(|id| self.peers.get_key_value(id)) {
            if peer.log().applicable() > peer.state.applied {
                regions.entry(*id).or_default().arrived(peer.log().applicable(), self.now);
            }
        }
    }

    /// Notes the commits in the entry that is being applied. Those of a replay were counted in their day.
    pub(super) fn note_commits(&mut self, region: RegionId, requests: &[Request]) {
        let Some(Peer { state, .. }) = self.peers.get(&region).filter(|_| !self.is_replaying) else { return };
        let arrivals = self.meter.regions.get(&region).into_iter().flat_map(|activity| &activity.arrivals);
        let mut arrivals = arrivals.filter(|(index, _)| *index >= state.applied);
        let arrived_at = arrivals.next().map_or(self.now, |(_, at)| *at);
        let mut last = Timestamp::ZERO;
        for put in requests.iter().filter_map(|request| request.put.as_ref()).filter(|put| put.cf == "write")
        {
            let commit_ts = key::split_ts(&put.key).map_or(last, |(_, ts)| Timestamp(ts));
            if commit_ts != last && Write::parse(&put.value).is_ok_and(|write| makes_version(&write)) {
                let confirmed_ts = state.progress.confirmed_ts();
                self.meter.commits.push(Commit { region, commit_ts, confirmed_ts, arrived_at });
                last = commit_ts;
            }
        }
    }

    /// Ends the measuring of the drive just done, given the time after it, and the same moment on PD's clock.
    pub fn measure(&mut self, now: Duration, pd_now: Duration) {
        let Meter { regions, delays, driven, commits } = &mut self.meter;
        for commit in commits.drain(..) {
            let apply = now.saturating_sub(commit.arrived_at);
            let whole = pd_now.saturating_sub(commit.commit_ts.physical()).max(apply);
            delays.commit_to_applied.observe(whole.as_secs_f64());
            delays.apply.observe(apply.as_secs_f64());
            regions.entry(commit.region).or_default().count(&commit, apply, pd_now);
        }
        for (id, peer) in driven.drain(..).filter_map(|id| self.peers.get_key_value(&id)) {
            if regions.contains_key(id) || peer.needs_news() || peer.impassable().next().is_some() {
                regions.entry(*id).or_default().follow(peer, now);
            }
        }
    }

    /// Starts the next second of every record, and forgets the regions that have gone quiet.
    pub fn turn_second(&mut self) {
        self.meter.regions.retain(|id, activity| {
            let Some(peer) = self.peers.get(id) else { return false };
            // A reader that gives up does not wake its region.
            activity.follow(peer, self.now);
            activity.seconds.rotate_right(1);
            activity.seconds[0] = Second::default();
            activity.lag(RECENT_SECONDS, self.now).is_some()
        });
    }
}

/// Rollbacks are written at their `start_ts`, and a fenced record repeats an old commit.
fn makes_version(write: &Write) -> bool {
    match write.kind {
        WriteKind::Put | WriteKind::Delete => write.gc_fence.is_none(),
        WriteKind::Lock | WriteKind::Rollback => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    fn commit(commit_ms: u64, confirmed_ms: u64) -> Commit {
        let [commit_ts, confirmed_ts] = [commit_ms, confirmed_ms].map(|at| Timestamp::compose(at, 0));
        Commit { region: RegionId(1), commit_ts, confirmed_ts, arrived_at: Duration::ZERO }
    }

    fn parts_ms(activity: &Activity, now: Duration) -> Option<[u128; 3]> {
        activity.lag(1, now).map(|lag| lag.parts().map(|(_, part)| part.as_millis()))
    }

    #[test]
    fn the_worst_commit_is_split_and_a_lock_adds_only_what_exceeds_it() {
        let mut activity = Activity::default();
        assert_eq!(parts_ms(&activity, ms(0)), None);
        activity.count(&commit(1000, 0), ms(3), ms(1010));
        activity.count(&commit(1001, 0), ms(5), ms(1007));
        assert_eq!((parts_ms(&activity, ms(0)), activity.commits(1)), (Some([7, 3, 0]), 2));
        activity.blocking.insert(Timestamp(1), (Timestamp(1), ms(100)));
        assert_eq!([104, 125].map(|now| parts_ms(&activity, ms(now))), [Some([7, 3, 0]), Some([7, 3, 15])]);
    }

    #[test]
    fn a_key_that_is_committed_late_is_not_slow_replication() {
        let mut activity = Activity::default();
        activity.count(&commit(1000, 0), ms(1), ms(1003));
        activity.count(&commit(1000, 0), ms(1), ms(9000));
        assert_eq!(parts_ms(&activity, ms(0)), Some([2, 1, 0]));
        // A reader had it finished.
        activity.count(&commit(2000, 60_000), ms(1), ms(60_005));
        assert_eq!(parts_ms(&activity, ms(0)), Some([4, 1, 0]));
    }

    #[test]
    fn a_backlog_counts_from_its_first_entry_in_bounded_memory() {
        let mut activity = Activity::default();
        (1..=10_000).for_each(|n| activity.arrived(LogIndex(n), ms(n)));
        assert!(activity.arrivals.len() <= MAX_ARRIVALS);
        assert_eq!(activity.arrivals.back(), Some(&(LogIndex(10_000), ms(10_000))));
        assert_eq!(parts_ms(&activity, ms(10_001)), Some([0, 10_000, 0]));
    }
}
