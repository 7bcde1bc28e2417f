//! TiDB's schema, as of any timestamp that a reader asks for.
//!
//! The usual cost is one point read, of the version key. Each catalog teaches the row [`Layouts`] before
//! anyone sees it, so a table is never placed on the replica before its rows can be decoded.

mod catalog;
mod filter;
mod load;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use catalog::{Catalog, Table};
pub use filter::TableFilter;
use load::Loader;
use parking_lot::Mutex;
use tideline_cluster::{IssuedTs, Kv, Result};
use tokio::sync::watch;

use crate::rows::Layouts;

/// Readers that overlap a DDL need the versions just before it. An older one is read again.
const KEPT_VERSIONS: usize = 8;

pub(crate) struct Schemas {
    kv: Kv,
    filter: TableFilter,
    layouts: Arc<Layouts>,
    /// By version, each with a timestamp by which that version was in force.
    recent: Mutex<BTreeMap<i64, (IssuedTs, Arc<Catalog>)>>,
    /// Readers that meet a new version together load it once.
    loading: tokio::sync::Mutex<()>,
    latest: watch::Sender<Arc<Catalog>>,
}

impl Schemas {
    pub(crate) fn new(kv: Kv, filter: TableFilter, layouts: Arc<Layouts>) -> Self {
        let (recent, loading, latest) = Default::default();
        Self { kv, filter, layouts, recent, loading, latest }
    }

    pub(crate) fn latest(&self) -> Arc<Catalog> {
        self.latest.borrow().clone()
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.latest.subscribe()
    }

    /// The schema now.
    pub(crate) async fn refresh(&self) -> Result<Arc<Catalog>> {
        self.at(self.kv.pd().timestamp().await?).await
    }

    pub(crate) async fn at(&self, at: IssuedTs) -> Result<Arc<Catalog>> {
        let loader = Loader { kv: &self.kv, filter: &self.filter, at };
        let in_force = |version| self.recent.lock().get(&version).is_some_and(|(since, _)| *since <= at);
        let version = loader.version(in_force).await?;
        let catalog = match self.cached(version) {
            Some(catalog) => catalog,
            None => self.load(&loader, version).await?,
        };
        self.layouts.confirm(at.get());
        Ok(catalog)
    }

    fn cached(&self, version: i64) -> Option<Arc<Catalog>> {
        self.recent.lock().get(&version).map(|(_, catalog)| catalog.clone())
    }

    async fn load(&self, loader: &Loader<'_>, version: i64) -> Result<Arc<Catalog>> {
        let _alone = self.loading.lock().await;
        if let Some(catalog) = self.cached(version) {
            return Ok(catalog);
        }
        let base = self.recent.lock().range(..version).next_back().map(|(_, (_, base))| base.clone());
        let catalog = Arc::new(loader.catalog(version, base.as_deref()).await?);
        let is_new = |table: &&Arc<Table>| !base.as_ref().is_some_and(|base| base.defines(table));
        catalog.replicated().filter(is_new).for_each(|table| self.layouts.learn(&table.info));

        let mut recent = self.recent.lock();
        if recent.last_key_value().is_none_or(|(newest, _)| version > *newest) {
            self.latest.send_replace(catalog.clone());
        }
        recent.insert(version, (loader.at, catalog.clone()));
        if recent.len() > KEPT_VERSIONS {
            recent.pop_first();
        }
        Ok(catalog)
    }
}
