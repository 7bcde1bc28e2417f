//! An ordered map that moves to disk when told to, for locks and prewritten values.
//!
//! A spill writes what is in memory as one sorted file. Memory then holds only a key for each block and a
//! bit for each entry, which a removal clears. So a file never changes: a checkpoint names it and copies
//! the bits, the parts of a split share it, and it goes once no bit is left.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use prost::Message;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tideline_columnar::{Directory, Extent, NewFile, OwnedFile, Result};

use crate::rows::KeyRange;

/// What an entry in memory costs besides its key and value.
const ENTRY_OVERHEAD_BYTES: usize = 128;
/// Looking for one key reads this much of each file that may hold it.
const MAX_BLOCK_BYTES: usize = 16 << 10;
/// A region with this much in memory spills, so that no spill holds up apply for long.
const MAX_SPILL_BYTES: usize = 8 << 20;

/// Where the maps of all regions spill to.
pub(crate) struct Spills {
    pub(super) directory: Arc<Directory>,
    /// How much one region may hold in memory.
    pub(crate) region_bytes: usize,
    nonce: u64,
    count: AtomicU64,
    /// By file number and block. Commits come in key order, so most keys are in the block last read.
    blocks: Cache<(u64, usize), Arc<Block>, ByBytes>,
}

#[derive(Default)]
pub(crate) struct SpillMap {
    memory: BTreeMap<Bytes, Bytes>,
    memory_bytes: usize,
    /// Oldest first. A key that was put again after a spill is there twice, and the newer entry counts.
    spilled: Vec<Spilled>,
}

/// The entries of a file that are still in the map. There is at least one.
#[derive(Clone)]
struct Spilled {
    file: Arc<SpillFile>,
    live: Vec<u8>,
    live_count: usize,
}

/// [`Block`]s, then their [`Index`].
pub(super) struct SpillFile {
    spills: Arc<Spills>,
    number: u64,
    file: Arc<OwnedFile>,
    footer: Extent,
    index: Index,
}

#[derive(Clone, PartialEq, Message)]
struct Pair {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

#[derive(Message)]
struct Block {
    #[prost(message, repeated, tag = 1)]
    pairs: Vec<Pair>,
}

#[derive(Message)]
struct Index {
    #[prost(bytes = "bytes", tag = 1)]
    first: Bytes,
    #[prost(message, repeated, tag = 2)]
    blocks: Vec<BlockInfo>,
}

#[derive(Message)]
struct BlockInfo {
    #[prost(bytes = "bytes", tag = 1)]
    last: Bytes,
    /// The entries in this block and all before it.
    #[prost(uint64, tag = 2)]
    end: u64,
    #[prost(message, required, tag = 3)]
    extent: SavedExtent,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct SavedExtent {
    #[prost(uint64, tag = 1)]
    offset: u64,
    #[prost(uint64, tag = 2)]
    len: u64,
    #[prost(fixed32, tag = 3)]
    checksum: u32,
}

/// A map as a checkpoint keeps it.
#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedMap {
    #[prost(message, repeated, tag = 1)]
    memory: Vec<Pair>,
    #[prost(message, repeated, tag = 2)]
    spilled: Vec<SavedSpill>,
}

#[derive(Clone, PartialEq, Message)]
struct SavedSpill {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(message, required, tag = 2)]
    footer: SavedExtent,
    #[prost(bytes = "vec", tag = 3)]
    live: Vec<u8>,
}

/// The files that a checkpoint names, by name.
pub(super) type NamedFiles = BTreeMap<String, Arc<OwnedFile>>;

/// Brings maps back from a checkpoint, reading each file's index once.
pub(super) struct Restorer<'a> {
    pub(super) spills: &'a Arc<Spills>,
    pub(super) files: &'a mut NamedFiles,
    pub(super) opened: BTreeMap<String, Arc<SpillFile>>,
}

impl From<Extent> for SavedExtent {
    fn from(Extent { offset, len, checksum }: Extent) -> Self {
        Self { offset, len, checksum }
    }
}

