//! How a stored column is shown: its type, its fill for absent values, and what that type cannot hold.
//!
//! ```text
//! in files ─ fill ─▶ translate ─▶ NULL for what cannot be shown ─▶ narrow, and cached ─▶ widened
//! ```
//!
//! Filters run on the narrow form, so they see the values that the reader will.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Scalar};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::zip::zip;
use arrow::compute::nullif;
use arrow::datatypes::{DataType, Float64Type, TimeUnit};
use arrow::error::ArrowError;

use super::Narrow;
use super::mask::Mask;
use crate::stats::ColumnStats;
use crate::{ColumnId, Error, Result, Value};

/// Stored times below this are codes for zero and invalid dates.
const LEAST_TIME: i64 = -(1 << 62);

/// A column as a reader wants it.
#[derive(Clone, Debug)]
pub struct ColumnRead {
    /// The column.
    pub id: ColumnId,
    /// An integer, float or decimal type, `Date32`, a microsecond `Timestamp` or `Duration`, `Utf8View` or
    /// `BinaryView`. Or a list, if a translation gives one.
    pub shown: DataType,
    /// What a row that lacks the column reads as: one row of the stored type. `None` is NULL.
    pub fill: Option<ArrayRef>,
    /// What is done to the values once they are filled in.
    pub translation: Option<Arc<dyn Translation>>,
    /// A value that the shown type cannot hold reads as NULL, and does not fail the scan.
    pub lenient: bool,
}

/// A change of values between a file and its reader, such as from an ENUM's numbers to its names.
pub trait Translation: fmt::Debug + Send + Sync {
    /// The type in the files.
    fn stored_type(&self) -> DataType;
    /// The same for two translations of a column only if they give the same values.
    fn key(&self) -> Arc<str>;
    /// Gives the type that the shown type is otherwise stored as, with NULL for a value that has no translation.
    fn apply(&self, stored: &ArrayRef) -> Result<ArrayRef, ArrowError>;
    /// How far it can move a number. `None` if nothing can be said of the results, nor that there are any.
    fn reach(&self) -> Option<i128>;
}

impl ColumnRead {
    /// A read with no translation, which fails on a value that `shown` cannot hold.
    pub fn new(id: ColumnId, shown: DataType, fill: Option<ArrayRef>) -> Self {
        Self { id, shown, fill, translation: None, lenient: false }
    }

    /// Turns an array of the stored type into the shown type, as a scan would, filling the `absent` rows.
    pub fn show(&self, stored: &ArrayRef, absent: Option<&BooleanBuffer>) -> Result<ArrayRef> {
        let reader = Reader::new(self.clone())?;
        reader.check_type(stored.data_type())?;
        let narrow = reader.narrow(stored, absent, None)?;
        if !self.lenient {
            reader.check_rows(&narrow, None)?;
        }
        narrow.widen(&self.shown, None)
    }

    /// An array of the stored type with the `absent` rows filled.
    pub fn filled(&self, stored: &ArrayRef, absent: Option<&BooleanBuffer>) -> Result<ArrayRef> {
        match (&self.fill, absent) {
            (Some(fill), Some(absent)) => {
                Ok(zip(&BooleanArray::new(absent.clone(), None), &Scalar::new(fill), stored)?)
            }
            _ => Ok(stored.clone()),
        }
    }
}

/// The stored values that a shown type can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Domain {
    Everything,
    Integers(i64, i64),
    Float32,
    Utf8,
}

/// What makes one narrow form of a stored column differ from another, and so is part of its cache key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    fill: Option<Value>,
    translation: Option<Arc<str>>,
    /// Unless it leaves every value as it is.
    domain: Option<Domain>,
}

/// A [`ColumnRead`] that has been checked.
#[derive(Debug)]
pub(crate) struct Reader {
    pub read: ColumnRead,
    /// The type that is narrowed, and that literals must suit.
    pub stored: DataType,
    /// The same, unless there is a translation.
    pub in_files: DataType,
    domain: Domain,
    fill: Option<Value>,
}

