//! From columns to rows, as TiDB writes them with new collations on.
//!
//! An encoder checks whole arrays when it is made, so encoding a row cannot fail. Each array is of its column's
//! stored or shown type.

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Decimal256Array, Float64Array, Int64Array, UInt64Array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal256Type, Int64Type};
use arrow::error::ArrowError;

use super::v2;
use crate::collation::Collation;
use crate::datum::Datum;
use crate::decimal::Shape;
use crate::error::{ensure, error};
use crate::schema::{ColumnInfo, FieldType, HandleKind, Storage, TableInfo, TypeCode};
use crate::time::{Fields, NANOS_PER_MICRO};
use crate::{Error, Result, key};

/// A common handle is padded to this, so that it is never taken for an integer handle.
const MIN_COMMON_HANDLE_BYTES: usize = 9;

/// The value of `tidb_row_format_version`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RowFormat {
    /// Pairs of datums.
    V1,
    /// Ids, offsets and cells.
    #[default]
    V2,
}

/// Encodes the values of a batch of rows.
pub struct RowEncoder {
    format: RowFormat,
    /// The columns that the value holds, in id order.
    columns: Vec<Source>,
    builder: v2::Builder,
    decimal: Vec<u8>,
}

impl RowEncoder {
    /// Takes one array for each of [`TableInfo::written_columns`].
    pub fn new(table: &TableInfo, arrays: &[ArrayRef], format: RowFormat) -> Result<Self> {
        let handle = table.handle_kind()?;
        let mut columns = pair(table.written_columns(), arrays)?
            .filter(|(column, _)| {
                !handle.columns().contains(column)
                    || needs_copy(&column.field_type)
                    || key_prefix(table, column).is_some()
            })
            .map(|(column, array)| Source::new(column, array))
            .collect::<Result<Vec<_>>>()?;
        ensure!(columns.len() <= u16::MAX.into(), "table {} has too many columns", table.name);
        columns.sort_by_key(|column| column.id);
        Ok(Self { format, columns, builder: v2::Builder::default(), decimal: Vec::new() })
    }

    /// Appends the value of one row. Panics if the arrays have no such row.
    pub fn encode_into(&mut self, row: usize, out: &mut Vec<u8>) {
        let start = out.len();
        for column in &self.columns {
            let datum = column.datum(row, &mut self.decimal);
            match self.format {
                _ if column.omits_null && matches!(datum, Datum::Null) => {}
                RowFormat::V1 => {
                    Datum::Int(column.id.into()).put_short(out);
                    datum.put_cell(column.code, out);
                }
                RowFormat::V2 => self.builder.push(column.id, &datum),
            }
        }
        match self.format {
            RowFormat::V1 if out.len() == start => Datum::Null.put_short(out),
            RowFormat::V1 => {}
            RowFormat::V2 => self.builder.finish(out),
        }
    }
}

/// Encodes the handles of a batch of rows of a clustered table.
pub struct HandleEncoder {
    is_common: bool,
    columns: Vec<Source>,
    decimal: Vec<u8>,
}

impl HandleEncoder {
    /// Takes one array for each of [`HandleKind::columns`], in that order.
    pub fn new(table: &TableInfo, arrays: &[ArrayRef]) -> Result<Self> {
        let handle = table.handle_kind()?;
        ensure!(
            handle != HandleKind::Hidden,
            "the handles of table {} are not made of its columns",
            table.name
        );
        let columns = pair(handle.columns().iter().copied(), arrays)?.map(|(column, array)| {
            ensure!(array.null_count() == 0, "key column {} holds NULL", column.name);
            let mut source = Source::new(column, array)?;
            if let Flat::Bytes(strings) = &mut source.values {
                *strings = sort_keys(&column.field_type, key_prefix(table, column), strings)?;
            }
            Ok(source)
        });
        let is_common = matches!(handle, HandleKind::Common(_));
        Ok(Self { is_common, columns: columns.collect::<Result<_>>()?, decimal: Vec::new() })
    }

    /// Appends the handle of one row. Panics if the arrays have no such row.
    pub fn encode_into(&mut self, row: usize, out: &mut Vec<u8>) {
        let start = out.len();
        for column in &self.columns {
            match column.datum(row, &mut self.decimal) {
                Datum::Int(value) if !self.is_common => out.extend(key::int_handle(value)),
                Datum::Uint(value) if !self.is_common => out.extend(key::int_handle(value.cast_signed())),
                datum => datum.put_key_part(column.code, out),
            }
        }
        if self.is_common {
            out.resize(out.len().max(start + MIN_COMMON_HANDLE_BYTES), 0);
        }
    }
}

/// How many characters of a column the primary key holds, unless it holds all.
fn key_prefix(table: &TableInfo, column: &ColumnInfo) -> Option<usize> {
    let part = table.primary_index()?.columns.iter().find(|part| part.name.lower == column.name.lower)?;
    part.length.try_into().ok()
}

