//! `FROM`: tables, views, derived tables and joins. No table function or file format is offered.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, TableReference};
use datafusion::logical_expr::{Expr, JoinType, LogicalPlanBuilder, Operator, TableSource, lit};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor};
use tideline_codec::schema::{ColumnInfo, FieldType};
use tideline_learner::Table;

use super::group::Dependency;
use super::{
    Binder, Block, Context, Named, Order, Relation, casts, expr, parts, quoted, same_name, too_large,
};
use crate::listing::CATALOG;
use crate::mysql::{Assumption, Result, Type, Typed, compare, refuse};
use crate::table::ClusterTable;
use crate::{Error, ErrorKind, InvalidValues, rows, sql, system};

/// The most uses of tables and views in a query, which bounds how deep `FROM a, b, c ...` makes its plan.
const MAX_RELATIONS: usize = 256;
/// The most views within views. It also ends a cycle of them.
const MAX_VIEW_DEPTH: usize = 32;

impl<'a> Binder<'a> {
    pub(super) fn count_relations(&mut self, more: usize) -> Result<()> {
        self.relations += more;
        if self.relations > MAX_RELATIONS {
            Err(too_large(format!("more than {MAX_RELATIONS} uses of tables and subqueries")))
        } else {
            Ok(())
        }
    }

    pub(super) fn from(
        &mut self,
        from: &[ast::TableWithJoins],
        outer: Option<&Block<'_>>,
    ) -> Result<Relation> {
        let is_dual = |only: &ast::TableWithJoins| only.to_string().eq_ignore_ascii_case("dual");
        let [first, rest @ ..] = from else { return one_row() };
        if rest.is_empty()
            && matches!(first.relation, TableFactor::Table { .. })
            && first.joins.is_empty()
            && is_dual(first)
        {
            return one_row();
        }
        let first = self.joined(first, outer)?;
        rest.iter().try_fold(first, |left, next| {
            let right = self.joined(next, outer)?;
            self.join(left, right, JoinType::Inner, &JoinConstraint::None, outer)
        })
    }

    fn joined(&mut self, tables: &ast::TableWithJoins, outer: Option<&Block<'_>>) -> Result<Relation> {
        let first = self.factor(&tables.relation, outer)?;
        tables.joins.iter().try_fold(first, |left, join| {
            use JoinOperator as J;
            let (kind, constraint) = match &join.join_operator {
                J::Join(on) | J::Inner(on) | J::CrossJoin(on) | J::StraightJoin(on) => (JoinType::Inner, on),
                J::Left(on) | J::LeftOuter(on) if *on != JoinConstraint::None => (JoinType::Left, on),
                J::Right(on) | J::RightOuter(on) if *on != JoinConstraint::None => (JoinType::Right, on),
                _ => return refuse(quoted(join.to_string().trim())),
            };
            let right = self.factor(&join.relation, outer)?;
            self.join(left, right, kind, constraint, outer)
        })
    }

    fn join(
        &mut self,
        left: Relation,
        right: Relation,
        kind: JoinType,
        on: &JoinConstraint,
        outer: Option<&Block<'_>>,
    ) -> Result<Relation> {
        let is_same_table =
            |a: &Named, b: &Named| !a.table.is_empty() && (&a.database, &a.table) == (&b.database, &b.table);
        if let Some(twice) =
            right.columns.first().filter(|new| left.columns.iter().any(|old| is_same_table(old, new)))
        {
            return Err(Error::invalid(format!("two tables are called {}", twice.table)));
        }
        let crossed = LogicalPlanBuilder::from(left.plan.clone()).cross_join(right.plan.clone())?.build()?;
        let (columns, condition) = match on {
            JoinConstraint::None => ([left.columns, right.columns].concat(), None),
            JoinConstraint::On(condition) => {
                let columns = [left.columns, right.columns].concat();
                let condition = self.truth(condition, Block::over(&columns, &crossed, outer))?;
                (columns, Some(condition))
            }
            JoinConstraint::Using(_) | JoinConstraint::Natural if kind == JoinType::Right => {
                merge(right.columns, left.columns, on)?
            }
            JoinConstraint::Using(_) | JoinConstraint::Natural => merge(left.columns, right.columns, on)?,
        };
        let mut dependencies: Vec<_> = left.dependencies.into_iter().chain(right.dependencies).collect();
        let Some(condition) = condition else { return Ok(Relation { plan: crossed, columns, dependencies }) };
        let preserved = if kind == JoinType::Right { &right.plan } else { &left.plan }.schema();
        dependencies.extend(Dependency::of(&condition, |column| {
            kind != JoinType::Inner && preserved.has_column(column)
        }));
        let plan = match kind {
            JoinType::Inner => super::filter(crossed, condition)?,
            _ => LogicalPlanBuilder::from(left.plan).join_on(right.plan, kind, [condition])?.build()?,
        };
        Ok(Relation { plan, columns, dependencies })
    }