impl Reader {
    pub fn new(read: ColumnRead) -> Result<Reader> {
        let signed = |min: i64, max: i64| (DataType::Int64, Domain::Integers(min, max));
        let unsigned = |max: i64| (DataType::UInt64, Domain::Integers(0, max));
        let (stored, domain) = match &read.shown {
            DataType::Int8 => signed(i8::MIN.into(), i8::MAX.into()),
            DataType::Int16 => signed(i16::MIN.into(), i16::MAX.into()),
            DataType::Int32 | DataType::Date32 => signed(i32::MIN.into(), i32::MAX.into()),
            DataType::Timestamp(TimeUnit::Microsecond, _) => signed(LEAST_TIME, i64::MAX),
            DataType::Duration(TimeUnit::Microsecond) => (DataType::Int64, Domain::Everything),
            DataType::UInt8 => unsigned(u8::MAX.into()),
            DataType::UInt16 => unsigned(u16::MAX.into()),
            DataType::UInt32 => unsigned(u32::MAX.into()),
            DataType::Float32 => (DataType::Float64, Domain::Float32),
            DataType::Utf8View => (DataType::Binary, Domain::Utf8),
            DataType::BinaryView => (DataType::Binary, Domain::Everything),
            DataType::List(_) if read.translation.is_some() => (read.shown.clone(), Domain::Everything),
            DataType::Int64
            | DataType::UInt64
            | DataType::Float64
            | DataType::Decimal128(..)
            | DataType::Decimal256(..) => (read.shown.clone(), Domain::Everything),
            other => return Err(Error::Invalid(format!("column {} cannot be shown as {other}", read.id))),
        };
        let in_files =
            read.translation.as_ref().map_or(stored.clone(), |translation| translation.stored_type());
        if read.fill.as_ref().is_some_and(|fill| fill.len() != 1 || *fill.data_type() != in_files) {
            return Err(Error::Invalid(format!("the fill of column {} is not one {in_files}", read.id)));
        }
        let fill = read.fill.as_ref().and_then(|fill| Value::at(fill, 0));
        Ok(Reader { read, stored, in_files, domain, fill })
    }

    /// Reads a column as it is stored, with NULL for absent values.
    pub fn as_stored(id: ColumnId, stored: &DataType) -> Result<Reader> {
        let shown = if *stored == DataType::Binary { DataType::BinaryView } else { stored.clone() };
        Reader::new(ColumnRead::new(id, shown, None))
    }

    pub fn check_type(&self, in_files: &DataType) -> Result<()> {
        if *in_files == self.in_files {
            return Ok(());
        }
        let ColumnRead { id, shown, .. } = &self.read;
        Err(Error::Invalid(format!("column {id} is stored as {in_files}, and cannot be shown as {shown}")))
    }

    fn holds(&self, value: &Value) -> bool {
        match (self.domain, value) {
            (Domain::Integers(min, max), Value::Integer(value)) => (min.into()..=max.into()).contains(value),
            (Domain::Float32, Value::Float(key)) => round(key.get()).is_finite(),
            (Domain::Utf8, Value::Bytes(bytes)) => str::from_utf8(bytes).is_ok(),
            _ => true,
        }
    }

    /// Whether statistics alone prove that the shown type holds every value of a pack.
    fn surely_holds(&self, stats: &ColumnStats) -> bool {
        let stored = match self.domain {
            _ if self.reach().is_none() => false,
            Domain::Utf8 => !stats.not_utf8,
            _ => stats.bounds.as_ref().is_none_or(|(min, max)| self.holds(min) && self.holds(max)),
        };
        stored && self.fill_for(stats).is_none_or(|fill| self.holds(fill))
    }

    fn reach(&self) -> Option<i128> {
        self.read.translation.as_ref().map_or(Some(0), |translation| translation.reach())
    }

    /// Whether a pack's rows must pass [`Self::check_rows`] before they are used.
    pub fn may_fail(&self, stats: &ColumnStats) -> bool {
        !self.read.lenient && !self.surely_holds(stats)
    }

