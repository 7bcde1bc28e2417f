//! What statements mean, what is refused, and which plan they get.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, BinaryArray, Int64Array};
use tideline_codec::key::int_handle;
use tideline_codec::schema::{
    ColumnInfo, FieldType, Name, Partition, PartitionInfo, TableInfo, TypeCode, ViewInfo,
};
use tideline_columnar::TableId;
use tideline_learner::Table;

use super::fixture::Fixture;
use crate::engine::STACK_BYTES;
use crate::mysql::functions;
use crate::session::SessionView;
use crate::sql::{Change, Statement, parse_query};
use crate::{ErrorKind, ReadEngine, Write};

const ROWS: i64 = 40_000;

/// `Orders(Id, Total, Note)`, in two partitions by the parity of `Id`, and `odd(id, doc GEOMETRY, day DATE)`.
fn fixture(memory_limit: usize) -> Fixture {
    let mut fixture = Fixture::new(memory_limit);
    let column = |id, name, code| ColumnInfo::new(id, name, FieldType::new(code));
    let columns = vec![
        column(1, "Id", TypeCode::BIGINT),
        column(2, "Total", TypeCode::INT),
        column(3, "Note", TypeCode::TEXT),
    ];
    let definitions =
        [11, 12].map(|id| Partition { id, name: Name::new("p"), ..Partition::default() }).into();
    let partition = Some(PartitionInfo { enable: true, definitions, ..PartitionInfo::default() });
    fixture.create(TableInfo { partition, ..TableInfo::new(10, "Orders", columns, &[0]) });
    for (parity, physical) in [(0, 11), (1, 12)] {
        for keys in Vec::from_iter((parity..ROWS).step_by(2)).chunks(2000) {
            let columns: [ArrayRef; _] = [
                Arc::new(Int64Array::from(keys.to_vec())),
                Arc::new(Int64Array::from_iter_values(keys.iter().map(|key| key * 7919 % ROWS))),
                Arc::new(BinaryArray::from_iter_values(keys.iter().map(|key| format!("note {}", key % 3)))),
            ];
            fixture.commit(physical, 1, keys, false, &columns);
            fixture.flush();
        }
    }
    let columns = vec![
        column(1, "id", TypeCode::BIGINT),
        column(2, "doc", TypeCode(255)),
        column(3, "day", TypeCode::DATE),
    ];
    fixture.create(TableInfo::new(20, "odd", columns.clone(), &[0]));
    let zero_date = Arc::new(Int64Array::from(vec![i64::MIN]));
    fixture.commit(
        20,
        1,
        &[1],
        false,
        &[Arc::new(Int64Array::from(vec![1])), Arc::new(BinaryArray::from_vec(vec![b"{}"])), zero_date],
    );
    let info = TableInfo::new(30, "elsewhere", columns, &[0]);
    fixture.tables.push(Arc::new(Table { database: "test".into(), info, replicated: false }));
    fixture
}

#[tokio::test]
async fn names_match_in_any_case_and_come_back_as_written() {
    let fixture = fixture(1 << 30);
    let outcome = fixture
        .run("SELECT `ID`, o.total AS `Sum Due`, NOTE FROM `TEST`.`orders` AS O WHERE `o`.id = 4")
        .await
        .unwrap();
    assert_eq!(outcome.names, ["ID", "Sum Due", "NOTE"]);
    assert_eq!(outcome.rows, ["4,31676,note 1"]);
    let outcome = fixture
        .run("select date '1998-12-01' - interval '90' day (3), 0.06 - 0.01, \"Text\";")
        .await
        .unwrap();
    assert_eq!(outcome.rows, ["1998-09-02,0.05,Text"]);
    assert_eq!(
        fixture.run("SELECT count(*), max(`rows`), max(lag) FROM tideline.tables").await.unwrap().rows,
        ["0,NULL,NULL"]
    );
}

