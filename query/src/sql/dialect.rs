//! The text of a statement: its tokens, bounded in depth, and its syntax tree.
//!
//! The parser limits nesting, but builds `a OR b OR c ...` in a loop, as a tree as deep as the chain is
//! long. Every later step recurses over that tree, so its depth is bounded first, on the tokens.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, Ident, Query, Select, SelectItem, Statement, Value, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::grammar::Grammar;
use crate::{Error, ErrorKind};

/// The most tokens in one expression or clause, where a parenthesised list counts as its longest item.
const MAX_CHAIN_TOKENS: usize = 4096;
/// The most `SELECT`s, joins and set operations in a statement.
const MAX_QUERY_BLOCKS: usize = 512;

/// The tokens of a statement whose depth is within bounds.
pub(super) struct Text(pub(super) Vec<TokenWithSpan>);

impl Text {
    pub(super) fn new(sql: &str) -> Result<Self, Error> {
        let mut tokens = Tokenizer::new(&MySqlDialect {}, sql)
            .tokenize_with_location()
            .map_err(|error| syntax_error(error.into()))?;
        tokens.retain(|each| !matches!(each.token, Token::Whitespace(_)));
        check_depth(&tokens)?;
        Ok(Self(tokens))
    }

    /// The statement as typed.
    pub(super) fn parse(&self) -> Result<Statement, Error> {
        parse(self.0.clone())
    }

    /// Names each unnamed item of a select list by its text in `sql`, as MySQL does.
    pub(super) fn name_items(&self, sql: &str, statement: &mut Statement) {
        let lines = std::iter::once(0).chain(sql.match_indices('\n').map(|(at, _)| at + 1)).collect();
        let _ = statement.visit(&mut Namer { tokens: &self.0, sql, lines, cursor: (Location::empty(), 0) });
    }
}

/// A view's definition.
pub(crate) fn parse_query(sql: &str) -> Result<Query, Error> {
    match Text::new(sql)?.parse()? {
        Statement::Query(query) => Ok(*query),
        _ => Err(Error::invalid("a view's definition is no query")),
    }
}

/// A generated column's definition.
pub(crate) fn parse_expr(sql: &str) -> Result<Expr, Error> {
    let mut parser = Parser::new(&Grammar).with_tokens_with_locations(Text::new(sql)?.0);
    parser.parse_expr().and_then(|expr| parser.expect_token(&Token::EOF).map(|_| expr)).map_err(syntax_error)
}

fn parse(tokens: Vec<TokenWithSpan>) -> Result<Statement, Error> {
    let mut parser = Parser::new(&Grammar).with_tokens_with_locations(tokens);
    let statement = parser.parse_statement().map_err(syntax_error)?;
    let mut ended = false;
    while parser.consume_token(&Token::SemiColon) {
        ended = true;
    }
    match parser.peek_token() {
        next if next.token == Token::EOF => Ok(statement),
        _ if ended => Err(Error::unsupported("send one statement at a time")),
        next => parser.expected("end of statement", next).map_err(syntax_error),
    }
}

fn syntax_error(error: ParserError) -> Error {
    match error {
        ParserError::TokenizerError(text) | ParserError::ParserError(text) => {
            Error::invalid(format!("syntax error: {text}"))
        }
        ParserError::RecursionLimitExceeded => {
            Error::new(ErrorKind::Exhausted, "the statement nests too deeply")
        }
    }
}

/// The depth so far of one parenthesised list.
#[derive(Default)]
struct Level {
    item_tokens: usize,
    item_nested: usize,
    deepest_item: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.deepest_item.max(self.item_tokens + self.item_nested)
    }
}

