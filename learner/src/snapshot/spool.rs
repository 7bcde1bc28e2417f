//! Cuts a snapshot's stream, whose chunks ignore file boundaries, back into checked files.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use super::Offer;
use crate::Rejected;

/// The files of one snapshot, as far as they have come. They have no names, so none outlives it.
pub struct Spool {
    pub(super) offer: Offer,
    dir: PathBuf,
    /// Each with its column family. Empty files are left out.
    complete: Vec<(String, File)>,
    /// The position in the offer of the file that comes next, and what there is of it.
    position: usize,
    partial: Option<(File, u64, crc32fast::Hasher)>,
}

impl Spool {
    /// Starts a spool in `dir`.
    pub fn new(offer: Offer, dir: &Path) -> Self {
        Self { offer, dir: dir.to_owned(), complete: Vec::new(), position: 0, partial: None }
    }

    /// Takes the next chunk.
    pub fn write(&mut self, mut chunk: &[u8]) -> Result<(), Rejected> {
        let id = self.offer.region_id();
        let failed = |error| Rejected::new(id, format!("cannot spool the snapshot: {error}"));
        while !chunk.is_empty() {
            self.skip_empty_files();
            let listed = self.offer.files.get(self.position);
            let listed = listed.ok_or_else(|| Rejected::new(id, "the snapshot is longer than its files"))?;
            let (mut file, written, mut hasher) = match self.partial.take() {
                Some(partial) => partial,
                None => (tempfile::tempfile_in(&self.dir).map_err(failed)?, 0, crc32fast::Hasher::new()),
            };
            let piece;
            (piece, chunk) = chunk.split_at((listed.size - written).min(chunk.len() as u64) as usize);
            file.write_all(piece).map_err(failed)?;
            hasher.update(piece);
            let written = written + piece.len() as u64;
            if written < listed.size {
                self.partial = Some((file, written, hasher));
            } else if hasher.finalize() == listed.checksum {
                file.rewind().map_err(failed)?;
                self.complete.push((listed.cf.clone(), file));
                self.position += 1;
            } else {
                return Err(Rejected::new(
                    id,
                    format!("the snapshot's {} file fails its checksum", listed.cf),
                ));
            }
        }
        Ok(())
    }

    fn skip_empty_files(&mut self) {
        self.position += self.offer.files[self.position..].iter().take_while(|file| file.size == 0).count();
    }

    /// The files of one column family, in order, once all files have come.
    pub(super) fn take(&mut self, family: &str) -> Result<Vec<File>, Rejected> {
        self.skip_empty_files();
        if self.position < self.offer.files.len() {
            return Err(Rejected::new(self.offer.region_id(), "the snapshot ends before its files do"));
        }
        Ok(self.complete.extract_if(.., |(cf, _)| cf == family).map(|(_, file)| file).collect())
    }
}
