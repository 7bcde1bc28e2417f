//! Takes a tree of inner joins apart into its inputs, the columns that must be equal, and the other conditions.
//!
//! The tree's shape, which follows the order in which the query names its tables, is forgotten. So a product of
//! two tables that only a third connects is never made.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;

use super::condition::Condition;
use super::keyed;
use crate::stage::{Expr, Plan};

/// Columns are numbered through all inputs. Those that must be equal are one *class*, and have the least of their
/// numbers.
pub(super) type Class = usize;

#[derive(Clone, Default)]
pub(super) struct Graph {
    /// For each input, the class of each column. No input has one twice.
    pub(super) inputs: Vec<Vec<Class>>,
    /// By number, each with its class.
    pub(super) fields: Vec<(FieldRef, Class)>,
    pub(super) conditions: Vec<Condition<Class>>,
    pub(super) output: Vec<Class>,
}

/// A graph whose columns are still each their own class.
#[derive(Clone, Default)]
struct Draft {
    graph: Graph,
    plans: Vec<Plan>,
    equal: Vec<(usize, usize)>,
}

/// An inner join of any algorithm.
struct Joint<'a> {
    sides: [&'a Plan; 2],
    keys: Vec<(usize, usize)>,
    filter: Option<&'a JoinFilter>,
}

fn joint(plan: &Plan) -> Option<Joint<'_>> {
    let (keys, filter) = if let Some((join, keys)) = keyed(plan) {
        (*join.join_type() == JoinType::Inner).then_some((keys, join.filter()))?
    } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
        (*join.join_type() == JoinType::Inner && !join.contains_projection())
            .then_some((Vec::new(), join.filter()))?
    } else {
        plan.is::<CrossJoinExec>().then_some((Vec::new(), None))?
    };
    Some(Joint { sides: plan.children().try_into().ok()?, keys, filter })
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
        None => joint(plan).is_some(),
    }
}

impl Graph {
    /// With its inputs, if `plan` is some inner joins, not all without keys, under filters and choices of columns.
    pub(super) fn of(plan: &Plan) -> Option<(Self, Vec<Plan>)> {
        let mut draft = Draft::default();
        draft.graph.output = is_joined(plan).then(|| draft.absorb(plan))?;
        let Draft { mut graph, plans, equal } = Some(draft).filter(|draft| !draft.equal.is_empty())?;
        equal.into_iter().for_each(|(left, right)| graph.equate(left, right));
        let Self { inputs, fields, conditions, output } = &mut graph;
        inputs.iter_mut().chain([output]).flatten().for_each(|column| *column = fields[*column].1);
        conditions.iter_mut().for_each(|condition| *condition = condition.map(|column| fields[column].1));
        Some((graph, plans))
    }

    /// Makes one class of two. If some input has both, a condition says that they are equal instead.
    fn equate(&mut self, left: usize, right: usize) {
        let classes = [left, right].map(|column| self.fields[column].1);
        let (first, last) = (classes[0].min(classes[1]), classes[0].max(classes[1]));
        let has = |input: &[usize], class| input.iter().any(|column| self.fields[*column].1 == class);
        if first != last && self.inputs.iter().any(|input| has(input, first) && has(input, last)) {
            let schema = Schema::new([left, right].map(|column| self.fields[column].0.clone()).to_vec());
            let column = |at: usize| Arc::new(Column::new(schema.field(at).name(), at));
            let expr: Expr = Arc::new(BinaryExpr::new(column(0), Operator::Eq, column(1)));
            self.conditions.extend(Condition::split(&expr, &schema, |at| [left, right][at]));
        } else {
            self.fields.iter_mut().filter(|(_, class)| *class == last).for_each(|(_, class)| *class = first);
        }
    }

    /// The inputs that have a class, each with its column.
    pub(super) fn members(&self, class: Class) -> impl Iterator<Item = (usize, usize)> {
        let member = move |(input, columns): (usize, &Vec<Class>)| {
            Some((input, columns.iter().position(|each| *each == class)?))
        };
        self.inputs.iter().enumerate().filter_map(member)
    }

