//! The inside of a block: sorted entries, each key given as what it adds to a prefix of the one before.
//!
//! ```text
//! (shared length, added length, value length, added bytes, value)*, restart offsets, restart count
//! ```
//!
//! A restart is an entry that shares nothing. They serve binary search, so reading in order skips the list.

use crate::Result;
use crate::error::{ensure, error};
use crate::wire::{Put, Take};

/// The part of a block that holds its entries.
pub fn entries(block: &[u8]) -> Result<&[u8]> {
    let (rest, count) =
        block.split_last_chunk().ok_or_else(|| error!("a block has {} bytes", block.len()))?;
    let count = u32::from_le_bytes(*count) as usize;
    let len = rest.len().checked_sub(count.saturating_mul(size_of::<u32>()));
    len.map(|len| &rest[..len]).ok_or_else(|| error!("a block of {} bytes has {count} restarts", block.len()))
}

/// Reads one entry: turns `key` from the previous key into this one, and returns the value.
#[inline]
pub fn take_entry<'a>(input: &mut &'a [u8], key: &mut Vec<u8>) -> Result<&'a [u8]> {
    let (shared, added, value_len) = (input.length()?, input.length()?, input.length()?);
    ensure!(shared <= key.len(), "a key shares {shared} bytes with one of {}", key.len());
    key.truncate(shared);
    key.extend_from_slice(input.bytes(added)?);
    input.bytes(value_len)
}

/// Hands `visit` each key and value of a block.
pub fn for_each(block: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
    let (mut input, mut key) = (entries(block)?, Vec::new());
    while !input.is_empty() {
        let value = take_entry(&mut input, &mut key)?;
        visit(&key, value)?;
    }
    Ok(())
}

/// Assembles blocks one after another.
pub struct Builder {
    restart_interval: usize,
    bytes: Vec<u8>,
    restarts: Vec<u32>,
    count: usize,
    last_key: Vec<u8>,
}

impl Builder {
    pub fn new(restart_interval: usize) -> Self {
        Self { restart_interval, bytes: Vec::new(), restarts: vec![0], count: 0, last_key: Vec::new() }
    }

    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        let mut shared = 0;
        if !self.count.is_multiple_of(self.restart_interval) {
            shared = key.iter().zip(&self.last_key).take_while(|(new, old)| new == old).count();
        } else if self.count > 0 {
            self.restarts.push(self.bytes.len() as u32);
        }
        for len in [shared, key.len() - shared, value.len()] {
            self.bytes.put_uvarint(len as u64);
        }
        self.bytes.extend_from_slice(&key[shared..]);
        self.bytes.extend_from_slice(value);
        key.clone_into(&mut self.last_key);
        self.count += 1;
    }

    /// The size of the entries in the open block.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Takes the block, and opens the next.
    pub fn finish(&mut self) -> Vec<u8> {
        let next = Vec::with_capacity(self.bytes.capacity());
        let mut block = std::mem::replace(&mut self.bytes, next);
        let count = self.restarts.len() as u32;
        block.extend(self.restarts.iter().chain([&count]).flat_map(|word| word.to_le_bytes()));
        self.restarts.truncate(1);
        self.count = 0;
        block
    }
}
