//! Subqueries in expressions.
//!
//! DataFusion turns a subquery into a join, but knows only true and false there. So `IN`, `ANY` and `ALL` are
//! written with `EXISTS`: one for a row that matches, and one for a row that may, because of a NULL. A subquery
//! may use the enclosing query's columns only in its `WHERE`, in shapes that DataFusion gets right.

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{ScalarValue, Spans};
use datafusion::logical_expr::expr::Exists;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, binary_expr, lit,
};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};

use super::expr::check_widths;
use super::group::{Calls, Grouping};
use super::{Binder, Block, Order, filter};
use crate::Error;
use crate::mysql::kernel::Kernel;
use crate::mysql::{Result, Typed, aggregates, compare, logic, refuse};

/// What `ANY` is made of.
struct Quantified {
    /// That some row matches.
    matches: Expr,
    /// That the comparison with some row is NULL. It is one of these.
    unknowns: Vec<Expr>,
}

impl Binder<'_> {
    /// A `WHERE` or a `HAVING`, where NULL is as good as false.
    pub(super) fn condition(&mut self, expr: &ast::Expr, block: Block<'_>) -> Result<Expr> {
        let block = Block { is_filter: true, ..block };
        Ok(match expr {
            ast::Expr::Nested(inner) => self.condition(inner, block)?,
            ast::Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.condition(left, block)?.and(self.condition(right, block)?)
            }
            ast::Expr::BinaryOp { left, op: BinaryOperator::Or, right } => {
                logic::or(self.condition(left, block)?, self.condition(right, block)?)
            }
            ast::Expr::InSubquery { expr, subquery, negated } => {
                let Quantified { matches, unknowns } =
                    self.quantified(expr, Operator::Eq, subquery, block)?;
                if *negated {
                    unknowns
                        .into_iter()
                        .fold(logic::not(matches), |all, unknown| all.and(logic::not(unknown)))
                } else {
                    matches
                }
            }
            other => self.truth(other, block)?,
        })
    }

    /// `left operator ANY (query)`.
    pub(super) fn any(
        &mut self,
        left: &ast::Expr,
        operator: Operator,
        query: &ast::Query,
        block: Block<'_>,
    ) -> Result<Expr> {
        let Quantified { matches, unknowns } = self.quantified(left, operator, query, block)?;
        Ok(matches.or(logic::any(unknowns).and(lit(ScalarValue::Boolean(None)))))
    }

    fn quantified(
        &mut self,
        left: &ast::Expr,
        operator: Operator,
        query: &ast::Query,
        block: Block<'_>,
    ) -> Result<Quantified> {
        let left = self.row(left, block)?;
        let relations = self.relations;
        let (plan, right) = self.subquery(query, block, true)?;
        // The plan is used up to three times.
        self.count_relations(2 * (self.relations - relations))?;
        check_widths(left.len(), right.len())?;
        let keys = |(left, right)| compare::keys(left, right, compare::is_ordering(operator));
        let keys = left.into_iter().zip(right).map(keys).collect::<Result<Vec<_>>>()?;
        let (outer, inner): (Vec<_>, Vec<_>) = keys.into_iter().map(|[outer, inner]| (outer, inner)).unzip();
        let inner = inner.into_iter().map(|key| Typed::key(key, &plan)).collect::<Result<_>>()?;
        let (plan, inner) = self.project(plan, inner)?;
        let seen = |expr: &Expr| self.as_outer(Typed::null().with(expr.clone())).map(|it| it.expr);
        let seen = outer.iter().map(seen).collect::<Result<Vec<_>>>()?;
        let holds = compare::compare_rows(inner.len(), operator, &mut |at, operator| {
            Ok(binary_expr(inner[at].expr.clone(), operator.swap().unwrap_or(operator), seen[at].clone()))
        })?;
        let mut unknowns = Vec::new();
        let can_be_null = |expr: &Expr, schema| expr.nullable(schema).unwrap_or(true);
        if let ([outer], [inner]) = (&outer[..], &inner[..]) {
            if can_be_null(&inner.expr, plan.schema()) {
                unknowns.push(self.exists(filter(plan.clone(), inner.expr.clone().is_null())?, block)?);
            }
            if can_be_null(outer, block.schema) {
                unknowns.push(outer.clone().is_null().and(self.exists(plan.clone(), block)?));
            }
        } else {
            unknowns.push(self.exists(filter(plan.clone(), holds.clone().is_null())?, block)?);
        }
        Ok(Quantified { matches: self.exists(filter(plan, holds)?, block)?, unknowns })
    }

    pub(super) fn exists_query(&mut self, query: &ast::Query, block: Block<'_>) -> Result<Expr> {
        let mut query = query.clone();
        query.limit_clause.take_if(|limit| limit.to_string().trim() == "LIMIT 1");
        let (plan, _) = self.subquery(&query, block, true)?;
        let (plan, _) = self.project(plan, vec![Typed::int(1)])?;
        self.exists(plan, block)
    }

    fn exists(&mut self, plan: LogicalPlan, block: Block<'_>) -> Result<Expr> {
        let plan = match is_correlated(&plan) {
            true if block.is_filter => return Ok(Expr::Exists(Exists::new(subquery(plan), false))),
            true => check_shape(&plan, Aggregates::None).map(|()| plan)?,
            false => LogicalPlanBuilder::from(plan).limit(0, Some(1))?.build()?,
        };
        let count = self.summary(plan, |emit| aggregates::count(Typed::int(1), false, emit))?;
        Ok(count.expr.gt(lit(0i64)))
    }

    pub(super) fn scalar_subquery(&mut self, query: &ast::Query, block: Block<'_>) -> Result<Typed> {
        let relations = self.relations;
        let (plan, mut values) = self.subquery(query, block, false)?;
        check_widths(1, values.len())?;
        let value = values.remove(0);
        if is_one_row(&plan) {
            return Ok(value.with(Expr::ScalarSubquery(subquery(plan))));
        }
        check_shape(&plan, Aggregates::None)?;
        let value = value.clone().widened(value.ty);
        let count = |emit: aggregates::Emit<'_>| aggregates::count(Typed::int(1), false, emit);
        if !is_correlated(&plan) {
            let plan = LogicalPlanBuilder::from(plan).limit(0, Some(2))?.build()?;
            return self.summary(plan, |emit| Ok(only_row(aggregates::any(value, emit)?, count(emit)?)));
        }
        // Apart, so that only the rows that are asked about must have one match.
        self.count_relations(self.relations - relations)?;
        Ok(only_row(
            self.summary(plan.clone(), |emit| aggregates::any(value, emit))?,
            self.summary(plan, count)?,
        ))
    }

    /// A value that `make` builds from aggregates of all the plan's rows.
    fn summary(
        &mut self,
        plan: LogicalPlan,
        make: impl FnOnce(aggregates::Emit<'_>) -> Result<Typed>,
    ) -> Result<Typed> {
        let calls = Calls::default();
        let value = make(&mut |function, value, distinct, data_type| {
            Ok(calls.aggregate(self, function, value, distinct, &data_type))
        })?;
        if !calls.is_aggregated() {
            return Ok(value);
        }
        let by = Grouping { values: Vec::new(), is_rollup: false, dependencies: &[], complaint: "" };
        let plan = self.group(plan, by, &calls, Vec::new())?;
        let (plan, _) = self.project(plan, vec![value.clone()])?;
        Ok(value.with(Expr::ScalarSubquery(subquery(plan))))
    }

    fn subquery(
        &mut self,
        query: &ast::Query,
        block: Block<'_>,
        is_set: bool,
    ) -> Result<(LogicalPlan, Vec<Typed>)> {
        self.count_relations(1)?;
        let relation = self.query(query, Some(&block), Order::Dropped)?;
        check_shape(&relation.plan, if is_set { Aggregates::Grouped } else { Aggregates::Whole })?;
        Ok((relation.plan, relation.columns.into_iter().map(|column| column.value).collect::<Result<_>>()?))
    }
}

