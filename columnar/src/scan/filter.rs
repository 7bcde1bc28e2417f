//! Evaluating predicates on narrow columns.
//!
//! A literal is translated into the pack's terms once, as an offset or as a set of dictionary codes,
//! and the rows are then compared at their narrow width.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use arrow::array::{Array, BinaryArray};
use arrow::datatypes::{ArrowNativeType, ArrowNativeTypeOp};

use super::mask::Mask;
use super::{Frame, Narrow, NarrowValues, Offsets, Predicate, ValueSet};
use crate::value::ValueRef;
use crate::{Comparison, FloatKey, Result, Value, with_offsets};

/// Up to this many wanted offsets are compared with every row, which vectorises.
const FEW_OFFSETS: usize = 4;
/// More are looked up in a table if it has at most this many entries, and else searched for.
const TABLE_ENTRIES: u64 = 1 << 16;
/// Two columns whose values are less far apart than this are compared in 32 bits.
const NEAR: u128 = 1 << 31;

impl Predicate {
    /// Deselects the rows that do not pass. `narrow` gives a column of the pack.
    pub(super) fn retain(
        &self,
        mask: &mut Mask,
        narrow: &impl Fn(usize) -> Result<Arc<Narrow>>,
    ) -> Result<()> {
        if mask.is_empty() {
            return Ok(());
        }
        match self {
            Predicate::Range { column, low, high } => {
                narrow(*column)?.test(mask, false, |values, mask| values.retain_range(low, high, mask));
            }
            Predicate::In { column, values: set, negated } => {
                narrow(*column)?.test(mask, *negated, |values, mask| values.retain_in(set, mask));
            }
            Predicate::Among { column, keys } => narrow(*column)?.test(mask, false, |values, mask| {
                let NarrowValues::Integers(frame) = values else { unreachable!("integers have a frame") };
                keys.retain(frame, mask);
            }),
            Predicate::Like { column, pattern, negated } => {
                narrow(*column)?.test(mask, *negated, |values, mask| {
                    values.retain_strings(mask, |strings, mask| pattern.retain(strings, mask));
                })
            }
            Predicate::Test { column, test } => narrow(*column)?.test(mask, false, |values, mask| {
                values.retain_strings(mask, |strings, mask| {
                    mask.retain_rows(|row| test.passes(strings.value(row)))
                });
            }),
            Predicate::IsNull { column, negated } => match &narrow(*column)?.nulls {
                Some(nulls) => mask.retain_bits(nulls.inner(), *negated),
                None if *negated => {}
                None => mask.clear_all(),
            },
            Predicate::Columns { left, comparison, right } => {
                let (left, right) = (narrow(*left)?, narrow(*right)?);
                left.test(mask, false, |left, mask| {
                    right.test(mask, false, |right, mask| retain_compared(left, *comparison, right, mask));
                });
            }
            Predicate::All(parts) => parts.iter().try_for_each(|part| part.retain(mask, narrow))?,
            Predicate::Any(parts) => {
                let mut failed = mask.clone();
                for part in parts {
                    let mut passed = failed.clone();
                    part.retain(&mut passed, narrow)?;
                    failed.and_not(&passed);
                }
                mask.and_not(&failed);
            }
        }
        Ok(())
    }
}

impl Narrow {
    /// Deselects NULLs, then the rows that `retain` would deselect, or if `negated` those it would keep.
    fn test(&self, mask: &mut Mask, negated: bool, retain: impl FnOnce(&NarrowValues, &mut Mask)) {
        if let Some(nulls) = &self.nulls {
            mask.retain_bits(nulls.inner(), true);
        }
        if negated {
            let mut passed = mask.clone();
            retain(&self.values, &mut passed);
            mask.and_not(&passed);
        } else {
            retain(&self.values, mask);
        }
    }
}

impl NarrowValues {
    fn retain_range(&self, low: &Bound<Value>, high: &Bound<Value>, mask: &mut Mask) {
        let bounds = (low.as_ref().map(Value::borrowed), high.as_ref().map(Value::borrowed));
        match self {
            NarrowValues::Integers(frame) => match inclusive(bounds, frame.base, frame.max) {
                Some((low, high)) => {
                    frame.offsets.retain_between(frame.offset(low), frame.offset(high), mask)
                }
                None => mask.clear_all(),
            },
            NarrowValues::Floats(values) => match inclusive(bounds, i64::MIN.into(), i64::MAX.into()) {
                Some((low, high)) => {
                    let (low, high) = (low as i64, high as i64);
                    mask.retain(values, |value| (low..=high).contains(&FloatKey::new(value).rank()));
                }
                None => mask.clear_all(),
            },
            _ => self.retain_values(mask, |value| bounds.contains(&value)),
        }
    }

    fn retain_in(&self, set: &ValueSet, mask: &mut Mask) {
        let NarrowValues::Integers(frame) = self else {
            let set = set.values();
            return self.retain_values(mask, |value| {
                set.binary_search_by(|known| known.borrowed().cmp(&value)).is_ok()
            });
        };
        let inside = set.between(&Value::Integer(frame.base), &Value::Integer(frame.max));
        let wanted =
            Vec::from_iter(inside.iter().filter_map(|value| Some(frame.offset(value.borrowed().rank()?))));
        frame.offsets.retain_among(&wanted, frame.offset(frame.max), mask);
    }

    /// The way for any test: once for each dictionary entry, or else for each selected row.
    fn retain_values(&self, mask: &mut Mask, passes: impl Fn(ValueRef) -> bool) {
        match self {
            NarrowValues::Dictionary { .. } | NarrowValues::Strings(_) => {
                self.retain_strings(mask, |strings, mask| {
                    mask.retain_rows(|row| passes(ValueRef::Bytes(strings.value(row))));
                })
            }
            _ => mask.retain_rows(|row| self.with_value(row, &passes)),
        }
    }

