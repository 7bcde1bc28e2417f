//! Compaction: which segment needs it, and merging that segment's layers a pack at a time.
//!
//! A *full* compaction rewrites a segment as stable data, split by size, and is the only thing that
//! forgets a delete. A *partial* one merges the newest deltas, so that lookups and scans meet few
//! runs while stable data is left alone. Neither holds a lock while it works.

use std::sync::Arc;

use itertools::Itertools;
use tideline_safets::Timestamp;

use crate::context::Context;
use crate::key::OwnedKey;
use crate::merge::Merge;
use crate::run::Run;
use crate::run::writer::{RunLimit, RunWriter, SEGMENT_BYTES};
use crate::search::gallop;
use crate::segment::{Layer, Segment};
use crate::table::Compacted;
use crate::versions::Types;
use crate::{ColumnId, HandleRange, Result, Versions};

/// Stable data is rewritten once deltas, or versions that can be dropped, are one part in this many.
const REWRITE_RATIO: usize = 4;
/// The most closed layers that a segment has without needing compaction.
const MAX_LAYERS: usize = 6;
/// A partial compaction leaves a delta alone if it is this many times the size of all after it.
const TIER_RATIO: usize = 2;
/// Bounds a compaction's memory: it holds a pack of each layer, and those weigh as much as this many full ones
/// at most. A segment with more layers is merged in steps, the oldest first.
pub(crate) const MERGED_PACKS: usize = 8;
/// However small their packs are.
const MAX_MERGED_LAYERS: usize = 32;

/// A segment's need for compaction.
pub(crate) struct Need {
    /// How many times over its limit it is. At least 1.
    pub urgency: f64,
    /// The layers that may stay as they are.
    keep: usize,
}

impl Need {
    /// It reads no file, but for footers if columns are `forgotten`. Segments with a damaged file need replacing instead.
    pub fn of(
        segment: &Segment,
        context: &Context,
        oldest: Timestamp,
        forgotten: &[ColumnId],
    ) -> Option<Need> {
        let stable = &segment.layers.first()?.run.summary;
        if segment.damaged_file().is_some() {
            return None;
        }
        let rows = segment.runs().map(|run| run.rows_in(&segment.range).0).collect_vec();
        let delta_rows: usize = rows[1..].iter().sum();
        let delta_limit = (rows[0] / REWRITE_RATIO).max(context.config.pack_rows);
        let mut full = delta_rows as f64 / delta_limit as f64;

        let is_cut_through = !segment.range.covers(&stable.first, &stable.last);
        let is_oversized = stable.rows >= context.config.segment_rows.saturating_mul(2)
            && stable.rows - stable.ended > context.config.segment_rows;
        let holds =
            |id| segment.runs().any(|run| run.index().is_ok_and(|index| index.stored_type(id).is_some()));
        if is_cut_through
            || forgotten.iter().copied().any(holds)
            || is_oversized
            || Need::after_gc(segment, context).is_some_and(|from| from <= oldest)
        {
            full = full.max(1.0);
        }
        let closed = segment.closed_layers();
        let crowding = closed as f64 / (MAX_LAYERS + 1) as f64;
        let urgency = full.max(crowding);
        let is_outgrown =
            |layer: &usize| rows[*layer] <= TIER_RATIO * rows[layer + 1..].iter().sum::<usize>();
        let keep = match full >= 1.0 {
            true => 0,
            false => (0..rows.len()).find(is_outgrown).unwrap_or(usize::MAX).min(closed.saturating_sub(2)),
        };
        (urgency >= 1.0).then_some(Need { urgency, keep })
    }

    /// The `oldest` at which a segment will need compaction though nothing else changes, if there is one.
    pub fn after_gc(segment: &Segment, context: &Context) -> Option<Timestamp> {
        let stable = &segment.layers.first()?.run.summary;
        (stable.ended * REWRITE_RATIO >= stable.rows.max(context.config.pack_rows))
            .then_some(stable.max_end_ts)
    }

