//! Work that no message or read asks for: noticing DDL and damage, and compacting.

use std::sync::Arc;
use std::time::Duration;

use super::Shared;
use super::gc::Gc;
use crate::{Error, Result};

/// A read notices DDL at once. This is for a new table's copy to start without one.
const SCHEMA_POLL: Duration = Duration::from_secs(1);
const DAMAGE_POLL: Duration = Duration::from_secs(1);
const COMPACTION_POLL: Duration = Duration::from_secs(1);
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
            shared.mailbox.post(move |machine| {
                machine.distrust(table, &handles, &format!("file {file} is damaged"));
            });
        }
    }
}

pub(super) async fn keep_compacting(shared: Arc<Shared>, gc: Arc<Gc>) -> Result<()> {
    let mut disk = shared.disk.clone();
    // A compaction writes before it frees.
    while disk.wait_for(|disk| !disk.condition.is_full()).await.is_ok() {
        let (columns, collectable) = (shared.columns.clone(), gc.collectable());
        let step = move || columns.compact(&|table| collectable.limit(table));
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
    Ok(())
}
