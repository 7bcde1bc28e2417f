//! What we write, we read back.

use arrow::array::{Array, AsArray};
use arrow::datatypes::Int64Type;
use rand::Rng;
use tideline_codec::json::Json;
use tideline_codec::key;
use tideline_codec::mvcc::{Lock, Write};
use tideline_codec::row::{RowDecoder, RowError, RowFormat, RowLayout};
use tideline_codec::schema::{ColumnInfo, FieldType, SchemaDiff, TableInfo, TypeCode};

use crate::samples::{self, bytes, decoder, encode_rows, for_seeds};

#[test]
fn encoded_keys_keep_their_order_and_their_timestamp() {
    for_seeds(2000, |rng| {
        let (raw, other, ts) = (bytes(rng, 20), bytes(rng, 20), samples::number(rng));
        let mut versioned = key::encode(&raw);
        assert_eq!(versioned.cmp(&key::encode(&other)), raw.cmp(&other));
        key::append_ts(&mut versioned, ts);
        let (encoded, found_ts) = key::split_ts(&versioned).unwrap();
        assert_eq!((key::decode(encoded).unwrap(), found_ts), (raw, ts));
    });
}

#[test]
fn a_raw_bound_divides_keys_as_its_encoded_bound_does() {
    for_seeds(2000, |rng| {
        let mut bound = key::encode(&bytes(rng, 20));
        bound.truncate(rng.random_range(0..40));
        bound.extend(bytes(rng, 3));
        let raw = key::raw_bound(&bound);
        for cut in 0..=raw.len() {
            for near in [raw[..cut].to_vec(), [&raw[..cut], &bytes(rng, 10)].concat()] {
                assert_eq!(near >= raw, key::encode(&near) >= bound, "{near:x?} against {bound:x?}");
            }
        }
    });
}

#[test]
fn the_range_of_table_documents_leaves_out_counters_and_other_databases() {
    let tables = key::meta::tables(2);
    assert!([1, 104, i64::MAX].iter().all(|&id| tables.contains(&key::meta::table(2, id))));
    assert!(![key::meta::auto_id(2, 104), key::meta::table(21, 104)].iter().any(|key| tables.contains(key)));
    assert!(key::meta::databases().contains(&key::meta::database(2)));
}

#[test]
fn records() {
    for_seeds(1000, |rng| {
        let value = bytes(rng, 255);
        let (write, lock) = (samples::write(rng, &value), samples::lock(rng, &value));
        for later_field in [&b""[..], b"?v"] {
            assert_eq!(Write::parse(&[&write.encode(), later_field].concat()).unwrap(), write);
            assert_eq!(Lock::parse(&[&lock.encode(), later_field].concat()).unwrap(), lock);
        }
    });
}

#[test]
fn rows_of_every_type_in_both_formats() {
    for_seeds(300, |rng| {
        let (table, arrays) = samples::table(rng, 12);
        let mut decoder = decoder(&table);
        for format in [RowFormat::V1, RowFormat::V2] {
            for (handle, value) in encode_rows(&table, &arrays, format) {
                decoder.push(&handle, &value).unwrap();
            }
            decoder.push_empty();
            let decoded = decoder.finish();
            assert_eq!(decoded.len(), arrays.len());
            for ((column, array), decoded) in table.columns.iter().zip(&arrays).zip(decoded) {
                assert_eq!((decoded.id, decoded.values.data_type()), (column.id, &column.stored_type()));
                assert_eq!(&samples::show(column, &decoded.values.slice(0, 12)), array);
                assert!(decoded.values.is_null(12));
                let left_out = (0..12).filter(|&row| array.is_null(row) && column.default.is_none());
                assert!(decoded.absent.iter().flat_map(|absent| absent.set_indices()).eq(left_out));
            }
        }
        assert_eq!(serde_json::from_slice::<TableInfo>(&serde_json::to_vec(&table).unwrap()).unwrap(), table);
    });
}

