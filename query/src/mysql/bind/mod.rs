//! From a query's syntax tree to a logical plan.
//!
//! The binder resolves names itself, by MySQL's rules. In the plan every column has a name that no other has,
//! such as `orders.total` or `sum#3`, and what the user called it is kept beside it in a [`Named`].

mod calls;
mod casts;
mod expr;
mod from;
mod group;
mod select;
mod subquery;
mod window;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection};
use datafusion::sql::sqlparser::ast;

use self::group::{Calls, Dependency};
use super::functions::Environment;
use super::{Assumption, Result, Type, Typed, convert};
use crate::Error;
use crate::plan::Tables;
use crate::session::{Scope, SessionView};

/// Whether a column of a table, both by name, may be assumed to have no value that ends in a space.
pub(crate) type Trust<'a> = &'a dyn Fn(&str, &str) -> bool;

/// A query's plan, and what holds of it.
pub(crate) struct Bound {
    pub(crate) plan: LogicalPlan,
    /// Those of its columns, as the user wrote them.
    pub(crate) names: Vec<String>,
    /// Whether it names a table of the cluster, and so needs a timestamp.
    pub(crate) reads_rows: bool,
    /// Whether a function such as `NOW()` has become a constant in it.
    pub(crate) depends_on_time: bool,
    pub(crate) assumptions: Vec<Arc<Assumption>>,
}

pub(crate) fn bind(
    query: &ast::Query,
    scope: &Scope,
    catalog: &dyn Tables,
    trust: Trust<'_>,
) -> Result<Bound> {
    let mut binder = Binder {
        catalog,
        environment: Environment::new(&scope.database, &scope.settings),
        trust,
        context: Context {
            database: scope.database.clone(),
            views: &scope.views,
            tables: Vec::new(),
            depth: 0,
        },
        types: HashMap::new(),
        relations: 0,
        reads_rows: false,
        assumptions: Vec::new(),
    };
    let relation = binder.query(query, None, Order::Kept)?;
    let values = relation.columns.iter().map(|column| column.value.clone().and_then(shown));
    let (plan, _) = binder.project(relation.plan, values.collect::<Result<_>>()?)?;
    Ok(Bound {
        plan,
        names: relation.columns.into_iter().map(|column| column.name).collect(),
        reads_rows: binder.reads_rows,
        depends_on_time: binder.environment.has_told_time(),
        assumptions: binder.assumptions,
    })
}

/// A value as the client gets it.
fn shown(value: Typed) -> Result<Typed> {
    if matches!(value.ty, Type::Bool) { convert::to_number(value) } else { Ok(convert::rounded(value)) }
}

struct Binder<'a> {
    catalog: &'a dyn Tables,
    environment: Environment<'a>,
    trust: Trust<'a>,
    context: Context<'a>,
    /// Of every column in the plan.
    types: HashMap<Column, DataType>,
    /// The uses of tables and views so far.
    relations: usize,
    reads_rows: bool,
    assumptions: Vec<Arc<Assumption>>,
}

/// What the name of a table means at one place in a query.
#[derive(Clone)]
struct Context<'a> {
    database: String,
    views: &'a [SessionView],
    /// Those of `WITH`, the innermost last.
    tables: Vec<Arc<ast::Cte>>,
    /// How many views we are inside.
    depth: usize,
}

/// Whether an `ORDER BY` with no `LIMIT` can be seen.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Kept,
    Dropped,
}

/// A column as a query can name it.
#[derive(Clone)]
struct Named {
    /// In lower case, like `table`. Either may be empty.
    database: String,
    table: String,
    /// As it was written.
    name: String,
    /// Or why it cannot be read.
    value: Result<Typed>,
    /// `USING` has merged it into another, so only its table's name reaches it.
    is_merged: bool,
}

impl Named {
    fn new(name: String, value: Typed) -> Self {
        Self { database: String::new(), table: String::new(), name, value: Ok(value), is_merged: false }
    }

    fn is_called(&self, name: &str) -> bool {
        same_name(&self.name, name)
    }

    /// Whether `qualifiers`, a table with or without its database, is its own.
    fn is_in(&self, qualifiers: &[&str]) -> bool {
        match qualifiers {
            [] => !self.is_merged,
            [table] => same_name(&self.table, table),
            [database, table] => same_name(&self.database, database) && same_name(&self.table, table),
            _ => false,
        }
    }
}

