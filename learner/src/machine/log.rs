//! A peer's Raft log: the store that is passed in, and the outline of it that `raft` works from.
//!
//! `raft` panics if its storage fails, and a follower needs no payloads to follow. So it sees only the
//! outline, which is in memory: where the log starts and ends, and each entry's term. Apply reads payloads
//! itself, at its own pace and with its own errors.

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};
use tideline_safets::LogIndex;

use crate::Result;

/// Names one replica of one region. Ids are never reused, so a log never outlives its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerId(pub u64);

/// Where the Raft logs of all peers are kept.
pub trait LogStore: Send + Sync {
    /// Makes the changes in order, and those of one peer that stand together all or none. With `sync`, they
    /// and all earlier ones are durable on return.
    fn write(&self, changes: Vec<(PeerId, LogChange)>, sync: bool) -> Result<()>;
    /// The outline last written for a peer.
    fn outline(&self, peer: PeerId) -> Result<Option<Outline>>;
    /// Entries from `first` up to `last`: at least one, and then as many as fit in `max_bytes`.
    fn entries(&self, peer: PeerId, first: LogIndex, last: LogIndex, max_bytes: usize) -> Result<Vec<Entry>>;
    /// Every peer that has a log.
    fn peers(&self) -> Vec<PeerId>;
    /// Frees the space of entries that are no longer kept. It may take a while.
    fn reclaim(&self) -> Result<()>;
}

/// One step in the life of a log.
#[derive(Debug)]
pub enum LogChange {
    /// Adds entries, in place of any at or after the first of them.
    Append(Vec<Entry>),
    /// Records the outline, and lets go of the entries up to its base.
    Outline(Outline),
    /// Removes the entries and the outline.
    Clear,
}

impl LogChange {
    pub(super) fn entries(&self) -> Option<&[Entry]> {
        match self {
            Self::Append(entries) => Some(entries),
            Self::Outline(_) | Self::Clear => None,
        }
    }

    pub(super) fn data_bytes(&self) -> usize {
        self.entries().into_iter().flatten().map(|entry| entry.data.len()).sum()
    }
}

/// Everything about a log but its payloads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outline {
    term: u64,
    commit: u64,
    last: u64,
    /// Each term with the index at which it starts. The first is the base: the entry before the log.
    terms: Vec<(u64, u64)>,
}

impl Outline {
    /// An empty log that follows an applied entry.
    pub(super) fn after(index: LogIndex, term: u64) -> Self {
        Self { term, commit: index.0, last: index.0, terms: vec![(index.0, term)] }
    }

    /// The log to go on with from a checkpoint: this one, unless a snapshot has overtaken it.
    pub(super) fn resumed_at(mut self, applied: LogIndex, term: u64) -> Option<Self> {
        self.commit = self.commit.max(applied.0);
        (self.term_at(applied.0) == Some(term)).then_some(self)
    }

    /// The index of the last entry that is no longer kept.
    pub fn base(&self) -> LogIndex {
        LogIndex(self.terms.first().map_or(0, |(index, _)| *index))
    }

    /// The last entry that is both stored and known to be committed.
    pub(super) fn applicable(&self) -> LogIndex {
        LogIndex(self.commit.min(self.last))
    }

    pub(super) fn last(&self) -> LogIndex {
        LogIndex(self.last)
    }

    pub(super) fn set_hard_state(&mut self, term: u64, commit: u64) {
        (self.term, self.commit) = (term, commit);
    }

    pub(super) fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.terms.retain(|(start, _)| *start < first.index);
        for entry in entries {
            if self.terms.last().is_none_or(|(_, term)| *term != entry.term) {
                self.terms.push((entry.index, entry.term));
            }
            self.last = entry.index;
        }
    }

    /// Moves the base up to `index`. Returns whether it moved.
    pub(super) fn cut(&mut self, index: LogIndex) -> bool {
        let Some(term) = self.term_at(index.0).filter(|_| index > self.base()) else { return false };
        self.terms.retain(|(start, _)| *start > index.0);
        self.terms.insert(0, (index.0, term));
        true
    }

    fn term_at(&self, index: u64) -> Option<u64> {
        let run = self.terms.iter().rev().find(|(start, _)| *start <= index);
        run.filter(|_| index <= self.last).map(|(_, term)| *term)
    }
}

impl raft::Storage for Outline {
    /// Membership is kept in the region. `raft` would need it only to campaign, which a learner never does.
    fn initial_state(&self) -> raft::Result<RaftState> {
        let hard_state = HardState { term: self.term, commit: self.commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, ConfState::default()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        _max_size: impl Into<Option<u64>>,
        _context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        (low..high).map(|index| Ok(Entry { index, term: self.term(index)?, ..Entry::default() })).collect()
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let missing = if index > self.last { StorageError::Unavailable } else { StorageError::Compacted };
        self.term_at(index).ok_or(raft::Error::Store(missing))
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base().0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last)
    }

    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        Err(raft::Error::Store(StorageError::SnapshotTemporarilyUnavailable))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(first: u64, terms: &[u64]) -> Vec<Entry> {
        (first..).zip(terms).map(|(index, term)| Entry { index, term: *term, ..Entry::default() }).collect()
    }

    fn terms_from_4(outline: &Outline) -> Vec<u64> {
        (4..=10).map(|index| outline.term_at(index).unwrap_or(0)).collect()
    }

    #[test]
    fn terms_follow_appends_overwrites_and_cuts() {
        let mut outline = Outline::after(LogIndex(5), 5);
        outline.append(&entries(6, &[6, 6, 7, 7]));
        assert_eq!(terms_from_4(&outline), [0, 5, 6, 6, 7, 7, 0]);
        outline.append(&entries(8, &[8]));
        assert_eq!(terms_from_4(&outline), [0, 5, 6, 6, 8, 0, 0]);
        assert!(outline.cut(LogIndex(7)) && !outline.cut(LogIndex(7)) && !outline.cut(LogIndex(9)));
        assert_eq!(terms_from_4(&outline), [0, 0, 0, 6, 8, 0, 0]);
    }

    #[test]
    fn a_log_that_a_snapshot_overtook_is_not_resumed() {
        let mut outline = Outline::after(LogIndex(5), 5);
        outline.append(&entries(6, &[6, 6]));
        assert_eq!(outline.clone().resumed_at(LogIndex(7), 6).map(|log| log.applicable()), Some(LogIndex(7)));
        assert!(outline.clone().resumed_at(LogIndex(7), 8).is_none());
        assert!(outline.resumed_at(LogIndex(9), 6).is_none());
    }
}
