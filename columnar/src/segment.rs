//! Segments: the runs that hold one key range, oldest first, and the marks between them.
//!
//! A segment never changes; each operation makes a new one that shares its runs. Only the rows in
//! its range count, so cutting through it takes no I/O. Its marks are settled on demand, and a
//! successor inherits whatever has been settled.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::Mutex;
use tideline_safets::Timestamp;

use crate::cache::Part;
use crate::context::Context;
use crate::marks::{Mark, MarkFile, Marks, PackId};
use crate::merge::Merge;
use crate::run::Run;
use crate::scan::mask::Mask;
use crate::{HandleRange, Result, Versions};

/// An open run is merged with the versions after it unless it is this many times larger. So a row
/// is copied a logarithmic number of times, and a segment has as many open runs.
const OPEN_RUN_RATIO: usize = 4;

/// A run in its place in a segment, with the marks between it and the layers before it.
pub(crate) struct Layer {
    pub run: Arc<Run>,
    /// From when they are looked up until they have a file.
    unwritten: Mutex<Option<Arc<Marks>>>,
    /// Set once the marks are durable: `None` if there are none.
    pub mark_file: OnceLock<Option<MarkFile>>,
}

impl Layer {
    pub fn new(run: Arc<Run>) -> Arc<Layer> {
        Arc::new(Layer { run, unwritten: Mutex::default(), mark_file: OnceLock::new() })
    }

    fn copy(&self) -> Arc<Layer> {
        let unwritten = Mutex::new(self.unwritten.lock().clone());
        Arc::new(Layer { run: self.run.clone(), unwritten, mark_file: self.mark_file.clone() })
    }

    /// Its marks, from memory, from their file, or by looking its versions up.
    pub fn marks(&self, earlier: &[Arc<Layer>], range: &HandleRange) -> Result<Arc<Marks>> {
        if let Some(marks) = self.unwritten.lock().clone() {
            return Ok(marks);
        }
        match self.mark_file.get() {
            Some(Some(file)) => self.run.cache().get(&(file.id, 0, Part::Marks), || file.read()),
            Some(None) => Ok(Arc::default()),
            None => {
                let found =
                    Marks::find(&self.run, &earlier.iter().map(|layer| &layer.run).collect_vec(), range)?;
                Ok(self.unwritten.lock().insert(Arc::new(found)).clone())
            }
        }
    }

    /// Writes its marks to a file, if they are known and have none.
    pub fn persist_marks(&self, context: &Context) -> Result<()> {
        let Some(marks) = self.unwritten.lock().clone() else { return Ok(()) };
        if self.mark_file.get().is_none() {
            let file = (!marks.0.is_empty()).then(|| marks.write(context)).transpose()?;
            self.mark_file.get_or_init(|| file);
        }
        *self.unwritten.lock() = None;
        Ok(())
    }
}

/// All the marks on a pack, as any read at or above `newest` sees them.
#[derive(Clone)]
pub(crate) struct Marked {
    pub unmarked: Mask,
    pub newest: Timestamp,
    count: usize,
}

/// The marks of a segment's first layers, folded into bitmaps.
#[derive(Clone, Default)]
pub(crate) struct Settled {
    layers: usize,
    pub packs: HashMap<PackId, Arc<Marked>>,
}

pub(crate) struct Segment {
    pub range: HandleRange,
    pub layers: Vec<Arc<Layer>>,
    settled: Mutex<Arc<Settled>>,
    /// Rows with a mark when last settled, for estimates that must not wait.
    marked_rows: AtomicUsize,
}

impl Segment {
    pub fn new(range: HandleRange, layers: Vec<Arc<Layer>>, marked_rows: usize) -> Arc<Segment> {
        Arc::new(Segment { range, layers, settled: Mutex::default(), marked_rows: marked_rows.into() })
    }

    /// The positions of the segments that overlap `range`, in a list that covers every handle.
    pub fn overlapping(segments: &[Arc<Segment>], range: &HandleRange) -> Range<usize> {
        if range.is_empty() {
            return 0..0;
        }
        segments.partition_point(|segment| !segment.range.ends_after(&range.start))
            ..segments.partition_point(|segment| range.ends_after(&segment.range.start))
    }

