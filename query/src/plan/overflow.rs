//! Keeps integers from wrapping around, as DataFusion's silently would.
//!
//! `a * b` is computed as a decimal, whose arithmetic is checked, and cast back to 64 bits, which fails if it
//! does not fit. A sum of integers is a decimal, as in MySQL. The fused aggregate sees through both casts.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, Operator, WindowFunctionDefinition, cast};

/// Holds any signed or unsigned 64-bit integer.
const WIDE: DataType = DataType::Decimal128(20, 0);

#[derive(Debug)]
pub(crate) struct CheckedIntegers;

impl FunctionRewrite for CheckedIntegers {
    fn name(&self) -> &str {
        "checked_integers"
    }

    fn rewrite(&self, mut expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        let integer_type = |expr: &Expr| expr.get_type(schema).ok().filter(DataType::is_integer);
        let is_sum = |function: &AggregateUDF| function.inner().is::<Sum>();
        let widen = |operand: &mut Expr| *operand = cast(std::mem::take(operand), WIDE);
        let is_arithmetic = matches!(
            &expr,
            Expr::BinaryExpr(binary) if matches!(binary.op, Operator::Plus | Operator::Minus | Operator::Multiply)
                && integer_type(&binary.left).is_some()
        );
        let result = is_arithmetic.then(|| integer_type(&expr)).flatten();
        let summed = match (&mut expr, result) {
            (Expr::BinaryExpr(binary), Some(result)) => {
                [&mut *binary.left, &mut *binary.right].into_iter().for_each(widen);
                let target = if result.is_unsigned_integer() { DataType::UInt64 } else { DataType::Int64 };
                return Ok(Transformed::yes(cast(expr, target)));
            }
            (Expr::AggregateFunction(call), _) if is_sum(&call.func) => call.params.args.first_mut(),
            (Expr::WindowFunction(call), _) => match &call.fun {
                WindowFunctionDefinition::AggregateUDF(function) if is_sum(function) => {
                    call.params.args.first_mut()
                }
                WindowFunctionDefinition::AggregateUDF(_) | WindowFunctionDefinition::WindowUDF(_) => None,
            },
            _ => None,
        };
        let is_changed = summed.filter(|argument| integer_type(argument).is_some()).map(widen).is_some();
        Ok(Transformed::new_transformed(expr, is_changed))
    }
}
