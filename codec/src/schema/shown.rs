//! Between stored and shown values, for the types in which the two differ by more than width.
//!
//! An ENUM is stored as its element's number and a SET as a bit for each element, and both are shown by name.
//! JSON is stored in its binary form and shown as text. A VECTOR is stored as a count and its floats.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Float32Array, LargeBinaryArray, ListArray, UInt64Array,
};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Float32Type, UInt64Type};
use arrow::error::ArrowError;

use super::{FieldType, TypeCode};
use crate::Result;
use crate::collation::Collation;
use crate::error::{ensure, error};
use crate::json::Json;
use crate::wire::Take;

impl FieldType {
    /// The text of an ENUM's number or a SET's bits, unless the type has no such element.
    pub fn name_of(&self, number: u64) -> Option<String> {
        if self.code == TypeCode::SET {
            let bits = (0..u64::BITS as usize).filter(|bit| number >> bit & 1 == 1);
            let names = bits.map(|bit| self.elements.get(bit).map(String::as_str));
            return Some(names.collect::<Option<Vec<_>>>()?.join(","));
        }
        // 0 is what a lax SQL mode stores for a value that is no element.
        number.checked_sub(1).map_or(Some(String::new()), |at| self.elements.get(at as usize).cloned())
    }

    /// The inverse of [`Self::name_of`]. A name that is no element may equal one under the collation.
    pub fn number_of(&self, text: &str) -> Option<u64> {
        let position = |name: &str| {
            self.elements.iter().position(|element| element == name).or_else(|| {
                let collation = Collation::named(&self.collation)?;
                let key = collation.sort_key(name.as_bytes());
                self.elements.iter().position(|element| collation.sort_key(element.as_bytes()) == key)
            })
        };
        match self.code {
            TypeCode::SET if text.is_empty() => Some(0),
            TypeCode::SET => text
                .split(',')
                .try_fold(0, |bits, name| Some(bits | 1u64.checked_shl(position(name)? as u32)?)),
            _ => position(text).map(|at| at as u64 + 1).or(text.is_empty().then_some(0)),
        }
    }

    /// Whether stored values must go through [`Self::translate`] to be shown.
    pub fn is_translated(&self) -> bool {
        matches!(self.code, TypeCode::ENUM | TypeCode::SET | TypeCode::JSON | TypeCode::VECTOR)
    }

    /// Stored values as the bytes of their text, or as lists for a VECTOR. One that has no meaning becomes NULL.
    ///
    /// Panics if the array is not of the stored type.
    pub fn translate(&self, stored: &dyn Array) -> Result<ArrayRef, ArrowError> {
        let texts: LargeBinaryArray = match self.code {
            TypeCode::ENUM | TypeCode::SET => {
                stored.as_primitive::<UInt64Type>().iter().map(|number| self.name_of(number?)).collect()
            }
            TypeCode::JSON => {
                let text = |document| Some(Json::decode(document).ok()?.to_string());
                stored.as_binary::<i32>().iter().map(|document| text(document?)).collect()
            }
            TypeCode::VECTOR => {
                let vectors = stored.as_binary::<i32>().iter().map(|cell| decode_vector(cell?));
                return Ok(Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(vectors)));
            }
            _ => return Ok(stored.slice(0, stored.len())),
        };
        cast(&texts, &DataType::Binary)
    }

    /// The values of an array of the shown type, in the stored type.
    pub fn store(&self, shown: &dyn Array) -> Result<ArrayRef> {
        fn each<T, U, A: FromIterator<Option<U>> + Array + 'static>(
            values: impl IntoIterator<Item = Option<T>>,
            convert: impl Fn(T) -> Result<U>,
        ) -> Result<ArrayRef> {
            let converted = values.into_iter().map(|value| value.map(&convert).transpose());
            Ok(Arc::new(converted.collect::<Result<A>>()?))
        }
        ensure!(
            self.shown_type().as_ref() == Some(shown.data_type()),
            "{} cannot be written from {}",
            self.code,
            shown.data_type()
        );
        match self.code {
            TypeCode::ENUM | TypeCode::SET => each::<_, _, UInt64Array>(shown.as_string_view(), |text| {
                self.number_of(text).ok_or_else(|| error!("{text:?} is not in the {}", self.code))
            }),
            TypeCode::JSON => {
                each::<_, _, BinaryArray>(shown.as_string_view(), |text| Json::parse(text)?.encode())
            }
            TypeCode::VECTOR => each::<_, _, BinaryArray>(shown.as_list::<i32>().iter(), |floats| {
                encode_vector(floats.as_primitive())
            }),
            _ => {
                let strict = CastOptions { safe: false, ..CastOptions::default() };
                cast_with_options(shown, &self.storage().arrow_type(), &strict)
                    .map_err(|cause| error!("{cause}"))
            }
        }
    }
}

fn decode_vector(mut cell: &[u8]) -> Option<impl Iterator<Item = Option<f32>>> {
    let count = cell.u32_le().ok()? as usize;
    let (floats, rest) = cell.as_chunks();
    (floats.len() == count && rest.is_empty())
        .then(|| floats.iter().map(|bytes| Some(f32::from_le_bytes(*bytes))))
}

fn encode_vector(floats: &Float32Array) -> Result<Vec<u8>> {
    ensure!(
        floats.iter().all(|float| float.is_some_and(f32::is_finite)),
        "a VECTOR holds only finite numbers"
    );
    let count = (floats.len() as u32).to_le_bytes();
    Ok(count.into_iter().chain(floats.values().iter().flat_map(|float| float.to_le_bytes())).collect())
}

/// The stored form of a VECTOR that is written as `[1, 2.5]`.
pub fn parse_vector(text: &str) -> Result<Vec<u8>> {
    let floats: Vec<f32> =
        serde_json::from_str(text).map_err(|cause| error!("invalid VECTOR text: {cause}"))?;
    encode_vector(&floats.into())
}
