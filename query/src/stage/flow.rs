//! Rows on their way through a stage: a stream of batches for each thread.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{Plan, Run};
use crate::Error;

/// Shorter batches are put together, since each costs some microseconds in every operator.
const SHORT_BATCH_ROWS: usize = 2048;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;

pub(super) struct Flow {
    pub(super) schema: SchemaRef,
    pub(super) streams: Vec<Batches>,
}

impl Flow {
    /// Starts an input.
    pub(super) fn of(plan: &Plan, run: &Run) -> Result<Self> {
        let partitions = 0..plan.output_partitioning().partition_count();
        let start = |partition| Ok(lengthened(plan.execute(partition, run.context.clone())?.boxed()));
        Ok(Self { schema: plan.schema(), streams: partitions.map(start).collect::<Result<_>>()? })
    }

    pub(super) fn empty() -> Self {
        Self { schema: unnamed([]), streams: Vec::new() }
    }

    /// Each of `threads` streams takes the next job when it has ended its last.
    pub(super) fn of_jobs<F>(schema: SchemaRef, jobs: Vec<F>, threads: usize) -> Self
    where
        F: Future<Output = Result<Batches>> + Send + 'static,
    {
        let threads = threads.min(jobs.len());
        let jobs = Arc::new(Mutex::new(jobs.into_iter()));
        let worker = |_| {
            let jobs = jobs.clone();
            let taken = stream::iter(std::iter::from_fn(move || jobs.lock().next()));
            taken.flat_map(|job| Box::pin(job).try_flatten_stream()).boxed()
        };
        Self { schema, streams: (0..threads).map(worker).collect() }
    }

    /// Exactly `count` streams.
    pub(super) fn into_streams(self, count: usize) -> Vec<Batches> {
        let mut shares = Vec::from_iter((0..count).map(|_| Vec::new()));
        self.streams.into_iter().enumerate().for_each(|(at, stream)| shares[at % count].push(stream));
        shares.into_iter().map(merged).collect()
    }

    pub(super) fn into_stream(self) -> Batches {
        merged(self.streams)
    }

    /// Has `work` take in each stream, all at once.
    pub(super) async fn drain<T, F>(self, work: impl Fn(Batches) -> F) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut works = Vec::from_iter(self.streams.into_iter().map(work));
        if works.len() == 1 {
            return Ok(vec![works.remove(0).await?]);
        }
        let tasks = Vec::from_iter(works.into_iter().map(|work| AbortOnDropHandle::new(tokio::spawn(work))));
        try_join_all(tasks.into_iter().map(async |task| task.await.map_err(Error::from)?)).await
    }
}

fn merged(mut streams: Vec<Batches>) -> Batches {
    if streams.len() == 1 { streams.remove(0) } else { stream::select_all(streams).boxed() }
}

/// The same rows, in batches that are neither empty nor, but for the last, short.
pub(super) fn lengthened(batches: Batches) -> Batches {
    let next = |mut batches: stream::Fuse<Batches>| async move {
        let (mut short, mut rows) = (Vec::new(), 0);
        while rows < SHORT_BATCH_ROWS
            && let Some(batch) = batches.try_next().await?
        {
            rows += batch.num_rows();
            short.extend(Some(batch).filter(|batch| batch.num_rows() > 0));
        }
        Ok(match short.len() {
            0 | 1 => short.pop().map(|batch| (batch, batches)),
            _ => Some((concat_batches(short[0].schema_ref(), &short)?, batches)),
        })
    };
    stream::try_unfold(batches.fuse(), next).boxed()
}

/// A schema for columns that are known only by their position.
pub(super) fn unnamed<'a>(types: impl IntoIterator<Item = &'a DataType>) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(types.into_iter().map(|each| Field::new("", each.clone(), true)))))
}

/// There may be no columns.
pub(super) fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

pub(super) fn renamed(schema: &SchemaRef, batch: RecordBatch) -> Result<RecordBatch> {
    let (_, columns, rows) = batch.into_parts();
    batch_of(schema, columns, rows)
}
