//! The data directory.
//!
//! ```text
//! tideline.json   the format version, and which store of which cluster this is
//! raft/           Raft logs
//! meta/           the last checkpoint
//! columns/        the columnar store
//! transactions/   locks and prewritten values, spilled or as of the checkpoint
//! ```

mod log;
mod meta;
mod space;

use std::fs::{self, File};
use std::io::{self, Write};
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub use space::{DiskCondition, DiskUsage};
pub(crate) use space::{Gauge, Space};
use tideline_columnar::DiskFiles;

use crate::machine::Disks;
use crate::{Error, Result};

const FORMAT: u32 = 1;
const IDENTITY_FILE: &str = "tideline.json";
const IDENTITY_DRAFT: &str = "tideline.json.new";
const STORES: [&str; 4] = ["raft", "meta", "columns", "transactions"];
/// Holds a damaged store while it is deleted.
const DAMAGED: &str = "damaged";

/// Who the data belongs to. It is written once, before PD hears of the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) cluster_id: u64,
    pub(crate) store_id: u64,
    pub(crate) replica_set: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// A data directory that no other process uses, for as long as this lives.
pub struct DataDir {
    path: PathBuf,
    handle: File,
    pub(crate) space: Arc<Space>,
    pub(crate) identity: Option<Identity>,
}

impl DataDir {
    /// Creates or reopens a data directory. One that is in use, is of another format or holds other files
    /// is refused untouched.
    pub fn lock(path: &Path) -> Result<Self> {
        let refuse = |reason: &dyn std::fmt::Display| Error::Directory {
            dir: path.to_owned(),
            reason: reason.to_string(),
        };
        let handle =
            fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(|error| refuse(&error))?;
        handle.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => refuse(&"another process is using it"),
            fs::TryLockError::Error(error) => refuse(&error),
        })?;
        let identity = match fs::read(path.join(IDENTITY_FILE)) {
            Ok(json) => Some(parse_identity(&json).map_err(|reason| refuse(&reason))?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(refuse(&error)),
        };
        let is_foreign = |entry: &fs::DirEntry| {
            ![IDENTITY_DRAFT, "lost+found"].iter().any(|ours| entry.file_name() == *ours)
        };
        if identity.is_none()
            && fs::read_dir(path).map_err(|error| refuse(&error))?.flatten().any(|entry| is_foreign(&entry))
        {
            return Err(refuse(&format!("it is not empty, and has no {IDENTITY_FILE}")));
        }
        Ok(Self { path: path.to_owned(), handle, space: Arc::new(Space::new(path)), identity })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn set_identity(&mut self, identity: Identity) -> Result<()> {
        let json = serde_json::to_vec_pretty(&Versioned { format: FORMAT, content: &identity })
            .map_err(Error::storage)?;
        let draft = self.path.join(IDENTITY_DRAFT);
        File::create(&draft)
            .and_then(|mut file| file.write_all(&json).and_then(|()| file.sync_all()))
            .and_then(|()| fs::rename(&draft, self.path.join(IDENTITY_FILE)))
            .and_then(|()| self.handle.sync_all())
            .map_err(Error::storage)?;
        self.identity = Some(identity);
        Ok(())
    }

    /// Opens the stores inside.
    pub fn open(&self) -> Result<Disks> {
        let files = |name: &str| DiskFiles::open(self.path.join(name)).map(Arc::new).map_err(Error::storage);
        let [raft, meta, columns, transactions] = STORES;
        let disks = Disks {
            log: Arc::new(self.open_or_renew(raft, log::RaftLogs::open)?),
            meta: Arc::new(self.open_or_renew(meta, meta::Meta::open)?),
            columns: files(columns)?,
            transactions: files(transactions)?,
        };
        self.handle.sync_all().map_err(Error::storage)?;
        Ok(disks)
    }

    /// Starts a damaged store afresh. Leaders send a snapshot for whatever a peer turns out to have lost.
    fn open_or_renew<T>(&self, name: &str, open: fn(&Path, Arc<Space>) -> Result<T>) -> Result<T> {
        let (path, damaged) = (self.path.join(name), self.path.join(DAMAGED));
        // Both libraries also panic on some damage.
        let opened = std::panic::catch_unwind(AssertUnwindSafe(|| open(&path, self.space.clone())));
        let cause = match opened.unwrap_or_else(|_| Err(Error::Damaged("it cannot be read".into()))) {
            Err(Error::Damaged(cause)) => cause,
            sound => return sound,
        };
        tracing::error!("{name}/ is damaged, so what it held is copied again: {cause}");
        // In one step, since half of a store could pass for a whole one.
        fs::create_dir_all(&damaged)
            .and_then(|()| fs::rename(&path, damaged.join(rand::random::<u64>().to_string())))
            .and_then(|()| self.handle.sync_all())
            .and_then(|()| fs::remove_dir_all(&damaged))
            .map_err(Error::storage)?;
        open(&path, self.space.clone())
    }
}

