//! `INSERT`, `UPDATE` and `DELETE`.
//!
//! A statement gathers its changes and hands them to the transaction only at its end. So it never reads its
//! own writes, a failure leaves nothing behind, and keys need to be unique only once it is complete.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array};
use arrow::datatypes::Decimal128Type;
use bytes::Bytes;
use datafusion::prelude::lit;
use datafusion::sql::sqlparser::ast::{
    self, Assignment, AssignmentTarget, FromTable, ObjectName, SetExpr, TableFactor, TableObject,
};
use tideline_codec::key;
use tideline_codec::row::RowFormat;
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo};
use tideline_query::{Error, ErrorKind};

use super::expr::{Compiled, assignable, is_default};
use super::rows::{Home, handle_kind, handle_of, record_key, repeat, without_prefix};
use super::values::{ANY_INTEGER, convert};
use super::{Context, lookup, name_parts, parse_expr, refuse_rest, unsupported};
use crate::Result;
use crate::catalog::Table;
use crate::txn::{BATCH_KEYS, Changes, Pair, Txn};

/// A statement that has only clauses that we support. It can run again after a conflict.
pub struct Dml {
    table: ObjectName,
    action: Action,
}

enum Action {
    Insert { columns: Vec<ObjectName>, rows: Vec<Vec<ast::Expr>> },
    Update { assignments: Vec<Assignment>, filter: Option<ast::Expr> },
    Delete { filter: Option<ast::Expr> },
}

impl Dml {
    pub fn insert(mut insert: ast::Insert) -> Result<Self> {
        let (TableObject::TableName(table), Some(mut source)) = (insert.table.clone(), insert.source.take())
        else {
            return Err(unsupported("INSERT without VALUES"));
        };
        let SetExpr::Values(values) = &mut *source.body else { return Err(unsupported("INSERT ... SELECT")) };
        let rows = take(&mut values.rows).into_iter().map(|row| row.content).collect();
        let action = Action::Insert { columns: take(&mut insert.columns), rows };
        refuse_rest(format!("{insert} {source}"), &format!("INSERT INTO {table} DEFAULT VALUES VALUE"))?;
        Ok(Self { table, action })
    }

    pub fn update(mut update: ast::Update) -> Result<Self> {
        let table = named_table(&update.table.relation)?;
        let action =
            Action::Update { assignments: take(&mut update.assignments), filter: update.selection.take() };
        refuse_rest(update, &format!("UPDATE {table}"))?;
        Ok(Self { table, action })
    }

    pub fn delete(mut delete: ast::Delete) -> Result<Self> {
        let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) = &delete.from;
        let [only] = &from[..] else { return Err(unsupported("DELETE from several tables")) };
        let table = named_table(&only.relation)?;
        let action = Action::Delete { filter: delete.selection.take() };
        refuse_rest(delete, &format!("DELETE FROM {table}"))?;
        Ok(Self { table, action })
    }

    /// Returns the number of rows inserted or matched, and the definition that they were written under.
    pub async fn run(&self, context: &Context<'_>, txn: &mut Txn) -> Result<(u64, Arc<Table>)> {
        let table = context.table(&self.table).await?;
        let mut run = Run::new(context, &table, txn);
        let count = match &self.action {
            Action::Insert { columns, rows } => run.insert(columns, rows).await?,
            Action::Update { assignments, filter } => run.modify(filter.as_ref(), Some(assignments)).await?,
            Action::Delete { filter } => run.modify(filter.as_ref(), None).await?,
        };
        run.finish().await?;
        Ok((count as u64, table))
    }
}

/// One attempt at a statement.
pub struct Run<'a> {
    context: &'a Context<'a>,
    table: &'a Table,
    txn: &'a mut Txn,
    changes: Changes,
    /// Rows whose keys must be free: new ones, and those that an update moved.
    arriving: Vec<Pair>,
    /// The changes again, for the partitions that DDL is swapping in or out.
    mirrored: Changes,
}

/// What an `UPDATE` gives a column.
enum NewValue {
    Default,
    Computed(Compiled),
}

impl<'a> Run<'a> {
    pub fn new(context: &'a Context<'a>, table: &'a Table, txn: &'a mut Txn) -> Self {
        Self { context, table, txn, changes: Changes::new(), arriving: Vec::new(), mirrored: Changes::new() }
    }

