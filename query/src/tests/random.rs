//! Seeded random tables and queries. Whatever the scan, the fused aggregate and the stages do, the answer must be that of
//! DataFusion's own operators, running the same logical plan over the visible rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Decimal128Array, Int64Array, RecordBatch, UInt64Array};
use arrow::compute::{cast, interleave};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableSource, lit};
use datafusion::physical_plan::collect;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::{SessionConfig, SessionContext};
use rand::prelude::*;
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};

use super::fixture::{Fixture, Outcome, READ_TS, lines};
use crate::rows;
use crate::sql::Statement;

const TABLE: i64 = 7;
const AMPLE: usize = 1 << 30;
const WORDS: [&str; 6] = ["air ", "air", "rail", "mail", "rég air", "a string too long to be inlined"];
const NUMBERS: [&str; 6] = ["tiny", "small", "big", "huge", "price", "wide"];

fn table() -> TableInfo {
    let columns = [
        ("id", FieldType::new(TypeCode::BIGINT)),
        ("tiny", FieldType::new(TypeCode::TINYINT)),
        ("small", FieldType::new(TypeCode::INT)),
        ("big", FieldType::new(TypeCode::BIGINT)),
        ("huge", FieldType::new(TypeCode::BIGINT).with(FieldType::UNSIGNED)),
        ("price", FieldType::new(TypeCode::DECIMAL).sized(15, 2)),
        ("wide", FieldType::new(TypeCode::DECIMAL).sized(30, 4)),
        ("day", FieldType::new(TypeCode::DATE)),
        ("word", FieldType::new(TypeCode::VARCHAR)),
    ];
    let columns = (1..).zip(columns).map(|(id, (name, kind))| ColumnInfo::new(id, name, kind));
    TableInfo::new(TABLE, "t", columns.collect(), &[0])
}

/// One pack's worth of a column: few values or many, near zero or at an edge, with NULLs or without.
fn column(rng: &mut StdRng, info: &ColumnInfo, rows: usize) -> ArrayRef {
    let (min, max): (i128, i128) = match info.shown_type().unwrap() {
        DataType::Int8 => (i8::MIN.into(), i8::MAX.into()),
        DataType::Int32 => (i32::MIN.into(), i32::MAX.into()),
        DataType::Int64 => (i64::MIN.into(), i64::MAX.into()),
        DataType::UInt64 => (0, u64::MAX.into()),
        DataType::Decimal128(precision, _) => {
            (1 - 10i128.pow(precision.into()), 10i128.pow(precision.into()) - 1)
        }
        DataType::Date32 => (10_950, 10_970),
        _ => (0, if rng.random_ratio(1, 8) { 1 << 20 } else { 5 }),
    };
    let (low, high) = match rng.random_range(0..12) {
        0 => (min, max),
        1 => (max - 3, max),
        2 => (min, min + 3),
        3 => (-(1 << 31) - 2, 1 << 31),
        4 => ((1 << 53) - 2, (1 << 53) + 2),
        5 => (-100_000, 100_000),
        6 => (2, 2),
        _ => (-3, 9),
    };
    let (low, high) = if high < min || low > max { (min, max) } else { (low.max(min), high.min(max)) };
    let nulls = *[0.0, 0.0, 0.0, 0.05, 0.7, 1.0].choose(rng).unwrap();
    let values = (0..rows).map(|_| (!rng.random_bool(nulls)).then(|| rng.random_range(low..=high)));
    match info.stored_type() {
        DataType::Int64 => Arc::new(Int64Array::from_iter(values.map(|value| Some(value? as i64)))),
        DataType::UInt64 => Arc::new(UInt64Array::from_iter(values.map(|value| Some(value? as u64)))),
        DataType::Binary => {
            let word = |value: i128| {
                WORDS.get(value as usize).map_or(format!("air {value}"), |word| word.to_string())
            };
            Arc::new(BinaryArray::from_iter(values.map(|value| value.map(word))))
        }
        decimal => Arc::new(Decimal128Array::from_iter(values).with_data_type(decimal)),
    }
}

