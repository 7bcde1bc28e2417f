//! The statements of TiDB's own that the MySQL parser rejects.

use datafusion::sql::sqlparser::ast::{Expr, ObjectName, Statement};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use tideline_codec::schema::{ColumnInfo, FieldType, HandleKind, TableInfo, TypeCode};

use super::dml::{handle_kind, record_keys};
use super::table_name;
use crate::txn::Mode;
use crate::{Playground, Result};

pub enum Extension {
    /// `BEGIN OPTIMISTIC` or `BEGIN PESSIMISTIC`.
    Begin(Mode),
    /// `SPLIT TABLE t BY (1), (2)`, with a value for each column of the handle.
    Split { table: ObjectName, rows: Vec<Vec<Expr>> },
    /// `CREATE TABLE` with its key marked `CLUSTERED`, which every key here is. The word is left out.
    Clustered(Box<Statement>),
}

impl Extension {
    pub fn parse(sql: &str) -> Option<Self> {
        let mut parser = Parser::new(&MySqlDialect {}).try_with_sql(sql).ok()?;
        let [first, second] = [(); 2].map(|()| parser.next_token().to_string().to_uppercase());
        let extension = match (first.as_str(), second.as_str()) {
            ("BEGIN", "OPTIMISTIC") => Self::Begin(Mode::Optimistic),
            ("BEGIN", "PESSIMISTIC") => Self::Begin(Mode::Pessimistic),
            ("SPLIT", "TABLE") => {
                let table = parser.parse_object_name(false).ok()?;
                parser.expect_keyword(Keyword::BY).ok()?;
                let rows = parser.parse_values(false, false).ok()?.rows;
                Self::Split { table, rows: rows.into_iter().map(|row| row.content).collect() }
            }
            ("CREATE", "TABLE") => {
                let mut tokens = Tokenizer::new(&MySqlDialect {}, sql).tokenize().ok()?;
                let is_marker =
                    |token: &Token| matches!(token, Token::Word(word) if word.keyword == Keyword::CLUSTERED);
                tokens.remove(tokens.iter().rposition(is_marker)?);
                parser = Parser::new(&MySqlDialect {}).with_tokens(tokens);
                Self::Clustered(Box::new(parser.parse_statement().ok()?))
            }
            _ => return None,
        };
        while parser.consume_token(&Token::SemiColon) {}
        (parser.peek_token().token == Token::EOF).then_some(extension)
    }
}

impl Playground {
    /// Starts a region at each of the handles in `rows`, and returns how many those are.
    pub(crate) async fn split(&self, database: &str, name: &ObjectName, rows: Vec<Vec<Expr>>) -> Result<u64> {
        let table = self.catalog.table(&table_name(name, database)?).await?;
        let row_id = ColumnInfo::new(1, "_tidb_rowid", FieldType::new(TypeCode::BIGINT));
        let by_row_id = TableInfo::new(table.info.id, "", vec![row_id], &[0]);
        let keyed = if handle_kind(&table.info)? == HandleKind::Hidden { &by_row_id } else { &table.info };
        let arrays = self.evaluator.columns(handle_kind(keyed)?.columns(), &rows)?;
        for raw_key in record_keys(keyed, &arrays)? {
            self.cluster.split(&raw_key).await?;
        }
        Ok(rows.len() as u64)
    }
}
