//! Runs statements against a replica, on threads of its own so that scans cannot starve the network.
//!
//! A query takes one [`Snapshot`] for all its tables. While the snapshot fetches its timestamp and the schema
//! at it, the query is planned with the latest known schema, and each scan asks the gate for its view. If the
//! two schemas differ, that is done again. Only then does a row move.

use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::physical_plan::ExecutionPlan;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tideline_learner::{Catalog, Replica, Snapshot};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::plan::{Planned, Planner, Query};
use crate::session::{Scope, SessionView};
use crate::sql::{Change, Show};
use crate::table::Reader;
use crate::{Error, ErrorKind, ReadEngine, Session, listing};

/// How long a read waits for the replica to catch up, unless `max_execution_time` is set.
const DEFAULT_WAIT: Duration = Duration::from_secs(10);
/// Room for recursion over the deepest statement that the parser lets through. Only what is used is backed
/// by memory.
pub(crate) const STACK_BYTES: usize = 256 << 20;
/// The most views in a session.
const MAX_VIEWS: usize = 64;
/// The key of a result's timestamp in its schema's metadata.
const READ_TS_KEY: &str = "read_ts";

/// How an [`Engine`] is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// The database that a new session starts in.
    pub default_database: String,
    /// Where a new session reads its rows.
    pub read_engine: ReadEngine,
    /// The bytes that the sorts, joins and aggregates of all queries may hold together.
    pub memory_limit: usize,
    /// The threads that run queries.
    pub threads: usize,
}

impl Default for Options {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            default_database: "test".into(),
            read_engine: ReadEngine::Replica,
            memory_limit: 2 << 30,
            threads,
        }
    }
}

/// A result whose rows are computed as they are read.
pub(crate) struct Answer {
    /// The names and metadata that the client sees. The batches agree with it only in their types.
    pub(crate) schema: SchemaRef,
    pub(crate) batches: BoxStream<'static, Result<RecordBatch, Error>>,
    /// When it must have ended.
    pub(crate) deadline: Option<Instant>,
}

impl From<RecordBatch> for Answer {
    fn from(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: stream::iter([Ok(batch)]).boxed(), deadline: None }
    }
}

