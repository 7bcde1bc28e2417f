//! What MySQL's strict mode does to a value that is stored in a column, and the text of a stored value.
//!
//! Extra fraction digits are rounded. A value that is out of range or too long is an error.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int64Array, StringArray, UInt64Array, new_null_array,
};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use arrow::error::ArrowError;
use arrow::util::display::FormatOptions;
use tideline_codec::schema::{ColumnInfo, FieldType, TypeCode, parse_vector};
use tideline_codec::time::{self, INVALID_BELOW};
use tideline_query::{Error, TimeZone};

use super::types::MICROS_DIGITS;

type Result<T, E = ArrowError> = std::result::Result<T, E>;

/// Holds any integer, signed or not.
pub const ANY_INTEGER: DataType = DataType::Decimal128(38, 0);
const WALL_CLOCK: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
const TIMESTAMP_MICROS: std::ops::Range<i64> = 1_000_000..(1 << 31) * 1_000_000;
const MAX_TIME_MICROS: i64 = (839 * 3600 - 1) * 1_000_000;
const STRICT: CastOptions = CastOptions {
    safe: false,
    format_options: FormatOptions::new()
        .with_timestamp_format(Some("%F %T%.f"))
        .with_timestamp_tz_format(Some("%F %T%.f")),
};

/// What a session says of the values that it writes.
#[derive(Clone, Default)]
pub struct Rules {
    /// The zone of a TIMESTAMP's text.
    pub zone: TimeZone,
    /// Dates that are on no calendar, such as `0000-00-00`, are taken.
    pub takes_invalid_dates: bool,
}

impl Rules {
    /// For text that the schema holds.
    pub fn of_schema() -> Self {
        Self { takes_invalid_dates: true, ..Self::default() }
    }

    /// The values as `column` would hold them, in its stored type. NULLs pass.
    pub fn fit(&self, column: &ColumnInfo, values: &dyn Array) -> Result<ArrayRef, Error> {
        if values.logical_null_count() == values.len() {
            return Ok(new_null_array(&column.stored_type(), values.len()));
        }
        let fitted = self.store(column, values);
        fitted.map_err(|cause| Error::invalid(format!("bad value for column {}: {cause}", column.name)))
    }

    fn store(&self, column: &ColumnInfo, values: &dyn Array) -> Result<ArrayRef> {
        let (field, from) = (&column.field_type, values.data_type());
        let stored = |shown: &dyn Array| field.store(shown).map_err(fault);
        let shown = column.shown_type().unwrap_or(DataType::Null);
        match field.code {
            TypeCode::DATE | TypeCode::DATETIME | TypeCode::TIMESTAMP => self.dates(field, values),
            TypeCode::TIME => {
                let micros = match from {
                    DataType::Duration(_) => integers(&stored(values)?)?,
                    _ => each_text(values, |text| {
                        time::parse_duration(text).ok_or_else(|| fault("not a TIME"))
                    })?,
                };
                let rounded = micros.unary(|micros| micros.signum() * round(micros.abs(), field));
                within(rounded, field, |micros| micros.abs() <= MAX_TIME_MICROS)
            }
            TypeCode::YEAR => {
                let years = match from.is_string() {
                    true => each_text(values, |text| {
                        Ok(time::full_year(text.parse().map_err(fault)?, text.len() < 4))
                    })?,
                    false => integers(values)?.unary(|year| time::full_year(year, false)),
                };
                within(years, field, |year| year == 0 || (1901..=2155).contains(&year))
            }
            TypeCode::BIT => bits(field, values),
            TypeCode::ENUM | TypeCode::SET => {
                let numbers = match from.is_numeric() {
                    true => coerce(values, &DataType::UInt64)?,
                    false => stored(&coerce(values, &shown)?)?,
                };
                let mut given = numbers.as_primitive::<arrow::datatypes::UInt64Type>().iter().flatten();
                let is_element =
                    |number| (number > 0 || field.code == TypeCode::SET) && field.name_of(number).is_some();
                require(given.all(is_element), "no such element", field)?;
                Ok(numbers)
            }
            TypeCode::VECTOR => {
                let vectors: ArrayRef = match from {
                    DataType::List(_) => stored(values)?,
                    _ => Arc::new(each_text::<_, BinaryArray>(values, |text| {
                        parse_vector(text).map_err(fault)
                    })?),
                };
                let fits = |cell: &[u8]| field.length < 0 || cell.len() as i64 == 4 + 4 * field.length;
                require(
                    vectors.as_binary::<i32>().iter().flatten().all(fits),
                    "the wrong dimensions",
                    field,
                )?;
                Ok(vectors)
            }
            TypeCode::MEDIUMINT => {
                let lowest = if field.has(FieldType::UNSIGNED) { 0 } else { -(1 << 23) };
                let numbers = within(integers(values)?, field, |number| {
                    (lowest..lowest + (1 << 24)).contains(&number)
                })?;
                convert(&numbers, &column.stored_type())
            }
            _ if field.is_string() => strings(field, coerce(values, &DataType::Binary)?.as_binary()),
            _ => stored(&coerce(values, &shown)?),
        }
    }

