//! Reading: a [`View`] gives a [`Scan`], from which any number of threads pull [`Pack`]s.
//!
//! ```text
//! let scan = view.scan(ScanSpec { read_ts, range, columns, filter })?;
//! while let Some(pack) = scan.pull(&[])? {       // on each thread
//!     pack.batch(schema.clone(), &[0, 2])?;      // passing rows, in their shown types
//!     (pack.narrow(0)?, pack.selection());       // or the cached column itself
//! }
//! ```
//!
//! The first pulls settle the marks that apply left pending. After that each pack stands alone, and
//! nothing is merged by key: its timestamps and marks say which rows are visible, its statistics
//! may prune it or pass it whole, and what is left of the filter runs on its narrow columns.

mod filter;
mod key_set;
mod like;
pub(crate) mod mask;
pub(crate) mod narrow;
mod pack;
mod predicate;
pub(crate) mod read;
mod view;
mod visibility;
mod widen;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tideline_safets::Timestamp;

pub use self::key_set::{KeySet, bounds};
pub use self::like::Pattern;
use self::mask::Mask;
pub use self::narrow::{Frame, Narrow, NarrowValues, Offsets, Strings};
pub use self::pack::{Pack, Selection};
use self::predicate::Verdict;
pub use self::predicate::{Predicate, ValueSet};
use self::read::Reader;
pub use self::read::{ColumnRead, Translation};
pub use self::view::{ColumnStatistics, Statistics, View};
use self::visibility::{Source, Visibility};
use crate::segment::Segment;
use crate::stats::ColumnStats;
use crate::table::Moment;
pub use crate::value::{Comparison, FloatKey, Value};
use crate::{HandleRange, Result};

/// What to scan.
#[derive(Clone, Debug)]
pub struct ScanSpec {
    /// Each row is seen in its newest version at or below this.
    pub read_ts: Timestamp,
    /// Only these handles.
    pub range: HandleRange,
    /// Every column that is filtered on or taken from a pack. The scan fails on a value that the shown type
    /// cannot hold, unless its row is ruled out without it or the column is [lenient](ColumnRead::lenient).
    pub columns: Vec<ColumnRead>,
    /// Conditions that must all hold.
    pub filter: Vec<Predicate>,
}

/// How many packs went each way so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanMetrics {
    /// Passed over because none of their versions can be visible.
    pub invisible: u64,
    /// Ruled out by their statistics.
    pub pruned: u64,
    /// Wholly visible, at no cost.
    pub whole: u64,
    /// Masked by the bitmap that is kept for reads at or above their newest change.
    pub cached_mask: u64,
    /// Masked by comparing timestamps.
    pub computed_mask: u64,
    /// Of the last three, those on which statistics left some predicate to be evaluated.
    pub filtered: u64,
    /// The versions in range that those masks hid.
    pub masked_rows: u64,
}

/// A cursor over packs, in no promised order. Share it between threads: each pack goes to one.
pub struct Scan {
    moment: Option<Moment>,
    read_ts: Timestamp,
    range: HandleRange,
    readers: Arc<[Reader]>,
    filter: Vec<Predicate>,
    next_segment: AtomicUsize,
    plan: OnceLock<Result<Plan>>,
    next_pack: AtomicUsize,
    metrics: Mutex<ScanMetrics>,
}

/// The packs that overlap the range, each as a position in `sources` and its number there.
#[derive(Default)]
struct Plan {
    sources: Vec<Source>,
    packs: Vec<(usize, usize)>,
}

impl Scan {
    fn new(moment: Option<Moment>, spec: ScanSpec) -> Result<Scan> {
        let readers: Arc<[Reader]> = spec.columns.into_iter().map(Reader::new).collect::<Result<_>>()?;
        spec.filter.iter().try_for_each(|predicate| predicate.check(&readers))?;
        Ok(Scan {
            moment,
            read_ts: spec.read_ts,
            range: spec.range,
            readers,
            filter: Predicate::arrange(spec.filter),
            next_segment: AtomicUsize::new(0),
            plan: OnceLock::new(),
            next_pack: AtomicUsize::new(0),
            metrics: Mutex::default(),
        })
    }

    /// The next pack with a selected row, or `None` once all are handed out. It may read files.
    ///
    /// `extra` joins the filter for this pull alone: a top-k's current bound, or a join's keys.
    /// After an error the scan's result is incomplete, whatever later pulls return.
    pub fn pull(&self, extra: &[Predicate]) -> Result<Option<Pack>> {
        extra.iter().try_for_each(|predicate| predicate.check(&self.readers))?;
        let plan = self.plan()?;
        while let Some(&(source, number)) = plan.packs.get(self.next_pack.fetch_add(1, Relaxed)) {
            if let Some(pack) = self.select(&plan.sources[source], number, extra)? {
                return Ok(Some(pack));
            }
        }
        Ok(None)
    }

