//! The store: all tables, and the operations on them. It starts no thread and reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tideline_safets::Timestamp;

use crate::compact::Need;
use crate::context::Context;
use crate::cut::Durability;
use crate::segment::{Layer, Segment};
use crate::table::Table;
use crate::{ColumnId, Config, Cut, Files, HandleRange, Result, Staged, Stager, Versions, View, manifest};

/// A physical table id: that of a table, or of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId(pub i64);

/// The size of a table, from what is in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableStats {
    /// An estimate of the live rows. An update counts as a new row until a scan or cut looks it up.
    pub rows: u64,
    /// Versions that are not in stable data.
    pub delta_rows: u64,
    /// The size of its files.
    pub disk_bytes: u64,
    /// Its segments that hold data.
    pub segments: u64,
}

/// A compaction takes the neediest segment of this many tables that have one.
const TABLES_COMPARED: usize = 16;

/// A segment that needs compaction.
struct Candidate {
    id: TableId,
    table: Arc<Table>,
    range: HandleRange,
    need: Need,
}

/// Versioned columnar tables in one directory.
///
/// [`apply`](Store::apply), [`replace`](Store::replace), [`view`](Store::view) and
/// [`freeze`](Store::freeze) do no I/O, and wait for no scan, cut or compaction.
pub struct Store {
    context: Arc<Context>,
    tables: RwLock<BTreeMap<TableId, Arc<Table>>>,
    durability: Arc<Durability>,
    /// The tables that may need compaction, each from some `oldest` on. No other costs anything when idle.
    untidy: Mutex<BTreeMap<TableId, Timestamp>>,
    /// The columns that compaction is to leave out of each table.
    forgotten: Mutex<BTreeMap<TableId, Vec<ColumnId>>>,
    /// Holds the table at which the next search for a segment starts.
    compacting: Mutex<TableId>,
}

impl Store {
    /// Opens the store as of a committed manifest, and deletes the files that it does not name.
    /// No file is read, so damage shows only when the data is needed.
    pub fn open(
        files: Arc<dyn Files>,
        manifest: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>,
        config: Config,
    ) -> Result<Store> {
        let context = Arc::new(Context::new(config, files)?);
        let stored = manifest::load(&context, manifest)?;
        let named = BTreeSet::from_iter(stored.values().flat_map(|table| table.manifest.files.keys()));
        context.files.sweep(|name| named.contains(name))?;
        let (mut tables, mut durability) = (BTreeMap::new(), Durability::default());
        for (id, table) in stored {
            tables.insert(id, Table::new(&context, table.segments));
            durability.manifests.get_mut().insert(id, table.manifest);
        }
        Ok(Store {
            context,
            untidy: Mutex::new(tables.keys().map(|id| (*id, Timestamp::ZERO)).collect()),
            tables: RwLock::new(tables),
            durability: Arc::new(durability),
            forgotten: Mutex::default(),
            compacting: Mutex::new(TableId(0)),
        })
    }

    /// Adds committed versions, in any order; one that is already there is ignored. On error nothing
    /// is added.
    ///
    /// Compaction forgets a delete at or below `oldest`, so an older version of that row must not
    /// arrive after it has.
    pub fn apply(&self, table: TableId, versions: Versions) -> Result<()> {
        versions.check()?;
        if versions.is_empty() {
            return Ok(());
        }
        let bytes = versions.memory_bytes();
        self.table_or_new(table).apply(versions, bytes)?;
        self.note_change(table, bytes);
        Ok(())
    }

    /// Drops every version in `range`, at all timestamps, and puts there those of `with` that lie in it.
    ///
    /// # Panics
    /// If `with` was staged for another table.
    pub fn replace(&self, table: TableId, range: &HandleRange, with: Option<Staged>) {
        let runs = with.into_iter().flat_map(|staged| {
            assert_eq!(staged.table, table, "the files were staged for another table");
            staged.runs
        });
        self.table_or_new(table).replace(range.clone(), runs.map(Layer::new).collect());
        self.note_change(table, 0);
    }

