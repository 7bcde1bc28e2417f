//! What a client is told when a statement fails: a kind that says what to do next, and a plain sentence.

use tonic::{Code, Status};

/// What the client can do about an error. Each kind has its own gRPC status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The statement is wrong: fix it.
    Invalid,
    /// A database, table, ticket or prepared statement does not exist.
    NotFound,
    /// A database, table or key exists already.
    AlreadyExists,
    /// The statement is valid, but Tideline cannot run it.
    Unsupported,
    /// The server or the session is not in a state to run the statement.
    Refused,
    /// The transaction lost a conflict: run it again.
    Conflict,
    /// The read could not be served by its deadline.
    Deadline,
    /// The cluster or a table is out of reach for now: retry.
    Unavailable,
    /// A limit on memory, size or number was reached.
    Exhausted,
    /// A bug: report it.
    Internal,
}

/// A failed statement.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What the client can do about it.
    pub kind: ErrorKind,
    /// The sentence that the client sees.
    pub message: String,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// An [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::Unsupported`] error.
    pub fn unsupported(message: impl ToString) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An [`ErrorKind::Internal`] error.
    pub fn internal(message: impl ToString) -> Self {
        Self::new(ErrorKind::Internal, message)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => Code::InvalidArgument,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::AlreadyExists => Code::AlreadyExists,
            ErrorKind::Unsupported => Code::Unimplemented,
            ErrorKind::Refused => Code::FailedPrecondition,
            ErrorKind::Conflict => Code::Aborted,
            ErrorKind::Deadline => Code::DeadlineExceeded,
            ErrorKind::Unavailable => Code::Unavailable,
            ErrorKind::Exhausted => Code::ResourceExhausted,
            ErrorKind::Internal => Code::Internal,
        };
        Status::new(code, error.message)
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::invalid(error)
    }
}

impl From<datafusion::error::DataFusionError> for Error {
    fn from(error: datafusion::error::DataFusionError) -> Self {
        Self::invalid(error)
    }
}
