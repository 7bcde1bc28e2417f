//! MySQL's types, and expressions that have one.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, LogicalPlan, cast, lit};
use datafusion::physical_expr::create_physical_expr;
use tideline_codec::schema::{FieldType, TypeCode};

use super::decimal::Digits;
use super::text::Text;
use crate::rows;

/// The most digits after the point of a second.
pub(super) const MAX_FSP: u8 = 6;

#[derive(Clone, Debug)]
pub(super) enum Type {
    /// That of the literal `NULL`.
    Null,
    /// An integer that is 0 or 1, held as an Arrow boolean.
    Bool,
    /// No value has more than `digits` digits.
    Int {
        unsigned: bool,
        digits: u8,
    },
    Year,
    Bit,
    Decimal(Digits),
    Float,
    Double,
    /// Text, or bytes if its collation is `binary`.
    Text(Text),
    /// An ENUM or a SET, held as its text.
    Enum(Text, Arc<FieldType>),
    Date,
    /// With this many digits of a second. A TIMESTAMP is one too, since the scan gives the session's wall clock.
    DateTime(u8),
    Time(u8),
    /// Held as the text that TiDB prints.
    Json,
    /// It can only be selected, counted and tested for NULL.
    Vector,
}

impl Type {
    pub(super) const BIGINT: Self = Self::Int { unsigned: false, digits: 19 };
    pub(super) const UNSIGNED: Self = Self::Int { unsigned: true, digits: 20 };
    /// A length, a position or a part of a date.
    pub(super) const INT: Self = Self::Int { unsigned: false, digits: 10 };

    /// That of a table's column.
    pub(super) fn of(field: &Field) -> Self {
        Self::new(rows::mysql_type(field).as_ref(), field.data_type())
    }

    /// A system table's columns have only their Arrow types.
    pub(super) fn new(declared: Option<&FieldType>, data_type: &DataType) -> Self {
        let fsp = declared.map_or(MAX_FSP, |it| it.scale.clamp(0, MAX_FSP.into()) as u8);
        let text = || Text::of_column(declared, data_type);
        match (declared.map(|it| (it.code, it)), data_type) {
            (Some((TypeCode::YEAR, _)), _) => Self::Year,
            (Some((TypeCode::BIT, _)), _) => Self::Bit,
            (Some((TypeCode::JSON, _)), _) => Self::Json,
            (Some((TypeCode::ENUM | TypeCode::SET, it)), _) => Self::Enum(text(), Arc::new(it.clone())),
            (_, DataType::Null) => Self::Null,
            (_, DataType::Boolean) => Self::Bool,
            (_, DataType::Int64) => Self::BIGINT,
            (_, integer) if integer.is_integer() => {
                let greatest = u64::MAX >> (64 - 8 * integer.primitive_width().unwrap_or(8));
                Self::Int { unsigned: integer.is_unsigned_integer(), digits: greatest.ilog10() as u8 + 1 }
            }
            (_, DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale)) => {
                Self::Decimal(Digits::new(precision - scale.unsigned_abs(), scale.unsigned_abs()))
            }
            (_, DataType::Float32) => Self::Float,
            (_, DataType::Float64) => Self::Double,
            (_, DataType::Date32) => Self::Date,
            (_, DataType::Timestamp(..)) => Self::DateTime(fsp),
            (_, DataType::Duration(_)) => Self::Time(fsp),
            (_, DataType::Utf8 | DataType::Utf8View | DataType::Binary | DataType::BinaryView) => {
                Self::Text(text())
            }
            _ => Self::Vector,
        }
    }

    /// How computed values of this type are held. A column may be narrower.
    pub(super) fn data_type(&self) -> DataType {
        match self {
            Self::Null | Self::Vector => DataType::Null,
            Self::Bool => DataType::Boolean,
            Self::Int { unsigned: true, .. } | Self::Bit => DataType::UInt64,
            Self::Int { .. } | Self::Year => DataType::Int64,
            Self::Decimal(digits) => digits.data_type(),
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Text(text) if text.is_binary() => DataType::BinaryView,
            Self::Text(_) | Self::Enum(..) | Self::Json => DataType::Utf8View,
            Self::Date => DataType::Date32,
            Self::DateTime(_) => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Time(_) => DataType::Duration(TimeUnit::Microsecond),
        }
    }

    /// The digits of an integer or a decimal.
    pub(super) fn digits(&self) -> Option<Digits> {
        match self {
            Self::Bool => Some(Digits::new(1, 0)),
            Self::Int { digits, .. } => Some(Digits::new(*digits, 0)),
            Self::Year => Some(Digits::new(4, 0)),
            Self::Bit => Some(Digits::new(20, 0)),
            Self::Decimal(digits) => Some(*digits),
            _ => None,
        }
    }

    pub(super) fn is_unsigned(&self) -> bool {
        matches!(self, Self::Int { unsigned: true, .. } | Self::Bit | Self::Year)
    }

    pub(super) fn is_integer(&self) -> bool {
        matches!(self, Self::Bool | Self::Int { .. } | Self::Year | Self::Bit)
    }

    pub(super) fn is_number(&self) -> bool {
        self.digits().is_some() || matches!(self, Self::Float | Self::Double)
    }

    pub(super) fn has_date(&self) -> bool {
        matches!(self, Self::Date | Self::DateTime(_))
    }

    pub(super) fn fsp(&self) -> u8 {
        if let Self::DateTime(fsp) | Self::Time(fsp) = self { *fsp } else { 0 }
    }

    pub(super) fn text(&self) -> Option<&Text> {
        if let Self::Text(text) | Self::Enum(text, _) = self { Some(text) } else { None }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Bool | Self::Int { unsigned: false, .. } => f.write_str("BIGINT"),
            Self::Int { .. } => f.write_str("BIGINT UNSIGNED"),
            Self::Year => f.write_str("YEAR"),
            Self::Bit => f.write_str("BIT"),
            Self::Decimal(digits) => write!(f, "DECIMAL({}, {})", digits.whole + digits.shown, digits.shown),
            Self::Float => f.write_str("FLOAT"),
            Self::Double => f.write_str("DOUBLE"),
            Self::Text(text) => write!(f, "text in {text}"),
            Self::Enum(_, declared) => declared.code.fmt(f),
            Self::Date => f.write_str("DATE"),
            Self::DateTime(fsp) => write!(f, "DATETIME({fsp})"),
            Self::Time(fsp) => write!(f, "TIME({fsp})"),
            Self::Json => f.write_str("JSON"),
            Self::Vector => f.write_str("VECTOR"),
        }
    }
}

