//! Which rows of a pack a read sees, from the pack's own timestamps and the marks on it.

use std::sync::Arc;

use arrow::array::Array;
use tideline_safets::Timestamp;

use super::mask::Mask;
use crate::run::index::PackInfo;
use crate::run::{KeyColumn, Run};
use crate::segment::{Marked, Segment, Settled};
use crate::{HandleRange, Result};

/// What a pack's bounds say about a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Visibility {
    /// It sees no row.
    None,
    /// It sees every row.
    Whole,
    /// It comes after every change, so bitmaps that are kept say which rows it sees.
    Latest,
    /// It comes before some change.
    Past,
}

/// A run of a settled segment, and the part of the segment's range that is being scanned.
pub(super) struct Source {
    pub run: Arc<Run>,
    pub segment: Arc<Segment>,
    pub settled: Arc<Settled>,
    pub range: HandleRange,
}

impl Source {
    fn marked(&self, number: usize) -> Option<&Marked> {
        self.settled.packs.get(&(self.run.id(), number)).map(Arc::as_ref)
    }

    pub fn classify(&self, info: &PackInfo, number: usize, read_ts: Timestamp) -> Visibility {
        let newest_mark = self.marked(number).map(|marked| marked.newest);
        if read_ts < info.min_begin_ts || (info.ended == info.rows && read_ts >= info.max_end_ts) {
            Visibility::None
        } else if read_ts < info.max_begin_ts.max(info.max_end_ts) || Some(read_ts) < newest_mark {
            Visibility::Past
        } else if info.ended > 0 || newest_mark.is_some() {
            Visibility::Latest
        } else {
            Visibility::Whole
        }
    }

    /// The rows in range that a read sees. `None` is all of them.
    pub fn visible_rows(
        &self,
        info: &PackInfo,
        number: usize,
        read_ts: Timestamp,
        visibility: Visibility,
    ) -> Result<Option<Mask>> {
        let rows = self.run.clip(number, &self.range)?;
        if visibility == Visibility::Whole && rows.len() == info.rows {
            return Ok(None);
        }
        let mut mask = match self.marked(number) {
            None => Mask::all(info.rows),
            Some(marked) if marked.newest <= read_ts => marked.unmarked.clone(),
            Some(_) => self.segment.unmarked_at((self.run.id(), number), info.rows, read_ts)?,
        };
        if rows.len() < info.rows {
            mask.retain_range(rows);
        }
        if read_ts < info.max_begin_ts {
            mask.retain(self.run.timestamps(number, KeyColumn::BeginTs)?.values(), |begin_ts| {
                begin_ts <= read_ts.0
            });
        }
        if info.ended > 0 {
            let end_ts = self.run.timestamps(number, KeyColumn::EndTs)?;
            match end_ts.nulls() {
                Some(ended) if info.max_end_ts <= read_ts => mask.retain_bits(ended.inner(), false),
                Some(ended) => {
                    ended
                        .valid_indices()
                        .filter(|row| end_ts.value(*row) <= read_ts.0)
                        .for_each(|row| mask.clear(row));
                }
                None => mask.retain(end_ts.values(), |end_ts| end_ts > read_ts.0),
            }
        }
        Ok(Some(mask))
    }
}
