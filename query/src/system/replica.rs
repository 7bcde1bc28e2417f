//! The tables of the `tideline` database that show the replica's [`Status`]. Durations are in seconds.

use arrow::array::RecordBatch;
use tideline_learner::Table;
use tideline_learner::status::{Lag, Status};
use tideline_safets::PinStatus;

use super::columns::Columns;
use super::{DATABASE, SystemTable};

macro_rules! of_status {
    ($rows:ident) => {
        SystemTable {
            database: DATABASE,
            name: stringify!($rows),
            schema: || $rows(&Status::default()).schema(),
            rows: |reader| Box::pin(async { Ok($rows(&reader.replica.current_status().await)) }),
        }
    };
}

pub(super) const TABLES: &[SystemTable] = &[
    of_status!(tables),
    of_status!(regions),
    of_status!(locks),
    SystemTable {
        database: DATABASE,
        name: "pins",
        schema: || pins(&[]).schema(),
        rows: |reader| Box::pin(async { Ok(pins(&reader.replica.pins())) }),
    },
];

impl<'a, R> Columns<'a, R> {
    fn with_table(self, table: impl Fn(&'a R) -> &'a Table) -> Self {
        self.with("table_schema", |row| table(row).database.as_str())
            .with("table_name", |row| table(row).info.name.original.as_str())
            .with("table_id", |row| table(row).info.id)
    }

    fn with_lag(self, lag: impl Fn(&R) -> Option<Lag>) -> Self {
        self.with("visibility_lag", |row| lag(row).map(Lag::total))
            .with("replication_lag", |row| lag(row).map(|lag| lag.replication))
            .with("apply_lag", |row| lag(row).map(|lag| lag.apply))
            .with("lock_wait", |row| lag(row).map(|lag| lag.lock_wait))
    }
}

fn tables(status: &Status) -> RecordBatch {
    Columns::of(&status.tables)
        .with_table(|table| &table.table)
        .with("regions", |table| table.freshness.regions_here())
        .with("progress", |table| table.freshness.progress)
        .with("safe_ts", |table| table.freshness.window.map(|window| window.safe_ts).unwrap_or_default())
        .with("lag", |table| table.freshness.window.map(|window| window.safe_ts_age))
        .with("rows", |table| table.size.rows)
        .with("error", |table| table.freshness.error.as_deref())
        .with("state", |table| table.freshness.state.name())
        .with("reason", |table| table.freshness.reason.as_deref())
        .with_lag(|table| table.freshness.lag)
        .with("oldest", |table| table.freshness.window.map(|window| window.oldest))
        .with("pinned", |table| table.pinned)
        .with("delta_rows", |table| table.size.delta_rows)
        .with("disk_bytes", |table| table.size.disk_bytes)
        .finish()
}

fn regions(status: &Status) -> RecordBatch {
    Columns::of(&Vec::from_iter(status.regions()))
        .with_table(|(table, _)| table)
        .with("region_id", |(_, region)| region.id.0)
        .with("state", |(_, region)| region.state.name())
        .with("reason", |(_, region)| region.reason.as_deref())
        .with("leader_store", |(_, region)| region.log?.leader_store)
        .with("committed_index", |(_, region)| Some(region.log?.committed.0))
        .with("applied_index", |(_, region)| Some(region.log?.applied.0))
        .with("silence", |(_, region)| Some(region.log?.silence))
        .with("oldest", |(_, region)| Some(region.window?.oldest))
        .with("safe_ts", |(_, region)| Some(region.window?.safe_ts))
        .with("safe_ts_age", |(_, region)| Some(region.window?.safe_ts_age))
        .with_lag(|(_, region)| region.lag)
        .finish()
}

fn locks(status: &Status) -> RecordBatch {
    Columns::of(&Vec::from_iter(status.locks()))
        .with_table(|(table, ..)| table)
        .with("region_id", |(_, region, _)| region.0)
        .with("start_ts", |(.., lock)| lock.start_ts)
        .with("min_commit_ts", |(.., lock)| lock.min_commit_ts)
        .with("locks", |(.., lock)| lock.locks)
        .with("age", |(.., lock)| lock.age)
        .with("blocks_for", |(.., lock)| lock.blocks_for)
        .with("ttl", |(.., lock)| lock.ttl)
        .with("primary_key", |(.., lock)| &lock.primary[..])
        .finish()
}

fn pins(pins: &[PinStatus]) -> RecordBatch {
    Columns::of(pins)
        .with("read_ts", |pin| pin.read_ts)
        .with("owner", |pin| &*pin.owner)
        .with("age", |pin| pin.age)
        .with("expired", |pin| pin.is_expired)
        .finish()
}