    /// The table as it is now. An unknown table is empty.
    pub fn view(&self, table: TableId) -> View {
        View { moment: self.table(table).as_ref().map(Table::now) }
    }

    /// Begins to make all tables durable as they are now. Call it from the thread that applies, so
    /// that the cut falls between two changes.
    pub fn freeze(&self) -> Cut {
        let mut changes = self.durability.changes.lock();
        let close = |id: &TableId| (*id, self.table_or_new(*id).close(HandleRange::all()));
        let cut = Cut {
            context: self.context.clone(),
            durability: self.durability.clone(),
            tables: changes.tables.keys().map(close).collect(),
            epoch: changes.epoch,
            applied_bytes: changes.applied_bytes,
            written: None,
        };
        changes.epoch += 1;
        // Closing its runs may leave a segment with too many.
        self.untidy.lock().extend(changes.tables.keys().map(|id| (*id, Timestamp::ZERO)));
        cut
    }

    /// Begins to write the new contents of a key range.
    pub fn stage(&self, table: TableId) -> Stager {
        Stager::new(&self.context, table)
    }

    /// Has compaction rewrite a table without these columns, which nobody may read again. They replace those of
    /// an earlier call, and a restart forgets them.
    pub fn forget_columns(&self, table: TableId, columns: Vec<ColumnId>) {
        if columns.is_empty() {
            self.forgotten.lock().remove(&table);
        } else {
            self.forgotten.lock().insert(table, columns);
            self.untidy.lock().insert(table, Timestamp::ZERO);
        }
    }

    fn forgotten(&self, table: TableId) -> Vec<ColumnId> {
        self.forgotten.lock().get(&table).cloned().unwrap_or_default()
    }

    /// Compacts the segment that needs it most, or returns false if none does. The result becomes
    /// durable with the next cut. No read may go below the `oldest` of its table from now on.
    pub fn compact(&self, oldest: &dyn Fn(TableId) -> Timestamp) -> Result<bool> {
        let mut turn = self.compacting.lock();
        let Some(Candidate { id, table, range, need }) = self.neediest(&mut turn, oldest)? else {
            return Ok(false);
        };
        // Taken before the segment is, so a cut that records a lower `oldest` cannot hold the result.
        let oldest = oldest(id);
        let segments = table.close(range.clone()).segments()?;
        if let [source] = &segments[Segment::overlapping(&segments, &range)]
            && source.range == range
        {
            table.install(need.meet(source.clone(), &self.context, oldest, &self.forgotten(id))?);
            self.note_change(id, 0);
        }
        Ok(true)
    }

    fn neediest(
        &self,
        next: &mut TableId,
        oldest: &dyn Fn(TableId) -> Timestamp,
    ) -> Result<Option<Candidate>> {
        let untidy = {
            let untidy = self.untidy.lock();
            Vec::from_iter(untidy.range(*next..).chain(untidy.range(..*next)).map(|(id, from)| (*id, *from)))
        };
        let mut candidates = Vec::new();
        for (id, _) in untidy.into_iter().filter(|(id, from)| *from <= oldest(*id)) {
            if candidates.len() == TABLES_COMPARED {
                *next = id;
                break;
            }
            candidates.extend(self.judge(id, oldest(id))?);
        }
        Ok(candidates.into_iter().max_by(|left, right| left.need.urgency.total_cmp(&right.need.urgency)))
    }

    /// A table's neediest segment. If it has none, the table is left alone until it changes or GC moves.
    fn judge(&self, id: TableId, oldest: Timestamp) -> Result<Option<Candidate>> {
        // Before the segments are taken, so that a change made meanwhile lists the table again.
        self.untidy.lock().remove(&id);
        let list = |from| {
            self.untidy.lock().entry(id).or_insert(from);
        };
        let table = self.table_or_new(id);
        let segments = table.now().segments().inspect_err(|_| list(Timestamp::ZERO))?;
        let forgotten = self.forgotten(id);
        let needs = segments
            .iter()
            .filter_map(|segment| Some((segment, Need::of(segment, &self.context, oldest, &forgotten)?)));
        let neediest = needs.max_by(|(_, left), (_, right)| left.urgency.total_cmp(&right.urgency));
        let after_gc = || segments.iter().filter_map(|segment| Need::after_gc(segment, &self.context)).min();
        neediest.as_ref().map(|_| Timestamp::ZERO).or_else(after_gc).into_iter().for_each(list);
        Ok(neediest.map(|(segment, need)| Candidate { id, table, range: segment.range.clone(), need }))
    }

