//! CH-benCHmark's tables as rows of plain cells, and those rows as Arrow batches.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::Decimal128Type;

/// In the order of `schema.sql`, which has a line for each.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Warehouse,
    District,
    Customer,
    History,
    NewOrder,
    Orders,
    OrderLine,
    Stock,
    Item,
    Supplier,
    Nation,
    Region,
}

#[derive(Clone)]
pub enum Cell {
    Null,
    /// An integer, a decimal without its point, or a time in seconds.
    Number(i64),
    Text(Box<str>),
}

pub type Row = Vec<Cell>;

/// A row of these numbers, and then these strings.
pub fn row(numbers: &[i64], texts: impl IntoIterator<Item = String>) -> Row {
    let texts = texts.into_iter().map(|text| Cell::Text(text.into()));
    numbers.iter().copied().map(Cell::Number).chain(texts).collect()
}

impl Cell {
    pub fn number(&self) -> Option<i64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

pub struct Definition {
    pub name: &'static str,
    pub sql: &'static str,
    /// Each one's name and type.
    columns: Vec<(&'static str, &'static str)>,
}

impl Definition {
    /// In the order of [`Table`].
    pub fn all() -> Vec<Self> {
        let parse = |sql: &'static str| {
            let (name, rest) = sql.strip_prefix("CREATE TABLE ")?.split_once(" (")?;
            let columns =
                rest.split_once(", PRIMARY KEY")?.0.split(", ").map(|column| column.split_once(' '));
            Some(Self { name, sql, columns: columns.collect::<Option<_>>()? })
        };
        let lines = include_str!("schema.sql").lines();
        lines.map(|line| parse(line).expect("each line creates a table")).collect()
    }

    pub fn batch(&self, rows: &[&Row]) -> Result<RecordBatch> {
        let column = |(position, (name, kind)): (usize, &(&str, &str))| {
            let numbers = rows.iter().map(|row| row[position].number());
            let array: ArrayRef = match (*kind, kind.strip_prefix("DECIMAL(")) {
                ("INT", _) => Arc::new(Int64Array::from_iter(numbers)),
                ("DATETIME", _) => Arc::new(TimestampMicrosecondArray::from_iter(
                    numbers.map(|time| Some(time? * 1_000_000)),
                )),
                (_, Some(shape)) => {
                    let (digits, scale) =
                        shape.trim_end_matches(')').split_once(',').context("it has no scale")?;
                    let decimals = Int64Array::from_iter(numbers).unary::<_, Decimal128Type>(i128::from);
                    Arc::new(decimals.with_precision_and_scale(digits.parse()?, scale.parse()?)?)
                }
                _ => Arc::new(StringArray::from_iter(rows.iter().map(|row| row[position].text()))),
            };
            Ok((name.to_string(), array, true))
        };
        let columns = self.columns.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    }
}
