//! The schema, and how a change to it is published in TiDB's meta keys.
//!
//! TiDB raises the schema version in one transaction and commits the change with its diff in a later one, so
//! a reader can find a version that has no diff yet. We do the same, since the replica must cope with it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tideline_codec::key::meta;
use tideline_codec::schema::{Action, Affected, DbInfo, SchemaDiff, TableInfo};
use tideline_query::rows::Rows;
use tideline_query::{Error, ErrorKind};
use tokio::sync::{Mutex, RwLock};

use crate::Result;
use crate::txn::{Changes, Cluster, Protocol, Retry, Txn};

/// How many row ids one transaction reserves, as in TiDB.
const AUTO_ID_STEP: i128 = 30_000;

/// A table's name with its database's, as typed.
#[derive(Clone)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

pub struct Table {
    pub info: TableInfo,
    pub rows: Rows,
    database_id: i64,
    /// Reserved and not yet used, for hidden handles and AUTO_INCREMENT alike.
    auto_ids: Mutex<Range<i128>>,
}

struct Database {
    id: i64,
    /// By lower-case name.
    tables: HashMap<String, Arc<Table>>,
}

/// By lower-case name.
type Databases = HashMap<String, Database>;

pub struct Catalog {
    cluster: Cluster,
    /// DDL holds it for writing and commits for reading, so no commit lands in a table that is gone.
    databases: RwLock<Databases>,
}

