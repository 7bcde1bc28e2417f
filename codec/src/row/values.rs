//! One column's values on their way from datums to an array of its stored type.
//!
//! Unlike Arrow's builders these can be cut back, which is what lets a failed row leave no trace.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, PrimitiveArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float64Type, Int64Type, UInt64Type, i256,
};

use crate::Result;
use crate::datum::Datum;
use crate::decimal::Shape;
use crate::error::{bail, error};
use crate::schema::Storage;
use crate::time::{Fields, NANOS_PER_MICRO};

pub enum Values {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Float(Vec<f64>),
    Decimal128(Shape, Vec<i128>),
    Decimal256(Shape, Vec<i256>),
    Days(Vec<i64>),
    Micros(Vec<i64>),
    Duration(Vec<i64>),
    Bytes { offsets: Vec<i32>, data: Vec<u8> },
}

impl Values {
    pub fn new(storage: Storage) -> Self {
        match storage {
            Storage::Signed => Self::Signed(Vec::new()),
            Storage::Unsigned => Self::Unsigned(Vec::new()),
            Storage::Float => Self::Float(Vec::new()),
            Storage::Decimal(shape) if matches!(storage.arrow_type(), DataType::Decimal128(..)) => {
                Self::Decimal128(shape, Vec::new())
            }
            Storage::Decimal(shape) => Self::Decimal256(shape, Vec::new()),
            Storage::Days => Self::Days(Vec::new()),
            Storage::Micros => Self::Micros(Vec::new()),
            Storage::Duration => Self::Duration(Vec::new()),
            Storage::Bytes => Self::Bytes { offsets: vec![0], data: Vec::new() },
        }
    }

    /// Adds a value that is not NULL, or fails and adds nothing.
    #[inline(always)]
    pub fn push(&mut self, datum: &Datum<'_>) -> Result<()> {
        match (self, datum) {
            (Self::Signed(values), &Datum::Int(value)) => values.push(value),
            (Self::Signed(values), &Datum::Uint(value @ ..0x8000_0000_0000_0000)) => {
                values.push(value.cast_signed())
            }
            (Self::Unsigned(values), &Datum::Uint(value)) => values.push(value),
            (Self::Unsigned(values), &Datum::Int(value @ 0..)) => values.push(value.cast_unsigned()),
            (Self::Float(values), &Datum::Float(value)) => values.push(value),
            (Self::Decimal128(shape, values), Datum::Decimal(bytes)) => {
                values.push(shape.decode(bytes)?.as_i128())
            }
            (Self::Decimal256(shape, values), Datum::Decimal(bytes)) => values.push(shape.decode(bytes)?),
            (Self::Days(values), &Datum::Uint(packed)) => values.push(Fields::unpack(packed)?.stored_days()),
            (Self::Micros(values), &Datum::Uint(packed)) => {
                values.push(Fields::unpack(packed)?.stored_micros())
            }
            (Self::Duration(values), &Datum::Int(nanos)) => values.push(nanos / NANOS_PER_MICRO),
            (Self::Bytes { offsets, data }, Datum::Bytes(bytes)) => {
                let end = i32::try_from(data.len() + bytes.len());
                offsets.push(end.map_err(|_| error!("one batch of strings exceeds 2 GiB"))?);
                data.extend_from_slice(bytes);
            }
            _ => bail!("the value is not of the column's type"),
        }
        Ok(())
    }

    /// Cuts back to `len` values, or adds placeholders for NULLs up to it.
    pub fn resize(&mut self, len: usize) {
        match self {
            Self::Signed(values) | Self::Days(values) | Self::Micros(values) | Self::Duration(values) => {
                values.resize(len, 0)
            }
            Self::Unsigned(values) => values.resize(len, 0),
            Self::Float(values) => values.resize(len, 0.0),
            Self::Decimal128(_, values) => values.resize(len, 0),
            Self::Decimal256(_, values) => values.resize(len, i256::ZERO),
            Self::Bytes { offsets, data } => {
                offsets.resize(len + 1, data.len() as i32);
                data.truncate(offsets[len] as usize);
            }
        }
    }

    pub fn finish(self, nulls: Option<NullBuffer>) -> ArrayRef {
        let decimal = |shape| Storage::Decimal(shape).arrow_type();
        match self {
            Self::Signed(values) | Self::Days(values) | Self::Micros(values) | Self::Duration(values) => {
                primitive::<Int64Type>(values, nulls, DataType::Int64)
            }
            Self::Unsigned(values) => primitive::<UInt64Type>(values, nulls, DataType::UInt64),
            Self::Float(values) => primitive::<Float64Type>(values, nulls, DataType::Float64),
            Self::Decimal128(shape, values) => primitive::<Decimal128Type>(values, nulls, decimal(shape)),
            Self::Decimal256(shape, values) => primitive::<Decimal256Type>(values, nulls, decimal(shape)),
            Self::Bytes { offsets, data } => {
                Arc::new(BinaryArray::new(OffsetBuffer::new(offsets.into()), data.into(), nulls))
            }
        }
    }
}

fn primitive<T: ArrowPrimitiveType>(
    values: Vec<T::Native>,
    nulls: Option<NullBuffer>,
    of: DataType,
) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(of))
}
