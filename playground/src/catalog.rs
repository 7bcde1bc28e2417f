//! The schema, and how a change to it is published in TiDB's meta keys.
//!
//! TiDB raises the schema version in one transaction and commits the change with its diff in a later one, so
//! a reader can find a version that has no diff yet. We do the same, since the replica must cope with it.
//!
//! As in TiDB without its metadata lock, a transaction fails if a table that it wrote to has changed since.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tideline_codec::key::meta;
use tideline_codec::schema::{Action, Affected, DbInfo, SchemaDiff, State, TableInfo};
use tideline_query::{Error, ErrorKind};
use tideline_safets::Timestamp;
use tokio::sync::{Mutex, MutexGuard, RwLock};

use crate::Result;
use crate::sql::Duty;
use crate::txn::{Changes, Cluster, Protocol, Retry, Txn};

/// How many row ids one transaction reserves, as in TiDB.
const AUTO_ID_STEP: i128 = 30_000;

/// A table's name with its database's, as typed.
#[derive(Clone)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

/// One version of a table or a view. Its public columns come first, and each has its position as its offset.
#[derive(Clone)]
pub struct Table {
    pub info: TableInfo,
    pub database_id: i64,
    pub duty: Option<Duty>,
    /// An exchange may have given two of its partitions the same hidden handles.
    pub was_exchanged: bool,
    /// Reserved and not yet used, for hidden handles and AUTO_INCREMENT alike.
    pub auto_ids: Arc<Mutex<Range<i128>>>,
}

impl Table {
    pub fn new(database_id: i64, info: TableInfo) -> Self {
        Self { info, database_id, duty: None, was_exchanged: false, auto_ids: Arc::new(Mutex::new(1..1)) }
    }

    fn place(&self) -> (i64, String) {
        (self.database_id, self.info.name.lower.clone())
    }

    /// What a diff says of a change that leaves it in its place.
    pub fn affected(&self) -> Affected {
        Affected { schema_id: self.database_id, table_id: self.info.id, ..Affected::default() }
    }
}

/// What one schema version takes away and puts in.
#[derive(Default)]
pub struct Step {
    /// At least one.
    pub affected: Vec<Affected>,
    pub old_tables: Vec<Arc<Table>>,
    pub new_tables: Vec<Arc<Table>>,
    /// One in [`State::NONE`] is removed.
    pub database: Option<DbInfo>,
}

/// What was dropped or truncated, and can be recovered until GC passes the time of that.
pub struct Grave {
    pub dropped_ts: Timestamp,
    /// The database, if all of it was dropped.
    pub database: Option<DbInfo>,
    pub tables: Vec<Arc<Table>>,
}

#[derive(Default)]
struct Schema {
    /// By lower-case name.
    databases: HashMap<String, DbInfo>,
    tables: HashMap<(i64, String), Arc<Table>>,
}

pub struct Catalog {
    pub cluster: Cluster,
    /// A step of DDL holds it for writing and commits hold it for reading.
    schema: RwLock<Schema>,
    /// The oldest first.
    graves: Mutex<Vec<Grave>>,
}

