//! Reads that wait at the gate.

use std::collections::BTreeMap;
use std::time::Duration;

use tideline_cluster::{Fate, IssuedTs};
use tideline_columnar::{HandleRange, TableId, View};
use tideline_safets::gate::{self, Cover, Obstacle};
use tideline_safets::{RegionId, Timestamp};

use super::peer::Peer;
use super::{Collectable, Effect, Machine};
use crate::ReadError;
use crate::rows::KeyRange;

/// Reads past this many are refused at once.
const MAX_WAITING_READS: usize = 65_536;

/// Pairs a read with its [`Effect::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReadId(pub u64);

/// A request for a view of some rows.
#[derive(Clone, Debug)]
pub struct Read {
    /// The physical table.
    pub table: TableId,
    /// The rows. Only their regions are asked, and the view is good for no others.
    pub handles: HandleRange,
    /// The view is good for this timestamp alone.
    pub read_ts: IssuedTs,
    /// When to give up, on the machine's clock.
    pub deadline: Duration,
}

/// What the gate has done since the start. A read is of one key range of one physical table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadCounters {
    /// ReadIndex requests sent for readers, repeats included.
    pub read_index_sent: u64,
    /// ReadIndex requests sent only to learn of a commit. They carry no timestamp.
    pub commit_notices_sent: u64,
    /// Reads at or below safe-ts, which were served at once.
    pub served_without_round: u64,
    /// Reads that were served after waiting for safe-ts.
    pub served_after_round: u64,
    /// Reads that ended in an error.
    pub refused: u64,
    /// Times that a transaction in a reader's way was asked after.
    pub locks_asked: u64,
    /// The reads that wait now.
    pub waiting: u64,
}

#[derive(Default)]
pub(super) struct Reads {
    waiting: BTreeMap<ReadId, Waiting>,
    count: u64,
    /// Some region's range has changed since the last review.
    is_reshaped: bool,
    /// The last limits of collection, while only a new horizon or a new range can change them.
    pub(super) collectable: Option<Collectable>,
    counters: ReadCounters,
}

struct Waiting {
    read: Read,
    /// The regions that held it up at its last check. It is checked again once none does.
    behind: Vec<RegionId>,
    has_gap: bool,
}

impl Reads {
    pub(super) fn reshaped(&mut self) {
        (self.is_reshaped, self.collectable) = (true, None);
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.waiting.values().map(|waiting| waiting.read.deadline).min()
    }
}

impl Machine {
    /// Starts a read. Exactly one [`Effect::Answer`] follows, by its deadline.
    pub fn read(&mut self, read: Read) -> ReadId {
        self.reads.count += 1;
        let id = ReadId(self.reads.count);
        if self.reads.waiting.len() < MAX_WAITING_READS {
            self.try_read(id, read, false);
        } else {
            let refusal = ReadError::Unavailable(format!("{MAX_WAITING_READS} reads are waiting already"));
            self.reads.counters.refused += 1;
            self.effects.push(Effect::Answer(id, Err(refusal)));
        }
        id
    }

    /// Has the regions of `parts` raise their safe-ts to `wanted`, for as long as `patience` lasts. Nobody waits.
    pub fn hasten(&mut self, parts: &[(TableId, HandleRange)], wanted: IssuedTs, patience: Duration) {
        let regions = |(table, handles): &(TableId, HandleRange)| {
            self.overlapping(&KeyRange::of_rows(*table, handles)).map(|peer| peer.state.id())
        };
        for region in parts.iter().flat_map(regions).collect::<Vec<_>>() {
            self.want(region, wanted, self.now + patience);
        }
    }

    fn want(&mut self, region: RegionId, read_ts: IssuedTs, deadline: Duration) {
        self.peers.entry(region).and_modify(|peer| peer.rounds.want(read_ts, deadline));
        self.attend(region);
    }

    /// What the gate has done since the start.
    pub fn read_counters(&self) -> ReadCounters {
        ReadCounters {
            read_index_sent: self.ids.rounds_sent,
            commit_notices_sent: self.ids.notices_sent,
            waiting: self.reads.waiting.len() as u64,
            ..self.reads.counters
        }
    }

    /// Takes the outcome of an [`Effect::Resolve`]: the transaction's fate, unless it could not be learnt.
    pub fn resolved(&mut self, region: RegionId, start_ts: Timestamp, read_ts: IssuedTs, fate: Option<Fate>) {
        self.reads.counters.locks_asked += 1;
        if let Some(peer) = self.peers.get_mut(&region) {
            peer.state.transactions.asked(start_ts, read_ts.get(), fate, self.now);
            self.active.insert(region);
        }
    }

    pub(super) fn review_reads(&mut self) {
        let is_reshaped = std::mem::take(&mut self.reads.is_reshaped);
        let (peers, now) = (&self.peers, self.now);
        let is_due = |_: &ReadId, Waiting { read, behind, has_gap }: &mut Waiting| {
            let still_blocks = |id: &RegionId| peers.get(id).is_some_and(|peer| peer.blocks(read));
            while behind.pop_if(|id| !still_blocks(id)).is_some() {}
            is_reshaped || read.deadline <= now || behind.is_empty() && !*has_gap
        };
        let due: Vec<_> = self.reads.waiting.extract_if(.., is_due).collect();
        due.into_iter().for_each(|(id, waiting)| self.try_read(id, waiting.read, true));
    }

