//! From text to a statement, and who runs it: the planner, the session or the writer.
//!
//! Only queries ever reach DataFusion, so its own DDL, `COPY` and `SET` cannot be called.

mod as_of;
mod dialect;
mod grammar;
pub(crate) mod setting;
mod show;

use std::sync::Arc;

use datafusion::logical_expr::ExplainOption;
use datafusion::sql::sqlparser::ast::{self, ObjectName, TransactionAccessMode, TransactionMode, Use};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

pub(crate) use self::as_of::AsOf;
use self::dialect::Text;
pub(crate) use self::dialect::{parse_expr, parse_query};
pub(crate) use self::setting::Setting;
pub(crate) use self::show::{Show, Subject};
use crate::admin::Admin;
use crate::plan::Query;
use crate::{Error, Write};

/// A statement with its text.
pub(crate) struct Parsed {
    pub(crate) text: Arc<str>,
    pub(crate) statement: Statement,
    pub(crate) as_of: Option<AsOf>,
}

impl Parsed {
    pub(crate) fn new(sql: &str) -> Result<Self, Error> {
        let mut text = Text::new(sql)?;
        let clauses = as_of::take(&mut text.0)?;
        if let Some(clauses) = &clauses {
            clauses.check(&text.parse()?)?;
        }
        let as_of = clauses.map(|clauses| clauses.as_of);
        Ok(Self { text: sql.into(), statement: Statement::new(sql, &text)?, as_of })
    }
}

/// One statement.
pub(crate) enum Statement {
    /// `SELECT` or `EXPLAIN`.
    Query(Box<Query>),
    /// A listing of the catalog.
    Show(Show),
    /// `ADMIN ...`.
    Admin(Admin),
    /// A change to the session.
    Change(Change),
    /// `START TRANSACTION READ ONLY`.
    Hold,
    /// Anything else.
    Write(Write),
}

/// A change to the session.
pub(crate) enum Change {
    Set(Vec<Setting>),
    Use(String),
}

impl Statement {
    /// Parses one statement in the MySQL dialect.
    pub(crate) fn parse(sql: &str) -> Result<Self, Error> {
        Self::new(sql, &Text::new(sql)?)
    }

    fn new(sql: &str, text: &Text) -> Result<Self, Error> {
        if let [first, rest @ ..] = &text.0[..]
            && is_word(first, "ADMIN")
        {
            return Admin::parse(rest).map(Self::Admin);
        }
        let mut statement = match text.parse() {
            Ok(statement) => statement,
            Err(error) => return Ok(Self::Write(Write::Unparsed { sql: sql.to_owned(), error })),
        };
        text.name_items(sql, &mut statement);
        if let Some(show) = show::parse(&statement)? {
            return Ok(Self::Show(show));
        }
        Ok(match statement {
            ast::Statement::Query(query) => Self::Query(Query::new(*query, None).into()),
            ast::Statement::Explain { statement, analyze, verbose, format: None, .. } => match *statement {
                ast::Statement::Query(query) => {
                    let options = ExplainOption::default().with_analyze(analyze).with_verbose(verbose);
                    Self::Query(Query::new(*query, Some(options)).into())
                }
                _ => return Err(Error::unsupported("EXPLAIN takes only a query")),
            },
            ast::Statement::Explain { .. } => {
                return Err(Error::unsupported("EXPLAIN FORMAT is not supported"));
            }
            ast::Statement::Use(Use::Object(name) | Use::Database(name) | Use::Schema(name)) => {
                Self::Change(Change::Use(single_name(&name)?))
            }
            ast::Statement::Set(ref set) => match setting::parse(set)? {
                Some(settings) => Self::Change(Change::Set(settings)),
                None => Self::Write(Write::Parsed(Box::new(statement))),
            },
            _ if begins_read_only(&statement) => Self::Hold,
            other => Self::Write(Write::Parsed(Box::new(other))),
        })
    }
}

fn begins_read_only(statement: &ast::Statement) -> bool {
    matches!(statement, ast::Statement::StartTransaction { modes, .. }
        if modes[..] == [TransactionMode::AccessMode(TransactionAccessMode::ReadOnly)])
}

pub(crate) fn is_word(token: &TokenWithSpan, word: &str) -> bool {
    matches!(&token.token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

pub(crate) fn single_name(name: &ObjectName) -> Result<String, Error> {
    match &name.0[..] {
        [part] => part.as_ident().map(|ident| ident.value.clone()),
        _ => None,
    }
    .ok_or_else(|| Error::invalid(format!("expected a name without a dot, found {name}")))
}
