//! The one thing that the learner hands out: the database as of one timestamp, pinned and gated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{BoxFuture, Shared, ready};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tideline_cluster::{GcHold, IssuedTs};
use tideline_codec::key;
use tideline_columnar::{HandleRange, TableId, View};
use tideline_safets::{Pin, Timestamp};
use tokio::sync::OnceCell;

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
    usage: Arc<Usage>,
}

/// What belongs to one use of a snapshot, such as one statement of a transaction.
#[derive(Default)]
struct Usage {
    waits: Mutex<Waits>,
    /// Taken by the first read of the row store.
    hold: OnceCell<GcHold>,
}

/// The time spent at the gate. Waits that overlap count once.
#[derive(Default)]
struct Waits {
    total: Duration,
    last_ended: Option<Instant>,
}

impl Replica {
    /// Starts a read that sees every commit acknowledged before this call, or fails by `deadline`. Its pin is
    /// listed and logged under `owner`.
    pub fn snapshot(&self, owner: impl Into<Arc<str>>, deadline: Instant) -> Snapshot {
        let (ours, owner) = (self.clone(), owner.into());
        let pinned = async move {
            let read_ts = ours.timestamp(deadline).await?;
            Ok((read_ts, Arc::new(ours.gc.pin(read_ts.get(), owner))))
        };
        let pinned = pinned.boxed().shared();
        let (schemas, timestamp) = (self.schemas.clone(), pinned.clone());
        let catalog = async move { by(deadline, NO_SCHEMA, schemas.at(timestamp.await?.0)).await };
        let catalog = catalog.boxed().shared();
        // Both round trips pass while the caller plans.
        self.tasks.runtime.spawn(catalog.clone());
        Snapshot { replica: self.clone(), deadline, pinned, catalog, usage: Arc::default() }
    }

    /// A read whose timestamp and schema are known already.
    pub(super) fn snapshot_of(
        &self,
        (read_ts, catalog): (IssuedTs, Arc<Catalog>),
        owner: Arc<str>,
        deadline: Instant,
    ) -> Snapshot {
        let pinned = ready(Ok((read_ts, Arc::new(self.gc.pin(read_ts.get(), owner))))).boxed().shared();
        let catalog = ready(Ok(catalog)).boxed().shared();
        Snapshot { replica: self.clone(), deadline, pinned, catalog, usage: Arc::default() }
    }

    pub(super) async fn timestamp(&self, deadline: Instant) -> Result<IssuedTs, ReadError> {
        by(deadline, "PD gave no timestamp", self.kv.pd().timestamp()).await
    }

    /// What the gate has done since the start.
    pub async fn read_counters(&self) -> ReadCounters {
        let Some(shared) = &self.shared else { return ReadCounters::default() };
        shared.mailbox.ask(|machine| machine.read_counters()).await.unwrap_or_default()
    }
}

impl Snapshot {
    /// The same snapshot for another use, with a new deadline and no wait at the gate so far.
    pub fn renewed(&self, deadline: Instant) -> Self {
        Self { deadline, usage: Arc::default(), ..self.clone() }
    }

    /// The timestamp that every answer from this snapshot is true at.
    pub async fn read_ts(&self) -> Result<Timestamp, ReadError> {
        Ok(self.issued_ts().await?.get())
    }

    /// The schema at [`Self::read_ts`].
    pub async fn catalog(&self) -> Result<Arc<Catalog>, ReadError> {
        self.catalog.clone().await
    }

    /// How long its views have waited at the gate so far, refused ones included.
    pub fn gate_wait(&self) -> Duration {
        self.usage.waits.lock().total
    }

    /// Fails once its pin has expired. A reader that holds views for long should ask now and then, and let go.
    pub fn check_pin(&self) -> Result<(), ReadError> {
        match self.pinned.peek() {
            Some(Ok((read_ts, pin))) if pin.is_expired() => Err(ReadError::Expired {
                read_ts: read_ts.get(),
                after: self.replica.gc.retention.max_pin_age,
            }),
            _ => Ok(()),
        }
    }

    async fn issued_ts(&self) -> Result<IssuedTs, ReadError> {
        let (read_ts, _) = self.pinned.clone().await?;
        self.check_pin().map(|()| read_ts)
    }

    /// Counts a wait at the gate that has just ended.
    pub(super) fn waited(&self, began: Instant) {
        let (now, mut waits) = (Instant::now(), self.usage.waits.lock());
        let from = waits.last_ended.replace(now).map_or(began, |last| last.max(began));
        waits.total += now.saturating_duration_since(from);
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
            let read_ts = self.issued_ts().await?;
            shared.layouts.want(physical, table, read_ts.get());
            let read = Read { table: physical, handles, read_ts, deadline: Duration::ZERO };
            let began = Instant::now();
            shared.mailbox.read(read, self.deadline).inspect(|_| self.waited(began)).await
        };
        // A changed definition explains any refusal, and a dropped table's regions may never come.
        let ((), view) = tokio::try_join!(self.check_definition(table), gate.map(Ok))?;
        let view = view?;
        shared.layouts.check(physical, &table.info).map_err(ReadError::Stopped)?;
        Ok(view)
    }

    /// The same rows from the row store, in pages of handles and encoded rows. From the first page until
    /// this use of the snapshot ends, a service safe point holds the cluster's GC.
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
                let (read_ts, kv) = (snapshot.issued_ts().await?, &snapshot.replica.kv);
                let hold = async || {
                    snapshot.check_rowstore(read_ts).await?;
                    Ok::<_, ReadError>(kv.pd().hold_gc(read_ts).await?)
                };
                let hold = snapshot.usage.hold.get_or_try_init(hold).await?;
                let page = kv.scan(start, &end, read_ts).await?;
                // Any page may be the last that the reader takes. And some clients collect in spite of holds.
                if !hold.is_unbroken() || page.next.is_none() {
                    snapshot.check_rowstore(read_ts).await?;
                }
                let rows = page.pairs.into_iter().map(|(key, row)| (key.slice(prefix.min(key.len())..), row));
                Ok(Some((rows.collect(), page.next)))
            }
        };
        futures::stream::try_unfold(first, next_page).boxed()
    }

    /// TiKV answers below its safe point too, from whatever versions are left.
    async fn check_rowstore(&self, read_ts: IssuedTs) -> Result<(), ReadError> {
        let (read_ts, oldest) = (read_ts.get(), self.replica.kv.pd().collected_below().await?);
        if oldest > read_ts { Err(ReadError::Collected { read_ts, oldest }) } else { Ok(()) }
    }

    async fn check_definition(&self, table: &Arc<Table>) -> Result<(), ReadError> {
        if self.catalog().await?.defines(table) { Ok(()) } else { Err(ReadError::SchemaChanged) }
    }
}

pub(super) const NO_SCHEMA: &str = "the schema could not be read from TiKV";

/// Waits for the cluster, but not past `deadline`.
pub(super) async fn by<T>(
    deadline: Instant,
    failure: &str,
    call: impl Future<Output = tideline_cluster::Result<T>>,
) -> Result<T, ReadError> {
    let late = |_| ReadError::Unavailable(format!("{failure} by the deadline"));
    Ok(tokio::time::timeout_at(deadline.into(), call).await.map_err(late)??)
}
