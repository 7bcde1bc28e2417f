//! Keeps what apply gathers within a few times [`Settings::delta_bytes`](super::Settings::delta_bytes).
//!
//! | What | Its limit | Past that |
//! |---|---|---|
//! | Unflushed delta | Twice as much | Apply waits for the checkpoint |
//! | Locks and prewritten values | A quarter | They spill |
//! | Rows without a schema | A quarter | Apply waits for the schema |
//! | The log's index of applied entries | A quarter | A checkpoint cuts the log |
//! | Its index of entries still to apply | A quarter | No more messages are read |
//!
//! Whatever waits is in the Raft log, on disk. The log in turn gets ahead of apply by one delta at most.

use std::time::Duration;

use super::{Machine, Settings};

/// What `raft-engine` keeps in memory for each entry of a log.
const LOG_INDEX_BYTES: usize = 64;
const PAUSE_AFTER_FAILED_SPILL: Duration = Duration::from_secs(1);

/// How much has come since memory was last looked at.
#[derive(Default)]
pub(super) struct Growth {
    /// A measure of what open transactions may have gained.
    pub(super) unweighed_bytes: usize,
    /// Entries applied that left rows waiting, since the schema was last confirmed.
    pub(super) raw_bytes: usize,
    /// The size of the entries stored, less those applied, since apply last had nothing to do.
    pub(super) backlog_bytes: usize,
    /// When to try again, after a spill has failed.
    pub(super) spill_at: Option<Duration>,
}

/// The keys and values of all open transactions.
#[derive(Clone, Copy, Debug, Default)]
pub struct TransactionBytes {
    /// In memory.
    pub held: usize,
    /// On disk.
    pub spilled: u64,
}

impl Settings {
    pub(super) fn share_bytes(&self) -> usize {
        self.delta_bytes / 4
    }

    pub(super) fn log_entries(&self) -> u64 {
        (self.share_bytes() / LOG_INDEX_BYTES) as u64
    }
}

impl Machine {
    /// Whether apply has to wait for memory.
    pub(super) fn is_full(&self) -> bool {
        self.columns.unflushed_bytes() >= 2 * self.settings.delta_bytes
            || self.growth.raw_bytes >= self.settings.share_bytes()
            || self.growth.spill_at.is_some()
    }

    /// The committed entries that wait for apply.
    fn backlog(&self) -> u64 {
        let waiting =
            self.active.iter().filter_map(|id| self.peers.get(id)).filter(|peer| peer.has_unapplied());
        let entries = waiting.map(|peer| peer.log().applicable().0 - peer.state.applied.0);
        entries.sum()
    }

    /// Whether so many committed entries wait that more should not be taken. Driving works them off.
    pub fn is_backlogged(&self) -> bool {
        self.growth.backlog_bytes > self.settings.delta_bytes || self.backlog() > self.settings.log_entries()
    }

    /// Forgets entries that were stored and will not be applied, or not before their commit comes.
    pub(super) fn settle_backlog(&mut self) {
        if self.backlog() == 0 {
            self.growth.backlog_bytes = 0;
        }
    }

    /// What open transactions take.
    pub fn transaction_bytes(&self) -> TransactionBytes {
        let all = || self.peers.values().map(|peer| &peer.state.transactions);
        TransactionBytes {
            held: all().map(|open| open.memory_bytes()).sum(),
            spilled: all().map(|open| open.spilled_bytes()).sum(),
        }
    }

    /// Spills the largest regions' transactions, which makes the fewest files.
    pub(super) fn spill(&mut self) {
        let limit = self.settings.share_bytes() / 2;
        let has_grown = self.growth.unweighed_bytes >= self.spills.region_bytes / 4;
        if !self.growth.spill_at.map_or(has_grown, |at| at <= self.now) {
            return;
        }
        (self.growth.unweighed_bytes, self.growth.spill_at) = (0, None);
        let all = self.peers.values_mut().map(|peer| &mut peer.state.transactions);
        let mut holding = Vec::from_iter(all.filter(|open| open.memory_bytes() > 0));
        holding.sort_by_key(|open| open.memory_bytes());
        let mut total: usize = holding.iter().map(|open| open.memory_bytes()).sum();
        while let Some(open) =
            holding.pop_if(|open| total > limit || open.memory_bytes() > self.spills.region_bytes)
        {
            total -= open.memory_bytes();
            if let Err(error) = open.spill(&self.spills) {
                tracing::warn!("apply waits, as open transactions cannot be spilled: {error}");
                self.growth.spill_at = Some(self.now + PAUSE_AFTER_FAILED_SPILL);
                return;
            }
            total += open.memory_bytes();
        }
    }
}
