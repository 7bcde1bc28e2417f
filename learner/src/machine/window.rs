//! The lower end of the window, and how far compaction may follow it.
//!
//! One *horizon* serves all regions, so moving it touches none of them. A region's own `oldest` says only
//! what its last snapshot lacked. The horizon is saved with every checkpoint, and so with anything that was
//! compacted under it.

use std::sync::Arc;

use tideline_columnar::{HandleRange, TableId};
use tideline_safets::Timestamp;

use super::Machine;
use super::peer::Peer;
use crate::rows::KeyRange;

/// How far compaction may collect each table. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Collectable {
    horizon: Timestamp,
    /// Each region's limit, in key order.
    regions: Arc<[(KeyRange, Timestamp)]>,
}

impl Collectable {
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
    /// Gives up history below `horizon`, and says how far compaction may follow. If nothing has moved since
    /// the last call, it looks at no region.
    pub fn collect(&mut self, horizon: Timestamp) -> Collectable {
        self.horizon = self.horizon.max(horizon);
        let horizon = self.horizon;
        if let Some(known) = self.reads.collectable.as_ref().filter(|known| known.horizon == horizon) {
            return known.clone();
        }
        let limit = |Peer { state, .. }: &Peer| {
            // A version that is still to come must find any deletion that hides it.
            let settled = state.transactions.oldest_raw_row().map_or(Timestamp::MAX, Timestamp::previous);
            (state.range(), state.progress.safe_ts().min(settled))
        };
        let regions = self.ranges.values().filter_map(|id| self.peers.get(id)).map(limit).collect();
        let collectable = Collectable { horizon, regions };
        let is_final = collectable.regions.iter().all(|(_, limit)| *limit >= horizon);
        self.reads.collectable = is_final.then(|| collectable.clone());
        collectable
    }
}
