//! The soak: bank transfers on a real cluster, while its regions move and every kind of process is killed.
//!
//! It fails at the first wrong total, and if a process ends by itself. Afterwards `verify` must be clean, no
//! TiKV may have panicked, and merges must resume once the replica is dead and detached.

mod cluster;
mod faults;
mod load;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tideline_bench::bank;
use tideline_bench::server::Server;
use tideline_cluster::{Kv, Pd};
use tideline_codec::key::meta;

pub use self::cluster::free_address;
use self::cluster::{Api, Node};
use crate::setup::{SOURCES, directory, output};

/// The bound on every wait, which allows for unoptimised servers on a busy machine.
const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// A tikv-server executable
    #[arg(long, value_name = "PATH")]
    tikv_server: PathBuf,
    /// A pd-server executable
    #[arg(long, value_name = "PATH")]
    pd_server: PathBuf,
    /// How long the faults go on
    #[arg(long, default_value_t = 10)]
    minutes: u16,
}

/// What the loops of one run share. They all run on one thread.
struct Soak {
    tideline: PathBuf,
    api: Api,
    /// The members, as `--pd` takes them.
    pd: String,
    table_id: i64,
    serve_args: Vec<String>,
    /// With its Flight SQL address.
    replica: RefCell<Option<(Server, String)>>,
    started: Instant,
    duration: Duration,
    /// When a TiKV or a PD was last killed.
    last_outage: Cell<Option<Duration>>,
    acknowledged: Cell<i64>,
    counts: RefCell<BTreeMap<String, u64>>,
}

/// Leaves the servers' logs and data in `target/bench/soak` until the next run.
pub async fn run(args: Args, tideline: PathBuf) -> Result<()> {
    let dir = directory()?.join("soak");
    if dir.exists() {
        std::fs::remove_dir_all(&dir)?;
    }
    std::fs::create_dir_all(&dir)?;
    let (go_writer, sources) = (dir.join("soak-writer"), Path::new(SOURCES).join("soak-writer"));
    output(Command::new("go").args(["build", "-o"]).arg(&go_writer).current_dir(sources))?;

    let (api, mut pds, mut tikvs) = cluster::start(&args.pd_server, &args.tikv_server, &dir).await?;
    println!("{}", api.versions().await?);
    let mut playground = Server::writer(&tideline, &api.members.join(","), &["--replicas", "0"])?;
    playground.ready(PATIENCE).await?;
    bank::create(&mut playground.session().await?).await?;
    let soak = Soak::new(tideline, api, &dir, Duration::from_secs(60 * u64::from(args.minutes))).await?;
    let outcome = tokio::select! {
        failed = soak.load(&playground, &go_writer) => failed,
        ended = soak.torment(&mut pds, &mut tikvs) => ended,
    };

    soak.counts.borrow().iter().for_each(|(what, count)| println!("{count:>7} {what}"));
    let panics = tikvs.iter().map(Node::panics).collect::<Result<Vec<_>>>()?.concat();
    ensure!(panics.is_empty(), "a TiKV panicked:\n{}", panics.join("\n"));
    outcome?;
    tikvs.iter_mut().chain(&mut pds).try_for_each(Node::kill)?;
    for needed in ["right answers", "kills of the replica", "splits", "merges", "transfers by the playground"]
    {
        ensure!(soak.counts.borrow().contains_key(needed), "there were no {needed}");
    }
    println!("No wrong total, a clean verify, and no panic in a TiKV's log.");
    Ok(())
}

impl Soak {
    async fn new(tideline: PathBuf, api: Api, dir: &Path, duration: Duration) -> Result<Self> {
        // The accounts have the last id that was given out.
        let kv = Kv::new(Pd::connect(&api.members).await?);
        let last_id = kv.get(meta::global_id().into(), kv.pd().timestamp().await?).await?;
        let table_id = str::from_utf8(&last_id.unwrap_or_default())?.parse()?;
        let (pd, dir) = (api.members.join(","), dir.join("replica").display().to_string());
        let serve_args =
            ["--pd", &pd, "--dir", &dir, "--tables", "test.*", "--addr", &cluster::free_address()?];
        Ok(Self {
            serve_args: serve_args.map(Into::into).into(),
            tideline,
            api,
            pd,
            table_id,
            replica: RefCell::default(),
            started: Instant::now(),
            duration,
            last_outage: Cell::default(),
            acknowledged: Cell::default(),
            counts: RefCell::default(),
        })
    }

    async fn torment(&self, pds: &mut [Node], tikvs: &mut [Node]) -> Result<()> {
        self.start_replica().await?;
        tokio::try_join!(
            self.kill_replicas(),
            self.kill_tikvs(tikvs),
            self.unseat_pds(pds),
            self.move_regions()
        )?;
        let address =
            self.replica.borrow().as_ref().map(|(_, address)| address.clone()).context("no replica")?;
        self.command(&["verify", "--flight-addr", &address]).await?;
        self.abandon().await
    }

    async fn start_replica(&self) -> Result<()> {
        let replica =
            Server::serve(&self.tideline, &Vec::from_iter(self.serve_args.iter().map(String::as_str)))?;
        let address = replica.flight_addr().await?;
        self.replica.replace(Some((replica, address)));
        Ok(())
    }

    fn kill_replica(&self) -> Result<()> {
        self.replica.take().context("no replica")?.0.kill()
    }

    /// Runs a command of the executable, which must succeed.
    async fn command(&self, args: &[&str]) -> Result<()> {
        self.log(format_args!("tideline {}", args[0]));
        let status =
            tokio::process::Command::new(&self.tideline).args(args).kill_on_drop(true).status().await?;
        ensure!(status.success(), "`tideline {}` ended with {status}", args[0]);
        Ok(())
    }

    fn count(&self, what: &str) {
        *self.counts.borrow_mut().entry(what.into()).or_default() += 1;
    }

    fn log(&self, event: fmt::Arguments<'_>) {
        println!("{:>5.0} s: {event}", self.started.elapsed().as_secs_f64());
    }
}

/// Asks until the answer is yes. An error counts as no.
async fn until(what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        match holds().await {
            Ok(true) => return Ok(()),
            last if start.elapsed() > PATIENCE => {
                bail!("waited {PATIENCE:?} for {what}, and last saw {last:?}")
            }
            Ok(false) | Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}
