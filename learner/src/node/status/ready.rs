//! Waits until every table can be read.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use tideline_columnar::{HandleRange, TableId};

use crate::{ReadError, Replica, Snapshot};

/// The tables that share a timestamp, and wait at the gate together.
const TABLES_AT_ONCE: usize = 512;
const READ_PATIENCE: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_READS: Duration = Duration::from_millis(100);

impl Replica {
    /// Returns once a fresh read has got through on each table that is replicated now, or it was dropped.
    pub async fn readable(&self) {
        let snapshot = || self.snapshot("the readiness check", Instant::now() + READ_PATIENCE);
        let catalog = loop {
            match snapshot().catalog().await {
                Ok(catalog) => break catalog,
                Err(_) => tokio::time::sleep(PAUSE_BETWEEN_READS).await,
            }
        };
        let ids: Vec<i64> = catalog.replicated().map(|table| table.info.id).collect();
        for mut unread in ids.chunks(TABLES_AT_ONCE).map(<[i64]>::to_vec) {
            loop {
                let snapshot = snapshot();
                let outcomes = join_all(unread.iter().map(|id| read(&snapshot, *id))).await;
                unread = unread
                    .iter()
                    .zip(outcomes)
                    .filter_map(|(id, read)| read.is_err().then_some(*id))
                    .collect();
                if unread.is_empty() {
                    break;
                }
                tokio::time::sleep(PAUSE_BETWEEN_READS).await;
            }
        }
    }
}

async fn read(snapshot: &Snapshot, table_id: i64) -> Result<(), ReadError> {
    let catalog = snapshot.catalog().await?;
    let Some(table) = catalog.table_by_id(table_id).filter(|table| table.replicated) else { return Ok(()) };
    let parts = table.info.physical_ids().into_iter();
    try_join_all(parts.map(|id| snapshot.view(table, TableId(id), HandleRange::all()))).await.map(drop)
}
