//! Folds one pack into the groups.
//!
//! Chunk by chunk, the program's steps fill their buffers, the keys give each row a slot, and each *sweep* adds
//! some steps into the cells of those slots. A row that is not selected, or is NULL, goes to a spare slot
//! rather than take a branch. At the end the few cells that were hit are added to their groups.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{ArrowNativeType, SchemaRef};
use tideline_columnar::scan::{Frame, Narrow, NarrowValues, Pack, Selection};
use tideline_columnar::{Result, with_offsets};

use super::groups::{Groups, Keys};
use super::kernels::{self, CHUNK_ROWS, Cell, Chunk, MAX_LANES, WORD_ROWS};
use super::program::{Bounds, ColumnSet, Program, Reduce, Step};

/// With at most this many combinations, rows take turns among [`COPIES`] cells for each, so that an addition
/// seldom waits for the one before it.
const FEW_COMBINATIONS: usize = 32;
const COPIES: usize = 4;

/// What a multiplication's operands must be within to take the quicker, 32-bit instruction.
const HALF_WIDTH: Bounds = Bounds(i32::MIN as i64, i32::MAX as i64);

#[derive(Clone)]
#[repr(align(64))]
struct Buffer([i64; CHUNK_ROWS]);

/// One loop over the rows, for totals that leave out the same rows and reduce the same way.
struct Sweep {
    /// The columns whose NULLs it leaves out.
    nullable: ColumnSet,
    /// A bit for each row that is read, set if the row counts. `None` if all do.
    mask: Option<Vec<u64>>,
    reduce: Reduce,
    /// The step of each lane.
    lanes: Vec<usize>,
    /// The totals that it serves, each with its place in a cell.
    totals: Vec<(usize, usize)>,
    cells: Vec<Cell>,
}

/// The columns of a pack that the totals use, and the rows to read.
struct Input<'a> {
    columns: Vec<Option<Arc<Narrow>>>,
    /// `None` to read every row.
    indices: Option<&'a [u32]>,
    /// Which of all the rows are selected, if they are all read and not all selected.
    selected: Option<&'a BooleanBuffer>,
    rows: usize,
}

impl<'a> Input<'a> {
    fn new(pack: &'a Pack, program: &Program) -> Result<Self> {
        let used = program.totals.iter().fold(0, |used, total| used | total.columns);
        let column =
            |position: u32| (used >> position & 1 == 1).then(|| pack.narrow(position as usize)).transpose();
        let columns = (0..ColumnSet::BITS - used.leading_zeros()).map(column).collect::<Result<_>>()?;
        let selected = match pack.selection() {
            // Scattering a row costs more than picking it out, which a vectorised sum does not.
            Selection::Bitmap(bitmap) if program.keys.is_empty() || 2 * pack.selected() > pack.rows() => {
                Some(bitmap)
            }
            Selection::All | Selection::Bitmap(_) | Selection::Indices(_) => None,
        };
        let indices = if selected.is_some() { None } else { pack.indices().map(|indices| &indices[..]) };
        Ok(Self { columns, indices, selected, rows: indices.map_or(pack.rows(), <[u32]>::len) })
    }

    fn frame(&self, position: usize) -> Option<&Frame> {
        match &self.columns.get(position)?.as_ref()?.values {
            NarrowValues::Integers(frame) => Some(frame),
            _ => None,
        }
    }

    fn nulls(&self) -> impl Iterator<Item = (ColumnSet, &BooleanBuffer)> {
        let columns = self.columns.iter().enumerate();
        columns
            .filter_map(|(position, column)| Some((1 << position, column.as_ref()?.nulls.as_ref()?.inner())))
    }

    fn mask(&self, nullable: ColumnSet) -> Option<Vec<u64>> {
        let valid =
            self.nulls().filter(|(column, _)| column & nullable != 0).map(|(_, valid)| match self.indices {
                Some(rows) => {
                    BooleanBuffer::collect_bool(rows.len(), |offset| valid.value(rows[offset] as usize))
                }
                None => valid.clone(),
            });
        let mask = valid.chain(self.selected.cloned()).reduce(|left, right| &left & &right)?;
        Some(mask.bit_chunks().iter_padded().collect())
    }
}

pub(super) struct Folder {
    program: Arc<Program>,
    /// One for each step.
    buffers: Vec<Buffer>,
    groups: Groups,
}

