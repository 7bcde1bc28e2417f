//! Comparison: the operands' types choose a [`Domain`], and each operand becomes its *key* in that domain.
//!
//! Keys have one Arrow type and compare as Arrow compares, so DataFusion's own filters, joins, groups and sorts
//! work on them. A column stays its own key wherever a constant can take the column's type instead.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, binary_expr, lit};

use super::convert::{self, to_double};
use super::decimal::{self, Digits};
use super::text::{self, Text};
use super::types::fold;
use super::{Result, Type, Typed, json, logic, refuse};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Domain {
    Exact,
    Real,
    Text,
    Moment,
    Span,
    Json,
}

/// `None` if NULL suits any.
fn domain(left: &Typed, right: &Typed) -> Result<Option<Domain>> {
    let one_way = |a: &Typed, b: &Typed| {
        let (is_constant, is_text) = (b.constant().is_some(), matches!(b.ty, Type::Text(_)));
        Some(match &a.ty {
            Type::Json if b.ty.is_number() || b.ty.text().is_some() || matches!(b.ty, Type::Json) => {
                Domain::Json
            }
            // TiDB takes a constant of two digits for a year, but not everywhere.
            Type::Year if is_constant && !matches!(b.constant_int(), Some(0 | 100..)) => return None,
            Type::Date | Type::DateTime(_) if b.ty.has_date() || is_text => Domain::Moment,
            Type::Date | Type::DateTime(_) if matches!(b.constant_int(), Some(10_000_101..=99_991_231)) => {
                Domain::Moment
            }
            Type::DateTime(_) if b.constant_int().is_some_and(|number| number > 10_000_101_000_000) => {
                Domain::Moment
            }
            Type::Time(_) if matches!(b.ty, Type::Time(_)) => Domain::Span,
            Type::Time(_) if is_text && is_constant && matches!(a.expr, Expr::Column(_)) => Domain::Span,
            Type::Text(_) | Type::Enum(..) if b.ty.text().is_some() => Domain::Text,
            Type::Enum(..) if b.ty.digits().is_some() => Domain::Exact,
            Type::Text(_) | Type::Enum(..) if b.ty.is_number() && !matches!(b.ty, Type::Year | Type::Bit) => {
                Domain::Real
            }
            Type::Year if b.ty.digits().is_some() => Domain::Exact,
            _ if matches!(b.ty, Type::Year) => return None,
            ty if ty.digits().is_some() && b.ty.digits().is_some() => Domain::Exact,
            ty if ty.is_number() && b.ty.is_number() => Domain::Real,
            _ => return None,
        })
    };
    if matches!(left.ty, Type::Null) || matches!(right.ty, Type::Null) {
        return Ok(None);
    }
    match one_way(left, right).or_else(|| one_way(right, left)) {
        None => refuse(format!("comparing {} with {}", left.ty, right.ty)),
        domain => Ok(domain),
    }
}

/// Beside an exact number that varies, a constant string is exact too, and so is a whole double beside an integer.
fn refine(constant: Typed, other: &Typed) -> Typed {
    let constant =
        if other.ty.is_number() { convert::unhex(constant.clone()).unwrap_or(constant) } else { constant };
    let text = match constant.constant() {
        _ if other.constant().is_some() || !matches!(other.ty, Type::Int { .. } | Type::Decimal(_)) => None,
        Some(ScalarValue::Float64(Some(number))) if other.ty.is_integer() => Some(number.to_string()),
        _ if matches!(constant.ty, Type::Text(_)) => constant.constant_text().map(str::to_owned),
        _ => None,
    };
    let number = text.as_deref().map(decimal::numeric_prefix).filter(|number| !number.contains(['e', 'E']));
    match number.and_then(decimal::literal) {
        Some((value, digits)) => Typed::new(lit(value), Type::Decimal(digits)),
        None => constant,
    }
}

/// A constant in another Arrow type, if it has that very value there.
fn retyped(constant: &Typed, data_type: &DataType) -> Option<Expr> {
    let value = constant.constant()?;
    let converted = value.cast_to(data_type).ok()?;
    (value.is_null() || converted.cast_to(&value.data_type()).ok()? == *value).then(|| lit(converted))
}

