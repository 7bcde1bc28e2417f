//! `GROUP BY` in tables that stay in the processor's caches.
//!
//! Each thread folds its rows into a table of bounded size, and piles up the table's partial states whenever it
//! is full. The states are then dealt by key into parts of about that size, and each part is merged by itself.
//! The aggregates are DataFusion's own.

mod hashed;
mod table;
mod window;

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, SchemaRef, UInt64Type};
use async_trait::async_trait;
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use self::hashed::Hashed;
use self::table::{Keys, Table};
use self::window::{Span, Window};
use super::estimate::position;
use super::flow::{self, Batches, Flow};
use super::pile::{self, Pile, SPILLED_PARTS};
use super::{Estimate, Expr, Plan, Run, Stage, integers, types};
use crate::scan;

/// A thread's hash table is full with this many groups.
const TABLE_GROUPS: usize = 1 << 17;
/// The widest window, and the most slots that one has for each row.
const MAX_WINDOW: u64 = 1 << 21;
const SLOTS_PER_ROW: u64 = 16;
/// If a full table has this many groups for each row that went into it, the next [`UNFOLDED_ROWS`] skip it.
const POOR_FOLDING: f64 = 0.8;
const UNFOLDED_ROWS: usize = 1 << 21;
/// Fewer states than this are merged by one thread.
const FEW_STATES: usize = 1 << 13;
const PART_STATES: usize = 1 << 15;
const MAX_PARTS: usize = 256;
/// A thread's table may take one part in this many of its share of the memory.
const TABLE_SHARE: usize = 8;

struct Group {
    keys: Vec<Expr>,
    aggregates: Vec<Arc<AggregateFunctionExpr>>,
    /// The input's column of each key that has one.
    key_columns: Vec<Option<usize>>,
    /// How many columns the state of each aggregate has.
    state_widths: Vec<usize>,
    /// All but one integer cost more to hash again than their hash does to keep.
    keeps_hashes: bool,
    seed: u64,
    /// The keys, then the states, and then the hash if it is kept.
    state_schema: SchemaRef,
    schema: SchemaRef,
}

/// The stage for `plan`, if that is a final aggregate with keys, right above its partial one.
pub(super) fn group(plan: &Plan) -> Option<(Arc<dyn Stage>, Vec<Plan>)> {
    let partial = plan.downcast_ref::<AggregateExec>()?.input().downcast_ref::<AggregateExec>()?;
    let (by, aggregates) = (partial.group_expr(), partial.aggr_expr());
    let is_plain = *partial.mode() == AggregateMode::Partial
        && !by.is_empty()
        && !by.has_grouping_set()
        && types(&partial.schema()).take(by.expr().len()).all(Hashed::takes)
        && partial.filter_expr().iter().all(Option::is_none)
        && aggregates.iter().all(|each| each.groups_accumulator_supported() && each.order_bys().is_empty());
    let keys = Vec::from_iter(by.expr().iter().map(|(key, _)| key.clone()));
    let state_widths = aggregates.iter().map(|each| Some(each.state_fields().ok()?.len()));
    let keeps_hashes = keys.len() > 1 || !types(&partial.schema()).take(1).all(integers::is_integral);
    let stage = is_plain.then_some(Group {
        aggregates: aggregates.to_vec(),
        key_columns: keys.iter().map(|key| position(key, &partial.input().schema())).collect(),
        state_widths: state_widths.collect::<Option<_>>()?,
        keeps_hashes,
        seed: rand::random(),
        state_schema: flow::unnamed(
            types(&partial.schema()).chain(keeps_hashes.then_some(&DataType::UInt64)),
        ),
        schema: flow::unnamed(types(&plan.schema())),
        keys,
    })?;
    Some((Arc::new(stage), vec![partial.input().clone()]))
}

/// The partial states of all threads.
struct States {
    pile: Pile,
    /// That of their keys, unless some came from no window.
    span: Option<Span>,
}

impl States {
    fn add(&mut self, batch: RecordBatch, span: Option<Span>) -> Result<()> {
        self.span =
            if self.pile.rows == 0 { span } else { self.span.zip(span).map(|(all, own)| all.hull(own)) };
        self.pile.push(batch)
    }
}

impl Group {
    fn accumulators(&self) -> Result<Vec<Box<dyn GroupsAccumulator>>> {
        self.aggregates.iter().map(|each| each.create_groups_accumulator()).collect()
    }

    /// That of `states` if it is to merge them, or else of the input.
    fn table(&self, window: Option<Span>, states: Option<usize>, run: &Run) -> Result<Table> {
        let mut key_types = types(&self.schema).take(self.keys.len());
        let keys = match window {
            Some(span) => Keys::Window(Window::new(key_types.next().expect("there is a key"), span)),
            None => {
                Keys::Hashed(Hashed::new(key_types, states.unwrap_or(0).min(TABLE_GROUPS), states.is_none()))
            }
        };
        let memory = run.reservation("the groups of a GROUP BY");
        Ok(Table { keys, accumulators: self.accumulators()?, rows: 0, memory })
    }

