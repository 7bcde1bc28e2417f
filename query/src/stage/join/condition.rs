//! A condition on joined rows, with only the columns that it uses, so that it can go wherever those are.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::JoinSide;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::joins::utils::JoinFilter;

use crate::stage::{Expr, flow};

#[derive(Clone)]
pub(super) struct Condition<C> {
    pub(super) expr: Expr,
    schema: SchemaRef,
    /// What each column of the schema is.
    pub(super) columns: Vec<C>,
}

impl<C: Copy> Condition<C> {
    /// One for each part of a conjunction. `column` says what stands at a position of the schema.
    pub(super) fn split(expr: &Expr, schema: &Schema, column: impl Fn(usize) -> C) -> Vec<Self> {
        let condition = |part: &Expr| {
            let mut used = Vec::new();
            let renumber = |expr: Expr| {
                let Some(old) = expr.downcast_ref::<Column>() else { return Ok(Transformed::no(expr)) };
                let position = used.iter().position(|each| *each == old.index()).unwrap_or(used.len());
                used.extend((position == used.len()).then_some(old.index()));
                Ok(Transformed::yes(Arc::new(Column::new(old.name(), position)) as _))
            };
            let expr =
                part.clone().transform_up(renumber).expect("columns take the place of their like").data;
            let schema = flow::unnamed(used.iter().map(|position| schema.field(*position).data_type()));
            Self { expr, schema, columns: used.into_iter().map(&column).collect() }
        };
        split_conjunction(expr).into_iter().map(condition).collect()
    }

    /// Those of a join's filter, given what stands at each position on its left and on its right.
    pub(super) fn of(
        filter: Option<&JoinFilter>,
        left: impl Fn(usize) -> C,
        right: impl Fn(usize) -> C,
    ) -> Vec<Self> {
        let Some(filter) = filter else { return Vec::new() };
        Self::split(filter.expression(), filter.schema(), |position| {
            match &filter.column_indices()[position] {
                column if column.side == JoinSide::Left => left(column.index),
                column => right(column.index),
            }
        })
    }

    pub(super) fn map<D>(&self, column: impl Fn(C) -> D) -> Condition<D> {
        let columns = self.columns.iter().copied().map(column).collect();
        Condition { expr: self.expr.clone(), schema: self.schema.clone(), columns }
    }

    /// The rows of which it is true.
    pub(super) fn holds(&self, rows: usize, values: impl Fn(C) -> Result<ArrayRef>) -> Result<BooleanBuffer> {
        let columns = self.columns.iter().copied().map(values).collect::<Result<_>>()?;
        let truth = self.expr.evaluate(&flow::batch_of(&self.schema, columns, rows)?)?.into_array(rows)?;
        Ok(match (truth.as_boolean_opt(), truth.nulls()) {
            (Some(truth), Some(known)) => truth.values() & known.inner(),
            (Some(truth), None) => truth.values().clone(),
            (None, _) => BooleanBuffer::new_unset(rows),
        })
    }
}
