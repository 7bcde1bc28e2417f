//! `+`, `-`, `*`, `/`, `DIV`, `%` and the bit operators.
//!
//! Two integers give a 64-bit integer, unsigned if either is. Otherwise exact numbers give a decimal, and
//! anything else a double. An overflow is an error, and division by zero is NULL.

use arrow::array::AsArray;
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Float64Type, i256};
use datafusion::logical_expr::{Operator, binary_expr};

use super::convert::{self, to_double, to_number};
use super::decimal::{self, Digits, Rounding};
use super::kernel::{Kernel, Meaning, out_of_range};
use super::{Result, Type, Typed, refuse, unchecked};

/// TiDB's default `div_precision_increment`.
pub(super) const DIVISION_DIGITS: u8 = 4;
/// TiDB divides in words of this many digits, and keeps whole words.
const WORD_DIGITS: u8 = 9;
/// Any integer of this many digits fits 64 bits with a sign.
const SAFE_DIGITS: u8 = 18;

enum Operands {
    Exact([Typed; 2], [Digits; 2]),
    Real([Typed; 2]),
}

fn operands(left: Typed, right: Typed) -> Result<Operands> {
    let (left, right) = (to_number(left)?, to_number(right)?);
    Ok(match (left.ty.digits(), right.ty.digits()) {
        (Some(a), Some(b)) => Operands::Exact([left, right], [a, b]),
        _ => Operands::Real([to_double(left)?, to_double(right)?]),
    })
}

/// Fails if a double is infinite.
pub(super) fn finite(value: Typed, operation: &'static str) -> Typed {
    Kernel::new("finite", [value], Type::Double).batch(move |arrays, _| {
        let doubles = arrays[0].as_primitive::<Float64Type>();
        match doubles.iter().flatten().all(f64::is_finite) {
            true => Ok(arrays[0].clone()),
            false => Err(out_of_range(Type::Double, operation)),
        }
    })
}

/// `+`, `-` or `*`.
pub(super) fn combine(left: Typed, operator: Operator, right: Typed) -> Result<Typed> {
    let (values, [a, b]) = match operands(left, right)? {
        Operands::Exact(values, digits) => (values, digits),
        Operands::Real([left, right]) => {
            return Ok(finite(
                Typed::new(binary_expr(left.expr, operator, right.expr), Type::Double),
                "arithmetic",
            ));
        }
    };
    let digits = match operator {
        Operator::Multiply if a.scale + b.scale > DECIMAL256_MAX_PRECISION => {
            return refuse(format!("a product with {} digits after the point", a.scale + b.scale));
        }
        Operator::Multiply => Digits {
            least_scale: a.least_scale + b.least_scale,
            ..Digits::carrying(a.whole + b.whole, a.scale + b.scale, a.shown + b.shown)
        },
        _ => Digits {
            least_scale: a.least_scale.max(b.least_scale),
            ..Digits::carrying(a.whole.max(b.whole) + 1, a.scale.max(b.scale), a.shown.max(b.shown))
        },
    };
    if values.iter().all(|value| value.ty.is_integer()) {
        return Ok(integers(values, operator, digits.whole));
    }
    // Arrow checks wide decimals for overflow, and works out a precision that is at least ours.
    let is_wide = digits.precision() > DECIMAL128_MAX_PRECISION;
    let held = |precision: u8, scale: u8| match is_wide {
        true => DataType::Decimal256(precision.min(DECIMAL256_MAX_PRECISION), scale as i8),
        false => DataType::Decimal128(precision.min(DECIMAL128_MAX_PRECISION), scale as i8),
    };
    let [(left, p), (right, q)] = [(&values[0], a), (&values[1], b)].map(|(value, digits)| {
        let precision = match value.data_type {
            DataType::Decimal128(precision, _) | DataType::Decimal256(precision, _) => precision,
            _ => digits.precision(),
        };
        (unchecked::widen(value.clone(), &held(precision, digits.scale)), precision)
    });
    let precision = match operator {
        Operator::Multiply => p + q + 1,
        _ => (p - a.scale).max(q - b.scale) + digits.scale + 1,
    };
    let (ty, data_type) = (Type::Decimal(digits), held(precision, digits.scale));
    Ok(match is_wide {
        true => Typed { data_type, ..Typed::new(binary_expr(left.expr, operator, right.expr), ty) },
        false => unchecked::combine([left, right], operator, ty, data_type),
    })
}

