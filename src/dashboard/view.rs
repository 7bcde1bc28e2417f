//! What the page gets: the part of a report that fits on it, however many tables and regions there are.
//!
//! Durations are in seconds. Timestamps are strings, as JavaScript's numbers would round them.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tideline_learner::status::{Lag, RegionStatus, State, Status, TableStatus};
use tideline_query::{QueryState, QueryStatus};
use tideline_safets::Timestamp;

use crate::http::Report;

const TABLES_ON_A_PAGE: usize = 10;
/// Of transactions, and of queries.
const LISTED_ROWS: usize = 6;
const SPARKLINE_POINTS: usize = 60;
/// Past this, neighbouring regions share a cell of the map.
const MAX_CELLS: usize = 12_000;

/// What the user has chosen.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Wishes {
    /// The table to chart.
    table: Option<i64>,
    /// Without one, the table that is charted now. It stays until another is worse off.
    shown: Option<i64>,
    filter: String,
    /// How many of the matching tables to pass over.
    first: usize,
}

/// One cell of the map.
#[derive(Deserialize)]
pub(super) struct Place {
    table: i64,
    region: u64,
}

fn seconds(duration: impl Into<Option<Duration>>) -> Value {
    json!(duration.into().map(|duration| duration.as_micros() as f64 / 1e6))
}

fn lag(lag: Option<Lag>) -> Value {
    let parts = |lag: Lag| lag.parts().into_iter().chain([("total", lag.total())]);
    json!(lag.map(|lag| Value::from_iter(parts(lag).map(|(name, part)| (name, seconds(part))))))
}

fn find(status: &Status, table_id: i64) -> Option<&TableStatus> {
    status.tables.iter().find(|table| table.table.info.id == table_id)
}

pub(super) fn page(report: &Report, wishes: &Wishes) -> Value {
    let Report { status, queries, .. } = report;
    let (ranked, (state, headline), usage) = (report.ranked_tables(), status.headline(), &status.usage);
    let shown = wishes.shown.and_then(|id| find(status, id));
    let standing = |table: &TableStatus| (table.freshness.state, table.was_active);
    let shown = shown.filter(|shown| standing(shown) >= standing(ranked[0]));
    let chosen = wishes.table.and_then(|id| find(status, id)).or(shown).or(ranked.first().copied());
    chosen.inspect(|chosen| report.replica.look_at(chosen.table.info.id));
    let sum = |of: fn(&TableStatus) -> u64| status.tables.iter().map(of).sum::<u64>();
    json!({
        "state": state.name(),
        "headline": headline,
        "clock_skew": status.clock_skew_seconds,
        "lag": lag(status.lag()),
        "safe_ts_age": seconds(status.safe_ts_age()),
        "copy": {
            "regions": status.copy.regions,
            "missing_regions": status.copy.missing_regions,
            "incomplete_tables": status.copy.incomplete_tables,
            "estimate": seconds(status.copy.estimate),
            "is_paused": usage.copy_limit.is_paused,
            "bytes_per_second": usage.copy_limit.bytes_per_second,
        },
        "storage": {
            "delta_rows": sum(|table| table.size.delta_rows),
            "used": usage.disk.used_bytes,
            "available": usage.disk.available_bytes,
            "spilled": usage.transactions.spilled,
        },
        "memory": {
            "process": report.resident_bytes,
            "cache": usage.cache_bytes,
            "delta": usage.delta_bytes,
            "queries": report.query_bytes,
        },
        "chosen": chosen.map(|chosen| table(report, chosen, usize::MAX)),
        "tables": tables(report, ranked, wishes),
        "regions": map(status),
        "locks": locks(report),
        "queries": {
            "running": queries.count(QueryState::Running),
            "waiting": queries.count(QueryState::Waiting),
            "ended": queries.totals.ended.values().sum::<u64>(),
            "rows": Value::from_iter(queries.queries.iter().take(LISTED_ROWS).map(query)),
        },
    })
}

