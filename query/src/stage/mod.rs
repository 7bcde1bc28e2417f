//! Joins and grouping, as operators that settle how to run once they have seen some of their input.
//!
//! ```text
//! Projection ← HashJoin ← HashJoin ← Scan a      becomes      InnerJoin ← Scan a, Scan b, Scan c
//! Final ← Partial ← rows                         becomes      Group ← rows
//! ```
//!
//! A *stage* starts none of its inputs until it wants their rows. By then it has read the smaller ones, and
//! has handed their keys to the scans of the others, which so return few rows that will not match. What a
//! stage holds goes to disk when memory runs short. What no stage can do is left to DataFusion's operators.

mod estimate;
mod flow;
mod group;
pub(crate) mod integers;
mod join;
mod pile;

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet, SpillMetrics};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;

pub(crate) use self::estimate::Estimate;
use self::flow::{Batches, Flow};
pub(crate) use self::pile::compact_array;
use crate::{Error, scan};

type Plan = Arc<dyn ExecutionPlan>;
type Expr = Arc<dyn PhysicalExpr>;

/// Makes a stage of every join and grouping that can be one, in a plan that none of DataFusion's passes has touched.
pub(crate) fn make_stages(plan: Plan) -> Result<Plan> {
    let replace = |plan: Plan| {
        let staged = join::inner(&plan).or_else(|| join::lopsided(&plan)).or_else(|| group::group(&plan));
        Ok(match staged {
            Some((stage, inputs)) => {
                let properties = scan::properties(plan.schema(), widest_leaf(&plan));
                Transformed::yes(StageExec::over(stage, inputs, properties))
            }
            None => Transformed::no(plan),
        })
    };
    Ok(plan.transform_down(replace)?.data)
}

fn widest_leaf(plan: &Plan) -> usize {
    let own = || plan.output_partitioning().partition_count().max(1);
    plan.children().into_iter().map(widest_leaf).max().unwrap_or_else(own)
}

#[async_trait]
trait Stage: fmt::Display + Send + Sync {
    fn name(&self) -> &'static str;

    fn expressions(&self) -> Vec<Expr>;

    fn estimate(&self, inputs: &[Estimate]) -> Estimate;

    /// The inputs, each with a column, that may drop rows by the values that `column` of the output will have.
    fn sources(&self, column: usize) -> Vec<(usize, usize)>;

    /// Does all that must come before the first row. The batches need to agree with the plan only in their types.
    async fn open(self: Arc<Self>, inputs: Vec<Plan>, run: Run) -> Result<Flow>;
}

/// What one run of a stage works with.
#[derive(Clone)]
struct Run {
    context: Arc<TaskContext>,
    metrics: ExecutionPlanMetricsSet,
    spills: SpillMetrics,
    threads: usize,
}

impl Run {
    fn reservation(&self, name: &'static str) -> MemoryReservation {
        MemoryConsumer::new(name).register(self.context.memory_pool())
    }

    /// That of all queries together.
    fn memory_limit(&self) -> usize {
        match self.context.memory_pool().memory_limit() {
            MemoryLimit::Finite(bytes) => bytes,
            MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
        }
    }

    fn count(&self, name: &'static str, more: usize) {
        MetricBuilder::new(&self.metrics).global_counter(name).add(more);
    }
}

/// The streams that no partition has taken yet.
type Opening = Shared<BoxFuture<'static, Result<Arc<Mutex<Vec<Batches>>>, Error>>>;

pub(crate) struct StageExec {
    stage: Arc<dyn Stage>,
    inputs: Vec<Plan>,
    opening: OnceLock<Opening>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl StageExec {
    fn over(stage: Arc<dyn Stage>, inputs: Vec<Plan>, properties: Arc<PlanProperties>) -> Plan {
        Arc::new(Self { stage, inputs, opening: OnceLock::new(), properties, metrics: Default::default() })
    }

    fn open(&self, context: Arc<TaskContext>) -> Opening {
        let threads = self.properties.partitioning.partition_count();
        let spills = SpillMetrics::new(&self.metrics, 0);
        let run = Run { context, metrics: self.metrics.clone(), spills, threads };
        let flow = self.stage.clone().open(self.inputs.clone(), run);
        flow.map_ok(move |flow| Arc::new(Mutex::new(flow.into_streams(threads)))).err_into().boxed().shared()
    }
}

impl fmt::Debug for StageExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for StageExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.stage.name(), self.stage)
    }
}

impl ExecutionPlan for StageExec {
    fn name(&self) -> &str {
        self.stage.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Self::over(self.stage.clone(), inputs, self.properties.clone()))
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.stage.expressions(), f)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let opening = self.opening.get_or_init(|| self.open(context)).clone();
        let take = |streams: Arc<Mutex<Vec<Batches>>>| {
            streams.lock().pop().ok_or_else(|| Error::internal("the plan runs one operator twice"))
        };
        let batches = opening.map(move |streams| Ok(take(streams?)?)).try_flatten_stream();
        let (schema, rows) = (self.schema(), MetricBuilder::new(&self.metrics).output_rows(partition));
        let named = move |batch| flow::renamed(&schema, batch?);
        let batches = batches.map(named).inspect_ok(move |batch| rows.add(batch.num_rows())).fuse();
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(self.schema(), batches))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let rows = Precision::Inexact(Estimate::of(self).rows as usize);
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}

fn types(schema: &SchemaRef) -> impl Iterator<Item = &arrow::datatypes::DataType> {
    schema.fields().iter().map(|field| field.data_type())
}
