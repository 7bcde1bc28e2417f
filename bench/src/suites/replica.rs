//! Tideline as an engine to time: a `tideline serve` in a process of its own, seen from a Flight SQL client.

use std::time::{Duration, Instant};

use anyhow::Result;
use tideline_bench::answer::Answer;
use tideline_bench::server::Server;
use tideline_bench::session::Session;
use tokio::signal::unix::{SignalKind, signal};

use crate::attached::{Cluster, PATIENCE};
use crate::engine::{Engine, Query, Timed};
use crate::footprint::Footprint;
use crate::report::{Report, Unit};
use crate::setup;

pub const MIB: f64 = (1 << 20) as f64;

pub struct Replica {
    pub server: Server,
    pub session: Session,
}

impl Replica {
    pub const NAME: &str = "Tideline";

    /// Starts the replica with more arguments, and waits until it has every table.
    pub async fn start(cluster: &Cluster<'_>, args: &[&str]) -> Result<Self> {
        let mut server = cluster.serve(args).await?;
        server.ready(PATIENCE).await?;
        Ok(Self { session: server.session().await?, server })
    }

    /// Starts the replica with default settings on a row store that began to load at `start`, and reports how
    /// long that and the copy took.
    pub async fn attach(cluster: &Cluster<'_>, start: Instant, report: &mut Report) -> Result<Self> {
        report.figure(
            "Generating the rows and loading the row store",
            start.elapsed().as_secs_f64(),
            Unit::Seconds,
        );
        eprintln!("Copying to the replica");
        let start = Instant::now();
        let mut replica = Self::start(cluster, &[]).await?;
        let seconds = start.elapsed().as_secs_f64();
        let regions = replica.session.integer("SELECT sum(regions) FROM tideline.tables").await?;
        report.figure(&format!("Copying {regions} regions to the replica"), seconds, Unit::Seconds);
        Ok(replica)
    }

    /// Reports what the replica has taken of the machine so far.
    pub async fn report_footprint(&mut self, report: &mut Report) -> Result<()> {
        let files = self.session.integer("SELECT sum(disk_bytes) FROM tideline.tables").await?;
        report.figure("Tideline's tables on disk", files as f64 / MIB, Unit::Mebibytes);
        report.figure("Tideline's cache", self.cache_bytes().await? / MIB, Unit::Mebibytes);
        self.report_peak("Tideline's peak resident memory", report)
    }

    pub fn report_peak(&mut self, name: &str, report: &mut Report) -> Result<()> {
        report.figure(
            name,
            Footprint::of(&mut self.server)?.peak_resident_bytes as f64 / MIB,
            Unit::Mebibytes,
        );
        Ok(())
    }

    pub async fn cache_bytes(&self) -> Result<f64> {
        self.server.metric("tideline_memory_bytes{use=\"cache\"}").await
    }

    /// Leaves the replica to a profiler, until the time is up or a signal comes.
    pub async fn stay(
        mut self,
        cluster: &Cluster<'_>,
        suite: &str,
        queries: &[Query],
        seconds: u64,
    ) -> Result<()> {
        let directory = setup::directory()?.join(suite);
        std::fs::create_dir_all(&directory)?;
        for query in queries {
            std::fs::write(directory.join(format!("{}.sql", query.name)), &query.sql)?;
        }
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        println!("PD: {}", cluster.writer.pd_addr().await?);
        println!("Flight SQL for writes: {}", cluster.writer.flight_addr().await?);
        println!("Flight SQL: {}", self.server.flight_addr().await?);
        println!("HTTP: {}", self.server.http_url().await?);
        println!("The replica's process: {}", self.server.process().id());
        println!("Queries: {}", directory.display());
        tokio::select! {
            () = tokio::time::sleep(Duration::from_secs(seconds)) => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(())
    }
}

impl Engine for Replica {
    async fn query(&mut self, sql: &str) -> Result<Timed> {
        let start = Instant::now();
        let batches = self.session.batches(sql).await?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(Timed { answer: Answer::from_batches(&batches)?, seconds })
    }
}
