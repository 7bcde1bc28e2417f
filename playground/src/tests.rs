//! What the writer leaves in the row store, read back without a replica.

use arrow::util::display::{ArrayFormatter, FormatOptions};
use tideline_query::rows::Rows;
use tideline_query::{ErrorKind, InvalidValues, Session, Settings};
use tideline_rowstore::{Options, RowStore};

use crate::catalog::TableName;
use crate::txn::Protocol;
use crate::{DEFAULT_DATABASE, Playground, sql};

/// The row store stops when it is dropped.
async fn playground() -> (Playground, RowStore) {
    let store = RowStore::start(Options::default()).await.unwrap();
    (Playground::start(vec![store.pd_addr().to_string()]).await.unwrap(), store)
}

impl Playground {
    /// The committed rows in key order, each as its values with commas between them.
    async fn dump(&self, table: &str) -> Vec<String> {
        let name = TableName { database: DEFAULT_DATABASE.into(), table: table.into() };
        let Ok(table) = self.catalog.table(&name).await else { return vec!["no such table".into()] };
        let (mut txn, mut pairs) = (self.cluster.begin(Protocol::TWO_PHASE).await.unwrap(), Vec::new());
        for range in table.info.physical_ids().into_iter().map(sql::record_range) {
            pairs.extend(txn.scan_for_write(range, |page| Ok((0..page.len()).collect())).await.unwrap());
        }
        let held = table.info.public_columns().filter(|column| !column.is_virtual());
        let positions = Vec::from_iter(held.map(|column| column.offset as usize));
        let settings = Settings { invalid_values: InvalidValues::Null, ..Settings::default() };
        let rows = Rows::new(&table.info, &positions, &settings).unwrap();
        let (batch, options) =
            (rows.decode(&sql::without_prefix(&pairs)).unwrap(), FormatOptions::new().with_null("NULL"));
        let columns = Vec::from_iter(
            batch.columns().iter().map(|each| ArrayFormatter::try_new(each, &options).unwrap()),
        );
        let row = |row| Vec::from_iter(columns.iter().map(|column| column.value(row).to_string())).join(",");
        (0..batch.num_rows()).map(row).collect()
    }
}

#[tokio::test]
async fn scripts() {
    let (playground, _store) = playground().await;
    let mut sessions = [(); 2].map(|()| Session::new(DEFAULT_DATABASE));
    let mut failures = Vec::new();
    let script = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/writes.txt")).unwrap();
    for line in script.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (text, expected) = line.split_once(" => ").unwrap_or((line, "0"));
        let (session, text) = text.strip_prefix("other: ").map_or((0, text), |text| (1, text));
        let found = match text.strip_prefix("rows of ") {
            Some(table) => Ok(format!("[{}]", playground.dump(table).await.join("; "))),
            None => playground.execute(text, &mut sessions[session]).await.map(|count| count.to_string()),
        };
        let passed = match (&found, expected.split_once(": ")) {
            (Err(error), Some((kind, part))) => {
                format!("{:?}", error.kind) == kind && error.message.contains(part)
            }
            (found, _) => found.as_ref().is_ok_and(|found| found == expected),
        };
        failures.extend((!passed).then(|| format!("{line}\n    gave {found:?}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn a_large_transaction_commits_whole_or_not_at_all() {
    let (playground, _store) = playground().await;
    let [mut session, mut rival] = [(); 2].map(|()| Session::new(DEFAULT_DATABASE));
    let rows = Vec::from_iter((0..1500).map(|id| format!("({id}, 0)"))).join(",");
    let mut run = async |text: &str| playground.execute(text, &mut session).await;
    run("CREATE TABLE t (id INT PRIMARY KEY, v INT)").await.unwrap();
    run("SPLIT TABLE t BY (500), (1000)").await.unwrap();
    assert_eq!(run(&format!("INSERT INTO t VALUES {rows}")).await.unwrap(), 1500);

    run("BEGIN OPTIMISTIC").await.unwrap();
    run("UPDATE t SET v = 7").await.unwrap();
    playground.execute("DELETE FROM t WHERE id = 1499", &mut rival).await.unwrap();
    assert_eq!(run("COMMIT").await.unwrap_err().kind, ErrorKind::Conflict);

    run("BEGIN PESSIMISTIC").await.unwrap();
    // The first key that is locked, and so the primary, is one that never changes.
    assert_eq!(run("DELETE FROM t WHERE id = 2000").await.unwrap(), 0);
    run("UPDATE t SET v = v + 1 WHERE id = 700").await.unwrap();
    run("UPDATE t SET v = v + 1").await.unwrap();
    run("COMMIT").await.unwrap();
    let expected = (0..1499).map(|id| format!("{id},{}", if id == 700 { 2 } else { 1 }));
    assert_eq!(playground.dump("t").await, Vec::from_iter(expected));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_updates_of_one_row_all_count() {
    let (playground, _store) = playground().await;
    let mut session = Session::new(DEFAULT_DATABASE);
    playground.execute("CREATE TABLE t (id INT PRIMARY KEY, v INT)", &mut session).await.unwrap();
    playground.execute("INSERT INTO t VALUES (7, 0)", &mut session).await.unwrap();
    let client = async |switches: u32| {
        let mut session = Session::new(DEFAULT_DATABASE);
        let mode = ["optimistic", "pessimistic"][switches as usize >> 2 & 1];
        let (first, second) = (switches & 1, switches >> 1 & 1);
        let set = format!(
            "SET tidb_enable_1pc = {first}, tidb_enable_async_commit = {second}, tidb_txn_mode = {mode}"
        );
        playground.execute(&set, &mut session).await.unwrap();
        for filter in ["id = 7", "id > 6"].repeat(5) {
            playground
                .execute(&format!("UPDATE t SET v = v + 1 WHERE {filter}"), &mut session)
                .await
                .unwrap();
        }
    };
    futures::future::join_all((0..8).map(client)).await;
    assert_eq!(playground.dump("t").await, ["7,80"]);
}

#[tokio::test]
async fn the_sample_shop_keeps_its_books() {
    let (playground, _store) = playground().await;
    playground.load_sample().await.unwrap();
    let (past_orders, stop) =
        (playground.dump("orders").await.len(), tokio_util::sync::CancellationToken::new());
    tokio::join!(playground.run_sample(stop.clone()), async {
        let sold = async { while playground.dump("orders").await.len() == past_orders {} };
        tokio::time::timeout(std::time::Duration::from_secs(60), sold).await.unwrap();
        stop.cancel();
    });
    let total = async |table, column| -> i64 {
        let rows = playground.dump(table).await;
        rows.iter().map(|row| row.split(',').nth(column).unwrap().parse::<i64>().unwrap()).sum()
    };
    assert_eq!(total("products", 4).await, total("orders", 3).await);
}
