//! The traps of on-demand safe-ts, and input that is malformed, stale or ahead of its schema.

use std::time::Duration;

use prost::Message as _;
use tideline_codec::read_index::Reply;
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_learner::machine::Effect;
use tideline_proto::eraftpb::{Message, MessageType};
use tideline_proto::kvrpcpb::{CheckLeaderRequest, LeaderInfo, LockInfo, ReadState};
use tideline_proto::raft_serverpb::ExtraMessageType;
use tideline_safets::{RegionId, Timestamp};

use crate::harness::{DEADLINE, Learner, rows, table};
use crate::leader::{Leader, STORE, answer_read_indexes, prewrite, put, row, row_key, version};

/// A learner with tables 1 and 2, each in one region that holds row 1 with the value 10 since timestamp 10.
fn joined() -> (Learner, Leader, Leader) {
    let mut learner = Learner::new(STORE, &[table(1), table(2)]);
    let [first, second] = [1, 2].map(|id| {
        let leader = Leader::new(id);
        learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(id, 1, 10)]))).unwrap();
        leader
    });
    (learner, first, second)
}

/// A commit whose value is its timestamp.
fn good(id: i64, handle: i64, commit_ts: u64) -> (Vec<u8>, Vec<u8>) {
    version(id, handle, commit_ts, &row(&table(id), commit_ts.cast_signed()))
}

/// The handle and last BIGINT of each row, or the error, by the deadline.
pub fn read(
    learner: &mut Learner,
    leaders: &[&Leader],
    table: &TableInfo,
    read_ts: u64,
) -> Result<Vec<(i64, Option<i64>)>, String> {
    let id = learner.start_read(table.id, read_ts);
    answer_read_indexes(learner, leaders);
    learner.wait(DEADLINE);
    let view = learner.answer(id).unwrap().map_err(|error| error.to_string())?;
    let last = table.columns.iter().rposition(|column| column.field_type.is_integer()).unwrap();
    Ok(rows(&view, table, read_ts).iter().map(|row| (row[0].as_i64().unwrap(), row[last].as_i64())).collect())
}

