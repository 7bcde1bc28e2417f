//! The `ADMIN` statements: what an operator asks of the replica itself, and not of its rows.
//!
//! The command line's `verify`, `resync` and `copy` send these, so a server has one door to guard.

mod check;
mod compare;
mod copy;

use std::num::NonZeroU64;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use tideline_learner::{Catalog, Table};

use crate::engine::Answer;
use crate::session::Scope;
use crate::sql::is_word;
use crate::{Engine, Error, ErrorKind};

/// What a check reads from the row store in a second, unless it is told otherwise.
const DEFAULT_CHECK_RATE: NonZeroU64 = NonZeroU64::new(8 << 20).unwrap();
const FORMS: &str = "ADMIN CHECK TABLE t [RATE bytes_per_second], ADMIN RESYNC TABLE t, ADMIN PAUSE COPY, \
                     ADMIN RESUME COPY, ADMIN LIMIT COPY {RATE bytes_per_second | NONE}";

/// One `ADMIN` statement.
pub(crate) enum Admin {
    Check { table: TableName, bytes_per_second: NonZeroU64 },
    Resync(TableName),
    Copy(copy::Change),
}

pub(crate) struct TableName {
    database: Option<String>,
    name: String,
}

impl Admin {
    /// Parses the tokens after the word `ADMIN`.
    pub(crate) fn parse(tokens: &[TokenWithSpan]) -> Result<Self, Error> {
        let mut parser = Parser::new(&MySqlDialect {}).with_tokens_with_locations(tokens.to_vec());
        Self::parse_rest(&mut parser)
            .map_err(|_| Error::invalid(format!("the ADMIN statements are: {FORMS}")))
    }

    fn parse_rest(parser: &mut Parser) -> Result<Self, ParserError> {
        let admin = if take_words(parser, "CHECK TABLE") {
            let table = TableName::parse(parser)?;
            let bytes_per_second =
                if take_words(parser, "RATE") { rate(parser)? } else { DEFAULT_CHECK_RATE };
            Self::Check { table, bytes_per_second }
        } else if take_words(parser, "RESYNC TABLE") {
            Self::Resync(TableName::parse(parser)?)
        } else if take_words(parser, "PAUSE COPY") {
            Self::Copy(copy::Change::Pause)
        } else if take_words(parser, "RESUME COPY") {
            Self::Copy(copy::Change::Resume)
        } else if take_words(parser, "LIMIT COPY RATE") {
            Self::Copy(copy::Change::Limit(Some(rate(parser)?)))
        } else if take_words(parser, "LIMIT COPY NONE") {
            Self::Copy(copy::Change::Limit(None))
        } else {
            return parser.expected("a statement", parser.peek_token());
        };
        while parser.consume_token(&Token::SemiColon) {}
        parser.expect_token(&Token::EOF).map(|_| admin)
    }

    /// The columns of its answer.
    pub(crate) fn schema(&self) -> SchemaRef {
        match self {
            Self::Check { .. } => check::schema(),
            Self::Resync(_) => copy::resynced(0).schema(),
            Self::Copy(_) => copy::limited(Default::default()).schema(),
        }
    }

    pub(crate) async fn run(&self, engine: &Engine, scope: &Scope) -> Result<Answer, Error> {
        let (replica, database) = (engine.replica(), &scope.database);
        match self {
            Self::Check { table, bytes_per_second } => {
                check::start(replica, table, database, *bytes_per_second).await
            }
            Self::Resync(table) => {
                let table = table.find(&*engine.fresh_catalog().await?, database)?;
                Ok(copy::resynced(replica.resync(&table).await?).into())
            }
            Self::Copy(change) => Ok(copy::limited(replica.limit_copy(|limit| change.apply(limit))).into()),
        }
    }
}

impl TableName {
    fn parse(parser: &mut Parser) -> Result<Self, ParserError> {
        let first = parser.parse_identifier()?.value;
        Ok(match parser.consume_token(&Token::Period) {
            true => Self { database: Some(first), name: parser.parse_identifier()?.value },
            false => Self { database: None, name: first },
        })
    }

    fn find(&self, catalog: &Catalog, current_database: &str) -> Result<Arc<Table>, Error> {
        let (database, name) = (self.database.as_deref().unwrap_or(current_database), &self.name);
        let missing = || Error::new(ErrorKind::NotFound, format!("table {database}.{name} does not exist"));
        catalog.table(database, name).cloned().ok_or_else(missing)
    }
}

/// Takes all of the unquoted `words`, or none. Few of them are keywords to the parser.
fn take_words(parser: &mut Parser, words: &str) -> bool {
    let is_next = |(position, word)| is_word(parser.peek_nth_token_ref(position), word);
    let are_next = words.split(' ').enumerate().all(is_next);
    words.split(' ').filter(|_| are_next).for_each(|_| parser.advance_token());
    are_next
}

fn rate(parser: &mut Parser) -> Result<NonZeroU64, ParserError> {
    NonZeroU64::new(parser.parse_literal_uint()?).ok_or_else(|| ParserError::ParserError("no rate".into()))
}
