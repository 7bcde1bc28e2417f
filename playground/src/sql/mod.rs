//! From parsed statements to changes of rows and of the schema.
//!
//! The parser accepts the clauses of many dialects. So that none is ever ignored, we take out of a statement
//! the parts that we act on, print what is left, and refuse any word in it that we did not expect.

mod collate;
mod ddl;
mod dml;
mod expr;
mod extension;
mod lookup;
mod rows;
mod types;
mod values;

use std::fmt::Display;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use datafusion::sql::sqlparser::ast::{
    Expr, ObjectName, Statement, Value, ValueWithSpan, VisitMut, visit_expressions_mut,
};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use tideline_codec::row::RowFormat;
use tideline_query::Error;

pub use self::ddl::{Ddl, define_table};
pub use self::dml::Dml;
pub use self::expr::Evaluator;
pub use self::extension::Extension;
pub use self::rows::{Duty, key_arrays};
#[cfg(test)]
pub use self::rows::{record_range, without_prefix};
use crate::Result;
use crate::catalog::{Catalog, Table, TableName};

/// What a statement takes from its session.
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    pub evaluator: Evaluator,
    pub database: &'a str,
    pub format: RowFormat,
    /// How long DDL stays in each intermediate state.
    pub ddl_pause: Duration,
}

impl Context<'_> {
    /// Refuses a view.
    async fn table(&self, name: &ObjectName) -> Result<Arc<Table>> {
        let table = self.catalog.table(&table_name(name, self.database)?).await?;
        table.info.has_rows().then_some(table).ok_or_else(|| Error::invalid(format!("{name} is a view")))
    }
}

/// Parses one statement.
pub fn parse(sql: &str) -> Result<Statement> {
    parse_all(sql, |parser| parser.parse_statement())
}

fn parse_expr(sql: &str) -> Result<Expr> {
    parse_all(sql, |parser| parser.parse_expr())
}

fn parse_all<T>(sql: &str, parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
    let whole =
        |mut parser| parse(&mut parser).and_then(|parsed| parser.expect_token(&Token::EOF).map(|_| parsed));
    Parser::new(&MySqlDialect {}).try_with_sql(sql).and_then(whole).map_err(Error::invalid)
}

/// Text that parses to `node` again. The parser undoes the escapes in a string, and does not print them.
fn sql_text<T: VisitMut + Display>(mut node: T) -> String {
    let _: ControlFlow<()> = visit_expressions_mut(&mut node, |expr| {
        if let Expr::Value(ValueWithSpan { value, .. }) = expr
            && let Value::SingleQuotedString(text) | Value::DoubleQuotedString(text) = value
        {
            *value = Value::Placeholder(format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''")));
        }
        ControlFlow::Continue(())
    });
    node.to_string()
}

/// Refuses the words of `rest` that are not among the `expected` ones.
pub fn refuse_rest(rest: impl Display, expected: &str) -> Result<()> {
    let rest = rest.to_string();
    let is_new = |word: &&str| !expected.split_whitespace().any(|known| known.eq_ignore_ascii_case(word));
    match rest.split_whitespace().filter(is_new).collect::<Vec<_>>() {
        unexpected if unexpected.is_empty() => Ok(()),
        unexpected => Err(unsupported(unexpected.join(" "))),
    }
}

fn unsupported(what: impl Display) -> Error {
    Error::unsupported(format!("the playground does not support {what}"))
}

fn name_parts(name: &ObjectName) -> Vec<&str> {
    name.0.iter().map(|part| part.as_ident().map_or("", |ident| &ident.value)).collect()
}

fn table_name(name: &ObjectName, database: &str) -> Result<TableName> {
    match name_parts(name)[..] {
        [table] => Ok(TableName { database: database.into(), table: table.into() }),
        [database, table] => Ok(TableName { database: database.into(), table: table.into() }),
        _ => Err(Error::invalid(format!("{name} is not the name of a table"))),
    }
}