    fn factor(&mut self, factor: &TableFactor, outer: Option<&Block<'_>>) -> Result<Relation> {
        self.count_relations(1)?;
        let (mut relation, alias) = match factor {
            TableFactor::Table { partitions, .. } if !partitions.is_empty() => {
                return refuse("PARTITION in a query");
            }
            TableFactor::Table {
                name,
                alias,
                args: None,
                version: None,
                sample: None,
                json_path: None,
                with_ordinality: false,
                with_hints,
                ..
            } if with_hints.is_empty() => (self.named(&parts(name))?, alias.as_ref()),
            TableFactor::Derived { lateral: false, subquery, alias, sample: None } => {
                (self.query(subquery, outer, Order::Kept)?, alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.joined(table_with_joins, outer);
            }
            other => return refuse(quoted(other)),
        };
        if let Some(alias) = alias {
            rename(&mut relation, &alias.name.value, alias.columns.iter().map(|column| &column.name.value))?;
        }
        Ok(relation)
    }

    /// A table of `WITH`, a view of the session, a system table, or a table or view of the cluster, in that order.
    fn named(&mut self, path: &[&str]) -> Result<Relation> {
        let missing = |name: String| Error::new(ErrorKind::NotFound, format!("table {name} does not exist"));
        let (database, name) = match path {
            [name] => (self.context.database.to_lowercase(), name.to_lowercase()),
            [database, name] | [CATALOG, database, name] => (database.to_lowercase(), name.to_lowercase()),
            _ => return Err(missing(path.join("."))),
        };
        let context = self.context.clone();
        if let ([_], Some(at)) =
            (path, context.tables.iter().rposition(|it| same_name(&it.alias.name.value, &name)))
        {
            let (table, tables) = (context.tables[at].clone(), context.tables[..at].to_vec());
            let columns = table.alias.columns.iter().map(|column| &column.name.value);
            return self.defined(&table.query, Context { tables, ..context }, &name, columns);
        }
        let inside = |database: &str, views| Context {
            database: database.into(),
            views,
            tables: Vec::new(),
            depth: context.depth + 1,
        };
        if let ([_], Some(at)) = (path, context.views.iter().position(|view| view.name == name)) {
            let view = &context.views[at];
            return self.defined(
                &view.query,
                inside(&view.database, &context.views[..at]),
                &name,
                view.columns.iter(),
            );
        }
        let mut relation = match (system::find(&database, &name), self.catalog.find(&database, &name)) {
            (Some(table), _) => self.system_table(&name, Arc::new(table))?,
            (None, Some(table)) if let Some(view) = &table.info.view => {
                let columns = table.info.columns.iter().map(|column| &column.name.original);
                self.reads_rows = true;
                let relation = sql::parse_query(&view.select)
                    .and_then(|query| self.defined(&query, inside(&database, &[]), &name, columns));
                relation.map_err(|error| Error::new(error.kind, format!("in view {name}: {error}")))?
            }
            (None, Some(table)) if table.replicated => self.table(table)?,
            (None, Some(_)) => {
                let message = format!("table {database}.{name} is not replicated: add it to --tables");
                return Err(Error::new(ErrorKind::Refused, message));
            }
            (None, None) => return Err(missing(format!("{database}.{name}"))),
        };
        relation
            .columns
            .iter_mut()
            .for_each(|column| (column.database, column.table) = (database.clone(), name.clone()));
        Ok(relation)
    }

    /// A view or a table of `WITH`, whose names mean what they did where it was defined.
    fn defined<'n>(
        &mut self,
        query: &ast::Query,
        context: Context<'a>,
        name: &str,
        columns: impl ExactSizeIterator<Item = &'n String>,
    ) -> Result<Relation> {
        if context.depth > MAX_VIEW_DEPTH {
            return Err(too_large(format!("views more than {MAX_VIEW_DEPTH} deep")));
        }
        let here = std::mem::replace(&mut self.context, context);
        let mut relation = self.query(query, None, Order::Kept)?;
        self.context = here;
        rename(&mut relation, name, columns)?;
        Ok(relation)
    }

