//! Functions of numbers.

use std::f64::consts::PI;

use datafusion::functions::math::expr_fn::random;
use datafusion::logical_expr::lit;

use super::{Call, Entry};
use crate::mysql::convert::{rescale, to_double, to_int, to_number};
use crate::mysql::decimal::{self, Digits, MAX_SCALE, Rounding};
use crate::mysql::kernel::{Kernel, out_of_range};
use crate::mysql::{Result, Type, Typed, arithmetic};

pub(super) const FUNCTIONS: &[Entry] = &[
    ("abs", 1..=1, absolute),
    ("ceil ceiling", 1..=1, |call| whole(call, Rounding::Ceiling, f64::ceil)),
    ("floor", 1..=1, |call| whole(call, Rounding::Floor, f64::floor)),
    ("round", 1..=2, |call| round(call, Rounding::Nearest, f64::round_ties_even)),
    ("truncate", 2..=2, |call| round(call, Rounding::TowardZero, f64::trunc)),
    ("mod", 2..=2, |call| arithmetic::remainder(call.arg(0), call.arg(1))),
    ("sign", 1..=1, |call| {
        let kernel = Kernel::new(call.name, call.rest(0, to_double)?, Type::INT);
        Ok(kernel.strict(|row| Ok((i32::from(row.real(0) > 0.0) - i32::from(row.real(0) < 0.0)).into())))
    }),
    ("bit_count", 1..=1, |call| {
        let kernel = Kernel::new(call.name, call.rest(0, arithmetic::to_bits)?, Type::INT);
        Ok(kernel.strict(|row| Ok(row.int(0).count_ones().into())))
    }),
    ("pi", 0..=0, |_| Ok(Typed::new(lit(PI), Type::Double))),
    ("rand", 0..=0, |_| Ok(Typed::new(random(), Type::Double))),
    ("pow power", 2..=2, |call| real(call, |x, y| Some(x.powf(y)))),
    ("sqrt", 1..=1, |call| real(call, |x, _| (x >= 0.0).then(|| x.sqrt()))),
    ("exp", 1..=1, |call| real(call, |x, _| Some(x.exp()))),
    ("ln", 1..=1, |call| real(call, |x, _| (x > 0.0).then(|| x.ln()))),
    ("log", 1..=2, |call| match call.args.len() {
        1 => real(call, |x, _| (x > 0.0).then(|| x.ln())),
        _ => real(call, |base, x| (base > 0.0 && base != 1.0 && x > 0.0).then(|| x.ln() / base.ln())),
    }),
    ("log2", 1..=1, |call| real(call, |x, _| (x > 0.0).then(|| x.log2()))),
    ("log10", 1..=1, |call| real(call, |x, _| (x > 0.0).then(|| x.log10()))),
    ("sin", 1..=1, |call| real(call, |x, _| Some(x.sin()))),
    ("cos", 1..=1, |call| real(call, |x, _| Some(x.cos()))),
    ("tan", 1..=1, |call| real(call, |x, _| Some(x.tan()))),
    ("cot", 1..=1, |call| real(call, |x, _| Some(1.0 / x.tan()))),
    ("asin", 1..=1, |call| real(call, |x, _| (x.abs() <= 1.0).then(|| x.asin()))),
    ("acos", 1..=1, |call| real(call, |x, _| (x.abs() <= 1.0).then(|| x.acos()))),
    ("atan atan2", 1..=2, |call| match call.args.len() {
        1 => real(call, |x, _| Some(x.atan())),
        _ => real(call, |y, x| Some(y.atan2(x))),
    }),
    ("degrees", 1..=1, |call| real(call, |x, _| Some(x * 180.0 / PI))),
    ("radians", 1..=1, |call| real(call, |x, _| Some(x * (PI / 180.0)))),
];

/// `function` gets the first argument and the last.
fn real(call: &Call<'_>, function: fn(f64, f64) -> Option<f64>) -> Result<Typed> {
    let kernel = Kernel::new(call.name, call.rest(0, to_double)?, Type::Double);
    Ok(kernel.strict(move |row| Ok(function(row.real(0), row.real(row.len() - 1)).into())))
}

/// The first argument, which is a double unless it is exact.
fn number(call: &Call<'_>) -> Result<Typed> {
    if call.args[0].ty.is_number() { to_number(call.arg(0)) } else { to_double(call.arg(0)) }
}

fn absolute(call: &Call<'_>) -> Result<Typed> {
    let value = number(call)?;
    match value.ty.clone() {
        Type::Double => real(call, |x, _| Some(x.abs())),
        ty => Ok(Kernel::new(call.name, [value], ty).strict(|row| Ok(row.digits(0).wrapping_abs().into()))),
    }
}

/// A decimal gives an integer if it is short enough.
fn whole(call: &Call<'_>, rounding: Rounding, of_real: fn(f64) -> f64) -> Result<Typed> {
    let value = number(call)?;
    Ok(match value.ty {
        Type::Decimal(Digits { whole: whole @ ..=18, .. }) => {
            rescale(value, Type::Int { unsigned: false, digits: whole + 1 }, rounding)
        }
        Type::Decimal(Digits { whole, .. }) => {
            rescale(value, Type::Decimal(Digits::new(whole + 1, 0)), rounding)
        }
        Type::Double => {
            Kernel::new(call.name, [value], Type::Double).strict(move |row| Ok(of_real(row.real(0)).into()))
        }
        _ => value,
    })
}

fn round(call: &Call<'_>, rounding: Rounding, of_real: fn(f64) -> f64) -> Result<Typed> {
    let args = [number(call)?, call.args.get(1).cloned().map_or(Ok(Typed::int(0)), to_int)?];
    let ty = match args[0].ty {
        Type::Decimal(digits) => {
            Type::Decimal(Digits::new(digits.whole + 1, call.constant(1)?.clamp(0, MAX_SCALE.into()) as u8))
        }
        Type::Int { unsigned, digits } => {
            Type::Int { unsigned, digits: (digits + 1).min(19 + u8::from(unsigned)) }
        }
        _ => {
            return Ok(Kernel::new(call.name, args, Type::Double).strict(move |row| {
                let (number, places) = (row.real(0), row.int(1).clamp(-400, 400) as f64);
                let rounded = of_real(number * 10f64.powf(places)) / 10f64.powf(places);
                Ok((if rounded.is_finite() {
                    rounded
                } else if places < 0.0 {
                    0.0
                } else {
                    number
                })
                .into())
            }));
        }
    };
    let [from, to] = [&args[0].ty, &ty].map(|ty| ty.digits().map_or(0, |digits| i32::from(digits.scale)));
    Ok(Kernel::new(call.name, args, ty).strict(move |row| {
        let places = row.int(1).clamp(-100, to.into()) as i32;
        let kept = decimal::shift(row.digits(0), places - from, rounding);
        let result = kept.and_then(|kept| decimal::shift(kept, to - places, rounding));
        Ok(result.ok_or_else(|| out_of_range("DECIMAL", "ROUND"))?.into())
    }))
}
