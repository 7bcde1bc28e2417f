//! How much of its memory and disk a replica uses, and the watch that it keeps on the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::tasks::Tasks;
use super::{Replica, Shared};
use crate::disk::{DiskUsage, Gauge, Space};
use crate::machine::{CopyLimit, TransactionBytes};
use crate::{Error, Result};

const POLL: Duration = Duration::from_secs(1);
/// The directory is measured for one part in this many of the time at most.
const MEASURING_SHARE: u32 = 500;

/// How much disk a replica may take.
#[derive(Clone, Copy, Debug)]
pub struct DiskLimits {
    /// The data directory counts as full near this size, even if its file system is not.
    pub capacity_bytes: Option<u64>,
    /// A learner that takes no entries holds up merges and imports. After this long, it withdraws its rules.
    pub withdraw_after: Duration,
}

impl Default for DiskLimits {
    fn default() -> Self {
        Self { capacity_bytes: None, withdraw_after: Duration::from_secs(10 * 60) }
    }
}

/// What a replica holds now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Hot columns, and what is known about files.
    pub cache_bytes: usize,
    /// Versions that no checkpoint holds yet.
    pub delta_bytes: usize,
    /// Locks and prewritten values.
    pub transactions: TransactionBytes,
    /// The disk, as of the last second.
    pub disk: DiskUsage,
    /// What holds the copy back.
    pub copy_limit: CopyLimit,
}

impl Replica {
    /// What it holds now. It answers even while the disk does not.
    pub async fn usage(&self) -> Usage {
        let Some(Shared { columns, mailbox, disk, .. }) = self.shared.as_deref() else {
            return Usage::default();
        };
        let transactions = mailbox.ask(|machine| machine.transaction_bytes()).await.unwrap_or_default();
        Usage {
            cache_bytes: columns.cached_bytes() + columns.statistics_bytes(),
            delta_bytes: columns.unflushed_bytes(),
            transactions,
            disk: *disk.borrow(),
            copy_limit: self.limit_copy(|_| ()),
        }
    }
}

/// Starts to watch the disk. The receiver sees every reading, and is woken when the condition changes.
pub(super) fn watch_disk(
    space: Arc<Space>,
    limits: DiskLimits,
    tasks: &Tasks,
) -> Result<watch::Receiver<DiskUsage>> {
    let mut gauge = Gauge::new(limits.withdraw_after);
    let (mut used_bytes, mut measure_at) = ((0, 0), Instant::now());
    let closed = space.clone();
    tasks.on_stop(move || closed.close());
    let mut read = move || {
        let began = Instant::now();
        if began >= measure_at {
            used_bytes = space.used_bytes();
            measure_at = began + began.elapsed() * MEASURING_SHARE;
        }
        let reading = space.read(used_bytes, limits.capacity_bytes)?;
        Ok::<_, Error>(DiskUsage { condition: gauge.judge(reading, began), ..reading })
    };
    let (sender, receiver) = watch::channel(DiskUsage::default());
    let publish = move |usage: DiskUsage| {
        sender.send_if_modified(|last| {
            let has_changed = std::mem::replace(last, usage).condition != usage.condition;
            match usage.condition.complaint().filter(|_| has_changed) {
                Some(complaint) => {
                    tracing::warn!("{complaint}; {} MiB are free", usage.available_bytes >> 20)
                }
                None if has_changed => tracing::info!("the disk has recovered, and replication goes on"),
                None => {}
            }
            has_changed
        })
    };
    publish(read()?);
    tasks.spawn("the disk watch", async move {
        loop {
            tokio::time::sleep(POLL).await;
            let reading = tokio::task::spawn_blocking(move || (read(), read)).await;
            let usage;
            (usage, read) = reading.map_err(|_| Error::Crashed("the disk watch"))?;
            publish(usage?);
        }
    });
    Ok(receiver)
}

/// Tells the machine when to stop taking data, and when to go on.
pub(super) async fn keep_pausing(shared: Arc<Shared>) -> Result<()> {
    let mut disk = shared.disk.clone();
    loop {
        let is_full = disk.borrow_and_update().condition.is_full();
        shared.mailbox.post(move |machine| machine.set_disk_full(is_full));
        if disk.changed().await.is_err() {
            return Ok(());
        }
    }
}