    async fn insert(&mut self, names: &[ObjectName], rows: &[Vec<ast::Expr>]) -> Result<usize> {
        let (Context { evaluator, catalog, .. }, info) = (self.context, &self.table.info);
        let given = match names {
            [] if !rows.iter().all(Vec::is_empty) => info.public_columns().collect(),
            names => columns_named(info, names)?,
        };
        let values = evaluator.columns(&given, rows)?;
        let mut arrays = Vec::new();
        for column in info.public_columns() {
            let mut array = match given.iter().position(|given| given.id == column.id) {
                Some(position) => Arc::clone(&values[position]),
                None => repeat(&evaluator.default(column)?, rows.len())?,
            };
            if column.field_type.has(FieldType::AUTO_INCREMENT) {
                let wide = convert(&array, &ANY_INTEGER)?;
                let given =
                    wide.as_primitive::<Decimal128Type>().iter().map(|id| id.filter(|&id| id != 0)).collect();
                let ids = Decimal128Array::from(catalog.auto_ids(self.table, given).await?);
                array = evaluator.rules.fit(column, &ids.with_data_type(ANY_INTEGER))?;
            }
            arrays.push(array);
        }
        self.generate(&mut arrays)?;
        let values = self.table.encode(&arrays, self.context.format)?;
        let handles = match self.table.handles(&arrays)? {
            Some(handles) => handles,
            None => {
                let row_ids = catalog.auto_ids(self.table, vec![None; rows.len()]).await?;
                row_ids.iter().map(|&id| key::int_handle(id as i64).to_vec().into()).collect()
            }
        };
        for ((home, handle), value) in self.table.homes(&arrays)?.into_iter().zip(handles).zip(values) {
            self.mirror(home, &handle, Some(&value));
            self.arriving.push((record_key(home.id, &handle), value));
        }
        Ok(rows.len())
    }

    /// Computes the stored generated columns, each of which may use those before it.
    fn generate(&self, arrays: &mut [ArrayRef]) -> Result<()> {
        let (evaluator, info) = (&self.context.evaluator, &self.table.info);
        for column in info.public_columns().filter(|column| column.generated_stored) {
            let expr = evaluator
                .compile(evaluator.plan(&parse_expr(&column.generated_expr_string)?, info)?, info)?;
            arrays[column.offset as usize] =
                evaluator.rules.fit(column, &expr.evaluate(arrays, arrays[0].len())?)?;
        }
        Ok(())
    }

    /// Updates the rows that match, or deletes them if there are no assignments.
    async fn modify(
        &mut self,
        filter: Option<&ast::Expr>,
        assignments: Option<&[Assignment]>,
    ) -> Result<usize> {
        let (evaluator, info) = (&self.context.evaluator, &self.table.info);
        let filter = filter.map_or(Ok(lit(true)), |filter| evaluator.plan(filter, info))?;
        let targets = assignments.into_iter().flatten().map(|assignment| match &assignment.target {
            AssignmentTarget::ColumnName(name) => Ok(name.clone()),
            tuple @ AssignmentTarget::Tuple(_) => Err(unsupported(format!("SET {tuple}"))),
        });
        let targets = columns_named(info, &targets.collect::<Result<Vec<_>>>()?)?;
        let new_value = |(column, assignment): (_, &Assignment)| match &assignment.value {
            expr if is_default(expr) => Ok((column, NewValue::Default)),
            expr => Ok((
                assignable(column)?,
                NewValue::Computed(evaluator.compile(evaluator.plan(expr, info)?, info)?),
            )),
        };
        let new_values = targets.into_iter().zip(assignments.into_iter().flatten()).map(new_value);
        let new_values = new_values.collect::<Result<Vec<_>>>()?;

        let (compiled, mut count) = (evaluator.compile(filter.clone(), info)?, 0);
        for page in lookup::candidates(info, &filter, &compiled, self.txn).await?.chunks(BATCH_KEYS) {
            let matched = compiled.select(&without_prefix(page))?;
            let matched = Vec::from_iter(matched.into_iter().map(|row| page[row].clone()));
            count += matched.len();
            let old = self.table.decode(&matched)?;
            for ((key, _), home) in matched.iter().zip(self.table.homes(&old)?) {
                self.mirror(home, handle_of(key), None);
            }
            match assignments {
                Some(_) => self.update(&matched, &old, &new_values)?,
                None => self.changes.extend(matched.into_iter().map(|(key, _)| (key, None))),
            }
            tokio::task::yield_now().await;
        }
        Ok(count)
    }

