//! `NOT` and `OR`, in the forms that scans and joins can use.
//!
//! DataFusion's simplifier is not run, as some of its rules forget NULL: it makes `a NOT IN (1, 2) OR a NOT IN
//! (3, 4)` true. These rules hold for all three truth values.

use datafusion::logical_expr::expr::{Exists, InList};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator, binary_expr, lit};

/// `NOT`, moved as far in as it goes.
pub(super) fn not(condition: Expr) -> Expr {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => not(*left).or(not(*right)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => not(*left).and(not(*right)),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if let Some(opposite) = op.negate() => {
            binary_expr(*left, opposite, *right)
        }
        Expr::Not(inner) => *inner,
        Expr::IsNull(value) => Expr::IsNotNull(value),
        Expr::IsNotNull(value) => Expr::IsNull(value),
        Expr::InList(list) => Expr::InList(InList { negated: !list.negated, ..list }),
        Expr::Like(like) => Expr::Like(Like { negated: !like.negated, ..like }),
        Expr::Exists(exists) => Expr::Exists(Exists { negated: !exists.negated, ..exists }),
        other => super::types::fold(!other),
    }
}

/// `OR`, with what both sides require taken out in front: `a AND b OR a AND c` is `a AND (b OR c)`.
pub(super) fn or(left: Expr, right: Expr) -> Expr {
    let sides = [split_conjunction(&left), split_conjunction(&right)];
    let is_shared = |part: &&Expr| sides.iter().all(|side| side.contains(part)) && !part.is_volatile();
    let Some(shared) = conjunction(sides[0].iter().copied().filter(is_shared).cloned()) else {
        return left.or(right);
    };
    match sides
        .each_ref()
        .map(|side| conjunction(side.iter().copied().filter(|part| !is_shared(part)).cloned()))
    {
        [Some(left), Some(right)] => shared.and(left.or(right)),
        _ => shared,
    }
}

/// Joins conditions with `OR`, as a shallow tree.
pub(super) fn any(mut conditions: Vec<Expr>) -> Expr {
    match conditions.len() {
        0 | 1 => conditions.pop().unwrap_or(lit(false)),
        count => {
            let rest = conditions.split_off(count / 2);
            any(conditions).or(any(rest))
        }
    }
}
