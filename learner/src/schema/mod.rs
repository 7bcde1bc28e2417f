//! TiDB's schema, as of any timestamp that a reader asks for.
//!
//! Versions only rise, so one that is seen at two timestamps holds between them. A reader inside such a
//! *span* asks nobody, and the usual cost for a later one is a point read of the version key. Each catalog
//! teaches the row [`Layouts`] before anyone sees it, so a table is never placed on the replica before its
//! rows can be decoded.

mod catalog;
mod filter;
mod history;
mod load;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

pub use catalog::{Catalog, Table};
pub use filter::TableFilter;
use history::History;
use load::Loader;
use parking_lot::Mutex;
use tideline_cluster::{Error, IssuedTs, Kv, Result};
use tideline_safets::Timestamp;
use tokio::sync::watch;

use crate::rows::Layouts;

/// Past this many, the catalog that was used longest ago is forgotten, and read again if it is needed.
const KEPT_VERSIONS: usize = 8;

pub(crate) struct Schemas {
    kv: Kv,
    filter: TableFilter,
    layouts: Arc<Layouts>,
    /// By version.
    recent: Mutex<BTreeMap<i64, Span>>,
    history: Mutex<History>,
    /// Readers that meet a new version together load it once.
    loading: tokio::sync::Mutex<()>,
    latest: watch::Sender<Arc<Catalog>>,
}

/// A catalog, and the timestamps between which it is known to hold, both included.
struct Span {
    since: IssuedTs,
    until: IssuedTs,
    catalog: Arc<Catalog>,
    used: Instant,
}

/// Whether TiKV may have collected the versions that a timestamp needs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    Fresh,
    Past,
}

impl Schemas {
    pub(crate) fn new(kv: Kv, filter: TableFilter, layouts: Arc<Layouts>) -> Self {
        let (recent, history, loading, latest) = Default::default();
        Self { kv, filter, layouts, recent, history, loading, latest }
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

    /// The schema at a timestamp that has just been issued.
    pub(crate) async fn at(&self, at: IssuedTs) -> Result<Arc<Catalog>> {
        self.read(at, Age::Fresh).await
    }

    /// The schema at a timestamp at or above the cluster's GC safe point. Fails if GC overtakes the read.
    pub(crate) async fn at_past(&self, at: IssuedTs) -> Result<Arc<Catalog>> {
        self.read(at, Age::Past).await
    }

    /// The schema at `at`, if it is known here. PD has then issued `at`, or a later timestamp.
    pub(crate) fn known(&self, at: Timestamp) -> Option<(IssuedTs, Arc<Catalog>)> {
        self.known_within(at, at).or_else(|| {
            let span = self.history.lock().span(at)?;
            let found = (span.until.at_most(at), span.catalog.clone());
            self.remember(span);
            Some(found)
        })
    }

    /// The highest timestamp from `lowest` to `highest` that has a recent catalog, and that catalog.
    pub(crate) fn known_within(
        &self,
        lowest: Timestamp,
        highest: Timestamp,
    ) -> Option<(IssuedTs, Arc<Catalog>)> {
        let mut recent = self.recent.lock();
        let span = recent.values_mut().rev().find(|span| span.since.get() <= highest)?;
        span.used = Instant::now();
        let at = span.until.at_most(highest);
        (at.get() >= lowest).then(|| (at, span.catalog.clone()))
    }

    /// The latest schema, if TiKV says that it still holds at `at`. This needs no PD while routes are known.
    pub(crate) async fn unchanged_at(&self, at: IssuedTs) -> Option<Arc<Catalog>> {
        self.recent.lock().last_key_value().filter(|(_, span)| span.until < at)?;
        let version = self.version_at(at).await.ok().filter(|version| *version == self.latest().version)?;
        self.seen(version, at)
    }

    async fn read(&self, at: IssuedTs, age: Age) -> Result<Arc<Catalog>> {
        let version = self.version_at(at).await?;
        self.check_collection(at, age).await?;
        let catalog = match self.seen(version, at) {
            Some(catalog) => catalog,
            None => self.load(version, at, age).await?,
        };
        self.layouts.confirm(at.get());
        Ok(catalog)
    }

    fn loader(&self, at: IssuedTs) -> Loader<'_> {
        Loader { kv: &self.kv, filter: &self.filter, at }
    }

    async fn version_at(&self, at: IssuedTs) -> Result<i64> {
        let in_force = |version| self.recent.lock().get(&version).is_some_and(|span| span.since <= at);
        self.loader(at).version(in_force).await
    }

    /// TiKV answers below its safe point too, from whatever versions are left.
    async fn check_collection(&self, at: IssuedTs, age: Age) -> Result<()> {
        if age == Age::Past && self.kv.pd().gc_safe_point().await? > at.get() {
            return Err(Error::Unavailable("the row store's GC overtook the read of the schema".into()));
        }
        Ok(())
    }

    /// Notes that `version` holds at `at`, if its catalog is at hand.
    fn seen(&self, version: i64, at: IssuedTs) -> Option<Arc<Catalog>> {
        let mut recent = self.recent.lock();
        let span = recent.get_mut(&version)?;
        (span.since, span.until, span.used) = (span.since.min(at), span.until.max(at), Instant::now());
        Some(span.catalog.clone())
    }

    async fn load(&self, version: i64, at: IssuedTs, age: Age) -> Result<Arc<Catalog>> {
        // A reader of the past must not hold up those of the present.
        let _alone = if age == Age::Fresh { Some(self.loading.lock().await) } else { None };
        if let Some(catalog) = self.seen(version, at) {
            return Ok(catalog);
        }
        let base = self.recent.lock().range(..version).next_back().map(|(_, base)| base.catalog.clone());
        let catalog = Arc::new(self.loader(at).catalog(version, base.as_deref()).await?);
        self.check_collection(at, age).await?;
        let is_new = |table: &&Arc<Table>| !base.as_ref().is_some_and(|base| base.defines(table));
        catalog.replicated().filter(is_new).for_each(|table| self.layouts.learn(&table.info));
        self.remember(Span { since: at, until: at, catalog: catalog.clone(), used: Instant::now() });
        Ok(catalog)
    }

    fn remember(&self, new: Span) {
        let (mut recent, version) = (self.recent.lock(), new.catalog.version);
        if recent.last_key_value().is_none_or(|(newest, _)| version > *newest) {
            self.latest.send_replace(new.catalog.clone());
        }
        let (since, until) = (new.since, new.until);
        let span = recent.entry(version).or_insert(new);
        (span.since, span.until) = (span.since.min(since), span.until.max(until));
        let stalest = recent.iter().rev().skip(1).min_by_key(|(_, span)| span.used);
        if let Some(version) = stalest.map(|(version, _)| *version).filter(|_| recent.len() > KEPT_VERSIONS) {
            recent.remove(&version);
        }
    }
}
