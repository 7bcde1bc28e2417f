//! Joins on equal keys. One side is held and indexed, and the other streams past it.
//!
//! [`inner`] joins any number of inputs in the order that it finds best, and [`lopsided`] is every other kind.
//! Both are made of [`Pairing`]s. If the side to hold does not fit in memory, both sides are dealt into files
//! by a hash of their keys, and each two files are joined by themselves.

mod condition;
mod graph;
mod index;
mod inner;
mod lopsided;
mod probe;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::NullEquality;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::HashJoinExec;
use futures::FutureExt;
use futures::future::BoxFuture;

use self::condition::Condition;
use self::index::{Held, Index};
pub(super) use self::inner::inner;
pub(super) use self::lopsided::lopsided;
use super::flow::Flow;
use super::pile::{self, Pile, SPILLED_PARTS};
use super::{Plan, Run};
use crate::{Error, ErrorKind};

/// How many times rows are dealt before it is clear that one key has too many.
const MAX_DEALS: u64 = 3;

/// A column of the rows that a pairing makes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Held(usize),
    Streamed(usize),
    /// Whether the row that is kept has a match.
    Mark,
}

/// What becomes of the rows of one side, the *kept* one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// Each comes once with each match.
    Inner,
    /// The same, or once with NULLs if it has no match.
    Outer,
    /// Each comes once, if it has a match.
    Semi,
    /// Each comes once, if it has none.
    Anti,
    /// Each comes once.
    Mark,
}

/// One join of two sides.
struct Pairing {
    kind: Kind,
    is_held_kept: bool,
    held_keys: Vec<usize>,
    streamed_keys: Vec<usize>,
    /// What a match must satisfy, besides having equal keys.
    conditions: Vec<Condition<Source>>,
    output: Vec<Source>,
    schema: SchemaRef,
}

impl Pairing {
    /// `deals` says how often these rows have been dealt.
    fn join(
        self: Arc<Self>,
        held: Held,
        streamed: Flow,
        deals: u64,
        run: Run,
    ) -> BoxFuture<'static, Result<Flow>> {
        let join = async move {
            let pile = match held {
                Held::Memory(rows) => {
                    return Ok(probe::start(Index::new(rows, &self.held_keys)?, self, streamed));
                }
                Held::Disk(pile) if deals < MAX_DEALS => pile,
                Held::Disk(_) => {
                    let message =
                        "a join has more rows with one key than fit in memory; raise --memory-limit";
                    return Err(Error::new(ErrorKind::Exhausted, message).into());
                }
            };
            run.count("joins_dealt", 1);
            let deal = |flow, keys: &[usize]| {
                let keys = keys.to_vec();
                let by_hash = move |batch: &RecordBatch| {
                    let hashes =
                        pile::hashes(keys.iter().map(|key| batch.column(*key)), batch.num_rows(), deals + 1)?;
                    Ok(pile::parts_by(&hashes, SPILLED_PARTS))
                };
                Pile::deal(flow, (SPILLED_PARTS, true), by_hash, &run)
            };
            let held = deal(pile.into_flow(1)?, &self.held_keys).await?;
            let streamed = deal(streamed, &self.streamed_keys).await?;
            let job = |(held, streamed): (Pile, Pile)| {
                let (pairing, run) = (self.clone(), run.clone());
                async move {
                    let held = Held::of(held.into_flow(1)?, &run).await?;
                    Ok(pairing.join(held, streamed.into_flow(1)?, deals + 1, run).await?.into_stream())
                }
            };
            let pairs =
                held.into_iter().zip(streamed).filter(|(held, streamed)| held.rows + streamed.rows > 0);
            Ok(Flow::of_jobs(
                self.schema.clone(),
                pairs.map(job).collect(),
                if deals == 0 { run.threads } else { 1 },
            ))
        };
        join.boxed()
    }
}

/// DataFusion's join with the positions of its keys on the left and on the right, if a pairing can do its work.
fn keyed(plan: &Plan) -> Option<(&HashJoinExec, Vec<(usize, usize)>)> {
    let join = plan.downcast_ref::<HashJoinExec>()?;
    let is_plain = join.null_equality() == NullEquality::NullEqualsNothing
        && !join.null_aware
        && !join.contains_projection()
        && plan.fetch().is_none();
    let schemas = (join.left().schema(), join.right().schema());
    let positions = |(left, right): &(super::Expr, super::Expr)| {
        let (left, right) = (left.downcast_ref::<Column>()?.index(), right.downcast_ref::<Column>()?.index());
        let data_type = schemas.0.field(left).data_type();
        // The two zeros of a float are equal, and differ.
        let is_comparable = !data_type.is_floating() && !data_type.is_nested() && !data_type.is_null();
        (is_plain && is_comparable && data_type == schemas.1.field(right).data_type())
            .then_some((left, right))
    };
    Some((join, join.on().iter().map(positions).collect::<Option<_>>()?))
}
