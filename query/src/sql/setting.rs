//! The session's variables. Each is one entry of [`VARIABLES`], which serves `SET`, `@@name` and headers.

use std::time::Duration;

use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{ContextModifier, Expr, ObjectName, Set, ValueWithSpan};

use crate::{Error, InvalidValues, ReadEngine, Settings};

struct Variable {
    name: &'static str,
    get: fn(&Settings) -> ScalarValue,
    /// Takes the value as text, without quotes. An error says what would have been taken.
    set: fn(&mut Settings, &str) -> Result<(), &'static str>,
}

/// TiDB's default `group_concat_max_len`.
pub(crate) const GROUP_CONCAT_BYTES: usize = 1024;

const VARIABLES: &[Variable] = &[
    Variable {
        name: "group_concat_max_len",
        get: |settings| (settings.group_concat_max_len.unwrap_or(GROUP_CONCAT_BYTES) as u64).into(),
        set: |settings, value| {
            settings.group_concat_max_len =
                Some(value.parse::<usize>().map_err(|_| "a number of bytes")?.max(4));
            Ok(())
        },
    },
    Variable {
        name: "max_execution_time",
        get: |settings| milliseconds(settings.max_execution_time.unwrap_or_default()),
        set: |settings, value| {
            settings.max_execution_time = Some(parse_milliseconds(value)?).filter(|limit| !limit.is_zero());
            Ok(())
        },
    },
    Variable {
        name: "read_engine",
        get: |settings| word_for(READ_ENGINES, settings.read_engine),
        set: |settings, value| {
            settings.read_engine = meaning_of(READ_ENGINES, value).ok_or("'replica' or 'rowstore'")?;
            Ok(())
        },
    },
    Variable {
        name: "tidb_current_ts",
        get: |settings| settings.current_ts.0.into(),
        set: |_, _| Err("set by START TRANSACTION READ ONLY"),
    },
    Variable {
        name: "tidb_read_staleness",
        get: |settings| (-settings.read_staleness.unwrap_or_default().as_secs().cast_signed()).into(),
        set: |settings, value| {
            let seconds = if value.is_empty() { Some(0) } else { value.parse::<i32>().ok() };
            let seconds =
                seconds.filter(|seconds| *seconds <= 0).ok_or("0 or a negative number of seconds")?;
            settings.read_staleness =
                (seconds < 0).then(|| Duration::from_secs(seconds.unsigned_abs().into()));
            Ok(())
        },
    },
    Variable {
        name: "tideline_invalid_values",
        get: |settings| word_for(INVALID_VALUES, settings.invalid_values),
        set: |settings, value| {
            settings.invalid_values = meaning_of(INVALID_VALUES, value).ok_or("'error' or 'null'")?;
            Ok(())
        },
    },
    Variable {
        name: "tideline_max_wait",
        get: |settings| milliseconds(settings.max_wait.unwrap_or_default()),
        set: |settings, value| {
            settings.max_wait = Some(parse_milliseconds(value)?).filter(|limit| !limit.is_zero());
            Ok(())
        },
    },
    Variable {
        name: "tideline_rowstore_fallback",
        get: |settings| i64::from(settings.rowstore_fallback).into(),
        set: |settings, value| {
            settings.rowstore_fallback = meaning_of(SWITCH, value).ok_or("ON or OFF")?;
            Ok(())
        },
    },
    Variable {
        name: "time_zone",
        get: |settings| settings.time_zone.to_string().into(),
        set: |settings, value| value.parse().map(|zone| settings.time_zone = zone),
    },
];

/// The words that a variable takes, each with its meaning.
type Words<T> = &'static [(&'static str, T)];

const SWITCH: Words<bool> =
    &[("on", true), ("1", true), ("true", true), ("off", false), ("0", false), ("false", false)];
const READ_ENGINES: Words<ReadEngine> =
    &[("replica", ReadEngine::Replica), ("rowstore", ReadEngine::Rowstore)];
const INVALID_VALUES: Words<InvalidValues> =
    &[("error", InvalidValues::Error), ("null", InvalidValues::Null)];

