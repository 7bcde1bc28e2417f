//! `GROUP BY` and `DISTINCT`.
//!
//! A select list is bound as if over single rows, with a new column in place of each aggregate. Then whatever in
//! it is grouped by gives way to the group's column. A column that is left must follow from those, as under
//! `ONLY_FULL_GROUP_BY`. Where equal strings can differ, the group shows the one whose bytes are least.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::functions_aggregate::{count::count_udaf, min_max::min_udaf};
use datafusion::logical_expr::expr::{AggregateFunction, Exists};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, GroupingSet, LogicalPlan, Operator, Projection, Window, cast, lit, when,
};
use datafusion::sql::sqlparser::ast;

use super::{Binder, filter};
use crate::Error;
use crate::mysql::same::same_udaf;
use crate::mysql::{Result, Type, Typed, compare, refuse};
use crate::table::is_subquery;

/// The most keys of a `ROLLUP`, each of which has a bit in DataFusion's number for a level.
const MAX_ROLLUP_KEYS: usize = 32;
/// The most window functions in a `SELECT`, each of which makes its plan deeper.
const MAX_WINDOWS: usize = 128;

/// Rows that agree in some columns agree in others.
pub(super) struct Dependency {
    pub(super) given: Vec<Column>,
    pub(super) implied: Vec<Column>,
    /// The implied values are the very same, and not only equal once converted.
    pub(super) is_exact: bool,
}

impl Dependency {
    /// What the equalities in a condition give. In an outer join they say only what `preserved` columns imply.
    pub(super) fn of(condition: &Expr, is_preserved: impl Fn(&Column) -> bool) -> Vec<Self> {
        let preserved: Vec<_> =
            condition.column_refs().into_iter().filter(|it| is_preserved(it)).cloned().collect();
        let sides = split_conjunction(condition).into_iter().flat_map(|part| match part {
            Expr::BinaryExpr(it) if it.op == Operator::Eq => {
                vec![(&*it.left, &*it.right), (&*it.right, &*it.left)]
            }
            _ => Vec::new(),
        });
        let dependency = |(side, other): (&Expr, &Expr)| {
            let is_exact = preserved.is_empty() && side.try_as_col().and(other.try_as_col()).is_some();
            let side = if let Expr::Cast(cast) = side { &*cast.expr } else { side };
            let implied = side.try_as_col().filter(|it| !is_preserved(it))?;
            Some(Self {
                given: other.column_refs().into_iter().chain(&preserved).cloned().collect(),
                implied: vec![implied.clone()],
                is_exact,
            })
        };
        sides.filter_map(dependency).collect()
    }
}

struct AggregateCall {
    function: Arc<AggregateUDF>,
    value: Typed,
    is_distinct: bool,
    column: Column,
}

/// The aggregates and window functions of one `SELECT`, each with the column that stands for it.
#[derive(Default)]
pub(super) struct Calls<'a> {
    pub(super) has_groups: bool,
    pub(super) windows_named: &'a [ast::NamedWindowDefinition],
    aggregates: RefCell<Vec<AggregateCall>>,
    groupings: RefCell<Vec<(Expr, Column)>>,
    windows: RefCell<Vec<(Expr, Column)>>,
}

impl<'a> Calls<'a> {
    pub(super) fn new(has_groups: bool, windows_named: &'a [ast::NamedWindowDefinition]) -> Self {
        Self { has_groups, windows_named, ..Self::default() }
    }

    pub(super) fn aggregate(
        &self,
        binder: &mut Binder<'_>,
        function: Arc<AggregateUDF>,
        value: Typed,
        is_distinct: bool,
        data_type: &DataType,
    ) -> Expr {
        let mut all = self.aggregates.borrow_mut();
        let same = all.iter().find(|it| {
            (&it.function, &it.value.expr, it.is_distinct) == (&function, &value.expr, is_distinct)
        });
        Expr::Column(same.map(|it| it.column.clone()).unwrap_or_else(|| {
            let column = binder.fresh(function.name(), data_type);
            all.push(AggregateCall { function, value, is_distinct, column: column.clone() });
            column
        }))
    }

