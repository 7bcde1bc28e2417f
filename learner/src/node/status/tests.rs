//! From observed regions to a table's state and the replica's sentence.

use std::sync::Arc;
use std::time::Duration;

use tideline_codec::key;
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_safets::{LogIndex, RegionId, Timestamp};

use super::tables::{Scene, parts};
use super::{Brief, CopyProgress, Lag, State, Status, TableStatus};
use crate::Table;
use crate::machine::{Observation, SeenRegion, SeenTransaction};
use crate::rows::KeyRange;

const TABLE: i64 = 7;
const NOW: Duration = seconds(1000);

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn ago(count: u64) -> Timestamp {
    Timestamp::compose((NOW - seconds(count)).as_millis() as u64, 0)
}

/// One of the three regions of the table, which have ids 0 to 2.
fn range(id: u64) -> KeyRange {
    let bounds = [
        Vec::new(),
        key::encode(&key::record(TABLE, b"b")),
        key::encode(&key::record(TABLE, b"c")),
        Vec::new(),
    ];
    KeyRange { start: bounds[id as usize].clone().into(), end: bounds[id as usize + 1].clone().into() }
}

/// A region on a healthy cluster that nobody uses.
fn idle(id: u64) -> SeenRegion {
    SeenRegion {
        id: RegionId(id),
        range: range(id),
        leader_store: Some(4),
        applied: LogIndex(5),
        committed: LogIndex(5),
        oldest: ago(600 + id),
        safe_ts: ago(38 + id),
        silence: seconds(19),
        faults: Vec::new(),
        pause: None,
        has_reader: false,
        lag: None,
        commits: 0,
        waits: Default::default(),
        transactions: Vec::new(),
    }
}

fn status(regions: Vec<SeenRegion>, listed: &[u64]) -> Status {
    let info =
        TableInfo::new(TABLE, "t", vec![ColumnInfo::new(1, "id", FieldType::new(TypeCode::BIGINT))], &[0]);
    let table = Arc::new(Table { database: "d".into(), info, replicated: true });
    let listed = Vec::from_iter(listed.iter().map(|id| (range(*id), RegionId(*id))));
    let scene = Scene {
        seen: &Observation { regions, ..Default::default() },
        listed: &listed,
        stall: None,
        now: NOW,
    };
    let freshness = scene.freshness(&parts(&table), None);
    let table = TableStatus { table, freshness, pinned: None, size: Default::default(), was_active: false };
    Status { tables: vec![table], ..Status::default() }
}

/// The status if the middle region is changed.
fn with(change: impl FnOnce(&mut SeenRegion)) -> Status {
    let mut regions = Vec::from([0, 1, 2].map(idle));
    change(&mut regions[1]);
    status(regions, &[])
}

fn transaction(age: u64, blocks_for: Option<Duration>) -> SeenTransaction {
    let (start_ts, primary) = (ago(age), b"secret".to_vec());
    SeenTransaction { start_ts, earliest_commit_ts: start_ts, locks: 3, primary, ttl: seconds(3), blocks_for }
}

#[test]
fn an_idle_table_has_an_old_safe_ts_but_no_lag_and_no_alarm() {
    let status = with(|_| {});
    let window = status.tables[0].freshness.window.unwrap();
    assert_eq!((window.oldest, window.safe_ts, window.safe_ts_age), (ago(600), ago(40), seconds(40)));
    assert_eq!((status.lag(), status.headline().0), (None, State::Fresh));
}

#[test]
fn silence_is_not_taken_for_freshness() {
    let status = with(|region| region.silence = seconds(50));
    assert_eq!(status.lag(), Some(Lag { replication: seconds(50), ..Lag::default() }));
    let sentence =
        "d.t may be missing commits: region 1 has heard nothing from its leader on store 4 for 50 s.";
    assert_eq!(status.headline(), (State::Silent, sentence.into()));
    assert_eq!(Status { pd_silence: seconds(9), ..with(|_| {}) }.headline().0, State::Silent);
}

#[test]
fn the_sentence_names_the_first_cause() {
    let locked = |region: &mut SeenRegion| {
        region.transactions = vec![transaction(90, None), transaction(9, Some(seconds(2)))];
        region.has_reader = true;
    };
    let blocked =
        |reason: &str| (State::Blocked, format!("d.t is held back: {reason}, and reads are waiting."));
    let by_lock = format!("transaction {} has blocked region 1 for 2.0 s, with 3 locks", ago(9));
    assert_eq!(with(locked).headline(), blocked(&by_lock));
    let unanswered = with(|region| {
        locked(region);
        region.waits.leader = Some(seconds(3));
    });
    assert_eq!(unanswered.headline(), blocked("region 1 has waited 3.0 s for its leader on store 4"));
    let backlog = with(|region| {
        locked(region);
        (region.committed, region.waits.apply, region.silence) =
            (LogIndex(6), Some(seconds(60)), seconds(50));
    });
    assert_eq!(
        backlog.headline(),
        blocked("region 1 has 1 entry to apply, of which the first came 60 s ago")
    );
}

#[test]
fn a_long_transaction_that_reads_can_push_is_named_calmly() {
    let (state, sentence) = with(|region| region.transactions = vec![transaction(300, None)]).headline();
    assert!(
        state == State::Fresh && sentence.contains(&format!("transaction {}, open for 5.0 min", ago(300))),
        "{sentence}"
    );
}

#[test]
fn a_table_with_a_gap_has_progress_but_no_window() {
    for (here, listed) in [(0, [1, 2]), (1, [0, 2]), (2, [0, 1])] {
        let freshness = status(vec![idle(here)], &listed).tables.remove(0).freshness;
        assert_eq!(
            (freshness.state, freshness.progress, freshness.window),
            (State::Copying, 1.0 / 3.0, None)
        );
        assert_eq!(Vec::from_iter(freshness.regions.iter().map(|region| region.id.0)), [0, 1, 2]);
    }
    let unlisted = status(vec![idle(0), idle(1)], &[]);
    assert_eq!(unlisted.tables[0].freshness.progress, 0.0);
    let copy =
        CopyProgress { regions: 2, missing_regions: 1, incomplete_tables: 1, estimate: Some(seconds(12)) };
    let sentence = "d.t is being copied: 2 of 3 regions are here, with about 12 s to go.";
    assert_eq!(Status { copy, ..unlisted }.headline().1, sentence);
}

#[test]
fn durations_are_brief() {
    let shown = [0.0, 0.00996, 0.9996, 119.0, 150.0, 86400.0]
        .map(|time| Brief(Duration::from_secs_f64(time)).to_string());
    assert_eq!(shown, ["0.0 ms", "10 ms", "1.0 s", "119 s", "2.5 min", "24 h"]);
}
