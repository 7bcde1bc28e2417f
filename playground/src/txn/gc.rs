//! TiDB's part of GC: it chooses the safe point, settles the locks below it, and tells PD.
//!
//! The safe point stays below every open transaction and every service's hold.

use std::sync::Arc;
use std::time::Duration;

use tideline_rowstore::RowStore;
use tikv_client::TimestampExt;

use super::errors::classify;
use crate::{Playground, Result, unavailable};

impl Playground {
    /// For ever collects the versions that were replaced more than `life_time` ago, twice in each such time.
    pub async fn collect_garbage(self: Arc<Self>, store: Arc<RowStore>, life_time: Duration) {
        loop {
            tokio::time::sleep(life_time / 2).await;
            if let Err(error) = self.advance_safe_point(&store, life_time).await {
                tracing::warn!("GC skips a round: {error}");
            }
        }
    }

    async fn advance_safe_point(&self, store: &RowStore, life_time: Duration) -> Result<()> {
        let cluster = &self.cluster;
        let now = cluster.kv.pd().timestamp().await.map_err(unavailable)?;
        let safe_point = store.reserve_gc(cluster.open.collectable(now.get().before(life_time)).0);
        cluster.client.gc(tikv_client::Timestamp::from_version(safe_point)).await.map(drop).map_err(classify)
    }
}
