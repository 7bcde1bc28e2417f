//! What a scan hands out: some thousands of rows, of which the visible, passing ones are selected.
//!
//! No column is read until it is asked for, from the cache or else from its file.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, BinaryArray, RecordBatch, RecordBatchOptions};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::datatypes::SchemaRef;

use super::Narrow;
use super::mask::Mask;
use super::read::Reader;
use crate::run::Run;
use crate::{Error, Result};

/// A selection is given as indices if it has at most one row in this many.
const SPARSE: usize = 8;

/// The rows of a pack that are visible and pass the filter. Never empty.
#[derive(Clone, Debug)]
pub enum Selection {
    /// Every row.
    All,
    /// More than one row in eight: a bit for each row, from bit offset 0, in whole `u64` words whose
    /// spare bits are zero (`bitmap.inner().typed_data::<u64>()`).
    Bitmap(BooleanBuffer),
    /// A few rows, in ascending order.
    Indices(ScalarBuffer<u32>),
}

/// One pack of a scan. Columns are named by their position in [`ScanSpec::columns`](super::ScanSpec).
pub struct Pack {
    run: Arc<Run>,
    number: usize,
    readers: Arc<[Reader]>,
    rows: usize,
    selected: usize,
    selection: Selection,
    bitmap_indices: OnceLock<ScalarBuffer<u32>>,
}

impl Pack {
    /// `None` if the mask selects nothing.
    pub(super) fn new(
        run: &Arc<Run>,
        number: usize,
        readers: &Arc<[Reader]>,
        rows: usize,
        mask: Option<Mask>,
    ) -> Option<Pack> {
        let selected = mask.as_ref().map_or(rows, Mask::count);
        let selection = match mask {
            _ if selected == 0 => return None,
            Some(mask) if selected * SPARSE <= rows => Selection::Indices(mask.indices().into()),
            Some(mask) if selected < rows => Selection::Bitmap(mask.into_buffer()),
            _ => Selection::All,
        };
        let (run, readers) = (run.clone(), readers.clone());
        Some(Pack { run, number, readers, rows, selected, selection, bitmap_indices: OnceLock::new() })
    }

    /// The number of rows, selected or not: the length of each narrow column.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of selected rows: the length of each array and batch. At least 1.
    pub fn selected(&self) -> usize {
        self.selected
    }

    /// The selected rows.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// The selected rows in ascending order, worked out once. `None` if all are.
    pub fn indices(&self) -> Option<&ScalarBuffer<u32>> {
        match &self.selection {
            Selection::All => None,
            Selection::Bitmap(bitmap) => Some(
                self.bitmap_indices.get_or_init(|| super::mask::indices(bitmap.inner().typed_data()).into()),
            ),
            Selection::Indices(indices) => Some(indices),
        }
    }

    /// A whole column as it is cached. The shown type holds every selected value, but maybe not the others.
    pub fn narrow(&self, column: usize) -> Result<Arc<Narrow>> {
        let reader = self.readers.get(column);
        self.run.narrow(
            self.number,
            reader.ok_or_else(|| Error::Invalid(format!("no column {column} in the scan")))?,
        )
    }

    /// The selected rows of a column, in its shown type. Strings are views of the cached bytes.
    pub fn array(&self, column: usize) -> Result<ArrayRef> {
        self.narrow(column)?.widen(&self.readers[column].read.shown, self.indices())
    }

    /// The handles of the selected rows.
    pub fn handles(&self) -> Result<BinaryArray> {
        let all = self.run.handles(self.number)?;
        let Some(rows) = self.indices() else { return Ok(all) };
        Ok(BinaryArray::from_iter_values(rows.iter().map(|row| all.value(*row as usize))))
    }

    /// The selected rows of some columns, or of none. `schema` has a field of the shown type for each.
    pub fn batch(&self, schema: SchemaRef, columns: &[usize]) -> Result<RecordBatch> {
        let arrays = columns.iter().map(|column| self.array(*column)).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(self.selected));
        RecordBatch::try_new_with_options(schema, arrays, &options)
            .map_err(|error| Error::Invalid(error.to_string()))
    }
}