    /// Compacts a closed segment, which may be a later state of the one that was judged.
    pub fn meet(
        &self,
        source: Arc<Segment>,
        context: &Arc<Context>,
        oldest: Timestamp,
        forgotten: &[ColumnId],
    ) -> Result<Compacted> {
        let keep = self.keep.min(source.layers.len().saturating_sub(2));
        let end = keep + mergeable(&source.layers[keep..], context.config.pack_bytes)?;
        let is_whole = end == source.layers.len();
        let forgets_deletes = keep == 0 && is_whole;
        let source = match is_whole {
            true => source,
            false => Segment::new(source.range.clone(), source.layers[..end].to_vec(), source.marked_rows()),
        };
        let runs = source.runs().skip(keep).collect_vec();
        let mut types = Types::default();
        for run in &runs {
            types.extend(run.index()?.types.iter().filter(|(id, _)| !forgotten.contains(id)))?;
        }
        let limit = match keep {
            0 => even_split(&source, context.config.segment_rows),
            _ => RunLimit { rows: usize::MAX, bytes: usize::MAX },
        };
        let mut writer = RunWriter::new(context, types, limit);
        let mut collector = Collector { oldest, forgets_deletes, last: None };
        let mut cursors: Vec<Cursor> =
            runs.iter().map(|run| Cursor::new(run, &source.range)).try_collect()?;
        while let Some(mut batches) = next_batches(&mut cursors)? {
            for batch in &mut batches {
                batch.columns.retain(|column| !forgotten.contains(&column.id));
            }
            writer.push(collector.survivors(&Merge::new(&batches)?)?)?;
        }

        // Whatever can be done for the next scan is done now, on this thread.
        let merged = writer.finish()?.into_iter().map(Layer::new).collect_vec();
        for layer in &merged {
            layer.run.warm(&runs)?;
        }
        if let (1.., [layer]) = (keep, &merged[..]) {
            layer.marks(&source.layers[..keep], &source.range)?;
        }
        Ok(Compacted { source, keep, merged })
    }
}

/// How many of the first layers one step takes. The further compaction is behind, the more deltas then share
/// one rewrite of the stable data, which is how it catches up.
fn mergeable(layers: &[Arc<Layer>], pack_bytes: usize) -> Result<usize> {
    let (mut count, mut bytes) = (0, 0);
    for layer in layers.iter().take(MAX_MERGED_LAYERS) {
        bytes += layer.run.index()?.packs.iter().map(|pack| pack.bytes).max().unwrap_or(0);
        if count >= MERGED_PACKS && bytes > pack_bytes.saturating_mul(MERGED_PACKS) {
            break;
        }
        count += 1;
    }
    Ok(count)
}

/// Sizes runs so that the live rows of a segment fall into equal parts.
fn even_split(segment: &Segment, segment_rows: usize) -> RunLimit {
    let rows = (segment.live_rows() as usize).max(1);
    let parts = rows.div_ceil(segment_rows);
    RunLimit { rows: if parts == 1 { segment_rows } else { rows.div_ceil(parts) }, bytes: SEGMENT_BYTES }
}

/// Reads the part of a run that lies in a range, a pack at a time.
struct Cursor<'a> {
    run: &'a Run,
    range: &'a HandleRange,
    packs: std::ops::Range<usize>,
    /// What is left of the current pack. Never empty.
    rest: Option<Versions>,
}

impl<'a> Cursor<'a> {
    fn new(run: &'a Run, range: &'a HandleRange) -> Result<Cursor<'a>> {
        Ok(Cursor { run, range, packs: run.index()?.overlapping(range), rest: None })
    }

    fn refill(&mut self) -> Result<()> {
        while self.rest.is_none()
            && let Some(number) = self.packs.next()
        {
            let rows = self.run.clip(number, self.range)?;
            self.rest = Some(self.run.versions(number)?.slice(rows)).filter(|rest| !rest.is_empty());
        }
        Ok(())
    }

    fn take_through(&mut self, bound: &OwnedKey) -> Option<Versions> {
        let versions = self.rest.take()?;
        let end = gallop(0..versions.len(), |row| versions.key(row) <= bound.key());
        self.rest = (end < versions.len()).then(|| versions.slice(end..versions.len()));
        Some(versions.slice(0..end))
    }
}

/// All versions up to the first place where a cursor's pack ends, older layers first.
fn next_batches(cursors: &mut [Cursor]) -> Result<Option<Vec<Versions>>> {
    cursors.iter_mut().try_for_each(Cursor::refill)?;
    let ends = cursors.iter().filter_map(|cursor| cursor.rest.as_ref().map(Versions::last_key));
    let Some(bound) = ends.min_by(|left, right| left.key().cmp(&right.key())) else { return Ok(None) };
    Ok(Some(cursors.iter_mut().filter_map(|cursor| cursor.take_through(&bound)).collect()))
}

/// Drops the versions that no read at or above `oldest` can see.
struct Collector {
    oldest: Timestamp,
    /// No layer is left out of the merge, so there is nothing left for a delete to hide.
    forgets_deletes: bool,
    last: Option<OwnedKey>,
}

impl Collector {
    fn survivors(&mut self, merge: &Merge) -> Result<Versions> {
        let (batch, sorted) = (&merge.keys, merge.sorted_rows());
        let rows = || sorted.iter().map(|row| *row as usize);
        let survives = |(row, end_ts): &(usize, Option<Timestamp>)| {
            let is_spent =
                self.forgets_deletes && batch.deleted.value(*row) && batch.commit_ts[*row] <= self.oldest;
            !is_spent && end_ts.is_none_or(|end_ts| end_ts > self.oldest)
        };
        let ends = batch.superseded_at(rows(), self.last.as_ref());
        let survivors = rows().zip(ends).filter(survives).map(|(row, _)| row as u32).collect_vec();
        self.last = rows().next_back().map(|row| batch.slice(row..row + 1).last_key());
        merge.take(&survivors)
    }
}
