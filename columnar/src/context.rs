//! What all parts of one store share: its settings, its files and its cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::cache::Cache;
use crate::files::owned::{Directory, FileId};
use crate::{Error, Files, Result};

/// The most rows that a pack may be set to hold.
const MAX_PACK_ROWS: usize = 1 << 16;

/// A store's settings. They may change between restarts.
#[derive(Clone, Debug)]
pub struct Config {
    /// The most rows in a pack, from 1 to 65,536.
    pub pack_rows: usize,
    /// A pack of wide rows is cut short at about this size. Sorting, staging and compaction each hold a
    /// fixed number of packs.
    pub pack_bytes: usize,
    /// The versions that a segment is split to hold. At least `pack_rows`.
    pub segment_rows: usize,
    /// The memory for hot columns, and for what is known about files.
    pub cache_bytes: usize,
}

impl Config {
    /// The most full packs that a compaction holds: one of each layer that it merges, and two copies of those.
    pub const COMPACTION_PACKS: usize = 3 * crate::compact::MERGED_PACKS;
    /// The most packs that a [`Stager`](crate::Stager) holds: what it has gathered, joined and encoded.
    pub const STAGING_PACKS: usize = 6;
}

impl Default for Config {
    fn default() -> Config {
        Config { pack_rows: 1 << 14, pack_bytes: 16 << 20, segment_rows: 1 << 20, cache_bytes: 1 << 30 }
    }
}

pub(crate) struct Context {
    pub config: Config,
    pub files: Arc<Directory>,
    pub cache: Cache,
    next_id: AtomicU64,
}

impl Context {
    pub fn new(config: Config, files: Arc<dyn Files>) -> Result<Context> {
        if !(1..=MAX_PACK_ROWS.min(config.segment_rows)).contains(&config.pack_rows) {
            return Err(Error::Invalid(format!(
                "pack_rows must be from 1 to {MAX_PACK_ROWS}, and at most segment_rows"
            )));
        }
        let files = Directory::new(files);
        Ok(Context { cache: Cache::new(config.cache_bytes)?, config, files, next_id: AtomicU64::new(1) })
    }

    pub fn new_id(&self) -> FileId {
        FileId(self.next_id.fetch_add(1, Relaxed))
    }

    /// Keeps [`Context::new_id`] from returning an id that is in use.
    pub fn reserve(&self, id: FileId) {
        self.next_id.fetch_max(id.0.saturating_add(1), Relaxed);
    }
}
