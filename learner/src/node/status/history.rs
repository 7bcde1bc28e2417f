//! The last minutes of the tables that lag, take commits or are looked at, a point for each second.
//!
//! The work of a second is in proportion to the regions of those tables. On an idle replica there is none.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tideline_cluster::Pd;
use tokio::time::MissedTickBehavior;

use super::tables::{Scene, overlapping, parts};
use super::{Brief, Freshness, Point, State};
use crate::machine::{Lag, Observation};
use crate::node::Shared;
use crate::rows::KeyRange;
use crate::{Catalog, ReadError, Result, Table};

/// How many points a table keeps, and how many quiet seconds end its history.
const SECONDS: usize = 300;
/// Past this many tables, those that lag most are followed.
const MAX_TABLES: usize = 128;
/// A table that is looked at counts as active for this long.
const LOOK_SECONDS: u64 = 5;
/// A table that is blocked with this much lag is logged.
const LOGGED_LAG: Duration = Duration::from_secs(5);
const PD_PROBE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub(super) struct Histories {
    second: u64,
    tables: BTreeMap<i64, History>,
}

#[derive(Default)]
struct History {
    points: VecDeque<Point>,
    active_until: u64,
    /// The last second in which it had a lag.
    lagged_at: Option<u64>,
    is_logged: bool,
}

impl Histories {
    pub(super) fn points(&self, table_id: i64) -> Vec<Point> {
        self.tables.get(&table_id).map(|history| history.points.iter().copied().collect()).unwrap_or_default()
    }

    pub(super) fn was_active(&self, table_id: i64) -> bool {
        let lagged_at = self.tables.get(&table_id).and_then(|history| history.lagged_at);
        lagged_at.is_some_and(|second| self.second < second + SECONDS as u64)
    }

    /// Follows a table for someone who looks at it, in the place of the quietest if need be.
    pub(super) fn look_at(&mut self, table_id: i64) {
        self.follow(table_id, self.second + LOOK_SECONDS);
    }

    fn follow(&mut self, table_id: i64, until: u64) {
        if self.tables.len() == MAX_TABLES && !self.tables.contains_key(&table_id) {
            let quietest = self.tables.iter().map(|(id, history)| (history.active_until, *id)).min();
            let Some((_, id)) = quietest.filter(|(active_until, _)| *active_until < until) else { return };
            self.tables.remove(&id);
        }
        let history = self.tables.entry(table_id).or_default();
        history.active_until = history.active_until.max(until);
    }

    /// Starts a second in which `active` tables have a lag, the worst first. Returns the tables to observe.
    fn turn(&mut self, mut active: Vec<i64>, catalog: &Catalog) -> Vec<Arc<Table>> {
        self.second += 1;
        let (now, replicated) = (self.second, |id| catalog.table_by_id(id).filter(|table| table.replicated));
        self.tables
            .retain(|id, history| now < history.active_until + SECONDS as u64 && replicated(*id).is_some());
        active.truncate(MAX_TABLES);
        // Those that are followed already go first, so that a newcomer cannot take their place.
        active.sort_by_key(|id| !self.tables.contains_key(id));
        active.into_iter().for_each(|id| self.follow(id, now));
        self.tables.keys().filter_map(|id| replicated(*id).cloned()).collect()
    }

    fn record(&mut self, table: &Table, freshness: &Freshness, at: Duration) {
        let Some(history) = self.tables.get_mut(&table.info.id) else { return };
        if history.points.len() == SECONDS {
            history.points.pop_front();
        }
        history.points.push_back(Point {
            at,
            lag: freshness.lag,
            commits: freshness.regions.iter().map(|region| region.commits).sum(),
            safe_ts_age: freshness.window.map(|window| window.safe_ts_age),
        });
        history.lagged_at = freshness.lag.map(|_| self.second).or(history.lagged_at);
        let lag = freshness.lag.map(Lag::total).unwrap_or_default();
        match &freshness.reason {
            Some(reason) if freshness.state >= State::Blocked && lag >= LOGGED_LAG && !history.is_logged => {
                tracing::warn!(table = ?table.qualified_name(), lag = %Brief(lag), "held back: {reason}");
                history.is_logged = true;
            }
            _ if freshness.state == State::Fresh && history.is_logged => {
                tracing::info!(table = ?table.qualified_name(), "fresh again");
                history.is_logged = false;
            }
            _ => {}
        }
    }
}

