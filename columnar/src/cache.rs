//! What can be read again from a file, within a byte budget: hot columns by pack, Parquet footers and
//! marks. Files never change, so no entry goes stale. Pack statistics always stay in memory, and the
//! budget shrinks by as much as they take.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{Array, ArrayRef};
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
/// The budget follows the statistics in steps of this size.
const RESERVATION_STEP_BYTES: usize = 1 << 20;
/// However much the statistics take, one part in this many of the budget is left to read with.
const LEAST_SHARE: usize = 8;

/// A piece of a file. Each kind is cached as one type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Key(KeyColumn),
    Values(ColumnId, Form),
    Footer,
    Marks,
}

/// A file, a pack's number in it or zero, and the piece.
pub(crate) type Address = (FileId, usize, Part);

/// Something that can be cached.
pub(crate) trait Weigh: Any + Send + Sync {
    fn weight_bytes(&self) -> usize;
}

impl Weigh for ArrayRef {
    fn weight_bytes(&self) -> usize {
        self.get_buffer_memory_size()
    }
}

impl Weigh for Narrow {
    fn weight_bytes(&self) -> usize {
        self.bytes()
    }
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Address, Arc<dyn Weigh>> for ByBytes {
    fn weight(&self, _: &Address, entry: &Arc<dyn Weigh>) -> u64 {
        (entry.weight_bytes() + ENTRY_OVERHEAD_BYTES) as u64
    }
}

pub(crate) struct Cache {
    entries: quick_cache::sync::Cache<Address, Arc<dyn Weigh>, ByBytes, foldhash::fast::FixedState>,
    budget_bytes: usize,
    reserved_bytes: AtomicUsize,
}

impl Cache {
    pub fn new(budget_bytes: usize) -> Result<Cache> {
        let options = OptionsBuilder::new()
            .shards((budget_bytes / MIN_SHARD_BYTES).clamp(1, MAX_SHARDS))
            .estimated_items_capacity((budget_bytes / TYPICAL_ENTRY_BYTES).clamp(1, 1 << 20))
            .weight_capacity(budget_bytes as u64)
            .build()
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let lifecycle = DefaultLifecycle::default();
        let entries = quick_cache::sync::Cache::with_options(options, ByBytes, Default::default(), lifecycle);
        Ok(Cache { entries, budget_bytes, reserved_bytes: AtomicUsize::new(0) })
    }

    /// Of threads that miss together, one loads the entry and the others wait.
    pub fn get<T: Weigh>(&self, address: &Address, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let load = || load().map(|loaded| Arc::new(loaded) as Arc<dyn Weigh>);
        let entry: Arc<dyn Any + Send + Sync> = self.entries.get_or_insert_with(address, load)?;
        Ok(entry.downcast().expect("each kind of part is cached as one type"))
    }

    pub fn contains(&self, address: &Address) -> bool {
        self.entries.contains_key(address)
    }

    pub fn remove(&self, address: &Address) {
        self.entries.remove(address);
    }

    /// Makes room for memory that is held elsewhere.
    pub fn reserve(&self, bytes: usize) {
        let before = self.reserved_bytes.fetch_add(bytes, Relaxed);
        self.resize(before, before + bytes);
    }

    pub fn release(&self, bytes: usize) {
        let before = self.reserved_bytes.fetch_sub(bytes, Relaxed);
        self.resize(before, before - bytes);
    }

    fn resize(&self, reserved_before: usize, reserved: usize) {
        if reserved_before / RESERVATION_STEP_BYTES != reserved / RESERVATION_STEP_BYTES {
            let left = self.budget_bytes.saturating_sub(reserved - reserved % RESERVATION_STEP_BYTES);
            self.entries.set_capacity(left.max(self.budget_bytes / LEAST_SHARE) as u64);
        }
    }

    /// The entries alone.
    pub fn bytes(&self) -> usize {
        self.entries.weight() as usize
    }

    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::UInt8Array;

    use super::*;

    #[test]
    fn entries_make_way_for_what_is_reserved() {
        let cache = Cache::new(16 << 20).unwrap();
        let fill = || {
            for number in 0..300 {
                let array = || Ok(Arc::new(UInt8Array::from(vec![0; 64 << 10])) as ArrayRef);
                cache.get(&(FileId(1), number, Part::Key(KeyColumn::Handle)), array).unwrap();
            }
            cache.bytes().div_ceil(1 << 20)
        };
        assert_eq!(fill(), 16);
        cache.reserve(10 << 20);
        assert_eq!((cache.bytes().div_ceil(1 << 20), fill()), (6, 6));
        cache.reserve(10 << 20);
        assert_eq!(fill(), 2);
        cache.release(20 << 20);
        assert_eq!(fill(), 16);
    }
}
