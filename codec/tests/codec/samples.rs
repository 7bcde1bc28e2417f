//! Seeded random inputs, and the steps that several tests share.

use std::io::{self, Cursor};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryViewArray, Decimal256Array, Float32Array, Int64Array, ListArray, StringViewArray,
    UInt64Array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type, i256};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tideline_codec::json::Json;
use tideline_codec::mvcc::{LastChange, Lock, LockKind, Write, WriteKind};
use tideline_codec::row::{HandleEncoder, RowDecoder, RowEncoder, RowFormat, RowLayout};
use tideline_codec::schema::{ColumnInfo, FieldType, HandleKind, TableInfo, TypeCode};
use tideline_codec::{key, sst};

pub type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

pub fn for_seeds(count: u64, check: impl Fn(&mut StdRng)) {
    for seed in 0..count {
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&mut StdRng::seed_from_u64(seed))));
        assert!(outcome.is_ok(), "failed with seed {seed}");
    }
}

/// Mostly the bytes that mean something to the key encoding.
pub fn bytes(rng: &mut StdRng, max_len: usize) -> Vec<u8> {
    let len = rng.random_range(0..=max_len);
    (0..len).map(|_| *[0, 0, 0, 1, b' ', 0xf7, 0xfa, 0xff, 0xff].choose(rng).unwrap()).collect()
}

/// As likely small as large.
pub fn number(rng: &mut StdRng) -> u64 {
    rng.random::<u64>().unbounded_shr(rng.random_range(0..80))
}

pub fn write<'a>(rng: &mut StdRng, value: &'a [u8]) -> Write<'a> {
    let kind =
        *[WriteKind::Put, WriteKind::Delete, WriteKind::Lock, WriteKind::Rollback].choose(rng).unwrap();
    Write {
        overlapped_rollback: rng.random(),
        gc_fence: rng.random_bool(0.5).then(|| number(rng)),
        last_change: last_change(rng),
        txn_source: number(rng),
        ..Write::new(kind, number(rng), rng.random_bool(0.5).then_some(value))
    }
}

pub fn lock<'a>(rng: &mut StdRng, value: &'a [u8]) -> Lock<'a> {
    Lock {
        kind: *[LockKind::Put, LockKind::Delete, LockKind::Lock, LockKind::Pessimistic].choose(rng).unwrap(),
        primary: &value[value.len() / 2..],
        start_ts: number(rng),
        ttl_ms: number(rng),
        short_value: rng.random_bool(0.5).then_some(value),
        for_update_ts: number(rng),
        txn_size: number(rng),
        min_commit_ts: number(rng),
        async_secondaries: rng.random_bool(0.5).then(|| value.chunks(40).collect()),
        rollback_ts: (0..rng.random_range(0..3)).map(|_| number(rng)).collect(),
        last_change: last_change(rng),
        txn_source: number(rng),
        locked_with_conflict: rng.random(),
        generation: number(rng),
    }
}

fn last_change(rng: &mut StdRng) -> Option<LastChange> {
    rng.random_bool(0.5).then(|| LastChange { commit_ts: number(rng), distance: number(rng) })
}

/// A table with any kind of handle, and one array of the shown type for each column.
pub fn table(rng: &mut StdRng, rows: usize) -> (TableInfo, Vec<ArrayRef>) {
    let (count, id_step) = (rng.random_range(1..8), *[1, 1, 100].choose(rng).unwrap());
    let column = |position: usize| ColumnInfo {
        default: rng.random_bool(0.5).then(|| "0".into()),
        ..ColumnInfo::new(1 + position as i64 * id_step, &format!("c{position}"), field_type(rng))
    };
    let columns = (0..count).map(column).collect();
    let primary_key: Vec<_> = (0..count).rev().take(rng.random_range(0..3)).collect();
    let table = TableInfo::new(1, "t", columns, &primary_key);
    let arrays = table.columns.iter().map(|column| array(rng, column, rows)).collect();
    (table, arrays)
}

const ELEMENTS: [&str; 3] = ["b", "é", "a"];

