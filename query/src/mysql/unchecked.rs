//! Decimal arithmetic and widening where the types prove that nothing overflows.
//!
//! Arrow's own check each value, at several times the cost.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, new_null_array};
use arrow::compute::{binary, cast};
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Int64Type, UInt64Type, i256};
use datafusion::logical_expr::Operator;

use super::kernel::{Kernel, Meaning};
use super::{Result, Type, Typed};

fn scale(data_type: &DataType) -> Option<i8> {
    match data_type {
        DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => Some(*scale),
        other => other.is_integer().then_some(0),
    }
}

/// An exact number in a decimal type that holds all its values.
pub(super) fn widen(value: Typed, to: &DataType) -> Typed {
    let (from, ty, data_type) = (&value.data_type, value.ty.clone(), to.clone());
    if from == to || scale(from) != scale(to) || matches!(from, DataType::Decimal256(..)) {
        return Typed { expr: value.held_as(to), ty, data_type };
    }
    Kernel::new("widen", [value], ty).meaning(Meaning::Widened).holding(to).batch(move |arrays, _| {
        let digits: Decimal128Array = match arrays[0].data_type() {
            DataType::Decimal128(..) => arrays[0].as_primitive().clone(),
            DataType::UInt64 => arrays[0].as_primitive::<UInt64Type>().unary(i128::from),
            _ => cast(&arrays[0], &DataType::Int64)?.as_primitive::<Int64Type>().unary(i128::from),
        };
        Ok(match data_type {
            DataType::Decimal128(..) => Arc::new(digits.with_data_type(data_type.clone())),
            _ => {
                Arc::new(digits.unary::<_, Decimal256Type>(i256::from_i128).with_data_type(data_type.clone()))
            }
        })
    })
}

/// `+`, `-` or `*` of two `Decimal128`s. `to` is a third, which holds every result.
pub(super) fn combine(values: [Typed; 2], operator: Operator, ty: Type, to: DataType) -> Typed {
    let [left, right] = values.each_ref().map(|value| {
        10i128.pow((scale(&to).unwrap_or(0) - scale(&value.data_type).unwrap_or(0)).unsigned_abs().into())
    });
    let right = if operator == Operator::Minus { -right } else { right };
    let kernel = Kernel::new(format!("'{operator}'"), values, ty).meaning(Meaning::Checked(operator));
    // The slot of a NULL holds anything, so the arithmetic wraps.
    kernel.holding(&to).batch(move |arrays, rows| match operator {
        Operator::Multiply => each(arrays, rows, &to, i128::wrapping_mul),
        _ => each(arrays, rows, &to, |a, b| a.wrapping_mul(left).wrapping_add(b.wrapping_mul(right))),
    })
}

fn each(
    arrays: &[ArrayRef],
    rows: usize,
    to: &DataType,
    operation: impl Fn(i128, i128) -> i128,
) -> Result<ArrayRef> {
    let [left, right] = [0, 1].map(|arg| arrays[arg].as_primitive::<Decimal128Type>());
    let results: Decimal128Array =
        match [left, right].map(|side| (side.len() < rows).then(|| side.iter().next())) {
            [Some(Some(Some(constant))), None] => right.unary(|value| operation(constant, value)),
            [None, Some(Some(Some(constant)))] => left.unary(|value| operation(value, constant)),
            [None, None] => binary(left, right, operation)?,
            _ => return Ok(new_null_array(to, rows)),
        };
    Ok(Arc::new(results.with_data_type(to.clone())))
}