/// Commits inserts, updates and deletes on both sides of the read's timestamp. Returns the visible rows.
fn fill(rng: &mut StdRng, fixture: &Fixture, info: &TableInfo, most_rows: usize) -> RecordBatch {
    let (mut commits, mut visible, mut next_key) = (Vec::new(), BTreeMap::new(), -50);
    for ts in [10, 20, 30, 40, 50, 60, READ_TS.0, READ_TS.0 + 1] {
        let (changes, deleted) = (ts > 40 && rng.random_bool(0.7), ts > 40 && rng.random_bool(0.3));
        let keys: Vec<i64> = if changes {
            let share = *[0.01, 0.2, 0.7, 0.97].choose(rng).unwrap();
            (-50..next_key).filter(|_| rng.random_bool(share)).collect()
        } else {
            let first = next_key;
            next_key += *[0, 1, 63, 64, 65, 513, most_rows, most_rows].choose(rng).unwrap() as i64;
            (first..next_key).collect()
        };
        let mut columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from(keys.clone()))];
        columns.extend(info.columns[1..].iter().map(|each| column(rng, each, keys.len())));
        fixture.commit(TABLE, ts, &keys, deleted, &columns);
        if rng.random_bool(0.8) {
            fixture.flush();
        }
        for (row, key) in keys.into_iter().enumerate().filter(|_| ts <= READ_TS.0) {
            visible.insert(key, (!deleted).then_some((commits.len(), row)));
        }
        commits.push(columns);
    }
    let (schema, picks) =
        (rows::schema(info, &Default::default()), Vec::from_iter(visible.into_values().flatten()));
    let shown = |position: usize| {
        let versions: Vec<_> = commits.iter().map(|columns| columns[position].as_ref()).collect();
        let stored = interleave(&versions, &picks).unwrap();
        match schema.field(position).data_type() {
            DataType::Date32 => cast(&cast(&stored, &DataType::Int32).unwrap(), &DataType::Date32).unwrap(),
            other => cast(&stored, other).unwrap(),
        }
    };
    RecordBatch::try_new(schema.clone(), (0..info.columns.len()).map(shown).collect()).unwrap()
}

