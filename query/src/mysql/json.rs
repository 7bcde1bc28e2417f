//! JSON values, which are held as text: making them, comparing them, and paths into them.

use tideline_codec::json::Json;

use super::kernel::{Kernel, Row};
use super::printed::{PrintedPath, Step};
use super::text::Text;
use super::{Result, Type, Typed, convert, refuse};
use crate::Error;

pub(super) fn parse(text: &str) -> Result<Json> {
    Json::parse(text).map_err(Error::invalid)
}

/// An argument that is a document: JSON, or text to be parsed.
pub(super) fn document(value: Typed) -> Result<Typed> {
    match &value.ty {
        Type::Null | Type::Json => Ok(value.widened(Type::Json)),
        Type::Text(text) if !text.is_binary() => Ok(value),
        other => refuse(format!("{other} as a JSON document")),
    }
}

/// An argument that is a value within a document. Text is a JSON string.
pub(super) fn scalar(value: Typed) -> Result<Typed> {
    let make: fn(Row<'_>) -> Json = match &value.ty {
        Type::Null | Type::Json => return Ok(value.widened(Type::Json)),
        Type::Bool => |row| Json::Bool(row.int(0) != 0),
        Type::Int { .. } | Type::Year => |row| Json::Integer(row.int(0)),
        Type::Decimal(_) => return scalar(convert::to_double(value)?),
        Type::Float | Type::Double => |row| Json::Float(row.real(0)),
        Type::Text(text) | Type::Enum(text, _) if !text.is_binary() => |row| Json::String(row.text(0).into()),
        other => return refuse(format!("converting {other} to JSON")),
    };
    Ok(Kernel::new("json", [value], Type::Json).strict(move |row| Ok(make(row).to_string().into())))
}

/// The text of a number that a cast can read with no loss.
pub(super) fn exact_number(value: Typed) -> Typed {
    Kernel::new("json_number", [value], Type::Text(Text::LITERAL)).strict(|row| {
        Ok(match parse(row.text(0))? {
            Json::Integer(number) => number.to_string(),
            Json::Bool(truth) => u8::from(truth).to_string(),
            Json::String(text) if !text.contains(['.', 'e', 'E']) => text,
            Json::Null | Json::Array(_) | Json::Object(_) => "0".into(),
            other => return refuse(format!("casting the JSON value {other} to an exact number without ->>")),
        }
        .into())
    })
}

/// Bytes that are equal if the values are, and that sort as scalars do.
pub(super) fn sort_key(value: Typed, is_ordered: bool) -> Result<Typed> {
    let name = if is_ordered { "json_order" } else { "json_key" };
    Ok(Kernel::new(name, [scalar(value)?], Type::Text(Text::LITERAL.binary())).strict(
        move |row| match parse(row.text(0))? {
            Json::Array(_) | Json::Object(_) if is_ordered => refuse("ordering JSON arrays or objects"),
            value => Ok(key(&value).into()),
        },
    ))
}

pub(super) fn key(value: &Json) -> Vec<u8> {
    let number = |near: f64, excess: i128| {
        let bits = (near + 0.0).to_bits();
        let ordered = if bits >> 63 == 1 { !bits } else { bits | 1 << 63 };
        [&[1][..], &ordered.to_be_bytes(), &((excess + 0x8000) as u16).to_be_bytes()].concat()
    };
    let sized = |part: Vec<u8>| part.len().to_be_bytes().into_iter().chain(part);
    match value {
        Json::Null => vec![0],
        Json::Integer(exact) => number(*exact as f64, exact - *exact as f64 as i128),
        Json::Float(near) => number(*near, 0),
        Json::String(text) => [&[2], text.as_bytes()].concat(),
        Json::Object(members) => {
            let parts = members.iter().flat_map(|(name, value)| [name.clone().into_bytes(), key(value)]);
            [3].into_iter().chain(parts.flat_map(sized)).collect()
        }
        Json::Array(values) => [4].into_iter().chain(values.iter().map(key).flat_map(sized)).collect(),
        Json::Bool(truth) => vec![5, u8::from(*truth)],
    }
}

