//! Disks in memory that lose what was not synced, and can fail at any write.
//!
//! Every write passes the [`Fuse`] of the process that makes it. Once that has cut the power, nothing that
//! the process still does reaches the disks, not even the removals that its destructors attempt.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use raft::eraftpb::Entry;
use tideline_columnar::{FileWriter, Files, MemoryFiles};
use tideline_learner::machine::{Disks, Edit, LogChange, LogStore, MetaStore, Outline, PeerId};
use tideline_learner::{Error, Result};
use tideline_safets::LogIndex;

use crate::environment::{Environment, Seen};

/// How a write fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    /// It alone fails, and changes nothing.
    Refusal,
    PowerCutBefore,
    PowerCutAfter,
}

#[derive(Default)]
pub struct Fuse {
    /// The writes that still succeed, and what becomes of the next.
    pub armed: Option<(u64, Failure)>,
    /// The writes left before a power cut that does not depend on chance.
    pub doomed_in: Option<u64>,
    pub is_off: bool,
}

type SharedFuse = Arc<Mutex<Fuse>>;

fn guarded<T>(fuse: &SharedFuse, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut fuse = fuse.lock();
    fuse.is_off |= fuse.doomed_in.take_if(|left| *left == 0).is_some();
    fuse.doomed_in.iter_mut().for_each(|left| *left -= 1);
    if fuse.is_off {
        return Err(io::Error::other("the power is off"));
    }
    let Some((_, failure)) = fuse.armed.take_if(|(left, _)| *left == 0) else {
        fuse.armed.iter_mut().for_each(|(left, _)| *left -= 1);
        return write();
    };
    fuse.is_off = failure != Failure::Refusal;
    if failure == Failure::PowerCutAfter {
        write()?;
    }
    Err(io::Error::other("the disk failed"))
}

#[derive(Clone, Default)]
struct Log {
    outline: Option<Outline>,
    entries: BTreeMap<u64, Entry>,
}

type Logs = BTreeMap<PeerId, Log>;

fn change(logs: &mut Logs, changes: &[(PeerId, LogChange)]) {
    for (peer, change) in changes {
        let log = logs.entry(*peer).or_default();
        match change {
            LogChange::Append(entries) => {
                log.entries.split_off(&entries[0].index);
                let last = log.entries.last_key_value().map(|(index, _)| *index);
                assert!(last.is_none_or(|last| last + 1 == entries[0].index), "{peer:?} leaves a hole");
                log.entries.extend(entries.iter().map(|entry| (entry.index, entry.clone())));
            }
            LogChange::Outline(outline) => {
                log.entries = log.entries.split_off(&outline.base().next().0);
                log.outline = Some(outline.clone());
            }
            LogChange::Clear => drop(logs.remove(peer)),
        }
    }
}

#[derive(Default)]
struct Journal {
    current: Logs,
    synced: Logs,
    unsynced: Vec<Vec<(PeerId, LogChange)>>,
}

impl Journal {
    fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|changes| change(&mut self.synced, &changes));
    }
}

/// What outlives a process.
#[derive(Default)]
pub struct Hardware {
    journal: Arc<Mutex<Journal>>,
    meta: Arc<Mutex<BTreeMap<Vec<u8>, Vec<u8>>>>,
    columns: Arc<MemoryFiles>,
    transactions: Arc<MemoryFiles>,
}

impl Hardware {
    pub fn mount(&self, fuse: &SharedFuse) -> Disks {
        Disks {
            log: Arc::new(Fused(self.journal.clone(), fuse.clone())),
            meta: Arc::new(Fused(self.meta.clone(), fuse.clone())),
            columns: Arc::new(Fused(self.columns.clone(), fuse.clone())),
            transactions: Arc::new(Fused(self.transactions.clone(), fuse.clone())),
        }
    }

    /// The first few unsynced writes to the logs may survive.
    pub fn crash(&self, env: &mut Environment) {
        let mut journal = self.journal.lock();
        let written = journal.unsynced.len() as u64;
        let kept = if env.chance(0.5) { 0 } else { env.within(0..written + 1) };
        env.saw_if(kept < written, Seen::UnsyncedLogLost);
        journal.unsynced.truncate(kept as usize);
        journal.sync();
        journal.current = journal.synced.clone();
        self.columns.crash();
        self.transactions.crash();
    }

