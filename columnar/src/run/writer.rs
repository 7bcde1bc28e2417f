//! Streams sorted versions into run files, holding about one pack in memory.

use std::sync::Arc;

use super::Run;
use super::index::{Index, PackData, PackInfo};
use super::parquet::ParquetWriter;
use crate::context::Context;
use crate::files::owned::FileId;
use crate::key::OwnedKey;
use crate::versions::Types;
use crate::{Error, Result, TableId, Versions};

/// A segment of wide rows is split at about this size, uncompressed.
pub(crate) const SEGMENT_BYTES: usize = 512 << 20;

/// The size at which a writer moves on to a new run, at the next change of handle.
#[derive(Clone, Copy)]
pub(crate) struct RunLimit {
    pub rows: usize,
    pub bytes: usize,
}

struct OpenRun {
    id: FileId,
    writer: ParquetWriter,
    packs: Vec<PackInfo>,
    rows: usize,
    bytes: usize,
}

pub(crate) struct RunWriter {
    context: Arc<Context>,
    limit: RunLimit,
    types: Types,
    buffer: Vec<Versions>,
    buffered_rows: usize,
    buffered_bytes: usize,
    last_written: Option<OwnedKey>,
    open: Option<OpenRun>,
    runs: Vec<Arc<Run>>,
}

impl RunWriter {
    /// A column that is not in `types` starts a new run when it first appears.
    pub fn new(context: &Arc<Context>, types: Types, limit: RunLimit) -> RunWriter {
        RunWriter {
            context: context.clone(),
            limit,
            types,
            buffer: Vec::new(),
            buffered_rows: 0,
            buffered_bytes: 0,
            last_written: None,
            open: None,
            runs: Vec::new(),
        }
    }

    pub fn push(&mut self, versions: Versions) -> Result<()> {
        self.types.extend(versions.types())?;
        self.hold(versions);
        if self.buffered_rows > self.context.config.pack_rows
            || self.buffered_bytes > self.context.config.pack_bytes
        {
            let mut packs = self.cut_buffer()?;
            let unfinished = packs.pop();
            packs.into_iter().try_for_each(|pack| self.write(pack))?;
            unfinished.into_iter().for_each(|pack| self.hold(pack));
        }
        Ok(())
    }

    /// The runs, in order, synced.
    pub fn finish(mut self) -> Result<Vec<Arc<Run>>> {
        self.cut_buffer()?.into_iter().try_for_each(|pack| self.write(pack))?;
        self.close_run()?;
        Ok(self.runs)
    }

    fn hold(&mut self, versions: Versions) {
        if !versions.is_empty() {
            self.buffered_rows += versions.len();
            self.buffered_bytes += versions.data_bytes();
            self.buffer.push(versions);
        }
    }

    fn cut_buffer(&mut self) -> Result<Vec<Versions>> {
        (self.buffered_rows, self.buffered_bytes) = (0, 0);
        match &std::mem::take(&mut self.buffer)[..] {
            [] => Ok(Vec::new()),
            batches => Ok(PackData::cut(&Versions::concat(batches)?, &self.context.config)),
        }
    }

    fn write(&mut self, versions: Versions) -> Result<()> {
        if let (Some(open), Some(last)) = (&self.open, &self.last_written) {
            let full = open.rows >= self.limit.rows || open.bytes >= self.limit.bytes;
            if (full && last.handle != versions.handles.value(0))
                || open.writer.types.0.len() < self.types.0.len()
            {
                self.close_run()?;
            }
        }
        let open = match &mut self.open {
            Some(open) => open,
            none => {
                let id = self.context.new_id();
                let writer = ParquetWriter::create(&self.context, id, self.types.clone())?;
                none.insert(OpenRun { id, writer, packs: Vec::new(), rows: 0, bytes: 0 })
            }
        };
        let pack = PackData::new(versions, self.last_written.as_ref());
        open.writer.push(&pack)?;
        let info = pack.describe(&self.types);
        (open.rows, open.bytes) = (open.rows + info.rows, open.bytes + info.bytes);
        self.last_written = Some(info.last.clone());
        open.packs.push(info);
        Ok(())
    }

    fn close_run(&mut self) -> Result<()> {
        if let Some(OpenRun { id, writer, packs, .. }) = self.open.take() {
            let index = Index::new(writer.types.clone(), packs.clone());
            self.runs.push(Run::in_file(
                &self.context,
                index.summary(id),
                writer.finish(packs)?,
                Some(index),
            ));
        }
        Ok(())
    }
}

/// Writes the contents of a key range to files, for [`Store::replace`](crate::Store::replace).
/// Dropping it deletes them.
pub struct Stager {
    table: TableId,
    last_pushed: Option<OwnedKey>,
    /// After any error, that error: some versions may have been lost.
    writer: Result<RunWriter>,
}

/// Synced files that are not yet part of their table. Dropping it deletes them.
pub struct Staged {
    pub(crate) table: TableId,
    pub(crate) runs: Vec<Arc<Run>>,
}

impl Stager {
    pub(crate) fn new(context: &Arc<Context>, table: TableId) -> Stager {
        let limit = RunLimit { rows: context.config.segment_rows, bytes: SEGMENT_BYTES };
        Stager { table, last_pushed: None, writer: Ok(RunWriter::new(context, Types::default(), limit)) }
    }

    /// Adds versions, sorted by handle and then newest first, within and across pushes, without
    /// repeats. After an error every later call fails too.
    pub fn push(&mut self, versions: Versions) -> Result<()> {
        let pushed = self.check_and_write(versions);
        pushed.inspect_err(|error| self.writer = Err(error.clone()))
    }

    fn check_and_write(&mut self, versions: Versions) -> Result<()> {
        let writer = self.writer.as_mut().map_err(|error| error.clone())?;
        versions.check()?;
        let keys = self
            .last_pushed
            .iter()
            .map(OwnedKey::key)
            .chain((0..versions.len()).map(|row| versions.key(row)));
        if !keys.is_sorted_by(|earlier, later| earlier < later) {
            return Err(Error::Invalid("staged versions must be sorted by handle, then newest first".into()));
        }
        if !versions.is_empty() {
            self.last_pushed = Some(versions.last_key());
        }
        writer.push(versions)
    }

    /// Writes what is left, and syncs.
    pub fn finish(self) -> Result<Staged> {
        Ok(Staged { table: self.table, runs: self.writer?.finish()? })
    }
}
