//! Keys of any integer, date or time type, as `i64`s. An unsigned one is the `i64` with its bits.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, make_array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::error::Result;

pub(crate) fn is_integral(data_type: &DataType) -> bool {
    data_type.is_integer()
        || matches!(data_type, DataType::Date32 | DataType::Timestamp(..) | DataType::Duration(_))
}

/// The array must be of an [integral](is_integral) type. The slot of a NULL holds anything.
pub(crate) fn values(array: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    Ok(converted(array, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone())
}

/// The way back from [`values`].
pub(super) fn array(values: Vec<i64>, nulls: Option<NullBuffer>, data_type: &DataType) -> Result<ArrayRef> {
    converted(&(Arc::new(Int64Array::new(values.into(), nulls)) as ArrayRef), data_type)
}

fn converted(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        same if same == to => array.clone(),
        from if from.primitive_width() == to.primitive_width() => {
            make_array(array.to_data().into_builder().data_type(to.clone()).build()?)
        }
        _ => cast(array, to)?,
    })
}

/// Those that are not NULL.
pub(crate) fn valid<'a>(values: &'a [i64], nulls: Option<&NullBuffer>) -> Cow<'a, [i64]> {
    match nulls.filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) => nulls.valid_indices().map(|row| values[row]).collect(),
        None => values.into(),
    }
}
