//! An inner join of any number of inputs, in an order that is chosen as they are read.
//!
//! Columns that must be equal are one *class*. The input that promises the fewest rows is read first, joined
//! to whichever earlier *parts* cannot multiply its rows, and held as a new part. Its keys go to the scans that
//! have yet to start, which lowers what those promise. The last input is never held: it streams past every part.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use async_trait::async_trait;
use datafusion::common::JoinType;
use datafusion::error::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::condition::Condition;
use super::index::Held;
use super::{Kind, Pairing, Source, keyed};
use crate::stage::estimate::restrict;
use crate::stage::flow::{self, Flow};
use crate::stage::{Estimate, Expr, Plan, Run, Stage};
use crate::{Error, scan};

/// A part with at most this many rows for each key does not multiply those that it is joined to. A set that
/// is not exact counts a few keys too little.
const NO_FAN_OUT: f64 = 1.1;
/// The rows for each key that a part is taken to have if its keys cannot be counted.
const UNKNOWN_FAN_OUT: f64 = 2.0;

/// The number of the first column of a class, counted through all inputs.
type Class = usize;

#[derive(Default)]
struct InnerJoin {
    /// For each input, the class of each column. No input has one twice.
    inputs: Vec<Vec<Class>>,
    /// By number.
    fields: Vec<FieldRef>,
    conditions: Vec<Condition<Class>>,
    output: Vec<Class>,
}

/// The stage for `plan`, if that is some inner joins under nothing but filters and choices of columns.
pub(in crate::stage) fn inner(plan: &Plan) -> Option<(Arc<dyn Stage>, Vec<Plan>)> {
    let (mut join, mut inputs, mut equal) = (InnerJoin::default(), Vec::new(), Vec::new());
    join.output = is_joined(plan).then(|| join.absorb(plan, &mut inputs, &mut equal))?;
    let mut classes = Vec::from_iter(0..join.fields.len());
    for (left, right) in equal {
        join.equate(&mut classes, left, right);
    }
    join.inputs.iter_mut().chain([&mut join.output]).flatten().for_each(|column| *column = classes[*column]);
    join.conditions.iter_mut().for_each(|condition| *condition = condition.map(|column| classes[column]));
    Some((Arc::new(join), inputs))
}

/// The input of a projection that only chooses columns, and their positions.
pub(super) fn choice(plan: &Plan) -> Option<(&Plan, Vec<usize>)> {
    let projection = plan.downcast_ref::<ProjectionExec>()?;
    let positions =
        projection.expr().iter().map(|each| each.expr.downcast_ref::<Column>().map(Column::index));
    Some((projection.input(), positions.collect::<Option<_>>()?))
}

fn plain_filter(plan: &Plan) -> Option<&FilterExec> {
    plan.downcast_ref::<FilterExec>().filter(|filter| filter.projection().is_none() && plan.fetch().is_none())
}

fn is_joined(plan: &Plan) -> bool {
    match choice(plan).map(|(input, _)| input).or_else(|| plain_filter(plan).map(FilterExec::input)) {
        Some(input) => is_joined(input),
        None => keyed(plan).is_some_and(|(join, _)| *join.join_type() == JoinType::Inner),
    }
}

/// Some inputs, joined.
struct Part<T> {
    rows: T,
    inputs: BTreeSet<usize>,
    columns: Vec<Class>,
}

impl<T> Part<T> {
    fn position(&self, class: Class) -> Option<usize> {
        self.columns.iter().position(|each| *each == class)
    }

    /// Each class that it has in common with `columns`, by its position here and there.
    fn shared(&self, columns: &[Class]) -> impl Iterator<Item = (usize, usize)> {
        columns.iter().enumerate().filter_map(|(there, class)| Some((self.position(*class)?, there)))
    }
}

impl Part<Held> {
    /// The matches for each row with `columns` that has any. `None` if they share no class.
    fn fan_out(&self, columns: &[Class]) -> Result<Option<f64>> {
        let mut least = None;
        for (key, _) in self.shared(columns) {
            let set = self.rows.key_set(key)?;
            let each = set.map_or(UNKNOWN_FAN_OUT, |set| self.rows.rows() as f64 / set.count().max(1) as f64);
            least = Some(each.min(least.unwrap_or(each)));
        }
        Ok(least)
    }
}

