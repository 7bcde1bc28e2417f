//! Several batches of versions, read as one. Only their keys are joined for sorting, so that each value is
//! copied once, straight to its place in the result.

use arrow::compute::interleave;
use itertools::Itertools;

use crate::{Result, Versions};

pub(crate) struct Merge<'a> {
    batches: &'a [Versions],
    /// The versions of all the batches, end to end, without their columns.
    pub keys: Versions,
    /// For each of those, its batch and its row there.
    places: Vec<(u32, u32)>,
}

impl<'a> Merge<'a> {
    /// Of at least one batch.
    pub fn new(batches: &'a [Versions]) -> Result<Self> {
        let keys =
            batches.iter().map(|batch| Versions { columns: Vec::new(), ..batch.clone() }).collect_vec();
        let keys = Versions::concat(&keys)?;
        let mut places = Vec::with_capacity(keys.len());
        for (number, batch) in (0..).zip(batches) {
            places.extend((0..batch.len() as u32).map(|row| (number, row)));
        }
        Ok(Self { batches, keys, places })
    }

    /// The rows of [`Self::keys`] in the order of a run. Of repeats, only the first given is kept.
    pub fn sorted_rows(&self) -> Vec<u32> {
        let mut rows = Vec::from_iter(0..self.keys.len() as u32);
        rows.sort_by_key(|row| self.keys.key(*row as usize));
        rows.dedup_by_key(|row| self.keys.key(*row as usize));
        rows
    }

    /// These rows of [`Self::keys`], with all the columns of the batches that they come from.
    pub fn take(&self, rows: &[u32]) -> Result<Versions> {
        if rows.is_empty() {
            return Ok(self.keys.slice(0..0));
        }
        // A table with many segments takes a few rows for each, of many small batches.
        let (mut used, mut numbers) = (Vec::new(), vec![None; self.batches.len()]);
        let place = |row: &u32| {
            let (batch, row) = self.places[*row as usize];
            let number = numbers[batch as usize].get_or_insert_with(|| {
                used.push(&self.batches[batch as usize]);
                used.len() - 1
            });
            (*number, row as usize)
        };
        let places = rows.iter().map(place).collect_vec();
        let commit_ts = rows.iter().map(|row| self.keys.commit_ts[*row as usize]).collect();
        Versions::combine(&used, commit_ts, |arrays| interleave(arrays, &places))
    }
}
