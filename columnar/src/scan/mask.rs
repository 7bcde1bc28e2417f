//! A bit for each row of a pack, and the vectorised loops that clear them.
//!
//! Bits past the last row are always zero. Every loop skips words with no row selected, so each
//! predicate makes the next one cheaper.

use std::ops::Range;

use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::datatypes::ArrowNativeType;
use multiversion::multiversion;

const WORD: usize = 64;

/// The rows still selected.
#[derive(Clone, Debug)]
pub(crate) struct Mask {
    words: Vec<u64>,
    rows: usize,
}

impl Mask {
    pub fn none(rows: usize) -> Mask {
        Mask { words: vec![0; rows.div_ceil(WORD)], rows }
    }

    pub fn all(rows: usize) -> Mask {
        let mut words = vec![u64::MAX; rows.div_ceil(WORD)];
        if let Some(last) = words.last_mut() {
            *last >>= rows.next_multiple_of(WORD) - rows;
        }
        Mask { words, rows }
    }

    pub fn set(&mut self, row: usize) {
        self.words[row / WORD] |= 1 << (row % WORD);
    }

    pub fn clear(&mut self, row: usize) {
        self.words[row / WORD] &= !(1 << (row % WORD));
    }

    pub fn clear_all(&mut self) {
        self.words.fill(0);
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|word| *word == 0)
    }

    pub fn count(&self) -> usize {
        count(&self.words)
    }

    pub fn and(&mut self, other: &Mask) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word &= other);
    }

    pub fn and_not(&mut self, other: &Mask) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word &= !other);
    }

    /// Keeps the rows whose bit in `bits` equals `wanted`.
    pub fn retain_bits(&mut self, bits: &BooleanBuffer, wanted: bool) {
        let flip = if wanted { 0 } else { u64::MAX };
        self.words
            .iter_mut()
            .zip(bits.bit_chunks().iter_padded())
            .for_each(|(word, bits)| *word &= bits ^ flip);
    }

    pub fn retain_range(&mut self, rows: Range<usize>) {
        for (index, word) in self.words.iter_mut().enumerate() {
            let from = |row: usize| u64::MAX.unbounded_shl(row.saturating_sub(index * WORD) as u32);
            *word &= from(rows.start) & !from(rows.end);
        }
    }

    /// Asks about each selected row in turn, for tests that cannot be vectorised.
    pub fn retain_rows(&mut self, mut passes: impl FnMut(usize) -> bool) {
        for (index, word) in self.words.iter_mut().enumerate() {
            let mut left = *word;
            while left != 0 {
                let bit = left.trailing_zeros();
                *word &= !(u64::from(!passes(index * WORD + bit as usize)) << bit);
                left &= left - 1;
            }
        }
    }

    /// Keeps the rows whose value passes. The test must not branch.
    pub fn retain<T: Copy>(&mut self, values: &[T], passes: impl Fn(T) -> bool) {
        retain_pairs(&mut self.words, values, values, |value, _| passes(value));
    }

    /// Keeps the rows for whose value `lookup` has its lowest bit set. It must not branch, and cannot be vectorised.
    pub fn retain_by_lookup<T: Copy>(&mut self, values: &[T], lookup: impl Fn(T) -> u64) {
        retain_by_lookup(&mut self.words, values, lookup);
    }

    /// Keeps the rows for which `bitmap` has the bit at `start` plus their offset. The sum is taken in 32 bits, and
    /// one past the end stands for the last bit.
    #[allow(unsafe_code)]
    pub fn retain_in_bitmap<T: ArrowNativeType>(&mut self, offsets: &[T], start: u32, bitmap: &[u64]) {
        let last = u32::try_from(bitmap.len() * WORD - 1).expect("the bitmap has from 1 to 2^32 bits");
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("popcnt")
        {
            // SAFETY: the processor has these features.
            done += unsafe { gather_bits(&mut self.words, offsets, (start, last), bitmap) };
        }
        retain_by_lookup(&mut self.words[done..], &offsets[done * WORD..], move |offset| {
            let position = start.wrapping_add(offset.as_usize() as u32).min(last) as usize;
            bitmap[position / WORD] >> (position % WORD)
        });
    }

    /// As [`Mask::retain`], for a test of two columns.
    pub fn retain_pairs<T: Copy, U: Copy>(&mut self, left: &[T], right: &[U], passes: impl Fn(T, U) -> bool) {
        retain_pairs(&mut self.words, left, right, passes);
    }

    pub fn indices(&self) -> Vec<u32> {
        indices(&self.words)
    }

    pub fn into_buffer(self) -> BooleanBuffer {
        BooleanBuffer::new(Buffer::from_vec(self.words), 0, self.rows)
    }
}

#[multiversion(targets("x86_64+avx2+popcnt"))]
fn count(words: &[u64]) -> usize {
    words.iter().map(|word| word.count_ones() as usize).sum()
}

/// Writes positions a few at a time, past the last one if need be, so that the number of bits in
/// a word seldom decides a branch.
#[multiversion(targets("x86_64+avx2+popcnt+bmi1"))]
pub(super) fn indices(words: &[u64]) -> Vec<u32> {
    const BURST: usize = 4;
    let mut indices = vec![0; count(words) + BURST];
    let mut filled = 0;
    for (index, mut word) in words.iter().copied().enumerate() {
        let end = filled + word.count_ones() as usize;
        loop {
            for slot in &mut indices[filled..filled + BURST] {
                *slot = (index * WORD) as u32 + word.trailing_zeros();
                word &= word.wrapping_sub(1);
            }
            filled += BURST;
            if filled >= end {
                break;
            }
        }
        filled = end;
    }
    indices.truncate(filled);
    indices
}