/// A position in an array, from its start or from its end.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Index {
    First(usize),
    Last(usize),
}

#[derive(Debug)]
enum Leg {
    Member(String),
    Members,
    Element(Index),
    Elements,
}

/// A path such as `$.a[0]."b c"[*]`.
#[derive(Debug)]
pub(super) struct Path(Vec<Leg>);

impl Path {
    pub(super) fn parse(text: &str) -> Result<Self> {
        if text.contains("**") || text.contains(" to ") {
            return refuse(format!("`**` or a range in the JSON path {text:?}"));
        }
        Self::legs(text).map(Self).ok_or_else(|| Error::invalid(format!("invalid JSON path {text:?}")))
    }

    fn legs(text: &str) -> Option<Vec<Leg>> {
        let (mut rest, mut legs) = (text.trim().strip_prefix('$')?.trim_start(), Vec::new());
        while !rest.is_empty() {
            let (leg, after) = match rest.strip_prefix('[') {
                Some(inside) => inside
                    .split_once(']')
                    .and_then(|(index, after)| Some((Self::index(index.trim())?, after)))?,
                None => Self::member(rest.strip_prefix('.')?.trim_start())?,
            };
            legs.push(leg);
            rest = after.trim_start();
        }
        Some(legs)
    }

    fn index(text: &str) -> Option<Leg> {
        let number = |digits: &str| digits.trim().parse::<u32>().ok().map(|number| number as usize);
        Some(match text.strip_prefix("last").map(str::trim) {
            None if text == "*" => Leg::Elements,
            None => Leg::Element(Index::First(number(text)?)),
            Some("") => Leg::Element(Index::Last(0)),
            Some(back) => Leg::Element(Index::Last(number(back.strip_prefix('-')?)?)),
        })
    }

    fn member(text: &str) -> Option<(Leg, &str)> {
        if let Some(after) = text.strip_prefix('*') {
            return Some((Leg::Members, after));
        }
        if text.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
            let name = strings.next()?.ok()?;
            return Some((Leg::Member(name), &text[strings.byte_offset()..]));
        }
        let end = text.find(|it: char| !it.is_alphanumeric() && it != '_' && it != '$').unwrap_or(text.len());
        (end > 0 && !text.starts_with(|it: char| it.is_ascii_digit()))
            .then(|| (Leg::Member(text[..end].into()), &text[end..]))
    }

    pub(super) fn has_wildcard(&self) -> bool {
        self.0.iter().any(|leg| matches!(leg, Leg::Members | Leg::Elements))
    }

    /// The same path for printed documents, if it has only names and positions from the start.
    pub(super) fn printed(&self) -> Option<PrintedPath> {
        let step = |leg: &Leg| match leg {
            Leg::Member(name) => Some(Step::Member(Json::String(name.clone()).to_string())),
            Leg::Element(Index::First(at)) => Some(Step::Element(*at)),
            Leg::Element(Index::Last(_)) | Leg::Members | Leg::Elements => None,
        };
        self.0.iter().map(step).collect::<Option<_>>().map(PrintedPath)
    }

    /// The values that it leads to.
    pub(super) fn find<'a>(&self, document: &'a Json) -> Result<Vec<&'a Json>> {
        let mut found = vec![document];
        for leg in &self.0 {
            let mut next = Vec::new();
            for value in found {
                match (leg, value) {
                    (Leg::Member(name), Json::Object(members)) => next.extend(members.get(name)),
                    (Leg::Members, Json::Object(members)) => next.extend(members.values()),
                    (Leg::Elements, Json::Array(values)) => next.extend(values),
                    (Leg::Element(Index::First(at)), Json::Array(values)) => next.extend(values.get(*at)),
                    (Leg::Element(Index::Last(at)), Json::Array(values)) => {
                        next.extend(values.iter().nth_back(*at))
                    }
                    (Leg::Element(Index::First(0)), _) => next.push(value),
                    // TiDB and TiKV differ here.
                    (Leg::Element(Index::Last(0)), _) => return refuse("[last] of JSON that is no array"),
                    _ => {}
                }
            }
            found = next;
        }
        Ok(found)
    }
}
