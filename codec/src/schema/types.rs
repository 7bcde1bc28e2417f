//! SQL types, and the two Arrow types that each maps to.
//!
//! TiDB can widen a column without rewriting its rows, so the *stored* type is the widest of its family.
//! The *shown* type is the column's own, and is applied when reading.
//!
//! | SQL | Stored | Shown |
//! |---|---|---|
//! | integers | Int64 or UInt64 | Int8 to Int64, or UInt8 to UInt64 |
//! | FLOAT, DOUBLE | Float64 | Float32, Float64 |
//! | DECIMAL | Decimal128 to 38 digits, else Decimal256 | the same |
//! | DATE | Int64 days | Date32 |
//! | DATETIME, TIMESTAMP | Int64 microseconds | Timestamp, with no zone or in UTC |
//! | strings | Binary | Utf8View, or BinaryView for charset binary |
//! | TIME | Int64 microseconds | Duration |
//! | YEAR | Int64 | Int16 |
//! | BIT | UInt64 | the same |
//! | ENUM, SET | UInt64 | Utf8View |
//! | JSON | Binary | Utf8View |
//! | VECTOR | Binary | List of Float32 |
//! | any other | Binary | none |

use std::fmt;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use super::null_as_default;
use crate::decimal::Shape;

pub(super) const DEFAULT_CHARSET: &str = "utf8mb4";
pub(super) const DEFAULT_COLLATION: &str = "utf8mb4_bin";
const BINARY: &str = "binary";
const DEFAULT_DECIMAL_PRECISION: i64 = 10;

/// MySQL's number for a type.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeCode(pub u8);

macro_rules! type_codes {
    ($($name:ident = $code:literal),+) => {
        impl TypeCode {
            $(#[doc = concat!("`", stringify!($name), "`.")] pub const $name: Self = Self($code);)+
        }

        impl fmt::Display for TypeCode {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)+
                    Self(other) => write!(f, "type {other}"),
                }
            }
        }
    };
}

type_codes! {
    TINYINT = 1, SMALLINT = 2, INT = 3, FLOAT = 4, DOUBLE = 5, TIMESTAMP = 7, BIGINT = 8, MEDIUMINT = 9,
    DATE = 10, TIME = 11, DATETIME = 12, YEAR = 13, VARCHAR = 15, BIT = 16, VECTOR = 225, JSON = 245,
    DECIMAL = 246, ENUM = 247, SET = 248, TINYTEXT = 249, MEDIUMTEXT = 250, LONGTEXT = 251, TEXT = 252,
    VAR_STRING = 253, CHAR = 254
}

/// A column's type. BINARY, VARBINARY and BLOB are CHAR, VARCHAR and TEXT with charset `binary`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldType {
    /// The type's family.
    #[serde(rename = "Tp")]
    pub code: TypeCode,
    /// Bits such as [`Self::NOT_NULL`].
    #[serde(rename = "Flag", default)]
    pub flags: u64,
    /// The length of a string or the precision of a DECIMAL; -1 if unspecified.
    #[serde(rename = "Flen", default)]
    pub length: i64,
    /// The fraction digits of a DECIMAL or a time; -1 if unspecified.
    #[serde(rename = "Decimal", default)]
    pub scale: i64,
    /// Its character set.
    #[serde(rename = "Charset", default, deserialize_with = "null_as_default")]
    pub charset: String,
    /// Its collation.
    #[serde(rename = "Collate", default, deserialize_with = "null_as_default")]
    pub collation: String,
    /// The names in an ENUM or SET.
    #[serde(rename = "Elems", default, deserialize_with = "null_as_default")]
    pub elements: Vec<String>,
}

impl FieldType {
    /// The column never holds NULL.
    pub const NOT_NULL: u64 = 1;
    /// The column is part of the primary key.
    pub const PRIMARY_KEY: u64 = 2;
    /// The number is unsigned.
    pub const UNSIGNED: u64 = 32;
    /// Set on the way to NOT NULL: no new NULL may be written, but old ones may still be there.
    pub const PREVENT_NULL: u64 = 1 << 20;
    /// An insert that gives no value gets the next of a counter.
    pub const AUTO_INCREMENT: u64 = 512;

    /// A nullable type of unspecified length. A string, ENUM or SET gets TiDB's default collation.
    pub fn new(code: TypeCode) -> Self {
        let binary = Self { code, length: -1, ..Self::default() }.binary();
        if binary.is_string() || matches!(code, TypeCode::ENUM | TypeCode::SET) {
            Self { charset: DEFAULT_CHARSET.into(), collation: DEFAULT_COLLATION.into(), ..binary }
        } else {
            binary
        }
    }

