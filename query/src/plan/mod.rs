//! From a parsed query to a running DataFusion plan, at a small fixed cost.
//!
//! Everything that queries can share is built once: functions, options, passes and the memory pool. A logical
//! plan depends on the catalog and on no snapshot, so a prepared statement keeps it while the catalog's
//! version stays. The physical plan holds gated views, and is made for each run.

mod names;
pub(crate) mod overflow;
mod passes;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::execution::context::SQLOptions;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::Statement;
use parking_lot::Mutex;

pub(crate) use self::names::Tables;
use self::names::{Names, Usage};
use self::passes::{LogicalPasses, PhysicalPasses};
use crate::Error;
use crate::session::Scope;
use crate::table::{ScanPlanner, Source};

/// A `SELECT` or an `EXPLAIN`.
pub(crate) struct Query {
    statement: Statement,
    /// The aliases as typed, since the planner lower-cases them.
    aliases: Vec<String>,
    kept: Mutex<Option<Kept>>,
}

/// A plan and what it depends on.
struct Kept {
    catalog_version: i64,
    scope: Scope,
    planned: Arc<Planned>,
}

impl Query {
    pub(crate) fn new(statement: Statement, aliases: Vec<String>) -> Self {
        Self { statement, aliases, kept: Mutex::default() }
    }
}

/// An optimised logical plan.
pub(crate) struct Planned {
    pub(crate) plan: LogicalPlan,
    /// The columns as the client sees them.
    pub(crate) schema: SchemaRef,
    /// Whether it names a table of the cluster, and so needs a timestamp.
    pub(crate) reads_rows: bool,
}

pub(crate) struct Planner {
    state: SessionState,
    task: Arc<TaskContext>,
    passes: LogicalPasses,
}

impl Planner {
    pub(crate) fn new(threads: usize, memory_limit: usize) -> Result<Self, Error> {
        let mut config = SessionConfig::new().with_target_partitions(threads);
        let options = config.options_mut();
        // As in MySQL, 0.1 is exact and NULL sorts first.
        options.sql_parser.parse_float_as_decimal = true;
        options.sql_parser.default_null_ordering = "nulls_min".into();
        options.execution.enable_recursive_ctes = false;
        // A scan already feeds every thread.
        options.optimizer.enable_round_robin_repartition = false;
        // Fusion serves `min` and `max` better than a bound that moves.
        options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
        let pool = Arc::new(GreedyMemoryPool::new(memory_limit));
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc()?)
            .with_default_features()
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
            && kept.scope.database == scope.database
            && kept.scope.settings == scope.settings
            && Arc::ptr_eq(&kept.scope.views, &scope.views)
        {
            return Ok(kept.planned.clone());
        }
        let usage = Usage::default();
        let names = Names {
            state: &self.state,
            catalog,
            database: &scope.database,
            views: &scope.views,
            settings: &scope.settings,
            usage: &usage,
        };
        let plan = names.plan(query.statement.clone())?;
        // `SELECT ... INTO` plans as DDL.
        let queries_only =
            SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
        queries_only.verify_plan(&plan)?;
        usage.refuse_unreadable_columns(&plan)?;
        let plan = self.passes.optimize(plan, self.state.config_options())?;
        let field = |field: &Arc<Field>| {
            let alias = query.aliases.iter().find(|alias| alias.to_lowercase() == *field.name());
            let name = alias.cloned().or_else(|| usage.declared_name(field.name()));
            Field::new(name.unwrap_or_else(|| field.name().clone()), field.data_type().clone(), true)
        };
        let schema = Arc::new(Schema::new(plan.schema().fields().iter().map(field).collect::<Vec<_>>()));
        let planned = Arc::new(Planned { plan, schema, reads_rows: usage.reads_rows() });
        if !usage.depends_on_time() {
            let kept =
                Kept { catalog_version: catalog.version(), scope: scope.clone(), planned: planned.clone() };
            *query.kept.lock() = Some(kept);
        }
        Ok(planned)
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
