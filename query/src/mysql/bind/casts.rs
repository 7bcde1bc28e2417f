//! Conversions that a query asks for: `CAST`, `CONVERT`, typed literals, and a virtual column's type.

use datafusion::sql::sqlparser::ast::{CharacterLength, DataType, ExactNumberInfo, TimezoneInfo};
use tideline_codec::schema::{FieldType, TypeCode};

use crate::Error;
use crate::mysql::convert::{self, to_text, to_text_as};
use crate::mysql::decimal::{Digits, MAX_PRECISION, MAX_SCALE, Rounding};
use crate::mysql::functions::dates::fsp;
use crate::mysql::kernel::Kernel;
use crate::mysql::text::{Coercibility, Text};
use crate::mysql::{Result, Type, Typed, json, refuse};

/// The longest `BINARY(n)` that a cast pads to.
const MAX_PADDED_BYTES: u64 = 1 << 16;

pub(super) fn cast(value: Typed, target: &DataType) -> Result<Typed> {
    let digits = |digits: &Option<u64>| fsp(digits.unwrap_or(0).into());
    match target {
        DataType::Signed | DataType::SignedInteger => convert::cast_integer(value, false),
        DataType::Unsigned | DataType::UnsignedInteger => convert::cast_integer(value, true),
        DataType::Decimal(size) => convert::cast_decimal(value, declared(size)?),
        DataType::Double(ExactNumberInfo::None) | DataType::DoublePrecision | DataType::Real => {
            convert::to_double(value)
        }
        DataType::Float(ExactNumberInfo::None) => float(value),
        DataType::Date => convert::to_date(value),
        DataType::Datetime(fsp) => convert::cast_datetime(value, digits(fsp)?),
        DataType::Time(fsp, TimezoneInfo::None) => convert::cast_time(value, digits(fsp)?),
        DataType::Char(None) => recode(value, "utf8mb4"),
        &DataType::Char(Some(CharacterLength::IntegerLength { length, unit: None })) => {
            let text = recode(value, "utf8mb4")?;
            Ok(Kernel::new(format!("char_{length}"), [text.clone()], text.ty)
                .strict(move |row| Ok(row.text(0).chars().take(length as usize).collect::<String>().into())))
        }
        DataType::Binary(None) => convert::to_bytes(value),
        &DataType::Binary(Some(length @ ..=MAX_PADDED_BYTES)) => {
            let bytes = convert::to_bytes(value)?;
            Ok(Kernel::new(format!("binary_{length}"), [bytes.clone()], bytes.ty).strict(move |row| {
                Ok(Vec::from_iter(
                    row.bytes(0).iter().copied().chain(std::iter::repeat(0)).take(length as usize),
                )
                .into())
            }))
        }
        DataType::JSON if value.ty.text().is_some() => {
            Ok(Kernel::new("parse", [json::document(to_text(value)?)?], Type::Json)
                .strict(|row| Ok(json::parse(row.text(0))?.to_string().into())))
        }
        DataType::JSON => json::scalar(value),
        other => refuse(format!("CAST AS {other}")),
    }
}

fn declared(size: &ExactNumberInfo) -> Result<Digits> {
    let (precision, scale) = match *size {
        ExactNumberInfo::None => (10, 0),
        ExactNumberInfo::Precision(precision) => (precision, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
    };
    match (u8::try_from(precision), u8::try_from(scale)) {
        (Ok(precision @ 1..=MAX_PRECISION), Ok(scale @ ..=MAX_SCALE)) if scale <= precision => {
            Ok(Digits::new(precision - scale, scale))
        }
        _ => Err(Error::invalid(format!("there is no DECIMAL({precision}, {scale})"))),
    }
}

fn float(value: Typed) -> Result<Typed> {
    Ok(Kernel::new("float", [convert::to_double(value)?], Type::Float).strict(|row| Ok(row.real(0).into())))
}

fn default_collation(charset: &str, coercibility: Coercibility) -> Result<Text> {
    match charset.to_lowercase().as_str() {
        "utf8mb4" => Ok(Text::LITERAL.with(coercibility)),
        "binary" => Ok(Text::LITERAL.with(coercibility).binary()),
        other => refuse(format!("converting to the character set {other}")),
    }
}

/// `CONVERT(value USING charset)`.
pub(super) fn recode(value: Typed, charset: &str) -> Result<Typed> {
    to_text_as(value, &default_collation(charset, Coercibility::Column)?)
}

/// `_utf8mb4'text'`. TiDB writes a view's strings so, in the character set of whoever made it.
pub(super) fn introduced(value: Typed, charset: &str) -> Result<Typed> {
    let is_subset = ["utf8", "utf8mb3", "ascii"].iter().any(|subset| subset.eq_ignore_ascii_case(charset));
    to_text_as(value, &default_collation(if is_subset { "utf8mb4" } else { charset }, Coercibility::Literal)?)
}

/// `DATE '2024-02-29'`, `TIME '..'` or `TIMESTAMP '..'`.
pub(super) fn literal(text: Typed, target: &DataType) -> Result<Typed> {
    let written = text.constant_text().unwrap_or_default().to_owned();
    let value = match target {
        DataType::Date if !written.contains(':') => convert::to_date(text)?,
        DataType::Time(None, TimezoneInfo::None) => convert::to_time(text)?,
        DataType::Timestamp(None, TimezoneInfo::None) if written.contains(':') => convert::to_datetime(text)?,
        _ => Typed::null(),
    };
    match value.constant() {
        Some(constant) if !constant.is_null() => Ok(value),
        _ => Err(Error::invalid(format!("{written:?} is no {target}"))),
    }
}

/// The value of a virtual column, whose expression gave `value`. One that does not fit is an error.
pub(super) fn assign(value: Typed, declared: &FieldType) -> Result<Typed> {
    let ty = Type::new(Some(declared), &declared.shown_type().unwrap_or(arrow::datatypes::DataType::Null));
    match &ty {
        Type::Int { .. } | Type::Decimal(_) if value.ty.digits().is_some() => {
            Ok(convert::rescale(value, ty, Rounding::Nearest))
        }
        Type::Int { .. } => Ok(convert::rescale(convert::to_int(value)?, ty, Rounding::Nearest)),
        Type::Decimal(digits) => convert::cast_decimal(value, *digits),
        Type::Double => convert::to_double(value),
        Type::Float => float(value),
        Type::Date => convert::to_date(value),
        Type::DateTime(fsp) if declared.code == TypeCode::DATETIME => convert::cast_datetime(value, *fsp),
        Type::Time(fsp) => convert::cast_time(value, *fsp),
        Type::Json => cast(value, &DataType::JSON),
        Type::Text(text) if !text.is_binary() => {
            let (is_char, length) =
                (declared.code == TypeCode::CHAR, usize::try_from(declared.length).unwrap_or(usize::MAX));
            Ok(Kernel::new(format!("fit_{is_char}_{length}"), [to_text(value)?], ty).strict(move |row| {
                let text = if is_char { row.text(0).trim_end_matches(' ') } else { row.text(0) };
                if text.chars().count() > length {
                    refuse("a virtual column's value that is too long for it")
                } else {
                    Ok(text.into())
                }
            }))
        }
        other => refuse(format!("a virtual column of {other}")),
    }
}