    /// Fails if the shown type cannot hold one of these rows, or of all.
    pub fn check_rows(&self, narrow: &Narrow, rows: Option<&Mask>) -> Result<()> {
        let Some(invalid) = &narrow.invalid else { return Ok(()) };
        let mut needed = rows.cloned().unwrap_or_else(|| Mask::all(invalid.len()));
        needed.retain_bits(invalid, true);
        if needed.is_empty() {
            return Ok(());
        }
        Err(Error::Unrepresentable { column: self.read.id, shown: self.read.shown.clone() })
    }

    fn fill_for(&self, stats: &ColumnStats) -> Option<&Value> {
        self.fill.as_ref().filter(|_| stats.absent > 0)
    }

    pub fn form(&self, stats: &ColumnStats) -> Form {
        Form {
            fill: self.fill_for(stats).cloned(),
            translation: self.read.translation.as_ref().map(|translation| translation.key()),
            domain: (self.domain == Domain::Float32 || !self.surely_holds(stats)).then_some(self.domain),
        }
    }

    /// What the statistics of a column's stored values say of its shown ones.
    pub fn shown_stats<'a>(&self, mut stats: Cow<'a, ColumnStats>) -> Cow<'a, ColumnStats> {
        let surely_holds = self.surely_holds(&stats);
        if let Some(fill) = self.fill_for(&stats) {
            let stats = stats.to_mut();
            stats.nulls -= stats.absent;
            stats.include(fill, fill);
        }
        let bounds = match (&stats.bounds, self.reach()) {
            (Some(_), None) => Some((Value::Bytes(Vec::new()), Value::Bytes(vec![u8::MAX]))),
            // The code of an invalid date does not say where among the others it lies.
            (Some((Value::Integer(min), _)), _) if !surely_holds && *min < LEAST_TIME.into() => {
                Some((Value::Integer(*min), Value::Integer(i64::MAX.into())))
            }
            (Some((Value::Integer(min), Value::Integer(max))), Some(reach @ 1..)) => {
                Some((Value::Integer(min - reach), Value::Integer(max + reach)))
            }
            (Some((Value::Float(min), Value::Float(max))), _) if self.domain == Domain::Float32 => {
                Some((Value::float(round(min.get())), Value::float(round(max.get()))))
            }
            _ => None,
        };
        if bounds.is_some() {
            stats.to_mut().bounds = bounds;
        }
        if self.read.lenient && !surely_holds {
            stats.to_mut().nulls = u64::MAX;
        }
        stats
    }

    /// Makes the narrow form of a column, given its statistics if it has any.
    pub fn narrow(
        &self,
        stored: &ArrayRef,
        absent: Option<&BooleanBuffer>,
        stats: Option<&ColumnStats>,
    ) -> Result<Narrow> {
        let filled = self.read.filled(stored, absent)?;
        let mut values = match &self.read.translation {
            Some(translation) => translation.apply(&filled)?,
            None => filled.clone(),
        };
        let is_invalid = |row| match Value::at(&values, row) {
            Some(value) => !self.holds(&value),
            None => values.is_null(row) && filled.is_valid(row),
        };
        let is_suspect = stats.is_none_or(|stats| !self.surely_holds(stats));
        let invalid = is_suspect.then(|| BooleanBuffer::collect_bool(values.len(), is_invalid));
        let invalid = invalid.filter(|rows| rows.count_set_bits() > 0);
        if let Some(rows) = &invalid {
            values = nullif(&values, &BooleanArray::new(rows.clone(), None))?;
        }
        if self.domain == Domain::Float32 {
            values = Arc::new(values.as_primitive::<Float64Type>().unary::<_, Float64Type>(round));
        }
        let mut narrow = Narrow::new(&values);
        // Any NULLs that the statistics do not count belong to deletes.
        let filled_in = |stats: &ColumnStats| self.fill_for(stats).map_or(0, |_| stats.absent);
        narrow
            .nulls
            .take_if(|_| invalid.is_none() && stats.is_some_and(|stats| stats.nulls == filled_in(stats)));
        Ok(Narrow { invalid, ..narrow })
    }
}

fn round(value: f64) -> f64 {
    f64::from(value as f32)
}