    fn add_column(&mut self, input: usize, field: &FieldRef) -> usize {
        let number = self.fields.len();
        self.fields.push((field.clone(), number));
        self.inputs[input].push(number);
        number
    }
}

impl Draft {
    /// Returns the numbers of the plan's columns.
    fn absorb(&mut self, plan: &Plan) -> Vec<usize> {
        if let Some(Joint { sides, keys, filter }) = joint(plan) {
            let (left_keys, right_keys): (Vec<_>, Vec<_>) = keys.iter().copied().unzip();
            let (left, right) =
                (self.absorb_side(sides[0], &left_keys), self.absorb_side(sides[1], &right_keys));
            self.equal.extend(keys.into_iter().map(|keys| (left[keys.0], right[keys.1])));
            self.graph.conditions.extend(Condition::of(filter, |at| left[at], |at| right[at]));
            [left, right].concat()
        } else if let Some((input, positions)) = choice(plan).filter(|_| is_joined(plan)) {
            let columns = self.absorb(input);
            positions.into_iter().map(|position| columns[position]).collect()
        } else if let Some(filter) = plain_filter(plan).filter(|_| is_joined(plan)) {
            let columns = self.absorb(filter.input());
            self.graph
                .conditions
                .extend(Condition::split(filter.predicate(), &plan.schema(), |at| columns[at]));
            columns
        } else {
            self.plans.push(plan.clone());
            self.graph.inputs.push(Vec::new());
            plan.schema()
                .fields()
                .iter()
                .map(|field| self.graph.add_column(self.plans.len() - 1, field))
                .collect()
        }
    }

    /// Looks through a projection that computes only keys, if each is of one input, which then computes it.
    fn absorb_side(&mut self, plan: &Plan, keys: &[usize]) -> Vec<usize> {
        let is_movable = |projection: &&ProjectionExec| {
            let mut computed = projection.expr().iter().enumerate().filter(|(_, it)| !it.expr.is::<Column>());
            computed.all(|(at, it)| keys.contains(&at) && !is_volatile(&it.expr))
                && is_joined(projection.input())
        };
        let Some(projection) = plan.downcast_ref::<ProjectionExec>().filter(is_movable) else {
            return self.absorb(plan);
        };
        let before = self.clone();
        let below = self.absorb(projection.input());
        let columns = projection.expr().iter().map(|it| match it.expr.downcast_ref::<Column>() {
            Some(column) => Some(below[column.index()]),
            None => self.compute(&it.expr, &it.alias, &below),
        });
        columns.collect::<Option<_>>().unwrap_or_else(|| {
            *self = before;
            self.absorb(plan)
        })
    }

    /// Adds a column to the input that has all those of `expr`, whose numbers are among `below`.
    fn compute(&mut self, expr: &Expr, name: &str, below: &[usize]) -> Option<usize> {
        let used = Vec::from_iter(collect_columns(expr).iter().map(|column| below[column.index()]));
        let input =
            self.graph.inputs.iter().position(|input| used.iter().all(|column| input.contains(column)))?;
        let (schema, numbers) = (self.plans[input].schema(), &self.graph.inputs[input]);
        let column = |at: usize| Arc::new(Column::new(schema.field(at).name(), at)) as Expr;
        let renumber = |expr: Expr| {
            let number = expr.downcast_ref::<Column>().map(|column| below[column.index()]);
            let position = numbers.iter().position(|each| Some(*each) == number);
            Ok(position.map_or(Transformed::no(expr), |at| Transformed::yes(column(at))))
        };
        let added = (expr.clone().transform_up(renumber).ok()?.data, name.to_owned());
        let kept = (0..numbers.len()).map(|at| (column(at), schema.field(at).name().clone()));
        self.plans[input] =
            Arc::new(ProjectionExec::try_new(kept.chain([added]), self.plans[input].clone()).ok()?);
        Some(self.graph.add_column(input, self.plans[input].schema().fields().last()?))
    }
}