impl From<SavedExtent> for Extent {
    fn from(SavedExtent { offset, len, checksum }: SavedExtent) -> Self {
        Self { offset, len, checksum }
    }
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<(u64, usize), Arc<Block>> for ByBytes {
    fn weight(&self, _: &(u64, usize), block: &Arc<Block>) -> u64 {
        (block.encoded_len() + block.pairs.capacity() * size_of::<Pair>()) as u64
    }
}

/// Reads a message that was written as one extent.
pub(super) fn read_message<T: Message + Default>(file: &OwnedFile, extent: Extent) -> Result<T> {
    T::decode(file.read(extent)?).map_err(|error| file.damage(error))
}

impl Spills {
    /// Half of `memory_bytes` is for the blocks that were last read.
    pub(super) fn new(directory: Arc<Directory>, nonce: u64, memory_bytes: usize) -> Arc<Self> {
        let blocks = Cache::with_weighter(1, memory_bytes as u64 / 2, ByBytes);
        let region_bytes = (memory_bytes / 2).min(MAX_SPILL_BYTES);
        Arc::new(Self { directory, region_bytes, nonce, count: AtomicU64::new(0), blocks })
    }

    /// Starts a file with a name that none has had, not even before a restart.
    pub(super) fn create(&self, extension: &str) -> Result<NewFile> {
        NewFile::create(&self.directory, format!("{:016x}-{}.{extension}", self.nonce, self.next_number()))
    }

    fn next_number(&self) -> u64 {
        self.count.fetch_add(1, Relaxed)
    }
}

impl SpillFile {
    fn write(spills: &Arc<Spills>, entries: &BTreeMap<Bytes, Bytes>) -> Result<Self> {
        let mut file = spills.create("spill")?;
        let block_bytes = (spills.region_bytes / 4).min(MAX_BLOCK_BYTES);
        let mut index =
            Index { first: entries.keys().next().cloned().unwrap_or_default(), blocks: Vec::new() };
        let (mut block, mut bytes) = (Block::default(), 0);
        for (end, (key, value)) in (1..).zip(entries) {
            block.pairs.push(Pair { key: key.clone(), value: value.clone() });
            bytes += key.len() + value.len();
            if bytes >= block_bytes || end == entries.len() as u64 {
                let extent = file.append_extent(&block.encode_to_vec())?.into();
                index.blocks.push(BlockInfo { last: Bytes::copy_from_slice(key), end, extent });
                block.pairs.clear();
                bytes = 0;
            }
        }
        let (file, footer) = file.finish(&index.encode_to_vec())?;
        Ok(Self { spills: spills.clone(), number: spills.next_number(), file, footer, index })
    }

    /// A block, and the position in the file of its first entry.
    fn block(&self, number: usize) -> Result<(usize, Arc<Block>)> {
        let read = || read_message(&self.file, self.index.blocks[number].extent.into()).map(Arc::new);
        Ok((self.start_of(number), self.spills.blocks.get_or_insert_with(&(self.number, number), read)?))
    }

    fn start_of(&self, block: usize) -> usize {
        self.index.blocks[..block].last().map_or(0, |before| before.end as usize)
    }

    fn len(&self) -> usize {
        self.start_of(self.index.blocks.len())
    }

    /// The position of the first entry at or after `key`, and its value if it is that of `key`.
    fn seek(&self, key: &[u8]) -> Result<(usize, Option<Bytes>)> {
        let blocks = &self.index.blocks;
        if *key < *self.index.first {
            return Ok((0, None));
        }
        if blocks.last().is_none_or(|block| *block.last < *key) {
            return Ok((self.len(), None));
        }
        let (start, block) = self.block(blocks.partition_point(|block| *block.last < *key))?;
        Ok(match block.pairs.binary_search_by(|pair| pair.key[..].cmp(key)) {
            Ok(found) => (start + found, Some(block.pairs[found].value.clone())),
            Err(next) => (start + next, None),
        })
    }

    fn positions(&self, range: &KeyRange) -> Result<Range<usize>> {
        let end = if range.end.is_empty() { self.len() } else { self.seek(&range.end)?.0 };
        Ok(self.seek(&range.start)?.0..end)
    }
}

impl Spilled {
    fn is_live(&self, position: usize) -> bool {
        self.live[position / 8] >> (position % 8) & 1 == 1
    }

    fn find(&self, key: &[u8]) -> Result<Option<(usize, Bytes)>> {
        let (position, value) = self.file.seek(key)?;
        Ok(value.filter(|_| self.is_live(position)).map(|value| (position, value)))
    }

