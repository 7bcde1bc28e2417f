//! Reading an SST file in key order, with one block in memory.
//!
//! A file that reads to its end without an error had valid checksums, strictly ascending keys, only puts,
//! and as many of them as its properties say.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use super::frame::{Checksum, FOOTER_BYTES, Footer, Handle, TRAILER_BYTES, UNCOMPRESSED, ZSTD};
use super::{ENTRY_COUNT_PROPERTY, KEY_TRAILER, PROPERTIES_BLOCK, block};
use crate::Result;
use crate::error::{bail, ensure, error};
use crate::key::DATA_PREFIX;
use crate::wire::Take;

/// A block holds at least one whole value, and TiDB's largest is 120 MiB.
const MAX_BLOCK_BYTES: usize = 128 << 20;
/// zstd needs four bytes for a run of 128 KiB, and can do no better.
const MAX_ZSTD_RATIO: usize = 32 << 10;

/// A cursor over an SST file. A damaged file gives [`io::ErrorKind::InvalidData`].
pub struct Reader<R> {
    file: File<R>,
    unread_blocks: std::vec::IntoIter<Handle>,
    unread_entries: u64,
    block: Vec<u8>,
    /// The entries of `block` after the current one.
    unread: Range<usize>,
    /// With the prefix and the trailer.
    key: Vec<u8>,
    previous_key: Vec<u8>,
    /// In `block`; `None` unless the cursor is on an entry.
    value: Option<Range<usize>>,
}

impl<R: Read + Seek> Reader<R> {
    /// Reads the footer and the index of a file that spans all of `input`, and stops before the first entry.
    pub fn open(input: R) -> io::Result<Self> {
        let (mut file, footer) = File::open(input)?;
        let mut block = Vec::new();
        file.read_block(footer.metaindex, &mut block)?;
        let properties = find_properties(&block).map_err(|error| error.within("SST metaindex"))?;
        file.read_block(properties, &mut block)?;
        let properties = Properties::parse(&block).map_err(|error| error.within("SST properties"))?;
        file.read_block(footer.index, &mut block)?;
        let handles = parse_index(&block, properties.delta_index, file.footer_offset)
            .map_err(|error| error.within("SST index"))?;
        Ok(Self {
            file,
            unread_blocks: handles.into_iter(),
            unread_entries: properties.entry_count,
            block,
            unread: 0..0,
            key: Vec::new(),
            previous_key: Vec::new(),
            value: None,
        })
    }

    /// Moves to the next key and value, and returns them; `None` at the end.
    pub fn next_entry(&mut self) -> io::Result<Option<(&[u8], &[u8])>> {
        self.value = None;
        while self.unread.is_empty() {
            let Some(handle) = self.unread_blocks.next() else {
                ensure!(self.unread_entries == 0, "SST file: {} entries are missing", self.unread_entries);
                return Ok(None);
            };
            self.file.read_block(handle, &mut self.block)?;
            self.unread = 0..block::entries(&self.block).map_err(|error| error.within("SST data"))?.len();
        }
        self.value = Some(self.take_entry().map_err(|error| error.within("SST data"))?);
        Ok(self.current())
    }

    /// What [`Self::next_entry`] last returned.
    pub fn current(&self) -> Option<(&[u8], &[u8])> {
        let value = self.value.clone()?;
        Some((&self.key[1..self.key.len() - KEY_TRAILER.len()], &self.block[value]))
    }

    fn take_entry(&mut self) -> Result<Range<usize>> {
        let mut input = &self.block[self.unread.clone()];
        let value_len = block::take_entry(&mut input, &mut self.key)?.len();
        self.unread.start = self.unread.end - input.len();
        let Some((key, [kind, ..])) = self.key.split_last_chunk::<{ KEY_TRAILER.len() }>() else {
            bail!("a key has only {} bytes", self.key.len());
        };
        ensure!(*kind == KEY_TRAILER[0], "an entry is of type {kind}, not a put");
        ensure!(key.first() == Some(&DATA_PREFIX), "a key lacks its prefix");
        ensure!(*self.previous_key < *key, "the keys do not ascend");
        key.clone_into(&mut self.previous_key);
        ensure!(self.unread_entries > 0, "there are more entries than the properties say");
        self.unread_entries -= 1;
        Ok(self.unread.start - value_len..self.unread.start)
    }
}

/// Fetches, verifies and expands blocks.
struct File<R> {
    input: R,
    footer_offset: u64,
    checksum: Checksum,
    stored: Vec<u8>,
    zstd: zstd::bulk::Decompressor<'static>,
}

