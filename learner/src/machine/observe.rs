//! Copies out what the regions are doing. It runs on the machine's thread, so it only copies: sorting the
//! regions into tables and putting it into words is done elsewhere.

use std::time::Duration;

use bytes::Bytes;
use tideline_safets::{LogIndex, RegionId, Timestamp};

use super::lag::{CommitDelays, Lag, MAX_TRANSACTIONS, Waits};
use super::peer::Peer;
use super::state::Fault;
use super::{Machine, ReadCounters};
use crate::rows::KeyRange;

/// The machine at one moment.
#[derive(Default)]
pub(crate) struct Observation {
    /// In key order.
    pub(crate) regions: Vec<SeenRegion>,
    /// The ranges whose first snapshot failed, in key order, each with the region and the cause.
    pub(crate) refused: Vec<(KeyRange, RegionId, String)>,
    pub(crate) is_replaying: bool,
    pub(crate) totals: Option<(ReadCounters, CommitDelays)>,
}

/// A region that has its data.
#[derive(Clone)]
pub(crate) struct SeenRegion {
    pub(crate) id: RegionId,
    pub(crate) range: KeyRange,
    pub(crate) leader_store: Option<u64>,
    pub(crate) applied: LogIndex,
    pub(crate) committed: LogIndex,
    pub(crate) oldest: Timestamp,
    pub(crate) safe_ts: Timestamp,
    /// How long ago any other peer last spoke of it.
    pub(crate) silence: Duration,
    pub(crate) faults: Vec<Fault>,
    pub(crate) pause: Option<Pause>,
    pub(crate) has_reader: bool,
    pub(crate) lag: Option<Lag>,
    pub(crate) commits: u64,
    pub(crate) waits: Waits,
    /// The oldest first.
    pub(crate) transactions: Vec<SeenTransaction>,
}

/// Why safe-ts cannot rise, whatever the leader answers.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    Flashback,
    Merge,
    Schema,
}

#[derive(Clone)]
pub(crate) struct SeenTransaction {
    pub(crate) start_ts: Timestamp,
    pub(crate) earliest_commit_ts: Timestamp,
    pub(crate) locks: usize,
    pub(crate) primary: Vec<u8>,
    pub(crate) ttl: Duration,
    pub(crate) blocks_for: Option<Duration>,
}

impl Machine {
    /// Every region, with its lag over the last `seconds`.
    pub(crate) fn observe(&self, seconds: usize) -> Observation {
        let awaited = self.peers.values().filter(|peer| !peer.state.is_initialised());
        let refusal =
            |peer: &Peer| Some((peer.state.range(), peer.state.id(), peer.refused_snapshot.clone()?.1));
        let mut refused: Vec<_> = awaited.filter_map(refusal).collect();
        refused.sort_by(|a, b| a.0.start.cmp(&b.0.start));
        Observation {
            regions: self.observe_ranges(&[KeyRange { start: Bytes::new(), end: Bytes::new() }], seconds),
            refused,
            is_replaying: self.is_replaying,
            totals: Some((self.read_counters(), self.meter.delays.clone())),
        }
    }

    /// The regions that overlap `ranges`, which must be in key order. It looks at no others.
    pub(crate) fn observe_ranges(&self, ranges: &[KeyRange], seconds: usize) -> Vec<SeenRegion> {
        let mut peers: Vec<&Peer> = ranges.iter().flat_map(|range| self.overlapping(range)).collect();
        peers.dedup_by_key(|peer| peer.state.id());
        peers.into_iter().map(|peer| self.see(peer, seconds)).collect()
    }

    /// The regions that have a lag in this second.
    pub(crate) fn active_ranges(&self) -> Vec<(KeyRange, Lag)> {
        let records = self.meter.regions.iter();
        records
            .filter_map(|(id, activity)| {
                Some((self.peers.get(id)?.state.range(), activity.lag(1, self.now)?))
            })
            .collect()
    }

    fn see(&self, peer: &Peer, seconds: usize) -> SeenRegion {
        let (state, now) = (&peer.state, self.now);
        let activity = self.meter.regions.get(&state.id());
        let pauses = [
            (state.region.is_in_flashback, Pause::Flashback),
            (state.is_merging, Pause::Merge),
            (self.awaiting_schema.contains(&state.id()), Pause::Schema),
        ];
        let open = state.transactions.bounds().open().take(MAX_TRANSACTIONS);
        let transactions = open.filter_map(|(start_ts, earliest_commit_ts, locks)| {
            let (primary, ttl) = state.transactions.terms(start_ts)?;
            let blocks_for = activity.and_then(|activity| activity.blocks_for(start_ts, now));
            Some(SeenTransaction {
                start_ts,
                earliest_commit_ts,
                locks,
                primary: primary.to_vec(),
                ttl,
                blocks_for,
            })
        });
        SeenRegion {
            id: state.id(),
            range: state.range(),
            leader_store: peer.leader().map(|leader| leader.store_id),
            applied: state.applied,
            committed: peer.committed(),
            oldest: state.progress.oldest().max(self.horizon),
            safe_ts: state.progress.safe_ts(),
            silence: now.saturating_sub(peer.heard_at),
            faults: state.faults.clone(),
            pause: pauses.into_iter().find_map(|(holds, pause)| holds.then_some(pause)),
            has_reader: peer.rounds.wanted().is_some(),
            lag: activity.and_then(|activity| activity.lag(seconds, now)),
            commits: activity.map_or(0, |activity| activity.commits(seconds)),
            waits: activity.map(|activity| activity.waits(now)).unwrap_or_default(),
            transactions: transactions.collect(),
        }
    }
}
