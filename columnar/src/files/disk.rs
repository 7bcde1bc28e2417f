//! Files in a directory. A file is open only while it is written or during one read, so the number
//! of descriptors is bounded by the number of threads, however many files there are.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{FileWriter, Files, check_extent};

/// [`Files`] on disk.
#[derive(Debug)]
pub struct DiskFiles {
    directory: PathBuf,
}

impl DiskFiles {
    /// Uses `directory`, which is created if need be and must hold nothing else.
    pub fn open(directory: impl AsRef<Path>) -> io::Result<DiskFiles> {
        fs::create_dir_all(&directory)?;
        let directory = fs::canonicalize(directory)?;
        directory.parent().map_or(Ok(()), sync_directory)?;
        Ok(DiskFiles { directory })
    }
}

impl Files for DiskFiles {
    fn create(&self, name: &str) -> io::Result<Box<dyn FileWriter>> {
        let file = File::create(self.directory.join(name))?;
        Ok(Box::new(DiskWriter { file, unsynced_directory: Some(self.directory.clone()) }))
    }

    fn read_at(&self, name: &str, offset: u64, len: usize) -> io::Result<Bytes> {
        let mut file = File::open(self.directory.join(name))?;
        check_extent(offset, len, file.metadata()?.len())?;
        let mut bytes = vec![0; len];
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.directory.join(name))?.len())
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                names.extend(entry.file_name().into_string());
            }
        }
        names.sort();
        Ok(names)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.directory.join(name))
    }
}

struct DiskWriter {
    file: File,
    /// The directory, until the file's name in it is durable.
    unsynced_directory: Option<PathBuf>,
}

impl FileWriter for DiskWriter {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        self.unsynced_directory.as_deref().map_or(Ok(()), sync_directory)?;
        self.unsynced_directory = None;
        Ok(())
    }
}

fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}
