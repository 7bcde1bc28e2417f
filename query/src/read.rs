//! One run of a query: which snapshot it reads, and its way through the gate.
//!
//! A query takes one [`Snapshot`] for all its tables. While a fresh one fetches its timestamp and the schema
//! at it, the query is planned with the latest known schema, and each scan asks the gate for its view. If the
//! two schemas differ, that is done again. Only then does a row move.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::physical_plan::ExecutionPlan;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tideline_learner::{Catalog, Part, Snapshot};
use tideline_safets::Timestamp;

use crate::engine::Answer;
use crate::moment::Moment;
use crate::plan::{Planned, Query};
use crate::scan::ScanInput;
use crate::session::Scope;
use crate::sql::AsOf;
use crate::system::{Run, SystemTable};
use crate::table::{Reader, Request, Source};
use crate::{Engine, Error, ErrorKind, ReadEngine, Session, Settings};

/// How long a read waits for the replica to catch up, unless the session says otherwise.
const DEFAULT_WAIT: Duration = Duration::from_secs(10);
/// The key of a result's timestamp in its schema's metadata.
const READ_TS_KEY: &str = "read_ts";

impl Settings {
    /// When a read that starts now stops waiting for the replica.
    pub(crate) fn wait_deadline(&self) -> Instant {
        Instant::now()
            + self.max_wait.into_iter().chain(self.max_execution_time).min().unwrap_or(DEFAULT_WAIT)
    }
}

impl Engine {
    pub(crate) async fn query(
        &self,
        query: &Query,
        as_of: Option<&AsOf>,
        scope: &Scope,
        run: &Run,
    ) -> Result<Answer, Error> {
        let deadline = scope.settings.max_execution_time.map(|limit| Instant::now() + limit);
        let snapshot = self.snapshot(query, as_of, scope, run.name()).await?;
        let known =
            snapshot.catalog().now_or_never().transpose()?.unwrap_or_else(|| self.replica().catalog());
        let mut attempt = self.plan(query, scope, &known, &snapshot).await;
        // Even a failure may be the old schema's fault.
        if !attempt.as_ref().is_ok_and(|(planned, _)| !planned.reads_rows) {
            let current = snapshot.catalog().await?;
            if current.version != known.version {
                attempt = self.plan(query, scope, &current, &snapshot).await;
            }
        }
        run.waited(snapshot.gate_wait());
        let (planned, plan) = attempt?;
        let mut schema = planned.schema.as_ref().clone();
        if planned.reads_rows || scope.held.is_some() {
            let read_ts = snapshot.read_ts().await?;
            run.reads_at(read_ts);
            schema.metadata.insert(READ_TS_KEY.into(), read_ts.to_string());
        }
        let epilogue = run.epilogue(&plan, snapshot.gate_wait());
        // The snapshot's pin must last until the final row.
        let batches = self.planner().execute(plan)?.map(move |batch| {
            snapshot.check_pin()?;
            Ok(batch?)
        });
        Ok(Answer { schema: Arc::new(schema), batches: batches.chain(epilogue).boxed(), deadline })
    }

    /// The snapshot of the session's transaction, else the one that the query's clause asks for, else the
    /// one that the session's staleness allows.
    async fn snapshot(
        &self,
        query: &Query,
        as_of: Option<&AsOf>,
        scope: &Scope,
        owner: Arc<str>,
    ) -> Result<Snapshot, Error> {
        let (replica, deadline) = (self.replica(), scope.settings.wait_deadline());
        if let Some(held) = scope.held()? {
            let refusal = "a transaction has its timestamp: COMMIT before a query with AS OF TIMESTAMP";
            return as_of
                .map_or(Ok(held.renewed(deadline)), |_| Err(Error::new(ErrorKind::Refused, refusal)));
        }
        let moment = match (as_of, scope.settings.read_staleness) {
            (Some(as_of), _) => Moment::of(as_of, scope, self)?,
            (None, Some(staleness)) => Moment::Within(replica.now().before(staleness)..=Timestamp::MAX),
            (None, None) => Moment::Now,
        };
        Ok(match moment {
            Moment::Now => replica.snapshot(owner, deadline),
            Moment::At(read_ts) => replica.snapshot_at(read_ts, owner, deadline).await?,
            Moment::Within(range) => match self.survey(query, scope).await {
                Ok(None) => replica.snapshot(owner, deadline),
                // If the query is wrong only for the latest schema, the snapshot's own gets its chance.
                parts => {
                    let parts = parts.ok().flatten().unwrap_or_default();
                    replica.snapshot_within(range, Some(parts), owner, deadline).await?
                }
            },
        })
    }