pub fn asks_for_a_snapshot(learner: &Learner) -> bool {
    learner.sent.iter().any(|sent| sent.message.as_ref().is_some_and(|message| message.request_snapshot > 0))
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug, E: ToString>(outcome: Result<T, E>, words: &[&str]) {
    let error = outcome.map_err(|error| error.to_string()).unwrap_err();
    assert!(words.iter().all(|word| error.contains(word)), "{error:?} lacks one of {words:?}");
}

#[test]
fn a_read_with_no_answer_from_its_leader_fails_and_names_the_region() {
    let (mut learner, ..) = joined();
    assert_fails(read(&mut learner, &[], &table(1), 20), &["region 1", "no answer from its leader"]);
}

#[test]
fn a_read_behind_a_lock_fails_and_names_the_transaction() {
    let (mut learner, mut leader, _) = joined();
    learner.receive(leader.write(vec![prewrite(1, 1, 15)])).unwrap();
    assert_fails(read(&mut learner, &[&leader], &table(1), 20), &["region 1", "start_ts 15"]);
    assert_eq!(read(&mut learner, &[], &table(1), 14), Ok(vec![(1, Some(10))]));
}

#[test]
fn check_leader_serves_a_read_once_its_index_is_applied_and_with_no_round() {
    let (mut learner, mut leader, _) = joined();
    let read_state = Some(ReadState { applied_index: leader.index + 1, safe_ts: 30 });
    let info = LeaderInfo {
        region_id: 1,
        region_epoch: leader.region.region_epoch,
        read_state,
        ..Default::default()
    };
    learner.machine.check_leader(&CheckLeaderRequest { regions: vec![info], ts: 99 });
    assert_fails(read(&mut learner, &[], &table(1), 30), &["region 1"]);
    learner.receive(leader.write(vec![put("write", good(1, 2, 25))])).unwrap();
    learner.sent.clear();
    assert_eq!(read(&mut learner, &[], &table(1), 30), Ok(vec![(1, Some(10)), (2, Some(25))]));
    let id = learner.start_read(1, 30);
    assert!(learner.answer(id).is_some() && learner.read_index_requests().is_empty());
    assert_fails(read(&mut learner, &[], &table(1), 31), &["its safe-ts is 30"]);
}

#[test]
fn a_round_that_meets_a_memory_lock_is_repeated_at_the_same_timestamp() {
    let (mut learner, leader, _) = joined();
    let id = learner.start_read(1, 20);
    let [(envelope, first)] = learner.read_index_requests().try_into().unwrap();
    let range = &first.read.as_ref().unwrap().key_ranges[0];
    assert_eq!((&range.start_key, &range.end_key), (&leader.region.start_key, &leader.region.end_key));
    let locked = Reply { id: first.id, locked: Some(LockInfo::default()), no_memory_lock_ts: None };
    learner.receive(leader.reply(&envelope, &locked)).unwrap();
    learner.wait(Duration::from_millis(5));
    assert!(learner.answer(id).is_none());
    let [(envelope, second)] = learner.read_index_requests().try_into().unwrap();
    assert!(second.id != first.id && second.read == first.read);
    learner.receive(leader.reply(&envelope, &Reply { id: second.id, locked: None, ..locked })).unwrap();
    assert!(learner.answer(id).unwrap().is_ok());
}

#[test]
fn a_round_overtaken_by_a_split_confirms_nothing() {
    let (mut learner, mut parent, _) = joined();
    let id = learner.start_read(1, 30);
    let [(envelope, request)] = learner.read_index_requests().try_into().unwrap();
    let (split, mut child) = parent.split(row_key(1, 5), 3);
    let first_append = child.write(vec![put("write", good(1, 1, 25))]);
    learner
        .receive(parent.reply(&envelope, &Reply { id: request.id, locked: None, no_memory_lock_ts: None }))
        .unwrap();
    learner.receive(first_append).unwrap();
    learner.receive(split).unwrap();
    assert!(learner.answer(id).is_none());
    answer_read_indexes(&mut learner, &[&parent, &child]);
    let view = learner.answer(id).unwrap().unwrap();
    assert_eq!(rows(&view, &table(1), 30)[0][1], 25);
}

#[test]
fn a_split_childs_acknowledged_log_survives_a_restart_before_any_checkpoint() {
    let (mut learner, mut parent, _) = joined();
    learner.receive(parent.write(vec![prewrite(1, 2, 40)])).unwrap();
    let (split, mut child) = parent.split(row_key(1, 5), 3);
    learner.receive(split).unwrap();
    learner.receive(child.write(vec![put("write", good(1, 1, 25))])).unwrap();
    let mut learner = learner.restart();
    assert_eq!(read(&mut learner, &[&parent, &child], &table(1), 30), Ok(vec![(1, Some(25))]));
    assert_fails(read(&mut learner, &[&parent, &child], &table(1), 50), &["region 3", "start_ts 40"]);
}

#[test]
fn a_replayed_merge_waits_for_the_split_that_made_its_source() {
    let (mut learner, mut parent) = (Learner::new(STORE, &[table(2)]), Leader::new(2));
    learner.receive_snapshot(&parent.snapshot(Leader::sst(&[good(2, 6, 10)]))).unwrap();
    // The target has the lower id, so its log is replayed first.
    let (split, mut target) = parent.split(row_key(2, 5), 1);
    learner.receive(split).unwrap();
    learner.save();
    let (split, source) = parent.split(row_key(2, 7), 3);
    for entry in [split].into_iter().chain(target.merge(source)) {
        learner.receive(entry).unwrap();
    }
    let mut learner = learner.restart();
    assert_eq!(read(&mut learner, &[&target, &parent], &table(2), 30), Ok(vec![(6, Some(10))]));
}

#[test]
fn a_peer_left_with_uncommitted_entries_asks_for_the_commit() {
    let (mut learner, mut leader, _) = joined();
    let mut append = leader.write(vec![put("write", good(1, 2, 25))]);
    append.message.as_mut().unwrap().commit -= 1;
    learner.receive(append).unwrap();
    learner.sent.clear();
    learner.wait(Duration::from_millis(10));
    let kinds: Vec<_> = learner.sent.iter().map(|sent| sent.message.as_ref().unwrap().msg_type()).collect();
    assert_eq!(kinds, [MessageType::MsgReadIndex]);

    let mut learner = learner.restart();
    learner.wait(Duration::from_millis(10));
    let kinds: Vec<_> = learner.sent.iter().map(|sent| sent.extra_msg.as_ref().unwrap().r#type()).collect();
    assert_eq!(kinds, [ExtraMessageType::MsgRegionWakeUp], "with no leader known, it wakes the region");
}

#[test]
fn entries_that_fail_on_tikv_change_nothing() {
    let (mut learner, mut leader, _) = joined();
    let mut stale = leader.command(vec![put("write", good(1, 2, 20))]);
    stale.header.as_mut().unwrap().region_epoch.as_mut().unwrap().version -= 1;
    learner.receive(leader.entry(stale.encode_to_vec())).unwrap();
    learner.receive(leader.write(vec![put("write", good(1, 3, 21)), put("write", good(2, 3, 21))])).unwrap();
    learner.receive(leader.write(vec![put("write", good(1, 4, 22))])).unwrap();
    assert_eq!(read(&mut learner, &[&leader], &table(1), 30), Ok(vec![(1, Some(10)), (4, Some(22))]));
}

#[test]
fn an_undecodable_entry_stops_its_table_until_a_snapshot_and_no_other() {
    let (mut learner, mut leader, other) = joined();
    learner.receive(leader.entry(vec![0xff; 9])).unwrap();
    learner.receive(leader.write(vec![put("write", good(1, 2, 20))])).unwrap();
    assert!(asks_for_a_snapshot(&learner));
    learner.save();
    let mut learner = learner.restart();
    assert_fails(
        read(&mut learner, &[&leader], &table(1), 30),
        &["region 1", "entry 11", "malformed Raft command"],
    );
    assert_eq!(read(&mut learner, &[&other], &table(2), 30), Ok(vec![(1, Some(10))]));
    learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(1, 2, 20)]))).unwrap();
    assert_eq!(read(&mut learner, &[&leader], &table(1), 30), Ok(vec![(2, Some(20))]));
}

