//! Three real PDs and three real TiKVs on loopback, which can be killed and started again.

use std::ffi::OsString;
use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;
use tideline_bench::process::Process;
use tideline_bench::server::ANY_PORT;

use super::until;
use crate::setup::SOURCES;

const MEMBERS: usize = 3;
const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

/// One server, with what it takes to start it again.
pub struct Node {
    pub name: String,
    command: Command,
    log: PathBuf,
    process: Option<Process>,
}

impl Node {
    fn start(
        executable: &Path,
        dir: &Path,
        name: String,
        config: &str,
        args: &[(&str, &str)],
    ) -> Result<Self> {
        let (mut command, log) = (Command::new(executable), dir.join(format!("{name}.log")));
        let paths = [("--config", Path::new(SOURCES).join(config)), ("--data-dir", dir.join(&name))];
        for (flag, path) in paths.into_iter().chain([("--log-file", log.clone())]) {
            command.args([OsString::from(flag), path.into()]);
        }
        command.args(args.iter().flat_map(|(flag, value)| [flag, value]));
        let mut node = Self { name, command, log, process: None };
        node.revive().map(|()| node)
    }

    /// Sends SIGKILL. Fails if it had ended by itself.
    pub fn kill(&mut self) -> Result<()> {
        self.process.take().map_or(Ok(()), |mut process| process.check_running())
    }

    pub fn revive(&mut self) -> Result<()> {
        self.process = Some(Process::spawn(&self.name, &mut self.command, drop)?);
        Ok(())
    }

    /// The lines of its log that tell of a panic.
    pub fn panics(&self) -> Result<Vec<String>> {
        let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
        let panics = log.lines().filter(|line| line.contains("[FATAL]") || line.contains("panicked"));
        Ok(panics.map(|line| format!("{}: {line:.300}", self.name)).collect())
    }
}

/// A loopback address that is free now. Servers announce theirs as given, so they cannot be left to choose.
pub fn free_address() -> Result<String> {
    Ok(TcpListener::bind(ANY_PORT)?.local_addr()?.to_string())
}

/// PD's HTTP API.
pub struct Api {
    /// Where the members take clients.
    pub members: Vec<String>,
    http: reqwest::Client,
}

/// A region as PD reports it, with its keys in upper-case hex.
#[derive(Clone, Deserialize)]
pub struct Region {
    pub id: u64,
    pub start_key: String,
    pub end_key: String,
    #[serde(default)]
    pub peers: Vec<Peer>,
    #[serde(default)]
    pub leader: Peer,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub store_id: u64,
    pub is_learner: bool,
}

impl Api {
    /// Asks the first member that is up, which passes the request to its leader.
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        for member in &self.members {
            let request = self.http.request(method.clone(), format!("http://{member}/pd/api/v1/{path}"));
            let Ok(reply) = request.json(body).send().await else { continue };
            let (status, text) = (reply.status(), reply.text().await?);
            ensure!(status.is_success(), "PD answered {status} to {path}: {}", text.trim());
            return Ok(serde_json::from_str(&text)?);
        }
        anyhow::bail!("no PD answered {path}")
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, &Value::Null).await
    }

    pub async fn regions(&self) -> Result<Vec<Region>> {
        Ok(serde_json::from_value(self.get("regions").await?["regions"].take())?)
    }

    /// What PD and TiKV say that they are.
    pub async fn versions(&self) -> Result<String> {
        let (pd, stores) = (self.get("status").await?, self.get("stores").await?);
        let tikv = stores["stores"].get(0).map(|first| &first["store"]).context("PD lists no store")?;
        let [pd, tikv] = [&pd, tikv].map(|server| format!("{} at {}", server["version"], server["git_hash"]));
        Ok(format!("PD {pd}, TiKV {tikv}").replace('"', ""))
    }
}

/// Starts the PDs and the TiKVs, and waits until every region has all its voters.
pub async fn start(pd_server: &Path, tikv_server: &Path, dir: &Path) -> Result<(Api, Vec<Node>, Vec<Node>)> {
    let addresses = || (0..MEMBERS).map(|_| free_address()).collect::<Result<Vec<_>>>();
    let (members, peers, stores) = (addresses()?, addresses()?, addresses()?);
    let named = peers.iter().enumerate().map(|(number, peer)| format!("pd{number}=http://{peer}"));
    let (initial, all_members) = (named.collect::<Vec<_>>().join(","), members.join(","));
    let pd = |number: usize| {
        let name = format!("pd{number}");
        let [client, peer] = [&members, &peers].map(|addresses| format!("http://{}", addresses[number]));
        let args = [
            ("--name", &*name),
            ("--client-urls", &client),
            ("--peer-urls", &peer),
            ("--initial-cluster", &initial),
        ];
        Node::start(pd_server, dir, name.clone(), "soak-pd.toml", &args)
    };
    let tikv = |number: usize| {
        let args = [("--pd", &*all_members), ("--addr", &stores[number])];
        Node::start(tikv_server, dir, format!("tikv{number}"), "../tests/system/tikv.toml", &args)
    };
    let pds = (0..MEMBERS).map(pd).collect::<Result<_>>()?;
    let api = Api { members, http: reqwest::Client::builder().no_proxy().timeout(HTTP_TIMEOUT).build()? };
    until("PD to have a leader", async || Ok(api.get("leader").await?["name"].is_string())).await?;
    let tikvs = (0..MEMBERS).map(tikv).collect::<Result<_>>()?;
    let is_whole = |region: &Region| region.peers.iter().filter(|peer| !peer.is_learner).count() == MEMBERS;
    let are_whole = async || api.regions().await.map(|all| !all.is_empty() && all.iter().all(is_whole));
    until("every region to have its voters", are_whole).await?;
    Ok((api, pds, tikvs))
}