    /// Each column is called as its field is.
    fn scan(&mut self, name: &str, source: Arc<dyn TableSource>) -> Result<Relation> {
        let qualifier = TableReference::bare(format!("{name}#{}", self.relations));
        let mut named = |field: &Arc<Field>| {
            let column = Column::new(Some(qualifier.clone()), field.name());
            self.types.insert(column.clone(), field.data_type().clone());
            let value = Typed {
                expr: Expr::Column(column),
                ty: Type::of(field),
                data_type: field.data_type().clone(),
            };
            Named {
                value: rows::readable(field).map(|()| value),
                ..Named::new(field.name().clone(), Typed::null())
            }
        };
        let columns = source.schema().fields().iter().map(&mut named).collect();
        Ok(Relation {
            plan: LogicalPlanBuilder::scan(qualifier, source, None)?.build()?,
            columns,
            dependencies: Vec::new(),
        })
    }

    fn system_table(&mut self, name: &str, source: Arc<dyn TableSource>) -> Result<Relation> {
        let mut relation = self.scan(name, source)?;
        let held = |column: &Named| match column.value.clone()? {
            value
                if matches!(value.data_type, DataType::Utf8 | DataType::Binary | DataType::Timestamp(..)) =>
            {
                Ok(value.clone().widened(value.ty))
            }
            value => Ok(value),
        };
        let values;
        (relation.plan, values) =
            self.extend(relation.plan, relation.columns.iter().map(held).collect::<Result<_>>()?)?;
        relation.columns.iter_mut().zip(values).for_each(|(column, value)| column.value = Ok(value));
        Ok(relation)
    }

    fn table(&mut self, table: &Arc<Table>) -> Result<Relation> {
        self.reads_rows = true;
        let (info, source) = (&table.info, ClusterTable::new(table.clone(), self.environment.settings));
        let mut relation = self.scan(&info.name.lower, Arc::new(source))?;
        for (column, declared) in relation.columns.iter_mut().zip(info.public_columns()) {
            column.name = declared.name.original.clone();
            if let Ok(Typed { ty: Type::Text(text), .. }) = &mut column.value
                && (self.trust)(&info.name.original, &declared.name.lower)
            {
                let (table, column) = (info.name.original.clone(), declared.name.lower.clone());
                self.assumptions.push(Arc::new(Assumption { table, column, is_used: false.into() }));
                text.trimmed = self.assumptions.last().cloned();
            }
        }
        for (at, declared) in info.public_columns().enumerate().filter(|(_, column)| column.is_virtual()) {
            relation.columns[at].value = match self.generated(declared, &relation) {
                Ok(value) => {
                    let mut values;
                    (relation.plan, values) = self.extend(relation.plan, vec![value])?;
                    Ok(values.remove(0))
                }
                Err(error) => Err(Error::unsupported(format!(
                    "virtual column {}.{} cannot be computed: {error}",
                    info.name, declared.name
                ))),
            };
        }
        let column = |named: &Named| named.value.as_ref().ok()?.expr.try_as_col().cloned();
        let key = relation
            .columns
            .iter()
            .zip(info.public_columns())
            .filter(|(_, it)| it.field_type.has(FieldType::PRIMARY_KEY));
        if let Some(given) =
            key.map(|(named, _)| column(named)).collect::<Option<Vec<_>>>().filter(|key| !key.is_empty())
        {
            // Two keys can look the same: as NULL if they are invalid, or on a clock that is put back.
            let is_exact = given.iter().all(|key| !self.types[key].is_temporal())
                && self.environment.settings.invalid_values != InvalidValues::Null;
            let implied = relation.columns.iter().filter_map(column).collect();
            relation.dependencies.push(Dependency { given, implied, is_exact });
        }
        Ok(relation)
    }

