//! The variables that `SET` changes.

use std::time::Duration;

use datafusion::sql::sqlparser::ast::{ContextModifier, Expr, ObjectName, Set};

use crate::{Error, ReadEngine, Session};

/// A checked assignment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setting {
    ReadEngine(ReadEngine),
    MaxExecutionTime(Option<Duration>),
}

impl Setting {
    pub(crate) fn apply(self, session: &mut Session) {
        match self {
            Self::ReadEngine(engine) => session.read_engine = engine,
            Self::MaxExecutionTime(limit) => session.max_execution_time = limit,
        }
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
    match settings.into_iter().collect() {
        Some(settings) => Ok(Some(settings)),
        None => Err(Error::invalid("set read_engine and max_execution_time apart from other variables")),
    }
}

fn assignment(
    scope: Option<ContextModifier>,
    name: &ObjectName,
    value: &Expr,
) -> Result<Option<Setting>, Error> {
    let name = name.to_string().to_lowercase();
    let name = name.trim_start_matches("@@");
    let (qualifier, name) = name.split_once('.').unwrap_or(("session", name));
    let value = value.to_string().to_lowercase();
    let setting = match (name, value.trim_matches(['\'', '"'])) {
        ("read_engine", "replica" | "default") => Setting::ReadEngine(ReadEngine::Replica),
        ("read_engine", "rowstore") => Setting::ReadEngine(ReadEngine::Rowstore),
        ("read_engine", _) => {
            return Err(Error::invalid(format!("read_engine is 'replica' or 'rowstore', not {value}")));
        }
        ("max_execution_time", "0" | "default") => Setting::MaxExecutionTime(None),
        ("max_execution_time", millis) => {
            let millis: u32 = millis.parse().map_err(|_| {
                Error::invalid(format!("max_execution_time is a number of milliseconds, not {value}"))
            })?;
            Setting::MaxExecutionTime(Some(Duration::from_millis(millis.into())))
        }
        _ => return Ok(None),
    };
    if scope == Some(ContextModifier::Global) || !matches!(qualifier, "session" | "local") {
        return Err(Error::invalid(format!("{name} can be set only for the session")));
    }
    Ok(Some(setting))
}
