//! What one client's statements share: its database, its settings and its open transaction.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::sql::sqlparser::ast::Query;
use tideline_learner::Snapshot;
use tideline_safets::Timestamp;

use crate::{Error, ErrorKind, TimeZone};

/// Where a query reads its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReadEngine {
    /// The columnar replica.
    #[default]
    Replica,
    /// TiKV, at the same kind of timestamp: slow, and there for comparison.
    Rowstore,
}

/// What becomes of a stored value that Arrow cannot hold, such as a zero date or invalid UTF-8.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InvalidValues {
    /// The query fails.
    #[default]
    Error,
    /// It reads as NULL.
    Null,
}

/// What `SET` changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Where queries read their rows.
    pub read_engine: ReadEngine,
    /// How long a query may take in all. Without it, only its wait for the replica is limited.
    pub max_execution_time: Option<Duration>,
    /// How long a read may wait for the replica to catch up.
    pub max_wait: Option<Duration>,
    /// Whether a scan that has waited in vain reads the row store.
    pub rowstore_fallback: bool,
    /// How old a query's timestamp may be. Without it, a query sees every acknowledged commit.
    pub read_staleness: Option<Duration>,
    /// The timestamp of the read-only transaction, or zero.
    pub current_ts: Timestamp,
    /// The zone of `TIMESTAMP` values and of `NOW()`.
    pub time_zone: TimeZone,
    /// What becomes of values that Arrow cannot hold.
    pub invalid_values: InvalidValues,
    /// The bytes at which `GROUP_CONCAT` is cut off, if not TiDB's default.
    pub group_concat_max_len: Option<usize>,
}

/// One client's state. Its statements that change the state run one at a time.
pub struct Session {
    /// The database of unqualified table names, as set by `USE`.
    pub database: String,
    /// Its variables.
    pub settings: Settings,
    /// Kept by the [`Writer`](crate::Writer). Queries are refused while it is set, since they could not see
    /// the transaction's own writes.
    pub in_transaction: bool,
    pub(crate) views: Arc<[SessionView]>,
    /// The snapshot of `START TRANSACTION READ ONLY`.
    pub(crate) held: Option<Arc<Snapshot>>,
    writer_state: Option<Box<dyn Any + Send>>,
}

/// A view, which lasts as long as its session. It can use only the views before it.
#[derive(Clone)]
pub(crate) struct SessionView {
    pub(crate) name: String,
    /// The names of the query's columns.
    pub(crate) columns: Vec<String>,
    /// The session's database when the view was made.
    pub(crate) database: String,
    pub(crate) query: Arc<Query>,
}

/// What a query takes from its session when it starts.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) database: String,
    pub(crate) settings: Settings,
    pub(crate) in_transaction: bool,
    pub(crate) views: Arc<[SessionView]>,
    /// Weak, as a kept plan keeps its scope and must not keep a pin.
    pub(crate) held: Option<Weak<Snapshot>>,
}

impl Scope {
    /// The snapshot of the read-only transaction that the statement began in, if it began in one.
    pub(crate) fn held(&self) -> Result<Option<Arc<Snapshot>>, Error> {
        let ended = || Error::new(ErrorKind::Refused, "the transaction ended before its statement began");
        self.held.as_ref().map(|held| held.upgrade().ok_or_else(ended)).transpose()
    }
}

impl Session {
    /// A session with the default settings.
    pub fn new(database: impl Into<String>) -> Self {
        Self {
            database: database.into(),
            settings: Settings::default(),
            in_transaction: false,
            views: Arc::new([]),
            held: None,
            writer_state: None,
        }
    }

    pub(crate) fn scope(&self) -> Scope {
        Scope {
            database: self.database.clone(),
            settings: self.settings.clone(),
            in_transaction: self.in_transaction,
            views: self.views.clone(),
            held: self.held.as_ref().map(Arc::downgrade),
        }
    }

    /// Ends the read-only transaction. Returns whether there was one.
    pub(crate) fn release(&mut self) -> bool {
        self.settings.current_ts = Timestamp::ZERO;
        self.held.take().is_some()
    }

    /// The writer's own state, made on first use and dropped with the session.
    ///
    /// # Panics
    /// If one session is asked for two different types.
    pub fn writer_state<T: Any + Default + Send>(&mut self) -> &mut T {
        let state = self.writer_state.get_or_insert_with(|| Box::new(T::default()));
        state.downcast_mut().expect("a writer keeps one type of state")
    }
}
