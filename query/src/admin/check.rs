//! `ADMIN CHECK TABLE`: holds a table's replica to the row store, at one timestamp.
//!
//! The row store is read a page at a time, and each page is compared with the same range of the replica. The
//! ranges leave no gap, so a row that only the replica has is found too. One page is in memory at a time, and
//! the pause after it keeps the rate.
//!
//! The answer has a row for each range, and before it one for each difference in the range. Counts run on from
//! row to row, so the last has the totals.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tideline_columnar::{HandleRange, TableId, View};
use tideline_learner::{ReadError, Replica, Snapshot, Table};

use super::TableName;
use super::compare::{Comparer, Difference};
use crate::Error;
use crate::engine::Answer;

/// How long a check waits for the replica to reach its timestamp. After that it takes as long as it needs.
const GATE_WAIT: Duration = Duration::from_secs(60);
/// Later differences are only counted.
const MAX_LISTED: u64 = 1000;

#[derive(Clone, Copy, Default)]
struct Counts {
    /// Rows of the row store.
    checked: u64,
    /// A guess at what `checked` comes to.
    expected: u64,
    differing: u64,
}

/// What is left to compare of one physical table.
struct Part {
    view: View,
    pages: BoxStream<'static, Result<Vec<(Bytes, Bytes)>, ReadError>>,
    next_handle: Vec<u8>,
}

struct Check {
    comparer: Comparer,
    /// The next is the last. Their pages hold the snapshot, and so its pin.
    parts: Vec<Part>,
    counts: Counts,
    bytes_per_second: NonZeroU64,
    resume_at: Instant,
}

pub(super) fn schema() -> SchemaRef {
    report(Counts::default(), &[]).schema()
}

pub(super) async fn start(
    replica: &Replica,
    name: &TableName,
    database: &str,
    bytes_per_second: NonZeroU64,
) -> Result<Answer, Error> {
    let snapshot = replica.snapshot("ADMIN CHECK TABLE", Instant::now() + GATE_WAIT);
    let table = name.find(&*snapshot.catalog().await?, database)?;
    let physical_ids = table.info.physical_ids().into_iter().rev();
    let parts = try_join_all(physical_ids.map(|id| Part::open(&snapshot, &table, TableId(id)))).await?;
    let read_ts = snapshot.read_ts().await?;
    let comparer = Comparer::new(&table.info, read_ts)?;
    let expected = parts.iter().map(|part| comparer.estimate(&part.view)).sum::<Result<_, _>>()?;
    let counts = Counts { expected, ..Counts::default() };
    let check = Check { comparer, parts, counts, bytes_per_second, resume_at: Instant::now() };
    let next = async |mut check: Check| Ok(check.next_range().await?.map(|batch| (batch, check)));
    let schema = schema().as_ref().clone().with_metadata([("read_ts".into(), read_ts.0.to_string())].into());
    Ok(Answer { schema: Arc::new(schema), batches: stream::try_unfold(check, next).boxed(), deadline: None })
}

impl Part {
    async fn open(snapshot: &Snapshot, table: &Arc<Table>, physical: TableId) -> Result<Self, ReadError> {
        let view = snapshot.view(table, physical, HandleRange::all()).await?;
        let pages = snapshot.read_rowstore(table, physical, HandleRange::all());
        Ok(Self { view, pages, next_handle: Vec::new() })
    }
}

impl Check {
    async fn next_range(&mut self) -> Result<Option<RecordBatch>, Error> {
        let Some(mut part) = self.parts.pop() else { return Ok(None) };
        tokio::time::sleep_until(self.resume_at.into()).await;
        let began = Instant::now();
        // An empty page says nothing of where it ends, so its range goes to the next.
        let page =
            part.pages.by_ref().try_filter(|page| std::future::ready(!page.is_empty())).try_next().await?;
        let page = page.unwrap_or_default();
        let end = page.last().map(|(handle, _)| [&handle[..], &[0]].concat());
        let range = HandleRange { start: std::mem::take(&mut part.next_handle), end: end.clone() };

        let mut differences = Vec::new();
        self.comparer.compare(&part.view, range, &page, |difference| {
            self.counts.differing += 1;
            differences.extend((self.counts.differing <= MAX_LISTED).then_some(difference));
        })?;
        self.counts.checked += page.len() as u64;
        let bytes: usize = page.iter().map(|(handle, row)| handle.len() + row.len()).sum();
        self.resume_at = began + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        self.parts.extend(end.map(|next_handle| Part { next_handle, ..part }));
        Ok(Some(report(self.counts, &differences)))
    }
}

fn report(counts: Counts, differences: &[Difference]) -> RecordBatch {
    let count = |count| Arc::new(UInt64Array::from_value(count, differences.len() + 1)) as ArrayRef;
    let text = |of: fn(&Difference) -> String| {
        Arc::new(differences.iter().map(of).map(Some).chain([None]).collect::<StringArray>()) as ArrayRef
    };
    let columns = [
        ("checked_rows", count(counts.checked), false),
        ("expected_rows", count(counts.expected), false),
        ("differing_rows", count(counts.differing), false),
        ("row_key", text(|difference| difference.key.clone()), true),
        ("difference", text(|difference| difference.kind.to_string()), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).expect("the columns have one length")
}
