//! A generated table for each feature. `plain`, `sliced`, `parted` and `changed` start with the same rows, so
//! the first shows what the others' features cost.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use tideline_bench::server::Server;

use crate::data::mix;
use crate::loader::Loader;

pub const WIDE_COLUMNS: u64 = 200;
/// DuckDB runs it too.
pub const UPDATE: &str = "UPDATE changed SET v = v + 1 WHERE id % 10 = 0";
const BATCH_ROWS: u64 = 8192;
const REGION_ROWS: usize = 1000;
const PARTITIONS: u64 = 64;

pub struct Table {
    pub name: &'static str,
    rows: u64,
    /// Those after `id`.
    columns: Vec<Column>,
}

#[derive(Clone)]
struct Column {
    name: String,
    sql_type: String,
    values: Values,
}

/// How a value follows from its row's id.
#[derive(Clone, Copy)]
enum Values {
    Number {
        below: u64,
        salt: u64,
    },
    /// One of so many words, each in several spellings that differ in case and accents.
    Word(u64),
    Document,
}

pub fn all(rows: u64) -> Vec<Table> {
    let column =
        |name: &str, sql_type: &str, values| Column { name: name.into(), sql_type: sql_type.into(), values };
    let number = |name: &str, below, salt| column(name, "BIGINT", Values::Number { below, salt });
    let word = |name, collation, words| {
        column(name, &format!("VARCHAR(40) COLLATE utf8mb4_{collation}"), Values::Word(words))
    };
    let people = vec![
        word("city", "general_ci", 1000),
        word("name_general", "general_ci", rows / 4),
        word("name_unicode", "unicode_ci", rows / 4),
        word("name_0900", "0900_ai_ci", rows / 4),
        word("name_bin", "bin", rows / 4),
    ];
    let wide = (0..WIDE_COLUMNS).map(|index| number(&format!("c{index}"), 1000, index)).collect();
    let pairs = |name| Table { name, rows, columns: vec![number("k", 1000, 0), number("v", 1_000_000, 1)] };
    let others = [
        Table { name: "people", rows, columns: people },
        Table { name: "events", rows, columns: vec![column("doc", "JSON", Values::Document)] },
        Table { name: "wide", rows: rows / 10, columns: wide },
    ];
    ["plain", "sliced", "parted", "changed"].map(pairs).into_iter().chain(others).collect()
}

/// Creates and fills the tables, and gives `sliced` its regions and `parted` its partitions.
pub async fn load(playground: &Server, rows: u64) -> Result<()> {
    for table in all(rows) {
        let columns = table.columns.iter().map(|column| format!(", {} {}", column.name, column.sql_type));
        let definition =
            format!("CREATE TABLE {} (id BIGINT PRIMARY KEY{})", table.name, columns.collect::<String>());
        Loader::create(playground, table.name, &definition).await?.load(table.batches()).await?;
    }
    let mut session = playground.session().await?;
    let keys: Vec<_> = (0..rows).step_by(REGION_ROWS).map(|id| format!("({id})")).collect();
    session.execute(&format!("SPLIT TABLE sliced BY {}", keys.join(", "))).await?;
    session
        .execute(&format!("ALTER TABLE parted PARTITION BY HASH (id) PARTITIONS {PARTITIONS}"))
        .await
        .map(drop)
}

impl Table {
    pub fn batches(&self) -> impl Iterator<Item = RecordBatch> {
        (0..self.rows).step_by(BATCH_ROWS as usize).map(|start| {
            let ids = start..self.rows.min(start + BATCH_ROWS);
            let id: ArrayRef = Arc::new(Int64Array::from_iter_values(ids.clone().map(u64::cast_signed)));
            let others =
                self.columns.iter().map(|column| (column.name.as_str(), column.values.of(ids.clone())));
            RecordBatch::try_from_iter([("id", id)].into_iter().chain(others))
                .expect("they are of one length")
        })
    }
}

impl Values {
    fn of(self, ids: Range<u64>) -> ArrayRef {
        match self {
            Self::Number { below, salt } => {
                Arc::new(Int64Array::from_iter_values(ids.map(|id| (mix(id, salt) % below).cast_signed())))
            }
            Self::Word(words) => Arc::new(StringArray::from_iter_values(ids.map(|id| word(id, words)))),
            Self::Document => Arc::new(StringArray::from_iter_values(ids.map(document))),
        }
    }
}

fn word(id: u64, words: u64) -> String {
    let (rank, spelling) = (mix(id, 0) % words, mix(id, 1) % 4);
    let letters = (0..6 + rank % 10).map(|index| char::from(b'a' + (mix(rank, index) % 26) as u8));
    let word = if rank == 0 { "geneva".to_owned() } else { letters.collect() };
    match spelling {
        0 => word.to_uppercase(),
        1 => word.replace('e', "é"),
        _ => word,
    }
}

fn document(id: u64) -> String {
    let kind = ["view", "click", "buy", "leave"][mix(id, 0) as usize % 4];
    let tags: Vec<_> = (0..mix(id, 1) % 5).map(|index| mix(id, 2 + index) % 50).collect();
    let user = serde_json::json!({"id": mix(id, 7) % 10_000, "city": word(id, 1000)});
    serde_json::json!({"kind": kind, "amount": mix(id, 8) % 1000, "tags": tags, "user": user}).to_string()
}
