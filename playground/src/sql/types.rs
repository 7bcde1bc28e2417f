//! Column types, and what MySQL's strict mode does to a value that is stored in one.
//!
//! Extra fraction digits are rounded. A value that is out of range or too long is an error.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, Int64Array, StringViewArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type};
use arrow::error::ArrowError;
use arrow::util::display::FormatOptions;
use datafusion::sql::sqlparser::ast;
use tideline_codec::schema::{ColumnInfo, FieldType, TypeCode};
use tideline_query::Error;

use super::unsupported;
use crate::Result;

/// Holds any integer, signed or not.
pub const ANY_INTEGER: DataType = DataType::Decimal128(38, 0);
const MICROS_DIGITS: i64 = 6;
const TIMESTAMP_MICROS: std::ops::Range<i64> = 1_000_000..(1 << 31) * 1_000_000;
const STRICT: CastOptions = CastOptions {
    safe: false,
    format_options: FormatOptions::new()
        .with_timestamp_format(Some("%F %T%.f"))
        .with_timestamp_tz_format(Some("%F %T%.f")),
};

/// Reads a type from its printed form, such as `DECIMAL(15,2)` or `INT(10) UNSIGNED`.
pub fn field_type(sql: &ast::DataType) -> Result<FieldType> {
    use TypeCode as T;
    let text = sql.to_string().to_uppercase();
    let (numbers, mut words): (Vec<_>, Vec<_>) = text
        .split([' ', '(', ')', ','])
        .filter(|part| !part.is_empty())
        .partition(|part| part.parse::<i64>().is_ok());
    let numbers: Vec<i64> = numbers.iter().flat_map(|number| number.parse()).collect();
    let unsigned = words.pop_if(|word| *word == "UNSIGNED").is_some();
    let (plain, sized) = (FieldType::new, |code, length, scale| FieldType::new(code).sized(length, scale));
    let field = match (words.join(" ").as_str(), &numbers[..]) {
        ("TINYINT" | "BOOL" | "BOOLEAN", _) => plain(T::TINYINT),
        ("SMALLINT", _) => plain(T::SMALLINT),
        ("MEDIUMINT", _) => plain(T::MEDIUMINT),
        ("INT" | "INTEGER", _) => plain(T::INT),
        ("BIGINT", _) => plain(T::BIGINT),
        ("FLOAT", []) => sized(T::FLOAT, -1, -1),
        ("DOUBLE" | "DOUBLE PRECISION" | "REAL", []) => sized(T::DOUBLE, -1, -1),
        ("DECIMAL" | "NUMERIC" | "DEC", []) => sized(T::DECIMAL, 10, 0),
        ("DECIMAL" | "NUMERIC" | "DEC", &[precision @ 1..=65]) => sized(T::DECIMAL, precision, 0),
        ("DECIMAL" | "NUMERIC" | "DEC", &[precision @ 1..=65, scale @ 0..=30]) if scale <= precision => {
            sized(T::DECIMAL, precision, scale)
        }
        ("DATE", []) => plain(T::DATE),
        ("DATETIME", [] | [0..=MICROS_DIGITS]) => sized(T::DATETIME, -1, numbers.iter().sum()),
        ("TIMESTAMP", [] | [0..=MICROS_DIGITS]) => sized(T::TIMESTAMP, -1, numbers.iter().sum()),
        ("CHAR" | "BINARY", [] | [0..=255]) => sized(T::CHAR, *numbers.first().unwrap_or(&1), 0),
        ("VARCHAR", &[length @ 0..=16_383]) | ("VARBINARY", &[length @ 0..=65_535]) => {
            sized(T::VARCHAR, length, 0)
        }
        ("TINYTEXT" | "TINYBLOB", []) => sized(T::TINYTEXT, (1 << 8) - 1, 0),
        ("TEXT" | "BLOB", []) => sized(T::TEXT, (1 << 16) - 1, 0),
        ("MEDIUMTEXT" | "MEDIUMBLOB", []) => sized(T::MEDIUMTEXT, (1 << 24) - 1, 0),
        ("LONGTEXT" | "LONGBLOB", []) => sized(T::LONGTEXT, (1 << 32) - 1, 0),
        _ => return Err(unsupported(format!("the type {sql}"))),
    };
    match unsigned {
        true if field.is_integer() => Ok(field.with(FieldType::UNSIGNED)),
        true => Err(unsupported(format!("the type {sql}"))),
        false if text.contains("BINARY") || text.contains("BLOB") => Ok(field.binary()),
        false => Ok(field),
    }
}