fn subquery(plan: LogicalPlan) -> Subquery {
    Subquery { outer_ref_columns: plan.all_out_ref_exprs(), subquery: plan.into(), spans: Spans::new() }
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    !plan.all_out_ref_exprs().is_empty()
}

fn is_one_row(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => is_one_row(&projection.input),
        LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
        _ => false,
    }
}

/// Which aggregate may be above a filter on the enclosing query's columns.
#[derive(Clone, Copy, PartialEq)]
enum Aggregates {
    None,
    Grouped,
    Whole,
}

fn check_shape(plan: &LogicalPlan, allowed: Aggregates) -> Result<()> {
    match plan {
        _ if !is_correlated(plan) => Ok(()),
        LogicalPlan::Filter(it) => {
            check_shape(&it.input, if allowed == Aggregates::Whole { Aggregates::None } else { allowed })
        }
        _ if plan.contains_outer_reference() => {
            refuse("a subquery that uses the enclosing query's columns outside its WHERE")
        }
        LogicalPlan::Projection(it) => check_shape(&it.input, allowed),
        LogicalPlan::Aggregate(it) if allowed == Aggregates::Whole && it.group_expr.is_empty() => {
            check_shape(&it.input, Aggregates::None)
        }
        LogicalPlan::Aggregate(it)
            if allowed == Aggregates::Grouped
                && it.group_expr.first().is_some_and(|key| key.try_as_col().is_some()) =>
        {
            check_shape(&it.input, Aggregates::None)
        }
        _ => refuse("a correlated subquery with this GROUP BY, HAVING, LIMIT, UNION or window"),
    }
}

/// `value`, unless it is one of several.
fn only_row(value: Typed, count: Typed) -> Typed {
    if value.data_type == DataType::Null {
        return value;
    }
    let ty = value.ty.clone();
    Kernel::new("only_row", [value, count], ty).batch(|arrays, _| {
        match arrays[1].as_primitive::<Int64Type>().iter().flatten().any(|rows| rows > 1) {
            true => Err(Error::invalid("a subquery returns more than one row")),
            false => Ok(arrays[0].clone()),
        }
    })
}