#[test]
fn a_malformed_row_or_record_stops_its_table_and_asks_for_one_snapshot_only() {
    let garbage = [version(1, 2, 20, &[0x80, 0, 9]), (good(1, 2, 20).0, b"?".to_vec())];
    for (bad, cause) in garbage.into_iter().zip(["malformed row", "malformed write record"]) {
        let (mut learner, mut leader, other) = joined();
        learner.receive(leader.write(vec![put("write", bad.clone())])).unwrap();
        assert!(asks_for_a_snapshot(&learner));
        assert_fails(read(&mut learner, &[&leader], &table(1), 30), &["region 1", "entry 11", cause]);
        learner.receive_snapshot(&leader.snapshot(Leader::sst(std::slice::from_ref(&bad)))).unwrap();
        learner.sent.clear();
        learner.receive(leader.write(vec![put("write", bad)])).unwrap();
        assert!(!asks_for_a_snapshot(&learner));
        assert_fails(read(&mut learner, &[&leader], &table(1), 30), &["stopped serving", "region 1", cause]);
        assert_eq!(read(&mut learner, &[&other], &table(2), 30), Ok(vec![(1, Some(10))]));
    }
}

#[test]
fn a_damaged_snapshot_is_refused_with_its_region_and_cause() {
    let (mut learner, leader) = (Learner::new(STORE, &[table(1)]), Leader::new(1));
    let sound = Leader::sst(&[good(1, 1, 10)]);
    let mut flipped = sound.clone();
    flipped[3] ^= 1;

    let mut chunks = leader.snapshot(sound.clone());
    chunks[1].data = flipped.clone().into();
    assert_fails(learner.receive_snapshot(&chunks), &["region 1", "write file fails its checksum"]);
    chunks[1].data = sound[1..].to_vec().into();
    assert_fails(learner.receive_snapshot(&chunks), &["region 1", "ends before"]);
    chunks[1].data = [&sound[..], &[0]].concat().into();
    assert_fails(learner.receive_snapshot(&chunks), &["region 1", "longer"]);
    assert_fails(
        learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(2, 1, 10)]))),
        &["region 1", "outside"],
    );
    assert_fails(learner.receive_snapshot(&leader.snapshot(flipped)), &["region 1", "checksum"]);
    assert_fails(read(&mut learner, &[&leader], &table(1), 30), &["region 1", "snapshot failed", "checksum"]);

    learner.receive_snapshot(&leader.snapshot(sound)).unwrap();
    assert_eq!(read(&mut learner, &[&leader], &table(1), 30), Ok(vec![(1, Some(10))]));
}

