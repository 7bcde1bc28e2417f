//! A cluster outside the executable, which tests can order about, and `playground --pd` in front of it.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use tideline_bench::server::{ANY_PORT, Server};
use tideline_cluster::Pd;
use tideline_codec::{key, region};
use tideline_proto::metapb::Store;
use tideline_rowstore::{Options, RowStore};
use tokio::process::{Child, Command};

use crate::fixture::{PATIENCE, TIDELINE, agreed, execute_all};

const ANY_LISTENERS: [&str; 4] = ["--flight-addr", ANY_PORT, "--http-addr", ANY_PORT];

/// A row store with one table, `t`, and no replica.
pub struct Cluster {
    /// The SQL writer.
    pub server: Server,
    pub store: RowStore,
    pub pd: Pd,
    address: String,
}

impl Cluster {
    pub async fn start() -> Result<Self> {
        let (store, address) = new_cluster().await?;
        let mut server = Server::writer(Path::new(TIDELINE), &address, &["--replicas", "0"])?;
        server.ready(PATIENCE).await?;
        let fill =
            ["CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)", "INSERT INTO t VALUES (1, 10), (2, 20)"];
        execute_all(&mut server.session().await?, &fill).await?;
        Ok(Self { pd: Pd::connect(std::slice::from_ref(&address)).await?, server, store, address })
    }

    pub async fn attach(&self, more: &[&str]) -> Result<(Server, TempDir)> {
        self.attach_to("test.*", more).await
    }

    pub async fn attach_to(&self, tables: &str, more: &[&str]) -> Result<(Server, TempDir)> {
        let dir = tempfile::tempdir()?;
        let args = [&["--pd", &self.address], &serve_args(&dir, tables)?[..], more].concat();
        let mut server = Server::serve(Path::new(TIDELINE), &args)?;
        server.ready(PATIENCE).await?;
        Ok((server, dir))
    }

    pub fn spawn(&self, subcommand: &str, args: &[&str]) -> Result<Child> {
        spawn(&[&[subcommand, "--pd", &self.address], args].concat())
    }

    pub fn spawn_serve(&self, dir: &TempDir, more: &[&str]) -> Result<Child> {
        self.spawn("serve", &[&serve_args(dir, "test.*")?[..], &ANY_LISTENERS, more].concat())
    }

    pub async fn state(&self) -> Result<(Value, Vec<String>)> {
        state(&self.address).await
    }

    pub async fn tikv(&self) -> Result<Store> {
        self.pd.stores().await?.into_iter().find(|store| store.labels.is_empty()).context("no TiKV")
    }

    /// The id of the region that holds a row.
    pub fn region_of(&self, table_id: i64, row: i64) -> u64 {
        let key = key::encode(&key::record(table_id, &key::int_handle(row)));
        let mut regions = self.store.regions().into_iter().filter_map(|found| found.region);
        regions.find(|region| region::contains(region, &key)).expect("regions cover all keys").id
    }
}

async fn new_cluster() -> Result<(RowStore, String)> {
    let store = RowStore::start(Options::default()).await?;
    let address = store.pd_addr().to_string();
    Ok((store, address))
}

/// Every rule, and the id and labels of every store.
async fn state(pd: &str) -> Result<(Value, Vec<String>)> {
    let http = reqwest::Client::builder().no_proxy().build()?;
    let rules = http.get(format!("http://{pd}/pd/api/v1/config/rules")).send().await?;
    let stores = Pd::connect(&[pd.into()]).await?.stores().await?;
    Ok((rules.json().await?, stores.iter().map(|store| format!("{} {:?}", store.id, store.labels)).collect()))
}

fn serve_args<'a>(dir: &'a TempDir, tables: &'a str) -> Result<[&'a str; 6]> {
    Ok(["--dir", dir.path().to_str().context("not UTF-8")?, "--tables", tables, "--addr", ANY_PORT])
}

/// Starts a command of the executable.
pub fn spawn(args: &[&str]) -> Result<Child> {
    let mut command = Command::new(TIDELINE);
    command.args(args).kill_on_drop(true);
    Ok(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

/// Waits for a command to end with `code`, having said each of `phrases`.
pub async fn ends(child: Child, code: i32, phrases: &[&str]) -> Result<()> {
    let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await??;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(output.status.code() == Some(code), "{}: {said}", output.status);
    assert!(phrases.iter().all(|phrase| said.contains(phrase)), "{phrases:?} in {said}");
    Ok(())
}

pub async fn total(server: &Server) -> Result<i64> {
    server.session().await?.integer("SELECT sum(v) FROM test.t").await
}

#[tokio::test]
async fn the_playground_leaves_an_outside_cluster_without_its_replica_and_never_takes_a_used_one()
-> Result<()> {
    let (_store, pd) = new_cluster().await?;
    let before = state(&pd).await?;
    let mut playground = Server::writer(Path::new(TIDELINE), &pd, &[])?;
    playground.ready(PATIENCE).await?;
    let mut session = playground.session().await?;
    execute_all(&mut session, &["CREATE TABLE t (id INT PRIMARY KEY)", "INSERT INTO t VALUES (7)"]).await?;

    let second = [&["playground", "--pd", &pd], &ANY_LISTENERS[..]].concat();
    ends(spawn(&second)?, 1, &["already holds a schema"]).await?;
    assert_eq!(agreed(&mut session, "SELECT * FROM t").await?, ["7"]);
    playground.stop().await?;
    assert_eq!(state(&pd).await?, before);
    Ok(())
}

#[tokio::test]
async fn the_playground_refuses_a_cluster_that_tidb_has_bootstrapped() -> Result<()> {
    let (store, pd) = new_cluster().await?;
    let key = b"mBootstra\xffpKey\0\0\0\0\xfb\0\0\0\0\0\0\0s";
    store.bulk_load(store.timestamp(), [(key, "220")])?;
    let before = state(&pd).await?;
    let args = [&["playground", "--pd", &pd], &ANY_LISTENERS[..]].concat();
    ends(spawn(&args)?, 1, &["TiDB has bootstrapped"]).await?;
    ends(spawn(&["playground", "--pd", &pd, "--tpch", "1"])?, 2, &["cannot be used with"]).await?;
    assert_eq!(state(&pd).await?, before);
    Ok(())
}