impl Catalog {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, schema: RwLock::default(), graves: Mutex::default() }
    }

    /// Waits for any other DDL statement to end. The next one starts when the graves are let go.
    pub async fn start_job(&self) -> MutexGuard<'_, Vec<Grave>> {
        self.graves.lock().await
    }

    pub async fn database(&self, name: &str) -> Result<DbInfo> {
        let found = self.schema.read().await.databases.get(&name.to_lowercase()).cloned();
        let public = found.filter(|database| database.state == State::PUBLIC);
        public.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("database {name} does not exist")))
    }

    /// A table or a view.
    pub async fn table(&self, name: &TableName) -> Result<Arc<Table>> {
        let TableName { database, table } = name;
        let place = (self.database(database).await?.id, table.to_lowercase());
        let found = self.schema.read().await.tables.get(&place).cloned();
        let public = found.filter(|table| table.info.state == State::PUBLIC);
        public.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("table {database}.{table} does not exist"))
        })
    }

    pub async fn tables_in(&self, database_id: i64) -> Vec<Arc<Table>> {
        self.schema
            .read()
            .await
            .tables
            .values()
            .filter(|table| table.database_id == database_id)
            .cloned()
            .collect()
    }

    /// Commits rows, unless one of the definitions that they were written under has been replaced.
    pub async fn commit(&self, txn: Txn, written: &[Arc<Table>]) -> Result<()> {
        let schema = self.schema.read().await;
        let is_current = |table: &&Arc<Table>| {
            schema.tables.get(&table.place()).is_some_and(|now| Arc::ptr_eq(now, table))
        };
        let Some(changed) = written.iter().find(|table| !is_current(table)) else {
            return txn.commit().await;
        };
        txn.rollback().await;
        let name = &changed.info.name;
        Err(Error::new(
            ErrorKind::Conflict,
            format!("table {name} was altered, dropped or truncated during the transaction"),
        ))
    }

    /// Ends a transaction of one statement, given what that returned and the table that it wrote to.
    pub async fn conclude<T>(&self, txn: Txn, outcome: Result<(T, Arc<Table>)>) -> Result<T> {
        match outcome {
            Ok((result, table)) => self.commit(txn, &[table]).await.map(|()| result),
            Err(error) => {
                txn.rollback().await;
                Err(error)
            }
        }
    }

    pub async fn create_database(&self, info: DbInfo) -> Result<()> {
        let affected = vec![Affected { schema_id: info.id, ..Affected::default() }];
        self.publish(Action::CREATE_DATABASE, Step { affected, database: Some(info), ..Step::default() })
            .await
    }

    /// Publishes a table whose id is from [`Self::allocate_id`].
    pub async fn create_table(&self, database: &str, info: TableInfo) -> Result<()> {
        let table = Arc::new(Table::new(self.database(database).await?.id, info));
        let step = Step { affected: vec![table.affected()], new_tables: vec![table], ..Step::default() };
        self.publish(Action::CREATE_TABLE, step).await
    }

    /// Makes one schema version, unless a name in it is taken.
    pub async fn publish(&self, action: Action, mut step: Step) -> Result<()> {
        let mut schema = self.schema.write().await;
        let taken =
            |what: String| Err(Error::new(ErrorKind::AlreadyExists, format!("{what} already exists")));
        let mut changes = Changes::new();
        if let Some(info) = &step.database {
            if schema.databases.get(&info.name.lower).is_some_and(|other| other.id != info.id) {
                return taken(format!("database {}", info.name));
            }
            changes
                .insert(meta::database(info.id).into(), (info.state != State::NONE).then_some(json(info)?));
        }
        changes.extend(
            step.old_tables.iter().map(|old| (meta::table(old.database_id, old.info.id).into(), None)),
        );
        for new in &step.new_tables {
            if schema.tables.contains_key(&new.place())
                && step.old_tables.iter().all(|old| old.place() != new.place())
            {
                return taken(format!("table {}", new.info.name));
            }
            changes.insert(meta::table(new.database_id, new.info.id).into(), Some(json(&new.info)?));
        }
        let version = self.advance(meta::schema_version(), 0, 1).await? as i64;
        let target = step.affected.remove(0);
        let diff =
            SchemaDiff { version, action, target, affected_options: step.affected, ..SchemaDiff::default() };
        changes.insert(meta::diff(version).into(), Some(json(&diff)?));
        let mut txn = self.cluster.begin(Protocol::TWO_PHASE).await?;
        txn.write(changes).await?;
        txn.commit().await?;

        step.old_tables.iter().for_each(|old| drop(schema.tables.remove(&old.place())));
        schema.tables.extend(step.new_tables.into_iter().map(|new| (new.place(), new)));
        match step.database {
            Some(info) if info.state == State::NONE => drop(schema.databases.remove(&info.name.lower)),
            Some(info) => drop(schema.databases.insert(info.name.lower.clone(), info)),
            None => {}
        }
        Ok(())
    }

    /// A new id for a database, a table or a partition.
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

fn json(document: &impl serde::Serialize) -> Result<Bytes> {
    serde_json::to_vec(document).map(Bytes::from).map_err(Error::internal)
}