    fn dates(&self, field: &FieldType, values: &dyn Array) -> Result<ArrayRef> {
        let is_date = field.code == TypeCode::DATE;
        let store = |values: &dyn Array| {
            let wall_clock = coerce(values, &WALL_CLOCK)?;
            if is_date {
                return integers(&convert(&convert(&wall_clock, &DataType::Date32)?, &DataType::Int32)?);
            }
            let zone = (field.code == TypeCode::TIMESTAMP).then(|| self.zone.tz().to_string().into());
            let instants = convert(&wall_clock, &DataType::Timestamp(TimeUnit::Microsecond, zone))?;
            let micros = convert(&instants, &DataType::Int64)?;
            Ok(micros.as_primitive::<Int64Type>().unary(|micros| round(micros, field)))
        };
        let parse = |text: &str| match time::parse_stored(text, is_date) {
            Some(code @ ..INVALID_BELOW) if self.takes_invalid_dates && !(is_date && text.contains(' ')) => {
                Ok(code)
            }
            _ => Ok(store(&StringArray::from(vec![text]))?.value(0)),
        };
        let stored = if values.data_type().is_string() { each_text(values, parse)? } else { store(values)? };
        let is_timestamp = |micros| micros == i64::MIN || TIMESTAMP_MICROS.contains(&micros);
        within(stored, field, |stored| field.code != TypeCode::TIMESTAMP || is_timestamp(stored))
    }

    /// The stored values of one column as another would hold them.
    pub fn change_type(
        &self,
        from: &ColumnInfo,
        to: &ColumnInfo,
        stored: &ArrayRef,
    ) -> Result<ArrayRef, Error> {
        let is_number = |field: &FieldType| {
            field.is_integer()
                || matches!(
                    field.code,
                    TypeCode::FLOAT | TypeCode::DOUBLE | TypeCode::DECIMAL | TypeCode::BIT
                )
        };
        let (old, new) = (&from.field_type, &to.field_type);
        let has_number =
            is_number(old) || matches!(old.code, TypeCode::YEAR | TypeCode::ENUM | TypeCode::SET);
        if has_number && is_number(new) || old.charset == "binary" && old.is_string() {
            return self.fit(to, stored);
        }
        match self.text(from, stored) {
            Ok(text) => self.fit(to, &text),
            Err(_) if new.is_string() && old.is_string() => self.fit(to, stored),
            Err(error) => Err(error),
        }
    }

    /// Stored values as MySQL writes them, but for a BIT, which is written as its number.
    pub fn text(&self, column: &ColumnInfo, stored: &ArrayRef) -> Result<StringArray, Error> {
        let field = &column.field_type;
        let cut = |mut text: String| {
            text.truncate(
                text.len() - (MICROS_DIGITS - field.scale) as usize - usize::from(field.scale == 0),
            );
            text
        };
        let write = |stored: i64| -> Result<String> {
            match field.code {
                TypeCode::TIME => Ok(cut(time::duration_text(stored))),
                TypeCode::YEAR => Ok(format!("{stored:04}")),
                TypeCode::DATE => time::stored_text(stored, true).map_err(fault),
                TypeCode::TIMESTAMP => {
                    time::stored_text(self.zone.wall_clock(stored), false).map(cut).map_err(fault)
                }
                _ => time::stored_text(stored, false).map(cut).map_err(fault),
            }
        };
        let text = match column.shown_type() {
            Some(shown) if shown.is_temporal() || field.code == TypeCode::YEAR => {
                integers(stored)?.iter().map(|stored| stored.map(write).transpose()).collect()
            }
            Some(DataType::Float32) => as_text(&cast(stored, &DataType::Float32)?),
            _ => as_text(&field.translate(stored)?),
        };
        text.map_err(|cause| {
            Error::invalid(format!("a value of column {} has no text: {cause}", column.name))
        })
    }
}

/// A cast that fails where Arrow's would give NULL.
pub fn convert(values: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(values, to, &STRICT)
}

