//! Whole rows, between the row store's pairs and a stored array for each public column.
//!
//! This is where DDL in progress shows in what is written: a row also holds the columns that are on their way
//! in or out, and also goes to the partition that is about to take over from its own, or just has.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, NullArray, UInt32Array, new_null_array};
use arrow::datatypes::{Int64Type, UInt64Type};
use bytes::Bytes;
use tideline_codec::key;
use tideline_codec::row::{HandleEncoder, RowEncoder, RowFormat};
use tideline_codec::schema::{
    ColumnInfo, HandleKind, PartitionInfo, PartitionValue, Placement, State, TableInfo,
};
use tideline_query::rows::Rows;
use tideline_query::{Error, Settings};

use super::values::Rules;
use crate::Result;
use crate::catalog::Table;
use crate::txn::Pair;

/// What a DDL statement in progress asks of each writer, beyond what the table's definition says.
#[derive(Clone)]
pub enum Duty {
    /// Write only values that the column of this id will hold once it has this definition.
    Fit(Box<ColumnInfo>),
    /// Fill the one column that is not public from the column at this position.
    Convert(usize, Rules),
    /// Write only rows that belong in this partition of another table.
    Belong(Box<PartitionInfo>, i64),
    /// Repeat each change where this partitioning would have it.
    Mirror(Box<PartitionInfo>),
}

/// The physical tables that a row is written to.
#[derive(Clone, Copy)]
pub struct Home {
    pub id: i64,
    pub mirror: Option<i64>,
}

impl Table {
    /// A virtual column is all NULL.
    pub fn decode(&self, pairs: &[Pair]) -> Result<Vec<ArrayRef>> {
        let held = self.info.public_columns().filter(|column| !column.is_virtual());
        let positions = Vec::from_iter(held.map(|column| column.offset as usize));
        let stored =
            Rows::new(&self.info, &positions, &Settings::default())?.stored(&without_prefix(pairs))?;
        let mut columns =
            vec![Arc::new(NullArray::new(pairs.len())) as _; self.info.public_columns().count()];
        positions.into_iter().zip(stored).for_each(|(position, array)| columns[position] = array);
        Ok(columns)
    }

    /// Refuses rows that the DDL in progress could not keep.
    pub fn check(&self, columns: &[ArrayRef]) -> Result<()> {
        match &self.duty {
            Some(Duty::Fit(new)) => {
                let (old, values) = (&self.info.columns[new.offset as usize], &columns[new.offset as usize]);
                if !new.is_nullable() && values.null_count() > 0 {
                    return Err(Error::invalid(format!("column {} cannot be NULL", old.name)));
                }
                Rules::of_schema().change_type(old, new, values).map(drop)
            }
            Some(Duty::Belong(partitioning, id)) => {
                let fits = locate(&self.info, partitioning, columns)?.iter().all(|found| *found == Some(*id));
                fits.then_some(()).ok_or_else(|| Error::invalid("a row does not belong in the partition"))
            }
            Some(Duty::Convert(..) | Duty::Mirror(_)) | None => Ok(()),
        }
    }

    pub fn encode(&self, columns: &[ArrayRef], format: RowFormat) -> Result<Vec<Bytes>> {
        self.check(columns)?;
        let count = columns[0].len();
        let array = |column: &ColumnInfo| match &self.duty {
            _ if column.state == State::PUBLIC => Ok(columns[column.offset as usize].clone()),
            Some(Duty::Convert(from, rules)) => {
                rules.change_type(&self.info.columns[*from], column, &columns[*from])
            }
            _ => match column.fill().map_err(Error::internal)? {
                Some(fill) => repeat(&fill, count),
                None => Ok(new_null_array(&column.stored_type(), count)),
            },
        };
        let arrays = self.info.written_columns().map(array).collect::<Result<Vec<_>>>()?;
        let mut encoder = RowEncoder::new(&self.info, &arrays, format).map_err(Error::invalid)?;
        Ok(each_row(count, |row, out| encoder.encode_into(row, out)))
    }

