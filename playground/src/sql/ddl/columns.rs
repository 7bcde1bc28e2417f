//! `ALTER TABLE` on one column.
//!
//! A column's id stays for as long as the rows need not change. A new type that they are not in gets a new
//! column, which writers and a backfill fill before it takes the name.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use datafusion::sql::sqlparser::ast::{
    AlterColumnOperation, AlterTableOperation, Ident, MySQLColumnPosition,
};
use tideline_codec::schema::{Action, ColumnInfo, FieldType, Name, Placement, State, TableInfo, TypeCode};
use tideline_query::Error;

use super::Job;
use super::define::{check_columns, checked, define_column, renumber};
use crate::Result;
use crate::catalog::Table;
use crate::sql::values::Rules;
use crate::sql::{Duty, unsupported};

/// What a new column goes through before it is public.
const ARRIVING: [State; 3] = [State::DELETE_ONLY, State::WRITE_ONLY, State::WRITE_REORGANIZATION];

/// What a change of type asks of the existing rows.
#[derive(PartialEq)]
enum Work {
    Nothing,
    Check,
    Rewrite,
}

impl Job<'_> {
    pub(super) async fn alter_column(
        &mut self,
        mut table: Arc<Table>,
        change: AlterTableOperation,
    ) -> Result<()> {
        use AlterTableOperation as Op;
        let (evaluator, info) = (&self.context.evaluator, &table.clone().info);
        let define =
            |name, data_type, options| define_column(name, data_type, options, &info.collate, evaluator);
        match &change {
            Op::AddColumn { column_def: new, column_position, if_not_exists: false, .. } => {
                let options = Vec::from_iter(new.options.iter().map(|each| each.option.clone()));
                let position = position(info, column_position, None)?;
                self.add_column(table, define(&new.name, &new.data_type, &options)?, position).await
            }
            Op::DropColumn { column_names, if_exists: false, drop_behavior: None, .. }
                if column_names.len() == 1 =>
            {
                self.drop_column(table, find(info, &column_names[0])?).await
            }
            Op::RenameColumn { old_column_name, new_column_name } => {
                let at = find(info, old_column_name)?;
                let new = ColumnInfo {
                    name: Name::new(checked(&new_column_name.value)?),
                    ..info.columns[at].clone()
                };
                self.modify_column(table, at, new, at).await
            }
            Op::ModifyColumn { col_name: old @ new, data_type, options, column_position }
            | Op::ChangeColumn { old_name: old, new_name: new, data_type, options, column_position } => {
                let at = find(info, old)?;
                let to = position(info, column_position, Some(at))?;
                self.modify_column(table, at, define(new, data_type, options)?, to).await
            }
            Op::AlterColumn { column_name, op } => {
                let at = find(info, column_name)?;
                let default = match op {
                    AlterColumnOperation::SetDefault { value } => {
                        evaluator.default_text(&info.columns[at], value)?
                    }
                    AlterColumnOperation::DropDefault => None,
                    _ => return Err(unsupported(change)),
                };
                let set = |table: &mut Table| table.info.columns[at].default = default.map(Into::into);
                self.step(Action::SET_DEFAULT, &mut table, set).await
            }
            _ => Err(unsupported(change)),
        }
    }

    /// Refuses an edit that would leave the columns at odds with each other.
    fn rehearse(&self, table: &Table, edit: impl FnOnce(&mut Vec<ColumnInfo>)) -> Result<()> {
        let mut info = table.info.clone();
        edit(&mut info.columns);
        renumber(&mut info);
        if info
            .partitioning()
            .is_some_and(|partitioning| Placement::new(&info.columns, partitioning).is_none())
        {
            return Err(Error::invalid("the table's partitioning depends on the column"));
        }
        check_columns(&info, &self.context.evaluator)
    }

    async fn add_column(
        &mut self,
        mut table: Arc<Table>,
        mut new: ColumnInfo,
        position: usize,
    ) -> Result<()> {
        if new.generated_stored || new.field_type.has(FieldType::PRIMARY_KEY | FieldType::AUTO_INCREMENT) {
            return Err(Error::unsupported("TiDB adds no stored generated, key or AUTO_INCREMENT column"));
        }
        new.id = table.info.max_col_id + 1;
        self.rehearse(&table, |columns| columns.insert(position, new.clone()))?;
        self.set_origin_default(&mut new)?;
        self.bring_in(Action::ADD_COLUMN, &mut table, new, None).await?;
        self.step(Action::ADD_COLUMN, &mut table, |table| make_public(&mut table.info, position)).await
    }

    /// Gives the rows that lack a column its default, or else its type's zero if it cannot be NULL.
    fn set_origin_default(&self, column: &mut ColumnInfo) -> Result<()> {
        let stored = match column.default {
            Some(_) => Some(self.context.evaluator.default(column)?),
            None => column.fill().map_err(Error::internal)?,
        };
        let Some(stored) = stored else { return Ok(()) };
        column.origin_default = Some(Rules::of_schema().text(column, &stored)?.value(0).into());
        if column.field_type.code == TypeCode::BIT {
            let bits = stored.as_primitive::<UInt64Type>().value(0);
            column.origin_default_bit = Some(BASE64_STANDARD.encode(bits.to_be_bytes()));
        }
        Ok(())
    }

    /// Takes a new last column up to the state in which every writer fills it.
    async fn bring_in(
        &mut self,
        action: Action,
        table: &mut Arc<Table>,
        new: ColumnInfo,
        duty: Option<Duty>,
    ) -> Result<()> {
        for state in ARRIVING {
            let arrive = |table: &mut Table| {
                table.info.columns.retain(|column| column.id != new.id);
                table.info.columns.push(ColumnInfo { state, ..new.clone() });
                (table.info.max_col_id, table.duty) = (new.id, duty.clone());
            };
            self.step(action, table, arrive).await?;
        }
        Ok(())
    }

    async fn drop_column(&mut self, mut table: Arc<Table>, at: usize) -> Result<()> {
        let mut old = table.info.columns[at].clone();
        if old.field_type.has(FieldType::PRIMARY_KEY) {
            return Err(Error::unsupported(format!("column {} is in the primary key", old.name)));
        }
        self.rehearse(&table, |columns| drop(columns.remove(at)))?;
        if old.origin_default.is_none() && !old.is_nullable() {
            self.set_origin_default(&mut old)?;
        }
        for state in [State::WRITE_ONLY, State::DELETE_ONLY, State::DELETE_REORGANIZATION, State::NONE] {
            let leave = |table: &mut Table| {
                table.info.columns.retain(|column| column.id != old.id);
                table
                    .info
                    .columns
                    .extend((state != State::NONE).then(|| ColumnInfo { state, ..old.clone() }));
            };
            self.step(Action::DROP_COLUMN, &mut table, leave).await?;
        }
        Ok(())
    }

    async fn modify_column(
        &mut self,
        mut table: Arc<Table>,
        at: usize,
        mut new: ColumnInfo,
        to: usize,
    ) -> Result<()> {
        let (original, action) = (table.clone(), Action::MODIFY_COLUMN);
        let old = &original.info.columns[at];
        let is_key = old.field_type.has(FieldType::PRIMARY_KEY);
        new.field_type.flags |= if is_key { FieldType::PRIMARY_KEY | FieldType::NOT_NULL } else { 0 };
        let work = work(&original.info, old, &new);
        let gained = new.field_type.flags & !old.field_type.flags;
        let changes_key =
            is_key && (work != Work::Nothing || old.field_type.collation != new.field_type.collation);
        let is_generated = !(old.generated_expr_string.is_empty() && new.generated_expr_string.is_empty());
        if changes_key || is_generated || gained & (FieldType::PRIMARY_KEY | FieldType::AUTO_INCREMENT) != 0 {
            return Err(unsupported(format!(
                "this change to {}, a key, generated or AUTO_INCREMENT column",
                old.name
            )));
        }
        (new.id, new.offset) = (old.id, old.offset);
        self.rehearse(&table, |columns| columns[at] = new.clone())?;
        match work {
            Work::Rewrite => return self.rewrite_column(table, at, new, to).await,
            Work::Check => {
                let prevent = |table: &mut Table| {
                    table.info.columns[at].field_type.flags |=
                        if new.is_nullable() { 0 } else { FieldType::PREVENT_NULL };
                    table.duty = Some(Duty::Fit(Box::new(new.clone())));
                };
                self.step(action, &mut table, prevent).await?;
                self.or_undo(self.check_rows(&table).await, action, &mut table, &original).await?;
            }
            Work::Nothing => {}
        }
        (new.origin_default, new.origin_default_bit) =
            (old.origin_default.clone(), old.origin_default_bit.clone());
        let replace = |table: &mut Table| {
            let parts = table.info.indexes.iter_mut().flat_map(|index| &mut index.columns);
            parts.filter(|part| part.name == old.name).for_each(|part| part.name = new.name.clone());
            table.info.columns.remove(at);
            table.info.columns.insert(to, new);
            table.duty = None;
        };
        self.step(action, &mut table, replace).await
    }

    async fn rewrite_column(
        &mut self,
        mut table: Arc<Table>,
        at: usize,
        mut new: ColumnInfo,
        to: usize,
    ) -> Result<()> {
        let (original, action) = (table.clone(), Action::MODIFY_COLUMN);
        if original.info.partition.is_some() {
            return Err(Error::unsupported("TiDB does not rewrite a column of a partitioned table"));
        }
        new.id = original.info.max_col_id + 1;
        let mut changing = ColumnInfo { name: Name::new(&format!("_Col$_{}_0", new.name)), ..new.clone() };
        self.set_origin_default(&mut changing)?;
        let duty = Duty::Convert(at, self.context.evaluator.rules.clone());
        self.bring_in(action, &mut table, changing, Some(duty)).await?;
        self.or_undo(self.backfill(&table, &[table.info.id]).await, action, &mut table, &original).await?;
        let swap = |table: &mut Table| {
            table.info.columns.pop();
            table.info.columns.remove(at);
            table.info.columns.insert(to, new);
            table.duty = None;
        };
        self.step(action, &mut table, swap).await
    }
}

