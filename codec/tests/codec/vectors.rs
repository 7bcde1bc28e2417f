//! Bytes and documents that TiDB, TiKV and TiFlash state in their own tests.
//!
//! They are other projects' data, so they live beside the repository and these tests skip without them.

use std::fs;
use std::io::Write as _;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, DurationMicrosecondArray, ListArray, StringArray, StringViewArray, new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type, Int64Type};
use serde_json::{Value, json};
use tideline_codec::datum::Datum;
use tideline_codec::json::Json;
use tideline_codec::key::{self, meta};
use tideline_codec::mvcc::{Write, WriteKind};
use tideline_codec::row::{DecodedColumn, RowFormat};
use tideline_codec::schema::{ColumnInfo, DbInfo, FieldType, Placement, TableInfo, TypeCode};
use tideline_codec::time::{INVALID_BELOW, stored_text};

use crate::samples::{decoder, encode_rows, show};

pub fn json_lines(path: &Path) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn vectors(name: &str) -> Vec<Value> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/reference/vectors");
    if !folder.is_dir() {
        // Unlike `eprintln!`, this gets past the test harness's capture.
        let notice = format!("skipped the {name} vectors: {} is absent\n", folder.display());
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        return Vec::new();
    }
    json_lines(&folder.join(format!("{name}.jsonl")))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(text(value)).unwrap()
}

fn decode(table: &TableInfo, handle: &[u8], value: &[u8]) -> Vec<DecodedColumn> {
    let mut decoder = decoder(table);
    decoder.push(handle, value).unwrap();
    decoder.finish()
}

/// A column for a value that is described by `tp` and the like.
fn column(id: i64, cell: &Value) -> ColumnInfo {
    let mut field = FieldType::new(TypeCode(cell["tp"].as_u64().unwrap() as u8));
    field.flags = if cell["unsigned"] == true { FieldType::UNSIGNED } else { 0 };
    field.elements = serde_json::from_value(cell["elems"].clone()).unwrap_or_default();
    if field.code == TypeCode::DECIMAL {
        let (integer, fraction) = text(&cell["value"]).split_once('.').unwrap_or((text(&cell["value"]), ""));
        let precision = cell["precision"].as_i64().unwrap_or((integer.len() + fraction.len()) as i64);
        field = field.sized(precision, fraction.len() as i64);
    }
    // With a default, a NULL is written out.
    ColumnInfo { default: Some("0".into()), ..ColumnInfo::new(id, "c", field) }
}

/// What a cell should be in its column's shown type, by Arrow's own parsers; `None` if there is no such value.
fn shown(column: &ColumnInfo, cell: &Value) -> Option<ArrayRef> {
    let value = match cell.get("value_hex") {
        Some(hex) => Some(String::from_utf8(bytes(hex)).ok()?),
        None => cell["value"].as_str().map(str::to_owned),
    };
    let (array, to) = (StringArray::from(vec![value.as_deref()]), column.shown_type()?);
    match (&to, value.as_deref()) {
        (DataType::Duration(_), Some(nanos)) => {
            let micros = nanos.parse::<i64>().unwrap() / 1000;
            return Some(Arc::new(DurationMicrosecondArray::from(vec![micros])));
        }
        (DataType::List(_), Some(list)) => {
            let floats: Vec<Option<f32>> = serde_json::from_str(list).unwrap();
            return Some(Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>([Some(floats)])));
        }
        (_, Some(document)) if column.field_type.code == TypeCode::JSON => {
            let printed = Json::parse(document).unwrap().to_string();
            assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), document.parse::<Value>().unwrap());
            return Some(Arc::new(StringViewArray::from(vec![printed])));
        }
        (_, None) => return Some(new_null_array(&to, 1)),
        _ => {}
    }
    // Arrow knows named zones only with a zone database, and UTC needs none.
    let plain =
        if let DataType::Timestamp(unit, _) = to { DataType::Timestamp(unit, None) } else { to.clone() };
    let mut parsed = cast(&array, &plain).unwrap();
    if plain != to {
        parsed = cast(&cast(&parsed, &DataType::Int64).unwrap(), &to).unwrap();
    }
    parsed.is_valid(0).then_some(parsed)
}