    /// What the scan has done so far, over all threads.
    pub fn metrics(&self) -> ScanMetrics {
        *self.metrics.lock()
    }

    fn plan(&self) -> Result<&Plan> {
        let plan = match self.plan.get() {
            Some(plan) => plan,
            None => {
                let all = self.moment.as_ref().map(Moment::segments).transpose()?.unwrap_or_default();
                let segments = &all[Segment::overlapping(&all, &self.range)];
                // Threads that arrive together share out the lookups before one of them lists the packs.
                while let Some(segment) = segments.get(self.next_segment.fetch_add(1, Relaxed)) {
                    segment.settle()?;
                }
                self.plan.get_or_init(|| self.list_packs(segments))
            }
        };
        plan.as_ref().map_err(Clone::clone)
    }

    fn list_packs(&self, segments: &[Arc<Segment>]) -> Result<Plan> {
        let mut plan = Plan::default();
        for segment in segments {
            let (settled, range) = (segment.settle()?, segment.range.intersect(&self.range));
            for run in segment.runs() {
                let index = run.index()?;
                for reader in self.readers.iter() {
                    index.stored_type(reader.read.id).map_or(Ok(()), |stored| reader.check_type(stored))?;
                }
                let packs: Range<usize> = index.overlapping(&range);
                plan.packs.extend(packs.map(|number| (plan.sources.len(), number)));
                let (run, segment, settled) = (run.clone(), segment.clone(), settled.clone());
                plan.sources.push(Source { run, segment, settled, range: range.clone() });
            }
        }
        Ok(plan)
    }

    fn select(&self, source: &Source, number: usize, extra: &[Predicate]) -> Result<Option<Pack>> {
        let index = source.run.index()?;
        let info = &index.packs[number];
        let visibility = source.classify(info, number, self.read_ts);
        if visibility == Visibility::None {
            self.metrics.lock().invisible += 1;
            return Ok(None);
        }
        let visible = || source.visible_rows(info, number, self.read_ts, visibility);

        let mut stats: Vec<Cow<ColumnStats>> = Vec::with_capacity(self.readers.len());
        let mut suspects = Vec::new();
        for (column, reader) in self.readers.iter().enumerate() {
            let stored = index.stats(number, reader.read.id);
            suspects.extend(reader.may_fail(&stored).then_some(column));
            stats.push(reader.shown_stats(stored));
        }
        let mut undecided = Vec::new();
        for predicate in extra.iter().chain(&self.filter) {
            match predicate.verdict(&stats) {
                Verdict::None => {
                    self.metrics.lock().pruned += 1;
                    return Ok(None);
                }
                Verdict::Unknown => undecided.push(predicate),
                Verdict::All => {}
            }
        }

        undecided.sort_by_key(|predicate| predicate.cost());

        let mut mask = visible()?;
        let masked_rows = match &mask {
            Some(mask) => source.run.clip(number, &source.range)?.len() - mask.count(),
            None => 0,
        };
        self.metrics.lock().count(visibility, !undecided.is_empty(), masked_rows);
        let column = |column: usize| source.run.narrow(number, &self.readers[column]);
        let check =
            |at: usize, rows: &Option<Mask>| self.readers[at].check_rows(&*column(at)?, rows.as_ref());
        for predicate in undecided {
            let candidates = if suspects.is_empty() { None } else { mask.clone() };
            let checked = |at: usize| {
                if suspects.contains(&at) {
                    check(at, &candidates)?;
                }
                column(at)
            };
            predicate.retain(mask.get_or_insert_with(|| Mask::all(info.rows)), &checked)?;
        }
        if mask.as_ref().is_none_or(|mask| !mask.is_empty()) {
            suspects.iter().try_for_each(|at| check(*at, &mask))?;
        }
        Ok(Pack::new(&source.run, number, &self.readers, info.rows, mask))
    }
}

impl ScanMetrics {
    fn count(&mut self, visibility: Visibility, filtered: bool, masked_rows: usize) {
        self.masked_rows += masked_rows as u64;
        self.whole += u64::from(visibility == Visibility::Whole);
        self.cached_mask += u64::from(visibility == Visibility::Latest);
        self.computed_mask += u64::from(visibility == Visibility::Past);
        self.filtered += u64::from(filtered);
    }
}
