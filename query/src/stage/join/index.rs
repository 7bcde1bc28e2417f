//! The side of a join that is held, and the index by which its rows are found.
//!
//! Each row has a *code*: one of its keys if that is an integer with few repeats, or else a hash of them all. The
//! codes are a [`KeySet`], and the number of bits before a code's own is its *bucket*. So the index takes a few
//! bytes for each row however the codes are spread, and an absent code costs one look at a bitmap.

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::concat_batches;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use multiversion::multiversion;
use tideline_columnar::scan::KeySet;

use crate::stage::flow::Flow;
use crate::stage::pile::{self, Pile};
use crate::stage::{Run, integers};

/// The most that an index and the sets of keys take for each row.
const INDEX_ROW_BYTES: usize = 32;
/// A set of few keys may take this much to be exact, or one part in [`SPARE_SHARE`] of the memory.
const SPARE_BYTES: usize = 8 << 20;
const SPARE_SHARE: usize = 128;

pub(super) enum Held {
    Memory(Rows),
    Disk(Pile),
}

pub(super) struct Rows {
    pub(super) batch: RecordBatch,
    key_sets: Vec<OnceLock<Arc<KeySet>>>,
    spare_bytes: usize,
    memory: MemoryReservation,
}

impl Held {
    pub(super) async fn of(flow: Flow, run: &Run) -> Result<Self> {
        let (mut pile, memory) = (Pile::of(flow, run).await?, run.reservation("the index of a join"));
        let fits = !pile.is_spilled() && u32::try_from(pile.rows).is_ok();
        if !fits || memory.try_grow(pile.bytes + pile.rows * INDEX_ROW_BYTES).is_err() {
            return pile.spill().map(|()| Self::Disk(pile));
        }
        let batch = concat_batches(&pile.schema, pile.batches())?;
        let key_sets = batch.columns().iter().map(|_| OnceLock::new()).collect();
        let spare_bytes = SPARE_BYTES.min(run.memory_limit() / SPARE_SHARE);
        Ok(Self::Memory(Rows { batch, key_sets, spare_bytes, memory }))
    }

    pub(super) fn rows(&self) -> usize {
        match self {
            Self::Memory(rows) => rows.batch.num_rows(),
            Self::Disk(pile) => pile.rows,
        }
    }

    /// `None` unless the column is of integers, and in memory.
    pub(super) fn key_set(&self, column: usize) -> Result<Option<&Arc<KeySet>>> {
        match self {
            Self::Memory(rows) => rows.key_set(column),
            Self::Disk(_) => Ok(None),
        }
    }
}

impl Rows {
    fn key_set(&self, column: usize) -> Result<Option<&Arc<KeySet>>> {
        let array = self.batch.column(column);
        if self.key_sets[column].get().is_none() && integers::is_integral(array.data_type()) {
            let set = self.set_of(&integers::values(array)?, array.nulls());
            self.key_sets[column].get_or_init(|| set);
        }
        Ok(self.key_sets[column].get())
    }

    fn set_of(&self, codes: &[i64], nulls: Option<&NullBuffer>) -> Arc<KeySet> {
        let set = KeySet::new(&integers::valid(codes, nulls), self.spare_bytes);
        self.memory.grow(size_of_val(set.words()).saturating_sub(codes.len() * size_of::<u64>()));
        Arc::new(set)
    }
}

pub(super) struct Index {
    pub(super) rows: Rows,
    /// Which of the keys is the code, unless a hash is.
    coded_key: Option<usize>,
    codes: Arc<KeySet>,
    /// For each word of `codes`, the bits before it.
    ranks: Vec<u32>,
    /// Where each bucket starts in `order`. `None` if each has one row.
    pub(super) starts: Option<Vec<u32>>,
    /// The rows with no NULL key, by bucket.
    pub(super) order: Vec<u32>,
}

/// The rows of a batch whose code is in the index, and the bucket of each.
pub(super) struct Hits {
    pub(super) rows: Vec<u32>,
    pub(super) buckets: Vec<u32>,
}

