//! A table's columns as queries see them, and the row store's rows in that form.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::error::ArrowError;
use tideline_codec::row::{RowDecoder, RowError, RowLayout};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo};
use tideline_columnar::ColumnId;
use tideline_columnar::scan::{ColumnRead, Translation};

use crate::Error;

/// The metadata key of a field that cannot be read. Its value says why.
const UNREADABLE: &str = "tideline.unreadable";
/// The metadata key of a column's type, in the JSON that TiDB's schema has for it.
const MYSQL_TYPE: &str = "tideline.type";

/// The public columns in their shown types, with names in lower case. One that has no shown type keeps its
/// place, so that `SELECT *` is refused rather than short of a column.
pub(crate) fn schema(table: &TableInfo) -> SchemaRef {
    let field = |column: &ColumnInfo| match column.shown_type() {
        Some(shown) => Field::new(&column.name.lower, shown, column.is_nullable())
            .with_metadata(HashMap::from([(MYSQL_TYPE.into(), to_json(&column.field_type))])),
        None => Field::new(&column.name.lower, DataType::Null, true)
            .with_metadata(HashMap::from([(UNREADABLE.into(), unreadable(table, column).message)])),
    };
    Arc::new(Schema::new(table.public_columns().map(field).collect::<Vec<_>>()))
}

/// The MySQL type of a table's column, with its collation and an ENUM's or a SET's elements.
pub fn mysql_type(field: &Field) -> Option<FieldType> {
    serde_json::from_str(field.metadata().get(MYSQL_TYPE)?).ok()
}

fn to_json(field: &FieldType) -> String {
    serde_json::to_string(field).expect("a type has no map in it")
}

/// Shows an ENUM, a SET, JSON or a VECTOR.
#[derive(Debug)]
struct ByType {
    column: ColumnInfo,
    key: Arc<str>,
}

impl Translation for ByType {
    fn stored_type(&self) -> DataType {
        self.column.stored_type()
    }

    fn key(&self) -> Arc<str> {
        self.key.clone()
    }

    fn apply(&self, stored: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        self.column.field_type.translate(stored)
    }

    fn reach(&self) -> Option<i128> {
        None
    }
}

fn translation(column: &ColumnInfo) -> Option<Arc<dyn Translation>> {
    let by_type =
        || Arc::new(ByType { column: column.clone(), key: to_json(&column.field_type).into() }) as _;
    column.field_type.is_translated().then(by_type)
}

/// Refuses a field of [`schema`] that has no shown type.
pub(crate) fn readable(field: &Field) -> Result<(), Error> {
    field.metadata().get(UNREADABLE).map_or(Ok(()), |reason| Err(Error::unsupported(reason)))
}

fn unreadable(table: &TableInfo, column: &ColumnInfo) -> Error {
    let kind = if column.is_virtual() { "virtual".into() } else { column.field_type.code.to_string() };
    let (table, column) = (&table.name, &column.name);
    Error::unsupported(format!("column {table}.{column} cannot be read, as it is {kind}; leave it out"))
}

/// Some columns of a table, and how each is read.
#[derive(Clone, Debug)]
pub(crate) struct Columns {
    pub(crate) table: String,
    pub(crate) schema: SchemaRef,
    pub(crate) reads: Vec<ColumnRead>,
}

impl Columns {
    /// Picks by position among the fields of `all`, the table's [`schema`].
    pub(crate) fn new(table: &TableInfo, all: &Schema, positions: &[usize]) -> Result<Self, Error> {
        let public: Vec<_> = table.public_columns().collect();
        let read = |column: &ColumnInfo| {
            let shown = column.shown_type().ok_or_else(|| unreadable(table, column))?;
            let fill = column.fill().map_err(|error| {
                Error::unsupported(format!(
                    "cannot read the default of {}.{}: {error}",
                    table.name, column.name
                ))
            })?;
            Ok(ColumnRead {
                translation: translation(column),
                ..ColumnRead::new(ColumnId(column.id), shown, fill)
            })
        };
        Ok(Self {
            table: table.name.original.clone(),
            schema: Arc::new(all.project(positions)?),
            reads: positions.iter().map(|position| read(public[*position])).collect::<Result<_, Error>>()?,
        })
    }

    /// Puts names to a failure to read these columns.
    pub(crate) fn explain(&self, error: tideline_columnar::Error) -> Error {
        use tideline_columnar::Error::{Damaged, Internal, Invalid, Io, Manifest, Unrepresentable};
        let table = &self.table;
        match error {
            Unrepresentable { column, shown } => {
                let position = self.reads.iter().position(|read| read.id == column);
                let name = position
                    .map_or(column.to_string(), |position| self.schema.field(position).name().clone());
                Error::unsupported(format!(
                    "column {table}.{name} holds a value that {shown} cannot, such as a zero date or invalid text"
                ))
            }
            Io { .. } | Damaged { .. } | Manifest(_) => {
                Error::new(crate::ErrorKind::Unavailable, format!("cannot read table {table}: {error}"))
            }
            Invalid(_) | Internal(_) => Error::internal(format!("cannot read table {table}: {error}")),
        }
    }
}

/// Decodes a table's rows as the row store keeps them.
#[derive(Debug)]
pub struct Rows {
    layout: Arc<RowLayout>,
    columns: Columns,
}

impl Rows {
    /// A decoder of all public columns. Fails if one of them has no shown type.
    pub fn new(table: &TableInfo) -> Result<Self, Error> {
        let all = schema(table);
        Self::of(table, Columns::new(table, &all, &Vec::from_iter(0..all.fields().len()))?)
    }

    pub(crate) fn of(table: &TableInfo, columns: Columns) -> Result<Self, Error> {
        Ok(Self { layout: Arc::new(RowLayout::new(table).map_err(Error::unsupported)?), columns })
    }

    /// The columns in their shown types, with names in lower case.
    pub fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    /// Decodes pairs of a handle and a row, none of which may be newer than the table's definition.
    pub fn decode(&self, rows: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> Result<RecordBatch, Error> {
        let mut layout = self.layout.clone();
        let decoded = loop {
            let mut decoder = RowDecoder::new(layout.clone());
            match rows.iter().try_for_each(|(handle, row)| decoder.push(handle.as_ref(), row.as_ref())) {
                Ok(()) => break decoder.finish(),
                // No row is newer than the definition, so this column has been dropped.
                Err(RowError::UnknownColumn(id)) => Arc::make_mut(&mut layout).ignore(id),
                Err(error) => {
                    return Err(Error::internal(format!(
                        "cannot decode a row of {}: {error}",
                        self.columns.table
                    )));
                }
            }
        };
        let show = |read: &ColumnRead| {
            let column = decoded.iter().find(|column| column.id == read.id.0);
            let column = column.expect("the layout has every column of the table");
            read.show(&column.values, column.absent.as_ref()).map_err(|error| self.columns.explain(error))
        };
        let arrays = self.columns.reads.iter().map(show).collect::<Result<_, _>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        Ok(RecordBatch::try_new_with_options(self.schema(), arrays, &options)?)
    }
}