#[tokio::test]
async fn what_cannot_be_answered_is_refused_by_name() {
    let fixture = fixture(1 << 30);
    assert_eq!(fixture.run("SELECT id FROM odd").await.unwrap().rows, ["1"]);
    for (sql, kind, words) in [
        ("SELECT * FROM nowhere", ErrorKind::NotFound, "test.nowhere"),
        ("SELECT * FROM '/etc/passwd'", ErrorKind::NotFound, "/etc/passwd"),
        ("SELECT id FROM elsewhere", ErrorKind::Refused, "test.elsewhere is not replicated"),
        ("SELECT nothing FROM orders", ErrorKind::Invalid, "nothing"),
        ("SELECT * FROM odd", ErrorKind::Unsupported, "odd.doc"),
        ("SELECT id FROM odd WHERE doc IS NULL", ErrorKind::Unsupported, "odd.doc"),
        ("SELECT count(o.doc) FROM odd o", ErrorKind::Unsupported, "odd.doc"),
        (
            "SELECT id FROM odd WHERE EXISTS (SELECT 1 FROM orders WHERE doc = 1)",
            ErrorKind::Unsupported,
            "odd.doc",
        ),
        ("SELECT id FROM odd WHERE day > '2000-01-01'", ErrorKind::Unsupported, "odd.day"),
        ("SELECT * FROM orders PARTITION (p)", ErrorKind::Unsupported, "PARTITION"),
        ("SELECT id FROM orders WHERE id = ?", ErrorKind::Unsupported, "parameters"),
        ("SELECT 1 INTO copy", ErrorKind::Unsupported, "INTO"),
        ("EXPLAIN ANALYZE SELECT 1 INTO copy", ErrorKind::Unsupported, "INTO"),
        ("EXPLAIN ANALYZE COPY orders TO 'file'", ErrorKind::Unsupported, "only a query"),
    ] {
        let error = fixture.run(sql).await.err().expect(sql);
        assert!(error.kind == kind && error.message.contains(words), "{sql}: {error:?}");
    }
}

#[test]
fn only_queries_reach_the_planner() {
    let parse = |sql| Statement::parse(sql).unwrap();
    for sql in [
        "COPY orders TO 'file'",
        "CREATE TABLE t (a INT)",
        "BEGIN",
        "SET datafusion.execution.batch_size = 1",
    ] {
        assert!(matches!(parse(sql), Statement::Write(Write::Parsed(_))), "{sql}");
    }
    for sql in ["SPLIT TABLE t BY (1)", "SELECT 1; SELECT 2", "SELECT 1 1", ""] {
        assert!(matches!(parse(sql), Statement::Write(Write::Unparsed { .. })), "{sql}");
    }
    let Statement::Change(Change::Set(settings)) =
        parse("SET @@session.READ_ENGINE = 'RowStore', max_execution_time = 250")
    else {
        panic!("not a setting");
    };
    let limit = Some(Duration::from_millis(250));
    let mut set = crate::Settings::default();
    settings.iter().for_each(|setting| setting.apply(&mut set).unwrap());
    assert_eq!((set.read_engine, set.max_execution_time), (ReadEngine::Rowstore, limit));
    for sql in [
        "SET read_engine = 'tape'",
        "SET GLOBAL read_engine = replica",
        "SET max_execution_time = -1",
        "SET a = 1, read_engine = replica",
    ] {
        assert_eq!(Statement::parse(sql).err().expect(sql).kind, ErrorKind::Invalid);
    }
}

#[tokio::test]
async fn a_view_serves_later_statements() {
    let mut fixture = fixture(1 << 30);
    let query = parse_query("SELECT note, count(*) FROM orders GROUP BY note").unwrap().into();
    let columns = vec!["text".into(), "n".into()];
    let view = SessionView { name: "notes".into(), columns, database: "test".into(), query };
    fixture.session.views = Arc::new([view]);
    let outcome = fixture.run("SELECT text FROM notes WHERE n = (SELECT max(n) FROM notes)").await.unwrap();
    assert_eq!(outcome.rows, ["note 0"]);
}

#[test]
fn a_kept_plan_lasts_only_while_it_is_right() {
    let mut fixture = fixture(1 << 30);
    let [Ok(Statement::Query(plain)), Ok(Statement::Query(timed))] =
        ["SELECT id FROM orders", "SELECT now()"].map(Statement::parse)
    else {
        panic!("not queries");
    };
    let plan =
        |fixture: &Fixture, query| fixture.planner.logical(query, &fixture.session.scope(), &fixture.tables);
    let first = plan(&fixture, &plain).unwrap();
    assert!(Arc::ptr_eq(&first, &plan(&fixture, &plain).unwrap()));
    assert!(!Arc::ptr_eq(&plan(&fixture, &timed).unwrap(), &plan(&fixture, &timed).unwrap()));
    fixture.tables.pop();
    assert!(!Arc::ptr_eq(&first, &plan(&fixture, &plain).unwrap()));
    fixture.session.database = "other".into();
    assert!(plan(&fixture, &plain).is_err());
}

