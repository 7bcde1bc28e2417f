//! Compares one range of the replica with the row store's rows for it.
//!
//! Values are compared as they are stored, so that one that no query can show, such as a zero date, is checked
//! too. Both sides use one row decoder: this finds what replication lost or invented, not what was misread.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, make_comparator};
use arrow::datatypes::{DataType, Field, Schema};
use bytes::Bytes;
use tideline_codec::datum::Datum;
use tideline_codec::key;
use tideline_codec::schema::{ColumnInfo, HandleKind, TableInfo};
use tideline_columnar::scan::{ColumnRead, ScanSpec};
use tideline_columnar::{ColumnId, HandleRange, View};
use tideline_safets::Timestamp;

use crate::Error;
use crate::rows::{Columns, Rows};

/// One row on which the two stores disagree.
pub(super) struct Difference {
    pub(super) key: String,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Missing,
    Extra,
    /// In the columns of these names.
    Changed(Vec<String>),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("missing from the replica"),
            Self::Extra => f.write_str("only in the replica"),
            Self::Changed(columns) => write!(f, "differs in {}", columns.join(", ")),
        }
    }
}

/// How a table's handles are read.
enum Keys {
    Signed,
    Unsigned,
    /// This many datums.
    Common(usize),
}

pub(super) struct Comparer {
    columns: Columns,
    rows: Rows,
    keys: Keys,
    read_ts: Timestamp,
}

impl Comparer {
    pub(super) fn new(table: &TableInfo, read_ts: Timestamp) -> Result<Self, Error> {
        let as_stored = |column: &ColumnInfo| {
            let stored = column.stored_type();
            let shown = if stored == DataType::Binary { DataType::BinaryView } else { stored };
            // No query reads a column whose default is unreadable, so its absent values may pass as NULL.
            let fill = column.fill().unwrap_or_default();
            (
                Field::new(&column.name.original, shown.clone(), true),
                ColumnRead::new(ColumnId(column.id), shown, fill),
            )
        };
        let (fields, reads): (Vec<_>, _) = table.public_columns().map(as_stored).unzip();
        let columns =
            Columns { table: table.name.original.clone(), schema: Arc::new(Schema::new(fields)), reads };
        let keys = match table.handle_kind().map_err(Error::unsupported)? {
            HandleKind::Int(column) if column.stored_type().is_unsigned_integer() => Keys::Unsigned,
            HandleKind::Int(_) | HandleKind::Hidden => Keys::Signed,
            HandleKind::Common(columns) => Keys::Common(columns.len()),
        };
        Ok(Self { rows: Rows::of(table, columns.clone())?, columns, keys, read_ts })
    }

    /// About how many rows the view has.
    pub(super) fn estimate(&self, view: &View) -> Result<u64, Error> {
        Ok(view.statistics(&[], &HandleRange::all()).map_err(|error| self.columns.explain(error))?.rows)
    }

    /// Tells `found` of each difference. `page` has all of the row store's rows in `range`, in order.
    pub(super) fn compare(
        &self,
        view: &View,
        range: HandleRange,
        page: &[(Bytes, Bytes)],
        mut found: impl FnMut(Difference),
    ) -> Result<(), Error> {
        let explain = |error| self.columns.explain(error);
        let mut found = |handle: &[u8], kind| found(Difference { key: self.keys.show(handle), kind });
        let (theirs, mut is_matched) = (self.rows.decode(page)?, vec![false; page.len()]);
        let spec = ScanSpec {
            read_ts: self.read_ts,
            range,
            columns: self.columns.reads.clone(),
            filter: Vec::new(),
        };
        let scan = view.scan(spec).map_err(explain)?;
        while let Some(pack) = scan.pull(&[]).map_err(explain)? {
            let comparator = |(column, theirs): (usize, &ArrayRef)| {
                Ok(make_comparator(&pack.array(column).map_err(explain)?, theirs, Default::default())?)
            };
            let comparators: Vec<_> =
                theirs.columns().iter().enumerate().map(comparator).collect::<Result<_, Error>>()?;
            for (row, handle) in pack.handles().map_err(explain)?.iter().flatten().enumerate() {
                let twin = page.binary_search_by(|(theirs, _)| theirs[..].cmp(handle)).ok();
                // A second visible version of a row is as wrong as a row from nowhere.
                let Some(twin) = twin.filter(|twin| !std::mem::replace(&mut is_matched[*twin], true)) else {
                    found(handle, Kind::Extra);
                    continue;
                };
                let named = self.columns.schema.fields().iter().zip(&comparators);
                let changed = named.filter(|(_, compare)| compare(row, twin).is_ne());
                let changed: Vec<_> = changed.map(|(field, _)| field.name().clone()).collect();
                if !changed.is_empty() {
                    found(handle, Kind::Changed(changed));
                }
            }
        }
        let unmatched = page.iter().zip(is_matched).filter(|(_, is_matched)| !is_matched);
        unmatched.for_each(|((handle, _), _)| found(handle, Kind::Missing));
        Ok(())
    }
}

impl Keys {
    /// The key's values, as near as the handle tells them: it holds a date as a number, and text as its sort key.
    fn show(&self, handle: &[u8]) -> String {
        let mut rest = handle;
        let part = |_| {
            Datum::take(&mut rest).map(|datum| match datum {
                Datum::Null => "NULL".into(),
                Datum::Int(number) => number.to_string(),
                Datum::Uint(number) => number.to_string(),
                Datum::Float(number) => number.to_string(),
                Datum::Bytes(bytes) => format!("'{}'", bytes.escape_ascii()),
                Datum::Decimal(bytes) => hex(bytes),
            })
        };
        let shown = match self {
            Self::Signed => key::parse_int_handle(handle).map(|number| number.to_string()),
            Self::Unsigned => key::parse_int_handle(handle).map(|number| number.cast_unsigned().to_string()),
            Self::Common(count) => (0..*count)
                .map(part)
                .collect::<Result<Vec<_>, _>>()
                .map(|parts| format!("({})", parts.join(", "))),
        };
        shown.unwrap_or_else(|_| hex(handle))
    }
}

fn hex(bytes: &[u8]) -> String {
    format!("0x{:x}", Bytes::copy_from_slice(bytes))
}
