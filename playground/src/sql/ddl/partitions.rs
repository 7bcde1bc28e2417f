//! `ALTER TABLE` on partitions.
//!
//! Only a reorganisation moves rows: writers keep the old and the new partitions equal while a backfill copies
//! what was there before. Everything else swaps ids.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::Ident;
use tideline_codec::schema::{
    Action, Affected, ColumnInfo, FieldType, Name, Partition, PartitionInfo, PartitionKind, Placement, State,
    TableInfo,
};
use tideline_query::Error;

use super::scheme::{MAX_PARTITIONS, numbered};
use super::{Job, PartitionChange, Scheme};
use crate::Result;
use crate::catalog::{Step, Table};
use crate::sql::rows::handle_kind;
use crate::sql::{Duty, unsupported};

impl Job<'_> {
    /// Checks a scheme, and gives an id to each partition that has none.
    pub(super) async fn partitioning(
        &self,
        table: &TableInfo,
        Scheme(mut info): Scheme,
    ) -> Result<PartitionInfo> {
        let names: HashSet<_> = info.definitions.iter().map(|partition| &partition.name.lower).collect();
        if names.len() < info.definitions.len() || !(1..=MAX_PARTITIONS).contains(&names.len()) {
            return Err(Error::invalid(format!(
                "a table has 1 to {MAX_PARTITIONS} partitions, with different names"
            )));
        }
        let Some(placement) = Placement::new(&table.columns, &info) else {
            return Err(unsupported(
                "these partitions: it takes one column, or its YEAR, TO_DAYS or UNIX_TIMESTAMP, and plain literals \
                 that ascend or do not repeat",
            ));
        };
        let handle = handle_kind(table)?;
        let is_in_key =
            handle.columns().is_empty() || handle.columns().iter().any(|key| key.id == placement.column_id);
        let has_prefix = table.indexes.iter().flat_map(|index| &index.columns).any(|part| part.length >= 0);
        let is_virtual =
            table.columns.iter().any(|column| column.id == placement.column_id && column.is_virtual());
        if !is_in_key || has_prefix || is_virtual {
            return Err(Error::invalid(
                "the column that decides the partition must be stored, and whole in any primary key",
            ));
        }
        for partition in info.definitions.iter_mut().filter(|partition| partition.id == 0) {
            partition.id = self.context.catalog.allocate_id().await?;
        }
        Ok(info)
    }

    pub(super) async fn alter_partitions(
        &mut self,
        table: Arc<Table>,
        change: PartitionChange,
    ) -> Result<()> {
        let mut new = match (table.info.partition.clone(), &change) {
            (_, PartitionChange::PartitionBy(_)) => PartitionInfo::default(),
            (Some(old), _) => old,
            (None, _) => return Err(Error::invalid(format!("table {} has no partitions", table.info.name))),
        };
        let is_hash = new.kind == PartitionKind::HASH;
        let action = match change {
            PartitionChange::Exchange(name, other) => {
                let (position, other) = (positions(&new, &[name])?[0], self.context.table(&other).await?);
                return self.exchange(table, position, other).await;
            }
            PartitionChange::Remove => {
                let id = self.context.catalog.allocate_id().await?;
                return self.reorganize(Action::REMOVE_PARTITIONING, table, one_partition(id)).await;
            }
            PartitionChange::PartitionBy(scheme) => {
                new = scheme.0;
                Action::PARTITION_BY
            }
            PartitionChange::Truncate(names) => {
                positions(&new, &names)?.into_iter().for_each(|at| new.definitions[at].id = 0);
                Action::TRUNCATE_PARTITION
            }
            PartitionChange::Rehash(more) if is_hash => {
                new.definitions = numbered(new.definitions.len().saturating_add_signed(more));
                Action::REORGANIZE_PARTITION
            }
            PartitionChange::Add(partitions) if !is_hash && !has_default(&new) => {
                new.definitions.extend(partitions);
                Action::ADD_PARTITION
            }
            PartitionChange::Drop(names) if !is_hash => {
                positions(&new, &names)?.into_iter().rev().for_each(|at| drop(new.definitions.remove(at)));
                Action::DROP_PARTITION
            }
            PartitionChange::Reorganize(names, partitions) if !is_hash => {
                let replaced = positions(&new, &names)?;
                replaced.iter().rev().for_each(|at| drop(new.definitions.remove(*at)));
                new.definitions.splice(replaced[0]..replaced[0], partitions);
                Action::REORGANIZE_PARTITION
            }
            _ => {
                return Err(Error::invalid("the change does not suit the way that the table is partitioned"));
            }
        };
        let new = self.partitioning(&table.info, Scheme(new)).await?;
        match action {
            Action::ADD_PARTITION | Action::DROP_PARTITION | Action::TRUNCATE_PARTITION => {
                self.swap_ids(action, table, new).await
            }
            _ => self.reorganize(action, table, new).await,
        }
    }

    async fn swap_ids(&mut self, action: Action, mut table: Arc<Table>, new: PartitionInfo) -> Result<()> {
        let old = table.info.partition.clone().unwrap_or_default();
        let (adding, dropping) = (only_in(&new, &old), only_in(&old, &new));
        let during = |base: &PartitionInfo, ddl_state| PartitionInfo {
            adding: if action == Action::ADD_PARTITION { adding.clone() } else { Vec::new() },
            dropping: dropping.clone(),
            ddl_action: action,
            ddl_state,
            ..base.clone()
        };
        let states = match action {
            Action::ADD_PARTITION => vec![during(&old, State::REPLICA_ONLY)],
            _ => vec![
                during(&old, State::WRITE_ONLY),
                during(&new, State::DELETE_ONLY),
                during(&new, State::DELETE_REORGANIZATION),
            ],
        };
        for state in states.into_iter().chain([new]) {
            self.step(action, &mut table, |table| table.info.partition = Some(state)).await?;
        }
        Ok(())
    }

    async fn reorganize(&mut self, action: Action, mut table: Arc<Table>, new: PartitionInfo) -> Result<()> {
        let original = table.clone();
        if original.was_exchanged && handle_kind(&original.info)?.columns().is_empty() {
            return Err(unsupported("reorganising a table with no primary key after an exchange"));
        }
        let old = original.info.partition.clone().unwrap_or_else(|| one_partition(original.info.id));
        let (adding, dropping) = (only_in(&new, &old), only_in(&old, &new));
        if action == Action::REORGANIZE_PARTITION && moves_other_rows(&old, &new) {
            return Err(Error::invalid(
                "the new partitions must cover what the old ones did, and no other's values",
            ));
        }
        let during = |shown: &PartitionInfo, mirror: &PartitionInfo, ddl_state| {
            let (adding, dropping) = (adding.clone(), dropping.clone());
            let info = PartitionInfo { adding, dropping, ddl_action: action, ddl_state, ..shown.clone() };
            let duty = Duty::Mirror(Box::new(mirror.clone()));
            move |table: &mut Table| (table.info.partition, table.duty) = (Some(info), Some(duty))
        };
        for state in [State::DELETE_ONLY, State::WRITE_ONLY, State::WRITE_REORGANIZATION] {
            self.step(action, &mut table, during(&old, &new, state)).await?;
        }
        let sources = Vec::from_iter(dropping.iter().map(|partition| partition.id));
        self.or_undo(self.backfill(&table, &sources).await, action, &mut table, &original).await?;
        self.step(action, &mut table, during(&new, &old, State::DELETE_REORGANIZATION)).await?;
        let (id, partition) = match action {
            Action::REMOVE_PARTITIONING => (new.definitions[0].id, None),
            Action::PARTITION_BY => (self.context.catalog.allocate_id().await?, Some(new)),
            _ => (original.info.id, Some(new)),
        };
        self.step(action, &mut table, |table| {
            (table.info.id, table.info.partition, table.duty) = (id, partition, None)
        })
        .await
    }

    /// The table and the partition swap their ids, once the table is known to hold only the partition's rows.
    async fn exchange(
        &mut self,
        partitioned: Arc<Table>,
        position: usize,
        mut plain: Arc<Table>,
    ) -> Result<()> {
        let (action, original) = (Action::EXCHANGE_PARTITION, plain.clone());
        if plain.info.partition.is_some() || shape(&plain.info) != shape(&partitioned.info) {
            return Err(Error::invalid(
                "the tables have different definitions, or their columns have different ids",
            ));
        }
        let mut partitioning = partitioned.info.partition.clone().unwrap_or_default();
        let partition_id = partitioning.definitions[position].id;
        let duty = Duty::Belong(Box::new(partitioning.clone()), partition_id);
        self.step(action, &mut plain, |table| table.duty = Some(duty)).await?;
        self.or_undo(self.check_rows(&plain).await, action, &mut plain, &original).await?;

        let (mut whole, mut part) = (Table::clone(&partitioned), Table::clone(&original));
        (partitioning.definitions[position].id, part.info.id) = (plain.info.id, partition_id);
        (whole.info.partition, whole.was_exchanged) = (Some(partitioning), true);
        // Neither may give out an id that the rows it gains already have.
        let max_col_id = whole.info.max_col_id.max(part.info.max_col_id);
        (whole.info.max_col_id, part.info.max_col_id) = (max_col_id, max_col_id);
        let (mut ours, mut theirs) = (partitioned.auto_ids.lock().await, original.auto_ids.lock().await);
        let used = ours.end.max(theirs.end);
        (*ours, *theirs) = (used..used, used..used);
        let swapped =
            Affected { old_schema_id: part.database_id, old_table_id: plain.info.id, ..part.affected() };
        let (affected, new_tables) = (vec![swapped, whole.affected()], vec![Arc::new(whole), Arc::new(part)]);
        self.publish(
            action,
            Step { affected, old_tables: vec![partitioned.clone(), plain], new_tables, database: None },
        )
        .await
    }
}

