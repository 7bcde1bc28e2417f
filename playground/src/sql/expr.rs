//! Expressions in DML, planned and evaluated by DataFusion.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, NullArray, RecordBatch, RecordBatchOptions, StringArray};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::prelude::{Expr, SessionConfig};
use datafusion::sql::sqlparser::ast::{self, ExprWithAlias, visit_expressions_mut};
use tideline_codec::schema::{ColumnInfo, FieldType, TypeCode};
use tideline_query::Error;

use super::types::{convert, fit};
use super::unsupported;
use crate::Result;

/// How TiDB records a default of the current time.
const CURRENT_TIMESTAMP: &str = "CURRENT_TIMESTAMP";

/// An expression that is ready to run on batches of one schema.
pub struct Compiled(Arc<dyn PhysicalExpr>);

impl Compiled {
    pub fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        Ok(self.0.evaluate(batch)?.into_array(batch.num_rows())?)
    }

    /// The positions of the rows for which it is true.
    pub fn select(&self, batch: &RecordBatch) -> Result<Vec<usize>> {
        let verdicts = convert(&self.evaluate(batch)?, &DataType::Boolean)?;
        let verdicts = verdicts.as_boolean();
        Ok(verdicts.values().set_indices().filter(|&row| verdicts.is_valid(row)).collect())
    }
}

pub struct Evaluator(SessionState);

impl Evaluator {
    pub fn new() -> Self {
        let mut config = SessionConfig::new();
        config.options_mut().sql_parser.parse_float_as_decimal = true;
        Self(SessionStateBuilder::new().with_config(config).with_default_features().build())
    }

    /// Resolves the names in an expression.
    pub fn plan(&self, expr: &ast::Expr, schema: &DFSchema) -> Result<Expr> {
        let mut expr = expr.clone();
        let _: ControlFlow<()> = visit_expressions_mut(&mut expr, |expr| {
            adapt(expr);
            ControlFlow::Continue(())
        });
        Ok(self.0.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, schema)?)
    }

    pub fn compile(&self, expr: Expr, schema: &DFSchema) -> Result<Compiled> {
        let context = SimplifyContext::builder().with_schema(Arc::new(schema.clone())).with_current_time();
        let simplifier = ExprSimplifier::new(context.build());
        // Some functions, `now` among them, exist only as a rewrite. Folding more would hide an overflow.
        let expr = simplifier.coerce(expr, schema)?.transform_up(|expr| match expr {
            Expr::ScalarFunction(_) => simplifier.simplify(expr).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        })?;
        let checked = self.0.create_physical_expr(expr.data, schema)?.transform_up(|expr| {
            Ok(match expr.downcast_ref::<BinaryExpr>() {
                Some(binary) => Transformed::yes(Arc::new(binary.clone().with_fail_on_overflow(true)) as _),
                None => Transformed::no(expr),
            })
        })?;
        Ok(Compiled(checked.data))
    }

    /// The one value of an expression that names no column.
    fn constant(&self, expr: &ast::Expr) -> Result<ArrayRef> {
        let schema = DFSchema::empty();
        match self.plan(expr, &schema)? {
            Expr::Literal(value, _) => Ok(value.to_array()?),
            other => {
                let one_row = RecordBatchOptions::new().with_row_count(Some(1));
                let batch =
                    RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row)?;
                self.compile(other, &schema)?.evaluate(&batch)
            }
        }
    }

    /// Turns rows of constants, which may say `DEFAULT`, into an array for each of `columns`.
    pub fn columns(&self, columns: &[&ColumnInfo], rows: &[Vec<ast::Expr>]) -> Result<Vec<ArrayRef>> {
        if let Some(row) = rows.iter().find(|row| row.len() != columns.len()) {
            return Err(Error::invalid(format!(
                "a row has {} values for {} columns",
                row.len(),
                columns.len()
            )));
        }
        let array = |(position, column): (usize, &&ColumnInfo)| {
            let cell = |row: &Vec<ast::Expr>| match &row[position] {
                expr if is_default(expr) => self.default(column),
                expr => fit(column, &self.constant(expr)?),
            };
            let cells = rows.iter().map(cell).collect::<Result<Vec<_>>>()?;
            Ok(concat(&cells.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        };
        columns.iter().enumerate().map(array).collect()
    }

    /// The one value that a column takes when it is given none. AUTO_INCREMENT takes NULL, for now.
    pub fn default(&self, column: &ColumnInfo) -> Result<ArrayRef> {
        match column.default.as_ref().and_then(|text| text.as_str()) {
            Some(CURRENT_TIMESTAMP) if is_time(column) => {
                let micros = std::time::UNIX_EPOCH.elapsed().map_err(Error::internal)?.as_micros();
                fit(column, &arrow::array::TimestampMicrosecondArray::from(vec![micros as i64]))
            }
            Some(text) => fit(column, &StringArray::from(vec![text])),
            None if column.is_nullable() || column.field_type.has(FieldType::AUTO_INCREMENT) => {
                fit(column, &NullArray::new(1))
            }
            None => Err(Error::invalid(format!("column {} has no default value", column.name))),
        }
    }

    /// Checks a `DEFAULT` clause, and gives the text that the schema records for it.
    pub fn default_text(&self, column: &ColumnInfo, expr: &ast::Expr) -> Result<Option<String>> {
        let is_now = |name: String| [CURRENT_TIMESTAMP, "NOW"].contains(&name.to_uppercase().as_str());
        match expr {
            ast::Expr::Function(call) if is_time(column) && is_now(call.name.to_string()) => {
                return Ok(Some(CURRENT_TIMESTAMP.into()));
            }
            ast::Expr::Value(_) => {}
            ast::Expr::UnaryOp { expr, .. } if matches!(**expr, ast::Expr::Value(_)) => {}
            _ => return Err(unsupported(format!("DEFAULT {expr}"))),
        }
        let text = convert(&fit(column, &self.constant(expr)?)?, &DataType::Utf8View)?;
        match text.as_string_view().iter().next().flatten() {
            None if !column.is_nullable() => {
                Err(Error::invalid(format!("column {} cannot be NULL", column.name)))
            }
            text => Ok(text.map(Into::into)),
        }
    }
}

fn is_time(column: &ColumnInfo) -> bool {
    matches!(column.field_type.code, TypeCode::DATETIME | TypeCode::TIMESTAMP)
}

/// Whether an expression is the bare keyword `DEFAULT`.
pub fn is_default(expr: &ast::Expr) -> bool {
    matches!(expr, ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}

/// Gives names and numbers their MySQL meaning: quoted names ignore case too, and `1e3` is a DOUBLE.
fn adapt(expr: &mut ast::Expr) {
    let fold = |name: &mut ast::Ident| name.value = name.value.to_lowercase();
    match expr {
        ast::Expr::Identifier(name) => fold(name),
        ast::Expr::CompoundIdentifier(names) => names.iter_mut().for_each(fold),
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. })
            if digits.contains(['e', 'E']) =>
        {
            *expr = ast::Expr::TypedString(ast::TypedString {
                data_type: ast::DataType::DoublePrecision,
                value: ast::Value::SingleQuotedString(digits.clone()).into(),
                uses_odbc_syntax: false,
            });
        }
        _ => {}
    }
}
