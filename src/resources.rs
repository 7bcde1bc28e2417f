//! How a server shares out the machine.

use std::num::NonZero;

use bytesize::ByteSize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Below this, one snapshot and one query would not fit.
const MIN_MEMORY: ByteSize = ByteSize::mib(64);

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

    /// For the sorts, joins and aggregates of all running queries.
    pub fn query_bytes(&self) -> usize {
        self.memory_bytes() / 2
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
