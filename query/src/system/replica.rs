//! The `tideline` database: what the replica says about itself.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, UInt64Array};
use tideline_learner::TableStatus;

use super::SystemTable;

pub(super) const TABLES: &[SystemTable] = &[SystemTable {
    database: "tideline",
    name: "tables",
    schema: || tables(&[]).schema(),
    rows: |reader| Box::pin(async { Ok(tables(&reader.replica.tables().await)) }),
}];

fn tables(tables: &[TableStatus]) -> RecordBatch {
    let each = || tables.iter();
    let columns: [(_, ArrayRef, _); _] = [
        ("table_schema", Arc::new(StringArray::from_iter_values(each().map(|t| &t.table_schema))), false),
        ("table_name", Arc::new(StringArray::from_iter_values(each().map(|t| &t.table_name))), false),
        ("table_id", Arc::new(Int64Array::from_iter_values(each().map(|t| t.table_id))), false),
        ("regions", Arc::new(UInt64Array::from_iter_values(each().map(|t| t.regions as u64))), false),
        ("progress", Arc::new(Float64Array::from_iter_values(each().map(|t| t.progress))), false),
        ("safe_ts", Arc::new(UInt64Array::from_iter_values(each().map(|t| t.safe_ts.0))), false),
        ("lag", Arc::new(Float64Array::from_iter(each().map(|t| t.lag.map(|lag| lag.as_secs_f64())))), true),
        ("rows", Arc::new(UInt64Array::from_iter_values(each().map(|t| t.rows))), false),
        ("error", Arc::new(StringArray::from_iter(each().map(|t| t.error.as_deref()))), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).expect("the columns have one length")
}
