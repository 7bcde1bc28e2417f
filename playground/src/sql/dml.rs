//! `INSERT`, `UPDATE` and `DELETE`.
//!
//! A statement gathers its changes and hands them to the transaction only at its end. So it never reads its
//! own writes, a failure leaves nothing behind, and keys need to be unique only once it is complete.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::Decimal128Type;
use bytes::Bytes;
use datafusion::prelude::lit;
use datafusion::sql::sqlparser::ast::{
    self, Assignment, AssignmentTarget, FromTable, ObjectName, SetExpr, TableFactor, TableObject,
};
use tideline_codec::key;
use tideline_codec::row::{HandleEncoder, RowEncoder, RowFormat};
use tideline_codec::schema::{ColumnInfo, FieldType, HandleKind, TableInfo};
use tideline_query::rows::Rows;
use tideline_query::{Error, ErrorKind};

use super::expr::{Compiled, is_default};
use super::types::{ANY_INTEGER, convert, fit};
use super::{lookup, name_parts, refuse_rest, table_name, unsupported};
use crate::catalog::Table;
use crate::txn::{BATCH_KEYS, Changes, Pair, Txn};
use crate::{Playground, Result};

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

    /// Returns the number of rows inserted or matched.
    pub async fn run(
        &self,
        playground: &Playground,
        database: &str,
        format: RowFormat,
        txn: &mut Txn,
    ) -> Result<u64> {
        let table = &playground.catalog.table(&table_name(&self.table, database)?).await?;
        let mut run = Run { playground, table, format, txn, changes: Changes::new(), arriving: Vec::new() };
        let count = match &self.action {
            Action::Insert { columns, rows } => run.insert(columns, rows).await?,
            Action::Update { assignments, filter } => run.modify(filter.as_ref(), Some(assignments)).await?,
            Action::Delete { filter } => run.modify(filter.as_ref(), None).await?,
        };
        run.finish().await.map(|()| count as u64)
    }
}

/// One attempt at a statement.
struct Run<'a> {
    playground: &'a Playground,
    table: &'a Table,
    format: RowFormat,
    txn: &'a mut Txn,
    changes: Changes,
    /// Rows whose keys must be free: new ones, and those that an update moved.
    arriving: Vec<Pair>,
}

/// What an `UPDATE` gives a column.
enum NewValue {
    Default,
    Computed(Compiled),
}