/// An expression with its type in MySQL and in Arrow.
#[derive(Clone, Debug)]
pub(super) struct Typed {
    pub(super) expr: Expr,
    pub(super) ty: Type,
    pub(super) data_type: DataType,
}

impl Typed {
    /// An operation on constants is done at once, since some types depend on a constant's value.
    pub(super) fn new(expr: Expr, ty: Type) -> Self {
        Self { expr: fold(expr), data_type: ty.data_type(), ty }
    }

    pub(super) fn null() -> Self {
        Self::new(lit(ScalarValue::Null), Type::Null)
    }

    pub(super) fn bool(expr: Expr) -> Self {
        Self::new(expr, Type::Bool)
    }

    pub(super) fn int(value: i64) -> Self {
        let digits = value.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1;
        Self::new(lit(value), Type::Int { unsigned: false, digits })
    }

    pub(super) fn string(value: impl Into<String>) -> Self {
        Self::new(lit(ScalarValue::Utf8View(Some(value.into()))), Type::Text(Text::LITERAL))
    }

    pub(super) fn bytes(value: Vec<u8>) -> Self {
        Self::new(lit(ScalarValue::BinaryView(Some(value))), Type::Text(Text::LITERAL.binary()))
    }

    /// A key over the plan's rows, of which only the Arrow type matters.
    pub(super) fn key(expr: Expr, plan: &LogicalPlan) -> super::Result<Self> {
        Ok(Self { data_type: expr.get_type(plan.schema())?, expr, ty: Type::Null })
    }

    /// Another expression of the same types.
    pub(super) fn with(&self, expr: Expr) -> Self {
        Self { expr, ty: self.ty.clone(), data_type: self.data_type.clone() }
    }

    pub(super) fn constant(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    pub(super) fn constant_text(&self) -> Option<&str> {
        self.constant()?.try_as_str()?
    }

    pub(super) fn constant_int(&self) -> Option<i128> {
        match self.constant()? {
            ScalarValue::Int64(value) => value.map(i128::from),
            ScalarValue::UInt64(value) => value.map(i128::from),
            ScalarValue::Boolean(value) => value.map(i128::from),
            _ => None,
        }
    }

    /// The values in another Arrow type, which must hold them all exactly: the optimiser takes casts off.
    pub(super) fn held_as(self, data_type: &DataType) -> Expr {
        match (&self.data_type, data_type) {
            (from, to) if from == to => self.expr,
            (DataType::Boolean, to) if to.is_decimal() => {
                fold(cast(fold(cast(self.expr, DataType::Int64)), to.clone()))
            }
            (_, to) => fold(cast(self.expr, to.clone())),
        }
    }

    /// The same values as another type, which must hold them all exactly.
    pub(super) fn widened(self, ty: Type) -> Self {
        Self::new(self.held_as(&ty.data_type()), ty)
    }
}

/// One that fails is left for the run, where a `CASE` may never reach it.
pub(super) fn fold(expr: Expr) -> Expr {
    let (mut constants, mut others) = (0, 0);
    let _ = expr.apply_children(|child| {
        *if child.as_literal().is_some() { &mut constants } else { &mut others } += 1;
        Ok(TreeNodeRecursion::Continue)
    });
    if constants == 0 || others > 0 {
        return expr;
    }
    let (properties, context) = (ExecutionProps::new(), PhysicalPlanningContext::default());
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let value = create_physical_expr(&expr, &DFSchema::empty(), &properties, &context).and_then(|physical| {
        match physical.evaluate(&RecordBatch::try_new_with_options(
            Schema::empty().into(),
            Vec::new(),
            &one_row,
        )?)? {
            ColumnarValue::Scalar(value) => Ok(value),
            ColumnarValue::Array(array) => ScalarValue::try_from_array(&array, 0),
        }
    });
    value.map_or(expr, lit)
}
