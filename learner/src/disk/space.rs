//! The state of the disk, and writes that wait for room on it.
//!
//! ```text
//! sound ─ under the reserve ─▶ full ─ for too long ─▶ withdrawn ─ room for more than we had ─▶ sound
//! ```
//!
//! The replica stops taking data while a reserve is left, in which it can still checkpoint. If something
//! else uses that up, the write that fails waits and is made again.

use std::fs::DirEntry;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Error, Result};

/// One part in this many of the capacity is kept free, up to [`MAX_RESERVE_BYTES`].
const RESERVE_SHARE: u64 = 20;
const MAX_RESERVE_BYTES: u64 = 1 << 30;
const RETRY: Duration = Duration::from_millis(500);
/// A round of the machine takes milliseconds.
const SLOW_AFTER: Duration = Duration::from_secs(5);

/// How the disk is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskCondition {
    /// It keeps up.
    #[default]
    Sound,
    /// A write of the Raft log has taken seconds, and is not over.
    Slow,
    /// Replication is paused until there is room.
    Full,
    /// It stayed full, so the replica has taken its tables out of the cluster's way.
    Withdrawn,
}

impl DiskCondition {
    /// What is wrong, in words for a user.
    pub fn complaint(self) -> Option<&'static str> {
        match self {
            Self::Sound => None,
            Self::Slow => Some("the replica's disk is slow"),
            Self::Full => Some("the replica's disk is full, so replication is paused"),
            Self::Withdrawn => Some("the replica's disk stayed full, so it has withdrawn its tables"),
        }
    }

    pub(crate) fn is_full(self) -> bool {
        matches!(self, Self::Full | Self::Withdrawn)
    }
}

/// The disk at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskUsage {
    /// Its size, or the replica's limit if that is lower.
    pub capacity_bytes: u64,
    /// What the replica could still write.
    pub available_bytes: u64,
    /// The size of the data directory.
    pub used_bytes: u64,
    /// The part of that which is the replica's own, and would come back with a new copy.
    pub own_bytes: u64,
    /// How it is doing.
    pub condition: DiskCondition,
}

/// What the writers of a data directory have met.
pub(crate) struct Space {
    dir: PathBuf,
    waiting_writes: AtomicUsize,
    is_closed: AtomicBool,
    round_began: Mutex<Option<Instant>>,
}

impl Space {
    pub(super) fn new(dir: &Path) -> Self {
        let (waiting_writes, is_closed, round_began) = Default::default();
        Self { dir: dir.to_owned(), waiting_writes, is_closed, round_began }
    }

    /// Makes a write again for as long as it fails for lack of room.
    pub(crate) fn persist<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        let is_refused =
            |outcome: &_| matches!(outcome, Err(Error::DiskFull)) && !self.is_closed.load(Relaxed);
        let mut outcome = write();
        if is_refused(&outcome) {
            self.waiting_writes.fetch_add(1, Relaxed);
            while is_refused(&outcome) {
                std::thread::sleep(RETRY);
                outcome = write();
            }
            self.waiting_writes.fetch_sub(1, Relaxed);
        }
        outcome
    }

    /// Makes waiting writes give up.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Runs one round of the machine, which counts as a slow disk if it does not end.
    pub(crate) fn timing<T>(&self, round: impl FnOnce() -> T) -> T {
        *self.round_began.lock() = Some(Instant::now());
        let outcome = round();
        *self.round_began.lock() = None;
        outcome
    }

    /// Why the machine is not taking jobs, if it has not for seconds.
    pub(crate) fn stall(&self) -> Option<DiskCondition> {
        let cause = if self.has_waiting_write() { DiskCondition::Full } else { DiskCondition::Slow };
        self.round_began.lock().filter(|began| began.elapsed() >= SLOW_AFTER).map(|_| cause)
    }

    fn has_waiting_write(&self) -> bool {
        self.waiting_writes.load(Relaxed) > 0
    }

    /// The size of the directory, and of our stores in it. It takes a system call for each file.
    pub(crate) fn used_bytes(&self) -> (u64, u64) {
        let is_ours = |entry: &DirEntry| super::STORES.iter().any(|name| entry.file_name() == *name);
        entries(&self.dir).fold((0, 0), |(all, own), entry| {
            let bytes = bytes_in(&entry);
            (all + bytes, if is_ours(&entry) { own + bytes } else { own })
        })
    }

    /// The disk now, as far as one look tells: [`Gauge`] knows how long it has been so.
    pub(crate) fn read(
        &self,
        (used_bytes, own_bytes): (u64, u64),
        limit_bytes: Option<u64>,
    ) -> Result<DiskUsage> {
        let stats = fs4::statvfs(&self.dir).map_err(Error::storage)?;
        let limit = limit_bytes.unwrap_or(u64::MAX);
        Ok(DiskUsage {
            capacity_bytes: stats.total_space().min(limit),
            available_bytes: stats.available_space().min(limit.saturating_sub(used_bytes)),
            used_bytes,
            own_bytes,
            condition: if self.has_waiting_write() {
                DiskCondition::Full
            } else {
                self.stall().unwrap_or_default()
            },
        })
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = DirEntry> {
    std::fs::read_dir(dir).into_iter().flatten().flatten()
}

fn bytes_in(entry: &DirEntry) -> u64 {
    match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => entries(&entry.path()).map(|inner| bytes_in(&inner)).sum(),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    }
}

