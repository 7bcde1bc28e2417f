//! How long a physical table, and each of its columns, is kept.
//!
//! What has left the schema can still be read as of an earlier time, and TiDB can bring a table back. So it stays
//! placed and decoded until the horizon passes a time by which it had left. Layouts are saved with each
//! checkpoint, since after a restart no schema says what those were.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use tideline_columnar::{ColumnId, TableId};
use tideline_safets::Timestamp;
use tokio::sync::watch;

use super::layouts::{Entry, Known, Layouts};
use crate::{Catalog, Table, TableFilter};

/// A table's standing in the schema.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tenure {
    /// The database and the name under which it was last wanted. `None` if it is not to be placed.
    name: Option<(String, String)>,
    /// No read at or above this wants it. `None` while the latest schema does.
    until: Option<Timestamp>,
    /// The same for each column that the latest schema lacks.
    columns_until: BTreeMap<i64, Timestamp>,
}

/// What a checkpoint holds of one table.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved(TableId, Entry);

impl Entry {
    /// Notes that `table` is its latest definition at `now`.
    fn belongs_to(&mut self, table: &Table, now: Timestamp) {
        let info = &table.info;
        // A higher id is that of a column from a version that is newer still.
        let has_left =
            |id: &i64| *id <= info.max_col_id && info.columns.iter().all(|column| column.id != *id);
        let left = self.layout.iter().flat_map(|layout| layout.column_ids()).filter(has_left);
        let columns_until =
            left.map(|id| (id, *self.tenure.columns_until.get(&id).unwrap_or(&now))).collect();
        self.tenure = Tenure { name: name_of(table), until: None, columns_until };
    }
}

fn name_of(table: &Table) -> Option<(String, String)> {
    Some((table.database.clone(), table.info.name.original.clone()))
}

impl Layouts {
    /// The physical ids that PD is to place here, in order.
    pub(crate) fn placed(&self) -> watch::Receiver<Vec<i64>> {
        self.placed.subscribe()
    }

    fn publish(&self, known: &Known) {
        let placed = known.tables.iter().filter(|(_, entry)| entry.tenure.name.is_some());
        let mut ids = Vec::from_iter(placed.map(|(id, _)| id.0));
        ids.sort_unstable();
        self.placed.send_if_modified(|before| std::mem::replace(before, ids) != *before);
    }

    /// Takes `catalog` as the latest at `now`, in place of `before`.
    pub(crate) fn follow(&self, catalog: &Catalog, before: &Catalog, now: Timestamp) {
        let (mut known, mut current) = (self.known.write(), HashSet::new());
        for table in catalog.replicated() {
            let ids = Vec::from_iter(table.info.written_ids().into_iter().map(TableId));
            if !before.defines(table) {
                known.learn(&table.info);
                ids.iter().for_each(|id| known.edit(*id, |entry| entry.belongs_to(table, now)));
            }
            current.extend(ids);
        }
        let is_wanted = |entry: &Entry| entry.tenure.name.is_some() && entry.tenure.until.is_none();
        let left = known.tables.iter().filter(|(id, entry)| is_wanted(entry) && !current.contains(id));
        for id in Vec::from_iter(left.map(|(id, _)| *id)) {
            known.edit(id, |entry| entry.tenure.until = Some(now));
        }
        self.publish(&known);
    }

    /// Has a table placed for a read at `read_ts`, though it may have come and gone while nobody looked.
    pub(crate) fn want(&self, id: TableId, table: &Table, read_ts: Timestamp) {
        let is_kept =
            |entry: &Entry| entry.tenure.name.is_some() && entry.tenure.until.is_none_or(|ts| ts > read_ts);
        if self.known.read().tables.get(&id).is_some_and(is_kept) {
            return;
        }
        let mut known = self.known.write();
        known.learn(&table.info);
        known.edit(id, |entry| {
            if !is_kept(entry) {
                (entry.tenure.name, entry.tenure.until) = (name_of(table), Some(read_ts.next()));
            }
        });
        self.publish(&known);
    }

    /// Gives up the tables and retires the columns that no read at or above `horizon` wants, and the tables that
    /// `filter` no longer chooses. Returns the tables that lost a column.
    pub(crate) fn expire(&self, horizon: Timestamp, filter: &TableFilter) -> Vec<TableId> {
        let is_over = |Tenure { name, until, .. }: &Tenure| match (name, until) {
            (Some((database, name)), Some(until)) => *until <= horizon || !filter.matches(database, name),
            _ => false,
        };
        let loses_column = |tenure: &Tenure| tenure.columns_until.values().any(|until| *until <= horizon);
        let mut known = self.known.write();
        let those = |test: &dyn Fn(&Tenure) -> bool| {
            Vec::from_iter(known.tables.iter().filter(|(_, entry)| test(&entry.tenure)).map(|(id, _)| *id))
        };
        let (over, narrowed) = (those(&is_over), those(&loses_column));
        for id in &narrowed {
            known.edit(*id, |entry| {
                let spent = entry.tenure.columns_until.extract_if(.., |_, until| *until <= horizon);
                Vec::from_iter(spent).into_iter().for_each(|(column, _)| entry.retire(column));
            });
        }
        over.iter().for_each(|id| known.edit(*id, |entry| entry.tenure = Tenure::default()));
        if !over.is_empty() {
            self.publish(&known);
        }
        narrowed
    }

    /// The columns of a table that nobody may read any more.
    pub(crate) fn retired(&self, id: TableId) -> Vec<ColumnId> {
        self.known
            .read()
            .tables
            .get(&id)
            .iter()
            .flat_map(|entry| &entry.retired)
            .copied()
            .map(ColumnId)
            .collect()
    }

    /// Forgets each table that is not placed, once it `is_empty` here.
    pub(crate) fn forget_unplaced(&self, is_empty: impl Fn(TableId) -> bool) {
        let Known { tables, unsaved, .. } = &mut *self.known.write();
        unsaved.extend(
            tables.extract_if(|id, entry| entry.tenure.name.is_none() && is_empty(*id)).map(|(id, _)| id),
        );
    }

    /// What has changed since the last call: each table's record, or none if it is forgotten.
    pub(crate) fn take_unsaved(&self) -> Vec<(TableId, Option<Saved>)> {
        let mut known = self.known.write();
        let unsaved = std::mem::take(&mut known.unsaved).into_iter();
        unsaved.map(|id| (id, known.tables.get(&id).map(|entry| Saved(id, entry.clone())))).collect()
    }

    /// Adds a checkpoint's records to what has been learnt since.
    pub(crate) fn restore(&self, saved: Vec<Saved>) {
        let mut known = self.known.write();
        for Saved(id, entry) in saved {
            known.unsaved.remove(&id);
            if let Some(learnt) = known.tables.insert(id, entry) {
                known.edit(id, |entry| entry.widen(&learnt.layout));
            }
        }
    }
}