    /// `GROUPING(key)`.
    pub(super) fn grouping(&self, binder: &mut Binder<'_>, key: Typed) -> Typed {
        let column = binder.fresh("grouping", &DataType::Int64);
        self.groupings.borrow_mut().push((key.expr, column.clone()));
        Typed::new(Expr::Column(column), Type::Int { unsigned: false, digits: 1 })
    }

    pub(super) fn window(&self, binder: &mut Binder<'_>, call: Expr, data_type: &DataType) -> Expr {
        let mut all = self.windows.borrow_mut();
        let same = all.iter().find(|(known, _)| *known == call).map(|(_, column)| column.clone());
        Expr::Column(same.unwrap_or_else(|| {
            all.push((call, binder.fresh("window", data_type)));
            all[all.len() - 1].1.clone()
        }))
    }

    pub(super) fn is_aggregated(&self) -> bool {
        self.has_groups || !self.aggregates.borrow().is_empty() || !self.groupings.borrow().is_empty()
    }
}

/// What to group by.
pub(super) struct Grouping<'a> {
    pub(super) values: Vec<Typed>,
    pub(super) is_rollup: bool,
    pub(super) dependencies: &'a [Dependency],
    /// What to say of a column that is neither grouped by nor implied.
    pub(super) complaint: &'static str,
}

