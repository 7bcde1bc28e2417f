//! A table's columns as queries see them, and the row store's rows in that form.
//!
//! A TIMESTAMP is shown on the session's wall clock, so that the rest of a plan can treat it as a DATETIME. Its
//! type says UTC if that is the session's zone, and else names no zone.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use arrow::error::ArrowError;
use chrono::{DateTime, TimeZone as _};
use tideline_codec::row::{RowDecoder, RowError, RowLayout};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_columnar::ColumnId;
use tideline_columnar::scan::{ColumnRead, Translation};

use crate::{Error, InvalidValues, Settings, TimeZone};

/// The metadata key of a field that cannot be read. Its value says why.
const UNREADABLE: &str = "tideline.unreadable";
/// The metadata key of a column's type, in the JSON that TiDB's schema has for it.
const MYSQL_TYPE: &str = "tideline.type";
/// No zone is further from UTC.
const MAX_OFFSET_MICROS: i128 = 15 * 3_600_000_000;

/// The public columns in their shown types, with names in lower case. One that has no shown type keeps its
/// place, so that `SELECT *` is refused rather than short of a column.
pub fn schema(table: &TableInfo, settings: &Settings) -> SchemaRef {
    let field = |column: &ColumnInfo| {
        let (shown, note) = match column.shown_type() {
            Some(DataType::Timestamp(unit, _)) if is_shifted(column, settings) => {
                (DataType::Timestamp(unit, None), (MYSQL_TYPE, to_json(&column.field_type)))
            }
            Some(shown) => (shown, (MYSQL_TYPE, to_json(&column.field_type))),
            None => (DataType::Null, (UNREADABLE, unreadable(table, column).message)),
        };
        let is_lenient = settings.invalid_values == InvalidValues::Null;
        let is_nullable = column.is_nullable() || shown.is_null() || is_lenient;
        Field::new(&column.name.lower, shown, is_nullable)
            .with_metadata(HashMap::from([(note.0.into(), note.1)]))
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

/// Refuses a field of [`schema`] that has no shown type.
pub(crate) fn readable(field: &Field) -> Result<(), Error> {
    field.metadata().get(UNREADABLE).map_or(Ok(()), |reason| Err(Error::unsupported(reason)))
}

fn unreadable(table: &TableInfo, column: &ColumnInfo) -> Error {
    let kind = if column.is_virtual() { "virtual".into() } else { column.field_type.code.to_string() };
    let (table, column) = (&table.name, &column.name);
    Error::unsupported(format!("column {table}.{column} cannot be read, as it is {kind}; leave it out"))
}

fn is_shifted(column: &ColumnInfo, settings: &Settings) -> bool {
    column.field_type.code == TypeCode::TIMESTAMP && !settings.time_zone.is_utc()
}

fn translation(column: &ColumnInfo, settings: &Settings) -> Option<Arc<dyn Translation>> {
    if is_shifted(column, settings) {
        return Some(Arc::new(ToWallClock(settings.time_zone.clone())));
    }
    let by_type =
        || Arc::new(ByType { column: column.clone(), key: to_json(&column.field_type).into() }) as _;
    column.field_type.is_translated().then(by_type)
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

impl TimeZone {
    /// What this zone's clocks show at a stored TIMESTAMP. The code of a zero one is no instant, and stays.
    pub fn wall_clock(&self, micros: i64) -> i64 {
        let local = |instant: DateTime<_>| self.tz().from_utc_datetime(&instant.naive_utc()).naive_local();
        DateTime::from_timestamp_micros(micros)
            .map_or(micros, |instant| local(instant).and_utc().timestamp_micros())
    }
}

/// Shows a TIMESTAMP in a zone.
#[derive(Debug)]
struct ToWallClock(TimeZone);

impl Translation for ToWallClock {
    fn stored_type(&self) -> DataType {
        DataType::Int64
    }

    fn key(&self) -> Arc<str> {
        self.0.tz().to_string().into()
    }

    fn apply(&self, stored: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        Ok(Arc::new(
            stored.as_primitive::<Int64Type>().unary::<_, Int64Type>(|micros| self.0.wall_clock(micros)),
        ))
    }

    fn reach(&self) -> Option<i128> {
        Some(MAX_OFFSET_MICROS)
    }
}

/// Some columns of a table, and how each is read.
#[derive(Clone, Debug)]
pub(crate) struct Columns {
    pub(crate) table: String,
    pub(crate) schema: SchemaRef,
    pub(crate) reads: Vec<ColumnRead>,
}

impl Columns {
    /// Picks by position among the fields of `all`, the table's [`schema`] under the same settings.
    pub(crate) fn new(
        table: &TableInfo,
        all: &Schema,
        positions: &[usize],
        settings: &Settings,
    ) -> Result<Self, Error> {
        let public: Vec<_> = table.public_columns().collect();
        let read = |&position: &usize| {
            let (column, field) = (public[position], all.field(position));
            readable(field)?;
            let fill = column.fill().map_err(|error| {
                Error::unsupported(format!(
                    "cannot read the default of {}.{}: {error}",
                    table.name, column.name
                ))
            })?;
            Ok(ColumnRead {
                id: ColumnId(column.id),
                shown: field.data_type().clone(),
                fill,
                translation: translation(column, settings),
                lenient: settings.invalid_values == InvalidValues::Null,
            })
        };
        Ok(Self {
            table: table.name.original.clone(),
            schema: Arc::new(all.project(positions)?),
            reads: positions.iter().map(read).collect::<Result<_, Error>>()?,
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
                let value = match shown {
                    DataType::Date32 | DataType::Timestamp(..) => "a zero or invalid date",
                    DataType::Utf8View => "a value that is not valid text",
                    _ => "a value that does not fit its type",
                };
                Error::unsupported(format!(
                    "column {table}.{name} holds {value}, which Arrow cannot; to read such values as NULL, \
                     SET tideline_invalid_values = 'null'"
                ))
            }
            Io { .. } | Damaged { .. } | Manifest(_) => {
                Error::new(crate::ErrorKind::Unavailable, format!("cannot read table {table}: {error}"))
            }
            Invalid(_) | Internal(_) => Error::internal(format!("cannot read table {table}: {error}")),
        }
    }
}

/// Decodes some columns of a table's rows, as the row store keeps them.
#[derive(Debug)]
pub struct Rows {
    layout: Arc<RowLayout>,
    columns: Columns,
}

impl Rows {
    /// A decoder of the public columns at these positions. Fails if one of them has no shown type.
    pub fn new(table: &TableInfo, positions: &[usize], settings: &Settings) -> Result<Self, Error> {
        Self::of(table, Columns::new(table, &schema(table, settings), positions, settings)?)
    }

    pub(crate) fn of(table: &TableInfo, columns: Columns) -> Result<Self, Error> {
        let mut layout = RowLayout::new(table).map_err(Error::unsupported)?;
        let unread =
            table.columns.iter().filter(|column| columns.reads.iter().all(|read| read.id.0 != column.id));
        unread.for_each(|column| layout.ignore(column.id));
        Ok(Self { layout: Arc::new(layout), columns })
    }

    /// The columns in their shown types, with names in lower case.
    pub fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    /// Decodes pairs of a handle and a row, none of which may be newer than the table's definition.
    pub fn decode(&self, rows: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> Result<RecordBatch, Error> {
        self.show(&self.stored(rows)?, rows.len())
    }

    /// The first half of [`Self::decode`]: the columns in their stored types, with absent values filled in.
    pub fn stored(&self, rows: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> Result<Vec<ArrayRef>, Error> {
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
        let fill = |read: &ColumnRead| {
            let column = decoded.iter().find(|column| column.id == read.id.0);
            let column = column.expect("the layout has every column that is read");
            read.filled(&column.values, column.absent.as_ref()).map_err(|error| self.columns.explain(error))
        };
        self.columns.reads.iter().map(fill).collect()
    }

    /// The second half.
    pub fn show(&self, stored: &[ArrayRef], rows: usize) -> Result<RecordBatch, Error> {
        let shown = self.columns.reads.iter().zip(stored).map(|(read, stored)| read.show(stored, None));
        let arrays = shown.collect::<Result<_, _>>().map_err(|error| self.columns.explain(error))?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema(), arrays, &options)?)
    }
}