#[tokio::test]
async fn a_filter_on_the_key_narrows_what_the_gate_is_asked() {
    let fixture = fixture(1 << 30);
    let outcome =
        fixture.run("SELECT count(*) FROM orders WHERE id >= 10 AND (id < 20 OR id = 30)").await.unwrap();
    assert_eq!(outcome.rows, ["11"]);
    let asked: Vec<_> =
        fixture.source.asked.lock().drain(..).map(|(id, range)| (id, range.start, range.end)).collect();
    assert_eq!(
        asked,
        [11, 12].map(|id| (TableId(id), int_handle(10).to_vec(), Some(int_handle(31).to_vec())))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_top_k_and_a_join_bound_the_rows_that_are_widened() {
    let fixture = fixture(1 << 30);
    for (sql, rows, sign) in [
        ("SELECT total, note FROM orders ORDER BY total DESC LIMIT 1", "39999,note 1", "dynamic_filters="),
        (
            "SELECT sum(b.id) FROM orders a JOIN orders b ON a.total = b.total WHERE a.id IN (5, 6, 7, 8)",
            "26",
            "key_sets=1",
        ),
    ] {
        assert_eq!(fixture.run(sql).await.unwrap().rows, [rows]);
        let explained = fixture.run(&format!("EXPLAIN ANALYZE {sql}")).await.unwrap();
        assert!(explained.rows[0].contains(sign), "{}", explained.rows[0]);
        let mut scan = &explained.plan;
        while let Some(probe) = scan.children().pop() {
            scan = probe;
        }
        let widened = scan.metrics().unwrap().output_rows().unwrap();
        assert!(widened < ROWS as usize / 2, "{widened} rows in {}", explained.rows[0]);
    }
}

#[tokio::test]
async fn tables_that_only_a_third_connects_make_no_product() {
    let sql = "SELECT count(*) FROM orders a, orders b, orders c WHERE a.id + 1 = c.id AND b.id = c.id
               AND NOT EXISTS (SELECT 1 FROM orders d WHERE d.id = a.id AND d.total < 0)";
    let fixture = fixture(1 << 30);
    let plan = fixture.run(&format!("EXPLAIN {sql}")).await.unwrap().rows.pop().unwrap();
    assert!(plan.contains("InnerJoinExec: inputs=3"), "{plan}");
    assert_eq!(fixture.run(sql).await.unwrap().rows, [(ROWS - 1).to_string()]);
}

#[tokio::test]
async fn a_huge_join_lets_other_tasks_run() {
    let fixture = fixture(1 << 30);
    let endless =
        fixture.run("SELECT count(*) FROM orders a, orders b, orders c WHERE a.id + b.id > c.total");
    // The test has one thread, so the timer fires only if the join yields it.
    assert!(tokio::time::timeout(Duration::from_millis(300), endless).await.is_err());
}

#[tokio::test]
async fn a_join_fails_only_if_the_rows_of_one_key_outgrow_memory() {
    let (fixture, sql) = (fixture(1 << 16), "SELECT count(*) FROM orders a JOIN orders b ON a.total");
    assert_eq!(fixture.run(&format!("{sql} = b.id")).await.unwrap().rows, [ROWS.to_string()]);
    let error = fixture.run(&format!("{sql} * 0 = b.id * 0")).await.err().unwrap();
    assert_eq!(error.kind, ErrorKind::Exhausted, "{error}");
}

#[test]
fn deep_statements_are_answered_or_refused() {
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES).build().unwrap();
    let test = || async {
        let fixture = fixture(1 << 30);
        let chain = |item: &str, count| item.repeat(count);
        let answered = [
            (format!("SELECT 0{}", chain("+1", 500)), "500"),
            (format!("SELECT count(*) FROM orders WHERE id IN (0{})", chain(",1", 5000)), "2"),
        ];
        for (sql, answer) in answered {
            assert_eq!(fixture.run(&sql).await.unwrap().rows, [answer]);
        }
        for sql in [
            format!("SELECT 1{}", chain(" OR 1", 100_000)),
            format!("SELECT {}id{} FROM odd", chain("nullif(", 20), chain(", 1)", 20)),
            format!("SELECT {}1{}", chain("(", 10_000), chain(")", 10_000)),
            format!("SELECT {}1{}", chain("(", 20), chain(&format!("{})", chain("+1", 1000)), 20)),
            format!("SELECT 1, 2{}", chain(" UNION SELECT 1, 2", 10_000)),
            format!("SELECT 1 FROM odd{}", (0..5000).map(|n| format!(", odd a{n}")).collect::<String>()),
        ] {
            assert_eq!(fixture.run(&sql).await.err().unwrap().kind, ErrorKind::Exhausted, "{}", &sql[..30]);
        }
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || runtime.block_on(test())).unwrap().join().unwrap();
}

#[tokio::test]
async fn integers_never_wrap_around() {
    let fixture = fixture(1 << 30);
    let exact = [
        ("select total * total * 10 from orders where total = 39999", "15999200010"),
        ("select sum(id + 9223372036854700000) from orders where id < 2", "18446744073709400001"),
        (
            "select sum(id + 9223372036854700000) over () from orders where id < 2 limit 1",
            "18446744073709400001",
        ),
        (
            "select max(n - 1) from (select sum(id) as n from orders group by id + 1 having sum(id) < 4) as s",
            "2",
        ),
        ("select count(*) from orders where id + 1 < (select sum(id) from orders where id < 4)", "5"),
        ("select min(n) from (select sum(id) as n from orders union all select 2 - 0) as u", "2"),
    ];
    for (sql, expected) in exact {
        assert_eq!(
            fixture.run(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}")).rows,
            [expected],
            "{sql}"
        );
    }
    for sql in ["select 9223372036854775807 + 1", "select sum(id * 9223372036854775807) from orders"] {
        let error = fixture.run(sql).await.err().unwrap_or_else(|| panic!("{sql} has an answer"));
        assert_eq!(error.kind, ErrorKind::Invalid, "{sql}: {error}");
    }
    let fused = fixture.run("select sum(id * total + 1) from orders").await.unwrap();
    assert!(fused.metric("packs_folded") > 0 && fused.metric("packs_widened") == 0);
}

#[test]
fn the_manual_lists_every_function() {
    let manual = include_str!("../../../docs/sql.md");
    let words: Vec<_> = manual.split(|letter: char| !letter.is_alphanumeric() && letter != '_').collect();
    let missing: Vec<_> =
        functions::names().filter(|name| !words.contains(&name.to_uppercase().as_str())).collect();
    assert_eq!(missing, [""; 0]);
}

#[tokio::test]
async fn a_computed_column_is_named_by_its_text() {
    let sql = "SELECT DISTINCT Count( * ),\n 'é' ,  1+Id AS Next, é.Id+\n2, 'a' 'b' IS NULL FROM orders é WHERE id = 1 GROUP BY id";
    let outcome = fixture(1 << 30).run(sql).await.unwrap();
    assert_eq!(outcome.names, ["Count( * )", "é", "Next", "é.Id+\n2", "'a' 'b' IS NULL"]);
}

#[tokio::test]
async fn strings_compare_as_bytes_until_one_ends_in_a_space() {
    let fixture = fixture(1 << 30);
    let sql = "SELECT note, count(*) FROM orders WHERE note >= 'note 2 ' GROUP BY note";
    let Ok(Statement::Query(prepared)) = Statement::parse(sql) else { panic!("not a query") };
    let plain = fixture.run_query(&prepared).await.unwrap();
    assert_eq!(plain.rows, ["note 2,13333"]);
    assert!(plain.metric("packs_folded") > 0);
    for (key, note) in [(ROWS, "note 2  "), (ROWS + 2, "note 1 ")] {
        let id: ArrayRef = Arc::new(Int64Array::from(vec![key]));
        fixture.commit(
            11,
            2,
            &[key],
            false,
            &[id.clone(), id, Arc::new(BinaryArray::from_iter_values([note]))],
        );
        fixture.flush();
    }
    let padded = fixture.run_query(&prepared).await.unwrap();
    assert_eq!(padded.rows, ["note 2,13334"]);
    assert_eq!(padded.metric("packs_pruned"), 1);
}

#[tokio::test]
async fn a_view_of_the_cluster_is_read_as_tidb_writes_it() {
    let mut fixture = fixture(1 << 30);
    let select = "SELECT `o`.`note` AS `note`,COUNT(1) AS `count(*)` FROM (`shop`.`orders` AS `o`) JOIN `shop`.`odd` \
                  WHERE `o`.`note`=_UTF8MB4'note 1' GROUP BY `o`.`note`";
    for (id, name, select) in
        [(40, "Notes", select.replace("shop", "test")), (41, "endless", "SELECT * FROM endless".into())]
    {
        let columns =
            [(1, "Text"), (2, "n")].map(|(id, name)| ColumnInfo::new(id, name, FieldType::default()));
        fixture.create(TableInfo {
            view: Some(ViewInfo { select }),
            ..TableInfo::new(id, name, columns.into(), &[])
        });
    }
    let outcome = fixture.run("SELECT * FROM test.notes").await.unwrap();
    assert_eq!((outcome.names, outcome.rows), (vec!["Text".into(), "n".into()], vec!["note 1,13333".into()]));
    assert_eq!(fixture.run("SELECT * FROM endless").await.err().unwrap().kind, ErrorKind::Exhausted);
}
