//! A table: its segments, and a log of the changes that are not yet part of them.
//!
//! Writers only append to the log, so they never wait for sorting or for the disk. A [`Moment`] is
//! a place in the log. Whoever first needs the segments as of a moment works the log off up to
//! there, filling in any earlier moments on the way, so each change is made once and in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use itertools::Itertools;
use parking_lot::Mutex;

use crate::context::Context;
use crate::merge::Merge;
use crate::segment::{Layer, Segment};
use crate::versions::Types;
use crate::{HandleRange, Result, Versions};

/// Consecutive applies are sorted together, up to the size of this many packs.
const SORT_PACKS: usize = 4;

/// Segments in key order, covering every handle.
pub(crate) type Segments = Arc<[Arc<Segment>]>;

enum Change {
    Apply {
        batches: Vec<Versions>,
        bytes: usize,
    },
    Replace {
        range: HandleRange,
        with: Vec<Arc<Layer>>,
    },
    /// Closes the open runs in a range.
    Close(HandleRange),
    Compacted(Compacted),
    Publish(Weak<OnceLock<Segments>>),
}

/// The result of compacting the layers from `keep` on in `source`.
pub(crate) struct Compacted {
    pub source: Arc<Segment>,
    pub keep: usize,
    pub merged: Vec<Arc<Layer>>,
}

struct Log {
    segments: Segments,
    changes: VecDeque<Change>,
    pending_rows: usize,
    /// The moment at the end of the log, if one has been asked for.
    latest: Option<Arc<OnceLock<Segments>>>,
    types: Types,
    sort_bytes: usize,
}

impl Log {
    fn push(&mut self, change: Change) {
        self.latest = None;
        // A moment that nobody holds must not keep applies apart.
        self.changes.pop_back_if(|last| matches!(last, Change::Publish(slot) if slot.strong_count() == 0));
        match (self.changes.back_mut(), change) {
            (Some(Change::Apply { batches, bytes }), Change::Apply { batches: more, bytes: added })
                if *bytes + added <= self.sort_bytes =>
            {
                batches.extend(more);
                *bytes += added;
            }
            (_, change) => self.changes.push_back(change),
        }
    }

    fn end(&mut self) -> Arc<OnceLock<Segments>> {
        let Log { latest, changes, .. } = self;
        let publish = || {
            let slot = Arc::default();
            changes.push_back(Change::Publish(Arc::downgrade(&slot)));
            slot
        };
        latest.get_or_insert_with(publish).clone()
    }
}

pub(crate) struct Table {
    context: Arc<Context>,
    /// Held only for an instant.
    log: Mutex<Log>,
    /// Held by the thread that is working off the log, and never by a writer.
    working: Mutex<()>,
}

/// A table as of a place in its log.
#[derive(Clone)]
pub(crate) struct Moment {
    table: Arc<Table>,
    slot: Arc<OnceLock<Segments>>,
}

impl Moment {
    /// It may sort and merge in memory, but reads no file.
    pub fn segments(&self) -> Result<Segments> {
        loop {
            if let Some(segments) = self.slot.get() {
                return Ok(segments.clone());
            }
            let _turn = self.table.working.lock();
            if self.slot.get().is_none() {
                self.table.make_next_change()?;
            }
        }
    }
}

impl Table {
    /// From segments in key order, between which there may be gaps.
    pub fn new(context: &Arc<Context>, stored: Vec<Arc<Segment>>) -> Arc<Table> {
        let empty = |start, end| Segment::new(HandleRange { start, end }, Vec::new(), 0);
        let (mut segments, mut next) = (Vec::new(), Some(Vec::new()));
        for segment in stored {
            let gap = next.filter(|next| *next < segment.range.start);
            segments.extend(gap.map(|start| empty(start, Some(segment.range.start.clone()))));
            next = segment.range.end.clone();
            segments.push(segment);
        }
        segments.extend(next.map(|start| empty(start, None)));
        let (changes, types) = Default::default();
        let sort_bytes = SORT_PACKS * context.config.pack_bytes;
        let log =
            Log { segments: segments.into(), changes, pending_rows: 0, latest: None, types, sort_bytes };
        Arc::new(Table { context: context.clone(), log: Mutex::new(log), working: Mutex::new(()) })
    }

    /// Logs versions that have been checked, and hold `bytes` of memory.
    pub fn apply(&self, versions: Versions, bytes: usize) -> Result<()> {
        let mut log = self.log.lock();
        log.types.extend(versions.types())?;
        log.pending_rows += versions.len();
        log.push(Change::Apply { batches: vec![versions], bytes });
        Ok(())
    }

    pub fn replace(&self, range: HandleRange, with: Vec<Arc<Layer>>) {
        self.log.lock().push(Change::Replace { range, with });
    }

