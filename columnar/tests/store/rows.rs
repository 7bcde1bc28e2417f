//! A test table with a column of every kind, random rows for it, and its ordered-map model.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, TimeUnit, i256};
use rand::prelude::*;
use tideline_columnar::scan::ColumnRead;
use tideline_columnar::{Column, ColumnId, HandleRange, Value, Versions};
use tideline_safets::Timestamp;

/// The shown type of each column. Its position is its id.
pub const SHOWN: [DataType; 11] = [
    DataType::Int64,
    DataType::Int16,
    DataType::Int16,
    DataType::UInt64,
    DataType::Float32,
    DataType::Decimal128(12, 2),
    DataType::Decimal128(38, 0),
    DataType::Decimal256(50, 0),
    DataType::Timestamp(TimeUnit::Microsecond, None),
    DataType::Utf8View,
    DataType::BinaryView,
];
pub const INTEGER: usize = 0;
pub const SMALL: usize = 1;
pub const FLOAT: usize = 4;
pub const TIME: usize = 8;
pub const TEXT: usize = 9;

/// A row's columns. One that is not there is absent, and `None` is NULL.
pub type Row = BTreeMap<usize, Option<Value>>;

/// A handle, a commit timestamp, and the row or `None` for a delete.
pub type Version = (Vec<u8>, u64, Option<Row>);

pub fn random_text(rng: &mut StdRng) -> String {
    let length = *[0, 1, 2, 2, 3, 5, 14, 40].choose(rng).unwrap();
    (0..length).map(|_| *['a', 'a', 'b', 'é', '%', '海'].choose(rng).unwrap()).collect()
}

pub fn random_value(rng: &mut StdRng, column: usize) -> Value {
    let near = i128::from(rng.random_range(-4..=4));
    let mut among = |values: &[i128]| *values.choose(rng).unwrap() + near;
    match &SHOWN[column] {
        DataType::Int64 => {
            Value::Integer(among(&[0, 0, 0, 300, 70_000, i64::MIN as i128 + 4, i64::MAX as i128 - 4]))
        }
        DataType::Int16 => Value::Integer(among(&[0, 0, 0, 0, 0, -300])),
        DataType::UInt64 => Value::Integer(among(&[4, 4, 1 << 31, u64::MAX as i128 - 4])),
        DataType::Float32 => Value::float(near as f64 / 10.0),
        DataType::Decimal128(12, _) => Value::Integer(among(&[0, 0, 10_000, -999_999_999_990])),
        DataType::Decimal128(..) => {
            Value::Integer(among(&[0, 0, 0, 10_i128.pow(38) - 5, 5 - 10_i128.pow(38)]))
        }
        DataType::Decimal256(..) => {
            Value::at(&Decimal256Array::from(vec![i256::from_i128(near)]), 0).unwrap()
        }
        DataType::Timestamp(..) => Value::Integer(among(&[0, 1 << 50])),
        DataType::Utf8View => Value::Bytes(random_text(rng).into_bytes()),
        _ => {
            Value::Bytes(vec![*[0, 0x80, 0xff].choose(rng).unwrap(); *[0, 1, 2, 35, 36].choose(rng).unwrap()])
        }
    }
}

/// A row with the first `columns` columns, each of which is NULL or absent with the chance `holes`.
pub fn random_row(rng: &mut StdRng, columns: usize, holes: f64) -> Row {
    let mut row = Row::new();
    for column in 0..columns {
        if !rng.random_bool(holes) {
            row.insert(column, Some(random_value(rng, column)));
        } else if rng.random() {
            row.insert(column, None);
        }
    }
    row
}

