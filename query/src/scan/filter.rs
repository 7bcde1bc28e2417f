//! From DataFusion's filters to `columnar`'s predicates.
//!
//! A query's own filter is taken exactly or not at all. A dynamic filter, which a top-k or a join tightens
//! while the scan runs, only saves work, so whatever part of it can be understood is used.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    Literal,
};
use tideline_columnar::scan::{Comparison, Pattern, Predicate, Value};

use super::collated;

pub(super) type Expr = Arc<dyn PhysicalExpr>;

const ALWAYS: Predicate = Predicate::All(Vec::new());
const NEVER: Predicate = Predicate::Any(Vec::new());

/// A condition on a scan's columns.
#[derive(Debug)]
pub(crate) struct Filter {
    pub(crate) expr: Expr,
    /// The predicate that passes the same rows, if there is one.
    pub(crate) exact: Option<Predicate>,
}

impl Filter {
    pub(crate) fn new(expr: Expr, schema: &Schema) -> Self {
        Self { exact: exact(&expr, schema), expr }
    }
}

fn exact(expr: &Expr, schema: &Schema) -> Option<Predicate> {
    match connective(expr) {
        Some((join, parts)) => {
            Some(join(parts.into_iter().map(|part| exact(part, schema)).collect::<Option<_>>()?))
        }
        None => leaf(expr, schema),
    }
}

/// A predicate that passes every row that `expr` now does, and perhaps more.
pub(super) fn loose(expr: &Expr, schema: &Schema) -> Predicate {
    if let Some(dynamic) = expr.downcast_ref::<DynamicFilterPhysicalExpr>() {
        return dynamic.current().map_or(ALWAYS, |current| loose(&current, schema));
    }
    if let Some((join, parts)) = connective(expr) {
        return join(parts.into_iter().map(|part| loose(part, schema)).collect());
    }
    if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        // A partitioned join has a branch for each partition.
        let branches = case.when_then_expr().iter().map(|(_, then)| then).chain(case.else_expr());
        return Predicate::Any(branches.map(|branch| loose(branch, schema)).collect());
    }
    leaf(expr, schema).unwrap_or(ALWAYS)
}

type Join = fn(Vec<Predicate>) -> Predicate;

fn connective(expr: &Expr) -> Option<(Join, [&Expr; 2])> {
    let binary = expr.downcast_ref::<BinaryExpr>()?;
    let join = match binary.op() {
        Operator::And => Predicate::All,
        Operator::Or => Predicate::Any,
        _ => return None,
    };
    Some((join, [binary.left(), binary.right()]))
}

fn leaf(expr: &Expr, schema: &Schema) -> Option<Predicate> {
    if let Some(collated) = collated::predicate(expr) {
        return Some(collated);
    }
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        return compare(binary.left(), *binary.op(), binary.right(), schema)
            .or_else(|| compare(binary.right(), binary.op().swap()?, binary.left(), schema));
    }
    if let Some(list) = expr.downcast_ref::<InListExpr>() {
        let column = position(list.expr())?;
        let values = list.list().iter().map(|item| value(literal(item)?, schema.field(column).data_type()));
        return Some(Predicate::In {
            column,
            values: values.collect::<Option<_>>()?,
            negated: list.negated(),
        });
    }
    if let Some(like) = expr.downcast_ref::<LikeExpr>() {
        let (column, pattern) = (position(like.expr())?, literal(like.pattern())?.try_as_str()??);
        let suits = !like.case_insensitive() && *schema.field(column).data_type() == DataType::Utf8View;
        return suits.then(|| Predicate::Like {
            column,
            pattern: Pattern::new(pattern).into(),
            negated: like.negated(),
        });
    }
    if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
        return Some(Predicate::IsNull { column: position(test.arg())?, negated: false });
    }
    if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
        return Some(Predicate::IsNull { column: position(test.arg())?, negated: true });
    }
    match literal(expr)? {
        ScalarValue::Boolean(Some(true)) => Some(ALWAYS),
        ScalarValue::Boolean(_) => Some(NEVER),
        _ => None,
    }
}

pub(super) fn comparison(operator: Operator) -> Option<Comparison> {
    Some(match operator {
        Operator::Eq => Comparison::Eq,
        Operator::NotEq => Comparison::NotEq,
        Operator::Lt => Comparison::Lt,
        Operator::LtEq => Comparison::LtEq,
        Operator::Gt => Comparison::Gt,
        Operator::GtEq => Comparison::GtEq,
        _ => return None,
    })
}

fn compare(left: &Expr, operator: Operator, right: &Expr, schema: &Schema) -> Option<Predicate> {
    let (left, comparison) = (position(left)?, comparison(operator)?);
    let data_type = schema.field(left).data_type();
    if let Some(right) = position(right) {
        return (schema.field(right).data_type() == data_type && !data_type.is_nested())
            .then_some(Predicate::Columns { left, comparison, right });
    }
    match literal(right)? {
        null if null.is_null() => Some(NEVER),
        scalar => Some(Predicate::compare(left, comparison, value(scalar, data_type)?)),
    }
}

pub(super) fn position(expr: &Expr) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

pub(super) fn literal(expr: &Expr) -> Option<&ScalarValue> {
    expr.downcast_ref::<Literal>().map(Literal::value)
}

/// A literal of exactly the column's type, and so in its unit and scale.
fn value(scalar: &ScalarValue, column: &DataType) -> Option<Value> {
    if scalar.data_type() != *column {
        return None;
    }
    Value::at(&scalar.to_array().ok()?, 0)
}
