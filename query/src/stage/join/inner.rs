//! An inner join of any number of inputs, in an order that is chosen as they are read.
//!
//! The input that promises the fewest rows is read first, joined
//! to whichever earlier *parts* cannot multiply its rows, and held as a new part. Its keys go to the scans that
//! have yet to start, which lowers what those promise. The last input is never held: it streams past every part.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::error::Result;

use super::condition::Condition;
use super::graph::{Class, Graph};
use super::index::Held;
use super::{Kind, Pairing, Source};
use crate::stage::estimate::restrict;
use crate::stage::flow::{self, Flow};
use crate::stage::{Estimate, Expr, Plan, Run, Stage};
use crate::{Error, scan};

/// A part with at most this many rows for each key does not multiply those that it is joined to. A set that
/// is not exact counts a few keys too little.
const NO_FAN_OUT: f64 = 1.1;
/// The rows for each key that a part is taken to have if its keys cannot be counted.
const UNKNOWN_FAN_OUT: f64 = 2.0;
/// A part that shares no class with a stream is joined to it after all that do.
const UNRELATED_FAN_OUT: f64 = 1e30;

/// The stage for `plan`, if that is some inner joins.
pub(in crate::stage) fn inner(plan: &Plan) -> Option<(Arc<dyn Stage>, Vec<Plan>)> {
    Graph::of(plan).map(|(graph, inputs)| (Arc::new(graph) as _, inputs))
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
    /// The matches for each row with `columns` that has any.
    fn fan_out(&self, columns: &[Class]) -> Result<f64> {
        let (rows, mut least) = (self.rows.rows() as f64, UNRELATED_FAN_OUT);
        for (key, _) in self.shared(columns) {
            let set = self.rows.key_set(key)?;
            least = least.min(set.map_or(UNKNOWN_FAN_OUT, |set| rows / set.count().max(1) as f64));
        }
        Ok(least)
    }
}

impl Graph {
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
                schema: flow::unnamed(columns.iter().map(|class| self.fields[*class].0.data_type())),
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
}

#[async_trait]
impl Stage for Graph {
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
        Err(Error::internal("a join has no input").into())
    }
}

/// The part that gives rows with `columns` the fewest matches, if those are at most `most`.
fn least_fan_out(parts: &[Part<Held>], columns: &[Class], mut most: f64) -> Result<Option<usize>> {
    let mut least = None;
    for (at, part) in parts.iter().enumerate() {
        if let Some(fan_out) = Some(part.fan_out(columns)?).filter(|fan_out| *fan_out <= most) {
            (least, most) = (Some(at), fan_out);
        }
    }
    Ok(least)
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |class| {
            self.fields.iter().filter(move |(_, own)| *own == class).map(|(it, _)| it.name().as_str())
        };
        let classes = (0..self.fields.len()).map(|class| Vec::from_iter(names(class)));
        write!(f, "inputs={}", self.inputs.len())?;
        scan::list(f, "on", classes.filter(|names| names.len() > 1).map(|names| names.join(" = ")))?;
        scan::list(f, "filters", self.expressions())
    }
}