impl Folder {
    pub(super) fn new(program: Arc<Program>) -> Self {
        let buffer =
            |step: &Step| Buffer([if let Step::Constant(value) = step { *value } else { 0 }; CHUNK_ROWS]);
        Self { buffers: program.steps.iter().map(buffer).collect(), program, groups: Groups::default() }
    }

    pub(super) fn groups(&self) -> usize {
        self.groups.len()
    }

    pub(super) fn take_states(&mut self, schema: SchemaRef) -> datafusion::error::Result<RecordBatch> {
        std::mem::take(&mut self.groups).into_states(&self.program, schema)
    }

    /// Returns false, with nothing changed, if the pack has too many groups or might overflow.
    pub(super) fn fold(&mut self, pack: &Pack) -> Result<bool> {
        let input = Input::new(pack, &self.program)?;
        let column_bounds = |position| {
            let frame = input.frame(position)?;
            Some(Bounds(frame.base.try_into().ok()?, frame.max.try_into().ok()?))
        };
        let Some(bounds) = self.program.prove(column_bounds) else { return Ok(false) };
        let Some(keys) = Keys::of(pack, &self.program.keys)? else { return Ok(false) };
        let combinations = keys.combinations();
        if combinations == 1 && self.fold_plain(&input, &keys) {
            return Ok(true);
        } else if !self.program.sums_fit(input.rows, &bounds) {
            return Ok(false);
        }
        let copies = if (2..=FEW_COMBINATIONS).contains(&combinations) { COPIES } else { 1 };
        let spare = combinations * copies;
        let mut sweeps = self.sweeps(&input, spare + 1);
        let mut turns = [0; CHUNK_ROWS];
        if copies > 1 {
            turns.as_chunks_mut::<COPIES>().0.fill(std::array::from_fn(|copy| (copy * combinations) as u16));
        }

        for start in (0..input.rows).step_by(CHUNK_ROWS) {
            let rows = CHUNK_ROWS.min(input.rows - start);
            let chunk = input.indices.map_or(Chunk::From(start), |indices| Chunk::At(&indices[start..]));
            self.run_steps(&input, &bounds, chunk, rows);
            if combinations == 1 {
                sweeps.iter_mut().for_each(|sweep| sweep.reduce_chunk(&self.buffers, start, rows));
            } else {
                let mut slots = turns;
                keys.add_combinations(&mut slots[..rows], chunk);
                sweeps.iter_mut().for_each(|sweep| sweep.scatter_chunk(&self.buffers, start, &slots[..rows]));
            }
        }

        // The first sweep counts every selected row.
        for slot in (0..spare).filter(|slot| sweeps[0].cells[*slot].0[0] > 0) {
            let tallies = self.groups.tallies(&keys, slot % combinations, self.program.totals.len());
            for sweep in &sweeps {
                let Cell(cell) = &sweep.cells[slot];
                sweep.totals.iter().for_each(|(total, place)| {
                    tallies[*total].add(sweep.reduce, cell[0], cell[*place].into())
                });
            }
        }
        Ok(true)
    }

    fn sweeps(&self, input: &Input<'_>, slots: usize) -> Vec<Sweep> {
        let sweep = |nullable, reduce: Reduce| {
            let mut cell = Cell([reduce.identity(); _]);
            cell.0[0] = 0;
            let (lanes, totals, cells) = (Vec::new(), Vec::new(), vec![cell; slots]);
            Sweep { nullable, mask: input.mask(nullable), reduce, lanes, totals, cells }
        };
        let with_nulls = input.nulls().fold(0, |all, (column, _)| all | column);
        let mut sweeps = vec![sweep(0, Reduce::Sum)];
        for (position, total) in self.program.totals.iter().enumerate() {
            let (nullable, reduce) =
                (total.columns & with_nulls, total.of.map_or(Reduce::Sum, |(reduce, _)| reduce));
            let has_room = |sweep: &Sweep| {
                (sweep.nullable, sweep.reduce, reduce) == (nullable, Reduce::Sum, Reduce::Sum)
                    && sweep.lanes.len() < MAX_LANES
            };
            let chosen = sweeps.iter().position(has_room).unwrap_or_else(|| {
                sweeps.push(sweep(nullable, reduce));
                sweeps.len() - 1
            });
            let Sweep { lanes, totals, .. } = &mut sweeps[chosen];
            lanes.extend(total.of.map(|(_, step)| step));
            totals.push((position, if total.of.is_some() { lanes.len() } else { 0 }));
        }
        sweeps
    }

