//! What one client's statements share: its database, its settings and its open transaction.

use std::any::Any;
use std::time::Duration;

/// How long a read may wait for the replica to catch up, until `max_execution_time` is set.
const DEFAULT_MAX_EXECUTION_TIME: Duration = Duration::from_secs(10);

/// Where a query reads its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadEngine {
    /// The columnar replica.
    Replica,
    /// TiKV, at the same kind of timestamp: slow, and there for comparison.
    Rowstore,
}

/// One client's state. Its statements that change the state run one at a time.
pub struct Session {
    /// The database of unqualified table names, as set by `USE`.
    pub database: String,
    /// Where queries read their rows.
    pub read_engine: ReadEngine,
    /// How long a read may wait for the replica to catch up.
    pub max_execution_time: Duration,
    /// Kept by the [`Writer`](crate::Writer). Queries are refused while it is set, since they could not see
    /// the transaction's own writes.
    pub in_transaction: bool,
    writer_state: Option<Box<dyn Any + Send>>,
}

impl Session {
    /// A session with the default settings.
    pub fn new(database: impl Into<String>) -> Self {
        Self {
            database: database.into(),
            read_engine: ReadEngine::Replica,
            max_execution_time: DEFAULT_MAX_EXECUTION_TIME,
            in_transaction: false,
            writer_state: None,
        }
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
