//! The column ids that a table's rows may hold, gathered over its schema versions.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::ensure;
use crate::schema::{HandleKind, Storage, TableInfo};

/// What a decoder needs to know of a table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowLayout {
    /// In id order.
    pub(super) columns: Vec<(i64, Storage)>,
    pub(super) ignored: Vec<i64>,
    pub(super) handle: Handle,
}

/// The ids of the columns in a handle.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Handle {
    Hidden,
    Int(i64),
    Common(Vec<i64>),
}

impl RowLayout {
    /// The layout of one version of a table, with the columns that are not public too.
    pub fn new(table: &TableInfo) -> Result<Self> {
        let handle = match table.handle_kind()? {
            HandleKind::Hidden => Handle::Hidden,
            HandleKind::Int(column) => Handle::Int(column.id),
            HandleKind::Common(columns) => Handle::Common(columns.iter().map(|column| column.id).collect()),
        };
        let mut columns =
            Vec::from_iter(table.columns.iter().map(|column| (column.id, column.field_type.storage())));
        columns.sort_by_key(|&(id, _)| id);
        ensure!(columns.is_sorted_by(|a, b| a.0 < b.0), "two columns of table {} have one id", table.name);
        Ok(Self { columns, ignored: Vec::new(), handle })
    }

    /// This layout with the columns of another version's too, but for those that it ignores.
    ///
    /// Fails if a column's stored type has changed, which no DDL should do.
    pub fn merged(&self, other: &Self) -> Result<Self> {
        let mut merged = self.clone();
        for &(id, storage) in other.columns.iter().filter(|(id, _)| !self.ignored.contains(id)) {
            match merged.search(id) {
                Ok(known) => {
                    ensure!(merged.columns[known].1 == storage, "column {id} changed its stored type")
                }
                Err(gap) => merged.columns.insert(gap, (id, storage)),
            }
        }
        Ok(merged)
    }

    /// The ids of the columns that it decodes.
    pub fn column_ids(&self) -> impl Iterator<Item = i64> {
        self.columns.iter().map(|&(id, _)| id)
    }

    /// Passes over the cells of a column from now on, unless it is part of the handle.
    pub fn ignore(&mut self, column_id: i64) {
        let is_key = match &self.handle {
            Handle::Hidden => false,
            Handle::Int(id) => *id == column_id,
            Handle::Common(ids) => ids.contains(&column_id),
        };
        if !is_key && !self.ignored.contains(&column_id) {
            self.columns.retain(|(id, _)| *id != column_id);
            self.ignored.push(column_id);
        }
    }

    /// The position of a column. Rows mostly list theirs in order, so `guess` is mostly right.
    #[inline]
    pub(super) fn position(&self, column_id: i64, guess: usize) -> Option<usize> {
        match self.columns.get(guess) {
            Some(&(id, _)) if id == column_id => Some(guess),
            _ => self.search(column_id).ok(),
        }
    }

    fn search(&self, column_id: i64) -> Result<usize, usize> {
        self.columns.binary_search_by_key(&column_id, |&(id, _)| id)
    }
}