/// Turns readings into a condition that does not flap.
pub(crate) struct Gauge {
    withdraw_after: Duration,
    full_since: Option<Instant>,
    /// What the data took when the tables were withdrawn. Dropping it frees as much, which is no reason to
    /// copy it all again.
    outgrown_bytes: Option<u64>,
}

impl Gauge {
    pub(crate) fn new(withdraw_after: Duration) -> Self {
        Self { withdraw_after, full_since: None, outgrown_bytes: None }
    }

    pub(crate) fn judge(&mut self, reading: DiskUsage, now: Instant) -> DiskCondition {
        let reserve = (reading.capacity_bytes / RESERVE_SHARE).min(MAX_RESERVE_BYTES);
        let freed = self.outgrown_bytes.map_or(0, |outgrown| outgrown.saturating_sub(reading.own_bytes));
        let needed = if self.full_since.is_some() { 2 * reserve + freed } else { reserve };
        if reading.available_bytes >= needed && !reading.condition.is_full() {
            (self.full_since, self.outgrown_bytes) = (None, None);
            return reading.condition;
        }
        if now < *self.full_since.get_or_insert(now) + self.withdraw_after {
            return DiskCondition::Full;
        }
        self.outgrown_bytes.get_or_insert(reading.own_bytes);
        DiskCondition::Withdrawn
    }
}

#[cfg(test)]
mod tests {
    use super::DiskCondition::*;
    use super::*;

    #[test]
    fn a_full_disk_resumes_with_twice_the_reserve_and_not_by_dropping_its_own_data() {
        let (mut gauge, start) = (Gauge::new(Duration::from_secs(10)), Instant::now());
        let readings = [
            (0, 50, 900, Sound),
            (1, 49, 901, Full),
            (2, 99, 851, Full),
            (3, 100, 850, Sound),
            (4, 10, 900, Full),
            (14, 10, 900, Withdrawn),
            (15, 910, 0, Withdrawn),
            (16, 1000, 0, Sound),
        ];
        for (second, available_bytes, own_bytes, expected) in readings {
            let reading =
                DiskUsage { capacity_bytes: 1000, available_bytes, own_bytes, ..DiskUsage::default() };
            assert_eq!(gauge.judge(reading, start + Duration::from_secs(second)), expected, "at {second} s");
        }
    }

    #[test]
    fn a_write_that_finds_no_room_is_reported_and_made_again() {
        let dir = tempfile::tempdir().unwrap();
        let (space, mut seen) = (Space::new(dir.path()), Vec::new());
        let write = || {
            seen.push(space.read((0, 0), None)?.condition);
            if seen.len() < 2 { Err(Error::DiskFull) } else { Ok(()) }
        };
        space.persist(write).unwrap();
        assert_eq!((seen, space.read((0, 0), None).unwrap().condition), (vec![Sound, Full], Sound));
        space.close();
        assert!(matches!(space.persist::<()>(|| Err(Error::DiskFull)), Err(Error::DiskFull)));
    }
}
