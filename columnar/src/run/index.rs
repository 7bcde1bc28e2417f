//! What is kept in memory about a run: a few bounds for each pack, and nothing for each row.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt64Array};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tideline_safets::Timestamp;

use super::KeyColumn;
use crate::files::owned::FileId;
use crate::key::OwnedKey;
use crate::stats::ColumnStats;
use crate::versions::Types;
use crate::{ColumnId, Config, HandleRange, Versions};

/// About what the two bounds of a string column take, beside the rest of its statistics.
const STRING_BOUNDS_BYTES: usize = 64;

/// The contents of a pack.
pub(crate) struct PackData {
    pub versions: Versions,
    /// When each was superseded within its run, if it was. A delete ends where it begins.
    end_ts: UInt64Array,
}

impl PackData {
    /// Cuts sorted versions into packs, keeping a row's versions together if they fit.
    pub fn cut(versions: &Versions, config: &Config) -> Vec<Versions> {
        let row_bytes = versions.data_bytes().div_ceil(versions.len().max(1)).max(1);
        let rows = (config.pack_bytes / row_bytes).clamp(1, config.pack_rows);
        let is_boundary = |row: &usize| {
            *row == versions.len() || versions.handles.value(*row) != versions.handles.value(row - 1)
        };
        let (mut packs, mut start) = (Vec::new(), 0);
        while start < versions.len() {
            let limit = (start + rows).min(versions.len());
            let end = (start + 1..=limit).rfind(is_boundary).unwrap_or(limit);
            packs.push(versions.slice(start..end));
            start = end;
        }
        packs
    }

    /// `before` is the last key of the pack before.
    pub fn new(versions: Versions, before: Option<&OwnedKey>) -> PackData {
        let ends = versions.superseded_at(0..versions.len(), before).enumerate();
        let end_ts = ends
            .map(
                |(row, end_ts)| {
                    if versions.deleted.value(row) { Some(versions.commit_ts[row]) } else { end_ts }
                },
            )
            .map(|end_ts| end_ts.map(|Timestamp(end_ts)| end_ts))
            .collect();
        PackData { versions, end_ts }
    }

    pub fn key_column(&self, column: KeyColumn) -> ArrayRef {
        match column {
            KeyColumn::Handle => Arc::new(self.versions.handles.clone()),
            KeyColumn::BeginTs => {
                Arc::new(UInt64Array::from_iter_values(self.versions.commit_ts.iter().map(|ts| ts.0)))
            }
            KeyColumn::EndTs => Arc::new(self.end_ts.clone()),
        }
    }

    pub fn describe(&self, types: &Types) -> PackInfo {
        let Versions { handles, commit_ts, deleted, .. } = &self.versions;
        let stats = |(id, stored)| ColumnStats::of(&self.versions.column(id, stored), deleted);
        PackInfo {
            rows: commit_ts.len(),
            bytes: self.versions.data_bytes(),
            deletes: deleted.count_set_bits(),
            ended: self.end_ts.len() - self.end_ts.null_count(),
            first: handles.value(0).to_vec(),
            last: self.versions.last_key(),
            min_begin_ts: commit_ts.iter().copied().fold(Timestamp::MAX, Timestamp::min),
            max_begin_ts: commit_ts.iter().copied().fold(Timestamp::ZERO, Timestamp::max),
            max_end_ts: Timestamp(arrow::compute::max(&self.end_ts).unwrap_or(0)),
            columns: types.iter().map(stats).collect(),
        }
    }
}

/// The statistics of a pack, which has at least one row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PackInfo {
    pub rows: usize,
    /// Uncompressed.
    pub bytes: usize,
    pub deletes: usize,
    /// Rows that have an `end_ts` within the run, deletes included.
    pub ended: usize,
    pub first: Vec<u8>,
    pub last: OwnedKey,
    pub min_begin_ts: Timestamp,
    pub max_begin_ts: Timestamp,
    /// Zero if no row has ended.
    pub max_end_ts: Timestamp,
    /// In the order of their ids.
    pub columns: Vec<ColumnStats>,
}

/// What the manifest says about a run: enough to place it and to plan compaction without I/O.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub id: FileId,
    pub rows: usize,
    pub bytes: usize,
    pub ended: usize,
    pub max_end_ts: Timestamp,
    pub first: Vec<u8>,
    pub last: Vec<u8>,
}

/// The packs of a run, of which there is at least one, and its columns.
pub(crate) struct Index {
    pub packs: Vec<PackInfo>,
    pub types: Types,
    ids: Vec<ColumnId>,
    totals: Vec<ColumnStats>,
}

impl Index {
    pub fn new(types: Types, packs: Vec<PackInfo>) -> Index {
        let mut totals = vec![ColumnStats::default(); types.0.len()];
        for pack in &packs {
            totals.iter_mut().zip(&pack.columns).for_each(|(total, stats)| total.add(stats));
        }
        Index { packs, ids: types.0.keys().copied().collect(), types, totals }
    }

    pub fn summary(&self, id: FileId) -> Summary {
        let sum = |field: fn(&PackInfo) -> usize| self.packs.iter().map(field).sum();
        Summary {
            id,
            rows: sum(|pack| pack.rows),
            bytes: sum(|pack| pack.bytes),
            ended: sum(|pack| pack.ended),
            max_end_ts: self.packs.iter().map(|pack| pack.max_end_ts).fold(Timestamp::ZERO, Timestamp::max),
            first: self.packs[0].first.clone(),
            last: self.packs[self.packs.len() - 1].last.handle.clone(),
        }
    }

    /// About the memory that it takes, with the bitmap that a segment may keep for each pack.
    pub fn memory_bytes(&self) -> usize {
        let columns = self.ids.len() * (size_of::<ColumnStats>() + STRING_BOUNDS_BYTES);
        let pack = |pack: &PackInfo| size_of::<PackInfo>() + 2 * pack.first.len() + pack.rows / 8 + columns;
        columns + self.packs.iter().map(pack).sum::<usize>()
    }

    /// Where a column is among the run's, if the run has it.
    pub fn position(&self, id: ColumnId) -> Option<usize> {
        self.ids.binary_search(&id).ok()
    }

    pub fn stored_type(&self, id: ColumnId) -> Option<&DataType> {
        self.types.0.get(&id)
    }

    pub fn stats(&self, number: usize, id: ColumnId) -> Cow<'_, ColumnStats> {
        self.stats_or_missing(id, &self.packs[number].columns, &self.packs[number..=number])
    }

    /// The statistics of a column over all packs.
    pub fn total(&self, id: ColumnId) -> Cow<'_, ColumnStats> {
        self.stats_or_missing(id, &self.totals, &self.packs)
    }

    fn stats_or_missing<'a>(
        &self,
        id: ColumnId,
        stats: &'a [ColumnStats],
        packs: &[PackInfo],
    ) -> Cow<'a, ColumnStats> {
        match self.position(id) {
            Some(position) => Cow::Borrowed(&stats[position]),
            None => Cow::Owned(ColumnStats::missing(
                packs.iter().map(|pack| (pack.rows - pack.deletes) as u64).sum(),
            )),
        }
    }

    /// The numbers of the packs that may hold a handle in `range`.
    pub fn overlapping(&self, range: &HandleRange) -> Range<usize> {
        let start = self.packs.partition_point(|pack| range.starts_after(&pack.last.handle));
        start..start + self.packs[start..].partition_point(|pack| range.ends_after(&pack.first))
    }
}