fn tables(report: &Report, mut tables: Vec<&TableStatus>, wishes: &Wishes) -> Value {
    let filter = wishes.filter.trim().to_lowercase();
    tables.retain(|table| filter.is_empty() || table.table.qualified_name().to_lowercase().contains(&filter));
    let first = wishes.first.min(tables.len().saturating_sub(1)) / TABLES_ON_A_PAGE * TABLES_ON_A_PAGE;
    let rows = tables[first..].iter().take(TABLES_ON_A_PAGE).map(|row| table(report, row, SPARKLINE_POINTS));
    json!({
        "total": report.status.tables.len(),
        "matching": tables.len(),
        "first": first,
        "page": TABLES_ON_A_PAGE,
        "rows": Value::from_iter(rows),
    })
}

fn table(
    report: &Report,
    TableStatus { table, freshness, pinned, size, .. }: &TableStatus,
    points: usize,
) -> Value {
    let ago = |then: Duration| seconds(report.status.now.saturating_sub(then));
    let mark = |ts: Timestamp| json!({"ts": ts.to_string(), "age": ago(ts.physical())});
    let history = report.replica.history(table.info.id);
    let history = history[history.len().saturating_sub(points)..].iter().map(|point| {
        json!({
            "ago": ago(point.at),
            "lag": lag(point.lag),
            "commits": point.commits,
            "safe_ts_age": seconds(point.safe_ts_age),
        })
    });
    json!({
        "id": table.info.id,
        "name": table.qualified_name(),
        "state": freshness.state.name(),
        "reason": freshness.reason,
        "lag": lag(freshness.lag),
        "window": freshness.window.map(|window| json!({"oldest": mark(window.oldest), "safe_ts": mark(window.safe_ts)})),
        "pinned": pinned.map(mark),
        "regions": freshness.regions_here(),
        "progress": freshness.progress,
        "rows": size.rows,
        "delta_rows": size.delta_rows,
        "history": Value::from_iter(history),
    })
}

/// A cell is its table, its region, its place in `states`, its lag in milliseconds and its safe-ts age.
fn map(status: &Status) -> Value {
    let regions = Vec::from_iter(status.regions());
    let per_cell = regions.len().div_ceil(MAX_CELLS).max(1);
    let cells = regions.chunks(per_cell).filter_map(|group| {
        let (table, worst) = group.iter().max_by_key(|(_, region)| region.urgency())?;
        let age = group.iter().filter_map(|(_, region)| Some(region.window?.safe_ts_age.as_secs())).max();
        let state = State::ALL.iter().position(|state| *state == worst.state);
        Some(json!([
            table.info.id,
            worst.id,
            state,
            worst.lag.map(|lag| lag.total().as_millis() as u64),
            age
        ]))
    });
    json!({
        "total": status.copy.regions + status.copy.missing_regions,
        "per_cell": per_cell,
        "states": State::ALL.map(State::name),
        "cells": Value::from_iter(cells),
    })
}

/// Null if the region is gone.
pub(super) fn region(report: &Report, place: &Place) -> Option<Value> {
    let TableStatus { table, freshness, .. } = find(&report.status, place.table)?;
    let region: &RegionStatus = freshness.regions.iter().find(|region| region.id.0 == place.region)?;
    Some(json!({
        "table": table.qualified_name(),
        "state": region.state.name(),
        "reason": region.reason,
        "lag": lag(region.lag),
        "safe_ts_age": seconds(region.window.map(|window| window.safe_ts_age)),
        "leader_store": region.log.and_then(|log| log.leader_store),
    }))
}

fn locks(report: &Report) -> Value {
    let locks = report.ranked_locks();
    let rows = locks.iter().take(LISTED_ROWS).map(|(table, region, lock)| {
        json!({
            "start_ts": lock.start_ts.to_string(),
            "table": table.qualified_name(),
            "region": region,
            "locks": lock.locks,
            "age": seconds(lock.age),
            "blocks_for": seconds(lock.blocks_for),
        })
    });
    json!({"total": locks.len(), "rows": Value::from_iter(rows)})
}

fn query(query: &QueryStatus) -> Value {
    json!({
        "sql": query.sql,
        "state": query.state.name(),
        "error": query.error,
        "safe_ts_wait": seconds(query.safe_ts_wait),
        "elapsed": seconds(query.elapsed),
    })
}
