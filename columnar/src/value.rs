//! Single values, ordered as their column is. Statistics and predicates are made of them.

use std::cmp::Ordering;

use arrow::array::{Array, AsArray};
use arrow::datatypes::*;
use serde::{Deserialize, Serialize};

/// One value that is not NULL. Only values of the same column are meaningfully compared.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Value {
    /// An integer, a `Decimal128` without its point, days of a date or microseconds of a time.
    Integer(i128),
    /// A float of either width.
    Float(FloatKey),
    /// A string, ordered by its bytes. A `Decimal256` is 32 bytes that sort as it does.
    Bytes(Vec<u8>),
}

impl Value {
    /// The value at `row` of an array of a stored or shown type. `None` for NULL and other types.
    pub fn at(array: &dyn Array, row: usize) -> Option<Value> {
        fn integer<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &dyn Array, row: usize) -> Value {
            Value::Integer(array.as_primitive::<T>().value(row).into())
        }
        if array.is_null(row) {
            return None;
        }
        Some(match array.data_type() {
            DataType::Int8 => integer::<Int8Type>(array, row),
            DataType::Int16 => integer::<Int16Type>(array, row),
            DataType::Int32 => integer::<Int32Type>(array, row),
            DataType::Int64 => integer::<Int64Type>(array, row),
            DataType::UInt8 => integer::<UInt8Type>(array, row),
            DataType::UInt16 => integer::<UInt16Type>(array, row),
            DataType::UInt32 => integer::<UInt32Type>(array, row),
            DataType::UInt64 => integer::<UInt64Type>(array, row),
            DataType::Date32 => integer::<Date32Type>(array, row),
            DataType::Timestamp(TimeUnit::Microsecond, _) => integer::<TimestampMicrosecondType>(array, row),
            DataType::Duration(TimeUnit::Microsecond) => integer::<DurationMicrosecondType>(array, row),
            DataType::Decimal128(..) => integer::<Decimal128Type>(array, row),
            DataType::Decimal256(..) => Value::wide(array.as_primitive::<Decimal256Type>().value(row)),
            DataType::Float32 => Value::float(array.as_primitive::<Float32Type>().value(row).into()),
            DataType::Float64 => Value::float(array.as_primitive::<Float64Type>().value(row)),
            DataType::Binary => Value::Bytes(array.as_binary::<i32>().value(row).into()),
            DataType::BinaryView => Value::Bytes(array.as_binary_view().value(row).into()),
            DataType::Utf8View => Value::Bytes(array.as_string_view().value(row).into()),
            _ => return None,
        })
    }

    /// A float.
    pub fn float(value: f64) -> Value {
        Value::Float(FloatKey::new(value))
    }

    pub(crate) fn wide(value: i256) -> Value {
        let mut bytes = value.to_be_bytes();
        bytes[0] ^= 0x80;
        Value::Bytes(bytes.to_vec())
    }

    /// Whether this is the kind of value that a column of the `stored` type holds.
    pub(crate) fn belongs_to(&self, stored: &DataType) -> bool {
        match self {
            Value::Integer(_) => {
                matches!(stored, DataType::Int64 | DataType::UInt64 | DataType::Decimal128(..))
            }
            Value::Float(_) => matches!(stored, DataType::Float64),
            Value::Bytes(_) => matches!(stored, DataType::Binary | DataType::Decimal256(..)),
        }
    }

    pub(crate) fn borrowed(&self) -> ValueRef<'_> {
        match self {
            Value::Integer(value) => ValueRef::Integer(*value),
            Value::Float(key) => ValueRef::Float(*key),
            Value::Bytes(bytes) => ValueRef::Bytes(bytes),
        }
    }
}

/// A [`Value`] that costs no allocation, for comparing row by row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ValueRef<'a> {
    Integer(i128),
    Float(FloatKey),
    Bytes(&'a [u8]),
}

impl ValueRef<'_> {
    /// An integer that orders numbers of one kind as they are ordered.
    pub fn rank(self) -> Option<i128> {
        match self {
            ValueRef::Integer(value) => Some(value),
            ValueRef::Float(key) => Some(key.rank().into()),
            ValueRef::Bytes(_) => None,
        }
    }
}

/// A float in IEEE 754 total order, except that the two zeros are equal, as in SQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FloatKey(i64);

impl FloatKey {
    /// The key of `value`.
    #[inline]
    pub fn new(value: f64) -> FloatKey {
        FloatKey(Self::flip(if value == 0.0 { 0 } else { value.to_bits() as i64 }))
    }

    /// The float itself.
    pub fn get(self) -> f64 {
        f64::from_bits(Self::flip(self.0) as u64)
    }

    #[inline]
    pub(crate) fn rank(self) -> i64 {
        self.0
    }

    /// Reverses the order of negative numbers. It is its own inverse.
    #[inline]
    fn flip(bits: i64) -> i64 {
        bits ^ (((bits >> 63) as u64) >> 1) as i64
    }
}

/// How two values are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// `=`
    Eq,
    /// `<>`
    NotEq,
    /// `<`
    Lt,
    /// `<=`
    LtEq,
    /// `>`
    Gt,
    /// `>=`
    GtEq,
}

impl Comparison {
    /// Whether the comparison is true of two values that are ordered so.
    pub fn holds(self, order: Ordering) -> bool {
        match self {
            Comparison::Eq => order.is_eq(),
            Comparison::NotEq => order.is_ne(),
            Comparison::Lt => order.is_lt(),
            Comparison::LtEq => order.is_le(),
            Comparison::Gt => order.is_gt(),
            Comparison::GtEq => order.is_ge(),
        }
    }
}