fn pick(rng: &mut StdRng, choices: &[&'static str]) -> &'static str {
    choices.choose(rng).unwrap()
}

fn number(rng: &mut StdRng, depth: u32) -> String {
    if depth == 0 || rng.random_bool(0.4) {
        return pick(rng, &NUMBERS).into();
    }
    let (left, operator) = (number(rng, depth - 1), pick(rng, &["+", "-", "*"]));
    match rng.random_range(0..6) {
        0 => format!("({} {operator} {left})", pick(rng, &["1", "0.5", "-7", "4000000000"])),
        1 => format!(
            "cast({left} as {})",
            pick(rng, &["decimal(18,4)", "decimal(9,1)", "signed", "decimal(40,6)"])
        ),
        _ => format!("({left} {operator} {})", number(rng, depth - 1)),
    }
}

fn condition(rng: &mut StdRng, depth: u32) -> String {
    let (name, not) = (pick(rng, &NUMBERS), pick(rng, &["", "", "not"]));
    let comparison = pick(rng, &["<", "<=", "=", "<>", ">", ">="]);
    match rng.random_range(0..if depth == 0 { 10 } else { 14 }) {
        0 => format!("{name} {comparison} {}", pick(rng, &["0", "2", "5", "0.05", "0.055", "-2", "300"])),
        1 => format!("{} {comparison} id", rng.random_range(-60..1500)),
        2 => format!("{name} {not} between 0 and 7"),
        3 => format!("{name} {not} in (0, 1, 2, 5, {})", pick(rng, &["8", "8", "null"])),
        4 => format!("{} is {not} null", pick(rng, &["word", "small", "price"])),
        5 => format!(
            "word {not} like '{}'",
            pick(rng, &["%ai%", "%a%i%", "a%r%r", "r_g%", "%il", "air%1%", "%"])
        ),
        6 => format!("word {comparison} '{}'", pick(rng, &WORDS)),
        7 => format!(
            "day {comparison} {}",
            pick(rng, &["'2000-01-03'", "date '1999-12-01' + interval '1' month"])
        ),
        8 => format!("{} {comparison} id", pick(rng, &["big", "small"])),
        9 => format!("id {not} in (3, 64, 65, 700)"),
        10 => format!("id % 3 {comparison} 1"),
        _ => format!(
            "{not} ({} {} {})",
            condition(rng, depth - 1),
            pick(rng, &["and", "or"]),
            condition(rng, depth - 1)
        ),
    }
}

fn filter(rng: &mut StdRng) -> String {
    if rng.random_bool(0.4) { String::new() } else { format!("where {}", condition(rng, 2)) }
}

fn aggregate_query(rng: &mut StdRng) -> String {
    let key_count = rng.random_range(0..3);
    let keys: Vec<_> =
        ["tiny", "word", "day", "price", "huge"].choose_multiple(rng, key_count).copied().collect();
    let mut outputs: Vec<_> = keys.iter().map(|key| key.to_string()).collect();
    for position in 0..*[1, 1, 2, 3, 12].choose(rng).unwrap() {
        let aggregate = match rng.random_range(0..9) {
            0 => format!("count({})", pick(rng, &["*", "word", "wide", "tiny + small"])),
            // Sums of floats depend on their order, unless they are small enough to be exact.
            1 => format!("avg({})", pick(rng, &["tiny", "small", "price", "price * tiny"])),
            2 => format!("{}({})", pick(rng, &["min", "max"]), number(rng, 1)),
            3 => format!("{}(day)", pick(rng, &["min", "max"])),
            4 | 5 => format!("sum({})", number(rng, 2)),
            _ => format!(
                "sum({})",
                pick(
                    rng,
                    &[
                        "tiny",
                        "small",
                        "price",
                        "id",
                        "id * tiny",
                        "small - id",
                        "id * id",
                        "small + 7",
                        "big"
                    ]
                )
            ),
        };
        outputs.push(format!("{aggregate} as a{position}"));
    }
    let group_by = if keys.is_empty() { String::new() } else { format!("group by {}", keys.join(", ")) };
    format!("select {} from t {} {group_by}", outputs.join(", "), filter(rng))
}

fn row_query(rng: &mut StdRng) -> String {
    let (filter, key) = (filter(rng), pick(rng, &["small", "price", "word", "day", "huge"]));
    match rng.random_range(0..4) {
        0 => format!("select word, id, {key} as k from t {filter}"),
        1 => format!("select count(*) from (select {key} from t {filter} limit 70) as few"),
        2 => {
            let join = pick(rng, &["join", "left join", "right join"]);
            let few = format!("select id, {key} from t where {} order by id limit 9", condition(rng, 1));
            format!(
                "select count(*), sum(a.id), sum(b.id) from ({few}) a {join} (select * from t {filter}) b on a.{key} = b.{key}"
            )
        }
        _ => format!("select * from t {filter} order by {key} {}, id limit 10", pick(rng, &["asc", "desc"])),
    }
}

/// Some rows of the table, few enough to be joined on a column with one value.
fn side(rng: &mut StdRng, alias: &str) -> String {
    let rows = format!(
        "from t where id % 16 < {} and ({} or id % 3 = 0)",
        rng.random_range(1..4),
        condition(rng, 1)
    );
    match rng.random_range(0..8) {
        0 => format!("(select * {rows} order by id limit 40) {alias}"),
        1 => format!("(select * {rows} union all select * from t where id < 9) {alias}"),
        2 => {
            let others =
                "min(id) id, max(big) big, min(huge) huge, max(price) price, min(day) day, min(word) word";
            format!("(select tiny, small, {others} {rows} group by small, tiny) {alias}")
        }
        _ => format!("(select * {rows}) {alias}"),
    }
}

fn on(rng: &mut StdRng, a: &str, b: &str) -> String {
    let key = |rng: &mut StdRng| match rng.random_range(0..4) {
        0 => format!("{a}.id = {b}.id"),
        1 => {
            format!("{a}.{} = {b}.{}", pick(rng, &["id", "small", "big"]), pick(rng, &["id", "tiny", "big"]))
        }
        _ => {
            format!("{a}.{0} = {b}.{0}", pick(rng, &["tiny", "small", "big", "huge", "price", "day", "word"]))
        }
    };
    match rng.random_range(0..6) {
        0 | 1 => format!("{} and {}", key(rng), key(rng)),
        2 => format!("{} and {a}.small {} {b}.id", key(rng), pick(rng, &["<", "<>"])),
        _ => key(rng),
    }
}

fn join_query(rng: &mut StdRng) -> String {
    let (a, b, ab) = (side(rng, "a"), side(rng, "b"), on(rng, "a", "b"));
    let (not, totals) =
        (pick(rng, &["", "not"]), "count(*), sum(a.id), sum(b.id), sum(a.id * b.id), max(b.word)");
    let join = |rng: &mut StdRng| pick(rng, &["join", "join", "left join", "right join"]);
    let (first, second, partner) = (join(rng), join(rng), pick(rng, &["a", "b"]));
    match rng.random_range(0..9) {
        7 | 8 => {
            let (ac, bc) = (on(rng, "a", "c"), on(rng, "b", "c"));
            let bc = if rng.random_bool(0.8) { bc } else { "b.id between 0 and 5".into() };
            let (c, ab) =
                ("(select * from t where id between 0 and 20) c", pick(rng, &["", "on a.id < b.id"]));
            let (a, b) = (
                format!("(select * from {a} where id < 60) a"),
                format!("(select * from {b} where id < 60) b"),
            );
            format!("select {totals}, sum(c.id) from {a} join {b} {ab} join {c} on {ac} and {bc}")
        }
        6 => {
            let same_key = format!("a.id div 90 = b.{}", pick(rng, &["tiny", "small", "big"]));
            format!(
                "select a.id from t a where a.id < 120 and {not} exists (select 1 from t b where {same_key})"
            )
        }
        0 => format!("select a.id, a.word from {a} where {not} exists (select 1 from {b} where {ab})"),
        1 => {
            format!("select a.id from {a} where a.id % 5 = 0 or {not} exists (select 1 from {b} where {ab})")
        }
        2 => format!("select a.day, {totals} from {a} {first} {b} on {ab} group by a.day"),
        _ => {
            let (few, extra) = (condition(rng, 1), on(rng, "c", partner));
            let c = format!("(select * from t where id between 0 and 30 and ({few} or id % 2 = 0)) c");
            format!("select {totals}, sum(c.id) from {a} {first} {b} on {ab} {second} {c} on {extra}")
        }
    }
}

fn group_query(rng: &mut StdRng) -> String {
    let count = rng.random_range(1..3);
    let all = ["id", "id div 3", "-id", "id * 1000003", "small", "big", "huge", "day", "word", "wide"];
    let keys = Vec::from_iter(all.choose_multiple(rng, count).copied()).join(", ");
    let totals =
        pick(rng, &["count(*), sum(price)", "max(word), count(small)", "count(distinct tiny)", "min(id)"]);
    format!("select {keys}, {totals} from t {} group by {keys}", filter(rng))
}

/// Holds more than the memory that the tests give it.
fn large_query(rng: &mut StdRng) -> String {
    let (on, totals) =
        (pick(rng, &["a.id = b.id", "a.id = b.id and a.word = b.word"]), "count(*), sum(a.id)");
    match rng.random_range(0..5) {
        0 => format!("select id * {}, max(word), sum(wide) from t group by 1", pick(rng, &["1", "-7001"])),
        1 => format!("select {totals}, max(a.word) from t a where not exists (select 1 from t b where {on})"),
        kind => {
            let join = ["join", "left join", "right join"][kind - 2];
            format!("select {totals}, max(a.wide), min(b.word), sum(b.wide) from t a {join} t b on {on}")
        }
    }
}

/// Runs random queries on a random table, and returns those that had an answer.
async fn compare(
    seed: u64,
    (most_rows, memory_limit): (usize, usize),
    queries: usize,
    query: fn(&mut StdRng) -> String,
) -> Vec<Outcome> {
    let (mut rng, mut fixture) = (StdRng::seed_from_u64(seed), Fixture::new(memory_limit));
    fixture.create(table());
    let stock = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1)).state();
    let visible = fill(&mut rng, &fixture, &table(), most_rows);
    let visible =
        provider_as_source(Arc::new(MemTable::try_new(visible.schema(), vec![vec![visible]]).unwrap()));
    let mut outcomes = Vec::new();
    for _ in 0..queries {
        let sql = query(&mut rng);
        let Ok(Statement::Query(query)) = Statement::parse(&sql) else { panic!("seed {seed}: {sql}") };
        let ours = fixture.run_query(&query).await;
        let planned = fixture.planner.logical(&query, &fixture.session.scope(), &fixture.tables).expect(&sql);
        let plan = over(planned.plan.clone(), &visible).unwrap();
        let operators = DefaultPhysicalPlanner::default().create_physical_plan(&plan, &stock).await.unwrap();
        match (ours, collect(operators, stock.task_ctx()).await) {
            (Ok(mut outcome), Ok(expected)) => {
                let mut expected = lines(&expected);
                if !sql.ends_with("limit 10") {
                    outcome.rows.sort();
                    expected.sort();
                }
                assert_eq!(outcome.rows, expected, "seed {seed}: {sql}");
                outcomes.push(outcome);
            }
            (Err(ours), Err(_)) => {
                assert_eq!(ours.kind, crate::ErrorKind::Invalid, "seed {seed}: {sql}: {ours}")
            }
            (ours, theirs) => {
                panic!("seed {seed}: {sql}: we gave {:?}, DataFusion {:?}", ours.err(), theirs.err())
            }
        }
    }
    outcomes
}