fn check_depth(tokens: &[TokenWithSpan]) -> Result<(), Error> {
    use Keyword::{EXCEPT, INTERSECT, JOIN, MINUS, SELECT, STRAIGHT_JOIN, UNION};
    let exceeded = |what: String| Err(Error::new(ErrorKind::Exhausted, format!("the statement has {what}")));
    let (mut level, mut outer, mut blocks) = (Level::default(), Vec::new(), 0);
    for each in tokens {
        match &each.token {
            Token::LParen | Token::LBracket | Token::LBrace => outer.push(std::mem::take(&mut level)),
            Token::RParen | Token::RBracket | Token::RBrace => {
                let nested = level.depth();
                level = outer.pop().unwrap_or_default();
                level.item_nested = level.item_nested.max(nested);
                level.item_tokens += 1;
            }
            Token::Comma => level = Level { deepest_item: level.depth(), ..Level::default() },
            Token::Word(word)
                if matches!(
                    word.keyword,
                    SELECT | JOIN | STRAIGHT_JOIN | UNION | INTERSECT | EXCEPT | MINUS
                ) =>
            {
                blocks += 1;
            }
            _ => level.item_tokens += 1,
        }
        if level.depth() + outer.len() > MAX_CHAIN_TOKENS {
            return exceeded(format!("an expression of more than {MAX_CHAIN_TOKENS} tokens; try an IN list"));
        }
        if blocks > MAX_QUERY_BLOCKS {
            return exceeded(format!("more than {MAX_QUERY_BLOCKS} SELECTs, joins and set operations"));
        }
    }
    Ok(())
}

struct Namer<'a> {
    tokens: &'a [TokenWithSpan],
    sql: &'a str,
    /// Where each line starts.
    lines: Vec<usize>,
    /// The last place looked up, and its offset, so that a long line is walked once.
    cursor: (Location, usize),
}

impl Namer<'_> {
    /// A location counts lines and characters from 1.
    fn offset(&mut self, at: Location) -> Option<usize> {
        let (column, start) = match self.cursor {
            (last, offset) if last.line == at.line && last.column <= at.column => (last.column, offset),
            _ => (1, *self.lines.get((at.line as usize).checked_sub(1)?)?),
        };
        let skipped = self.sql[start..].chars().take(at.column.checked_sub(column)? as usize);
        self.cursor = (at, start + skipped.map(char::len_utf8).sum::<usize>());
        Some(self.cursor.1)
    }

    /// The text of each item, which is found by parsing the list again.
    fn texts(&mut self, select: &Select) -> Option<Vec<String>> {
        use Keyword::{ALL, DISTINCT, FROM};
        let first = self.tokens.partition_point(|each| each.span.start <= select.select_token.0.span.start);
        let mut depth = 0;
        let in_list = |each: &&TokenWithSpan| {
            depth += i32::from(each.token == Token::LParen) - i32::from(each.token == Token::RParen);
            depth > 0 || (depth == 0 && !matches!(&each.token, Token::Word(word) if word.keyword == FROM))
        };
        let list = self.tokens[first..].iter().take_while(in_list).cloned().collect();
        let mut parser = Parser::new(&Grammar).with_tokens_with_locations(list);
        let _ = parser.parse_one_of_keywords(&[ALL, DISTINCT]);
        let text = |_| {
            let start = self.offset(parser.peek_token_ref().span.start)?;
            parser.parse_select_item().ok()?;
            let end = self.offset(self.tokens.get(first + parser.index() - 1)?.span.end)?;
            let _ = parser.consume_token(&Token::Comma);
            self.sql.get(start..end).map(str::to_owned)
        };
        select.projection.iter().map(text).collect()
    }
}

impl VisitorMut for Namer<'_> {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let is_computed = |expr: &Expr| match expr {
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => false,
            Expr::Value(value) => {
                !matches!(value.value, Value::SingleQuotedString(_) | Value::DoubleQuotedString(_))
            }
            _ => true,
        };
        if select.projection.iter().any(|item| matches!(item, SelectItem::UnnamedExpr(it) if is_computed(it)))
        {
            let texts = self.texts(select).unwrap_or_default();
            for (item, text) in select.projection.iter_mut().zip(texts) {
                if let SelectItem::UnnamedExpr(expr) = item
                    && is_computed(expr)
                {
                    let expr = std::mem::replace(expr, Expr::value(Value::Null));
                    *item = SelectItem::ExprWithAlias { expr, alias: Ident::with_quote('`', text) };
                }
            }
        }
        ControlFlow::Continue(())
    }
}
