//! Row format 2.
//!
//! ```text
//! 0x80, flags, cell count, NULL count, cell ids, NULL ids, end offsets of the cells, cells, [checksum]
//! ```
//!
//! Ids take one byte and offsets two, or four each in a *large* row. Cells have no type tags.

use crate::Result;
use crate::datum::Datum;
use crate::error::{bail, ensure, error};
use crate::schema::Storage;
use crate::wire::{Put, Take, float_from_sortable, float_to_sortable};

/// The first byte, which no row of format 1 has.
pub const MAGIC: u8 = 0x80;
const LARGE: u8 = 1;
const CHECKSUM: u8 = 2;

/// Hands `visit` the id and the cell of each column in a row; `None` is NULL.
#[inline]
pub fn for_each_cell<'a, E: From<crate::Error>>(
    mut row: &'a [u8],
    visit: impl FnMut(i64, Option<&'a [u8]>) -> Result<(), E>,
) -> Result<(), E> {
    let [_, flags] = row.array()?;
    ensure!(flags & !(LARGE | CHECKSUM) == 0, "unknown row flags {flags:#04x}");
    if flags & LARGE == 0 {
        visit_cells::<1, 2, E>(row, flags, visit)
    } else {
        visit_cells::<4, 4, E>(row, flags, visit)
    }
}

#[inline]
fn visit_cells<'a, const ID: usize, const OFFSET: usize, E: From<crate::Error>>(
    mut row: &'a [u8],
    flags: u8,
    mut visit: impl FnMut(i64, Option<&'a [u8]>) -> Result<(), E>,
) -> Result<(), E> {
    let cells = usize::from(u16::from_le_bytes(row.array()?));
    let nulls = usize::from(u16::from_le_bytes(row.array()?));
    let ids = row.bytes(cells * ID)?.as_chunks::<ID>().0;
    let null_ids = row.bytes(nulls * ID)?.as_chunks::<ID>().0;
    let ends = row.bytes(cells * OFFSET)?.as_chunks::<OFFSET>().0;
    let mut start = 0;
    for (id, end) in ids.iter().zip(ends) {
        let end = little_endian(end) as usize;
        let cell = row
            .get(start..end)
            .ok_or_else(|| error!("a cell spans bytes {start}..{end} of {}", row.len()))?;
        visit(little_endian(id).into(), Some(cell))?;
        start = end;
    }
    ensure!(start == row.len() || flags & CHECKSUM != 0, "{} bytes follow the last cell", row.len() - start);
    null_ids.iter().try_for_each(|id| visit(little_endian(id).into(), None))
}

#[inline]
fn little_endian<const N: usize>(bytes: &[u8; N]) -> u32 {
    let mut word = [0; 4];
    word[..N].copy_from_slice(bytes);
    u32::from_le_bytes(word)
}

/// The value of a cell, whose type only its column knows.
#[inline(always)]
pub fn read_cell(storage: Storage, cell: &[u8]) -> Result<Datum<'_>> {
    Ok(match storage {
        Storage::Signed | Storage::Duration => {
            let bits = read_unsigned(cell)?;
            let spare = 64 - 8 * cell.len();
            Datum::Int((bits << spare).cast_signed() >> spare)
        }
        Storage::Unsigned | Storage::Days | Storage::Micros => Datum::Uint(read_unsigned(cell)?),
        Storage::Float => {
            let bits = cell.try_into().map_err(|_| error!("a float has {} bytes", cell.len()))?;
            Datum::Float(float_from_sortable(u64::from_be_bytes(bits)))
        }
        Storage::Decimal(_) => Datum::Decimal(cell),
        Storage::Bytes => Datum::Bytes(cell.into()),
    })
}

#[inline(always)]
fn read_unsigned(cell: &[u8]) -> Result<u64> {
    Ok(match *cell {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bail!("an integer has {} bytes", cell.len()),
    })
}

/// Assembles rows of format 2 from their cells, one after another, reusing its buffers.
#[derive(Default)]
pub struct Builder {
    ids: Vec<u32>,
    null_ids: Vec<u32>,
    ends: Vec<u32>,
    cells: Vec<u8>,
}

impl Builder {
    /// Adds a column. Ids must ascend.
    #[inline]
    pub fn push(&mut self, id: u32, datum: &Datum<'_>) {
        match *datum {
            Datum::Null => return self.null_ids.push(id),
            Datum::Int(value) => {
                self.push_integer(value.cast_unsigned(), 65 - (value ^ (value >> 63)).leading_zeros())
            }
            Datum::Uint(value) => self.push_integer(value, 64 - value.leading_zeros()),
            Datum::Float(value) => self.cells.put_u64_be(float_to_sortable(value)),
            Datum::Bytes(ref bytes) => self.cells.extend_from_slice(bytes),
            Datum::Decimal(bytes) => self.cells.extend_from_slice(bytes),
        }
        self.ids.push(id);
        self.ends.push(self.cells.len() as u32);
    }

    #[inline]
    fn push_integer(&mut self, value: u64, significant_bits: u32) {
        let end = self.cells.len() + significant_bits.div_ceil(8).next_power_of_two() as usize;
        self.cells.extend_from_slice(&value.to_le_bytes());
        self.cells.truncate(end);
    }

    /// Appends the row, and starts the next.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        let highest_id = self.ids.last().max(self.null_ids.last()).copied().unwrap_or(0);
        let large = highest_id > u8::MAX.into() || self.cells.len() > u16::MAX.into();
        out.extend([MAGIC, if large { LARGE } else { 0 }]);
        out.extend((self.ids.len() as u16).to_le_bytes());
        out.extend((self.null_ids.len() as u16).to_le_bytes());
        let ids = self.ids.drain(..).chain(self.null_ids.drain(..));
        if large {
            out.extend(ids.chain(self.ends.drain(..)).flat_map(u32::to_le_bytes));
        } else {
            out.extend(ids.map(|id| id as u8));
            out.extend(self.ends.drain(..).flat_map(|end| (end as u16).to_le_bytes()));
        }
        out.append(&mut self.cells);
    }
}
