//! Batches of row versions.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat;
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type};
use arrow::error::ArrowError;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tideline_safets::Timestamp;

use crate::key::{Handle, Key, OwnedKey};
use crate::{Error, Result};

/// A column's id. Its stored type never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ColumnId(pub i64);

impl fmt::Display for ColumnId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// One column of some [`Versions`].
#[derive(Clone, Debug)]
pub struct Column {
    /// Which column it is.
    pub id: ColumnId,
    /// `Int64`, `UInt64`, `Float64`, `Decimal128`, `Decimal256` or `Binary`.
    pub values: ArrayRef,
    /// The rows that lack the column, which is not the same as holding NULL. They are null in `values`.
    pub absent: Option<BooleanBuffer>,
}

/// Committed versions of rows. Every field has one entry for each.
#[derive(Clone, Debug)]
pub struct Versions {
    /// Which row it is a version of.
    pub handles: BinaryArray,
    /// When it became visible.
    pub commit_ts: Vec<Timestamp>,
    /// Whether it deletes the row. If so, its values are never read.
    pub deleted: BooleanBuffer,
    /// The values. A column that is left out is absent from every row.
    pub columns: Vec<Column>,
}

/// The stored type of each column.
#[derive(Clone, Debug, Default)]
pub(crate) struct Types(pub BTreeMap<ColumnId, DataType>);

impl Types {
    /// Adds columns, or none of them if one has changed its type.
    pub fn extend<'a>(&mut self, columns: impl Iterator<Item = (ColumnId, &'a DataType)>) -> Result<()> {
        let mut new = Vec::new();
        for (id, stored) in columns {
            match self.0.get(&id) {
                None => new.push((id, stored.clone())),
                Some(known) if known == stored => {}
                Some(known) => {
                    return Err(Error::Invalid(format!("column {id} was {known}, and is now {stored}")));
                }
            }
        }
        self.0.extend(new);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (ColumnId, &DataType)> {
        self.0.iter().map(|(id, stored)| (*id, stored))
    }
}

impl Column {
    /// A column that all of `rows` rows lack.
    pub(crate) fn missing(id: ColumnId, stored: &DataType, rows: usize) -> Column {
        Column { id, values: new_null_array(stored, rows), absent: Some(BooleanBuffer::new_set(rows)) }
    }

    fn check(&self, rows: usize) -> Result<(), String> {
        let Column { values, absent, .. } = self;
        if values.len() != rows || absent.as_ref().is_some_and(|absent| absent.len() != rows) {
            return Err(format!("does not have {rows} rows"));
        }
        if absent.as_ref().is_some_and(|absent| absent.set_indices().any(|row| values.is_valid(row))) {
            return Err("has a value in a row from which it is absent".into());
        }
        // Parquet would silently cut off the digits that exceed a decimal's precision.
        match values.data_type() {
            DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Binary => Ok(()),
            DataType::Decimal128(digits, 0..) => {
                values.as_primitive::<Decimal128Type>().validate_decimal_precision(*digits)
            }
            DataType::Decimal256(digits, 0..) => {
                values.as_primitive::<Decimal256Type>().validate_decimal_precision(*digits)
            }
            other => return Err(format!("is of type {other}, which is not a stored type")),
        }
        .map_err(|error| format!("exceeds its precision: {error}"))
    }
}

impl Versions {
    /// The number of versions.
    pub fn len(&self) -> usize {
        self.commit_ts.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.commit_ts.is_empty()
    }

    /// Checks what the field comments promise.
    pub(crate) fn check(&self) -> Result<()> {
        let rows = self.len();
        if self.handles.len() != rows || self.deleted.len() != rows || self.handles.null_count() > 0 {
            return Err(Error::Invalid(format!("{rows} versions need as many handles and deletion flags")));
        }
        if let Some(id) = self.columns.iter().map(|column| column.id).duplicates().next() {
            return Err(Error::Invalid(format!("column {id} is given twice")));
        }
        self.columns.iter().try_for_each(|column| {
            column.check(rows).map_err(|fault| Error::Invalid(format!("column {} {fault}", column.id)))
        })
    }

    pub(crate) fn types(&self) -> impl Iterator<Item = (ColumnId, &DataType)> {
        self.columns.iter().map(|column| (column.id, column.values.data_type()))
    }

    pub(crate) fn column(&self, id: ColumnId, stored: &DataType) -> Column {
        let found = self.columns.iter().find(|column| column.id == id);
        found.cloned().unwrap_or_else(|| Column::missing(id, stored, self.len()))
    }

