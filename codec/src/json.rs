//! JSON documents, between TiDB's binary form and the text that it prints.
//!
//! ```text
//! document  type code, body
//! array     count, size, (type code, offset) for each value, values
//! object    count, size, (offset, length) for each key, (type code, offset) for each value, keys, values
//! ```
//!
//! Offsets count from the container's start, and a literal stands in place of its offset. A date, a time or
//! an opaque value is read as the string that it prints as.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::value::RawValue;

use crate::Result;
use crate::error::{bail, ensure, error};
use crate::time::{Fields, duration_text};
use crate::wire::{Put, Take};

const OBJECT: u8 = 1;
const ARRAY: u8 = 3;
const LITERAL: u8 = 4;
const INT: u8 = 9;
const UINT: u8 = 10;
const FLOAT: u8 = 11;
const STRING: u8 = 12;
const OPAQUE: u8 = 13;
const DATE: u8 = 14;
const DATETIME: u8 = 15;
const TIMESTAMP: u8 = 16;
const DURATION: u8 = 17;

const HEADER_BYTES: usize = 8;
const KEY_ENTRY_BYTES: usize = 6;
const VALUE_ENTRY_BYTES: usize = 5;
/// TiDB's limit on containers within containers.
const MAX_DEPTH: usize = 100;

/// A document. It displays as TiDB prints it.
#[derive(Debug, Clone, PartialEq)]
pub enum Json {
    /// JSON's `null`, which is not SQL's NULL.
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// An integer that fits 64 bits, signed or not.
    Integer(i128),
    /// Any other number. It is finite.
    Float(f64),
    /// A string.
    String(String),
    /// An array.
    Array(Vec<Json>),
    /// An object. TiDB orders keys by their bytes, and MySQL by their length first.
    Object(BTreeMap<String, Json>),
}

impl Json {
    /// Reads text. Of two equal keys, the last counts.
    pub fn parse(text: &str) -> Result<Self> {
        parse(from_text(text)?, 0)
    }

    /// Reads the binary form, as a row holds it.
    pub fn decode(mut document: &[u8]) -> Result<Self> {
        let code = document.byte()?;
        Decoder { unread: document.len() }.value(code, document, 0)
    }

    /// The binary form.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut document = vec![0];
        document[0] = self.put(&mut document)?;
        Ok(document)
    }

    /// Appends the body, and returns the type code.
    fn put(&self, out: &mut Vec<u8>) -> Result<u8> {
        let mut put = |code, body: &[u8]| {
            out.extend_from_slice(body);
            Ok(code)
        };
        match self {
            Self::Null => put(LITERAL, &[0]),
            Self::Bool(truth) => put(LITERAL, &[if *truth { 1 } else { 2 }]),
            Self::Integer(number) => {
                put(if *number > i64::MAX.into() { UINT } else { INT }, &(*number as u64).to_le_bytes())
            }
            Self::Float(number) => put(FLOAT, &number.to_le_bytes()),
            Self::String(text) => {
                out.put_uvarint(text.len() as u64);
                out.extend_from_slice(text.as_bytes());
                Ok(STRING)
            }
            Self::Array(values) => put_container([].iter(), values.iter(), out).map(|()| ARRAY),
            Self::Object(members) => put_container(members.keys(), members.values(), out).map(|()| OBJECT),
        }
    }
}

fn from_text<'a, T: serde::Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| error!("invalid JSON text: {cause}"))
}

/// Numbers are read from their own text, as `serde_json` does not always find the nearest float.
fn parse(raw: &RawValue, depth: usize) -> Result<Json> {
    let text = raw.get();
    ensure!(depth < MAX_DEPTH || !text.starts_with(['{', '[']), "JSON nests over {MAX_DEPTH} deep");
    Ok(match text.as_bytes() {
        [b'{', ..] => {
            let members = from_text::<BTreeMap<String, &RawValue>>(text)?.into_iter();
            Json::Object(members.map(|(key, raw)| Ok((key, parse(raw, depth + 1)?))).collect::<Result<_>>()?)
        }
        [b'[', ..] => {
            let values = from_text::<Vec<&RawValue>>(text)?.into_iter();
            Json::Array(values.map(|raw| parse(raw, depth + 1)).collect::<Result<_>>()?)
        }
        [b'"', ..] => Json::String(from_text(text)?),
        b"null" => Json::Null,
        b"true" | b"false" => Json::Bool(text == "true"),
        _ => match (text.parse::<i128>(), text.parse::<f64>()) {
            (Ok(number), _) if (i64::MIN.into()..=u64::MAX.into()).contains(&number) => Json::Integer(number),
            (_, Ok(number)) if number.is_finite() => Json::Float(number),
            _ => bail!("the JSON number {text} is out of range"),
        },
    })
}

fn put_container<'a>(
    keys: impl ExactSizeIterator<Item = &'a String>,
    values: impl ExactSizeIterator<Item = &'a Json>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let start = out.len();
    let word = |number: usize| {
        u32::try_from(number).map(u32::to_le_bytes).map_err(|_| error!("a JSON document exceeds 4 GiB"))
    };
    let (count, mut entries) = (values.len(), Vec::new());
    out.resize(start + HEADER_BYTES + keys.len() * KEY_ENTRY_BYTES + count * VALUE_ENTRY_BYTES, 0);
    for key in keys {
        let len = u16::try_from(key.len()).map_err(|_| error!("a JSON key exceeds 65,535 bytes"))?;
        entries.extend(word(out.len() - start)?.into_iter().chain(len.to_le_bytes()));
        out.extend_from_slice(key.as_bytes());
    }
    for value in values {
        let offset = out.len() - start;
        let code = value.put(out)?;
        let literal = out.pop_if(|_| code == LITERAL);
        entries.push(code);
        entries.extend(word(literal.map_or(offset, usize::from))?);
    }
    let head = [&word(count)?, &word(out.len() - start)?, &entries[..]].concat();
    out[start..][..head.len()].copy_from_slice(&head);
    Ok(())
}

