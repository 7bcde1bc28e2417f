//! Checkpoint records in `sled`.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Space;
use crate::machine::{Edit, MetaStore};
use crate::{Error, Result};

/// It is read once, at start. `sled`'s default is 1 GiB.
const CACHE_BYTES: u64 = 1 << 20;

pub(super) struct Meta {
    config: Box<dyn Fn() -> sled::Config + Send + Sync>,
    /// After one failed write, `sled` fails every call until it is opened anew.
    db: Mutex<Option<sled::Db>>,
    space: Arc<Space>,
}

fn failure(error: sled::Error) -> Error {
    match error {
        sled::Error::Io(cause) => Error::storage(cause),
        other => Error::storage(other),
    }
}

impl Meta {
    pub(super) fn open(dir: &Path, space: Arc<Space>) -> Result<Self> {
        let dir = dir.to_owned();
        let config = move || sled::Config::new().path(&dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        Ok(Self { db: Mutex::new(Some(config().open().map_err(failure)?)), config: Box::new(config), space })
    }

    fn with_db<T>(&self, work: impl Fn(&sled::Db) -> sled::Result<T>) -> Result<T> {
        self.space.persist(|| {
            let mut slot = self.db.lock();
            // Its own threads may hold the lock of the one that failed for a while yet.
            let db = slot.take().map_or_else(|| (self.config)().open().map_err(|_| Error::DiskFull), Ok)?;
            work(&db).map_err(failure).inspect(|_| *slot = Some(db))
        })
    }
}

impl MetaStore for Meta {
    fn scan(&self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let strip = |(key, value): (sled::IVec, sled::IVec)| (key[prefix.len()..].to_vec(), value.to_vec());
        self.with_db(|db| db.scan_prefix(prefix).map(|pair| pair.map(strip)).collect())
    }

    fn commit(&self, edits: Vec<Edit>) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (key, value) in edits {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        self.with_db(|db| db.apply_batch(batch.clone()).and_then(|()| db.flush()).map(drop))
    }
}
