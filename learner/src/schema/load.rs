//! Reads TiDB's meta keys at one timestamp.
//!
//! TiDB raises the version in one transaction, and commits the change with its diff in a later one. So the
//! newest version does not count until its diff is there, and an older one without a diff was abandoned.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tideline_cluster::{Error, IssuedTs, Kv, Result};
use tideline_codec::key::meta;
use tideline_codec::schema::{Action, DbInfo, SchemaDiff, State, TableInfo};

use super::{Catalog, Table, TableFilter};

/// This many diffs are always read in place of everything, and more if there are more tables than that.
const FEW_DIFFS: usize = 100;
/// How many point reads are under way at once.
const CONCURRENT_READS: usize = 32;

/// The kinds of DDL up to here have a diff that names every table they change, as TiDB's own servers rely on. A
/// later kind reloads everything.
const LAST_KNOWN_ACTION: Action = Action::REMOVE_PARTITIONING;

pub(super) struct Loader<'a> {
    pub(super) kv: &'a Kv,
    pub(super) filter: &'a TableFilter,
    pub(super) at: IssuedTs,
}

impl Loader<'_> {
    /// The version in force. `known` says whether a version is already known to have its diff by now.
    pub(super) async fn version(&self, known: impl Fn(i64) -> bool) -> Result<i64> {
        let version: i64 = self.get(meta::schema_version()).await?.unwrap_or(0);
        let complete = version == 0 || known(version) || self.diff(version).await?.is_some();
        Ok(if complete { version } else { version - 1 })
    }

    /// The catalog of `version`, reusing what has not changed since `base`.
    pub(super) async fn catalog(&self, version: i64, base: Option<&Catalog>) -> Result<Catalog> {
        let databases = self.scan::<DbInfo>(meta::databases()).await?;
        let public = databases.into_iter().filter(|database| database.state == State::PUBLIC);
        let databases: BTreeMap<i64, DbInfo> = public.map(|database| (database.id, database)).collect();
        let changed = match base {
            Some(base) => self.changed_tables(base, version).await?.map(|changed| (base, changed)),
            None => None,
        };
        let empty = Catalog::default();
        let (base, changed) = changed.unwrap_or((&empty, BTreeSet::new()));

        let is_unchanged =
            |id: &i64| databases.get(id).is_some_and(|now| base.databases.get(id) == Some(now));
        let mut tables = base.tables.clone();
        tables.retain(|id, (database_id, _)| {
            is_unchanged(database_id) && !changed.contains(&(*database_id, *id))
        });
        let wanted = Vec::from_iter(changed.into_iter().filter(|(database_id, _)| is_unchanged(database_id)));
        let reads = stream::iter(wanted).map(|(database_id, table_id)| async move {
            let bytes = self.kv.get(meta::table(database_id, table_id).into(), self.at).await?;
            Ok::<_, Error>(
                bytes.and_then(|bytes| readable::<TableInfo>(&bytes)).map(|info| (database_id, info)),
            )
        });
        let read: Vec<_> = reads.buffered(CONCURRENT_READS).try_collect().await?;
        let mut read = Vec::from_iter(read.into_iter().flatten());
        for database_id in databases.keys().filter(|id| !is_unchanged(id)) {
            let infos = self.scan::<TableInfo>(meta::tables(*database_id)).await?;
            read.extend(infos.into_iter().map(|info| (*database_id, info)));
        }
        for (database_id, info) in read {
            if info.state == State::PUBLIC && (info.has_rows() || info.view.is_some()) {
                let database = databases[&database_id].name.original.clone();
                let replicated = info.has_rows() && self.filter.matches(&database, &info.name.original);
                tables.insert(info.id, (database_id, Arc::new(Table { database, info, replicated })));
            }
        }
        Ok(Catalog::new(version, databases, tables))
    }

    /// Each (database, table) where a table may have come, changed or gone. `None` if anything may have.
    async fn changed_tables(&self, base: &Catalog, version: i64) -> Result<Option<BTreeSet<(i64, i64)>>> {
        if version.saturating_sub(base.version) > FEW_DIFFS.max(base.tables.len()) as i64 {
            return Ok(None);
        }
        let mut changed = BTreeSet::new();
        let diffs = stream::iter(base.version + 1..=version).map(|version| self.diff(version));
        let diffs: Vec<_> = diffs.buffered(CONCURRENT_READS).try_collect().await?;
        for diff in diffs.into_iter().flatten() {
            if diff.regenerate_schema_map || diff.action.0 > LAST_KNOWN_ACTION.0 {
                return Ok(None);
            }
            for named in diff.affected_options.iter().chain([&diff.target]) {
                for table_id in [named.table_id, named.old_table_id].into_iter().filter(|id| *id != 0) {
                    let former = base.tables.get(&table_id).map(|(database_id, _)| *database_id);
                    let databases = [named.schema_id, named.old_schema_id].into_iter().chain(former);
                    changed.extend(databases.map(|database_id| (database_id, table_id)));
                }
            }
        }
        Ok(Some(changed))
    }

    async fn diff(&self, version: i64) -> Result<Option<SchemaDiff>> {
        self.get(meta::diff(version)).await
    }

    async fn get<T: DeserializeOwned>(&self, key: Vec<u8>) -> Result<Option<T>> {
        let bytes = self.kv.get(key.into(), self.at).await?;
        let parsed = bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        parsed.map_err(|error| Error::Refused(format!("TiDB's schema version or diff is malformed: {error}")))
    }

    async fn scan<T: DeserializeOwned>(&self, keys: Range<Vec<u8>>) -> Result<Vec<T>> {
        let pairs = self.kv.scan_all(keys.start.into(), &Bytes::from(keys.end), self.at).await?;
        Ok(pairs.iter().filter_map(|(_, json)| readable(json)).collect())
    }
}

/// One definition that we cannot read hides its own table or database, and no other.
fn readable<T: DeserializeOwned>(json: &[u8]) -> Option<T> {
    let left_out =
        |error: &_| tracing::error!("left a definition out of the schema, as it is malformed: {error}");
    serde_json::from_slice(json).inspect_err(left_out).ok()
}