    fn generated(&mut self, column: &ColumnInfo, table: &Relation) -> Result<Typed> {
        let value = self.expr(
            &sql::parse_expr(&column.generated_expr_string)?,
            Block::over(&table.columns, &table.plan, None),
        )?;
        casts::assign(value, &column.field_type)
    }
}

/// What a `SELECT` with no table reads.
fn one_row() -> Result<Relation> {
    Ok(Relation {
        plan: LogicalPlanBuilder::empty(true).build()?,
        columns: Vec::new(),
        dependencies: Vec::new(),
    })
}

/// Names a relation, and its columns unless there are no `names`.
fn rename<'n>(
    relation: &mut Relation,
    table: &str,
    names: impl ExactSizeIterator<Item = &'n String>,
) -> Result<()> {
    if ![0, relation.columns.len()].contains(&names.len()) {
        return Err(Error::invalid(format!(
            "{table} names {} columns but has {}",
            names.len(),
            relation.columns.len()
        )));
    }
    relation.columns.iter_mut().zip(names).for_each(|(column, name)| column.name = name.clone());
    relation.columns.iter_mut().for_each(|column| column.table = table.to_lowercase());
    Ok(())
}

/// The columns and the condition of `USING` or `NATURAL`. A shared column comes first, with its value in `first`.
fn merge(
    mut first: Vec<Named>,
    mut second: Vec<Named>,
    on: &JoinConstraint,
) -> Result<(Vec<Named>, Option<Expr>)> {
    let listed: Option<Vec<_>> = match on {
        JoinConstraint::Using(names) => Some(names.iter().map(|name| parts(name).join(".")).collect()),
        _ => None,
    };
    let has = |columns: &[Named], name: &str| columns.iter().any(|it| !it.is_merged && it.is_called(name));
    if let Some(name) = listed.iter().flatten().find(|name| !has(&first, name) || !has(&second, name)) {
        return Err(Error::invalid(format!("unknown column {name} in USING")));
    }
    let is_listed =
        |column: &Named| listed.as_ref().is_none_or(|names| names.iter().any(|name| column.is_called(name)));
    let shared: Vec<_> =
        first.iter().filter(|it| !it.is_merged && is_listed(it) && has(&second, &it.name)).cloned().collect();
    let mut conditions = Vec::new();
    for column in &shared {
        let [left, right] = [&first, &second]
            .map(|side| expr::only(side, &column.name, &[]).map(|it| it.unwrap_or(Typed::null())));
        conditions.push(compare::compare(left?, Operator::Eq, right?)?.expr);
        first
            .iter_mut()
            .chain(&mut second)
            .filter(|it| it.is_called(&column.name))
            .for_each(|it| it.is_merged = true);
    }
    let shared =
        shared.into_iter().map(|column| Named { database: String::new(), table: String::new(), ..column });
    Ok((
        shared.chain(first).chain(second).collect(),
        Some(conditions.into_iter().reduce(Expr::and).unwrap_or(lit(true))),
    ))
}
