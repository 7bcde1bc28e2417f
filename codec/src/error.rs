//! The crate's one failure: input that breaks its format's rules. Trying again cannot help.

use std::{fmt, io};

/// What is wrong with some input. The caller adds where it came from.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<str>);

/// The result of reading or writing a format.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub(crate) fn new(cause: fmt::Arguments<'_>) -> Self {
        Self(cause.to_string().into())
    }

    /// Names the part of the input that was being read.
    #[cold]
    pub(crate) fn within(self, part: impl fmt::Display) -> Self {
        error!("{part}: {self}")
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

macro_rules! error {
    ($($cause:tt)+) => { $crate::Error::new(format_args!($($cause)+)) };
}

macro_rules! bail {
    ($($cause:tt)+) => { return Err($crate::error::error!($($cause)+).into()) };
}

macro_rules! ensure {
    ($holds:expr, $($cause:tt)+) => {
        if !$holds {
            $crate::error::bail!($($cause)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