impl Binder<'_> {
    /// Computes the window functions. Their keys are made columns first, as DataFusion cannot always tell that
    /// rows sorted by an expression are.
    pub(super) fn add_windows(&mut self, plan: LogicalPlan, calls: &Calls<'_>) -> Result<LogicalPlan> {
        let mut windows = calls.windows.take();
        if windows.len() > MAX_WINDOWS {
            return Err(super::too_large(format!("more than {MAX_WINDOWS} window functions in one SELECT")));
        }
        let mut keys: Vec<&mut Expr> = Vec::new();
        for (call, _) in &mut windows {
            if call.exists(|expr| Ok(is_subquery(expr)))? {
                return refuse("a subquery in a window function");
            }
            if let Expr::WindowFunction(call) = call {
                keys.extend(&mut call.params.partition_by);
                keys.extend(call.params.order_by.iter_mut().map(|sort| &mut sort.expr));
            }
        }
        let values = keys.iter().map(|key| Typed::key((**key).clone(), &plan)).collect::<Result<Vec<_>>>()?;
        let (mut plan, columns) = self.extend(plan, values)?;
        keys.into_iter().zip(columns).for_each(|(key, column)| *key = column.expr);
        for (call, column) in windows {
            plan = LogicalPlan::Window(Window::try_new(vec![call.alias(column.name)], plan.into())?);
        }
        Ok(plan)
    }

    /// Aggregates the plan's rows, and rewrites `users` and the window functions to be over the groups.
    pub(super) fn group(
        &mut self,
        plan: LogicalPlan,
        mut by: Grouping<'_>,
        calls: &Calls<'_>,
        users: Vec<&mut Expr>,
    ) -> Result<LogicalPlan> {
        let (known, mut replaced) = (by.implied(&by.values, |_| true), HashMap::new());
        by.drop_computed();
        // DataFusion has a quick way with a distinct aggregate only if it is alone.
        if !calls.aggregates.borrow().iter().any(|call| call.is_distinct) {
            for value in by.take_redundant() {
                let shown = calls.aggregate(self, same_udaf(), value.clone(), false, &value.data_type);
                replaced.insert(value.expr, shown);
            }
        }
        let keys = by.values.iter().cloned().map(compare::group_key).collect::<Result<Vec<_>>>()?;
        let (plan, columns) = self.extend(plan, keys.clone())?;
        for ((value, key), column) in
            by.values.iter().zip(keys).zip(&columns).filter(|((it, _), _)| it.constant().is_none())
        {
            if key.expr != value.expr {
                let shown = calls.aggregate(self, min_udaf(), value.clone(), false, &value.data_type);
                let shown =
                    if by.is_rollup { when(column.expr.clone().is_not_null(), shown).end()? } else { shown };
                replaced.insert(value.expr.clone(), shown);
            }
            replaced.insert(key.expr, column.expr.clone());
        }
        let mut key_columns: Vec<_> = columns.iter().map(|column| column.expr.clone()).collect();
        let mut seen = HashSet::new();
        key_columns.retain(|column| seen.insert(column.clone()));
        super::refuse_any([(
            by.is_rollup && (key_columns.len() < columns.len() || columns.len() > MAX_ROLLUP_KEYS),
            "a ROLLUP of a key twice or of over 32",
        )])?;
        for (key, column) in calls.groupings.take() {
            let at = by.values.iter().position(|value| value.expr == key).filter(|_| by.is_rollup);
            let at = at.ok_or_else(|| Error::invalid("GROUPING takes a key of GROUP BY ... WITH ROLLUP"))?;
            let level =
                cast(Expr::Column(Column::new_unqualified(Aggregate::INTERNAL_GROUPING_ID)), DataType::Int64);
            replaced
                .insert(Expr::Column(column), (level >> lit((columns.len() - 1 - at) as i64)) & lit(1i64));
        }
        let mut rewriter = Rewriter {
            known,
            input: plan.schema().clone(),
            replaced,
            restored: HashMap::new(),
            calls,
            by: &by,
        };
        let mut windows = calls.windows.take();
        for user in users.into_iter().chain(windows.iter_mut().map(|(call, _)| call)) {
            *user = rewriter.rewrite(self, std::mem::take(user))?;
        }
        calls.windows.replace(windows);
        let restored = rewriter.restored;
        let plan = if by.is_rollup {
            // DataFusion would give the grand total of no rows.
            let rows = calls.aggregate(self, count_udaf(), Typed::int(1), false, &DataType::Int64);
            let keys = vec![Expr::GroupingSet(GroupingSet::Rollup(key_columns))];
            filter(self.aggregate_rows(plan, keys, calls)?, rows.gt(lit(0i64)))?
        } else {
            self.aggregate_rows(plan, key_columns, calls)?
        };
        if restored.is_empty() {
            return Ok(plan);
        }
        let restored =
            restored.into_iter().map(|(column, value)| value.alias_qualified(column.relation, column.name));
        let all = plan.schema().columns().into_iter().map(Expr::Column).chain(restored).collect();
        Ok(LogicalPlan::Projection(Projection::try_new(all, plan.into())?))
    }

    fn aggregate_rows(
        &mut self,
        mut plan: LogicalPlan,
        keys: Vec<Expr>,
        calls: &Calls<'_>,
    ) -> Result<LogicalPlan> {
        let (mut exprs, all) = (Vec::new(), calls.aggregates.take());
        for AggregateCall { function, value, is_distinct, column } in &all {
            let mut values = vec![value.clone()];
            if value.expr.exists(|expr| Ok(is_subquery(expr)))? {
                (plan, values) = self.extend(plan, values)?;
            }
            let call = AggregateFunction::new_udf(
                function.clone(),
                vec![values.remove(0).expr],
                *is_distinct,
                None,
                Vec::new(),
                None,
            );
            exprs.push(Expr::AggregateFunction(call).alias(&column.name));
        }
        match &all[..] {
            // DataFusion makes two plain aggregates of this one, which is quicker, but only if it has no alias.
            [only] if only.is_distinct && keys.iter().all(|key| key.try_as_col().is_some()) => {
                let plan = LogicalPlan::Aggregate(Aggregate::try_new(
                    plan.into(),
                    keys.clone(),
                    vec![exprs.remove(0).unalias()],
                )?);
                let result =
                    Expr::Column(plan.schema().qualified_field(keys.len()).into()).alias(&only.column.name);
                Ok(LogicalPlan::Projection(Projection::try_new([keys, vec![result]].concat(), plan.into())?))
            }
            _ => Ok(LogicalPlan::Aggregate(Aggregate::try_new(plan.into(), keys, exprs)?)),
        }
    }
}

