//! Sorts observed regions into their tables. Both are in key order, so a table costs one search.

use std::time::Duration;

use tideline_columnar::{HandleRange, TableId};
use tideline_safets::{RegionId, Timestamp};

use super::{Freshness, LockStatus, LogStatus, RegionStatus, State, Window, words};
use crate::Table;
use crate::machine::{Fault, Lag, Observation, SeenRegion, SeenTransaction};
use crate::rows::KeyRange;

/// The physical tables of `table` with their rows' keys, in key order.
pub(super) fn parts(table: &Table) -> Vec<(TableId, KeyRange)> {
    let mut ids = table.info.physical_ids();
    ids.sort_unstable();
    ids.into_iter().map(|id| (TableId(id), KeyRange::of_rows(TableId(id), &HandleRange::all()))).collect()
}

/// The items that overlap `range`, among those whose own ranges are in key order and apart.
pub(super) fn overlapping<'a, T>(items: &'a [T], of: impl Fn(&T) -> &KeyRange, range: &KeyRange) -> &'a [T] {
    let rest = &items[items.partition_point(|item| !of(item).ends_after(&range.start))..];
    &rest[..rest.partition_point(|item| range.ends_after(&of(item).start))]
}

/// One stretch of a table's keys.
enum Stretch<'a> {
    Region(&'a SeenRegion),
    Gap(KeyRange),
}

fn stretches<'a>(regions: &'a [SeenRegion], range: &KeyRange) -> Vec<Stretch<'a>> {
    let (mut stretches, mut next) = (Vec::new(), Some(&range.start));
    for region in overlapping(regions, |region| &region.range, range) {
        if let Some(start) = next.filter(|next| **next < region.range.start) {
            stretches.push(Stretch::Gap(KeyRange { start: start.clone(), end: region.range.start.clone() }));
        }
        stretches.push(Stretch::Region(region));
        next = Some(&region.range.end).filter(|end| !end.is_empty() && **end < range.end);
    }
    stretches
        .extend(next.map(|start| Stretch::Gap(KeyRange { start: start.clone(), end: range.end.clone() })));
    stretches
}

/// The parts of `range` that no region holds.
pub(super) fn gaps(regions: &[SeenRegion], range: &KeyRange) -> impl Iterator<Item = KeyRange> {
    stretches(regions, range).into_iter().filter_map(|stretch| match stretch {
        Stretch::Gap(gap) => Some(gap),
        Stretch::Region(_) => None,
    })
}

/// What is known at one moment.
pub(super) struct Scene<'a> {
    pub(super) seen: &'a Observation,
    /// The regions that PD lists in the gaps, in key order.
    pub(super) listed: &'a [(KeyRange, RegionId)],
    /// What holds back all tables.
    pub(super) stall: Option<&'a str>,
    /// On PD's clock.
    pub(super) now: Duration,
}

impl Scene<'_> {
    /// `parts` are those of one table, and `unusable` says why its definition keeps it from being served.
    pub(super) fn freshness(&self, parts: &[(TableId, KeyRange)], unusable: Option<String>) -> Freshness {
        let (mut regions, mut error) = (Vec::new(), None);
        let (mut has_gap, mut is_counted) = (false, true);
        for (id, range) in parts {
            for stretch in stretches(&self.seen.regions, range) {
                match stretch {
                    Stretch::Region(region) => {
                        let fault = Fault::worst(&region.faults, *id);
                        error = error.or_else(|| Some(fault?.cause.clone()));
                        regions.push(self.region(region, fault));
                    }
                    Stretch::Gap(gap) => {
                        let listed = overlapping(self.listed, |(range, _)| range, &gap);
                        (has_gap, is_counted) = (true, is_counted && !listed.is_empty());
                        let awaited = |(_, id): &(_, _)| RegionStatus {
                            id: *id,
                            state: State::Copying,
                            ..Default::default()
                        };
                        regions.extend(listed.iter().map(awaited));
                        error = error.or_else(|| self.refusal(&gap));
                    }
                }
            }
        }
        // Partitions may share a region. It is listed once, as it is for the worst of them.
        regions.dedup_by(|next, kept| {
            let is_same = next.id == kept.id;
            if is_same && next.state > kept.state {
                std::mem::swap(next, kept);
            }
            is_same
        });
        let worst = regions.iter().rev().max_by_key(|region| region.urgency());
        let (state, reason) = match (worst.filter(|worst| !has_gap || worst.state >= State::Blocked), &error)
        {
            _ if unusable.is_some() => (State::Stopped, unusable.clone()),
            (Some(worst), _) if worst.state == State::Stopped => (worst.state, worst.reason.clone()),
            _ if self.stall.is_some() => (State::Blocked, self.stall.map(Into::into)),
            (Some(worst), _) => (worst.state, worst.reason.clone()),
            (None, Some(refusal)) => (State::Blocked, Some(refusal.clone())),
            (None, None) => (State::Copying, None),
        };
        let here = regions.iter().filter(|region| region.log.is_some()).count();
        let all = regions.len().max(here + usize::from(has_gap)).max(1);
        Freshness {
            state,
            reason,
            error: error.or(unusable),
            progress: if is_counted { here as f64 / all as f64 } else { 0.0 },
            window: if has_gap { None } else { self.common_window(&regions) },
            lag: Lag::worst(regions.iter().filter_map(|region| region.lag)),
            regions,
        }
    }

    fn refusal(&self, gap: &KeyRange) -> Option<String> {
        let (_, id, cause) = overlapping(&self.seen.refused, |(range, ..)| range, gap).first()?;
        Some(format!("region {id} is not copied yet, as its last snapshot failed: {cause}"))
    }

    fn common_window(&self, regions: &[RegionStatus]) -> Option<Window> {
        let (oldest, safe_ts) =
            regions.iter().try_fold((Timestamp::ZERO, Timestamp::MAX), |ends, region| {
                region.window.map(|window| (window.oldest.max(ends.0), window.safe_ts.min(ends.1)))
            })?;
        self.window(oldest, safe_ts)
    }

    fn window(&self, oldest: Timestamp, safe_ts: Timestamp) -> Option<Window> {
        let window = Window { oldest, safe_ts, safe_ts_age: self.now.saturating_sub(safe_ts.physical()) };
        (safe_ts > Timestamp::ZERO && oldest <= safe_ts).then_some(window)
    }

    fn region(&self, region: &SeenRegion, fault: Option<&Fault>) -> RegionStatus {
        let locks: Vec<_> = region.transactions.iter().map(|open| self.lock(open)).collect();
        let (state, reason) = match fault {
            Some(Fault { cause, is_curable: true, .. }) => {
                (State::Blocked, Some(format!("it waits for a new snapshot after {cause}")))
            }
            Some(Fault { cause, .. }) => (State::Stopped, Some(cause.clone())),
            None => words::judge(region, &locks),
        };
        let SeenRegion { id, leader_store, committed, applied, silence, commits, .. } = *region;
        RegionStatus {
            id,
            state,
            reason,
            log: Some(LogStatus { leader_store, committed, applied, silence }),
            window: self.window(region.oldest, region.safe_ts),
            lag: words::lag_of(region),
            commits,
            locks,
        }
    }

    fn lock(&self, open: &SeenTransaction) -> LockStatus {
        LockStatus {
            start_ts: open.start_ts,
            min_commit_ts: open.earliest_commit_ts,
            locks: open.locks,
            age: self.now.saturating_sub(open.start_ts.physical()),
            ttl: open.ttl,
            primary: open.primary.clone(),
            blocks_for: open.blocks_for,
        }
    }
}