    /// The key ranges that need a file which has been found damaged, each with that file's name. A range
    /// is listed until it is replaced.
    pub fn damage(&self) -> Result<Vec<(TableId, HandleRange, String)>> {
        if !self.context.files.has_damage() {
            return Ok(Vec::new());
        }
        let tables = self.tables.read().clone();
        let is_suspect =
            |table: &Table| table.peek().0.iter().any(|segment| segment.damaged_file().is_some());
        let mut damage = Vec::new();
        for (id, table) in tables.iter().filter(|(_, table)| is_suspect(table)) {
            for segment in table.now().segments()?.iter() {
                damage.extend(segment.damaged_file().map(|file| (*id, segment.range.clone(), file)));
            }
        }
        Ok(damage)
    }

    /// The memory held by versions that no committed cut includes, as they were applied.
    pub fn unflushed_bytes(&self) -> usize {
        let changes = self.durability.changes.lock();
        (changes.applied_bytes - changes.flushed_bytes) as usize
    }

    /// The memory held by hot columns, footers and marks. At most [`Config::cache_bytes`].
    pub fn cached_bytes(&self) -> usize {
        self.context.cache.bytes()
    }

    /// The memory held by pack statistics, for which the cache makes way.
    pub fn statistics_bytes(&self) -> usize {
        self.context.cache.reserved_bytes()
    }

    /// Whether anything has changed that no committed cut includes.
    pub fn is_dirty(&self) -> bool {
        !self.durability.changes.lock().tables.is_empty()
    }

    /// The size of a table. It does no I/O and waits for nothing, so a replacement shows only once a
    /// scan, cut or compaction has taken it up.
    pub fn stats(&self, table: TableId) -> TableStats {
        let (segments, pending_rows) = self.table(table).map(|table| table.peek()).unwrap_or_default();
        let mut stats = TableStats {
            rows: pending_rows as u64,
            delta_rows: pending_rows as u64,
            ..TableStats::default()
        };
        let mut files = BTreeMap::new();
        for segment in segments.iter().filter(|segment| !segment.layers.is_empty()) {
            stats.segments += 1;
            stats.rows += segment.live_rows();
            stats.delta_rows +=
                segment.runs().skip(1).map(|run| run.rows_in(&segment.range).0 as u64).sum::<u64>();
            for Layer { run, mark_file, .. } in segment.layers.iter().map(Arc::as_ref) {
                files.extend(run.file().map(|file| (run.id(), file.footer.end())));
                files.extend(mark_file.get().into_iter().flatten().map(|file| (file.id, file.extent.end())));
            }
        }
        TableStats { disk_bytes: files.values().sum(), ..stats }
    }

    fn table(&self, id: TableId) -> Option<Arc<Table>> {
        self.tables.read().get(&id).cloned()
    }

    fn table_or_new(&self, id: TableId) -> Arc<Table> {
        let new =
            || self.tables.write().entry(id).or_insert_with(|| Table::new(&self.context, Vec::new())).clone();
        self.table(id).unwrap_or_else(new)
    }

    /// It follows the change, so at worst a table is in one cut more than it need be.
    fn note_change(&self, table: TableId, bytes: usize) {
        self.untidy.lock().insert(table, Timestamp::ZERO);
        let mut changes = self.durability.changes.lock();
        let epoch = changes.epoch;
        changes.tables.insert(table, epoch);
        changes.applied_bytes += bytes as u64;
    }
}
