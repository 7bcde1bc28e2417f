//! A peer's Raft log, in memory.

use std::cell::RefCell;
use std::collections::VecDeque;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

/// The index and term that a new region starts from. Being above 0, they force any peer that
/// joins later to take a snapshot.
pub const INITIAL_INDEX_AND_TERM: u64 = 5;

#[derive(Default)]
pub struct Log {
    initial: RaftState,
    /// The index and term of the last entry that was dropped.
    truncated: (u64, u64),
    entries: VecDeque<Entry>,
    bytes: u64,
    /// What Raft gets if it asks for a snapshot now.
    pub offered_snapshot: Option<Snapshot>,
    /// The peers that Raft has asked for a snapshot for, in vain.
    pub snapshot_wanted: RefCell<Vec<u64>>,
}

impl Log {
    /// The log of a region that has just come to be.
    pub fn initial(conf_state: ConfState) -> Self {
        let start = INITIAL_INDEX_AND_TERM;
        let hard_state = HardState { term: start, commit: start, ..HardState::default() };
        Self { initial: RaftState { hard_state, conf_state }, truncated: (start, start), ..Self::default() }
    }

    pub fn truncated_index(&self) -> u64 {
        self.truncated.0
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn get(&self, index: u64) -> Option<&Entry> {
        self.entries.get(index.checked_sub(self.truncated.0 + 1)? as usize)
    }

    /// Appends entries, in place of any at or after the first's index.
    pub fn append(&mut self, entries: &[Entry]) {
        for entry in entries {
            while let Some(old) = self.entries.pop_back_if(|old| old.index >= entry.index) {
                self.bytes -= old.data.len() as u64;
            }
            self.bytes += entry.data.len() as u64;
            self.entries.push_back(entry.clone());
        }
    }

    /// Drops the entries up to and including `index`.
    pub fn compact(&mut self, index: u64) {
        while let Some(old) = self.entries.pop_front_if(|old| old.index <= index) {
            self.bytes -= old.data.len() as u64;
            self.truncated = (old.index, old.term);
        }
    }

    /// Starts again after a snapshot.
    pub fn restart(&mut self, index: u64, term: u64) {
        *self = Self { truncated: (index, term), ..Self::default() };
    }
}

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.truncated.0 {
            return Err(StorageError::Compacted.into());
        }
        let (max_bytes, mut bytes) = (max_size.into().unwrap_or(u64::MAX), 0);
        let fits = |entry: &&Entry| {
            bytes += entry.data.len() as u64;
            bytes <= max_bytes || entry.index == low
        };
        Ok((low..high).map_while(|index| self.get(index)).take_while(fits).cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match self.get(index) {
            Some(entry) => Ok(entry.term),
            None if index == self.truncated.0 => Ok(self.truncated.1),
            None if index < self.truncated.0 => Err(StorageError::Compacted.into()),
            None => Err(StorageError::Unavailable.into()),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.truncated.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.truncated.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, least_index: u64, to: u64) -> raft::Result<Snapshot> {
        let offered =
            self.offered_snapshot.clone().filter(|snapshot| snapshot.get_metadata().index >= least_index);
        offered.ok_or_else(|| {
            self.snapshot_wanted.borrow_mut().push(to);
            StorageError::SnapshotTemporarilyUnavailable.into()
        })
    }
}