/// The operands as they are, if those that vary have one Arrow type and the constants can take it.
fn unconverted(values: &[Typed]) -> Option<Vec<Expr>> {
    let varying = values.iter().find(|value| value.constant().is_none())?;
    let key = |value: &Typed| match value.constant() {
        Some(_) if varying.data_type != DataType::Boolean => retyped(value, &varying.data_type),
        _ => (value.data_type == varying.data_type).then(|| value.expr.clone()),
    };
    values.iter().map(key).collect()
}

fn keys_in(domain: Domain, values: Vec<Typed>, is_ordered: bool) -> Result<Vec<Expr>> {
    let text = if domain == Domain::Text { Text::common(&values)? } else { Text::LITERAL };
    let convert = |value: Typed| match (domain, &value.ty) {
        (Domain::Exact, _) => Ok(convert::enum_number(value)),
        (Domain::Real, Type::Float) | (Domain::Moment, Type::Date) => Ok(value),
        (Domain::Real, _) => to_double(value),
        (Domain::Text, _) => text::sort_key(value, &text),
        (Domain::Moment, _) => convert::to_datetime(value),
        (Domain::Span, _) => convert::to_time(value),
        (Domain::Json, _) => json::sort_key(value, is_ordered),
    };
    let values = values.into_iter().map(convert).collect::<Result<Vec<_>>>()?;
    if let Some(keys) = unconverted(&values) {
        return Ok(keys);
    }
    let values = match domain {
        Domain::Text | Domain::Json => values,
        Domain::Exact => {
            let digits = values.iter().filter_map(|value| value.ty.digits());
            let (whole, scale) = digits.fold((0, 0), |(w, s), it: Digits| (it.whole.max(w), it.scale.max(s)));
            if Digits::new(whole, scale).whole < whole {
                return refuse(format!("comparing decimals over {} digits", whole + scale));
            }
            convert::unify(values.into_iter().map(as_exact).collect::<Result<_>>()?)?
        }
        _ => convert::unify(values)?,
    };
    Ok(values.into_iter().map(|value| value.expr).collect())
}

fn as_exact(value: Typed) -> Result<Typed> {
    if matches!(value.ty, Type::Null) { Ok(value) } else { convert::to_number(value) }
}

/// The keys by which two values compare.
pub(super) fn keys(left: Typed, right: Typed, is_ordered: bool) -> Result<[Expr; 2]> {
    let right = refine(right, &left);
    let left = refine(left, &right);
    let keys = match domain(&left, &right)? {
        Some(domain) => keys_in(domain, vec![left, right], is_ordered)?,
        None => {
            let data_type = if matches!(left.ty, Type::Null) { &right } else { &left }.data_type.clone();
            let data_type = if data_type.is_null() { DataType::Boolean } else { data_type };
            vec![left.held_as(&data_type), right.held_as(&data_type)]
        }
    };
    Ok(keys.try_into().expect("each of two values has a key"))
}

/// `=`, `<>`, `<`, `<=`, `>`, `>=`, or `<=>` as [`Operator::IsNotDistinctFrom`].
pub(super) fn compare(left: Typed, operator: Operator, right: Typed) -> Result<Typed> {
    let [left, right] = keys(left, right, is_ordering(operator))?;
    Ok(Typed::bool(of_keys(left, operator, right)))
}

/// A constant goes on the right, where filters look for it.
fn of_keys(left: Expr, operator: Operator, right: Expr) -> Expr {
    let is_null = |key: &Expr| key.as_literal().is_some_and(ScalarValue::is_null);
    fold(match operator.swap() {
        _ if operator != Operator::IsNotDistinctFrom && (is_null(&left) || is_null(&right)) => {
            lit(ScalarValue::Boolean(None))
        }
        Some(swapped) if left.as_literal().is_some() => binary_expr(right, swapped, left),
        _ => binary_expr(left, operator, right),
    })
}

pub(super) fn is_ordering(operator: Operator) -> bool {
    matches!(operator, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq)
}

