//! Finding the rows that a `WHERE` may match: by key if it fixes the primary key, or else by a scan.

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::{concat, take};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Operator};
use datafusion::prelude::Expr;
use tideline_codec::schema::{ColumnInfo, TableInfo, TypeCode};

use super::expr::Compiled;
use super::rows::{handle_kind, handles, record_key, record_range, without_prefix};
use super::values::Rules;
use crate::Result;
use crate::txn::{Pair, Txn};

/// Lists on several key columns multiply. Past this many keys, we scan.
const MAX_KEYS: usize = 100_000;

/// Reads for writing every row that matches `filter`, which is `compiled`, and perhaps others.
pub async fn candidates(
    table: &TableInfo,
    filter: &Expr,
    compiled: &Compiled,
    txn: &mut Txn,
) -> Result<Vec<Pair>> {
    let ids = table.physical_ids();
    if let Some(arrays) = key_values(handle_kind(table)?.columns(), filter, MAX_KEYS / ids.len().max(1)) {
        let handles = handles(table, &arrays)?;
        let mut keys =
            Vec::from_iter(ids.iter().flat_map(|id| handles.iter().map(|handle| record_key(*id, handle))));
        keys.sort();
        keys.dedup();
        return txn.read_for_write(&keys).await;
    }
    let mut found = Vec::new();
    for id in ids {
        found.extend(
            txn.scan_for_write(record_range(id), |page| compiled.select(&without_prefix(page))).await?,
        );
    }
    Ok(found)
}

/// Every combination of the values that `filter` allows in the key's columns, if it lists them all.
fn key_values(key: &[&ColumnInfo], filter: &Expr, most: usize) -> Option<Vec<ArrayRef>> {
    let terms = split_conjunction(filter);
    let listed = |column: &&ColumnInfo| terms.iter().find_map(|term| listed_values(column, term));
    let lists: Vec<_> = key.iter().map(listed).collect::<Option<_>>()?;
    let count =
        lists.iter().try_fold(1, |count, list| list.len().checked_mul(count).filter(|&n| n <= most))?;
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
        Rules::default().fit(column, &value).ok().filter(|_| is_exact)
    };
    let values: Vec<_> = literals.into_iter().map(value).collect::<Option<_>>()?;
    concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()
}
