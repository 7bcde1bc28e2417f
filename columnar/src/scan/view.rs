//! A table as it was at one moment.

use std::borrow::Cow;

use super::read::Reader;
use super::{ColumnRead, Scan, ScanSpec};
use crate::segment::Segment;
use crate::stats::ColumnStats;
use crate::table::Moment;
use crate::{HandleRange, Result, Value};

/// Everything applied to a table before [`Store::view`](crate::Store::view) was called, and nothing
/// after. It keeps the files that it needs, and is cheap to clone.
#[derive(Clone)]
pub struct View {
    /// `None` for a table that the store has never heard of.
    pub(crate) moment: Option<Moment>,
}

/// What a planner wants to know about a table.
#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    /// An estimate of the live rows. Never answer a query with it.
    pub rows: u64,
    /// One for each column asked about.
    pub columns: Vec<ColumnStatistics>,
}

/// Facts about all versions of a column, visible or not, with absent values filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnStatistics {
    /// No value lies outside these, though neither need occur. `None` if there are only NULLs.
    pub bounds: Option<(Value, Value)>,
    /// No scan sees more NULLs than this.
    pub nulls: u64,
    /// An estimate from above of the distinct values, which is close if equal ones lie side by side.
    pub changes: u64,
    /// Some stored string may end in a space. It says nothing of a translated column.
    pub padded: bool,
}

impl View {
    /// Starts a scan. It only checks `spec`: the work is done by those who call [`Scan::pull`].
    pub fn scan(&self, spec: ScanSpec) -> Result<Scan> {
        Scan::new(self.moment.clone(), spec)
    }

    /// Describes the packs that overlap `range`. It adds up summaries, reading only footers, and those only once.
    pub fn statistics(&self, columns: &[ColumnRead], range: &HandleRange) -> Result<Statistics> {
        let all = self.moment.as_ref().map(Moment::segments).transpose()?.unwrap_or_default();
        let segments = &all[Segment::overlapping(&all, range)];
        let mut totals = vec![ColumnStats::default(); columns.len()];
        for run in segments.iter().flat_map(|segment| segment.runs()) {
            let (index, is_whole) = (run.index()?, range.covers(&run.summary.first, &run.summary.last));
            for (total, read) in totals.iter_mut().zip(columns) {
                match is_whole {
                    true => total.add(&index.total(read.id)),
                    false => {
                        index.overlapping(range).for_each(|number| total.add(&index.stats(number, read.id)))
                    }
                }
            }
        }
        let describe = |(read, total): (&ColumnRead, _)| {
            let ColumnStats { bounds, nulls, changes, padded, .. } =
                Reader::new(read.clone())?.shown_stats(Cow::Owned(total)).into_owned();
            Ok(ColumnStatistics { bounds, nulls, changes, padded })
        };
        let columns = columns.iter().zip(totals).map(describe).collect::<Result<_>>()?;
        Ok(Statistics { rows: segments.iter().map(|segment| segment.live_rows_in(range)).sum(), columns })
    }
}