    /// Runs a filter of strings on the rows, or on the dictionary if there is one.
    fn retain_strings(&self, mask: &mut Mask, retain: impl FnOnce(&BinaryArray, &mut Mask)) {
        match self {
            NarrowValues::Strings(strings) => retain(strings.bytes(), mask),
            NarrowValues::Dictionary { codes, entries } => {
                let mut passed = Mask::all(entries.bytes().len());
                retain(entries.bytes(), &mut passed);
                let wanted = Vec::from_iter(passed.indices().into_iter().map(u64::from));
                codes.retain_among(&wanted, entries.bytes().len() as u64 - 1, mask);
            }
            _ => unreachable!("only a column of strings is tested as strings"),
        }
    }

    /// Tests the value of a row that is not NULL.
    fn with_value(&self, row: usize, test: impl FnOnce(ValueRef) -> bool) -> bool {
        match self {
            NarrowValues::Integers(frame) => {
                test(ValueRef::Integer(frame.base + i128::from(frame.offsets.get(row))))
            }
            NarrowValues::Floats(values) => test(ValueRef::Float(FloatKey::new(values[row]))),
            NarrowValues::Dictionary { codes, entries } => {
                test(ValueRef::Bytes(entries.bytes().value(codes.get(row) as usize)))
            }
            NarrowValues::Strings(strings) => test(ValueRef::Bytes(strings.bytes().value(row))),
            NarrowValues::Wide(array) => Value::at(array, row).is_some_and(|value| test(value.borrowed())),
        }
    }
}

/// The least and greatest rank within the bounds and from `min` to `max`, if there is any.
fn inclusive((low, high): (Bound<ValueRef>, Bound<ValueRef>), min: i128, max: i128) -> Option<(i128, i128)> {
    let rank = |bound: Bound<ValueRef>, step, unbounded| match bound {
        Bound::Included(value) => value.rank(),
        Bound::Excluded(value) => value.rank()?.checked_add(step),
        Bound::Unbounded => Some(unbounded),
    };
    Some((rank(low, 1, min)?.max(min), rank(high, -1, max)?.min(max))).filter(|(low, high)| low <= high)
}

impl Frame {
    /// The offset of a value from `base` to `max`.
    fn offset(&self, value: i128) -> u64 {
        (value - self.base) as u64
    }
}

impl Offsets {
    /// Both bounds are included, and fit the width.
    fn retain_between(&self, low: u64, high: u64, mask: &mut Mask) {
        fn between<T: ArrowNativeTypeOp>(offsets: &[T], low: u64, high: u64, mask: &mut Mask) {
            let (low, span) = (T::usize_as(low as usize), T::usize_as((high - low) as usize));
            mask.retain(offsets, |offset| offset.sub_wrapping(low) <= span);
        }
        with_offsets!(self, offsets => between(offsets, low, high, mask));
    }

    /// `wanted` is sorted and distinct, and neither it nor any offset exceeds `max`.
    fn retain_among(&self, wanted: &[u64], max: u64, mask: &mut Mask) {
        fn among<T: ArrowNativeType>(offsets: &[T], wanted: &[u64], max: u64, mask: &mut Mask) {
            if wanted.len() <= FEW_OFFSETS {
                let few: [T; FEW_OFFSETS] =
                    std::array::from_fn(|i| T::usize_as(wanted[i % wanted.len()] as usize));
                mask.retain(offsets, |offset| few.iter().fold(false, |found, one| found | (*one == offset)));
            } else if max < TABLE_ENTRIES {
                let mut table = vec![false; max as usize + 1];
                wanted.iter().for_each(|offset| table[*offset as usize] = true);
                mask.retain_by_lookup(offsets, |offset| table[offset.as_usize()].into());
            } else {
                mask.retain_rows(|row| wanted.binary_search(&(offsets[row].as_usize() as u64)).is_ok());
            }
        }
        match wanted {
            [] => mask.clear_all(),
            [first, ..] if wanted[wanted.len() - 1] - first == wanted.len() as u64 - 1 => {
                self.retain_between(*first, wanted[wanted.len() - 1], mask);
            }
            _ => with_offsets!(self, offsets => among(offsets, wanted, max, mask)),
        }
    }
}

fn retain_compared(left: &NarrowValues, comparison: Comparison, right: &NarrowValues, mask: &mut Mask) {
    if let (NarrowValues::Integers(left), NarrowValues::Integers(right)) = (left, right)
        && left.max.max(right.max).abs_diff(left.base.min(right.base)) < NEAR
    {
        // The differences of two offsets that pass are one range, which may wrap around.
        let [less, equal, greater] = [-1, 0, 1].map(|sign| comparison.holds(sign.cmp(&0)));
        let first: i32 = if equal && !less {
            0
        } else if greater {
            1
        } else {
            i32::MIN
        };
        let last: i32 = if greater && !less {
            i32::MAX
        } else if equal {
            0
        } else {
            -1
        };
        let (start, span) =
            (first.wrapping_sub((left.base - right.base) as i32) as u32, last.wrapping_sub(first) as u32);
        return with_offsets!(&left.offsets, left => with_offsets!(&right.offsets, right => {
            mask.retain_pairs(left, right, move |a, b| {
                (a.as_usize() as u32).wrapping_sub(b.as_usize() as u32).wrapping_sub(start) <= span
            })
        }));
    }
    mask.retain_rows(|row| left.with_value(row, |a| right.with_value(row, |b| comparison.holds(a.cmp(&b)))));
}
