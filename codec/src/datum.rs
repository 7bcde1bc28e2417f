//! Datums: values that carry a flag byte for their type, in common handles and in v1 rows.
//!
//! Keys use forms that sort like their values and rows use shorter ones; the reader accepts both. A datum
//! is flat: a DATETIME is just an unsigned integer until its column says otherwise.

use std::borrow::Cow;

use crate::error::bail;
use crate::schema::TypeCode;
use crate::wire::{Put, Take, float_from_sortable, float_to_sortable, int_from_sortable, int_to_sortable};
use crate::{Result, decimal, json, key};

const NULL: u8 = 0;
const SORTABLE_BYTES: u8 = 1;
const COMPACT_BYTES: u8 = 2;
const SORTABLE_INT: u8 = 3;
const SORTABLE_UINT: u8 = 4;
const FLOAT: u8 = 5;
const DECIMAL: u8 = 6;
const DURATION: u8 = 7;
const VARINT: u8 = 8;
const UVARINT: u8 = 9;
const JSON: u8 = 10;
const VECTOR: u8 = 20;

/// One value, borrowed from its input where the encoding allows.
#[derive(Debug, Clone, PartialEq)]
pub enum Datum<'a> {
    /// SQL NULL.
    Null,
    /// A signed integer, a YEAR, or a TIME in nanoseconds.
    Int(i64),
    /// An unsigned integer, a packed date or time, a BIT, an ENUM or a SET.
    Uint(u64),
    /// A FLOAT or DOUBLE.
    Float(f64),
    /// A string. JSON and VECTOR values come as the bytes that a v2 row would hold.
    Bytes(Cow<'a, [u8]>),
    /// A DECIMAL: its precision, its scale and its digits.
    Decimal(&'a [u8]),
}

impl<'a> Datum<'a> {
    /// Reads one datum from the front of `input`.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Result<Self> {
        Ok(match input.byte()? {
            NULL => Self::Null,
            SORTABLE_BYTES => {
                let mut bytes = Vec::new();
                key::take_encoded(input, &mut bytes)?;
                Self::Bytes(bytes.into())
            }
            COMPACT_BYTES => Self::Bytes(input.compact_bytes()?.into()),
            SORTABLE_INT | DURATION => Self::Int(int_from_sortable(input.u64_be()?)),
            SORTABLE_UINT => Self::Uint(input.u64_be()?),
            FLOAT => Self::Float(float_from_sortable(input.u64_be()?)),
            DECIMAL => Self::Decimal(take_whole(input, decimal::skip)?),
            VARINT => Self::Int(input.varint()?),
            UVARINT => Self::Uint(input.uvarint()?),
            JSON => Self::Bytes(take_whole(input, skip_json)?.into()),
            VECTOR => Self::Bytes(take_whole(input, skip_vector)?.into()),
            other => bail!("unknown datum flag {other}"),
        })
    }

    /// Appends the form that keys use, which sorts like the value.
    pub fn put_sortable(&self, out: &mut Vec<u8>) {
        let mut put_word = |flag, word| {
            out.push(flag);
            out.put_u64_be(word);
        };
        match self {
            Self::Int(value) => put_word(SORTABLE_INT, int_to_sortable(*value)),
            Self::Uint(value) => put_word(SORTABLE_UINT, *value),
            Self::Float(value) => put_word(FLOAT, float_to_sortable(*value)),
            Self::Null => out.push(NULL),
            Self::Bytes(bytes) => {
                out.push(SORTABLE_BYTES);
                key::encode_into(bytes, out);
            }
            Self::Decimal(bytes) => {
                out.push(DECIMAL);
                out.extend_from_slice(bytes);
            }
        }
    }

    /// Appends the form that v1 rows use for a value of this type.
    pub(crate) fn put_cell(&self, of: TypeCode, out: &mut Vec<u8>) {
        match (self, of) {
            (Self::Bytes(document), TypeCode::JSON) => out.extend([JSON].iter().chain(&**document)),
            (Self::Bytes(floats), TypeCode::VECTOR) => out.extend([VECTOR].iter().chain(&**floats)),
            _ => self.put_short(out),
        }
    }

    /// Appends the form that keys use for a value of this type.
    pub(crate) fn put_key_part(&self, of: TypeCode, out: &mut Vec<u8>) {
        let start = out.len();
        self.put_sortable(out);
        if of == TypeCode::TIME && out[start] == SORTABLE_INT {
            out[start] = DURATION;
        }
    }

    /// Appends the shortest form.
    pub fn put_short(&self, out: &mut Vec<u8>) {
        match self {
            Self::Int(value) => {
                out.push(VARINT);
                out.put_varint(*value);
            }
            Self::Uint(value) => {
                out.push(UVARINT);
                out.put_uvarint(*value);
            }
            Self::Bytes(bytes) => {
                out.push(COMPACT_BYTES);
                out.put_compact_bytes(bytes);
            }
            Self::Null | Self::Float(_) | Self::Decimal(_) => self.put_sortable(out),
        }
    }
}

/// Takes the bytes that `skip` passes over.
fn take_whole<'a>(input: &mut &'a [u8], skip: fn(&mut &[u8]) -> Result<()>) -> Result<&'a [u8]> {
    let mut rest = *input;
    skip(&mut rest)?;
    input.bytes(input.len() - rest.len())
}

fn skip_json(input: &mut &[u8]) -> Result<()> {
    let code = input.byte()?;
    input.bytes(json::body_len(code, input)?).map(drop)
}

fn skip_vector(input: &mut &[u8]) -> Result<()> {
    let count = input.u32_le()? as usize;
    input.bytes(count.saturating_mul(size_of::<f32>())).map(drop)
}