impl InnerJoin {
    /// Returns the numbers of the plan's columns.
    fn absorb(&mut self, plan: &Plan, inputs: &mut Vec<Plan>, equal: &mut Vec<(usize, usize)>) -> Vec<usize> {
        if !is_joined(plan) {
            let columns = Vec::from_iter((self.fields.len()..).take(plan.schema().fields().len()));
            self.fields.extend(plan.schema().fields().iter().cloned());
            self.inputs.push(columns.clone());
            inputs.push(plan.clone());
            columns
        } else if let Some((input, positions)) = choice(plan) {
            let columns = self.absorb(input, inputs, equal);
            positions.into_iter().map(|position| columns[position]).collect()
        } else if let Some(filter) = plain_filter(plan) {
            let columns = self.absorb(filter.input(), inputs, equal);
            self.conditions.extend(Condition::split(filter.predicate(), &plan.schema(), |at| columns[at]));
            columns
        } else {
            let (join, keys) = keyed(plan).expect("it is joined");
            let (left, right) =
                (self.absorb(join.left(), inputs, equal), self.absorb(join.right(), inputs, equal));
            equal.extend(keys.into_iter().map(|keys| (left[keys.0], right[keys.1])));
            self.conditions.extend(Condition::of(join, |at| left[at], |at| right[at]));
            [left, right].concat()
        }
    }

    /// Makes one class of two. If some input has both, a condition says that they are equal instead.
    fn equate(&mut self, classes: &mut [Class], left: usize, right: usize) {
        let (first, last) = (classes[left].min(classes[right]), classes[left].max(classes[right]));
        let has = |input: &[usize], class| input.iter().any(|column| classes[*column] == class);
        if first != last && self.inputs.iter().any(|input| has(input, first) && has(input, last)) {
            let schema = Schema::new([left, right].map(|column| self.fields[column].clone()).to_vec());
            let column = |at: usize| Arc::new(Column::new(schema.field(at).name(), at));
            let expr: Expr = Arc::new(BinaryExpr::new(column(0), Operator::Eq, column(1)));
            self.conditions.extend(Condition::split(&expr, &schema, |at| [left, right][at]));
        } else {
            classes.iter_mut().filter(|class| **class == last).for_each(|class| *class = first);
        }
    }

    /// Joins two parts under those of the `pending` conditions that they have the columns for.
    async fn pair(
        &self,
        held: Part<Held>,
        streamed: Part<Flow>,
        pending: &mut Vec<Condition<Class>>,
        run: &Run,
    ) -> Result<Part<Flow>> {
        let pairing = {
            let source = |class| {
                streamed
                    .position(class)
                    .map(Source::Streamed)
                    .or_else(|| held.position(class).map(Source::Held))
            };
            let ready = pending.extract_if(.., |it| it.columns.iter().all(|class| source(*class).is_some()));
            let conditions = ready.map(|it| it.map(|class| source(class).expect("it is ready"))).collect();
            let inputs = &held.inputs | &streamed.inputs;
            let others = self.inputs.iter().enumerate().filter(|(input, _)| !inputs.contains(input));
            let users = others.map(|(_, columns)| columns).chain(pending.iter().map(|it| &it.columns));
            let needed = BTreeSet::from_iter(users.chain([&self.output]).flatten().copied());
            let mut columns: Vec<_> = needed.into_iter().filter(|class| source(*class).is_some()).collect();
            if inputs.len() == self.inputs.len() {
                columns.clone_from(&self.output);
            }
            let (held_keys, streamed_keys) = held.shared(&streamed.columns).unzip();
            let pairing = Pairing {
                kind: Kind::Inner,
                is_held_kept: false,
                held_keys,
                streamed_keys,
                conditions,
                output: columns.iter().filter_map(|class| source(*class)).collect(),
                schema: flow::unnamed(columns.iter().map(|class| self.fields[*class].data_type())),
            };
            Part { rows: Arc::new(pairing), inputs, columns }
        };
        let rows = pairing.rows.join(held.rows, streamed.rows, 0, run.clone()).await?;
        Ok(Part { rows, inputs: pairing.inputs, columns: pairing.columns })
    }

