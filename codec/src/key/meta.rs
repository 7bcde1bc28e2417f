//! The raw keys under `m`, where TiDB keeps its schema as ordinary transactional data.
//!
//! There are named strings, and named hashes with one key per field. Counters are decimal text and
//! everything else is the JSON of a [`crate::schema`] type.

use std::ops::Range;

use super::{encode_into, prefix_range};
use crate::wire::Put;

const STRING: u8 = b's';
const HASH: u8 = b'h';

/// The counter of schema versions.
pub fn schema_version() -> Vec<u8> {
    string("SchemaVersionKey")
}

/// The version of TiDB's system tables, which is there once a TiDB has bootstrapped the cluster.
pub fn bootstrap_version() -> Vec<u8> {
    string("BootstrapKey")
}

/// The counter of database, table and partition ids: the last one given out.
pub fn global_id() -> Vec<u8> {
    string("NextGlobalID")
}

/// The `SchemaDiff` that led to `version`.
pub fn diff(version: i64) -> Vec<u8> {
    string(&format!("Diff:{version}"))
}

/// One `DbInfo`.
pub fn database(database_id: i64) -> Vec<u8> {
    hash_field("DBs", &database_name(database_id))
}

/// Every `DbInfo`.
pub fn databases() -> Range<Vec<u8>> {
    prefix_range(structure("DBs", HASH))
}

/// One `TableInfo`.
pub fn table(database_id: i64, table_id: i64) -> Vec<u8> {
    hash_field(&database_name(database_id), &format!("Table:{table_id}"))
}

/// Every `TableInfo` of a database, and none of the counters that share its hash.
pub fn tables(database_id: i64) -> Range<Vec<u8>> {
    // The prefix is shorter than a group, so it starts the field's encoding unchanged.
    let mut prefix = structure(&database_name(database_id), HASH);
    prefix.extend_from_slice(b"Table:");
    prefix_range(prefix)
}

/// The counter of a table's hidden row ids and AUTO_INCREMENT values: the last one reserved.
pub fn auto_id(database_id: i64, table_id: i64) -> Vec<u8> {
    hash_field(&database_name(database_id), &format!("TID:{table_id}"))
}

fn database_name(database_id: i64) -> String {
    format!("DB:{database_id}")
}

fn string(name: &str) -> Vec<u8> {
    structure(name, STRING)
}

fn hash_field(name: &str, field: &str) -> Vec<u8> {
    let mut raw = structure(name, HASH);
    encode_into(field.as_bytes(), &mut raw);
    raw
}

fn structure(name: &str, kind: u8) -> Vec<u8> {
    let mut raw = vec![b'm'];
    encode_into(name.as_bytes(), &mut raw);
    raw.put_u64_be(kind.into());
    raw
}
