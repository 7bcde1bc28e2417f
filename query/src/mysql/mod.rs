//! MySQL's SQL, as TiDB means it: the answer that TiDB would give, or an error that names what is unsupported.
//!
//! DataFusion's own SQL planner follows PostgreSQL, so it is not used. [`bind`] turns the syntax tree into a
//! logical plan in which every expression is [`Typed`]: it has its MySQL type, and its operands have been
//! converted by MySQL's rules. What the binder does not know, it refuses.
//!
//! DataFusion's operators are used where they provably mean the same, so that a filter still goes into the
//! scan and an aggregate is still fused. Everything else is a [`kernel`].

mod aggregates;
mod arithmetic;
pub(crate) mod bind;
mod calendar;
mod compare;
mod convert;
mod decimal;
pub(crate) mod functions;
mod json;
pub(crate) mod kernel;
mod logic;
mod printed;
mod repeats;
mod same;
mod text;
mod types;
mod unchecked;

pub(crate) use self::text::Assumption;
use self::types::{Type, Typed};
use crate::Error;

type Result<T, E = Error> = std::result::Result<T, E>;

/// The error for something that MySQL has and we do not.
fn refuse<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::unsupported(format!("{what} is not supported")))
}
