//! Runs statements against a replica, on threads of its own so that scans cannot starve the network.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tideline_learner::Replica;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::plan::Planner;
use crate::session::Scope;
use crate::sql::{Change, Show, Statement};
use crate::{Error, Queries, ReadEngine, Session, listing};

/// Room for recursion over the deepest statement that the parser lets through. Only what is used is backed
/// by memory.
pub(crate) const STACK_BYTES: usize = 256 << 20;

/// How an [`Engine`] is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// The database that a new session starts in.
    pub default_database: String,
    /// Where a new session reads its rows.
    pub read_engine: ReadEngine,
    /// The bytes that the sorts, joins and aggregates of all queries may hold together.
    pub memory_limit: usize,
    /// Where they put what does not fit, and the most bytes of it. Without one, that is the system's place for
    /// temporary files.
    pub spill: Option<(PathBuf, u64)>,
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
            spill: None,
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
    queries: Queries,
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
        let planner = Planner::new(threads, options.memory_limit, options.spill.clone())?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("query")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()
            .map_err(|error| Error::internal(format!("cannot start the query threads: {error}")))?;
        let handle = runtime.handle().clone();
        Ok(Self(Arc::new(Shared {
            replica,
            planner,
            queries: Queries::default(),
            options,
            handle,
            runtime: Some(runtime),
        })))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// The queries that run, and the last that ended.
    pub fn queries(&self) -> &Queries {
        &self.0.queries
    }

    /// What the sorts, joins and aggregates of running queries hold.
    pub fn reserved_bytes(&self) -> usize {
        self.0.planner.reserved_bytes()
    }

    /// The replica that it reads.
    pub fn replica(&self) -> &Replica {
        &self.0.replica
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.0.planner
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

    /// The value of an expression that reads no table.
    pub(crate) fn constant(&self, expr: &ast::Expr, scope: &Scope) -> Result<ScalarValue, Error> {
        if let Statement::Query(query) = Statement::parse(&format!("SELECT {expr}"))?
            && let [value] =
                &self.0.planner.logical(&query, scope, &self.0.replica.catalog())?.plan.expressions()[..]
            && let Expr::Literal(value, _) = value.clone().unalias()
        {
            return Ok(value);
        }
        Err(Error::invalid(format!("{expr} is not a constant")))
    }

    pub(crate) async fn show(&self, show: &Show, scope: &Scope) -> Result<RecordBatch, Error> {
        listing::show(show, scope, &*self.catalog(scope).await?)
    }

    pub(crate) async fn change(&self, change: &Change, session: &mut Session) -> Result<(), Error> {
        match change {
            Change::Set(settings) => {
                settings.iter().try_for_each(|setting| setting.apply(&mut session.settings))?
            }
            Change::Use(name) => session.database = listing::database(&*self.fresh_catalog().await?, name)?,
        }
        Ok(())
    }
}