#[test]
fn a_lost_file_of_locks_stops_only_the_regions_that_had_some_until_a_snapshot() {
    let (mut learner, mut leader, other) = joined();
    learner.receive(leader.write(vec![prewrite(1, 1, 15)])).unwrap();
    learner.save();
    let files = learner.disks.transactions.clone();
    files.create(&files.list().unwrap()[0]).unwrap().append(&[1; 1000]).unwrap();
    let mut learner = learner.restart();
    learner.save();
    let mut learner = learner.restart();
    assert_fails(
        read(&mut learner, &[&leader], &table(1), 30),
        &["region 1", "open transactions", "checksum"],
    );
    assert_eq!(read(&mut learner, &[&other], &table(2), 30), Ok(vec![(1, Some(10))]));
    learner.receive(leader.envelope(MessageType::MsgHeartbeat, Message::default())).unwrap();
    learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(1, 2, 20)]))).unwrap();
    assert_eq!(read(&mut learner, &[&leader], &table(1), 30), Ok(vec![(2, Some(20))]));
}

#[test]
fn a_lost_peer_wakes_the_leader_that_names_it() {
    let (mut learner, lost) = (joined().0, Leader::new(3));
    let regions = vec![LeaderInfo { region_id: 3, ..LeaderInfo::default() }];
    learner.machine.check_leader(&CheckLeaderRequest { regions, ts: 1 });
    assert!(matches!(learner.machine.take_effects()[..], [Effect::AskPd(RegionId(3))]));
    learner.machine.reported(&lost.region);
    learner.settle();
    let sent = learner.sent.pop().unwrap();
    assert_eq!([sent.to_peer, sent.from_peer].map(Option::unwrap), lost.region.peers[..]);
    assert_eq!(sent.extra_msg.unwrap().r#type(), ExtraMessageType::MsgRegionWakeUp);
}

#[test]
fn a_malformed_message_is_refused_with_its_region_and_cause() {
    let (mut learner, mut leader, _) = joined();
    let sound = leader.write(vec![put("write", good(1, 2, 20))]);
    let mut damaged = [sound.clone(), sound.clone(), sound.clone(), sound.clone()];
    damaged[0].region_epoch = None;
    damaged[1].to_peer.as_mut().unwrap().store_id += 1;
    damaged[2].message.as_mut().unwrap().entries[0].index += 1;
    damaged[3].message.as_mut().unwrap().log_term = 0;
    for (message, cause) in
        damaged.into_iter().zip(["epoch", "for store 9", "cannot follow", "impossible terms"])
    {
        assert_fails(learner.receive(message), &["region 1", cause]);
    }
    learner.receive(sound).unwrap();
    assert_eq!(read(&mut learner, &[&leader], &table(1), 30), Ok(vec![(1, Some(10)), (2, Some(20))]));
}

#[test]
fn a_commit_beyond_the_log_asks_for_a_snapshot_and_an_old_leader_gets_no_reply() {
    let (mut learner, leader, _) = joined();
    learner.sent.clear();
    let mut heartbeat =
        leader.envelope(MessageType::MsgHeartbeat, Message { commit: 99, ..Message::default() });
    learner.receive(heartbeat.clone()).unwrap();
    assert!(asks_for_a_snapshot(&learner));
    learner.sent.clear();
    heartbeat.message.as_mut().unwrap().term -= 1;
    learner.receive(heartbeat).unwrap();
    assert_eq!(learner.sent, []);
}

#[test]
fn a_peer_that_was_lost_comes_back_by_a_snapshot() {
    let (mut learner, leader) = (Learner::new(STORE, &[table(1)]), Leader::new(1));
    learner
        .receive(leader.envelope(MessageType::MsgHeartbeat, Message { commit: 10, ..Message::default() }))
        .unwrap();
    assert!(asks_for_a_snapshot(&learner));
    learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(1, 1, 10)]))).unwrap();
    assert_eq!(read(&mut learner, &[&leader], &table(1), 30), Ok(vec![(1, Some(10))]));
}

