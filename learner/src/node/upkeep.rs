//! Work that no message or read asks for: noticing DDL and damage, following the cluster's GC, and compacting.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tideline_safets::{Pins, Timestamp};

use super::Shared;
use crate::{Error, Result};

/// A read notices DDL at once. This is for a new table's copy to start without one.
const SCHEMA_POLL: Duration = Duration::from_secs(1);
const DAMAGE_POLL: Duration = Duration::from_secs(1);
const COMPACTION_POLL: Duration = Duration::from_secs(1);
/// TiDB moves the safe point every ten minutes.
const SAFE_POINT_POLL: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILED_COMPACTION: Duration = Duration::from_secs(60);

pub(super) async fn keep_watching_schema(shared: Arc<Shared>) -> Result<()> {
    let mut was_readable = true;
    loop {
        tokio::time::sleep(SCHEMA_POLL).await;
        let outcome = shared.schemas.refresh().await;
        if let Some(error) = outcome.as_ref().err().filter(|_| was_readable) {
            tracing::warn!("cannot read the schema: {error}");
        }
        was_readable = outcome.is_ok();
    }
}

/// Has a range copied again once a scan, a flush or a compaction has found one of its files damaged.
pub(super) async fn keep_healing(shared: Arc<Shared>) -> Result<()> {
    loop {
        tokio::time::sleep(DAMAGE_POLL).await;
        let columns = shared.columns.clone();
        let damage = tokio::task::spawn_blocking(move || columns.damage()).await;
        for (table, handles, file) in
            damage.map_err(|_| Error::Crashed("the damage check"))?.map_err(Error::storage)?
        {
            shared
                .mailbox
                .post(move |machine| machine.distrust(table, &handles, &format!("file {file} is damaged")));
        }
    }
}

pub(super) async fn keep_compacting(shared: Arc<Shared>, pins: Pins) -> Result<()> {
    let (mut collectable, mut next_poll) = (Arc::default(), Instant::now());
    let mut safe_point = Timestamp::ZERO;
    loop {
        if Instant::now() >= next_poll {
            // The heartbeat reports an unreachable PD, and the last safe point still holds.
            safe_point = shared.kv.pd().gc_safe_point().await.unwrap_or(safe_point);
            let horizon = pins.collectable(safe_point);
            let Ok(limits) = shared.mailbox.call(move |machine| machine.collect(horizon)).await else {
                return Ok(());
            };
            (collectable, next_poll) = (Arc::new(limits), Instant::now() + SAFE_POINT_POLL);
        }
        let (columns, limits) = (shared.columns.clone(), collectable.clone());
        let step = move || columns.compact(&|table| limits.get(&table).copied().unwrap_or_default());
        match tokio::task::spawn_blocking(step).await.map_err(|_| Error::Crashed("compaction"))? {
            Ok(true) => shared.mailbox.post(|_| ()),
            Ok(false) => tokio::time::sleep(COMPACTION_POLL).await,
            // Its range is copied again, and is not compacted until then.
            Err(tideline_columnar::Error::Damaged { .. }) => {}
            Err(error) => {
                tracing::error!("compaction failed: {error}");
                tokio::time::sleep(PAUSE_AFTER_FAILED_COMPACTION).await;
            }
        }
    }
}
