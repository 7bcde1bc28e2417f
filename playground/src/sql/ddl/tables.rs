//! DDL on whole databases, tables and views. Dropped rows stay in the row store, as they do in TiDB until GC.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    self, CreateTable, CreateView, Ident, ObjectName, ObjectNamePart, VisitMut, VisitorMut,
};
use tideline_codec::schema::{
    Action, Affected, ColumnInfo, DbInfo, FieldType, Name, State, TableInfo, ViewInfo,
};
use tideline_query::{Error, ErrorKind};

use super::define::{checked, define_table};
use super::{Job, Scheme};
use crate::catalog::{Grave, Step, Table};
use crate::sql::{name_parts, sql_text, table_name, types};
use crate::{Result, unavailable};

/// What a dropped table or database goes through first.
const LEAVING: [State; 2] = [State::WRITE_ONLY, State::DELETE_ONLY];

impl Job<'_> {
    pub(super) async fn create_database(&mut self, name: &ObjectName, options: &str) -> Result<()> {
        let mut info = DbInfo::new(self.context.catalog.allocate_id().await?, database_name(name)?);
        (info.charset, info.collate) = types::charset(options, &info.collate)?;
        self.context.catalog.create_database(info).await
    }

    pub(super) async fn drop_database(&mut self, name: &ObjectName) -> Result<()> {
        let database = self.context.catalog.database(database_name(name)?).await?;
        let tables = self.context.catalog.tables_in(database.id).await;
        for state in LEAVING.into_iter().chain([State::NONE]) {
            let old_tables = if state == State::NONE { tables.clone() } else { Vec::new() };
            let step = Step { old_tables, ..database_step(DbInfo { state, ..database.clone() }) };
            self.publish(Action::DROP_DATABASE, step).await?;
        }
        self.bury(Some(database), tables).await
    }

    pub(super) async fn recover_database(
        &mut self,
        name: &ObjectName,
        new: Option<&ObjectName>,
    ) -> Result<()> {
        let old_name = database_name(name)?;
        let is_it =
            |grave: &Grave| grave.database.as_ref().is_some_and(|database| database.name.matches(old_name));
        let position = self.find_grave(name, is_it).await?;
        let Grave { database, tables, .. } = &self.graves[position];
        let mut database = database.clone().expect("the grave is a database's");
        if let Some(new) = new {
            database.name = Name::new(database_name(new)?);
        }
        let new_tables = tables.iter().map(|table| Arc::new(Table::clone(table))).collect();
        self.publish(Action::RECOVER_DATABASE, Step { new_tables, ..database_step(database) }).await?;
        self.graves.remove(position);
        Ok(())
    }

    pub(super) async fn create_table(&mut self, create: CreateTable, scheme: Option<Scheme>) -> Result<()> {
        let catalog = self.context.catalog;
        let database = catalog.database(&table_name(&create.name, self.context.database)?.database).await?;
        let mut info = define_table(create, &database.collate, &self.context.evaluator)?;
        info.id = catalog.allocate_id().await?;
        if let Some(scheme) = scheme {
            info.partition = Some(self.partitioning(&info, scheme).await?);
        }
        catalog.create_table(&database.name.lower, info).await
    }

    pub(super) async fn create_view(&mut self, mut create: CreateView) -> Result<()> {
        let (catalog, name) = (self.context.catalog, table_name(&create.name, self.context.database)?);
        let _ = create.query.visit(&mut Qualifier { database: self.context.database, ctes: Vec::new() });
        let column = |(id, column): (i64, &ast::ViewColumnDef)| {
            ColumnInfo::new(id, &column.name.value, FieldType::default())
        };
        let columns = (1..).zip(&create.columns).map(column).collect();
        let mut info = TableInfo::new(catalog.allocate_id().await?, checked(&name.table)?, columns, &[]);
        info.view = Some(ViewInfo { select: sql_text(*create.query) });
        let view = Arc::new(Table::new(catalog.database(&name.database).await?.id, info));
        let old = catalog.table(&name).await.ok().filter(|old| create.or_replace && old.info.view.is_some());
        let affected =
            Affected { old_table_id: old.as_ref().map_or(0, |old| old.info.id), ..view.affected() };
        let step = Step {
            affected: vec![affected],
            old_tables: Vec::from_iter(old),
            new_tables: vec![view],
            database: None,
        };
        self.publish(Action::CREATE_VIEW, step).await
    }

    /// Drops all of them, or none if one is missing.
    pub(super) async fn drop_tables(
        &mut self,
        names: &[ObjectName],
        views: bool,
        if_exists: bool,
    ) -> Result<()> {
        let mut found: Vec<Arc<Table>> = Vec::new();
        for name in names {
            match self.context.catalog.table(&table_name(name, self.context.database)?).await {
                Ok(table) if table.info.view.is_some() != views => {
                    return Err(Error::invalid(format!(
                        "{name} is not a {}",
                        if views { "view" } else { "table" }
                    )));
                }
                Ok(table) if found.iter().all(|other| other.info.id != table.info.id) => found.push(table),
                Err(missing) if !if_exists => return Err(missing),
                _ => {}
            }
        }
        let action = if views { Action::DROP_VIEW } else { Action::DROP_TABLE };
        for original in found {
            let mut table = original.clone();
            for state in LEAVING {
                self.step(action, &mut table, |table| table.info.state = state).await?;
            }
            self.publish(
                action,
                Step { affected: vec![table.affected()], old_tables: vec![table], ..Step::default() },
            )
            .await?;
            if !views {
                self.bury(None, vec![original]).await?;
            }
        }
        Ok(())
    }

    /// Empties a table by giving it, and each partition, a new id.
    pub(super) async fn truncate(&mut self, original: Arc<Table>) -> Result<()> {
        let mut info = TableInfo { id: self.context.catalog.allocate_id().await?, ..original.info.clone() };
        for partition in info.partition.iter_mut().flat_map(|partitioning| &mut partitioning.definitions) {
            partition.id = self.context.catalog.allocate_id().await?;
        }
        let empty = |table: &mut Table| *table = Table::new(table.database_id, info);
        self.step(Action::TRUNCATE_TABLE, &mut original.clone(), empty).await?;
        self.bury(None, vec![original]).await
    }

    pub(super) async fn recover_table(&mut self, name: &ObjectName, new: Option<&ObjectName>) -> Result<()> {
        let old = table_name(name, self.context.database)?;
        let database_id = self.context.catalog.database(&old.database).await?.id;
        let is_it = |grave: &Grave| {
            grave.database.is_none()
                && grave.tables[0].database_id == database_id
                && grave.tables[0].info.name.matches(&old.table)
        };
        let position = self.find_grave(name, is_it).await?;
        let mut table = Table::clone(&self.graves[position].tables[0]);
        if let Some(new) = new {
            table.info.name = Name::new(database_name(new)?);
        }
        let step =
            Step { affected: vec![table.affected()], new_tables: vec![Arc::new(table)], ..Step::default() };
        self.publish(Action::RECOVER_TABLE, step).await?;
        self.graves.remove(position);
        Ok(())
    }

    /// Renames in order and publishes once, so that two tables can swap their names by way of a third.
    pub(super) async fn rename(&mut self, pairs: &[(ObjectName, ObjectName)]) -> Result<()> {
        let catalog = self.context.catalog;
        let mut moved: Vec<(Arc<Table>, Table)> = Vec::new();
        for (from, to) in pairs {
            let (from, to) =
                (table_name(from, self.context.database)?, table_name(to, self.context.database)?);
            let (from_id, to_id) =
                (catalog.database(&from.database).await?.id, catalog.database(&to.database).await?.id);
            let find = |moved: &[(_, Table)], id, name: &str| {
                moved.iter().position(|(_, new)| new.database_id == id && new.info.name.matches(name))
            };
            if find(&moved, to_id, &to.table).is_some() {
                return Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("table {} already exists", to.table),
                ));
            }
            let (old, mut new) = match find(&moved, from_id, &from.table) {
                Some(position) => moved.remove(position),
                None => catalog.table(&from).await.map(|old| (old.clone(), Table::clone(&old)))?,
            };
            if moved.iter().any(|(other, _)| other.info.id == old.info.id) {
                return Err(Error::new(ErrorKind::NotFound, format!("table {} does not exist", from.table)));
            }
            (new.database_id, new.info.name) = (to_id, Name::new(checked(&to.table)?));
            moved.push((old, new));
        }
        let affected = moved
            .iter()
            .map(|(old, new)| Affected { old_schema_id: old.database_id, ..new.affected() })
            .collect();
        let (old_tables, new_tables) = moved.into_iter().map(|(old, new)| (old, Arc::new(new))).unzip();
        let action = if pairs.len() > 1 { Action::RENAME_TABLES } else { Action::RENAME_TABLE };
        self.publish(action, Step { affected, old_tables, new_tables, database: None }).await
    }

    async fn bury(&mut self, database: Option<DbInfo>, tables: Vec<Arc<Table>>) -> Result<()> {
        self.forget_collected().await?;
        self.graves.push(Grave { dropped_ts: self.started_ts, database, tables });
        Ok(())
    }

    async fn forget_collected(&mut self) -> Result<()> {
        let safe_point = self.context.catalog.cluster.pd().gc_safe_point().await.map_err(unavailable)?;
        self.graves.retain(|grave| grave.dropped_ts > safe_point);
        Ok(())
    }

    /// The latest that `is_it`.
    async fn find_grave(&mut self, name: &ObjectName, is_it: impl Fn(&Grave) -> bool) -> Result<usize> {
        self.forget_collected().await?;
        let missing = || {
            Error::new(ErrorKind::NotFound, format!("{name} has not been dropped since the GC safe point"))
        };
        self.graves.iter().rposition(is_it).ok_or_else(missing)
    }
}

fn database_name(name: &ObjectName) -> Result<&str> {
    match name_parts(name)[..] {
        [only] => checked(only),
        _ => Err(Error::invalid(format!("{name} has a dot"))),
    }
}

fn database_step(database: DbInfo) -> Step {
    Step {
        affected: vec![Affected { schema_id: database.id, ..Affected::default() }],
        database: Some(database),
        ..Step::default()
    }
}

/// Writes each table of a view with its database, as TiDB does.
struct Qualifier<'a> {
    database: &'a str,
    ctes: Vec<String>,
}

impl VisitorMut for Qualifier<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        self.ctes.extend(ctes.map(|cte| cte.alias.name.value.to_lowercase()));
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<()> {
        if matches!(name_parts(name)[..], [bare] if !self.ctes.contains(&bare.to_lowercase())) {
            name.0.insert(0, ObjectNamePart::Identifier(Ident::with_quote('`', self.database)));
        }
        ControlFlow::Continue(())
    }
}
