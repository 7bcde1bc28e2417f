//! What is known of each table's column ids, and up to which timestamp that knowledge is complete.
//!
//! A column id never changes its stored type, and a column that a row lacks is stored as absent. So a row
//! can be decoded under any schema version that knows all its ids. Only an unknown id has to wait: once the
//! schema is confirmed at or after the row's commit, such an id belongs to a dropped column.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use tideline_codec::row::RowLayout;
use tideline_codec::schema::TableInfo;
use tideline_columnar::TableId;
use tideline_safets::Timestamp;

/// The row layouts of every replicated table, by physical id. They only ever gain columns.
#[derive(Default)]
pub struct Layouts {
    known: RwLock<Known>,
}

#[derive(Default)]
struct Known {
    confirmed_ts: Timestamp,
    tables: HashMap<TableId, Entry>,
}

struct Entry {
    /// Or why the table's definition cannot be used.
    layout: Result<Arc<RowLayout>, String>,
    /// Columns whose cells were passed over as dropped.
    retired: Vec<i64>,
}

/// What to do with a row that the decoder in hand could not take.
pub(super) enum Lookup {
    Use(Arc<RowLayout>),
    /// The schema at the row's commit may know more.
    Unconfirmed,
    /// The table was dropped, or is not replicated.
    Absent,
    Unusable(String),
}

impl Layouts {
    /// Adds what one version of a table says.
    pub fn learn(&self, table: &TableInfo) {
        let mut known = self.known.write();
        for id in table.physical_ids() {
            let entry = known.tables.entry(TableId(id)).or_insert_with(|| Entry {
                layout: RowLayout::new(table).map(Arc::new).map_err(|error| error.to_string()),
                retired: Vec::new(),
            });
            if let Ok(Err(error)) = entry.layout.as_mut().map(|layout| Arc::make_mut(layout).widen(table)) {
                entry.layout = Err(error.to_string());
            }
        }
    }

    /// Notes that every table defined at `at` has been learnt.
    pub fn confirm(&self, at: Timestamp) {
        let mut known = self.known.write();
        known.confirmed_ts = known.confirmed_ts.max(at);
    }

    pub(crate) fn contains(&self, table: TableId) -> bool {
        self.known.read().tables.contains_key(&table)
    }

    /// Says why the stored rows cannot answer for this definition of the table, if they cannot.
    pub(crate) fn check(&self, id: TableId, table: &TableInfo) -> Result<(), String> {
        let known = self.known.read();
        let entry = known.tables.get(&id).ok_or("its definition is unknown")?;
        entry.layout.as_ref().map_err(|error| format!("its definition cannot be used: {error}"))?;
        match table.public_columns().find(|column| entry.retired.contains(&column.id)) {
            Some(column) => Err(format!("column {} was dropped, and its values not kept", column.name)),
            None => Ok(()),
        }
    }

    /// The layout for a row committed at `commit_ts`.
    pub(super) fn lookup(&self, table: TableId, commit_ts: Timestamp) -> Lookup {
        let known = self.known.read();
        match known.tables.get(&table).map(|entry| entry.layout.clone()) {
            Some(layout) => layout.map_or_else(Lookup::Unusable, Lookup::Use),
            None if known.confirmed_ts >= commit_ts => Lookup::Absent,
            None => Lookup::Unconfirmed,
        }
    }

    /// A newer layout than `tried`, which lacks a column of a row committed at `commit_ts`.
    pub(super) fn improve(
        &self,
        table: TableId,
        tried: &Arc<RowLayout>,
        column: i64,
        commit_ts: Timestamp,
    ) -> Lookup {
        let mut known = self.known.write();
        let is_confirmed = known.confirmed_ts >= commit_ts;
        let Some(Entry { layout, retired }) = known.tables.get_mut(&table) else { return Lookup::Absent };
        match layout {
            Err(error) => Lookup::Unusable(error.clone()),
            Ok(layout) if !Arc::ptr_eq(layout, tried) => Lookup::Use(layout.clone()),
            Ok(_) if !is_confirmed => Lookup::Unconfirmed,
            Ok(_) if retired.len() >= MAX_RETIRED_COLUMNS => {
                Lookup::Unusable(format!("its rows hold over {MAX_RETIRED_COLUMNS} columns that it lacks"))
            }
            Ok(layout) => {
                Arc::make_mut(layout).ignore(column);
                retired.push(column);
                Lookup::Use(layout.clone())
            }
        }
    }
}

/// TiDB allows a table 4,096 columns at once.
const MAX_RETIRED_COLUMNS: usize = 4096;
