//! The keys of one side of a join, as a bitmap by which a scan of the other side drops rows.
//!
//! Keys that lie close together have a bit each, and the set is exact. Others share bits by a hash, so that
//! about one stranger in sixteen passes too.

use arrow::datatypes::ArrowNativeType;
use multiversion::multiversion;

use super::Frame;
use super::mask::Mask;
use crate::with_offsets;

const WORD: u64 = 64;
/// A set is exact if that takes no more bits than this for each key.
const EXACT_BITS_PER_KEY: u64 = 64;
const HASHED_BITS_PER_KEY: u64 = 16;
/// 2^64 over the golden ratio, which spreads any run of integers evenly.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// A set of 64-bit integers. An unsigned one is the `i64` with its bits.
#[derive(Debug)]
pub struct KeySet {
    min: i64,
    max: i64,
    /// If it is not exact, by how much a hash is shifted to give a position.
    shift: Option<u32>,
    words: Vec<u64>,
    len: usize,
}

impl KeySet {
    /// Any set is exact that then takes no more than `spare_bytes`.
    pub fn new(keys: &[i64], spare_bytes: usize) -> KeySet {
        let (min, max) = bounds(keys).unwrap_or_default();
        let (count, span) = (keys.len() as u64, max.abs_diff(min));
        let (bits, shift) = match (count * HASHED_BITS_PER_KEY).next_power_of_two().max(WORD) {
            // The last bit stays clear, and stands for every value that is out of range.
            _ if span <= (count * EXACT_BITS_PER_KEY).max(spare_bytes as u64 * 8) => (span + 2, None),
            bits => (bits, Some(u64::BITS - bits.ilog2())),
        };
        let mut set = KeySet { min, max, shift, words: vec![0; bits.div_ceil(WORD) as usize], len: 0 };
        for key in keys {
            let (word, bit) = set.locate(*key);
            set.len += usize::from(set.words[word] & bit == 0);
            set.words[word] |= bit;
        }
        set
    }

    /// The number of bits that are set: that of the distinct keys if it is exact, and else nearly.
    pub fn count(&self) -> usize {
        self.len
    }

    /// Whether only its own keys pass.
    pub fn is_exact(&self) -> bool {
        self.shift.is_none()
    }

    /// The bitmap.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The position of a value's word, and its bit there.
    #[inline(always)]
    pub fn locate(&self, value: i64) -> (usize, u64) {
        let position = match self.shift {
            None => (value.wrapping_sub(self.min) as u64).min(self.words.len() as u64 * WORD - 1),
            Some(shift) => (value as u64).wrapping_mul(SPREAD) >> shift,
        };
        ((position / WORD) as usize, 1 << (position % WORD))
    }

    /// False only if no key lies from `low` to `high`.
    pub(super) fn touches(&self, low: i128, high: i128) -> bool {
        let (Ok(low), Ok(high)) = (i64::try_from(low), i64::try_from(high)) else { return true };
        let (low, high) = (low.max(self.min), high.min(self.max));
        let words = || &self.words[self.locate(low).0..=self.locate(high).0];
        low <= high && (!self.is_exact() || words().iter().any(|word| *word != 0))
    }

    pub(super) fn retain(&self, frame: &Frame, mask: &mut Mask) {
        let start = i128::from(frame.base as i64) - i128::from(self.min);
        let is_near = [start, frame.max - frame.base, self.words.len() as i128 * 64]
            .iter()
            .all(|it| it.abs() < 1 << 31);
        with_offsets!(&frame.offsets, offsets => match self.is_exact() && is_near {
            true => mask.retain_in_bitmap(offsets, start as u32, &self.words),
            false => mask.retain_by_lookup(offsets, |offset| {
                let (word, bit) = self.locate((frame.base as i64).wrapping_add(offset.as_usize() as i64));
                (self.words[word] & bit != 0).into()
            }),
        });
    }
}

/// The least and the greatest.
#[multiversion(targets("x86_64+avx2"))]
pub fn bounds<T: Copy + Ord>(values: &[T]) -> Option<(T, T)> {
    let (mut min, mut max) = (*values.first()?, *values.first()?);
    for value in values {
        (min, max) = (min.min(*value), max.max(*value));
    }
    Some((min, max))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array};
    use rand::prelude::*;

    use super::*;
    use crate::scan::{Narrow, NarrowValues};

    #[test]
    fn no_key_is_dropped_and_an_exact_set_passes_nothing_else() {
        let (mut rng, mut exact_sets) = (StdRng::seed_from_u64(3), 0);
        for _ in 0..400 {
            let centre = *[0, i64::MIN, i64::MAX, 1 << 31].choose(&mut rng).unwrap();
            let mut draw = |count| {
                let reach = 1i64 << [2, 7, 14, 30, 31, 62].choose(&mut rng).unwrap();
                Vec::from_iter((0..count).map(|_| centre.saturating_add(rng.random_range(-reach..reach))))
            };
            let (values, mut keys) = (draw(300), draw(40));
            keys.extend(values.iter().take(rng.random_range(0..2) * 9));
            let set = KeySet::new(&keys, 1 << 13);
            let array: ArrayRef = Arc::new(Int64Array::from(values.clone()));
            let NarrowValues::Integers(frame) = Narrow::new(&array).values else {
                panic!("integers have a frame")
            };
            let (mut mask, step) = (Mask::all(values.len()), *[1, 9].choose(&mut rng).unwrap());
            mask.retain_rows(|row| row % step == 0);
            set.retain(&frame, &mut mask);
            let expected =
                Vec::from_iter((0..300).step_by(step).filter(|row| keys.contains(&values[*row as usize])));
            assert!(expected.iter().all(|row| mask.indices().contains(row)), "{keys:?} in {values:?}");
            assert!(!set.is_exact() || mask.indices() == expected, "{keys:?} in {values:?}");
            assert!(expected.is_empty() || set.touches(frame.base, frame.max));
            exact_sets += usize::from(set.is_exact());
        }
        assert!((50..350).contains(&exact_sets), "{exact_sets} sets were exact");
    }
}