/// Compares rows such as `(a, b) < (1, 2)`, whose columns `each` compares by their position.
pub(super) fn compare_rows(
    width: usize,
    operator: Operator,
    each: &mut dyn FnMut(usize, Operator) -> Result<Expr>,
) -> Result<Expr> {
    let mut result = each(width - 1, operator)?;
    for at in (0..width - 1).rev() {
        result = match operator {
            Operator::NotEq => each(at, operator)?.or(result),
            Operator::Lt | Operator::LtEq => each(at, Operator::Lt)?.or(each(at, Operator::Eq)?.and(result)),
            Operator::Gt | Operator::GtEq => each(at, Operator::Gt)?.or(each(at, Operator::Eq)?.and(result)),
            _ => each(at, operator)?.and(result),
        };
    }
    Ok(result)
}

/// The one domain in which `value` compares with each of `others`, if there is one.
fn shared_domain(value: &Typed, others: &[Typed]) -> Result<Option<Domain>> {
    let domains = others.iter().map(|other| domain(value, other)).collect::<Result<Vec<_>>>()?;
    let mut domains = domains.into_iter().flatten();
    Ok(domains.next().filter(|first| domains.all(|other| other == *first)))
}

pub(super) fn in_list(value: Typed, list: Vec<Typed>) -> Result<Typed> {
    // A NULL is kept apart, so that a scan can take the rest.
    let is_null = |item: &Typed| item.constant().is_some_and(ScalarValue::is_null);
    let mut conditions = Vec::from_iter(list.iter().any(is_null).then(|| lit(ScalarValue::Boolean(None))));
    let list: Vec<_> =
        list.into_iter().filter(|item| !is_null(item)).map(|item| refine(item, &value)).collect();
    match shared_domain(&value, &list)? {
        Some(domain) => {
            let mut keys = keys_in(domain, [value].into_iter().chain(list).collect(), false)?;
            let key = keys.remove(0);
            // DataFusion's hash set tells 0.0 from -0.0.
            let is_listed =
                |key: &Expr| domain != Domain::Real && key.as_literal().is_some_and(|it| !it.is_null());
            let (listed, rest): (Vec<_>, Vec<_>) = keys.into_iter().partition(is_listed);
            conditions.extend(rest.into_iter().map(|other| of_keys(key.clone(), Operator::Eq, other)));
            conditions.extend((!listed.is_empty()).then(|| key.in_list(listed, false)));
        }
        None => {
            for item in list {
                conditions.push(compare(value.clone(), Operator::Eq, item)?.expr);
            }
        }
    }
    Ok(Typed::bool(logic::any(conditions)))
}

/// All three are compared in one domain.
pub(super) fn between(value: Typed, low: Typed, high: Typed) -> Result<Typed> {
    let bounds = [refine(low, &value), refine(high, &value)];
    let has_null = bounds.iter().chain([&value]).any(|it| matches!(it.ty, Type::Null));
    let domain = match shared_domain(&value, &bounds)? {
        Some(Domain::Json) => return refuse("BETWEEN of JSON values"),
        Some(domain) => domain,
        None if has_null => return Ok(Typed::null().widened(Type::Bool)),
        None if bounds.iter().chain([&value]).all(|it| it.ty.is_number() || it.ty.text().is_some()) => {
            Domain::Real
        }
        None => return refuse(format!("{} BETWEEN {} AND {}", value.ty, bounds[0].ty, bounds[1].ty)),
    };
    let keys = keys_in(domain, [value].into_iter().chain(bounds).collect(), true)?;
    let [value, low, high] = keys.try_into().expect("each of three values has a key");
    Ok(Typed::bool(of_keys(value.clone(), Operator::GtEq, low).and(of_keys(value, Operator::LtEq, high))))
}

/// What is equal for values of one group, in `GROUP BY` and `DISTINCT`.
pub(super) fn group_key(value: Typed) -> Result<Typed> {
    match value.ty.clone() {
        Type::Text(text) => text::sort_key(value, &text),
        Type::Json => json::sort_key(value, false),
        Type::Vector => refuse("comparing VECTOR values"),
        _ => Ok(value),
    }
}

/// What `ORDER BY` sorts by.
pub(super) fn order_key(value: Typed) -> Result<Typed> {
    match value.ty {
        Type::Enum(..) => Ok(convert::enum_number(value)),
        Type::Json => json::sort_key(value, true),
        _ => group_key(value),
    }
}
