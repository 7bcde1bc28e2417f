//! MySQL's syntax, bounded in depth, and what must change in it before DataFusion plans it.
//!
//! The parser limits nesting, but builds `a OR b OR c ...` in a loop, as a tree as deep as the chain is
//! long. Every later step recurses over that tree, so its depth is bounded first, on the tokens.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, Statement, TableFactor, Value, ValueWithSpan, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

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

    /// Adapts `parsed`, the result of [`Self::parse`], to DataFusion.
    pub(super) fn for_planner(&self, mut parsed: Statement) -> Result<Statement, Error> {
        // DataFusion folds the case only of unquoted ASCII names, and the parser has no visitor for names.
        let needs_folding = |each: &TokenWithSpan| {
            matches!(&each.token, Token::Word(word)
                if word.value.chars().any(|c| c.is_uppercase() && (word.quote_style.is_some() || !c.is_ascii())))
        };
        if self.0.iter().any(needs_folding) {
            let mut tokens = self.0.clone();
            for each in &mut tokens {
                if let Token::Word(word) = &mut each.token {
                    word.value = word.value.to_lowercase();
                }
            }
            parsed = parse(tokens)?;
        }
        match parsed.visit(&mut Adapter) {
            ControlFlow::Continue(()) => Ok(parsed),
            ControlFlow::Break(error) => Err(error),
        }
    }

    /// The names that follow `AS`, as typed.
    pub(super) fn aliases(&self) -> Vec<String> {
        let alias = |pair: &[TokenWithSpan]| match (&pair[0].token, &pair[1].token) {
            (Token::Word(first), Token::Word(name)) if first.keyword == Keyword::AS => {
                Some(name.value.clone())
            }
            _ => None,
        };
        self.0.windows(2).filter_map(alias).collect()
    }
}

fn parse(tokens: Vec<TokenWithSpan>) -> Result<Statement, Error> {
    let mut parser = Parser::new(&MySqlDialect {}).with_tokens_with_locations(tokens);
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

/// Removes what DataFusion rejects needlessly, and refuses what it would silently ignore.
struct Adapter;

impl VisitorMut for Adapter {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if let Expr::Interval(interval) = expr {
            // The 3 of `INTERVAL '90' DAY (3)` only says how many digits the number may have.
            interval.leading_precision = None;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        match factor {
            TableFactor::Table { partitions, version, sample, .. }
                if !partitions.is_empty() || version.is_some() || sample.is_some() =>
            {
                ControlFlow::Break(Error::unsupported("PARTITION, AS OF and TABLESAMPLE are not supported"))
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_value(&mut self, value: &mut ValueWithSpan) -> ControlFlow<Error> {
        match value.value {
            Value::Placeholder(_) => ControlFlow::Break(Error::unsupported(
                "parameters are not supported; put the values in the text",
            )),
            _ => ControlFlow::Continue(()),
        }
    }
}
