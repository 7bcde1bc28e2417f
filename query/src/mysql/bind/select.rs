//! `SELECT`, set operations, `ORDER BY` and `LIMIT`.

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::logical_expr::expr::Sort;
use datafusion::logical_expr::{
    self as logical, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Projection,
};
use datafusion::sql::sqlparser::ast::{self, LimitClause, SelectItem, SetExpr, SetOperator, SetQuantifier};

use super::group::{Calls, Dependency, Grouping};
use super::{Binder, Block, Named, Order, Relation, expr, filter, parts, quoted, refuse_any};
use crate::Error;
use crate::mysql::{Result, Typed, compare, convert, refuse};

/// A relation whose columns are still expressions, and the keys to sort it by.
struct Unsorted {
    plan: LogicalPlan,
    items: Vec<Named>,
    keys: Vec<Typed>,
}

impl Binder<'_> {
    pub(super) fn query(
        &mut self,
        query: &ast::Query,
        outer: Option<&Block<'_>>,
        order: Order,
    ) -> Result<Relation> {
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings,
            format_clause,
            pipe_operators,
        } = query;
        let is_foreign = for_clause.is_some()
            || settings.is_some()
            || format_clause.is_some()
            || !pipe_operators.is_empty();
        refuse_any([
            (with.as_ref().is_some_and(|with| with.recursive), "WITH RECURSIVE"),
            (!locks.is_empty(), "FOR UPDATE or FOR SHARE"),
            (fetch.is_some(), "FETCH"),
            (is_foreign, "a clause from another dialect"),
        ])?;
        let order_by = match order_by {
            Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), interpolate: None }) => &keys[..],
            Some(other) => return refuse(quoted(other)),
            None => &[],
        };
        let visible = self.context.tables.len();
        self.context.tables.extend(with.iter().flat_map(|with| &with.cte_tables).cloned().map(Arc::new));
        let Unsorted { plan, mut items, mut keys } = match &**body {
            SetExpr::Select(select) => self.select(select, order_by, outer)?,
            other => {
                let Relation { plan, columns, .. } = self.set(other, outer, order)?;
                let keys = self.order_keys(order_by, &columns, Block::over(&columns, &plan, outer))?;
                Unsorted { plan, items: columns, keys }
            }
        };
        self.context.tables.truncate(visible);
        keys.retain(|_| order == Order::Kept || limit_clause.is_some());
        // An item that is also a key is computed once, which matters if it is random.
        let shown = values(&items)?;
        let (mut plan, computed) = self.extend(plan, keys.clone())?;
        let sorts =
            computed.iter().zip(order_by).map(|(key, each)| Ok(sort(key.expr.clone(), ascends(each)?)));
        if !keys.is_empty() {
            plan = LogicalPlan::Sort(logical::Sort {
                expr: sorts.collect::<Result<_>>()?,
                input: plan.into(),
                fetch: None,
            });
        }
        let reused = |value: Typed| {
            keys.iter()
                .position(|key| key.expr == value.expr)
                .map_or(value.clone(), |at| value.with(computed[at].expr.clone()))
        };
        let (plan, shown) =
            self.project(limit(plan, limit_clause.as_ref())?, shown.into_iter().map(reused).collect())?;
        items.iter_mut().zip(shown).for_each(|(item, value)| item.value = Ok(value));
        Ok(Relation { plan, columns: items, dependencies: Vec::new() })
    }

    fn select(
        &mut self,
        select: &ast::Select,
        order_by: &[ast::OrderByExpr],
        outer: Option<&Block<'_>>,
    ) -> Result<Unsorted> {
        let (group_by, is_rollup) = check_clauses(select)?;
        let Relation { mut plan, columns, mut dependencies } = self.from(&select.from, outer)?;
        if let Some(selection) = &select.selection {
            let condition = self.condition(selection, Block::over(&columns, &plan, outer))?;
            dependencies.extend(Dependency::of(&condition, |_| false));
            plan = filter(plan, condition)?;
        }
        let (calls, input) = (Calls::new(!group_by.is_empty(), &select.named_window), plan.clone());
        let rows = Block::over(&columns, &input, outer);
        let groups = Block { calls: Some(&calls), allows_windows: true, ..rows };
        let mut items = self.items(&select.projection, groups)?;
        let key = |key| match position(key, items.len())? {
            Some(at) => items[at].value.clone(),
            None => self.expr(key, Block { items: &items, ..rows }),
        };
        let grouped = group_by.iter().map(key).collect::<Result<Vec<_>>>()?;
        if grouped
            .iter()
            .flat_map(|value| value.expr.column_refs())
            .any(|column| !input.schema().has_column(column))
        {
            return Err(Error::invalid("GROUP BY cannot use an aggregate or a window function"));
        }
        // A rollup makes NULLs in any column.
        let schema = if is_rollup { &datafusion::common::DFSchema::empty() } else { rows.schema };
        let having =
            Block { items: &items, grouped: Some(&grouped), allows_windows: false, schema, ..groups };
        let mut having = select.having.as_ref().map(|it| self.condition(it, having)).transpose()?;
        let mut keys = self.order_keys(order_by, &items, Block { items: &items, ..groups })?;
        let mut shown = values(&items)?;
        if calls.is_aggregated() {
            let complaint = "is neither aggregated nor fixed by GROUP BY";
            let by = Grouping { values: grouped, is_rollup, dependencies: &dependencies, complaint };
            let users = shown.iter_mut().chain(&mut keys).map(|value| &mut value.expr).chain(&mut having);
            plan = self.group(plan, by, &calls, users.collect())?;
        }
        plan = self.add_windows(having.into_iter().try_fold(plan, filter)?, &calls)?;
        if select.distinct == Some(ast::Distinct::Distinct) {
            plan = self.distinct(plan, &mut shown, &mut keys)?;
        }
        items.iter_mut().zip(shown).for_each(|(item, value)| item.value = Ok(value));
        Ok(Unsorted { plan, items, keys })
    }

    fn distinct(
        &mut self,
        plan: LogicalPlan,
        shown: &mut [Typed],
        keys: &mut [Typed],
    ) -> Result<LogicalPlan> {
        let complaint = "is in ORDER BY but not in the list of SELECT DISTINCT";
        let by = Grouping { values: shown.to_vec(), is_rollup: false, dependencies: &[], complaint };
        self.group(
            plan,
            by,
            &Calls::default(),
            shown.iter_mut().chain(keys).map(|value| &mut value.expr).collect(),
        )
    }

    fn items(&mut self, projection: &[SelectItem], block: Block<'_>) -> Result<Vec<Named>> {
        let mut items = Vec::new();
        for item in projection {
            let qualifiers = match item {
                SelectItem::ExprWithAlias { expr, alias } => {
                    items.push(Named::new(alias.value.clone(), self.expr(expr, block)?));
                    continue;
                }
                SelectItem::UnnamedExpr(expr) => {
                    items.push(Named::new(default_name(expr), self.expr(expr, block)?));
                    continue;
                }
                SelectItem::Wildcard(options) if options.to_string().is_empty() => Vec::new(),
                SelectItem::QualifiedWildcard(
                    ast::SelectItemQualifiedWildcardKind::ObjectName(name),
                    options,
                ) if options.to_string().is_empty() => parts(name),
                other => return refuse(quoted(other)),
            };
            let before = items.len();
            for column in block.columns.iter().filter(|column| column.is_in(&qualifiers)) {
                items.push(Named::new(column.name.clone(), column.value.clone()?));
            }
            if items.len() == before {
                return Err(Error::invalid(format!("{item} names no table")));
            }
        }
        if items.is_empty() { Err(Error::invalid("SELECT needs a value")) } else { Ok(items) }
    }

    /// A bare name means one of `items` before it means a column.
    fn order_keys(
        &mut self,
        order_by: &[ast::OrderByExpr],
        items: &[Named],
        block: Block<'_>,
    ) -> Result<Vec<Typed>> {
        let key = |each: &ast::OrderByExpr| {
            compare::order_key(match (&each.expr, position(&each.expr, items.len())?) {
                (_, Some(at)) => items[at].value.clone()?,
                (ast::Expr::Identifier(name), _) if let Some(item) = expr::only(items, &name.value, &[])? => {
                    item
                }
                (other, _) => self.expr(other, block)?,
            })
        };
        order_by.iter().map(key).collect()
    }

    fn set(&mut self, body: &SetExpr, outer: Option<&Block<'_>>, order: Order) -> Result<Relation> {
        let (left, operator, quantifier, right) = match body {
            SetExpr::Query(query) => return self.query(query, outer, order),
            SetExpr::Select(select) => {
                let Unsorted { plan, items, .. } = self.select(select, &[], outer)?;
                let (plan, shown) = self.project(plan, values(&items)?)?;
                return Ok(renamed(plan, items, shown));
            }
            SetExpr::SetOperation { left, op, set_quantifier, right } => (left, op, set_quantifier, right),
            other => return refuse(quoted(other)),
        };
        let (left, right) = (self.set(left, outer, Order::Dropped)?, self.set(right, outer, Order::Dropped)?);
        if left.columns.len() != right.columns.len() {
            return Err(Error::invalid(format!("the sides of {operator} have different numbers of columns")));
        }
        let (mut firsts, mut seconds) = (Vec::new(), Vec::new());
        for (first, second) in values(&left.columns)?.into_iter().zip(values(&right.columns)?) {
            let mut pair = convert::unify(vec![convert::rounded(first), convert::rounded(second)])?;
            seconds.extend(pair.pop());
            firsts.extend(pair.pop());
        }
        let is_distinct = matches!(quantifier, SetQuantifier::Distinct | SetQuantifier::None);
        let sides = [(left.plan, firsts), (right.plan, seconds)];
        let (mut plan, mut shown) = match (operator, quantifier) {
            (SetOperator::Union, SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None) => {
                self.union(sides)?
            }
            (SetOperator::Intersect, _) if is_distinct => self.matching(sides, JoinType::LeftSemi)?,
            (SetOperator::Except, _) if is_distinct => self.matching(sides, JoinType::LeftAnti)?,
            _ => return refuse(format!("{operator} {quantifier}")),
        };
        if is_distinct {
            plan = self.distinct(plan, &mut shown, &mut [])?;
        }
        let (plan, shown) = self.project(plan, shown)?;
        Ok(renamed(plan, left.columns, shown))
    }

    fn union(
        &mut self,
        [first, second]: [(LogicalPlan, Vec<Typed>); 2],
    ) -> Result<(LogicalPlan, Vec<Typed>)> {
        let columns: Vec<_> = first.1.iter().map(|value| self.fresh("value", &value.data_type)).collect();
        let shown = first
            .1
            .iter()
            .zip(&columns)
            .map(|(value, column)| value.with(Expr::Column(column.clone())))
            .collect();
        let [first, second] = [first, second].map(|(plan, values)| {
            let exprs =
                values.into_iter().zip(&columns).map(|(value, column)| value.expr.alias(&column.name));
            Projection::try_new(exprs.collect(), plan.into()).map(LogicalPlan::Projection)
        });
        Ok((LogicalPlanBuilder::from(first?).union(second?)?.build()?, shown))
    }

    /// The rows of the first that are in the second, or that are not.
    fn matching(
        &mut self,
        [first, second]: [(LogicalPlan, Vec<Typed>); 2],
        kind: JoinType,
    ) -> Result<(LogicalPlan, Vec<Typed>)> {
        let shown = first.1.clone();
        let [first, second] = [first, second].map(|(plan, values)| {
            let (plan, keys) =
                self.extend(plan, values.into_iter().map(compare::group_key).collect::<Result<_>>()?)?;
            Ok::<_, Error>((
                plan,
                keys.iter().filter_map(|key| key.expr.try_as_col().cloned()).collect::<Vec<_>>(),
            ))
        });
        let (first, second) = (first?, second?);
        let join = LogicalPlanBuilder::from(first.0).join_detailed(
            second.0,
            kind,
            (first.1, second.1),
            None,
            NullEquality::NullEqualsNull,
        );
        Ok((join?.build()?, shown))
    }
}

