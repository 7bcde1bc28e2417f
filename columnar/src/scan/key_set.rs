//! The keys of one side of a join, as a bitmap by which a scan of the other side drops rows.
//!
//! Keys that lie close together have a bit each, and the set is exact. Others share bits by a hash, so that
//! about one stranger in sixteen passes too.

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
        let (words, base) = (&self.words[..], frame.base as i64);
        let has =
            |position: u64| words.get((position / WORD) as usize).map_or(0, |word| word >> (position % WORD));
        let start = base.wrapping_sub(self.min) as u64;
        with_offsets!(&frame.offsets, offsets => match self.shift {
            None => {
                let last = words.len() as u64 * WORD - 1;
                mask.retain_by_lookup(offsets, |offset| has(start.wrapping_add(widen(offset)).min(last)));
            }
            Some(shift) => mask.retain_by_lookup(offsets, |offset| {
                has((base as u64).wrapping_add(widen(offset)).wrapping_mul(SPREAD) >> shift)
            }),
        });
    }
}

fn widen(offset: impl Into<u64>) -> u64 {
    offset.into()
}

/// The least and the greatest.
#[multiversion(targets("x86_64+avx2"))]
pub fn bounds(values: &[i64]) -> Option<(i64, i64)> {
    let (mut min, mut max) = (i64::MAX, i64::MIN);
    for value in values {
        (min, max) = (min.min(*value), max.max(*value));
    }
    (min <= max).then_some((min, max))
}
