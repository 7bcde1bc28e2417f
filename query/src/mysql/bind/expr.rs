//! Names, constants and operators.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, Operator, lit, out_ref_col};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator as Binary, UnaryOperator as Unary};

use super::{Binder, Block, Named, casts, quoted, too_large};
use crate::Error;
use crate::mysql::convert::to_bool;
use crate::mysql::functions::{self, intervals};
use crate::mysql::text::Text;
use crate::mysql::{Result, Type, Typed, arithmetic, compare, decimal, logic, refuse, text};

/// The most columns and operations in an expression. `NULLIF` and others use an operand twice, so nesting them
/// doubles it each time.
const MAX_OPERATIONS: usize = 1 << 16;
/// The most values in a row such as `(a, b)`, whose comparison is as deep as it is long.
const MAX_ROW_VALUES: usize = 256;

impl Binder<'_> {
    pub(super) fn expr(&mut self, expr: &ast::Expr, block: Block<'_>) -> Result<Typed> {
        use ast::Expr as E;
        let value = match expr {
            E::Nested(inner) => return self.expr(inner, block),
            E::Identifier(name) => return self.name(std::slice::from_ref(name), block),
            E::CompoundIdentifier(names) => return self.name(names, block),
            E::Value(value) => return constant(&value.value),
            E::UnaryOp { op, expr } => return self.unary(*op, expr, block),
            E::BinaryOp { left, op, right } if !is_row(left) => {
                return self.binary(left, op, right, block);
            }
            E::BinaryOp { left, op, right } => self.binary(left, op, right, block)?,
            E::Subquery(query) => self.scalar_subquery(query, block)?,
            E::Case { operand, conditions, else_result, .. } => {
                let operand = operand.as_ref().map(|operand| self.expr(operand, block)).transpose()?;
                let mut branches = Vec::new();
                for branch in conditions {
                    let condition = match (operand.clone(), self.expr(&branch.condition, block)?) {
                        (Some(operand), value) => compare::compare(operand, Operator::Eq, value)?,
                        (None, condition) => condition,
                    };
                    branches.push((condition, self.expr(&branch.result, block)?));
                }
                functions::case(
                    branches,
                    else_result.as_ref().map_or(Ok(Typed::null()), |it| self.expr(it, block))?,
                )?
            }
            E::Collate { expr, collation } => {
                text::collate(self.expr(expr, block)?, &super::parts(collation).join("."))?
            }
            E::Cast { kind: ast::CastKind::Cast, expr, data_type, array: false, format: None }
            | E::Convert { expr, data_type: Some(data_type), charset: None, .. } => {
                casts::cast(self.expr(expr, block)?, data_type)?
            }
            E::Convert { expr, data_type: None, charset: Some(charset), .. } => {
                casts::recode(self.expr(expr, block)?, &super::parts(charset).join("."))?
            }
            E::Prefixed { prefix, value } => casts::introduced(self.expr(value, block)?, &prefix.value[1..])?,
            E::TypedString(typed) => casts::literal(constant(&typed.value.value)?, &typed.data_type)?,
            other => match self.predicate(other, block)? {
                Some((holds, false)) => Typed::bool(holds),
                Some((holds, true)) => Typed::bool(logic::not(holds)),
                None => self.call(other, block)?,
            },
        };
        check_size(&value.expr)?;
        Ok(value)
    }

    /// A test, and whether it is negated. `None` if the expression is no test.
    fn predicate(&mut self, expr: &ast::Expr, block: Block<'_>) -> Result<Option<(Expr, bool)>> {
        use ast::Expr as E;
        let negated =
            matches!(expr, E::IsNotNull(_) | E::IsNotUnknown(_) | E::IsNotTrue(_) | E::IsNotFalse(_));
        Ok(Some(match expr {
            E::IsNull(it) | E::IsNotNull(it) | E::IsUnknown(it) | E::IsNotUnknown(it) => {
                (self.expr(it, block)?.expr.is_null(), negated)
            }
            E::IsTrue(it) | E::IsNotTrue(it) => (self.truth(it, block)?.is_true(), negated),
            E::IsFalse(it) | E::IsNotFalse(it) => (self.truth(it, block)?.is_false(), negated),
            E::Between { expr, negated, low, high } => (
                compare::between(self.expr(expr, block)?, self.expr(low, block)?, self.expr(high, block)?)?
                    .expr,
                *negated,
            ),
            E::InList { expr, list, negated } if is_row(expr) => {
                let row = self.row(expr, block)?;
                let equal = |item| compare_rows(&row, Operator::Eq, &self.row(item, block)?);
                (logic::any(list.iter().map(equal).collect::<Result<_>>()?), *negated)
            }
            E::InList { expr, list, negated } => {
                (compare::in_list(self.expr(expr, block)?, self.exprs(list, block)?)?.expr, *negated)
            }
            E::Like { negated, any: false, expr, pattern, escape_char } => {
                let escape = escape_char.as_ref().map(|it| constant(&it.value)).transpose()?;
                let escape = match escape.as_ref().map(|it| it.constant_text().map(str::as_bytes)) {
                    None => '\\',
                    Some(Some([byte])) if !b"%_".contains(byte) => char::from(*byte),
                    Some(_) => return refuse("an ESCAPE other than one ASCII character that is no wildcard"),
                };
                (
                    text::like(self.expr(expr, block)?, self.expr(pattern, block)?, Some(escape))?.expr,
                    *negated,
                )
            }
            E::RLike { negated, expr, pattern, .. } => {
                (self.apply("regexp_like", [&**expr, pattern], block)?.expr, *negated)
            }
            E::Exists { subquery, negated } => (self.exists_query(subquery, block)?, *negated),
            E::InSubquery { expr, subquery, negated } => {
                (self.any(expr, Operator::Eq, subquery, block)?, *negated)
            }
            E::AnyOp { left, compare_op, right, .. } | E::AllOp { left, compare_op, right } => {
                let is_all = matches!(expr, E::AllOp { .. });
                let operator =
                    comparison(compare_op).and_then(|it| if is_all { it.negate() } else { Some(it) });
                let (Some(operator), E::Subquery(query)) = (operator, &**right) else {
                    return refuse(quoted(expr));
                };
                (self.any(left, operator, query, block)?, is_all)
            }
            _ => return Ok(None),
        }))
    }

    pub(super) fn exprs<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e ast::Expr>,
        block: Block<'_>,
    ) -> Result<Vec<Typed>> {
        exprs.into_iter().map(|expr| self.expr(expr, block)).collect()
    }

    pub(super) fn truth(&mut self, expr: &ast::Expr, block: Block<'_>) -> Result<Expr> {
        Ok(to_bool(self.expr(expr, block)?)?.expr)
    }

    /// The values of `(a, b)`, or the one value of anything else.
    pub(super) fn row(&mut self, expr: &ast::Expr, block: Block<'_>) -> Result<Vec<Typed>> {
        if let ast::Expr::Tuple(values) = expr {
            self.exprs(values, block)
        } else {
            self.exprs([expr], block)
        }
    }

    fn unary(&mut self, operator: Unary, operand: &ast::Expr, block: Block<'_>) -> Result<Typed> {
        let value = self.expr(operand, block)?;
        match operator {
            Unary::Plus => Ok(value),
            Unary::Minus => arithmetic::negate(value),
            Unary::Not | Unary::BangNot => Ok(Typed::bool(logic::not(to_bool(value)?.expr))),
            Unary::BitwiseNot => arithmetic::bits("'~'", value, Typed::int(0), |bits, _| !bits),
            other => refuse(format!("the operator {other}")),
        }
    }

    fn binary(
        &mut self,
        left: &ast::Expr,
        operator: &Binary,
        right: &ast::Expr,
        block: Block<'_>,
    ) -> Result<Typed> {
        if let Some(operator) = comparison(operator) {
            return Ok(Typed::bool(compare_rows(
                &self.row(left, block)?,
                operator,
                &self.row(right, block)?,
            )?));
        }
        match (left, operator, right) {
            (date, Binary::Plus, ast::Expr::Interval(span))
            | (ast::Expr::Interval(span), Binary::Plus, date) => {
                return self.shift(date, span, 1, block);
            }
            (date, Binary::Minus, ast::Expr::Interval(span)) => return self.shift(date, span, -1, block),
            _ => {}
        }
        let (a, b) = (self.expr(left, block)?, self.expr(right, block)?);
        match operator {
            Binary::And => Ok(Typed::bool(to_bool(a)?.expr.and(to_bool(b)?.expr))),
            Binary::Or => Ok(Typed::bool(logic::or(to_bool(a)?.expr, to_bool(b)?.expr))),
            Binary::Xor => Ok(Typed::bool(to_bool(a)?.expr.not_eq(to_bool(b)?.expr))),
            Binary::Plus => arithmetic::combine(a, Operator::Plus, b),
            Binary::Minus => arithmetic::combine(a, Operator::Minus, b),
            Binary::Multiply => arithmetic::combine(a, Operator::Multiply, b),
            Binary::Divide => arithmetic::divide(a, b),
            Binary::MyIntegerDivide => arithmetic::divide_whole(a, b),
            Binary::Modulo => arithmetic::remainder(a, b),
            Binary::BitwiseAnd => arithmetic::bits("'&'", a, b, |a, b| a & b),
            Binary::BitwiseOr => arithmetic::bits("'|'", a, b, |a, b| a | b),
            Binary::BitwiseXor => arithmetic::bits("'^'", a, b, |a, b| a ^ b),
            Binary::PGBitwiseShiftLeft => {
                arithmetic::bits("'<<'", a, b, |a, b| a.unbounded_shl(b.min(64) as u32))
            }
            Binary::PGBitwiseShiftRight => {
                arithmetic::bits("'>>'", a, b, |a, b| a.unbounded_shr(b.min(64) as u32))
            }
            Binary::Arrow => functions::call("json_extract", vec![a, b], &self.environment),
            Binary::LongArrow => {
                let found = functions::call("json_extract", vec![a, b], &self.environment)?;
                functions::call("json_unquote", vec![found], &self.environment)
            }
            other => refuse(format!("the operator {other}")),
        }
    }

    pub(super) fn shift(
        &mut self,
        date: &ast::Expr,
        span: &ast::Interval,
        sign: i128,
        block: Block<'_>,
    ) -> Result<Typed> {
        let (Some(unit), None) = (&span.leading_field, &span.last_field) else { return refuse(quoted(span)) };
        intervals::add(
            self.expr(date, block)?,
            self.expr(&span.value, block)?,
            &unit.to_string().to_lowercase(),
            sign,
        )
    }

    fn name(&mut self, names: &[ast::Ident], block: Block<'_>) -> Result<Typed> {
        let path: Vec<_> = names.iter().map(|name| name.value.as_str()).collect();
        if names[0].quote_style.is_none() && path[0].starts_with('@') {
            return self.variable(&path.join(".").to_lowercase());
        }
        if let Some(value) = block.find(&path)? {
            return Ok(value);
        }
        let mut enclosing = std::iter::successors(block.outer, |block| block.outer).enumerate();
        match enclosing.find_map(|(level, outer)| Some((level, outer.find(&path).transpose()?))) {
            Some((0, value)) => self.as_outer(value?),
            Some(_) => refuse(format!("a subquery that reaches {} two levels out", quoted(path.join(".")))),
            None => Err(Error::invalid(format!("unknown column {}", path.join(".")))),
        }
    }

    /// A value of the enclosing query, as a subquery sees it.
    pub(super) fn as_outer(&self, value: Typed) -> Result<Typed> {
        let outer = value.expr.clone().transform_up(|expr| match expr {
            Expr::Column(column) => Ok(Transformed::yes(out_ref_col(self.types[&column].clone(), column))),
            _ if crate::table::is_subquery(&expr) || matches!(expr, Expr::OuterReferenceColumn(..)) => {
                Ok(refuse("comparing a subquery with another, or with a column two levels out,")?)
            }
            other => Ok(Transformed::no(other)),
        });
        Ok(value.with(outer?.data))
    }

    fn variable(&self, name: &str) -> Result<Typed> {
        let bare = ["@@session.", "@@local.", "@@"].iter().find_map(|prefix| name.strip_prefix(prefix));
        match bare.and_then(|bare| self.environment.settings.variable(bare)) {
            Some(ScalarValue::Utf8(Some(text))) => Ok(Typed::string(text)),
            Some(value) => {
                let ty = Type::new(None, &value.data_type());
                Ok(Typed { data_type: value.data_type(), expr: lit(value), ty: ty.clone() }.widened(ty))
            }
            None => refuse(format!("the variable {name}")),
        }
    }
}

