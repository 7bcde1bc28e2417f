//! What surrounds the blocks: the handles that locate them, their checksums and the file's footer.

use crate::Result;
use crate::error::{bail, ensure};
use crate::wire::{Put, Take};

pub const FOOTER_BYTES: usize = 53;
/// A compression type and a checksum.
pub const TRAILER_BYTES: usize = 5;
pub const UNCOMPRESSED: u8 = 0;
pub const ZSTD: u8 = 7;

const MAGIC: u64 = 0x88e2_41b7_85f4_cff7;
/// A checksum type and two handles, padded.
const FOOTER_HEAD_BYTES: usize = 41;
const WRITTEN_FORMAT: u32 = 2;
const LAST_FORMAT: u32 = 5;

/// Where a block is, without its trailer.
#[derive(Debug, Clone, Copy, Default)]
pub struct Handle {
    pub offset: u64,
    pub size: u64,
}

impl Handle {
    pub fn take(input: &mut &[u8]) -> Result<Self> {
        Ok(Self { offset: input.uvarint()?, size: input.uvarint()? })
    }

    pub fn encode(self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_uvarint(self.offset);
        out.put_uvarint(self.size);
        out
    }

    /// The offset after the trailer.
    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.size).saturating_add(TRAILER_BYTES as u64)
    }
}

#[derive(Debug, Clone, Copy)]
#[repr(u8)]
pub enum Checksum {
    None = 0,
    Crc32c = 1,
    XxHash32 = 2,
    XxHash64 = 3,
    Xxh3 = 4,
}

impl Checksum {
    /// The checksum of a block with its compression type at the end, if the file has checksums.
    pub fn of(self, typed_block: &[u8]) -> Option<u32> {
        use xxhash_rust::{xxh3::xxh3_64, xxh32::xxh32, xxh64::xxh64};
        match self {
            Self::None => None,
            Self::Crc32c => Some(crc32c::crc32c(typed_block).rotate_right(15).wrapping_add(0xa282_ead8)),
            Self::XxHash32 => Some(xxh32(typed_block, 0)),
            Self::XxHash64 => Some(xxh64(typed_block, 0) as u32),
            Self::Xxh3 => {
                let (&compression, block) = typed_block.split_last()?;
                Some(xxh3_64(block) as u32 ^ u32::from(compression).wrapping_mul(0x6b90_83d9))
            }
        }
    }
}

pub struct Footer {
    pub checksum: Checksum,
    pub metaindex: Handle,
    pub index: Handle,
}

impl Footer {
    pub fn parse(footer: &[u8; FOOTER_BYTES]) -> Result<Self> {
        let (mut head, mut tail) = footer.split_at(FOOTER_HEAD_BYTES);
        let format = tail.u32_le()?;
        ensure!(tail == MAGIC.to_le_bytes(), "it does not end like a block-based table");
        let supported = (WRITTEN_FORMAT..=LAST_FORMAT).contains(&format);
        ensure!(
            supported,
            "format_version {format} is not supported: set TiKV's to {WRITTEN_FORMAT} to {LAST_FORMAT}"
        );
        let checksum = match head.byte()? {
            0 => Checksum::None,
            1 => Checksum::Crc32c,
            2 => Checksum::XxHash32,
            3 => Checksum::XxHash64,
            4 => Checksum::Xxh3,
            other => bail!("unknown checksum type {other}"),
        };
        Ok(Self { checksum, metaindex: Handle::take(&mut head)?, index: Handle::take(&mut head)? })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = [vec![self.checksum as u8], self.metaindex.encode(), self.index.encode()].concat();
        out.resize(FOOTER_HEAD_BYTES, 0);
        out.extend(WRITTEN_FORMAT.to_le_bytes());
        out.extend(MAGIC.to_le_bytes());
        out
    }
}
