//! Ranges of encoded keys, in which an empty end is unbounded.

use std::collections::BTreeMap;
use std::collections::btree_map::Range;
use std::ops::Bound::{Included, Unbounded};

use bytes::Bytes;
use tideline_proto::metapb::Region;

/// Whether `key` lies before the end of a range.
pub fn is_before(key: &[u8], end: &[u8]) -> bool {
    end.is_empty() || key < end
}

/// Whether the region has a key in the range.
pub fn overlaps(region: &Region, start: &[u8], end: &[u8]) -> bool {
    is_before(&region.start_key, end) && is_before(start, &region.end_key)
}

/// The entries of a map keyed by range starts, beginning with the last that starts at or before `key`.
pub fn from_floor<'a, T>(starts: &'a BTreeMap<Bytes, T>, key: &[u8]) -> Range<'a, Bytes, T> {
    let floor = starts.range::<[u8], _>((Unbounded, Included(key))).next_back();
    starts.range::<[u8], _>((floor.map_or(Unbounded, |(start, _)| Included(&start[..])), Unbounded))
}