    /// The same with a length (or precision) and a scale.
    pub fn sized(self, length: i64, scale: i64) -> Self {
        Self { length, scale, ..self }
    }

    /// The same with more flags.
    pub fn with(self, flags: u64) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// The same with bytes in place of text.
    pub fn binary(self) -> Self {
        Self { charset: BINARY.into(), collation: BINARY.into(), ..self }
    }

    /// Whether a flag is set.
    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    /// The width of TINYINT to BIGINT; `None` for other types.
    pub fn integer_bits(&self) -> Option<u32> {
        match self.code {
            TypeCode::TINYINT => Some(8),
            TypeCode::SMALLINT => Some(16),
            TypeCode::MEDIUMINT => Some(24),
            TypeCode::INT => Some(32),
            TypeCode::BIGINT => Some(64),
            _ => None,
        }
    }

    /// Whether it is one of TINYINT to BIGINT.
    pub fn is_integer(&self) -> bool {
        self.integer_bits().is_some()
    }

    /// Whether it is a string of text or of bytes.
    pub fn is_string(&self) -> bool {
        self.code == TypeCode::VARCHAR || (TypeCode::TINYTEXT.0..=TypeCode::CHAR.0).contains(&self.code.0)
    }

    /// Whether it is a string of text.
    pub fn is_text(&self) -> bool {
        self.is_string() && self.charset != BINARY
    }

    pub(crate) fn storage(&self) -> Storage {
        match self.code {
            _ if self.is_integer() && self.has(Self::UNSIGNED) => Storage::Unsigned,
            _ if self.is_integer() => Storage::Signed,
            TypeCode::YEAR => Storage::Signed,
            TypeCode::TIME => Storage::Duration,
            TypeCode::BIT | TypeCode::ENUM | TypeCode::SET => Storage::Unsigned,
            TypeCode::FLOAT | TypeCode::DOUBLE => Storage::Float,
            TypeCode::DECIMAL => {
                let precision = if self.length > 0 { self.length } else { DEFAULT_DECIMAL_PRECISION };
                Storage::Decimal(Shape::clamped(precision, self.scale))
            }
            TypeCode::DATE => Storage::Days,
            TypeCode::DATETIME | TypeCode::TIMESTAMP => Storage::Micros,
            _ => Storage::Bytes,
        }
    }

    /// The type that queries see, or `None` if the type is unknown.
    pub fn shown_type(&self) -> Option<DataType> {
        let integer = |signed, unsigned| if self.has(Self::UNSIGNED) { unsigned } else { signed };
        Some(match self.code {
            TypeCode::TINYINT => integer(DataType::Int8, DataType::UInt8),
            TypeCode::SMALLINT => integer(DataType::Int16, DataType::UInt16),
            TypeCode::MEDIUMINT | TypeCode::INT => integer(DataType::Int32, DataType::UInt32),
            TypeCode::BIGINT | TypeCode::DOUBLE | TypeCode::DECIMAL => self.storage().arrow_type(),
            TypeCode::FLOAT => DataType::Float32,
            TypeCode::DATE => DataType::Date32,
            TypeCode::DATETIME => DataType::Timestamp(TimeUnit::Microsecond, None),
            TypeCode::TIMESTAMP => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            TypeCode::TIME => DataType::Duration(TimeUnit::Microsecond),
            TypeCode::YEAR => DataType::Int16,
            TypeCode::BIT => DataType::UInt64,
            TypeCode::ENUM | TypeCode::SET | TypeCode::JSON => DataType::Utf8View,
            TypeCode::VECTOR => DataType::new_list(DataType::Float32, true),
            _ if self.is_text() => DataType::Utf8View,
            _ if self.is_string() => DataType::BinaryView,
            _ => return None,
        })
    }
}

/// How a column's values are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Storage {
    Signed,
    Unsigned,
    Float,
    Decimal(Shape),
    Days,
    Micros,
    Duration,
    Bytes,
}

impl Storage {
    pub fn arrow_type(self) -> DataType {
        match self {
            Self::Signed | Self::Days | Self::Micros | Self::Duration => DataType::Int64,
            Self::Unsigned => DataType::UInt64,
            Self::Float => DataType::Float64,
            Self::Decimal(Shape { precision, scale }) if precision <= DECIMAL128_MAX_PRECISION => {
                DataType::Decimal128(precision, scale.cast_signed())
            }
            Self::Decimal(Shape { precision, scale }) => DataType::Decimal256(precision, scale.cast_signed()),
            Self::Bytes => DataType::Binary,
        }
    }
}
