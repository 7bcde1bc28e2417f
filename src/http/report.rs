//! Everything that a page may show, gathered once.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tideline_learner::status::{LockStatus, Status, TableStatus};
use tideline_learner::{Replica, Table};
use tideline_query::{Engine, QueryReport};

pub struct Report {
    pub made_at: Instant,
    pub is_ready: bool,
    pub replica: Replica,
    pub status: Status,
    pub queries: QueryReport,
    /// What the sorts, joins and aggregates of running queries hold.
    pub query_bytes: usize,
    pub resident_bytes: u64,
    pub cpu_time: Duration,
}

impl Report {
    pub(super) async fn gather(engine: &Engine, is_ready: bool) -> Self {
        let (mut system, pid) = (System::new(), Pid::from_u32(std::process::id()));
        let figures = ProcessRefreshKind::nothing().without_tasks().with_memory().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, figures);
        let process = system.process(pid);
        Self {
            status: engine.replica().status().await,
            made_at: Instant::now(),
            is_ready,
            replica: engine.replica().clone(),
            queries: engine.queries().report(),
            query_bytes: engine.reserved_bytes(),
            resident_bytes: process.map_or(0, |process| process.memory()),
            cpu_time: Duration::from_millis(process.map_or(0, |process| process.accumulated_cpu_time())),
        }
    }

    /// The tables in trouble, then those that were active of late, then the rest. Unlike their lag, this
    /// order does not change by the second.
    pub fn ranked_tables(&self) -> Vec<&TableStatus> {
        let mut tables = Vec::from_iter(&self.status.tables);
        tables.sort_by_key(|TableStatus { freshness, was_active, .. }| {
            Reverse((freshness.state, freshness.reason.is_some(), *was_active))
        });
        tables
    }

    /// The transactions that have been in the way for longest, then the oldest.
    pub fn ranked_locks(&self) -> Vec<(&Table, u64, &LockStatus)> {
        let mut locks =
            Vec::from_iter(self.status.locks().map(|(table, region, lock)| (table, region.0, lock)));
        locks.sort_by_key(|(.., lock)| (Reverse(lock.blocks_for), lock.start_ts));
        locks
    }
}