/// A cast that fails where Arrow's would give NULL.
pub fn convert(values: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    cast_with_options(values, to, &STRICT)
}

/// The values as `column` would hold them, in its shown type. NULLs pass.
pub fn fit(column: &ColumnInfo, values: &dyn Array) -> Result<ArrayRef> {
    let shown = column.shown_type().ok_or_else(|| unsupported(column.field_type.code))?;
    let fitted = coerce(values, &shown).and_then(|values| restrict(&column.field_type, values));
    fitted.map_err(|cause| Error::invalid(format!("bad value for column {}: {cause}", column.name)))
}

fn coerce(values: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let from = values.data_type();
    if (from.is_numeric() && to.is_temporal()) || (from.is_temporal() && to.is_numeric()) {
        return Err(ArrowError::CastError("numbers and dates do not convert".into()));
    }
    let step = match from {
        DataType::Boolean => return coerce(&convert(values, &DataType::Int8)?, to),
        // A direct cast would cut the fraction off.
        _ if to.is_integer() && (from.is_floating() || from.is_decimal()) => ANY_INTEGER,
        // Text gives the nearest float, and the bytes that a number spells.
        _ if to.is_floating() && from.is_decimal() => DataType::Utf8View,
        _ if to.is_binary() && (from.is_numeric() || from.is_temporal()) => DataType::Utf8View,
        _ => return convert(values, to),
    };
    convert(&convert(values, &step)?, to)
}

/// Applies what the SQL type demands beyond its Arrow type.
fn restrict(field: &FieldType, values: ArrayRef) -> Result<ArrayRef, ArrowError> {
    let require = |holds: bool, fault: &str| match holds {
        true => Ok(()),
        false => Err(ArrowError::CastError(format!("{fault} for {}", field.code))),
    };
    let within = |numbers: &Int64Array, range: std::ops::Range<i64>| {
        require(numbers.iter().flatten().all(|number| range.contains(&number)), "out of range")
    };
    let length = field.length as usize;
    match field.code {
        TypeCode::MEDIUMINT => {
            let lowest = if field.has(FieldType::UNSIGNED) { 0 } else { -(1 << 23) };
            within(convert(&values, &DataType::Int64)?.as_primitive(), lowest..lowest + (1 << 24))?;
            Ok(values)
        }
        TypeCode::DATETIME | TypeCode::TIMESTAMP => {
            let unit = 10_i64.pow((MICROS_DIGITS - field.scale) as u32);
            let round = |micros: i64| micros.saturating_add(unit / 2).div_euclid(unit).saturating_mul(unit);
            let rounded = convert(&values, &DataType::Int64)?.as_primitive::<Int64Type>().unary(round);
            if field.code == TypeCode::TIMESTAMP {
                within(&rounded, TIMESTAMP_MICROS)?;
            }
            convert(&rounded, values.data_type())
        }
        _ if field.is_text() => {
            let trim =
                |text| if field.code == TypeCode::CHAR { str::trim_end_matches(text, ' ') } else { text };
            let texts: StringViewArray = values.as_string_view().iter().map(|text| text.map(trim)).collect();
            let counts_chars = matches!(field.code, TypeCode::CHAR | TypeCode::VARCHAR);
            let size = |text: &str| if counts_chars { text.chars().count() } else { text.len() };
            require(texts.iter().flatten().all(|text| size(text) <= length), "too long")?;
            Ok(Arc::new(texts))
        }
        _ if field.is_string() => {
            require(values.as_binary_view().iter().flatten().all(|bytes| bytes.len() <= length), "too long")?;
            let padding = |bytes: &[u8]| if field.code == TypeCode::CHAR { length - bytes.len() } else { 0 };
            let pad = |bytes: &[u8]| [bytes, &vec![0; padding(bytes)]].concat();
            Ok(Arc::new(BinaryViewArray::from_iter(
                values.as_binary_view().iter().map(|bytes| bytes.map(pad)),
            )))
        }
        _ => Ok(values),
    }
}
