//! How a stored column is shown: its type, its fill for absent values, and what that type cannot hold.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Scalar};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{DataType, Float64Type, TimeUnit};

use super::Narrow;
use crate::stats::ColumnStats;
use crate::{ColumnId, Error, Result, Value};

/// Stored times below this are codes for zero and invalid dates.
const LEAST_TIME: i64 = -(1 << 62);

/// A column as a reader wants it.
#[derive(Clone, Debug)]
pub struct ColumnRead {
    /// The column.
    pub id: ColumnId,
    /// An integer, float or decimal type, `Date32`, a microsecond `Timestamp`, `Utf8View` or `BinaryView`.
    pub shown: DataType,
    /// What a row that lacks the column reads as: one row of the stored type. `None` is NULL.
    pub fill: Option<ArrayRef>,
}

impl ColumnRead {
    /// Turns an array of the stored type into the shown type, as a scan would, filling the `absent` rows.
    pub fn show(&self, stored: &ArrayRef, absent: Option<&BooleanBuffer>) -> Result<ArrayRef> {
        let reader = Reader::new(self.clone())?;
        reader.check_type(stored.data_type())?;
        let filled = reader.fill(stored, absent)?;
        reader.check_rows(&filled, 0..filled.len())?;
        Narrow::new(&reader.round(filled)).widen(&self.shown, None)
    }
}

/// The stored values that a shown type can hold.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Domain {
    Everything,
    Integers(i128, i128),
    Float32,
    Utf8,
}

/// What makes one narrow form of a stored column differ from another, and so is part of its cache key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    fill: Option<Value>,
    rounded: bool,
}

/// A [`ColumnRead`] that has been checked.
#[derive(Debug)]
pub(crate) struct Reader {
    pub read: ColumnRead,
    pub stored: DataType,
    domain: Domain,
    fill: Option<Value>,
}

impl Reader {
    pub fn new(read: ColumnRead) -> Result<Reader> {
        let signed = |min: i64, max: i64| (DataType::Int64, Domain::Integers(min.into(), max.into()));
        let unsigned = |max: u64| (DataType::UInt64, Domain::Integers(0, max.into()));
        let (stored, domain) = match &read.shown {
            DataType::Int8 => signed(i8::MIN.into(), i8::MAX.into()),
            DataType::Int16 => signed(i16::MIN.into(), i16::MAX.into()),
            DataType::Int32 | DataType::Date32 => signed(i32::MIN.into(), i32::MAX.into()),
            DataType::Timestamp(TimeUnit::Microsecond, _) => signed(LEAST_TIME, i64::MAX),
            DataType::UInt8 => unsigned(u8::MAX.into()),
            DataType::UInt16 => unsigned(u16::MAX.into()),
            DataType::UInt32 => unsigned(u32::MAX.into()),
            DataType::Float32 => (DataType::Float64, Domain::Float32),
            DataType::Utf8View => (DataType::Binary, Domain::Utf8),
            DataType::BinaryView => (DataType::Binary, Domain::Everything),
            DataType::Int64
            | DataType::UInt64
            | DataType::Float64
            | DataType::Decimal128(..)
            | DataType::Decimal256(..) => (read.shown.clone(), Domain::Everything),
            other => return Err(Error::Invalid(format!("column {} cannot be shown as {other}", read.id))),
        };
        if read.fill.as_ref().is_some_and(|fill| fill.len() != 1 || *fill.data_type() != stored) {
            return Err(Error::Invalid(format!("the fill of column {} is not one {stored}", read.id)));
        }
        let fill = read.fill.as_ref().and_then(|fill| Value::at(fill, 0));
        Ok(Reader { read, stored, domain, fill })
    }

    /// Reads a column as it is stored, with NULL for absent values.
    pub fn as_stored(id: ColumnId, stored: &DataType) -> Result<Reader> {
        let shown = if *stored == DataType::Binary { DataType::BinaryView } else { stored.clone() };
        Reader::new(ColumnRead { id, shown, fill: None })
    }

    pub fn check_type(&self, stored: &DataType) -> Result<()> {
        if *stored == self.stored {
            return Ok(());
        }
        let ColumnRead { id, shown, .. } = &self.read;
        Err(Error::Invalid(format!("column {id} is stored as {stored}, and cannot be shown as {shown}")))
    }

    fn holds(&self, value: &Value) -> bool {
        match (self.domain, value) {
            (Domain::Integers(min, max), Value::Integer(value)) => (min..=max).contains(value),
            (Domain::Float32, Value::Float(key)) => round(key.get()).is_finite(),
            (Domain::Utf8, Value::Bytes(bytes)) => str::from_utf8(bytes).is_ok(),
            _ => true,
        }
    }

    /// Whether statistics alone prove that the shown type holds every value of a pack.
    pub fn surely_holds(&self, stats: &ColumnStats) -> bool {
        let stored = match self.domain {
            Domain::Utf8 => !stats.not_utf8,
            _ => stats.bounds.as_ref().is_none_or(|(min, max)| self.holds(min) && self.holds(max)),
        };
        stored && self.fill_for(stats).is_none_or(|fill| self.holds(fill))
    }

    /// Fails if the shown type cannot hold one of these rows of a filled, stored array.
    pub fn check_rows(&self, filled: &ArrayRef, rows: impl Iterator<Item = usize>) -> Result<()> {
        if rows.filter_map(|row| Value::at(filled, row)).all(|value| self.holds(&value)) {
            return Ok(());
        }
        Err(Error::Unrepresentable { column: self.read.id, shown: self.read.shown.clone() })
    }

    fn fill_for(&self, stats: &ColumnStats) -> Option<&Value> {
        self.fill.as_ref().filter(|_| stats.absent > 0)
    }

    pub fn form(&self, stats: &ColumnStats) -> Form {
        Form { fill: self.fill_for(stats).cloned(), rounded: self.domain == Domain::Float32 }
    }

    /// The statistics of a column after [`Reader::fill`] and [`Reader::round`].
    pub fn shown_stats<'a>(&self, mut stats: Cow<'a, ColumnStats>) -> Cow<'a, ColumnStats> {
        if let Some(fill) = self.fill_for(&stats) {
            let stats = stats.to_mut();
            stats.nulls -= stats.absent;
            stats.include(fill, fill);
        }
        if let (Domain::Float32, Some((Value::Float(min), Value::Float(max)))) = (self.domain, &stats.bounds)
        {
            stats.to_mut().bounds = Some((Value::float(round(min.get())), Value::float(round(max.get()))));
        }
        stats
    }

    pub fn fill(&self, stored: &ArrayRef, absent: Option<&BooleanBuffer>) -> Result<ArrayRef> {
        match (&self.read.fill, absent) {
            (Some(fill), Some(absent)) => {
                Ok(zip(&BooleanArray::new(absent.clone(), None), &Scalar::new(fill), stored)?)
            }
            _ => Ok(stored.clone()),
        }
    }

    /// Rounds a column shown as `Float32`, so that filters see the values that the reader will.
    pub fn round(&self, stored: ArrayRef) -> ArrayRef {
        match self.domain {
            Domain::Float32 => Arc::new(stored.as_primitive::<Float64Type>().unary::<_, Float64Type>(round)),
            _ => stored,
        }
    }
}

fn round(value: f64) -> f64 {
    f64::from(value as f32)
}