    fn hashes(&self, keys: &[ArrayRef]) -> Result<ArrayRef> {
        Ok(Arc::new(UInt64Array::from(pile::hashes(keys, keys[0].len(), self.seed)?)))
    }

    fn hashes_of_states(&self, states: &RecordBatch) -> Result<ArrayRef> {
        match states.columns() {
            [.., hashes] if self.keeps_hashes => Ok(hashes.clone()),
            columns => self.hashes(&columns[..self.keys.len()]),
        }
    }

    fn pile_up(&self, mut table: Table, states: &Mutex<States>) -> Result<()> {
        let span = if let Keys::Window(window) = &table.keys { Some(window.span) } else { None };
        let (groups, (mut columns, hashes)) = (table.groups(), table.keys.into_arrays()?);
        for accumulator in &mut table.accumulators {
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        columns.extend(hashes.filter(|_| self.keeps_hashes));
        drop(table.memory);
        let batch = flow::batch_of(&self.state_schema, columns, groups)?;
        states.lock().add(batch, span)
    }

    /// One thread's work on the input. No window is wider than `widest`.
    async fn fold(&self, mut batches: Batches, widest: u64, states: &Mutex<States>, run: &Run) -> Result<()> {
        let (mut open, mut numbers, mut rows_to_skip) = (None::<Table>, Vec::new(), 0);
        let most_bytes = run.memory_limit() / run.threads / TABLE_SHARE;
        while let Some(batch) = batches.try_next().await? {
            let (rows, keys) = (batch.num_rows(), evaluate(&self.keys, &batch)?);
            let arguments = self.aggregates.iter().map(|each| evaluate(&each.expressions(), &batch));
            let arguments = arguments.collect::<Result<Vec<_>>>()?;
            if rows_to_skip >= rows {
                rows_to_skip -= rows;
                let (hashes, mut columns) =
                    (self.keeps_hashes.then(|| self.hashes(&keys)).transpose()?, keys);
                for (accumulator, arguments) in self.accumulators()?.iter().zip(&arguments) {
                    columns.extend(accumulator.convert_to_state(arguments, None)?);
                }
                columns.extend(hashes);
                let batch = pile::compact(flow::batch_of(&self.state_schema, columns, rows)?)?;
                states.lock().add(batch, None)?;
                continue;
            }
            let is_hashed = matches!(open, Some(Table { keys: Keys::Hashed(_), .. }));
            let span = if is_hashed { None } else { Span::of(&keys)?.filter(|span| span.width() <= widest) };
            let is_left = |table: &mut Table| match &mut table.keys {
                Keys::Window(window) => !span.is_some_and(|span| window.admit(span, widest)),
                Keys::Hashed(_) => false,
            };
            open.take_if(is_left).map_or(Ok(()), |table| self.pile_up(table, states))?;
            let mut table = open.take().map_or_else(|| self.table(span, None, run), Ok)?;
            table.keys.number(&keys, || self.hashes(&keys), &mut numbers)?;
            let groups = table.groups();
            for (accumulator, arguments) in table.accumulators.iter_mut().zip(&arguments) {
                accumulator.update_batch(arguments, &numbers, None, groups)?;
            }
            table.rows += rows;
            let bytes = table.bytes();
            let is_full = matches!(table.keys, Keys::Hashed(_)) && groups >= TABLE_GROUPS;
            if is_full && groups as f64 > POOR_FOLDING * table.rows as f64 {
                rows_to_skip = UNFOLDED_ROWS;
                run.count("tables_skipped", 1);
            }
            match is_full || bytes > most_bytes || table.memory.try_resize(bytes).is_err() {
                true => self.pile_up(table, states)?,
                false => open = Some(table),
            }
        }
        open.map_or(Ok(()), |table| self.pile_up(table, states))
    }

    /// Deals the states into parts, each with the window that holds its keys, if it has one.
    async fn deal(
        self: &Arc<Self>,
        States { pile, span }: States,
        run: &Run,
    ) -> Result<Vec<(Pile, Option<Span>)>> {
        let (rows, is_spilled) = (pile.rows, pile.is_spilled());
        let parts = match rows {
            _ if is_spilled => SPILLED_PARTS,
            ..FEW_STATES => 1,
            _ => (rows / PART_STATES).clamp(1, MAX_PARTS).next_multiple_of(run.threads),
        };
        let widest = (rows as u64 * SLOTS_PER_ROW).min(parts as u64 * widest_window(run));
        let span = span.filter(|span| span.width() < widest);
        run.count(if span.is_some() { "window_parts" } else { "hashed_parts" }, parts);
        run.count("groups_dealt_to_disk", if is_spilled { rows } else { 0 });
        if parts == 1 {
            return Ok(vec![(pile, span)]);
        }
        let flow = pile.into_flow(run.threads)?;
        let Some(span @ Span(least, _)) = span else {
            let group = self.clone();
            let by_hash = move |states: &RecordBatch| {
                Ok(pile::parts_by(
                    group.hashes_of_states(states)?.as_primitive::<UInt64Type>().values(),
                    parts,
                ))
            };
            let piles = Pile::deal(flow, (parts, is_spilled), by_hash, run).await?;
            return Ok(piles.into_iter().map(|pile| (pile, None)).collect());
        };
        let shift = (span.width() / parts as u64 + 1).next_power_of_two().ilog2();
        let by_range = move |batch: &RecordBatch| {
            let (keys, nulls) = (integers::values(batch.column(0))?, batch.column(0).nulls());
            let mut parts =
                Vec::from_iter(keys.iter().map(|key| (key.wrapping_sub(least) as u64 >> shift) as u32));
            nulls.iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| parts[row] = 0));
            Ok(parts)
        };
        let parts = (span.width() >> shift) as usize + 1;
        let starts = (0..).map(|part: i64| least.saturating_add(part << shift));
        let windows = starts.map(|start| Some(Span(start, start.saturating_add((1 << shift) - 1))));
        Ok(Pile::deal(flow, (parts, is_spilled), by_range, run).await?.into_iter().zip(windows).collect())
    }

    async fn merge(self: Arc<Self>, states: Pile, window: Option<Span>, run: Run) -> Result<Batches> {
        let (mut table, mut numbers) =
            (self.table(window, Some(if states.is_spilled() { 0 } else { states.rows }), &run)?, Vec::new());
        let mut batches = states.into_flow(1)?.into_stream();
        while let Some(batch) = batches.try_next().await? {
            let (keys, mut states) = batch.columns().split_at(self.keys.len());
            table.keys.number(keys, || self.hashes_of_states(&batch), &mut numbers)?;
            let groups = table.groups();
            for (accumulator, width) in table.accumulators.iter_mut().zip(&self.state_widths) {
                let own = states.split_off(..*width).expect("the schema has every state");
                accumulator.merge_batch(own, &numbers, groups)?;
            }
            table.memory.try_resize(table.bytes())?;
        }
        let (groups, (mut columns, _)) = (table.groups(), table.keys.into_arrays()?);
        for accumulator in &mut table.accumulators {
            columns.push(accumulator.evaluate(EmitTo::All)?);
        }
        Ok(stream::iter([flow::batch_of(&self.schema, columns, groups)]).boxed())
    }
}