/// What a key holds of each string.
fn sort_keys(field: &FieldType, prefix: Option<usize>, strings: &BinaryArray) -> Result<BinaryArray> {
    let collation = Collation::named(&field.collation);
    let collation = collation.ok_or_else(|| error!("a key in {} cannot be encoded", field.collation))?;
    let counts_chars = !matches!(field.charset.as_str(), "binary" | "latin1");
    let key = |string: &[u8]| {
        let mut starts = (0..string.len()).filter(|&at| !counts_chars || string[at] & 0xc0 != 0x80);
        let end = prefix.and_then(|prefix| starts.nth(prefix)).unwrap_or(string.len());
        collation.sort_key(&string[..end]).into_owned()
    };
    Ok(strings.iter().map(|string| string.map(key)).collect())
}

/// Whether a key column's value cannot be told from its sort key, so that the row holds it too.
fn needs_copy(field: &FieldType) -> bool {
    let is_varchar = matches!(field.code, TypeCode::VARCHAR | TypeCode::VAR_STRING);
    match Collation::named(&field.collation) {
        _ if !field.is_text() => false,
        Some(Collation::Binary | Collation::Bin0900) => false,
        Some(Collation::Bin) => is_varchar,
        _ => true,
    }
}

fn pair<'a>(
    columns: impl Iterator<Item = &'a ColumnInfo> + Clone,
    arrays: &'a [ArrayRef],
) -> Result<impl Iterator<Item = (&'a ColumnInfo, &'a ArrayRef)>> {
    let count = columns.clone().count();
    ensure!(count == arrays.len(), "{} arrays were given for {count} columns", arrays.len());
    ensure!(arrays.windows(2).all(|pair| pair[0].len() == pair[1].len()), "the arrays differ in length");
    Ok(columns.zip(arrays))
}

/// One column's values, flattened to what datums hold.
struct Source {
    id: u32,
    code: TypeCode,
    /// TiDB leaves a NULL out when a reader would take the column's absence for NULL anyway.
    omits_null: bool,
    values: Flat,
}

enum Flat {
    Int(Int64Array),
    Uint(UInt64Array),
    Float(Float64Array),
    Decimal(Shape, Decimal256Array),
    Bytes(BinaryArray),
}

impl Source {
    fn new(column: &ColumnInfo, array: &ArrayRef) -> Result<Self> {
        let name = &column.name;
        let blame = |error: Error| error.within(format_args!("column {name}"));
        let is_stored = *array.data_type() == column.stored_type();
        let stored = if is_stored { array.clone() } else { column.field_type.store(array).map_err(blame)? };
        ensure!(column.is_nullable() || array.null_count() == 0, "column {name} cannot be NULL");
        Ok(Self {
            id: column.id.try_into().map_err(|_| error!("column {name} has the id {}", column.id))?,
            omits_null: column.default.is_none() && column.origin_default.is_none(),
            code: column.field_type.code,
            values: Flat::new(column.field_type.storage(), &stored).map_err(blame)?,
        })
    }

    #[inline]
    fn datum<'a>(&'a self, row: usize, decimal: &'a mut Vec<u8>) -> Datum<'a> {
        match &self.values {
            Flat::Int(values) if values.is_valid(row) => Datum::Int(values.value(row)),
            Flat::Uint(values) if values.is_valid(row) => Datum::Uint(values.value(row)),
            Flat::Float(values) if values.is_valid(row) => Datum::Float(values.value(row)),
            Flat::Bytes(values) if values.is_valid(row) => Datum::Bytes(values.value(row).into()),
            Flat::Decimal(shape, values) if values.is_valid(row) => {
                decimal.clear();
                shape.encode(values.value(row), decimal);
                Datum::Decimal(decimal)
            }
            _ => Datum::Null,
        }
    }
}

impl Flat {
    fn new(storage: Storage, array: &ArrayRef) -> Result<Self> {
        let from_arrow = |error: ArrowError| error!("{error}");
        let pack = |is_date: bool| {
            let pack_one = |stored: i64| Fields::from_stored(stored, is_date).map(Fields::pack);
            array.as_primitive::<Int64Type>().try_unary::<_, _, Error>(pack_one).map(Self::Uint)
        };
        Ok(match storage {
            Storage::Signed => Self::Int(array.as_primitive().clone()),
            Storage::Unsigned => Self::Uint(array.as_primitive().clone()),
            Storage::Float => {
                let values: Float64Array = array.as_primitive().clone();
                ensure!(values.iter().flatten().all(f64::is_finite), "a float is infinite or not a number");
                Self::Float(values)
            }
            Storage::Decimal(shape) => {
                let wide = cast(array, &DataType::Decimal256(shape.precision, shape.scale.cast_signed()))
                    .map_err(from_arrow)?;
                let values = wide.as_primitive::<Decimal256Type>();
                ensure!(values.null_count() == array.null_count(), "a decimal has too many digits");
                values.validate_decimal_precision(shape.precision).map_err(from_arrow)?;
                Self::Decimal(shape, values.clone())
            }
            Storage::Days => pack(true)?,
            Storage::Micros => pack(false)?,
            Storage::Duration => {
                let nanos = |micros: i64| {
                    micros.checked_mul(NANOS_PER_MICRO).ok_or_else(|| error!("a TIME is too long"))
                };
                Self::Int(array.as_primitive::<Int64Type>().try_unary(nanos)?)
            }
            Storage::Bytes => Self::Bytes(array.as_binary().clone()),
        })
    }
}