impl<R: Read + Seek> File<R> {
    fn open(mut input: R) -> io::Result<(Self, Footer)> {
        let len = input.seek(SeekFrom::End(0))?;
        let Some(footer_offset) = len.checked_sub(FOOTER_BYTES as u64) else {
            bail!("SST file: only {len} bytes")
        };
        let mut footer = [0; FOOTER_BYTES];
        input.seek(SeekFrom::Start(footer_offset))?;
        input.read_exact(&mut footer)?;
        let footer = Footer::parse(&footer).map_err(|error| error.within("SST file"))?;
        let zstd = zstd::bulk::Decompressor::new()?;
        Ok((Self { input, footer_offset, checksum: footer.checksum, stored: Vec::new(), zstd }, footer))
    }

    fn read_block(&mut self, handle: Handle, block: &mut Vec<u8>) -> io::Result<()> {
        let Handle { offset, size } = handle;
        let possible = handle.end() <= self.footer_offset && size <= MAX_BLOCK_BYTES as u64;
        ensure!(possible, "SST block at {offset}: its {size} bytes pass the file's end or the size limit");
        self.stored.resize(size as usize + TRAILER_BYTES, 0);
        self.input.seek(SeekFrom::Start(offset))?;
        self.input.read_exact(&mut self.stored)?;
        Ok(self.expand(block).map_err(|error| error.within(format_args!("SST block at {offset}")))?)
    }

    fn expand(&mut self, block: &mut Vec<u8>) -> Result<()> {
        let size = self.stored.len() - TRAILER_BYTES;
        let (typed, mut checksum) = self.stored.split_at(size + 1);
        let checksum = checksum.u32_le()?;
        ensure!(self.checksum.of(typed).is_none_or(|computed| computed == checksum), "wrong checksum");
        let mut body = &typed[..size];
        block.clear();
        match typed[size] {
            UNCOMPRESSED => block.extend_from_slice(body),
            ZSTD => {
                let len = body.length()?;
                let limit = MAX_BLOCK_BYTES.min(size.saturating_mul(MAX_ZSTD_RATIO));
                ensure!(len <= limit, "{size} bytes claim to expand to {len}");
                block.reserve_exact(len);
                self.zstd.decompress_to_buffer(body, block).map_err(|cause| error!("zstd: {cause}"))?;
                ensure!(block.len() == len, "it expands to {} bytes, not {len}", block.len());
            }
            other => bail!("compression type {other} is not supported"),
        }
        Ok(())
    }
}

fn find_properties(metaindex: &[u8]) -> Result<Handle> {
    let mut properties = None;
    block::for_each(metaindex, |name, mut value| {
        ensure!(name != b"rocksdb.range_del", "range deletions are not supported");
        if name == PROPERTIES_BLOCK {
            properties = Some(Handle::take(&mut value)?);
        }
        Ok(())
    })?;
    properties.ok_or_else(|| error!("the file has no properties"))
}

struct Properties {
    entry_count: u64,
    delta_index: bool,
}

impl Properties {
    fn parse(block: &[u8]) -> Result<Self> {
        let mut properties = Self { entry_count: 0, delta_index: false };
        block::for_each(block, |name, mut value| {
            match name {
                ENTRY_COUNT_PROPERTY => properties.entry_count = value.uvarint()?,
                b"rocksdb.index.value.is.delta.encoded" => properties.delta_index = value.uvarint()? != 0,
                b"rocksdb.block.based.table.index.type" => {
                    // Binary search and hash search share one layout.
                    let kind = value.u32_le()?;
                    ensure!(kind <= 1, "index type {kind} is not supported");
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(properties)
    }
}

/// The blocks must fit in the file, which bounds their number: a compressed index could list millions.
fn parse_index(index: &[u8], delta: bool, footer_offset: u64) -> Result<Vec<Handle>> {
    let (mut input, mut key) = (block::entries(index)?, Vec::new());
    let mut handles: Vec<Handle> = Vec::new();
    while !input.is_empty() {
        let previous = handles.last().copied();
        let handle = if delta {
            take_delta_entry(&mut input, previous.unwrap_or_default())?
        } else {
            Handle::take(&mut block::take_entry(&mut input, &mut key)?)?
        };
        ensure!(previous.is_none_or(|previous| previous.end() <= handle.offset), "its blocks overlap");
        ensure!(handle.end() <= footer_offset, "a block passes the file's end");
        handles.push(handle);
    }
    Ok(handles)
}

/// From format 4 an index entry has no value length, and one that shares a prefix gives only a change of size.
fn take_delta_entry(input: &mut &[u8], previous: Handle) -> Result<Handle> {
    let shared = input.length()?;
    input.sized_bytes()?;
    if shared == 0 {
        return Handle::take(input);
    }
    Ok(Handle { offset: previous.end(), size: previous.size.wrapping_add_signed(input.varint()?) })
}
