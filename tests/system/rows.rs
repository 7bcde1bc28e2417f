//! What was written is what is read: at once, in every type, and whichever way it reached the replica.

use anyhow::Result;
use tideline_bench::bank::Protocol;
use tideline_bench::server::Server;
use tideline_bench::session::Session;

use crate::fixture::{agreed, execute_all, playground, refusal, replica};
use crate::wire::Table;

/// A column type, and for two values of it, the literal and the text that comes back.
const TYPES: [(&str, [(&str, &str); 2]); 31] = [
    ("TINYINT", [("-128", "-128"), ("127", "127")]),
    ("SMALLINT", [("-32768", "-32768"), ("32767", "32767")]),
    ("MEDIUMINT", [("-8388608", "-8388608"), ("8388607", "8388607")]),
    ("INT", [("-2147483648", "-2147483648"), ("2147483647", "2147483647")]),
    (
        "BIGINT",
        [("-9223372036854775808", "-9223372036854775808"), ("9223372036854775807", "9223372036854775807")],
    ),
    ("TINYINT UNSIGNED", [("0", "0"), ("255", "255")]),
    ("INT UNSIGNED", [("0", "0"), ("4294967295", "4294967295")]),
    ("BIGINT UNSIGNED", [("0", "0"), ("18446744073709551615", "18446744073709551615")]),
    ("FLOAT", [("-1.5", "-1.5"), ("0.1", "0.1")]),
    ("DOUBLE", [("-2.5e-300", "-2.5e-300"), ("3.141592653589793", "3.141592653589793")]),
    ("DECIMAL(15, 2)", [("-0.01", "-0.01"), ("9999999999999.99", "9999999999999.99")]),
    ("DECIMAL(38, 10)", [("0", "0.0000000000"), (DECIMAL_38, DECIMAL_38)]),
    ("DECIMAL(65, 30)", [("1.5", "1.500000000000000000000000000000"), (DECIMAL_65, DECIMAL_65)]),
    ("CHAR(8)", [("''", ""), ("'eight ch'", "eight ch")]),
    ("VARCHAR(32)", [("'it''s '", "it's "), ("'潮线 🌊 é'", "潮线 🌊 é")]),
    ("TEXT", [("'a\\nb'", "a\nb"), ("'longer than twelve bytes'", "longer than twelve bytes")]),
    ("VARBINARY(8)", [("x'00ff80'", "00ff80"), ("''", "")]),
    ("BLOB", [("x'c328'", "c328"), ("'abc'", "616263")]),
    ("TIME(6)", [("'-838:59:59'", "-PT3020399S"), ("'00:00:00.000001'", "PT0.000001S")]),
    ("YEAR", [("0", "0"), ("2155", "2155")]),
    ("BIT(64)", [("b'101'", "5"), ("x'ffffffffffffffff'", "18446744073709551615")]),
    ("ENUM('z', 'é')", [("'z'", "z"), ("2", "é")]),
    ("SET('z', 'a')", [("''", ""), ("'a,z'", "z,a")]),
    ("JSON", [("'null'", "null"), (r#"'{"k":[1,2.0,"é"],"a":{}}'"#, r#"{"a": {}, "k": [1, 2.0, "é"]}"#)]),
    ("VECTOR", [("'[]'", "[]"), ("'[1, -0.5]'", "[1.0, -0.5]")]),
    ("VARCHAR(4) CHARACTER SET latin1", [("'é'", "é"), ("'a '", "a ")]),
    ("CHAR(2) CHARACTER SET gbk", [("'潮线'", "潮线"), ("'a '", "a")]),
    ("DATE", [("'1000-01-01'", "1000-01-01"), ("'9999-12-31'", "9999-12-31")]),
    ("DATETIME", [("'1969-12-31 23:59:59'", "1969-12-31T23:59:59"), ("'2024-02-29'", "2024-02-29T00:00:00")]),
    (
        "DATETIME(6)",
        [
            ("'1000-01-01 00:00:00.000001'", "1000-01-01T00:00:00.000001"),
            ("'9999-12-31 23:59:59.999999'", "9999-12-31T23:59:59.999999"),
        ],
    ),
    (
        "TIMESTAMP(3)",
        [
            ("'1970-01-01 00:00:01'", "1970-01-01T00:00:01Z"),
            ("'2038-01-19 03:14:07.999'", "2038-01-19T03:14:07.999Z"),
        ],
    ),
];
const DECIMAL_38: &str = "-1234567890123456789012345678.0123456789";
const DECIMAL_65: &str = "-12345678901234567890123456789012345.123456789012345678901234567890";

/// Each kind of handle: the definition of a table with a column `k`, and three values of `k` in order.
const HANDLES: [(&str, [&str; 3]); 11] = [
    ("k BIGINT PRIMARY KEY", ["-9223372036854775808", "0", "9223372036854775807"]),
    ("k BIGINT UNSIGNED PRIMARY KEY", ["0", "9223372036854775808", "18446744073709551615"]),
    ("k INT", ["-1", "0", "1"]),
    ("k VARCHAR(32) PRIMARY KEY", ["", "12345678", "12345678é"]),
    ("k DECIMAL(10, 2) PRIMARY KEY", ["-1.50", "0.00", "99999999.99"]),
    ("k CHAR(8) COLLATE utf8mb4_general_ci PRIMARY KEY", ["a", "B", "ç"]),
    ("k VARCHAR(8), PRIMARY KEY (k(2))", ["aaz", "ab", "éééé"]),
    ("k CHAR(8) COLLATE utf8mb4_0900_bin PRIMARY KEY", ["A", "a", "é"]),
    ("k DATE PRIMARY KEY", ["1969-12-31", "1970-01-01", "2024-02-29"]),
    ("k INT, j VARCHAR(8) DEFAULT 'j', PRIMARY KEY (k, j)", ["-1", "0", "1"]),
    ("k VARCHAR(8), j BIGINT DEFAULT -7, PRIMARY KEY (j, k) CLUSTERED", ["a", "ab", "b"]),
];

/// Queries with the lines that they must give.
type Expected = Vec<(String, Vec<String>)>;

/// Checks the playground's replica, which got the rows from the log, and then a new one, which gets them from
/// snapshots.
async fn check_log_and_snapshot(server: Server, expected: &Expected) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let late = replica(&server, dir.path()).await?;
    for (path, server) in [("log", &server), ("snapshot", &late)] {
        let mut session = server.session().await?;
        for (sql, lines) in expected {
            assert_eq!(&agreed(&mut session, sql).await?, lines, "{sql}, by {path}");
        }
    }
    late.stop().await?;
    server.stop().await
}

/// Creates a table and waits until the replica follows it, so that its rows come by the log.
async fn create(session: &mut Session, name: &str, columns: &str) -> Result<()> {
    session.execute(&format!("CREATE TABLE {name} ({columns})")).await?;
    assert_eq!(session.integer(&format!("SELECT count(*) FROM {name}")).await?, 0);
    Ok(())
}

#[tokio::test]
async fn every_type_comes_back_in_both_row_formats() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    let columns = TYPES.iter().enumerate().map(|(index, (name, _))| format!("c{index} {name} NULL"));
    let columns = columns.collect::<Vec<_>>().join(", ");
    create(&mut session, "t", &format!("id BIGINT PRIMARY KEY, {columns}")).await?;
    let mut rows = Vec::new();
    for format in [1, 2] {
        session.execute(&format!("SET tidb_row_format_version = {format}")).await?;
        for pick in 0..3 {
            let cells = TYPES.map(|(_, values)| values.get(pick).copied().unwrap_or(("NULL", "NULL")));
            let (id, literals) = (rows.len(), cells.map(|cell| cell.0).join(", "));
            session.execute(&format!("INSERT INTO t VALUES ({id}, {literals})")).await?;
            rows.push(format!("{id}|{}", cells.map(|cell| cell.1).join("|")));
        }
    }
    let table = Table::find(&server, "t").await?;
    let is_v2 = |value: Vec<u8>| value[0] == 128;
    assert_eq!((is_v2(table.get(0).await?), is_v2(table.get(3).await?)), (false, true));
    check_log_and_snapshot(server, &vec![("SELECT * FROM t ORDER BY id".to_owned(), rows)]).await
}

#[tokio::test]
async fn every_kind_of_handle_names_its_row() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    let mut expected = Expected::new();
    for (index, (columns, [low, middle, high])) in HANDLES.into_iter().enumerate() {
        let table = format!("t{index}");
        create(&mut session, &table, &format!("v INT, {columns}")).await?;
        let statements = [
            "SET tidb_row_format_version = 1",
            &format!("INSERT INTO {table} (k, v) VALUES ('{high}', 3), ('{middle}', 2)"),
            "SET tidb_row_format_version = 2",
            &format!("INSERT INTO {table} (k, v) VALUES ('{low}', 1)"),
            &format!("UPDATE {table} SET v = v * 10 WHERE k = '{low}'"),
            &format!("DELETE FROM {table} WHERE k = '{middle}'"),
        ];
        execute_all(&mut session, &statements).await?;
        let (low_row, high_row) = (format!("{low}|10"), format!("{high}|3"));
        let select = |rest: &str| format!("SELECT k, v FROM {table} {rest}");
        expected.push((select("ORDER BY k"), vec![low_row.clone(), high_row.clone()]));
        expected.push((select(&format!("WHERE k >= '{middle}'")), vec![high_row]));
        expected.push((select(&format!("WHERE k = '{low}'")), vec![low_row]));
    }
    check_log_and_snapshot(server, &expected).await
}

