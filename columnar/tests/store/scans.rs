//! What the store promises about cost, and about values that cannot be shown.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, Date32Array, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Schema};
use tideline_columnar::scan::*;
use tideline_columnar::{ColumnId, Config, Error, HandleRange};
use tideline_safets::Timestamp;

use crate::harness::{Harness, TABLE, drain, spec};
use crate::rows::*;

pub fn numbers(numbers: impl Iterator<Item = u32>, commit_ts: u64) -> impl Iterator<Item = Version> {
    numbers.map(move |number| put(number, commit_ts, INTEGER, Value::Integer(number.into())))
}

pub fn between(start: u32, end: u32) -> HandleRange {
    HandleRange { start: handle(start), end: Some(handle(end)) }
}

#[test]
fn writers_and_hot_scans_do_no_io() {
    let mut harness = Harness::with_packs_of(16);
    harness.load(&HandleRange::all(), numbers(0..200, 1));
    harness.checkpoint();
    let harness = harness.restart();
    let operations = || harness.files.operations.load(Relaxed);

    let before = operations();
    harness.apply(numbers((0..200).step_by(10), 2));
    harness.store.replace(TABLE, &between(21, 26), None);
    drop((harness.store.view(TABLE), harness.store.freeze(), harness.store.stats(TABLE)));
    assert_eq!(operations(), before);

    assert_eq!(harness.scan(&spec(INTEGER, 2)).unwrap().0.len(), 195);
    let warm = operations();
    let (rows, metrics) = harness.scan(&spec(INTEGER, 2)).unwrap();
    assert_eq!((rows.len(), metrics.computed_mask, operations()), (195, 0, warm));
}

#[test]
fn statistics_prune_packs_or_pass_them_unread() {
    let harness = Harness::with_packs_of(10);
    harness.load(&HandleRange::all(), numbers(0..100, 1));
    let filter = vec![Predicate::compare(0, Comparison::GtEq, Value::Integer(75))];
    let (rows, metrics) = harness.scan(&ScanSpec { filter, ..spec(INTEGER, 1) }).unwrap();
    assert_eq!(
        (rows.len(), metrics),
        (25, ScanMetrics { pruned: 7, whole: 3, filtered: 1, ..ScanMetrics::default() })
    );

    let scan = harness.store.view(TABLE).scan(spec(INTEGER, 1)).unwrap();
    let first = scan.pull(&[]).unwrap().unwrap();
    assert!(matches!(first.selection(), Selection::All));
    assert_eq!(first.batch(Arc::new(Schema::empty()), &[]).unwrap().num_rows(), 10);
    assert!(scan.pull(&[Predicate::compare(0, Comparison::Lt, Value::Integer(10))]).unwrap().is_none());
    assert_eq!(scan.metrics().pruned, 9);
}

#[test]
fn rows_applied_one_at_a_time_end_up_in_few_packs() {
    let harness = Harness::with_packs_of(1024);
    for number in 0..1000 {
        harness.apply(numbers(number..number + 1, 1));
        harness.store.view(TABLE).statistics(&[], &HandleRange::all()).unwrap();
    }
    let (rows, metrics) = harness.scan(&spec(INTEGER, 1)).unwrap();
    assert_eq!(rows.len(), 1000);
    assert!(metrics.whole <= 6, "{metrics:?}");
}

#[test]
fn compaction_splits_by_size_and_drops_what_no_read_can_see() {
    let mut harness = Harness::with_packs_of(10);
    harness.apply(numbers(0..200, 1));
    harness.apply(numbers(0..200, 2));
    harness.apply((0..100).map(|number| (handle(number), 3, None)));
    while harness.store.compact(&|_| Timestamp(1)).unwrap() {}
    harness.checkpoint();
    let history = harness.store.stats(TABLE);
    assert!(history.segments > 1 && (history.rows, history.delta_rows) == (100, 0), "{history:?}");
    assert_eq!(harness.scan(&spec(INTEGER, 1)).unwrap().0.len(), 200);

    while harness.store.compact(&|_| Timestamp(3)).unwrap() {}
    let (rows, metrics) = harness.scan(&spec(INTEGER, 3)).unwrap();
    assert_eq!((rows.len(), metrics.invisible, metrics.cached_mask), (100, 0, 0));
    assert!(harness.store.stats(TABLE).disk_bytes < history.disk_bytes);
}

#[test]
fn one_large_apply_is_split_too() {
    let harness = Harness::with_packs_of(10);
    harness.apply(numbers(0..400, 1));
    while harness.store.compact(&|_| Timestamp(1)).unwrap() {}
    assert_eq!(harness.store.stats(TABLE).segments, 5);
}

#[test]
fn the_cache_keeps_to_its_budget() {
    let harness = Harness::new(Config { pack_rows: 100, cache_bytes: 8000, ..Config::default() });
    harness.load(&HandleRange::all(), numbers(0..5000, 1));
    assert_eq!(harness.scan(&spec(INTEGER, 1)).unwrap().0.len(), 5000);
    assert!((1..=8000).contains(&harness.store.cached_bytes()));
}

