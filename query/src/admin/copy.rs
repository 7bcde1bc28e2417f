//! The statements that have regions copied again, or hold their copying back.

use std::num::NonZeroU64;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt64Array};
use tideline_learner::CopyLimit;

/// A change to how fast regions are copied.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Pause,
    Resume,
    /// To this many bytes a second, or to none.
    Limit(Option<NonZeroU64>),
}

impl Change {
    pub(super) fn apply(self, limit: &mut CopyLimit) {
        match self {
            Self::Pause => limit.is_paused = true,
            Self::Resume => limit.is_paused = false,
            Self::Limit(rate) => limit.bytes_per_second = rate,
        }
    }
}

/// The answer to a [`Change`]: what is now in force.
pub(super) fn limited(limit: CopyLimit) -> RecordBatch {
    let rate = UInt64Array::from(vec![limit.bytes_per_second.map(NonZeroU64::get)]);
    row([
        ("paused", Arc::new(BooleanArray::from(vec![limit.is_paused])), false),
        ("bytes_per_second", Arc::new(rate), true),
    ])
}

/// The answer to a resync: how many regions are to be copied.
pub(super) fn resynced(regions: usize) -> RecordBatch {
    row([("regions", Arc::new(UInt64Array::from(vec![regions as u64])), false)])
}

fn row<const N: usize>(columns: [(&str, ArrayRef, bool); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns).expect("each column has one row")
}
