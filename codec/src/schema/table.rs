//! Tables and their columns, and what a table's rows are keyed by.

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::types::{DEFAULT_CHARSET, DEFAULT_COLLATION};
use super::{FieldType, Name, PartitionInfo, State, null_as_default};
use crate::Result;
use crate::error::{ensure, error};

/// A table, view or sequence. It does not know its database.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableInfo {
    /// The logical id. Rows are keyed by [`Self::physical_ids`].
    pub id: i64,
    /// Its name.
    pub name: Name,
    /// The default for its columns.
    #[serde(default)]
    pub charset: String,
    /// The default for its columns.
    #[serde(default)]
    pub collate: String,
    /// Every column, including those that queries do not see.
    #[serde(rename = "cols", default, deserialize_with = "null_as_default")]
    pub columns: Vec<ColumnInfo>,
    /// Every index. An integer primary key has none.
    #[serde(rename = "index_info", default, deserialize_with = "null_as_default")]
    pub indexes: Vec<IndexInfo>,
    /// Its DDL state.
    #[serde(default)]
    pub state: State,
    /// The handle is the integer primary key.
    #[serde(default)]
    pub pk_is_handle: bool,
    /// The handle is made of the primary key's columns.
    #[serde(default)]
    pub is_common_handle: bool,
    /// 1 in tables that follow the current rules for common handles.
    #[serde(default)]
    pub common_handle_version: u16,
    /// The highest column id ever used. Ids are not reused.
    #[serde(default)]
    pub max_col_id: i64,
    /// The start_ts of a recent change. Some changes leave it alone, so it is no version.
    #[serde(default)]
    pub update_timestamp: u64,
    /// Its partitions.
    pub partition: Option<PartitionInfo>,
    /// What `SET TIFLASH REPLICA` asked for.
    pub tiflash_replica: Option<ReplicaInfo>,
    /// Present in a view.
    pub view: Option<ViewInfo>,
    /// Present in a sequence.
    pub sequence: Option<Value>,
    /// Not 0 in a temporary table.
    #[serde(default)]
    pub temp_table_type: u8,
}

/// What the handle in a table's record keys is made of.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HandleKind<'a> {
    /// A generated row id that is none of the columns.
    Hidden,
    /// The value of this column, which rows leave out.
    Int(&'a ColumnInfo),
    /// One sortable datum for each of these columns.
    Common(Vec<&'a ColumnInfo>),
}

impl<'a> HandleKind<'a> {
    /// The columns in the handle, in its order.
    pub fn columns(&self) -> &[&'a ColumnInfo] {
        match self {
            Self::Hidden => &[],
            Self::Int(column) => std::slice::from_ref(column),
            Self::Common(columns) => columns,
        }
    }
}

impl TableInfo {
    /// A public table, clustered on the columns at the positions in `primary_key` if there are any.
    ///
    /// Sets the columns' offsets and key flags. Panics on a position that is not a column's.
    pub fn new(id: i64, name: &str, mut columns: Vec<ColumnInfo>, primary_key: &[usize]) -> Self {
        for (offset, column) in (0..).zip(&mut columns) {
            column.offset = offset;
        }
        for &position in primary_key {
            columns[position].field_type.flags |= FieldType::PRIMARY_KEY | FieldType::NOT_NULL;
        }
        let pk_is_handle = matches!(primary_key, &[only] if columns[only].field_type.is_integer());
        let is_common_handle = !pk_is_handle && !primary_key.is_empty();
        let primary = IndexInfo::primary(primary_key.iter().map(|&position| &columns[position]));
        Self {
            id,
            name: Name::new(name),
            charset: DEFAULT_CHARSET.into(),
            collate: DEFAULT_COLLATION.into(),
            max_col_id: columns.iter().map(|column| column.id).max().unwrap_or(0),
            columns,
            indexes: Vec::from_iter(is_common_handle.then_some(primary)),
            state: State::PUBLIC,
            pk_is_handle,
            is_common_handle,
            common_handle_version: is_common_handle.into(),
            ..Self::default()
        }
    }

    /// Whether it has rows in TiKV, unlike a view, a sequence or a temporary table.
    pub fn has_rows(&self) -> bool {
        self.view.is_none() && self.sequence.is_none() && self.temp_table_type == 0
    }

    /// The ids that key the rows a query sees: the partitions', or else the table's own.
    pub fn physical_ids(&self) -> Vec<i64> {
        match self.partitioning() {
            Some(info) => {
                info.definitions.iter().filter(|each| info.shows(each)).map(|each| each.id).collect()
            }
            None => vec![self.id],
        }
    }

    /// Those, and the ids of partitions on their way in or out, which may be written to as well.
    pub fn written_ids(&self) -> Vec<i64> {
        let changing =
            self.partitioning().into_iter().flat_map(|info| info.adding.iter().chain(&info.dropping));
        let mut ids = self.physical_ids();
        ids.extend(changing.map(|partition| partition.id));
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// How its rows are partitioned, if they are.
    pub fn partitioning(&self) -> Option<&PartitionInfo> {
        self.partition.as_ref().filter(|info| info.enable)
    }

    /// The columns that queries see, in their order.
    pub fn public_columns(&self) -> impl Iterator<Item = &ColumnInfo> + Clone {
        self.columns.iter().filter(|column| column.state == State::PUBLIC && !column.hidden)
    }

    /// The columns that a new row holds: the public ones, and those on their way in or out, unless virtual.
    pub fn written_columns(&self) -> impl Iterator<Item = &ColumnInfo> + Clone {
        let states = [State::WRITE_ONLY, State::WRITE_REORGANIZATION, State::PUBLIC];
        self.columns.iter().filter(move |column| states.contains(&column.state) && !column.is_virtual())
    }

    /// What its handles are made of. Fails if the document contradicts itself.
    pub fn handle_kind(&self) -> Result<HandleKind<'_>> {
        let missing = || error!("table {} is clustered on a primary key that it does not define", self.name);
        if self.pk_is_handle {
            let is_key = |column: &&ColumnInfo| column.field_type.has(FieldType::PRIMARY_KEY);
            let column = self.columns.iter().find(is_key).ok_or_else(missing)?;
            ensure!(column.field_type.is_integer(), "the handle of table {} is not an integer", self.name);
            return Ok(HandleKind::Int(column));
        }
        if !self.is_common_handle {
            return Ok(HandleKind::Hidden);
        }
        let index = self.primary_index().filter(|index| !index.columns.is_empty()).ok_or_else(missing)?;
        let column =
            |part: &IndexColumn| self.columns.iter().find(|column| column.name.lower == part.name.lower);
        index.columns.iter().map(column).collect::<Option<_>>().map(HandleKind::Common).ok_or_else(missing)
    }

    pub(crate) fn primary_index(&self) -> Option<&IndexInfo> {
        self.indexes.iter().find(|index| index.is_primary)
    }
}

/// A column.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnInfo {
    /// What rows and storage know it by.
    pub id: i64,
    /// Its name.
    pub name: Name,
    /// Its position in the table.
    #[serde(default)]
    pub offset: i64,
    /// Its SQL type.
    #[serde(rename = "type")]
    pub field_type: FieldType,
    /// Its DDL state.
    #[serde(default)]
    pub state: State,
    /// The value of rows that lack it, as text. See [`Self::fill`].
    pub origin_default: Option<Value>,
    /// The same for a BIT column, in base64.
    pub origin_default_bit: Option<String>,
    /// The value for future inserts, as text. It says nothing about existing rows.
    pub default: Option<Value>,
    /// The expression of a generated column.
    #[serde(default)]
    pub generated_expr_string: String,
    /// Rows hold the generated value.
    #[serde(default)]
    pub generated_stored: bool,
    /// It exists only for an expression index.
    #[serde(default)]
    pub hidden: bool,
    /// From 1 on, TIMESTAMP defaults are in UTC.
    #[serde(default)]
    pub version: u64,
}