    fn clear(&mut self, positions: Range<usize>) {
        for position in positions {
            self.live_count -= usize::from(self.is_live(position));
            self.live[position / 8] &= !(1 << (position % 8));
        }
    }
}

fn weight(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD_BYTES
}

impl FromIterator<(Bytes, Bytes)> for SpillMap {
    fn from_iter<I: IntoIterator<Item = (Bytes, Bytes)>>(entries: I) -> Self {
        let memory = BTreeMap::from_iter(entries);
        let memory_bytes = memory.iter().map(|(key, value)| weight(key, value)).sum();
        Self { memory, memory_bytes, spilled: Vec::new() }
    }
}

impl SpillMap {
    pub(super) fn is_empty(&self) -> bool {
        self.memory.is_empty() && self.spilled.is_empty()
    }

    /// What [`Self::spill`] would free.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// About the size of its entries on disk.
    pub(super) fn spilled_bytes(&self) -> u64 {
        let share = |Spilled { file, live_count, .. }: &Spilled| {
            file.footer.end() * *live_count as u64 / file.len() as u64
        };
        self.spilled.iter().map(share).sum()
    }

    /// Adds a copy, as a slice would keep its whole message in memory. It reads no file, so it returns the
    /// value that it replaces only if that is in memory.
    pub(crate) fn insert(&mut self, key: &[u8], value: &[u8]) -> Option<Bytes> {
        self.memory_bytes += weight(key, value);
        let replaced = self.memory.insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
        replaced.inspect(|replaced| self.memory_bytes -= weight(key, replaced))
    }

    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if let Some(value) = self.memory.get(key) {
            return Ok(Some(value.clone()));
        }
        let found = self.spilled.iter().rev().find_map(|spilled| spilled.find(key).transpose());
        Ok(found.transpose()?.map(|(_, value)| value))
    }

    /// Removes every entry of `key`, and hands over their values, newest first.
    pub(super) fn remove(&mut self, key: &[u8], mut removed: impl FnMut(Bytes)) -> Result<()> {
        if let Some(value) = self.memory.remove(key) {
            self.memory_bytes -= weight(key, &value);
            removed(value);
        }
        for number in (0..self.spilled.len()).rev() {
            let spilled = &mut self.spilled[number];
            let Some((position, value)) = spilled.find(key)? else { continue };
            spilled.clear(position..position + 1);
            if spilled.live_count == 0 {
                self.spilled.remove(number);
            }
            removed(value);
        }
        Ok(())
    }

    /// Takes out what lies in `range`. It reads two blocks of each file at most.
    pub(super) fn extract(&mut self, range: &KeyRange) -> Result<Self> {
        let positions = self.spilled.iter().map(|spilled| spilled.file.positions(range));
        let positions = positions.collect::<Result<Vec<_>>>()?;
        let mut taken = Self::from_iter(self.memory.extract_if(range.bounds(), |_, _| true));
        self.memory_bytes -= taken.memory_bytes;
        for (outside, positions) in self.spilled.iter_mut().zip(positions) {
            let mut inside = outside.clone();
            inside.clear(0..positions.start);
            inside.clear(positions.end..outside.file.len());
            outside.clear(positions);
            taken.spilled.extend(Some(inside).filter(|inside| inside.live_count > 0));
        }
        self.spilled.retain(|spilled| spilled.live_count > 0);
        Ok(taken)
    }

    /// Takes in a map of other keys.
    pub(super) fn absorb(&mut self, mut other: Self) {
        self.memory.append(&mut other.memory);
        self.memory_bytes += other.memory_bytes;
        self.spilled.append(&mut other.spilled);
    }

    /// Visits every entry, in no order.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        self.memory.iter().for_each(|(key, value)| visit(key, value));
        for spilled @ Spilled { file, .. } in &self.spilled {
            let is_needed = |block: &usize| {
                (file.start_of(*block)..file.start_of(block + 1)).any(|position| spilled.is_live(position))
            };
            for number in (0..file.index.blocks.len()).filter(is_needed) {
                let (start, block) = file.block(number)?;
                let live = (start..).zip(&block.pairs).filter(|(position, _)| spilled.is_live(*position));
                live.for_each(|(_, pair)| visit(&pair.key, &pair.value));
            }
        }
        Ok(())
    }

    /// Moves what is in memory to a synced file. After an error it is still in memory.
    pub(crate) fn spill(&mut self, spills: &Arc<Spills>) -> Result<()> {
        if !self.memory.is_empty() {
            let file = Arc::new(SpillFile::write(spills, &self.memory)?);
            self.spilled.push(Spilled {
                live: vec![u8::MAX; file.len().div_ceil(8)],
                live_count: file.len(),
                file,
            });
            (self.memory, self.memory_bytes) = (BTreeMap::new(), 0);
        }
        Ok(())
    }

    /// Its state now. The files that it needs are added to `files`.
    pub(super) fn save(&self, files: &mut NamedFiles) -> SavedMap {
        let name = |Spilled { file, live, .. }: &Spilled| {
            files.insert(file.file.name.clone(), file.file.clone());
            SavedSpill { name: file.file.name.clone(), footer: file.footer.into(), live: live.clone() }
        };
        let memory = self.memory.iter().map(|(key, value)| Pair { key: key.clone(), value: value.clone() });
        SavedMap { memory: memory.collect(), spilled: self.spilled.iter().map(name).collect() }
    }
}

