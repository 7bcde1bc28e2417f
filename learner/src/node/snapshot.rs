//! The one thing that the learner hands out: the database as of one timestamp, pinned and gated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tideline_cluster::IssuedTs;
use tideline_codec::key;
use tideline_columnar::{HandleRange, TableId, View};
use tideline_safets::{Pin, Timestamp};

use super::Replica;
use crate::machine::{Read, ReadCounters};
use crate::rows::KeyRange;
use crate::{Catalog, ReadError, Table};

type Later<T> = Shared<BoxFuture<'static, Result<T, ReadError>>>;

/// One read of the database. Its timestamp stays pinned until the last clone is dropped.
#[derive(Clone)]
pub struct Snapshot {
    replica: Replica,
    deadline: Instant,
    pinned: Later<(IssuedTs, Arc<Pin>)>,
    catalog: Later<Arc<Catalog>>,
    waits: Arc<Mutex<Waits>>,
}

/// The time spent at the gate. Waits that overlap count once.
#[derive(Default)]
struct Waits {
    total: Duration,
    last_ended: Option<Instant>,
}

impl Waits {
    fn ended(&mut self, began: Instant) {
        let now = Instant::now();
        self.total += now - self.last_ended.replace(now).map_or(began, |last| last.max(began));
    }
}

impl Replica {
    /// Starts a read that sees every commit acknowledged before this call, or fails by `deadline`. Its pin is
    /// listed under `owner`.
    pub fn snapshot(&self, owner: impl Into<Arc<str>>, deadline: Instant) -> Snapshot {
        Snapshot::fresh(self.clone(), owner.into(), deadline)
    }

    /// What the gate has done since the start.
    pub async fn read_counters(&self) -> ReadCounters {
        let Some(shared) = &self.shared else { return ReadCounters::default() };
        shared.mailbox.call(|machine| machine.read_counters()).await.unwrap_or_default()
    }
}

impl Snapshot {
    fn fresh(replica: Replica, owner: Arc<str>, deadline: Instant) -> Self {
        let ours = replica.clone();
        let pinned = by(deadline, "PD gave no timestamp", async move {
            let read_ts = ours.kv.pd().timestamp().await?;
            Ok((read_ts, Arc::new(ours.gc.pin(read_ts.get(), owner))))
        });
        let (ours, timestamp) = (replica.clone(), pinned.clone());
        let catalog = by(deadline, "the schema could not be read from TiKV", async move {
            Ok(ours.schemas.at(timestamp.await?.0).await?)
        });
        // Both round trips pass while the caller plans.
        replica.tasks.runtime.spawn(catalog.clone());
        Self { replica, deadline, pinned, catalog, waits: Arc::default() }
    }

    /// How long its views have waited at the gate so far, refused ones included.
    pub fn gate_wait(&self) -> Duration {
        self.waits.lock().total
    }

    /// The timestamp that every answer from this snapshot is true at.
    pub async fn read_ts(&self) -> Result<Timestamp, ReadError> {
        Ok(self.pinned.clone().await?.0.get())
    }

    /// The schema at [`Self::read_ts`].
    pub async fn catalog(&self) -> Result<Arc<Catalog>, ReadError> {
        self.catalog.clone().await
    }

    /// Waits at the gate for one of `table`'s physical tables, while the schema is checked.
    ///
    /// The view is good for `handles` at [`Self::read_ts`], and for nothing else.
    pub async fn view(
        &self,
        table: &Arc<Table>,
        physical: TableId,
        handles: HandleRange,
    ) -> Result<View, ReadError> {
        let Some(shared) = self.replica.shared.as_ref().filter(|_| table.replicated) else {
            self.check_definition(table).await?;
            return Err(ReadError::NotReplicated(table.qualified_name()));
        };
        let gate = async {
            let read_ts = self.pinned.clone().await?.0;
            let read = Read { table: physical, handles, read_ts, deadline: Duration::ZERO };
            let began = Instant::now();
            let view = shared.mailbox.read(read, self.deadline).await;
            self.waits.lock().ended(began);
            view
        };
        // A changed definition explains any refusal, and a dropped table's regions may never come.
        let ((), view) = tokio::try_join!(self.check_definition(table), gate.map(Ok))?;
        let view = view?;
        shared.layouts.check(physical, &table.info).map_err(ReadError::Stopped)?;
        Ok(view)
    }

    /// The same rows from the row store, in pages of handles and encoded rows.
    pub fn read_rowstore(
        &self,
        table: &Arc<Table>,
        physical: TableId,
        handles: HandleRange,
    ) -> BoxStream<'static, Result<Vec<(Bytes, Bytes)>, ReadError>> {
        let keys = KeyRange::raw_keys(physical, &handles);
        let (first, end) = ((keys.start < keys.end).then(|| Bytes::from(keys.start)), Bytes::from(keys.end));
        let (snapshot, table) = (self.clone(), table.clone());
        let prefix = key::record(physical.0, &[]).len();
        let next_page = move |start: Option<Bytes>| {
            let (snapshot, table, end) = (snapshot.clone(), table.clone(), end.clone());
            async move {
                snapshot.check_definition(&table).await?;
                let Some(start) = start else { return Ok(None) };
                let (read_ts, kv) = (snapshot.pinned.clone().await?.0, &snapshot.replica.kv);
                let page = kv.scan(start, &end, read_ts).await?;
                // Our pin does not hold the cluster's GC back.
                if page.next.is_none() && kv.pd().gc_safe_point().await? > read_ts.get() {
                    return Err(ReadError::Unavailable("the row store's GC overtook the read".into()));
                }
                let rows = page.pairs.into_iter().map(|(key, row)| (key.slice(prefix.min(key.len())..), row));
                Ok(Some((rows.collect(), page.next)))
            }
        };
        futures::stream::try_unfold(first, next_page).boxed()
    }

    async fn check_definition(&self, table: &Arc<Table>) -> Result<(), ReadError> {
        if self.catalog().await?.defines(table) { Ok(()) } else { Err(ReadError::SchemaChanged) }
    }
}

fn by<T: Clone + Send + 'static>(
    deadline: Instant,
    failure: &'static str,
    work: impl Future<Output = Result<T, ReadError>> + Send + 'static,
) -> Later<T> {
    let late = move |_| Err(ReadError::Unavailable(format!("{failure} by the deadline")));
    async move { tokio::time::timeout_at(deadline.into(), work).await.unwrap_or_else(late) }.boxed().shared()
}
