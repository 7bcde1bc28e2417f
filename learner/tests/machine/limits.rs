//! What does not fit: transactions larger than memory, a full disk, and a copy that is held back.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, StringViewArray};
use tideline_cluster::IssuedTs;
use tideline_codec::key;
use tideline_codec::mvcc::{Lock, LockKind, Write, WriteKind};
use tideline_codec::row::{RowEncoder, RowFormat};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_columnar::{HandleRange, TableId};
use tideline_learner::CopyLimit;
use tideline_learner::machine::{Effect, Read};
use tideline_proto::eraftpb::{Message, MessageType};
use tideline_proto::raft_cmdpb::{CmdType, DeleteRequest, Request};
use tideline_safets::Timestamp;

use crate::harness::Learner;
use crate::leader::{Leader, STORE, put, row_key};
use crate::scripts::{asks_for_a_snapshot, assert_fails, read};

/// The harness gives deltas this much, and transactions a quarter of it.
const DELTA_BYTES: usize = 1 << 20;
const ROWS: i64 = 400;
const ROW_BYTES: usize = 10_000;
const START_TS: u64 = 15;

fn wide_table() -> TableInfo {
    let columns = [(1, "id", TypeCode::BIGINT), (2, "v", TypeCode::BIGINT), (3, "note", TypeCode::TEXT)];
    TableInfo::new(
        1,
        "t",
        columns.map(|(id, name, code)| ColumnInfo::new(id, name, FieldType::new(code))).into(),
        &[0],
    )
}

fn versioned(handle: i64, ts: u64) -> Vec<u8> {
    let mut key = row_key(1, handle);
    key::append_ts(&mut key, ts);
    key
}

/// A long row whose value is minus its handle.
fn prewrite(handle: i64) -> Vec<Request> {
    let number: ArrayRef = Arc::new(Int64Array::from(vec![-handle]));
    let arrays = [number.clone(), number, Arc::new(StringViewArray::from(vec!["x".repeat(ROW_BYTES)]))];
    let mut row = Vec::new();
    RowEncoder::new(&wide_table(), &arrays, RowFormat::V2).unwrap().encode_into(0, &mut row);
    let lock = Lock::new(LockKind::Put, b"primary", START_TS, 3000).encode();
    vec![put("default", (versioned(handle, START_TS), row)), put("lock", (row_key(1, handle), lock))]
}

/// Each lock goes before its version comes, the order that is hardest to apply in steps.
fn commit(handles: std::ops::Range<i64>) -> Vec<Request> {
    let one = |handle| {
        let delete = Some(DeleteRequest { cf: "lock".into(), key: row_key(1, handle).into() });
        let unlock = Request { cmd_type: CmdType::Delete.into(), delete, ..Request::default() };
        [unlock, put("write", (versioned(handle, 20), Write::new(WriteKind::Put, START_TS, None).encode()))]
    };
    handles.flat_map(one).collect()
}

fn committed_rows() -> Result<Vec<(i64, Option<i64>)>, String> {
    Ok((0..ROWS).map(|handle| (handle, Some(-handle))).collect())
}

fn empty_region() -> (Learner, Leader) {
    let (mut learner, leader) = (Learner::new(STORE, &[wide_table()]), Leader::new(1));
    learner.receive_snapshot(&leader.snapshot(Vec::new())).unwrap();
    (learner, leader)
}

/// A transaction of 4 MB, prewritten in no order.
fn prewritten() -> (Learner, Leader) {
    let (mut learner, mut leader) = empty_region();
    for step in 0..ROWS {
        learner.receive(leader.write(prewrite(step * 7 % ROWS))).unwrap();
        assert!(learner.machine.transaction_bytes().held <= DELTA_BYTES / 4);
    }
    assert!(learner.machine.transaction_bytes().spilled > 3 * DELTA_BYTES as u64);
    (learner, leader)
}

