//! MySQL's syntax for partitions, which the parser lacks. Each function gives `None` for any other text.

use datafusion::sql::sqlparser::ast::{Expr, Ident, ObjectName};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use tideline_codec::schema::{Name, Partition, PartitionInfo, PartitionKind};

use crate::sql::extension::words;
use crate::sql::sql_text;

/// TiDB's limit.
pub const MAX_PARTITIONS: usize = 8192;

/// What follows `PARTITION BY`. Its partitions have no ids yet.
pub struct Scheme(pub PartitionInfo);

pub enum PartitionChange {
    Add(Vec<Partition>),
    /// `ADD PARTITION PARTITIONS n`, or `COALESCE PARTITION n` if negative.
    Rehash(isize),
    Drop(Vec<Ident>),
    Truncate(Vec<Ident>),
    Exchange(Ident, ObjectName),
    Reorganize(Vec<Ident>, Vec<Partition>),
    PartitionBy(Scheme),
    Remove,
}

impl Scheme {
    pub fn parse(parser: &mut Parser) -> Option<Self> {
        let kinds =
            [("RANGE", PartitionKind::RANGE), ("LIST", PartitionKind::LIST), ("HASH", PartitionKind::HASH)];
        let kind = kinds.into_iter().find(|(word, _)| words(parser, word))?.1;
        let mut info = PartitionInfo { kind, enable: true, ..PartitionInfo::default() };
        if words(parser, "COLUMNS") {
            info.columns = list(parser, |parser| Some(Name::new(&parser.parse_identifier().ok()?.value)))?;
        } else {
            info.expr = list(parser, value)?.join(",");
        }
        info.definitions = match kind {
            PartitionKind::HASH if words(parser, "PARTITIONS") => numbered(count(parser)?),
            PartitionKind::HASH => numbered(1),
            _ => list(parser, partition)?,
        };
        Some(Self(info))
    }
}

impl PartitionChange {
    /// Reads what follows `ALTER TABLE t`.
    pub fn parse(parser: &mut Parser) -> Option<Self> {
        let names = |parser: &mut Parser| parser.parse_comma_separated(Parser::parse_identifier).ok();
        Some(if words(parser, "ADD PARTITION PARTITIONS") {
            Self::Rehash(count(parser)?.cast_signed())
        } else if words(parser, "COALESCE PARTITION") {
            Self::Rehash(-count(parser)?.cast_signed())
        } else if words(parser, "ADD PARTITION") {
            Self::Add(list(parser, partition)?)
        } else if words(parser, "DROP PARTITION") {
            Self::Drop(names(parser)?)
        } else if words(parser, "TRUNCATE PARTITION") {
            Self::Truncate(names(parser)?)
        } else if words(parser, "EXCHANGE PARTITION") {
            let name = parser.parse_identifier().ok().filter(|_| words(parser, "WITH TABLE"))?;
            Self::Exchange(name, parser.parse_object_name(false).ok()?)
        } else if words(parser, "REORGANIZE PARTITION") {
            Self::Reorganize(names(parser).filter(|_| words(parser, "INTO"))?, list(parser, partition)?)
        } else if words(parser, "PARTITION BY") {
            Self::PartitionBy(Scheme::parse(parser)?)
        } else {
            words(parser, "REMOVE PARTITIONING").then_some(Self::Remove)?
        })
    }
}

/// `p0`, `p1` and so on.
pub fn numbered(count: usize) -> Vec<Partition> {
    (0..count)
        .map(|number| Partition { name: Name::new(&format!("p{number}")), ..Partition::default() })
        .collect()
}

/// One above the limit stands for any that is.
fn count(parser: &mut Parser) -> Option<usize> {
    Some(parser.parse_literal_uint().ok()?.min(MAX_PARTITIONS as u64 + 1) as usize)
}

fn partition(parser: &mut Parser) -> Option<Partition> {
    words(parser, "PARTITION").then_some(())?;
    let mut partition =
        Partition { name: Name::new(&parser.parse_identifier().ok()?.value), ..Partition::default() };
    if words(parser, "VALUES LESS THAN MAXVALUE") {
        partition.less_than = vec!["MAXVALUE".into()];
    } else if words(parser, "VALUES LESS THAN") {
        partition.less_than = list(parser, value)?;
    } else if words(parser, "VALUES IN") {
        partition.in_values = list(parser, |parser| Some(vec![value(parser)?]))?;
    } else {
        partition.in_values = vec![vec![words(parser, "DEFAULT").then_some("DEFAULT")?.into()]];
    }
    Some(partition)
}

fn value(parser: &mut Parser) -> Option<String> {
    parser.parse_expr().ok().map(sql_text::<Expr>)
}

/// In parentheses, with commas.
fn list<T>(parser: &mut Parser, item: impl Fn(&mut Parser) -> Option<T>) -> Option<Vec<T>> {
    parser.expect_token(&Token::LParen).ok()?;
    let mut items = vec![item(parser)?];
    while parser.consume_token(&Token::Comma) {
        items.push(item(parser)?);
    }
    parser.expect_token(&Token::RParen).ok().map(|_| items)
}