fn integers(values: [Typed; 2], operator: Operator, digits: u8) -> Typed {
    let unsigned = values.iter().any(|value| value.ty.is_unsigned());
    let ty = Type::Int { unsigned, digits: digits.min(if unsigned { 20 } else { 19 }) };
    if !unsigned && digits <= SAFE_DIGITS {
        let [left, right] = values.map(|value| value.held_as(&DataType::Int64));
        return Typed::new(binary_expr(left, operator, right), ty);
    }
    Kernel::new(format!("'{operator}'"), values, ty).meaning(Meaning::Checked(operator)).strict(move |row| {
        let (a, b) = (row.int(0), row.int(1));
        Ok(match operator {
            Operator::Plus => a + b,
            Operator::Minus => a - b,
            _ => a.saturating_mul(b),
        }
        .into())
    })
}

/// `/`. As in TiDB, the quotient is cut off after whole words, and rounded only when it is shown.
pub(super) fn divide(left: Typed, right: Typed) -> Result<Typed> {
    let (values, [a, b]) = match operands(left, right)? {
        Operands::Exact(values, digits) => (values, digits),
        Operands::Real(values) => return Ok(reals("'/'", values, |a, b| a / b)),
    };
    let words = |digits: u8| digits.next_multiple_of(WORD_DIGITS);
    let kept = |a: u8, b: u8| (words(a) + words(b)).max(words(a + b + DIVISION_DIGITS));
    let scale = kept(a.scale, b.scale);
    if kept(a.least_scale, b.least_scale) != scale {
        return refuse("dividing a choice of decimals with different scales, without a CAST to one DECIMAL,");
    }
    if scale > decimal::MAX_PRECISION {
        return refuse(format!("a quotient with {scale} digits after the point"));
    }
    let digits = Digits::carrying(a.whole + b.scale, scale, a.shown + DIVISION_DIGITS);
    Ok(quotient("'/'", values, scale + b.scale - a.scale, Type::Decimal(digits)))
}

fn quotient(name: &'static str, values: [Typed; 2], places: u8, ty: Type) -> Typed {
    Kernel::new(name, values, ty).strict(move |row| {
        let divide = |divisor| decimal::divide(row.digits(0), divisor, places.into());
        let divisor = Some(row.digits(1)).filter(|divisor| *divisor != i256::ZERO);
        Ok(divisor.map(|it| divide(it).ok_or_else(|| out_of_range("DECIMAL", name))).transpose()?.into())
    })
}

fn reals(name: &str, values: [Typed; 2], operation: fn(f64, f64) -> f64) -> Typed {
    Kernel::new(name, values, Type::Double)
        .strict(move |row| Ok((row.real(1) != 0.0).then(|| operation(row.real(0), row.real(1))).into()))
}

/// An operation on two exact numbers at one scale, which is NULL if the second is zero.
fn aligned(
    name: &'static str,
    values: [Typed; 2],
    places: i32,
    ty: Type,
    operation: fn(i256, i256) -> i256,
) -> Typed {
    Kernel::new(name, values, ty).strict(move |row| {
        let scaled = |arg, places: i32| decimal::shift(row.digits(arg), places.max(0), Rounding::TowardZero);
        let (a, b) =
            scaled(0, places).zip(scaled(1, -places)).ok_or_else(|| out_of_range("DECIMAL", name))?;
        Ok((b != i256::ZERO).then(|| operation(a, b)).into())
    })
}