    fn try_read(&mut self, id: ReadId, read: Read, has_waited: bool) {
        let answer = match self.pass_gate(&read) {
            Ok(view) => Ok(view),
            Err(Err(error)) => Err(error),
            Err(Ok(obstacles)) if read.deadline <= self.now => {
                let reason = obstacles.first().map(|first| self.explain(first, &read)).unwrap_or_default();
                Err(ReadError::Timeout { read_ts: read.read_ts.get(), reason })
            }
            Err(Ok(obstacles)) => {
                let (mut behind, mut has_gap) = (Vec::new(), false);
                for obstacle in obstacles {
                    match obstacle {
                        Obstacle::Behind { region } => behind.push(region),
                        Obstacle::Gap { .. } | Obstacle::Collected { .. } => has_gap = true,
                    }
                }
                behind.iter().for_each(|region| self.want(*region, read.read_ts, read.deadline));
                self.reads.waiting.insert(id, Waiting { read, behind, has_gap });
                return;
            }
        };
        let counters = &mut self.reads.counters;
        match (&answer, has_waited) {
            (Ok(_), false) => counters.served_without_round += 1,
            (Ok(_), true) => counters.served_after_round += 1,
            (Err(_), _) => counters.refused += 1,
        }
        self.effects.push(Effect::Answer(id, answer));
    }

    /// The only way to a view. Without one: the obstacles to wait out, or an error that is final.
    fn pass_gate(&self, read: &Read) -> Result<View, Result<Vec<Obstacle>, ReadError>> {
        let (range, read_ts) = (KeyRange::of_rows(read.table, &read.handles), read.read_ts.get());
        let mut obstacles = Vec::new();
        for peer in self.overlapping(&range) {
            if let Some(fault) = peer.state.fault_for(read.table).filter(|fault| !fault.is_curable) {
                return Err(Err(ReadError::Stopped(fault.cause.clone())));
            }
            obstacles.extend(peer.lacks_rows(read).then(|| Obstacle::Behind { region: peer.state.id() }));
        }
        obstacles.extend(self.check_window(&range, read_ts));
        for obstacle in &obstacles {
            if let Obstacle::Collected { region, oldest } = *obstacle {
                return Err(Err(ReadError::TooOld { read_ts, region, oldest }));
            }
        }
        if obstacles.is_empty() { Ok(self.columns.view(read.table)) } else { Err(Ok(obstacles)) }
    }

    pub(super) fn check_window(&self, range: &KeyRange, read_ts: Timestamp) -> Vec<Obstacle> {
        let covers = self.overlapping(range).map(|Peer { state, .. }| Cover {
            region: state.id(),
            start: &state.region.start_key,
            end: &state.region.end_key,
            progress: &state.progress,
        });
        gate::check(&range.start, &range.end, read_ts, self.horizon, covers).err().unwrap_or_default()
    }

    fn explain(&self, obstacle: &Obstacle, read: &Read) -> String {
        match obstacle {
            Obstacle::Gap { start } => self.explain_gap(start),
            Obstacle::Behind { region } | Obstacle::Collected { region, .. } => {
                self.peers.get(region).map(|peer| peer.explain(read)).unwrap_or_default()
            }
        }
    }

    fn explain_gap(&self, start: &[u8]) -> String {
        match self.awaited(start) {
            Some(Peer { state, refused_snapshot: Some((_, cause)), .. }) => {
                format!("region {} is not copied yet, as its last snapshot failed: {cause}", state.id())
            }
            Some(peer) => format!("region {} is still being copied", peer.state.id()),
            None => "PD has not placed all regions of the table on this replica yet".into(),
        }
    }

    /// The peer that waits for its first snapshot of `key`.
    fn awaited(&self, key: &[u8]) -> Option<&Peer> {
        self.peers.values().find(|peer| !peer.state.is_initialised() && peer.state.range().contains(key))
    }
}

impl Peer {
    /// Whether the region's window would mislead: some rows in it are missing, or about to be rewritten.
    fn lacks_rows(&self, read: &Read) -> bool {
        self.state.fault_for(read.table).is_some()
            || self.state.region.is_in_flashback
            || self.state.transactions.oldest_raw_row().is_some_and(|ts| ts <= read.read_ts.get())
    }

    fn blocks(&self, read: &Read) -> bool {
        self.state.progress.safe_ts() < read.read_ts.get() || self.lacks_rows(read)
    }

    fn explain(&self, read: &Read) -> String {
        let (state, read_ts) = (&self.state, read.read_ts.get());
        if let Some(fault) = state.fault_for(read.table) {
            return format!("waiting for a new snapshot after {}", fault.cause);
        }
        let blocker = state.transactions.bounds().blockers(read_ts).next();
        let why = match (blocker, self.rounds.awaited_index(), self.leader()) {
            _ if state.region.is_in_flashback => "is in a flashback".into(),
            _ if state.is_merging => "is being merged".into(),
            _ if self.lacks_rows(read) => "holds rows whose schema could not be read yet".into(),
            (Some(start_ts), ..) if state.progress.confirmed_ts() >= read_ts => {
                let age = read_ts.physical().saturating_sub(start_ts.physical());
                format!("is locked by the open transaction with start_ts {start_ts}, begun {age:.1?} earlier")
            }
            (_, Some(index), _) => format!("has applied entry {} and needs entry {index}", state.applied),
            (.., Some(_)) => "has no answer from its leader".into(),
            (.., None) => "knows no leader".into(),
        };
        let leader = self.leader().map(|leader| format!(", and its leader is on store {}", leader.store_id));
        let (id, safe_ts) = (state.id(), state.progress.safe_ts());
        format!("region {id} {why}; its safe-ts is {safe_ts}{}", leader.unwrap_or_default())
    }
}