pub fn json(rng: &mut StdRng, depth: u32) -> Json {
    let text = |rng: &mut StdRng| String::from_utf8_lossy(&bytes(rng, 6)).into_owned();
    let count = rng.random_range(0..4);
    match rng.random_range(0..if depth == 0 { 6 } else { 9 }) {
        0 => Json::Null,
        1 => Json::Bool(rng.random()),
        2 => Json::Integer(number(rng).into()),
        3 => Json::Integer(rng.random::<i64>().into()),
        4 => Json::Float(f64::from(rng.random::<i16>()) * 10f64.powi(rng.random_range(-25..25))),
        5 => Json::String(text(rng)),
        6 => Json::Array((0..count).map(|_| json(rng, depth - 1)).collect()),
        _ => Json::Object((0..count).map(|_| (text(rng), json(rng, depth - 1))).collect()),
    }
}

/// Stored values in their shown type.
pub fn show(column: &ColumnInfo, stored: &ArrayRef) -> ArrayRef {
    cast(&column.field_type.translate(stored).unwrap(), &column.shown_type().unwrap()).unwrap()
}

fn field_type(rng: &mut StdRng) -> FieldType {
    use TypeCode as T;
    let codes = [
        T::TINYINT,
        T::INT,
        T::BIGINT,
        T::FLOAT,
        T::DECIMAL,
        T::DATE,
        T::DATETIME,
        T::TIMESTAMP,
        T::VARCHAR,
        T::CHAR,
        T::TIME,
        T::YEAR,
        T::BIT,
        T::ENUM,
        T::SET,
        T::JSON,
        T::VECTOR,
    ];
    let field = FieldType::new(*codes.choose(rng).unwrap());
    let precision = rng.random_range(1..=65);
    match field.code {
        T::DECIMAL => field.sized(precision, rng.random_range(0..=precision.min(30))),
        T::ENUM | T::SET => FieldType { elements: ELEMENTS.map(String::from).into(), ..field },
        T::VARCHAR if rng.random() => field.binary(),
        _ if field.is_integer() && rng.random() => field.with(FieldType::UNSIGNED),
        _ => field,
    }
}

fn array(rng: &mut StdRng, column: &ColumnInfo, rows: usize) -> ArrayRef {
    fn values<A: FromIterator<Option<T>>, T>(
        rng: &mut StdRng,
        of: (usize, bool),
        one: impl Fn(&mut StdRng) -> T,
    ) -> A {
        let (rows, nullable) = of;
        (0..rows).map(|_| (!nullable || rng.random_bool(0.8)).then(|| one(rng))).collect()
    }
    let (field, shown, of) = (&column.field_type, column.shown_type().unwrap(), (rows, column.is_nullable()));
    let spare_bits = 64 - field.integer_bits().unwrap_or(64);
    let array: ArrayRef = match shown {
        DataType::Float32 => Arc::new(values::<Float32Array, _>(rng, of, |rng| rng.random_range(-1e9..1e9))),
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            let decimal = |rng: &mut StdRng| {
                let sign = if rng.random() { 1 } else { -1 };
                let digits = 0..rng.random_range(0..=precision);
                digits.fold(i256::ZERO, |value, _| {
                    value * i256::from(10) + i256::from(sign * rng.random_range(0..10))
                })
            };
            Arc::new(
                values::<Decimal256Array, _>(rng, of, decimal)
                    .with_precision_and_scale(precision, scale)
                    .unwrap(),
            )
        }
        DataType::Date32 => {
            Arc::new(values::<Int64Array, _>(rng, of, |rng| rng.random_range(-719_528..=2_932_896)))
        }
        DataType::Timestamp(..) => {
            Arc::new(values::<Int64Array, _>(rng, of, |rng| rng.random_range(-(1 << 55)..1 << 57)))
        }
        DataType::Duration(_) => Arc::new(values::<Int64Array, _>(rng, of, |rng| rng.random::<i64>() >> 23)),
        DataType::Int16 => Arc::new(values::<Int64Array, _>(rng, of, |rng| rng.random_range(1901..=2155))),
        DataType::List(_) => {
            let floats = |rng: &mut StdRng| {
                Vec::from_iter(bytes(rng, 5).into_iter().map(|byte| Some(f32::from(byte) / 7.0)))
            };
            Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(values::<Vec<_>, _>(
                rng, of, floats,
            )))
        }
        _ if field.code == TypeCode::JSON => {
            Arc::new(values::<StringViewArray, _>(rng, of, |rng| json(rng, 3).to_string()))
        }
        _ if field.is_translated() => {
            let names = [if field.code == TypeCode::SET { "b,a" } else { "b" }, "é", ""];
            Arc::new(values::<StringViewArray, _>(rng, of, |rng| *names.choose(rng).unwrap()))
        }
        DataType::BinaryView => Arc::new(values::<BinaryViewArray, _>(rng, of, |rng| bytes(rng, 20))),
        DataType::Utf8View => {
            let padding = if field.code == TypeCode::VARCHAR { "  " } else { "" };
            let text =
                |rng: &mut StdRng| "é".repeat(*[0, 1, 4, 9, 9, 9, 9, 40_000].choose(rng).unwrap()) + padding;
            Arc::new(values::<StringViewArray, _>(rng, of, text))
        }
        _ if shown.is_unsigned_integer() => {
            Arc::new(values::<UInt64Array, _>(rng, of, |rng| number(rng).wrapping_neg() >> spare_bits))
        }
        _ => Arc::new(values::<Int64Array, _>(rng, of, |rng| {
            rng.random::<i64>() >> rng.random_range(spare_bits..64)
        })),
    };
    cast(&array, &shown).unwrap()
}