#[tokio::test]
async fn a_value_that_arrow_cannot_hold_fails_only_a_query_that_needs_it() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    let columns = "id INT PRIMARY KEY, k INT, day DATE NOT NULL, s TEXT CHARACTER SET latin1, \
                   next INT AS (k + 1) STORED";
    create(&mut session, "t", columns).await?;
    let rows = "INSERT INTO t (id, k, day, s) VALUES (1, 1, '2027-04-31', x'e9'), (2, 2, '2020-01-01', 'a')";
    execute_all(&mut session, &["SET sql_mode = 'ALLOW_INVALID_DATES'", rows]).await?;
    assert_eq!(agreed(&mut session, "SELECT next FROM t ORDER BY id").await?, ["2", "3"]);
    assert_eq!(session.query("SELECT day, s FROM t WHERE k = 2").await?.lines(), ["2020-01-01|a"]);
    for (sql, words) in [
        ("SELECT id FROM t WHERE day > '2025-01-01'", ["t.day", "tideline_invalid_values"]),
        ("SELECT s FROM t", ["t.s", "tideline_invalid_values"]),
    ] {
        let status = refusal(session.query(sql).await)?;
        assert!(words.iter().all(|word| status.message().contains(word)), "{status}");
    }
    session.execute("SET tideline_invalid_values = 'null'").await?;
    assert_eq!(agreed(&mut session, "SELECT id, s FROM t WHERE day IS NULL").await?, ["1|NULL"]);
    assert_eq!(agreed(&mut session, "SELECT count(day), count(s) FROM t").await?, ["1|1"]);
    server.stop().await
}