#[test]
fn json_in_both_forms_and_with_a_byte_changed() {
    for_seeds(1000, |rng| {
        let document = samples::json(rng, 4);
        let mut binary = document.encode().unwrap();
        assert_eq!(Json::decode(&binary).as_ref(), Ok(&document));
        assert_eq!(Json::parse(&document.to_string()), Ok(document));
        let at = rng.random_range(0..binary.len());
        binary[at] = rng.random();
        assert!(Json::decode(&binary).ok().is_none_or(|other| Json::parse(&other.to_string()).is_ok()));
    });
}

#[test]
fn json_prints_as_in_tidb() {
    let text =
        r#"{"bb":[1.0,1e15,-1E-16,0.000001,-0.0,18446744073709551616],"c":1,"a":"\u2028\b\u0001/","c":2}"#;
    let printed = r#"{"a": "\u2028\b\u0001/", "bb": [1.0, 1e15, -1e-16, 0.000001, -0.0, 1.8446744073709552e19], "c": 2}"#;
    assert_eq!(Json::parse(text).unwrap().to_string(), printed);
    let nested = |depth| Json::parse(&("[".repeat(depth) + &"]".repeat(depth)));
    assert!(nested(100).is_ok() && nested(101).is_err() && nested(2_000).is_err());
    assert!(["", "1 2", "1e999", "{a: 1}"].iter().all(|text| Json::parse(text).is_err()));
}

#[test]
fn an_unknown_column_fails_its_row_until_the_layout_knows_or_ignores_it() {
    let table = |ids: &[i64], code| {
        TableInfo::new(
            1,
            "t",
            ids.iter().map(|&id| ColumnInfo::new(id, "c", FieldType::new(code))).collect(),
            &[],
        )
    };
    let decode = |layout: &RowLayout| -> Result<Vec<i64>, RowError> {
        let mut decoder = RowDecoder::new(layout.clone().into());
        decoder.push(&key::int_handle(1), &[0x80, 0, 2, 0, 0, 0, 1, 2, 1, 0, 2, 0, 10, 20])?;
        Ok(decoder.finish().iter().map(|column| column.values.as_primitive::<Int64Type>().value(0)).collect())
    };
    let mut layout = RowLayout::new(&table(&[1], TypeCode::INT)).unwrap();
    assert_eq!(decode(&layout), Err(RowError::UnknownColumn(2)));
    let with = |layout: &RowLayout, code| layout.merged(&RowLayout::new(&table(&[2], code)).unwrap());
    let wider = with(&layout, TypeCode::BIGINT).unwrap();
    assert_eq!(decode(&wider), Ok(vec![10, 20]));
    assert!(with(&wider, TypeCode::DOUBLE).is_err());
    layout.ignore(2);
    assert_eq!(decode(&with(&layout, TypeCode::BIGINT).unwrap()), Ok(vec![10]));
}

#[test]
fn a_schema_diff_is_read_as_tidb_writes_it() {
    let json = r#"{"version":7,"type":11,"schema_id":2,"table_id":9,"old_table_id":8,"affected_options":null,"x":1}"#;
    let diff: SchemaDiff = serde_json::from_str(json).unwrap();
    assert_eq!((diff.version, diff.action.0, diff.target.table_id, diff.target.old_table_id), (7, 11, 9, 8));
    assert_eq!(serde_json::to_value(&diff).unwrap()["schema_id"], 2);
}

#[test]
fn snapshot_files() {
    for_seeds(12, |rng| {
        let count = [0, 1, 17, 3000][rng.random_range(0..4)];
        let pairs = samples::sorted_pairs(rng, count);
        assert_eq!(samples::read_sst(&samples::write_sst(&pairs)).unwrap(), pairs);
        assert_eq!(samples::read_locks(&samples::write_locks(&pairs)).unwrap(), pairs);
    });
}
