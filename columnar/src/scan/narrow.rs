//! Narrow columns: the form in which one column of one pack is cached, filtered and aggregated.
//!
//! Numbers, decimals and dates become the distance from the pack's least value, in the fewest whole
//! bytes. Repetitive strings become codes into a sorted dictionary. A narrow column has a slot for
//! every row of the pack, selected or not; the slot of a NULL holds offset or code 0.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryViewArray, DictionaryArray, StringArray, StringViewArray,
};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{max, min};
use arrow::datatypes::*;
use foldhash::HashMap;

use super::bounds;

/// Strings get a dictionary if they have at most this many distinct values...
const SMALL_DICTIONARY: usize = 256;
/// ...or if each occurs this often on average.
const DICTIONARY_REPEATS: usize = 4;

/// One column of one pack. Absent values have already been filled in.
#[derive(Clone, Debug)]
pub struct Narrow {
    /// The values. Their form may differ from one pack of a column to the next.
    pub values: NarrowValues,
    /// Which rows are not NULL. `None` if no row that a scan can select is NULL.
    pub nulls: Option<NullBuffer>,
    /// The rows that are NULL here only because the shown type cannot hold their value. `None` if none is.
    pub(crate) invalid: Option<BooleanBuffer>,
}

/// The forms of a [`Narrow`] column.
#[derive(Clone, Debug)]
pub enum NarrowValues {
    /// Integers, dates, times and `Decimal128`s, in the unit of [`Value::Integer`](crate::Value).
    Integers(Frame),
    /// Floats. Those of a column shown as `Float32` have been rounded to it.
    Floats(ScalarBuffer<f64>),
    /// Repetitive strings: row `i` is `entries[codes[i]]`.
    Dictionary {
        /// One code for each row.
        codes: Offsets,
        /// At least one entry; distinct, sorted and not NULL. Some may be in no selected row.
        entries: Strings,
    },
    /// Other strings, one for each row.
    Strings(Strings),
    /// Lists, `Decimal256`s, and `Decimal128`s that lie more than 2^64 apart, as they are.
    Wide(ArrayRef),
}

/// Frame-of-reference integers: row `i` is `base + offsets[i]`.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The least value of any row, selected or not.
    pub base: i128,
    /// The greatest value of any row, selected or not.
    pub max: i128,
    /// Each at most `max - base`.
    pub offsets: Offsets,
}

/// Unsigned integers in the narrowest type that holds them all. See [`with_offsets`](crate::with_offsets).
#[derive(Clone, Debug)]
pub enum Offsets {
    /// One byte each.
    U8(ScalarBuffer<u8>),
    /// Two bytes each.
    U16(ScalarBuffer<u16>),
    /// Four bytes each.
    U32(ScalarBuffer<u32>),
    /// Eight bytes each.
    U64(ScalarBuffer<u64>),
}

/// Evaluates an expression for whichever width an `&Offsets` has, with the name bound to its
/// `&ScalarBuffer`: `with_offsets!(&frame.offsets, values => values.len())`.
#[macro_export]
macro_rules! with_offsets {
    ($offsets:expr, $values:ident => $body:expr) => {
        match $offsets {
            $crate::scan::Offsets::U8($values) => $body,
            $crate::scan::Offsets::U16($values) => $body,
            $crate::scan::Offsets::U32($values) => $body,
            $crate::scan::Offsets::U64($values) => $body,
        }
    };
}

impl Offsets {
    fn collect(max: u64, offsets: impl Iterator<Item = u64>) -> Offsets {
        match max {
            0..=0xff => Offsets::U8(offsets.map(|offset| offset as u8).collect()),
            0x100..=0xffff => Offsets::U16(offsets.map(|offset| offset as u16).collect()),
            0x1_0000..=0xffff_ffff => Offsets::U32(offsets.map(|offset| offset as u32).collect()),
            _ => Offsets::U64(offsets.collect()),
        }
    }

    /// The offset of one row. Loops should match on the width once instead.
    pub fn get(&self, row: usize) -> u64 {
        with_offsets!(self, values => values[row].as_usize() as u64)
    }

    fn bytes(&self) -> usize {
        with_offsets!(self, values => values.inner().capacity())
    }
}

/// Strings in one contiguous buffer, with views into it made once.
#[derive(Clone, Debug)]
pub struct Strings {
    bytes: BinaryArray,
    /// `Utf8View` if every string is valid UTF-8, else `BinaryView`.
    pub(super) views: ArrayRef,
}

impl Strings {
    fn new(bytes: BinaryArray) -> Strings {
        let views: ArrayRef = match StringArray::try_from_binary(bytes.clone()) {
            Ok(text) => Arc::new(StringViewArray::from(&text)),
            Err(_) => Arc::new(BinaryViewArray::from(&bytes)),
        };
        Strings { bytes, views }
    }

    /// The strings. In a column shown as text, all but those of NULLs are valid UTF-8.
    pub fn bytes(&self) -> &BinaryArray {
        &self.bytes
    }

    fn size(&self) -> usize {
        self.bytes.get_buffer_memory_size() + self.bytes.len() * size_of::<u128>()
    }
}

