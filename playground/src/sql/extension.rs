//! The statements of MySQL's and TiDB's that the parser rejects.

use datafusion::sql::sqlparser::ast::{Expr, ObjectName, Statement};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use tideline_codec::schema::{ColumnInfo, FieldType, HandleKind, TableInfo, TypeCode};

use super::ddl::{PartitionChange, Scheme};
use super::rows::{handle_kind, handles, record_key};
use super::{Context, Ddl};
use crate::Result;
use crate::txn::Mode;

pub enum Extension {
    /// `BEGIN OPTIMISTIC` or `BEGIN PESSIMISTIC`.
    Begin(Mode),
    /// `SPLIT TABLE t BY (1), (2)`, with a value for each column of the handle.
    Split { table: ObjectName, rows: Vec<Vec<Expr>> },
    /// One that recovers something, has partitions or a column's `CHARSET`, or marks a key `CLUSTERED`, which every key here is.
    Ddl(Ddl),
}

impl Extension {
    pub fn parse(sql: &str) -> Option<Self> {
        let mut tokens = Vec::new();
        for token in Tokenizer::new(&MySqlDialect {}, sql).tokenize().ok()? {
            let is_name = matches!(tokens.last(), Some(Token::Comma | Token::LParen));
            match &token {
                Token::Whitespace(_) => {}
                Token::Word(word) if word.keyword == Keyword::CLUSTERED && !is_name => {}
                Token::Word(word) if word.keyword == Keyword::CHARSET && !is_name => {
                    tokens.extend(["CHARACTER", "SET"].map(Token::make_keyword));
                }
                _ => tokens.push(token),
            }
        }
        let parser = &mut Parser::new(&MySqlDialect {}).with_tokens(tokens);
        let name = |parser: &mut Parser| parser.parse_object_name(false).ok();
        let new_name =
            |parser: &mut Parser| if words(parser, "TO") { name(parser).map(Some) } else { Some(None) };
        let extension = if words(parser, "BEGIN OPTIMISTIC") {
            Self::Begin(Mode::Optimistic)
        } else if words(parser, "BEGIN PESSIMISTIC") {
            Self::Begin(Mode::Pessimistic)
        } else if words(parser, "SPLIT TABLE") {
            let table = name(parser).filter(|_| words(parser, "BY"))?;
            let rows = parser.parse_values(false, false).ok()?.rows;
            Self::Split { table, rows: rows.into_iter().map(|row| row.content).collect() }
        } else if words(parser, "RECOVER TABLE") {
            Self::Ddl(Ddl::RecoverTable(name(parser)?, None))
        } else if words(parser, "FLASHBACK TABLE") {
            Self::Ddl(Ddl::RecoverTable(name(parser)?, new_name(parser)?))
        } else if words(parser, "FLASHBACK DATABASE") || words(parser, "FLASHBACK SCHEMA") {
            Self::Ddl(Ddl::RecoverDatabase(name(parser)?, new_name(parser)?))
        } else if words(parser, "ALTER TABLE") {
            Self::Ddl(Ddl::AlterPartitions(name(parser)?, PartitionChange::parse(parser)?))
        } else {
            let Statement::CreateTable(create) = parser.parse_statement().ok()? else { return None };
            let scheme = if words(parser, "PARTITION BY") { Some(Scheme::parse(parser)?) } else { None };
            Self::Ddl(Ddl::create_table(create, scheme))
        };
        while parser.consume_token(&Token::SemiColon) {}
        (parser.peek_token().token == Token::EOF).then_some(extension)
    }
}

/// Takes these words if all of them come next, whether or not the parser knows them as keywords.
pub fn words(parser: &mut Parser, expected: &str) -> bool {
    let is_next = |(ahead, expected): (usize, &str)| {
        matches!(&parser.peek_nth_token_ref(ahead).token,
            Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected))
    };
    let found = expected.split(' ').enumerate().all(is_next);
    expected.split(' ').filter(|_| found).for_each(|_| parser.advance_token());
    found
}

impl Context<'_> {
    /// Starts a region at each of the handles in `rows`, in each partition, and returns how many those are.
    pub async fn split(&self, name: &ObjectName, rows: Vec<Vec<Expr>>) -> Result<u64> {
        let table = self.table(name).await?;
        let row_id = ColumnInfo::new(1, "_tidb_rowid", FieldType::new(TypeCode::BIGINT));
        let by_row_id = TableInfo::new(table.info.id, "", vec![row_id], &[0]);
        let keyed = if handle_kind(&table.info)? == HandleKind::Hidden { &by_row_id } else { &table.info };
        let handles = handles(keyed, &self.evaluator.columns(handle_kind(keyed)?.columns(), &rows)?)?;
        let ids = table.info.physical_ids();
        for id in &ids {
            for handle in &handles {
                self.catalog.cluster.split(&record_key(*id, handle)).await?;
            }
        }
        Ok((ids.len() * handles.len()) as u64)
    }
}
