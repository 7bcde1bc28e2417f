//! Filters that a scan evaluates exactly, and what a pack's statistics say about them.
//!
//! A row passes only if the predicate is true of it in SQL's sense, so NULL passes nothing but
//! [`Predicate::IsNull`]. Columns are named by their position in [`ScanSpec::columns`](super::ScanSpec).

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use arrow::datatypes::DataType;

use super::key_set::KeySet;
use super::like::Pattern;
use super::read::Reader;
use crate::stats::ColumnStats;
use crate::{Comparison, Error, Result, Value};

/// A condition on a row. Literals must be in the column's own unit and scale: take them from an
/// array of its shown type with [`Value::at`].
#[derive(Clone, Debug)]
pub enum Predicate {
    /// The value lies between two bounds.
    Range {
        /// The column's position.
        column: usize,
        /// The lower bound.
        low: Bound<Value>,
        /// The upper bound.
        high: Bound<Value>,
    },
    /// `IN` or `NOT IN` a list without NULL.
    In {
        /// The column's position.
        column: usize,
        /// The list.
        values: ValueSet,
        /// `NOT IN`.
        negated: bool,
    },
    /// The set has the value's bit, on a column of integers, dates or times.
    Among {
        /// The column's position.
        column: usize,
        /// The set.
        keys: Arc<KeySet>,
    },
    /// `IS NULL` or `IS NOT NULL`.
    IsNull {
        /// The column's position.
        column: usize,
        /// `IS NOT NULL`.
        negated: bool,
    },
    /// Case-sensitive `LIKE` or `NOT LIKE`, on a column shown as `Utf8View`.
    Like {
        /// The column's position.
        column: usize,
        /// The pattern.
        pattern: Arc<Pattern>,
        /// `NOT LIKE`.
        negated: bool,
    },
    /// Any test of a string, such as a comparison under a collation. It runs once for each distinct string of a
    /// pack that has a dictionary.
    Test {
        /// The column's position.
        column: usize,
        /// The test.
        test: StringTest,
    },
    /// Compares two columns of the same shown type.
    Columns {
        /// The position of the column on the left.
        left: usize,
        /// The operator.
        comparison: Comparison,
        /// The position of the column on the right.
        right: usize,
    },
    /// `AND`.
    All(Vec<Predicate>),
    /// `OR`.
    Any(Vec<Predicate>),
}

/// Whether a string passes. It is cheap to clone.
#[derive(Clone)]
pub struct StringTest(Arc<Passes>);

type Passes = dyn Fn(&[u8]) -> bool + Send + Sync;

impl StringTest {
    pub(super) fn passes(&self, string: &[u8]) -> bool {
        self.0(string)
    }
}

impl std::fmt::Debug for StringTest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("StringTest")
    }
}

/// Sorted, distinct values. Collect it from an iterator; it is cheap to clone.
#[derive(Clone, Debug)]
pub struct ValueSet(Arc<[Value]>);

impl FromIterator<Value> for ValueSet {
    fn from_iter<I: IntoIterator<Item = Value>>(values: I) -> ValueSet {
        let mut values = Vec::from_iter(values);
        values.sort_unstable();
        values.dedup();
        ValueSet(values.into())
    }
}

impl ValueSet {
    /// The values, in order.
    pub fn values(&self) -> &[Value] {
        &self.0
    }

    /// The values from `min` to `max`, both included.
    pub(super) fn between(&self, min: &Value, max: &Value) -> &[Value] {
        let rest = &self.0[self.0.partition_point(|value| value < min)..];
        &rest[..rest.partition_point(|value| value <= max)]
    }
}

/// Which rows of a pack pass, as far as its statistics tell. `AND` is the least and `OR` the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    None,
    Unknown,
    All,
}

impl Verdict {
    fn of(none: bool, all: bool) -> Verdict {
        match (none, all) {
            (true, _) => Verdict::None,
            (false, true) => Verdict::All,
            (false, false) => Verdict::Unknown,
        }
    }

    fn negated_if(self, negated: bool) -> Verdict {
        if negated { Verdict::of(self == Verdict::All, self == Verdict::None) } else { self }
    }

    /// Extends a verdict on the bounds of a column's values to its NULLs, which never pass.
    fn on(stats: &ColumnStats, judge: impl FnOnce(&Value, &Value) -> Verdict) -> Verdict {
        match &stats.bounds {
            None => Verdict::None,
            Some((min, max)) if stats.nulls == 0 => judge(min, max),
            Some((min, max)) => judge(min, max).min(Verdict::Unknown),
        }
    }
}

impl Predicate {
    /// Compares a column with a literal.
    pub fn compare(column: usize, comparison: Comparison, value: Value) -> Predicate {
        let range = |low, high| Predicate::Range { column, low, high };
        match comparison {
            Comparison::Eq => range(Bound::Included(value.clone()), Bound::Included(value)),
            Comparison::NotEq => {
                Predicate::In { column, values: ValueSet::from_iter([value]), negated: true }
            }
            Comparison::Lt => range(Bound::Unbounded, Bound::Excluded(value)),
            Comparison::LtEq => range(Bound::Unbounded, Bound::Included(value)),
            Comparison::Gt => range(Bound::Excluded(value), Bound::Unbounded),
            Comparison::GtEq => range(Bound::Included(value), Bound::Unbounded),
        }
    }

    /// Tests the strings of a column.
    pub fn test(column: usize, passes: impl Fn(&[u8]) -> bool + Send + Sync + 'static) -> Predicate {
        Predicate::Test { column, test: StringTest(Arc::new(passes)) }
    }

