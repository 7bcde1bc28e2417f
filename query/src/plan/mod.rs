//! From a parsed query to a running DataFusion plan, at a small fixed cost.
//!
//! Everything that queries can share is built once: options, passes and the memory pool. A logical
//! plan depends on the catalog and on no snapshot, so a prepared statement keeps it while the catalog's
//! version stays. The physical plan holds gated views, and is made for each run.

mod passes;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{ExplainOption, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::streaming::StreamingTableExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast;
use parking_lot::Mutex;
use tideline_learner::{Catalog, Table};

use self::passes::{LogicalPasses, PhysicalPasses};
use crate::fuse::FusedAggregateExec;
use crate::mysql::Assumption;
use crate::mysql::bind::bind;
use crate::scan::ScanExec;
use crate::session::{Scope, SessionView};
use crate::table::{ScanPlanner, Source};
use crate::{Error, Settings};

/// What planning needs of a catalog.
pub(crate) trait Tables: Sync {
    /// Changes whenever a table does.
    fn version(&self) -> i64;
    /// A table or a view.
    fn find(&self, database: &str, name: &str) -> Option<&Arc<Table>>;
}

impl Tables for Arc<Catalog> {
    fn version(&self) -> i64 {
        self.version
    }

    fn find(&self, database: &str, name: &str) -> Option<&Arc<Table>> {
        self.table(database, name).or_else(|| self.view(database, name))
    }
}

/// A `SELECT` or an `EXPLAIN`.
pub(crate) struct Query {
    syntax: ast::Query,
    explain: Option<ExplainOption>,
    kept: Mutex<Option<Kept>>,
    /// The tables and columns in which a run has met a value that ends in a space.
    padded: Mutex<HashSet<(String, String)>>,
}

/// A plan and what it depends on.
struct Kept {
    catalog_version: i64,
    database: String,
    settings: Settings,
    views: Arc<[SessionView]>,
    planned: Arc<Planned>,
}

impl Query {
    pub(crate) fn new(syntax: ast::Query, explain: Option<ExplainOption>) -> Self {
        Self { syntax, explain, kept: Mutex::default(), padded: Mutex::default() }
    }
}

/// An optimised logical plan.
pub(crate) struct Planned {
    pub(crate) plan: LogicalPlan,
    /// The columns as the client sees them.
    pub(crate) schema: SchemaRef,
    /// Whether it names a table of the cluster, and so needs a timestamp.
    pub(crate) reads_rows: bool,
    /// What it is right only if the rows bear out.
    assumptions: Vec<Arc<Assumption>>,
}

pub(crate) struct Planner {
    state: SessionState,
    task: Arc<TaskContext>,
    passes: LogicalPasses,
}

impl Planner {
    pub(crate) fn new(
        threads: usize,
        memory_limit: usize,
        spill: Option<(PathBuf, u64)>,
    ) -> Result<Self, Error> {
        let mut config = SessionConfig::new().with_target_partitions(threads);
        let options = config.options_mut();
        // The scans of a join wait at the gate together, and so share one round.
        options.execution.planning_concurrency = 256;
        // A scan already feeds every thread.
        options.optimizer.enable_round_robin_repartition = false;
        // Fusion serves `min` and `max` better than a bound that moves.
        options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
        let mut runtime =
            RuntimeEnvBuilder::new().with_memory_pool(Arc::new(GreedyMemoryPool::new(memory_limit)));
        if let Some((dir, most_bytes)) = spill {
            runtime = runtime.with_temp_file_path(dir).with_max_temp_directory_size(most_bytes);
        }
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime.build_arc()?)
            .with_physical_optimizer_rules(vec![Arc::new(PhysicalPasses::new())])
            .build();
        state.mark_start_execution();
        Ok(Self { task: state.task_ctx(), state, passes: LogicalPasses::new() })
    }

