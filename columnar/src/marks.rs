//! Marks: the `end_ts` that runs impose on each other's versions, by position.
//!
//! When a run joins a segment, each of its versions is looked up in the runs before it. Both sides
//! are sorted, so the pack bounds and a search within one pack find it, with no index of rows. The
//! version just older than it ends where it begins; if one is newer, it ends where that begins; and
//! a repeat ends where it begins itself, so that it is never visible.
//!
//! Marks depend only on the runs, and a row's `end_ts` is the least of its marks. So they may be
//! found late, by any thread, and more than once.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, UInt64Array};
use bytes::{Buf, BufMut, TryGetError};
use tideline_safets::Timestamp;

use crate::cache::Weigh;
use crate::context::Context;
use crate::files::owned::{Extent, FORMAT, FileId, NewFile, OwnedFile};
use crate::key::{Handle, Key};
use crate::run::{KeyColumn, Run};
use crate::search::gallop;
use crate::{HandleRange, Result};

pub(crate) const EXTENSION: &str = "marks";
const MAGIC: u32 = u32::from_le_bytes(*b"TLMK");

/// A run, and a pack's number in it.
pub(crate) type PackId = (FileId, usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub row: u32,
    pub end_ts: Timestamp,
}

/// The marks that one run gave rise to, by the pack that they fall on. No list is empty.
#[derive(Debug, Default)]
pub(crate) struct Marks(pub BTreeMap<PackId, Vec<Mark>>);

impl Weigh for Marks {
    fn weight_bytes(&self) -> usize {
        self.0
            .values()
            .map(|marks| size_of::<(PackId, Vec<Mark>)>() + size_of::<Mark>() * marks.capacity())
            .sum()
    }
}

#[derive(Clone)]
pub(crate) struct MarkFile {
    pub id: FileId,
    pub file: Arc<OwnedFile>,
    pub extent: Extent,
}

/// The keys of a pack. Without timestamps, its versions count as older than any other.
struct Keys {
    handles: BinaryArray,
    begin_ts: Option<UInt64Array>,
}

impl Keys {
    fn read(run: &Run, number: usize, with_timestamps: bool) -> Result<Keys> {
        let begin_ts = with_timestamps.then(|| run.timestamps(number, KeyColumn::BeginTs)).transpose()?;
        Ok(Keys { handles: run.handles(number)?, begin_ts })
    }

    #[inline]
    fn get(&self, row: usize) -> Key<'_> {
        (
            Handle(self.handles.value(row)),
            Reverse(Timestamp(self.begin_ts.as_ref().map_or(0, |begin_ts| begin_ts.value(row)))),
        )
    }
}

/// One pack of the new run, as it is looked up.
struct Probe {
    id: PackId,
    keys: Keys,
    min_begin_ts: Timestamp,
}

impl Marks {
    /// Looks up the versions of `run` that lie in `range`, and perhaps a few more.
    pub fn find(run: &Run, earlier: &[&Arc<Run>], range: &HandleRange) -> Result<Marks> {
        let mut marks = Marks::default();
        let earlier = Vec::from_iter(earlier.iter().filter(|other| {
            other.summary.first <= run.summary.last && run.summary.first <= other.summary.last
        }));
        if earlier.is_empty() {
            return Ok(marks);
        }
        let index = run.index()?;
        for number in index.overlapping(range) {
            let (keys, min_begin_ts) = (Keys::read(run, number, true)?, index.packs[number].min_begin_ts);
            let probe = Probe { id: (run.id(), number), keys, min_begin_ts };
            earlier.iter().try_for_each(|other| marks.probe_run(&probe, other))?;
        }
        Ok(marks)
    }

    fn probe_run(&mut self, probe: &Probe, other: &Run) -> Result<()> {
        let (packs, rows) = (&other.index()?.packs, probe.keys.handles.len());
        let mut start = 0;
        while start < rows {
            // Keys past the last pack go to that pack, whose last row may be a newer version of theirs.
            let number =
                packs[..packs.len() - 1].partition_point(|pack| pack.last.key() < probe.keys.get(start));
            let is_last = number + 1 == packs.len();
            let end = gallop(start..rows, |row| is_last || probe.keys.get(row) <= packs[number].last.key());
            self.probe_pack(probe, start..end, other, number)?;
            start = end;
        }
        Ok(())
    }

