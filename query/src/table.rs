//! A table of the cluster in a logical plan, and the operators that read it at a snapshot.
//!
//! The table takes every filter on its own rows. When the operators are planned, those that `columnar` can
//! evaluate go into the scan, and the rest into a filter right above it.

use std::any::Any;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, LogicalPlan, TableProviderFilterPushDown, TableScan, TableSource, UserDefinedLogicalNode,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, conjunction_opt, create_physical_expr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExecBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::future::{try_join, try_join_all};
use futures::{StreamExt, stream};
use tideline_codec::schema::{HandleKind, TableInfo};
use tideline_columnar::{HandleRange, TableId};
use tideline_learner::{ReadError, Replica, Snapshot, Table};

use crate::rows::{self, Columns, Rows};
use crate::scan::{Filter, Holding, KeyRange, ScanExec, ScanInput};
use crate::system::{self, SystemTable};
use crate::{Error, ReadEngine, Settings};

/// A replicated table, as of the catalog that the query was planned with.
pub(crate) struct ClusterTable {
    pub(crate) table: Arc<Table>,
    schema: SchemaRef,
    settings: Settings,
}

impl ClusterTable {
    pub(crate) fn new(table: Arc<Table>, settings: &Settings) -> Self {
        Self { schema: rows::schema(&table.info, settings), table, settings: settings.clone() }
    }
}

impl TableSource for ClusterTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| {
            let reaches_out = filter
                .exists(|expr| Ok(is_subquery(expr) || matches!(expr, Expr::OuterReferenceColumn(..))))?;
            Ok(if reaches_out {
                TableProviderFilterPushDown::Unsupported
            } else {
                TableProviderFilterPushDown::Exact
            })
        };
        filters.iter().map(support).collect()
    }
}

pub(crate) fn is_subquery(expr: &Expr) -> bool {
    matches!(expr, Expr::Exists(_) | Expr::InSubquery(_) | Expr::ScalarSubquery(_) | Expr::SetComparison(_))
}

/// What one scan of a table asks for.
pub(crate) struct Request {
    table: Arc<Table>,
    /// The projected columns, and then those that are only filtered on.
    columns: Columns,
    projected: usize,
    filters: Vec<Filter>,
    keys: Option<KeyRange>,
    fetch: Option<usize>,
}

impl Request {
    /// `None` if the scan is not of a [`ClusterTable`].
    fn new(
        scan: &TableScan,
        session: &dyn Session,
        context: &PhysicalPlanningContext,
    ) -> Result<Option<Self>> {
        let Some(ClusterTable { table, schema, settings }) =
            (scan.source.as_ref() as &dyn Any).downcast_ref()
        else {
            return Ok(None);
        };
        let mut positions = scan.projection.clone().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let projected = positions.len();
        for column in scan.filters.iter().flat_map(Expr::column_refs) {
            let position = schema.index_of(&column.name)?;
            if !positions.contains(&position) {
                positions.push(position);
            }
        }
        positions[projected..].sort_unstable();
        let columns = Columns::new(&table.info, schema, &positions, settings)?;
        let named = DFSchema::try_from(columns.schema.clone())?;
        let filter = |filter: &Expr| {
            let expr = create_physical_expr(
                &unnormalize_col(filter.clone()),
                &named,
                session.execution_props(),
                context,
            )?;
            Ok(Filter::new(expr, &columns.schema))
        };
        let filters = scan.filters.iter().map(filter).collect::<Result<Vec<_>>>()?;
        let keys = key_range(&table.info, &columns, &filters)?;
        Ok(Some(Self { table: table.clone(), columns, projected, filters, keys, fetch: scan.fetch }))
    }

    /// The pieces of the table that can hold a passing row.
    pub(crate) fn parts(&self) -> Vec<(TableId, HandleRange)> {
        let ranges = self.keys.map_or_else(|| vec![HandleRange::all()], KeyRange::handles);
        let predicates = self.filters.iter().filter_map(|filter| filter.exact.as_ref());
        let physical = crate::partitions::prune(&self.table.info, &self.columns, predicates).into_iter();
        physical.flat_map(|id| ranges.iter().map(move |range| (TableId(id), range.clone()))).collect()
    }

    /// Reads the replica's views of [`Self::parts`].
    pub(crate) fn over_views(self, input: ScanInput, threads: usize) -> Result<Arc<dyn ExecutionPlan>> {
        let (pushed, rest): (Vec<_>, Vec<_>) =
            self.filters.into_iter().partition(|filter| filter.exact.is_some());
        let rest: Vec<_> = rest.into_iter().map(|filter| filter.expr).collect();
        let needed = rest.iter().flat_map(collect_columns).map(|column| column.index() + 1);
        let width = needed.fold(self.projected, usize::max);
        let scan = ScanExec::new(input, self.columns, width, pushed, self.keys, threads)?;
        let scan = scan.limited(self.fetch.filter(|_| rest.is_empty()));
        filtered(Arc::new(scan), rest, self.projected)
    }

