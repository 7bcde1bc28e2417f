//! Errors, sorted by what the caller does next.

use std::io;
use std::sync::Arc;

use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use parquet::errors::ParquetError;

use crate::ColumnId;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. It can be cloned, since every thread of a scan gets the same one.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The disk failed. The operation may be tried again.
    #[error("file {file}: {cause}")]
    Io {
        /// The file's name.
        file: String,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// A file is missing, or is not what was written. Replace the key range that it holds.
    #[error("file {file} is damaged: {reason}")]
    Damaged {
        /// The file's name.
        file: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The manifest is malformed or of another format. No file has been touched.
    #[error("cannot read the segment manifest: {0}")]
    Manifest(String),
    /// A visible row holds a value that the type asked for cannot.
    #[error("column {column} holds a value that cannot be shown as {shown}")]
    Unrepresentable {
        /// The column.
        column: ColumnId,
        /// The type asked for.
        shown: DataType,
    },
    /// The request is malformed, and has changed nothing.
    #[error("invalid request to the columnar store: {0}")]
    Invalid(String),
    /// Arrow or Parquet refused data that had passed our checks: a bug.
    #[error("internal error in the columnar store: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn io(file: &str, cause: io::Error) -> Error {
        Error::Io { file: file.to_owned(), cause: Arc::new(cause) }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Error {
        Error::Internal(error.to_string())
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Error {
        Error::Internal(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Internal(error.to_string())
    }
}
