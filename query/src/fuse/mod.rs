//! Runs a partial aggregate inside its scan, on narrow columns.
//!
//! ```text
//! Final ← Partial ← Projection* ← Scan      becomes      Final ← CoalescePartitions ← FusedAggregate
//! ```
//!
//! It applies to `sum`, `count`, `min` and `max`, and so to `avg`, of sums and products of integers and decimals, grouped
//! by nothing or by columns with few values. A pack is folded in 64-bit arithmetic if its bounds prove that
//! no step overflows. Any other pack is widened and given to the operators that were replaced. Both ways
//! yield DataFusion's own partial states, so the final aggregate cannot tell them apart.

mod fold;
mod groups;
mod kernels;
mod program;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, Count, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{TryStreamExt, stream};
use tideline_columnar::scan::Pack;

use self::fold::Folder;
use self::groups::Keys;
use self::program::Program;
use crate::scan::{self, ScanExec};

/// A partition hands on its states when it holds this many groups, which bounds its memory.
const MAX_HELD_GROUPS: usize = 4096;

/// Fuses every aggregate that can be, in a plan that no other pass has touched.
pub(crate) fn fuse_aggregates(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let fuse = |plan: Arc<dyn ExecutionPlan>| {
        let is_final = |last: &&AggregateExec| {
            matches!(last.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
        };
        let Some(last) = plan.downcast_ref::<AggregateExec>().filter(is_final) else {
            return Ok(Transformed::no(plan));
        };
        let Some(fused) = FusedAggregateExec::new(last.input())? else {
            return Ok(Transformed::no(plan));
        };
        // So few groups are not worth a repartition.
        let last = AggregateExec::try_new(
            AggregateMode::Final,
            last.group_expr().clone(),
            last.aggr_expr().to_vec(),
            last.filter_expr().to_vec(),
            Arc::new(CoalescePartitionsExec::new(Arc::new(fused))),
            last.input_schema(),
        )?;
        Ok(Transformed::yes(Arc::new(last) as _))
    };
    Ok(plan.transform_up(fuse)?.data)
}

#[derive(Clone, Debug)]
pub(crate) struct FusedAggregateExec {
    /// The partial aggregate that this replaces, down to its scan.
    plain: Arc<dyn ExecutionPlan>,
    scan: Arc<ScanExec>,
    program: Arc<Program>,
    estimated_groups: usize,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl FusedAggregateExec {
    pub(crate) fn scan(&self) -> &ScanExec {
        &self.scan
    }

    pub(crate) fn estimated_groups(&self) -> usize {
        self.estimated_groups
    }

    fn new(plain: &Arc<dyn ExecutionPlan>) -> Result<Option<Self>> {
        let Some(partial) =
            plain.downcast_ref::<AggregateExec>().filter(|it| *it.mode() == AggregateMode::Partial)
        else {
            return Ok(None);
        };
        let (mut projections, mut input) = (Vec::new(), partial.input());
        while let Some(projection) = input.downcast_ref::<ProjectionExec>() {
            projections.insert(0, projection);
            input = projection.input();
        }
        let Some(scan) = input.downcast_ref::<ScanExec>().filter(|scan| scan.fetch().is_none()) else {
            return Ok(None);
        };
        let Some(program) = Program::compile(&scan.schema(), &projections, partial) else {
            return Ok(None);
        };
        let sample = if program.keys.is_empty() { None } else { scan.sample()? };
        let keys = sample.map(|pack| Keys::of(&pack, &program.keys)).transpose();
        let estimated_groups = match keys.map_err(|error| scan.cursor().columns().explain(error))? {
            None => 1,
            Some(Some(keys)) => keys.combinations(),
            Some(None) => return Ok(None),
        };
        Ok(Some(Self {
            plain: plain.clone(),
            scan: Arc::new(scan.clone()),
            program: Arc::new(program),
            estimated_groups,
            properties: scan::properties(plain.schema(), scan.properties().partitioning.partition_count()),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }
}

/// The work of one partition.
struct Partition {
    exec: FusedAggregateExec,
    context: Arc<TaskContext>,
    folder: Folder,
    metrics: BaselineMetrics,
    folded: Count,
    widened: Count,
}

impl Partition {
    /// Folds packs until there are states to hand on. `None` once there are no more.
    async fn next_states(&mut self) -> Result<Option<SendableRecordBatchStream>> {
        let cursor = self.exec.scan.cursor();
        while self.folder.groups() < MAX_HELD_GROUPS {
            tokio::task::coop::consume_budget().await;
            let _timer = self.metrics.elapsed_compute().timer();
            let Some(pack) = cursor.pull(&[])? else { break };
            if !self.folder.fold(&pack).map_err(|error| cursor.columns().explain(error))? {
                self.widened.add(1);
                return self.plain_states(&pack).map(Some);
            }
            self.folded.add(1);
        }
        if self.folder.groups() == 0 {
            return Ok(None);
        }
        let states = self.folder.take_states(self.exec.schema());
        Ok(Some(Box::pin(RecordBatchStreamAdapter::new(self.exec.schema(), stream::iter([states])))))
    }

    fn plain_states(&self, pack: &Pack) -> Result<SendableRecordBatchStream> {
        let batch = self.exec.scan.widen(pack)?;
        let rows = MemorySourceConfig::try_new_exec(&[vec![batch]], self.exec.scan.schema(), None)?;
        let swap = |plan: Arc<dyn ExecutionPlan>| {
            Ok(if plan.is::<ScanExec>() {
                Transformed::yes(rows.clone() as _)
            } else {
                Transformed::no(plan)
            })
        };
        self.exec.plain.clone().transform_up(swap)?.data.execute(0, self.context.clone())
    }
}

impl DisplayAs for FusedAggregateExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FusedAggregateExec: scan=({:?})", self.scan)?;
        let partial = self.plain.downcast_ref::<AggregateExec>().ok_or(fmt::Error)?;
        scan::list(f, "gby", partial.group_expr().expr().iter().map(|(_, name)| name))?;
        scan::list(f, "aggr", partial.aggr_expr().iter().map(|aggregate| aggregate.name()))
    }
}

impl ExecutionPlan for FusedAggregateExec {
    fn name(&self) -> &str {
        "FusedAggregateExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.scan.cursor().join(partition)?;
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let output_rows = metrics.output_rows().clone();
        let work = Partition {
            exec: self.clone(),
            context,
            folder: Folder::new(self.program.clone()),
            metrics,
            folded: MetricBuilder::new(&self.metrics).counter("packs_folded", partition),
            widened: MetricBuilder::new(&self.metrics).counter("packs_widened", partition),
        };
        let states = stream::try_unfold(work, |mut work| async move {
            work.next_states().await.map(|states| states.map(|states| (states, work)))
        });
        let states =
            states.try_flatten().inspect_ok(move |batch: &RecordBatch| output_rows.add(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), futures::StreamExt::fuse(states))))
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.scan.cursor().metrics(&self.metrics))
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let unknown = Statistics::new_unknown(&self.schema());
        Ok(Arc::new(unknown.with_num_rows(Precision::Inexact(self.estimated_groups))))
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.scan.apply_expressions(f)
    }
}
