//! Gives each distinct key a number: by a hash table, or by its place in a window of integers.

use arrow::array::{Array, ArrayRef};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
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

pub(super) enum Keys {
    Hashed(Box<dyn GroupValues>),
    Window(Window),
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

impl Keys {
    /// With a `window`, it takes only the keys in that.
    pub(super) fn new(schema: &SchemaRef, window: Option<Span>) -> Result<Self> {
        Ok(match window {
            None => Self::Hashed(new_group_values(schema.clone(), &GroupOrdering::None)?),
            Some(span) => Self::Window(Window {
                data_type: schema.field(0).data_type().clone(),
                base: span.0,
                slots: vec![0; span.width() as usize + 1],
                keys: Vec::new(),
                null: None,
                span,
            }),
        })
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Hashed(values) => values.len(),
            Self::Window(window) => window.keys.len(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Hashed(values) => values.size(),
            Self::Window(window) => {
                size_of_val(&window.slots[..]) + window.keys.capacity() * size_of::<i64>()
            }
        }
    }

    /// Sets `numbers` to those of the rows.
    pub(super) fn number(&mut self, keys: &[ArrayRef], numbers: &mut Vec<usize>) -> Result<()> {
        match self {
            Self::Hashed(values) => values.intern(keys, numbers),
            Self::Window(window) => Ok(window.number(&integers::values(&keys[0])?, keys[0].nulls(), numbers)),
        }
    }

    /// The keys, by number.
    pub(super) fn into_arrays(self) -> Result<Vec<ArrayRef>> {
        match self {
            Self::Hashed(mut values) => values.emit(EmitTo::All),
            Self::Window(Window { data_type, mut keys, null, .. }) => {
                keys.shrink_to_fit();
                let nulls = null.map(|null| BooleanBuffer::collect_bool(keys.len(), |at| at != null).into());
                Ok(vec![integers::array(keys, nulls, &data_type)?])
            }
        }
    }
}

impl Window {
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

    fn number(&mut self, values: &[i64], nulls: Option<&NullBuffer>, numbers: &mut Vec<usize>) {
        numbers.resize(values.len(), 0);
        let (base, slots, mut count) = (self.base, &mut self.slots[..], self.keys.len());
        self.keys.resize(count + values.len() + 1, 0);
        let keys = &mut self.keys[..];
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let null = *nulls.map_or(&mut 0, |_| self.null.get_or_insert_with(|| (count, count += 1).0));
        // Each key is written down, and only a new one moves on from it, so that no branch depends on the keys.
        for (row, (key, number)) in values.iter().zip(numbers).enumerate() {
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                *number = null;
                continue;
            }
            let slot = &mut slots[key.wrapping_sub(base) as usize];
            let is_new = *slot == 0;
            keys[count] = *key;
            count += usize::from(is_new);
            *slot = std::hint::select_unpredictable(is_new, count as u32, *slot);
            *number = *slot as usize - 1;
        }
        self.keys.truncate(count);
    }
}