/// Finds the tables of a key range. It is built when first needed for a version of the schema.
#[derive(Default)]
struct Owners {
    catalog_version: Option<i64>,
    parts: Vec<(KeyRange, i64)>,
}

impl Owners {
    /// The tables of `active` regions, the worst first.
    fn of(&mut self, mut active: Vec<(KeyRange, Lag)>, catalog: &Catalog) -> Vec<i64> {
        if !active.is_empty() && self.catalog_version.replace(catalog.version) != Some(catalog.version) {
            let owned = |table: &Arc<Table>| {
                let id = table.info.id;
                parts(table).into_iter().map(move |(_, range)| (range, id))
            };
            self.parts = catalog.replicated().flat_map(owned).collect();
            self.parts.sort_by(|a, b| a.0.start.cmp(&b.0.start));
        }
        active.sort_by_key(|(_, lag)| Reverse(lag.total()));
        let owners = active.iter().flat_map(|(range, _)| overlapping(&self.parts, |(part, _)| part, range));
        let mut seen = std::collections::HashSet::new();
        owners.map(|(_, id)| *id).filter(|id| seen.insert(*id)).collect()
    }
}

/// Runs until the machine stops.
pub(in crate::node) async fn keep_history(shared: Arc<Shared>) -> Result<()> {
    let (mut seconds, mut owners) = (tokio::time::interval(Duration::from_secs(1)), Owners::default());
    seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let history = async {
        while close_second(&shared, &mut owners).await.is_ok() {
            seconds.tick().await;
        }
    };
    tokio::select! {
        () = history => Ok(()),
        () = keep_hearing_pd(shared.kv.pd()) => Ok(()),
    }
}

/// The schema watch asks PD every second, but not while it waits for TiKV. That must not look like PD's silence.
async fn keep_hearing_pd(pd: &Pd) {
    loop {
        tokio::time::sleep(PD_PROBE).await;
        if pd.time().silence >= PD_PROBE {
            let _ = pd.timestamp().await;
        }
    }
}

async fn close_second(shared: &Shared, owners: &mut Owners) -> Result<(), ReadError> {
    let (active, regions) =
        shared.mailbox.call(|machine| (machine.active_ranges(), machine.region_count())).await?;
    shared.monitor.copying.count(regions);
    let catalog = shared.schemas.latest();
    let active = owners.of(active, &catalog);
    let tables = shared.monitor.histories.lock().turn(active, &catalog);
    let tables: Vec<_> = tables.into_iter().map(|table| (parts(&table), table)).collect();
    let mut ranges: Vec<_> =
        tables.iter().flat_map(|(parts, _)| parts).map(|(_, range)| range.clone()).collect();
    ranges.sort_by(|a, b| a.start.cmp(&b.start));
    let observed = shared.mailbox.call(move |machine| {
        let regions = machine.observe_ranges(&ranges, 1);
        machine.turn_second();
        regions
    });
    let seen = Observation { regions: observed.await?, ..Observation::default() };
    let scene = Scene { seen: &seen, listed: &[], stall: None, now: shared.kv.pd().time().now };
    for (parts, table) in tables {
        let freshness = scene.freshness(&parts, None);
        shared.monitor.histories.lock().record(&table, &freshness, scene.now);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_takes_the_place_of_a_quieter_table_only() {
        let mut histories = Histories::default();
        (0..MAX_TABLES as i64).for_each(|id| histories.follow(id, if id == 7 { 1 } else { 2 }));
        histories.follow(1000, 2);
        histories.follow(1001, 2);
        let is_followed = |histories: &Histories, id| histories.tables.contains_key(&id);
        assert_eq!([7, 1000, 1001].map(|id| is_followed(&histories, id)), [false, true, false]);
        histories.look_at(1001);
        assert!(is_followed(&histories, 1001) && histories.tables.len() == MAX_TABLES);
    }
}
