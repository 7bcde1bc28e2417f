//! Runs: immutable lists of versions, sorted by handle and then newest first, in packs.
//!
//! A delta begins as a run in memory and moves to a file at the next cut, keeping its id, so that
//! marks and cached columns stay valid. Stable data is a run that began in a file. Readers cannot
//! tell them apart: both go through the cache.

pub(crate) mod index;
pub(crate) mod parquet;
pub(crate) mod writer;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, UInt64Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, UInt64Type};
use parking_lot::RwLock;
use tideline_safets::Timestamp;

use self::index::{Index, PackData, PackInfo, Summary};
use self::parquet::{ParquetWriter, RunFile};
use crate::cache::{Cache, Part};
use crate::context::Context;
use crate::files::owned::FileId;
use crate::scan::Narrow;
use crate::scan::narrow::detached;
use crate::scan::read::{Form, Reader};
use crate::search::gallop;
use crate::versions::Types;
use crate::{Column, ColumnId, HandleRange, Result, Versions};

/// The columns that every run has, in their order in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum KeyColumn {
    Handle,
    BeginTs,
    EndTs,
}

impl KeyColumn {
    pub const ALL: [KeyColumn; 3] = [KeyColumn::Handle, KeyColumn::BeginTs, KeyColumn::EndTs];
}

#[derive(Clone)]
enum Home {
    Memory(Arc<[PackData]>),
    File(Arc<RunFile>),
}

pub(crate) struct Run {
    context: Arc<Context>,
    pub summary: Summary,
    index: OnceLock<Index>,
    home: RwLock<Home>,
    /// It is small and in memory, and no cut or compaction has claimed it, so it may be merged with
    /// the versions that follow.
    open: AtomicBool,
}

impl Run {
    /// From at least one version, in run order.
    pub fn in_memory(context: &Arc<Context>, versions: &Versions) -> Result<Arc<Run>> {
        let mut types = Types::default();
        types.extend(versions.types())?;
        let (mut packs, mut infos) = (Vec::new(), Vec::<PackInfo>::new());
        for versions in PackData::cut(versions, &context.config) {
            let pack = PackData::new(versions, infos.last().map(|info| &info.last));
            infos.push(pack.describe(&types));
            packs.push(pack);
        }
        let index = Index::new(types, infos);
        let summary = index.summary(context.new_id());
        let open =
            summary.rows <= context.config.pack_rows / 2 && summary.bytes <= context.config.pack_bytes / 2;
        Ok(Run::new(context, summary, Home::Memory(packs.into()), Some(index), open))
    }

    pub fn in_file(
        context: &Arc<Context>,
        summary: Summary,
        file: RunFile,
        index: Option<Index>,
    ) -> Arc<Run> {
        Run::new(context, summary, Home::File(Arc::new(file)), index, false)
    }

    fn new(
        context: &Arc<Context>,
        summary: Summary,
        home: Home,
        index: Option<Index>,
        open: bool,
    ) -> Arc<Run> {
        let (context, home) = (context.clone(), RwLock::new(home));
        let run = Run { context, summary, index: OnceLock::new(), home, open: open.into() };
        if let Some(index) = index {
            run.keep(index);
        }
        Arc::new(run)
    }

    fn keep(&self, index: Index) -> &Index {
        self.index.get_or_init(|| {
            self.context.cache.reserve(index.memory_bytes());
            index
        })
    }

    pub fn cache(&self) -> &Cache {
        &self.context.cache
    }

