//! Narrows a scan to the handles that its filter allows, so that the gate asks only the regions touched.

use std::ops::Bound;

use tideline_codec::datum::Datum;
use tideline_codec::key::int_handle;
use tideline_columnar::HandleRange;
use tideline_columnar::scan::{Predicate, Value};

/// Integers from `low` to `high`, both included. It is empty if `low` is greater.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub(super) low: i128,
    pub(super) high: i128,
}

impl Span {
    const EMPTY: Self = Self { low: i128::MAX, high: i128::MIN };

    pub(super) fn count(self) -> u128 {
        if self.low > self.high { 0 } else { self.high.abs_diff(self.low).saturating_add(1) }
    }

    fn meet(self, other: Self) -> Self {
        Self { low: self.low.max(other.low), high: self.high.min(other.high) }
    }

    pub(super) fn hull(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    /// A part of this span with all its values that `predicate` can pass in the column at `position`.
    pub(super) fn passing(self, position: usize, predicate: &Predicate) -> Self {
        let limit = |bound: &Bound<Value>, step: i128| match bound {
            Bound::Included(Value::Integer(value)) => Some(*value),
            Bound::Excluded(Value::Integer(value)) => Some(value.saturating_add(step)),
            _ => None,
        };
        match predicate {
            Predicate::Range { column, low, high } if *column == position => self.meet(Self {
                low: limit(low, 1).unwrap_or(self.low),
                high: limit(high, -1).unwrap_or(self.high),
            }),
            Predicate::In { column, values, negated: false } if *column == position => {
                match (values.values().first(), values.values().last()) {
                    (Some(&Value::Integer(low)), Some(&Value::Integer(high))) => {
                        self.meet(Self { low, high })
                    }
                    _ => self,
                }
            }
            Predicate::All(parts) => parts.iter().fold(self, |span, part| span.passing(position, part)),
            Predicate::Any(parts) => {
                let spans = parts.iter().map(|part| self.passing(position, part));
                spans.filter(|span| span.count() > 0).fold(Self::EMPTY, Self::hull)
            }
            _ => self,
        }
    }
}

/// How a handle holds an integer column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Holding {
    /// It is nothing else.
    Whole,
    /// It starts with the column's sortable datum.
    First,
}

/// The values that the integer at the start of a clustered key can have in a passing row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyRange {
    span: Span,
    holding: Holding,
    unsigned: bool,
}

impl KeyRange {
    pub(crate) fn new<'a>(
        position: usize,
        (holding, unsigned): (Holding, bool),
        filter: impl Iterator<Item = &'a Predicate>,
    ) -> Self {
        let (low, high) = if unsigned { (0, u64::MAX.into()) } else { (i64::MIN.into(), i64::MAX.into()) };
        let span = filter.fold(Span { low, high }, |span, predicate| span.passing(position, predicate));
        Self { span, holding, unsigned }
    }

    /// The most rows that one partition of the table has in the range.
    pub(super) fn most_rows(self) -> u64 {
        self.span.count().try_into().ok().filter(|_| self.holding == Holding::Whole).unwrap_or(u64::MAX)
    }

    pub(crate) fn handles(self) -> Vec<HandleRange> {
        if self.holding == Holding::Whole {
            return self.whole_handles();
        }
        // `None` if no key of the type lies at or beyond `outside`.
        let bound = |key: i128, outside: i128| {
            let datum = match self.unsigned {
                true => u64::try_from(outside).ok().map(|_| Datum::Uint(key as u64)),
                false => i64::try_from(outside).ok().map(|_| Datum::Int(key as i64)),
            };
            let mut bytes = Vec::new();
            datum?.put_sortable(&mut bytes);
            Some(bytes)
        };
        let Span { low, high } = self.span;
        let range =
            || HandleRange { start: bound(low, low - 1).unwrap_or_default(), end: bound(high + 1, high + 1) };
        Vec::from_iter((low <= high).then(range))
    }

    /// An unsigned key is stored as the `i64` with the same bits, so those from 2^63 up sort first, and one
    /// range of keys may be two of handles.
    fn whole_handles(self) -> Vec<HandleRange> {
        let lower = Span { low: i64::MIN.into(), high: i64::MAX.into() };
        let upper = Span { low: lower.high + 1, high: u64::MAX.into() };
        let range = |Span { low, high }| HandleRange {
            start: if low as i64 == i64::MIN { Vec::new() } else { int_handle(low as i64).into() },
            end: (high as i64).checked_add(1).map(|end| int_handle(end).into()),
        };
        [lower, upper]
            .into_iter()
            .map(|half| half.meet(self.span))
            .filter(|span| span.count() > 0)
            .map(range)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use tideline_columnar::scan::Comparison;

    use super::*;

    #[test]
    fn handles_hold_exactly_the_keys_in_range() {
        let signed = [i64::MIN, i64::MIN + 1, -1, 0, 1, i64::MAX - 1, i64::MAX];
        for (holding, unsigned) in
            [Holding::Whole, Holding::First].into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let keys = signed.map(|key| if unsigned { i128::from(key as u64) } else { key.into() });
            for (low, high) in keys.iter().flat_map(|low| keys.iter().map(move |high| (*low, *high))) {
                let filter = [
                    Predicate::compare(0, Comparison::Gt, Value::Integer(low)),
                    Predicate::compare(0, Comparison::LtEq, Value::Integer(high)),
                    Predicate::compare(1, Comparison::Eq, Value::Integer(7)),
                ];
                let ranges = KeyRange::new(0, (holding, unsigned), filter.iter()).handles();
                for key in keys {
                    let mut handle = int_handle(key as i64).to_vec();
                    if holding == Holding::First {
                        let first = if unsigned { Datum::Uint(key as u64) } else { Datum::Int(key as i64) };
                        handle.clear();
                        [first, Datum::Int(7)].iter().for_each(|datum| datum.put_sortable(&mut handle));
                    }
                    let holds = |range: &&HandleRange| {
                        range.start <= handle && range.end.as_ref().is_none_or(|end| handle < *end)
                    };
                    let expected = usize::from(low < key && key <= high);
                    assert_eq!(ranges.iter().filter(holds).count(), expected, "{low} < {key} <= {high}");
                }
            }
        }
    }
}
