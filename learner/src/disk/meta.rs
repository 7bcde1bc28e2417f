//! Checkpoint records in `sled`.
//!
//! `sled` passes over damaged parts of its log, so a start could find a region's record and not its rows'.
//! One more record, written with every commit, holds a checksum of all the others.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Space;
use crate::machine::{Edit, MetaStore};
use crate::{Error, Result};

/// It is read once, at start. `sled`'s default is 1 GiB.
const CACHE_BYTES: u64 = 1 << 20;
const CHECKSUM: &[u8] = b"\0checksum";
/// How long the threads of an instance that failed may go on holding its file lock.
const LOCK_WAIT: Duration = Duration::from_secs(10);
const LOCK_POLL: Duration = Duration::from_millis(50);

pub(super) struct Meta {
    dir: PathBuf,
    /// After one failed write, `sled` fails every call until it is opened anew.
    db: Mutex<Option<sled::Db>>,
    space: Arc<Space>,
}

fn failure(error: sled::Error) -> Error {
    match error {
        sled::Error::Io(cause) => Error::storage(cause),
        other => Error::Damaged(other.to_string()),
    }
}

/// The checksum of all records is the sum of these, so a commit reads only those that it changes.
fn checksum_of(key: &[u8], value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize()
}

fn stored_checksum(db: &sled::Db) -> sled::Result<u32> {
    Ok(db.get(CHECKSUM)?.and_then(|bytes| bytes[..].try_into().ok()).map_or(0, u32::from_le_bytes))
}

fn is_whole(db: &sled::Db) -> sled::Result<bool> {
    let add = |sum: u32, record: sled::Result<(sled::IVec, sled::IVec)>| {
        record.map(
            |(key, value)| if key == CHECKSUM { sum } else { sum.wrapping_add(checksum_of(&key, &value)) },
        )
    };
    Ok(db.iter().try_fold(0, add)? == stored_checksum(db)?)
}

fn open_whole(dir: &Path) -> Result<sled::Db> {
    let began = Instant::now();
    let db = loop {
        match sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None).open() {
            // No system call fails with this kind, which is how `sled` says that the lock is held.
            Err(sled::Error::Io(error))
                if error.kind() == ErrorKind::Other && began.elapsed() < LOCK_WAIT =>
            {
                std::thread::sleep(LOCK_POLL);
            }
            opened => break opened.map_err(failure)?,
        }
    };
    match is_whole(&db).map_err(failure)? {
        true => Ok(db),
        false => Err(Error::Damaged("some records are missing or changed".into())),
    }
}

impl Meta {
    pub(super) fn open(dir: &Path, space: Arc<Space>) -> Result<Self> {
        Ok(Self { db: Mutex::new(Some(open_whole(dir)?)), dir: dir.to_owned(), space })
    }

    fn with_db<T>(&self, work: impl Fn(&sled::Db) -> sled::Result<T>) -> Result<T> {
        self.space.persist(|| {
            let mut slot = self.db.lock();
            let db = slot.take().map_or_else(|| open_whole(&self.dir), Ok)?;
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
        // The last edit of a key is the one that counts.
        let edits = BTreeMap::from_iter(edits);
        self.with_db(|db| {
            let (mut batch, mut sum) = (sled::Batch::default(), stored_checksum(db)?);
            for (key, value) in &edits {
                sum = sum.wrapping_sub(db.get(key)?.map_or(0, |old| checksum_of(key, &old)));
                sum = sum.wrapping_add(value.as_ref().map_or(0, |new| checksum_of(key, new)));
                match value {
                    Some(value) => batch.insert(&key[..], &value[..]),
                    None => batch.remove(&key[..]),
                }
            }
            batch.insert(CHECKSUM, &sum.to_le_bytes());
            db.apply_batch(batch).and_then(|()| db.flush()).map(drop)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_goes_missing_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let meta = Meta::open(dir.path(), Arc::new(Space::new(dir.path()))).unwrap();
        let edit = |key: &str, value: Option<&str>| (key.into(), value.map(Into::into));
        meta.commit(vec![edit("a", Some("1")), edit("b", Some("2")), edit("c", Some("3"))]).unwrap();
        meta.commit(vec![edit("a", Some("4")), edit("a", Some("5")), edit("b", None)]).unwrap();
        assert!(meta.with_db(is_whole).unwrap());
        meta.with_db(|db| db.remove("c").and_then(|_| db.flush())).unwrap();
        assert!(!meta.with_db(is_whole).unwrap());

        // It is noticed after a failed write too, and is not taken for a full disk.
        *meta.db.lock() = None;
        assert!(matches!(meta.scan(b""), Err(Error::Damaged(_))));
    }
}
