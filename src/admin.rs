//! What the commands that send `ADMIN` statements share: reading the answers, and naming tables and rates.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use bytesize::ByteSize;

use crate::sql::{Batches, Client, Outcome};

/// Runs a statement that gives rows.
pub async fn rows(client: &mut Client, sql: &str) -> Result<Box<Batches>> {
    match client.run(sql).await? {
        Outcome::Rows(batches) => Ok(batches),
        Outcome::Affected(_) => bail!("the server answered {sql} with no rows"),
    }
}

/// The last value of a column of counts, unless it is NULL.
pub fn last_count(batch: &RecordBatch, name: &str) -> Result<Option<u64>> {
    let counts = batch.column_by_name(name).and_then(|column| column.as_primitive_opt::<UInt64Type>());
    counts.and_then(|counts| counts.iter().next_back()).with_context(|| format!("the server sent no {name}"))
}

/// `database.table`, or a table of the server's default database.
#[derive(Clone)]
pub struct TableName(pub Vec<String>);

impl TableName {
    /// As a statement takes it.
    pub fn quoted(&self) -> String {
        Vec::from_iter(self.0.iter().map(|part| format!("`{}`", part.replace('`', "``")))).join(".")
    }
}

impl FromStr for TableName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts: Vec<String> = text.splitn(2, '.').map(Into::into).collect();
        if parts.iter().any(String::is_empty) { Err("it must be DATABASE.TABLE") } else { Ok(Self(parts)) }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

/// Bytes a second, such as `20MiB` or `20MiB/s`.
pub fn parse_rate(text: &str) -> Result<ByteSize, &'static str> {
    let size = text.strip_suffix("/s").unwrap_or(text).parse().ok();
    size.filter(|size| *size >= ByteSize::kib(1)).ok_or("it must be a size from 1KiB up, such as 20MiB")
}