    pub fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.layers.iter().map(|layer| &layer.run)
    }

    /// The name of one of its files that a read has found damaged.
    pub fn damaged_file(&self) -> Option<String> {
        let runs = self.runs().filter_map(|run| Some(run.file()?.file.clone()));
        let marks =
            self.layers.iter().filter_map(|layer| Some(layer.mark_file.get()?.as_ref()?.file.clone()));
        runs.chain(marks).find(|file| file.is_damaged()).map(|file| file.name.clone())
    }

    pub fn marked_rows(&self) -> usize {
        self.marked_rows.load(Relaxed)
    }

    /// An estimate that reads nothing. It is too high while marks are pending.
    pub fn live_rows(&self) -> u64 {
        let unended: usize =
            self.runs().map(|run| run.rows_in(&self.range)).map(|(rows, ended)| rows - ended).sum();
        unended.saturating_sub(self.marked_rows()) as u64
    }

    /// The same for a part of it, whose marks are not counted apart.
    pub fn live_rows_in(&self, range: &HandleRange) -> u64 {
        let unended = self.runs().map(|run| run.rows_in(range)).map(|(rows, ended)| (rows - ended) as u64);
        self.live_rows().min(unended.sum())
    }

    /// Finds and folds in the marks that are pending. Other callers wait rather than repeat the work.
    pub fn settle(&self) -> Result<Arc<Settled>> {
        let mut settled = self.settled.lock();
        while let Some(layer) = self.layers.get(settled.layers) {
            let marks = layer.marks(&self.layers[..settled.layers], &self.range)?;
            let next = Arc::make_mut(&mut settled);
            for (pack @ (id, number), marks) in &marks.0 {
                // The run is gone if a cut through the segment left it on the other side.
                let Some(run) = self.runs().find(|run| run.id() == *id) else { continue };
                let rows = run.index()?.packs[*number].rows;
                let unmarked =
                    || Arc::new(Marked { unmarked: Mask::all(rows), newest: Timestamp::ZERO, count: 0 });
                Arc::make_mut(next.packs.entry(*pack).or_insert_with(unmarked)).add(marks, rows);
            }
            next.layers += 1;
            if next.layers == self.layers.len() {
                self.marked_rows.store(next.packs.values().map(|marked| marked.count).sum(), Relaxed);
            }
        }
        Ok(settled.clone())
    }

    /// The rows of a pack that no mark ends at or below `read_ts`.
    pub fn unmarked_at(&self, pack: PackId, rows: usize, read_ts: Timestamp) -> Result<Mask> {
        let mut mask = Mask::all(rows);
        for (position, layer) in self.layers.iter().enumerate() {
            let marks = layer.marks(&self.layers[..position], &self.range)?;
            let in_force = marks.0.get(&pack).into_iter().flatten().filter(|mark| mark.end_ts <= read_ts);
            in_force.for_each(|mark| mask.clear(mark.row as usize));
        }
        Ok(mask)
    }

    /// Keeps the first `keep` layers. The `rest` must hold all the versions of those they replace
    /// that can still be read, since the marks that those made stay.
    fn with_tail(&self, keep: usize, rest: impl IntoIterator<Item = Arc<Layer>>) -> Arc<Segment> {
        let mut settled = self.settled.lock().clone();
        if keep < self.layers.len() {
            let settled = Arc::make_mut(&mut settled);
            settled.layers = settled.layers.min(keep);
            settled.packs.retain(|(id, _), _| self.runs().take(keep).any(|run| run.id() == *id));
        }
        Arc::new(Segment {
            range: self.range.clone(),
            layers: self.layers[..keep].iter().cloned().chain(rest).collect(),
            settled: Mutex::new(settled),
            marked_rows: self.marked_rows().into(),
        })
    }

    /// Adds versions that are in run order and in range, merging them with small open runs.
    pub fn append(&self, context: &Arc<Context>, versions: Versions) -> Result<Arc<Segment>> {
        let mut rows = versions.len();
        let absorbed = self.layers.iter().rev().take_while(|layer| {
            let (theirs, ours) = (layer.run.summary.rows, rows);
            rows += theirs;
            layer.run.is_open() && theirs <= ours * OPEN_RUN_RATIO && rows <= context.config.pack_rows
        });
        self.merge_tail(context, self.layers.len() - absorbed.count(), Some(versions))
    }

    /// Merges the open runs at the end into one, and closes all, for a cut or compaction to work on.
    pub fn close(self: &Arc<Segment>, context: &Arc<Context>) -> Result<Arc<Segment>> {
        let keep = self.closed_layers();
        let segment =
            if keep + 1 < self.layers.len() { self.merge_tail(context, keep, None)? } else { self.clone() };
        segment.runs().for_each(|run| run.close());
        Ok(segment)
    }

    /// How many layers come before the open runs at the end.
    pub fn closed_layers(&self) -> usize {
        self.layers.iter().rposition(|layer| !layer.run.is_open()).map_or(0, |last| last + 1)
    }

    fn merge_tail(&self, context: &Arc<Context>, keep: usize, new: Option<Versions>) -> Result<Arc<Segment>> {
        let mut batches = Vec::new();
        for run in self.runs().skip(keep) {
            for number in 0..run.index()?.packs.len() {
                batches.push(run.versions(number)?);
            }
        }
        let merged = match new {
            Some(new) if batches.is_empty() => new,
            new => {
                batches.extend(new);
                let all = Merge::new(&batches)?;
                all.take(&all.sorted_rows())?
            }
        };
        Ok(self.with_tail(keep, [Layer::new(Run::in_memory(context, &merged)?)]))
    }

    /// The part of this segment that lies in `range`, if any does.
    pub fn clip(&self, range: &HandleRange) -> Option<Arc<Segment>> {
        let range = Some(self.range.intersect(range)).filter(|range| !range.is_empty())?;
        // The layers are copied because marks found from now on hold for one part only.
        let layers = self.layers.iter().filter(|layer| layer.run.touches(&range));
        let layers = layers.map(|layer| layer.copy()).collect();
        Some(Segment::new(range, layers, 0))
    }

    /// Covers `range` with a segment for each of some consecutive runs, except that runs that share
    /// a handle share a segment. Each segment also gets the `later` runs that reach into it.
    pub fn divide(
        range: &HandleRange,
        consecutive: &[Arc<Layer>],
        later: &[Arc<Layer>],
    ) -> Vec<Arc<Segment>> {
        let inside = consecutive.iter().filter(|layer| layer.run.touches(range)).cloned().collect_vec();
        let mut groups =
            inside.chunk_by(|left, right| left.run.summary.last == right.run.summary.first).peekable();
        let (mut segments, mut start) = (Vec::new(), Some(range.start.clone()));
        while let Some(from) = start {
            let mut layers = groups.next().unwrap_or_default().to_vec();
            start = groups.peek().map(|group| group[0].run.summary.first.clone());
            let range = HandleRange { start: from, end: start.clone().or_else(|| range.end.clone()) };
            let later = later.iter().filter(|layer| layer.run.touches(&range));
            layers.extend(later.map(|layer| Layer::new(layer.run.clone())));
            segments.push(Segment::new(range, layers, 0));
        }
        segments
    }

    /// Puts `merged` in the place of some layers. The layers after those are looked up afresh, which
    /// carries their marks over. If the first layer goes, the segment splits as `merged` does.
    pub fn splice(&self, replaced: Range<usize>, merged: &[Arc<Layer>]) -> Vec<Arc<Segment>> {
        let later = &self.layers[replaced.end..];
        if replaced.start == 0 {
            return Segment::divide(&self.range, merged, later);
        }
        let later = later.iter().map(|layer| Layer::new(layer.run.clone()));
        vec![self.with_tail(replaced.start, merged.iter().cloned().chain(later))]
    }
}

impl Marked {
    fn add(&mut self, marks: &[Mark], rows: usize) {
        for mark in marks {
            self.unmarked.clear(mark.row as usize);
            self.newest = self.newest.max(mark.end_ts);
        }
        self.count = rows - self.unmarked.count();
    }
}
