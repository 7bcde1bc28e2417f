//! Cuts: making the store durable as of one moment.
//!
//! ```text
//! freeze() ── write() ── the caller commits the changes with its own state ── committed()
//! ```
//!
//! A crash before the caller's commit leaves the old manifest, and one after it the new. Until
//! `committed` the files of both are kept. A cut that is dropped loses nothing: the next one covers
//! its changes too, whether or not they were committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::context::Context;
use crate::manifest::TableManifest;
use crate::table::Moment;
use crate::{Result, TableId};

/// A key of the manifest, with its new value or `None` to delete it.
pub type ManifestChange = (Vec<u8>, Option<Vec<u8>>);

/// What has changed since the last committed cut.
#[derive(Default)]
pub(crate) struct Changes {
    /// The cuts begun so far.
    pub epoch: u64,
    /// The epoch in which each table last changed.
    pub tables: BTreeMap<TableId, u64>,
    /// The memory of all versions ever applied, and of those that are durable.
    pub applied_bytes: u64,
    pub flushed_bytes: u64,
}

/// How far the store is durable.
#[derive(Default)]
pub(crate) struct Durability {
    /// Held only for an instant, since writers take it.
    pub changes: Mutex<Changes>,
    pub manifests: Mutex<BTreeMap<TableId, TableManifest>>,
}

/// Everything applied, replaced or compacted before [`Store::freeze`](crate::Store::freeze).
/// There may be one at a time.
pub struct Cut {
    pub(crate) context: Arc<Context>,
    pub(crate) durability: Arc<Durability>,
    pub(crate) tables: Vec<(TableId, Moment)>,
    pub(crate) epoch: u64,
    pub(crate) applied_bytes: u64,
    pub(crate) written: Option<Vec<(TableId, TableManifest)>>,
}

impl Cut {
    /// Writes and syncs delta and mark files, and returns the changes to commit to the manifest,
    /// all or none. After an error it may be called again.
    pub fn write(&mut self) -> Result<Vec<ManifestChange>> {
        let mut written = Vec::new();
        for (table, moment) in &self.tables {
            let mut manifest = TableManifest::default();
            for segment in moment.segments()?.iter().filter(|segment| !segment.layers.is_empty()) {
                // One unreadable file must not keep every table from becoming durable.
                if segment.layers.iter().any(|layer| layer.mark_file.get().is_none())
                    && let Err(error) = segment.settle()
                {
                    tracing::warn!(table = table.0, %error, "marks are left for the next scan to look up");
                }
                manifest.persist(*table, segment, &self.context)?;
            }
            written.push((*table, manifest));
        }
        let mut manifests = self.durability.manifests.lock();
        let written = self.written.insert(written).iter();
        Ok(written.flat_map(|(table, next)| manifests.entry(*table).or_default().propose(next)).collect())
    }

    /// Notes that the changes from [`Cut::write`] are durable. Obsolete files go once no view needs them.
    pub fn committed(self) {
        let Some(written) = self.written else { return };
        let mut manifests = self.durability.manifests.lock();
        for (table, next) in written {
            manifests.entry(table).or_default().advance(next);
        }
        let mut changes = self.durability.changes.lock();
        changes.tables.retain(|_, epoch| *epoch > self.epoch);
        changes.flushed_bytes = self.applied_bytes;
    }
}
