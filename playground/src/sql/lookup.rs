//! Finding the rows that a `WHERE` may match: by key if it fixes the primary key, or else by a scan.

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::{concat, take};
use bytes::Bytes;
use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Operator};
use datafusion::prelude::Expr;
use tideline_codec::key;
use tideline_codec::schema::{ColumnInfo, TableInfo, TypeCode};
use tideline_query::Error;
use tideline_query::rows::Rows;

use super::dml::{decode, handle_kind, record_keys};
use super::{Evaluator, types};
use crate::Result;
use crate::txn::{Pair, Txn};

/// Lists on several key columns multiply. Past this many keys, we scan.
const MAX_KEYS: usize = 100_000;

/// Reads for writing every row that matches `filter`, and perhaps others.
pub async fn candidates(
    table: &TableInfo,
    filter: &Expr,
    evaluator: &Evaluator,
    txn: &mut Txn,
) -> Result<Vec<Pair>> {
    let handle = handle_kind(table)?;
    if let Some(arrays) = key_values(handle.columns(), filter) {
        let mut keys = record_keys(table, &arrays)?;
        keys.sort();
        keys.dedup();
        return txn.read_for_write(&keys).await;
    }
    // Most rows fail the filter, so decode only the columns that it needs.
    let named = filter.column_refs();
    let is_needed = |column: &ColumnInfo| {
        handle.columns().contains(&column) || named.iter().any(|named| named.name == column.name.lower)
    };
    let mut narrow = table.clone();
    narrow.columns.retain(is_needed);
    let rows = Rows::new(&narrow)?;
    let filter = evaluator.compile(filter.clone(), &schema(table, &rows)?)?;
    let range = key::record_range(table.id);
    txn.scan_for_write(Bytes::from(range.start)..range.end.into(), |page| {
        filter.select(&decode(&rows, page)?)
    })
    .await
}

/// The names that expressions on a table may use.
pub fn schema(table: &TableInfo, rows: &Rows) -> Result<DFSchema, Error> {
    let name = datafusion::common::TableReference::bare(table.name.lower.as_str());
    Ok(DFSchema::try_from_qualified_schema(name, &rows.schema())?)
}

/// Every combination of the values that `filter` allows in the key's columns, if it lists them all.
fn key_values(key: &[&ColumnInfo], filter: &Expr) -> Option<Vec<ArrayRef>> {
    let terms = split_conjunction(filter);
    let listed = |column: &&ColumnInfo| terms.iter().find_map(|term| listed_values(column, term));
    let lists: Vec<_> = key.iter().map(listed).collect::<Option<_>>()?;
    let count =
        lists.iter().try_fold(1, |count, list| list.len().checked_mul(count).filter(|&n| n <= MAX_KEYS))?;
    let mut period = 1;
    let spread = |list: &ArrayRef| {
        let positions =
            UInt32Array::from_iter_values((0..count).map(|row| (row / period % list.len()) as u32));
        period *= list.len();
        take(list, &positions, None).ok()
    };
    lists.iter().map(spread).collect::<Option<Vec<_>>>().filter(|arrays| !arrays.is_empty())
}

/// The values in `column = 1` or `column IN (1, 2)`.
fn listed_values(column: &ColumnInfo, term: &Expr) -> Option<ArrayRef> {
    let is_column = |expr: &Expr| expr.try_as_col().is_some_and(|named| named.name == column.name.lower);
    let literals = match term {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if is_column(left) => vec![&**right],
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if is_column(right) => vec![&**left],
        Expr::InList(within) if !within.negated && is_column(&within.expr) => within.list.iter().collect(),
        _ => return None,
    };
    let value = |literal: &Expr| {
        let (value, field) = (literal.as_literal()?.to_array().ok()?, &column.field_type);
        // Across types, several keys can equal one literal: both '1' and '01' equal 1.
        let is_exact = match value.data_type() {
            number if number.is_integer() => field.is_integer(),
            text if text.is_string() => field.is_string() || field.code == TypeCode::DATE,
            _ => false,
        };
        types::fit(column, &value).ok().filter(|_| is_exact)
    };
    let values: Vec<_> = literals.into_iter().map(value).collect::<Option<_>>()?;
    concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()
}
