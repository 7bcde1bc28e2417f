//! Streams one side of a join past the index of the other.
//!
//! A batch is worked off in *rounds*. In each, every row that has candidates left takes its next few, so a
//! round is bounded however many rows share a key, and a row that needs only one match can stop early.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::eq;
use arrow::compute::take;
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::index::{Hits, Index};
use super::{Kind, Pairing, Source};
use crate::stage::flow::{self, Batches, Flow};

/// About the most pairs in a round.
const ROUND_PAIRS: usize = 1 << 14;

struct Shared {
    index: Index,
    pairing: Arc<Pairing>,
    /// The streams that have not ended, and the held rows that the others have matched.
    progress: Mutex<(usize, Vec<bool>)>,
}

pub(super) fn start(index: Index, pairing: Arc<Pairing>, streamed: Flow) -> Flow {
    let (threads, schema) = (streamed.streams.len().max(1), pairing.schema.clone());
    let held_marks = vec![false; if pairing.is_held_kept { index.rows.batch.num_rows() } else { 0 }];
    let shared = Arc::new(Shared { index, pairing, progress: Mutex::new((threads, held_marks.clone())) });
    let probe = |input| {
        let probe =
            Probe { shared: shared.clone(), marks: held_marks.clone(), state: State::Reading(input, None) };
        let next = async |mut probe: Probe| Ok(probe.next().await?.map(|batch| (batch, probe)));
        flow::lengthened(stream::try_unfold(probe, next).boxed())
    };
    Flow { schema, streams: streamed.into_streams(threads).into_iter().map(probe).collect() }
}

struct Probe {
    shared: Arc<Shared>,
    /// Which rows of the kept side have a match: those of the batch, or all that are held.
    marks: Vec<bool>,
    state: State,
}

enum State {
    Reading(Batches, Option<Work>),
    /// This stream ended last, and has given the held rows before this one.
    Closing(usize),
    Ended,
}

struct Work {
    batch: RecordBatch,
    /// Each row with the part of the index's order that it has yet to try.
    open: Vec<(u32, u32, u32)>,
}

/// Rows side by side. A side that is `None` is NULL.
struct Pairs {
    held: Option<UInt32Array>,
    streamed: Option<UInt32Array>,
    count: usize,
    /// They are all the rows of the batch, in its order.
    is_whole: bool,
}

impl Probe {
    /// It may have no rows.
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        tokio::task::coop::consume_budget().await;
        let Self { shared, marks, state } = self;
        let Pairing { kind, is_held_kept, .. } = *shared.pairing;
        let (input, work) = match state {
            State::Reading(input, work) => (input, work),
            State::Closing(done) if *done < marks.len() => {
                let rows = *done..marks.len().min(*done + ROUND_PAIRS);
                *done = rows.end;
                return shared.leftovers(None, &marks[rows.clone()], rows.start).map(Some);
            }
            State::Closing(_) | State::Ended => return Ok(None),
        };
        let (batch, pairs) = match work {
            Some(Work { batch, open }) if !open.is_empty() => (&*batch, shared.round(open)),
            _ => {
                if let Some(Work { batch, .. }) = work.take().filter(|_| kind != Kind::Inner && !is_held_kept)
                {
                    return shared.leftovers(Some(&batch), marks, 0).map(Some);
                }
                let Some(batch) = input.try_next().await? else {
                    *state =
                        if shared.is_last(marks) && is_held_kept { State::Closing(0) } else { State::Ended };
                    return Ok(Some(RecordBatch::new_empty(shared.pairing.schema.clone())));
                };
                if kind != Kind::Inner && !is_held_kept {
                    *marks = vec![false; batch.num_rows()];
                }
                let Work { batch, open } = work.insert(Work { batch, open: Vec::new() });
                (&*batch, shared.first_round(batch, open)?)
            }
        };
        let pairs = shared.matches(batch, pairs)?;
        if kind != Kind::Inner {
            let kept = if is_held_kept { &pairs.held } else { &pairs.streamed };
            kept.iter().flat_map(|rows| rows.values()).for_each(|row| marks[*row as usize] = true);
        }
        if matches!(kind, Kind::Inner | Kind::Outer) {
            return shared.gather(Some(batch), &pairs, None).map(Some);
        }
        if let Some(Work { open, .. }) = work.as_mut().filter(|_| !is_held_kept) {
            open.retain(|(row, ..)| !marks[*row as usize]);
        }
        Ok(Some(RecordBatch::new_empty(shared.pairing.schema.clone())))
    }
}

impl Pairs {
    fn new(held: Vec<u32>, streamed: Vec<u32>) -> Self {
        Self { count: held.len(), held: Some(held.into()), streamed: Some(streamed.into()), is_whole: false }
    }

    fn retain(&mut self, passes: &BooleanBuffer) {
        if passes.count_set_bits() < self.count {
            let passed = Vec::from_iter(passes.set_indices_u32());
            let kept = |rows: &Option<UInt32Array>| {
                let rows = rows.as_ref().map_or(&[][..], |rows| rows.values());
                passed.iter().map(|at| rows[*at as usize]).collect()
            };
            *self = Self::new(kept(&self.held), kept(&self.streamed));
        }
    }
}

