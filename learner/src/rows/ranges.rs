//! Between the two ways to name a stretch of rows: TiKV's encoded keys, and a table's handles.

use std::ops::Bound;

use bytes::Bytes;
use tideline_codec::key;
use tideline_columnar::{HandleRange, TableId};
use tideline_proto::metapb::Region;

/// A range of encoded keys. As in TiKV, an empty end is unbounded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KeyRange {
    pub(crate) start: Bytes,
    pub(crate) end: Bytes,
}

impl KeyRange {
    pub(crate) const NOTHING: Self = Self { start: Bytes::from_static(&[0]), end: Bytes::from_static(&[0]) };

    pub(crate) fn of_region(region: &Region) -> Self {
        Self { start: region.start_key.clone(), end: region.end_key.clone() }
    }

    pub(crate) fn of_rows(table: TableId, handles: &HandleRange) -> Self {
        let raw = Self::raw_keys(table, handles);
        Self { start: key::encode(&raw.start).into(), end: key::encode(&raw.end).into() }
    }

    pub(crate) fn raw_keys(table: TableId, handles: &HandleRange) -> std::ops::Range<Vec<u8>> {
        let end = handles.end.as_ref().map(|end| key::record(table.0, end));
        key::record(table.0, &handles.start)..end.unwrap_or_else(|| key::record_range(table.0).end)
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.ends_after(&self.start)
    }

    pub(crate) fn ends_after(&self, key: &[u8]) -> bool {
        self.end.is_empty() || *key < *self.end
    }

    pub(crate) fn contains(&self, key: &[u8]) -> bool {
        *self.start <= *key && self.ends_after(key)
    }

    pub(crate) fn encloses(&self, inner: &Self) -> bool {
        self.start <= inner.start && (self.end.is_empty() || !inner.end.is_empty() && inner.end <= self.end)
    }

    /// For `BTreeMap::range`, which panics on a range that runs backwards.
    pub(crate) fn bounds(&self) -> (Bound<Bytes>, Bound<Bytes>) {
        let end = self.end.clone().max(self.start.clone());
        let end = if self.end.is_empty() { Bound::Unbounded } else { Bound::Excluded(end) };
        (Bound::Included(self.start.clone()), end)
    }

    /// The handles of `table` in this range, unless there are none.
    pub(crate) fn handles(&self, table: TableId) -> Option<HandleRange> {
        let rows = key::record_range(table.0);
        let start = key::raw_bound(&self.start).max(rows.start.clone());
        let end = if self.end.is_empty() { rows.end.clone() } else { key::raw_bound(&self.end) };
        // A key between the table's first and last possible rows starts with their common prefix.
        let handle = |key: &[u8]| key[rows.start.len()..].to_vec();
        (start < end && start < rows.end)
            .then(|| HandleRange { start: handle(&start), end: (end < rows.end).then(|| handle(&end)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handles_of_table_7(start: &[u8], end: &[u8]) -> Option<(Vec<u8>, Option<Vec<u8>>)> {
        let encoded = |raw: &[u8]| if raw.is_empty() { Bytes::new() } else { key::encode(raw).into() };
        let handles = KeyRange { start: encoded(start), end: encoded(end) }.handles(TableId(7))?;
        Some((handles.start, handles.end))
    }

    #[test]
    fn region_bounds_become_handle_bounds() {
        let (first, next) = (key::table_prefix(7), key::table_prefix(8));
        let row = |handle: &[u8]| key::record(7, handle);
        assert_eq!(handles_of_table_7(b"", b""), Some((vec![], None)));
        assert_eq!(handles_of_table_7(&first, &next), Some((vec![], None)));
        assert_eq!(handles_of_table_7(&row(b"a"), &row(b"bc")), Some((b"a".into(), Some(b"bc".into()))));
        assert_eq!(handles_of_table_7(&first, &row(b"")), None);
        assert_eq!(handles_of_table_7(&next, b""), None);
        assert_eq!(handles_of_table_7(b"", &first), None);
    }
}
