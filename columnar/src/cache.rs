//! Hot columns, one pack at a time, within a byte budget. Runs never change, so no entry goes stale.

use std::sync::Arc;

use arrow::array::ArrayRef;
use quick_cache::sync::DefaultLifecycle;
use quick_cache::{OptionsBuilder, Weighter};

use crate::files::owned::FileId;
use crate::run::KeyColumn;
use crate::scan::Narrow;
use crate::scan::read::Form;
use crate::{ColumnId, Error, Result};

/// Each shard has an equal part of the budget, and admits no entry larger than that.
const MIN_SHARD_BYTES: usize = 64 << 20;
const MAX_SHARDS: usize = 64;
/// Sizes the cache's memory of recent evictions.
const TYPICAL_ENTRY_BYTES: usize = 32 << 10;
/// What an entry costs besides its values.
const ENTRY_OVERHEAD_BYTES: usize = 512;

/// A column of a pack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Key(KeyColumn),
    Values(ColumnId, Form),
}

/// A run, a pack's number in it, and a column.
pub(crate) type Address = (FileId, usize, Part);

#[derive(Clone)]
enum Entry {
    Key(ArrayRef),
    Values(Arc<Narrow>),
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Address, Entry> for ByBytes {
    fn weight(&self, _: &Address, entry: &Entry) -> u64 {
        let bytes = match entry {
            Entry::Key(array) => array.get_buffer_memory_size(),
            Entry::Values(narrow) => narrow.bytes(),
        };
        (bytes + ENTRY_OVERHEAD_BYTES) as u64
    }
}

pub(crate) struct Cache(quick_cache::sync::Cache<Address, Entry, ByBytes, foldhash::fast::FixedState>);

impl Cache {
    pub fn new(bytes: usize) -> Result<Cache> {
        let options = OptionsBuilder::new()
            .shards((bytes / MIN_SHARD_BYTES).clamp(1, MAX_SHARDS))
            .estimated_items_capacity((bytes / TYPICAL_ENTRY_BYTES).clamp(1, 1 << 20))
            .weight_capacity(bytes as u64)
            .build()
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let lifecycle = DefaultLifecycle::default();
        Ok(Cache(quick_cache::sync::Cache::with_options(options, ByBytes, Default::default(), lifecycle)))
    }

    /// A key column. Of threads that miss together, one loads it and the others wait.
    pub fn key(&self, address: &Address, load: impl FnOnce() -> Result<ArrayRef>) -> Result<ArrayRef> {
        match self.0.get_or_insert_with(address, || load().map(Entry::Key))? {
            Entry::Key(array) => Ok(array),
            Entry::Values(_) => unreachable!("values are cached at {address:?}"),
        }
    }

    /// A narrow column, as [`Cache::key`].
    pub fn values(&self, address: &Address, load: impl FnOnce() -> Result<Narrow>) -> Result<Arc<Narrow>> {
        match self.0.get_or_insert_with(address, || load().map(|narrow| Entry::Values(Arc::new(narrow))))? {
            Entry::Values(narrow) => Ok(narrow),
            Entry::Key(_) => unreachable!("a key column is cached at {address:?}"),
        }
    }

    pub fn contains(&self, address: &Address) -> bool {
        self.0.contains_key(address)
    }

    pub fn remove(&self, address: &Address) {
        self.0.remove(address);
    }

    pub fn bytes(&self) -> usize {
        self.0.weight() as usize
    }
}
