//! Files in memory that know what has been synced, for tests and simulation.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{FileWriter, Files, check_extent};

/// [`Files`] in memory.
#[derive(Debug, Default)]
pub struct MemoryFiles {
    files: Mutex<BTreeMap<String, MemoryFile>>,
}

#[derive(Clone, Debug, Default)]
struct MemoryFile(Arc<Mutex<Contents>>);

#[derive(Debug, Default)]
struct Contents {
    bytes: Vec<u8>,
    /// The length at the last sync, if there was one.
    synced: Option<usize>,
}

impl MemoryFiles {
    /// An empty directory.
    pub fn new() -> MemoryFiles {
        MemoryFiles::default()
    }

    /// Loses all that was not synced, and cuts off the writers that are still open.
    ///
    /// Drop the store that was using these files, and its views, before opening another.
    pub fn crash(&self) {
        self.files.lock().retain(|_, file| {
            let survivor = {
                let contents = file.0.lock();
                contents
                    .synced
                    .map(|len| Contents { bytes: contents.bytes[..len].to_vec(), synced: Some(len) })
            };
            survivor.map(|contents| file.0 = Arc::new(Mutex::new(contents))).is_some()
        });
    }

    fn file(&self, name: &str) -> io::Result<MemoryFile> {
        self.files.lock().get(name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl Files for MemoryFiles {
    fn create(&self, name: &str) -> io::Result<Box<dyn FileWriter>> {
        let file = MemoryFile::default();
        self.files.lock().insert(name.to_owned(), file.clone());
        Ok(Box::new(file))
    }

    fn read_at(&self, name: &str, offset: u64, len: usize) -> io::Result<Bytes> {
        let file = self.file(name)?;
        let bytes = &file.0.lock().bytes;
        check_extent(offset, len, bytes.len() as u64)?;
        Ok(Bytes::copy_from_slice(&bytes[offset as usize..][..len]))
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.file(name)?.0.lock().bytes.len() as u64)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.files.lock().keys().cloned().collect())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.files.lock().remove(name).map(drop).ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl FileWriter for MemoryFile {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.synced = Some(contents.bytes.len());
        Ok(())
    }
}
