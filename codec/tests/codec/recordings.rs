//! The bytes that a real TiKV sent.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use prost::Message;
use serde_json::Value;
use tideline_codec::key;
use tideline_codec::mvcc::{LockRecord, Write, WriteKind};
use tideline_codec::read_index::{Reply, Request};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_proto::eraftpb::{self, MessageType};
use tideline_proto::raft_cmdpb::RaftCmdRequest;
use tideline_proto::raft_serverpb::{RaftSnapshotData, SnapshotChunk};
use tideline_proto::tikvpb::BatchRaftMessage;

use crate::samples::{Pairs, decoder, read_locks, read_sst, write_locks};
use crate::vectors::json_lines;

fn folder(scenario: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/recordings").join(scenario)
}

fn messages<M: Message + Default>(scenario: &str, name: &str) -> Vec<M> {
    let bytes = fs::read(folder(scenario).join("messages.bin")).unwrap();
    let decode = |record: Value| {
        let [offset, length] = ["offset", "length"].map(|field| record[field].as_u64().unwrap() as usize);
        M::decode(&bytes[offset..offset + length]).unwrap()
    };
    let index = json_lines(&folder(scenario).join("index.jsonl"));
    index.into_iter().filter(|record| record["type"] == name).map(decode).collect()
}

fn raft_messages(scenario: &str) -> impl Iterator<Item = eraftpb::Message> {
    let batches = messages::<BatchRaftMessage>(scenario, "tikvpb.BatchRaftMessage");
    batches.into_iter().flat_map(|batch| batch.msgs).filter_map(|message| message.message)
}

/// The CF and the bytes of each file in a scenario's only snapshot.
pub fn snapshot_files(scenario: &str) -> Vec<(String, Vec<u8>)> {
    let chunks = messages::<SnapshotChunk>(scenario, "raft_serverpb.SnapshotChunk");
    let snapshot = chunks[0].message.clone().unwrap().message.unwrap().snapshot.unwrap();
    let files = RaftSnapshotData::decode(snapshot.data).unwrap().meta.unwrap().cf_files;
    let mut data = chunks.iter().flat_map(|chunk| chunk.data.iter().copied());
    let files = files.into_iter().filter(|file| file.size > 0);
    files.map(|file| (file.cf, data.by_ref().take(file.size as usize).collect())).collect()
}

fn recorded_table() -> TableInfo {
    use TypeCode as T;
    let codes = [T::BIGINT, T::BIGINT, T::VARCHAR, T::DECIMAL, T::DATETIME, T::DOUBLE, T::TEXT];
    let columns =
        (1..).zip(codes).map(|(id, code)| ColumnInfo::new(id, "c", FieldType::new(code).sized(12, 2)));
    TableInfo::new(100, "t", columns.collect(), &[0])
}

/// The id and quantity of each row that is visible at `read_ts`.
fn rows_at(read_ts: u64, writes: &Pairs, long_values: &BTreeMap<Vec<u8>, Vec<u8>>) -> Vec<[Option<i64>; 2]> {
    let (mut decoder, mut decided) = (decoder(&recorded_table()), BTreeSet::new());
    for (versioned, record) in writes {
        let (encoded, commit_ts) = key::split_ts(versioned).unwrap();
        let (raw, write) = (key::decode(encoded).unwrap(), Write::parse(record).unwrap());
        assert_eq!(&write.encode(), record);
        let Some((100, handle)) = key::parse_record(&raw) else { continue };
        let is_change = matches!(write.kind, WriteKind::Put | WriteKind::Delete);
        if is_change && commit_ts <= read_ts && decided.insert(encoded) && write.kind == WriteKind::Put {
            let mut long_key = encoded.to_vec();
            key::append_ts(&mut long_key, write.start_ts);
            decoder.push(handle, write.short_value.unwrap_or_else(|| &long_values[&long_key])).unwrap();
        }
    }
    let columns = decoder.finish();
    let integers = |position: usize| columns[position].values.as_primitive::<Int64Type>().iter();
    integers(0).zip(integers(1)).map(Into::into).collect()
}

#[test]
fn snapshots_hold_the_rows_that_tikv_returned() {
    for scenario in
        ["01a-snapshot", "01b-snapshot-format5", "01c-snapshot-multi-file", "01d-snapshot-large-tiflash"]
    {
        let (mut writes, mut long_values) = (Vec::new(), BTreeMap::new());
        for (cf, file) in snapshot_files(scenario) {
            match cf.as_str() {
                "write" => writes.extend(read_sst(&file).unwrap()),
                "default" => long_values.extend(read_sst(&file).unwrap()),
                _ => assert_eq!(write_locks(&read_locks(&file).unwrap()), file),
            }
        }
        let manifest: Value =
            serde_json::from_slice(&fs::read(folder(scenario).join("manifest.json")).unwrap()).unwrap();
        let read = &manifest["reads"][0];
        let truth = json_lines(&folder(scenario).join(read["file"].as_str().unwrap()));
        let truth: Vec<_> = truth.iter().map(|row| [row[0].as_i64(), row[1].as_i64()]).collect();
        assert!(!truth.is_empty());
        assert!(rows_at(read["read_ts"].as_u64().unwrap(), &writes, &long_values) == truth, "{scenario}");
    }
}

#[test]
fn records_in_the_log_are_written_back_byte_for_byte() {
    let entries = ["02a-transactions", "02b-pessimistic-locks-in-log"].into_iter().flat_map(raft_messages);
    let entries = entries.flat_map(|message| message.entries).filter(|entry| entry.entry_type == 0);
    let requests = entries.flat_map(|entry| RaftCmdRequest::decode(entry.data).unwrap().requests);
    let mut kinds = BTreeSet::new();
    for put in requests.filter_map(|request| request.put) {
        let again = match put.cf.as_str() {
            "write" => Write::parse(&put.value).unwrap().encode(),
            "lock" => LockRecord::parse(&put.value).unwrap().encode(),
            _ => continue,
        };
        assert_eq!(hex::encode(again), hex::encode(&put.value));
        kinds.insert(put.value[0]);
    }
    assert!(kinds.iter().eq(b"DHLPRS"));
}

#[test]
fn read_index_contexts_are_written_back_byte_for_byte() {
    let mut replies = Vec::new();
    for message in raft_messages("04-read-index") {
        let Some(context) = message.entries.first().map(|entry| &entry.data) else { continue };
        if message.msg_type() == MessageType::MsgReadIndex {
            assert_eq!(Request::parse(context).unwrap().encode(), *context);
        } else if message.msg_type() == MessageType::MsgReadIndexResp {
            let reply = Reply::parse(context).unwrap();
            assert_eq!(reply.encode(), *context);
            replies.push(reply);
        }
    }
    assert!(replies.iter().any(|reply| reply.locked.is_some()));
    assert!(replies.iter().any(|reply| reply.no_memory_lock_ts.is_some()));
}