    /// The highest index of a peer that a power cut would leave, in its log or in a checkpoint.
    pub fn durable_index(&self, region: u64, peer: PeerId) -> u64 {
        let journal = self.journal.lock();
        let log = journal.synced.get(&peer);
        let last = log.and_then(|log| log.entries.keys().next_back().copied());
        let key = [b"region/", &region.to_be_bytes()[..]].concat();
        let state = self.meta.lock().get(&key).map(|json| serde_json::from_slice(json).unwrap());
        let state = state.filter(|state: &serde_json::Value| state["peer"] == peer.0);
        last.max(state.and_then(|state| state["applied"].as_u64())).unwrap_or(0)
    }

    /// The logs and files that are there.
    pub fn contents(&self) -> Vec<String> {
        let logs = self.journal.lock().current.keys().map(|peer| format!("log of {peer:?}")).collect();
        [logs, self.columns.list().unwrap(), self.transactions.list().unwrap()].concat()
    }
}

struct Fused<T>(T, SharedFuse);

impl LogStore for Fused<Arc<Mutex<Journal>>> {
    fn write(&self, changes: Vec<(PeerId, LogChange)>, sync: bool) -> Result<()> {
        let write = || {
            let mut journal = self.0.lock();
            change(&mut journal.current, &changes);
            journal.unsynced.push(changes);
            if sync {
                journal.sync();
            }
            Ok(())
        };
        guarded(&self.1, write).map_err(Error::storage)
    }

    fn outline(&self, peer: PeerId) -> Result<Option<Outline>> {
        Ok(self.0.lock().current.get(&peer).and_then(|log| log.outline.clone()))
    }

    fn entries(&self, peer: PeerId, first: LogIndex, last: LogIndex, max_bytes: usize) -> Result<Vec<Entry>> {
        // A real backlog takes many drives to apply. A low limit gives a small one the same effect.
        const MAX_BYTES: usize = 1024;
        let journal = self.0.lock();
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for index in first.0..=last.0 {
            let entry = journal.current.get(&peer).and_then(|log| log.entries.get(&index));
            let entry = entry.ok_or_else(|| Error::storage(format!("{peer:?} lacks entry {index}")))?;
            bytes += entry.data.len();
            if bytes > max_bytes.min(MAX_BYTES) && !entries.is_empty() {
                break;
            }
            entries.push(entry.clone());
        }
        Ok(entries)
    }

    fn peers(&self) -> Vec<PeerId> {
        self.0.lock().current.keys().copied().collect()
    }

    fn reclaim(&self) -> Result<()> {
        guarded(&self.1, || Ok(())).map_err(Error::storage)
    }
}

impl MetaStore for Fused<Arc<Mutex<BTreeMap<Vec<u8>, Vec<u8>>>>> {
    fn scan(&self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let pairs = self.0.lock();
        Ok(pairs
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())))
            .collect())
    }

    fn commit(&self, edits: Vec<Edit>) -> Result<()> {
        let commit = || {
            let mut pairs = self.0.lock();
            for (key, value) in edits {
                match value {
                    Some(value) => pairs.insert(key, value),
                    None => pairs.remove(&key),
                };
            }
            Ok(())
        };
        guarded(&self.1, commit).map_err(Error::storage)
    }
}

impl Files for Fused<Arc<MemoryFiles>> {
    fn create(&self, name: &str) -> io::Result<Box<dyn FileWriter>> {
        Ok(Box::new(Fused(guarded(&self.1, || self.0.create(name))?, self.1.clone())))
    }

    fn read_at(&self, name: &str, offset: u64, len: usize) -> io::Result<Bytes> {
        self.0.read_at(name, offset, len)
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        self.0.size(name)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        guarded(&self.1, || self.0.remove(name))
    }
}

impl FileWriter for Fused<Box<dyn FileWriter>> {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        guarded(&self.1, || self.0.append(bytes))
    }

    fn sync(&mut self) -> io::Result<()> {
        guarded(&self.1, || self.0.sync())
    }
}
