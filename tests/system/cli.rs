//! `tideline sql`, as scripts use it.

use std::process::Stdio;

use anyhow::{Context, Result};
use tideline_bench::server::{ANY_PORT, Server};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::fixture::{PATIENCE, TIDELINE, playground};

/// How a run ended: its exit code, its output and its errors.
type Ended = (Option<i32>, String, String);

fn spawn(addr: &str, args: &[&str]) -> Result<Child> {
    let mut command = Command::new(TIDELINE);
    command.args(["sql", "--flight-addr", addr]).args(args).kill_on_drop(true);
    Ok(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

async fn finish(mut child: Child, input: &str) -> Result<Ended> {
    child.stdin.take().context("no stdin")?.write_all(input.as_bytes()).await?;
    let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await??;
    Ok((output.status.code(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

async fn sql(server: &Server, args: &[&str], input: &str) -> Result<Ended> {
    finish(spawn(&server.flight_addr().await?, args)?, input).await
}

fn success(output: &str) -> Ended {
    (Some(0), output.to_owned(), String::new())
}

#[tokio::test]
async fn each_format_prints_rows_nulls_and_empty_results() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let fill = r#"CREATE TABLE t (id INT PRIMARY KEY, s TEXT, d DECIMAL(4, 2));
                  INSERT INTO t VALUES (1, 'a,"b"', 1.5), (2, NULL, NULL)"#;
    assert_eq!(sql(&server, &[fill], "").await?, success("OK\nOK, 2 rows affected\n"));
    let table = r#"+----+-------+------+
| id | s     | d    |
+----+-------+------+
| 1  | a,"b" | 1.50 |
| 2  | NULL  | NULL |
+----+-------+------+
+----+
| id |
+----+
+----+
"#;
    let csv = "id,s,d\n1,\"a,\"\"b\"\"\",1.50\n2,,\nid\n";
    let json = r#"[{"id":1,"s":"a,\"b\"","d":1.50},
 {"id":2,"s":null,"d":null}]
[]
"#;
    for (format, output) in [("table", table), ("csv", csv), ("json", json)] {
        let queries = "SELECT * FROM t ORDER BY id; SELECT id FROM t WHERE id > 2;";
        assert_eq!(sql(&server, &["--format", format, queries], "").await?, success(output));
    }
    server.stop().await
}

#[tokio::test]
async fn a_script_runs_in_one_session_and_stops_at_its_first_error() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let script = "\u{feff}-- a comment; it's no statement\r
        CREATE TABLE t (`a;b` TEXT);;\r
        BEGIN; INSERT INTO t VALUES ('undone'); ROLLBACK;
        INSERT INTO t /* ; */ VALUES ('x;y'), ('it\\'s;'), ('é'';'), ('two\nlines'); # ;
        SELECT * FROM t ORDER BY 1;
        SELECT 1--1 AS rows_affected";
    let output = "a;b\nit's;\n\"two\nlines\"\nx;y\né';\nrows_affected\n2\n";
    assert_eq!(sql(&server, &["--format", "csv"], script).await?, success(output));

    let script = "SELECT 1 AS n;\nSELECT * FROM missing;\nDELETE FROM t;\n";
    let (code, output, errors) = sql(&server, &["--format", "csv"], script).await?;
    assert_eq!((code, output.as_str()), (Some(1), "n\n1\n"));
    assert!(errors.contains("line 2") && errors.contains("missing"), "{errors}");
    let (code, _, errors) = sql(&server, &[], "-- old Mac line ends\rDELETE FROM t;\r").await?;
    assert!(code == Some(1) && errors.contains("carriage return"), "{errors}");
    assert_eq!(server.session().await?.integer("SELECT count(*) FROM t").await?, 4);
    server.stop().await
}

#[tokio::test]
async fn a_closed_pipe_ends_quietly_and_a_lost_server_does_not() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let addr = server.flight_addr().await?;
    let first_line = async |child: &mut Child| {
        anyhow::Ok(BufReader::new(child.stdout.take().context("no stdout")?).lines().next_line().await?)
    };
    let ten = format!("(SELECT 0{})", " UNION ALL SELECT 1".repeat(9));
    let million = format!("WITH t (n) AS {ten} SELECT a.n FROM t a, t b, t c, t d, t e, t f");
    let mut child = spawn(&addr, &["--format", "csv", &million])?;
    assert_eq!(first_line(&mut child).await?.as_deref(), Some("n"));
    assert_eq!(finish(child, "").await?, success(""));

    let mut child = spawn(&addr, &[])?;
    child.stdin.as_mut().context("no stdin")?.write_all(b"BEGIN;\n").await?;
    assert_eq!(first_line(&mut child).await?.as_deref(), Some("OK"));
    drop(server);
    let (code, _, errors) = finish(child, "COMMIT;\n").await?;
    assert!(code == Some(1) && errors.contains("lost the Flight SQL connection"), "{errors}");
    Ok(())
}

#[tokio::test]
async fn with_no_server_it_says_where_it_looked() -> Result<()> {
    // A socket that is bound and does not listen keeps its port from others, and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(ANY_PORT.parse()?)?;
    let addr = socket.local_addr()?.to_string();
    let (code, output, errors) = finish(spawn(&addr, &["SELECT 1"])?, "").await?;
    assert_eq!((code, output.as_str()), (Some(1), ""));
    assert!(errors.contains(&addr) && errors.contains("tideline playground"), "{errors}");
    Ok(())
}
