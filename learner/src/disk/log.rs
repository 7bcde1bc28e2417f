//! Raft logs in `raft-engine`, which writes those of all regions to one file with one sync.

use std::path::Path;
use std::sync::Arc;

use raft::eraftpb::Entry;
use raft_engine::{Command, Config, Engine, LogBatch, MessageExt, ReadableSize};
use tideline_safets::LogIndex;

use super::Space;
use crate::machine::{LogChange, LogStore, Outline, PeerId};
use crate::{Error, Result};

const OUTLINE: &[u8] = b"outline";
const FILE_BYTES: ReadableSize = ReadableSize::mb(16);
/// Files are only reclaimed past this. Checkpoints cut the logs before it, or their entries would be copied.
const PURGE_BYTES: ReadableSize = ReadableSize::mb(384);
/// Reading one entry reads and unpacks its whole batch, so a batch ends with the peer that takes it past this.
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct RaftLogs {
    engine: Engine,
    space: Arc<Space>,
}

fn failure(error: raft_engine::Error) -> Error {
    use raft_engine::Error::{Codec, Corruption, Io, Protobuf, TryAgain};
    match error {
        TryAgain(_) => Error::DiskFull,
        Io(cause) => Error::storage(cause),
        damage @ (Corruption(_) | Codec(_) | Protobuf(_)) => Error::Damaged(damage.to_string()),
        other => Error::storage(other),
    }
}

struct Entries;

impl MessageExt for Entries {
    type Entry = Entry;

    fn index(entry: &Entry) -> u64 {
        entry.index
    }
}

impl RaftLogs {
    pub(super) fn open(dir: &Path, space: Arc<Space>) -> Result<Self> {
        let config = Config {
            dir: dir.to_str().ok_or_else(|| Error::storage("the path is not valid UTF-8"))?.to_owned(),
            target_file_size: FILE_BYTES,
            purge_threshold: PURGE_BYTES,
            enable_log_recycle: false,
            ..Config::default()
        };
        // On a full disk the engine starts a next file, cannot write its header, and goes on with the one
        // before. It would then refuse that file's unused end, which it accepts only in the last.
        for file in std::fs::read_dir(dir).into_iter().flatten().flatten() {
            if file.path().extension().is_some() && file.metadata().is_ok_and(|metadata| metadata.len() == 0)
            {
                std::fs::remove_file(file.path()).map_err(Error::storage)?;
            }
        }
        Ok(Self { engine: Engine::open(config).map_err(failure)?, space })
    }

    /// Writes the changes of some first peers, and returns the rest.
    fn write_batch<'a>(
        &self,
        changes: &'a [(PeerId, LogChange)],
        sync: bool,
    ) -> Result<&'a [(PeerId, LogChange)]> {
        let (mut batch, mut rest) = (LogBatch::default(), changes);
        for of_peer in changes.chunk_by(|(one, _), (next, _)| one == next) {
            of_peer.iter().try_for_each(|(peer, change)| self.add(&mut batch, *peer, change))?;
            rest = &rest[of_peer.len()..];
            if batch.approximate_size() >= BATCH_BYTES {
                break;
            }
        }
        self.engine.write(&mut batch, sync && rest.is_empty()).map_err(failure)?;
        Ok(rest)
    }

    fn add(&self, batch: &mut LogBatch, PeerId(peer): PeerId, change: &LogChange) -> Result<()> {
        match change {
            LogChange::Append(entries) => batch.add_entries::<Entries>(peer, entries).map_err(failure)?,
            LogChange::Outline(outline) => {
                let kept_from = outline.base().next().0;
                if self.engine.first_index(peer).is_some_and(|first| first < kept_from) {
                    batch.add_command(peer, Command::Compact { index: kept_from });
                }
                let json = serde_json::to_vec(outline).map_err(Error::storage)?;
                batch.put(peer, OUTLINE.to_vec(), json).map_err(failure)?;
            }
            LogChange::Clear => batch.add_command(peer, Command::Clean),
        }
        Ok(())
    }
}

impl LogStore for RaftLogs {
    fn write(&self, changes: Vec<(PeerId, LogChange)>, sync: bool) -> Result<()> {
        let mut rest = &changes[..];
        while !rest.is_empty() {
            rest = self.space.persist(|| self.write_batch(rest, sync))?;
        }
        Ok(())
    }

    fn outline(&self, peer: PeerId) -> Result<Option<Outline>> {
        self.engine
            .get(peer.0, OUTLINE)
            .map(|json| serde_json::from_slice(&json))
            .transpose()
            .map_err(Error::storage)
    }

    fn entries(&self, peer: PeerId, first: LogIndex, last: LogIndex, max_bytes: usize) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let fetched = self.engine.fetch_entries_to::<Entries>(
            peer.0,
            first.0,
            last.next().0,
            Some(max_bytes),
            &mut entries,
        );
        let missing = |cause: &dyn std::fmt::Display| {
            Error::storage(format!("entry {first} of peer {}: {cause}", peer.0))
        };
        match fetched {
            Ok(0) => Err(missing(&"its log is gone")),
            Ok(_) => Ok(entries),
            Err(error) => Err(missing(&error)),
        }
    }

    fn peers(&self) -> Vec<PeerId> {
        self.engine.raft_groups().into_iter().map(PeerId).collect()
    }

    fn reclaim(&self) -> Result<()> {
        match self.engine.purge_expired_files().map_err(failure) {
            // It copies what is still needed first. The next checkpoint tries again.
            Ok(_) | Err(Error::DiskFull) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn a_log_that_could_not_start_its_next_file_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let open = || RaftLogs::open(dir.path(), Arc::new(Space::new(dir.path()))).unwrap();
        open().write(vec![(PeerId(7), LogChange::Outline(Outline::default()))], true).unwrap();
        let first = File::options().write(true).open(dir.path().join("0000000000000001.raftlog"));
        first.unwrap().set_len(1 << 20).unwrap();
        fs::write(dir.path().join("0000000000000002.raftlog"), "").unwrap();
        assert_eq!(open().peers(), [PeerId(7)]);
    }
}
