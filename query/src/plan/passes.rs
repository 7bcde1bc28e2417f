//! Chooses the optimiser passes by the shape of the plan.
//!
//! DataFusion's full lists take longer than many of our scans. A plan that is a chain of filters, projections,
//! aggregates, sorts and limits over one table skips the passes for joins, unions, subqueries and windows.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{Analyzer, Optimizer, OptimizerContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use crate::Error;
use crate::fuse::{self, FusedAggregateExec};
use crate::scan::ScanExec;
use crate::stage::{self, StageExec};
use crate::table::is_subquery;

const SIMPLIFIER: &str = "simplify_expressions";

/// The logical passes that can help a chain. One round of them is enough.
const CHAIN_PASSES: [&str; 9] = [
    "eliminate_duplicated_expr",
    "eliminate_filter",
    "eliminate_limit",
    "push_down_limit",
    "push_down_filter",
    "single_distinct_aggregation_to_group_by",
    "eliminate_group_by_constant",
    "common_sub_expression_eliminate",
    "optimize_projections",
];

/// The physical passes that cannot help a chain.
const BRANCH_PASSES: [&str; 7] = [
    "aggregate_statistics",
    "join_selection",
    "WindowTopN",
    "LimitPushPastWindows",
    "HashJoinBuffering",
    "TopKRepartition",
    "PushdownSort",
];

pub(super) struct LogicalPasses {
    analyzer: Analyzer,
    all: Optimizer,
    chain: Optimizer,
}

impl LogicalPasses {
    pub(super) fn new() -> Self {
        let mut all = Optimizer::new();
        // The binder has folded constants, and has rules of its own for conditions.
        all.rules.retain(|rule| rule.name() != SIMPLIFIER);
        let chain = all.rules.iter().filter(|rule| CHAIN_PASSES.contains(&rule.name())).cloned().collect();
        Self { analyzer: Analyzer::new(), all, chain: Optimizer::with_rules(chain) }
    }

    pub(super) fn optimize(&self, plan: LogicalPlan, options: &Arc<ConfigOptions>) -> Result<LogicalPlan> {
        let plan = self.analyzer.execute_and_check(plan, options, |_, _| {})?;
        let context = OptimizerContext::new_with_config_options(options.clone());
        if is_logical_chain(&plan)? {
            return self.chain.optimize(plan, &context.with_max_passes(1), |_, _| {});
        }
        let plan = self.all.optimize(plan, &context, |_, _| {})?;
        plan.apply_with_subqueries(|node| node.apply_expressions(|root| root.apply(refuse_correlation)))?;
        Ok(plan)
    }
}

/// A subquery that uses the enclosing query's columns runs only as a join.
fn refuse_correlation(expr: &Expr) -> Result<TreeNodeRecursion> {
    match expr {
        Expr::OuterReferenceColumn(..) | Expr::Exists(_) => {
            Err(Error::unsupported("a correlated subquery of this form is not supported; write it as a join")
                .into())
        }
        _ => Ok(TreeNodeRecursion::Continue),
    }
}

fn is_logical_chain(plan: &LogicalPlan) -> Result<bool> {
    use LogicalPlan::{Aggregate, EmptyRelation, Filter, Limit, Projection, Sort, SubqueryAlias, TableScan};
    let branches = plan.exists(|node| {
        let mut branches = !matches!(
            node,
            Aggregate(_)
                | EmptyRelation(_)
                | Filter(_)
                | Limit(_)
                | Projection(_)
                | Sort(_)
                | SubqueryAlias(_)
                | TableScan(_)
        );
        node.apply_expressions(|expr| {
            branches |= expr.exists(|expr| Ok(is_subquery(expr)))?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(branches)
    })?;
    Ok(!branches)
}

/// Fuses aggregates into scans and makes stages, and then runs those of DataFusion's passes that can still help.
#[derive(Debug)]
pub(super) struct PhysicalPasses(PhysicalOptimizer);

impl PhysicalPasses {
    pub(super) fn new() -> Self {
        Self(PhysicalOptimizer::new())
    }
}

impl PhysicalOptimizerRule for PhysicalPasses {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        options: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut plan = stage::make_stages(fuse::fuse_aggregates(plan)?)?;
        if is_settled(&plan) {
            return Ok(plan);
        }
        let chain = is_physical_chain(&plan);
        for rule in self.0.rules.iter().filter(|rule| !(chain && BRANCH_PASSES.contains(&rule.name()))) {
            plan = rule.optimize(plan, options)?;
            if !chain && rule.name() == "EnsureCooperative" {
                plan = yield_after_joins(plan)?;
            }
        }
        Ok(plan)
    }

    fn name(&self) -> &str {
        "passes"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// DataFusion yields only at scans, but a join can make minutes of work of one batch. Without this, such a query
/// could be neither cancelled nor overtaken.
fn yield_after_joins(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let wrap = |plan: Arc<dyn ExecutionPlan>| {
        let is_join =
            plan.is::<HashJoinExec>() || plan.is::<NestedLoopJoinExec>() || plan.is::<CrossJoinExec>();
        Ok(if is_join {
            Transformed::yes(Arc::new(CooperativeExec::new(plan)) as _)
        } else {
            Transformed::no(plan)
        })
    };
    Ok(plan.transform_up(wrap)?.data)
}

/// Whether the operator runs as planned on any input of one partition.
fn is_link(plan: &Arc<dyn ExecutionPlan>) -> bool {
    plan.is::<ProjectionExec>()
        || plan.is::<FilterExec>()
        || plan.is::<SortExec>()
        || plan.is::<GlobalLimitExec>()
}

fn is_physical_chain(plan: &Arc<dyn ExecutionPlan>) -> bool {
    match plan.children()[..] {
        [] => true,
        _ if plan.is::<StageExec>() => plan.children().into_iter().all(is_physical_chain),
        [child] => (is_link(plan) || plan.is::<AggregateExec>()) && is_physical_chain(child),
        _ => false,
    }
}

/// Whether the plan is a chain over few rows in one partition, which needs no pass at all.
fn is_settled(plan: &Arc<dyn ExecutionPlan>) -> bool {
    match plan.children()[..] {
        [] => {
            plan.is::<PlaceholderRowExec>() || plan.downcast_ref::<ScanExec>().is_some_and(ScanExec::is_small)
        }
        [child] if plan.is::<AggregateExec>() => {
            child.is::<CoalescePartitionsExec>() && child.children()[0].is::<FusedAggregateExec>()
        }
        [child] => is_link(plan) && is_settled(child),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_named_passes_exist() {
        assert_eq!(LogicalPasses::new().chain.rules.len(), CHAIN_PASSES.len());
        assert!(Optimizer::new().rules.iter().any(|rule| rule.name() == SIMPLIFIER));
        let physical = PhysicalOptimizer::new().rules;
        assert!(BRANCH_PASSES.iter().all(|name| physical.iter().any(|rule| rule.name() == *name)));
    }
}