#[test]
fn a_spilled_transaction_survives_a_split_a_restart_and_a_merge_and_leaves_no_file() {
    let (mut learner, mut parent) = prewritten();
    let (entry, mut child) = parent.split(row_key(1, 150), 7);
    learner.receive(entry).unwrap();
    learner.save();
    let mut learner = learner.restart();
    learner.receive(child.write(commit(0..100))).unwrap();
    assert_fails(read(&mut learner, &[&parent, &child], &wide_table(), 30), &["start_ts 15"]);
    parent.merge(child).into_iter().for_each(|entry| learner.receive(entry).unwrap());
    learner.receive(parent.write(commit(100..ROWS))).unwrap();
    assert_eq!(read(&mut learner, &[&parent], &wide_table(), 30), committed_rows());
    learner.save();
    assert_eq!(learner.disks.transactions.list().unwrap(), [""; 0]);
}

#[test]
fn one_entry_that_commits_more_than_fits_is_applied_in_steps_across_a_restart() {
    let (mut learner, mut leader) = prewritten();
    assert_fails(read(&mut learner, &[&leader], &wide_table(), 30), &["start_ts 15"]);
    learner.save();
    learner.machine.receive(leader.write(commit(0..ROWS))).unwrap();
    // With its checkpoint held up, apply has to stop in the middle of the entry.
    for _ in 0..100 {
        learner.machine.drive().unwrap();
    }
    assert!((2 * DELTA_BYTES..3 * DELTA_BYTES).contains(&learner.machine.columns().unflushed_bytes()));
    let mut checkpoints = 0;
    for effect in learner.machine.take_effects() {
        if let Effect::Checkpoint(mut checkpoint) = effect {
            checkpoint.write().unwrap();
            checkpoints += 1;
        }
    }
    assert_eq!(checkpoints, 1);
    let read_ts = IssuedTs::vouch_for(Timestamp(30));
    let late = Read { table: TableId(1), handles: HandleRange::all(), read_ts, deadline: Duration::ZERO };
    learner.machine.read(late);
    let answer = learner.machine.take_effects().pop();
    assert!(matches!(answer, Some(Effect::Answer(_, Err(_)))), "a read passed an unfinished commit");
    assert_eq!(read(&mut learner.restart(), &[&leader], &wide_table(), 30), committed_rows());
}

#[test]
fn a_damaged_spill_stops_its_region_until_a_snapshot() {
    let (mut learner, mut leader) = prewritten();
    let files = learner.disks.transactions.clone();
    let spill = files.list().unwrap().into_iter().find(|name| name.ends_with(".spill")).unwrap();
    files.remove(&spill).unwrap();
    learner.receive(leader.write(commit(0..ROWS))).unwrap();
    assert!(asks_for_a_snapshot(&learner));
    assert_fails(read(&mut learner, &[&leader], &wide_table(), 30), &["region 1", &spill, "damaged"]);
}

#[test]
fn a_full_disk_takes_no_entry_or_snapshot_until_there_is_room() {
    let (mut learner, mut leader) = empty_region();
    let entries = [leader.write((0..ROWS).flat_map(prewrite).collect()), leader.write(commit(0..ROWS))];
    learner.machine.set_disk_full(true);
    learner.sent.clear();
    entries.iter().for_each(|entry| learner.receive(entry.clone()).unwrap());
    assert_eq!(learner.sent, []);
    assert_fails(learner.receive_snapshot(&leader.snapshot(Vec::new())), &["disk is full"]);
    assert_fails(read(&mut learner, &[&leader], &wide_table(), 30), &["needs entry 12"]);
    learner.machine.set_disk_full(false);
    entries.into_iter().for_each(|entry| learner.receive(entry).unwrap());
    assert_eq!(read(&mut learner, &[&leader], &wide_table(), 30), committed_rows());
}

#[test]
fn a_paused_copy_answers_only_the_leaders_of_regions_that_it_has() {
    let (mut learner, served) = empty_region();
    let mut answered = |is_paused| {
        learner.machine.limit_copy(CopyLimit { is_paused, bytes_per_second: None });
        learner.sent.clear();
        for leader in [&served, &Leader::new(2)] {
            let mut heartbeat = leader.envelope(MessageType::MsgHeartbeat, Message::default());
            (heartbeat.start_key, heartbeat.end_key) =
                (leader.region.start_key.clone(), leader.region.end_key.clone());
            learner.receive(heartbeat).unwrap();
        }
        Vec::from_iter(learner.sent.iter().map(|sent| sent.region_id))
    };
    assert_eq!(answered(true), [1]);
    assert_eq!(answered(false), [1, 2]);
}
