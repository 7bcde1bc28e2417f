//! Rows that a stage holds: in memory while there is room, and from then on in a file.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, GenericByteViewArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{ByteViewType, DataType, SchemaRef};
use datafusion::common::hash_utils::{QualityRandomState, create_hashes};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::spill_file::SpillFile;
use datafusion::physical_plan::SpillManager;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Run;
use super::flow::{self, Batches, Flow};

/// Piles leave half of the queries' memory for working on them, but one may always take one part in this many.
const SMALL_SHARE: usize = 64;
/// How many files rows that did not fit are dealt into.
pub(super) const SPILLED_PARTS: usize = 64;

/// Takes batches, and then `None`, for which it gives the file if there were any.
type Writer = Box<dyn FnMut(Option<&RecordBatch>) -> Result<Option<Arc<dyn SpillFile>>> + Send>;

pub(super) struct Pile {
    pub(super) schema: SchemaRef,
    run: Run,
    /// Each with its size.
    batches: Vec<(RecordBatch, usize)>,
    memory: MemoryReservation,
    file: Option<Writer>,
    pub(super) rows: usize,
    pub(super) bytes: usize,
}

impl Pile {
    pub(super) fn new(schema: SchemaRef, run: &Run) -> Self {
        let memory = run.reservation("rows of a join or a grouping");
        Self { schema, run: run.clone(), batches: Vec::new(), memory, file: None, rows: 0, bytes: 0 }
    }

    pub(super) async fn of(flow: Flow, run: &Run) -> Result<Self> {
        let pile = Arc::new(Mutex::new(Self::new(flow.schema.clone(), run)));
        let fill = |batches: Batches| {
            let pile = pile.clone();
            batches.try_for_each(move |batch| {
                std::future::ready(compact(batch).and_then(|it| pile.lock().push(it)))
            })
        };
        flow.drain(fill).await?;
        Ok(alone(pile).into_inner())
    }

    pub(super) fn is_spilled(&self) -> bool {
        self.file.is_some()
    }

    /// The batch must not keep much more memory alive than its rows take.
    pub(super) fn push(&mut self, batch: RecordBatch) -> Result<()> {
        let bytes = batch.get_array_memory_size();
        self.push_sized(batch, bytes)
    }

    fn push_sized(&mut self, batch: RecordBatch, bytes: usize) -> Result<()> {
        (self.rows, self.bytes) = (self.rows + batch.num_rows(), self.bytes + bytes);
        let (limit, reserved) = (self.run.memory_limit(), self.run.context.memory_pool().reserved());
        let is_greedy = reserved + bytes > limit / 2 && self.bytes > limit / SMALL_SHARE;
        self.batches.push((batch, bytes));
        if self.is_spilled() || is_greedy || self.memory.try_grow(bytes).is_err() {
            self.spill()
        } else {
            Ok(())
        }
    }

    fn files(&self) -> SpillManager {
        SpillManager::new(self.run.context.runtime_env(), self.run.spills.clone(), self.schema.clone())
    }

    pub(super) fn spill(&mut self) -> Result<()> {
        let write = match self.file.take() {
            Some(write) => write,
            None => {
                let mut file = self.files().create_in_progress_file("a join or a grouping")?;
                Box::new(move |batch: Option<&RecordBatch>| match batch {
                    Some(batch) => file.append_batch(batch).map(|_| None),
                    None => file.finish(),
                })
            }
        };
        let write = self.file.insert(write);
        self.batches.drain(..).try_for_each(|(batch, _)| write(Some(&batch)).map(drop))?;
        self.memory.free();
        Ok(())
    }