    /// Takes in a pack of one group at its narrow width, if its totals are all of plain columns. The extremes of
    /// a whole pack are its frame's.
    fn fold_plain(&mut self, input: &Input<'_>, keys: &Keys) -> bool {
        let frame = |step: usize| match self.program.steps[step] {
            Step::Column(column) => input.frame(column),
            _ => None,
        };
        let suits =
            |(reduce, step)| frame(step).is_some() && (reduce == Reduce::Sum || input.selected.is_none());
        if input.indices.is_some() || !self.program.totals.iter().filter_map(|total| total.of).all(suits) {
            return false;
        }
        let tallies = self.groups.tallies(keys, 0, self.program.totals.len());
        for (tally, total) in tallies.iter_mut().zip(&self.program.totals) {
            let mask = input.mask(total.columns);
            let count = kernels::count(input.rows, mask.as_deref());
            match total.of.and_then(|(reduce, step)| Some((reduce, frame(step)?))) {
                None => tally.add(Reduce::Sum, count, 0),
                Some((Reduce::Min, frame)) => tally.add(Reduce::Min, count, frame.base),
                Some((Reduce::Max, frame)) => tally.add(Reduce::Max, count, frame.max),
                Some((Reduce::Sum, frame)) => {
                    let offsets = with_offsets!(&frame.offsets, offsets => kernels::sum_offsets(offsets, mask.as_deref()));
                    tally.add(Reduce::Sum, count, frame.base * i128::from(count) + offsets);
                }
            }
        }
        true
    }

    fn run_steps(&mut self, input: &Input<'_>, bounds: &[Bounds], chunk: Chunk<'_>, rows: usize) {
        for (position, step) in self.program.steps.iter().enumerate() {
            let (earlier, rest) = self.buffers.split_at_mut(position);
            let out = &mut rest[0].0[..rows];
            match *step {
                Step::Constant(_) => {}
                Step::Column(column) => {
                    let frame = input.frame(column).expect("the proof found its bounds");
                    let base = frame.base as i64;
                    with_offsets!(&frame.offsets, offsets => {
                        kernels::read(out, offsets, chunk, |_, offset| base.wrapping_add(offset.as_usize() as i64));
                    });
                }
                Step::Add(a, b) => kernels::combine(out, &earlier[a].0, &earlier[b].0, i64::wrapping_add),
                Step::Subtract(a, b) => {
                    kernels::combine(out, &earlier[a].0, &earlier[b].0, i64::wrapping_sub)
                }
                Step::Multiply(a, b) if bounds[a].within(HALF_WIDTH) && bounds[b].within(HALF_WIDTH) => {
                    kernels::combine(out, &earlier[a].0, &earlier[b].0, |a, b| {
                        i64::from(a as i32) * i64::from(b as i32)
                    });
                }
                Step::Multiply(a, b) => {
                    kernels::combine(out, &earlier[a].0, &earlier[b].0, i64::wrapping_mul)
                }
            }
        }
    }
}

impl Sweep {
    /// Takes in a chunk whose rows are all of one group.
    fn reduce_chunk(&mut self, buffers: &[Buffer], start: usize, rows: usize) {
        let mask =
            self.mask.as_ref().map(|mask| &mask[start / WORD_ROWS..(start + rows).div_ceil(WORD_ROWS)]);
        let Cell(cell) = &mut self.cells[0];
        cell[0] += kernels::count(rows, mask);
        for (total, step) in cell[1..].iter_mut().zip(&self.lanes) {
            kernels::reduce(total, self.reduce, &buffers[*step].0[..rows], mask);
        }
    }

    fn scatter_chunk(&mut self, buffers: &[Buffer], start: usize, slots: &[u16]) {
        let mut lanes: [&[i64]; MAX_LANES] = Default::default();
        lanes.iter_mut().zip(&self.lanes).for_each(|(lane, step)| *lane = &buffers[*step].0);
        let lanes = &lanes[..self.lanes.len()];
        let Some(mask) = &self.mask else {
            return kernels::scatter(&mut self.cells, slots, self.reduce, lanes);
        };
        let diverted = &mut [0; CHUNK_ROWS][..slots.len()];
        diverted.copy_from_slice(slots);
        kernels::divert(diverted, &mask[start / WORD_ROWS..], self.cells.len() as u16 - 1);
        kernels::scatter(&mut self.cells, diverted, self.reduce, lanes);
    }
}
