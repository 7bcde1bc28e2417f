//! Random queries, and their answers worked out a row at a time.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use arrow::array::StringArray;
use arrow::compute::like;
use arrow::datatypes::DataType;
use rand::prelude::*;
use tideline_columnar::scan::{Pattern, Predicate, ScanMetrics, ScanSpec};
use tideline_columnar::{Comparison, HandleRange, Value, View};
use tideline_safets::Timestamp;

use crate::harness::{Shown, drain};
use crate::rows::*;

type Test = Box<dyn Fn(&[Option<Value>]) -> bool>;

/// A value as a reader sees it.
fn shown(column: usize, value: &Value) -> Value {
    match value {
        Value::Float(key) if SHOWN[column] == DataType::Float32 => Value::float((key.get() as f32).into()),
        other => other.clone(),
    }
}

fn on_value(column: usize, test: impl Fn(&Value) -> bool + 'static) -> Test {
    Box::new(move |row| row[column].as_ref().is_some_and(&test))
}

/// Arrow's `LIKE` is the judge of ours.
fn random_like(rng: &mut StdRng, negated: bool) -> (Predicate, Test) {
    let pieces = ["%", "%", "%", "_", "a", "a", "ab", "é", "海", "\\%"];
    let pattern: String = (0..rng.random_range(0..5)).map(|_| *pieces.choose(rng).unwrap()).collect();
    let pattern = if rng.random() { format!("%{pattern}%") } else { pattern };
    let predicate = Predicate::Like { column: TEXT, pattern: Arc::new(Pattern::new(&pattern)), negated };
    let answers = std::cell::RefCell::new(std::collections::HashMap::new());
    let test = move |value: &Value| {
        let Value::Bytes(text) = value else { panic!("{value:?} is not text") };
        *answers.borrow_mut().entry(text.clone()).or_insert_with(|| {
            let text = StringArray::from(vec![str::from_utf8(text).unwrap()]);
            like(&text, &StringArray::new_scalar(&pattern)).unwrap().value(0) != negated
        })
    };
    (predicate, on_value(TEXT, test))
}

fn random_predicate(rng: &mut StdRng, column: usize, depth: u32) -> (Predicate, Test) {
    use Comparison::*;
    let (negated, comparison) = (rng.random(), *[Eq, NotEq, Lt, LtEq, Gt, GtEq].choose(rng).unwrap());
    let literal = |rng: &mut StdRng| shown(column, &random_value(rng, column));
    match rng.random_range(0..8 + depth) {
        0..3 => {
            let value = literal(rng);
            let predicate = Predicate::compare(column, comparison, value.clone());
            (predicate, on_value(column, move |other| comparison.holds(other.cmp(&value))))
        }
        3 => {
            let (low, high) = (Bound::Excluded(literal(rng)), Bound::Included(literal(rng)));
            let bounds = (low.clone(), high.clone());
            (Predicate::Range { column, low, high }, on_value(column, move |value| bounds.contains(value)))
        }
        4 => {
            let list: Vec<Value> = (0..rng.random_range(0..12)).map(|_| literal(rng)).collect();
            let predicate = Predicate::In { column, values: list.iter().cloned().collect(), negated };
            (predicate, on_value(column, move |value| list.contains(value) != negated))
        }
        5 => (Predicate::IsNull { column, negated }, Box::new(move |row| row[column].is_none() != negated)),
        6 => random_like(rng, negated),
        7 => {
            let (left, right) = if rng.random_bool(0.8) { (SMALL, SMALL + 1) } else { (column, column) };
            let test = move |row: &[Option<Value>]| {
                row[left].as_ref().zip(row[right].as_ref()).is_some_and(|(a, b)| comparison.holds(a.cmp(b)))
            };
            (Predicate::Columns { left, comparison, right }, Box::new(test))
        }
        _ => {
            let (parts, tests) = random_predicates(rng, depth - 1);
            match negated {
                true => (Predicate::All(parts), Box::new(move |row| tests.iter().all(|test| test(row)))),
                false => (Predicate::Any(parts), Box::new(move |row| tests.iter().any(|test| test(row)))),
            }
        }
    }
}

/// Up to two, often on the same column.
fn random_predicates(rng: &mut StdRng, depth: u32) -> (Vec<Predicate>, Vec<Test>) {
    let columns = [(); 2].map(|()| rng.random_range(0..SHOWN.len()));
    let one = |rng: &mut StdRng| {
        let column = *columns.choose(rng).unwrap();
        random_predicate(rng, column, depth)
    };
    (0..rng.random_range(0..3)).map(|_| one(rng)).unzip()
}

/// Scans every column with random fills and predicates, and compares the rows with the model's.
pub fn check_random_query(
    rng: &mut StdRng,
    view: &View,
    model: &Model,
    read_ts: u64,
    range: HandleRange,
) -> ScanMetrics {
    let fills = Vec::from_iter(
        (0..SHOWN.len()).map(|column| rng.random_bool(0.3).then(|| random_value(rng, column))),
    );
    let (mut filter, tests) = random_predicates(rng, 2);
    let extra = filter.split_off(if rng.random_bool(0.2) { filter.len() / 2 } else { filter.len() });

    let show = |row: &Row| -> Shown {
        let cell = |(column, fill)| {
            Option::as_ref(row.get(&column).unwrap_or(fill)).map(|value| shown(column, value))
        };
        fills.iter().enumerate().map(cell).collect()
    };
    let mut expected = Vec::from_iter(model.visible(read_ts, &range).into_iter().map(show));
    let columns = Vec::from_iter(fills.iter().enumerate().map(|(column, fill)| read(column, fill.as_ref())));
    for (column, statistics) in
        view.statistics(&columns, &tideline_columnar::HandleRange::all()).unwrap().columns.iter().enumerate()
    {
        let is_inside =
            |value: &Value| statistics.bounds.as_ref().is_some_and(|(min, max)| (min..=max).contains(&value));
        assert!(
            expected.iter().filter_map(|row| row[column].as_ref()).all(is_inside),
            "bounds of column {column}"
        );
        assert!(expected.iter().filter(|row| row[column].is_none()).count() as u64 <= statistics.nulls);
    }
    expected.retain(|row| tests.iter().all(|test| test(row)));
    expected.sort();

    let spec = ScanSpec { read_ts: Timestamp(read_ts), range, columns, filter };
    let (rows, metrics) = drain(view, &spec, &extra).unwrap();
    assert!(rows == expected, "{} rows, not {}, for {spec:?} and {extra:?}", rows.len(), expected.len());
    metrics
}