/// An array of the stored type of `column`.
pub fn stored<'a>(column: usize, values: impl Iterator<Item = Option<&'a Value>> + Clone) -> ArrayRef {
    let integers = values.clone().map(|value| match value? {
        Value::Integer(value) => Some(*value),
        _ => None,
    });
    let bytes = values.clone().map(|value| match value? {
        Value::Bytes(bytes) => Some(&bytes[..]),
        _ => None,
    });
    match &SHOWN[column] {
        DataType::UInt64 => Arc::new(UInt64Array::from_iter(integers.map(|value| Some(value? as u64)))),
        DataType::Float32 => Arc::new(Float64Array::from_iter(values.map(|value| match value? {
            Value::Float(key) => Some(key.get()),
            _ => None,
        }))),
        shown @ DataType::Decimal128(..) => {
            Arc::new(Decimal128Array::from_iter(integers).with_data_type(shown.clone()))
        }
        shown @ DataType::Decimal256(..) => {
            let decode = |bytes: &[u8]| i256::from_be_bytes(bytes.try_into().unwrap()) ^ i256::MIN;
            Arc::new(
                Decimal256Array::from_iter(bytes.map(|bytes| bytes.map(decode)))
                    .with_data_type(shown.clone()),
            )
        }
        DataType::Utf8View | DataType::BinaryView => Arc::new(BinaryArray::from_iter(bytes)),
        _ => Arc::new(Int64Array::from_iter(integers.map(|value| Some(value? as i64)))),
    }
}

/// Leaves out the columns that no row has.
pub fn batch(versions: &[Version]) -> Versions {
    let cells =
        |column: usize| versions.iter().map(move |(.., row)| row.as_ref().and_then(|row| row.get(&column)));
    let column = |column: usize| Column {
        id: ColumnId(column as i64),
        values: stored(column, cells(column).map(|cell| cell?.as_ref())),
        absent: cells(column)
            .any(|cell| cell.is_none())
            .then(|| cells(column).map(|cell| cell.is_none()).collect()),
    };
    Versions {
        handles: BinaryArray::from_iter_values(versions.iter().map(|(handle, ..)| handle)),
        commit_ts: versions.iter().map(|(_, commit_ts, _)| Timestamp(*commit_ts)).collect(),
        deleted: versions.iter().map(|(.., row)| row.is_none()).collect(),
        columns: (0..SHOWN.len()).filter(|id| cells(*id).any(|cell| cell.is_some())).map(column).collect(),
    }
}

pub fn read(column: usize, fill: Option<&Value>) -> ColumnRead {
    let fill = fill.map(|fill| stored(column, [Some(fill)].into_iter()));
    ColumnRead::new(ColumnId(column as i64), SHOWN[column].clone(), fill)
}

pub fn handle(number: u32) -> Vec<u8> {
    number.to_be_bytes().to_vec()
}

/// A version of a row that has one column.
pub fn put(number: u32, commit_ts: u64, column: usize, value: Value) -> Version {
    (handle(number), commit_ts, Some(Row::from([(column, Some(value))])))
}

type Key = (Vec<u8>, Reverse<u64>);

/// The slow and obvious table: every version ever applied.
#[derive(Clone, Default)]
pub struct Model(pub BTreeMap<Key, Option<Arc<Row>>>);

impl Model {
    pub fn apply(&mut self, versions: &[Version]) {
        for (handle, commit_ts, row) in versions {
            self.0.entry((handle.clone(), Reverse(*commit_ts))).or_insert_with(|| row.clone().map(Arc::new));
        }
    }

    pub fn versions(&self) -> impl Iterator<Item = Version> {
        self.0
            .iter()
            .map(|((handle, Reverse(commit_ts)), row)| (handle.clone(), *commit_ts, row.as_deref().cloned()))
    }

    pub fn replace(&mut self, range: &HandleRange, with: &Model) {
        self.0.retain(|(handle, _), _| !range.contains(handle));
        self.0.extend(with.0.clone().into_iter().filter(|((handle, _), _)| range.contains(handle)));
    }

    pub fn visible(&self, read_ts: u64, range: &HandleRange) -> Vec<&Row> {
        let mut newest = BTreeMap::new();
        for ((handle, Reverse(commit_ts)), row) in &self.0 {
            if *commit_ts <= read_ts && range.contains(handle) {
                newest.entry(handle).or_insert(row.as_deref());
            }
        }
        newest.into_values().flatten().collect()
    }
}