impl Index {
    pub(super) fn new(rows: Rows, keys: &[usize]) -> Result<Self> {
        let mut coded = None;
        for (position, column) in keys.iter().enumerate() {
            let tells_apart = |set: &&Arc<KeySet>| keys.len() == 1 || 2 * set.count() > rows.batch.num_rows();
            if coded.is_none() {
                coded = rows.key_set(*column)?.filter(tells_apart).map(|set| (position, set.clone()));
            }
        }
        let (coded_key, set) = coded.unzip();
        let (values, nulls) = codes(&rows.batch, keys, coded_key)?;
        let codes = set.unwrap_or_else(|| rows.set_of(&values, nulls.as_ref()));
        let ranks = ranks(codes.words());
        let Hits { rows: valid, buckets } = find(&codes, &ranks, &values, nulls.as_ref());
        let mut order = vec![0; valid.len()];
        // A row with NULL in another key has left its code, and maybe an empty bucket.
        let is_unique = valid.len() == codes.count() && (keys.len() == 1 || nulls.is_none());
        let starts = (!is_unique).then(|| {
            let mut ends = vec![0; codes.count() + 1];
            buckets.iter().for_each(|bucket| ends[*bucket as usize] += 1);
            (1..ends.len()).for_each(|bucket| ends[bucket] += ends[bucket - 1]);
            for (row, bucket) in valid.iter().zip(&buckets).rev() {
                ends[*bucket as usize] -= 1;
                order[ends[*bucket as usize] as usize] = *row;
            }
            ends
        });
        if starts.is_none() {
            valid.iter().zip(&buckets).for_each(|(row, bucket)| order[*bucket as usize] = *row);
        }
        Ok(Self { rows, coded_key, codes, ranks, starts, order })
    }

    /// Whether all the rows of a bucket are equal in the key at `position` to whatever finds them.
    pub(super) fn vouches_for(&self, position: usize) -> bool {
        self.coded_key == Some(position) && self.codes.is_exact()
    }

    pub(super) fn longest_bucket(&self) -> u32 {
        self.starts
            .iter()
            .flat_map(|starts| starts.windows(2))
            .map(|ends| ends[1] - ends[0])
            .max()
            .unwrap_or(1)
    }

    pub(super) fn find(&self, batch: &RecordBatch, keys: &[usize]) -> Result<Hits> {
        let (values, nulls) = codes(batch, keys, self.coded_key)?;
        Ok(find(&self.codes, &self.ranks, &values, nulls.as_ref()))
    }
}

/// Each row's code, and which rows have no NULL key.
fn codes(
    batch: &RecordBatch,
    keys: &[usize],
    coded_key: Option<usize>,
) -> Result<(ScalarBuffer<i64>, Option<NullBuffer>)> {
    let keys: Vec<&ArrayRef> = keys.iter().map(|key| batch.column(*key)).collect();
    let nulls = keys.iter().fold(None, |all, key| NullBuffer::union(all.as_ref(), key.nulls()));
    let codes = match coded_key {
        Some(position) => integers::values(keys[position])?,
        None => {
            Vec::from_iter(pile::hashes(keys, batch.num_rows(), 0)?.into_iter().map(u64::cast_signed)).into()
        }
    };
    Ok((codes, nulls))
}

#[multiversion(targets("x86_64+avx2+popcnt"))]
fn ranks(words: &[u64]) -> Vec<u32> {
    let (mut ranks, mut before) = (vec![0; words.len()], 0);
    for (rank, word) in ranks.iter_mut().zip(words) {
        *rank = before;
        before += word.count_ones();
    }
    ranks
}

/// Every row is written down, and only a hit moves on from it, so that no branch depends on the data.
#[multiversion(targets("x86_64+avx2+popcnt+bmi1+bmi2"))]
fn find(set: &KeySet, ranks: &[u32], codes: &[i64], nulls: Option<&NullBuffer>) -> Hits {
    let (mut rows, mut buckets, mut count) = (vec![0; codes.len()], vec![0; codes.len()], 0);
    for (row, code) in codes.iter().enumerate() {
        let (at, bit) = set.locate(*code);
        let word = set.words()[at];
        (rows[count], buckets[count]) = (row as u32, ranks[at] + (word & (bit - 1)).count_ones());
        count += usize::from((word & bit != 0) & nulls.is_none_or(|nulls| nulls.is_valid(row)));
    }
    rows.truncate(count);
    buckets.truncate(count);
    Hits { rows, buckets }
}
