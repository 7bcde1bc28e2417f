//! The statements that start with `ADMIN`.

use arrow::datatypes::SchemaRef;
use datafusion::sql::sqlparser::tokenizer::TokenWithSpan;

use crate::engine::Answer;
use crate::session::Scope;
use crate::{Engine, Error};

/// One `ADMIN` statement.
pub(crate) enum Admin {}

impl Admin {
    /// Parses the tokens after the word `ADMIN`, which hold no whitespace.
    pub(crate) fn parse(_tokens: &[TokenWithSpan]) -> Result<Self, Error> {
        Err(Error::unsupported("this ADMIN statement is not supported"))
    }

    /// The columns of its result.
    pub(crate) fn schema(&self) -> SchemaRef {
        match *self {}
    }

    pub(crate) async fn run(&self, _engine: &Engine, _scope: &Scope) -> Result<Answer, Error> {
        match *self {}
    }
}