    /// The rows that `query` would ask the gate for under the latest schema, unless it names no table.
    async fn survey(&self, query: &Query, scope: &Scope) -> Result<Option<Vec<Part>>, Error> {
        let (planned, survey) =
            (self.planner().logical(query, scope, &self.replica().catalog())?, Survey::default());
        if planned.reads_rows && scope.settings.read_engine == ReadEngine::Replica {
            self.planner().physical(&planned.plan, survey.clone()).await?;
        }
        Ok(planned.reads_rows.then(|| std::mem::take(&mut *survey.0.lock())))
    }

    /// Plans with `catalog`, and takes each table through the gate.
    async fn plan(
        &self,
        query: &Query,
        scope: &Scope,
        catalog: &Arc<Catalog>,
        snapshot: &Snapshot,
    ) -> Result<(Arc<Planned>, Arc<dyn ExecutionPlan>), Error> {
        let planned = self.planner().logical(query, scope, catalog)?;
        if planned.reads_rows && scope.in_transaction {
            let message = "a query cannot see its own transaction's writes: COMMIT or ROLLBACK first";
            return Err(Error::new(ErrorKind::Refused, message));
        }
        let (replica, snapshot) = (self.replica().clone(), snapshot.clone());
        let reader =
            Reader { replica, queries: self.queries().clone(), snapshot, settings: scope.settings.clone() };
        let plan = self.planner().operators(planned.clone(), (query, scope, catalog), reader).await?;
        Ok((planned, plan))
    }

    /// The columns that `query` would return now. It keeps the plan for when it runs.
    pub(crate) async fn describe(
        &self,
        query: &Query,
        as_of: Option<&AsOf>,
        scope: &Scope,
    ) -> Result<SchemaRef, Error> {
        let is_fresh = as_of.is_none() && scope.held.is_none() && scope.settings.read_staleness.is_none();
        if is_fresh && let Ok(planned) = self.planner().logical(query, scope, &self.replica().catalog()) {
            return Ok(planned.schema.clone());
        }
        let catalog =
            self.snapshot(query, as_of, scope, "a prepared statement".into()).await?.catalog().await?;
        Ok(self.planner().logical(query, scope, &catalog)?.schema.clone())
    }

    /// The catalog of the session's transaction, or else the one with every change acknowledged so far.
    pub(crate) async fn catalog(&self, scope: &Scope) -> Result<Arc<Catalog>, Error> {
        match scope.held()? {
            Some(held) => Ok(held.catalog().await?),
            None => self.fresh_catalog().await,
        }
    }

    /// The catalog with every change acknowledged before the call.
    pub(crate) async fn fresh_catalog(&self) -> Result<Arc<Catalog>, Error> {
        Ok(self.replica().snapshot("a listing", Instant::now() + DEFAULT_WAIT).catalog().await?)
    }

    /// `START TRANSACTION READ ONLY`. As in TiDB, the session's staleness does not apply to it.
    pub(crate) async fn hold(
        &self,
        as_of: Option<&AsOf>,
        scope: &Scope,
        session: &mut Session,
    ) -> Result<(), Error> {
        if session.in_transaction {
            return Err(Error::new(ErrorKind::Refused, "a transaction is open: COMMIT or ROLLBACK first"));
        }
        let (replica, owner, deadline) =
            (self.replica(), "a read-only transaction", scope.settings.wait_deadline());
        let snapshot = match as_of.map_or(Ok(Moment::Now), |as_of| Moment::of(as_of, scope, self))? {
            Moment::Now => replica.snapshot(owner, deadline),
            Moment::At(read_ts) => replica.snapshot_at(read_ts, owner, deadline).await?,
            Moment::Within(range) => replica.snapshot_within(range, None, owner, deadline).await?,
        };
        snapshot.catalog().await?;
        session.settings.current_ts = snapshot.read_ts().await?;
        session.held = Some(Arc::new(snapshot));
        Ok(())
    }
}

/// A source of no rows, which notes what it is asked for.
#[derive(Clone, Default)]
struct Survey(Arc<Mutex<Vec<Part>>>);

#[async_trait]
impl Source for Survey {
    async fn read(
        &self,
        request: Request,
        threads: usize,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.0.lock().extend(request.parts());
        request.over_views(ScanInput { views: Vec::new(), read_ts: Timestamp::ZERO }, threads)
    }

    async fn system(&self, table: &SystemTable) -> Result<RecordBatch, Error> {
        Ok(RecordBatch::new_empty((table.schema)()))
    }
}
