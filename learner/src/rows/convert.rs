//! Gathers committed rows into batches of columnar versions, for the log and for snapshots alike.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::{BinaryBuilder, BooleanBufferBuilder};
use tideline_codec::row::{RowDecoder, RowError, RowLayout};
use tideline_columnar::{Column, ColumnId, TableId, Versions};
use tideline_safets::Timestamp;

use super::layouts::{Layouts, Lookup};

/// Why a version was not taken.
#[derive(Debug)]
pub(crate) enum Undecoded {
    /// Keep it, and offer it again once the schema is confirmed at its commit.
    NotYet,
    /// Its table is not one that we keep.
    UnknownTable,
    Malformed(String),
}

pub(crate) struct Converter {
    layouts: Arc<Layouts>,
    may_block: bool,
    open: BTreeMap<TableId, Batch>,
    sealed: Vec<(TableId, Versions)>,
    versions: usize,
    bytes: usize,
}

struct Batch {
    layout: Arc<RowLayout>,
    decoder: RowDecoder,
    handles: BinaryBuilder,
    commit_ts: Vec<Timestamp>,
    deleted: BooleanBufferBuilder,
}

impl Converter {
    const FULL_VERSIONS: usize = 16_384;
    const FULL_BYTES: usize = 2 << 20;

    pub(crate) fn new(layouts: Arc<Layouts>) -> Self {
        Self { layouts, may_block: false, open: BTreeMap::new(), sealed: Vec::new(), versions: 0, bytes: 0 }
    }

    /// One that waits while an earlier schema is read, for a caller that cannot offer a row again.
    pub(crate) fn blocking(layouts: Arc<Layouts>) -> Self {
        Self { may_block: true, ..Self::new(layouts) }
    }

    /// Adds one version, which is a deletion if it has no `row`.
    pub(crate) fn push(
        &mut self,
        table: TableId,
        handle: &[u8],
        commit_ts: Timestamp,
        row: Option<&[u8]>,
    ) -> Result<(), Undecoded> {
        let batch = match self.open.entry(table) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(Batch::new(self.layouts.lookup(table, commit_ts))?),
        };
        loop {
            match batch.push(handle, commit_ts, row) {
                Ok(()) => break,
                Err(RowError::UnknownColumn(column)) => {
                    let better = match self.layouts.improve(table, &batch.layout, column, commit_ts) {
                        Lookup::Asked if self.may_block => {
                            self.layouts.await_answer(table, column);
                            continue;
                        }
                        lookup => Batch::new(lookup)?,
                    };
                    self.sealed.extend(std::mem::replace(batch, better).finish().map(|done| (table, done)));
                }
                Err(error @ RowError::Malformed(_)) => return Err(Undecoded::Malformed(error.to_string())),
            }
        }
        self.versions += 1;
        self.bytes += handle.len() + row.map_or(0, <[u8]>::len);
        Ok(())
    }

    /// Whether it is time to [`Self::drain`].
    pub(crate) fn is_full(&self) -> bool {
        self.versions >= Self::FULL_VERSIONS || self.bytes >= Self::FULL_BYTES
    }

    /// Takes everything so far. Each table's versions come in the order in which they were pushed.
    pub(crate) fn drain(&mut self) -> Vec<(TableId, Versions)> {
        (self.versions, self.bytes) = (0, 0);
        let mut batches = std::mem::take(&mut self.sealed);
        let open = std::mem::take(&mut self.open).into_iter();
        batches.extend(open.filter_map(|(table, batch)| Some((table, batch.finish()?))));
        batches
    }
}

impl Batch {
    fn new(lookup: Lookup) -> Result<Self, Undecoded> {
        match lookup {
            Lookup::Use(layout) => Ok(Self {
                decoder: RowDecoder::new(layout.clone()),
                layout,
                handles: BinaryBuilder::with_capacity(0, 0),
                commit_ts: Vec::new(),
                deleted: BooleanBufferBuilder::new(0),
            }),
            Lookup::Unconfirmed | Lookup::Asked => Err(Undecoded::NotYet),
            Lookup::Absent => Err(Undecoded::UnknownTable),
            Lookup::Unusable(cause) => Err(Undecoded::Malformed(cause)),
        }
    }

    fn push(&mut self, handle: &[u8], commit_ts: Timestamp, row: Option<&[u8]>) -> Result<(), RowError> {
        match row {
            Some(row) => self.decoder.push(handle, row)?,
            None => self.decoder.push_empty(),
        }
        self.handles.append_value(handle);
        self.commit_ts.push(commit_ts);
        self.deleted.append(row.is_none());
        Ok(())
    }

    fn finish(mut self) -> Option<Versions> {
        let columns = self.decoder.finish().into_iter();
        let columns =
            columns.map(|done| Column { id: ColumnId(done.id), values: done.values, absent: done.absent });
        (!self.commit_ts.is_empty()).then(|| Versions {
            handles: self.handles.finish(),
            commit_ts: self.commit_ts,
            deleted: self.deleted.finish(),
            columns: columns.collect(),
        })
    }
}
