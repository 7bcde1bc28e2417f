//! How much the store takes in: all that comes, unless the copy is held back or the disk is full.
//!
//! A snapshot is held back at its source, before it is built. Reading its stream slowly would tie up one of
//! the senders that TiKV needs for its own repairs. A leader builds none for a peer that does not answer it,
//! and from version 8.2 it asks first. So a limit lets one region in at a time, and then rests for as long
//! as that region's snapshot was worth.

use std::num::NonZero;
use std::time::Duration;

use tideline_safets::RegionId;

use super::Machine;

/// A region that has sent no snapshot by then loses its turn.
const TURN: Duration = Duration::from_secs(60);

/// How fast regions are copied, at first or again after a fault. It does not slow a region that is served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CopyLimit {
    /// No further snapshot is asked for. Those on their way are still taken.
    pub is_paused: bool,
    /// The average rate of snapshots, as they are sent.
    pub bytes_per_second: Option<NonZero<u64>>,
}

#[derive(Default)]
pub(super) struct Intake {
    pub(super) is_busy: bool,
    pub(super) is_disk_full: bool,
    limit: CopyLimit,
    /// Whose turn it is, and until when.
    turn: Option<(RegionId, Duration)>,
    /// When the last turn began to be paid for, and the bytes that it brought.
    debt: (Duration, u64),
}

impl Intake {
    /// Whether a region may be copied now. Under a limit, yes gives it the turn.
    pub(super) fn invites(&mut self, id: RegionId, now: Duration) -> bool {
        if self.is_disk_full || self.limit.is_paused {
            return false;
        }
        let Some(rate) = self.limit.bytes_per_second else { return true };
        let (since, bytes) = self.debt;
        self.turn.take_if(|(_, until)| *until <= now);
        if self.turn.is_none() && now >= since + Duration::from_secs_f64(bytes as f64 / rate.get() as f64) {
            (self.turn, self.debt) = (Some((id, now + TURN)), (now, 0));
        }
        self.turn.is_some_and(|(holder, _)| holder == id)
    }

    /// Notes that a snapshot is over, whether or not it was taken.
    pub(super) fn received(&mut self, id: RegionId, bytes: u64) {
        self.turn.take_if(|(holder, _)| *holder == id);
        if self.limit.bytes_per_second.is_some() {
            self.debt.1 += bytes;
        }
    }
}

impl Machine {
    /// While busy, the store tells leaders not to build snapshots for it yet.
    pub fn set_busy(&mut self, is_busy: bool) {
        self.intake.is_busy = is_busy;
    }

    /// While the disk is full, the store takes no entry and no snapshot. Leaders send them again.
    pub fn set_disk_full(&mut self, is_full: bool) {
        self.intake.is_disk_full = is_full;
        if is_full {
            // It cuts the logs, and lets go of obsolete files.
            self.request_checkpoint();
        }
    }

    /// Takes effect from the next region on.
    pub fn limit_copy(&mut self, limit: CopyLimit) {
        self.intake.limit = limit;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_lets_one_region_in_and_rests_for_as_long_as_it_was_worth() {
        let limit = CopyLimit { is_paused: false, bytes_per_second: NonZero::new(100) };
        let mut intake = Intake { limit, ..Intake::default() };
        let invited = |intake: &mut Intake, seconds| {
            [1, 2].map(|id| intake.invites(RegionId(id), Duration::from_secs(seconds)))
        };
        assert_eq!(invited(&mut intake, 10), [true, false]);
        intake.received(RegionId(1), 500);
        assert_eq!(invited(&mut intake, 14), [false, false]);
        assert!(intake.invites(RegionId(2), Duration::from_secs(15)));
        assert_eq!(invited(&mut intake, 74), [false, true]);
        assert_eq!(invited(&mut intake, 75), [true, false]);
        intake.limit = CopyLimit::default();
        assert_eq!(invited(&mut intake, 76), [true, true]);
    }
}