fn parse_identity(json: &[u8]) -> Result<Identity, String> {
    let damaged = |error| format!("{IDENTITY_FILE} is damaged: {error}");
    let versioned: Versioned<serde_json::Value> = serde_json::from_slice(json).map_err(damaged)?;
    if versioned.format != FORMAT {
        return Err(format!(
            "it has format {}, and this version of Tideline reads format {FORMAT}",
            versioned.format
        ));
    }
    serde_json::from_value(versioned.content).map_err(damaged)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::machine::{LogChange, Outline, PeerId};

    fn refusal(path: &Path) -> String {
        DataDir::lock(path).err().expect("the directory is refused").to_string()
    }

    #[test]
    fn a_directory_keeps_its_identity_and_has_one_user() {
        let dir = tempfile::tempdir().unwrap();
        let identity = Identity { cluster_id: u64::MAX, store_id: 8, replica_set: "r1".into() };
        let mut first = DataDir::lock(dir.path()).unwrap();
        first.set_identity(identity.clone()).unwrap();
        assert!(refusal(dir.path()).contains("another process"));
        drop(first);
        assert_eq!(DataDir::lock(dir.path()).unwrap().identity, Some(identity));
    }

    #[test]
    fn a_store_with_a_flipped_bit_opens_as_of_some_commit_or_empty() {
        let records = |count: u8| Vec::from_iter((0..count).map(|key| (vec![key], vec![count; 300])));
        for seed in 0..30 {
            let (mut rng, dir) = (StdRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
            let data = DataDir::lock(dir.path()).unwrap();
            let disks = data.open().unwrap();
            for count in 1..=5 {
                let edits =
                    records(count).into_iter().map(|(key, value)| ([b"r", &key[..]].concat(), Some(value)));
                disks.meta.commit(edits.collect()).unwrap();
                disks
                    .log
                    .write(vec![(PeerId(count.into()), LogChange::Outline(Outline::default()))], true)
                    .unwrap();
            }
            drop(disks);
            // A copy, as `sled`'s threads let go of its lock in their own time.
            let copy = tempfile::tempdir().unwrap();
            let data = DataDir::lock(copy.path()).unwrap();
            for store in ["raft", "meta"] {
                fs::create_dir(copy.path().join(store)).unwrap();
                for file in fs::read_dir(dir.path().join(store)).unwrap().flatten() {
                    let Ok(mut bytes) = fs::read(file.path()) else { continue };
                    let written = bytes.iter().rposition(|byte| *byte != 0).filter(|_| rng.random());
                    written.into_iter().for_each(|last| bytes[rng.random_range(0..=last)] ^= 1);
                    fs::write(copy.path().join(store).join(file.file_name()), bytes).unwrap();
                }
            }
            let found =
                data.open().unwrap_or_else(|error| panic!("seed {seed}: {error}")).meta.scan(b"r").unwrap();
            assert_eq!(found, records(found.len() as u8), "seed {seed}");
        }
    }

    #[test]
    fn other_files_and_newer_formats_are_refused_untouched() {
        for (name, content, reason) in
            [("notes.txt", "mine", "not empty"), (IDENTITY_FILE, r#"{"format":2}"#, "format 2")]
        {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(name), content).unwrap();
            assert!(refusal(dir.path()).contains(reason));
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        }
    }
}
