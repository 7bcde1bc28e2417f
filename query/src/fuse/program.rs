//! A partial aggregate as steps of integer arithmetic, and the proof that they fit 64 bits for a pack.
//!
//! A decimal is its digits without the point, so `price * (1 - discount)` at scale 2 is
//! `price * (100 - discount)`. A step that occurs twice is kept once, and so is a total: `sum(x)` and `avg(x)`
//! share theirs, and so does `sum(x + 1)`.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::projection::ProjectionExec;
use tideline_columnar::scan::Value;

use crate::mysql::kernel::Meaning;

/// The most steps, each of which has a buffer.
const MAX_STEPS: usize = 256;

/// A set of the scan's columns, a bit for each.
pub(super) type ColumnSet = u64;

/// One vector of values. Operands are the positions of earlier steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Column(usize),
    Constant(i64),
    Add(usize, usize),
    Subtract(usize, usize),
    Multiply(usize, usize),
}

/// How a total takes in a step's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reduce {
    Sum,
    Min,
    Max,
}

/// A number kept for each group, with the count of the rows that went into it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Total {
    /// `None` if only the count is wanted.
    pub(super) of: Option<(Reduce, usize)>,
    /// A row is left out if it is NULL in any of these.
    pub(super) columns: ColumnSet,
}

/// One column of DataFusion's partial state, by the position of its total.
#[derive(Clone, Copy, Debug)]
pub(super) enum State {
    Count(usize),
    /// With a constant that it lacks for each row.
    Value(usize, i64),
}

/// The least and the greatest value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bounds(pub(super) i64, pub(super) i64);

impl Bounds {
    pub(super) fn within(self, limits: Self) -> bool {
        limits.0 <= self.0 && self.1 <= limits.1
    }

    fn multiply(self, other: Self) -> Option<Self> {
        let corners = [(self.0, other.0), (self.0, other.1), (self.1, other.0), (self.1, other.1)];
        corners.into_iter().try_fold(Self(i64::MAX, i64::MIN), |all, (left, right)| {
            left.checked_mul(right).map(|corner| Self(all.0.min(corner), all.1.max(corner)))
        })
    }