#[tokio::test]
async fn a_timestamp_is_on_the_sessions_wall_clock() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    create(&mut session, "t", "id INT PRIMARY KEY, at TIMESTAMP, plain DATETIME").await?;
    let rows =
        "INSERT INTO t VALUES (1, '2024-01-01 00:30:00', '2024-01-01'), (2, '2024-07-01 12:00:00', NULL)";
    execute_all(&mut session, &["SET time_zone = 'Europe/Berlin'", rows]).await?;
    for (zone, winter, summer, in_2023) in [
        ("Europe/Berlin", "2024-01-01T00:30:00", "2024-07-01T12:00:00", "0"),
        ("UTC", "2023-12-31T23:30:00Z", "2024-07-01T10:00:00Z", "1"),
        ("+14:00", "2024-01-01T13:30:00", "2024-07-02T00:00:00", "0"),
    ] {
        session.execute(&format!("SET time_zone = '{zone}'")).await?;
        let expected = [format!("{winter}|2024-01-01T00:00:00"), format!("{summer}|NULL")];
        assert_eq!(agreed(&mut session, "SELECT at, plain FROM t ORDER BY id").await?, expected);
        assert_eq!(agreed(&mut session, "SELECT count(*) FROM t WHERE at < '2024-01-01'").await?, [in_2023]);
    }
    server.stop().await
}

