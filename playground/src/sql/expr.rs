//! Expressions in DML, planned and evaluated by DataFusion.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, NullArray, RecordBatch, RecordBatchOptions, StringArray};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, TableReference};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::prelude::{Expr, SessionConfig};
use datafusion::sql::sqlparser::ast::{self, ExprWithAlias, visit_expressions_mut};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_codec::time::stored_text;
use tideline_query::rows::{self, Rows};
use tideline_query::{Error, Settings};

use super::collate::collate;
use super::unsupported;
use super::values::{Rules, convert};
use crate::Result;

/// How TiDB records a default of the current time.
const CURRENT_TIMESTAMP: &str = "CURRENT_TIMESTAMP";

/// An expression on a table's rows, ready to run.
pub struct Compiled {
    expr: Arc<dyn PhysicalExpr>,
    /// Of the columns that it names.
    positions: Vec<usize>,
    rows: Rows,
}

impl Compiled {
    /// Takes a stored array for each of the table's public columns.
    pub fn evaluate(&self, columns: &[ArrayRef], count: usize) -> Result<ArrayRef> {
        let named = Vec::from_iter(self.positions.iter().map(|position| columns[*position].clone()));
        self.run(&self.rows.show(&named, count)?)
    }

    fn run(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        Ok(self.expr.evaluate(batch)?.into_array(batch.num_rows())?)
    }

    /// The positions of the rows for which it is true, among pairs of a handle and a row.
    pub fn select(&self, rows: &[(&[u8], &[u8])]) -> Result<Vec<usize>> {
        let verdicts = convert(&self.run(&self.rows.decode(rows)?)?, &DataType::Boolean)?;
        let verdicts = verdicts.as_boolean();
        Ok(verdicts.values().set_indices().filter(|&row| verdicts.is_valid(row)).collect())
    }
}

/// Evaluates under one session's settings.
#[derive(Clone)]
pub struct Evaluator {
    state: Arc<SessionState>,
    settings: Settings,
    pub rules: Rules,
}

impl Evaluator {
    pub fn new() -> Self {
        let mut config = SessionConfig::new();
        config.options_mut().sql_parser.parse_float_as_decimal = true;
        let state = Arc::new(SessionStateBuilder::new().with_config(config).with_default_features().build());
        Self { state, settings: Settings::default(), rules: Rules::default() }
    }

    pub fn under(&self, settings: &Settings, takes_invalid_dates: bool) -> Self {
        let rules = Rules { zone: settings.time_zone.clone(), takes_invalid_dates };
        Self { state: self.state.clone(), settings: settings.clone(), rules }
    }

    /// Resolves the names in an expression on a table's rows.
    pub fn plan(&self, expr: &ast::Expr, table: &TableInfo) -> Result<Expr> {
        self.resolve(expr, &qualified(table, &rows::schema(table, &self.settings))?)
    }