/// The length of the body at the front of `input`.
pub(crate) fn body_len(code: u8, input: &[u8]) -> Result<usize> {
    let mut rest = input;
    let len = match code {
        OBJECT | ARRAY => return rest.u32_le().and_then(|_count| Ok(rest.u32_le()? as usize)),
        LITERAL => 1,
        INT | UINT | FLOAT | DATE | DATETIME | TIMESTAMP => 8,
        STRING => rest.length()?,
        OPAQUE => rest.byte().and_then(|_mysql_type| rest.length())?,
        DURATION => 12,
        other => bail!("unknown JSON type code {other}"),
    };
    Ok(len.saturating_add(input.len() - rest.len()))
}

struct Decoder {
    /// Offsets could share their targets, and so make a small document a huge one. No byte may count twice.
    unread: usize,
}

impl Decoder {
    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.unread = self.unread.checked_sub(bytes).ok_or_else(|| error!("JSON values overlap"))?;
        Ok(())
    }

    fn value(&mut self, code: u8, mut input: &[u8], depth: usize) -> Result<Json> {
        let mut body = input.bytes(body_len(code, input)?)?;
        if matches!(code, OBJECT | ARRAY) {
            ensure!(depth < MAX_DEPTH, "JSON nests over {MAX_DEPTH} deep");
            return self.container(code, body, depth + 1);
        }
        self.charge(body.len())?;
        Ok(match code {
            LITERAL => literal(body[0])?,
            INT => Json::Integer(i64::from_le_bytes(body.array()?).into()),
            UINT => Json::Integer(u64::from_le_bytes(body.array()?).into()),
            FLOAT => {
                let number = f64::from_le_bytes(body.array()?);
                ensure!(number.is_finite(), "a JSON number is {number}");
                Json::Float(number)
            }
            STRING => Json::String(String::from_utf8_lossy(body.sized_bytes()?).into()),
            OPAQUE => Json::String(format!(
                "base64:type{}:{}",
                body.byte()?,
                BASE64_STANDARD.encode(body.sized_bytes()?)
            )),
            DURATION => Json::String(duration_text(i64::from_le_bytes(body.array()?) / 1000)),
            _ => Json::String(Fields::from_core(u64::from_le_bytes(body.array()?)).text(code != DATE)),
        })
    }

    fn container(&mut self, code: u8, body: &[u8], depth: usize) -> Result<Json> {
        let at =
            |offset: u32| body.get(offset as usize..).ok_or_else(|| error!("a JSON offset is too large"));
        let mut rest = body;
        let (count, _size) = (rest.u32_le()? as usize, rest.u32_le()?);
        let mut key_entries = rest.bytes(if code == OBJECT { count * KEY_ENTRY_BYTES } else { 0 })?;
        let mut value_entries = rest.bytes(count * VALUE_ENTRY_BYTES)?;
        self.charge(body.len() - rest.len())?;
        let mut values = Vec::with_capacity(count);
        for _ in 0..count {
            values.push(match (value_entries.byte()?, value_entries.u32_le()?) {
                (LITERAL, word) => literal(word as u8)?,
                (code, offset) => self.value(code, at(offset)?, depth)?,
            });
        }
        if code == ARRAY {
            return Ok(Json::Array(values));
        }
        let member = |value| {
            let key = at(key_entries.u32_le()?)?.bytes(u16::from_le_bytes(key_entries.array()?).into())?;
            self.charge(key.len())?;
            Ok((String::from_utf8_lossy(key).into(), value))
        };
        values.into_iter().map(member).collect::<Result<_>>().map(Json::Object)
    }
}

fn literal(byte: u8) -> Result<Json> {
    Ok(match byte {
        0 => Json::Null,
        1 | 2 => Json::Bool(byte == 1),
        other => bail!("unknown JSON literal {other}"),
    })
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |position: usize| if position == 0 { "" } else { ", " };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(truth) => write!(f, "{truth}"),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Float(number) if *number != 0.0 && !(1e-15..1e15).contains(&number.abs()) => {
                write!(f, "{number:e}")
            }
            Self::Float(number) if number.fract() == 0.0 => write!(f, "{number:.1}"),
            Self::Float(number) => write!(f, "{number}"),
            Self::String(text) => quote(text, f),
            Self::Array(values) => {
                f.write_char('[')?;
                values.iter().enumerate().try_for_each(|(at, value)| write!(f, "{}{value}", comma(at)))?;
                f.write_char(']')
            }
            Self::Object(members) => {
                f.write_char('{')?;
                for (position, (key, value)) in members.iter().enumerate() {
                    f.write_str(comma(position))?;
                    quote(key, f)?;
                    write!(f, ": {value}")?;
                }
                f.write_char('}')
            }
        }
    }
}

/// Like Go, TiDB also escapes the two characters that end a line in JavaScript.
fn quote(text: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let quoted = serde_json::to_string(text).map_err(|_| fmt::Error)?;
    if quoted.is_ascii() {
        return f.write_str(&quoted);
    }
    f.write_str(&quoted.replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029"))
}