impl Narrow {
    /// Narrows an array of a stored type, of lists, or a dictionary of strings. Strings are copied, so a slice does not pin its parent.
    pub(crate) fn new(stored: &ArrayRef) -> Narrow {
        let wide = || NarrowValues::Wide(stored.clone());
        let values = match stored.data_type() {
            DataType::Int64 => frame::<Int64Type>(stored).unwrap_or_else(wide),
            DataType::UInt64 => frame::<UInt64Type>(stored).unwrap_or_else(wide),
            DataType::Decimal128(..) => frame::<Decimal128Type>(stored).unwrap_or_else(wide),
            DataType::Float64 => {
                NarrowValues::Floats(stored.as_primitive::<Float64Type>().values().to_vec().into())
            }
            DataType::Binary => dictionary(stored.as_binary())
                .unwrap_or_else(|| NarrowValues::Strings(Strings::new(detached(stored.as_binary())))),
            DataType::Dictionary(..) => resorted(stored.as_dictionary()),
            _ => wide(),
        };
        Narrow {
            values,
            nulls: stored.nulls().filter(|nulls| nulls.null_count() > 0).cloned(),
            invalid: None,
        }
    }

    /// The memory that it holds.
    pub(crate) fn bytes(&self) -> usize {
        let values = match &self.values {
            NarrowValues::Integers(frame) => frame.offsets.bytes(),
            NarrowValues::Floats(values) => values.inner().capacity(),
            NarrowValues::Dictionary { codes, entries } => codes.bytes() + entries.size(),
            NarrowValues::Strings(strings) => strings.size(),
            NarrowValues::Wide(array) => array.get_buffer_memory_size(),
        };
        let masks = self.nulls.iter().map(NullBuffer::inner).chain(&self.invalid);
        values + masks.map(|mask| mask.inner().capacity()).sum::<usize>()
    }
}

fn frame<T: ArrowPrimitiveType<Native: Into<i128> + Ord>>(stored: &ArrayRef) -> Option<NarrowValues> {
    let array = stored.as_primitive::<T>();
    let extremes = if array.null_count() == 0 { bounds(array.values()) } else { min(array).zip(max(array)) };
    let (base, max): (i128, i128) = extremes.map_or((0, 0), |(min, max)| (min.into(), max.into()));
    let span = u64::try_from(max.checked_sub(base)?).ok()?;
    let offset = |value: T::Native| (value.into() as u64).wrapping_sub(base as u64);
    let offsets = match array.null_count() {
        0 => Offsets::collect(span, array.values().iter().copied().map(offset)),
        _ => Offsets::collect(span, array.iter().map(|value| value.map_or(0, offset))),
    };
    Some(NarrowValues::Integers(Frame { base, max, offsets }))
}

fn dictionary(strings: &BinaryArray) -> Option<NarrowValues> {
    let limit = SMALL_DICTIONARY.max(strings.len() / DICTIONARY_REPEATS);
    // Numbers start at 1 in order of appearance. 0 is NULL.
    let mut numbers: HashMap<&[u8], u32> = HashMap::default();
    let mut rows = Vec::with_capacity(strings.len());
    for string in strings {
        let next = numbers.len() as u32 + 1;
        rows.push(string.map_or(0, |string| *numbers.entry(string).or_insert(next)));
        if numbers.len() > limit {
            return None;
        }
    }
    if numbers.is_empty() {
        numbers.insert(b"", 1);
    }
    Some(sorted_dictionary(Vec::from_iter(numbers), rows.into_iter()))
}

/// From the dictionary of a file, which has distinct strings, and at least one.
fn resorted(strings: &DictionaryArray<Int32Type>) -> NarrowValues {
    let entries = strings.values().as_binary::<i32>();
    let numbered = (0..entries.len()).map(|at| (entries.value(at), at as u32 + 1)).collect();
    match strings.null_count() {
        0 => sorted_dictionary(numbered, strings.keys().values().iter().map(|key| *key as u32 + 1)),
        _ => {
            sorted_dictionary(numbered, strings.keys().iter().map(|key| key.map_or(0, |key| key as u32 + 1)))
        }
    }
}

/// The entries have the numbers from 1 on. That of a row is 0 if it is NULL.
fn sorted_dictionary(mut entries: Vec<(&[u8], u32)>, rows: impl Iterator<Item = u32>) -> NarrowValues {
    entries.sort_unstable();
    let mut codes = vec![0; entries.len() + 1];
    for (code, (_, number)) in entries.iter().enumerate() {
        codes[*number as usize] = code as u64;
    }
    NarrowValues::Dictionary {
        codes: Offsets::collect(entries.len() as u64 - 1, rows.map(|number| codes[number as usize])),
        entries: Strings::new(BinaryArray::from_iter_values(entries.iter().map(|(string, _)| string))),
    }
}

/// A copy that owns exactly the bytes it needs.
pub(crate) fn detached(strings: &BinaryArray) -> BinaryArray {
    let offsets = strings.value_offsets();
    let (start, end) = (offsets[0], offsets[strings.len()]);
    let bytes = Buffer::from_vec(strings.value_data()[start as usize..end as usize].to_vec());
    let offsets = OffsetBuffer::new(offsets.iter().map(|offset| offset - start).collect());
    BinaryArray::new(offsets, bytes, strings.nulls().cloned())
}