impl Shared {
    fn first_round(&self, batch: &RecordBatch, open: &mut Vec<(u32, u32, u32)>) -> Result<Pairs> {
        let Hits { rows, mut buckets } = self.index.find(batch, &self.pairing.streamed_keys)?;
        let Some(starts) = &self.index.starts else {
            buckets.iter_mut().for_each(|bucket| *bucket = self.index.order[*bucket as usize]);
            return Ok(Pairs { is_whole: rows.len() == batch.num_rows(), ..Pairs::new(buckets, rows) });
        };
        let candidates = |(row, bucket)| (row, starts[bucket as usize], starts[bucket as usize + 1]);
        open.extend(rows.into_iter().zip(buckets).map(candidates));
        Ok(self.round(open))
    }

    fn round(&self, open: &mut Vec<(u32, u32, u32)>) -> Pairs {
        let each = ROUND_PAIRS.div_ceil(open.len().max(1)) as u32;
        let (mut held, mut streamed) = (Vec::with_capacity(open.len()), Vec::with_capacity(open.len()));
        open.retain_mut(|(row, next, end)| {
            let stop = next.saturating_add(each).min(*end);
            for candidate in &self.index.order[*next as usize..stop as usize] {
                held.push(*candidate);
                streamed.push(*row);
            }
            *next = stop;
            next < end
        });
        Pairs::new(held, streamed)
    }

    /// The candidates whose keys are equal, and of which the conditions hold.
    fn matches(&self, batch: &RecordBatch, mut pairs: Pairs) -> Result<Pairs> {
        let Pairing { held_keys, streamed_keys, conditions, .. } = &*self.pairing;
        let keys = held_keys.iter().zip(streamed_keys).enumerate();
        for (_, (held, streamed)) in keys.filter(|(position, _)| !self.index.vouches_for(*position)) {
            let side = |source| self.column(Some(batch), &pairs, source);
            let equal = eq(&side(Source::Held(*held))?, &side(Source::Streamed(*streamed))?)?;
            pairs.retain(equal.values());
        }
        for condition in conditions {
            if pairs.count > 0 {
                let passes =
                    condition.holds(pairs.count, |source| self.column(Some(batch), &pairs, source))?;
                pairs.retain(&passes);
            }
        }
        Ok(pairs)
    }

    /// Of a side that is not NULL.
    fn column(&self, batch: Option<&RecordBatch>, pairs: &Pairs, source: Source) -> Result<ArrayRef> {
        Ok(match (source, batch, &pairs.held, &pairs.streamed) {
            (Source::Held(at), _, Some(rows), _) => take(self.index.rows.batch.column(at), rows, None)?,
            (Source::Streamed(at), Some(batch), ..) if pairs.is_whole => batch.column(at).clone(),
            (Source::Streamed(at), Some(batch), _, Some(rows)) => take(batch.column(at), rows, None)?,
            _ => unreachable!("{source:?} is not of these rows"),
        })
    }

    fn gather(
        &self,
        batch: Option<&RecordBatch>,
        pairs: &Pairs,
        marks: Option<&[bool]>,
    ) -> Result<RecordBatch> {
        let Pairing { output, schema, .. } = &*self.pairing;
        let column = |(source, field): (&Source, &arrow::datatypes::FieldRef)| match (source, pairs) {
            (Source::Mark, _) => Ok(Arc::new(BooleanArray::from(marks.unwrap_or_default().to_vec())) as _),
            (Source::Held(_), Pairs { held: None, .. })
            | (Source::Streamed(_), Pairs { streamed: None, .. }) => {
                Ok(new_null_array(field.data_type(), pairs.count))
            }
            _ => self.column(batch, pairs, *source),
        };
        flow::batch_of(
            schema,
            output.iter().zip(schema.fields()).map(column).collect::<Result<_>>()?,
            pairs.count,
        )
    }

    /// What comes of the kept rows from `first` on, once all their matches are known.
    fn leftovers(&self, batch: Option<&RecordBatch>, marks: &[bool], first: usize) -> Result<RecordBatch> {
        let kind = self.pairing.kind;
        let comes =
            |(_, is_matched): &(u32, &bool)| kind == Kind::Mark || **is_matched == (kind == Kind::Semi);
        let rows = Vec::from_iter((first as u32..).zip(marks).filter(comes).map(|(row, _)| row));
        let (count, rows) = (rows.len(), Some(rows.into()));
        let (held, streamed) = if self.pairing.is_held_kept { (rows, None) } else { (None, rows) };
        self.gather(batch, &Pairs { held, streamed, count, is_whole: count == marks.len() }, Some(marks))
    }

    /// Notes that a stream has ended. The last one gets the marks of all.
    fn is_last(&self, marks: &mut Vec<bool>) -> bool {
        let (streams, all) = &mut *self.progress.lock();
        all.iter_mut().zip(&*marks).for_each(|(all, own)| *all |= own);
        *streams -= 1;
        *marks = if *streams == 0 { std::mem::take(all) } else { Vec::new() };
        *streams == 0
    }
}
