//! The aggregate of a column that has one value in each group, which so needs no comparing.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt32Array, new_empty_array};
use arrow::compute::{interleave, take};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::functions_aggregate::min_max::min_udaf;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};

use crate::stage::compact_array;

const UNSEEN: (usize, usize) = (usize::MAX, 0);

pub(super) fn same_udaf() -> Arc<AggregateUDF> {
    Arc::new(Same(Signature::any(1, Volatility::Immutable)).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Same(Signature);

impl AggregateUDFImpl for Same {
    fn name(&self) -> &str {
        "same"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn accumulator(&self, arguments: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        min_udaf().accumulator(arguments)
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        arguments: AccumulatorArgs<'_>,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        let none = new_empty_array(arguments.return_type());
        Ok(Box::new(Firsts { pieces: vec![none], places: Vec::new(), bytes: 0 }))
    }
}

struct Firsts {
    /// An empty one, and then the values of the groups that were new in each batch.
    pieces: Vec<ArrayRef>,
    /// Each group's piece and row.
    places: Vec<(usize, usize)>,
    bytes: usize,
}

impl GroupsAccumulator for Firsts {
    /// MySQL's aggregates have no filter.
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        _: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.merge_batch(values, groups, total)
    }

    fn merge_batch(&mut self, values: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.places.resize(total, UNSEEN);
        let mut rows = Vec::new();
        for (row, group) in (0u32..).zip(groups) {
            if self.places[*group] == UNSEEN {
                self.places[*group] = (self.pieces.len(), rows.len());
                rows.push(row);
            }
        }
        if !rows.is_empty() {
            let piece = compact_array(take(&values[0], &UInt32Array::from(rows), None)?);
            self.bytes += piece.get_array_memory_size();
            self.pieces.push(piece);
        }
        Ok(())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let pieces = Vec::from_iter(self.pieces.iter().map(AsRef::as_ref));
        let values = interleave(&pieces, &emit_to.take_needed(&mut self.places))?;
        if self.places.is_empty() {
            self.pieces.truncate(1);
            self.bytes = 0;
        }
        Ok(values)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit_to)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], _: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        Ok(values.to_vec())
    }

    fn size(&self) -> usize {
        self.bytes + self.places.capacity() * size_of_val(&UNSEEN)
    }
}