fn same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || (!a.is_ascii() && a.to_lowercase() == b.to_lowercase())
}

/// Rows with named columns. Each value is a column of the plan.
struct Relation {
    plan: LogicalPlan,
    columns: Vec<Named>,
    dependencies: Vec<Dependency>,
}

/// What an expression can see.
#[derive(Clone, Copy)]
struct Block<'a> {
    columns: &'a [Named],
    schema: &'a DFSchema,
    /// The block that this is a subquery in.
    outer: Option<&'a Block<'a>>,
    /// The select list, where its names can be used.
    items: &'a [Named],
    /// In `HAVING`, what is grouped by. Any other column gives way to the select list.
    grouped: Option<&'a [Typed]>,
    /// Where aggregates go, if they are allowed.
    calls: Option<&'a Calls<'a>>,
    allows_windows: bool,
    /// In `WHERE` and `HAVING`, where `EXISTS` can become a join.
    is_filter: bool,
}

impl<'a> Block<'a> {
    fn over(columns: &'a [Named], plan: &'a LogicalPlan, outer: Option<&'a Block<'a>>) -> Self {
        let schema = plan.schema();
        Self {
            columns,
            schema,
            outer,
            items: &[],
            grouped: None,
            calls: None,
            allows_windows: false,
            is_filter: false,
        }
    }
}

impl Binder<'_> {
    /// A name for a new column.
    fn fresh(&mut self, hint: &str, data_type: &DataType) -> Column {
        let column = Column::new_unqualified(format!("{hint}#{}", self.types.len()));
        self.types.insert(column.clone(), data_type.clone());
        column
    }

    /// Makes a column of each value that is not one. Returns those that are new, and the values as columns.
    fn name_all(&mut self, values: Vec<Typed>) -> (Vec<Expr>, Vec<Typed>) {
        let (mut new, mut known) = (Vec::new(), HashMap::new());
        let name = |value: Typed| match &value.expr {
            Expr::Column(_) => value,
            expr => value.with(Expr::Column(Column::clone(known.entry(expr.clone()).or_insert_with(|| {
                let column = self.fresh("value", &value.data_type);
                new.push(expr.clone().alias(&column.name));
                column
            })))),
        };
        let values = values.into_iter().map(name).collect();
        (new, values)
    }

    /// Computes `values` beside the plan's columns.
    fn extend(&mut self, plan: LogicalPlan, values: Vec<Typed>) -> Result<(LogicalPlan, Vec<Typed>)> {
        let (new, values) = self.name_all(values);
        if new.is_empty() {
            return Ok((plan, values));
        }
        let all = plan.schema().columns().into_iter().map(Expr::Column).chain(new).collect();
        Ok((LogicalPlan::Projection(Projection::try_new(all, plan.into())?), values))
    }

    /// Computes just `values`, each as a column of its own.
    fn project(&mut self, plan: LogicalPlan, mut values: Vec<Typed>) -> Result<(LogicalPlan, Vec<Typed>)> {
        let (mut exprs, mut taken) = (Vec::new(), std::collections::HashSet::new());
        for value in &mut values {
            exprs.push(match &value.expr {
                Expr::Column(column) if taken.insert(column.clone()) => value.expr.clone(),
                _ => {
                    let column = self.fresh("value", &value.data_type);
                    std::mem::replace(&mut value.expr, Expr::Column(column.clone())).alias(column.name)
                }
            });
        }
        if exprs.iter().map(Expr::try_as_col).eq(plan.schema().columns().iter().map(Some)) {
            return Ok((plan, values));
        }
        Ok((LogicalPlan::Projection(Projection::try_new(exprs, plan.into())?), values))
    }
}

fn filter(plan: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Filter(Filter::try_new(condition, plan.into())?))
}

fn parts(name: &ast::ObjectName) -> Vec<&str> {
    name.0.iter().map(|part| part.as_ident().map_or("", |ident| &ident.value)).collect()
}

/// Refuses the first of some clauses, each with whether the query has it.
fn refuse_any<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    clauses.into_iter().find(|(is_present, _)| *is_present).map_or(Ok(()), |(_, name)| super::refuse(name))
}

/// Syntax as an error quotes it.
fn quoted(syntax: impl std::fmt::Display) -> String {
    format!("`{:.80}`", syntax.to_string())
}

fn too_large(what: impl std::fmt::Display) -> Error {
    Error::new(crate::ErrorKind::Exhausted, format!("the query has {what}"))
}
