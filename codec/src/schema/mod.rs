//! TiDB's schema, as the JSON documents under its meta keys describe it.
//!
//! The models keep the fields that a replica needs and ignore the rest. TiDB writes an empty list as
//! `null` and old releases leave fields out, so most fields have a default.

mod fill;
mod partition;
mod placement;
mod shown;
mod table;
mod types;

use serde::{Deserialize, Deserializer, Serialize};

pub use partition::{Partition, PartitionInfo, PartitionKind};
pub use placement::{PartitionValue, Placement};
pub use shown::parse_vector;
pub use table::{ColumnInfo, HandleKind, IndexColumn, IndexInfo, ReplicaInfo, TableInfo, ViewInfo};
pub(crate) use types::Storage;
pub use types::{FieldType, TypeCode};

/// A name that compares without regard to case.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    /// As it was written.
    #[serde(rename = "O")]
    pub original: String,
    /// In lower case.
    #[serde(rename = "L")]
    pub lower: String,
}

impl Name {
    /// Keeps `name` with its lower-case form.
    pub fn new(name: &str) -> Self {
        Self { original: name.to_owned(), lower: name.to_lowercase() }
    }

    /// Whether `name` is this one, in any case.
    pub fn matches(&self, name: &str) -> bool {
        self.lower == name.to_lowercase()
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.original)
    }
}

/// How far online DDL has brought an object. Rows may hold a column before queries see it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State(pub u8);

impl State {
    /// Not there yet, or no longer.
    pub const NONE: Self = Self(0);
    /// Writers only remove it.
    pub const DELETE_ONLY: Self = Self(1);
    /// Writers keep it up to date.
    pub const WRITE_ONLY: Self = Self(2);
    /// So does a job that fills it in for existing rows.
    pub const WRITE_REORGANIZATION: Self = Self(3);
    /// What it replaced is about to go.
    pub const DELETE_REORGANIZATION: Self = Self(4);
    /// The only state that queries see.
    pub const PUBLIC: Self = Self(5);
    /// A new partition waits for its columnar replicas.
    pub const REPLICA_ONLY: Self = Self(6);
}

/// A database.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DbInfo {
    /// Unique among databases, tables and partitions.
    pub id: i64,
    /// Its name.
    #[serde(rename = "db_name")]
    pub name: Name,
    /// The default for its tables.
    #[serde(default)]
    pub charset: String,
    /// The default for its tables.
    #[serde(default)]
    pub collate: String,
    /// Its DDL state.
    #[serde(default)]
    pub state: State,
}

impl DbInfo {
    /// A public database with TiDB's default collation.
    pub fn new(id: i64, name: &str) -> Self {
        let (charset, collate) = (types::DEFAULT_CHARSET.into(), types::DEFAULT_COLLATION.into());
        Self { id, name: Name::new(name), charset, collate, state: State::PUBLIC }
    }
}

/// The kind of a DDL statement. TiDB has many more than are named here, and keeps adding to them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Action(pub u32);

macro_rules! actions {
    ($($name:ident = $code:literal),+) => {
        impl Action {
            $(#[doc = concat!("`", stringify!($name), "`.")] pub const $name: Self = Self($code);)+
        }
    };
}

actions! {
    CREATE_DATABASE = 1, DROP_DATABASE = 2, CREATE_TABLE = 3, DROP_TABLE = 4, ADD_COLUMN = 5, DROP_COLUMN = 6,
    TRUNCATE_TABLE = 11, MODIFY_COLUMN = 12, RENAME_TABLE = 14, SET_DEFAULT = 15, ADD_PARTITION = 19,
    DROP_PARTITION = 20, CREATE_VIEW = 21, TRUNCATE_PARTITION = 23, DROP_VIEW = 24, RECOVER_TABLE = 25,
    EXCHANGE_PARTITION = 42, RENAME_TABLES = 47, RECOVER_DATABASE = 63, REORGANIZE_PARTITION = 64,
    PARTITION_BY = 71, REMOVE_PARTITIONING = 72
}

/// The objects that one schema version touched. It does not say how: reload them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SchemaDiff {
    /// The version that it leads to.
    pub version: i64,
    /// The kind of statement.
    #[serde(rename = "type")]
    pub action: Action,
    /// The first, and usually only, object.
    #[serde(flatten)]
    pub target: Affected,
    /// Everything may have changed.
    pub regenerate_schema_map: bool,
    /// The other objects.
    #[serde(deserialize_with = "null_as_default")]
    pub affected_options: Vec<Affected>,
}

/// An object that a [`SchemaDiff`] names. An id is 0 where it does not apply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Affected {
    /// Its database.
    pub schema_id: i64,
    /// The table.
    pub table_id: i64,
    /// Its database before a rename.
    pub old_schema_id: i64,
    /// Its id before a truncation or an exchange.
    pub old_table_id: i64,
}

fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}
