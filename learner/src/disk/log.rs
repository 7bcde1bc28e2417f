//! Raft logs in `raft-engine`, which writes those of all regions to one file with one sync.

use std::path::Path;

use raft::eraftpb::Entry;
use raft_engine::{Command, Config, Engine, LogBatch, MessageExt, ReadableSize};
use tideline_safets::LogIndex;

use crate::machine::{LogChange, LogStore, Outline, PeerId};
use crate::{Error, Result};

const OUTLINE: &[u8] = b"outline";
const FILE_BYTES: ReadableSize = ReadableSize::mb(64);
/// Files are only reclaimed past this. Checkpoints cut the logs well before it.
const PURGE_BYTES: ReadableSize = ReadableSize::mb(512);

pub(super) struct RaftLogs(Engine);

struct Entries;

impl MessageExt for Entries {
    type Entry = Entry;

    fn index(entry: &Entry) -> u64 {
        entry.index
    }
}

impl RaftLogs {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let config = Config {
            dir: dir.to_str().ok_or_else(|| Error::storage("the path is not valid UTF-8"))?.to_owned(),
            target_file_size: FILE_BYTES,
            purge_threshold: PURGE_BYTES,
            enable_log_recycle: false,
            ..Config::default()
        };
        Engine::open(config).map(Self).map_err(Error::storage)
    }
}

impl LogStore for RaftLogs {
    fn write(&self, changes: Vec<(PeerId, LogChange)>, sync: bool) -> Result<()> {
        let mut batch = LogBatch::default();
        for (PeerId(peer), change) in changes {
            match change {
                LogChange::Append(entries) => {
                    batch.add_entries::<Entries>(peer, &entries).map_err(Error::storage)?
                }
                LogChange::Outline(outline) => {
                    let kept_from = outline.base().next().0;
                    if self.0.first_index(peer).is_some_and(|first| first < kept_from) {
                        batch.add_command(peer, Command::Compact { index: kept_from });
                    }
                    let json = serde_json::to_vec(&outline).map_err(Error::storage)?;
                    batch.put(peer, OUTLINE.to_vec(), json).map_err(Error::storage)?;
                }
                LogChange::Clear => batch.add_command(peer, Command::Clean),
            }
        }
        self.0.write(&mut batch, sync).map(drop).map_err(Error::storage)
    }

    fn outline(&self, peer: PeerId) -> Result<Option<Outline>> {
        self.0
            .get(peer.0, OUTLINE)
            .map(|json| serde_json::from_slice(&json))
            .transpose()
            .map_err(Error::storage)
    }

    fn entries(&self, peer: PeerId, first: LogIndex, last: LogIndex, max_bytes: usize) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let fetched =
            self.0.fetch_entries_to::<Entries>(peer.0, first.0, last.next().0, Some(max_bytes), &mut entries);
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
        self.0.raft_groups().into_iter().map(PeerId).collect()
    }

    fn reclaim(&self) -> Result<()> {
        self.0.purge_expired_files().map(drop).map_err(Error::storage)
    }
}
