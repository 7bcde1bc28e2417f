//! The lock CF's file in a snapshot. The other two CFs come as [`crate::sst`] files.
//!
//! It is key, value, key, value, each after its length, and ends with an empty key. As with SST files, keys
//! go in and come out **without** the `z` that they have in the file. A CF with no entries has no file.

use std::io::{self, BufRead, Read, Write};

use crate::error::{ensure, error};
use crate::key::DATA_PREFIX;
use crate::wire::{MAX_VARINT_BYTES, Put, Take};

/// Reads a lock file one entry at a time.
pub struct LockReader<R> {
    input: R,
    key: Vec<u8>,
    value: Vec<u8>,
    ended: bool,
}

impl<R: BufRead> LockReader<R> {
    /// Starts at the first entry.
    pub fn new(input: R) -> Self {
        Self { input, key: Vec::new(), value: Vec::new(), ended: false }
    }

    /// The next encoded key and its lock record. A damaged file gives [`io::ErrorKind::InvalidData`].
    pub fn next_entry(&mut self) -> io::Result<Option<(&[u8], &[u8])>> {
        if !self.ended {
            read_field(&mut self.input, &mut self.key)?;
            self.ended = self.key.is_empty();
        }
        if self.ended {
            ensure!(self.input.fill_buf()?.is_empty(), "lock file: bytes follow its end");
            return Ok(None);
        }
        read_field(&mut self.input, &mut self.value)?;
        let key = self
            .key
            .strip_prefix(&[DATA_PREFIX])
            .ok_or_else(|| error!("lock file: a key lacks its prefix"))?;
        Ok(Some((key, &self.value)))
    }
}

/// The buffer grows as bytes arrive, so a false length runs out of file and not out of memory.
fn read_field(input: &mut impl BufRead, field: &mut Vec<u8>) -> io::Result<()> {
    field.clear();
    for byte in input.by_ref().bytes().take(MAX_VARINT_BYTES) {
        field.push(byte?);
        if field.last() < Some(&0x80) {
            break;
        }
    }
    let len = field.as_slice().compact_length().map_err(|error| error.within("lock file"))?;
    field.clear();
    ensure!(
        input.take(len as u64).read_to_end(field)? == len,
        "lock file: cut short in a field of {len} bytes"
    );
    Ok(())
}

/// Writes a lock file one entry at a time.
pub struct LockWriter<W> {
    output: W,
    entry: Vec<u8>,
}

impl<W: Write> LockWriter<W> {
    /// Starts an empty file.
    pub fn new(output: W) -> Self {
        Self { output, entry: Vec::new() }
    }

    /// Appends an encoded key and its lock record.
    pub fn add(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.entry.clear();
        self.entry.put_compact_bytes(&[&[DATA_PREFIX], key].concat());
        self.entry.put_compact_bytes(value);
        self.output.write_all(&self.entry)
    }

    /// Ends the file.
    pub fn finish(mut self) -> io::Result<W> {
        self.output.write_all(&[0])?;
        Ok(self.output)
    }
}
