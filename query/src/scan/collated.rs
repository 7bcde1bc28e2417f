//! Filters on strings under a collation, as predicates of the scan.
//!
//! Each is a test that the scan runs once for each entry of a pack's dictionary. Where a sort key is only the
//! string without its trailing spaces, a range of bytes goes before the test, so that statistics prune packs.

use std::collections::HashSet;
use std::ops::Bound::{Excluded, Included, Unbounded};

use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, NotExpr};
use tideline_codec::collation::Collation;
use tideline_columnar::scan::{Comparison, Predicate, Value};

use super::filter::{Expr, comparison, literal, position};
use crate::mysql::kernel::Meaning;

/// `None` unless `expr` compares a column's sort key with constants, or is a `LIKE` under a collation.
pub(super) fn predicate(expr: &Expr) -> Option<Predicate> {
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        let ((column, collation), comparison) = (keyed(binary.left())?, comparison(*binary.op())?);
        let key = bytes(binary.right())?;
        let (low, high) = match comparison {
            Comparison::Eq => (Some(&key[..]), Some(&key[..])),
            Comparison::NotEq => (None, None),
            Comparison::Lt | Comparison::LtEq => (None, Some(&key[..])),
            Comparison::Gt | Comparison::GtEq => (Some(&key[..]), None),
        };
        let range = range(column, collation, low, high);
        let test =
            Predicate::test(column, move |text| comparison.holds((*collation.sort_key(text)).cmp(&key)));
        return Some(Predicate::All(range.into_iter().chain([test]).collect()));
    }
    if let Some(list) = expr.downcast_ref::<InListExpr>() {
        let ((column, collation), negated) = (keyed(list.expr())?, list.negated());
        let keys = list.list().iter().map(bytes).collect::<Option<HashSet<_>>>()?;
        let range = range(
            column,
            collation,
            keys.iter().min().map(Vec::as_slice),
            keys.iter().max().map(Vec::as_slice),
        );
        let test = Predicate::test(column, move |text| keys.contains(&*collation.sort_key(text)) != negated);
        return Some(Predicate::All(range.filter(|_| !negated).into_iter().chain([test]).collect()));
    }
    let (expr, negated) = expr.downcast_ref::<NotExpr>().map_or((expr, false), |not| (not.arg(), true));
    let (Meaning::Like(like), [text, _]) = Meaning::of(expr)? else { return None };
    let (column, like) = (position(text).filter(|_| !like.is_binary())?, like.clone());
    Some(Predicate::test(column, move |text| like.matches(text) != negated))
}

fn keyed(expr: &Expr) -> Option<(usize, Collation)> {
    let (Meaning::SortKey(collation), [text]) = Meaning::of(expr)? else { return None };
    Some((position(text)?, *collation))
}

fn bytes(expr: &Expr) -> Option<Vec<u8>> {
    let Value::Bytes(bytes) = Value::at(&literal(expr)?.to_array().ok()?, 0)? else { return None };
    Some(bytes)
}

/// What holds every string whose key is from `low` to `high`.
fn range(column: usize, collation: Collation, low: Option<&[u8]>, high: Option<&[u8]>) -> Option<Predicate> {
    // The key of `a ` is below `a\t` and below `a b`, so the bound ends before the first such byte.
    let above = |key: &[u8]| {
        Value::Bytes(key.iter().copied().take_while(|byte| *byte > b' ').chain([b' ' + 1]).collect())
    };
    (collation.is_bytewise() && low.or(high).is_some()).then(|| Predicate::Range {
        column,
        low: low.map_or(Unbounded, |key| Included(Value::Bytes(key.into()))),
        high: high.map_or(Unbounded, |key| Excluded(above(key))),
    })
}