#[tokio::test]
async fn long_values_come_back_whole() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    create(&mut session, "t", "id BIGINT PRIMARY KEY, v LONGTEXT").await?;
    // A value leaves its lock above 255 bytes, and a v2 row widens its offsets above 65,535.
    let lengths = (240..=258).chain([65_535, 65_536, 1 << 20]);
    let mut rows = Vec::new();
    for length in lengths {
        let value: String = ('a'..='w').cycle().take(length).collect();
        session.execute(&format!("INSERT INTO t VALUES ({length}, 'old {value}')")).await?;
        session.execute(&format!("UPDATE t SET v = '{value}' WHERE id = {length}")).await?;
        rows.push(format!("{length}|{value}"));
    }
    check_log_and_snapshot(server, &vec![("SELECT * FROM t ORDER BY id".to_owned(), rows)]).await
}

#[tokio::test]
async fn a_query_sees_the_commit_before_it_in_every_protocol() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let (mut writer, mut reader) = (server.session().await?, server.session().await?);
    create(&mut writer, "t", "id BIGINT PRIMARY KEY, v BIGINT, note TEXT").await?;
    writer.execute("SPLIT TABLE t BY (100)").await?;
    let long = "n".repeat(400);
    // The last step leaves the table empty. Some steps stay in one region, and some span both.
    let steps: [(&[&str], &[&str]); 8] = [
        (&["INSERT INTO t VALUES (1, 1, 'short')"], &["1|1|5"]),
        (
            &[&format!("INSERT INTO t VALUES (2, 2, '{long}'), (200, 3, NULL)")],
            &["1|1|5", "2|2|400", "200|3|NULL"],
        ),
        (&["UPDATE t SET v = v + 10"], &["1|11|5", "2|12|400", "200|13|NULL"]),
        (
            &["BEGIN", "DELETE FROM t WHERE id > 1", "UPDATE t SET v = 0"],
            &["1|11|5", "2|12|400", "200|13|NULL"],
        ),
        (&["ROLLBACK"], &["1|11|5", "2|12|400", "200|13|NULL"]),
        (
            &["BEGIN", "DELETE FROM t WHERE id < 3", "INSERT INTO t VALUES (2, 7, '')", "COMMIT"],
            &["2|7|0", "200|13|NULL"],
        ),
        (&["UPDATE t SET id = 300 WHERE id = 2"], &["200|13|NULL", "300|7|0"]),
        (&["DELETE FROM t"], &[]),
    ];
    for protocol in Protocol::ALL {
        protocol.select(&mut writer).await?;
        for format in [1, 2] {
            writer.execute(&format!("SET tidb_row_format_version = {format}")).await?;
            for (statements, rows) in &steps {
                execute_all(&mut writer, statements).await?;
                let found = agreed(&mut reader, "SELECT id, v, length(note) FROM t ORDER BY id").await?;
                assert_eq!(found, *rows, "after {statements:?} with {protocol:?} in format {format}");
            }
        }
    }
    server.stop().await
}

#[tokio::test]
async fn a_truncated_or_dropped_table_gives_none_of_its_old_rows() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let (mut writer, mut reader) = (server.session().await?, server.session().await?);
    create(&mut writer, "t", "id BIGINT PRIMARY KEY, v BIGINT").await?;
    writer.execute("INSERT INTO t VALUES (1, 10), (2, 20)").await?;
    assert_eq!(reader.integer("SELECT count(*) FROM t").await?, 2);

    writer.execute("TRUNCATE TABLE t").await?;
    assert_eq!(reader.integer("SELECT count(*) FROM t").await?, 0);
    writer.execute("INSERT INTO t VALUES (2, 21)").await?;
    assert_eq!(agreed(&mut reader, "SELECT * FROM t").await?, ["2|21"]);

    writer.execute("DROP TABLE t").await?;
    let status = refusal(reader.query("SELECT * FROM t").await)?;
    assert_eq!(status.code(), tonic::Code::NotFound, "{status}");
    assert_eq!(reader.integer("SELECT count(*) FROM tideline.tables WHERE table_name = 't'").await?, 0);

    execute_all(&mut writer, &["CREATE TABLE t (name VARCHAR(8))", "INSERT INTO t VALUES ('new')"]).await?;
    assert_eq!(agreed(&mut reader, "SELECT * FROM t").await?, ["new"]);
    server.stop().await
}
