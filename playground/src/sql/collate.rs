//! Comparisons with a column of text, which DataFusion would make by bytes, are made by its collation.

use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray};
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{ColumnarValue, ExprSchemable, Operator, Volatility, create_udf};
use datafusion::prelude::Expr;
use tideline_codec::collation::Collation;
use tideline_codec::schema::{FieldType, TypeCode};
use tideline_query::rows::mysql_type;

use super::unsupported;
use crate::Result;

/// Puts sort keys in place of the operands of each such comparison.
pub fn collate(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    use Operator::{Eq, Gt, GtEq, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let rewritten = expr.transform_up(|expr| {
        let compares = match &expr {
            Expr::BinaryExpr(binary) => {
                matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsNotDistinctFrom)
            }
            other => matches!(other, Expr::InList(_) | Expr::Between(_) | Expr::Like(_)),
        };
        let Some(field) = text_in(&expr, schema).filter(|_| compares) else {
            return Ok(Transformed::no(expr));
        };
        match (Collation::named(&field.collation), matches!(expr, Expr::Like(_))) {
            (Some(collation), true) if collation.is_bytewise() => Ok(Transformed::no(expr)),
            (Some(collation), false) if field.code != TypeCode::JSON => {
                expr.map_children(|operand| match operand.get_type(schema)?.is_string() {
                    true => Ok(Transformed::yes(sort_key(collation, operand))),
                    false => Ok(Transformed::no(operand)),
                })
            }
            _ => Err(unsupported(format!("{expr} on {} in {}", field.code, field.collation)).into()),
        }
    });
    Ok(rewritten?.data)
}

/// The type of the first column of text or JSON that an expression names.
fn text_in(expr: &Expr, schema: &DFSchema) -> Option<FieldType> {
    let named = expr.column_refs();
    let mut fields =
        schema.fields().iter().filter(|field| named.iter().any(|column| column.name == *field.name()));
    fields
        .find_map(|field| mysql_type(field).filter(|of| of.charset != "binary" || of.code == TypeCode::JSON))
}

fn sort_key(collation: Collation, text: Expr) -> Expr {
    let keys = move |arguments: &[ColumnarValue]| -> datafusion::error::Result<ColumnarValue> {
        let texts = ColumnarValue::values_to_arrays(arguments)?;
        let keys = texts[0].as_string_view().iter().map(|text| Some(collation.sort_key(text?.as_bytes())));
        Ok(ColumnarValue::Array(Arc::new(BinaryArray::from_iter(keys))))
    };
    let name = collation.to_string();
    create_udf(&name, vec![DataType::Utf8View], DataType::Binary, Volatility::Immutable, Arc::new(keys))
        .call(vec![text])
}
