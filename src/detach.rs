//! `tideline detach`: shows what a replica set has in PD, and removes it, now or once it falls silent.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use humantime::format_duration;
use tideline_cluster::detach::MIN_SILENCE;
use tideline_cluster::rules::ReplicaSet;
use tideline_cluster::{Error, Pd};

use crate::cluster::Cluster;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: Cluster,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Stand watch, and detach only when the set has sent PD no heartbeat for this long, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_silence)]
    when_silent: Option<Duration>,
}

pub async fn run(args: Args) -> Result<()> {
    let (pd, set) = (args.cluster.connect().await?, &args.cluster.replica_set);
    let footprint = pd.footprint(set).await?;
    if footprint.rules == 0 && footprint.stores.is_empty() {
        let others: BTreeSet<String> =
            pd.stores().await?.iter().filter_map(ReplicaSet::of).map(|other| other.to_string()).collect();
        let absent = format!("replica set {set} is not attached to cluster {}", pd.cluster_id());
        ensure!(others.is_empty(), "{absent}; --replica-set may be {}", Vec::from_iter(others).join(" or "));
        ensure!(args.when_silent.is_none(), "{absent}, so there is nothing to watch");
        println!("Nothing to do: {absent}.");
        return Ok(());
    }
    println!("Detaching replica set {set} from cluster {} removes:", pd.cluster_id());
    println!("  rule group {} (rules: {})", set.group(), footprint.rules);
    for (store, peers) in &footprint.stores {
        println!("  store {} at {} (learner peers: {peers})", store.id, store.address);
    }
    println!("The cluster's own data stays. The replica stops, and its data directory cannot be used again.");
    if !args.yes {
        confirm()?;
    }
    if let Some(silence) = args.when_silent {
        println!("Watching for {} without a heartbeat.", format_duration(silence));
        watch(&pd, set, silence).await?;
        println!("Replica set {set} has been silent for {}.", format_duration(silence));
    }
    // A closed pipe must not stop a detach half-way.
    pd.detach(set, |step| drop(writeln!(std::io::stdout(), "  {step}"))).await?;
    println!("Replica set {set} is detached.");
    Ok(())
}

fn confirm() -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "nothing was changed; add --yes to go ahead");
    print!("Go ahead? [y/N] ");
    std::io::stdout().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was changed");
    Ok(())
}

/// While PD is out of reach a replica cannot report either, so the silence starts again after an outage.
async fn watch(pd: &Pd, set: &ReplicaSet, silence: Duration) -> Result<()> {
    loop {
        match pd.stays_silent(set, silence).await {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(Error::Unavailable(why)) => tracing::warn!("cannot watch: {why}"),
            Err(error) => return Err(error.into()),
        }
    }
}

fn parse_silence(text: &str) -> Result<Duration, String> {
    let silence = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if silence < MIN_SILENCE {
        return Err(format!("it must be at least {}, three heartbeats", format_duration(MIN_SILENCE)));
    }
    Ok(silence)
}
