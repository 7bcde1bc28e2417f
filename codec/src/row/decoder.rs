//! From rows to columns. This is the hot path of a table's first copy.
//!
//! Cells go straight into their columns. Between rows every column has the same length, so within a row a
//! column's length says whether it has had its cell, and a failed row is undone by cutting them all back.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::{BooleanBuffer, NullBuffer};

use super::layout::Handle;
use super::{RowLayout, Values, v2};
use crate::datum::Datum;
use crate::error::{bail, ensure};
use crate::schema::Storage;
use crate::{Error, Result, key};

/// Why a row was not decoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RowError {
    /// The row holds a column that the layout lacks. Widen the layout, or have it ignore the id.
    #[error("the row holds column {0}, which is not in the schema")]
    UnknownColumn(i64),
    /// The handle or the value breaks its format.
    #[error("malformed row: {0}")]
    Malformed(#[from] Error),
}

/// One column of the decoded rows.
#[derive(Debug, Clone)]
pub struct DecodedColumn {
    /// The column's id.
    pub id: i64,
    /// Of the column's stored type.
    pub values: ArrayRef,
    /// Set for the rows that lack the column, which are null in `values`; `None` if there are none.
    pub absent: Option<BooleanBuffer>,
}

/// Gathers rows of either format into columns.
pub struct RowDecoder {
    layout: Arc<RowLayout>,
    /// One for each of the layout's, in the same order.
    columns: Vec<Column>,
    len: usize,
}

impl RowDecoder {
    /// A decoder with no rows yet.
    pub fn new(layout: Arc<RowLayout>) -> Self {
        let columns = layout.columns.iter().map(|&(id, storage)| Column::new(id, storage)).collect();
        Self { layout, columns, len: 0 }
    }

    /// Adds a row, or fails and stays as it was.
    pub fn push(&mut self, handle: &[u8], value: &[u8]) -> Result<(), RowError> {
        let mut row =
            Row { layout: &self.layout, columns: &mut self.columns, index: self.len, next: 0, filled: 0 };
        let outcome = row.decode(handle, value);
        match outcome {
            Ok(()) => self.len += 1,
            Err(_) => self.columns.iter_mut().for_each(|column| column.truncate(self.len)),
        }
        outcome
    }

    /// Adds a row of NULLs, to stand for a deletion.
    pub fn push_empty(&mut self) {
        self.columns.iter_mut().for_each(Column::push_null);
        self.len += 1;
    }

    /// The number of rows since the last [`Self::finish`].
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes every column of the layout, in id order, and leaves the decoder empty.
    pub fn finish(&mut self) -> Vec<DecodedColumn> {
        let full = std::mem::replace(self, Self::new(Arc::clone(&self.layout)));
        full.columns.into_iter().map(Column::finish).collect()
    }
}

/// A row on its way into the columns.
struct Row<'a> {
    layout: &'a RowLayout,
    columns: &'a mut [Column],
    index: usize,
    /// The position after the last column found.
    next: usize,
    /// How many columns have their value.
    filled: usize,
}