    fn over_rowstore(self, snapshot: Snapshot) -> Result<Arc<dyn ExecutionPlan>> {
        let (schema, parts) = (self.columns.schema.clone(), self.parts());
        let rows = Arc::new(Rows::of(&self.table.info, self.columns)?);
        let pages =
            Arc::new(RowstorePages { snapshot, table: self.table, parts, rows, schema: schema.clone() });
        let scan = StreamingTableExec::try_new(schema, vec![pages], None, [], false, None)?;
        filtered(Arc::new(scan), self.filters.into_iter().map(|filter| filter.expr).collect(), self.projected)
    }
}

/// What the filters say of an integer that is the handle, or its start.
fn key_range(table: &TableInfo, columns: &Columns, filters: &[Filter]) -> Result<Option<KeyRange>, Error> {
    let (key, holding) = match table.handle_kind().map_err(Error::unsupported)? {
        HandleKind::Int(key) => (key, Holding::Whole),
        HandleKind::Common(keys) if keys[0].field_type.is_integer() => (keys[0], Holding::First),
        HandleKind::Common(_) | HandleKind::Hidden => return Ok(None),
    };
    let position = columns.reads.iter().position(|read| read.id.0 == key.id);
    Ok(position.map(|position| {
        let predicates = filters.iter().filter_map(|filter| filter.exact.as_ref());
        KeyRange::new(position, (holding, key.stored_type().is_unsigned_integer()), predicates)
    }))
}

/// Applies `filters`, if any, and keeps the first `projected` columns.
fn filtered(
    scan: Arc<dyn ExecutionPlan>,
    filters: Vec<Arc<dyn PhysicalExpr>>,
    projected: usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let Some(predicate) = conjunction_opt(filters) else {
        return Ok(scan);
    };
    Ok(Arc::new(
        FilterExecBuilder::new(predicate, scan).apply_projection(Some((0..projected).collect()))?.build()?,
    ))
}

/// Where one run of a query gets its rows.
#[async_trait]
pub(crate) trait Source: Send + Sync {
    async fn read(&self, request: Request, threads: usize) -> Result<Arc<dyn ExecutionPlan>>;
    async fn system(&self, table: &SystemTable) -> Result<RecordBatch, Error>;
}

/// Reads all of a query's tables at the same snapshot.
#[derive(Clone)]
pub(crate) struct Reader {
    pub(crate) replica: Replica,
    pub(crate) queries: crate::Queries,
    pub(crate) snapshot: Snapshot,
    pub(crate) settings: Settings,
}

#[async_trait]
impl Source for Reader {
    async fn read(&self, request: Request, threads: usize) -> Result<Arc<dyn ExecutionPlan>> {
        if self.settings.read_engine == ReadEngine::Rowstore {
            return request.over_rowstore(self.snapshot.clone());
        }
        let table = &request.table;
        let views = request.parts().into_iter().map(|(physical, range)| async move {
            self.snapshot.view(table, physical, range.clone()).await.map(|view| (view, range))
        });
        match try_join(try_join_all(views), self.snapshot.read_ts()).await {
            Ok((views, read_ts)) => request.over_views(ScanInput { views, read_ts }, threads),
            Err(ReadError::Timeout { .. }) if self.settings.rowstore_fallback => {
                request.over_rowstore(self.snapshot.clone())
            }
            Err(error) => Err(Error::from(error).into()),
        }
    }

    async fn system(&self, table: &SystemTable) -> Result<RecordBatch, Error> {
        (table.rows)(self).await
    }
}

/// Lets DataFusion's planner ask a [`Source`] for its scans.
pub(crate) struct ScanPlanner<S>(pub(crate) S);

#[async_trait]
impl<S: Source> ExtensionPlanner for ScanPlanner<S> {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        _: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        _: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        Ok(None)
    }

    async fn plan_table_scan(
        &self,
        _: &dyn PhysicalPlanner,
        scan: &TableScan,
        session: &dyn Session,
        context: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let plan = match Request::new(scan, session, context)? {
            Some(request) => self.0.read(request, session.config().target_partitions()).await?,
            None => system::scan(scan, &self.0).await?,
        };
        Ok(Some(plan))
    }
}

/// The rows of a table, page by page from TiKV.
struct RowstorePages {
    snapshot: Snapshot,
    table: Arc<Table>,
    parts: Vec<(TableId, HandleRange)>,
    rows: Arc<Rows>,
    schema: SchemaRef,
}

impl std::fmt::Debug for RowstorePages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rowstore {}", self.table.info.name)
    }
}

impl PartitionStream for RowstorePages {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (snapshot, table, rows) = (self.snapshot.clone(), self.table.clone(), self.rows.clone());
        let pages = stream::iter(self.parts.clone())
            .flat_map(move |(physical, range)| snapshot.read_rowstore(&table, physical, range));
        let batches = pages.map(move |page| Ok(rows.decode(&page.map_err(Error::from)?)?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}