    #[inline]
    pub(crate) fn key(&self, row: usize) -> Key<'_> {
        (Handle(self.handles.value(row)), Reverse(self.commit_ts[row]))
    }

    /// The key of the last version, of which there must be one.
    pub(crate) fn last_key(&self) -> OwnedKey {
        let row = self.len() - 1;
        OwnedKey { handle: self.handles.value(row).to_vec(), commit_ts: self.commit_ts[row] }
    }

    /// The size of the values themselves, even in a slice of a larger batch.
    pub(crate) fn data_bytes(&self) -> usize {
        let strings = |array: &BinaryArray| {
            (array.value_offsets()[array.len()] - array.value_offsets()[0]) as usize
                + array.len() * size_of::<i32>()
        };
        let column = |Column { values, .. }: &Column| match values.data_type().primitive_width() {
            Some(width) => width * values.len(),
            None => strings(values.as_binary()),
        };
        strings(&self.handles)
            + size_of_val(&self.commit_ts[..])
            + self.columns.iter().map(column).sum::<usize>()
    }

    /// The memory that the batch keeps allocated.
    pub(crate) fn memory_bytes(&self) -> usize {
        let columns: usize = self.columns.iter().map(|column| column.values.get_array_memory_size()).sum();
        self.handles.get_array_memory_size() + size_of_val(&self.commit_ts[..]) + columns
    }

    /// For each of these rows, in run order, when the version before it superseded it. `before` is
    /// the key that came before the first.
    pub(crate) fn superseded_at<'a>(
        &'a self,
        rows: impl Iterator<Item = usize>,
        before: Option<&'a OwnedKey>,
    ) -> impl Iterator<Item = Option<Timestamp>> {
        let mut previous = before.map(OwnedKey::key);
        rows.map(move |row| {
            let key = self.key(row);
            previous
                .replace(key)
                .filter(|(handle, _)| *handle == key.0)
                .map(|(_, Reverse(commit_ts))| commit_ts)
        })
    }

    pub(crate) fn slice(&self, rows: Range<usize>) -> Versions {
        let (offset, len) = (rows.start, rows.len());
        let column = |column: &Column| Column {
            id: column.id,
            values: column.values.slice(offset, len),
            absent: column.absent.as_ref().map(|absent| absent.slice(offset, len)),
        };
        Versions {
            handles: self.handles.slice(offset, len),
            commit_ts: self.commit_ts[rows].to_vec(),
            deleted: self.deleted.slice(offset, len),
            columns: self.columns.iter().map(column).collect(),
        }
    }

    /// Joins at least one batch, with all the columns that any has.
    pub(crate) fn concat(batches: &[Versions]) -> Result<Versions> {
        let commit_ts = batches.iter().map(|batch| &batch.commit_ts[..]).collect_vec().concat();
        Versions::combine(&batches.iter().collect_vec(), commit_ts, concat)
    }

    /// Applies an Arrow kernel to each field of `batches`.
    pub(crate) fn combine(
        batches: &[&Versions],
        commit_ts: Vec<Timestamp>,
        kernel: impl Fn(&[&dyn Array]) -> Result<ArrayRef, ArrowError>,
    ) -> Result<Versions> {
        let bits = |buffers: Vec<BooleanBuffer>| {
            let arrays = buffers.into_iter().map(|bits| BooleanArray::new(bits, None)).collect_vec();
            let combined = kernel(&arrays.iter().map(|array| array as &dyn Array).collect_vec())?;
            Ok::<_, Error>(combined.as_boolean().values().clone())
        };
        let mut types = Types::default();
        batches.iter().try_for_each(|batch| types.extend(batch.types()))?;
        let column = |(id, stored)| {
            let parts = batches.iter().map(|batch| batch.column(id, stored)).collect_vec();
            let absent = |part: &Column| {
                part.absent.clone().unwrap_or_else(|| BooleanBuffer::new_unset(part.values.len()))
            };
            let any_absent = parts.iter().any(|part| part.absent.is_some());
            Ok(Column {
                id,
                values: kernel(&parts.iter().map(|part| part.values.as_ref()).collect_vec())?,
                absent: any_absent.then(|| bits(parts.iter().map(absent).collect())).transpose()?,
            })
        };
        let handles = kernel(&batches.iter().map(|batch| &batch.handles as &dyn Array).collect_vec())?;
        Ok(Versions {
            handles: handles.as_binary().clone(),
            commit_ts,
            deleted: bits(batches.iter().map(|batch| batch.deleted.clone()).collect())?,
            columns: types.iter().map(column).collect::<Result<_>>()?,
        })
    }
}
