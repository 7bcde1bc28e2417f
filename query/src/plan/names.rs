//! Resolves the names in a query, and notes what it used. No table function or file format is offered.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{ExprSchema, TableReference};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, LogicalPlanBuilder, ScalarUDF, TableSource, Volatility,
    WindowUDF,
};
use datafusion::sql::planner::SqlToRel;
use datafusion::sql::sqlparser::ast::Statement;
use tideline_learner::{Catalog, Table};

use crate::listing::CATALOG;
use crate::session::SessionView;
use crate::table::ClusterTable;
use crate::{Error, ErrorKind, rows, system};

/// The most uses of tables and views in a query, which bounds how deep `FROM a, b, c ...` makes its plan.
const MAX_RELATIONS: usize = 256;

/// What planning needs of a catalog.
pub(crate) trait Tables {
    /// Changes whenever a table does.
    fn version(&self) -> i64;
    fn find(&self, database: &str, name: &str) -> Option<&Arc<Table>>;
}

impl Tables for Arc<Catalog> {
    fn version(&self) -> i64 {
        self.version
    }

    fn find(&self, database: &str, name: &str) -> Option<&Arc<Table>> {
        self.table(database, name)
    }
}

/// What a query turned out to use.
#[derive(Default)]
pub(super) struct Usage {
    tables: RefCell<Vec<Arc<ClusterTable>>>,
    relations: Cell<usize>,
    depends_on_time: Cell<bool>,
}

impl Usage {
    pub(super) fn reads_rows(&self) -> bool {
        !self.tables.borrow().is_empty()
    }

    /// Whether the optimiser may have folded a function such as `now()` into a constant.
    pub(super) fn depends_on_time(&self) -> bool {
        self.depends_on_time.get()
    }

    /// A column's name in the case of its `CREATE TABLE`.
    pub(super) fn declared_name(&self, name: &str) -> Option<String> {
        let tables = self.tables.borrow();
        let mut columns = tables.iter().flat_map(|source| source.table.info.public_columns());
        columns.find(|column| column.name.lower == name).map(|column| column.name.original.clone())
    }

    /// Such a column is typed as NULL, so this must run before the optimiser reasons from that.
    pub(super) fn refuse_unreadable_columns(&self, plan: &LogicalPlan) -> Result<()> {
        let has_unreadable =
            |table: &Arc<ClusterTable>| table.schema().fields().iter().any(|f| rows::readable(f).is_err());
        if !self.tables.borrow().iter().any(has_unreadable) {
            return Ok(());
        }
        let check = |node: &LogicalPlan, expr: &Expr| {
            match expr {
                Expr::Column(column) => {
                    let inputs = node.inputs().into_iter();
                    let mut fields = inputs.filter_map(|input| input.schema().field_from_column(column).ok());
                    fields.try_for_each(|field| rows::readable(field))?;
                }
                Expr::OuterReferenceColumn(field, _) => rows::readable(field)?,
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        };
        plan.apply_with_subqueries(|node| {
            node.apply_expressions(|root| root.apply(|expr| check(node, expr)))
        })?;
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Names<'a> {
    pub(super) state: &'a SessionState,
    pub(super) catalog: &'a dyn Tables,
    pub(super) database: &'a str,
    pub(super) views: &'a [SessionView],
    pub(super) settings: &'a crate::Settings,
    pub(super) usage: &'a Usage,
}

impl Names<'_> {
    pub(super) fn plan(&self, statement: Statement) -> Result<LogicalPlan> {
        SqlToRel::new(self).sql_statement_to_plan(statement)
    }

    fn view(&self, index: usize) -> Result<Arc<dyn TableSource>> {
        let view = &self.views[index];
        let earlier = Names { database: &view.database, views: &self.views[..index], ..*self };
        let mut plan = earlier.plan(view.query.as_ref().clone())?;
        if !view.columns.is_empty() {
            let columns = plan.schema().columns();
            if columns.len() != view.columns.len() {
                let (name, named, found) = (&view.name, view.columns.len(), columns.len());
                return Err(
                    Error::invalid(format!("view {name} names {named} columns but has {found}")).into()
                );
            }
            let renamed =
                columns.into_iter().zip(&view.columns).map(|(old, new)| Expr::Column(old).alias(new));
            plan = LogicalPlanBuilder::from(plan).project(renamed)?.build()?;
        }
        Ok(provider_as_source(Arc::new(ViewTable::new(plan, None))))
    }

    fn table(&self, database: &str, name: &str) -> Result<Arc<dyn TableSource>, Error> {
        if let Some(table) = system::find(database, name) {
            return Ok(Arc::new(table));
        }
        let Some(table) = self.catalog.find(database, name) else {
            return Err(Error::new(ErrorKind::NotFound, format!("table {database}.{name} does not exist")));
        };
        if !table.replicated {
            let message = format!("table {database}.{name} is not replicated: add it to --tables");
            return Err(Error::new(ErrorKind::Refused, message));
        }
        let table = Arc::new(ClusterTable::new(table.clone(), self.settings));
        self.usage.tables.borrow_mut().push(table.clone());
        Ok(table)
    }
}

impl ContextProvider for Names<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        if self.usage.relations.replace(self.usage.relations.get() + 1) >= MAX_RELATIONS {
            let message = format!("the query names more than {MAX_RELATIONS} tables");
            return Err(Error::new(ErrorKind::Exhausted, message).into());
        }
        if name.catalog().is_some_and(|catalog| catalog != CATALOG) {
            return Err(Error::new(ErrorKind::NotFound, format!("table {name} does not exist")).into());
        }
        match self.views.iter().position(|view| name.schema().is_none() && view.name == name.table()) {
            Some(index) => self.view(index),
            None => Ok(self.table(name.schema().unwrap_or(self.database), name.table())?),
        }
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        self.state.expr_planners()
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let function = self.state.scalar_functions().get(name)?;
        if function.signature().volatility == Volatility::Stable {
            self.usage.depends_on_time.set(true);
        }
        Some(function.clone())
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.state.window_functions().keys().cloned().collect()
    }
}