    /// What a type holds exactly. Past them, DataFusion wraps, rounds or fails.
    fn of_type(data_type: &DataType) -> Option<Self> {
        let bits = 8 * data_type.primitive_width()? as u32;
        Some(match data_type {
            DataType::Decimal128(precision, _) | DataType::Decimal256(precision, _) => {
                match 10i64.checked_pow((*precision).into()) {
                    Some(limit) => Self(1 - limit, limit - 1),
                    None => Self(i64::MIN, i64::MAX),
                }
            }
            _ if data_type.is_signed_integer() => Self(i64::MIN >> (64 - bits), i64::MAX >> (64 - bits)),
            _ if data_type.is_unsigned_integer() => Self(0, i64::MAX >> 63u32.saturating_sub(bits)),
            _ => return None,
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Program {
    /// The columns to group by.
    pub(super) keys: Vec<usize>,
    pub(super) steps: Vec<Step>,
    /// What some steps must stay within, for the type that they have in SQL.
    limits: Vec<(usize, Bounds)>,
    pub(super) totals: Vec<Total>,
    pub(super) states: Vec<State>,
}

/// A compiled expression.
#[derive(Clone, Debug)]
struct Term {
    source: Source,
    data_type: DataType,
    columns: ColumnSet,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    /// A column of the scan, of any type. It becomes a step only if its values are needed.
    Column(usize),
    Step(usize),
}

/// The digits after the point, for the types that we do arithmetic in.
fn scale(data_type: &DataType) -> Option<u32> {
    match data_type {
        DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => u32::try_from(*scale).ok(),
        _ => data_type.is_integer().then_some(0),
    }
}

/// Such a column is not kept narrow, though a step may have the type.
fn is_wide(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Decimal256(..))
}

/// The operand of a change of type.
fn converted(expr: &Arc<dyn PhysicalExpr>) -> Option<&Arc<dyn PhysicalExpr>> {
    match Meaning::of(expr) {
        Some((Meaning::Widened, [operand])) => Some(operand),
        _ => expr.downcast_ref::<CastExpr>().map(CastExpr::expr),
    }
}

fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|each| *each == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

impl Program {
    /// `None` if the aggregate, over `projections` in order over a scan of `scanned`, cannot be fused.
    pub(super) fn compile(
        scanned: &Schema,
        projections: &[&ProjectionExec],
        partial: &AggregateExec,
    ) -> Option<Self> {
        if partial.group_expr().has_grouping_set() || partial.filter_expr().iter().any(Option::is_some) {
            return None;
        }
        let mut program = Self::default();
        let mut terms = Vec::new();
        for (position, field) in scanned.fields().iter().enumerate() {
            let columns = ColumnSet::checked_shl(1, position as u32)?;
            terms.push(Term {
                source: Source::Column(position),
                data_type: field.data_type().clone(),
                columns,
            });
        }
        for projection in projections {
            let schema = projection.input().schema();
            terms = projection
                .expr()
                .iter()
                .map(|each| program.term(&each.expr, &terms, &schema))
                .collect::<Option<_>>()?;
        }
        let schema = partial.input().schema();
        for (key, _) in partial.group_expr().expr() {
            let key = program.term(key, &terms, &schema)?;
            match key.source {
                Source::Column(position) if !key.data_type.is_floating() && !is_wide(&key.data_type) => {
                    program.keys.push(position)
                }
                Source::Column(_) | Source::Step(_) => return None,
            }
        }
        for aggregate in partial.aggr_expr() {
            let [argument] = &aggregate.expressions()[..] else { return None };
            let argument = program.term(argument, &terms, &schema)?;
            program.aggregate(aggregate, &argument)?;
        }
        (program.keys.len() + program.states.len() == partial.schema().fields().len()).then_some(program)
    }

    fn aggregate(&mut self, aggregate: &AggregateFunctionExpr, argument: &Term) -> Option<()> {
        if aggregate.is_distinct() || !aggregate.order_bys().is_empty() {
            return None;
        }
        let function = aggregate.fun().inner();
        let reduce = match () {
            () if function.is::<Count>() => None,
            () if function.is::<Sum>() => Some(Reduce::Sum),
            () if function.is::<Min>() => Some(Reduce::Min),
            () if function.is::<Max>() => Some(Reduce::Max),
            () => return None,
        };
        let (mut of, mut each) = (None, 0);
        if let Some(reduce) = reduce {
            let mut step = self.values(argument)?;
            if let (Reduce::Sum, Step::Add(varying, constant)) = (reduce, self.steps[step])
                && let Step::Constant(constant) = self.steps[constant]
            {
                (step, each) = (varying, constant);
            }
            of = Some((reduce, step));
        }
        let total = intern(&mut self.totals, Total { of, columns: argument.columns });
        self.states.push(if of.is_some() { State::Value(total, each) } else { State::Count(total) });
        Some(())
    }

    fn term(&mut self, expr: &Arc<dyn PhysicalExpr>, inputs: &[Term], schema: &Schema) -> Option<Term> {
        if let Some(column) = expr.downcast_ref::<Column>() {
            return inputs.get(column.index()).cloned();
        }
        let (step, columns, data_type);
        if let Some(literal) = expr.downcast_ref::<Literal>() {
            let value = match (literal.value(), Value::at(&literal.value().to_array().ok()?, 0)?) {
                (ScalarValue::Decimal256(wide, ..), _) => (*wide)?.to_i128()?,
                (_, Value::Integer(value)) => value,
                _ => return None,
            };
            (step, columns) = (self.step(Step::Constant(value.try_into().ok()?))?, 0);
            data_type = literal.value().data_type();
        } else if let Some(converted) = converted(expr) {
            let input = self.term(converted, inputs, schema)?;
            data_type = expr.data_type(schema).ok()?;
            (step, columns) = (self.rescaled(&input, scale(&data_type)?)?, input.columns);
        } else {
            let (left, operator, right) = match (expr.downcast_ref::<BinaryExpr>(), Meaning::of(expr)) {
                (Some(binary), _) => (binary.left(), *binary.op(), binary.right()),
                (_, Some((Meaning::Checked(operator), [left, right]))) => (left, *operator, right),
                _ => return None,
            };
            let (left, right) = (self.term(left, inputs, schema)?, self.term(right, inputs, schema)?);
            data_type = expr.data_type(schema).ok()?;
            (step, columns) =
                (self.arithmetic(&left, operator, &right, &data_type)?, left.columns | right.columns);
        }
        intern(&mut self.limits, (step, Bounds::of_type(&data_type)?));
        Some(Term { source: Source::Step(step), data_type, columns })
    }

    fn arithmetic(
        &mut self,
        left: &Term,
        operator: Operator,
        right: &Term,
        result: &DataType,
    ) -> Option<usize> {
        let result = scale(result)?;
        let step = match operator {
            Operator::Plus => Step::Add(self.rescaled(left, result)?, self.rescaled(right, result)?),
            Operator::Minus => Step::Subtract(self.rescaled(left, result)?, self.rescaled(right, result)?),
            Operator::Multiply if scale(&left.data_type)? + scale(&right.data_type)? == result => {
                Step::Multiply(self.values(left)?, self.values(right)?)
            }
            _ => return None,
        };
        self.step(step)
    }

    /// A term with `target` digits after the point. Dropping digits would round, so it is not done here.
    fn rescaled(&mut self, term: &Term, target: u32) -> Option<usize> {
        let factor = 10i64.checked_pow(target.checked_sub(scale(&term.data_type)?)?)?;
        let values = self.values(term)?;
        let step = match self.steps[values] {
            _ if factor == 1 => return Some(values),
            Step::Constant(value) => Step::Constant(value.checked_mul(factor)?),
            _ => Step::Multiply(values, self.step(Step::Constant(factor))?),
        };
        self.step(step)
    }

    fn values(&mut self, term: &Term) -> Option<usize> {
        match term.source {
            Source::Step(step) => Some(step),
            Source::Column(_) if is_wide(&term.data_type) => None,
            Source::Column(position) if scale(&term.data_type).is_some() || term.data_type.is_temporal() => {
                self.step(Step::Column(position))
            }
            Source::Column(_) => None,
        }
    }

    fn step(&mut self, step: Step) -> Option<usize> {
        Some(intern(&mut self.steps, step)).filter(|position| *position < MAX_STEPS)
    }

    /// The bounds of each step in a pack, or `None` unless no step can overflow.
    pub(super) fn prove(&self, column: impl Fn(usize) -> Option<Bounds>) -> Option<Vec<Bounds>> {
        let mut all: Vec<Bounds> = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            all.push(match *step {
                Step::Column(position) => column(position)?,
                Step::Constant(value) => Bounds(value, value),
                Step::Add(a, b) => Bounds(all[a].0.checked_add(all[b].0)?, all[a].1.checked_add(all[b].1)?),
                Step::Subtract(a, b) => {
                    Bounds(all[a].0.checked_sub(all[b].1)?, all[a].1.checked_sub(all[b].0)?)
                }
                Step::Multiply(a, b) => all[a].multiply(all[b])?,
            });
        }
        self.limits.iter().all(|(step, limits)| all[*step].within(*limits)).then_some(all)
    }

    /// Whether no sum of so many rows can overflow, given the bounds of the steps.
    pub(super) fn sums_fit(&self, rows: usize, bounds: &[Bounds]) -> bool {
        self.totals.iter().all(|total| match total.of {
            Some((Reduce::Sum, step)) => bounds[step].multiply(Bounds(0, rows as i64)).is_some(),
            Some((Reduce::Min | Reduce::Max, _)) | None => true,
        })
    }
}