fn meaning_of<T: Copy>(words: Words<T>, value: &str) -> Option<T> {
    words.iter().find(|(word, _)| word.eq_ignore_ascii_case(value)).map(|(_, meaning)| *meaning)
}

fn word_for<T: PartialEq>(words: Words<T>, wanted: T) -> ScalarValue {
    words.iter().find(|(_, meaning)| *meaning == wanted).map(|(word, _)| *word).into()
}

fn parse_milliseconds(value: &str) -> Result<Duration, &'static str> {
    let millis: u32 = value.parse().map_err(|_| "a number of milliseconds")?;
    Ok(Duration::from_millis(millis.into()))
}

fn milliseconds(duration: Duration) -> ScalarValue {
    (duration.as_millis() as i64).into()
}

fn find(name: &str) -> Option<&'static Variable> {
    VARIABLES.iter().find(|variable| variable.name.eq_ignore_ascii_case(name))
}

impl Settings {
    /// The value of a variable, named without `@@` or a scope.
    pub fn variable(&self, name: &str) -> Option<ScalarValue> {
        find(name).map(|variable| (variable.get)(self))
    }

    /// The names of all variables.
    pub fn names() -> impl Iterator<Item = &'static str> {
        VARIABLES.iter().map(|variable| variable.name)
    }
}

/// A checked assignment.
#[derive(Clone)]
pub(crate) struct Setting {
    variable: &'static Variable,
    value: String,
}

impl Setting {
    /// `None` if there is no such variable. Without a value, it goes back to its default.
    pub(crate) fn new(name: &str, value: Option<&str>) -> Result<Option<Self>, Error> {
        let Some(variable) = find(name) else { return Ok(None) };
        let mut defaults = Settings::default();
        let value = value.map_or_else(|| (variable.get)(&defaults).to_string(), str::to_owned);
        let setting = Self { variable, value };
        setting.apply(&mut defaults).map(|()| Some(setting))
    }

    pub(crate) fn apply(&self, settings: &mut Settings) -> Result<(), Error> {
        let Self { variable: Variable { name, set, .. }, value } = self;
        set(settings, value)
            .map_err(|expected| Error::invalid(format!("{name} is {expected}, not '{value}'")))
    }
}

/// The assignments of a `SET`, or `None` if it names none of our variables.
pub(super) fn parse(set: &Set) -> Result<Option<Vec<Setting>>, Error> {
    let settings = match set {
        Set::SingleAssignment { scope, variable, values, .. } => {
            values.iter().map(|value| assignment(*scope, variable, value)).collect::<Result<Vec<_>, _>>()?
        }
        Set::MultipleAssignments { assignments } => assignments
            .iter()
            .map(|each| assignment(each.scope, &each.name, &each.value))
            .collect::<Result<Vec<_>, _>>()?,
        _ => return Ok(None),
    };
    if settings.iter().all(Option::is_none) {
        return Ok(None);
    }
    settings.into_iter().collect::<Option<_>>().map(Some).ok_or_else(unknown)
}

/// The refusal of a variable that is not ours.
pub(crate) fn unknown() -> Error {
    Error::invalid(format!("unknown setting: there are {}", Vec::from_iter(Settings::names()).join(", ")))
}

fn assignment(
    scope: Option<ContextModifier>,
    name: &ObjectName,
    value: &Expr,
) -> Result<Option<Setting>, Error> {
    let name = name.to_string().to_lowercase().replace('`', "");
    let name = name.trim_start_matches("@@");
    let (qualifier, name) = name.split_once('.').unwrap_or(("session", name));
    let value = match value {
        Expr::Identifier(word) if word.value.eq_ignore_ascii_case("default") => None,
        Expr::Value(ValueWithSpan { value, .. }) => value.clone().into_string().or(Some(value.to_string())),
        other => Some(other.to_string()),
    };
    let setting = Setting::new(name, value.as_deref())?;
    if setting.is_some()
        && (scope == Some(ContextModifier::Global) || !matches!(qualifier, "session" | "local"))
    {
        return Err(Error::invalid(format!("{name} can be set only for the session")));
    }
    Ok(setting)
}
