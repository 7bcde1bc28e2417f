//! The integers and byte strings that every format here is made of.
//!
//! Reading consumes the front of a slice and borrows from it, so a length field can never ask for more
//! than the input holds.

use crate::Result;
use crate::error::{bail, ensure, error};

const SIGN: u64 = 1 << 63;

/// The most bytes that a varint takes.
pub const MAX_VARINT_BYTES: usize = 10;

/// Checked reads from the front of a slice.
pub trait Take<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]>;

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    #[inline]
    fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    #[inline]
    fn u64_be(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    fn u32_le(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    fn uvarint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            if shift == 63 && byte > 1 {
                break;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        bail!("a varint exceeds 64 bits")
    }

    #[inline]
    fn varint(&mut self) -> Result<i64> {
        self.uvarint().map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    /// A length or count written as an unsigned varint.
    #[inline]
    fn length(&mut self) -> Result<usize> {
        let len = self.uvarint()?;
        usize::try_from(len).map_err(|_| error!("a length of {len} is out of range"))
    }

    /// Bytes after their length as an unsigned varint.
    fn sized_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.length()?;
        self.bytes(len)
    }

    /// The length that starts compact bytes, a signed varint.
    fn compact_length(&mut self) -> Result<usize> {
        let len = self.varint()?;
        usize::try_from(len).map_err(|_| error!("a length of {len} is out of range"))
    }

    fn compact_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.compact_length()?;
        self.bytes(len)
    }
}

impl<'a> Take<'a> for &'a [u8] {
    #[inline]
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        let left = self.len();
        ensure!(len <= left, "cut short: {len} bytes are needed and {left} are left");
        let (head, tail) = self.split_at(len);
        *self = tail;
        Ok(head)
    }
}

/// The writes that match [`Take`].
pub trait Put {
    fn put_u64_be(&mut self, value: u64);
    fn put_uvarint(&mut self, value: u64);
    fn put_varint(&mut self, value: i64);
    fn put_compact_bytes(&mut self, bytes: &[u8]);
}

impl Put for Vec<u8> {
    #[inline]
    fn put_u64_be(&mut self, value: u64) {
        self.extend_from_slice(&value.to_be_bytes());
    }

    #[inline]
    fn put_uvarint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn put_varint(&mut self, value: i64) {
        self.put_uvarint(((value << 1) ^ (value >> 63)).cast_unsigned());
    }

    fn put_compact_bytes(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as i64);
        self.extend_from_slice(bytes);
    }
}

/// Maps integers to bits whose unsigned order is the integers' order.
pub fn int_to_sortable(value: i64) -> u64 {
    value.cast_unsigned() ^ SIGN
}

pub fn int_from_sortable(bits: u64) -> i64 {
    (bits ^ SIGN).cast_signed()
}

/// Maps floats to bits whose unsigned order is the floats' order. Both zeros give the same bits.
pub fn float_to_sortable(value: f64) -> u64 {
    if value >= 0.0 { value.to_bits() | SIGN } else { !value.to_bits() }
}

pub fn float_from_sortable(bits: u64) -> f64 {
    f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN })
}
