//! What is left of the initial copy: the regions that PD lists where we have none, and the pace so far.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tideline_cluster::Pd;
use tideline_columnar::TableId;
use tideline_safets::RegionId;

use super::PD_PATIENCE;
use super::tables::overlapping;
use crate::Catalog;
use crate::rows::KeyRange;

/// PD's list changes only by splits and merges, so however many ask, it is fetched this seldom.
const LISTING_LIFE: Duration = Duration::from_secs(5);
const SCANS_AT_ONCE: usize = 16;
/// The seconds over which the pace is taken.
const PACE_SECONDS: usize = 60;

/// Regions in key order.
type Listing = Arc<[(KeyRange, RegionId)]>;

#[derive(Default)]
pub(super) struct Copying {
    listing: Mutex<Option<(Instant, Listing)>>,
    /// How many regions were here at each of the last seconds.
    counts: Mutex<VecDeque<usize>>,
}

impl Copying {
    /// PD's regions in `gaps`, as far as it names them in time.
    pub(super) async fn list(&self, pd: &Pd, catalog: &Catalog, gaps: Vec<(TableId, KeyRange)>) -> Listing {
        let covers = |listing: &Listing| {
            gaps.iter().all(|(_, gap)| !overlapping(listing, |(range, _)| range, gap).is_empty())
        };
        self.listing.lock().take_if(|(at, _)| at.elapsed() >= LISTING_LIFE);
        if let Some((_, listing)) = self.listing.lock().clone().filter(|(_, listing)| covers(listing)) {
            return listing;
        }
        let scan =
            |span: KeyRange| async move { pd.regions(&span.start, &span.end).await.unwrap_or_default() };
        let scans = stream::iter(spans(catalog, gaps)).map(scan).buffered(SCANS_AT_ONCE);
        let found = scans.take_until(tokio::time::sleep(PD_PATIENCE)).concat().await;
        let regions = found.into_iter().filter_map(|listed| listed.region);
        let mut regions: Vec<_> =
            regions.map(|region| (KeyRange::of_region(&region), RegionId(region.id))).collect();
        regions.dedup_by_key(|(_, id)| *id);
        self.listing.lock().insert((Instant::now(), regions.into())).1.clone()
    }

    /// Takes the number of regions, once a second.
    pub(super) fn count(&self, regions: usize) {
        let mut counts = self.counts.lock();
        if counts.len() > PACE_SECONDS {
            counts.pop_front();
        }
        counts.push_back(regions);
    }

    /// How long `missing` regions will take. The time before the first of the recent ones came is left out.
    pub(super) fn estimate(&self, missing: usize) -> Option<Duration> {
        let counts = self.counts.lock();
        let (first, last) = (*counts.front()?, *counts.back()?);
        let seconds = counts.iter().skip_while(|count| **count <= first).count();
        (missing > 0 && last > first)
            .then(|| Duration::from_secs_f64((missing * seconds) as f64 / (last - first) as f64))
    }
}

/// Joins gaps into few scans, none of which crosses a table that is not replicated: that may be huge.
fn spans(catalog: &Catalog, mut gaps: Vec<(TableId, KeyRange)>) -> Vec<KeyRange> {
    let others = catalog.tables().filter(|table| !table.replicated);
    let others: BTreeSet<_> = others.flat_map(|table| table.info.physical_ids()).map(TableId).collect();
    gaps.sort_by_key(|(id, _)| *id);
    let runs = gaps.chunk_by(|(before, _), (after, _)| others.range(before..after).next().is_none());
    runs.map(|run| KeyRange { start: run[0].1.start.clone(), end: run[run.len() - 1].1.end.clone() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_goes_by_the_pace_since_regions_began_to_come() {
        let copying = Copying::default();
        (0..100).for_each(|_| copying.count(7));
        assert_eq!(copying.estimate(30), None);
        [9, 9, 13].into_iter().for_each(|regions| copying.count(regions));
        assert_eq!(copying.estimate(30), Some(Duration::from_secs(15)));
        (0..=PACE_SECONDS).for_each(|_| copying.count(13));
        assert_eq!(copying.estimate(30), None);
    }
}
