//! What a client is told when a statement fails: a kind that says what to do next, and a plain sentence.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use tideline_learner::ReadError;
use tokio::task::JoinError;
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

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let first: &(dyn std::error::Error + 'static) = &error;
        if let Some(ours) =
            std::iter::successors(Some(first), |e| e.source()).find_map(|e| e.downcast_ref::<Self>())
        {
            return ours.clone();
        }
        let root = error.find_root();
        let kind = match root {
            DataFusionError::NotImplemented(_) => ErrorKind::Unsupported,
            DataFusionError::ResourcesExhausted(_) => ErrorKind::Exhausted,
            DataFusionError::Internal(_)
            | DataFusionError::ExecutionJoin(_)
            | DataFusionError::IoError(_) => ErrorKind::Internal,
            _ => ErrorKind::Invalid,
        };
        Self::new(kind, root.message())
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        if error.is_panic() {
            Self::internal(format!("the statement hit a bug in the server: {error}"))
        } else {
            Self::new(ErrorKind::Unavailable, "the server is shutting down")
        }
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        let kind = match error {
            ReadError::SchemaChanged => ErrorKind::Conflict,
            ReadError::NotReplicated(_) | ReadError::Stopped(_) | ReadError::Expired { .. } => {
                ErrorKind::Refused
            }
            ReadError::Timeout { .. } => ErrorKind::Deadline,
            ReadError::TooOld { .. } | ReadError::OutsideWindow { .. } | ReadError::Collected { .. } => {
                ErrorKind::Invalid
            }
            ReadError::Unavailable(_) => ErrorKind::Unavailable,
        };
        Self::new(kind, error)
    }
}