impl Block<'_> {
    fn find(&self, path: &[&str]) -> Result<Option<Typed>> {
        let (name, qualifiers) = path.split_last().expect("a name has a part");
        let item = || if qualifiers.is_empty() { only(self.items, name, &[]) } else { Ok(None) };
        match (only(self.columns, name, qualifiers), self.grouped) {
            (Ok(Some(column)), Some(grouped)) if grouped.iter().any(|it| it.expr == column.expr) => {
                Ok(Some(column))
            }
            (column, Some(_)) => item()?.map_or(column, |item| Ok(Some(item))),
            (Ok(None), None) => item(),
            (Err(error), None) => item()?.map(Some).ok_or(error),
            (column, None) => column,
        }
    }
}

/// The one value of this name, if there is any.
pub(super) fn only(columns: &[Named], name: &str, qualifiers: &[&str]) -> Result<Option<Typed>> {
    let found = columns.iter().filter(|column| column.is_called(name) && column.is_in(qualifiers));
    match &found.map(|column| column.value.clone()).collect::<Result<Vec<_>>>()?[..] {
        [first, rest @ ..] if rest.iter().any(|other| other.expr != first.expr) => {
            Err(Error::invalid(format!("column {name} is ambiguous")))
        }
        found => Ok(found.first().cloned()),
    }
}

