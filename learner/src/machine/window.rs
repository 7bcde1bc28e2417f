//! The readable window of some rows, and how far compaction may follow its lower end.
//!
//! One *horizon* serves all regions, so moving it touches none of them. A region's own `oldest` says only
//! what its last snapshot lacked. The horizon is saved with every checkpoint, and so with anything that was
//! compacted under it.

use std::sync::Arc;

use tideline_columnar::{HandleRange, TableId};
use tideline_safets::Timestamp;
use tideline_safets::gate::Obstacle;

use super::peer::Peer;
use super::{Machine, RegionState};
use crate::rows::KeyRange;

/// The timestamps at which some rows can be read without waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The lowest.
    pub oldest: Timestamp,
    /// The highest. Zero if some of the rows are not here, and none if there are no rows to ask for.
    pub safe_ts: Option<Timestamp>,
}

/// How far compaction may collect each table. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Collectable {
    horizon: Timestamp,
    /// Each region's limit, in key order.
    regions: Arc<[(KeyRange, Timestamp)]>,
}

impl Collectable {
    /// No read below this passes the gate.
    pub fn horizon(&self) -> Timestamp {
        self.horizon
    }

    /// The versions of `table` that ended at or below this are needed by nobody.
    pub fn limit(&self, table: TableId) -> Timestamp {
        let rows = KeyRange::of_rows(table, &HandleRange::all());
        let first = self.regions.partition_point(|(range, _)| !range.ends_after(&rows.start));
        let (mut next, mut lowest) = (&rows.start, self.horizon);
        // A region with no rows of the table counts too, and so does one that is missing: it may get some.
        for (range, limit) in &self.regions[first..] {
            if range.start > *next {
                break;
            }
            (next, lowest) = (&range.end, lowest.min(*limit));
            if range.encloses(&KeyRange { start: range.start.clone(), end: rows.end.clone() }) {
                return lowest;
            }
        }
        Timestamp::ZERO
    }
}

impl Machine {
    /// The window that `parts` have in common, or without them, that all regions have.
    pub fn window(&self, parts: Option<&[(TableId, HandleRange)]>) -> Window {
        let mut window = Window { oldest: self.horizon, safe_ts: None };
        let mut narrow = |oldest: Timestamp, safe_ts: Timestamp| {
            window.oldest = window.oldest.max(oldest);
            window.safe_ts = Some(window.safe_ts.map_or(safe_ts, |others| others.min(safe_ts)));
        };
        let everything =
            parts.is_none().then(|| KeyRange { start: Default::default(), end: Default::default() });
        let ranges = parts.into_iter().flatten().map(|(table, handles)| KeyRange::of_rows(*table, handles));
        for range in ranges.chain(everything) {
            for Peer { state, .. } in self.overlapping(&range) {
                narrow(state.progress.oldest(), state.progress.safe_ts().min(settled(state)));
            }
            let is_gap = |obstacle: &Obstacle| matches!(obstacle, Obstacle::Gap { .. });
            if parts.is_some() && self.check_window(&range, Timestamp::ZERO).iter().any(is_gap) {
                narrow(Timestamp::ZERO, Timestamp::ZERO);
            }
        }
        window
    }

    /// Gives up history below `horizon`, and says how far compaction may follow. If nothing has moved since
    /// the last call, it looks at no region.
    pub fn collect(&mut self, horizon: Timestamp) -> Collectable {
        self.horizon = self.horizon.max(horizon);
        let horizon = self.horizon;
        if let Some(known) = self.reads.collectable.as_ref().filter(|known| known.horizon == horizon) {
            return known.clone();
        }
        // A version that is still to come must find any deletion that hides it.
        let limit = |Peer { state, .. }: &Peer| (state.range(), state.progress.safe_ts().min(settled(state)));
        let regions = self.ranges.values().filter_map(|id| self.peers.get(id)).map(limit).collect();
        let collectable = Collectable { horizon, regions };
        let is_final = collectable.regions.iter().all(|(_, limit)| *limit >= horizon);
        self.reads.collectable = is_final.then(|| collectable.clone());
        collectable
    }
}

/// Up to here, no committed row of the region waits for its schema.
fn settled(state: &RegionState) -> Timestamp {
    state.transactions.oldest_raw_row().map_or(Timestamp::MAX, Timestamp::previous)
}