/// The handle and the value of each row.
pub fn encode_rows(table: &TableInfo, arrays: &[ArrayRef], format: RowFormat) -> Pairs {
    let kind = table.handle_kind().unwrap();
    let keys: Vec<_> =
        kind.columns().iter().map(|column| Arc::clone(&arrays[column.offset as usize])).collect();
    let mut handles = (kind != HandleKind::Hidden).then(|| HandleEncoder::new(table, &keys).unwrap());
    let mut values = RowEncoder::new(table, arrays, format).unwrap();
    let encode = |row| {
        let (mut handle, mut value) = (Vec::new(), Vec::new());
        match &mut handles {
            Some(handles) => handles.encode_into(row, &mut handle),
            None => handle.extend(key::int_handle(row as i64)),
        }
        values.encode_into(row, &mut value);
        (handle, value)
    };
    (0..arrays[0].len()).map(encode).collect()
}

pub fn decoder(table: &TableInfo) -> RowDecoder {
    RowDecoder::new(Arc::new(RowLayout::new(table).unwrap()))
}

pub fn sorted_pairs(rng: &mut StdRng, count: usize) -> Pairs {
    let pairs: std::collections::BTreeMap<_, _> =
        (0..count).map(|_| (bytes(rng, 24), bytes(rng, 100))).collect();
    pairs.into_iter().collect()
}

pub fn write_sst(pairs: &Pairs) -> Vec<u8> {
    let mut writer = sst::Writer::new(Vec::new()).unwrap();
    pairs.iter().for_each(|(key, value)| writer.add(key, value).unwrap());
    writer.finish().unwrap()
}

macro_rules! drain {
    ($reader:expr) => {{
        let (mut reader, mut pairs) = ($reader, Vec::new());
        while let Some((key, value)) = reader.next_entry()? {
            pairs.push((key.to_vec(), value.to_vec()));
        }
        Ok(pairs)
    }};
}

pub fn read_sst(file: &[u8]) -> io::Result<Pairs> {
    drain!(sst::Reader::open(Cursor::new(file))?)
}

pub fn write_locks(pairs: &Pairs) -> Vec<u8> {
    let mut writer = tideline_codec::snapshot::LockWriter::new(Vec::new());
    pairs.iter().for_each(|(key, value)| writer.add(key, value).unwrap());
    writer.finish().unwrap()
}

pub fn read_locks(file: &[u8]) -> io::Result<Pairs> {
    drain!(tideline_codec::snapshot::LockReader::new(file))
}
