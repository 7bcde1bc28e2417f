//! `/metrics`, in Prometheus's text format.
//!
//! No label holds a region, a transaction or a query, and only the first tables have series of their own. The
//! figures without a table's label cover all tables, so alerts belong on those.

use std::time::Duration;

use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tideline_learner::status::{Lag, State, Status, TableStatus};
use tideline_query::QueryState;

use super::Report;

/// The tables that get labels, by lowest id. Choosing the worst would start new series all the time.
const MAX_LABELLED_TABLES: usize = 100;

type Labels = Vec<(&'static str, String)>;

/// The metrics of one scrape.
struct Scrape<'a>(&'a mut Registry);

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.to_owned())]
}

impl Scrape<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, std::sync::atomic::AtomicU64>>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    fn counters<'a>(&mut self, name: &str, help: &str, outcomes: impl IntoIterator<Item = (&'a str, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (outcome, count) in outcomes {
            family.get_or_create(&label("outcome", outcome)).inc_by(count);
        }
        self.0.register(name, help, family);
    }

    fn freshness(&mut self, status: &Status) {
        let seconds = |duration: Option<Duration>| duration.unwrap_or_default().as_secs_f64();
        let help = "The worst visibility lag of any table in the last five seconds, by part";
        self.gauges("visibility_lag_seconds", help, parts(Labels::new(), status.lag()));
        let help = "The age of the oldest safe-ts. Up to 40 is usual while nobody reads";
        self.gauge("safe_ts_age_seconds", help, seconds(status.safe_ts_age()));
        self.gauges(
            "tables",
            "Replicated tables",
            by_state(status.tables.iter().map(|table| table.freshness.state)),
        );
        let help = "Regions, once for each table that they hold";
        self.gauges("regions", help, by_state(status.regions().map(|(_, region)| region.state)));
        if let Some(estimate) = status.copy.estimate {
            self.gauge(
                "copy_remaining_seconds",
                "An estimate of the rest of the copy",
                estimate.as_secs_f64(),
            );
        }
        let locks = || status.locks().map(|(.., lock)| lock);
        let help = "The age of the oldest transaction with a lock here";
        self.gauge("oldest_transaction_age_seconds", help, seconds(locks().map(|lock| lock.age).max()));
        self.gauge("pins", "Readers that hold a timestamp", status.pins.len() as f64);
        let held = status.pins.iter().filter(|pin| !pin.is_expired).map(|pin| pin.age).max();
        self.gauge("oldest_pin_age_seconds", "How long the oldest reader has held back GC", seconds(held));
        self.gauge(
            "pd_silence_seconds",
            "The time since PD last gave a timestamp",
            status.pd_silence.as_secs_f64(),
        );
        self.gauge(
            "clock_skew_seconds",
            "How far this host's clock is ahead of PD's",
            status.clock_skew_seconds,
        );
    }

    fn tables(&mut self, status: &Status) {
        let labelled = &status.tables[..status.tables.len().min(MAX_LABELLED_TABLES)];
        let labels = |TableStatus { table, .. }: &TableStatus| {
            vec![("database", table.database.clone()), ("table", table.info.name.original.clone())]
        };
        let lags = labelled.iter().flat_map(|table| parts(labels(table), table.freshness.lag));
        self.gauges(
            "table_visibility_lag_seconds",
            "A table's worst lag in the last five seconds, by part",
            lags,
        );
        let mut each = |name, help, value: fn(&TableStatus) -> Option<f64>| {
            self.gauges(name, help, labelled.iter().filter_map(|table| Some((labels(table), value(table)?))));
        };
        each("table_safe_ts_age_seconds", "The age of a table's safe-ts", |table| {
            Some(table.freshness.window?.safe_ts_age.as_secs_f64())
        });
        each("table_copied_ratio", "The share of a table's regions that are here", |table| {
            Some(table.freshness.progress)
        });
        each("table_rows", "An estimate of a table's rows", |table| Some(table.size.rows as f64));
        each("table_delta_rows", "A table's versions outside stable data", |table| {
            Some(table.size.delta_rows as f64)
        });
        each("table_disk_bytes", "The size of a table's files", |table| Some(table.size.disk_bytes as f64));
    }

    fn totals(&mut self, status: &Status) {
        // Zeros would look like a restart.
        let Some((reads, delays)) = &status.totals else { return };
        let help = "From a commit's timestamp until its rows can be scanned";
        self.0.register("commit_to_applied_seconds", help, delays.commit_to_applied.clone());
        let help = "From knowing of a commit until its rows can be scanned";
        self.0.register("apply_seconds", help, delays.apply.clone());
        self.counter("read_index_requests", "ReadIndex requests sent for readers", reads.read_index_sent);
        self.counter(
            "commit_notice_requests",
            "ReadIndex requests sent to learn of a commit",
            reads.commit_notices_sent,
        );
        self.counter(
            "lock_inquiries",
            "Times that a transaction in a reader's way was asked after",
            reads.locks_asked,
        );
        let outcomes = [
            ("at_once", reads.served_without_round),
            ("after_wait", reads.served_after_round),
            ("refused", reads.refused),
        ];
        self.counters("gate_reads", "Reads of a key range at the gate", outcomes);
        self.gauge("gate_waiting_reads", "Reads that wait for safe-ts", reads.waiting as f64);
    }

    fn queries(&mut self, Report { queries, .. }: &Report) {
        let open = [QueryState::Waiting, QueryState::Running];
        let open = open.map(|state| (label("state", state.name()), queries.count(state) as f64));
        self.gauges("open_queries", "Queries that have not ended", open);
        let totals = queries.totals.clone();
        self.counters(
            "queries",
            "Queries that have ended",
            totals.ended.iter().map(|(end, count)| (end.name(), *count)),
        );
        self.0.register("query_seconds", "From a query's arrival to its end", totals.elapsed);
        self.0.register("query_queue_seconds", "A query's wait for an engine thread", totals.queue_time);
        self.0.register("query_safe_ts_wait_seconds", "A query's wait at the gate", totals.safe_ts_wait);
    }

    fn room(&mut self, report: &Report) {
        let usage = &report.status.usage;
        let uses = [
            ("cache", usage.cache_bytes),
            ("delta", usage.delta_bytes),
            ("transactions", usage.transactions.held),
            ("queries", report.query_bytes),
        ];
        self.gauges(
            "memory_bytes",
            "Memory, by use",
            uses.map(|(name, bytes)| (label("use", name), bytes as f64)),
        );
        self.gauge(
            "spilled_transaction_bytes",
            "Open transactions on disk",
            usage.transactions.spilled as f64,
        );
        self.gauge("disk_used_bytes", "The size of the data directory", usage.disk.used_bytes as f64);
        self.gauge(
            "disk_available_bytes",
            "What the replica could still write",
            usage.disk.available_bytes as f64,
        );
        self.gauge(
            "stalled",
            "1 while the disk is full or hangs, or the Raft thread does not answer",
            report.status.stall.is_some().into(),
        );
        self.gauge("copy_paused", "1 while the copy is paused", usage.copy_limit.is_paused.into());
    }
}