/// `DIV`.
pub(super) fn divide_whole(left: Typed, right: Typed) -> Result<Typed> {
    let (left, right) = (convert::unhex(left)?, convert::unhex(right)?);
    let unsigned = left.ty.is_unsigned() || right.ty.is_unsigned();
    let ty = if unsigned { Type::UNSIGNED } else { Type::BIGINT };
    let exact = |value: Typed| match value.ty {
        Type::Text(_) | Type::Float | Type::Double | Type::Null => {
            let text = if value.ty.is_number() { to_double(value)? } else { value };
            Ok(Kernel::new("decimal", [convert::to_text(text)?], Type::Decimal(Digits::new(35, 35))).strict(
                |row| {
                    let number = decimal::parse(decimal::numeric_prefix(row.text(0)), 35);
                    Ok(number.ok_or_else(|| out_of_range("DECIMAL", "DIV"))?.into())
                },
            ))
        }
        _ => to_number(convert::enum_number(value)),
    };
    match operands(exact(left)?, exact(right)?)? {
        Operands::Exact(values, [a, b]) => {
            Ok(aligned("DIV", values, i32::from(b.scale) - i32::from(a.scale), ty, |a, b| a / b))
        }
        Operands::Real(_) => refuse("DIV of JSON"),
    }
}

/// `%`, which has the sign of its left side.
pub(super) fn remainder(left: Typed, right: Typed) -> Result<Typed> {
    Ok(match operands(left, right)? {
        Operands::Exact(values, [a, b]) if values.iter().all(|value| value.ty.is_integer()) => {
            let ty = Type::Int { unsigned: values[0].ty.is_unsigned(), digits: a.whole.min(b.whole) };
            Kernel::new("'%'", values, ty).strict(|row| Ok(row.int(0).checked_rem(row.int(1)).into()))
        }
        Operands::Exact(values, [a, b]) => {
            let ty = Type::Decimal(Digits {
                whole: a.whole.min(b.whole),
                least_scale: a.least_scale.max(b.least_scale),
                ..a.hull(b)
            });
            aligned("'%'", values, i32::from(b.scale) - i32::from(a.scale), ty, |a, b| a % b)
        }
        Operands::Real(values) => reals("'%'", values, |a, b| a % b),
    })
}

/// Unary `-`. That of a constant is a decimal if no signed integer holds it.
pub(super) fn negate(value: Typed) -> Result<Typed> {
    let value = if value.ty.is_number() { to_number(value)? } else { to_double(value)? };
    let ty = match (value.ty.clone(), value.constant_int()) {
        (_, Some(constant)) if i64::try_from(-constant).is_err() => Type::Decimal(Digits::new(20, 0)),
        (Type::Int { digits, .. }, _) => Type::Int { unsigned: false, digits: digits.min(19) },
        (Type::Double, _) => {
            return Ok(Kernel::new("'-'", [value], Type::Double).strict(|row| Ok((-row.real(0)).into())));
        }
        (ty, _) => ty,
    };
    Ok(Kernel::new("'-'", [value], ty).strict(|row| Ok((-row.digits(0)).into())))
}

/// The 64 bits that a bit operator sees.
pub(super) fn to_bits(value: Typed) -> Result<Typed> {
    if value.ty.text().is_some_and(|text| text.is_binary() && !text.is_hex) {
        return refuse("a bit operation on a binary string");
    }
    convert::cast_integer(convert::to_int(value)?, true)
}

pub(super) fn bits(name: &str, left: Typed, right: Typed, operation: fn(u64, u64) -> u64) -> Result<Typed> {
    let kernel = Kernel::new(name, [to_bits(left)?, to_bits(right)?], Type::UNSIGNED);
    Ok(kernel.strict(move |row| Ok(operation(row.int(0) as u64, row.int(1) as u64).into())))
}