#[test]
fn a_row_ahead_of_its_schema_is_kept_raw_across_a_restart() {
    let (mut learner, mut leader, _) = joined();
    let mut widened = table(1);
    widened
        .columns
        .push(ColumnInfo { offset: 7, ..ColumnInfo::new(8, "added", FieldType::new(TypeCode::BIGINT)) });
    learner.receive(leader.write(vec![put("write", version(1, 2, 20, &row(&widened, 7)))])).unwrap();
    learner.save();
    let mut learner = learner.restart();
    assert!(learner.wants_schema);
    assert_eq!(read(&mut learner, &[&leader], &table(1), 19), Ok(vec![(1, Some(10))]));
    assert_fails(read(&mut learner, &[&leader], &table(1), 20), &["region 1", "schema"]);
    learner.layouts.learn(&widened);
    learner.machine.schema_confirmed();
    assert_eq!(read(&mut learner, &[&leader], &widened, 20), Ok(vec![(1, None), (2, Some(7))]));
}

#[test]
fn rows_of_a_table_that_was_unknown_are_never_taken_for_none() {
    let (mut learner, leader) = (Learner::new(STORE, &[]), Leader::new(1));
    learner.layouts.confirm(Timestamp(20));
    learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(1, 1, 10)]))).unwrap();
    assert!(!asks_for_a_snapshot(&learner));
    learner.layouts.learn(&table(1));
    let id = learner.start_read(1, 30);
    assert!(asks_for_a_snapshot(&learner));
    answer_read_indexes(&mut learner, &[&leader]);
    assert!(learner.answer(id).is_none());
    learner.receive_snapshot(&leader.snapshot(Leader::sst(&[good(1, 1, 10)]))).unwrap();
    answer_read_indexes(&mut learner, &[&leader]);
    assert_eq!(rows(&learner.answer(id).unwrap().unwrap(), &table(1), 30).len(), 1);
}

#[test]
fn a_lagging_region_with_no_rows_yet_holds_back_the_collection_of_its_table() {
    let (mut learner, mut right) = (Learner::new(STORE, &[table(1)]), Leader::new(1));
    let (_, left) = right.split(row_key(1, 5), 3);
    learner.receive_snapshot(&right.snapshot(Leader::sst(&[good(1, 7, 10)]))).unwrap();
    learner.receive_snapshot(&left.snapshot(Vec::new())).unwrap();
    assert!(read(&mut learner, &[&left, &right], &table(1), 15).is_ok());
    assert_fails(read(&mut learner, &[&right], &table(1), 30), &["region 3"]);
    assert_eq!(
        learner.machine.collect(Timestamp(25)).limit(tideline_columnar::TableId(table(1).id)),
        Timestamp(15)
    );
}

#[test]
fn a_late_snapshot_does_not_take_back_acknowledged_entries() {
    let (mut learner, mut leader, _) = joined();
    learner.receive(leader.entry(vec![0xff; 9])).unwrap();
    let late = leader.snapshot(Leader::sst(&[good(1, 1, 10)]));
    let mut learner = learner.restart();
    let mut append = leader.write(vec![put("write", good(1, 2, 20))]);
    append.message.as_mut().unwrap().commit -= 1;
    learner.receive(append).unwrap();
    learner.receive_snapshot(&late).unwrap();
    learner.sent.clear();
    learner.receive(leader.envelope(MessageType::MsgHeartbeat, Message::default())).unwrap();
    assert_eq!(learner.sent[0].message.as_ref().unwrap().reject_hint, leader.index);
}

#[test]
fn a_read_below_the_collected_history_is_refused_also_after_a_restart() {
    let (mut learner, leader, _) = joined();
    assert!(read(&mut learner, &[&leader], &table(1), 30).is_ok());
    learner.machine.collect(Timestamp(25));
    learner.save();
    let mut learner = learner.restart();
    assert_fails(read(&mut learner, &[&leader], &table(1), 24), &["too old", "region 1", "25"]);
    assert_eq!(read(&mut learner, &[&leader], &table(1), 25), Ok(vec![(1, Some(10))]));
}
