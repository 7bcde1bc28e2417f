//! The GC safe point, and the holds that services put on it for a limited time.

use std::collections::HashMap;

use bytes::Bytes;

use super::{Pd, physical_ms};

/// The hold of the collector itself, which always exists and never expires.
const GC_WORKER: Bytes = Bytes::from_static(b"gc_worker");

#[derive(Clone, Copy)]
pub struct Hold {
    pub safe_point: u64,
    pub expires_unix_s: i64,
}

pub struct SafePoints {
    gc: u64,
    holds: HashMap<Bytes, Hold>,
}

impl Default for SafePoints {
    fn default() -> Self {
        Self { gc: 0, holds: [(GC_WORKER, Hold { safe_point: 0, expires_unix_s: i64::MAX })].into() }
    }
}

impl Pd {
    pub fn gc_safe_point(&self) -> u64 {
        self.safe_points.lock().gc
    }

    /// Moves the collector's own hold to `wanted`, and returns the lowest hold.
    pub fn reserve_gc(&self, wanted: u64) -> u64 {
        let now_unix_s = (physical_ms(self.timestamp()) / 1000).cast_signed();
        self.safe_points.lock().hold(GC_WORKER, wanted, i64::MAX, now_unix_s).1.safe_point
    }
}

impl SafePoints {
    /// Raises the GC safe point to at least `safe_point`, and returns it. As in PD, honouring the
    /// holds is the caller's duty.
    pub fn raise(&mut self, safe_point: u64) -> u64 {
        self.gc = self.gc.max(safe_point);
        self.gc
    }

    /// Sets a hold, or removes it if `ttl_s` is not positive, and returns the lowest one. As in PD,
    /// a hold below the lowest is silently not stored.
    pub fn hold(&mut self, service: Bytes, safe_point: u64, ttl_s: i64, now_unix_s: i64) -> (Bytes, Hold) {
        let is_worker = service == GC_WORKER;
        self.holds.retain(|_, hold| hold.expires_unix_s >= now_unix_s);
        if ttl_s > 0 && safe_point >= self.lowest().1.safe_point {
            let expires_unix_s = if is_worker { i64::MAX } else { now_unix_s.saturating_add(ttl_s) };
            self.holds.insert(service, Hold { safe_point, expires_unix_s });
        } else if ttl_s <= 0 && !is_worker {
            self.holds.remove(&service);
        }
        self.lowest()
    }

    fn lowest(&self) -> (Bytes, Hold) {
        let lowest = self.holds.iter().min_by_key(|(service, hold)| (hold.safe_point, *service));
        lowest.map(|(service, hold)| (service.clone(), *hold)).expect("the collector's hold is never removed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_counts_until_it_expires_or_is_removed() {
        let mut points = SafePoints::default();
        let mut lowest = |service: &'static str, safe_point, ttl_s, now| {
            points.hold(service.into(), safe_point, ttl_s, now).1.safe_point
        };
        assert_eq!(lowest("a", 10, 5, 0), 0);
        assert_eq!(lowest("b", 20, 100, 0), 0);
        assert_eq!(lowest("gc_worker", 30, i64::MAX, 0), 10);
        assert_eq!(lowest("too late", 9, 100, 0), 10);
        assert_eq!(lowest("gc_worker", 30, i64::MAX, 6), 20);
        assert_eq!(lowest("b", 0, 0, 6), 30);
    }
}
