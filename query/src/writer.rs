//! The hook through which a server takes writes. Without one, it is read-only.

use async_trait::async_trait;
use datafusion::sql::sqlparser::ast::Statement;

use crate::{Error, Session};

/// A statement that the engine does not run itself.
#[derive(Clone, Debug)]
pub enum Write {
    /// DDL, DML, `BEGIN`, `COMMIT`, `ROLLBACK`, a `SET` of an unknown variable, or anything else that is not
    /// a query. It was parsed in the MySQL dialect, and its identifiers are as typed.
    Parsed(Box<Statement>),
    /// Text that the parser rejects, such as TiDB's `SPLIT TABLE`.
    Unparsed {
        /// The statement as typed.
        sql: String,
        /// What to return if the writer does not know the statement either.
        error: Error,
    },
}

/// Runs the statements that are not queries.
#[async_trait]
pub trait Writer: Send + Sync + 'static {
    /// Runs one statement and returns the number of rows that it affected.
    ///
    /// The future is always run to its end, even if the client hangs up. A writer keeps
    /// [`Session::in_transaction`] true, and its transaction in [`Session::writer_state`], which is dropped
    /// without notice when the client goes away.
    async fn write(&self, write: Write, session: &mut Session) -> Result<u64, Error>;
}
