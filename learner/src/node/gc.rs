//! How much history the replica keeps. It follows PD's GC safe point, held back by pinned readers and by
//! its own [`Retention`], and never holds the cluster's GC for either.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tideline_safets::{Pin, PinStatus, Pins, Timestamp};

use super::{Replica, Shared};
use crate::machine::{Collectable, MetaStore};
use crate::{Error, Result};

/// How often pins are looked at. It costs nothing more unless the horizon moves.
const POLL: Duration = Duration::from_secs(2);
/// TiDB moves the safe point every ten minutes, and TiKV asks for it as often as this. A younger one is
/// asked for again after its age.
const SAFE_POINT_POLL: Duration = Duration::from_secs(10);
const HISTORY_POLL: Duration = Duration::from_millis(500);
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

    /// No read below this passes the gate.
    pub(super) fn horizon(&self) -> Timestamp {
        self.collectable.lock().horizon()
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
}

impl Replica {
    /// Every reader's pin, lowest timestamp first.
    pub fn pins(&self) -> Vec<PinStatus> {
        self.gc.pins.list(self.gc.started.elapsed())
    }
}

pub(super) async fn keep_collecting(shared: Arc<Shared>, gc: Arc<Gc>) -> Result<()> {
    let (pd, mut unneeded, mut next_poll) = (shared.kv.pd(), Timestamp::ZERO, Instant::now());
    loop {
        gc.review_pins();
        if Instant::now() >= next_poll {
            // The heartbeat reports an unreachable PD, and its last answer still holds.
            let safe_point = pd.gc_safe_point().await.unwrap_or(unneeded);
            // By PD's clock, as ours may be wrong.
            let now = pd.time().now;
            unneeded = safe_point.min(Timestamp::at(now).before(gc.retention.retain));
            next_poll = Instant::now() + now.saturating_sub(safe_point.physical()).min(SAFE_POINT_POLL);
        }
        // On the machine's thread, so that a read which has passed the gate is seen to be pinned.
        let pins = gc.pins.clone();
        let collected = shared.mailbox.call(move |machine| machine.collect(pins.collectable(unneeded)));
        let Ok(collectable) = collected.await else { return Ok(()) };
        *gc.collectable.lock() = collectable;
        tokio::time::sleep(POLL).await;
    }
}

/// Keeps the schema's history for as far back as the window may reach below the cluster's GC safe point.
pub(super) async fn keep_schema_history(
    shared: Arc<Shared>,
    gc: Arc<Gc>,
    meta: Arc<dyn MetaStore>,
) -> Result<()> {
    loop {
        let mut edits = shared.schemas.forget_history(gc.horizon());
        if !gc.retention.retain.is_zero() {
            // The schema watch reports an unreachable cluster, and a step that failed is taken again.
            edits.extend(shared.schemas.record_history().await.unwrap_or_default());
        }
        if edits.is_empty() {
            tokio::time::sleep(HISTORY_POLL).await;
        } else {
            let (meta, space) = (meta.clone(), shared.dir.space.clone());
            let committed =
                tokio::task::spawn_blocking(move || space.persist(|| meta.commit(edits.clone()))).await;
            committed.map_err(|_| Error::Crashed("the schema's history"))??;
        }
    }
}
