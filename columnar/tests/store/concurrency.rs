//! A bank whose total must hold while transfers, snapshots, scans, cuts and compaction run at once.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use rand::prelude::*;
use tideline_columnar::{Cut, HandleRange, Store, Value, View};
use tideline_safets::Timestamp;

use crate::harness::{Harness, TABLE, spec};
use crate::rows::{INTEGER, Model, Version, batch, handle, put};

const ACCOUNTS: u32 = 300;
const BALANCE: i64 = 100;
/// The test goes on until each of scans, cuts and compactions has happened this often.
const ROUNDS: u64 = 40;
const MAX_TRANSFERS: u64 = 200_000;

fn account(number: u32, commit_ts: u64, balance: i64) -> Version {
    put(number, commit_ts, INTEGER, Value::Integer(balance.into()))
}

/// Two threads share one scan.
fn audit(view: &View, read_ts: u64) {
    let scan = view.scan(spec(INTEGER, read_ts)).unwrap();
    let pull_all = || {
        let mut balances = Vec::<i64>::new();
        while let Some(pack) = scan.pull(&[]).unwrap() {
            balances.extend(pack.array(0).unwrap().as_primitive::<Int64Type>().values());
        }
        balances
    };
    let balances = thread::scope(|scope| {
        let other = scope.spawn(pull_all);
        [pull_all(), other.join().unwrap()].concat()
    });
    let totals = (balances.len() as u32, balances.iter().sum::<i64>());
    assert_eq!(totals, (ACCOUNTS, i64::from(ACCOUNTS) * BALANCE), "at {read_ts}");
}

#[derive(Default)]
struct Bank {
    safe_ts: AtomicU64,
    /// The timestamp of the read under way.
    pinned: Mutex<u64>,
    done: AtomicBool,
    scans: AtomicU64,
    cuts: AtomicU64,
    compactions: AtomicU64,
}

impl Bank {
    fn has_done_enough(&self) -> bool {
        [&self.scans, &self.cuts, &self.compactions].iter().all(|count| count.load(SeqCst) >= ROUNDS)
    }

    fn transfer(&self, store: &Store, mut model: Model, cuts: mpsc::Sender<Cut>) {
        let (mut rng, mut balances) = (StdRng::seed_from_u64(1), [BALANCE; ACCOUNTS as usize]);
        let mut cuts_begun = 0;
        for commit_ts in (2..MAX_TRANSFERS).take_while(|_| !self.has_done_enough() && !self.done.load(SeqCst))
        {
            let (from, distance) = (rng.random_range(0..ACCOUNTS), rng.random_range(1..ACCOUNTS));
            for (number, amount) in [(from, -7), ((from + distance) % ACCOUNTS, 7)] {
                balances[number as usize] += amount;
                let version = [account(number, commit_ts, balances[number as usize])];
                model.apply(&version);
                store.apply(TABLE, batch(&version)).unwrap();
            }
            self.safe_ts.store(commit_ts, SeqCst);
            if commit_ts % 200 == 0 {
                let range = HandleRange { start: handle(from), end: Some(handle(from + 20)) };
                let mut stager = store.stage(TABLE);
                stager
                    .push(batch(&Vec::from_iter(model.versions().filter(|(key, ..)| range.contains(key)))))
                    .unwrap();
                store.replace(TABLE, &range, Some(stager.finish().unwrap()));
            }
            if self.cuts.load(SeqCst) == cuts_begun {
                cuts_begun += 1;
                cuts.send(store.freeze()).unwrap();
            }
            thread::sleep(std::time::Duration::from_micros(500));
        }
    }

    fn read(&self, store: &Store) {
        while !self.done.load(SeqCst) {
            let read_ts = self.safe_ts.load(SeqCst);
            *self.pinned.lock().unwrap() = read_ts;
            audit(&store.view(TABLE), read_ts);
            self.scans.fetch_add(1, SeqCst);
        }
    }

    fn compact(&self, store: &Store) {
        while !self.done.load(SeqCst) {
            match store.compact(&|_| Timestamp(*self.pinned.lock().unwrap())).unwrap() {
                true => drop(self.compactions.fetch_add(1, SeqCst)),
                false => thread::yield_now(),
            }
        }
    }
}

#[test]
fn the_total_holds_while_everything_runs_at_once() {
    let (mut harness, mut model) = (Harness::with_packs_of(16), Model::default());
    model.apply(&Vec::from_iter((0..ACCOUNTS).map(|number| account(number, 1, BALANCE))));
    harness.load(&HandleRange::all(), model.versions());
    let bank = Bank { safe_ts: 1.into(), ..Bank::default() };
    let (sender, cuts) = mpsc::channel();
    thread::scope(|scope| {
        let (store, bank) = (&*harness.store, &bank);
        let workers = [scope.spawn(|| bank.read(store)), scope.spawn(|| bank.compact(store))];
        let manifest = &mut harness.manifest;
        let cutter = scope.spawn(move || {
            for mut cut in cuts {
                manifest.commit(Cut::write(&mut cut).unwrap());
                cut.committed();
                bank.cuts.fetch_add(1, SeqCst);
            }
        });
        let teller = scope.spawn(move || bank.transfer(store, model, sender));
        // A thread that ends early has failed, and the others must not wait for it.
        while !workers.iter().chain([&cutter, &teller]).any(|thread| thread.is_finished()) {
            thread::sleep(std::time::Duration::from_millis(10));
        }
        bank.done.store(true, SeqCst);
    });
    assert!(bank.has_done_enough());
    audit(&harness.restart().store.view(TABLE), u64::MAX);
}