    pub fn id(&self) -> FileId {
        self.summary.id
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Relaxed)
    }

    pub fn close(&self) {
        self.open.store(false, Relaxed);
    }

    pub fn touches(&self, range: &HandleRange) -> bool {
        range.touches(&self.summary.first, &self.summary.last)
    }

    /// About how many versions lie in `range`, and how many of those have ended. It reads nothing.
    pub fn rows_in(&self, range: &HandleRange) -> (usize, usize) {
        match self.index.get() {
            Some(index) if !range.covers(&self.summary.first, &self.summary.last) => {
                let packs = index.packs[index.overlapping(range)].iter();
                packs.fold((0, 0), |(rows, ended), pack| (rows + pack.rows, ended + pack.ended))
            }
            _ => (self.summary.rows, self.summary.ended),
        }
    }

    /// Its file, if it has one yet.
    pub fn file(&self) -> Option<Arc<RunFile>> {
        match &*self.home.read() {
            Home::Memory(_) => None,
            Home::File(file) => Some(file.clone()),
        }
    }

    /// Moves it to a file, unless it is there already. Only one thread may call this at a time.
    pub fn persist(&self) -> Result<Arc<RunFile>> {
        let packs = match self.home() {
            Home::Memory(packs) => packs,
            Home::File(file) => return Ok(file),
        };
        let index = self.index()?;
        let mut writer = ParquetWriter::create(&self.context, self.id(), index.types.clone())?;
        packs.iter().try_for_each(|pack| writer.push(pack))?;
        let file = Arc::new(writer.finish(index.packs.clone())?);
        *self.home.write() = Home::File(file.clone());
        Ok(file)
    }

    fn home(&self) -> Home {
        self.home.read().clone()
    }

    pub fn index(&self) -> Result<&Index> {
        if let Some(index) = self.index.get() {
            return Ok(index);
        }
        let (index, footer) = self.file().expect("a run in memory is made with its index").read_footer()?;
        self.cache().get(&(self.id(), 0, Part::Footer), || Ok(footer))?;
        Ok(self.keep(index))
    }

    fn read_chunk(
        &self,
        file: &RunFile,
        number: usize,
        column: usize,
        may_be_coded: bool,
    ) -> Result<ArrayRef> {
        let footer = self.cache().get(&(self.id(), 0, Part::Footer), || Ok(file.read_footer()?.1))?;
        file.read(&footer, number, column, may_be_coded)
    }

    fn read_key(&self, number: usize, column: KeyColumn) -> Result<ArrayRef> {
        match self.home() {
            Home::Memory(packs) => Ok(packs[number].key_column(column)),
            Home::File(file) => self.read_chunk(&file, number, column as usize, false),
        }
    }

    fn read_column(
        &self,
        number: usize,
        id: ColumnId,
        stored: &DataType,
        may_be_coded: bool,
    ) -> Result<Column> {
        let index = self.index()?;
        let values = match (index.position(id), self.home()) {
            (None, _) => new_null_array(stored, index.packs[number].rows),
            (Some(_), Home::Memory(packs)) => packs[number].versions.column(id, stored).values,
            (Some(position), Home::File(file)) => {
                self.read_chunk(&file, number, KeyColumn::ALL.len() + position, may_be_coded)?
            }
        };
        Ok(Column { id, absent: index.stats(number, id).absent_rows(&values), values })
    }

    /// A whole pack. It bypasses the cache, which compaction would otherwise flush.
    pub fn versions(&self, number: usize) -> Result<Versions> {
        if let Home::Memory(packs) = self.home() {
            return Ok(packs[number].versions.clone());
        }
        let [handles, begin_ts, end_ts] = KeyColumn::ALL.map(|column| self.read_key(number, column));
        let (begin_ts, end_ts) = (begin_ts?, end_ts?);
        let (begin_ts, end_ts) = (begin_ts.as_primitive::<UInt64Type>(), end_ts.as_primitive::<UInt64Type>());
        let is_delete = |row| end_ts.is_valid(row) && end_ts.value(row) == begin_ts.value(row);
        let columns =
            self.index()?.types.iter().map(|(id, stored)| self.read_column(number, id, stored, false));
        Ok(Versions {
            handles: handles?.as_binary().clone(),
            commit_ts: begin_ts.values().iter().copied().map(Timestamp).collect(),
            deleted: BooleanBuffer::collect_bool(begin_ts.len(), is_delete),
            columns: columns.collect::<Result<_>>()?,
        })
    }

    pub fn handles(&self, number: usize) -> Result<BinaryArray> {
        let load =
            || Ok(Arc::new(detached(self.read_key(number, KeyColumn::Handle)?.as_binary())) as ArrayRef);
        Ok(self.cache().get(&(self.id(), number, Part::Key(KeyColumn::Handle)), load)?.as_binary().clone())
    }

    /// The `BeginTs` or `EndTs` of each row.
    pub fn timestamps(&self, number: usize, column: KeyColumn) -> Result<UInt64Array> {
        let array =
            self.cache().get(&(self.id(), number, Part::Key(column)), || self.read_key(number, column))?;
        Ok(array.as_primitive().clone())
    }

    /// The rows of a pack that lie in `range`. Handles are read only if a bound falls inside it.
    pub fn clip(&self, number: usize, range: &HandleRange) -> Result<Range<usize>> {
        let info = &self.index()?.packs[number];
        if range.covers(&info.first, &info.last.handle) {
            return Ok(0..info.rows);
        }
        let handles = self.handles(number)?;
        let start = gallop(0..info.rows, |row| range.starts_after(handles.value(row)));
        Ok(start..gallop(start..info.rows, |row| range.ends_after(handles.value(row))))
    }

    pub fn narrow(&self, number: usize, reader: &Reader) -> Result<Arc<Narrow>> {
        let stats = self.index()?.stats(number, reader.read.id);
        let form = reader.form(&stats);
        let is_unchanged = form == Form::default() && stats.bounds.is_some();
        let address = (self.id(), number, Part::Values(reader.read.id, form));
        self.cache().get(&address, || {
            let column = self.read_column(number, reader.read.id, &reader.in_files, is_unchanged)?;
            reader.narrow(&column.values, column.absent.as_ref(), Some(&stats))
        })
    }

    /// Caches the columns that are hot in the runs that this one is about to replace.
    pub fn warm(&self, replaced: &[&Arc<Run>]) -> Result<()> {
        let is_hot = |part: Part| {
            let middle = |run: &Run| run.index.get().map_or(0, |index| index.packs.len() / 2);
            replaced.iter().any(|run| self.context.cache.contains(&(run.id(), middle(run), part.clone())))
        };
        let index = self.index()?;
        for (id, stored) in index.types.iter().filter(|(id, _)| is_hot(Part::Values(*id, Form::default()))) {
            let reader = Reader::as_stored(id, stored)?;
            (0..index.packs.len()).try_for_each(|number| self.narrow(number, &reader).map(drop))?;
        }
        if is_hot(Part::Key(KeyColumn::Handle)) {
            (0..index.packs.len()).try_for_each(|number| self.handles(number).map(drop))?;
        }
        Ok(())
    }
}

impl Drop for Run {
    /// Frees its share of the cache. Filled and rounded forms are left to eviction.
    fn drop(&mut self) {
        let Some(index) = self.index.get() else { return };
        self.cache().release(index.memory_bytes());
        self.cache().remove(&(self.id(), 0, Part::Footer));
        let columns = index.types.iter().map(|(id, _)| Part::Values(id, Form::default()));
        for part in columns.chain(KeyColumn::ALL.map(Part::Key)) {
            (0..index.packs.len())
                .for_each(|number| self.context.cache.remove(&(self.id(), number, part.clone())));
        }
    }
}
