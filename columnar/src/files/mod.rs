//! Where bulk data is kept: a flat directory of files that are written once, passed in so that a
//! test can crash it.

mod disk;
mod memory;
pub(crate) mod owned;

use std::io;

use bytes::Bytes;

pub use self::disk::DiskFiles;
pub use self::memory::MemoryFiles;

/// A flat directory.
pub trait Files: Send + Sync {
    /// Starts an empty file, replacing any of that name.
    fn create(&self, name: &str) -> io::Result<Box<dyn FileWriter>>;

    /// Exactly `len` bytes from `offset`. A file that is too short is `UnexpectedEof`, and nothing
    /// is allocated for it; a missing one is `NotFound`.
    fn read_at(&self, name: &str, offset: u64, len: usize) -> io::Result<Bytes>;

    /// The length of a file.
    fn size(&self, name: &str) -> io::Result<u64>;

    /// The names of all files, sorted.
    fn list(&self) -> io::Result<Vec<String>>;

    /// Deletes a file. After a crash it may be back.
    fn remove(&self, name: &str) -> io::Result<()>;
}

/// A file that is being written.
pub trait FileWriter: Send {
    /// Adds bytes at the end. They can be read at once.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()>;

    /// Makes the file's name and what has been appended survive a crash.
    fn sync(&mut self) -> io::Result<()>;
}

fn check_extent(offset: u64, len: usize, size: u64) -> io::Result<()> {
    if offset.checked_add(len as u64).is_some_and(|end| end <= size) {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::UnexpectedEof,
        format!("{len} bytes at {offset} lie past its end at {size}"),
    ))
}