    pub(crate) fn logical(
        &self,
        query: &Query,
        scope: &Scope,
        catalog: &dyn Tables,
    ) -> Result<Arc<Planned>, Error> {
        if let Some(kept) = &*query.kept.lock()
            && kept.catalog_version == catalog.version()
            && kept.database == scope.database
            && kept.settings == scope.settings
            && Arc::ptr_eq(&kept.views, &scope.views)
        {
            return Ok(kept.planned.clone());
        }
        let trust = |table: &str, column: &str| !query.padded.lock().contains(&(table.into(), column.into()));
        let mut bound = bind(&query.syntax, scope, catalog, &trust)?;
        let mut plan = self.passes.optimize(bound.plan, self.state.config_options())?;
        if let Some(options) = &query.explain {
            plan = LogicalPlanBuilder::from(plan).explain_option_format(options.clone())?.build()?;
            bound.names = plan.schema().field_names();
        }
        if let LogicalPlan::Explain(explain) = &mut plan {
            explain.logical_optimization_succeeded = true;
        }
        let field = |(name, field): (String, &Arc<Field>)| Field::new(name, field.data_type().clone(), true);
        let schema = Arc::new(Schema::new(Vec::from_iter(
            bound.names.into_iter().zip(plan.schema().fields()).map(field),
        )));
        bound.assumptions.retain(|assumption| assumption.is_used.load(Relaxed));
        let planned =
            Arc::new(Planned { plan, schema, reads_rows: bound.reads_rows, assumptions: bound.assumptions });
        *query.kept.lock() = (!bound.depends_on_time).then(|| Kept {
            catalog_version: catalog.version(),
            database: scope.database.clone(),
            settings: scope.settings.clone(),
            views: scope.views.clone(),
            planned: planned.clone(),
        });
        Ok(planned)
    }

    /// The operators of `planned`, which is the plan of `query`. If the statistics of the views that they read
    /// go against an assumption, the query is planned again without it.
    pub(crate) async fn operators(
        &self,
        mut planned: Arc<Planned>,
        (query, scope, catalog): (&Query, &Scope, &dyn Tables),
        source: impl Source + Clone + 'static,
    ) -> Result<Arc<dyn ExecutionPlan>, Error> {
        loop {
            let operators = self.physical(&planned.plan, source.clone()).await?;
            let padded = padded_columns(&operators, &planned.assumptions)?;
            if !planned.assumptions.iter().any(|assumption| padded.contains(&assumption.names())) {
                return Ok(operators);
            }
            query.padded.lock().extend(padded);
            *query.kept.lock() = None;
            planned = self.logical(query, scope, catalog)?;
        }
    }

    /// Plans the operators. `source` supplies those that read tables.
    pub(crate) async fn physical(
        &self,
        plan: &LogicalPlan,
        source: impl Source + 'static,
    ) -> Result<Arc<dyn ExecutionPlan>, Error> {
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(ScanPlanner(source))]);
        Ok(planner.create_physical_plan(plan, &self.state).await?)
    }

    pub(crate) fn reserved_bytes(&self) -> usize {
        self.task.memory_pool().reserved()
    }

    pub(crate) fn execute(&self, plan: Arc<dyn ExecutionPlan>) -> Result<SendableRecordBatchStream, Error> {
        Ok(execute_stream(plan, self.task.clone())?)
    }
}

/// The tables and columns that a plan scans, and that may have a value that ends in a space.
fn padded_columns(
    plan: &Arc<dyn ExecutionPlan>,
    assumptions: &[Arc<Assumption>],
) -> Result<HashSet<(String, String)>, Error> {
    let mut padded = HashSet::new();
    plan.apply(|operator| {
        let fused = operator.downcast_ref::<FusedAggregateExec>().map(FusedAggregateExec::scan);
        padded.extend(
            fused.or(operator.downcast_ref::<ScanExec>()).into_iter().flat_map(ScanExec::padded_columns),
        );
        // The row store has no statistics.
        if operator.is::<StreamingTableExec>() {
            padded.extend(assumptions.iter().map(|assumption| assumption.names()));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(padded)
}
