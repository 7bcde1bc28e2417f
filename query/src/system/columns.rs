//! Builds a system table's batch a column at a time. A value's Rust type decides the column's SQL type.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray, UInt64Array,
};
use tideline_safets::Timestamp;

/// What a column can hold.
pub(super) trait Cell: Sized {
    const IS_NULLABLE: bool = false;
    fn array(cells: impl Iterator<Item = Option<Self>>) -> ArrayRef;
}

macro_rules! cell {
    ($($type:ty => $array:ty, $convert:expr;)*) => {$(
        impl Cell for $type {
            fn array(cells: impl Iterator<Item = Option<Self>>) -> ArrayRef {
                Arc::new(<$array>::from_iter(cells.map(|cell| cell.map($convert))))
            }
        }
    )*};
}

cell! {
    &str => StringArray, |text| text;
    &[u8] => BinaryArray, |bytes| bytes;
    bool => BooleanArray, |truth| truth;
    i64 => Int64Array, |number| number;
    u64 => UInt64Array, |number| number;
    usize => UInt64Array, |number| number as u64;
    f64 => Float64Array, |number| number;
    Duration => Float64Array, |duration| duration.as_secs_f64();
    Timestamp => UInt64Array, |timestamp| timestamp.0;
}

impl<T: Cell> Cell for Option<T> {
    const IS_NULLABLE: bool = true;

    fn array(cells: impl Iterator<Item = Option<Self>>) -> ArrayRef {
        T::array(cells.map(Option::flatten))
    }
}

/// Some rows, and the columns made of them so far.
pub(super) struct Columns<'a, R> {
    rows: &'a [R],
    columns: Vec<(&'static str, ArrayRef, bool)>,
}

impl<'a, R> Columns<'a, R> {
    pub(super) fn of(rows: &'a [R]) -> Self {
        Self { rows, columns: Vec::new() }
    }

    pub(super) fn with<T: Cell>(mut self, name: &'static str, cell: impl Fn(&'a R) -> T) -> Self {
        self.columns.push((name, T::array(self.rows.iter().map(|row| Some(cell(row)))), T::IS_NULLABLE));
        self
    }

    pub(super) fn finish(self) -> RecordBatch {
        RecordBatch::try_from_iter_with_nullable(self.columns).expect("the columns have one length")
    }
}
