//! Checkpoint records in `sled`.

use std::path::Path;

use crate::machine::{Edit, MetaStore};
use crate::{Error, Result};

/// It is read once, at start. `sled`'s default is 1 GiB.
const CACHE_BYTES: u64 = 8 << 20;

pub(super) struct Meta(sled::Db);

impl Meta {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        config.open().map(Self).map_err(Error::storage)
    }
}

impl MetaStore for Meta {
    fn scan(&self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let pairs = self
            .0
            .scan_prefix(prefix)
            .map(|pair| pair.map(|(key, value)| (key[prefix.len()..].to_vec(), value.to_vec())));
        pairs.collect::<Result<_, _>>().map_err(Error::storage)
    }

    fn commit(&self, edits: Vec<Edit>) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (key, value) in edits {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        self.0.apply_batch(batch).and_then(|()| self.0.flush()).map(drop).map_err(Error::storage)
    }
}
