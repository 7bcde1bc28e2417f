//! The schema's past, kept for a replica whose window reaches below the cluster's GC safe point.
//!
//! An *era* is the timestamps at which one version held. Its exact start is found by bisection while TiKV
//! still has it. Definitions are versioned like rows: one is stored when it changes, under the start of that
//! era, and forgotten once nothing at or above the horizon sees it. If the schema changed while the replica
//! was down and GC has passed since, there is a gap between two eras, and reads in it are refused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tideline_cluster::IssuedTs;
use tideline_codec::schema::DbInfo;
use tideline_safets::Timestamp;

use super::{Age, Catalog, Schemas, Span, Table};
use crate::machine::{Edit, MetaStore};
use crate::{Error, Result};

const ERAS: &[u8] = b"schema/era/";
const DATABASES: &[u8] = b"schema/database/";
const TABLES: &[u8] = b"schema/table/";
/// How often the end of the current era is saved while nothing changes.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct History {
    /// By first timestamp.
    eras: BTreeMap<Timestamp, Era>,
    databases: Versions<DbInfo>,
    tables: Versions<(i64, Arc<Table>)>,
    /// Nothing more can be forgotten up to this horizon.
    forgotten: Timestamp,
    /// The end of the last era when it was last saved.
    saved_until: Timestamp,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Era {
    version: i64,
    /// The last timestamp at which it is known to hold.
    until: Timestamp,
}

/// By id and first timestamp: a definition, or none from when it was dropped.
struct Versions<T>(BTreeMap<(i64, Timestamp), Option<T>>);

impl<T> Default for Versions<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

/// A record holds its own key, so that nothing is parsed out of the store's.
fn put<K: Serialize>(prefix: &[u8], key: K, value: impl Serialize) -> Edit {
    (remove(prefix, &key).0, Some(json(&(key, value))))
}

fn remove(prefix: &[u8], key: impl Serialize) -> Edit {
    ([prefix, &json(&key)].concat(), None)
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("definitions have no map with keys that are not strings")
}

fn load<K, V>(meta: &dyn MetaStore, prefix: &[u8]) -> Result<BTreeMap<K, V>>
where
    K: Ord + DeserializeOwned,
    V: DeserializeOwned,
{
    meta.scan(prefix)?.iter().map(|(_, json)| serde_json::from_slice(json).map_err(Error::storage)).collect()
}

impl<T: Clone + PartialEq + Serialize> Versions<T> {
    fn at(&self, at: Timestamp) -> BTreeMap<i64, T> {
        let mut visible = BTreeMap::new();
        for ((id, _), definition) in self.0.iter().filter(|((_, since), _)| *since <= at) {
            match definition {
                Some(definition) => visible.insert(*id, definition.clone()),
                None => visible.remove(id),
            };
        }
        visible
    }

    /// Adds what differs in `now`, which holds from `since` on.
    fn record(&mut self, prefix: &[u8], since: Timestamp, now: &BTreeMap<i64, T>) -> Vec<Edit> {
        let before = self.at(since);
        let changed = now.iter().filter(|(id, new)| before.get(id) != Some(new));
        let dropped = before.keys().filter(|id| !now.contains_key(id)).map(|id| (*id, None));
        let store = |(id, definition): (i64, Option<T>)| {
            let edit = put(prefix, (id, since), &definition);
            self.0.insert((id, since), definition);
            edit
        };
        changed.map(|(id, new)| (*id, Some(new.clone()))).chain(dropped).map(store).collect()
    }

    /// Drops what no read at or above `horizon` sees.
    fn forget(&mut self, prefix: &[u8], horizon: Timestamp) -> Vec<Edit> {
        let is_spent = |((id, since), definition): &(&(i64, Timestamp), &Option<T>)| {
            *since <= horizon
                && (definition.is_none() || self.0.range((*id, *since)..=(*id, horizon)).nth(1).is_some())
        };
        let spent: Vec<_> = self.0.iter().filter(is_spent).map(|(key, _)| *key).collect();
        spent.into_iter().inspect(|key| drop(self.0.remove(key))).map(|key| remove(prefix, key)).collect()
    }
}

