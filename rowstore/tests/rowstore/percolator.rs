//! The corners of the transaction protocol that a replica's lock resolution relies on.

use tideline_proto::kvrpcpb::*;
use tideline_rowstore::{Options, RowStore};

use crate::wire::{Leader, bytes};

async fn start(stores: usize) -> (RowStore, Leader) {
    let store = RowStore::start(Options { stores, ..Options::default() }).await.unwrap();
    let leader = Leader::of(&store, "").await;
    (store, leader)
}

async fn status(
    leader: &mut Leader,
    key: &str,
    lock_ts: u64,
    now: u64,
    force: bool,
) -> CheckTxnStatusResponse {
    let request = CheckTxnStatusRequest {
        context: leader.context.clone(),
        primary_key: bytes(key),
        lock_ts,
        caller_start_ts: now,
        current_ts: now,
        rollback_if_not_exist: force,
        verify_is_primary: true,
        ..Default::default()
    };
    leader.grpc.kv_check_txn_status(request).await.unwrap().into_inner()
}

fn async_commit(secondaries: &[&str]) -> PrewriteRequest {
    PrewriteRequest {
        use_async_commit: true,
        secondaries: secondaries.iter().map(|key| bytes(key)).collect(),
        ..Default::default()
    }
}

#[tokio::test]
async fn a_reader_pushes_a_transaction_only_if_it_has_a_min_commit_ts() {
    let (store, mut leader) = start(1).await;
    let (fixed_ts, start_ts) = (store.timestamp(), store.timestamp());
    leader.prewrite(fixed_ts, &[("fixed", "v")], Default::default()).await;
    leader
        .prewrite(
            start_ts,
            &[("a", "v"), ("b", "v")],
            PrewriteRequest { min_commit_ts: start_ts + 1, ..Default::default() },
        )
        .await;
    let read_ts = store.timestamp();
    assert_eq!(leader.get("a", read_ts).await.error.unwrap().locked.unwrap().lock_version, start_ts);

    let unmoved = status(&mut leader, "fixed", fixed_ts, read_ts, false).await;
    assert_eq!((unmoved.action(), unmoved.lock_ttl), (Action::NoAction, 60_000));
    assert!(
        status(&mut leader, "b", start_ts, read_ts, false).await.error.unwrap().primary_mismatch.is_some()
    );
    assert_eq!(status(&mut leader, "a", start_ts, read_ts, false).await.action(), Action::MinCommitTsPushed);
    assert!(leader.get("a", read_ts).await.not_found);
    assert!(leader.get("b", read_ts).await.error.is_some(), "secondaries are not pushed");
    let mut informed = leader.clone();
    informed.context.as_mut().unwrap().resolved_locks.push(start_ts);
    assert!(informed.get("b", read_ts).await.not_found);

    assert!(leader.commit(start_ts, "a", read_ts).await.unwrap().commit_ts_expired.is_some());
    let commit_ts = store.timestamp();
    assert_eq!(leader.commit(start_ts, "a", commit_ts).await, None);
    assert_eq!(status(&mut leader, "a", start_ts, commit_ts, false).await.commit_version, commit_ts);
    informed.context.as_mut().unwrap().committed_locks.push(start_ts);
    assert_eq!(informed.get("b", commit_ts).await.value, "v");
}

#[tokio::test]
async fn a_rollback_stops_a_late_prewrite_even_on_top_of_a_commit() {
    let (store, mut leader) = start(1).await;
    let commit_ts = leader.put(store.timestamp(), "key", "kept").await;
    for start_ts in [commit_ts, commit_ts + 10] {
        assert!(
            status(&mut leader, "key", start_ts, start_ts, false)
                .await
                .error
                .unwrap()
                .txn_not_found
                .is_some()
        );
        assert_eq!(
            status(&mut leader, "key", start_ts, start_ts, true).await.action(),
            Action::LockNotExistRollback
        );
        assert_eq!(status(&mut leader, "key", start_ts, start_ts, false).await, Default::default());
        assert!(
            leader.prewrite(start_ts, &[("key", "late")], Default::default()).await.errors[0]
                .conflict
                .is_some()
        );
        assert_eq!(leader.get("key", start_ts).await.value, "kept");
    }
}