/// The query engine of one replica. Clones share it.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    replica: Replica,
    planner: Planner,
    options: Options,
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // The last clone usually goes inside a task, where a runtime may not wait for its threads.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Engine {
    /// Starts the engine's threads.
    pub fn new(replica: Replica, options: Options) -> Result<Self, Error> {
        let threads = options.threads.max(1);
        let planner = Planner::new(threads, options.memory_limit)?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("query")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()
            .map_err(|error| Error::internal(format!("cannot start the query threads: {error}")))?;
        let handle = runtime.handle().clone();
        Ok(Self(Arc::new(Shared { replica, planner, options, handle, runtime: Some(runtime) })))
    }

    pub(crate) fn replica(&self) -> &Replica {
        &self.0.replica
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// Starts `work` on the engine's threads. A panic becomes an error, and dropping the future cancels it.
    pub(crate) fn spawn<T, F>(&self, work: F) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.0.handle.spawn(work));
        async { task.await? }
    }

    /// The catalog with every change acknowledged before the call.
    pub(crate) async fn fresh_catalog(&self) -> Result<Arc<Catalog>, Error> {
        Ok(self.0.replica.snapshot("a listing", Instant::now() + DEFAULT_WAIT).catalog().await?)
    }

    pub(crate) async fn query(&self, query: &Query, text: &Arc<str>, scope: &Scope) -> Result<Answer, Error> {
        let deadline = Instant::now() + scope.settings.max_execution_time.unwrap_or(DEFAULT_WAIT);
        let snapshot = self.0.replica.snapshot(text.clone(), deadline);
        let known = self.0.replica.catalog();
        let mut attempt = self.plan(query, scope, &known, &snapshot).await;
        // Even a failure may be the old schema's fault.
        if !attempt.as_ref().is_ok_and(|(planned, _)| !planned.reads_rows) {
            let current = snapshot.catalog().await?;
            if current.version != known.version {
                attempt = self.plan(query, scope, &current, &snapshot).await;
            }
        }
        let (planned, plan) = attempt?;
        let mut schema = planned.schema.as_ref().clone();
        if planned.reads_rows {
            schema.metadata.insert(READ_TS_KEY.into(), snapshot.read_ts().await?.0.to_string());
        }
        let batches = self.0.planner.execute(plan)?.map_err(Error::from);
        // The snapshot's pin must last until the final row.
        let batches = batches
            .inspect(move |_| {
                let _pinned = &snapshot;
            })
            .boxed();
        let deadline = scope.settings.max_execution_time.map(|_| deadline);
        Ok(Answer { schema: Arc::new(schema), batches, deadline })
    }

    /// Plans with `catalog`, and takes each table through the gate.
    async fn plan(
        &self,
        query: &Query,
        scope: &Scope,
        catalog: &Arc<Catalog>,
        snapshot: &Snapshot,
    ) -> Result<(Arc<Planned>, Arc<dyn ExecutionPlan>), Error> {
        let planned = self.0.planner.logical(query, scope, catalog)?;
        if planned.reads_rows && scope.in_transaction {
            let message = "a query cannot see its own transaction's writes: COMMIT or ROLLBACK first";
            return Err(Error::new(ErrorKind::Refused, message));
        }
        let (replica, snapshot) = (self.0.replica.clone(), snapshot.clone());
        let reader = Reader { replica, snapshot, settings: scope.settings.clone() };
        let plan = self.0.planner.physical(&planned.plan, reader).await?;
        Ok((planned, plan))
    }

    /// The columns that `query` would return now. It keeps the plan for when it runs.
    pub(crate) async fn describe(&self, query: &Query, scope: &Scope) -> Result<SchemaRef, Error> {
        let planned = match self.0.planner.logical(query, scope, &self.0.replica.catalog()) {
            Ok(planned) => planned,
            Err(_) => self.0.planner.logical(query, scope, &self.fresh_catalog().await?)?,
        };
        Ok(planned.schema.clone())
    }

    pub(crate) async fn show(&self, show: &Show, scope: &Scope) -> Result<RecordBatch, Error> {
        listing::show(show, &scope.database, &*self.fresh_catalog().await?)
    }

    pub(crate) async fn change(&self, change: &Change, session: &mut Session) -> Result<(), Error> {
        match change {
            Change::Set(settings) => {
                settings.iter().try_for_each(|setting| setting.apply(&mut session.settings))?
            }
            Change::Use(name) => session.database = listing::database(&*self.fresh_catalog().await?, name)?,
            Change::CreateView { view, replace } => {
                let mut views = session.views.to_vec();
                views.retain(|old| old.name != view.name);
                if views.len() < session.views.len() && !replace {
                    return Err(Error::new(ErrorKind::AlreadyExists, format!("view {} exists", view.name)));
                }
                if views.len() >= MAX_VIEWS {
                    return Err(Error::new(
                        ErrorKind::Exhausted,
                        format!("this session has {MAX_VIEWS} views"),
                    ));
                }
                let earlier = Scope { views: views.as_slice().into(), ..session.scope() };
                self.describe(&Query::new(view.query.as_ref().clone(), Vec::new()), &earlier).await?;
                views.push(SessionView { database: session.database.clone(), ..view.clone() });
                session.views = views.into();
            }
            Change::DropView { name, if_exists } => {
                let views: Arc<[_]> =
                    session.views.iter().filter(|view| view.name != *name).cloned().collect();
                if views.len() == session.views.len() && !if_exists {
                    return Err(Error::new(ErrorKind::NotFound, format!("this session has no view {name}")));
                }
                session.views = views;
            }
        }
        Ok(())
    }
}