    fn resolve(&self, expr: &ast::Expr, schema: &DFSchema) -> Result<Expr> {
        let mut expr = expr.clone();
        let adapted = visit_expressions_mut(&mut expr, |expr| match self.adapt(expr) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => ControlFlow::Break(error),
        });
        adapted.break_value().map_or(Ok(()), Err)?;
        Ok(self.state.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, schema)?)
    }

    pub fn compile(&self, expr: Expr, table: &TableInfo) -> Result<Compiled> {
        let named = expr.column_refs();
        let is_named = |column: &ColumnInfo| named.iter().any(|named| named.name == column.name.lower);
        let positions = table.public_columns().enumerate().filter(|(_, column)| is_named(column));
        let positions = Vec::from_iter(positions.map(|(position, _)| position));
        let rows = Rows::new(table, &positions, &self.settings)?;
        Ok(Compiled { expr: self.physical(expr, &qualified(table, &rows.schema())?)?, positions, rows })
    }

    fn physical(&self, expr: Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
        let context = SimplifyContext::builder().with_schema(Arc::new(schema.clone())).with_current_time();
        let simplifier = ExprSimplifier::new(context.build());
        // Some functions exist only as a rewrite. Folding more would hide an overflow.
        let expr = simplifier.coerce(collate(expr, schema)?, schema)?.transform_up(|expr| match expr {
            Expr::ScalarFunction(_) => simplifier.simplify(expr).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        })?;
        let checked = self.state.create_physical_expr(expr.data, schema)?.transform_up(|expr| {
            Ok(match expr.downcast_ref::<BinaryExpr>() {
                Some(binary) => Transformed::yes(Arc::new(binary.clone().with_fail_on_overflow(true)) as _),
                None => Transformed::no(expr),
            })
        })?;
        Ok(checked.data)
    }

    /// The one value of an expression that names no column.
    fn constant(&self, expr: &ast::Expr) -> Result<ArrayRef> {
        let schema = DFSchema::empty();
        match self.resolve(expr, &schema)? {
            Expr::Literal(value, _) => Ok(value.to_array()?),
            other => {
                let one_row = RecordBatchOptions::new().with_row_count(Some(1));
                let batch =
                    RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row)?;
                Ok(self.physical(other, &schema)?.evaluate(&batch)?.into_array(1)?)
            }
        }
    }

    /// Turns rows of constants, which may say `DEFAULT`, into a stored array for each of `columns`.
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
                expr => self.rules.fit(assignable(column)?, &self.constant(expr)?),
            };
            let cells = rows.iter().map(cell).collect::<Result<Vec<_>>>()?;
            Ok(concat(&cells.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        };
        columns.iter().enumerate().map(array).collect()
    }

    /// The one value that a column takes when it is given none. One that is filled in later takes NULL.
    pub fn default(&self, column: &ColumnInfo) -> Result<ArrayRef> {
        let is_filled_later =
            column.field_type.has(FieldType::AUTO_INCREMENT) || !column.generated_expr_string.is_empty();
        let rules = Rules::of_schema();
        match column.default.as_ref().and_then(|text| text.as_str()) {
            Some(CURRENT_TIMESTAMP) if is_time(column) => {
                self.rules.fit(column, &StringArray::from(vec![self.now(column.field_type.scale)?]))
            }
            Some(bits) if column.field_type.code == TypeCode::BIT => {
                rules.fit(column, &convert(&StringArray::from(vec![bits]), &DataType::UInt64)?)
            }
            Some(text) => rules.fit(column, &StringArray::from(vec![text])),
            None if column.is_nullable() || is_filled_later => rules.fit(column, &NullArray::new(1)),
            None => Err(Error::invalid(format!("column {} has no default value", column.name))),
        }
    }

    /// Checks a `DEFAULT` clause, and gives the text that the schema records for it.
    pub fn default_text(&self, column: &ColumnInfo, expr: &ast::Expr) -> Result<Option<String>> {
        match expr {
            ast::Expr::Function(call) if is_time(column) && is_now(call) => {
                return Ok(Some(CURRENT_TIMESTAMP.into()));
            }
            ast::Expr::Value(_) => {}
            ast::Expr::UnaryOp { expr, .. } if matches!(**expr, ast::Expr::Value(_)) => {}
            _ => return Err(unsupported(format!("DEFAULT {expr}"))),
        }
        let stored = self.rules.fit(assignable(column)?, &self.constant(expr)?)?;
        match Rules::of_schema().text(column, &stored)?.iter().next().flatten() {
            None if !column.is_nullable() => {
                Err(Error::invalid(format!("column {} cannot be NULL", column.name)))
            }
            text => Ok(text.map(Into::into)),
        }
    }

    /// The session's wall clock, cut to so many fraction digits.
    fn now(&self, digits: i64) -> Result<String> {
        let micros = std::time::UNIX_EPOCH.elapsed().map_err(Error::internal)?.as_micros() as i64;
        let cut = micros - micros % 10_i64.pow(6 - digits.clamp(0, 6) as u32);
        stored_text(self.rules.zone.wall_clock(cut), false).map_err(Error::internal)
    }

    /// Gives names and literals their MySQL meaning: quoted names ignore case too, and `1e3` is a DOUBLE.
    fn adapt(&self, expr: &mut ast::Expr) -> Result<()> {
        let fold = |name: &mut ast::Ident| name.value = name.value.to_lowercase();
        let cast = |text: String, data_type| ast::Expr::Cast {
            kind: ast::CastKind::Cast,
            expr: Box::new(ast::Expr::value(ast::Value::SingleQuotedString(text))),
            data_type,
            array: false,
            format: None,
        };
        match expr {
            ast::Expr::Identifier(name) => fold(name),
            ast::Expr::CompoundIdentifier(names) => names.iter_mut().for_each(fold),
            ast::Expr::Function(call) if is_now(call) => {
                let digits = call.args.to_string().trim_matches(['(', ')']).parse().unwrap_or(0);
                *expr = cast(self.now(digits)?, ast::DataType::Timestamp(Some(6), ast::TimezoneInfo::None));
            }
            ast::Expr::Value(literal) => match &literal.value {
                ast::Value::Number(digits, _) if digits.contains(['e', 'E']) => {
                    *expr = cast(digits.clone(), ast::DataType::DoublePrecision);
                }
                ast::Value::SingleQuotedByteStringLiteral(bits) => {
                    let number = u64::from_str_radix(bits, 2).map_err(|_| unsupported(&literal))?;
                    let digits = bits.len().div_ceil(8) * 2;
                    literal.value = ast::Value::HexStringLiteral(format!("{number:0digits$x}"));
                }
                _ => {}
            },
            _ => {}
        }
        Ok(())
    }
}

fn qualified(table: &TableInfo, schema: &Schema) -> Result<DFSchema> {
    Ok(DFSchema::try_from_qualified_schema(TableReference::bare(table.name.lower.as_str()), schema)?)
}

fn is_now(call: &ast::Function) -> bool {
    [CURRENT_TIMESTAMP, "NOW"].contains(&call.name.to_string().to_uppercase().as_str())
}

fn is_time(column: &ColumnInfo) -> bool {
    matches!(column.field_type.code, TypeCode::DATETIME | TypeCode::TIMESTAMP)
}

/// Refuses a generated column.
pub fn assignable(column: &ColumnInfo) -> Result<&ColumnInfo> {
    match column.generated_expr_string.is_empty() {
        true => Ok(column),
        false => Err(Error::invalid(format!("column {} is generated, and takes no value", column.name))),
    }
}

/// Whether an expression is the bare keyword `DEFAULT`.
pub fn is_default(expr: &ast::Expr) -> bool {
    matches!(expr, ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}
