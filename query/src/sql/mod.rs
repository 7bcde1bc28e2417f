//! From text to a statement, and who runs it: the planner, the session or the writer.
//!
//! Only queries ever reach DataFusion, so its own DDL, `COPY` and `SET` cannot be called.

mod as_of;
mod dialect;
pub(crate) mod setting;
mod show;

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    self, CreateView, ObjectName, ObjectType, TransactionAccessMode, TransactionMode, Use,
};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

pub(crate) use self::as_of::AsOf;
use self::dialect::Text;
pub(crate) use self::setting::Setting;
pub(crate) use self::show::Show;
use crate::admin::Admin;
use crate::plan::Query;
use crate::session::SessionView;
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
    CreateView { view: SessionView, replace: bool },
    DropView { name: String, if_exists: bool },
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
        let statement = match text.parse() {
            Ok(statement) => statement,
            Err(error) => return Ok(Self::Write(Write::Unparsed { sql: sql.to_owned(), error })),
        };
        if let Some(show) = show::parse(&statement)? {
            return Ok(Self::Show(show));
        }
        Ok(match statement {
            ast::Statement::Explain { statement, .. } if !matches!(*statement, ast::Statement::Query(_)) => {
                return Err(Error::unsupported("EXPLAIN takes only a query"));
            }
            ast::Statement::Query(_) | ast::Statement::Explain { .. } => {
                Self::Query(Box::new(Query::new(text.for_planner(statement)?, text.aliases())))
            }
            ast::Statement::Use(Use::Object(name) | Use::Database(name) | Use::Schema(name)) => {
                Self::Change(Change::Use(single_name(&name)?))
            }
            ast::Statement::Set(ref set) => match setting::parse(set)? {
                Some(settings) => Self::Change(Change::Set(settings)),
                None => Self::Write(Write::Parsed(Box::new(statement))),
            },
            ast::Statement::CreateView(_) => match text.for_planner(statement)? {
                ast::Statement::CreateView(create) => Self::Change(create_view(create)?),
                _ => return Err(Error::internal("a view's definition changed its kind")),
            },
            ast::Statement::Drop { object_type: ObjectType::View, names, if_exists, .. } => {
                match &names[..] {
                    [name] => {
                        Self::Change(Change::DropView { name: single_name(name)?.to_lowercase(), if_exists })
                    }
                    _ => return Err(Error::unsupported("drop one view at a time")),
                }
            }
            _ if begins_read_only(&statement) => Self::Hold,
            other => Self::Write(Write::Parsed(Box::new(other))),
        })
    }
}

fn create_view(create: CreateView) -> Result<Change, Error> {
    if create.materialized || create.if_not_exists {
        return Err(Error::unsupported("only CREATE [OR REPLACE] VIEW is supported"));
    }
    let view = SessionView {
        name: single_name(&create.name)?.to_lowercase(),
        columns: create.columns.iter().map(|column| column.name.value.to_lowercase()).collect(),
        database: String::new(),
        query: ast::Statement::Query(create.query).into(),
    };
    Ok(Change::CreateView { view, replace: create.or_replace })
}

fn begins_read_only(statement: &ast::Statement) -> bool {
    matches!(statement, ast::Statement::StartTransaction { modes, .. }
        if modes[..] == [TransactionMode::AccessMode(TransactionAccessMode::ReadOnly)])
}

pub(crate) fn is_word(token: &TokenWithSpan, word: &str) -> bool {
    matches!(&token.token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

fn single_name(name: &ObjectName) -> Result<String, Error> {
    match &name.0[..] {
        [part] => part.as_ident().map(|ident| ident.value.clone()),
        _ => None,
    }
    .ok_or_else(|| Error::invalid(format!("expected a name without a dot, found {name}")))
}