/// In order, each once.
fn positions(info: &PartitionInfo, names: &[Ident]) -> Result<Vec<usize>> {
    let find = |name: &Ident| {
        let position = info.definitions.iter().position(|partition| partition.name.matches(&name.value));
        position.ok_or_else(|| Error::invalid(format!("there is no partition {name}")))
    };
    Ok(names.iter().map(find).collect::<Result<std::collections::BTreeSet<_>>>()?.into_iter().collect())
}

/// How TiDB describes a table without partitions while it gains or loses them.
fn one_partition(id: i64) -> PartitionInfo {
    let definitions = vec![Partition { id, name: Name::new("pFullTable"), ..Partition::default() }];
    PartitionInfo { kind: PartitionKind::NONE, enable: true, definitions, ..PartitionInfo::default() }
}

fn only_in(info: &PartitionInfo, other: &PartitionInfo) -> Vec<Partition> {
    let others: HashSet<_> = other.definitions.iter().map(|partition| partition.id).collect();
    info.definitions.iter().filter(|partition| !others.contains(&partition.id)).cloned().collect()
}

fn has_default(info: &PartitionInfo) -> bool {
    info.definitions.iter().any(is_default)
}

fn is_default(partition: &Partition) -> bool {
    partition.in_values.iter().flatten().any(|value| value.eq_ignore_ascii_case("DEFAULT"))
}

