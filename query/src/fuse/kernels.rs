//! The loops of a fused aggregate, each over one chunk of rows.
//!
//! Arithmetic wraps because it has been proved not to overflow, and an unchecked loop vectorises.

use arrow::datatypes::ArrowNativeType;
use multiversion::multiversion;

use super::program::Reduce;

/// Rows are worked on this many at a time, so that a query's buffers stay in the nearest cache.
pub(super) const CHUNK_ROWS: usize = 512;
pub(super) const WORD_ROWS: usize = 64;
/// The most sums that one loop adds to. With their count they fill a cache line.
pub(super) const MAX_LANES: usize = 7;

/// The count of a slot's rows, and then a value for each lane.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Cell(pub(super) [i64; MAX_LANES + 1]);

/// The rows of a chunk within its pack.
#[derive(Clone, Copy)]
pub(super) enum Chunk<'a> {
    From(usize),
    At(&'a [u32]),
}

impl Reduce {
    pub(super) fn identity(self) -> i64 {
        match self {
            Self::Sum => 0,
            Self::Min => i64::MAX,
            Self::Max => i64::MIN,
        }
    }
}

/// Updates each of `out` with its row of `column`.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn read<T: Copy, U: Copy>(
    out: &mut [U],
    column: &[T],
    chunk: Chunk<'_>,
    update: impl Fn(U, T) -> U,
) {
    match chunk {
        Chunk::From(start) => {
            for (out, value) in out.iter_mut().zip(&column[start..]) {
                *out = update(*out, *value);
            }
        }
        Chunk::At(rows) => {
            for (out, row) in out.iter_mut().zip(rows) {
                *out = update(*out, column[*row as usize]);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn combine(out: &mut [i64], left: &[i64], right: &[i64], operator: impl Fn(i64, i64) -> i64) {
    for ((out, left), right) in out.iter_mut().zip(left).zip(right) {
        *out = operator(*left, *right);
    }
}

/// Reduces the values whose bit is set in `mask`, or all, into `total`.
pub(super) fn reduce(total: &mut i64, reduce: Reduce, values: &[i64], mask: Option<&[u64]>) {
    *total = match reduce {
        Reduce::Sum => reduce_with(*total, 0, values, mask, i64::wrapping_add),
        Reduce::Min => reduce_with(*total, i64::MAX, values, mask, i64::min),
        Reduce::Max => reduce_with(*total, i64::MIN, values, mask, i64::max),
    };
}

#[multiversion(targets("x86_64+avx2"))]
fn reduce_with(
    mut total: i64,
    identity: i64,
    values: &[i64],
    mask: Option<&[u64]>,
    operator: impl Fn(i64, i64) -> i64,
) -> i64 {
    let Some(mask) = mask else {
        for value in values {
            total = operator(total, *value);
        }
        return total;
    };
    for (values, word) in values.chunks(WORD_ROWS).zip(mask) {
        for (value, bit) in values.iter().zip(&BITS) {
            total = operator(total, if word & bit == 0 { identity } else { *value });
        }
    }
    total
}

/// The rows whose bit is set in `mask`, or all.
#[multiversion(targets("x86_64+avx2+popcnt"))]
pub(super) fn count(rows: usize, mask: Option<&[u64]>) -> i64 {
    let Some(mask) = mask else { return rows as i64 };
    let mut count = 0;
    for word in mask {
        count += i64::from(word.count_ones());
    }
    count
}

/// Adds up a pack's offsets whose bit is set in `mask`, or all.
pub(super) fn sum_offsets<T: ArrowNativeType>(offsets: &[T], mask: Option<&[u64]>) -> i128 {
    let upper = if size_of::<T>() > 4 { sum_bits::<T, 32>(offsets, mask) } else { 0 };
    (i128::from(upper) << 32) + i128::from(sum_bits::<T, 0>(offsets, mask))
}

/// The same for the 32 bits of each from bit `FROM` on. Their halves are added apart, in lanes of 32 bits, which
/// the rows of a pack cannot overflow.
#[multiversion(targets("x86_64+avx2"))]
fn sum_bits<T: ArrowNativeType, const FROM: u32>(offsets: &[T], mask: Option<&[u64]>) -> i64 {
    let part = |offset: &T| (offset.as_usize() as u64 >> FROM) as u32;
    const LANES: usize = 32;
    let bits = |group: usize| mask.map_or(u32::MAX, |mask| (mask[group / 2] >> (group % 2 * LANES)) as u32);
    let (groups, rest) = offsets.as_chunks::<LANES>();
    let (mut all, mut high) = ([0u32; LANES], [0u32; LANES]);
    for (group, offsets) in groups.iter().enumerate() {
        let bits = bits(group);
        for lane in 0..LANES {
            let offset = part(&offsets[lane]) & u32::from(bits & BITS[lane] as u32 != 0).wrapping_neg();
            all[lane] = all[lane].wrapping_add(offset);
            high[lane] += offset >> 16;
        }
    }
    let lane = |(all, high): (u32, u32)| (i64::from(high) << 16) + i64::from(all.wrapping_sub(high << 16));
    let rest = rest.iter().enumerate().filter(|(row, _)| bits(groups.len()) >> row & 1 == 1);
    all.into_iter().zip(high).map(lane).chain(rest.map(|(_, offset)| i64::from(part(offset)))).sum()
}

/// Each bit of a word on its own: testing against a table vectorises better than shifting.
static BITS: [u64; WORD_ROWS] = {
    let (mut bits, mut bit) = ([0; WORD_ROWS], 0);
    while bit < WORD_ROWS {
        bits[bit] = 1 << bit;
        bit += 1;
    }
    bits
};

/// Sends the rows whose bit is clear in `mask` to the slot `spare`.
pub(super) fn divert(slots: &mut [u16], mask: &[u64], spare: u16) {
    for (slots, word) in slots.chunks_mut(WORD_ROWS).zip(mask) {
        let mut clear = !word & (u64::MAX >> (WORD_ROWS - slots.len()));
        while clear != 0 {
            slots[clear.trailing_zeros() as usize] = spare;
            clear &= clear - 1;
        }
    }
}

/// Counts each row in its slot's cell, and reduces its value in each lane into it.
pub(super) fn scatter(cells: &mut [Cell], slots: &[u16], reduce: Reduce, lanes: &[&[i64]]) {
    let add = i64::wrapping_add;
    match (reduce, lanes.len()) {
        (_, 0) => scatter_lanes::<0>(cells, slots, lanes, add),
        (Reduce::Min, _) => scatter_lanes::<1>(cells, slots, lanes, i64::min),
        (Reduce::Max, _) => scatter_lanes::<1>(cells, slots, lanes, i64::max),
        (Reduce::Sum, 1) => scatter_lanes::<1>(cells, slots, lanes, add),
        (Reduce::Sum, 2) => scatter_lanes::<2>(cells, slots, lanes, add),
        (Reduce::Sum, 3) => scatter_lanes::<3>(cells, slots, lanes, add),
        (Reduce::Sum, 4) => scatter_lanes::<4>(cells, slots, lanes, add),
        (Reduce::Sum, 5) => scatter_lanes::<5>(cells, slots, lanes, add),
        (Reduce::Sum, 6) => scatter_lanes::<6>(cells, slots, lanes, add),
        (Reduce::Sum, _) => scatter_lanes::<MAX_LANES>(cells, slots, lanes, add),
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn scatter_lanes<const LANES: usize>(
    cells: &mut [Cell],
    slots: &[u16],
    lanes: &[&[i64]],
    operator: impl Fn(i64, i64) -> i64,
) {
    assert_eq!(lanes.len(), LANES);
    let lanes: [&[i64]; LANES] = std::array::from_fn(|lane| &lanes[lane][..slots.len()]);
    for (row, slot) in slots.iter().enumerate() {
        let Cell(cell) = &mut cells[usize::from(*slot)];
        cell[0] = cell[0].wrapping_add(1);
        for lane in 0..LANES {
            cell[lane + 1] = operator(cell[lane + 1], lanes[lane][row]);
        }
    }
}