impl Grouping<'_> {
    /// The columns that have one value wherever `values` have, by the dependencies that `count`.
    fn implied<'v>(
        &self,
        values: impl IntoIterator<Item = &'v Typed>,
        count: fn(&Dependency) -> bool,
    ) -> HashSet<Column> {
        let mut known: HashSet<_> =
            values.into_iter().filter_map(|value| value.expr.try_as_col().cloned()).collect();
        let is_new = |known: &HashSet<Column>, it: &Dependency| {
            it.given.iter().all(|column| known.contains(column))
                && !it.implied.iter().all(|column| known.contains(column))
        };
        while let Some(dependency) =
            self.dependencies.iter().find(|it| !self.is_rollup && count(it) && is_new(&known, it))
        {
            known.extend(dependency.implied.iter().cloned());
        }
        known
    }

    /// Drops the keys that are computed from the integers and dates among the others, and so can be afterwards.
    fn drop_computed(&mut self) {
        let plain = self.values.iter().filter(|key| key.ty.is_integer() || key.ty.has_date());
        let plain: HashSet<_> = plain.filter_map(|key| key.expr.try_as_col().cloned()).collect();
        let is_opaque = |expr: &Expr| {
            Ok(is_subquery(expr) || expr.is_volatile_node() || matches!(expr, Expr::OuterReferenceColumn(..)))
        };
        let is_computed = |Typed { expr, .. }: &Typed| {
            expr.try_as_col().is_none()
                && expr.column_refs().into_iter().all(|column| plain.contains(column))
                && expr.exists(is_opaque).is_ok_and(|is_opaque| !is_opaque)
        };
        if !self.is_rollup && !self.values.iter().all(is_computed) {
            self.values.retain(|key| !is_computed(key));
        }
    }

    /// Takes out the keys that follow from the integers and dates among the others, and so cannot split a group.
    fn take_redundant(&mut self) -> Vec<Typed> {
        let mut redundant = Vec::new();
        for at in (0..self.values.len()).rev() {
            let (key, others) = (&self.values[at], self.values[..at].iter().chain(&self.values[at + 1..]));
            let given = others.filter(|other| other.ty.is_integer() || other.ty.has_date());
            let is_implied = |column| self.implied(given, |it| it.is_exact).contains(column);
            let is_repeated = self.values.iter().filter(|other| other.expr == key.expr).count() > 1;
            if !is_repeated && !key.data_type.is_nested() && key.expr.try_as_col().is_some_and(is_implied) {
                redundant.push(self.values.remove(at));
            }
        }
        redundant
    }
}

struct Rewriter<'a> {
    input: Arc<datafusion::common::DFSchema>,
    known: HashSet<Column>,
    replaced: HashMap<Expr, Expr>,
    /// Columns that a subquery uses, and that must so come out of the groups under their own names.
    restored: HashMap<Column, Expr>,
    calls: &'a Calls<'a>,
    by: &'a Grouping<'a>,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, binder: &mut Binder<'_>, expr: Expr) -> Result<Expr> {
        let rewritten = expr.transform_down(|expr| {
            if let Some(new) = self.replaced.get(&expr) {
                return Ok(Transformed::new(new.clone(), true, TreeNodeRecursion::Jump));
            }
            match &expr {
                Expr::Column(column) if self.input.has_column(column) => {
                    if !self.known.contains(column) {
                        let name = column.name.split('#').next().unwrap_or_default();
                        return Err(Error::invalid(format!("column {name} {}", self.by.complaint)).into());
                    }
                    let data_type = binder.types[column].clone();
                    let value = Typed { expr, ty: Type::Null, data_type: data_type.clone() };
                    Ok(Transformed::yes(self.calls.aggregate(binder, min_udaf(), value, false, &data_type)))
                }
                Expr::ScalarSubquery(subquery) | Expr::Exists(Exists { subquery, .. }) => {
                    for outer in &subquery.outer_ref_columns {
                        let Expr::OuterReferenceColumn(_, column) = outer else { continue };
                        let new = self.rewrite(binder, Expr::Column(column.clone()))?;
                        if new.try_as_col() != Some(column) {
                            self.restored.insert(column.clone(), new);
                        }
                    }
                    Ok(Transformed::no(expr))
                }
                _ => Ok(Transformed::no(expr)),
            }
        });
        Ok(rewritten?.data)
    }
}