fn check(column: &ColumnInfo, stored: Option<&ArrayRef>, cell: &Value) {
    let Some(stored) = stored.filter(|stored| stored.is_valid(0)) else {
        return assert_eq!(cell.get("value"), Some(&Value::Null), "{cell}");
    };
    assert_eq!(stored.data_type(), &column.stored_type());
    match shown(column, cell) {
        Some(expected) => assert_eq!(&show(column, stored), &expected, "{cell}"),
        // No Arrow type holds it, but nothing of it is lost.
        None => {
            let code = stored.as_primitive::<Int64Type>().value(0);
            assert!(code < INVALID_BELOW, "{cell}");
            assert!(stored_text(code, false).unwrap().starts_with(text(&cell["value"])), "{cell}");
        }
    }
}

/// Decodes a row, and checks that encoding gives the same bytes where the row is in the form that we write.
fn check_row(cells: &[Value], row: &[u8]) -> Vec<DecodedColumn> {
    let mut cells: Vec<_> =
        cells.iter().map(|cell| (column(cell["id"].as_i64().unwrap_or(1), cell), cell)).collect();
    let in_order = cells.is_sorted_by_key(|(column, _)| column.id);
    cells.sort_by_key(|(column, _)| column.id);
    let table = TableInfo::new(1, "t", cells.iter().map(|(column, _)| column.clone()).collect(), &[]);
    let decoded = decode(&table, &key::int_handle(1), row);
    for ((column, cell), decoded) in cells.iter().zip(&decoded) {
        assert!(decoded.absent.is_none());
        check(column, Some(&decoded.values), cell);
    }
    let format = match row {
        [0x80, 0 | 1, ..] => Some(RowFormat::V2),
        [0x80, ..] | [0] => None,
        _ => in_order.then_some(RowFormat::V1),
    };
    let arrays: Option<Vec<_>> = cells.iter().map(|(column, cell)| shown(column, cell)).collect();
    let shapes_are_known = cells.iter().all(|(_, cell)| cell["tp"] != 246 || cell["precision"].is_number());
    if let (Some(format), Some(arrays), true) = (format, arrays, shapes_are_known) {
        assert_eq!(hex::encode(&encode_rows(&table, &arrays, format)[0].1), hex::encode(row));
    }
    decoded
}

fn check_cell(cell: &Value, bytes: &[u8]) -> ArrayRef {
    let row = [&[0x80, 0, 1, 0, 0, 0, 1, bytes.len() as u8, 0], bytes].concat();
    Arc::clone(&check_row(std::slice::from_ref(cell), &row)[0].values)
}

fn check_datums(mut input: &[u8], expected: &Value) {
    for expected in expected.as_array().unwrap() {
        let value = || text(&expected["value"]);
        match (Datum::take(&mut input).unwrap(), text(&expected["kind"])) {
            (Datum::Null, "null") => {}
            (Datum::Int(found), "int") => assert_eq!(found.to_string(), value()),
            (Datum::Uint(found), "uint") => assert_eq!(found.to_string(), value()),
            (Datum::Float(found), "float") => assert_eq!(Ok(found), value().parse()),
            (Datum::Bytes(found), "bytes") => assert_eq!(found, bytes(&expected["value_hex"])),
            (Datum::Decimal(found), "decimal") => {
                drop(check_cell(&json!({"tp": 246, "value": value()}), found))
            }
            (found, _) => panic!("{found:?} is not {expected}"),
        }
    }
    assert!(input.iter().all(|&padding| padding == 0));
}

#[test]
fn memcomparable() {
    for vector in vectors("memcomparable") {
        let (encoded, raw) = (bytes(&vector["hex"]), vector.get("raw_hex").map(bytes));
        assert_eq!(key::decode(&encoded).ok(), raw, "{vector}");
        assert!(raw.is_none_or(|raw| key::encode(&raw) == encoded), "{vector}");
    }
}