    pub fn homes(&self, columns: &[ArrayRef]) -> Result<Vec<Home>> {
        let count = columns[0].len();
        let Some(partitioning) = self.info.partitioning() else {
            return Ok(vec![Home { id: self.info.id, mirror: None }; count]);
        };
        let mirrors = match &self.duty {
            Some(Duty::Mirror(other)) => locate(&self.info, other, columns)?,
            _ => vec![None; count],
        };
        // Once the old partitions are the mirror, a row may be one that they have no place for.
        let needs_mirror = matches!(self.duty, Some(Duty::Mirror(_)))
            && partitioning.ddl_state != State::DELETE_REORGANIZATION;
        let home = |(id, mirror): (Option<i64>, Option<i64>)| match id {
            Some(id) if mirror.is_some() || !needs_mirror => {
                Ok(Home { id, mirror: mirror.filter(|other| *other != id) })
            }
            _ => Err(Error::invalid(format!("table {} has no partition for a row", self.info.name))),
        };
        locate(&self.info, partitioning, columns)?.into_iter().zip(mirrors).map(home).collect()
    }

    /// Whether new values go to a row's mirror. Deletions always do.
    pub fn fills_mirror(&self) -> bool {
        self.info.partitioning().is_some_and(|partitioning| partitioning.ddl_state != State::DELETE_ONLY)
    }

    /// The handles of whole rows, unless they are hidden.
    pub fn handles(&self, columns: &[ArrayRef]) -> Result<Option<Vec<Bytes>>> {
        let parts = key_arrays(&self.info, columns)?;
        (!parts.is_empty()).then(|| handles(&self.info, &parts)).transpose()
    }
}

/// The id of each row's partition.
fn locate(table: &TableInfo, partitioning: &PartitionInfo, columns: &[ArrayRef]) -> Result<Vec<Option<i64>>> {
    let id = |position: usize| {
        Some(&partitioning.definitions[position]).filter(|each| partitioning.shows(each)).map(|each| each.id)
    };
    // The playground takes no other scheme, so this is a table with one partition for everything.
    let Some(placement) = Placement::new(&table.columns, partitioning) else {
        return Ok(vec![id(0); columns[0].len()]);
    };
    let position = table.columns.iter().position(|column| column.id == placement.column_id);
    let values = &columns[position.ok_or_else(|| Error::internal("a partition's column is gone"))?];
    let value = |row| match (values.as_primitive_opt::<Int64Type>(), values.as_primitive_opt::<UInt64Type>())
    {
        (Some(signed), _) => PartitionValue::Integer(signed.value(row).into()),
        (_, Some(unsigned)) => PartitionValue::Integer(unsigned.value(row).into()),
        _ => PartitionValue::Bytes(values.as_binary::<i32>().value(row).into()),
    };
    let locate = |row| placement.locate(values.is_valid(row).then(|| value(row)).as_ref()).and_then(id);
    Ok((0..values.len()).map(locate).collect())
}

pub fn handle_kind(table: &TableInfo) -> Result<HandleKind<'_>> {
    table.handle_kind().map_err(Error::internal)
}

/// Of one array for each column, those of the handle's.
pub fn key_arrays(table: &TableInfo, arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    Ok(handle_kind(table)?.columns().iter().map(|column| arrays[column.offset as usize].clone()).collect())
}

/// The handles of a clustered table, from one array for each column of its key.
pub fn handles(table: &TableInfo, parts: &[ArrayRef]) -> Result<Vec<Bytes>> {
    let mut encoder = HandleEncoder::new(table, parts).map_err(Error::invalid)?;
    Ok(each_row(parts[0].len(), |row, out| encoder.encode_into(row, out)))
}

fn each_row(count: usize, mut encode: impl FnMut(usize, &mut Vec<u8>)) -> Vec<Bytes> {
    let encode = |row| {
        let mut bytes = Vec::new();
        encode(row, &mut bytes);
        bytes.into()
    };
    (0..count).map(encode).collect()
}

pub fn record_key(physical_id: i64, handle: &[u8]) -> Bytes {
    key::record(physical_id, handle).into()
}

pub fn record_range(physical_id: i64) -> Range<Bytes> {
    let range = key::record_range(physical_id);
    range.start.into()..range.end.into()
}

pub fn handle_of(key: &[u8]) -> &[u8] {
    key::parse_record(key).map_or(key, |(_, handle)| handle)
}

/// Each row's handle and value.
pub fn without_prefix(pairs: &[Pair]) -> Vec<(&[u8], &[u8])> {
    pairs.iter().map(|(key, value)| (handle_of(key), &value[..])).collect()
}

pub fn repeat(value: &ArrayRef, count: usize) -> Result<ArrayRef> {
    Ok(arrow::compute::take(value, &UInt32Array::from(vec![0; count]), None)?)
}
