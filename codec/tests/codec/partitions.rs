//! Rows are placed as TiDB places them, and no partition that holds a wanted one is ruled out.

use std::ops::{Bound, RangeBounds};

use rand::Rng;
use serde_json::{Value, json};
use tideline_codec::schema::{
    ColumnInfo, FieldType, PartitionInfo, PartitionValue, Placement, TableInfo, TypeCode,
};
use tideline_codec::time::parse_stored;

use crate::samples::for_seeds;

/// One column `c`. `parts` is each partition's `less_than` in a range, and else its `in_values`.
fn placement(code: TypeCode, kind: u8, expr: &str, parts: Value) -> Option<Placement> {
    let name = json!({"O": "c", "L": "c"});
    let field = if kind == 1 { "less_than" } else { "in_values" };
    let definitions =
        Vec::from_iter(parts.as_array()?.iter().map(|part| json!({"id": 1, "name": name, field: part})));
    let columns = expr.is_empty().then_some([&name]);
    let info = json!({"type": kind, "expr": expr, "columns": columns, "definitions": definitions});
    Placement::new(&[ColumnInfo::new(1, "c", FieldType::new(code))], &serde_json::from_value(info).unwrap())
}

fn number(value: i64) -> PartitionValue {
    PartitionValue::Integer(value.into())
}

fn day(text: &str) -> PartitionValue {
    number(parse_stored(text, true).unwrap())
}

#[test]
fn rows_go_where_tidb_puts_them() {
    use TypeCode as T;
    let text = |text: &str| PartitionValue::Bytes(text.into());
    let cases = [
        (
            T::INT,
            1,
            "`c`",
            json!([["0"], ["10"]]),
            [number(-1), number(0), number(10)],
            [Some(0), Some(1), None, Some(0)],
        ),
        (
            T::INT,
            2,
            "`c`",
            json!([null, null, null]),
            [number(-4), number(5), number(6)],
            [Some(1), Some(2), Some(0), Some(0)],
        ),
        (
            T::INT,
            3,
            "`c`",
            json!([[["1"], ["3"]], [["NULL"]]]),
            [1, 2, 3].map(number),
            [Some(0), None, Some(0), Some(1)],
        ),
        (
            T::VARCHAR,
            3,
            "",
            json!([[["'a'"]], [["DEFAULT"]]]),
            ["a ", "A", "a"].map(text),
            [Some(0), Some(1), Some(0), Some(1)],
        ),
        (
            T::DATE,
            1,
            "TO_DAYS(`c`)",
            json!([["737790"], ["MAXVALUE"]]),
            ["2019-12-31", "2020-01-01", "2020-04-31"].map(day),
            [Some(0), Some(1), None, Some(0)],
        ),
    ];
    for (code, kind, expr, parts, values, expected) in cases {
        let placement = placement(code, kind, expr, parts).unwrap();
        let found = values.iter().map(Some).chain([None]).map(|value| placement.locate(value));
        assert_eq!(Vec::from_iter(found), expected, "{placement:?}");
    }
    for (kind, expr, parts) in
        [(1, "`c`+1", json!([["1"]])), (1, "`c`", json!([["2"], ["1"]])), (4, "", json!([null]))]
    {
        assert!(placement(T::INT, kind, expr, parts).is_none(), "{expr}");
    }
}

#[test]
fn a_range_keeps_every_partition_with_a_value_in_it() {
    use TypeCode as T;
    let schemes = [
        placement(T::INT, 1, "`c`", json!([["-3"], ["0"], ["1"], ["5"]])),
        placement(T::INT, 2, "`c`", json!([null, null, null])),
        placement(T::INT, 3, "`c`", json!([[["1"], ["-4"]], [["NULL"], ["2"]], [["DEFAULT"]]])),
        placement(T::DATE, 1, "YEAR(`c`)", json!([["1970"], ["MAXVALUE"]])),
        placement(T::DATE, 1, "TO_DAYS(`c`)", json!([["719526"], ["719528"], ["719530"]])),
        placement(T::DATE, 1, "", json!([["'1969-12-30'"], ["'1970-01-03'"]])),
        placement(T::TIMESTAMP, 1, "UNIX_TIMESTAMP(`c`)", json!([["1"], ["MAXVALUE"]])),
    ];
    for placement in schemes.map(Option::unwrap) {
        let has_pruned = std::cell::Cell::new(false);
        for_seeds(2000, |rng| {
            let [low, high] = [(); 2].map(|()| match rng.random_range(0..5) {
                0 => Bound::Unbounded,
                1 | 2 => Bound::Included(rng.random_range(-7..7)),
                _ => Bound::Excluded(rng.random_range(-7..7)),
            });
            let held = placement.between(low.map(number), high.map(number));
            let inside = (-8..8).filter(|value| (low, high).contains(value));
            assert!(
                inside.filter_map(|value| placement.locate(Some(&number(value)))).all(|at| held[at]),
                "{placement:?}"
            );
            has_pruned.set(has_pruned.get() || held.contains(&false));
        });
        assert!(has_pruned.get(), "{placement:?}");
    }
}

#[test]
fn a_partition_is_hidden_from_the_first_step_of_its_drop() {
    let part = |id: i64| json!({"id": id, "name": {"O": "p", "L": "p"}});
    for (action, shown) in [(20, vec![2]), (64, vec![1, 2])] {
        let info = json!({
            "enable": true, "definitions": [part(1), part(2)], "dropping_definitions": [part(1)],
            "adding_definitions": [part(3)], "ddl_action": action, "ddl_state": 2,
        });
        let partition: PartitionInfo = serde_json::from_value(info).unwrap();
        let table = TableInfo { partition: Some(partition), ..TableInfo::default() };
        assert_eq!((table.physical_ids(), table.written_ids()), (shown, vec![1, 2, 3]));
    }
}
