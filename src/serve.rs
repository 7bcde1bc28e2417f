//! `tideline serve`: a read-only replica of some tables of a cluster.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tideline_learner::{Config, Replica, TableFilter};
use tideline_query::Options;

use crate::cluster::Cluster;
use crate::endpoints::{self, Addresses, Listeners};
use crate::http::{self, Readiness};
use crate::resources::Resources;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: Cluster,
    /// The data directory, which is created if it is missing
    #[arg(long)]
    dir: PathBuf,
    /// The tables to replicate, such as 'shop.*,crm.orders'
    #[arg(long, value_name = "PATTERNS")]
    tables: TableFilter,
    /// Where to take the cluster's Raft traffic
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8601")]
    addr: String,
    /// The address at which TiKV reaches --addr, if that is another
    #[arg(long, value_name = "HOST:PORT")]
    advertise_addr: Option<String>,
    /// With TLS, the common names that may call --addr, separated by commas [default: any that the CA signed]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "cluster_ca")]
    cluster_allowed_cn: Vec<String>,
    /// After a lost disk: if --dir is new and the set's old store is silent, retire that store and copy again
    #[arg(long)]
    replace_lost_store: bool,
    #[command(flatten)]
    addresses: Addresses,
    #[command(flatten)]
    resources: Resources,
}

pub async fn run(args: Args) -> Result<()> {
    let cluster = endpoints::listen("--addr", &args.addr).await?;
    let bound = cluster.local_addr()?;
    ensure!(
        args.advertise_addr.is_some() || !bound.ip().is_unspecified(),
        "TiKV cannot dial {bound}: give this host's address in --advertise-addr"
    );
    let listeners = args.addresses.listen().await?;
    listeners.print()?;
    let Listeners { flight, http } = listeners;
    let config = Config {
        security: args.cluster.security(args.cluster_allowed_cn)?,
        pd: args.cluster.pd,
        dir: args.dir,
        tables: args.tables,
        replica_set: args.cluster.replica_set,
        replace_lost_store: args.replace_lost_store,
        advertise_addr: args.advertise_addr.unwrap_or_else(|| bound.to_string()),
        memory_bytes: args.resources.storage_bytes(),
        threads: args.resources.threads(),
        retention: Default::default(),
    };
    let options = Options {
        memory_limit: args.resources.query_bytes(),
        threads: args.resources.threads(),
        ..Options::default()
    };

    let readiness = Readiness::default();
    let replicate = async {
        let replica = Replica::start(config, cluster).await?;
        if replica.catalog().tables().all(|table| !table.replicated) {
            tracing::warn!("no table matches --tables yet");
        }
        let become_ready = async {
            replica.readable().await;
            readiness.set();
            tracing::info!("ready");
            Ok(())
        };
        tokio::try_join!(endpoints::answer(flight, replica.clone(), options, None), become_ready)
    };
    tokio::try_join!(http::serve(http, readiness.clone()), replicate).map(drop)
}