fn values(items: &[Named]) -> Result<Vec<Typed>> {
    items.iter().map(|item| item.value.clone()).collect()
}

fn renamed(plan: LogicalPlan, names: Vec<Named>, values: Vec<Typed>) -> Relation {
    let columns = names.into_iter().zip(values).map(|(named, value)| Named::new(named.name, value)).collect();
    Relation { plan, columns, dependencies: Vec::new() }
}

fn default_name(expr: &ast::Expr) -> String {
    match expr {
        ast::Expr::Identifier(name) => name.value.clone(),
        ast::Expr::CompoundIdentifier(names) => {
            names.last().map(|name| name.value.clone()).unwrap_or_default()
        }
        ast::Expr::Value(value) => value.value.clone().into_string().unwrap_or_else(|| value.to_string()),
        other => other.to_string(),
    }
}

/// Refuses what MySQL does not have. Returns the keys of `GROUP BY`, and whether it has `WITH ROLLUP`.
fn check_clauses(select: &ast::Select) -> Result<(&[ast::Expr], bool)> {
    let has_lists = !(select.lateral_views.is_empty()
        && select.connect_by.is_empty()
        && select.cluster_by.is_empty()
        && select.distribute_by.is_empty()
        && select.sort_by.is_empty());
    let has_options = select.top.is_some()
        || select.exclude.is_some()
        || select.prewhere.is_some()
        || select.qualify.is_some()
        || select.value_table_mode.is_some();
    refuse_any([
        (select.into.is_some(), "SELECT INTO"),
        (matches!(select.distinct, Some(ast::Distinct::On(_))), "DISTINCT ON"),
        (
            has_lists || has_options || select.flavor != ast::SelectFlavor::Standard,
            "a clause from another dialect",
        ),
    ])?;
    match &select.group_by {
        ast::GroupByExpr::Expressions(keys, modifiers)
            if matches!(modifiers[..], [] | [ast::GroupByWithModifier::Rollup]) =>
        {
            Ok((keys, !modifiers.is_empty()))
        }
        other => refuse(quoted(other)),
    }
}

