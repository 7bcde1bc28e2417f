//! The manifest: one entry for each segment that holds data, kept by the caller.
//!
//! The key is the table id, big-endian, and the segment's first handle. The value is JSON that names
//! the segment's files and holds the checksums through which they are opened.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::files::owned::{Extent, FORMAT, FileId, OwnedFile};
use crate::marks::{self, MarkFile};
use crate::run::Run;
use crate::run::index::Summary;
use crate::run::parquet::{self, RunFile};
use crate::segment::{Layer, Segment};
use crate::{Error, HandleRange, ManifestChange, Result, TableId};

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct SegmentEntry {
    format: u32,
    end: Option<Vec<u8>>,
    marked_rows: usize,
    layers: Vec<LayerEntry>,
}

#[derive(Serialize, Deserialize)]
struct LayerEntry {
    run: Summary,
    footer: Extent,
    marks: MarksEntry,
}

#[derive(Serialize, Deserialize)]
enum MarksEntry {
    /// They are still to be looked up.
    Pending,
    None,
    File(FileId, Extent),
}

/// One table's part of a manifest.
#[derive(Clone, Default)]
pub(crate) struct TableManifest {
    /// A value is `None` if a cut that may or may not have been committed changed it.
    entries: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    pub files: BTreeMap<String, Arc<OwnedFile>>,
}

impl TableManifest {
    /// Adds a segment, writing whichever of its files are not written yet.
    pub fn persist(&mut self, table: TableId, segment: &Segment, context: &Context) -> Result<()> {
        let mut layers = Vec::new();
        for layer in &segment.layers {
            let run_file = layer.run.persist()?;
            layer.persist_marks(context)?;
            self.name(&run_file.file);
            let marks = match layer.mark_file.get() {
                None => MarksEntry::Pending,
                Some(None) => MarksEntry::None,
                Some(Some(MarkFile { id, file, extent })) => {
                    self.name(file);
                    MarksEntry::File(*id, *extent)
                }
            };
            layers.push(LayerEntry { run: layer.run.summary.clone(), footer: run_file.footer, marks });
        }
        let entry = SegmentEntry {
            format: FORMAT,
            end: segment.range.end.clone(),
            marked_rows: segment.marked_rows(),
            layers,
        };
        let key = [&table.0.to_be_bytes(), &segment.range.start[..]].concat();
        self.entries.insert(key, Some(serde_json::to_vec(&entry)?));
        Ok(())
    }

    fn name(&mut self, file: &Arc<OwnedFile>) {
        self.files.insert(file.name.clone(), file.clone());
    }

    /// The changes that lead to `next`. From now on either may be the one that is committed, so the
    /// files of both are kept, and a later call repeats the keys that changed.
    pub fn propose(&mut self, next: &TableManifest) -> Vec<ManifestChange> {
        let gone =
            self.entries.keys().filter(|key| !next.entries.contains_key(*key)).map(|key| (key.clone(), None));
        let new = next.entries.iter().filter(|(key, value)| self.entries.get(*key) != Some(value));
        let changes = Vec::from_iter(gone.chain(new.map(|(key, value)| (key.clone(), value.clone()))));
        self.entries.extend(changes.iter().map(|(key, _)| (key.clone(), None)));
        for file in next.files.values() {
            file.set_in_manifest(true);
            self.name(file);
        }
        changes
    }

    /// Notes that `next` is committed, which releases the files that it does not name.
    pub fn advance(&mut self, next: TableManifest) {
        let obsolete = self.files.values().filter(|file| !next.files.contains_key(&file.name));
        obsolete.for_each(|file| file.set_in_manifest(false));
        *self = next;
    }
}

/// A table as a manifest describes it.
#[derive(Default)]
pub(crate) struct StoredTable {
    pub manifest: TableManifest,
    pub segments: Vec<Arc<Segment>>,
    /// Segments that were cut apart share runs and mark files.
    runs: HashMap<FileId, Arc<Run>>,
}

/// Rebuilds the tables of a manifest, reading no file.
pub(crate) fn load(
    context: &Arc<Context>,
    entries: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>,
) -> Result<BTreeMap<TableId, StoredTable>> {
    let mut tables = BTreeMap::<TableId, StoredTable>::new();
    for (key, value) in BTreeMap::from_iter(entries) {
        let fault = |reason: String| Error::Manifest(format!("entry {}: {reason}", key.escape_ascii()));
        let (id, start) = key.split_first_chunk().ok_or_else(|| fault("the key is too short".into()))?;
        let Versioned { format } =
            serde_json::from_slice(&value).map_err(|error| fault(error.to_string()))?;
        if format != FORMAT {
            return Err(fault(format!("its format is {format}, and this build reads format {FORMAT}")));
        }
        let entry: SegmentEntry = serde_json::from_slice(&value).map_err(|error| fault(error.to_string()))?;
        let range = HandleRange { start: start.to_vec(), end: entry.end };
        let table = tables.entry(TableId(i64::from_be_bytes(*id))).or_default();
        if range.is_empty() || table.segments.last().is_some_and(|last| last.range.ends_after(start)) {
            return Err(fault("its range is empty or overlaps the one before".into()));
        }
        let layers = entry.layers.into_iter().map(|layer| table.layer(context, layer)).collect();
        table.segments.push(Segment::new(range, layers, entry.marked_rows));
        table.manifest.entries.insert(key, Some(value));
    }
    Ok(tables)
}

impl StoredTable {
    fn layer(&mut self, context: &Arc<Context>, LayerEntry { run, footer, marks }: LayerEntry) -> Arc<Layer> {
        let mut open = |id: FileId, extension| {
            context.reserve(id);
            let file = self.manifest.files.entry(id.name(extension));
            file.or_insert_with_key(|name| OwnedFile::new(&context.files, name.clone(), true)).clone()
        };
        let file = RunFile::new(open(run.id, parquet::EXTENSION), footer);
        let layer = Layer::new(
            self.runs.entry(run.id).or_insert_with(|| Run::in_file(context, run, file, None)).clone(),
        );
        let mark_file = match marks {
            MarksEntry::Pending => return layer,
            MarksEntry::None => None,
            MarksEntry::File(id, extent) => Some(MarkFile { id, file: open(id, marks::EXTENSION), extent }),
        };
        layer.mark_file.get_or_init(|| mark_file);
        layer
    }
}