    /// The fewest values that a class has in any input, before filters.
    fn domain(&self, class: Class, estimates: &[Estimate]) -> f64 {
        let members = self.members(class).map(|(input, column)| estimates[input].distinct[column]);
        members.fold(f64::MAX, f64::min).max(1.0)
    }

    fn members(&self, class: Class) -> impl Iterator<Item = (usize, usize)> {
        let member = move |(input, columns): (usize, &Vec<Class>)| {
            Some((input, columns.iter().position(|each| *each == class)?))
        };
        self.inputs.iter().enumerate().filter_map(member)
    }
}

#[async_trait]
impl Stage for InnerJoin {
    fn name(&self) -> &'static str {
        "InnerJoinExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.conditions.iter().map(|condition| condition.expr.clone()).collect()
    }

    /// Takes each row of the largest input to have one match in each other, before filters.
    fn estimate(&self, inputs: &[Estimate]) -> Estimate {
        let most = |of: fn(&Estimate) -> f64| inputs.iter().map(of).fold(0.0, f64::max);
        let whole = most(|input| input.whole);
        Estimate {
            rows: whole * inputs.iter().map(Estimate::share).product::<f64>(),
            whole,
            grouped: most(|input| input.grouped),
            distinct: self.output.iter().map(|class| self.domain(*class, inputs)).collect(),
        }
    }

    fn sources(&self, column: usize) -> Vec<(usize, usize)> {
        self.members(self.output[column]).collect()
    }

    async fn open(self: Arc<Self>, inputs: Vec<Plan>, run: Run) -> Result<Flow> {
        let mut estimates = Vec::from_iter(inputs.iter().map(|input| Estimate::of(input.as_ref())));
        let (mut waiting, mut pending) = (BTreeSet::from_iter(0..inputs.len()), self.conditions.clone());
        let mut parts: Vec<Part<Held>> = Vec::new();
        while let Some(&next) =
            waiting.iter().min_by(|a, b| estimates[**a].weight().total_cmp(&estimates[**b].weight()))
        {
            waiting.remove(&next);
            let rows = Flow::of(&inputs[next], &run)?;
            let mut part = Part { rows, inputs: [next].into(), columns: self.inputs[next].clone() };
            let most = if waiting.is_empty() { f64::MAX } else { NO_FAN_OUT };
            while let Some(at) = least_fan_out(&parts, &part.columns, most)? {
                part = self.pair(parts.swap_remove(at), part, &mut pending, &run).await?;
            }
            if part.inputs.len() == inputs.len() {
                return Ok(part.rows);
            }
            let part =
                Part { rows: Held::of(part.rows, &run).await?, inputs: part.inputs, columns: part.columns };
            run.count("rows_held", part.rows.rows());
            if part.rows.rows() == 0 {
                return Ok(Flow::empty());
            }
            for &input in &waiting {
                for (key, column) in part.shared(&self.inputs[input]) {
                    let Some(keys) = part.rows.key_set(key)? else { continue };
                    let share = keys.count() as f64 / self.domain(part.columns[key], &estimates);
                    restrict(inputs[input].as_ref(), column, keys, share);
                    estimates[input] = Estimate::of(inputs[input].as_ref());
                }
            }
            parts.push(part);
        }
        Err(Error::internal("the inputs of a join are not connected").into())
    }
}

/// The part that gives rows with `columns` the fewest matches, if those are at most `most`.
fn least_fan_out(parts: &[Part<Held>], columns: &[Class], mut most: f64) -> Result<Option<usize>> {
    let mut least = None;
    for (at, part) in parts.iter().enumerate() {
        if let Some(fan_out) = part.fan_out(columns)?.filter(|fan_out| *fan_out <= most) {
            (least, most) = (Some(at), fan_out);
        }
    }
    Ok(least)
}

impl fmt::Display for InnerJoin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |(input, column): (usize, usize)| {
            self.fields[self.inputs[..input].iter().map(Vec::len).sum::<usize>() + column].name().as_str()
        };
        let classes = (0..self.fields.len()).map(|class| Vec::from_iter(self.members(class).map(name)));
        write!(f, "inputs={}", self.inputs.len())?;
        scan::list(f, "on", classes.filter(|names| names.len() > 1).map(|names| names.join(" = ")))?;
        scan::list(f, "filters", self.expressions())
    }
}
