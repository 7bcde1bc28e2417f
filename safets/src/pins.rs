//! The timestamps that readers hold. Garbage collection stays at or below the lowest.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Timestamp;

/// Every pin of one replica. Clones share the set.
#[derive(Clone, Debug, Default)]
pub struct Pins {
    readers: Arc<Mutex<BTreeMap<Timestamp, usize>>>,
}

/// Keeps the versions visible at one timestamp until it is dropped.
#[derive(Debug)]
pub struct Pin {
    pins: Pins,
    read_ts: Timestamp,
}

impl Pins {
    /// Pins `read_ts`. Whether it is still readable is for the gate to say.
    pub fn pin(&self, read_ts: Timestamp) -> Pin {
        *self.readers.lock().entry(read_ts).or_default() += 1;
        Pin { pins: self.clone(), read_ts }
    }

    /// How far towards `safe_point` old versions may be dropped.
    pub fn collectable(&self, safe_point: Timestamp) -> Timestamp {
        self.readers.lock().first_key_value().map_or(safe_point, |(pinned, _)| safe_point.min(*pinned))
    }
}

impl Pin {
    /// The pinned timestamp.
    pub fn read_ts(&self) -> Timestamp {
        self.read_ts
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut readers = self.pins.readers.lock();
        if let Some(count) = readers.get_mut(&self.read_ts) {
            *count -= 1;
            if *count == 0 {
                readers.remove(&self.read_ts);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collection_waits_for_every_reader_of_a_timestamp() {
        let pins = Pins::default();
        let (first, second) = (pins.pin(Timestamp(5)), pins.pin(Timestamp(5)));
        assert_eq!(pins.collectable(Timestamp(3)), Timestamp(3));
        drop(first);
        assert_eq!(pins.collectable(Timestamp(9)), Timestamp(5));
        drop(second);
        assert_eq!(pins.collectable(Timestamp(9)), Timestamp(9));
    }
}
