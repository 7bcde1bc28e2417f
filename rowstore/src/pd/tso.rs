//! The timestamp oracle. A timestamp is Unix milliseconds above an 18-bit counter, and only rises.

use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tideline_proto::pdpb;

const LOGICAL_BITS: u32 = 18;
const LOGICAL_MASK: u64 = (1 << LOGICAL_BITS) - 1;
/// The most timestamps that one request can take: they must share a millisecond.
pub const BATCH_MAX: u32 = LOGICAL_MASK as u32;

/// The Unix milliseconds of a timestamp.
pub fn physical_ms(timestamp: u64) -> u64 {
    timestamp >> LOGICAL_BITS
}

pub fn to_wire(timestamp: u64) -> pdpb::Timestamp {
    pdpb::Timestamp { physical: physical_ms(timestamp) as i64, logical: (timestamp & LOGICAL_MASK) as i64 }
}

#[derive(Default)]
pub struct Tso {
    last: Mutex<u64>,
}

impl Tso {
    /// Issues `count` consecutive timestamps, at most [`BATCH_MAX`], and returns the last.
    pub fn issue(&self, count: u32) -> u64 {
        let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let mut last = self.last.lock();
        // Clients find the rest of a batch by subtracting from the counter alone.
        let least_ms = physical_ms(*last + u64::from(count));
        *last = (*last).max(now_ms.max(least_ms) << LOGICAL_BITS) + u64::from(count);
        *last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_rise_and_stay_within_one_millisecond() {
        let (tso, mut previous) = (Tso::default(), 0);
        for count in [1, BATCH_MAX, 7, BATCH_MAX - 3, 5, 1].repeat(20) {
            let last = tso.issue(count);
            let first = last - u64::from(count - 1);
            assert!(first > previous);
            assert_eq!(physical_ms(first), physical_ms(last));
            previous = last;
        }
    }
}
