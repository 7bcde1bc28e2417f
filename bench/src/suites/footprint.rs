//! What a server takes of the machine, as Linux reports it.

use std::fs::DirEntry;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tideline_bench::server::Server;

/// Of `/proc/PID/stat`, after the name. The user's and the system's time come next.
const FIELDS_BEFORE_CPU_TIME: usize = 11;
const TICK: Duration = Duration::from_millis(10);

pub struct Footprint {
    pub resident_bytes: u64,
    pub peak_resident_bytes: u64,
    pub open_files: usize,
    pub cpu_time: Duration,
    /// What it has sent to the disk.
    written_bytes: u64,
}

impl Footprint {
    pub fn of(server: &mut Server) -> Result<Self> {
        Self::of_process(server.process().id())
    }

    fn of_process(id: u32) -> Result<Self> {
        let path = |name: &str| format!("/proc/{id}/{name}");
        let status = std::fs::read_to_string(path("status"))?;
        let bytes = |label: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
            anyhow::Ok(
                line.with_context(|| format!("the process has no {label}"))?.trim().parse::<u64>()? << 10,
            )
        };
        let stat = std::fs::read_to_string(path("stat"))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: u32 =
            after_name.skip(FIELDS_BEFORE_CPU_TIME).take(2).map(str::parse::<u32>).sum::<Result<_, _>>()?;
        let io = std::fs::read_to_string(path("io"))?;
        let written = io.lines().find_map(|line| line.strip_prefix("write_bytes: "));
        Ok(Self {
            written_bytes: written.context("the process has no write_bytes")?.parse()?,
            resident_bytes: bytes("VmRSS:")?,
            peak_resident_bytes: bytes("VmHWM:")?,
            open_files: std::fs::read_dir(path("fd"))?.count(),
            cpu_time: TICK * ticks,
        })
    }
}

/// The size of the files under a directory. One that goes meanwhile counts as empty.
fn disk_bytes(dir: &Path) -> u64 {
    let size = |entry: DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => disk_bytes(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

/// What a process took of the machine for one job.
pub struct Cost {
    pub cpu_time: Duration,
    pub written_bytes: u64,
    /// Since the process began.
    pub peak_resident_bytes: u64,
    /// Of its directory, at the end.
    pub disk_bytes: u64,
}

impl Cost {
    pub async fn of<T>(
        process_id: u32,
        dir: &Path,
        job: impl Future<Output = Result<T>>,
    ) -> Result<(Self, T)> {
        let before = Footprint::of_process(process_id)?;
        let (done, after) = (job.await?, Footprint::of_process(process_id)?);
        let cost = Self {
            cpu_time: after.cpu_time - before.cpu_time,
            written_bytes: after.written_bytes - before.written_bytes,
            peak_resident_bytes: after.peak_resident_bytes,
            disk_bytes: disk_bytes(dir),
        };
        Ok((cost, done))
    }
}