    /// As in TiDB, and unlike MySQL, every assignment sees the old row.
    fn update(&mut self, rows: &[Pair], old: &[ArrayRef], new: &[(&ColumnInfo, NewValue)]) -> Result<()> {
        let (evaluator, mut arrays) = (&self.context.evaluator, old.to_vec());
        for (column, value) in new {
            arrays[column.offset as usize] = match value {
                NewValue::Default => repeat(&evaluator.default(column)?, rows.len())?,
                NewValue::Computed(expr) => evaluator.rules.fit(column, &expr.evaluate(old, rows.len())?)?,
            };
        }
        self.generate(&mut arrays)?;
        let values = self.table.encode(&arrays, self.context.format)?;
        let (handles, homes) = (self.table.handles(&arrays)?, self.table.homes(&arrays)?);
        for (row, ((key, _), value)) in rows.iter().zip(values).enumerate() {
            let handle = handles.as_ref().map_or(handle_of(key), |handles| &handles[row]);
            self.mirror(homes[row], handle, Some(&value));
            let new_key = record_key(homes[row].id, handle);
            if *key == new_key {
                self.changes.insert(new_key, Some(value));
            } else {
                self.changes.insert(key.clone(), None);
                self.arriving.push((new_key, value));
            }
        }
        Ok(())
    }

    /// A new value wins over the deletion of another row's old one.
    fn mirror(&mut self, home: Home, handle: &[u8], value: Option<&Bytes>) {
        if let Some(id) = home.mirror {
            let change = self.mirrored.entry(record_key(id, handle)).or_default();
            *change = value.filter(|_| self.table.fills_mirror()).cloned().or(change.take());
        }
    }

    /// Writes rows again as the DDL in progress wants them, in its own format.
    pub async fn backfill(mut self, keys: &[Bytes]) -> Result<()> {
        let rows = self.txn.read_for_write(keys).await?;
        let columns = self.table.decode(&rows)?;
        let values = self.table.encode(&columns, RowFormat::V2)?;
        for (((key, _), home), value) in rows.into_iter().zip(self.table.homes(&columns)?).zip(values) {
            match home.mirror {
                Some(_) => self.mirror(home, handle_of(&key), Some(&value)),
                None => drop(self.changes.insert(key, Some(value))),
            }
        }
        self.finish().await
    }

    async fn finish(mut self) -> Result<()> {
        let mut untouched = Vec::new();
        for (key, value) in &self.arriving {
            match self.changes.insert(key.clone(), Some(value.clone())) {
                Some(Some(_)) => return Err(self.duplicate((key.clone(), value.clone()))?),
                Some(None) => {}
                None => untouched.push(key.clone()),
            }
        }
        if let Some(taken) = self.txn.read_for_write(&untouched).await?.into_iter().next() {
            return Err(self.duplicate(taken)?);
        }
        self.txn.read_for_write(&Vec::from_iter(self.mirrored.keys().cloned())).await?;
        self.changes.append(&mut self.mirrored);
        self.txn.write(self.changes).await
    }

    /// The error that names a row's key as taken.
    fn duplicate(&self, row: Pair) -> Result<Error> {
        let (columns, info) = (self.table.decode(&[row])?, &self.table.info);
        let part = |column: &&ColumnInfo| {
            let text = self.context.evaluator.rules.text(column, &columns[column.offset as usize]);
            text.map_or("?".into(), |text| text.value(0).to_owned())
        };
        let (parts, name) =
            (Vec::from_iter(handle_kind(info)?.columns().iter().map(part)).join(", "), &info.name);
        Ok(Error::new(ErrorKind::AlreadyExists, format!("duplicate primary key ({parts}) in table {name}")))
    }
}

fn named_table(relation: &TableFactor) -> Result<ObjectName> {
    match relation {
        TableFactor::Table { name, .. } => Ok(name.clone()),
        other => Err(unsupported(format!("writing to {other}"))),
    }
}

fn columns_named<'a>(table: &'a TableInfo, names: &[ObjectName]) -> Result<Vec<&'a ColumnInfo>> {
    let mut columns: Vec<&ColumnInfo> = Vec::new();
    for name in names {
        let is_named = |column: &&ColumnInfo| match name_parts(name)[..] {
            [bare] => column.name.matches(bare),
            [qualifier, bare] => table.name.matches(qualifier) && column.name.matches(bare),
            _ => false,
        };
        match table.public_columns().find(is_named) {
            Some(column) if columns.contains(&column) => {
                return Err(Error::invalid(format!("{name} is named twice")));
            }
            Some(column) => columns.push(column),
            None => return Err(Error::invalid(format!("table {} has no column {name}", table.name))),
        }
    }
    Ok(columns)
}
