//! The queries that run and the last that ended, with where their time went: `tideline.queries`.
//!
//! A query is listed from the moment an engine thread takes it up until its [`Run`] is dropped. Every
//! ending passes through that drop, which counts it and logs it. The log gets figures, and never SQL.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use tideline_learner::status::{Brief, delay_histogram};
use tideline_safets::Timestamp;

use super::columns::Columns;
use super::{DATABASE, SystemTable};
use crate::Error;
use crate::engine::Answer;

/// How many ended queries are kept.
const MAX_ENDED: usize = 100;
/// How much is kept of a statement, and of an error.
const MAX_TEXT_BYTES: usize = 2048;

pub(super) const TABLES: &[SystemTable] = &[SystemTable {
    database: DATABASE,
    name: "queries",
    schema: || batch(&[]).schema(),
    rows: |reader| Box::pin(async { Ok(batch(&reader.queries.report().queries)) }),
}];

/// How far a query has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueryState {
    /// It is being planned, or waits for its timestamp or for safe-ts.
    Waiting,
    /// Its rows are being computed, or wait for the client.
    Running,
    /// Its last row was computed.
    Finished,
    /// It ended in an error.
    Failed,
    /// Its client went away, or its `max_execution_time` ran out among its rows.
    Cancelled,
}

impl QueryState {
    /// The ways to end.
    pub const ENDINGS: [Self; 3] = [Self::Finished, Self::Failed, Self::Cancelled];

    /// Its name in `tideline.queries` and in labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Finished => "finished",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// One query.
#[derive(Clone, Debug)]
pub struct QueryStatus {
    /// Counts up from 1 at each start of the server.
    pub id: u64,
    /// How far it has come.
    pub state: QueryState,
    /// The database of its session.
    pub database: Arc<str>,
    /// The start of its text.
    pub sql: Arc<str>,
    /// Its timestamp, once it has passed the gate. A query of no table has none.
    pub read_ts: Option<Timestamp>,
    /// From its arrival until now, or until its end.
    pub elapsed: Duration,
    /// From its arrival until an engine thread took it up.
    pub queue_time: Duration,
    /// How long it waited at the gate, once that is over.
    pub safe_ts_wait: Option<Duration>,
    /// The rows computed so far.
    pub rows: u64,
    /// What its client was told, if it failed.
    pub error: Option<Arc<str>>,
}

/// What has become of the queries since the start.
#[derive(Clone, Debug)]
pub struct QueryTotals {
    /// How many ended in each way.
    pub ended: BTreeMap<QueryState, u64>,
    /// Of [`QueryStatus::elapsed`].
    pub elapsed: Histogram,
    /// Of [`QueryStatus::queue_time`].
    pub queue_time: Histogram,
    /// Of [`QueryStatus::safe_ts_wait`].
    pub safe_ts_wait: Histogram,
}

/// The queries at one moment.
#[derive(Clone, Debug)]
pub struct QueryReport {
    /// Those that have not ended, oldest first, and then the others, latest first.
    pub queries: Vec<QueryStatus>,
    /// The sums since the start.
    pub totals: QueryTotals,
}

impl QueryReport {
    /// How many of the listed queries are in `state`.
    pub fn count(&self, state: QueryState) -> usize {
        self.queries.iter().filter(|query| query.state == state).count()
    }
}

/// The list of one engine. Clones share it.
#[derive(Clone)]
pub struct Queries(Arc<Mutex<List>>);

struct List {
    last_id: u64,
    /// Each with its arrival.
    open: BTreeMap<u64, (Instant, QueryStatus)>,
    ended: VecDeque<QueryStatus>,
    totals: QueryTotals,
}

/// When a call came, and how long it then waited for an engine thread.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    at: Instant,
    queue_time: Duration,
}

impl Arrival {
    /// Of a call that came `at`, and is taken up now.
    pub(crate) fn taken_up(at: Instant) -> Self {
        Self { at, queue_time: at.elapsed() }
    }
}

/// Keeps one query listed.
pub(crate) struct Run {
    list: Queries,
    id: u64,
    pub(super) queue_time: Duration,
}

fn clipped(text: &str) -> Arc<str> {
    match text.split_at(text.floor_char_boundary(MAX_TEXT_BYTES)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}…").into(),
    }
}

impl Default for Queries {
    fn default() -> Self {
        let totals = QueryTotals {
            ended: QueryState::ENDINGS.map(|ending| (ending, 0)).into(),
            elapsed: delay_histogram(),
            queue_time: delay_histogram(),
            safe_ts_wait: delay_histogram(),
        };
        Self(Arc::new(Mutex::new(List { last_id: 0, open: BTreeMap::new(), ended: VecDeque::new(), totals })))
    }
}

impl Queries {
    pub(crate) fn begin(&self, sql: &str, database: &str, Arrival { at, queue_time }: Arrival) -> Run {
        let (sql, mut list) = (clipped(sql.trim()), self.0.lock());
        list.last_id += 1;
        let id = list.last_id;
        let query = QueryStatus {
            id,
            state: QueryState::Waiting,
            database: database.into(),
            sql,
            read_ts: None,
            elapsed: Duration::ZERO,
            queue_time,
            safe_ts_wait: None,
            rows: 0,
            error: None,
        };
        list.open.insert(id, (at, query));
        Run { list: self.clone(), id, queue_time }
    }

    /// The queries now.
    pub fn report(&self) -> QueryReport {
        let list = self.0.lock();
        let open =
            list.open.values().map(|(at, query)| QueryStatus { elapsed: at.elapsed(), ..query.clone() });
        QueryReport { queries: open.chain(list.ended.iter().cloned()).collect(), totals: list.totals.clone() }
    }
}

