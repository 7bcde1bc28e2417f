//! The official client against the stand-in.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tideline_rowstore::{Error, Options, RowStore};
use tikv_client::{CheckLevel, Timestamp, TimestampExt, Transaction, TransactionClient, TransactionOptions};

use crate::wire::Leader;
use crate::{eventually, start};

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

fn protocols() -> Vec<TransactionOptions> {
    [TransactionOptions::new_optimistic(), TransactionOptions::new_pessimistic()]
        .into_iter()
        .flat_map(|plain| [plain.clone(), plain.clone().use_async_commit(), plain.try_one_pc()])
        .map(|options| options.drop_check(CheckLevel::None))
        .collect()
}

async fn begin(client: &TransactionClient, protocol: usize) -> Transaction {
    client.begin_with_options(protocols().swap_remove(protocol)).await.unwrap()
}

async fn scan(client: &TransactionClient, at: Timestamp) -> tikv_client::Result<Rows> {
    let mut snapshot = client.snapshot(at, protocols().swap_remove(0));
    Ok(snapshot.scan(Vec::new().., u32::MAX).await?.map(|pair| (pair.0.into(), pair.1)).collect())
}

async fn scan_now(client: &TransactionClient) -> Rows {
    scan(client, client.current_timestamp().await.unwrap()).await.unwrap()
}

#[tokio::test]
async fn every_commit_protocol_leaves_the_history_of_a_model() {
    for stores in [1, 3] {
        let (store, client) = start(Options { stores, ..Options::default() }).await;
        store.split(&[10]).await.unwrap();
        let (rng, mut rows, mut history) =
            (&mut StdRng::seed_from_u64(stores as u64), Rows::new(), Vec::new());
        for round in 0..36 {
            let (mut txn, mut changed) = (begin(&client, round % 6).await, rows.clone());
            for _ in 0..rng.random_range(1..4) {
                let key = vec![rng.random_range(0..20)];
                assert_eq!(txn.get(key.clone()).await.unwrap().as_ref(), changed.get(&key));
                if let Some(&length) = [1, 255, 256, 20_000].get(rng.random_range(0..6)) {
                    txn.put(key.clone(), vec![round as u8; length]).await.unwrap();
                    changed.insert(key, vec![round as u8; length]);
                } else {
                    txn.delete(key.clone()).await.unwrap();
                    changed.remove(&key);
                }
            }
            if rng.random_ratio(1, 5) {
                txn.rollback().await.unwrap();
            } else {
                txn.commit().await.unwrap();
                rows = changed;
            }
            history.push((client.current_timestamp().await.unwrap(), rows.clone()));
        }
        for (at, rows) in history {
            assert!(scan(&client, at.clone()).await.unwrap() == rows, "{stores} stores at {at:?}");
            let mut snapshot = client.snapshot(at, protocols().swap_remove(0));
            let backwards = snapshot.scan_keys_reverse(vec![3]..vec![17], 5).await.unwrap().map(Vec::from);
            assert!(backwards.eq(rows.range(vec![3]..vec![17]).rev().take(5).map(|(key, _)| key.clone())));
            let found = snapshot.batch_get((0..20).map(|key| vec![key])).await.unwrap();
            assert!(found.map(|pair| (pair.0.into(), pair.1)).collect::<Rows>() == rows);
        }
    }
}

#[tokio::test]
async fn conflicting_transactions_do_not_both_commit() {
    let (_store, client) = start(Options::default()).await;
    let key = || "key".to_owned();
    for protocol in 0..3 {
        let (mut first, mut second) = (begin(&client, protocol).await, begin(&client, protocol).await);
        second.get(key()).await.unwrap();
        first.put(key(), "first").await.unwrap();
        second.put(key(), "second").await.unwrap();
        first.commit().await.unwrap();
        assert!(format!("{:?}", second.commit().await.unwrap_err()).contains("WriteConflict"));
    }
    let mut inserter = begin(&client, 0).await;
    inserter.insert(key(), "again").await.unwrap();
    assert!(format!("{:?}", inserter.commit().await.unwrap_err()).contains("AlreadyExist"));

    let (mut holder, mut waiter) = (begin(&client, 3).await, begin(&client, 3).await);
    assert_eq!(holder.get_for_update(key()).await.unwrap().unwrap(), b"first");
    assert!(waiter.get_for_update(key()).await.is_err());
    assert_eq!(scan_now(&client).await[&b"key"[..]], b"first", "a pessimistic lock stops no read");
    holder.put(key(), "held").await.unwrap();
    holder.commit().await.unwrap();
    assert_eq!(waiter.get_for_update(key()).await.unwrap().unwrap(), b"held");
}

#[tokio::test]
async fn readers_and_gc_settle_abandoned_transactions() {
    let (store, client) = start(Options::default()).await;
    let mut leader = Leader::of(&store, "").await;
    let keys: Vec<String> = (0..3000).map(|number| format!("half{number}")).collect();
    let puts: Vec<_> = keys.iter().map(|key| (&key[..], "committed")).collect();
    let start_ts = store.timestamp();
    leader.prewrite(start_ts, &puts, Default::default()).await;
    assert_eq!(leader.commit(start_ts, "half0", store.timestamp()).await, None);
    let long_ago = store.timestamp() - (3_600_000 << 18);
    leader.prewrite(long_ago, &[("expired", &"long".repeat(100))], Default::default()).await;
    let rows = scan_now(&client).await;
    assert_eq!((rows.len(), rows.get(&b"expired"[..])), (3000, None));

    let start_ts = store.timestamp();
    leader.prewrite(start_ts, &[("alive", "no")], Default::default()).await;
    assert!(client.gc(Timestamp::from_version(store.timestamp())).await.unwrap());
    assert!(leader.commit(start_ts, "alive", store.timestamp()).await.is_some());

    client.unsafe_destroy_range("half1".to_owned().."half:".to_owned()).await.unwrap();
    assert_eq!(scan_now(&client).await.len(), 1);
}

