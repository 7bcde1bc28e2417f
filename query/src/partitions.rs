//! Partition pruning: a scan neither reads nor waits for a partition that its filter rules out.

use std::ops::Bound;

use tideline_codec::schema::{PartitionValue, Placement, TableInfo};
use tideline_columnar::scan::{Predicate, Value};

use crate::rows::Columns;

/// The physical ids of `table` that can hold a row which passes every predicate on `columns`.
pub(crate) fn prune<'a>(
    table: &TableInfo,
    columns: &Columns,
    filter: impl Iterator<Item = &'a Predicate>,
) -> Vec<i64> {
    let mut ids = table.physical_ids();
    let Some(info) = table.partitioning() else { return ids };
    let Some(pruner) = Placement::new(&table.columns, info).and_then(|placement| {
        let position = columns.reads.iter().position(|read| read.id.0 == placement.column_id)?;
        let reach = columns.reads[position].translation.as_ref().map_or(Some(0), |shift| shift.reach())?;
        Some(Pruner { placement, position, reach, count: info.definitions.len() })
    }) else {
        return ids;
    };
    let held = pruner.combine(filter.map(|predicate| pruner.passing(predicate)), true);
    let pruned = info.definitions.iter().zip(held).filter(|(_, held)| !held);
    let pruned: foldhash::HashSet<_> = pruned.map(|(partition, _)| partition.id).collect();
    ids.retain(|id| !pruned.contains(id));
    ids
}

struct Pruner {
    placement: Placement,
    /// Of the deciding column, among those scanned.
    position: usize,
    /// How far a shown value may be from the stored one.
    reach: i128,
    count: usize,
}

impl Pruner {
    /// For each partition, whether one of its rows can pass.
    fn passing(&self, predicate: &Predicate) -> Vec<bool> {
        match predicate {
            Predicate::Range { column, low, high } if *column == self.position => {
                self.between(low.as_ref(), high.as_ref())
            }
            Predicate::In { column, values, negated: false } if *column == self.position => {
                let points = values.values().iter().map(Bound::Included);
                self.combine(points.map(|point| self.between(point, point)), false)
            }
            Predicate::All(parts) => self.combine(parts.iter().map(|part| self.passing(part)), true),
            Predicate::Any(parts) => self.combine(parts.iter().map(|part| self.passing(part)), false),
            _ => vec![true; self.count],
        }
    }

    fn between(&self, low: Bound<&Value>, high: Bound<&Value>) -> Vec<bool> {
        let stored = |value: &Value, shift: i128| match value {
            Value::Integer(number) => PartitionValue::Integer(number + shift),
            Value::Bytes(string) => PartitionValue::Bytes(string.clone()),
            Value::Float(_) => unreachable!("no float decides a partition"),
        };
        self.placement
            .between(low.map(|low| stored(low, -self.reach)), high.map(|high| stored(high, self.reach)))
    }

    /// `AND` if `all`, else `OR`.
    fn combine(&self, parts: impl Iterator<Item = Vec<bool>>, all: bool) -> Vec<bool> {
        parts.fold(vec![all; self.count], |so_far, part| {
            so_far.into_iter().zip(part).map(|(a, b)| if all { a && b } else { a || b }).collect()
        })
    }
}