    pub fn install(&self, compacted: Compacted) {
        self.log.lock().push(Change::Compacted(compacted));
    }

    pub fn now(self: &Arc<Table>) -> Moment {
        Moment { table: self.clone(), slot: self.log.lock().end() }
    }

    /// A moment whose runs in `range` stay as they are, whatever is applied after it.
    pub fn close(self: &Arc<Table>, range: HandleRange) -> Moment {
        let mut log = self.log.lock();
        log.push(Change::Close(range));
        Moment { table: self.clone(), slot: log.end() }
    }

    /// The segments as far as the log has been worked off, and the rows that are still in it.
    pub fn peek(&self) -> (Segments, usize) {
        let log = self.log.lock();
        (log.segments.clone(), log.pending_rows)
    }

    fn make_next_change(&self) -> Result<()> {
        let (change, segments) = {
            let mut log = self.log.lock();
            (log.changes.pop_front().expect("an unfilled moment is in the log"), log.segments.clone())
        };
        let changed = self.changed(&segments, &change);
        let mut log = self.log.lock();
        match changed {
            Ok(changed) => log.segments = changed,
            Err(error) => {
                log.changes.push_front(change);
                return Err(error);
            }
        }
        if let Change::Apply { batches, .. } = &change {
            log.pending_rows -= batches.iter().map(Versions::len).sum::<usize>();
        }
        Ok(())
    }

    fn changed(&self, segments: &Segments, change: &Change) -> Result<Segments> {
        Ok(match change {
            Change::Apply { batches, .. } => self.appended(segments, &Merge::new(batches)?)?,
            Change::Replace { range, with } => replaced(segments, range, with),
            Change::Close(range) => {
                let positions = Segment::overlapping(segments, range);
                let closed = segments[positions.clone()].iter().map(|segment| segment.close(&self.context));
                spliced(segments, positions, closed.try_collect()?)
            }
            Change::Compacted(compacted) => installed(segments, compacted),
            Change::Publish(slot) => match slot.upgrade() {
                Some(slot) => slot.get_or_init(|| segments.clone()).clone(),
                None => segments.clone(),
            },
        })
    }

    fn appended(&self, segments: &Segments, versions: &Merge) -> Result<Segments> {
        let mut segments = segments.to_vec();
        let sorted = versions.sorted_rows();
        let mut rest = &sorted[..];
        while let Some(first) = rest.first() {
            let handle = |row: &u32| versions.keys.handles.value(*row as usize);
            let position = segments.partition_point(|segment| !segment.range.ends_after(handle(first)));
            let segment = &mut segments[position];
            let rows;
            (rows, rest) = rest.split_at(rest.partition_point(|row| segment.range.ends_after(handle(row))));
            *segment = segment.append(&self.context, versions.take(rows)?)?;
        }
        Ok(segments.into())
    }
}

fn replaced(segments: &Segments, range: &HandleRange, with: &[Arc<Layer>]) -> Segments {
    let positions = Segment::overlapping(segments, range);
    if positions.is_empty() {
        return segments.clone();
    }
    let left =
        segments[positions.start].clip(&HandleRange { start: Vec::new(), end: Some(range.start.clone()) });
    let right = range
        .end
        .clone()
        .and_then(|start| segments[positions.end - 1].clip(&HandleRange { start, end: None }));
    spliced(
        segments,
        positions,
        left.into_iter().chain(Segment::divide(range, with, &[])).chain(right).collect(),
    )
}

/// The compaction is thrown away if a replacement has touched its segment meanwhile.
fn installed(segments: &Segments, Compacted { source, keep, merged }: &Compacted) -> Segments {
    let positions = Segment::overlapping(segments, &source.range);
    let (current, layers) = (&segments[positions.start], source.layers.len());
    if current.range != source.range
        || !current.runs().take(layers).map(|run| run.id()).eq(source.runs().map(|run| run.id()))
    {
        return segments.clone();
    }
    spliced(segments, positions, current.splice(*keep..layers, merged))
}

/// Puts `new` at `positions`, and joins empty neighbours so that they do not pile up.
fn spliced(segments: &Segments, positions: Range<usize>, new: Vec<Arc<Segment>>) -> Segments {
    let all = segments[..positions.start]
        .iter()
        .cloned()
        .chain(new)
        .chain(segments[positions.end..].iter().cloned());
    all.coalesce(|left, right| {
        if !left.layers.is_empty() || !right.layers.is_empty() {
            return Err((left, right));
        }
        Ok(Segment::new(
            HandleRange { start: left.range.start.clone(), end: right.range.end.clone() },
            Vec::new(),
            0,
        ))
    })
    .collect()
}
