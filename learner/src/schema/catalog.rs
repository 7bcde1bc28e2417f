//! The databases and tables of one schema version.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tideline_codec::schema::{DbInfo, TableInfo};

/// One table or view, as of one schema version.
#[derive(Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Table {
    /// The name of its database, as written.
    pub database: String,
    /// TiDB's definition.
    pub info: TableInfo,
    /// Whether this replica keeps its rows. A view has none.
    pub replicated: bool,
}

impl Table {
    /// `database.table`, for messages.
    pub fn qualified_name(&self) -> String {
        format!("{}.{}", self.database, self.info.name.original)
    }
}

/// An immutable schema. Names match in any case.
#[derive(Debug, Default)]
pub struct Catalog {
    /// TiDB's schema version.
    pub version: i64,
    pub(super) databases: BTreeMap<i64, DbInfo>,
    /// Tables and views by id, each with the id of its database.
    pub(super) tables: BTreeMap<i64, (i64, Arc<Table>)>,
    by_name: HashMap<(String, String), Arc<Table>>,
}

impl Catalog {
    pub(super) fn new(
        version: i64,
        databases: BTreeMap<i64, DbInfo>,
        tables: BTreeMap<i64, (i64, Arc<Table>)>,
    ) -> Self {
        let named = |table: &Arc<Table>| (folded(&table.database, &table.info.name.original), table.clone());
        let by_name = tables.values().map(|(_, table)| named(table)).collect();
        Self { version, databases, tables, by_name }
    }

    /// The names of the databases, as written.
    pub fn databases(&self) -> impl Iterator<Item = &str> {
        self.databases.values().map(|database| database.name.original.as_str())
    }

    /// Every table that has rows, replicated or not, in id order.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|(_, table)| table).filter(|table| table.info.has_rows())
    }

    /// Every view, in id order.
    pub fn views(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|(_, view)| view).filter(|view| view.info.view.is_some())
    }

    /// One table by name.
    pub fn table(&self, database: &str, name: &str) -> Option<&Arc<Table>> {
        self.by_name.get(&folded(database, name)).filter(|table| table.info.has_rows())
    }

    /// One view by name.
    pub fn view(&self, database: &str, name: &str) -> Option<&Arc<Table>> {
        self.by_name.get(&folded(database, name)).filter(|view| view.info.view.is_some())
    }

    pub(crate) fn table_by_id(&self, id: i64) -> Option<&Arc<Table>> {
        self.tables.get(&id).map(|(_, table)| table)
    }

    /// Whether `table` has this very definition here.
    pub(crate) fn defines(&self, table: &Arc<Table>) -> bool {
        self.table_by_id(table.info.id).is_some_and(|ours| Arc::ptr_eq(ours, table) || ours == table)
    }

    /// The tables that this replica keeps.
    pub(crate) fn replicated(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables().filter(|table| table.replicated)
    }
}

fn folded(database: &str, name: &str) -> (String, String) {
    (database.to_lowercase(), name.to_lowercase())
}
