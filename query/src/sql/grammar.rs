//! `sqlparser`'s MySQL dialect with MySQL's operators.
//!
//! The library gives them PostgreSQL's precedence, and lets `DIV` and `BINARY` take all that follows. So it would
//! read `7 DIV 2 + 1` as 2, and `a = 1 || b = 2` as a concatenation.

use std::any::TypeId;

use datafusion::sql::sqlparser::ast::{BinaryOperator, CastKind, DataType, Expr, Statement, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, MySqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

const OR: u8 = 5;
const XOR: u8 = 7;
const AND: u8 = 10;
const COMPARISON: u8 = 18;
/// `IN`, `BETWEEN` and `LIKE`.
const PREDICATE: u8 = 20;
const SHIFT: u8 = 25;
const PRODUCT: u8 = 40;
const BIT_XOR: u8 = 45;
const PREFIX: u8 = 47;
const JSON_PATH: u8 = 60;

const BASE: MySqlDialect = MySqlDialect {};

#[derive(Debug)]
pub(super) struct Grammar;

/// The operators that we parse ourselves, with how tightly each binds.
fn operator(token: &Token) -> Option<(BinaryOperator, u8)> {
    Some(match token {
        Token::StringConcat => (BinaryOperator::Or, OR),
        Token::Overlap => (BinaryOperator::And, AND),
        Token::ShiftLeft => (BinaryOperator::PGBitwiseShiftLeft, SHIFT),
        Token::ShiftRight => (BinaryOperator::PGBitwiseShiftRight, SHIFT),
        Token::Caret => (BinaryOperator::BitwiseXor, BIT_XOR),
        Token::Arrow => (BinaryOperator::Arrow, JSON_PATH),
        Token::LongArrow => (BinaryOperator::LongArrow, JSON_PATH),
        Token::Word(word) if word.keyword == Keyword::DIV => (BinaryOperator::MyIntegerDivide, PRODUCT),
        Token::Word(word) if word.keyword == Keyword::MOD => (BinaryOperator::Modulo, PRODUCT),
        _ => return None,
    })
}

macro_rules! as_in_base {
    ($($question:ident),+) => {
        $(fn $question(&self) -> bool {
            BASE.$question()
        })+
    };
}

impl Dialect for Grammar {
    fn dialect(&self) -> TypeId {
        BASE.dialect()
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            Precedence::Xor => XOR,
            Precedence::Eq | Precedence::Is => COMPARISON,
            Precedence::Between | Precedence::Like => PREDICATE,
            other => BASE.prec_value(other),
        }
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        operator(&parser.peek_token_ref().token).map(|(_, precedence)| Ok(precedence))
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, _: u8) -> Option<Result<Expr, ParserError>> {
        let (op, precedence) = operator(&parser.peek_token_ref().token)?;
        parser.advance_token();
        Some(parser.parse_subexpr(precedence).map(|right| Expr::BinaryOp {
            left: left.clone().into(),
            op,
            right: right.into(),
        }))
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        let op = match &parser.peek_token_ref().token {
            Token::Minus => Some(UnaryOperator::Minus),
            Token::Tilde => Some(UnaryOperator::BitwiseNot),
            Token::ExclamationMark => Some(UnaryOperator::Not),
            Token::Word(word) if word.keyword == Keyword::BINARY => None,
            _ => return None,
        };
        parser.advance_token();
        Some(parser.parse_subexpr(PREFIX).map(Box::new).map(|expr| match op {
            // It prints as `NOT`, which binds less tightly.
            Some(UnaryOperator::Not) => Expr::Nested(Expr::UnaryOp { op: UnaryOperator::Not, expr }.into()),
            Some(op) => Expr::UnaryOp { op, expr },
            None => Expr::Cast {
                kind: CastKind::Cast,
                expr,
                data_type: DataType::Binary(None),
                array: false,
                format: None,
            },
        }))
    }

    fn supports_group_by_with_modifier(&self) -> bool {
        true
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }

    /// TiDB writes the joins of a view so.
    fn supports_parens_around_table_factor(&self) -> bool {
        true
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        BASE.is_identifier_start(letter)
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        BASE.is_identifier_part(letter)
    }

    fn is_delimited_identifier_start(&self, letter: char) -> bool {
        BASE.is_delimited_identifier_start(letter)
    }

    fn is_table_factor_alias(&self, explicit: bool, keyword: &Keyword, parser: &mut Parser) -> bool {
        BASE.is_table_factor_alias(explicit, keyword, parser)
    }

    fn parse_statement(&self, parser: &mut Parser) -> Option<Result<Statement, ParserError>> {
        BASE.parse_statement(parser)
    }

    as_in_base! {
        require_interval_qualifier, supports_comma_separated_set_assignments, supports_comment_optimizer_hint,
        supports_constraint_keyword_without_name, supports_create_table_select, supports_cross_join_constraint,
        supports_data_type_signed_suffix, supports_insert_set, supports_key_column_option, supports_limit_comma,
        supports_match_against, supports_numeric_prefix, supports_select_modifiers, supports_set_names,
        supports_string_literal_concatenation, supports_table_hints, supports_update_order_by,
        supports_user_host_grantee
    }
}