impl History {
    fn open(meta: &dyn MetaStore) -> Result<Self> {
        Ok(Self {
            eras: load(meta, ERAS)?,
            databases: Versions(load(meta, DATABASES)?),
            tables: Versions(load(meta, TABLES)?),
            ..Self::default()
        })
    }

    /// The era that holds `at`. Its end was a timestamp of PD's, or below one, when it was recorded.
    pub(super) fn span(&self, at: Timestamp) -> Option<Span> {
        let (since, era) = self.eras.range(..=at).next_back().filter(|(_, era)| at <= era.until)?;
        let catalog = Arc::new(Catalog::new(era.version, self.databases.at(at), self.tables.at(at)));
        let [since, until] = [*since, era.until].map(IssuedTs::vouch_for);
        Some(Span { since, until, catalog, used: Instant::now() })
    }

    fn last(&self) -> Option<Era> {
        self.eras.last_key_value().map(|(_, era)| *era)
    }

    /// Notes that the last era lasts up to `until`.
    fn extend(&mut self, until: Timestamp) -> Option<Edit> {
        let mut last = self.eras.last_entry()?;
        last.get_mut().until = until;
        Some(put(ERAS, last.key(), last.get()))
    }

    /// As [`Self::extend`], while the era goes on. Its end is saved only now and then.
    fn outlast(&mut self, until: Timestamp) -> Option<Edit> {
        let edit = self.extend(until).filter(|_| self.saved_until < until.before(SAVE_INTERVAL))?;
        self.saved_until = until;
        Some(edit)
    }

    /// Notes that `catalog` holds at `at`, which is after the last era's end.
    fn record(&mut self, at: Timestamp, catalog: &Catalog) -> Vec<Edit> {
        if self.last().is_some_and(|last| last.version == catalog.version) {
            return Vec::from_iter(self.extend(at));
        }
        let era = *self.eras.entry(at).or_insert(Era { version: catalog.version, until: at });
        let databases = self.databases.record(DATABASES, at, &catalog.databases);
        [vec![put(ERAS, at, era)], databases, self.tables.record(TABLES, at, &catalog.tables)].concat()
    }

    fn forget(&mut self, horizon: Timestamp) -> Vec<Edit> {
        // Whole eras only, so that a quiet schema costs nothing.
        let Some((&since, _)) = self.eras.range(..=horizon).next_back() else { return Vec::new() };
        if std::mem::replace(&mut self.forgotten, since) >= since {
            return Vec::new();
        }
        let eras = self.eras.extract_if(..since, |_, _| true).map(|(since, _)| remove(ERAS, since)).collect();
        [eras, self.databases.forget(DATABASES, since), self.tables.forget(TABLES, since)].concat()
    }
}

impl Schemas {
    /// Reads the stored history. Call it before the logs replay, whose rows may have columns since dropped.
    pub(crate) fn open_history(&self, meta: &dyn MetaStore) -> Result<()> {
        let mut history = History::open(meta)?;
        for (_, table) in history.tables.0.values_mut().flatten() {
            let table = Arc::get_mut(table).expect("it has just been read");
            table.replicated =
                table.info.has_rows() && self.filter.matches(&table.database, &table.info.name.original);
            if table.replicated {
                self.layouts.learn(&table.info);
            }
        }
        if let Some(until) = history.last().and_then(|last| self.seen_until(last.version)) {
            history.extend(until.get());
        }
        *self.history.lock() = history;
        Ok(())
    }

    /// The first timestamp from `at` on that is in an era.
    pub(crate) fn recorded_from(&self, at: Timestamp) -> Option<Timestamp> {
        let history = self.history.lock();
        history.eras.iter().find(|(_, era)| era.until >= at).map(|(since, _)| at.max(*since))
    }

    /// Drops the history below `horizon`. Returns what to commit to the meta store.
    pub(crate) fn forget_history(&self, horizon: Timestamp) -> Vec<Edit> {
        self.history.lock().forget(horizon)
    }

