//! Guesses at what a plan will give, and the way down it for the keys that a join has found.
//!
//! A guess only chooses the order of work. Keys only drop rows that the join would drop: a scan may ignore them.

use std::sync::Arc;

use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use tideline_columnar::scan::KeySet;

use super::{Expr, StageExec};
use crate::fuse::FusedAggregateExec;
use crate::scan::ScanExec;

/// The share of rows that pass a filter that no scan evaluates.
const FILTER_SHARE: f64 = 0.3;
/// The rows of a source that has no statistics.
const UNKNOWN_ROWS: f64 = 1000.0;

#[derive(Clone, Debug)]
pub(crate) struct Estimate {
    pub(crate) rows: f64,
    /// The rows that there would be with no filter. At least 1.
    pub(crate) whole: f64,
    /// The most rows that a grouping takes in on the way.
    pub(crate) grouped: f64,
    /// How many values each column would have with no filter.
    pub(crate) distinct: Vec<f64>,
}

impl Estimate {
    pub(super) fn of(plan: &dyn ExecutionPlan) -> Self {
        if let Some(scan) = plan.downcast_ref::<ScanExec>() {
            return scan.estimate();
        }
        let inputs = Vec::from_iter(plan.children().into_iter().map(|input| Self::of(input.as_ref())));
        if let Some(exec) = plan.downcast_ref::<StageExec>() {
            return exec.stage.estimate(&inputs);
        }
        let sum = |of: fn(&Self) -> f64| inputs.iter().map(of).reduce(|a, b| a + b).unwrap_or(UNKNOWN_ROWS);
        let (mut rows, mut whole) = (sum(|input| input.rows), sum(|input| input.whole));
        if let Some(fused) = plan.downcast_ref::<FusedAggregateExec>() {
            (rows, whole) = (fused.estimated_groups() as f64, fused.estimated_groups() as f64);
        } else if plan.downcast_ref::<AggregateExec>().is_some_and(|it| it.group_expr().is_empty()) {
            (rows, whole) = (1.0, 1.0);
        } else if plan.is::<FilterExec>() {
            rows *= FILTER_SHARE;
        }
        let distinct = |column| match sources(plan, column)[..] {
            [(input, column)] => inputs[input].distinct[column],
            _ => whole,
        };
        Self {
            rows: plan.fetch().map_or(rows, |fetch| rows.min(fetch as f64)),
            whole,
            grouped: inputs.iter().map(|input| input.grouped).fold(0.0, f64::max),
            distinct: (0..plan.schema().fields().len()).map(distinct).collect(),
        }
    }

    /// What it costs to read this first, before the keys of the others can cut it down.
    pub(super) fn weight(&self) -> f64 {
        (self.rows * self.rows.max(self.grouped)).sqrt()
    }

    pub(super) fn share(&self) -> f64 {
        (self.rows / self.whole).min(1.0)
    }
}

/// Lets the scans under `plan`, which has not started, drop the rows whose value in `column` is not among `keys`.
/// About `share` of the rows are expected to stay.
pub(super) fn restrict(plan: &dyn ExecutionPlan, column: usize, keys: &Arc<KeySet>, share: f64) {
    match plan.downcast_ref::<ScanExec>() {
        // A limit must count the rows as they are.
        _ if plan.fetch().is_some() => {}
        Some(scan) => scan.restrict(column, keys, share),
        None => {
            for (input, column) in sources(plan, column) {
                restrict(plan.children()[input].as_ref(), column, keys, share);
            }
        }
    }
}

/// As [`Stage::sources`](super::Stage::sources), for any operator.
fn sources(plan: &dyn ExecutionPlan, column: usize) -> Vec<(usize, usize)> {
    if let Some(exec) = plan.downcast_ref::<StageExec>() {
        exec.stage.sources(column)
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let position = position(&projection.expr()[column].expr, &projection.input().schema());
        Vec::from_iter(position.map(|position| (0, position)))
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        vec![(0, filter.projection().as_ref().map_or(column, |kept| kept[column]))]
    } else if plan.is::<CooperativeExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<RepartitionExec>()
        || plan.is::<UnionExec>()
    {
        (0..plan.children().len()).map(|input| (input, column)).collect()
    } else {
        Vec::new()
    }
}

/// The column whose values `expr` has, maybe as wider integers.
pub(super) fn position(expr: &Expr, schema: &arrow::datatypes::Schema) -> Option<usize> {
    let Some(cast) = expr.downcast_ref::<CastExpr>() else {
        return expr.downcast_ref::<Column>().map(Column::index);
    };
    let position = position(cast.expr(), schema)?;
    let (from, to) = (schema.field(position).data_type(), cast.cast_type());
    let keeps_sign = to.is_signed_integer() || from.is_unsigned_integer();
    (from.is_integer() && to.is_integer() && keeps_sign && from.primitive_width() < to.primitive_width())
        .then_some(position)
}
