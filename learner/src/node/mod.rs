//! A running replica: the thin shell of threads, sockets and timers around the [`Machine`].

mod budget;
mod copy;
mod driver;
mod gc;
mod import;
mod membership;
mod preview;
mod room;
mod service;
mod snapshot;
mod stale;
pub mod status;
mod tasks;
mod tenure;
mod transport;
mod upkeep;

use std::path::PathBuf;
use std::sync::Arc;

use budget::Budget;
use driver::{Driver, Mailbox};
use gc::Gc;
pub use gc::Retention;
use membership::Member;
use parking_lot::Mutex;
pub use preview::{TablePreview, preview};
pub use room::{DiskLimits, Usage};
pub use snapshot::Snapshot;
pub use stale::Part;
use tasks::Tasks;
use tideline_cluster::rules::ReplicaSet;
use tideline_cluster::{Kv, Pd, Security};
use tideline_columnar::Store;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::disk::{DataDir, DiskUsage};
use crate::machine::{CopyLimit, Machine, Settings};
use crate::rows::Layouts;
use crate::schema::Schemas;
use crate::snapshot::Stores;
use crate::{Catalog, Error, Result, TableFilter};

/// What a replica is to do.
#[derive(Clone, Debug)]
pub struct Config {
    /// Any of PD's members, each as `host:port`.
    pub pd: Vec<String>,
    /// How connections to and from the cluster are protected.
    pub security: Security,
    /// The data directory.
    pub dir: PathBuf,
    /// The tables to keep.
    pub tables: TableFilter,
    /// The set that it belongs to.
    pub replica_set: ReplicaSet,
    /// Whether a new data directory may take the place of the set's store, once that is seen to be silent.
    pub replace_lost_store: bool,
    /// The `host:port` at which the cluster reaches the listener.
    pub advertise_addr: String,
    /// The bytes for everything but queries.
    pub memory_bytes: usize,
    /// How much disk it may take.
    pub disk: DiskLimits,
    /// How fast it copies at first.
    pub copy_limit: CopyLimit,
    /// The most snapshots that are decoded at once.
    pub threads: usize,
    /// How long history and readers may last.
    pub retention: Retention,
}

/// A handle to a running replica. It runs until it fails or the process ends; the next start replays the log.
#[derive(Clone)]
pub struct Replica {
    kv: Kv,
    schemas: Arc<Schemas>,
    /// There is none if it keeps no tables.
    shared: Option<Arc<Shared>>,
    gc: Arc<Gc>,
    tasks: Tasks,
}

/// What the tasks of a store have in common.
struct Shared {
    dir: DataDir,
    kv: Kv,
    schemas: Arc<Schemas>,
    layouts: Arc<Layouts>,
    columns: Arc<Store>,
    stores: Stores,
    disk: watch::Receiver<DiskUsage>,
    copy_limit: Mutex<CopyLimit>,
    mailbox: Mailbox,
    snapshots: service::Snapshots,
    monitor: status::Monitor,
}

