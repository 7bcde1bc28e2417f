//! The value of a column in rows that were written before it was added.
//!
//! TiDB leaves those rows alone and records an *origin default*, as text. We turn the text into the datum
//! that a row would have held, and decode that like any other.

use arrow::array::ArrayRef;
use arrow::datatypes::i256;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::{ColumnInfo, FieldType, Storage, TypeCode, parse_vector};
use crate::Result;
use crate::datum::Datum;
use crate::decimal::{self, Shape};
use crate::error::{ensure, error};
use crate::json::Json;
use crate::row::Values;
use crate::time::{Fields, NANOS_PER_MICRO, full_year, parse_duration};

const MAX_CHAR_BYTES: i64 = 255;
const JSON_NULL: &[u8] = &[4, 0];
const EMPTY_VECTOR: &[u8] = &[0; 4];

impl ColumnInfo {
    /// The value of rows that lack this column, as one row of the stored type; `None` means NULL.
    ///
    /// A NOT NULL column without an origin default gives its type's zero.
    pub fn fill(&self) -> Result<Option<ArrayRef>> {
        let mut decimal = Vec::new();
        let Some(datum) = self.origin_datum(&mut decimal)? else { return Ok(None) };
        let mut values = Values::new(self.field_type.storage());
        values.push(&datum)?;
        Ok(Some(values.finish(None)))
    }

    fn origin_datum<'a>(&self, decimal: &'a mut Vec<u8>) -> Result<Option<Datum<'a>>> {
        let field = &self.field_type;
        let unreadable = |text: &str| {
            error!("the origin default {text:?} of column {} cannot be read as {}", self.name, field.code)
        };
        if let (TypeCode::BIT, Some(text)) = (field.code, &self.origin_default_bit) {
            let bits = BASE64_STANDARD.decode(text).ok().and_then(|bytes| big_endian(&bytes));
            return bits.map(Some).ok_or_else(|| unreadable(text));
        }
        let text = match &self.origin_default {
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
            None => return Ok((!self.is_nullable()).then(|| zero(field, decimal))),
        };
        let datum = parse(field, &text, decimal).ok_or_else(|| unreadable(&text))?;
        let zone_is_known = field.code != TypeCode::TIMESTAMP || self.version >= 1 || datum == Datum::Uint(0);
        ensure!(zone_is_known, "the origin default of column {} is in an unknown time zone", self.name);
        Ok(Some(datum))
    }
}

fn parse<'a>(field: &FieldType, text: &str, decimal: &'a mut Vec<u8>) -> Option<Datum<'a>> {
    // Old releases left a fraction on an integer's default, and extra digits on a decimal's.
    let number = |shape: Shape| decimal::parse(text).and_then(|(value, scale)| shape.fit(value, scale).ok());
    let integer = || number(Shape { precision: 20, scale: 0 }).map(i256::as_i128);
    Some(match (field.code, field.storage()) {
        (TypeCode::BIT, _) => big_endian(text.as_bytes()).filter(|_| text.is_ascii())?,
        (TypeCode::ENUM | TypeCode::SET, _) => Datum::Uint(field.number_of(text)?),
        (TypeCode::YEAR, _) => Datum::Int(full_year(integer()?.try_into().ok()?, text.len() <= 2)),
        (TypeCode::FLOAT, _) => Datum::Float(text.parse::<f32>().ok()?.into()),
        (TypeCode::JSON, _) => Datum::Bytes(Json::parse(text).ok()?.encode().ok()?.into()),
        (TypeCode::VECTOR, _) => Datum::Bytes(parse_vector(text).ok()?.into()),
        (_, Storage::Duration) => Datum::Int(parse_duration(text)? * NANOS_PER_MICRO),
        (_, Storage::Signed) => Datum::Int(integer()?.try_into().ok()?),
        (_, Storage::Unsigned) => Datum::Uint(integer()?.try_into().ok()?),
        (_, Storage::Float) => Datum::Float(text.parse().ok()?),
        (_, Storage::Decimal(shape)) => decimal_datum(shape, number(shape)?, decimal),
        (_, Storage::Days | Storage::Micros) => Datum::Uint(Fields::parse(text)?.pack()),
        (_, Storage::Bytes) => field.is_string().then(|| string(field, text))?,
    })
}

fn zero<'a>(field: &FieldType, decimal: &'a mut Vec<u8>) -> Datum<'a> {
    match (field.code, field.storage()) {
        (TypeCode::ENUM, _) => Datum::Uint(1),
        (TypeCode::JSON, _) => Datum::Bytes(JSON_NULL.into()),
        (TypeCode::VECTOR, _) => Datum::Bytes(EMPTY_VECTOR.into()),
        (_, Storage::Signed | Storage::Unsigned | Storage::Days | Storage::Micros) => Datum::Uint(0),
        (_, Storage::Duration) => Datum::Int(0),
        (_, Storage::Float) => Datum::Float(0.0),
        (_, Storage::Decimal(shape)) => decimal_datum(shape, i256::ZERO, decimal),
        (_, Storage::Bytes) => string(field, ""),
    }
}

fn decimal_datum(shape: Shape, value: i256, buffer: &mut Vec<u8>) -> Datum<'_> {
    shape.encode(value, buffer);
    Datum::Decimal(buffer)
}

/// CHAR drops trailing spaces, and BINARY is padded with zeros.
fn string(field: &FieldType, text: &str) -> Datum<'static> {
    let is_char = field.code == TypeCode::CHAR;
    let mut bytes = Vec::from(if is_char && field.is_text() { text.trim_end_matches(' ') } else { text });
    if is_char && !field.is_text() {
        bytes.resize(bytes.len().max(field.length.clamp(0, MAX_CHAR_BYTES) as usize), 0);
    }
    Datum::Bytes(bytes.into())
}

fn big_endian(bytes: &[u8]) -> Option<Datum<'static>> {
    bytes.iter().try_fold(0u64, |bits, &byte| Some(bits.checked_mul(256)? | u64::from(byte))).map(Datum::Uint)
}