    /// Takes the history one era towards the latest schema. Returns what to commit to the meta store, which
    /// is nothing once it is there. Only one task may call this.
    pub(crate) async fn record_history(&self) -> tideline_cluster::Result<Vec<Edit>> {
        let (latest, last) = (self.latest().version, self.history.lock().last());
        let Some(now) = self.seen_until(latest) else { return Ok(Vec::new()) };
        if last.is_some_and(|last| last.version == latest) {
            return Ok(Vec::from_iter(self.history.lock().outlast(now.get())));
        }
        let safe_point = now.at_most(self.kv.pd().gc_safe_point().await?.max(Timestamp(1)));
        let last =
            last.map(|last| (last.version, self.seen_until(last.version).max(Some(now.at_most(last.until)))));
        let (until, next) = match last {
            Some((version, Some(until))) if until >= safe_point => {
                let next = self.first_after(version, until, now).await?;
                (Some(next.get().previous()), next)
            }
            _ => (last.and_then(|(_, until)| until).map(IssuedTs::get), safe_point),
        };
        let catalog = self.at_past(next).await?;
        let mut history = self.history.lock();
        let ended = until.and_then(|until| history.extend(until));
        Ok(ended.into_iter().chain(history.record(next.get(), &catalog)).collect())
    }

    fn seen_until(&self, version: i64) -> Option<IssuedTs> {
        self.recent.lock().get(&version).map(|span| span.until)
    }

    /// The first timestamp with a version above `version`, which holds at `low` and no longer at `high`.
    async fn first_after(
        &self,
        version: i64,
        mut low: IssuedTs,
        mut high: IssuedTs,
    ) -> tideline_cluster::Result<IssuedTs> {
        let lowest = low;
        while low.get().next() < high.get() {
            let middle = high.at_most(Timestamp(low.get().0.midpoint(high.get().0)));
            if self.version_at(middle).await? > version { high = middle } else { low = middle }
        }
        self.check_collection(lowest, Age::Past).await?;
        Ok(high)
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tideline_codec::schema::TableInfo;

    use super::*;

    #[derive(Default)]
    struct Meta(Mutex<BTreeMap<Vec<u8>, Vec<u8>>>);

    impl MetaStore for Meta {
        fn scan(&self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
            Ok(self.0.lock().clone().into_iter().filter(|(key, _)| key.starts_with(prefix)).collect())
        }

        fn commit(&self, edits: Vec<Edit>) -> Result<()> {
            let mut records = self.0.lock();
            for (key, value) in edits {
                records.remove(&key);
                records.extend(value.map(|value| (key, value)));
            }
            Ok(())
        }
    }

    /// Each table as its id and the name of its database.
    fn catalog(version: i64, tables: &[(i64, &str)]) -> Catalog {
        let table = |&(id, database): &(i64, &str)| {
            let info = TableInfo { id, ..TableInfo::default() };
            (id, (1, Arc::new(Table { database: database.into(), info, replicated: false })))
        };
        Catalog::new(version, BTreeMap::new(), tables.iter().map(table).collect())
    }

    #[test]
    fn eras_survive_a_restart_and_go_once_the_horizon_passes() {
        let (meta, mut history) = (Meta::default(), History::default());
        let eras: [(_, _, &[_]); _] = [
            (10, 19, &[(1, "a"), (2, "a")]),
            (20, 29, &[(1, "b"), (2, "a")]),
            (40, 50, &[(1, "b"), (3, "a")]),
        ];
        for (version, (since, until, tables)) in (1..).zip(eras) {
            meta.commit(history.record(Timestamp(since), &catalog(version, tables))).unwrap();
            meta.commit(Vec::from_iter(history.extend(Timestamp(until)))).unwrap();
        }
        let seen = |at| {
            let catalog = History::open(&meta).unwrap().span(Timestamp(at))?.catalog;
            let tables = catalog.tables.iter().map(|(id, (_, table))| format!("{id}{}", table.database));
            Some(tables.collect::<String>())
        };
        let all = || [9, 10, 19, 20, 29, 30, 40, 50, 51].map(|at| seen(at).unwrap_or("-".into())).join(" ");
        assert_eq!(all(), "- 1a2a 1a2a 1b2a 1b2a - 1b3a 1b3a -");
        meta.commit(history.forget(Timestamp(25))).unwrap();
        assert_eq!(all(), "- - - 1b2a 1b2a - 1b3a 1b3a -");
        meta.commit(history.forget(Timestamp(99))).unwrap();
        assert_eq!(all(), "- - - - - - 1b3a 1b3a -");
        assert_eq!(meta.0.lock().len(), 3, "one era and its two tables are left");
    }
}
