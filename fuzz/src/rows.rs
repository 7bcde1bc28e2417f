//! The input is a table's definition and then one of its rows, so that any cell can meet any type.
//!
//! ```text
//! column count, key column count, (type, flags, length, scale)*, handle length, handle, value
//! ```

use std::sync::Arc;

use tideline_codec::json::Json;
use tideline_codec::key;
use tideline_codec::mvcc::Write;
use tideline_codec::row::{RowDecoder, RowLayout};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};

use crate::{Recording, harness};

const MAX_COLUMNS: u8 = 16;
/// In the flags, a bit that no decoder reads stands for the charset `binary`.
const BINARY: u8 = 128;

/// A row is taken whole, as valid Arrow arrays, or leaves no trace. JSON and the like are then read too.
pub fn check(mut input: &[u8]) -> bool {
    let Some(table) = take_table(&mut input) else { return false };
    let Ok(layout) = RowLayout::new(&table) else { return false };
    let Some(handle) = input.split_off_first().and_then(|len| input.split_off(..usize::from(*len))) else {
        return false;
    };
    let mut decoder = RowDecoder::new(Arc::new(layout));
    let is_accepted = decoder.push(handle, input).is_ok();
    decoder.push_empty();
    assert_eq!(decoder.push(handle, input).is_ok(), is_accepted);
    for (column, info) in decoder.finish().iter().zip(&table.columns) {
        column.values.to_data().validate_full().unwrap();
        info.field_type.translate(&column.values).unwrap().to_data().validate_full().unwrap();
        assert_eq!(column.values.len(), if is_accepted { 3 } else { 1 });
    }
    is_accepted
}

fn take_table(input: &mut &[u8]) -> Option<TableInfo> {
    let count = input.split_off_first()? % MAX_COLUMNS;
    let key: Vec<usize> = (0..count.min(*input.split_off_first()?).into()).collect();
    let column = |id: u8| {
        let [code, flags, length, scale] = input.split_off(..4)?.try_into().ok()?;
        let field = FieldType::new(TypeCode(code)).with((flags & !BINARY).into());
        let mut field = field.sized(length.cast_signed().into(), scale.cast_signed().into());
        field.elements = ["a", "b", "c"].map(Into::into).into();
        Some(ColumnInfo::new(id.into(), "c", if flags & BINARY == 0 { field } else { field.binary() }))
    };
    Some(TableInfo::new(1, "t", (1..=count).map(column).collect::<Option<_>>()?, &key))
}

pub(crate) fn seeds(recording: &Recording) -> Vec<Vec<u8>> {
    let columns = harness::table(1).columns;
    let mut table = vec![columns.len() as u8, 1];
    for ColumnInfo { field_type: field, .. } in columns {
        table.extend([field.code.0, 0, field.length as u8, field.scale as u8]);
    }
    let seed = |put: tideline_proto::raft_cmdpb::PutRequest| {
        let raw = key::decode(key::split_ts(&put.key).ok()?.0).ok()?;
        let (_, handle) = key::parse_record(&raw)?;
        let row = if put.cf == "write" { Write::parse(&put.value).ok()?.short_value? } else { &put.value };
        Some([&table[..], &[handle.len() as u8], handle, row].concat())
    };
    let recorded = recording.puts().filter(|put| put.cf != "lock").filter_map(seed);
    std::iter::once(unrecorded_types()).chain(recorded).collect()
}

/// A keyless table with the types that have a format of their own inside a cell, and a row of format 2.
fn unrecorded_types() -> Vec<u8> {
    let json = Json::parse(r#"{"a": [1, -2.5, "x", null, {"b": true}], "c": 18446744073709551615}"#);
    let cells = [
        (TypeCode::JSON, json.unwrap().encode().unwrap()),
        (TypeCode::VECTOR, [1_u32.to_le_bytes(), 0.5_f32.to_le_bytes()].concat()),
        (TypeCode::SET, vec![5]),
    ];
    let mut seed = vec![3, 0];
    seed.extend(cells.iter().flat_map(|(code, _)| [code.0, 0, 1, 0]));
    seed.extend([&[8][..], &key::int_handle(1), &[128, 0, 3, 0, 0, 0, 1, 2, 3]].concat());
    let mut end = 0;
    for (_, cell) in &cells {
        end += cell.len() as u16;
        seed.extend(end.to_le_bytes());
    }
    seed.extend(cells.into_iter().flat_map(|(_, cell)| cell));
    assert!(check(&seed), "the made-up row is malformed");
    seed
}