const ACCOUNTS: u8 = 24;

async fn transfer(client: &TransactionClient, rng: &mut StdRng) -> tikv_client::Result<()> {
    let protocol = rng.random_range(0..6);
    let mut txn = begin(client, protocol).await;
    let from = rng.random_range(0..ACCOUNTS - 1);
    let moved = async {
        for (account, amount) in [(from, 1), (rng.random_range(from + 1..ACCOUNTS), 255)] {
            let old = if protocol < 3 {
                txn.get(vec![account]).await?
            } else {
                txn.get_for_update(vec![account]).await?
            };
            txn.put(vec![account], vec![old.unwrap()[0].wrapping_add(amount)]).await?;
        }
        txn.commit().await.map(drop)
    };
    let outcome = moved.await;
    if outcome.is_err() {
        _ = txn.rollback().await;
    }
    outcome
}

async fn reshape(store: &RowStore, rng: &mut StdRng, step: usize) {
    let regions: Vec<_> = store.regions().into_iter().map(|found| found.region.unwrap()).collect();
    let at = rng.random_range(0..regions.len());
    match step % 4 {
        1 => store
            .transfer_leader(regions[at].id, regions[at].peers.choose(rng).unwrap().store_id)
            .await
            .unwrap(),
        3 if at > 0 && rng.random() => store.merge(regions[at].id, regions[at - 1].id).await.unwrap(),
        3 if at > 0 => store.merge(regions[at - 1].id, regions[at].id).await.unwrap(),
        _ => store.split(&[rng.random_range(0..ACCOUNTS)]).await.unwrap(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bank_keeps_its_total_through_splits_merges_and_leader_transfers() {
    for stores in [1, 3] {
        let (store, client) = start(Options { stores, ..Options::default() }).await;
        store.bulk_load(store.timestamp(), (0..ACCOUNTS).map(|account| ([account], [0]))).unwrap();
        let (stop, transfers, audits) = (AtomicBool::new(false), AtomicUsize::new(0), AtomicUsize::new(0));
        let teller = async |seed| {
            let rng = &mut StdRng::seed_from_u64(seed);
            while !stop.load(Ordering::Relaxed) {
                transfers.fetch_add(transfer(&client, rng).await.is_ok().into(), Ordering::Relaxed);
            }
        };
        let auditor = async {
            while !stop.load(Ordering::Relaxed) {
                let Ok(rows) = scan(&client, client.current_timestamp().await.unwrap()).await else {
                    continue;
                };
                let total = rows.values().fold(0u8, |total, balance| total.wrapping_add(balance[0]));
                assert_eq!((rows.len(), total), (ACCOUNTS.into(), 0), "{stores} stores");
                audits.fetch_add(1, Ordering::Relaxed);
            }
        };
        let operator = async {
            let rng = &mut StdRng::seed_from_u64(0);
            for step in 0..24 {
                reshape(&store, rng, step).await;
                eventually(async || {
                    transfers.load(Ordering::Relaxed) > 2 * step && audits.load(Ordering::Relaxed) > step
                })
                .await;
            }
            stop.store(true, Ordering::Relaxed);
        };
        tokio::join!(teller(1), teller(2), teller(3), auditor, operator);
    }
}

#[tokio::test]
async fn bulk_loads_and_writes_are_split_by_size() {
    let (store, client) =
        start(Options { stores: 2, region_split_bytes: 64 << 10, ..Options::default() }).await;
    let row = |number: u32| (number.to_be_bytes().to_vec(), vec![number as u8; 100 + number as usize % 300]);
    let (before, commit_ts) = (client.current_timestamp().await.unwrap(), store.timestamp());
    for run in [2000..3000, 0..1000, 1000..2000] {
        store.bulk_load(commit_ts, run.map(row)).unwrap();
    }
    assert!(matches!(store.bulk_load(commit_ts, [row(1), row(1)]), Err(Error::Unsorted)));
    eventually(async || store.regions().len() >= 10).await;
    assert!(scan_now(&client).await == (0..3000).map(row).collect());
    assert_eq!(scan(&client, before).await.unwrap().len(), 0);

    let loaded_regions = store.regions().len();
    let mut txn = begin(&client, 0).await;
    for (key, value) in (3000..4000).map(row) {
        txn.put(key, value).await.unwrap();
    }
    txn.commit().await.unwrap();
    eventually(async || store.regions().len() >= loaded_regions + 2).await;
    assert!(scan_now(&client).await == (0..4000).map(row).collect());
    assert!(store.regions().len() <= 30);
}

#[tokio::test]
async fn a_taken_port_is_an_error_until_its_owner_shuts_down() {
    let (store, _client) = start(Options::default()).await;
    let options = Options { pd_addr: store.pd_addr(), ..Options::default() };
    assert!(matches!(RowStore::start(options).await, Err(Error::Listen { .. })));
    store.shutdown().await;
    assert_eq!(RowStore::start(options).await.unwrap().regions().len(), 1);
}
