//! How a table's rows are spread over partitions, each of which has a physical id of its own.

use serde::{Deserialize, Serialize};

use super::{Action, Name, State, null_as_default};

/// The method of partitioning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionKind(pub u8);

impl PartitionKind {
    /// One partition that holds everything, while a table gains or loses its partitioning.
    pub const NONE: Self = Self(0);
    /// `RANGE` or `RANGE COLUMNS`.
    pub const RANGE: Self = Self(1);
    /// `HASH`.
    pub const HASH: Self = Self(2);
    /// `LIST` or `LIST COLUMNS`.
    pub const LIST: Self = Self(3);
}

/// How a table is partitioned.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionInfo {
    /// The method.
    #[serde(rename = "type")]
    pub kind: PartitionKind,
    /// The SQL expression that places a row, unless `columns` do.
    pub expr: String,
    /// The columns of `RANGE COLUMNS`, `LIST COLUMNS` or `KEY`.
    #[serde(deserialize_with = "null_as_default")]
    pub columns: Vec<Name>,
    /// If not, the rows use the table's id after all.
    pub enable: bool,
    /// The partitions, in the order that the method needs.
    #[serde(deserialize_with = "null_as_default")]
    pub definitions: Vec<Partition>,
    /// The partitions that a DDL statement is adding.
    #[serde(rename = "adding_definitions", deserialize_with = "null_as_default")]
    pub adding: Vec<Partition>,
    /// Those that it is removing.
    #[serde(rename = "dropping_definitions", deserialize_with = "null_as_default")]
    pub dropping: Vec<Partition>,
    /// The kind of that statement. Releases before 8.5 do not say.
    pub ddl_action: Action,
    /// How far it has come.
    pub ddl_state: State,
}

impl PartitionInfo {
    /// Whether queries see one of the definitions. `DROP PARTITION` hides its own before it removes them.
    pub fn shows(&self, partition: &Partition) -> bool {
        self.ddl_action != Action::DROP_PARTITION
            || self.dropping.iter().all(|other| other.id != partition.id)
    }
}

/// One partition.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// The physical id of its rows.
    pub id: i64,
    /// Its name.
    pub name: Name,
    /// Its bound in a `RANGE`, as an SQL literal or `MAXVALUE` for each column.
    #[serde(default, deserialize_with = "null_as_default")]
    pub less_than: Vec<String>,
    /// Its rows in a `LIST`, as SQL literals or `DEFAULT`.
    #[serde(default, deserialize_with = "null_as_default")]
    pub in_values: Vec<Vec<String>>,
}
