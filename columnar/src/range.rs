//! Ranges of handles, which are byte strings in `memcmp` order.

/// The handles from `start` up to, but not including, `end`. Bounds need not be handles themselves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HandleRange {
    /// The least handle in the range. Empty for no bound.
    pub start: Vec<u8>,
    /// The least handle past the range. `None` for no bound.
    pub end: Option<Vec<u8>>,
}

impl HandleRange {
    /// Every handle.
    pub fn all() -> HandleRange {
        HandleRange { start: Vec::new(), end: None }
    }

    /// Whether `handle` is in the range.
    pub fn contains(&self, handle: &[u8]) -> bool {
        !self.starts_after(handle) && self.ends_after(handle)
    }

    /// Whether no handle is in the range.
    pub fn is_empty(&self) -> bool {
        !self.ends_after(&self.start)
    }

    /// The handles that are in both ranges.
    pub fn intersect(&self, other: &HandleRange) -> HandleRange {
        let end = self.end.iter().chain(&other.end).min().cloned();
        HandleRange { start: (&self.start).max(&other.start).clone(), end }
    }

    pub(crate) fn starts_after(&self, handle: &[u8]) -> bool {
        &self.start[..] > handle
    }

    pub(crate) fn ends_after(&self, handle: &[u8]) -> bool {
        self.end.as_deref().is_none_or(|end| end > handle)
    }

    /// Whether the range reaches into the handles from `first` to `last`, both included.
    pub(crate) fn touches(&self, first: &[u8], last: &[u8]) -> bool {
        !self.starts_after(last) && self.ends_after(first)
    }

    /// Whether the range holds all the handles from `first` to `last`.
    pub(crate) fn covers(&self, first: &[u8], last: &[u8]) -> bool {
        !self.starts_after(first) && self.ends_after(last)
    }
}