    /// The batches of a pile that is not spilled.
    pub(super) fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.batches.iter().map(|(batch, _)| batch)
    }

    /// Gives the rows up, and their memory with them, to at most `threads` streams.
    pub(super) fn into_flow(mut self, threads: usize) -> Result<Flow> {
        let schema = self.schema.clone();
        if let Some(mut write) = self.file.take() {
            let read = write(None)?.map(|file| self.files().read_spill_as_stream_unbuffered(file, None));
            let streams = read.transpose()?.map(|batches| flow::lengthened(batches.boxed()));
            return Ok(Flow { schema, streams: Vec::from_iter(streams) });
        }
        let (threads, pile) = (threads.min(self.batches.len()), Arc::new(Mutex::new(self)));
        let taker = |_| {
            let pile = pile.clone();
            let next = move || {
                let mut pile = pile.lock();
                let (batch, bytes) = pile.batches.pop()?;
                pile.memory.shrink(bytes);
                Some(Ok(batch))
            };
            let yielding = async |batch| (tokio::task::coop::consume_budget().await, batch).1;
            stream::iter(std::iter::from_fn(next)).then(yielding).boxed()
        };
        Ok(Flow { schema, streams: (0..threads).map(taker).collect() })
    }

    /// Deals rows into `parts` piles, by the numbers that `part_of` gives those of a batch.
    pub(super) async fn deal(
        flow: Flow,
        (parts, to_disk): (usize, bool),
        part_of: impl Fn(&RecordBatch) -> Result<Vec<u32>> + Send + Sync + 'static,
        run: &Run,
    ) -> Result<Vec<Self>> {
        let mut piles = Vec::from_iter((0..parts).map(|_| Self::new(flow.schema.clone(), run)));
        piles.iter_mut().filter(|_| to_disk).try_for_each(Self::spill)?;
        let shared = Arc::new((Vec::from_iter(piles.into_iter().map(Mutex::new)), part_of));
        let fill = |batches: Batches| {
            let shared = shared.clone();
            batches.try_for_each(move |batch| {
                let (piles, part_of) = &*shared;
                std::future::ready(part_of(&batch).and_then(|parts| deal_batch(batch, &parts, piles)))
            })
        };
        flow.drain(fill).await?;
        Ok(alone(shared).0.into_iter().map(Mutex::into_inner).collect())
    }
}

/// What the tasks of a drain have shared.
pub(super) fn alone<T>(shared: Arc<T>) -> T {
    Arc::into_inner(shared).expect("a task drops its future before it gives its result")
}

fn deal_batch(mut batch: RecordBatch, parts: &[u32], piles: &[Mutex<Pile>]) -> Result<()> {
    let mut starts = vec![0; piles.len() + 1];
    if parts.is_sorted() {
        (0..).zip(&mut starts).for_each(|(part, start)| *start = parts.partition_point(|each| *each < part));
    } else {
        parts.iter().for_each(|part| starts[*part as usize + 1] += 1);
        (1..starts.len()).for_each(|part| starts[part] += starts[part - 1]);
        let (mut next, mut order) = (starts.clone(), vec![0; parts.len()]);
        for (row, part) in (0..).zip(parts) {
            order[next[*part as usize]] = row;
            next[*part as usize] += 1;
        }
        let order = UInt32Array::from(order);
        let columns = batch.columns().iter().map(|column| take(column, &order, None));
        batch = flow::batch_of(batch.schema_ref(), columns.collect::<Result<_, _>>()?, parts.len())?;
    }
    let row_bytes = batch.get_array_memory_size().div_ceil(parts.len().max(1));
    for (pile, bounds) in piles.iter().zip(starts.windows(2)).filter(|(_, bounds)| bounds[0] < bounds[1]) {
        let rows = bounds[1] - bounds[0];
        pile.lock().push_sized(batch.slice(bounds[0], rows), rows * row_bytes)?;
    }
    Ok(())
}

/// A hash of each row's keys. Those of different seeds are unrelated.
pub(super) fn hashes<'a>(
    keys: impl IntoIterator<Item = &'a ArrayRef>,
    rows: usize,
    seed: u64,
) -> Result<Vec<u64>> {
    let mut hashes = vec![0; rows];
    create_hashes(keys, &QualityRandomState::with_seed(seed), &mut hashes)?;
    Ok(hashes)
}

/// For [`Pile::deal`]. It goes by the upper halves of the hashes, and leaves the lower ones to tables.
pub(super) fn parts_by(hashes: &[u64], parts: usize) -> Vec<u32> {
    hashes.iter().map(|hash| (((hash >> 32) * parts as u64) >> 32) as u32).collect()
}

pub(super) fn compact(batch: RecordBatch) -> Result<RecordBatch> {
    let (schema, columns, rows) = batch.into_parts();
    flow::batch_of(&schema, columns.into_iter().map(compact_array).collect(), rows)
}

/// Copies strings that would keep far larger buffers alive, such as those that a filter left of a pack.
pub(crate) fn compact_array(array: ArrayRef) -> ArrayRef {
    fn copy<T: ByteViewType>(strings: &GenericByteViewArray<T>) -> Option<ArrayRef> {
        let held: usize = strings.data_buffers().iter().map(|buffer| buffer.capacity()).sum();
        (held > 0 && held > 2 * strings.total_buffer_bytes_used()).then(|| Arc::new(strings.gc()) as _)
    }
    let copied = match array.data_type() {
        DataType::Utf8View => copy(array.as_string_view()),
        DataType::BinaryView => copy(array.as_binary_view()),
        _ => None,
    };
    copied.unwrap_or(array)
}