#[test]
fn a_value_that_cannot_be_shown_fails_just_the_scans_that_need_it() {
    let text = |bytes: &[u8]| Value::Bytes(bytes.to_vec());
    for (column, good, bad) in [
        (SMALL, Value::Integer(1), Value::Integer(1 << 15)),
        (TIME, Value::Integer(1), Value::Integer(i64::MIN as i128 + 5)),
        (FLOAT, Value::float(1.0), Value::float(1e300)),
        (TEXT, text(b"a"), text(b"\xff")),
    ] {
        let is_refused = |result| matches!(result, Err(Error::Unrepresentable { column: id, .. }) if id == ColumnId(column as i64));
        let harness = Harness::with_packs_of(8);
        harness.apply([
            put(1, 1, column, good.clone()),
            put(2, 2, column, bad.clone()),
            put(2, 3, column, good.clone()),
        ]);
        harness.apply([(handle(3), 4, Some(Row::new()))]);
        assert_eq!(harness.scan(&spec(column, 1)).unwrap().0, [[Some(good.clone())]]);
        assert_eq!(harness.scan(&spec(column, 3)).unwrap().0, [[Some(good.clone())], [Some(good.clone())]]);
        assert_eq!(harness.scan(&ScanSpec { range: between(0, 2), ..spec(column, 2) }).unwrap().0.len(), 1);
        assert!(is_refused(harness.scan(&spec(column, 2))));

        let filtered = |predicate| ScanSpec { filter: vec![predicate], ..spec(column, 2) };
        assert!(harness.scan(&filtered(Predicate::Any(Vec::new()))).unwrap().0.is_empty());
        assert!(is_refused(harness.scan(&filtered(Predicate::compare(0, Comparison::Gt, good.clone())))));
        let columns = vec![ColumnRead { lenient: true, ..read(column, None) }];
        let nulls = ScanSpec { columns, ..filtered(Predicate::IsNull { column: 0, negated: false }) };
        assert_eq!(harness.scan(&nulls).unwrap().0, [[None]]);
        let filled = |read_ts| ScanSpec { columns: vec![read(column, Some(&bad))], ..spec(column, read_ts) };
        assert!(harness.scan(&filled(3)).is_ok() && is_refused(harness.scan(&filled(4))));
    }
}

#[test]
fn rows_from_elsewhere_are_shown_as_a_scan_would() {
    let fill: ArrayRef = Arc::new(Int64Array::from(vec![9]));
    let read = ColumnRead::new(ColumnId(3), DataType::Date32, Some(fill));
    let stored: ArrayRef = Arc::new(Int64Array::from(vec![Some(-1), None, None]));
    let shown = read.show(&stored, Some(&BooleanBuffer::from(vec![false, true, false]))).unwrap();
    assert_eq!(shown.as_ref(), &Date32Array::from(vec![Some(-1), Some(9), None]));
    assert_eq!(read.show(&stored.slice(0, 0), None).unwrap().len(), 0);

    let zero_date: ArrayRef = Arc::new(Int64Array::from(vec![i64::MIN]));
    let error = read.show(&zero_date, None).unwrap_err();
    assert_eq!(error.to_string(), "column 3 holds a value that cannot be shown as Date32");
}

#[test]
fn a_scan_that_does_not_suit_the_table_is_refused() {
    let harness = Harness::with_packs_of(8);
    harness.apply(numbers(0..3, 1));
    let view = harness.store.view(TABLE);
    for predicate in [
        Predicate::IsNull { column: 1, negated: false },
        Predicate::compare(0, Comparison::Lt, Value::float(1.0)),
        Predicate::Like { column: 0, pattern: Arc::new(Pattern::new("%")), negated: false },
    ] {
        assert!(matches!(drain(&view, &spec(INTEGER, 1), &[predicate]), Err(Error::Invalid(_))));
    }
    for shown in [DataType::Utf8View, DataType::Boolean] {
        let columns = vec![ColumnRead { shown, ..read(INTEGER, None) }];
        assert!(matches!(harness.scan(&ScanSpec { columns, ..spec(INTEGER, 1) }), Err(Error::Invalid(_))));
    }
}

#[test]
fn a_compaction_that_is_behind_takes_as_many_layers_as_fit_its_memory() {
    const DELTAS: u64 = 40;
    for (pack_bytes, merged_deltas) in [(1, 7), (1 << 20, 31)] {
        let mut harness = Harness::new(Config { pack_rows: 16, pack_bytes, ..Config::default() });
        for commit_ts in 1..=1 + DELTAS {
            harness.apply(numbers(0..4, commit_ts));
            harness.checkpoint();
        }
        let expected = harness.scan(&spec(INTEGER, 100)).unwrap().0;
        assert!(harness.store.compact(&|_| Timestamp(100)).unwrap());
        assert_eq!((harness.scan(&spec(INTEGER, 100)).unwrap().0, expected.len()), (expected.clone(), 4));
        assert_eq!(harness.store.stats(TABLE).delta_rows, 4 * (DELTAS - merged_deltas));
    }
}
