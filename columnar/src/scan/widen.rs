//! Late materialisation: from a narrow column to an Arrow array of the shown type, for chosen rows only.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, PrimitiveArray, UInt32Array, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::compute::take;
use arrow::datatypes::*;

use super::{Frame, Narrow, NarrowValues, Strings};
use crate::{Result, with_offsets};

impl Narrow {
    /// The given rows, or all, as `shown`, which the caller has checked can hold them.
    pub(super) fn widen(&self, shown: &DataType, rows: Option<&ScalarBuffer<u32>>) -> Result<ArrayRef> {
        let picked = rows.map(|rows| &rows[..]);
        let nulls = || match (&self.nulls, picked) {
            (Some(nulls), Some(rows)) => {
                Some(NullBuffer::new(BooleanBuffer::collect_bool(rows.len(), |i| {
                    nulls.is_valid(rows[i] as usize)
                })))
            }
            (nulls, _) => nulls.clone(),
        };
        let take_rows = |array: &ArrayRef| match rows {
            Some(rows) => take(array, &UInt32Array::new(rows.clone(), None), None),
            None => Ok(array.clone()),
        };
        let values = match &self.values {
            NarrowValues::Integers(frame) => integers(frame, shown, picked),
            NarrowValues::Floats(values) if *shown == DataType::Float32 => {
                gather(values, picked, |v| v as f32).into()
            }
            NarrowValues::Floats(values) if picked.is_none() => values.inner().clone(),
            NarrowValues::Floats(values) => gather(values, picked, |value| value).into(),
            NarrowValues::Dictionary { codes, entries: Strings { views, .. } } => {
                let codes =
                    with_offsets!(codes, codes => gather(codes, picked, |code| code.as_usize() as u32));
                let codes = PrimitiveArray::<UInt32Type>::new(codes.into(), nulls());
                return retype(take(views, &codes, None)?, shown);
            }
            NarrowValues::Strings(strings) => return retype(take_rows(&strings.views)?, shown),
            NarrowValues::Wide(array) => return Ok(take_rows(array)?),
        };
        let len = values.len() / shown.primitive_width().unwrap_or(1);
        Ok(make_array(ArrayData::builder(shown.clone()).len(len).add_buffer(values).nulls(nulls()).build()?))
    }
}

/// Two's complement addition is the same whatever the sign, so only the width of `shown` matters.
fn integers(frame: &Frame, shown: &DataType, rows: Option<&[u32]>) -> Buffer {
    macro_rules! as_width {
        ($wide:ty) => {{
            let base = frame.base as $wide;
            with_offsets!(&frame.offsets, offsets => {
                Buffer::from_vec(gather(offsets, rows, |offset| base.wrapping_add(offset.as_usize() as $wide)))
            })
        }};
    }
    match shown.primitive_width() {
        Some(1) => as_width!(u8),
        Some(2) => as_width!(u16),
        Some(4) => as_width!(u32),
        Some(8) => as_width!(u64),
        _ => as_width!(i128),
    }
}

/// Not multiversioned: `collect` cannot inline a closure that has other target features than its own.
fn gather<T: Copy, U>(values: &[T], rows: Option<&[u32]>, convert: impl Fn(T) -> U) -> Vec<U> {
    match rows {
        Some(rows) => rows.iter().map(|row| convert(values[*row as usize])).collect(),
        None => values.iter().map(|value| convert(*value)).collect(),
    }
}

fn retype(views: ArrayRef, shown: &DataType) -> Result<ArrayRef> {
    Ok(match views.data_type() {
        same if same == shown => views,
        DataType::Utf8View => Arc::new(views.as_string_view().clone().to_binary_view()),
        // Some string of the pack is not UTF-8. The slot of a NULL may still point at it.
        _ => arrow::compute::cast(&views, shown)?,
    })
}