#[tokio::test]
async fn an_async_commit_stays_above_reads_and_is_decided_by_its_secondaries() {
    let (store, mut leader) = start(1).await;
    let (start_ts, read_ts) = (store.timestamp(), store.timestamp() + 100);
    assert!(leader.get("other", read_ts).await.not_found);
    for _repeat in 0..2 {
        let response = leader.prewrite(start_ts, &[("a", "v"), ("b", "v")], async_commit(&["b", "c"])).await;
        assert_eq!(response.min_commit_ts, read_ts + 1);
        assert!(leader.get("a", read_ts).await.not_found);
        assert!(leader.get("a", read_ts + 1).await.error.is_some());
    }
    let expired = status(&mut leader, "a", start_ts, u64::MAX, true).await;
    assert_eq!(expired.lock_info.unwrap().secondaries, ["b", "c"]);

    let mut check = async |key| {
        let request = CheckSecondaryLocksRequest {
            context: leader.context.clone(),
            keys: vec![bytes(key)],
            start_version: start_ts,
        };
        leader.grpc.kv_check_secondary_locks(request).await.unwrap().into_inner()
    };
    assert_eq!(check("b").await.locks[0].min_commit_ts, read_ts + 1);
    assert_eq!(check("c").await, Default::default());
    let late = PrewriteRequest { primary_lock: bytes("a"), ..async_commit(&[]) };
    assert!(leader.prewrite(start_ts, &[("c", "v")], late).await.errors[0].conflict.is_some());
}

#[tokio::test]
async fn a_heartbeat_keeps_a_lock_alive_and_cleanup_ends_it() {
    let (store, mut leader) = start(1).await;
    let (start_version, context) = (store.timestamp(), leader.context.clone());
    leader.prewrite(start_version, &[("key", "v")], Default::default()).await;
    let beat = TxnHeartBeatRequest {
        context: context.clone(),
        primary_lock: bytes("key"),
        start_version,
        advise_lock_ttl: 90_000,
    };
    assert_eq!(leader.grpc.kv_txn_heart_beat(beat).await.unwrap().into_inner().lock_ttl, 90_000);
    let mut cleanup = async |current_ts| {
        let request =
            CleanupRequest { context: context.clone(), key: bytes("key"), start_version, current_ts };
        leader.grpc.kv_cleanup(request).await.unwrap().into_inner()
    };
    assert!(cleanup(start_version + (70_000 << 18)).await.error.unwrap().locked.is_some());
    assert_eq!(cleanup(0).await, Default::default());
    assert!(leader.get("key", store.timestamp()).await.not_found);
}

#[tokio::test]
async fn pessimistic_locks_survive_a_split_a_transfer_and_a_merge() {
    let (store, mut stale) = start(3).await;
    assert_eq!(stale.pessimistic_lock(store.timestamp(), "a").await, Default::default());
    store.split(b"m").await.unwrap();
    assert!(stale.get("z", 1).await.region_error.unwrap().epoch_not_match.is_some());
    let mut right = Leader::of(&store, "z").await;
    assert!(right.get("a", 1).await.region_error.unwrap().key_not_in_region.is_some());

    let [left, target] = [0, 1].map(|index| store.regions()[index].region.clone().unwrap());
    let mut deposed = Leader::of(&store, "a").await;
    store.transfer_leader(left.id, left.peers[2].store_id).await.unwrap();
    crate::eventually(async || {
        deposed.get("a", 1).await.region_error.unwrap().not_leader.unwrap().leader == Some(left.peers[2])
    })
    .await;
    assert_eq!(
        Leader::of(&store, "a").await.pessimistic_lock(store.timestamp(), "b").await,
        Default::default()
    );
    store.merge(left.id, target.id).await.unwrap();
    for key in ["a", "b"] {
        assert!(
            Leader::of(&store, key).await.pessimistic_lock(store.timestamp(), key).await.errors[0]
                .locked
                .is_some()
        );
    }
}

#[tokio::test]
async fn a_merge_whose_target_splits_first_is_rolled_back_and_tried_again() {
    for attempt in 0.. {
        assert!(attempt < 50, "the merge never lost its race");
        let (store, mut leader) = start(3).await;
        leader.put(store.timestamp(), "z", "kept").await;
        store.split(b"m").await.unwrap();
        let region = |index: usize| store.regions()[index].region.clone().unwrap();
        let (target, source) = (region(0), region(1));
        let mut leader = Leader::of(&store, "a").await;
        crate::eventually(async || leader.get("a", 1).await.not_found).await;
        let (split, merged) = tokio::join!(store.split(b"f"), store.merge(source.id, target.id));
        split.and(merged).unwrap();
        assert_eq!(Leader::of(&store, "z").await.get("z", store.timestamp()).await.value, "kept");
        // PrepareMerge, RollbackMerge, PrepareMerge and CommitMerge each raise the version.
        if region(1).region_epoch.unwrap().version >= source.region_epoch.unwrap().version + 4 {
            return;
        }
    }
}