/// TiDB's rules. Releases from 8.5 on narrow an integer or a string in place, where older ones rewrite it.
fn work(table: &TableInfo, old: &ColumnInfo, new: &ColumnInfo) -> Work {
    let (from, to) = (&old.field_type, &new.field_type);
    let is_padded = |field: &FieldType| field.code == TypeCode::CHAR;
    let keeps_charset = from.charset == to.charset
        || to.charset == "utf8mb4" && ["utf8", "ascii"].contains(&from.charset.as_str());
    let is_wider = match (from.integer_bits(), to.integer_bits()) {
        _ if from.has(FieldType::UNSIGNED) != to.has(FieldType::UNSIGNED) || !keeps_charset => {
            return Work::Rewrite;
        }
        (Some(from), Some(to)) => from <= to,
        _ if from.is_text() && to.is_text() && (is_padded(from) || !is_padded(to)) => {
            from.length <= to.length
        }
        _ if from.is_string() && to.is_string() && !is_padded(to) && from.length <= to.length => true,
        _ if from.code != to.code || !to.elements.starts_with(&from.elements) => return Work::Rewrite,
        _ if (from.length, from.scale) == (to.length, to.scale) => true,
        _ if from.code == TypeCode::DECIMAL || from.is_string() => return Work::Rewrite,
        _ if from.length <= to.length && from.scale <= to.scale && from.code != TypeCode::VECTOR => true,
        _ => return Work::Rewrite,
    };
    match is_wider {
        false if table.partition.is_some() => Work::Rewrite,
        true if new.is_nullable() || !old.is_nullable() => Work::Nothing,
        _ => Work::Check,
    }
}

fn make_public(table: &mut TableInfo, position: usize) {
    let last = table.columns.pop().expect("a column is on its way in");
    table.columns.insert(position, ColumnInfo { state: State::PUBLIC, ..last });
}

fn find(table: &TableInfo, name: &Ident) -> Result<usize> {
    let position = table.columns.iter().position(|column| column.name.matches(&name.value));
    position.ok_or_else(|| Error::invalid(format!("table {} has no column {name}", table.name)))
}

/// Where a new column goes, or the one that is now at `from`.
fn position(table: &TableInfo, clause: &Option<MySQLColumnPosition>, from: Option<usize>) -> Result<usize> {
    Ok(match clause {
        None => from.unwrap_or(table.columns.len()),
        Some(MySQLColumnPosition::First) => 0,
        Some(MySQLColumnPosition::After(name)) => {
            let after = find(table, name)?;
            after + usize::from(from.is_none_or(|from| from > after))
        }
    })
}
