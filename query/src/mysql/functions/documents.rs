//! Functions of JSON documents.

use std::sync::Arc;

use tideline_codec::json::Json;

use super::{Call, Entry, MANY};
use crate::Error;
use crate::mysql::convert::to_text;
use crate::mysql::json::{self, Path, document, parse};
use crate::mysql::kernel::{Kernel, Out, Row};
use crate::mysql::printed::PrintedPath;
use crate::mysql::text::Text;
use crate::mysql::{Result, Type, Typed, refuse};

pub(super) const FUNCTIONS: &[Entry] = &[
    ("json_extract", 2..=MANY, extract),
    ("json_unquote", 1..=1, |call| {
        let ty = Type::Text(Text::LITERAL.with(Text::common(&call.args)?.coercibility));
        Ok(Kernel::new(call.name, [document(call.arg(0))?], ty).strict(|row| match row.bytes(0) {
            [b'"', inner @ .., b'"'] if inner.iter().all(|byte| !matches!(byte, b'"' | b'\\' | ..b' ')) => {
                Ok(inner.into())
            }
            [b'"', .., b'"'] => {
                Ok(serde_json::from_str::<String>(row.text(0)).map_err(Error::invalid)?.into())
            }
            other => Ok(other.into()),
        }))
    }),
    ("json_valid", 1..=1, |call| {
        Ok(Kernel::new(call.name, [document(call.arg(0))?], Type::Bool)
            .strict(|row| Ok(Json::parse(row.text(0)).is_ok().into())))
    }),
    ("json_length", 1..=2, |call| {
        within(call, 1, Type::INT, |value, _| {
            Ok(match value {
                Json::Array(values) => values.len(),
                Json::Object(members) => members.len(),
                _ => 1,
            }
            .into())
        })
    }),
    ("json_keys", 1..=2, |call| {
        within(call, 1, Type::Json, |value, _| {
            let Json::Object(members) = value else { return Ok(Out::Null) };
            Ok(Json::Array(members.keys().cloned().map(Json::String).collect()).to_string().into())
        })
    }),
    ("json_type", 1..=1, |call| {
        within(call, 1, Type::Text(Text::LITERAL), |value, _| Ok(type_name(value).into()))
    }),
    ("json_contains", 2..=3, |call| {
        within(call, 2, Type::Bool, |value, row| Ok(contains(value, &parse(row.text(1))?).into()))
    }),
    ("json_array", 1..=MANY, |call| {
        Ok(Kernel::new(call.name, call.rest(0, json::scalar)?, Type::Json).lenient(|row| {
            Ok(Json::Array((0..row.len()).map(|at| member(row, at)).collect::<Result<_>>()?)
                .to_string()
                .into())
        }))
    }),
    ("json_object", 2..=MANY, object),
];

/// The paths from `first` on.
fn paths(call: &Call<'_>, first: usize) -> Result<Arc<[Path]>> {
    let path = |arg: &Typed| {
        arg.constant_text().map_or_else(|| refuse("a JSON path that is not constant text"), Path::parse)
    };
    call.args[first..].iter().map(path).collect()
}

/// The only path, if it can be followed in the text of the first argument.
fn printed(call: &Call<'_>, paths: &[Path]) -> Option<PrintedPath> {
    let ([path], Type::Json) = (paths, &call.args[0].ty) else { return None };
    path.printed()
}

fn extract(call: &Call<'_>) -> Result<Typed> {
    let paths = paths(call, 1)?;
    let is_many = paths.len() > 1 || paths[0].has_wildcard();
    let kernel = Kernel::new(call.name, call.rest(0, document)?, Type::Json);
    if let Some(path) = printed(call, &paths) {
        return Ok(kernel.strict(move |row| Ok(path.find(row.text(0)).into())));
    }
    Ok(kernel.strict(move |row| {
        let whole = parse(row.text(0))?;
        let found = paths.iter().map(|path| path.find(&whole)).collect::<Result<Vec<_>>>()?.concat();
        Ok(match found.first() {
            Some(_) if is_many => Json::Array(found.into_iter().cloned().collect()).to_string().into(),
            only => only.map(ToString::to_string).into(),
        })
    }))
}

/// A function of the first argument, or of the part of it that the path at `position` leads to.
fn within(
    call: &Call<'_>,
    position: usize,
    ty: Type,
    body: fn(&Json, Row<'_>) -> Result<Out<'static>>,
) -> Result<Typed> {
    let paths = paths(call, position)?;
    if paths.iter().any(Path::has_wildcard) {
        return Err(Error::invalid(format!("the path of {} cannot have a *", call.name.to_uppercase())));
    }
    let printed = printed(call, &paths);
    Ok(Kernel::new(call.name, call.rest(0, document)?, ty).strict(move |row| {
        if let Some(path) = &printed {
            return path.find(row.text(0)).map_or(Ok(Out::Null), |part| body(&parse(part)?, row));
        }
        let whole = parse(row.text(0))?;
        let found = paths.first().map_or(Ok(vec![&whole]), |path| path.find(&whole))?;
        found.first().map_or(Ok(Out::Null), |value| body(value, row))
    }))
}

fn type_name(value: &Json) -> &'static str {
    match value {
        Json::Null => "NULL",
        Json::Bool(_) => "BOOLEAN",
        Json::Integer(number) if *number > i64::MAX.into() => "UNSIGNED INTEGER",
        Json::Integer(_) => "INTEGER",
        Json::Float(_) => "DOUBLE",
        Json::String(_) => "STRING",
        Json::Array(_) => "ARRAY",
        Json::Object(_) => "OBJECT",
    }
}

fn contains(whole: &Json, part: &Json) -> bool {
    match (whole, part) {
        (Json::Object(members), Json::Object(wanted)) => {
            wanted.iter().all(|(name, part)| members.get(name).is_some_and(|member| contains(member, part)))
        }
        (Json::Array(_), Json::Array(wanted)) => wanted.iter().all(|part| contains(whole, part)),
        (Json::Array(values), _) => values.iter().any(|value| contains(value, part)),
        _ => json::key(whole) == json::key(part),
    }
}

fn member(row: Row<'_>, at: usize) -> Result<Json> {
    if row.is_null(at) { Ok(Json::Null) } else { parse(row.text(at)) }
}

fn object(call: &Call<'_>) -> Result<Typed> {
    let (pairs, []) = call.args.as_chunks::<2>() else {
        return Err(Error::invalid("JSON_OBJECT takes pairs of arguments"));
    };
    let args = pairs.iter().cloned().flat_map(|[name, value]| [to_text(name), json::scalar(value)]);
    Ok(Kernel::new(call.name, args.collect::<Result<Vec<_>>>()?, Type::Json).lenient(|row| {
        let pair = |at| match row.is_null(at) {
            true => Err(Error::invalid("a JSON key cannot be NULL")),
            false => Ok((row.text(at).to_owned(), member(row, at + 1)?)),
        };
        Ok(Json::Object((0..row.len()).step_by(2).map(pair).collect::<Result<_>>()?).to_string().into())
    }))
}
