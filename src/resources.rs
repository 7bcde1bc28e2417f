//! How a server shares out the machine.

use std::num::NonZero;
use std::path::Path;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tideline_query::Options;

/// Below this, one snapshot and one query would not fit.
const MIN_MEMORY: ByteSize = ByteSize::mib(64);
/// The folder of the data directory for what queries cannot keep in memory.
const SPILL_DIR: &str = "spill";
/// They may fill one part in this many of the room that the disk has at start.
const SPILL_SHARE: u64 = 4;

#[derive(clap::Args)]
pub struct Resources {
    /// Memory for caches, deltas, open transactions, snapshots and queries, such as 8GiB [default: half of the machine's or cgroup's]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    memory_limit: Option<ByteSize>,
}

impl Resources {
    /// For everything but queries.
    pub fn storage_bytes(&self) -> usize {
        self.memory_bytes() / 2
    }

    /// What queries may use. `dir` must be this process's alone, since what a crash left there is deleted.
    pub fn for_queries(&self, dir: &Path, disk_limit: Option<ByteSize>) -> Result<Options> {
        let spill = dir.join(SPILL_DIR);
        let room = std::fs::create_dir_all(&spill)
            .and_then(|()| std::fs::remove_dir_all(&spill))
            .and_then(|()| fs4::available_space(dir))
            .with_context(|| format!("cannot clear {}", spill.display()))?;
        Ok(Options {
            memory_limit: self.memory_bytes() / 2,
            spill: Some((spill, disk_limit.map_or(room, |limit| room.min(limit.0)) / SPILL_SHARE)),
            threads: self.threads(),
            ..Options::default()
        })
    }

    pub fn threads(&self) -> usize {
        std::thread::available_parallelism().map_or(1, NonZero::get)
    }

    fn memory_bytes(&self) -> usize {
        let half_of_all = || {
            let system = System::new_with_specifics(
                RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
            );
            system.cgroup_limits().map_or(system.total_memory(), |cgroup| cgroup.total_memory) / 2
        };
        usize::try_from(self.memory_limit.map_or_else(half_of_all, |limit| limit.0)).unwrap_or(usize::MAX)
    }
}

fn parse_memory(text: &str) -> Result<ByteSize, String> {
    let size: ByteSize = text.parse()?;
    if size < MIN_MEMORY { Err(format!("it must be at least {MIN_MEMORY}")) } else { Ok(size) }
}
