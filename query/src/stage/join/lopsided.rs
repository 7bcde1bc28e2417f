//! Outer joins and those of `EXISTS`, which keep the rows of one input and ask the other about them.
//!
//! The input that promises fewer rows is held. The keys of the kept one always cut the other down. Those of the
//! other cut the kept one down only where a row without a match is dropped.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::JoinType;
use datafusion::error::Result;
use futures::{StreamExt, stream};

use super::condition::Condition;
use super::graph::choice;
use super::index::{Held, Index};
use super::{Kind, Pairing, Source, keyed, probe};
use crate::scan;
use crate::stage::estimate::restrict;
use crate::stage::flow::{self, Flow};
use crate::stage::{Estimate, Expr, Plan, Run, Stage, types};

const KEPT: usize = 0;
const OTHER: usize = 1;
/// The share of rows that are taken to have no match.
const UNMATCHED_SHARE: f64 = 0.5;
/// If more kept rows than this share a key, each row of the other input would visit them all for nothing.
const LONG_BUCKET: u32 = 64;
const BATCH_ROWS: usize = 1 << 14;

/// An input and a column of it, or `None` for the mark.
type Place = Option<(usize, usize)>;

struct Lopsided {
    kind: Kind,
    keys: [Vec<usize>; 2],
    conditions: Vec<Condition<Place>>,
    output: Vec<Place>,
    schema: SchemaRef,
    on: Vec<String>,
}

/// The stage for `plan`, if that is such a join, or a choice of its columns.
pub(in crate::stage) fn lopsided(plan: &Plan) -> Option<(Arc<dyn Stage>, Vec<Plan>)> {
    let (joined, positions) =
        choice(plan).unwrap_or_else(|| (plan, (0..plan.schema().fields().len()).collect()));
    let (join, keys) = keyed(joined)?;
    let (kind, left, right) = match join.join_type() {
        JoinType::Left => (Kind::Outer, KEPT, OTHER),
        JoinType::Right => (Kind::Outer, OTHER, KEPT),
        JoinType::LeftSemi => (Kind::Semi, KEPT, OTHER),
        JoinType::LeftAnti => (Kind::Anti, KEPT, OTHER),
        JoinType::LeftMark => (Kind::Mark, KEPT, OTHER),
        _ => return None,
    };
    let (left_keys, right_keys) = keys.into_iter().unzip();
    let (mut keys, mut inputs) = ([left_keys, right_keys], vec![join.left().clone(), join.right().clone()]);
    keys.swap(KEPT, left);
    inputs.swap(KEPT, left);
    let place = |position: usize| match position.checked_sub(join.left().schema().fields().len()) {
        None => Some((left, position)),
        Some(position) => (kind == Kind::Outer).then_some((right, position)),
    };
    let stage = Lopsided {
        kind,
        keys,
        conditions: Condition::of(join.filter(), |at| Some((left, at)), |at| Some((right, at))),
        output: positions.into_iter().map(place).collect(),
        schema: flow::unnamed(types(&plan.schema())),
        on: join.on().iter().map(|(left, right)| format!("{left} = {right}")).collect(),
    };
    Some((Arc::new(stage), inputs))
}

impl Lopsided {
    fn pairing(&self, held: usize) -> Arc<Pairing> {
        let source = |place: Place| match place {
            Some((input, column)) if input == held => Source::Held(column),
            Some((_, column)) => Source::Streamed(column),
            None => Source::Mark,
        };
        Arc::new(Pairing {
            kind: self.kind,
            is_held_kept: held == KEPT,
            held_keys: self.keys[held].clone(),
            streamed_keys: self.keys[1 - held].clone(),
            conditions: self.conditions.iter().map(|condition| condition.map(source)).collect(),
            output: self.output.iter().copied().map(source).collect(),
            schema: self.schema.clone(),
        })
    }
}

#[async_trait]
impl Stage for Lopsided {
    fn name(&self) -> &'static str {
        "LopsidedJoinExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.conditions.iter().map(|condition| condition.expr.clone()).collect()
    }

    fn estimate(&self, inputs: &[Estimate]) -> Estimate {
        let (kept, other) = (&inputs[KEPT], &inputs[OTHER]);
        let (rows, whole) = match self.kind {
            Kind::Inner | Kind::Outer => {
                (kept.rows.max(other.rows * kept.share()), kept.whole.max(other.whole))
            }
            Kind::Semi => (kept.rows * other.share(), kept.whole),
            Kind::Anti => (kept.rows * UNMATCHED_SHARE, kept.whole),
            Kind::Mark => (kept.rows, kept.whole),
        };
        let distinct = |place: &Place| place.map_or(2.0, |(input, column)| inputs[input].distinct[column]);
        let grouped = kept.grouped.max(other.grouped);
        Estimate { rows, whole, grouped, distinct: self.output.iter().map(distinct).collect() }
    }

    fn sources(&self, column: usize) -> Vec<(usize, usize)> {
        Vec::from_iter(self.output[column].filter(|(input, _)| *input == KEPT))
    }

    async fn open(self: Arc<Self>, inputs: Vec<Plan>, run: Run) -> Result<Flow> {
        let estimates = [KEPT, OTHER].map(|input| Estimate::of(inputs[input].as_ref()));
        let first = if estimates[KEPT].weight() < estimates[OTHER].weight() { KEPT } else { OTHER };
        let (second, held) = (1 - first, Held::of(Flow::of(&inputs[first], &run)?, &run).await?);
        run.count("rows_held", held.rows());
        if first == KEPT || self.kind == Kind::Semi {
            if held.rows() == 0 {
                return Ok(Flow::empty());
            }
            for (&key, &column) in self.keys[first].iter().zip(&self.keys[second]) {
                let Some(keys) = held.key_set(key)? else { continue };
                let domain = estimates[first].distinct[key].min(estimates[second].distinct[column]).max(1.0);
                restrict(inputs[second].as_ref(), column, keys, keys.count() as f64 / domain);
            }
        }
        let streamed = Flow::of(&inputs[second], &run)?;
        let index = match held {
            Held::Memory(rows) if first == KEPT && self.kind != Kind::Outer => {
                Index::new(rows, &self.keys[KEPT])?
            }
            held => return self.pairing(first).join(held, streamed, 0, run).await,
        };
        if index.longest_bucket() <= LONG_BUCKET {
            return Ok(probe::start(index, self.pairing(KEPT), streamed));
        }
        run.count("sides_swapped", 1);
        let (schema, rows) = (index.rows.batch.schema(), index.rows.batch.num_rows());
        let slice = move |start| Ok(index.rows.batch.slice(start, BATCH_ROWS.min(rows - start)));
        let kept =
            Flow { schema, streams: vec![stream::iter((0..rows).step_by(BATCH_ROWS)).map(slice).boxed()] };
        self.pairing(OTHER).join(Held::of(streamed, &run).await?, kept, 0, run).await
    }
}

impl fmt::Display for Lopsided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kind={:?}", self.kind)?;
        scan::list(f, "on", &self.on)?;
        scan::list(f, "filters", self.expressions())
    }
}
