//! Searching sorted positions when the answer is probably near the start.

use std::ops::Range;

/// The first position in `range` for which `before` is false, or its end. `before` must be true of
/// a prefix. The cost is logarithmic in the distance covered, so a sorted series of searches, each
/// starting from the last answer, is never worse than a merge.
#[inline]
pub(crate) fn gallop(range: Range<usize>, before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut step) = (range.start, 1);
    while low + step <= range.end && before(low + step - 1) {
        low += step;
        step *= 2;
    }
    let mut high = (low + step - 1).min(range.end);
    while low < high {
        let middle = low + (high - low) / 2;
        if before(middle) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}
