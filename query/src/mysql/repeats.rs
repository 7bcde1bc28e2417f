//! Finds the rows of a batch that repeat an earlier one, so that a function runs once for each value.
//!
//! Strings count as the same only if their views are, which those from one entry of a dictionary are.

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::datatypes::DataType;
use foldhash::HashMap;
use tideline_columnar::scan::bounds;

use super::Result;
use crate::stage::integers;

/// Among fewer rows there is little to save.
const LEAST_ROWS: usize = 64;
/// The search ends if there are this many values more than half of the rows so far.
const HEAD_START: usize = 256;

pub(super) struct Repeats {
    /// The first row with each value, NULL included.
    pub(super) firsts: Vec<u32>,
    /// For each row, the position of its value among those.
    pub(super) numbers: UInt32Array,
}

impl Repeats {
    /// `None` if too few rows repeat, or their type is not looked into.
    pub(super) fn of(array: &ArrayRef) -> Result<Option<Self>> {
        let views = match array.data_type() {
            _ if array.len() < LEAST_ROWS => return Ok(None),
            DataType::Utf8View => array.as_string_view().views(),
            DataType::BinaryView => array.as_binary_view().views(),
            integral if integers::is_integral(integral) => {
                return Ok(Self::of_integers(array, &integers::values(array)?));
            }
            _ => return Ok(None),
        };
        let mut known = HashMap::default();
        Ok(Self::number(array, |row, next| *known.entry(views[row]).or_insert(next), HEAD_START))
    }

    fn of_integers(array: &ArrayRef, values: &[i64]) -> Option<Self> {
        let (min, max) = bounds(&integers::valid(values, array.nulls()))?;
        let width = usize::try_from(max.abs_diff(min)).ok().filter(|width| *width < values.len())?;
        let mut known = vec![u32::MAX; width + 1];
        let number = |row: usize, next: u32| {
            let slot = &mut known[values[row].abs_diff(min) as usize];
            *slot = next.min(*slot);
            *slot
        };
        Self::number(array, number, width + 2)
    }

    /// `number` gives a row's value the next number unless it has one.
    fn number(
        array: &ArrayRef,
        mut number: impl FnMut(usize, u32) -> u32,
        head_start: usize,
    ) -> Option<Self> {
        let (mut firsts, mut numbers, mut null) = (Vec::new(), vec![0; array.len()], None);
        let nulls = array.nulls();
        for (row, own) in numbers.iter_mut().enumerate() {
            let next = firsts.len() as u32;
            *own = if nulls.is_some_and(|it| it.is_null(row)) {
                *null.get_or_insert(next)
            } else {
                number(row, next)
            };
            if *own == next {
                firsts.push(row as u32);
                if firsts.len() > head_start + row / 2 {
                    return None;
                }
            }
        }
        Some(Self { firsts, numbers: numbers.into() })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Date32Array, StringViewArray};
    use arrow::compute::take;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn each_row_is_the_first_with_its_number() {
        let mut rng = StdRng::seed_from_u64(1);
        for (values, repeats) in [(1, true), (40, true), (1 << 30, false)] {
            let days = (0..4000).map(|_| rng.random_bool(0.9).then(|| rng.random_range(0..values) - 7));
            let days = Date32Array::from_iter(days);
            let texts = StringViewArray::from_iter(days.iter().map(|day| Some(day?.to_string())));
            for array in [Arc::new(days) as ArrayRef, Arc::new(texts)] {
                let found = Repeats::of(&array).unwrap();
                assert_eq!(found.is_some(), repeats);
                let Some(Repeats { firsts, numbers }) = found else { continue };
                assert_eq!(firsts.len(), values as usize + 1);
                let distinct = take(&array, &UInt32Array::from(firsts), None).unwrap();
                assert_eq!(&take(&distinct, &numbers, None).unwrap(), &array);
            }
        }
    }
}