impl Run {
    /// What its pin is listed and logged as.
    pub(crate) fn name(&self) -> Arc<str> {
        format!("query {}", self.id).into()
    }

    /// Notes that it is done with the gate, whether or not it got through.
    pub(crate) fn waited(&self, safe_ts_wait: Duration) {
        self.update(|query| query.safe_ts_wait = Some(safe_ts_wait));
    }

    pub(crate) fn reads_at(&self, read_ts: Timestamp) {
        self.update(|query| query.read_ts = Some(read_ts));
    }

    /// Stays with the query until the last row of its answer.
    pub(crate) fn follow(self, answer: Result<Answer, Error>) -> Result<Answer, Error> {
        let answer = answer.inspect_err(|error| self.fail(error))?;
        self.update(|query| query.state = QueryState::Running);
        let next = async |(run, mut batches): (Self, BoxStream<'static, Result<RecordBatch, Error>>)| {
            let batch = batches.try_next().await.inspect_err(|error| run.fail(error))?;
            run.update(|query| match &batch {
                Some(batch) => query.rows += batch.num_rows() as u64,
                None => query.state = QueryState::Finished,
            });
            Ok(batch.map(|batch| (batch, (run, batches))))
        };
        Ok(Answer { batches: stream::try_unfold((self, answer.batches), next).boxed(), ..answer })
    }

    fn fail(&self, error: &Error) {
        self.update(|query| (query.state, query.error) = (QueryState::Failed, Some(clipped(&error.message))));
    }

    fn update(&self, change: impl FnOnce(&mut QueryStatus)) {
        self.list.0.lock().open.entry(self.id).and_modify(|(_, query)| change(query));
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let mut list = self.list.0.lock();
        let Some((at, mut query)) = list.open.remove(&self.id) else { return };
        query.elapsed = at.elapsed();
        if !QueryState::ENDINGS.contains(&query.state) {
            query.state = QueryState::Cancelled;
        }
        let QueryStatus { id, state, elapsed, queue_time, safe_ts_wait, rows, .. } = query;
        let totals = &mut list.totals;
        *totals.ended.entry(state).or_default() += 1;
        totals.elapsed.observe(elapsed.as_secs_f64());
        totals.queue_time.observe(queue_time.as_secs_f64());
        safe_ts_wait.inspect(|wait| totals.safe_ts_wait.observe(wait.as_secs_f64()));
        list.ended.truncate(MAX_ENDED - 1);
        list.ended.push_front(query);
        drop(list);
        tracing::debug!(
            elapsed = %Brief(elapsed),
            queue_time = %Brief(queue_time),
            safe_ts_wait = %Brief(safe_ts_wait.unwrap_or_default()),
            rows,
            "query {id} {}",
            state.name()
        );
    }
}

fn batch(queries: &[QueryStatus]) -> RecordBatch {
    Columns::of(queries)
        .with("id", |query| query.id)
        .with("state", |query| query.state.name())
        .with("db", |query| &*query.database)
        .with("query", |query| &*query.sql)
        .with("read_ts", |query| query.read_ts)
        .with("elapsed", |query| query.elapsed)
        .with("queue_time", |query| query.queue_time)
        .with("safe_ts_wait", |query| query.safe_ts_wait)
        .with("result_rows", |query| query.rows)
        .with("error", |query| query.error.as_deref())
        .finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn begin(queries: &Queries, sql: &str) -> Run {
        queries.begin(sql, "test", Arrival::taken_up(Instant::now()))
    }

    #[tokio::test]
    async fn every_way_to_end_is_listed_and_counted() {
        let queries = Queries::default();
        let answer = || Ok(Answer::from(batch(&queries.report().queries[..1])));
        let _waiting = begin(&queries, "waits");
        let _running = begin(&queries, "runs").follow(answer());
        let read =
            async |answer: Result<Answer, Error>| answer.unwrap().batches.try_collect::<Vec<_>>().await;
        read(begin(&queries, "finishes").follow(answer())).await.unwrap();
        drop(begin(&queries, "is dropped").follow(answer()));
        drop(begin(&queries, "is refused").follow(Err(Error::invalid("no"))));
        let failing =
            Answer { batches: stream::iter([Err(Error::invalid("late"))]).boxed(), ..answer().unwrap() };
        read(begin(&queries, "fails").follow(Ok(failing))).await.unwrap_err();

        let QueryReport { queries, totals } = queries.report();
        let listed =
            queries.iter().map(|query| (&*query.sql, query.state.name(), query.rows, query.error.as_deref()));
        let expected = [
            ("waits", "waiting", 0, None),
            ("runs", "running", 0, None),
            ("fails", "failed", 0, Some("late")),
            ("is refused", "failed", 0, Some("no")),
            ("is dropped", "cancelled", 0, None),
            ("finishes", "finished", 1, None),
        ];
        assert_eq!(Vec::from_iter(listed), expected);
        assert_eq!(Vec::from_iter(totals.ended.into_values()), [1, 2, 1]);
    }

    #[test]
    fn the_list_and_its_texts_are_bounded() {
        let queries = Queries::default();
        (0..2 * MAX_ENDED).for_each(|_| drop(begin(&queries, &"€".repeat(MAX_TEXT_BYTES))));
        let listed = queries.report().queries;
        assert_eq!((listed.len(), listed[0].id), (MAX_ENDED, 2 * MAX_ENDED as u64));
        assert_eq!(*listed[0].sql, "€".repeat(MAX_TEXT_BYTES / 3) + "…");
    }
}
