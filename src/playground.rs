//! `tideline playground`: a throwaway row store, a SQL writer and a replica in one process.
//!
//! They meet only over loopback, through the same protocol as a real cluster's. So an outside test cluster can
//! take the row store's place.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tideline_cluster::Pd;
use tideline_learner::{Config, Replica};
use tideline_playground::{DEFAULT_DATABASE, Playground};
use tideline_query::{Options, ReadEngine};
use tideline_rowstore::RowStore;
use tokio_util::sync::CancellationToken;

use crate::endpoints::{self, Addresses, Listeners};
use crate::http::{self, Subject};
use crate::resources::Resources;
use crate::retention::Retention;

const REPLICA_SET: &str = "playground";

#[derive(clap::Args)]
pub struct Args {
    /// Start with no tables and no write load
    #[arg(long, conflicts_with = "tpch")]
    empty: bool,
    /// Load TPC-H at this scale factor, with no write load. 1 takes about 4 GiB of memory
    #[arg(long, value_name = "SF", value_parser = parse_scale_factor)]
    tpch: Option<f64>,
    /// Write to this outside test cluster, in place of an embedded one. It must be new: no TiDB, no schema
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["tpch", "stores", "pd_addr", "region_size", "gc_life_time"])]
    pd: Vec<String>,
    /// Embedded TiKV stores. With 0, a real tikv-server can join
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(0..=9))]
    stores: u8,
    /// Embedded replicas. With 0, a separate `tideline serve` can attach
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(0..=1))]
    replicas: u8,
    /// Where the embedded PD listens
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:2379")]
    pd_addr: std::net::SocketAddr,
    /// The size at which the embedded stores split regions [default: TiKV's 96MiB]
    #[arg(long, value_name = "SIZE")]
    region_size: Option<ByteSize>,
    /// How long the embedded cluster keeps old versions
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_life_time)]
    gc_life_time: Duration,
    #[command(flatten)]
    addresses: Addresses,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    retention: Retention,
}

pub async fn run(args: Args) -> Result<()> {
    let mut has_joined = false;
    let outcome = crate::until_signalled(serve(&args, &mut has_joined)).await;
    // The replica's files are gone by now, and a dead learner would hold up an outside cluster's merges.
    if has_joined && !args.pd.is_empty() {
        let detach = async {
            let pd = Pd::connect(&args.pd).await?;
            Ok(pd.detach(&REPLICA_SET.parse()?, |step| tracing::info!("detaching: {step}")).await?)
        };
        let detached = crate::until_signalled(detach).await;
        detached.with_context(|| format!("cannot detach the replica set {REPLICA_SET}"))?;
    }
    outcome
}

async fn start_rowstore(args: &Args) -> Result<Arc<RowStore>> {
    ensure!(
        args.region_size.is_none_or(|size| size >= ByteSize::kib(1)),
        "--region-size must be at least 1KiB"
    );
    let defaults = tideline_rowstore::Options::default();
    let region_split_bytes = args.region_size.map_or(defaults.region_split_bytes, |size| size.0);
    let options = tideline_rowstore::Options {
        pd_addr: args.pd_addr,
        stores: args.stores.into(),
        region_split_bytes,
        ..defaults
    };
    let store = Arc::new(RowStore::start(options).await.context("cannot start the row store (--pd-addr)")?);
    println!("This is a throwaway playground. Its data is gone when it stops.");
    println!("PD:         {}", store.pd_addr());
    if args.stores == 0 {
        println!("Waiting for `tikv-server --pd {}` to join.", store.pd_addr());
    }
    Ok(store)
}

async fn serve(args: &Args, has_joined: &mut bool) -> Result<()> {
    let listeners = args.addresses.listen().await?;
    let store = if args.pd.is_empty() { Some(start_rowstore(args).await?) } else { None };
    listeners.print()?;
    let Listeners { flight, http } = listeners;
    let hint = format!("tideline sql --flight-addr {}", flight.local_addr()?);

    let (dir, subject) = (tempfile::Builder::new().prefix("tideline-").tempdir()?, Subject::default());
    let play = async {
        let mut pd = args.pd.clone();
        if let Some(store) = &store {
            store.bootstrapped().await;
            pd.push(store.pd_addr().to_string());
        }
        let playground = Arc::new(Playground::start(pd.clone()).await?);
        if let Some(store) = store.clone() {
            tokio::spawn(playground.clone().collect_garbage(store, args.gc_life_time));
        }
        *has_joined = args.replicas > 0;
        let replica = start_replica(args, pd, dir.path()).await?;
        let options = Options {
            default_database: DEFAULT_DATABASE.into(),
            read_engine: if args.replicas == 0 { ReadEngine::Rowstore } else { ReadEngine::Replica },
            ..args.resources.for_queries(dir.path(), None)?
        };
        let has_sample = !args.empty && args.tpch.is_none();
        let load = async {
            if let Some((store, scale_factor)) = store.as_ref().zip(args.tpch) {
                playground.load_tpch(store, scale_factor).await?;
            } else if has_sample {
                playground.load_sample().await?;
            }
            if args.replicas > 0 {
                replica.readable().await;
            }
            subject.set_ready();
            println!("Ready. Try `{hint} \"SELECT * FROM tideline.tables\"`");
            if has_sample {
                playground.run_sample(CancellationToken::new()).await;
            }
            Ok(())
        };
        tokio::try_join!(
            endpoints::answer(flight, replica.clone(), options, Some(playground.clone()), &subject),
            load
        )
    };
    tokio::try_join!(http::serve(http, subject.clone()), play).map(drop)
}

async fn start_replica(args: &Args, pd: Vec<String>, dir: &std::path::Path) -> Result<Replica> {
    if args.replicas == 0 {
        return Ok(Replica::without_tables(&pd).await?);
    }
    let listener = endpoints::listen("the replica", "127.0.0.1:0").await?;
    let config = Config {
        pd,
        security: Default::default(),
        dir: dir.to_owned(),
        tables: "*.*".parse().map_err(anyhow::Error::msg)?,
        replica_set: REPLICA_SET.parse()?,
        replace_lost_store: false,
        advertise_addr: listener.local_addr()?.to_string(),
        memory_bytes: args.resources.storage_bytes(),
        disk: Default::default(),
        copy_limit: Default::default(),
        threads: args.resources.threads(),
        retention: args.retention.into(),
    };
    Ok(Replica::start(config, listener).await?)
}

fn parse_life_time(text: &str) -> Result<Duration, String> {
    let life_time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    (life_time >= Duration::from_secs(1)).then_some(life_time).ok_or_else(|| "it must be at least 1s".into())
}

fn parse_scale_factor(text: &str) -> Result<f64, String> {
    let in_range = |factor: &f64| (0.001..=100.0).contains(factor);
    text.parse().ok().filter(in_range).ok_or_else(|| "it must be a number from 0.001 to 100".into())
}