    fn probe_pack(&mut self, probe: &Probe, rows: Range<usize>, other: &Run, number: usize) -> Result<()> {
        let packs = &other.index()?.packs;
        let (info, before) = (&packs[number], number.checked_sub(1).map(|number| packs[number].last.key()));
        let (first, last) = (probe.keys.handles.value(rows.start), probe.keys.handles.value(rows.end - 1));
        let follows_on = before.is_some_and(|(handle, _)| handle.0 == first);
        if !follows_on && (last < &info.first[..] || first > &info.last.handle[..]) {
            return Ok(());
        }
        let keys = Keys::read(other, number, probe.min_begin_ts <= info.max_begin_ts)?;
        let (mut theirs, mut ours) = (Vec::<Mark>::new(), Vec::new());
        let mut at = 0;
        for row in rows {
            let key @ (handle, Reverse(begin_ts)) = probe.keys.get(row);
            at = gallop(at..info.rows, |at| keys.get(at) < key);
            let same_row = |(other, Reverse(commit_ts)): Key| (other == handle).then_some(commit_ts);
            let newer = at.checked_sub(1).map(|at| keys.get(at)).or(before).and_then(same_row);
            let older = (at < info.rows).then(|| keys.get(at)).and_then(same_row);
            if older == Some(begin_ts) {
                ours.push(Mark { row: row as u32, end_ts: begin_ts });
                continue;
            }
            ours.extend(newer.map(|end_ts| Mark { row: row as u32, end_ts }));
            if older.is_some() {
                // Our versions of a row come newest first, so a later mark on it is the lower.
                theirs.pop_if(|mark| mark.row == at as u32);
                theirs.push(Mark { row: at as u32, end_ts: begin_ts });
            }
        }
        self.add((other.id(), number), theirs);
        self.add(probe.id, ours);
        Ok(())
    }

    fn add(&mut self, pack: PackId, marks: Vec<Mark>) {
        if !marks.is_empty() {
            self.0.entry(pack).or_default().extend(marks);
        }
    }

    pub fn write(&self, context: &Context) -> Result<MarkFile> {
        let mut bytes = Vec::new();
        bytes.put_u32_le(MAGIC);
        bytes.put_u32_le(FORMAT);
        for ((run, number), marks) in &self.0 {
            bytes.put_u64_le(run.0);
            bytes.put_u32_le(*number as u32);
            bytes.put_u32_le(marks.len() as u32);
            for mark in marks {
                bytes.put_u32_le(mark.row);
                bytes.put_u64_le(mark.end_ts.0);
            }
        }
        let id = context.new_id();
        let (file, extent) = NewFile::create(&context.files, id.name(EXTENSION))?.finish(&bytes)?;
        Ok(MarkFile { id, file, extent })
    }

    fn parse(mut bytes: impl Buf) -> Result<Marks, TryGetError> {
        let mut marks = Marks::default();
        while bytes.has_remaining() {
            let pack = (FileId(bytes.try_get_u64_le()?), bytes.try_get_u32_le()? as usize);
            let list = (0..bytes.try_get_u32_le()?).map(|_| {
                Ok(Mark { row: bytes.try_get_u32_le()?, end_ts: Timestamp(bytes.try_get_u64_le()?) })
            });
            marks.add(pack, list.collect::<Result<_, _>>()?);
        }
        Ok(marks)
    }
}

impl MarkFile {
    pub fn read(&self) -> Result<Marks> {
        let mut bytes = self.file.read(self.extent)?;
        match (bytes.try_get_u32_le(), bytes.try_get_u32_le()) {
            (Ok(MAGIC), Ok(format)) => self.file.check_format(format)?,
            _ => return Err(self.file.damage("it is not a mark file")),
        }
        Marks::parse(bytes).map_err(|error| self.file.damage(error))
    }
}
