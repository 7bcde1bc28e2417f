//! The last row of `EXPLAIN ANALYZE`: where the time before the plan went, and the sums of its scans.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::analyze::AnalyzeExec;
use futures::{Stream, StreamExt, stream};
use tideline_learner::status::Brief;

use super::Run;
use crate::Error;

impl Run {
    /// What follows the rows of `plan`: nothing, unless it is an `EXPLAIN ANALYZE`.
    pub(crate) fn epilogue(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        safe_ts_wait: Duration,
    ) -> impl Stream<Item = Result<RecordBatch, Error>> + use<> {
        let (queue_time, safe_ts_wait) = (Brief(self.queue_time), Brief(safe_ts_wait));
        stream::iter(plan.is::<AnalyzeExec>().then(|| plan.clone())).map(move |plan| {
            let sum = |name| sum(plan.as_ref(), name);
            let (read, skipped) =
                (sum("packs_whole") + sum("packs_masked"), sum("packs_invisible") + sum("packs_pruned"));
            let summary = format!(
                "queue_time={queue_time}, safe_ts_wait={safe_ts_wait}, packs_read={read}, \
                 packs_skipped={skipped}, rows_masked={}",
                sum("rows_masked")
            );
            let columns =
                ["Summary", &summary].map(|text| Arc::new(StringArray::from(vec![text])) as ArrayRef);
            Ok(RecordBatch::try_new(plan.schema(), columns.into())?)
        })
    }
}

fn sum(plan: &dyn ExecutionPlan, name: &str) -> usize {
    let own = plan.metrics().and_then(|metrics| metrics.sum_by_name(name)).map_or(0, |sum| sum.as_usize());
    own + plan.children().into_iter().map(|child| sum(child.as_ref(), name)).sum::<usize>()
}
