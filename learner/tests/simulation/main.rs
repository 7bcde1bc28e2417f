//! A seeded simulation of a cluster around the real region logic.
//!
//! ```text
//! transactions ─▶ cluster ─ replication ─▶ network ─▶ host ─▶ Machine ─▶ disks
//!      └─▶ history ◀──────────── every answered read ────┘
//! ```
//!
//! One seed decides everything, and [`world`] says what must hold. `TIDELINE_SEEDS=0..10000` runs other
//! seeds than the default ones, and `TIDELINE_TRACE=1` prints what happens in them.

mod cluster;
mod disks;
mod environment;
#[allow(dead_code, reason = "only its checks are shared with the scripted tests")]
#[path = "../machine/harness.rs"]
mod harness;
mod host;
#[allow(dead_code, reason = "only its builders are shared with the scripted tests")]
#[path = "../machine/leader.rs"]
mod leader;
mod replication;
mod storage;
mod transactions;
mod world;

use std::ops::Range;

use environment::{Outcome, Seen, Tally};

const DEFAULT_SEEDS: Range<u64> = 0..16;
/// One seed in this many is also run once for each write that it makes.
const SEEDS_PER_SWEEP: usize = 100;
/// A run stops after this many seeds have failed.
const MAX_FAILURES: usize = 5;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("TIDELINE_SEEDS") else { return DEFAULT_SEEDS };
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("TIDELINE_SEEDS is a count, or a range such as 0..10000");
    number(first)..number(end)
}

fn run(seed: u64) -> Option<Outcome> {
    let outcome = std::panic::catch_unwind(|| world::run(seed)).ok();
    if outcome.is_none() {
        eprintln!(
            "seed {seed} failed. To replay it: TIDELINE_SEEDS={seed}..{} TIDELINE_TRACE=1 \
             cargo test -p tideline-learner --test simulation every_seed",
            seed + 1
        );
    }
    outcome
}

#[test]
fn every_seed_reads_right_and_recovers() {
    let (mut tally, mut failed) = (Tally::new(), Vec::new());
    for seed in seeds() {
        match run(seed) {
            Some(outcome) => outcome.tally.iter().for_each(|(seen, n)| *tally.entry(*seen).or_default() += n),
            None => failed.push(seed),
        }
        if failed.len() == MAX_FAILURES {
            break;
        }
    }
    println!("{tally:#?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    // A replay of a few seeds cannot be expected to meet everything.
    if seeds().count() >= DEFAULT_SEEDS.count() {
        let missing: Vec<_> = Seen::ALL.iter().filter(|seen| !tally.contains_key(seen)).collect();
        assert!(missing.is_empty(), "these never happened: {missing:?}");
    }
}

#[test]
fn a_power_cut_at_each_write_in_turn_loses_nothing() {
    let mut cuts = 0;
    for seed in seeds().step_by(SEEDS_PER_SWEEP) {
        let is_cut = |writes: &u64| {
            let outcome = std::panic::catch_unwind(|| world::run_with_power_cut(seed, *writes));
            outcome.unwrap_or_else(|_| panic!("seed {seed} failed with a power cut after {writes} writes"))
        };
        cuts += (0..).take_while(is_cut).count();
    }
    println!("{cuts} power cuts");
    assert!(cuts > 0);
}

#[test]
fn a_seed_gives_one_trace() {
    let [first, again, other] = [1, 1, 2].map(|seed| run(seed).expect("the seed passes"));
    assert_eq!(first, again);
    assert_ne!(first.digest, other.digest);
}
