//! One pass over the packs of a table's views, shared by the partitions of an operator.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use tideline_columnar::scan::{Pack, Predicate, Scan, ScanMetrics, ScanSpec};
use tideline_columnar::{HandleRange, View};
use tideline_safets::Timestamp;

use crate::Error;
use crate::rows::Columns;

/// The gated views of one table.
pub(crate) struct ScanInput {
    pub(crate) read_ts: Timestamp,
    /// Each with the handles for which it passed the gate.
    pub(crate) views: Vec<(View, HandleRange)>,
}

/// Hands each pack to whichever partition asks first.
pub(crate) struct Cursor {
    columns: Columns,
    scans: Vec<Scan>,
    current: AtomicUsize,
    joined: Vec<AtomicBool>,
}

impl Cursor {
    pub(super) fn new(
        input: &ScanInput,
        columns: Columns,
        filter: &[Predicate],
        partitions: usize,
    ) -> Result<Self, Error> {
        let scan = |(view, range): &(View, HandleRange)| {
            let (range, reads, filter) = (range.clone(), columns.reads.clone(), filter.to_vec());
            view.scan(ScanSpec { read_ts: input.read_ts, range, columns: reads, filter })
        };
        let scans =
            input.views.iter().map(scan).collect::<Result<_, _>>().map_err(|error| columns.explain(error))?;
        let joined = (0..partitions).map(|_| AtomicBool::new(false)).collect();
        Ok(Self { columns, scans, current: AtomicUsize::new(0), joined })
    }

    pub(crate) fn columns(&self) -> &Columns {
        &self.columns
    }

    /// Enrols a partition. One that ran again would find its packs gone, and return too few rows.
    pub(crate) fn join(&self, partition: usize) -> Result<(), Error> {
        if self.joined[partition].swap(true, Relaxed) {
            return Err(Error::unsupported(format!(
                "the plan runs one scan of {} twice",
                self.columns.table
            )));
        }
        Ok(())
    }

    /// The next pack with rows that pass the filter and `extra`.
    pub(crate) fn pull(&self, extra: &[Predicate]) -> Result<Option<Pack>, Error> {
        let mut current = self.current.load(Relaxed);
        while let Some(scan) = self.scans.get(current) {
            if let Some(pack) = scan.pull(extra).map_err(|error| self.columns.explain(error))? {
                return Ok(Some(pack));
            }
            current += 1;
            self.current.fetch_max(current, Relaxed);
        }
        Ok(None)
    }

    /// An operator's metrics, and how many packs went each way.
    pub(crate) fn metrics(&self, operator: &ExecutionPlanMetricsSet) -> MetricsSet {
        let packs = ExecutionPlanMetricsSet::new();
        let count = |name: &'static str, of: fn(ScanMetrics) -> u64| {
            let total: u64 = self.scans.iter().map(|scan| of(scan.metrics())).sum();
            MetricBuilder::new(&packs).global_counter(name).add(total as usize);
        };
        count("packs_invisible", |scan| scan.invisible);
        count("packs_pruned", |scan| scan.pruned);
        count("packs_whole", |scan| scan.whole);
        count("packs_masked", |scan| scan.cached_mask + scan.computed_mask);
        count("rows_masked", |scan| scan.masked_rows);
        count("packs_filtered", |scan| scan.filtered);
        let mut metrics = operator.clone_inner();
        packs.clone_inner().iter().for_each(|metric| metrics.push(metric.clone()));
        metrics
    }
}
