//! The scan operator: the visible, passing rows of a table's views, widened to Arrow.
//!
//! Its partitions share one [`Cursor`], so they finish together however uneven the packs are. A join's keys and a
//! top-k's current bound join the filter before each pack, so rows that can no longer matter are not widened.

mod collated;
mod cursor;
mod estimate;
mod filter;
mod keys;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_expr_common::physical_expr::snapshot_generation;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::{
    Boundedness, EmissionType, SchedulingType, apply_expression_roots,
};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, Count, ExecutionPlanMetricsSet, Metric, MetricValue, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tideline_columnar::scan::{KeySet, Pack, Predicate};

pub(crate) use self::cursor::{Cursor, ScanInput};
use self::estimate::Contents;
pub(crate) use self::estimate::scalar;
pub(crate) use self::filter::Filter;
pub(crate) use self::keys::{Holding, KeyRange};
use crate::Error;
use crate::rows::Columns;
use crate::stage::Estimate;

/// A scan of fewer rows than this is not worth a second thread.
const SMALL_SCAN_ROWS: u64 = 1 << 15;
/// The first batch of a scan under a dynamic filter. Each later one may be [`BATCH_GROWTH`] times longer, so
/// that a top-k has a bound by which to reject most of its first pack cheaply.
const FIRST_BATCH_ROWS: usize = 128;
const BATCH_GROWTH: usize = 8;
/// Keys that are a greater share of a column's values would cost more to test than they save.
const MAX_KEY_SHARE: f64 = 0.75;

/// The keys that a join wants in a column.
struct Restriction {
    column: usize,
    keys: Arc<KeySet>,
    /// Of the rows, that are expected to pass.
    share: f64,
}