fn widest_window(run: &Run) -> u64 {
    MAX_WINDOW.min((run.memory_limit() / run.threads / TABLE_SHARE / size_of::<u64>()) as u64)
}

fn evaluate(exprs: &[Expr], batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    exprs.iter().map(|expr| expr.evaluate(batch)?.into_array(batch.num_rows())).collect()
}

#[async_trait]
impl Stage for Group {
    fn name(&self) -> &'static str {
        "GroupExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.keys.iter().cloned().chain(self.aggregates.iter().flat_map(|each| each.expressions())).collect()
    }

    fn estimate(&self, inputs: &[Estimate]) -> Estimate {
        let input = &inputs[0];
        let keys = self.key_columns.iter().map(|column| column.map_or(input.whole, |at| input.distinct[at]));
        let whole = keys.clone().product::<f64>().min(input.whole).max(1.0);
        let distinct = keys.chain(self.aggregates.iter().map(|_| whole)).collect();
        Estimate { rows: whole.min(input.rows), whole, grouped: input.rows.max(input.grouped), distinct }
    }

    fn sources(&self, column: usize) -> Vec<(usize, usize)> {
        Vec::from_iter(self.key_columns.get(column).copied().flatten().map(|column| (0, column)))
    }

    async fn open(self: Arc<Self>, inputs: Vec<Plan>, run: Run) -> Result<Flow> {
        let rows = Estimate::of(inputs[0].as_ref()).rows as u64;
        let widest = rows.max(FEW_STATES as u64).saturating_mul(SLOTS_PER_ROW).min(widest_window(&run));
        let states =
            Arc::new(Mutex::new(States { pile: Pile::new(self.state_schema.clone(), &run), span: None }));
        let fold = |batches| {
            let (group, states, run) = (self.clone(), states.clone(), run.clone());
            async move { group.fold(batches, widest, &states, &run).await }
        };
        Flow::of(&inputs[0], &run)?.drain(fold).await?;
        let states = pile::alone(states).into_inner();
        // A part's table may take twice what its states do, and tables have half of the memory.
        let threads =
            run.threads.min(run.memory_limit() / (4 * states.pile.bytes / SPILLED_PARTS + 1)).max(1);
        let parts = self.deal(states, &run).await?.into_iter().filter(|(pile, _)| pile.rows > 0);
        let jobs = parts.map(|(pile, window)| self.clone().merge(pile, window, run.clone()));
        Ok(Flow::of_jobs(self.schema.clone(), jobs.collect(), threads))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "keys={}", self.keys.len())?;
        scan::list(f, "gby", &self.keys)?;
        scan::list(f, "aggr", self.aggregates.iter().map(|aggregate| aggregate.name()))
    }
}