#[multiversion(targets("x86_64+avx2+popcnt+bmi1"))]
fn retain_pairs<T: Copy, U: Copy>(words: &mut [u64], left: &[T], right: &[U], passes: impl Fn(T, U) -> bool) {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<WORD>(), right.as_chunks::<WORD>());
    for ((word, left), right) in words.iter_mut().zip(left).zip(right) {
        if *word != 0 {
            let mut passed = [0; WORD];
            for row in 0..WORD {
                passed[row] = u8::from(passes(left[row], right[row])).wrapping_neg();
            }
            *word &= top_bits(&passed);
        }
    }
    for (bit, (a, b)) in left_rest.iter().zip(right_rest).enumerate() {
        words[left.len()] &= !(u64::from(!passes(*a, *b)) << bit);
    }
}

#[multiversion(targets("x86_64+avx2+popcnt+bmi1+bmi2"))]
fn retain_by_lookup<T: Copy>(words: &mut [u64], values: &[T], lookup: impl Fn(T) -> u64) {
    /// With more rows of a word selected, it is quicker to look up all of them than to find those.
    const FEW_ROWS: u32 = 28;
    for (word, values) in words.iter_mut().zip(values.chunks(WORD)) {
        let (mut left, mut passed) = (*word, 0);
        match values.as_array::<WORD>() {
            Some(values) if left.count_ones() > FEW_ROWS => {
                for (row, value) in values.iter().enumerate() {
                    passed |= (lookup(*value) & 1) << row;
                }
            }
            _ => {
                while left != 0 {
                    let row = left.trailing_zeros();
                    passed |= (lookup(values[row as usize]) & 1) << row;
                    left &= left - 1;
                }
            }
        }
        *word &= passed;
    }
}

/// [`Mask::retain_in_bitmap`] for eight rows at a time. Returns the words that it has done: all but a last,
/// partial one.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,popcnt")]
#[allow(unsafe_code)]
fn gather_bits<T: ArrowNativeType>(
    words: &mut [u64],
    offsets: &[T],
    (start, last): (u32, u32),
    bitmap: &[u64],
) -> usize {
    use std::arch::x86_64::*;
    /// With more rows of a word selected, it is quicker to look up all of them than to find those.
    const FEW_ROWS: u32 = 12;
    assert!((last as usize) < bitmap.len() * WORD);
    let (starts, lasts, ones) =
        (_mm256_set1_epi32(start as i32), _mm256_set1_epi32(last as i32), _mm256_set1_epi32(31));
    let whole = offsets.as_chunks::<WORD>().0;
    for (word, offsets) in words.iter_mut().zip(whole) {
        let (mut left, mut passed) = (*word, 0);
        if left.count_ones() > FEW_ROWS {
            for (group, eight) in offsets.as_chunks::<8>().0.iter().enumerate() {
                let at = |row: usize| eight[row].as_usize() as i32;
                let offsets = _mm256_setr_epi32(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
                let positions = _mm256_min_epu32(_mm256_add_epi32(offsets, starts), lasts);
                // SAFETY: no position is past `last`, so each is in one of the bitmap's halves of a word.
                let halves = unsafe {
                    _mm256_i32gather_epi32::<4>(bitmap.as_ptr().cast(), _mm256_srli_epi32::<5>(positions))
                };
                let tops = _mm256_sllv_epi32(halves, _mm256_andnot_si256(positions, ones));
                passed |= (_mm256_movemask_ps(_mm256_castsi256_ps(tops)) as u64) << (group * 8);
            }
            left = 0;
        }
        while left != 0 {
            let row = left.trailing_zeros() as usize;
            let position = start.wrapping_add(offsets[row].as_usize() as u32).min(last) as usize;
            passed |= (bitmap[position / WORD] >> (position % WORD) & 1) << row;
            left &= left - 1;
        }
        *word &= passed;
    }
    whole.len()
}

/// Gathers the top bit of each byte. The compiler does not find this instruction by itself, and it
/// makes a filter several times faster.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline(always)]
fn top_bits(bytes: &[u8; WORD]) -> u64 {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_movemask_epi8};
    let mut bits = 0;
    for (index, sixteen) in bytes.as_chunks::<16>().0.iter().enumerate() {
        // SAFETY: every x86-64 processor has SSE2, and the load is of these 16 bytes, unaligned.
        let tops = unsafe { _mm_movemask_epi8(_mm_loadu_si128(sixteen.as_ptr().cast())) };
        bits |= (tops as u64) << (index * 16);
    }
    bits
}

#[cfg(not(target_arch = "x86_64"))]
use portable_top_bits as top_bits;

/// Gathers the top bit of each byte: one multiplication moves eight of them side by side.
#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn portable_top_bits(bytes: &[u8; WORD]) -> u64 {
    let mut bits = 0;
    for (index, eight) in bytes.as_chunks::<8>().0.iter().enumerate() {
        let tops = u64::from_le_bytes(*eight) & 0x8080_8080_8080_8080;
        bits |= (tops.wrapping_mul(0x0002_0408_1020_4081) >> 56) << (index * 8);
    }
    bits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_bits_are_gathered_in_order_on_every_architecture() {
        for bits in [0, u64::MAX, 1, 1 << 63, 0x0123_4567_89ab_cdef] {
            let bytes = std::array::from_fn(|row| ((bits >> row) as u8 & 1).wrapping_neg());
            assert_eq!((top_bits(&bytes), portable_top_bits(&bytes)), (bits, bits));
        }
    }
}
