//! A file that is written once, read only through checksums, and deleted when nothing needs it.
//!
//! Whatever refers to a file holds an `Arc` of it. When the last goes, so does the file, unless a
//! manifest that is or may be committed names it.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{FileWriter, Files};
use crate::{Error, Result};

/// The version of every file and manifest entry that this build writes, and the only one it reads.
pub(crate) const FORMAT: u32 = 1;

/// Numbers runs and mark files. No two in a store's directory have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct FileId(pub u64);

impl FileId {
    pub fn name(self, extension: &str) -> String {
        format!("{:012}.{extension}", self.0)
    }
}

/// Some bytes of a file, and their CRC-32.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    /// Where they start.
    pub offset: u64,
    /// How many there are.
    pub len: u64,
    /// Their CRC-32.
    pub checksum: u32,
}

impl Extent {
    /// Where they end.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.len)
    }
}

/// The files of one owner.
pub struct Directory {
    files: Arc<dyn Files>,
    damaged_files: AtomicUsize,
}

impl Directory {
    /// Takes over `files`.
    pub fn new(files: Arc<dyn Files>) -> Arc<Directory> {
        Arc::new(Directory { files, damaged_files: AtomicUsize::new(0) })
    }

    /// Deletes what a crash left behind: every file that the committed manifest does not name.
    pub fn sweep(&self, is_named: impl Fn(&String) -> bool) -> Result<()> {
        let names = self.files.list().map_err(|error| Error::io(".", error))?;
        let mut strays = names.iter().filter(|name| !is_named(name));
        strays.try_for_each(|name| self.files.remove(name).map_err(|error| Error::io(name, error)))
    }

    /// Whether a file that is still needed has been found damaged.
    pub(crate) fn has_damage(&self) -> bool {
        self.damaged_files.load(Relaxed) > 0
    }
}

/// A complete file.
pub struct OwnedFile {
    directory: Arc<Directory>,
    /// Its name in the directory.
    pub name: String,
    in_manifest: AtomicBool,
    damaged: AtomicBool,
}

impl OwnedFile {
    /// Refers to a file, and reads nothing.
    pub fn new(directory: &Arc<Directory>, name: String, in_manifest: bool) -> Arc<OwnedFile> {
        Arc::new(OwnedFile {
            directory: directory.clone(),
            name,
            in_manifest: in_manifest.into(),
            damaged: false.into(),
        })
    }

    /// Says whether a manifest that is or may be committed names it.
    pub fn set_in_manifest(&self, in_manifest: bool) {
        self.in_manifest.store(in_manifest, Relaxed);
    }

    /// Bytes that have passed their checksum.
    pub fn read(&self, extent: Extent) -> Result<Bytes> {
        let bytes = self.directory.files.read_at(&self.name, extent.offset, extent.len as usize).map_err(
            |error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::UnexpectedEof => self.damage(error),
                _ => Error::io(&self.name, error),
            },
        )?;
        if crc32fast::hash(&bytes) != extent.checksum {
            return Err(self.damage(format!("wrong checksum for {} bytes at {}", extent.len, extent.offset)));
        }
        Ok(bytes)
    }

    pub(crate) fn check_format(&self, format: u32) -> Result<()> {
        if format == FORMAT {
            Ok(())
        } else {
            Err(self.damage(format!("its format is {format}, not {FORMAT}")))
        }
    }

    /// Notes that the file is damaged, and returns the error that says so.
    pub fn damage(&self, reason: impl ToString) -> Error {
        if !self.damaged.swap(true, Relaxed) {
            self.directory.damaged_files.fetch_add(1, Relaxed);
        }
        Error::Damaged { file: self.name.clone(), reason: reason.to_string() }
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.damaged.load(Relaxed)
    }
}

impl Drop for OwnedFile {
    fn drop(&mut self) {
        self.directory.damaged_files.fetch_sub(self.is_damaged().into(), Relaxed);
        if !*self.in_manifest.get_mut()
            && let Err(error) = self.directory.files.remove(&self.name)
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!(file = self.name, %error, "an obsolete file stays until the next start");
        }
    }
}

/// A file that is being written. Dropping it deletes the file.
pub struct NewFile {
    writer: Box<dyn FileWriter>,
    file: Arc<OwnedFile>,
    len: u64,
}

impl NewFile {
    /// Starts a file.
    pub fn create(directory: &Arc<Directory>, name: String) -> Result<NewFile> {
        let file = OwnedFile::new(directory, name, false);
        let writer = directory.files.create(&file.name).map_err(|error| Error::io(&file.name, error))?;
        Ok(NewFile { writer, file, len: 0 })
    }

    /// Returns the offset at which the bytes went.
    pub fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        self.attempt(|writer| writer.append(bytes))?;
        self.len += bytes.len() as u64;
        Ok(self.len - bytes.len() as u64)
    }

    /// Appends bytes that will be read together.
    pub fn append_extent(&mut self, bytes: &[u8]) -> Result<Extent> {
        Ok(Extent { offset: self.append(bytes)?, len: bytes.len() as u64, checksum: crc32fast::hash(bytes) })
    }

    /// Appends the last bytes, through whose extent the file will be opened, and syncs.
    pub fn finish(mut self, bytes: &[u8]) -> Result<(Arc<OwnedFile>, Extent)> {
        let extent = self.append_extent(bytes)?;
        self.attempt(|writer| writer.sync())?;
        Ok((self.file, extent))
    }

    fn attempt(&mut self, operation: impl FnOnce(&mut dyn FileWriter) -> io::Result<()>) -> Result<()> {
        operation(self.writer.as_mut()).map_err(|error| Error::io(&self.file.name, error))
    }
}
