//! `tideline check`: what attaching would do, and what stands in its way. It only reads.

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt, stream};
use tideline_cluster::Pd;
use tideline_cluster::rules::{self, ReplicaSet};
use tideline_cluster::survey::{self, RangeSize};
use tideline_learner::{TableFilter, TablePreview};

use crate::cluster::Cluster;

const CALLS_AT_ONCE: usize = 16;
/// PD's default limit for a store that is labelled as TiFlash.
const PEERS_PER_MINUTE: u64 = 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: Cluster,
    /// The tables to replicate, such as 'shop.*,crm.orders'
    #[arg(long, value_name = "PATTERNS", default_value = "*.*")]
    tables: TableFilter,
}

pub async fn run(args: Args) -> Result<()> {
    let (pd, set) = (args.cluster.connect().await?, &args.cluster.replica_set);
    println!("Cluster {}", pd.cluster_id());
    println!("  PD {}, over {:?}", pd.version().await?, pd.security());
    ensure!(pd.is_bootstrapped().await?, "no TiKV has joined PD yet");
    let version = check_stores(&pd).await?;

    let tables = tideline_learner::preview(&pd, args.tables).await?;
    ensure!(!tables.is_empty(), "no table matches --tables");
    let total = report_tables(&pd, &tables).await?;
    println!("\nThe copy");
    println!("  {}; keep that much disk free", describe(total));
    println!(
        "  up to {} min for PD to add the peers, at its default of {PEERS_PER_MINUTE} a minute",
        total.regions.div_ceil(PEERS_PER_MINUTE)
    );
    report_placement(&pd, set, &version, &tables).await?;

    let unusable: Vec<&str> =
        tables.iter().filter(|table| table.error.is_some()).map(|table| &*table.name).collect();
    ensure!(unusable.is_empty(), "these tables cannot be served: {}", unusable.join(", "));
    println!("\nNothing was changed. A replica can attach, provided that TiKV can reach its --addr.");
    Ok(())
}

/// Lists the stores, refuses a cluster that a replica cannot follow, and returns the version it would claim.
async fn check_stores(pd: &Pd) -> Result<String> {
    let mut stores = pd.stores().await?;
    stores.sort_by_key(|store| store.id);
    let probes = stream::iter(&stores).map(async |store| match ReplicaSet::of(store) {
        Some(set) => (store, format!("Tideline, replica set {set}"), None),
        None if survey::is_tikv(store) => (store, "TiKV".into(), Some(pd.reach(store).await)),
        None => (store, rules::label(store, "engine").unwrap_or_default().into(), None),
    });
    let (mut probes, mut problems) = (probes.buffered(CALLS_AT_ONCE), Vec::new());
    while let Some((store, kind, reached)) = probes.next().await {
        let reach = reached
            .as_ref()
            .map_or("", |reached| if reached.is_ok() { ", reachable" } else { ", UNREACHABLE" });
        println!("  store {} at {}: {kind}, version {}{reach}", store.id, store.address, store.version);
        problems.extend(reached.and_then(Result::err));
    }
    match pd.storage(&stores).await {
        Ok(storage) => {
            println!("  storage: {}, API v{}", storage.engine, storage.api_version);
            problems.extend(storage.check().err());
        }
        Err(error) => println!("  storage: unknown, so raftstore v2 and API v2 are not ruled out ({error})"),
    }
    problems.extend(pd.check_placement().await.err());
    match survey::version_to_mirror(&stores) {
        Ok(version) if problems.is_empty() => return Ok(version),
        version => problems.extend(version.err()),
    }
    bail!("{}", problems.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n       "))
}

async fn report_tables(pd: &Pd, tables: &[TablePreview]) -> Result<RangeSize> {
    let add = |a: RangeSize, b: RangeSize| RangeSize {
        regions: a.regions.saturating_add(b.regions),
        mebibytes: a.mebibytes.saturating_add(b.mebibytes),
    };
    println!("\nTables");
    let mut total = RangeSize::default();
    for table in tables {
        let parts = stream::iter(&table.physical_ids).map(|id| pd.table_size(*id)).buffered(CALLS_AT_ONCE);
        let size = parts.try_collect::<Vec<_>>().await?.into_iter().fold(RangeSize::default(), add);
        println!("  {}: {}", table.name, describe(size));
        if !table.unsupported_columns.is_empty() {
            println!("    queries cannot read: {}", table.unsupported_columns.join(", "));
        }
        if let Some(error) = &table.error {
            println!("    cannot be served: {error}");
        }
        total = add(total, size);
    }
    Ok(total)
}

async fn report_placement(pd: &Pd, set: &ReplicaSet, version: &str, tables: &[TablePreview]) -> Result<()> {
    let labels: Vec<String> =
        set.labels().iter().map(|label| format!("{}={}", label.key, label.value)).collect();
    let ids: Vec<i64> = tables.iter().flat_map(|table| table.physical_ids.iter().copied()).collect();
    println!("\nIn PD, `tideline serve` would set");
    println!("  a store of version {version}, labelled {}", labels.join(", "));
    println!(
        "  rule group {} (rules: {}), a rule for each table or partition, such as",
        set.group(),
        ids.len()
    );
    ids.iter().take(1).for_each(|id| println!("    {}", set.rule(*id)));
    for store in pd.stores_of(set).await? {
        println!(
            "  Store {} already serves replica set {set}: a further replica needs another name.",
            store.id
        );
    }
    Ok(())
}

fn describe(RangeSize { regions, mebibytes }: RangeSize) -> String {
    let regions = format!("{regions} region{}", if regions == 1 { "" } else { "s" });
    match mebibytes {
        0 => format!("{regions} of a size that PD does not know"),
        _ => format!("{regions}, about {} in the row store", ByteSize::b(mebibytes.saturating_mul(1 << 20))),
    }
}
