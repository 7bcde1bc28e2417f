//! The table of the `apply` suite, which is shaped like sysbench's, and a model of what it must hold.
//!
//! Writes are numbered. A row's `k` is the number of its last write, and its text follows from that.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tideline_bench::answer::Answer;
use tpchgen::distribution::Distributions;
use tpchgen::text::TextPool;

const C_BYTES: usize = 120;
const PAD_BYTES: usize = 64;
pub const ROW_BYTES: usize = 2 * size_of::<i64>() + C_BYTES + PAD_BYTES;
/// Rows are pieces of this much of TPC-H's prose, which is far more than a compressor looks back.
const TEXT_BYTES: i32 = 4 << 20;

/// Reads every column.
pub const CHECK: &str =
    "SELECT count(*), sum(id), sum(k), sum(CASE WHEN c LIKE '%special%' THEN 1 ELSE 0 END),
    sum(CASE WHEN pad LIKE 'e%' THEN 1 ELSE 0 END) FROM t";

#[derive(Clone, Copy)]
pub struct Row {
    pub id: i64,
    pub k: i64,
}

pub struct Table {
    rng: SmallRng,
    text: TextPool,
    /// By `id`.
    k: Vec<i64>,
    writes: i64,
}

impl Table {
    pub fn new(rows: usize) -> Self {
        let (text, writes) = (TextPool::new(TEXT_BYTES, Distributions::static_default()), rows as i64);
        Self { rng: SmallRng::seed_from_u64(1), text, k: Vec::from_iter(0..writes), writes }
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        (0..).zip(&self.k).map(|(id, k)| Row { id, k: *k })
    }

    /// Updates so many different rows, chosen at random, and returns them in order.
    pub fn update(&mut self, count: usize) -> Vec<Row> {
        let mut ids = Vec::with_capacity(count);
        while ids.len() < count {
            ids.resize_with(count, || rand::Rng::random_range(&mut self.rng, 0..self.k.len()));
            ids.sort_unstable();
            ids.dedup();
        }
        let write = |id: usize| {
            self.k[id] = self.writes;
            self.writes += 1;
            Row { id: id as i64, k: self.k[id] }
        };
        ids.into_iter().map(write).collect()
    }

    /// A row's `c` and `pad`.
    pub fn text(&self, row: Row) -> [&str; 2] {
        let len = (C_BYTES + PAD_BYTES) as i32;
        let hash = row.k.cast_unsigned().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 33;
        let start = hash as i32 % (self.text.size() - len);
        self.text.text(start, start + len).split_at(C_BYTES).into()
    }

    /// The answer to [`CHECK`].
    pub fn expected(&self) -> Answer {
        let mut sums = [0; 5];
        for row in self.rows() {
            let [c, pad] = self.text(row);
            let terms = [1, row.id, row.k, c.contains("special").into(), pad.starts_with('e').into()];
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        Answer(vec![sums.map(|sum| sum.to_string()).into()])
    }
}
