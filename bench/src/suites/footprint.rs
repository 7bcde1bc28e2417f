//! What a server takes of the machine, as Linux reports it.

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
}

impl Footprint {
    pub fn of(server: &mut Server) -> Result<Self> {
        let id = server.process().id();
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
        Ok(Self {
            resident_bytes: bytes("VmRSS:")?,
            peak_resident_bytes: bytes("VmHWM:")?,
            open_files: std::fs::read_dir(path("fd"))?.count(),
            cpu_time: TICK * ticks,
        })
    }
}
