//! The timestamps that readers hold. Garbage collection stays at or below the lowest.
//!
//! A forgotten reader must not keep history for ever, so a pin can *expire*. It then protects nothing, and
//! its reader is told. Times are durations since any fixed moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::Timestamp;

/// Every pin of one replica. Clones share the set.
#[derive(Clone, Debug, Default)]
pub struct Pins(Arc<Mutex<Held>>);

#[derive(Debug, Default)]
struct Held {
    count: u64,
    readers: BTreeMap<Key, Reader>,
}

/// The timestamp, and a number that tells its readers apart.
type Key = (Timestamp, u64);

#[derive(Debug)]
struct Reader {
    owner: Arc<str>,
    since: Duration,
    is_reported: bool,
    is_expired: Arc<AtomicBool>,
}

/// Keeps the versions visible at one timestamp until it is dropped or expires.
#[derive(Debug)]
pub struct Pin {
    pins: Pins,
    key: Key,
    is_expired: Arc<AtomicBool>,
}

/// One pin, as it is listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PinStatus {
    /// The pinned timestamp.
    pub read_ts: Timestamp,
    /// Who holds it, in words.
    pub owner: Arc<str>,
    /// How long it has been held.
    pub age: Duration,
    /// Whether it has lost its protection.
    pub is_expired: bool,
}

impl Pins {
    /// Pins `read_ts`. Whether it is still readable is for the gate to say.
    pub fn pin(&self, read_ts: Timestamp, owner: Arc<str>, now: Duration) -> Pin {
        let mut held = self.0.lock();
        held.count += 1;
        let (key, is_expired) = ((read_ts, held.count), Arc::<AtomicBool>::default());
        let reader = Reader { owner, since: now, is_reported: false, is_expired: is_expired.clone() };
        held.readers.insert(key, reader);
        Pin { pins: self.clone(), key, is_expired }
    }

    /// How far towards `safe_point` old versions may be dropped.
    pub fn collectable(&self, safe_point: Timestamp) -> Timestamp {
        let held = self.0.lock();
        let lowest = held.readers.iter().find(|(_, reader)| !reader.is_expired.load(Ordering::Relaxed));
        lowest.map_or(safe_point, |((pinned, _), _)| safe_point.min(*pinned))
    }

    /// Every pin, lowest timestamp first.
    pub fn list(&self, now: Duration) -> Vec<PinStatus> {
        self.0.lock().readers.iter().map(|(key, reader)| reader.status(*key, now)).collect()
    }

    /// Expires the pins older than `max_age`. Returns those, and the ones that have become older than
    /// `long` since the last call.
    pub fn review(&self, now: Duration, long: Duration, max_age: Duration) -> Vec<PinStatus> {
        let news = |(key, reader): (&Key, &mut Reader)| {
            let age = now.saturating_sub(reader.since);
            let expires = age > max_age && !reader.is_expired.swap(true, Ordering::Relaxed);
            let grows_old = age > long && !std::mem::replace(&mut reader.is_reported, true);
            (expires || grows_old).then(|| reader.status(*key, now))
        };
        self.0.lock().readers.iter_mut().filter_map(news).collect()
    }
}

impl Reader {
    fn status(&self, (read_ts, _): Key, now: Duration) -> PinStatus {
        PinStatus {
            read_ts,
            owner: self.owner.clone(),
            age: now.saturating_sub(self.since),
            is_expired: self.is_expired.load(Ordering::Relaxed),
        }
    }
}

impl Pin {
    /// The pinned timestamp.
    pub fn read_ts(&self) -> Timestamp {
        self.key.0
    }

    /// Whether it has lost its protection.
    pub fn is_expired(&self) -> bool {
        self.is_expired.load(Ordering::Relaxed)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pins.0.lock().readers.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collection_waits_for_every_reader_of_a_timestamp() {
        let pins = Pins::default();
        let [first, second] = ["a", "b"].map(|owner| pins.pin(Timestamp(5), owner.into(), Duration::ZERO));
        assert_eq!(pins.collectable(Timestamp(3)), Timestamp(3));
        drop(first);
        assert_eq!(pins.collectable(Timestamp(9)), Timestamp(5));
        drop(second);
        assert_eq!(pins.collectable(Timestamp(9)), Timestamp(9));
    }

    #[test]
    fn a_pin_is_reported_once_when_old_and_once_when_it_expires() {
        let (pins, at) = (Pins::default(), Duration::from_secs);
        let old = pins.pin(Timestamp(5), "old".into(), at(0));
        let young = pins.pin(Timestamp(7), "young".into(), at(95));
        let review = |now| pins.review(at(now), at(10), at(100)).iter().map(|pin| pin.is_expired).collect();
        let reports: [Vec<bool>; _] = [10, 11, 12, 101, 102].map(review);
        assert_eq!(reports, [vec![], vec![false], vec![], vec![true], vec![]]);
        assert!(old.is_expired() && !young.is_expired());
        assert_eq!(pins.collectable(Timestamp(9)), Timestamp(7));
        let listed = pins.list(at(102));
        assert_eq!((&*listed[0].owner, listed[0].age, listed[1].age), ("old", at(102), at(7)));
    }
}