/// Which of `count` items a key such as `2` stands for.
pub(super) fn position(key: &ast::Expr, count: usize) -> Result<Option<usize>> {
    let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) = key else {
        return Ok(None);
    };
    match digits.parse::<usize>() {
        Ok(number) if (1..=count).contains(&number) => Ok(Some(number - 1)),
        Ok(number) => Err(Error::invalid(format!("there is no column {number}"))),
        Err(_) => Ok(None),
    }
}

pub(super) fn ascends(key: &ast::OrderByExpr) -> Result<bool> {
    refuse_any([(
        key.options.nulls_first.is_some() || key.with_fill.is_some(),
        "NULLS FIRST or NULLS LAST",
    )])?;
    Ok(key.options.asc != Some(false))
}

/// NULL is least.
pub(super) fn sort(key: Expr, ascends: bool) -> Sort {
    key.sort(ascends, ascends)
}

fn limit(plan: LogicalPlan, clause: Option<&LimitClause>) -> Result<LogicalPlan> {
    let (skipped, kept) = match clause {
        None => return Ok(plan),
        Some(LimitClause::OffsetCommaLimit { offset, limit }) => (Some(offset), limit),
        Some(LimitClause::LimitOffset { limit: Some(limit), offset, limit_by }) if limit_by.is_empty() => {
            (offset.as_ref().map(|offset| &offset.value), limit)
        }
        Some(other) => return refuse(quoted(other)),
    };
    // No table has so many rows, and the sum of two such counts does not overflow.
    let count = |written: &ast::Expr| match written.to_string().parse::<u64>() {
        Ok(count) => Ok(Some(count as usize).filter(|count| *count < 1 << 60)),
        Err(_) => Err(Error::invalid(format!("LIMIT takes whole numbers, not {}", quoted(written)))),
    };
    let (skipped, kept) = skipped
        .map_or(Ok(Some(0)), count)?
        .map_or(Ok((0, Some(0))), |skipped| count(kept).map(|kept| (skipped, kept)))?;
    Ok(LogicalPlanBuilder::from(plan).limit(skipped, kept)?.build()?)
}