impl Row<'_> {
    #[inline]
    fn decode(&mut self, handle: &[u8], value: &[u8]) -> Result<(), RowError> {
        match value {
            [v2::MAGIC, ..] => v2::for_each_cell(value, |id, cell| self.push_cell(id, cell))?,
            // An empty row of format 1 is a lone NULL flag, since TiKV takes no empty values.
            [0] => {}
            _ => self.decode_v1(value)?,
        }
        self.decode_handle(handle).map_err(|error| error.within("handle"))?;
        if self.filled < self.columns.len() {
            self.columns.iter_mut().filter(|column| column.len == self.index).for_each(Column::push_absent);
        }
        Ok(())
    }

    #[inline(always)]
    fn push_cell(&mut self, id: i64, cell: Option<&[u8]>) -> Result<(), RowError> {
        match (self.claim(id)?, cell) {
            (None, _) => {}
            (Some(column), None) => column.push_null(),
            (Some(column), Some(cell)) => {
                let datum = v2::read_cell(column.storage, cell).map_err(|error| column.blame(error))?;
                column.push(&datum)?;
            }
        }
        Ok(())
    }

    fn decode_v1(&mut self, mut value: &[u8]) -> Result<(), RowError> {
        while !value.is_empty() {
            let Datum::Int(id) = Datum::take(&mut value)? else { bail!("a column id is not an integer") };
            let datum = Datum::take(&mut value)?;
            if let Some(column) = self.claim(id)? {
                column.push(&datum)?;
            }
        }
        Ok(())
    }

    /// The column that a cell of the value goes to, or `None` if the cell is to be passed over.
    #[inline(always)]
    fn claim(&mut self, id: i64) -> Result<Option<&mut Column>, RowError> {
        let Some(position) = self.layout.position(id, self.next) else {
            return if self.layout.ignored.contains(&id) {
                Ok(None)
            } else {
                Err(RowError::UnknownColumn(id))
            };
        };
        self.next = position + 1;
        if matches!(self.layout.handle, Handle::Int(key) if key == id) {
            return Ok(None);
        }
        let column = &mut self.columns[position];
        ensure!(column.len == self.index, "column {id} comes twice");
        self.filled += 1;
        Ok(Some(column))
    }

    fn decode_handle(&mut self, mut handle: &[u8]) -> Result<()> {
        match &self.layout.handle {
            Handle::Hidden => key::parse_int_handle(handle).map(drop),
            Handle::Int(id) => {
                let value = key::parse_int_handle(handle)?;
                self.push_key_part(*id, |storage| match storage {
                    Storage::Unsigned => Datum::Uint(value.cast_unsigned()),
                    _ => Datum::Int(value),
                })
            }
            Handle::Common(ids) => ids.iter().try_for_each(|&id| {
                let datum = Datum::take(&mut handle)?;
                self.push_key_part(id, |_| datum)
            }),
        }
    }

    /// The value's copy of a key column wins: the key may hold only a prefix or a sort key.
    #[inline]
    fn push_key_part<'d>(&mut self, id: i64, datum: impl FnOnce(Storage) -> Datum<'d>) -> Result<()> {
        let position = self.layout.position(id, 0).expect("a layout has its handle's columns");
        let column = &mut self.columns[position];
        if column.len == self.index {
            self.filled += 1;
            column.push(&datum(column.storage))?;
        }
        Ok(())
    }
}

struct Column {
    id: i64,
    storage: Storage,
    values: Values,
    len: usize,
    /// Set for null rows. Both masks end at their last set bit, so an ordinary value touches neither.
    null: BooleanBufferBuilder,
    absent: BooleanBufferBuilder,
}

impl Column {
    fn new(id: i64, storage: Storage) -> Self {
        let (null, absent) = (BooleanBufferBuilder::new(0), BooleanBufferBuilder::new(0));
        Self { id, storage, values: Values::new(storage), len: 0, null, absent }
    }

    #[inline(always)]
    fn push(&mut self, datum: &Datum<'_>) -> Result<()> {
        if matches!(datum, Datum::Null) {
            self.push_null();
        } else {
            self.values.push(datum).map_err(|error| self.blame(error))?;
            self.len += 1;
        }
        Ok(())
    }

    fn push_null(&mut self) {
        mark(&mut self.null, self.len);
        self.len += 1;
        self.values.resize(self.len);
    }

    fn push_absent(&mut self) {
        mark(&mut self.absent, self.len);
        self.push_null();
    }

    /// Undoes a failed row, which has marked nothing absent yet.
    fn truncate(&mut self, len: usize) {
        self.len = len;
        self.values.resize(len);
        self.null.truncate(len);
    }

    #[cold]
    fn blame(&self, error: Error) -> Error {
        error.within(format_args!("column {}", self.id))
    }

    fn finish(self) -> DecodedColumn {
        let complete = |mut mask: BooleanBufferBuilder| {
            mask.resize(self.len);
            Some(mask.finish()).filter(|mask| mask.count_set_bits() > 0)
        };
        let nulls = complete(self.null).map(|null| NullBuffer::new(!&null));
        DecodedColumn { id: self.id, absent: complete(self.absent), values: self.values.finish(nulls) }
    }
}

fn mark(mask: &mut BooleanBufferBuilder, row: usize) {
    mask.resize(row);
    mask.append(true);
}
