//! DDL statements. Each is a job that takes the schema through TiDB's intermediate states, a version at a time,
//! while other sessions go on writing. One that fails on the way is rolled back.

mod columns;
mod define;
mod partitions;
mod scheme;
mod tables;

use std::mem::take;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    AlterTableOperation, CreateTable, CreateView, ObjectName, ObjectType, RenameTableNameKind, SchemaName,
    Statement,
};
use parking_lot::Mutex;
use tideline_codec::schema::Action;
use tideline_query::ErrorKind;
use tideline_safets::Timestamp;

pub use self::define::define_table;
pub use self::scheme::{PartitionChange, Scheme};
use super::dml::Run;
use super::rows::record_range;
use super::{Context, refuse_rest, unsupported};
use crate::catalog::{Grave, Step, Table};
use crate::txn::{Mode, Protocol, Retry};
use crate::{Result, unavailable};

/// The rows in one transaction of a backfill, as in TiDB.
const BACKFILL_ROWS: usize = 256;

/// A statement whose clauses are all ones that we act on.
pub enum Ddl {
    CreateDatabase {
        name: ObjectName,
        options: String,
    },
    DropDatabase(ObjectName),
    /// With a new name, if it is to have one.
    RecoverDatabase(ObjectName, Option<ObjectName>),
    CreateTable(Box<CreateTable>, Option<Scheme>),
    CreateView(Box<CreateView>),
    Drop {
        names: Vec<ObjectName>,
        views: bool,
        if_exists: bool,
    },
    Truncate(ObjectName),
    RecoverTable(ObjectName, Option<ObjectName>),
    /// Old and new names.
    Rename(Vec<(ObjectName, ObjectName)>),
    AlterColumn(ObjectName, Box<AlterTableOperation>),
    AlterPartitions(ObjectName, PartitionChange),
    /// `IF EXISTS` or `IF NOT EXISTS`, which make a failure of this kind a success.
    Tolerating(ErrorKind, Box<Ddl>),
}

impl Ddl {
    /// Checks a statement that is not DML, a setting or transaction control.
    pub fn new(mut statement: Statement) -> Result<Self> {
        let (ddl, expected) = match &mut statement {
            Statement::CreateDatabase {
                db_name: name,
                if_not_exists,
                default_charset,
                default_collation,
                ..
            } => {
                let charset = default_charset.take().map(|name| format!("CHARSET {name} "));
                let collation = default_collation.take().map(|name| format!("COLLATE {name}"));
                let ddl = Self::CreateDatabase {
                    name: name.clone(),
                    options: charset.into_iter().chain(collation).collect(),
                };
                (
                    ddl.tolerating(take(if_not_exists), ErrorKind::AlreadyExists),
                    format!("CREATE DATABASE {name}"),
                )
            }
            Statement::CreateSchema { schema_name: SchemaName::Simple(name), if_not_exists, .. } => {
                let ddl = Self::CreateDatabase { name: name.clone(), options: String::new() };
                (
                    ddl.tolerating(take(if_not_exists), ErrorKind::AlreadyExists),
                    format!("CREATE SCHEMA {name}"),
                )
            }
            Statement::CreateTable(create) => return Ok(Self::create_table(create.clone(), None)),
            Statement::CreateView(create)
                if !(create.materialized || create.temporary || create.if_not_exists) =>
            {
                return Ok(Self::CreateView(Box::new(create.clone())));
            }
            Statement::Drop {
                object_type: kind @ (ObjectType::Table | ObjectType::View),
                names,
                if_exists,
                ..
            } => {
                let (views, if_exists) = (*kind == ObjectType::View, take(if_exists));
                (Self::Drop { names: take(names), views, if_exists }, "DROP TABLE VIEW".into())
            }
            Statement::Drop {
                object_type: ObjectType::Database | ObjectType::Schema,
                names,
                if_exists,
                ..
            } => {
                let ddl = Self::DropDatabase(names.remove(0));
                (ddl.tolerating(take(if_exists), ErrorKind::NotFound), "DROP DATABASE SCHEMA".into())
            }
            Statement::Truncate(truncate) if truncate.table_names.len() == 1 => {
                let name = &truncate.table_names[0].name;
                (Self::Truncate(name.clone()), format!("TRUNCATE TABLE {name}"))
            }
            Statement::RenameTable(pairs) => {
                return Ok(Self::Rename(
                    take(pairs).into_iter().map(|pair| (pair.old_name, pair.new_name)).collect(),
                ));
            }
            Statement::AlterTable(alter) if alter.operations.len() > 1 => {
                return Err(unsupported("several changes in one ALTER TABLE"));
            }
            Statement::AlterTable(alter) => {
                let ddl = match alter.operations.remove(0) {
                    AlterTableOperation::RenameTable {
                        table_name: RenameTableNameKind::As(new) | RenameTableNameKind::To(new),
                    } => Self::Rename(vec![(alter.name.clone(), new)]),
                    other => Self::AlterColumn(alter.name.clone(), Box::new(other)),
                };
                (ddl, format!("ALTER TABLE {}", alter.name))
            }
            other => return Err(unsupported(Vec::from_iter(other.to_string().split(' ').take(2)).join(" "))),
        };
        refuse_rest(statement, &expected).map(|()| ddl)
    }

