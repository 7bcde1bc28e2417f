//! The replica's account of itself: one [`Status`], from which system tables, metrics and pages are all made.
//!
//! ```text
//! machine ─ one observation ─▶ tables ─ with the catalog and PD's list ─▶ Status ─▶ words
//!    └─ each second, the active regions only ─▶ history
//! ```
//!
//! A status costs time in proportion to the tables and regions, and is made only when someone asks.

mod copy;
mod history;
mod model;
mod ready;
mod tables;
#[cfg(test)]
mod tests;
mod words;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::OptionFuture;
pub(super) use history::keep_history;
pub use model::{
    CopyProgress, Freshness, LockStatus, LogStatus, Point, RegionStatus, State, Status, TableStatus, Window,
};
use parking_lot::Mutex;
use tables::Scene;
use tideline_columnar::{TableId, TableStats};
use tideline_safets::{PinStatus, Timestamp};
pub use words::Brief;

use super::{Replica, Shared};
pub use crate::machine::{CommitDelays, Lag, ReadCounters, delay_histogram};
use crate::machine::{Observation, RECENT_SECONDS};
use crate::rows::KeyRange;
use crate::{Catalog, Table};

/// A status is most needed when PD is away, so it waits no longer than this for it.
const PD_PATIENCE: Duration = Duration::from_secs(1);

/// What is kept between two statuses.
#[derive(Default)]
pub(super) struct Monitor {
    histories: Mutex<history::Histories>,
    copying: copy::Copying,
}

impl Replica {
    /// [`Self::status`], with every table that was created before this call if PD answers in time.
    pub async fn current_status(&self) -> Status {
        let _ = tokio::time::timeout(PD_PATIENCE, self.schemas.refresh()).await;
        self.status().await
    }

    /// The state of the replica, and of each table in the latest schema that it has seen.
    pub async fn status(&self) -> Status {
        let observe =
            async |shared: &Shared| shared.mailbox.ask(|machine| machine.observe(RECENT_SECONDS)).await;
        // A reader that is listed has had its say in safe-ts by the time of the observation, or still waits.
        let pins = self.pins();
        let (usage, seen) =
            tokio::join!(self.usage(), OptionFuture::from(self.shared.as_deref().map(observe)));
        let (time, host) = (self.kv.pd().time(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let clock_skew_seconds = host.as_secs_f64() - time.now.as_secs_f64();
        let status = Status { now: time.now, clock_skew_seconds, pins, usage, ..Status::default() };
        let Some((shared, seen)) = self.shared.as_ref().zip(seen) else { return status };
        let complaint = usage.disk.condition.complaint().map(Into::into);
        let stall = complaint.or_else(|| seen.as_ref().err().map(ToString::to_string));
        let status = Status { pd_silence: time.silence, stall, ..status };
        shared.report(&self.catalog(), seen.unwrap_or_default(), status).await
    }

    /// The last five minutes of a table, as far as it took commits, lagged or was looked at in them.
    pub fn history(&self, table_id: i64) -> Vec<Point> {
        self.shared
            .as_ref()
            .map(|shared| shared.monitor.histories.lock().points(table_id))
            .unwrap_or_default()
    }

    /// Keeps a table's history going for the next minutes, even if nothing happens to it.
    pub fn look_at(&self, table_id: i64) {
        if let Some(shared) = &self.shared {
            shared.monitor.histories.lock().look_at(table_id);
        }
    }
}

impl Shared {
    /// Fills in what `status` says about data.
    async fn report(&self, catalog: &Catalog, seen: Observation, status: Status) -> Status {
        let tables: Vec<_> = catalog.replicated().map(|table| (table, tables::parts(table))).collect();
        let mut gaps = Vec::new();
        // Without an answer from the machine, nothing is known to be missing.
        for (id, range) in tables.iter().flat_map(|(_, parts)| parts).filter(|_| seen.totals.is_some()) {
            gaps.extend(tables::gaps(&seen.regions, range).map(|gap| (*id, gap)));
        }
        let listed = self.monitor.copying.list(self.kv.pd(), catalog, gaps).await;
        let scene = Scene { seen: &seen, listed: &listed, stall: status.stall.as_deref(), now: status.now };
        let pins = status.pins.iter().filter(|pin| !pin.is_expired);
        let pinned: Vec<_> = pins.map(|PinStatus { read_ts, .. }| *read_ts).collect();
        let tables: Vec<_> =
            tables.iter().map(|(table, parts)| self.table(&scene, table, parts, &pinned)).collect();
        Status {
            copy: self.copy_progress(&tables),
            tables,
            is_replaying: seen.is_replaying,
            totals: seen.totals,
            ..status
        }
    }

    fn table(
        &self,
        scene: &Scene,
        table: &Arc<Table>,
        parts: &[(TableId, KeyRange)],
        pinned: &[Timestamp],
    ) -> TableStatus {
        let unusable = parts.iter().find_map(|(id, _)| self.layouts.check(*id, &table.info).err());
        let freshness = scene.freshness(parts, unusable);
        let lowest_in = |window: Window| {
            let lowest = pinned.get(pinned.partition_point(|pin| *pin < window.oldest));
            lowest.copied().filter(|pin| *pin <= window.safe_ts)
        };
        let mut size = TableStats::default();
        for part in parts.iter().map(|(id, _)| self.columns.stats(*id)) {
            size.rows += part.rows;
            size.delta_rows += part.delta_rows;
            size.disk_bytes += part.disk_bytes;
            size.segments += part.segments;
        }
        let was_active = self.monitor.histories.lock().was_active(table.info.id);
        TableStatus {
            table: table.clone(),
            pinned: freshness.window.and_then(lowest_in),
            freshness,
            size,
            was_active,
        }
    }

    fn copy_progress(&self, tables: &[TableStatus]) -> CopyProgress {
        let regions = tables.iter().flat_map(|table| &table.freshness.regions);
        // Tables may share a region.
        let mut regions: Vec<_> = regions.map(|region| (region.id, region.log.is_none())).collect();
        regions.sort_unstable();
        regions.dedup();
        let missing_regions = regions.iter().filter(|(_, is_missing)| *is_missing).count();
        CopyProgress {
            regions: regions.len() - missing_regions,
            missing_regions,
            incomplete_tables: tables.iter().filter(|table| table.freshness.progress < 1.0).count(),
            estimate: self.monitor.copying.estimate(missing_regions),
        }
    }
}