/// An idle table has no lag, which is zero here so that its series goes on.
fn parts(labels: Labels, lag: Option<Lag>) -> [(Labels, f64); 3] {
    let parts = lag.unwrap_or_default().parts();
    parts.map(|(name, part)| ([labels.clone(), label("part", name)].concat(), part.as_secs_f64()))
}

fn by_state(states: impl Iterator<Item = State>) -> [(Labels, f64); State::ALL.len()] {
    let states = Vec::from_iter(states);
    State::ALL.map(|state| {
        (label("state", state.name()), states.iter().filter(|each| **each == state).count() as f64)
    })
}

pub(super) fn render(report: &Report) -> impl IntoResponse + use<> {
    let mut registry = Registry::default();
    let mut process = Scrape(registry.sub_registry_with_prefix("process"));
    process.gauge("resident_memory_bytes", "Resident memory", report.resident_bytes as f64);
    process.0.register(
        "cpu_seconds",
        "User and system CPU time",
        ConstCounter::new(report.cpu_time.as_secs_f64()),
    );
    let mut scrape = Scrape(registry.sub_registry_with_prefix("tideline"));
    scrape.gauge("ready", "1 once the tables chosen at start can be read", report.is_ready.into());
    scrape.freshness(&report.status);
    scrape.tables(&report.status);
    scrape.totals(&report.status);
    scrape.queries(report);
    scrape.room(report);
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a string takes every write");
    ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text)
}