impl ColumnInfo {
    /// A public column without a default.
    pub fn new(id: i64, name: &str, field_type: FieldType) -> Self {
        Self { id, name: Name::new(name), field_type, state: State::PUBLIC, version: 2, ..Self::default() }
    }

    /// Whether it is computed on reading, so that no row holds it.
    pub fn is_virtual(&self) -> bool {
        !self.generated_expr_string.is_empty() && !self.generated_stored
    }

    /// Whether it may hold NULL.
    pub fn is_nullable(&self) -> bool {
        !self.field_type.has(FieldType::NOT_NULL)
    }

    /// The lossless type that we keep its values in. No in-place DDL changes it.
    pub fn stored_type(&self) -> DataType {
        self.field_type.storage().arrow_type()
    }

    /// The type that queries see, or `None` if they cannot read this column.
    pub fn shown_type(&self) -> Option<DataType> {
        self.field_type.shown_type().filter(|_| !self.is_virtual())
    }
}

/// An index.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct IndexInfo {
    /// Unique within its table.
    pub id: i64,
    /// Its name.
    #[serde(rename = "idx_name")]
    pub name: Name,
    /// Its columns, in key order.
    #[serde(rename = "idx_cols", deserialize_with = "null_as_default")]
    pub columns: Vec<IndexColumn>,
    /// Its DDL state.
    pub state: State,
    /// No two rows share its values.
    pub is_unique: bool,
    /// It is the primary key.
    pub is_primary: bool,
}

impl IndexInfo {
    fn primary<'a>(columns: impl Iterator<Item = &'a ColumnInfo>) -> Self {
        let whole = |column: &ColumnInfo| IndexColumn {
            name: column.name.clone(),
            offset: column.offset,
            length: -1,
        };
        let columns = columns.map(whole).collect();
        Self {
            id: 1,
            name: Name::new("PRIMARY"),
            columns,
            state: State::PUBLIC,
            is_unique: true,
            is_primary: true,
        }
    }
}

/// One column of an index.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexColumn {
    /// The column's name.
    pub name: Name,
    /// The column's position in the table.
    pub offset: i64,
    /// The length of the indexed prefix, or -1 for the whole value.
    pub length: i64,
}

/// What a view stands for. The names of its columns are those of the table that holds this.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ViewInfo {
    /// The query. TiDB writes each table with its database, and `*` as the columns that it then meant.
    #[serde(rename = "view_select")]
    pub select: String,
}

/// The columnar copies that TiDB wants of a table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ReplicaInfo {
    /// How many.
    pub count: u64,
    /// TiDB may send queries to them.
    pub available: bool,
}
