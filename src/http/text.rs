//! `/status`: the report on one screen, as `tideline status` prints it.

use std::time::Duration;

use bytesize::ByteSize;
use comfy_table::presets::NOTHING;
use comfy_table::{CellAlignment, Table};
use tideline_learner::status::{Brief, Lag, TableStatus};
use tideline_query::QueryState;

use super::Report;

/// The rest are in the system tables.
const MAX_TABLES: usize = 20;
const MAX_LOCKS: usize = 5;

/// A name may hold what a terminal would take for a command.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

fn brief(duration: Option<Duration>) -> String {
    duration.map_or("-".into(), |duration| Brief(duration).to_string())
}

/// Aligns rows under `headings`, of which all but the first two are of numbers, and says how many are left out.
fn listing<const N: usize>(
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    limit: usize,
    system_table: &str,
) -> String {
    let (mut table, total) = (Table::new(), rows.len());
    table.load_preset(NOTHING).set_header(headings).add_rows(rows.take(limit));
    for (position, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if position < 2 { CellAlignment::Left } else { CellAlignment::Right });
    }
    match total.saturating_sub(limit) {
        _ if total == 0 => String::new(),
        0 => format!("\n{}\n", table.trim_fmt()),
        more => format!("\n{}\n{more} more are in tideline.{system_table}.\n", table.trim_fmt()),
    }
}

fn tables(report: &Report) -> String {
    let row = |TableStatus { table, freshness, pinned, size, .. }: &TableStatus| {
        let age = |physical| report.status.now.saturating_sub(physical);
        let oldest = freshness.window.map(|window| window.oldest.physical());
        [
            printable(&table.qualified_name()),
            freshness.state.name().into(),
            format!("{:.0}%", (freshness.progress * 100.0).floor()),
            freshness.regions_here().to_string(),
            size.rows.to_string(),
            freshness.lag.map_or("idle".into(), |lag| Brief(lag.total()).to_string()),
            if oldest == Some(Duration::ZERO) { "all".into() } else { brief(oldest.map(age)) },
            brief(pinned.map(|pinned| age(pinned.physical()))),
            brief(freshness.window.map(|window| window.safe_ts_age)),
        ]
    };
    let headings = ["TABLE", "STATE", "COPIED", "REGIONS", "ROWS", "LAG", "HISTORY", "PINNED", "SAFE-TS AGE"];
    listing(headings, report.ranked_tables().into_iter().map(row), MAX_TABLES, "tables")
}

fn locks(report: &Report) -> String {
    let rows = report.ranked_locks().into_iter().map(|(table, region, lock)| {
        let (start_ts, name) = (lock.start_ts.to_string(), printable(&table.qualified_name()));
        [
            start_ts,
            name,
            region.to_string(),
            lock.locks.to_string(),
            brief(Some(lock.age)),
            brief(lock.blocks_for),
        ]
    });
    listing(["TRANSACTION", "TABLE", "REGION", "LOCKS", "AGE", "IN THE WAY"], rows, MAX_LOCKS, "locks")
}

pub(super) fn render(report: &Report) -> String {
    let Report { status, queries, .. } = report;
    let (usage, size) = (&status.usage, |bytes: usize| ByteSize(bytes as u64));
    let lag = status.lag().map_or("idle".into(), |lag| {
        let Lag { replication, apply, lock_wait } = lag;
        let [total, replication, apply, lock_wait] = [lag.total(), replication, apply, lock_wait].map(Brief);
        format!("{total} (replication {replication}, apply {apply}, lock wait {lock_wait})")
    });
    let (running, waiting) = (queries.count(QueryState::Running), queries.count(QueryState::Waiting));
    let lines = [
        printable(&status.headline().1),
        String::new(),
        format!("Visibility lag  {lag}"),
        format!("Safe-ts age     {} (up to 40 s is usual while nobody reads)", brief(status.safe_ts_age())),
        format!("Queries         {running} running, {waiting} waiting"),
        format!(
            "Memory          {} (cache {}, delta {}, transactions {}, queries {})",
            ByteSize(report.resident_bytes),
            size(usage.cache_bytes),
            size(usage.delta_bytes),
            size(usage.transactions.held),
            size(report.query_bytes)
        ),
        format!(
            "Disk            {} used, {} free",
            ByteSize(usage.disk.used_bytes),
            ByteSize(usage.disk.available_bytes)
        ),
    ];
    format!("{}\n{}{}", lines.join("\n"), tables(report), locks(report))
}
