//! `tideline serve`: a read-only replica of some tables of a cluster.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tideline_learner::{Config, CopyLimit, DiskLimits, Replica, TableFilter};

use crate::cluster::Cluster;
use crate::endpoints::{self, Addresses, Listeners};
use crate::http::{self, Subject};
use crate::resources::Resources;
use crate::retention::Retention;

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
    /// Copy regions at this many bytes a second at most, such as 50MiB [default: as fast as TiKV sends them]
    #[arg(long, value_name = "SIZE")]
    copy_limit: Option<ByteSize>,
    /// Start with the copy paused, until `tideline copy resume`
    #[arg(long)]
    pause_copy: bool,
    /// Pause replication before --dir outgrows this [default: only when its file system is nearly full]
    #[arg(long, value_name = "SIZE")]
    disk_limit: Option<ByteSize>,
    /// Withdraw the placement rules once the disk has been full for this long, so that the cluster goes on
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    withdraw_after: Duration,
    #[command(flatten)]
    addresses: Addresses,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    retention: Retention,
}

pub async fn run(args: Args) -> Result<()> {
    let no_rate = "--copy-limit must be above zero; --pause-copy stops the copy";
    let bytes_per_second = args.copy_limit.map(|rate| NonZero::new(rate.0).context(no_rate)).transpose()?;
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
        dir: args.dir.clone(),
        tables: args.tables,
        replica_set: args.cluster.replica_set,
        replace_lost_store: args.replace_lost_store,
        advertise_addr: args.advertise_addr.unwrap_or_else(|| bound.to_string()),
        memory_bytes: args.resources.storage_bytes(),
        disk: DiskLimits {
            capacity_bytes: args.disk_limit.map(|size| size.0),
            withdraw_after: args.withdraw_after,
        },
        copy_limit: CopyLimit { is_paused: args.pause_copy, bytes_per_second },
        threads: args.resources.threads(),
        retention: args.retention.into(),
    };

    let subject = Subject::default();
    let replicate = async {
        let replica = Replica::start(config, cluster).await?;
        let options = args.resources.for_queries(&args.dir, args.disk_limit)?;
        if replica.catalog().tables().all(|table| !table.replicated) {
            tracing::warn!("no table matches --tables yet");
        }
        let become_ready = async {
            replica.readable().await;
            subject.set_ready();
            tracing::info!("ready");
            Ok(())
        };
        tokio::try_join!(endpoints::answer(flight, replica.clone(), options, None, &subject), become_ready)
    };
    tokio::try_join!(http::serve(http, subject.clone()), replicate).map(drop)
}