fn coerce(values: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    let from = values.data_type();
    if (from.is_numeric() && to.is_temporal()) || (from.is_temporal() && to.is_numeric()) {
        return Err(fault("numbers and dates do not convert"));
    }
    let step = match from {
        DataType::Boolean => return coerce(&convert(values, &DataType::Int8)?, to),
        // A direct cast would cut the fraction off.
        _ if to.is_integer() && (from.is_floating() || from.is_decimal()) => ANY_INTEGER,
        // Text gives the nearest float, and the bytes that a number spells.
        _ if to.is_floating() && from.is_decimal() => DataType::Utf8View,
        _ if to.is_binary() && (from.is_numeric() || from.is_temporal()) => DataType::Utf8,
        _ if to.is_string() && from.is_floating() => DataType::Utf8,
        _ => return convert(values, to),
    };
    let stepped = convert(values, &step)?;
    if from.is_floating() && step == DataType::Utf8 {
        let texts = stepped.as_string::<i32>().iter().map(|text| Some(text?.trim_end_matches(".0")));
        return convert(&StringArray::from_iter(texts), to);
    }
    convert(&stepped, to)
}

fn integers(values: &dyn Array) -> Result<Int64Array> {
    Ok(coerce(values, &DataType::Int64)?.as_primitive().clone())
}

fn as_text(values: &dyn Array) -> Result<StringArray> {
    Ok(coerce(values, &DataType::Utf8)?.as_string().clone())
}

fn each_text<T, A: FromIterator<Option<T>>>(
    values: &dyn Array,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<A> {
    as_text(values)?.iter().map(|text| text.map(&parse).transpose()).collect()
}

fn fault(cause: impl ToString) -> ArrowError {
    ArrowError::CastError(cause.to_string())
}

fn require(holds: bool, cause: &str, field: &FieldType) -> Result<()> {
    if holds { Ok(()) } else { Err(fault(format!("{cause} for {}", field.code))) }
}

fn within(numbers: Int64Array, field: &FieldType, holds: impl Fn(i64) -> bool) -> Result<ArrayRef> {
    require(numbers.iter().flatten().all(holds), "out of range", field)?;
    Ok(Arc::new(numbers))
}

/// Microseconds with no more fraction digits than the type has.
fn round(micros: i64, field: &FieldType) -> i64 {
    let unit = 10_i64.pow((MICROS_DIGITS - field.scale) as u32);
    micros.saturating_add(unit / 2).div_euclid(unit).saturating_mul(unit)
}

/// A string gives its bytes, and anything else its number.
fn bits(field: &FieldType, values: &dyn Array) -> Result<ArrayRef> {
    let big_endian = |bytes: &[u8]| {
        let number =
            bytes.iter().try_fold(0u64, |bits, &byte| Some(bits.checked_mul(256)? | u64::from(byte)));
        number.ok_or_else(|| fault("too long for BIT"))
    };
    let numbers: UInt64Array = if values.data_type().is_string() || values.data_type().is_binary() {
        let strings = convert(values, &DataType::Binary)?;
        strings
            .as_binary::<i32>()
            .iter()
            .map(|bytes| bytes.map(big_endian).transpose())
            .collect::<Result<_>>()?
    } else {
        coerce(values, &DataType::UInt64)?.as_primitive().clone()
    };
    require(numbers.iter().flatten().all(|bits| u128::from(bits) >> field.length == 0), "too long", field)?;
    Ok(Arc::new(numbers))
}

/// As in TiDB, `latin1` takes any bytes.
fn strings(field: &FieldType, values: &BinaryArray) -> Result<ArrayRef> {
    let (length, is_char) = (field.length as usize, field.code == TypeCode::CHAR);
    let fit = |mut bytes: &[u8]| {
        while let (true, [rest @ .., b' ']) = (is_char && field.is_text(), bytes) {
            bytes = rest;
        }
        let chars = match (field.charset.as_str(), str::from_utf8(bytes)) {
            ("binary" | "latin1", _) => bytes.len(),
            ("ascii", Ok(text)) if text.is_ascii() => bytes.len(),
            ("utf8" | "gbk", Ok(text)) if text.chars().all(|letter| letter.len_utf8() < 4) => {
                text.chars().count()
            }
            ("utf8mb4", Ok(text)) => text.chars().count(),
            (charset, _) => return Err(fault(format!("not {charset} text"))),
        };
        let size = if is_char || field.code == TypeCode::VARCHAR { chars } else { bytes.len() };
        require(size <= length, "too long", field)?;
        let padding = if is_char && !field.is_text() { length - size } else { 0 };
        Ok([bytes, &vec![0; padding]].concat())
    };
    Ok(Arc::new(values.iter().map(|bytes| bytes.map(fit).transpose()).collect::<Result<BinaryArray>>()?))
}