#[derive(Clone)]
pub(crate) struct ScanExec {
    input: Arc<ScanInput>,
    cursor: Arc<Cursor>,
    filters: Arc<[Filter]>,
    dynamic: Vec<Arc<dyn PhysicalExpr>>,
    /// At most one for each column, and the narrowest first.
    restrictions: Arc<Mutex<Vec<Restriction>>>,
    contents: Arc<Contents>,
    fetch: Option<usize>,
    is_small: bool,
    /// For each column that is read, whether a value may end in a space.
    padded: Arc<[bool]>,
    statistics: Arc<Statistics>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl ScanExec {
    /// Returns the first `width` of the columns. Each of the filters must be exact.
    pub(crate) fn new(
        input: ScanInput,
        columns: Columns,
        width: usize,
        filters: Vec<Filter>,
        keys: Option<KeyRange>,
        threads: usize,
    ) -> Result<Self, Error> {
        let predicates: Vec<_> =
            filters.iter().map(|filter| filter.exact.clone().expect("it is exact")).collect();
        let schema = Arc::new(columns.schema.project(&Vec::from_iter(0..width))?);
        let views = input.views.iter().map(|(view, range)| view.statistics(&columns.reads, range));
        let views = views.collect::<Result<Vec<_>, _>>().map_err(|error| columns.explain(error))?;
        let contents = Contents::new(columns.reads.len(), &views);
        let is_small = contents.rows.min(keys.map_or(u64::MAX, KeyRange::most_rows)) < SMALL_SCAN_ROWS;
        let partitions = if is_small { 1 } else { threads };
        let is_padded = |column: usize| views.iter().any(|view| view.columns[column].padded);
        Ok(Self {
            padded: (0..columns.reads.len()).map(is_padded).collect(),
            cursor: Arc::new(Cursor::new(&input, columns, &predicates, partitions)?),
            input: Arc::new(input),
            filters: filters.into(),
            dynamic: Vec::new(),
            fetch: None,
            is_small,
            statistics: Arc::new(contents.passing(&predicates, &schema)),
            restrictions: Arc::default(),
            contents: Arc::new(contents),
            properties: properties(schema, partitions),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// Stops each partition after `fetch` rows.
    pub(crate) fn limited(self, fetch: Option<usize>) -> Self {
        Self { fetch, ..self }
    }

    pub(crate) fn is_small(&self) -> bool {
        self.is_small
    }

    pub(crate) fn estimate(&self) -> Estimate {
        let passing = self.statistics.num_rows.get_value().copied().unwrap_or_default();
        let share: f64 = self.restrictions.lock().iter().map(|restriction| restriction.share).product();
        Estimate {
            rows: passing.min(self.fetch.unwrap_or(passing)) as f64 * share,
            whole: self.contents.rows.max(1) as f64,
            grouped: 0.0,
            distinct: self.contents.distinct[..self.schema().fields().len()].to_vec(),
        }
    }

    /// Lets the partitions that have not started drop rows whose value in `column` is not among `keys`.
    pub(crate) fn restrict(&self, column: usize, keys: &Arc<KeySet>, share: f64) {
        let mut all = self.restrictions.lock();
        let is_narrower = all.iter().all(|old| old.column != column || keys.count() < old.keys.count());
        if is_narrower && keys.count() as f64 <= MAX_KEY_SHARE * self.contents.distinct[column] {
            all.retain(|old| old.column != column);
            all.push(Restriction { column, keys: keys.clone(), share: share.min(1.0) });
            all.sort_by(|left, right| left.share.total_cmp(&right.share));
        }
    }

    /// Its table's name with that of each column that it reads in which a value may end in a space.
    pub(crate) fn padded_columns(&self) -> impl Iterator<Item = (String, String)> {
        let Columns { table, schema, .. } = self.cursor.columns();
        let padded = schema.fields().iter().zip(&*self.padded).filter(|(_, is_padded)| **is_padded);
        padded.map(|(field, _)| (table.clone(), field.name().clone()))
    }

    pub(crate) fn cursor(&self) -> &Arc<Cursor> {
        &self.cursor
    }

    /// Some pack, unfiltered, to see what form the columns take.
    pub(crate) fn sample(&self) -> Result<Option<Pack>, Error> {
        Cursor::new(&self.input, self.cursor.columns().clone(), &[], 1)?.pull(&[])
    }

    /// The selected rows of a pack, as this operator returns them.
    pub(crate) fn widen(&self, pack: &Pack) -> Result<RecordBatch, Error> {
        let schema = self.schema();
        let positions = Vec::from_iter(0..schema.fields().len());
        pack.batch(schema, &positions).map_err(|error| self.cursor.columns().explain(error))
    }
}

/// Those of a leaf whose partitions take packs as they come, and yield to other tasks between them.
pub(crate) fn properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let (order, partitioning) =
        (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(partitions));
    let properties =
        PlanProperties::new(order, partitioning, EmissionType::Incremental, Boundedness::Bounded);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// The batches of one partition.
struct Batches {
    scan: ScanExec,
    /// The dynamic filters as of `generation`, and then the restrictions.
    bounds: Vec<Predicate>,
    generation: Option<u64>,
    /// What is left of the last pack.
    rest: Option<RecordBatch>,
    batch_rows: usize,
    rows_left: usize,
    metrics: BaselineMetrics,
}

impl Batches {
    fn next_pack(&mut self) -> Result<Option<RecordBatch>, Error> {
        let ScanExec { dynamic, cursor, restrictions, .. } = &self.scan;
        let generation = Some(dynamic.iter().map(snapshot_generation).fold(0, u64::wrapping_add));
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.bounds = dynamic.iter().map(|expr| filter::loose(expr, &cursor.columns().schema)).collect();
            let among = |it: &Restriction| Predicate::Among { column: it.column, keys: it.keys.clone() };
            self.bounds.extend(restrictions.lock().iter().map(among));
        }
        cursor.pull(&self.bounds)?.map(|pack| self.scan.widen(&pack)).transpose()
    }
}

impl Iterator for Batches {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.rows_left == 0 {
            return None;
        }
        let time = self.metrics.elapsed_compute().clone();
        let _timer = time.timer();
        let mut batch = match self.rest.take().map(Ok).or_else(|| self.next_pack().transpose())? {
            Ok(batch) => batch,
            Err(error) => return Some(Err(error.into())),
        };
        let rows = self.batch_rows.min(self.rows_left);
        if rows < batch.num_rows() {
            self.rest = Some(batch.slice(rows, batch.num_rows() - rows));
            batch = batch.slice(0, rows);
        }
        self.rows_left -= batch.num_rows();
        self.batch_rows = self.batch_rows.saturating_mul(BATCH_GROWTH);
        Some(Ok(batch.record_output(&self.metrics)))
    }
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ScanExec: table={}", self.cursor.columns().table)?;
        list(f, "columns", self.schema().fields().iter().map(|field| field.name()))?;
        list(f, "filters", self.filters.iter().map(|filter| &filter.expr))?;
        list(f, "dynamic_filters", &self.dynamic)?;
        list(f, "fetch", self.fetch)
    }
}

/// Writes `, name=[a, b]`, or nothing if there are no items.
pub(crate) fn list(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    items: impl IntoIterator<Item: ToString>,
) -> fmt::Result {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { Ok(()) } else { write!(f, ", {name}=[{}]", items.join(", ")) }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "ScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.filters.iter().map(|filter| &filter.expr).chain(&self.dynamic), f)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.cursor.join(partition)?;
        let batches = Batches {
            scan: self.clone(),
            bounds: Vec::new(),
            generation: None,
            rest: None,
            batch_rows: if self.dynamic.is_empty() { usize::MAX } else { FIRST_BATCH_ROWS },
            rows_left: self.fetch.unwrap_or(usize::MAX),
            metrics: BaselineMetrics::new(&self.metrics, partition),
        };
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(self.schema(), stream::iter(batches).fuse()))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut metrics = self.cursor.metrics(&self.metrics);
        let count = Count::new();
        count.add(self.restrictions.lock().len());
        metrics.push(Arc::new(Metric::new(MetricValue::Count { name: "key_sets".into(), count }, None)));
        Some(metrics)
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(self.statistics.clone())
    }

    fn with_fetch(&self, fetch: Option<usize>) -> Option<Arc<dyn ExecutionPlan>> {
        Some(Arc::new(self.clone().limited(fetch)))
    }

    fn fetch(&self) -> Option<usize> {
        self.fetch
    }

    fn handle_child_pushdown_result(
        &self,
        phase: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let mut scan = self.clone();
        if matches!(phase, FilterPushdownPhase::Post) && self.fetch.is_none() {
            for offer in &offered.parent_filters {
                if offer.filter.exists(|expr| Ok(expr.is::<DynamicFilterPhysicalExpr>()))? {
                    scan.dynamic.push(offer.filter.clone());
                }
            }
        }
        // They are applied only in part, so those who offered them must not count on it.
        let answer = FilterPushdownPropagation::all_unsupported(offered);
        Ok(if scan.dynamic.len() > self.dynamic.len() {
            answer.with_updated_node(Arc::new(scan) as _)
        } else {
            answer
        })
    }
}