#[test]
fn datums() {
    for vector in vectors("datums") {
        match vector.get("datums") {
            Some(datums) => check_datums(&bytes(&vector["hex"]), datums),
            None => assert!(Datum::take(&mut &bytes(&vector["hex"])[..]).is_err(), "{vector}"),
        }
    }
}

#[test]
fn keys() {
    for vector in vectors("keys") {
        let given = bytes(&vector["hex"]);
        let raw = if vector["layer"] == "encoded" { key::decode(&given) } else { Ok(given) };
        assert_eq!(raw.is_err(), vector["error"] == true, "{vector}");
        let Ok(raw) = raw else { continue };
        let number = |field: &str| text(&vector[field]).rsplit(':').next().unwrap().parse::<i64>().unwrap();
        let expected = match text(&vector["kind"]) {
            "record" => {
                let (table_id, handle) = key::parse_record(&raw).unwrap();
                assert_eq!(table_id, number("table_id"));
                match vector.get("datums") {
                    Some(datums) => check_datums(handle, datums),
                    None => assert_eq!(key::parse_int_handle(handle), Ok(number("int_handle"))),
                }
                key::record(table_id, handle)
            }
            "index" => {
                assert_eq!(key::parse_record(&raw), None);
                check_datums(&raw[19..], &vector["datums"]);
                [&key::table_prefix(number("table_id")), &raw[9..]].concat()
            }
            "table_prefix" => key::table_prefix(number("table_id")),
            "record_prefix" => key::record_range(number("table_id")).start,
            _ if vector["key"] == "SchemaVersionKey" => meta::schema_version(),
            "meta_string" => meta::diff(number("key")),
            _ if vector["key"] == "DBs" => meta::database(number("field")),
            _ if text(&vector["field"]).starts_with("TID") => meta::auto_id(number("key"), number("field")),
            _ => meta::table(number("key"), number("field")),
        };
        assert_eq!(raw, expected, "{vector}");
    }
}

#[test]
fn rows() {
    for vector in vectors("rows") {
        check_row(vector["columns"].as_array().unwrap(), &bytes(&vector["hex"]));
    }
}

#[test]
fn decimals() {
    for mut vector in vectors("decimals") {
        vector["tp"] = TypeCode::DECIMAL.0.into();
        let header = ["precision", "scale"].map(|field| vector[field].as_u64().unwrap() as u8);
        let header = if vector["header"] == true { &[][..] } else { &header };
        check_cell(&vector, &[header, &bytes(&vector["hex"])].concat());
    }
}

#[test]
fn times_and_cells() {
    for vector in [vectors("times"), vectors("cells")].concat() {
        let cell = bytes(&vector["hex"]);
        let stored = check_cell(&vector, &cell);
        assert!(stored.as_binary_opt::<i32>().is_none_or(|kept| kept.value(0) == cell));
    }
}

#[test]
fn json_binary() {
    for vector in vectors("json_binary").iter().filter(|vector| vector["error"] != true) {
        let document = [vec![vector["type_code"].as_u64().unwrap() as u8], bytes(&vector["hex"])].concat();
        let datum = [&[10], &document[..], b"next"].concat();
        assert_eq!(Datum::take(&mut &datum[..]), Ok(Datum::Bytes((&document).into())), "{vector}");
        let (decoded, expected) = (Json::decode(&document).unwrap(), text(&vector["text"]));
        if document[0] >= 12 {
            assert_eq!(decoded, Json::String(expected.into()));
        } else {
            // The vectors write a whole float as an integer, and TiDB no longer does.
            let read = |text: &str| text.replace(".0,", ",").replace(".0]", "]").replace(".0}", "}");
            match decoded {
                Json::Float(number) => assert_eq!(Ok(number), expected.parse()),
                _ => assert_eq!(read(&decoded.to_string()), expected),
            }
        }
        if document[0] <= 12 {
            let again = Json::parse(&decoded.to_string()).unwrap().encode().unwrap();
            assert_eq!(hex::encode(again), hex::encode(document), "{vector}");
        }
    }
}