/// Whether a partition that stays could hold other values afterwards than before.
fn moves_other_rows(old: &PartitionInfo, new: &PartitionInfo) -> bool {
    let listed = |info: &PartitionInfo| -> HashSet<_> {
        info.definitions.iter().flat_map(|each| each.in_values.clone()).collect()
    };
    let floor = |info: &PartitionInfo, id| {
        let position = info.definitions.iter().position(|partition| partition.id == id)?;
        Some(position.checked_sub(1).map(|below| info.definitions[below].less_than.clone()))
    };
    old.definitions.iter().any(|partition| match (old.kind, floor(new, partition.id)) {
        (_, None) => false,
        (PartitionKind::RANGE, after) => after != floor(old, partition.id),
        _ => is_default(partition) && listed(old) != listed(new),
    })
}

/// What two tables must share to be exchanged.
fn shape(table: &TableInfo) -> impl PartialEq {
    fn column(column: &ColumnInfo) -> (i64, &str, &FieldType, &str) {
        (column.id, &column.name.lower, &column.field_type, &column.generated_expr_string)
    }
    let key = table.indexes.iter().flat_map(|index| &index.columns).map(|part| (part.offset, part.length));
    (Vec::from_iter(table.columns.iter().map(column)), Vec::from_iter(key))
}
