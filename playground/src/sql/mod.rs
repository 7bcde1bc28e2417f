//! From parsed statements to changes of rows and of the schema.
//!
//! The parser accepts the clauses of many dialects. So that none is ever ignored, we take out of a statement
//! the parts that we act on, print what is left, and refuse any word in it that we did not expect.

mod ddl;
mod dml;
mod expr;
mod extension;
mod lookup;
mod types;

use std::fmt::Display;

use datafusion::sql::sqlparser::ast::{ObjectName, Statement};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use tideline_query::Error;

pub use self::ddl::{Ddl, define_table};
#[cfg(test)]
pub use self::dml::decode;
pub use self::dml::{Dml, key_arrays};
pub use self::expr::Evaluator;
pub use self::extension::Extension;
use crate::Result;
use crate::catalog::TableName;

/// Parses one of our own statements.
pub fn parse(sql: &str) -> Result<Statement> {
    Parser::new(&MySqlDialect {})
        .try_with_sql(sql)
        .and_then(|mut text| text.parse_statement())
        .map_err(Error::internal)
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