impl Replica {
    /// Opens the data directory, joins the cluster and asks PD for the chosen tables. The cluster's calls
    /// are taken on `listener`. If no TiKV has joined PD yet, this waits for one.
    pub async fn start(config: Config, listener: TcpListener) -> Result<Self> {
        let mut dir = DataDir::lock(&config.dir)?;
        let pd = Pd::connect_with(&config.pd, config.security.clone()).await?;
        let member = Member::new(pd.clone(), &mut dir, &config).await?;
        let (kv, layouts) = (Kv::new(pd), Arc::<Layouts>::default());
        let schemas = Arc::new(Schemas::new(kv.clone(), config.tables.clone(), layouts.clone()));
        let catalog = schemas.refresh().await?;

        let tasks = Tasks::new();
        let disk = room::watch_disk(dir.space.clone(), config.disk, &tasks)?;
        let Budget { delta_bytes, queue_bytes, stagings, columnar } =
            Budget::new(config.memory_bytes, config.threads);
        let settings = Settings { store_id: member.store_id(), nonce: rand::random(), delta_bytes, columnar };
        let (known, past) = (layouts.clone(), schemas.clone());
        let opening = tokio::task::spawn_blocking(move || {
            let (meta, machine) = dir.space.persist(|| {
                let disks = dir.open()?;
                past.open_history(&*disks.meta)?;
                Ok((disks.meta.clone(), Machine::open(settings.clone(), disks, known.clone())?))
            })?;
            Ok::<_, Error>((meta, machine, dir))
        });
        let (meta, mut machine, dir) = tokio::select! {
            opened = opening => opened.map_err(|_| Error::Crashed("recovery"))??,
            never = membership::withdraw_if_stuck(kv.pd(), &config.replica_set, disk.clone()) => never,
        };
        machine.limit_copy(config.copy_limit);

        layouts.follow(&catalog, &Catalog::default(), kv.pd().timestamp().await?.get());
        layouts.expect_answers();
        let placed = layouts.placed().borrow().clone();

        // PD refuses a rule that no registered store matches.
        member.register().await?;
        kv.pd().place_tables(&config.replica_set, &placed).await?;
        tracing::info!("joined cluster {} as store {}", kv.pd().cluster_id(), member.store_id());

        let (columns, stores) = (machine.columns().clone(), machine.stores());
        let mailbox = Driver::spawn(
            machine,
            member.store_id(),
            kv.clone(),
            schemas.clone(),
            dir.space.clone(),
            disk.clone(),
            &tasks,
        );
        let (snapshots, gc) = (service::Snapshots::new(stagings), Gc::new(config.retention));
        let shared = Arc::new(Shared {
            dir,
            kv: kv.clone(),
            schemas: schemas.clone(),
            layouts,
            columns,
            stores,
            disk,
            copy_limit: Mutex::new(config.copy_limit),
            mailbox,
            snapshots,
            monitor: Default::default(),
        });
        tasks.spawn("the cluster service", service::serve(listener, shared.clone(), queue_bytes));
        tasks.spawn("the disk pause", room::keep_pausing(shared.clone()));
        tasks.spawn("the heartbeat", member.keep_reporting(shared.clone()));
        tasks.spawn("rule placement", membership::keep_placing(shared.clone(), config.replica_set, placed));
        tasks.spawn(
            "the expiry of tables",
            tenure::keep_following(shared.clone(), gc.clone(), config.tables, catalog),
        );
        tasks.spawn("the search for columns", tenure::keep_answering(shared.clone()));
        tasks.spawn("the schema watch", upkeep::keep_watching_schema(shared.clone()));
        tasks.spawn("the history of lag", status::keep_history(shared.clone()));
        tasks.spawn("the damage check", upkeep::keep_healing(shared.clone()));
        tasks.spawn("compaction", upkeep::keep_compacting(shared.clone(), gc.clone()));
        tasks.spawn("garbage collection", gc::keep_collecting(shared.clone(), gc.clone()));
        tasks.spawn("the schema's history", gc::keep_schema_history(shared.clone(), gc.clone(), meta));
        Ok(Self { kv, schemas, shared: Some(shared), gc, tasks })
    }

    /// A handle that joins nothing and keeps no table. Its snapshots can only read the row store.
    pub async fn without_tables(pd: &[String]) -> Result<Self> {
        let kv = Kv::new(Pd::connect(pd).await?);
        let every_table = "*.*".parse().map_err(Error::Unsupported)?;
        let schemas = Arc::new(Schemas::new(kv.clone(), every_table, Arc::default()));
        Ok(Self { kv, schemas, shared: None, gc: Gc::new(Retention::default()), tasks: Tasks::new() })
    }

    /// The latest schema that the replica has seen. It is good for planning; [`Snapshot::view`] checks it.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.schemas.latest()
    }

    /// Waits until the replica has failed, and says why.
    pub async fn stopped(&self) -> Result<()> {
        self.tasks.stopped().await
    }
}
