//! A hash table of keys that is given their hashes, and works a column at a time.
//!
//! A row first finds the group that has its *tag*, which is half of its hash. Then each column is compared for all
//! the rows that found one. The few whose keys differ try again with another tag, as they will each time they come.

use arrow::array::{Array, ArrayData, ArrayRef, UInt32Array, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::compute::take;
use arrow::datatypes::{ArrowNativeType, DataType, i256};
use datafusion::error::Result;

use crate::stage::pile::compact_array;

/// A view holds a string of up to this many bytes itself. That of a longer one has its buffer's number in the
/// third quarter, and its offset there in the last.
const INLINE_BYTES: u32 = 12;

pub(super) struct Hashed {
    /// A tag in the upper half and one more than its group's number in the lower, or 0.
    slots: Vec<u64>,
    /// By number.
    pub(super) hashes: Vec<u64>,
    columns: Vec<Column>,
    /// Whether strings are copied out of buffers that have little else for it.
    compacts: bool,
}

struct Column {
    data_type: DataType,
    values: Box<dyn Values>,
    /// Empty until there is a NULL.
    is_valid: Vec<bool>,
}

/// Those of a NULL may be anything.
trait Values: Send {
    fn append(&mut self, array: &ArrayData);
    /// Adds to `strays` the rows whose value is not their group's.
    fn compare(&self, array: &ArrayData, rows: &[u32], numbers: &[usize], strays: &mut Vec<u32>);
    fn bytes(&self) -> usize;
    fn into_buffers(self: Box<Self>) -> Vec<Buffer>;
}

impl<T: ArrowNativeType> Values for Vec<T> {
    fn append(&mut self, array: &ArrayData) {
        self.extend_from_slice(&array.buffer(0)[..array.len()]);
    }

    fn compare(&self, array: &ArrayData, rows: &[u32], numbers: &[usize], strays: &mut Vec<u32>) {
        let values = array.buffer::<T>(0);
        strays.extend(rows.iter().filter(|row| values[**row as usize] != self[numbers[**row as usize]]));
    }

    fn bytes(&self) -> usize {
        self.capacity() * size_of::<T>()
    }

    fn into_buffers(self: Box<Self>) -> Vec<Buffer> {
        vec![Buffer::from_vec(*self)]
    }
}

#[derive(Default)]
struct Strings {
    views: Vec<u128>,
    buffers: Vec<Buffer>,
    long_bytes: usize,
}

fn long_string(view: u128, buffers: &[Buffer]) -> &[u8] {
    &buffers[(view >> 64) as u32 as usize][(view >> 96) as usize..][..view as u32 as usize]
}

impl Values for Strings {
    fn append(&mut self, array: &ArrayData) {
        let (shift, before) = ((self.buffers.len() as u128) << 64, self.long_bytes);
        self.views.extend(array.buffer::<u128>(0)[..array.len()].iter().map(|view| {
            let is_long = *view as u32 > INLINE_BYTES;
            self.long_bytes += if is_long { *view as u32 as usize } else { 0 };
            if is_long { view + shift } else { *view }
        }));
        if self.long_bytes > before {
            self.buffers.extend_from_slice(&array.buffers()[1..]);
        }
    }

    fn compare(&self, array: &ArrayData, rows: &[u32], numbers: &[usize], strays: &mut Vec<u32>) {
        let (views, buffers) = (array.buffer::<u128>(0), &array.buffers()[1..]);
        strays.extend(rows.iter().filter(|row| {
            match (views[**row as usize], self.views[numbers[**row as usize]]) {
                (theirs, ours) if theirs as u32 <= INLINE_BYTES || theirs as u64 != ours as u64 => {
                    theirs != ours
                }
                (theirs, ours) => long_string(theirs, buffers) != long_string(ours, &self.buffers),
            }
        }));
    }

    fn bytes(&self) -> usize {
        self.views.capacity() * size_of::<u128>() + self.long_bytes
    }

    fn into_buffers(self: Box<Self>) -> Vec<Buffer> {
        [Buffer::from_vec(self.views)].into_iter().chain(self.buffers).collect()
    }
}

impl Column {
    fn new(data_type: &DataType) -> Option<Self> {
        let values: Box<dyn Values> = match data_type.primitive_width() {
            // The two zeros of a float are equal, and differ.
            _ if data_type.is_floating() => return None,
            Some(1) => Box::<Vec<u8>>::default(),
            Some(2) => Box::<Vec<u16>>::default(),
            Some(4) => Box::<Vec<u32>>::default(),
            Some(8) => Box::<Vec<u64>>::default(),
            Some(16) => Box::<Vec<i128>>::default(),
            Some(32) => Box::<Vec<i256>>::default(),
            _ if matches!(data_type, DataType::Utf8View | DataType::BinaryView) => Box::<Strings>::default(),
            _ => return None,
        };
        Some(Self { data_type: data_type.clone(), values, is_valid: Vec::new() })
    }

    /// `groups` is how many there were.
    fn append(&mut self, array: &ArrayRef, groups: usize) {
        if array.null_count() > 0 || !self.is_valid.is_empty() {
            self.is_valid.resize(groups, true);
            self.is_valid.extend((0..array.len()).map(|row| array.is_valid(row)));
        }
        self.values.append(&array.to_data());
    }

    fn compare(&self, array: &ArrayRef, rows: &[u32], numbers: &[usize], strays: &mut Vec<u32>) {
        let data = array.to_data();
        if data.null_count() == 0 && self.is_valid.is_empty() {
            return self.values.compare(&data, rows, numbers, strays);
        }
        let mut valued = Vec::with_capacity(rows.len());
        for row in rows {
            let is_valid = self.is_valid.get(numbers[*row as usize]).is_none_or(|is_valid| *is_valid);
            match (is_valid, data.is_valid(*row as usize)) {
                (true, true) => valued.push(*row),
                (false, false) => {}
                (true, false) | (false, true) => strays.push(*row),
            }
        }
        self.values.compare(&data, &valued, numbers, strays);
    }

    #[allow(unsafe_code)]
    fn into_array(self, groups: usize) -> ArrayRef {
        let nulls = (!self.is_valid.is_empty()).then(|| NullBuffer::from(self.is_valid));
        let data =
            ArrayData::builder(self.data_type).len(groups).nulls(nulls).buffers(self.values.into_buffers());
        // SAFETY: each value is from an array of this type, and each view has been moved with its buffer. Checking
        // would read every string again. A debug build does.
        let data = unsafe { data.skip_validation(!cfg!(debug_assertions)) };
        make_array(data.build().expect("the keys are of their type"))
    }
}

impl Hashed {
    pub(super) fn takes(data_type: &DataType) -> bool {
        Column::new(data_type).is_some()
    }

    /// It must [take](Self::takes) all the types.
    pub(super) fn new<'a>(types: impl Iterator<Item = &'a DataType>, groups: usize, compacts: bool) -> Self {
        let columns = types.map(|each| Column::new(each).expect("it takes the type")).collect();
        let slots = vec![0; (2 * groups).next_power_of_two()];
        Self { slots, hashes: Vec::with_capacity(groups), columns, compacts }
    }

    pub(super) fn bytes(&self) -> usize {
        let columns = self.columns.iter().map(|column| column.values.bytes() + column.is_valid.capacity());
        (self.slots.len() + self.hashes.capacity()) * size_of::<u64>() + columns.sum::<usize>()
    }

    /// Sets `numbers` to those of the rows.
    pub(super) fn number(
        &mut self,
        keys: &[ArrayRef],
        hashes: &[u64],
        numbers: &mut Vec<usize>,
    ) -> Result<()> {
        self.reserve(hashes.len());
        numbers.resize(hashes.len(), 0);
        let mut rows = Vec::from_iter(0..hashes.len() as u32);
        for attempt in 0.. {
            let groups = self.hashes.len();
            let new = UInt32Array::from(self.find(&mut rows, hashes, attempt, numbers));
            let mut strays = Vec::new();
            for (column, key) in self.columns.iter_mut().zip(keys) {
                if !new.is_empty() {
                    let values = take(key, &new, None)?;
                    column.append(&if self.compacts { compact_array(values) } else { values }, groups);
                }
                column.compare(key, &rows, numbers, &mut strays);
            }
            if strays.is_empty() {
                break;
            }
            strays.sort_unstable();
            strays.dedup();
            rows = strays;
        }
        Ok(())
    }

    /// Numbers `rows` by their tags. Takes out and returns those that start a group.
    fn find(&mut self, rows: &mut Vec<u32>, hashes: &[u64], attempt: u32, numbers: &mut [usize]) -> Vec<u32> {
        let (slots, before) = (&mut self.slots[..], self.hashes.len());
        let (mask, shift) = (slots.len() - 1, attempt.wrapping_mul(0x9e37_79b9));
        let tag_of = |row: u32| u64::from((hashes[row as usize] as u32).wrapping_add(shift));
        // A loop with no branch has the slots fetched side by side, and not one after each wrong guess.
        std::hint::black_box(rows.iter().fold(0, |all, row| all | slots[tag_of(*row) as usize & mask]));
        let (mut new, mut new_count, mut old_count) = (vec![0; rows.len()], 0, 0);
        for position in 0..rows.len() {
            let (row, tag) = (rows[position], tag_of(rows[position]));
            let mut at = tag as usize & mask;
            while (slots[at] != 0) & (slots[at] >> 32 != tag) {
                at = (at + 1) & mask;
            }
            let is_new = slots[at] == 0;
            let next = tag << 32 | (before + new_count + 1) as u64;
            slots[at] = std::hint::select_unpredictable(is_new, next, slots[at]);
            numbers[row as usize] = slots[at] as u32 as usize - 1;
            (new[new_count], rows[old_count]) = (row, row);
            (new_count, old_count) = (new_count + usize::from(is_new), old_count + usize::from(!is_new));
        }
        rows.truncate(old_count);
        new.truncate(new_count);
        self.hashes.extend(new.iter().map(|row| hashes[*row as usize]));
        new
    }

    /// Keeps the slots at most half full, should `rows` more all be new.
    fn reserve(&mut self, rows: usize) {
        let needed = 2 * (self.hashes.len() + rows);
        if needed > self.slots.len() {
            let size = needed.next_power_of_two();
            for slot in
                std::mem::replace(&mut self.slots, vec![0; size]).into_iter().filter(|slot| *slot != 0)
            {
                let mut at = (slot >> 32) as usize & (size - 1);
                while self.slots[at] != 0 {
                    at = (at + 1) & (size - 1);
                }
                self.slots[at] = slot;
            }
        }
    }

    /// The keys by number, and their hashes.
    pub(super) fn into_arrays(self) -> (Vec<ArrayRef>, Vec<u64>) {
        let groups = self.hashes.len();
        (self.columns.into_iter().map(|column| column.into_array(groups)).collect(), self.hashes)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int16Array, StringViewArray};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn keys_that_share_a_hash_stay_apart() {
        let (mut rng, mut known) = (StdRng::seed_from_u64(2), std::collections::HashMap::new());
        let mut table = Hashed::new([DataType::Int16, DataType::Utf8View].iter(), 0, true);
        let mut batches = Vec::new();
        for nulls in [0.0, 0.2, 0.0] {
            let mut draw = || (!rng.random_bool(nulls)).then(|| rng.random_range(0..9i16));
            let rows = Vec::from_iter((0..300).map(|_| (draw(), draw())));
            let text = |number: i16| format!("{}{number}", "long ".repeat(number as usize % 2 * 4));
            let keys: [ArrayRef; 2] = [
                Arc::new(Int16Array::from_iter(rows.iter().map(|row| row.0))),
                Arc::new(StringViewArray::from_iter(rows.iter().map(|row| row.1.map(text)))),
            ];
            let keys = keys.map(|key| key.slice(7, 293));
            let hashes = Vec::from_iter(rows[7..].iter().map(|row| row.0.unwrap_or(0) as u64 % 3));
            let mut numbers = Vec::new();
            table.number(&keys, &hashes, &mut numbers).unwrap();
            rows[7..]
                .iter()
                .zip(&numbers)
                .for_each(|(row, n)| assert_eq!(known.entry(*row).or_insert(*n), n));
            batches.push((keys, UInt32Array::from_iter_values(numbers.into_iter().map(|n| n as u32))));
        }
        let (groups, hashes) = table.into_arrays();
        assert_eq!(hashes.len(), known.len());
        for (keys, numbers) in batches {
            keys.iter()
                .zip(&groups)
                .for_each(|(key, all)| assert_eq!(&take(all, &numbers, None).unwrap(), key));
        }
    }
}
