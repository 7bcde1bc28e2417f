//! How much history the replica keeps. It follows PD's GC safe point, held back by pinned readers and by
//! its own [`Retention`], and never holds the cluster's GC for either.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tideline_cluster::Pd;
use tideline_safets::{Pin, PinStatus, Pins, Timestamp};

use super::{Replica, Shared};
use crate::Result;
use crate::machine::Collectable;

/// TiDB moves the safe point every ten minutes. A poll that finds it unmoved costs one call to PD.
const POLL: Duration = Duration::from_secs(2);
/// A pin older than this is logged.
const LONG_PIN: Duration = Duration::from_secs(5 * 60);

/// How long history and readers may last.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// History this young is kept even when the cluster has collected it.
    pub retain: Duration,
    /// A reader loses its snapshot after this long.
    pub max_pin_age: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { retain: Duration::ZERO, max_pin_age: Duration::from_secs(24 * 60 * 60) }
    }
}

/// Who holds history back, and how far it may be collected.
pub(super) struct Gc {
    pub(super) retention: Retention,
    started: Instant,
    pins: Pins,
    collectable: Mutex<Collectable>,
}

impl Gc {
    pub(super) fn new(retention: Retention) -> Arc<Self> {
        let (pins, collectable) = Default::default();
        Arc::new(Self { retention, started: Instant::now(), pins, collectable })
    }

    pub(super) fn pin(&self, read_ts: Timestamp, owner: Arc<str>) -> Pin {
        self.pins.pin(read_ts, owner, self.started.elapsed())
    }

    /// The limits for a compaction that starts now.
    pub(super) fn collectable(&self) -> Collectable {
        self.collectable.lock().clone()
    }

    fn review_pins(&self) {
        let news = self.pins.review(self.started.elapsed(), LONG_PIN, self.retention.max_pin_age);
        for PinStatus { read_ts, owner, age, is_expired } in news {
            let outcome = if is_expired { "has lost it" } else { "keeps old versions from being collected" };
            tracing::warn!(
                ?owner,
                "a reader has held timestamp {read_ts} for {} s, and {outcome}",
                age.as_secs()
            );
        }
    }

    /// Where history would end if nobody read. Its age is by PD's clock, as ours may be wrong.
    async fn unneeded(&self, pd: &Pd) -> tideline_cluster::Result<Timestamp> {
        let (safe_point, now) = tokio::try_join!(pd.gc_safe_point(), pd.timestamp())?;
        Ok(safe_point.min(now.get().before(self.retention.retain)))
    }
}

impl Replica {
    /// Every reader's pin, lowest timestamp first.
    pub fn pins(&self) -> Vec<PinStatus> {
        self.gc.pins.list(self.gc.started.elapsed())
    }
}

pub(super) async fn keep_collecting(shared: Arc<Shared>, gc: Arc<Gc>) -> Result<()> {
    let mut unneeded = Timestamp::ZERO;
    loop {
        gc.review_pins();
        // The heartbeat reports an unreachable PD, and its last answer still holds.
        unneeded = gc.unneeded(shared.kv.pd()).await.unwrap_or(unneeded);
        // On the machine's thread, so that a read which has passed the gate is seen to be pinned.
        let pins = gc.pins.clone();
        let collected = shared.mailbox.call(move |machine| machine.collect(pins.collectable(unneeded)));
        let Ok(collectable) = collected.await else { return Ok(()) };
        *gc.collectable.lock() = collectable;
        tokio::time::sleep(POLL).await;
    }
}
