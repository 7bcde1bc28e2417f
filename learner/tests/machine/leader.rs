//! A scripted leader of one region, for what no recording holds.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, new_null_array};
use bytes::Bytes;
use prost::Message as _;
use tideline_codec::mvcc::{Lock, LockKind, Write, WriteKind};
use tideline_codec::read_index::Reply;
use tideline_codec::row::{RowEncoder, RowFormat};
use tideline_codec::schema::TableInfo;
use tideline_codec::{key, region, sst};
use tideline_proto::eraftpb::{Entry, Message, MessageType, Snapshot, SnapshotMetadata};
use tideline_proto::metapb::{Peer, PeerRole, Region, RegionEpoch};
use tideline_proto::raft_cmdpb::{
    AdminCmdType, AdminRequest, BatchSplitRequest, CmdType, CommitMergeRequest, PutRequest, RaftCmdRequest,
    RaftRequestHeader, Request, SplitRequest,
};
use tideline_proto::raft_serverpb::{
    RaftMessage, RaftSnapshotData, SnapshotCfFile, SnapshotChunk, SnapshotMeta,
};

use crate::harness::{Learner, read_index_reply};

pub const STORE: u64 = 8;
const TERM: u64 = 6;

pub struct Leader {
    pub region: Region,
    pub index: u64,
    log_term: u64,
}

pub fn row_key(table: i64, handle: i64) -> Vec<u8> {
    key::encode(&key::record(table, &key::int_handle(handle)))
}

/// A row with `value` in each BIGINT column but the key, and NULL elsewhere.
pub fn row(table: &TableInfo, value: i64) -> Vec<u8> {
    let array = |column: &tideline_codec::schema::ColumnInfo| -> ArrayRef {
        match column.field_type.is_integer() {
            true => Arc::new(Int64Array::from(vec![value])),
            false => new_null_array(&column.shown_type().unwrap(), 1),
        }
    };
    let mut row = Vec::new();
    let arrays: Vec<ArrayRef> = table.columns.iter().map(array).collect();
    RowEncoder::new(table, &arrays, RowFormat::V2).unwrap().encode_into(0, &mut row);
    row
}

/// The key and record of a commit.
pub fn version(table: i64, handle: i64, commit_ts: u64, row: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let mut key = row_key(table, handle);
    key::append_ts(&mut key, commit_ts);
    (key, Write::new(WriteKind::Put, commit_ts - 1, Some(row)).encode())
}

pub fn put(cf: &str, (key, value): (Vec<u8>, Vec<u8>)) -> Request {
    let put = PutRequest { cf: cf.into(), key: key.into(), value: value.into() };
    Request { cmd_type: CmdType::Put.into(), put: Some(put), ..Request::default() }
}

pub fn prewrite(table: i64, handle: i64, start_ts: u64) -> Request {
    put("lock", (row_key(table, handle), Lock::new(LockKind::Delete, b"primary", start_ts, 3000).encode()))
}

/// The header of a snapshot with these default, lock and write files.
pub fn snapshot_of(region: &Region, index: u64, term: u64, files: &[Vec<u8>; 3]) -> Snapshot {
    let listed = |(cf, file): (&str, &Vec<u8>)| SnapshotCfFile {
        cf: cf.into(),
        size: file.len() as u64,
        checksum: crc32fast::hash(file),
    };
    let cf_files = ["default", "lock", "write"].into_iter().zip(files).map(listed).collect();
    let meta = Some(SnapshotMeta { cf_files, ..SnapshotMeta::default() });
    let data = RaftSnapshotData { region: Some(region.clone()), version: 2, meta, file_size: 0 };
    let metadata = Some(SnapshotMetadata { index, term, conf_state: None });
    Snapshot { data: data.encode_to_vec().into(), metadata }
}

impl Leader {
    /// The leader of a region that has the table's id, and all its keys.
    pub fn new(table: i64) -> Self {
        let id = table.unsigned_abs();
        let learner =
            Peer { id: id * 10 + 2, store_id: STORE, role: PeerRole::Learner.into(), is_witness: false };
        let region = Region {
            id,
            start_key: key::encode(&key::table_prefix(table)).into(),
            end_key: key::encode(&key::table_prefix(table + 1)).into(),
            region_epoch: Some(RegionEpoch { conf_ver: 2, version: 2 }),
            peers: vec![Peer { id: id * 10 + 1, store_id: 1, ..Peer::default() }, learner],
            ..Region::default()
        };
        Self { region, index: 10, log_term: TERM }
    }

