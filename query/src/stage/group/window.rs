//! Numbers the keys of groups by their place in a window of integers.

use arrow::array::{Array, ArrayRef};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType;
use datafusion::error::Result;
use tideline_columnar::scan::bounds;

use crate::stage::integers;

/// The least and the greatest key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span(pub(super) i64, pub(super) i64);

impl Span {
    /// `None` unless the key is one integer, which is not always NULL.
    pub(super) fn of(keys: &[ArrayRef]) -> Result<Option<Self>> {
        let [key] = keys else { return Ok(None) };
        if !integers::is_integral(key.data_type()) {
            return Ok(None);
        }
        Ok(bounds(&integers::valid(&integers::values(key)?, key.nulls())).map(|(min, max)| Self(min, max)))
    }

    /// One less than the number of its values.
    pub(super) fn width(self) -> u64 {
        self.1.abs_diff(self.0)
    }

    pub(super) fn hull(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }
}

pub(super) struct Window {
    data_type: DataType,
    /// The key of the first slot.
    base: i64,
    /// For each key, one more than its number, or 0.
    slots: Vec<u32>,
    /// By number.
    keys: Vec<i64>,
    null: Option<usize>,
    /// No key lies outside it.
    pub(super) span: Span,
}

impl Window {
    pub(super) fn new(data_type: &DataType, span: Span) -> Self {
        let slots = vec![0; span.width() as usize + 1];
        Self { data_type: data_type.clone(), base: span.0, slots, keys: Vec::new(), null: None, span }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&self.slots[..]) + self.keys.capacity() * size_of::<i64>()
    }

    /// The keys, by number.
    pub(super) fn into_array(mut self) -> Result<ArrayRef> {
        self.keys.shrink_to_fit();
        let nulls =
            self.null.map(|null| BooleanBuffer::collect_bool(self.keys.len(), |at| at != null).into());
        integers::array(self.keys, nulls, &self.data_type)
    }

    /// Widens it to take in `span`, unless it would be wider than `most`, or the keys seem to have moved on for good.
    pub(super) fn admit(&mut self, span: Span, most: u64) -> bool {
        let hull = self.span.hull(span);
        if hull.0 < self.base || hull.1.abs_diff(self.base) >= self.slots.len() as u64 {
            if hull.width() > most || span.0 >= self.span.1 {
                return false;
            }
            // The margins keep a window that creeps outwards from being copied each time.
            let margin = (hull.width() / 4) as i64;
            self.base = hull.0.saturating_sub(margin);
            self.slots = vec![0; hull.1.saturating_add(margin).abs_diff(self.base) as usize + 1];
            for (number, key) in self.keys.iter().enumerate().filter(|(number, _)| Some(*number) != self.null)
            {
                self.slots[key.abs_diff(self.base) as usize] = number as u32 + 1;
            }
        }
        self.span = hull;
        true
    }

    /// Sets `numbers` to those of the rows, whose keys must be in the window.
    pub(super) fn number(&mut self, array: &ArrayRef, numbers: &mut Vec<usize>) -> Result<()> {
        let (values, mut count) = (integers::values(array)?, self.keys.len());
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
        if nulls.is_some() && self.null.is_none() {
            self.null = Some(count);
            count += 1;
        }
        numbers.resize(values.len(), 0);
        self.keys.resize(count + values.len(), 0);
        let (base, slots, keys) = (self.base, &mut self.slots[..], &mut self.keys[..]);
        // Each key is written down, and only a new one moves on from it, so that no branch depends on the keys.
        let mut number = |key: i64| {
            let slot = &mut slots[key.wrapping_sub(base) as usize];
            let is_new = *slot == 0;
            keys[count] = key;
            count += usize::from(is_new);
            *slot = std::hint::select_unpredictable(is_new, count as u32, *slot);
            *slot as usize - 1
        };
        match nulls.zip(self.null) {
            None => numbers.iter_mut().zip(&values).for_each(|(own, key)| *own = number(*key)),
            Some((nulls, null)) => {
                numbers.fill(null);
                nulls.valid_indices().for_each(|row| numbers[row] = number(values[row]));
            }
        }
        self.keys.truncate(count);
        Ok(())
    }
}
