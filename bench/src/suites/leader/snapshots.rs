//! A table's rows as the snapshots of its regions, built before any clock starts.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use prost::Message;
use tideline_codec::mvcc::{SHORT_VALUE_MAX_BYTES, Write, WriteKind};
use tideline_codec::{key, sst};
use tideline_proto::metapb::Region;
use tideline_proto::raft_serverpb::{
    RaftMessage, RaftSnapshotData, SnapshotCfFile, SnapshotChunk, SnapshotMeta,
};

/// As in TiKV.
const REGION_BYTES: usize = 96 << 20;
const CHUNK_BYTES: usize = 1 << 20;
const FORMAT_VERSION: u64 = 2;

/// A region whose rows all fit in the write CF.
pub struct Snapshot {
    pub(super) keys: Range<Bytes>,
    file: Bytes,
    checksum: u32,
}

/// Cuts rows into snapshots.
pub struct Snapshots {
    done: Vec<Snapshot>,
    /// From the open region's start to the table's end.
    keys: Range<Bytes>,
    file: sst::Writer<Vec<u8>>,
    region_bytes: usize,
    commit_ts: u64,
}

impl Snapshots {
    pub fn new(table_id: i64, commit_ts: u64) -> Result<Self> {
        let bound = |id| Bytes::from(key::encode(&key::table_prefix(id)));
        let (keys, file) = (bound(table_id)..bound(table_id + 1), sst::Writer::new(Vec::new())?);
        Ok(Self { done: Vec::new(), keys, file, region_bytes: 0, commit_ts })
    }

    /// Adds the row with the next raw key.
    pub fn push(&mut self, raw_key: &[u8], row: &[u8]) -> Result<()> {
        ensure!(
            row.len() <= SHORT_VALUE_MAX_BYTES,
            "a row of {} bytes does not fit in its record",
            row.len()
        );
        let mut key = key::encode(raw_key);
        if self.region_bytes >= REGION_BYTES {
            self.end_region(key.clone().into())?;
        }
        key::append_ts(&mut key, self.commit_ts);
        let record = Write::new(WriteKind::Put, self.commit_ts - 1, Some(row)).encode();
        self.region_bytes += key.len() + record.len();
        Ok(self.file.add(&key, &record)?)
    }

    pub fn finish(mut self) -> Result<Vec<Snapshot>> {
        self.end_region(self.keys.end.clone()).map(|()| self.done)
    }

    fn end_region(&mut self, end: Bytes) -> Result<()> {
        let file = Bytes::from(std::mem::replace(&mut self.file, sst::Writer::new(Vec::new())?).finish()?);
        let keys = std::mem::replace(&mut self.keys.start, end.clone())..end;
        self.done.push(Snapshot { keys, checksum: crc32fast::hash(&file), file });
        self.region_bytes = 0;
        Ok(())
    }
}

impl Snapshot {
    pub fn bytes(&self) -> u64 {
        self.file.len() as u64
    }

    pub(super) fn listing(&self, region: &Region) -> Bytes {
        let empty = |cf: &str| SnapshotCfFile { cf: cf.into(), size: 0, checksum: 0 };
        let writes = SnapshotCfFile { size: self.bytes(), checksum: self.checksum, ..empty("write") };
        let cf_files = vec![empty("default"), empty("lock"), writes];
        let (region, meta) =
            (Some(region.clone()), Some(SnapshotMeta { cf_files, ..SnapshotMeta::default() }));
        RaftSnapshotData { region, file_size: self.bytes(), version: FORMAT_VERSION, meta }
            .encode_to_vec()
            .into()
    }

    pub(super) fn chunks(&self, message: RaftMessage) -> Vec<SnapshotChunk> {
        let chunk = |data| SnapshotChunk { message: None, data: self.file.slice_ref(data) };
        let first = SnapshotChunk { message: Some(message), data: Bytes::new() };
        std::iter::once(first).chain(self.file.chunks(CHUNK_BYTES).map(chunk)).collect()
    }
}