    /// Refuses a predicate whose columns or literals do not suit the scan.
    pub(super) fn check(&self, readers: &[Reader]) -> Result<()> {
        let holds = |column: &usize, literals: [Option<&Value>; 2]| {
            readers
                .get(*column)
                .is_some_and(|reader| literals.iter().flatten().all(|v| v.belongs_to(&reader.stored)))
        };
        let shown = |column: &usize| readers.get(*column).map(|reader| &reader.read.shown);
        let suits = match self {
            Predicate::Range { column, low, high } => holds(column, [limit(low), limit(high)]),
            Predicate::In { column, values, .. } => holds(column, [values.0.first(), values.0.last()]),
            Predicate::Among { column, .. } => readers.get(*column).is_some_and(|it| it.stored.is_integer()),
            Predicate::IsNull { column, .. } => shown(column).is_some(),
            Predicate::Like { column, .. } | Predicate::Test { column, .. } => {
                shown(column) == Some(&DataType::Utf8View)
            }
            Predicate::Columns { left, right, .. } => shown(left).is_some() && shown(left) == shown(right),
            Predicate::All(parts) | Predicate::Any(parts) => {
                return parts.iter().try_for_each(|part| part.check(readers));
            }
        };
        if suits {
            Ok(())
        } else {
            Err(Error::Invalid(format!("{self:?} does not suit the columns scanned")))
        }
    }

    /// Judges a pack by the statistics of the scan's columns.
    pub(super) fn verdict(&self, stats: &[Cow<ColumnStats>]) -> Verdict {
        match self {
            Predicate::Range { column, low, high } => Verdict::on(&stats[*column], |min, max| {
                let (above, below) = ((low.as_ref(), Bound::Unbounded), (Bound::Unbounded, high.as_ref()));
                Verdict::of(
                    !above.contains(max) || !below.contains(min),
                    above.contains(min) && below.contains(max),
                )
            }),
            Predicate::In { column, values, negated } => Verdict::on(&stats[*column], |min, max| {
                Verdict::of(values.between(min, max).is_empty(), min == max).negated_if(*negated)
            }),
            Predicate::Among { column, keys } => Verdict::on(&stats[*column], |min, max| match (min, max) {
                (Value::Integer(min), Value::Integer(max)) => Verdict::of(!keys.touches(*min, *max), false),
                _ => Verdict::Unknown,
            }),
            Predicate::IsNull { column, negated } => {
                let stats = &stats[*column];
                Verdict::of(stats.nulls == 0, stats.bounds.is_none()).negated_if(*negated)
            }
            Predicate::Like { column, pattern, negated } => Verdict::on(&stats[*column], |min, max| {
                let none = matches!((min, max), (Value::Bytes(min), Value::Bytes(max)) if pattern.excludes(min, max));
                Verdict::of(none, false).negated_if(*negated)
            }),
            Predicate::Test { column, test } => Verdict::on(&stats[*column], |min, max| match min {
                // Bounds that were cut short are never equal.
                Value::Bytes(only) if min == max => Verdict::of(!test.passes(only), true),
                _ => Verdict::Unknown,
            }),
            Predicate::Columns { left, comparison, right } => Verdict::on(&stats[*left], |min, max| {
                Verdict::on(&stats[*right], |other_min, other_max| {
                    let possible = min.cmp(other_max)..=max.cmp(other_min);
                    let orders = [Ordering::Less, Ordering::Equal, Ordering::Greater];
                    let may_be =
                        |truth| orders.iter().any(|o| possible.contains(o) && comparison.holds(*o) == truth);
                    Verdict::of(!may_be(true), !may_be(false))
                })
            }),
            Predicate::All(parts) => {
                parts.iter().map(|part| part.verdict(stats)).min().unwrap_or(Verdict::All)
            }
            Predicate::Any(parts) => {
                parts.iter().map(|part| part.verdict(stats)).max().unwrap_or(Verdict::None)
            }
        }
    }

    /// Orders predicates by what they take for a row: those that vectorise, then lookups, then patterns.
    pub(super) fn cost(&self) -> u8 {
        match self {
            Predicate::Range { .. } | Predicate::In { .. } | Predicate::IsNull { .. } => 0,
            Predicate::Columns { .. } => 1,
            Predicate::Among { .. } => 2,
            Predicate::Like { .. } | Predicate::Test { .. } => 3,
            Predicate::All(parts) | Predicate::Any(parts) => parts.iter().map(Self::cost).max().unwrap_or(0),
        }
    }

    /// Rewrites a conjunction so that a column's two bounds take one pass.
    pub(super) fn arrange(filter: Vec<Predicate>) -> Vec<Predicate> {
        let mut arranged: Vec<Predicate> = Vec::with_capacity(filter.len());
        for predicate in filter {
            if !arranged.iter_mut().any(|earlier| earlier.absorb(&predicate)) {
                arranged.push(predicate);
            }
        }
        arranged
    }

    /// Takes over `other` if that only supplies the bound that this range lacks.
    fn absorb(&mut self, other: &Predicate) -> bool {
        let (Predicate::Range { column, low, high }, Predicate::Range { column: same, low: from, high: to }) =
            (self, other)
        else {
            return false;
        };
        match (low, high, from, to) {
            _ if column != same => return false,
            (open @ Bound::Unbounded, _, bound, Bound::Unbounded)
            | (_, open @ Bound::Unbounded, Bound::Unbounded, bound) => *open = bound.clone(),
            _ => return false,
        }
        true
    }
}

fn limit(bound: &Bound<Value>) -> Option<&Value> {
    match bound {
        Bound::Included(value) | Bound::Excluded(value) => Some(value),
        Bound::Unbounded => None,
    }
}