fn is_row(expr: &ast::Expr) -> bool {
    matches!(expr, ast::Expr::Tuple(_))
}

fn comparison(operator: &Binary) -> Option<Operator> {
    Some(match operator {
        Binary::Eq => Operator::Eq,
        Binary::NotEq => Operator::NotEq,
        Binary::Lt => Operator::Lt,
        Binary::LtEq => Operator::LtEq,
        Binary::Gt => Operator::Gt,
        Binary::GtEq => Operator::GtEq,
        Binary::Spaceship => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

pub(super) fn check_widths(left: usize, right: usize) -> Result<()> {
    if left > MAX_ROW_VALUES {
        return Err(too_large(format!("a row of more than {MAX_ROW_VALUES} values")));
    }
    if left == right {
        Ok(())
    } else {
        Err(Error::invalid(format!("{left} values are compared with {right}")))
    }
}

fn compare_rows(left: &[Typed], operator: Operator, right: &[Typed]) -> Result<Expr> {
    check_widths(left.len(), right.len())?;
    compare::compare_rows(left.len(), operator, &mut |at, operator| {
        Ok(compare::compare(left[at].clone(), operator, right[at].clone())?.expr)
    })
}

fn check_size(expr: &Expr) -> Result<()> {
    let mut operations = 0;
    expr.apply(|expr| {
        operations += usize::from(expr.as_literal().is_none());
        Ok(TreeNodeRecursion::Continue)
    })?;
    if operations > MAX_OPERATIONS {
        Err(too_large(format!("an expression of over {MAX_OPERATIONS} operations")))
    } else {
        Ok(())
    }
}

pub(super) fn constant(value: &ast::Value) -> Result<Typed> {
    Ok(match value {
        ast::Value::Null => Typed::null(),
        ast::Value::Boolean(truth) => Typed::bool(lit(*truth)),
        ast::Value::SingleQuotedString(text) | ast::Value::DoubleQuotedString(text) => Typed::string(text),
        ast::Value::Number(digits, false) => number(digits)?,
        ast::Value::HexStringLiteral(digits) => {
            let bytes = hex::decode(["0".repeat(digits.len() % 2).as_str(), digits].concat())
                .map_err(Error::invalid)?;
            Typed { ty: Type::Text(Text { is_hex: true, ..Text::LITERAL.binary() }), ..Typed::bytes(bytes) }
        }
        ast::Value::Placeholder(_) => {
            return Err(Error::unsupported("parameters are not supported; put the values in the text"));
        }
        other => return refuse(quoted(other)),
    })
}

fn number(text: &str) -> Result<Typed> {
    if let Ok(signed) = text.parse() {
        return Ok(Typed::int(signed));
    }
    if let Ok(unsigned) = text.parse::<u64>() {
        return Ok(Typed::new(lit(unsigned), Type::UNSIGNED));
    }
    match (text.contains(['e', 'E']), text.parse::<f64>()) {
        (true, Ok(real)) if real.is_finite() => Ok(Typed::new(lit(real), Type::Double)),
        (false, Ok(_)) if let Some((value, digits)) = decimal::literal(text) => {
            Ok(Typed::new(lit(value), Type::Decimal(digits)))
        }
        _ => refuse(format!("the number {}", quoted(text))),
    }
}
