//! Groups with the states of their aggregates.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt64Array};
use arrow::datatypes::UInt64Type;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::GroupsAccumulator;

use super::hashed::Hashed;
use super::window::Window;

pub(super) enum Keys {
    Hashed(Hashed),
    Window(Window),
}

pub(super) struct Table {
    pub(super) keys: Keys,
    pub(super) accumulators: Vec<Box<dyn GroupsAccumulator>>,
    /// That went into it.
    pub(super) rows: usize,
    pub(super) memory: MemoryReservation,
}

impl Table {
    pub(super) fn groups(&self) -> usize {
        match &self.keys {
            Keys::Hashed(hashed) => hashed.hashes.len(),
            Keys::Window(window) => window.len(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let keys = match &self.keys {
            Keys::Hashed(hashed) => hashed.bytes(),
            Keys::Window(window) => window.bytes(),
        };
        keys + self.accumulators.iter().map(|each| each.size()).sum::<usize>()
    }
}

impl Keys {
    /// Sets `numbers` to those of the rows.
    pub(super) fn number(
        &mut self,
        keys: &[ArrayRef],
        hashes: impl FnOnce() -> Result<ArrayRef>,
        numbers: &mut Vec<usize>,
    ) -> Result<()> {
        match self {
            Self::Hashed(hashed) => {
                hashed.number(keys, hashes()?.as_primitive::<UInt64Type>().values(), numbers)
            }
            Self::Window(window) => window.number(&keys[0], numbers),
        }
    }

    /// The keys by number, and their hashes if those are known.
    pub(super) fn into_arrays(self) -> Result<(Vec<ArrayRef>, Option<ArrayRef>)> {
        Ok(match self {
            Self::Hashed(hashed) => {
                let (keys, hashes) = hashed.into_arrays();
                (keys, Some(Arc::new(UInt64Array::from(hashes))))
            }
            Self::Window(window) => (vec![window.into_array()?], None),
        })
    }
}
