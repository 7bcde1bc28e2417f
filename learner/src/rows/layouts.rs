//! What is known of each table's column ids, and up to which timestamp that knowledge is complete.
//!
//! A column id never changes its stored type, and a column that a row lacks is stored as absent. So a row
//! can be decoded under any schema version that knows all its ids. Only an unknown id has to wait. Once the
//! schema is confirmed at or after the row's commit, such an id belongs to a dropped column, which a read of the
//! past may yet want. That is a *question*, and the schema at the commit answers it. If GC has taken that schema
//! too, the column is *retired*: its cells are passed over, and a definition that has it is refused.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tideline_codec::row::RowLayout;
use tideline_codec::schema::TableInfo;
use tideline_columnar::TableId;
use tideline_safets::Timestamp;
use tokio::sync::{Notify, watch};

use super::tenure::Tenure;

/// TiDB allows a table 4,096 columns at once.
const MAX_RETIRED_COLUMNS: usize = 4096;
/// How long a snapshot waits for an answer before it does without the column.
const ANSWER_WAIT: Duration = Duration::from_secs(60);

/// The row layouts of every table that the replica keeps, by physical id.
#[derive(Default)]
pub struct Layouts {
    pub(super) known: RwLock<Known>,
    /// Unless somebody answers questions, an unknown column is retired at once.
    has_answerer: AtomicBool,
    /// By table and column, the commit of a row that holds it.
    questions: Mutex<BTreeMap<(TableId, i64), Timestamp>>,
    asked: Notify,
    answered: Condvar,
    pub(super) placed: watch::Sender<Vec<i64>>,
}

#[derive(Default)]
pub(super) struct Known {
    confirmed_ts: Timestamp,
    pub(super) tables: HashMap<TableId, Entry>,
    /// Those that have changed or gone since the last checkpoint.
    pub(super) unsaved: BTreeSet<TableId>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// Or why the table's definition cannot be used.
    pub(super) layout: Result<Arc<RowLayout>, String>,
    pub(super) retired: Vec<i64>,
    pub(super) tenure: Tenure,
}

impl Entry {
    /// Takes on the columns of another version's layout.
    pub(super) fn widen(&mut self, other: &Result<Arc<RowLayout>, String>) {
        self.layout = match (&self.layout, other) {
            (Ok(ours), Ok(theirs)) => match ours.merged(theirs) {
                Ok(merged) if merged == **ours => return,
                merged => merged.map(Arc::new).map_err(|error| error.to_string()),
            },
            (Err(error), _) | (_, Err(error)) => Err(error.clone()),
        };
    }

    pub(super) fn retire(&mut self, column: i64) {
        if let Ok(layout) = &mut self.layout
            && !self.retired.contains(&column)
        {
            Arc::make_mut(layout).ignore(column);
            self.retired.push(column);
        }
    }
}

impl Known {
    /// Changes a table's entry, if it has one.
    pub(super) fn edit(&mut self, id: TableId, edit: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.tables.get_mut(&id) else { return };
        let before = entry.clone();
        edit(entry);
        if *entry != before {
            self.unsaved.insert(id);
        }
    }

    pub(super) fn learn(&mut self, table: &TableInfo) {
        let layout = RowLayout::new(table).map(Arc::new).map_err(|error| error.to_string());
        for id in table.written_ids().into_iter().map(TableId) {
            self.tables.entry(id).or_insert_with(|| {
                self.unsaved.insert(id);
                Entry { layout: layout.clone(), retired: Vec::new(), tenure: Tenure::default() }
            });
            self.edit(id, |entry| entry.widen(&layout));
        }
    }
}

/// What to do with a row that the decoder in hand could not take.
pub(super) enum Lookup {
    Use(Arc<RowLayout>),
    /// The schema at the row's commit may know more.
    Unconfirmed,
    /// A question about it is open.
    Asked,
    /// The table was dropped, or is not replicated.
    Absent,
    Unusable(String),
}

impl Layouts {
    /// Adds what one version of a table says.
    pub fn learn(&self, table: &TableInfo) {
        self.known.write().learn(table);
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
        let known = self.known.read();
        let Some(Entry { layout, retired, .. }) = known.tables.get(&table) else { return Lookup::Absent };
        match layout {
            Err(error) => Lookup::Unusable(error.clone()),
            Ok(layout) if !Arc::ptr_eq(layout, tried) => Lookup::Use(layout.clone()),
            Ok(_) if known.confirmed_ts < commit_ts => Lookup::Unconfirmed,
            Ok(_) if retired.len() >= MAX_RETIRED_COLUMNS => {
                Lookup::Unusable(format!("its rows hold over {MAX_RETIRED_COLUMNS} columns that it lacks"))
            }
            Ok(_) if self.has_answerer.load(Relaxed) => {
                self.questions.lock().entry((table, column)).or_insert(commit_ts);
                self.asked.notify_one();
                Lookup::Asked
            }
            Ok(_) => {
                drop(known);
                self.answer(table, column, None);
                self.lookup(table, commit_ts)
            }
        }
    }

    /// Promises that somebody will take each [`Self::question`].
    pub(crate) fn expect_answers(&self) {
        self.has_answerer.store(true, Relaxed);
    }

    /// Waits for a table, a column that it is not known to have had, and the commit of a row that holds it.
    pub(crate) async fn question(&self) -> (TableId, i64, Timestamp) {
        loop {
            if let Some((&(table, column), &commit_ts)) = self.questions.lock().first_key_value() {
                return (table, column, commit_ts);
            }
            self.asked.notified().await;
        }
    }

    /// Closes a question with the table's definition at that commit, if it has one that can still be read.
    pub(crate) fn answer(&self, table: TableId, column: i64, then: Option<&TableInfo>) {
        let mut known = self.known.write();
        then.into_iter().for_each(|then| known.learn(then));
        known.edit(table, |entry| {
            if entry.layout.as_ref().is_ok_and(|layout| layout.column_ids().all(|id| id != column)) {
                entry.retire(column);
            }
        });
        self.questions.lock().remove(&(table, column));
        self.answered.notify_all();
    }

    /// Blocks until a question is closed.
    pub(super) fn await_answer(&self, table: TableId, column: i64) {
        let is_open = |questions: &mut BTreeMap<_, _>| questions.contains_key(&(table, column));
        let waited = self.answered.wait_while_for(&mut self.questions.lock(), is_open, ANSWER_WAIT);
        if waited.timed_out() {
            self.answer(table, column, None);
        }
    }
}