impl Run<'_> {
    async fn insert(&mut self, names: &[ObjectName], rows: &[Vec<ast::Expr>]) -> Result<usize> {
        let (Playground { evaluator, catalog, .. }, info) = (self.playground, &self.table.info);
        let given = match names {
            [] if !rows.iter().all(Vec::is_empty) => info.columns.iter().collect(),
            names => columns_named(info, names)?,
        };
        let values = evaluator.columns(&given, rows)?;
        let mut arrays = Vec::new();
        for column in &info.columns {
            let mut array = match given.iter().position(|given| given.id == column.id) {
                Some(position) => Arc::clone(&values[position]),
                None => repeat(&evaluator.default(column)?, rows.len())?,
            };
            if column.field_type.has(FieldType::AUTO_INCREMENT) {
                let wide = convert(&array, &ANY_INTEGER)?;
                let given =
                    wide.as_primitive::<Decimal128Type>().iter().map(|id| id.filter(|&id| id != 0)).collect();
                let ids = Decimal128Array::from(catalog.auto_ids(self.table, given).await?);
                array = fit(column, &ids.with_data_type(ANY_INTEGER))?;
            }
            arrays.push(array);
        }
        let values = self.encode(&arrays)?;
        let keys = match self.keys(&arrays)? {
            Some(keys) => keys,
            None => {
                let row_ids = catalog.auto_ids(self.table, vec![None; rows.len()]).await?;
                row_ids.iter().map(|&id| key::record(info.id, &key::int_handle(id as i64)).into()).collect()
            }
        };
        self.arriving.extend(keys.into_iter().zip(values));
        Ok(rows.len())
    }

    /// Updates the rows that match, or deletes them if there are no assignments.
    async fn modify(
        &mut self,
        filter: Option<&ast::Expr>,
        assignments: Option<&[Assignment]>,
    ) -> Result<usize> {
        let (evaluator, Table { info, rows, .. }) = (&self.playground.evaluator, self.table);
        let schema = lookup::schema(info, rows)?;
        let filter = filter.map_or(Ok(lit(true)), |filter| evaluator.plan(filter, &schema))?;
        let new_value = |assignment: &Assignment| match &assignment.value {
            expr if is_default(expr) => Ok(NewValue::Default),
            expr => evaluator.compile(evaluator.plan(expr, &schema)?, &schema).map(NewValue::Computed),
        };
        let targets = assignments.into_iter().flatten().map(|assignment| match &assignment.target {
            AssignmentTarget::ColumnName(name) => Ok(name.clone()),
            tuple @ AssignmentTarget::Tuple(_) => Err(unsupported(format!("SET {tuple}"))),
        });
        let targets = columns_named(info, &targets.collect::<Result<Vec<_>>>()?)?;
        let new_values = assignments.into_iter().flatten().map(new_value).collect::<Result<Vec<_>>>()?;

        let candidates = lookup::candidates(info, &filter, evaluator, self.txn).await?;
        let (filter, mut count) = (evaluator.compile(filter, &schema)?, 0);
        for page in candidates.chunks(BATCH_KEYS) {
            let batch = decode(rows, page)?;
            let matched = filter.select(&batch)?;
            let keys = matched.iter().map(|&row| page[row].0.clone());
            count += matched.len();
            if assignments.is_some() {
                let batch = take_record_batch(
                    &batch,
                    &UInt32Array::from_iter(matched.iter().map(|&row| row as u32)),
                )?;
                self.update(keys.collect(), &batch, &targets, &new_values)?;
            } else {
                self.changes.extend(keys.map(|key| (key, None)));
            }
            tokio::task::yield_now().await;
        }
        Ok(count)
    }

    /// As in TiDB, and unlike MySQL, every assignment sees the old row.
    fn update(
        &mut self,
        keys: Vec<Bytes>,
        old: &RecordBatch,
        targets: &[&ColumnInfo],
        new: &[NewValue],
    ) -> Result<()> {
        let mut arrays = old.columns().to_vec();
        for (column, value) in targets.iter().zip(new) {
            arrays[column.offset as usize] = match value {
                NewValue::Default => repeat(&self.playground.evaluator.default(column)?, keys.len())?,
                NewValue::Computed(expr) => fit(column, &expr.evaluate(old)?)?,
            };
        }
        let values = self.encode(&arrays)?;
        let new_keys = self.keys(&arrays)?.unwrap_or_else(|| keys.clone());
        for ((key, new_key), value) in keys.into_iter().zip(new_keys).zip(values) {
            if key == new_key {
                self.changes.insert(key, Some(value));
            } else {
                self.changes.insert(key, None);
                self.arriving.push((new_key, value));
            }
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<()> {
        let duplicate = |key: &Bytes, value: &Bytes| duplicate(self.table, key, value);
        let mut untouched = Vec::new();
        for (key, value) in &self.arriving {
            match self.changes.insert(key.clone(), Some(value.clone())) {
                Some(Some(_)) => return Err(duplicate(key, value)?),
                Some(None) => {}
                None => untouched.push(key.clone()),
            }
        }
        if let Some((key, value)) = self.txn.read_for_write(&untouched).await?.first() {
            return Err(duplicate(key, value)?);
        }
        self.txn.table_ids.insert(self.table.info.id);
        self.txn.write(self.changes).await
    }

    fn encode(&self, arrays: &[ArrayRef]) -> Result<Vec<Bytes>> {
        let mut encoder = RowEncoder::new(&self.table.info, arrays, self.format).map_err(Error::invalid)?;
        let encode = |row| {
            let mut value = Vec::new();
            encoder.encode_into(row, &mut value);
            value.into()
        };
        Ok((0..arrays[0].len()).map(encode).collect())
    }

    /// The keys of whole rows, unless the table's handles are hidden.
    fn keys(&self, arrays: &[ArrayRef]) -> Result<Option<Vec<Bytes>>> {
        let parts = key_arrays(&self.table.info, arrays)?;
        (!parts.is_empty()).then(|| record_keys(&self.table.info, &parts)).transpose()
    }
}

pub fn handle_kind(table: &TableInfo) -> Result<HandleKind<'_>> {
    table.handle_kind().map_err(Error::internal)
}

/// Of one array for each column, those of the handle's.
pub fn key_arrays(table: &TableInfo, arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    Ok(handle_kind(table)?
        .columns()
        .iter()
        .map(|column| Arc::clone(&arrays[column.offset as usize]))
        .collect())
}

/// The raw keys of a clustered table, from one array for each column of its handle.
pub fn record_keys(table: &TableInfo, parts: &[ArrayRef]) -> Result<Vec<Bytes>> {
    let mut encoder = HandleEncoder::new(table, parts).map_err(Error::invalid)?;
    let encode = |row| {
        let mut raw = key::record(table.id, &[]);
        encoder.encode_into(row, &mut raw);
        raw.into()
    };
    Ok((0..parts[0].len()).map(encode).collect())
}

pub fn decode(rows: &Rows, pairs: &[Pair]) -> Result<RecordBatch> {
    let prefix_len = key::record(0, &[]).len();
    rows.decode(&pairs.iter().map(|(key, value)| (&key[prefix_len..], value)).collect::<Vec<_>>())
}

/// The error that names a row's key as taken.
fn duplicate(table: &Table, key: &Bytes, value: &Bytes) -> Result<Error> {
    let row = decode(&table.rows, &[(key.clone(), value.clone())])?;
    let parts = key_arrays(&table.info, row.columns())?;
    let parts = parts.iter().map(|part| arrow::util::display::array_value_to_string(part, 0));
    let (parts, name) = (parts.collect::<Result<Vec<_>, _>>()?.join(", "), &table.info.name);
    Ok(Error::new(ErrorKind::AlreadyExists, format!("duplicate primary key ({parts}) in table {name}")))
}

fn repeat(value: &ArrayRef, count: usize) -> Result<ArrayRef> {
    Ok(arrow::compute::take(value, &UInt32Array::from(vec![0; count]), None)?)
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
        match table.columns.iter().find(is_named) {
            Some(column) if columns.contains(&column) => {
                return Err(Error::invalid(format!("{name} is named twice")));
            }
            Some(column) => columns.push(column),
            None => return Err(Error::invalid(format!("table {} has no column {name}", table.name))),
        }
    }
    Ok(columns)
}