    pub fn envelope(&self, kind: MessageType, message: Message) -> RaftMessage {
        RaftMessage {
            region_id: self.region.id,
            from_peer: Some(self.region.peers[0]),
            to_peer: Some(self.region.peers[1]),
            region_epoch: self.region.region_epoch,
            message: Some(Message { msg_type: kind.into(), term: TERM, ..message }),
            ..RaftMessage::default()
        }
    }

    pub fn sst(writes: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
        let mut writer = sst::Writer::new(Vec::new()).unwrap();
        writes.iter().for_each(|(key, record)| writer.add(key, record).unwrap());
        writer.finish().unwrap()
    }

    /// A snapshot with `file` as its write CF.
    pub fn snapshot(&self, file: Vec<u8>) -> Vec<SnapshotChunk> {
        let snapshot = Some(snapshot_of(&self.region, self.index, TERM, &[vec![], vec![], file.clone()]));
        let message =
            Some(self.envelope(MessageType::MsgSnapshot, Message { snapshot, ..Message::default() }));
        vec![
            SnapshotChunk { message, data: Bytes::new() },
            SnapshotChunk { message: None, data: file.into() },
        ]
    }

    /// Appends one entry, and commits it.
    pub fn entry(&mut self, data: Vec<u8>) -> RaftMessage {
        let (index, log_term) = (self.index, std::mem::replace(&mut self.log_term, TERM));
        self.index += 1;
        let entries = vec![Entry { index: self.index, term: TERM, data: data.into(), ..Entry::default() }];
        self.envelope(
            MessageType::MsgAppend,
            Message { index, log_term, entries, commit: self.index, ..Message::default() },
        )
    }

    pub fn command(&self, requests: Vec<Request>) -> RaftCmdRequest {
        let header = RaftRequestHeader {
            region_id: self.region.id,
            region_epoch: self.region.region_epoch,
            ..Default::default()
        };
        RaftCmdRequest { header: Some(header), requests, admin_request: None }
    }

    pub fn write(&mut self, requests: Vec<Request>) -> RaftMessage {
        self.entry(self.command(requests).encode_to_vec())
    }

    /// Splits off the keys below `key`, and returns the entry and the new region's leader.
    pub fn split(&mut self, key: Vec<u8>, id: u64) -> (RaftMessage, Self) {
        let new_peer_ids = vec![id * 10 + 1, id * 10 + 2];
        let request =
            SplitRequest { split_key: key.into(), new_region_id: id, new_peer_ids, right_derive: true };
        let splits = BatchSplitRequest { requests: vec![request], right_derive: true };
        let [child, parent] = region::split(&self.region, &splits).unwrap().try_into().unwrap();
        let admin = AdminRequest {
            cmd_type: AdminCmdType::BatchSplit.into(),
            splits: Some(splits),
            ..Default::default()
        };
        let entry = self.admin(admin);
        self.region = parent;
        (entry, Self { region: child, index: 5, log_term: 5 })
    }

    /// Takes over `source`, and returns the source's entry and then our own.
    pub fn merge(&mut self, mut source: Self) -> [RaftMessage; 2] {
        let prepare =
            source.admin(AdminRequest { cmd_type: AdminCmdType::PrepareMerge.into(), ..Default::default() });
        let epoch = source.region.region_epoch.as_mut().unwrap();
        (epoch.version, epoch.conf_ver) = (epoch.version + 1, epoch.conf_ver + 1);
        let merged = region::merged(&self.region, &source.region).unwrap();
        let commit_merge = Some(CommitMergeRequest {
            source: Some(source.region),
            commit: source.index,
            entries: Vec::new(),
        });
        let commit = self.admin(AdminRequest {
            cmd_type: AdminCmdType::CommitMerge.into(),
            commit_merge,
            ..Default::default()
        });
        self.region = merged;
        [prepare, commit]
    }

    fn admin(&mut self, admin: AdminRequest) -> RaftMessage {
        self.entry(RaftCmdRequest { admin_request: Some(admin), ..self.command(Vec::new()) }.encode_to_vec())
    }

    pub fn reply(&self, request: &RaftMessage, reply: &Reply) -> RaftMessage {
        RaftMessage {
            region_epoch: self.region.region_epoch,
            ..read_index_reply(request, reply, self.index, TERM)
        }
    }
}

/// Has `leaders` answer each ReadIndex that has been sent to them.
pub fn answer_read_indexes(learner: &mut Learner, leaders: &[&Leader]) {
    for (envelope, request) in learner.read_index_requests() {
        let reply = Reply { id: request.id, locked: None, no_memory_lock_ts: None };
        let leader = leaders.iter().find(|leader| leader.region.id == envelope.region_id);
        leader.into_iter().for_each(|leader| learner.receive(leader.reply(&envelope, &reply)).unwrap());
    }
}
