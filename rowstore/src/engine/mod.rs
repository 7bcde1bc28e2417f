//! A region's data: TiKV's three column families, in memory.
//!
//! ```text
//! lock     key              the lock of a transaction in progress
//! write    key + commit_ts  how a transaction ended, with the value if it is short
//! default  key + start_ts   a long value
//! ```
//!
//! Keys are encoded. A clone of [`Data`] is a consistent view that costs nothing to take.

mod gc;
mod map;

use bytes::Bytes;
use itertools::Itertools;
use tideline_codec::key;
use tideline_codec::mvcc::{Lock, SHORT_VALUE_MAX_BYTES, Write, WriteKind};
use tideline_proto::raft_cmdpb::{CmdType, DeleteRequest, PutRequest, Request};

pub use self::map::{Map, MapBuilder};

/// A column family.
#[derive(Clone, Copy, PartialEq)]
pub enum Cf {
    Default,
    Lock,
    Write,
}

impl Cf {
    /// In the order of a snapshot's files.
    pub const ALL: [Self; 3] = [Self::Default, Self::Lock, Self::Write];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Lock => "lock",
            Self::Write => "write",
        }
    }

    /// In puts and deletes, TiKV leaves the default family unnamed.
    fn name_in_log(self) -> &'static str {
        if self == Self::Default { "" } else { self.name() }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|cf| name == cf.name() || name == cf.name_in_log())
    }

    pub fn put(self, key: Vec<u8>, value: impl Into<Bytes>) -> Request {
        let put = PutRequest { cf: self.name_in_log().into(), key: key.into(), value: value.into() };
        Request { cmd_type: CmdType::Put.into(), put: Some(put), ..Request::default() }
    }

    pub fn delete(self, key: Vec<u8>) -> Request {
        let delete = DeleteRequest { cf: self.name_in_log().into(), key: key.into() };
        Request { cmd_type: CmdType::Delete.into(), delete: Some(delete), ..Request::default() }
    }
}

#[derive(Clone, Default)]
pub struct Data([Map; 3]);

impl std::ops::Index<Cf> for Data {
    type Output = Map;

    fn index(&self, cf: Cf) -> &Map {
        &self.0[cf as usize]
    }
}

impl std::ops::IndexMut<Cf> for Data {
    fn index_mut(&mut self, cf: Cf) -> &mut Map {
        &mut self.0[cf as usize]
    }
}

impl Data {
    /// Raw pairs as one transaction would leave them, or `None` unless their keys strictly ascend.
    pub fn committed(
        commit_ts: u64,
        pairs: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    ) -> Option<Self> {
        let (mut default, mut write) = (MapBuilder::default(), MapBuilder::default());
        let (mut previous, mut current, mut record) = (Vec::new(), Vec::new(), Vec::new());
        for (raw_key, value) in pairs {
            key::encode_into(raw_key.as_ref(), &mut current);
            key::append_ts(&mut current, commit_ts);
            if current <= previous {
                return None;
            }
            let short_value = short(value.as_ref());
            if short_value.is_none() {
                default.push(&current, value.as_ref());
            }
            // As in TiKV's own imports, start_ts equals commit_ts.
            Write::new(WriteKind::Put, commit_ts, short_value).encode_into(&mut record);
            write.push(&current, &record);
            std::mem::swap(&mut previous, &mut current);
            current.clear();
            record.clear();
        }
        Some(Self([default.finish(), Map::default(), write.finish()]))
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|map| map.bytes() as u64).sum()
    }

    /// Removes and returns everything from the encoded key `start` to just before `end`.
    pub fn take(&mut self, start: &[u8], end: &[u8]) -> Self {
        Self(self.0.each_mut().map(|map| map.take(start, end)))
    }

    pub fn absorb(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(map, other)| map.absorb(other));
    }

    /// Keys that cut the data into parts of `part_bytes`, and a last one of at least half that.
    pub fn split_keys(&self, part_bytes: u64) -> Vec<Bytes> {
        let (mut keys, mut part, mut rest, mut previous) = (Vec::new(), 0, self.bytes(), &[][..]);
        for (versioned, value) in self[Cf::Default].iter().merge_by(self[Cf::Write].iter(), |a, b| a.0 < b.0)
        {
            let (key, _) = split_version(versioned);
            if part >= part_bytes && key != previous && rest >= part_bytes / 2 {
                keys.push(Bytes::copy_from_slice(key));
                part = 0;
            }
            let bytes = (versioned.len() + value.len()) as u64;
            (part, rest, previous) = (part + bytes, rest - bytes, key);
        }
        keys
    }

    /// A key's records with their commit_ts, from `ts` back.
    pub fn history<'a>(&'a self, key: &'a [u8], ts: u64) -> impl Iterator<Item = (u64, Write<'a>)> {
        let records = self[Cf::Write].range(&version(key, ts), &[]);
        records.map_while(move |(versioned, record)| {
            let (found, commit_ts) = split_version(versioned);
            (found == key).then(|| (commit_ts, stored_write(record)))
        })
    }

    /// The committed value of a key at `ts`, whatever lock it has.
    pub fn value_at<'a>(&'a self, key: &'a [u8], ts: u64) -> Option<&'a [u8]> {
        let (_, write) = self.history(key, ts).find(|(_, write)| changes_value(write))?;
        self.value_of(key, &write)
    }

    /// The value that a put or a delete left.
    pub fn value_of<'a>(&'a self, key: &[u8], write: &Write<'a>) -> Option<&'a [u8]> {
        (write.kind == WriteKind::Put).then(|| {
            let long = || self[Cf::Default].get(&version(key, write.start_ts));
            write.short_value.or_else(long).expect("a long value is written before its record")
        })
    }
}

/// The value, if it is short enough to ride in a record.
pub fn short(value: &[u8]) -> Option<&[u8]> {
    (value.len() <= SHORT_VALUE_MAX_BYTES).then_some(value)
}

pub fn changes_value(write: &Write) -> bool {
    match write.kind {
        WriteKind::Put | WriteKind::Delete => true,
        WriteKind::Lock | WriteKind::Rollback => false,
    }
}

/// A key of the write or default family.
pub fn version(key: &[u8], ts: u64) -> Vec<u8> {
    let mut versioned = Vec::with_capacity(key.len() + size_of::<u64>());
    versioned.extend_from_slice(key);
    key::append_ts(&mut versioned, ts);
    versioned
}

const STORED: &str = "only this crate writes the column families, and it writes them well formed";

pub fn split_version(versioned: &[u8]) -> (&[u8], u64) {
    key::split_ts(versioned).expect(STORED)
}

pub fn raw_key(stored: &[u8]) -> Bytes {
    key::decode(stored).expect(STORED).into()
}

pub fn stored_write(record: &[u8]) -> Write<'_> {
    Write::parse(record).expect(STORED)
}

pub fn stored_lock(record: &[u8]) -> Lock<'_> {
    Lock::parse(record).expect(STORED)
}