fn table_info(vector: &Value) -> TableInfo {
    serde_json::from_value(vector["table_info"].clone()).unwrap()
}

fn find<'a>(table: &'a TableInfo, id: &str) -> &'a ColumnInfo {
    table.columns.iter().find(|column| column.id.to_string() == id).unwrap()
}

#[test]
fn write_records() {
    let tables = vectors("table_infos");
    for vector in vectors("write_records") {
        let table = table_info(tables.iter().find(|table| table["name"] == vector["table_info"]).unwrap());
        let (versioned, record) = (bytes(&vector["key_hex"]), bytes(&vector["value_hex"]));
        let write = Write::parse(&record).unwrap();
        assert_eq!(write.encode(), record);
        assert_eq!(write.kind == WriteKind::Put, vector["expect"].is_object());
        let Some(expected) = vector["expect"].as_object() else { continue };
        let raw = key::decode(key::split_ts(&versioned).unwrap().0).unwrap();
        let decoded = decode(&table, key::parse_record(&raw).unwrap().1, write.short_value.unwrap());
        for (id, cell) in expected {
            let column = find(&table, id);
            let decoded = decoded.iter().find(|decoded| decoded.id == column.id).unwrap();
            let value =
                if decoded.absent.is_some() { column.fill().unwrap() } else { Some(decoded.values.clone()) };
            check(column, value.as_ref(), cell);
        }
    }
}

#[test]
fn table_infos() {
    use tideline_codec::schema::HandleKind;
    for vector in vectors("table_infos") {
        let table = table_info(&vector);
        let tagged = |tag: &str| vector["tags"].as_array().unwrap().contains(&tag.into());
        assert!(tagged(match table.handle_kind().unwrap() {
            HandleKind::Hidden => "rowid",
            HandleKind::Int(_) => "int_handle",
            HandleKind::Common(_) => "common_handle",
        }));
        assert_eq!(table.physical_ids() != [table.id], tagged("partitioned"));
        assert!(table.partitioning().is_none_or(|info| Placement::new(&table.columns, info).is_some()));
        assert!(!tagged("non_public_column") || table.public_columns().count() < table.columns.len());
        assert!(table.columns.iter().all(|column| column.fill().is_ok()), "{vector}");
        for (id, cell) in vector["missing_column_values"].as_object().into_iter().flatten() {
            let column = find(&table, id);
            check(column, column.fill().unwrap().as_ref(), cell);
        }
    }
}

/// A replica reads no index. But an entry holds its row's handle, with sort keys in place of strings.
#[test]
fn index_entries() {
    for vector in vectors("index_entries") {
        let entry = [bytes(&vector["key_hex"]), bytes(&vector["value_hex"])].concat();
        assert_eq!(key::parse_record(&entry), None);
        let Some(parts) = vector["handle_columns"].as_array() else { continue };
        let datums = vector["datums"].as_array().unwrap();
        let describe = |part: &Value| {
            let id = part["id"].as_i64().unwrap();
            let mut column = ColumnInfo::new(id, &format!("c{id}"), column(id, part).field_type);
            column.field_type.collation = part["collation"].as_str().unwrap_or("binary").into();
            column
        };
        let table =
            TableInfo::new(1, "t", parts.iter().map(describe).collect(), &Vec::from_iter(0..parts.len()));
        let cells = table.columns.iter().zip(&datums[datums.len() - parts.len()..]);
        let arrays = Vec::from_iter(cells.clone().map(|(column, cell)| shown(column, cell).unwrap()));
        let (handle, row) = encode_rows(&table, &arrays, RowFormat::V2).remove(0);
        assert!(entry.windows(handle.len()).any(|window| window == handle), "{vector}");
        cells
            .zip(decode(&table, &handle, &row))
            .for_each(|((column, cell), found)| check(column, Some(&found.values), cell));
    }
}

#[test]
fn db_infos() {
    for vector in vectors("db_infos") {
        let database: DbInfo = serde_json::from_value(vector["db_info"].clone()).unwrap();
        assert_eq!(serde_json::to_value(database).unwrap(), vector["db_info"]);
    }
}
