//! Writing an SST file with TiKV's defaults: format 2, zstd, CRC32C and blocks of 32 KiB.

use std::io::{self, Write};

use super::frame::{Checksum, Footer, Handle, UNCOMPRESSED, ZSTD};
use super::{ENTRY_COUNT_PROPERTY, KEY_TRAILER, PROPERTIES_BLOCK, block};
use crate::error::ensure;
use crate::key::DATA_PREFIX;
use crate::wire::Put;

const BLOCK_BYTES: usize = 32 << 10;
const DATA_RESTART_INTERVAL: usize = 16;
const CHECKSUM: Checksum = Checksum::Crc32c;
/// A snapshot is read once, so speed matters more than size.
const ZSTD_LEVEL: i32 = 1;

/// Writes entries in key order, with one block in memory.
pub struct Writer<W> {
    output: W,
    offset: u64,
    data: block::Builder,
    index: block::Builder,
    entry_count: u64,
    key: Vec<u8>,
    zstd: zstd::bulk::Compressor<'static>,
}

impl<W: Write> Writer<W> {
    /// Starts an empty file.
    pub fn new(output: W) -> io::Result<Self> {
        Ok(Self {
            output,
            offset: 0,
            data: block::Builder::new(DATA_RESTART_INTERVAL),
            index: block::Builder::new(1),
            entry_count: 0,
            key: Vec::new(),
            zstd: zstd::bulk::Compressor::new(ZSTD_LEVEL)?,
        })
    }

    /// Appends an entry. Fails unless its key is above the last.
    pub fn add(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let ascends = self.entry_count == 0 || self.key[1..self.key.len() - KEY_TRAILER.len()] < *key;
        ensure!(ascends, "SST keys must ascend, and {} does not", hex::encode(key));
        self.key.clear();
        self.key.push(DATA_PREFIX);
        self.key.extend_from_slice(key);
        self.key.extend_from_slice(&KEY_TRAILER);
        self.data.add(&self.key, value);
        self.entry_count += 1;
        if self.data.len() >= BLOCK_BYTES {
            self.end_data_block()?;
        }
        Ok(())
    }

    /// Ends the file.
    pub fn finish(mut self) -> io::Result<W> {
        if self.data.len() > 0 {
            self.end_data_block()?;
        }
        let index = self.index.finish();
        let index = self.write_compressed(&index)?;
        let mut entry_count = Vec::new();
        entry_count.put_uvarint(self.entry_count);
        let properties = self.write_meta_block(ENTRY_COUNT_PROPERTY, &entry_count)?;
        let metaindex = self.write_meta_block(PROPERTIES_BLOCK, &properties.encode())?;
        self.output.write_all(&Footer { checksum: CHECKSUM, metaindex, index }.encode())?;
        Ok(self.output)
    }

    fn end_data_block(&mut self) -> io::Result<()> {
        let block = self.data.finish();
        let handle = self.write_compressed(&block)?;
        self.index.add(&self.key, &handle.encode());
        Ok(())
    }

    fn write_meta_block(&mut self, name: &[u8], value: &[u8]) -> io::Result<Handle> {
        let mut block = block::Builder::new(1);
        block.add(name, value);
        self.write_block(block.finish(), UNCOMPRESSED)
    }

    fn write_compressed(&mut self, block: &[u8]) -> io::Result<Handle> {
        let mut stored = Vec::new();
        stored.put_uvarint(block.len() as u64);
        stored.extend(self.zstd.compress(block)?);
        self.write_block(stored, ZSTD)
    }

    fn write_block(&mut self, mut stored: Vec<u8>, compression: u8) -> io::Result<Handle> {
        let handle = Handle { offset: self.offset, size: stored.len() as u64 };
        stored.push(compression);
        stored.extend(CHECKSUM.of(&stored).unwrap_or_default().to_le_bytes());
        self.output.write_all(&stored)?;
        self.offset = handle.end();
        Ok(handle)
    }
}