impl Restorer<'_> {
    pub(super) fn restore(&mut self, saved: SavedMap) -> Result<SpillMap> {
        let mut map = SpillMap::default();
        for Pair { key, value } in saved.memory {
            map.insert(&key, &value);
        }
        for SavedSpill { name, footer, live } in saved.spilled {
            let mut spilled = Spilled { file: self.open(name, footer.into())?, live, live_count: 0 };
            spilled.live_count =
                (0..spilled.file.len()).filter(|position| spilled.is_live(*position)).count();
            map.spilled.push(spilled);
        }
        Ok(map)
    }

    fn open(&mut self, name: String, footer: Extent) -> Result<Arc<SpillFile>> {
        if let Some(opened) = self.opened.get(&name) {
            return Ok(opened.clone());
        }
        let file = OwnedFile::new(&self.spills.directory, name.clone(), true);
        self.files.insert(name.clone(), file.clone());
        let (index, number) = (read_message(&file, footer)?, self.spills.next_number());
        let opened = Arc::new(SpillFile { spills: self.spills.clone(), number, file, footer, index });
        self.opened.insert(name, opened.clone());
        Ok(opened)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};
    use tideline_columnar::{Files, MemoryFiles};

    use super::*;

    fn key(rng: &mut StdRng) -> Bytes {
        vec![rng.random_range(1..100)].into()
    }

    #[test]
    fn it_equals_a_map_in_memory_and_leaves_no_file_behind() {
        let mut spilled_bytes = 0;
        for seed in 0..50 {
            let (mut rng, disk) = (StdRng::seed_from_u64(seed), Arc::new(MemoryFiles::new()));
            let spills = Spills::new(Directory::new(disk.clone()), seed, 200);
            let (mut map, mut model) = (SpillMap::default(), BTreeMap::<Bytes, Bytes>::new());
            for step in 0..500_u32 {
                let (one, value) = (key(&mut rng), Bytes::copy_from_slice(&step.to_be_bytes()));
                let range = KeyRange { start: one.clone(), end: key(&mut rng) };
                match rng.random_range(0..100) {
                    0..50 => {
                        map.insert(&one, &value);
                        model.insert(one, value);
                    }
                    50..85 => {
                        let mut removed = Vec::new();
                        map.remove(&one, |value| removed.push(value)).unwrap();
                        assert_eq!(removed.first(), model.remove(&one).as_ref(), "seed {seed}");
                    }
                    85..92 => map.spill(&spills).unwrap(),
                    92..96 => {
                        let part = map.extract(&range).unwrap();
                        part.for_each(|key, _| assert!(range.contains(key), "seed {seed}")).unwrap();
                        map.for_each(|key, _| assert!(!range.contains(key), "seed {seed}")).unwrap();
                        map.absorb(part);
                    }
                    96 => {
                        map.extract(&range).unwrap();
                        model.retain(|key, _| !range.contains(key));
                    }
                    _ => {
                        let (mut before, mut files) = (NamedFiles::new(), NamedFiles::new());
                        let saved = map.save(&mut before);
                        before.values().for_each(|file| file.set_in_manifest(true));
                        let mut restorer =
                            Restorer { spills: &spills, files: &mut files, opened: BTreeMap::new() };
                        map = restorer.restore(saved).unwrap();
                        files.values().for_each(|file| file.set_in_manifest(false));
                    }
                }
                let probe = key(&mut rng);
                assert_eq!(map.get(&probe).unwrap().as_ref(), model.get(&probe), "seed {seed}");
            }
            spilled_bytes += map.spilled_bytes();
            model.keys().for_each(|key| map.remove(key, drop).unwrap());
            assert!(map.is_empty() && map.memory_bytes() == 0, "seed {seed}");
            assert_eq!(disk.list().unwrap(), [""; 0], "seed {seed}");
        }
        assert!(spilled_bytes > 0);
    }
}