/// The plan with `rows` in place of each table, and a scan's work done by operators.
fn over(plan: LogicalPlan, rows: &Arc<dyn TableSource>) -> datafusion::error::Result<LogicalPlan> {
    let replace = |node: LogicalPlan| {
        let LogicalPlan::TableScan(scan) = node else { return Ok(Transformed::no(node)) };
        let plan = LogicalPlanBuilder::scan(scan.table_name, rows.clone(), None)?
            .filter(scan.filters.into_iter().fold(lit(true), Expr::and))?
            .project(scan.projected_schema.columns().into_iter().map(Expr::Column))?;
        plan.build().map(Transformed::yes)
    };
    Ok(plan.transform_up_with_subqueries(replace)?.data)
}

/// The seeds to try. `TIDELINE_SEEDS` asks for more than the default.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("TIDELINE_SEEDS").map_or(10, |count| count.parse().expect("TIDELINE_SEEDS is a number"))
}

#[tokio::test(flavor = "multi_thread")]
async fn fused_aggregates_equal_datafusions() {
    let (mut folded, mut widened, mut mixed) = (0, 0, 0);
    for seed in seeds() {
        for outcome in
            compare(seed, (if seed % 10 == 9 { 9000 } else { 1100 }, AMPLE), 25, aggregate_query).await
        {
            let packs = (outcome.metric("packs_folded"), outcome.metric("packs_widened"));
            (folded, widened) = (folded + packs.0, widened + packs.1);
            mixed += usize::from(packs.0 > 0 && packs.1 > 0);
        }
    }
    assert!(
        folded > 100 && widened > 30 && mixed > 10,
        "{folded} folded, {widened} widened, {mixed} queries did both"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_limits_and_dynamic_bounds_keep_datafusions_rows() {
    let (mut filtered, mut pruned) = (0, 0);
    for seed in seeds() {
        for outcome in compare(seed, (if seed % 10 == 9 { 9000 } else { 300 }, AMPLE), 20, row_query).await {
            filtered += outcome.metric("packs_filtered");
            pruned += outcome.metric("packs_pruned");
        }
    }
    assert!(filtered > 50 && pruned > 20, "{filtered} packs filtered, {pruned} pruned");
}

/// Fails unless each counter is above zero in some of the outcomes.
fn assert_ran(outcomes: &[Outcome], counters: &[&str]) {
    for counter in counters {
        assert!(outcomes.iter().any(|outcome| outcome.metric(counter) > 0), "no query had {counter}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_equal_datafusions() {
    let mut outcomes = Vec::new();
    for seed in seeds() {
        outcomes.extend(compare(seed, (300, AMPLE), 25, join_query).await);
    }
    assert_ran(&outcomes, &["rows_held", "key_sets", "sides_swapped"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_equal_datafusions() {
    let mut outcomes = Vec::new();
    for seed in seeds() {
        outcomes
            .extend(compare(seed, (if seed % 5 == 4 { 9000 } else { 300 }, AMPLE), 10, group_query).await);
    }
    assert_ran(&outcomes, &["window_parts", "hashed_parts"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_and_groups_that_outgrow_memory_go_to_disk() {
    let mut outcomes = Vec::new();
    for seed in seeds().step_by(4) {
        outcomes.extend(compare(seed, (6000, 400 << 10), 8, large_query).await);
    }
    assert_ran(&outcomes, &["joins_dealt", "groups_dealt_to_disk"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_that_follow_from_others_split_no_group() {
    let (mut rng, mut fixture) = (StdRng::seed_from_u64(5), Fixture::new(AMPLE));
    fixture.create(table());
    fill(&mut rng, &fixture, &table(), 300);
    for (join, implied) in [("join t b on b.id = a.id", 3), ("left join t b on b.id = a.small", 2)] {
        let grouped = async |id: &str| {
            let shown = "a.word, a.wide, b.day, count(*)";
            let sql = format!("select {shown} from t a {join} group by a.word, {id}, a.wide, b.day");
            let mut rows = fixture.run(&sql).await.unwrap().rows;
            rows.sort();
            (rows, fixture.run(&format!("explain {sql}")).await.unwrap().rows.pop().unwrap())
        };
        let ((rows, plan), (expected, _)) = (grouped("a.id").await, grouped("a.id + 0").await);
        assert!(rows == expected && rows.len() > 10, "{join}");
        assert!(plan.contains(&format!("GroupExec: keys={}", 4 - implied)), "{plan}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_that_never_repeat_skip_the_first_table() {
    let (mut fixture, rows) = (Fixture::new(AMPLE), 400_000);
    fixture.create(table());
    let keys = Vec::from_iter(0..rows);
    fixture.commit(TABLE, 10, &keys, false, &[Arc::new(Int64Array::from(keys.clone()))]);
    let groups = "select count(*) n, max(id) m from t group by id % 390000 * 1000003";
    let outcome =
        fixture.run(&format!("select count(*), sum(n * n), min(m) from ({groups}) g")).await.unwrap();
    assert_eq!(outcome.rows, ["390000,420000,10000"]);
    assert_ran(&[outcome], &["tables_skipped"]);
}
