//! The tasks that keep the row layouts in step with the schema's present and its past.

use std::sync::Arc;
use std::time::Duration;

use tideline_codec::schema::TableInfo;
use tideline_columnar::TableId;
use tideline_safets::Timestamp;

use super::Shared;
use super::gc::Gc;
use crate::{Catalog, Result, TableFilter};

/// How often the horizon is compared with what has left the schema.
const EXPIRY_POLL: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Notes what leaves the schema after `followed`, and lets it go once the horizon has passed.
pub(super) async fn keep_following(
    shared: Arc<Shared>,
    gc: Arc<Gc>,
    filter: TableFilter,
    mut followed: Arc<Catalog>,
) -> Result<()> {
    let (layouts, mut catalogs) = (&shared.layouts, shared.schemas.watch());
    // A compaction that was to leave these columns out may have been cut short.
    let mut narrowed = Vec::from_iter(layouts.placed().borrow().iter().copied().map(TableId));
    loop {
        let latest = catalogs.borrow_and_update().clone();
        // The heartbeat reports an unreachable PD.
        if latest.version != followed.version
            && let Ok(now) = shared.kv.pd().timestamp().await
        {
            layouts.follow(&latest, &followed, now.get());
            followed = latest.clone();
        }
        if latest.version == followed.version {
            narrowed.extend(layouts.expire(gc.horizon(), &filter));
        }
        narrowed.drain(..).for_each(|id| shared.columns.forget_columns(id, layouts.retired(id)));
        layouts.forget_unplaced(|id| shared.columns.stats(id) == Default::default());
        let _ = tokio::time::timeout(EXPIRY_POLL, catalogs.changed()).await;
    }
}

/// Looks up each column that a row holds and no known definition has.
pub(super) async fn keep_answering(shared: Arc<Shared>) -> Result<()> {
    loop {
        let (table, column, commit_ts) = shared.layouts.question().await;
        match definition(&shared, table, commit_ts).await {
            Ok(then) => shared.layouts.answer(table, column, then.as_ref()),
            Err(error) => {
                tracing::warn!("rows wait for an earlier schema, which cannot be read: {error}");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }
}

/// A physical table's definition at `at`, or at the GC safe point if that is later.
async fn definition(
    shared: &Shared,
    id: TableId,
    at: Timestamp,
) -> tideline_cluster::Result<Option<TableInfo>> {
    let pd = shared.kv.pd();
    let (now, safe_point) = tokio::try_join!(pd.timestamp(), pd.gc_safe_point())?;
    let catalog = shared.schemas.at_past(now.at_most(at.max(safe_point))).await?;
    let partitioned = || catalog.tables().find(|table| table.info.written_ids().contains(&id.0));
    Ok(catalog.table_by_id(id.0).or_else(partitioned).map(|table| table.info.clone()))
}
