//! A file of the store: read only through checksums, and deleted when nothing needs it.
//!
//! Whatever refers to a file holds an `Arc` of it. When the last goes, so does the file, unless a
//! manifest that is or may be committed names it.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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
pub(crate) struct Extent {
    pub offset: u64,
    pub len: u64,
    pub checksum: u32,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.len)
    }
}

pub(crate) struct OwnedFile {
    files: Arc<dyn Files>,
    pub name: String,
    in_manifest: AtomicBool,
    damaged: AtomicBool,
}

impl OwnedFile {
    pub fn new(files: &Arc<dyn Files>, name: String, in_manifest: bool) -> Arc<OwnedFile> {
        Arc::new(OwnedFile {
            files: files.clone(),
            name,
            in_manifest: in_manifest.into(),
            damaged: false.into(),
        })
    }

    pub fn set_in_manifest(&self, in_manifest: bool) {
        self.in_manifest.store(in_manifest, Relaxed);
    }

    pub fn read(&self, extent: Extent) -> Result<Bytes> {
        let bytes =
            self.files.read_at(&self.name, extent.offset, extent.len as usize).map_err(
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

    pub fn check_format(&self, format: u32) -> Result<()> {
        if format == FORMAT {
            Ok(())
        } else {
            Err(self.damage(format!("its format is {format}, not {FORMAT}")))
        }
    }

    /// Notes that the file is damaged, and returns the error that says so.
    pub fn damage(&self, reason: impl ToString) -> Error {
        self.damaged.store(true, Relaxed);
        Error::Damaged { file: self.name.clone(), reason: reason.to_string() }
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Relaxed)
    }
}

impl Drop for OwnedFile {
    fn drop(&mut self) {
        if !*self.in_manifest.get_mut()
            && let Err(error) = self.files.remove(&self.name)
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!(file = self.name, %error, "an obsolete file stays until the next start");
        }
    }
}

/// A file that is being written. Dropping it deletes the file.
pub(crate) struct NewFile {
    writer: Box<dyn FileWriter>,
    file: Arc<OwnedFile>,
    len: u64,
}

impl NewFile {
    pub fn create(files: &Arc<dyn Files>, name: String) -> Result<NewFile> {
        let file = OwnedFile::new(files, name, false);
        let writer = files.create(&file.name).map_err(|error| Error::io(&file.name, error))?;
        Ok(NewFile { writer, file, len: 0 })
    }

    /// Returns the offset at which the bytes went.
    pub fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        self.attempt(|writer| writer.append(bytes))?;
        self.len += bytes.len() as u64;
        Ok(self.len - bytes.len() as u64)
    }

    /// Appends the last bytes, through whose extent the file will be opened, and syncs.
    pub fn finish(mut self, bytes: &[u8]) -> Result<(Arc<OwnedFile>, Extent)> {
        let offset = self.append(bytes)?;
        self.attempt(|writer| writer.sync())?;
        Ok((self.file, Extent { offset, len: bytes.len() as u64, checksum: crc32fast::hash(bytes) }))
    }

    fn attempt(&mut self, operation: impl FnOnce(&mut dyn FileWriter) -> io::Result<()>) -> Result<()> {
        operation(self.writer.as_mut()).map_err(|error| Error::io(&self.file.name, error))
    }
}