impl Catalog {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, databases: RwLock::default() }
    }

    pub async fn table(&self, name: &TableName) -> Result<Arc<Table>> {
        find(&*self.databases.read().await, name).cloned()
    }

    /// Commits rows, unless a table that they are in has been dropped or truncated since they were written.
    pub async fn commit(&self, txn: Txn) -> Result<()> {
        let databases = self.databases.read().await;
        let tables = || databases.values().flat_map(|database| database.tables.values());
        if txn.table_ids.iter().all(|&id| tables().any(|table| table.info.id == id)) {
            return txn.commit().await;
        }
        txn.rollback().await;
        Err(Error::new(ErrorKind::Conflict, "a table was dropped or truncated during the transaction"))
    }

    pub async fn create_database(&self, name: &str, if_not_exists: bool) -> Result<()> {
        let mut databases = self.databases.write().await;
        if databases.contains_key(&name.to_lowercase()) {
            return exists(format!("database {name}"), if_not_exists);
        }
        let info = DbInfo::new(self.allocate_id().await?, name);
        let changes = Changes::from([(meta::database(info.id).into(), Some(json(&info)?))]);
        self.publish(
            Action::CREATE_DATABASE,
            Affected { schema_id: info.id, ..Affected::default() },
            changes,
        )
        .await?;
        databases.insert(info.name.lower, Database { id: info.id, tables: HashMap::new() });
        Ok(())
    }

    /// Publishes a table whose id is from [`Self::allocate_id`].
    pub async fn create_table(&self, database: &str, info: TableInfo, if_not_exists: bool) -> Result<()> {
        let mut databases = self.databases.write().await;
        let database = find_database(&mut databases, database)?;
        if database.tables.contains_key(&info.name.lower) {
            return exists(format!("table {}", info.name), if_not_exists);
        }
        self.replace(database, Action::CREATE_TABLE, None, Some(info)).await
    }

    /// Drops all of the tables, or none if one is missing. Their rows stay, as they do in TiDB until GC.
    pub async fn drop_tables(&self, names: &[TableName], if_exists: bool) -> Result<()> {
        let mut databases = self.databases.write().await;
        if !if_exists {
            names.iter().try_for_each(|name| find(&databases, name).map(drop))?;
        }
        for name in names {
            let Ok(old) = find(&databases, name).cloned() else { continue };
            let database = find_database(&mut databases, &name.database)?;
            self.replace(database, Action::DROP_TABLE, Some(&old.info), None).await?;
        }
        Ok(())
    }

    /// Empties a table by giving it a new id.
    pub async fn truncate(&self, name: &TableName) -> Result<()> {
        let mut databases = self.databases.write().await;
        let old = Arc::clone(find(&databases, name)?);
        let new = TableInfo { id: self.allocate_id().await?, ..old.info.clone() };
        let database = find_database(&mut databases, &name.database)?;
        self.replace(database, Action::TRUNCATE_TABLE, Some(&old.info), Some(new)).await
    }

    /// Removes one table, adds one, or both, in one schema version.
    async fn replace(
        &self,
        database: &mut Database,
        action: Action,
        old: Option<&TableInfo>,
        new: Option<TableInfo>,
    ) -> Result<()> {
        let (mut changes, mut target) =
            (Changes::new(), Affected { schema_id: database.id, ..Affected::default() });
        if let Some(old) = old {
            changes.extend([meta::table, meta::auto_id].map(|key| (key(database.id, old.id).into(), None)));
            target.table_id = old.id;
        }
        let mut added = None;
        if let Some(info) = new {
            changes.insert(meta::table(database.id, info.id).into(), Some(json(&info)?));
            (target.old_table_id, target.table_id) = (target.table_id, info.id);
            added = Some(Table {
                rows: Rows::new(&info)?,
                info,
                database_id: database.id,
                auto_ids: Mutex::new(1..1),
            });
        }
        self.publish(action, target, changes).await?;
        old.and_then(|old| database.tables.remove(&old.name.lower));
        database.tables.extend(added.map(|table| (table.info.name.lower.clone(), Arc::new(table))));
        Ok(())
    }

    async fn publish(&self, action: Action, target: Affected, mut changes: Changes) -> Result<()> {
        let version = self.advance(meta::schema_version(), 0, 1).await? as i64;
        let diff = SchemaDiff { version, action, target, ..SchemaDiff::default() };
        changes.insert(meta::diff(version).into(), Some(json(&diff)?));
        let mut txn = self.cluster.begin(Protocol::TWO_PHASE).await?;
        txn.write(changes).await?;
        txn.commit().await
    }

    /// A new id for a database or a table.
    pub async fn allocate_id(&self) -> Result<i64> {
        Ok(self.advance(meta::global_id(), 0, 1).await? as i64)
    }

    /// Fills each gap in `given` with the table's next id, which is above every value given before it.
    pub async fn auto_ids(&self, table: &Table, given: Vec<Option<i128>>) -> Result<Vec<i128>> {
        let (mut unused, mut ids) = (table.auto_ids.lock().await, Vec::with_capacity(given.len()));
        for given in given {
            unused.start = unused.start.max(given.map_or(0, |id| id + 1));
            if unused.is_empty() {
                let counter = meta::auto_id(table.database_id, table.info.id);
                let last = self.advance(counter, unused.start - 1, AUTO_ID_STEP).await?;
                *unused = last - AUTO_ID_STEP + 1..last + 1;
            }
            ids.extend(given.or_else(|| unused.next()));
        }
        Ok(ids)
    }

    /// Raises a counter to at least `floor` and then by `step`, in a transaction of its own.
    async fn advance(&self, key: Vec<u8>, floor: i128, step: i128) -> Result<i128> {
        let (key, mut retry) = (Bytes::from(key), Retry::new(ErrorKind::Conflict));
        loop {
            let mut txn = self.cluster.begin(Protocol::TWO_PHASE).await?;
            let stored = txn.read_for_write(std::slice::from_ref(&key)).await?.pop();
            let stored = stored.map_or(Ok(0), |(_, text)| String::from_utf8_lossy(&text).parse::<i128>());
            let value = stored.map_err(Error::internal)?.max(floor) + step;
            txn.write(Changes::from([(key.clone(), Some(value.to_string().into()))])).await?;
            match txn.commit().await {
                Ok(()) => return Ok(value),
                Err(error) => retry.after(error).await?,
            }
        }
    }
}

fn find<'a>(databases: &'a Databases, name: &TableName) -> Result<&'a Arc<Table>> {
    let TableName { database, table } = name;
    let found =
        databases.get(&database.to_lowercase()).and_then(|found| found.tables.get(&table.to_lowercase()));
    found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("table {database}.{table} does not exist")))
}

fn find_database<'a>(databases: &'a mut Databases, name: &str) -> Result<&'a mut Database> {
    let found = databases.get_mut(&name.to_lowercase());
    found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("database {name} does not exist")))
}

fn exists(object: String, tolerated: bool) -> Result<()> {
    if tolerated {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::AlreadyExists, format!("{object} already exists")))
    }
}

fn json(document: &impl serde::Serialize) -> Result<Bytes> {
    serde_json::to_vec(document).map(Bytes::from).map_err(Error::internal)
}