    pub fn create_table(mut create: CreateTable, scheme: Option<Scheme>) -> Self {
        let if_not_exists = take(&mut create.if_not_exists);
        Self::CreateTable(Box::new(create), scheme).tolerating(if_not_exists, ErrorKind::AlreadyExists)
    }

    fn tolerating(self, applies: bool, kind: ErrorKind) -> Self {
        if applies { Self::Tolerating(kind, Box::new(self)) } else { self }
    }

    pub async fn run(self, context: &Context<'_>) -> Result<()> {
        let mut graves = context.catalog.start_job().await;
        let started_ts = context.catalog.cluster.pd().timestamp().await.map_err(unavailable)?.get();
        Job { context, graves: &mut graves, started_ts, has_published: false }.run(self).await
    }
}

/// One statement on its way. No other runs meanwhile.
struct Job<'a> {
    context: &'a Context<'a>,
    graves: &'a mut Vec<Grave>,
    started_ts: Timestamp,
    has_published: bool,
}

impl Job<'_> {
    async fn run(&mut self, ddl: Ddl) -> Result<()> {
        match ddl {
            Ddl::CreateDatabase { name, options } => self.create_database(&name, &options).await,
            Ddl::DropDatabase(name) => self.drop_database(&name).await,
            Ddl::RecoverDatabase(name, new) => self.recover_database(&name, new.as_ref()).await,
            Ddl::CreateTable(create, scheme) => self.create_table(*create, scheme).await,
            Ddl::CreateView(create) => self.create_view(*create).await,
            Ddl::Drop { names, views, if_exists } => self.drop_tables(&names, views, if_exists).await,
            Ddl::Truncate(name) => self.truncate(self.context.table(&name).await?).await,
            Ddl::RecoverTable(name, new) => self.recover_table(&name, new.as_ref()).await,
            Ddl::Rename(pairs) => self.rename(&pairs).await,
            Ddl::AlterColumn(name, change) => {
                self.alter_column(self.context.table(&name).await?, *change).await
            }
            Ddl::AlterPartitions(name, change) => {
                self.alter_partitions(self.context.table(&name).await?, change).await
            }
            Ddl::Tolerating(kind, ddl) => match Box::pin(self.run(*ddl)).await {
                Err(error) if error.kind == kind => Ok(()),
                outcome => outcome,
            },
        }
    }

    async fn publish(&mut self, action: Action, step: Step) -> Result<()> {
        if std::mem::replace(&mut self.has_published, true) && !self.context.ddl_pause.is_zero() {
            tokio::time::sleep(self.context.ddl_pause).await;
        }
        self.context.catalog.publish(action, step).await
    }

    /// Replaces a table with its next version.
    async fn step(
        &mut self,
        action: Action,
        table: &mut Arc<Table>,
        edit: impl FnOnce(&mut Table),
    ) -> Result<()> {
        let mut next = Table::clone(table);
        edit(&mut next);
        define::renumber(&mut next.info);
        let mut affected = next.affected();
        affected.old_table_id = if next.info.id == table.info.id { 0 } else { table.info.id };
        let next = Arc::new(next);
        let (old_tables, new_tables) = (vec![table.clone()], vec![next.clone()]);
        self.publish(action, Step { affected: vec![affected], old_tables, new_tables, database: None })
            .await?;
        *table = next;
        Ok(())
    }

    /// Passes on the outcome of some work, after bringing back the table's `original` definition if it failed.
    async fn or_undo(
        &mut self,
        outcome: Result<()>,
        action: Action,
        table: &mut Arc<Table>,
        original: &Table,
    ) -> Result<()> {
        if outcome.is_err() {
            let max_col_id = table.info.max_col_id;
            let undo = |table: &mut Table| {
                table.clone_from(original);
                table.info.max_col_id = max_col_id;
            };
            self.step(action, table, undo).await?;
        }
        outcome
    }

    /// Holds the existing rows to what writers have been held to since the last step.
    async fn check_rows(&self, table: &Table) -> Result<()> {
        let mut txn = self.context.catalog.cluster.begin(Protocol::TWO_PHASE).await?;
        for id in table.info.physical_ids() {
            txn.scan_for_write(record_range(id), |page| {
                table.check(&table.decode(page)?).map(|()| Vec::new())
            })
            .await?;
        }
        Ok(())
    }

    /// Does for the existing rows of these physical tables what writers have done since the last step.
    async fn backfill(&self, table: &Arc<Table>, physical_ids: &[i64]) -> Result<()> {
        let (cluster, keys) = (&self.context.catalog.cluster, Mutex::new(Vec::new()));
        for &id in physical_ids {
            let note_keys = |page: &[crate::txn::Pair]| {
                keys.lock().extend(page.iter().map(|(key, _)| bytes::Bytes::copy_from_slice(key)));
                Ok(Vec::new())
            };
            cluster.begin(Protocol::TWO_PHASE).await?.scan_for_write(record_range(id), note_keys).await?;
        }
        for keys in keys.into_inner().chunks(BACKFILL_ROWS) {
            let mut retry = Retry::new(ErrorKind::Conflict);
            loop {
                let mut txn =
                    cluster.begin(Protocol { mode: Mode::Pessimistic, ..Protocol::TWO_PHASE }).await?;
                let written = Run::new(self.context, table, &mut txn).backfill(keys).await;
                match self.context.catalog.conclude(txn, written.map(|()| ((), table.clone()))).await {
                    Ok(()) => break,
                    Err(error) => retry.after(error).await?,
                }
            }
        }
        Ok(())
    }
}
