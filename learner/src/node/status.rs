//! How far each replicated table has come.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures::{StreamExt, stream};
use tideline_columnar::{HandleRange, TableId};
use tideline_safets::Timestamp;

use super::{Replica, Shared};
use crate::machine::TableProgress;
use crate::rows::KeyRange;
use crate::{ReadError, Table};

/// Tables that are asked about, or waited for, at once.
const TABLES_AT_ONCE: usize = 32;
/// Past this, a table's progress is reported as zero.
const PD_PATIENCE: Duration = Duration::from_secs(1);
const READ_PATIENCE: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_READS: Duration = Duration::from_millis(100);

/// One replicated table.
#[derive(Clone, Debug)]
pub struct TableStatus {
    /// Its database.
    pub table_schema: String,
    /// Its name.
    pub table_name: String,
    /// Its logical id.
    pub table_id: i64,
    /// How many of its regions are here.
    pub regions: usize,
    /// The share of its regions that are here, from 0 to 1.
    pub progress: f64,
    /// The lowest safe-ts of its regions; zero until all are here.
    pub safe_ts: Timestamp,
    /// The age of `safe_ts`, if it has one. It is 20 to 40 s on a healthy table that nobody reads.
    pub lag: Option<Duration>,
    /// An estimate of its rows.
    pub rows: u64,
    /// Why it is not served, or why its copy fails.
    pub error: Option<String>,
}

impl Replica {
    /// The state of every replicated table, in id order.
    pub async fn tables(&self) -> Vec<TableStatus> {
        let Some(shared) = &self.shared else { return Vec::new() };
        // Without PD, the last schema seen is still worth a report.
        let _ = tokio::time::timeout(PD_PATIENCE, self.schemas.refresh()).await;
        let tables: Vec<Arc<Table>> = self.catalog().replicated().cloned().collect();
        stream::iter(tables).map(|table| Self::status(shared, table)).buffered(TABLES_AT_ONCE).collect().await
    }

    async fn status(shared: &Shared, table: Arc<Table>) -> TableStatus {
        let ids: Vec<TableId> = table.info.physical_ids().into_iter().map(TableId).collect();
        let asked = ids.clone();
        let parts =
            shared.mailbox.call(move |machine| asked.iter().map(|id| machine.progress(*id)).collect());
        let parts: Vec<TableProgress> = parts.await.unwrap_or_default();
        let (regions, mut missing) = (parts.iter().map(|part| part.regions).sum::<usize>(), 0.0);
        for (id, part) in ids.iter().zip(&parts).filter(|(_, part)| part.safe_ts.is_none()) {
            let range = KeyRange::of_rows(*id, &HandleRange::all());
            let listed =
                tokio::time::timeout(PD_PATIENCE, shared.kv.pd().regions(&range.start, &range.end)).await;
            missing += match listed {
                Ok(Ok(listed)) => listed.len().saturating_sub(part.regions).max(1) as f64,
                Ok(Err(_)) | Err(_) => f64::INFINITY,
            };
        }
        let safe_ts = parts.iter().map(|part| part.safe_ts.unwrap_or_default()).min().unwrap_or_default();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let unusable = || ids.iter().find_map(|id| shared.layouts.check(*id, &table.info).err());
        TableStatus {
            table_schema: table.database.clone(),
            table_name: table.info.name.original.clone(),
            table_id: table.info.id,
            regions,
            progress: regions as f64 / (regions as f64 + missing).max(1.0),
            safe_ts,
            lag: (safe_ts > Timestamp::ZERO).then(|| now.saturating_sub(safe_ts.physical())),
            rows: ids.iter().map(|id| shared.columns.stats(*id).rows).sum(),
            error: parts.into_iter().find_map(|part| part.error).or_else(unusable),
        }
    }

    /// Returns once a fresh read has got through on each table that is replicated now, or it was dropped.
    pub async fn readable(&self) {
        let catalog = loop {
            match self.snapshot("the readiness check", Instant::now() + READ_PATIENCE).catalog().await {
                Ok(catalog) => break catalog,
                Err(_) => tokio::time::sleep(PAUSE_BETWEEN_READS).await,
            }
        };
        let wait = |id: i64| async move {
            while self.try_reading(id).await.is_err() {
                tokio::time::sleep(PAUSE_BETWEEN_READS).await;
            }
        };
        let ids: Vec<i64> = catalog.replicated().map(|table| table.info.id).collect();
        stream::iter(ids).for_each_concurrent(TABLES_AT_ONCE, wait).await;
    }

    async fn try_reading(&self, table_id: i64) -> Result<(), ReadError> {
        let snapshot = self.snapshot("the readiness check", Instant::now() + READ_PATIENCE);
        let catalog = snapshot.catalog().await?;
        let Some(table) = catalog.table_by_id(table_id).filter(|table| table.replicated) else {
            return Ok(());
        };
        for physical in table.info.physical_ids() {
            snapshot.view(table, TableId(physical), HandleRange::all()).await?;
        }
        Ok(())
    }
}
