//! What is known about one column of a pack without reading it.
//!
//! Deletes are never visible, so their NULLs are not counted: a delta pack with deletes in it
//! still has columns without NULLs.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{max, max_binary, min, min_binary};
use arrow::datatypes::*;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Column, FloatKey, Value};

/// String bounds are cut to about this length.
const BOUND_BYTES: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ColumnStats {
    /// No value lies outside these. `None` if there is no value.
    pub bounds: Option<(Value, Value)>,
    /// Rows without a value, the absent ones included.
    pub nulls: u64,
    pub absent: u64,
    /// No fewer than the distinct values of a column of integers: how often one differs from that before it.
    pub changes: u64,
    /// Some string is not valid UTF-8.
    pub not_utf8: bool,
    /// Some string ends in a space.
    pub padded: bool,
    /// A bit for each absent row, only if the pack has true NULLs as well.
    absent_bits: Option<Vec<u64>>,
}

impl ColumnStats {
    pub fn of(column: &Column, deleted: &BooleanBuffer) -> ColumnStats {
        let count = |rows: &BooleanBuffer| (rows & &!deleted).count_set_bits() as u64;
        let nulls = column.values.nulls().map_or(0, |nulls| count(&!nulls.inner()));
        let absent = column.absent.as_ref().map_or(0, count);
        let mixed = column.absent.as_ref().filter(|_| 0 < absent && absent < nulls);
        ColumnStats {
            bounds: bounds(&column.values),
            nulls,
            absent,
            changes: match column.values.as_primitive_opt::<Int64Type>() {
                Some(integers) => 1 + integers.values().windows(2).filter(|pair| pair[0] != pair[1]).count(),
                None => column.values.len(),
            } as u64,
            not_utf8: column.values.as_binary_opt().is_some_and(|strings| !is_utf8(strings)),
            padded: column
                .values
                .as_binary_opt::<i32>()
                .is_some_and(|strings| strings.iter().flatten().any(is_padded)),
            absent_bits: mixed.map(|absent| absent.bit_chunks().iter_padded().collect()),
        }
    }

    /// Of a column that all of `rows` rows lack.
    pub fn missing(rows: u64) -> ColumnStats {
        ColumnStats { nulls: rows, absent: rows, ..ColumnStats::default() }
    }

    /// Which rows of the pack lack the column, given its values.
    pub fn absent_rows(&self, values: &ArrayRef) -> Option<BooleanBuffer> {
        match &self.absent_bits {
            _ if self.absent == 0 => None,
            Some(bits) => Some(BooleanBuffer::new(Buffer::from_slice_ref(bits), 0, values.len())),
            None => values.nulls().map(|nulls| !nulls.inner()),
        }
    }

    /// Widens the bounds to take in `min` and `max`, or one more value if they are equal.
    pub fn include(&mut self, min: &Value, max: &Value) {
        self.padded |= min == max && matches!(min, Value::Bytes(string) if is_padded(string));
        self.bounds = Some(match &self.bounds {
            Some((low, high)) => (low.min(min).clone(), high.max(max).clone()),
            None => (min.clone(), max.clone()),
        });
    }

    /// Adds other rows to a total.
    pub fn add(&mut self, other: &ColumnStats) {
        if let Some((min, max)) = &other.bounds {
            self.include(min, max);
        }
        self.nulls += other.nulls;
        self.absent += other.absent;
        self.changes += other.changes;
        self.not_utf8 |= other.not_utf8;
        self.padded |= other.padded;
    }
}

fn bounds(values: &ArrayRef) -> Option<(Value, Value)> {
    fn numbers<T: ArrowPrimitiveType>(
        values: &ArrayRef,
        value: fn(T::Native) -> Value,
    ) -> Option<(Value, Value)> {
        Some((value(min(values.as_primitive::<T>())?), value(max(values.as_primitive::<T>())?)))
    }
    match values.data_type() {
        DataType::Int64 => numbers::<Int64Type>(values, |value| Value::Integer(value.into())),
        DataType::UInt64 => numbers::<UInt64Type>(values, |value| Value::Integer(value.into())),
        DataType::Decimal128(..) => numbers::<Decimal128Type>(values, Value::Integer),
        DataType::Decimal256(..) => numbers::<Decimal256Type>(values, Value::wide),
        DataType::Float64 => {
            let keys = values.as_primitive::<Float64Type>().iter().flatten().map(FloatKey::new);
            keys.minmax().into_option().map(|(min, max)| (Value::Float(min), Value::Float(max)))
        }
        _ => {
            let strings = values.as_binary::<i32>();
            let (min, max) = (min_binary(strings)?, max_binary(strings)?);
            Some((Value::Bytes(min[..min.len().min(BOUND_BYTES)].to_vec()), Value::Bytes(upper_bound(max))))
        }
    }
}

/// A short string that is no less than `string`.
fn upper_bound(string: &[u8]) -> Vec<u8> {
    match (BOUND_BYTES..string.len()).find(|at| string[*at] < u8::MAX) {
        Some(at) => [&string[..at], &[string[at] + 1]].concat(),
        None => string.to_vec(),
    }
}

fn is_padded(string: &[u8]) -> bool {
    string.ends_with(b" ")
}

fn is_utf8(strings: &BinaryArray) -> bool {
    let offsets = strings.value_offsets();
    strings.value_data()[offsets[0] as usize..offsets[strings.len()] as usize].is_ascii()
        || strings.iter().flatten().all(|string| str::from_utf8(string).is_ok())
}
