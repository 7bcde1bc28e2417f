//! The row store's data, twice: as the column families that snapshots are cut from, and as the plain
//! history of commits that reads are checked against. Only the first is ever collected.

use std::collections::BTreeMap;

use serde_json::Value;
use tideline_codec::mvcc::{Lock, LockKind, Write, WriteKind};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_codec::snapshot::LockWriter;
use tideline_codec::{key, region};
use tideline_proto::metapb::Region;
use tideline_proto::raft_cmdpb::Request;

use crate::environment::Environment;
use crate::leader::{Leader, row, row_key};

pub const TABLES: [i64; 2] = [1, 2];
/// Few enough that transactions meet.
pub const HANDLES: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub table: i64,
    pub handle: i64,
}

impl Key {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLES.into_iter().flat_map(|table| (0..HANDLES as i64).map(move |handle| Self { table, handle }))
    }

    pub fn any(env: &mut Environment) -> Self {
        env.pick(Self::all()).unwrap()
    }

    pub fn raw(self) -> Vec<u8> {
        key::record(self.table, &key::int_handle(self.handle))
    }

    pub fn encoded(self) -> Vec<u8> {
        row_key(self.table, self.handle)
    }

    pub fn at(self, ts: u64) -> Vec<u8> {
        let mut versioned = self.encoded();
        key::append_ts(&mut versioned, ts);
        versioned
    }

    pub fn is_in(self, region: &Region) -> bool {
        region::contains(region, &self.encoded())
    }
}

/// A row with one number in each of the columns that its table had when it was written.
#[derive(Clone, Copy)]
pub struct Row {
    pub value: i64,
    pub columns: i64,
}

impl Row {
    pub fn encode(self, table: i64) -> Vec<u8> {
        row(&definition(table, self.columns), self.value)
    }
}

/// A table of BIGINT columns, of which the first is the key.
pub fn definition(table: i64, columns: i64) -> TableInfo {
    let column = |id| ColumnInfo::new(id, &format!("c{id}"), FieldType::new(TypeCode::BIGINT));
    TableInfo::new(table, "t", (1..=columns).map(column).collect(), &[0])
}

type Family = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Default)]
pub struct Storage {
    values: Family,
    locks: Family,
    writes: Family,
    history: BTreeMap<(Key, u64), Option<Row>>,
}

impl Storage {
    pub fn apply(&mut self, requests: &[Request]) {
        for request in requests {
            if let Some(put) = &request.put {
                self.family(&put.cf).insert(put.key.to_vec(), put.value.to_vec());
            }
            if let Some(delete) = &request.delete {
                self.family(&delete.cf).remove(&delete.key[..]);
            }
        }
    }

    fn family(&mut self, name: &str) -> &mut Family {
        match name {
            "lock" => &mut self.locks,
            "write" => &mut self.writes,
            _ => &mut self.values,
        }
    }

    pub fn record(&mut self, key: Key, commit_ts: u64, row: Option<Row>) {
        assert!(self.last_commit_ts(key) < commit_ts, "the model commits {key:?} out of order");
        self.history.insert((key, commit_ts), row);
    }

    pub fn last_commit_ts(&self, key: Key) -> u64 {
        self.history.range((key, 0)..=(key, u64::MAX)).next_back().map_or(0, |((_, commit_ts), _)| *commit_ts)
    }

    pub fn next_commit_ts(&self, key: Key, after: u64) -> Option<u64> {
        self.history.range((key, after + 1)..=(key, u64::MAX)).next().map(|((_, commit_ts), _)| *commit_ts)
    }

    /// What a read must give for `key`, in the form of [`crate::harness::rows`].
    pub fn visible(&self, key: Key, read_ts: u64, columns: i64) -> Option<Value> {
        let row = (*self.history.range((key, 0)..=(key, read_ts)).next_back()?.1)?;
        let cells = (2..=columns).map(|column| (column <= row.columns).then_some(row.value));
        Some([Some(key.handle)].into_iter().chain(cells).collect())
    }

    pub fn lock(&self, key: Key) -> Option<Lock<'_>> {
        self.locks.get(&key.encoded()).map(|record| Lock::parse(record).unwrap())
    }

    pub fn write(&self, key: Key, ts: u64) -> Option<Write<'_>> {
        self.writes.get(&key.at(ts)).map(|record| Write::parse(record).unwrap())
    }

    /// The `start_ts` of the oldest lock in the region that can become a version.
    pub fn oldest_lock(&self, region: &Region) -> Option<u64> {
        let here = self.locks.iter().filter(|(key, _)| region::contains(region, key));
        let locks = here.map(|(_, record)| Lock::parse(record).unwrap());
        locks
            .filter(|lock| matches!(lock.kind, LockKind::Put | LockKind::Delete))
            .map(|lock| lock.start_ts)
            .min()
    }

    /// Drops what no read at or above `safe_point` can see.
    pub fn collect(&mut self, safe_point: u64) {
        for key in Key::all() {
            let mut is_hidden = false;
            self.writes.retain(|versioned, record| {
                let (encoded, commit_ts) = key::split_ts(versioned).unwrap();
                if commit_ts > safe_point || encoded != key.encoded() {
                    return true;
                }
                let write = Write::parse(record).unwrap();
                let is_kept = write.kind == WriteKind::Put && !is_hidden;
                is_hidden |= matches!(write.kind, WriteKind::Put | WriteKind::Delete);
                if !is_kept {
                    self.values.remove(&key.at(write.start_ts));
                }
                is_kept
            });
        }
    }

    /// A snapshot's files: default, lock and write.
    pub fn files(&self, region: &Region) -> [Vec<u8>; 3] {
        let pairs = |family: &Family| -> Vec<_> {
            family.clone().into_iter().filter(|(key, _)| region::contains(region, key)).collect()
        };
        let lock_file = |pairs: &[(Vec<u8>, Vec<u8>)]| {
            let mut writer = LockWriter::new(Vec::new());
            pairs.iter().for_each(|(key, record)| writer.add(key, record).unwrap());
            writer.finish().unwrap()
        };
        let file = |family, write: fn(&[_]) -> _| match pairs(family) {
            pairs if pairs.is_empty() => Vec::new(),
            pairs => write(&pairs),
        };
        [file(&self.values, Leader::sst), file(&self.locks, lock_file), file(&self.writes, Leader::sst)]
    }
}
