//! The input is a table's definition and then one of its rows, so that any cell can meet any type.
//!
//! ```text
//! column count, key column count, (type, flags, length, scale)*, handle length, handle, value
//! ```

use std::sync::Arc;

use tideline_codec::key;
use tideline_codec::mvcc::Write;
use tideline_codec::row::{RowDecoder, RowLayout};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};

use crate::{Recording, harness};

const MAX_COLUMNS: u8 = 16;
/// In the flags, a bit that no decoder reads stands for the charset `binary`.
const BINARY: u8 = 128;

/// A row is taken whole, as valid Arrow arrays, or leaves no trace.
pub fn check(mut input: &[u8]) -> bool {
    let Some(layout) = take_table(&mut input).and_then(|table| RowLayout::new(&table).ok()) else {
        return false;
    };
    let Some(handle) = input.split_off_first().and_then(|len| input.split_off(..usize::from(*len))) else {
        return false;
    };
    let mut decoder = RowDecoder::new(Arc::new(layout));
    let is_accepted = decoder.push(handle, input).is_ok();
    decoder.push_empty();
    assert_eq!(decoder.push(handle, input).is_ok(), is_accepted);
    for column in decoder.finish() {
        column.values.to_data().validate_full().unwrap();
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
    recording.puts().filter(|put| put.cf != "lock").filter_map(seed).collect()
}
