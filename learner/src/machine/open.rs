//! The open transactions of all regions, in a checkpoint.
//!
//! One file holds what was in memory, and says which entries of the spilled files are still open. If it or
//! one of those is damaged, only the regions that needed it are lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use prost::Message;
use serde::{Deserialize, Serialize};
use tideline_columnar::{Extent, OwnedFile, Result};

use super::spill::{NamedFiles, Restorer, Spills, read_message};
use super::transactions::{Saved, Transactions};
use super::{RegionState, Scope, Source};

const FORMAT: u32 = 1;

/// Names the file, and the regions that cannot go on without it.
#[derive(Serialize, Deserialize)]
pub(super) struct OpenRecord {
    name: String,
    extent: Extent,
    regions: BTreeSet<u64>,
}

#[derive(Message)]
struct Contents {
    #[prost(uint32, tag = 1)]
    format: u32,
    #[prost(btree_map = "uint64, message", tag = 2)]
    regions: BTreeMap<u64, Saved>,
}

/// The transactions of a cut, on their way to the disk.
pub(super) struct OpenTransactions {
    spills: Arc<Spills>,
    contents: Contents,
    files: NamedFiles,
    /// An attempt that failed later may have committed it, so a complete file is never written again.
    written: Option<OpenRecord>,
}

impl OpenTransactions {
    pub(super) fn of<'a>(states: impl Iterator<Item = &'a RegionState>, spills: &Arc<Spills>) -> Self {
        let mut files = NamedFiles::new();
        let open = states.filter(|state| !state.transactions.is_empty());
        let regions = open.map(|state| (state.region.id, state.transactions.save(&mut files))).collect();
        Self { spills: spills.clone(), contents: Contents { format: FORMAT, regions }, files, written: None }
    }

    /// Returns the record to commit, if any are open. From now on a restart may need its files.
    pub(super) fn write(&mut self) -> Result<Option<&OpenRecord>> {
        if !self.contents.regions.is_empty() {
            let (file, extent) = self.spills.create("open")?.finish(&self.contents.encode_to_vec())?;
            let regions = std::mem::take(&mut self.contents.regions).into_keys().collect();
            self.written = Some(OpenRecord { name: file.name.clone(), extent, regions });
            self.files.insert(file.name.clone(), file);
        }
        self.files.values().for_each(|file| file.set_in_manifest(true));
        Ok(self.written.as_ref())
    }

    /// Takes the place of the checkpoint before, whose other files go once no region needs them.
    pub(super) fn committed(self, named: &mut NamedFiles) {
        let obsolete = named.values().filter(|file| !self.files.contains_key(&file.name));
        obsolete.for_each(|file| file.set_in_manifest(false));
        *named = self.files;
    }
}

/// Gives each region its transactions, or a fault. Returns the files that are named, and deletes the others.
pub(super) fn restore(
    record: Option<OpenRecord>,
    spills: &Arc<Spills>,
    states: &mut [RegionState],
) -> Result<NamedFiles> {
    let mut files = NamedFiles::new();
    if let Some(OpenRecord { name, extent, regions }) = record {
        let file = OwnedFile::new(&spills.directory, name.clone(), true);
        let mut contents =
            read_message(&file, extent).and_then(|Contents { format, regions }| match format {
                FORMAT => Ok(regions),
                other => Err(file.damage(format!("its format is {other}, not {FORMAT}"))),
            });
        files.insert(name, file);
        let mut restorer = Restorer { spills, files: &mut files, opened: BTreeMap::new() };
        for state in states.iter_mut().filter(|state| regions.contains(&state.region.id)) {
            let saved = contents.as_mut().map(|saved| saved.remove(&state.region.id).unwrap_or_default());
            match saved
                .map_err(|error| error.clone())
                .and_then(|saved| Transactions::restore(saved, &mut restorer))
            {
                Ok(transactions) => state.transactions = transactions,
                Err(error) => {
                    state.fault(Scope::Log, Source::Disk, format!("of its open transactions, {error}"))
                }
            }
        }
    }
    spills.directory.sweep(|name| files.contains_key(name))?;
    Ok(files)
}
