//! The scalar functions that a query may call. One that is not in these tables is refused by name.

mod control;
pub(super) mod dates;
mod documents;
pub(super) mod intervals;
mod math;
mod strings;

use std::cell::Cell;
use std::ops::RangeInclusive;

use chrono::{DateTime, Utc};

pub(super) use self::control::case;
use super::{Result, Typed, aggregates, refuse};
use crate::Error;
use crate::session::Settings;

/// No upper limit on the number of arguments.
const MANY: usize = usize::MAX;

/// What functions know of the session.
pub(crate) struct Environment<'a> {
    pub(super) database: &'a str,
    pub(super) settings: &'a Settings,
    /// The statement's one time, once it has been asked for.
    now: Cell<Option<DateTime<Utc>>>,
}

impl<'a> Environment<'a> {
    pub(crate) fn new(database: &'a str, settings: &'a Settings) -> Self {
        Self { database, settings, now: Cell::new(None) }
    }

    fn now(&self) -> DateTime<Utc> {
        let now = self.now.get().unwrap_or_else(|| std::time::SystemTime::now().into());
        self.now.set(Some(now));
        now
    }

    /// Whether the time has gone into a constant.
    pub(crate) fn has_told_time(&self) -> bool {
        self.now.get().is_some()
    }
}

/// A call with a right number of arguments.
struct Call<'a> {
    name: &'a str,
    args: Vec<Typed>,
    environment: &'a Environment<'a>,
}

impl Call<'_> {
    fn arg(&self, position: usize) -> Typed {
        self.args[position].clone()
    }

    /// The arguments from `position` on, converted.
    fn rest(&self, position: usize, convert: impl Fn(Typed) -> Result<Typed>) -> Result<Vec<Typed>> {
        self.args[position..].iter().cloned().map(convert).collect()
    }

    /// An argument that decides the result's type. It is 0 if it is left out.
    fn constant(&self, position: usize) -> Result<i128> {
        match self.args.get(position).map(Typed::constant_int) {
            None => Ok(0),
            Some(Some(value)) => Ok(value),
            Some(None) => refuse(format!(
                "{} with an argument {} that is no constant integer",
                self.name.to_uppercase(),
                position + 1
            )),
        }
    }
}

/// A function's names with spaces between, how many arguments it takes, and how a call of it is made.
type Entry = (&'static str, RangeInclusive<usize>, fn(&Call<'_>) -> Result<Typed>);

fn entries() -> impl Iterator<Item = &'static Entry> {
    [control::FUNCTIONS, math::FUNCTIONS, strings::FUNCTIONS, dates::FUNCTIONS, documents::FUNCTIONS]
        .into_iter()
        .flatten()
}

/// The names of the scalar functions and the aggregates.
#[cfg(test)]
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    entries().flat_map(|(names, ..)| names.split(' ')).chain(aggregates::NAMES)
}

/// `name` is in lower case.
pub(super) fn call(name: &str, args: Vec<Typed>, environment: &Environment<'_>) -> Result<Typed> {
    match entries().find(|(names, ..)| names.split(' ').any(|known| known == name)) {
        Some((_, counts, make)) if counts.contains(&args.len()) => make(&Call { name, args, environment }),
        Some(_) => refuse(format!("{} with {} arguments", name.to_uppercase(), args.len())),
        None if aggregates::NAMES.contains(&name) => {
            Err(Error::invalid(format!("{} cannot be used here", name.to_uppercase())))
        }
        None => refuse(format!("function {}", name.to_uppercase())),
    }
}
