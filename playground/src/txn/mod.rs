//! Transactions: snapshot reads, a buffer of changes, and a commit through the official `tikv-client`.
//!
//! Two things in that client do not scale to a TPC-H table, so we go round them. Its scan asks every region
//! for the whole limit and caches each row, so ours pages with the replica's client. Its commit is quadratic
//! in the number of keys, so a big transaction takes the path in [`large`].

mod errors;
mod gc;
mod large;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tideline_cluster::{IssuedTs, Kv, Pd, Route};
use tideline_codec::key::{self, meta};
use tideline_proto::kvrpcpb::SplitRegionRequest;
use tideline_query::{Error, ErrorKind};
use tideline_safets::{Pin, Pins, Timestamp};
use tikv_client::transaction::Mutation;
use tikv_client::{
    Backoff, CheckLevel, Config, KvPair, RetryOptions, TimestampExt, Transaction, TransactionClient,
    TransactionOptions,
};

pub use self::errors::Retry;
use self::errors::{classify, is_deadlock};
use crate::{Result, unavailable};

/// The most keys in one request to `tikv-client`, and in a transaction that it commits.
pub const BATCH_KEYS: usize = 1024;
/// TiDB's `txn-entry-size-limit`, which keeps a row inside one Raft entry.
const MAX_ENTRY_BYTES: usize = 6 << 20;
/// Half of what TiKV takes, and more than any key that TiDB allows.
const MAX_KEY_BYTES: usize = 4 << 10;
const MAX_TXN_BYTES: usize = 4 << 30;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const PREFETCHED_PAGES: usize = 4;

/// Each waits about 25 s in all.
const PATIENT: RetryOptions = RetryOptions {
    region_backoff: Backoff::no_jitter_backoff(2, 250, 100),
    lock_backoff: Backoff::no_jitter_backoff(1, 50, 500),
};
/// A writer that meets a live lock has most likely lost, and may be holding up the winner.
const WRITER_LOCK_BACKOFF: Backoff = Backoff::no_jitter_backoff(2, 50, 5);

/// A raw key and its value.
pub type Pair = (Bytes, Bytes);

/// The new value of each raw key; `None` deletes it.
pub type Changes = BTreeMap<Bytes, Option<Bytes>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Reads at its start, and fails at commit if another transaction has changed the same rows since.
    Optimistic,
    /// Locks each row that it changes, and reads the latest version.
    Pessimistic,
}

#[derive(Clone, Copy)]
pub struct Protocol {
    pub mode: Mode,
    pub async_commit: bool,
    pub one_phase: bool,
}

impl Protocol {
    pub const TWO_PHASE: Self = Self { mode: Mode::Optimistic, async_commit: false, one_phase: false };
}

impl Default for Protocol {
    fn default() -> Self {
        Self { mode: Mode::Pessimistic, async_commit: true, one_phase: true }
    }
}

#[derive(Clone)]
pub struct Cluster {
    client: TransactionClient,
    kv: Kv,
    /// The open transactions, which GC must not pass.
    open: Pins,
}

impl Cluster {
    /// Returns once a store serves the meta keys, which must show that no SQL layer has used the cluster.
    pub async fn connect(endpoints: Vec<String>) -> Result<Self> {
        let kv = Kv::new(Pd::connect(&endpoints).await.map_err(unavailable)?);
        let now = kv.pd().timestamp().await.map_err(unavailable)?;
        let signs = [
            (meta::bootstrap_version(), "TiDB has bootstrapped this cluster"),
            (meta::global_id(), "this cluster already holds a schema"),
        ];
        for (key, meaning) in signs {
            if kv.get(key.into(), now).await.map_err(unavailable)?.is_some() {
                let message = format!("{meaning}, which the playground would corrupt: give it a new cluster");
                return Err(Error::new(ErrorKind::Refused, message));
            }
        }
        let config =
            Config::default().with_timeout(CALL_TIMEOUT).with_grpc_max_decoding_message_size(MAX_TXN_BYTES);
        Ok(Self {
            client: TransactionClient::new_with_config(endpoints, config).await.map_err(classify)?,
            kv,
            open: Pins::default(),
        })
    }

    pub fn pd(&self) -> &Pd {
        self.kv.pd()
    }

    /// Makes a region start at a raw key, as TiDB does it: by asking the leader of the key's region.
    pub async fn split(&self, raw_key: &[u8]) -> Result<()> {
        let send = |mut route: Route| async move {
            // TiKV refuses a split that changes nothing.
            if route.region.start_key == key::encode(raw_key) {
                return Ok(tonic::Response::new(Default::default()));
            }
            let split_keys = vec![Bytes::copy_from_slice(raw_key)];
            let request = SplitRegionRequest { context: Some(route.context()), split_keys };
            route.client.split_region(request).await
        };
        self.kv.call(raw_key, send).await.map(drop).map_err(unavailable)
    }

    pub async fn begin(&self, protocol: Protocol) -> Result<Txn> {
        let mut options = match protocol.mode {
            Mode::Optimistic => TransactionOptions::new_optimistic(),
            Mode::Pessimistic => TransactionOptions::new_pessimistic(),
        };
        if protocol.async_commit {
            options = options.use_async_commit();
        }
        if protocol.one_phase {
            options = options.try_one_pc();
        }
        let retries = RetryOptions { lock_backoff: WRITER_LOCK_BACKOFF, ..PATIENT };
        let options = options.retry_options(retries).drop_check(CheckLevel::None);
        let inner = self.client.begin_with_options(options).await.map_err(classify)?;
        let before_start = Timestamp(inner.start_timestamp().version()).previous();
        Ok(Txn {
            _open: self.open.pin(before_start, "a transaction".into(), Duration::ZERO),
            cluster: self.clone(),
            started: Instant::now(),
            inner,
            mode: protocol.mode,
            first_locked: None,
            held: BTreeMap::new(),
            written_bytes: 0,
        })
    }
}

/// What a transaction has done to a key.
struct Held {
    /// As the transaction sees it.
    value: Option<Bytes>,
    /// If not, it is only locked.
    changed: bool,
}

pub struct Txn {
    _open: Pin,
    cluster: Cluster,
    started: Instant,
    /// Takes the locks, and mirrors the changes for as long as they are few enough for it to commit.
    inner: Transaction,
    mode: Mode,
    /// The primary key of a pessimistic transaction.
    first_locked: Option<Bytes>,
    held: BTreeMap<Bytes, Held>,
    written_bytes: usize,
}

impl Txn {
    /// Those of `keys` that exist, with the values that a change to them must be based on.
    pub async fn read_for_write(&mut self, keys: &[Bytes]) -> Result<Vec<Pair>> {
        let own = |key: &Bytes| Some((key.clone(), self.held.get(key)?.value.clone()?));
        let mut pairs: Vec<_> = keys.iter().filter_map(own).collect();
        // A failed lock request frees all of its keys, so it must not name one that we already hold.
        let others: Vec<_> = keys.iter().filter(|&key| !self.held.contains_key(key)).cloned().collect();
        for keys in others.chunks(BATCH_KEYS) {
            pairs.extend(match self.mode {
                Mode::Optimistic => self.read(keys).await?,
                Mode::Pessimistic => self.lock(keys).await?,
            });
        }
        Ok(pairs)
    }

    async fn read(&mut self, keys: &[Bytes]) -> Result<Vec<Pair>> {
        let options = TransactionOptions::new_optimistic().retry_options(PATIENT);
        let mut snapshot = self.cluster.client.snapshot(self.inner.start_timestamp(), options);
        Ok(snapshot.batch_get(owned(keys)).await.map_err(classify)?.map(pair).collect())
    }

    async fn lock(&mut self, keys: &[Bytes]) -> Result<Vec<Pair>> {
        let mut retry = Retry::for_lock();
        let pairs: Vec<_> = loop {
            match self.inner.batch_get_for_update(owned(keys)).await {
                Ok(pairs) => break pairs.into_iter().map(pair).collect(),
                Err(error) if is_deadlock(&error) => return Err(classify(error)),
                Err(error) => retry.after(classify(error)).await?,
            }
        };
        self.first_locked.get_or_insert_with(|| keys[0].clone());
        let values =
            keys.iter().map(|key| (key, None)).chain(pairs.iter().map(|(key, value)| (key, Some(value))));
        self.held
            .extend(values.map(|(key, value)| (key.clone(), Held { value: value.cloned(), changed: false })));
        Ok(pairs)
    }

    /// Like [`Self::read_for_write`], for the rows of `range` at the positions that `select` picks from each page.
    ///
    /// In pessimistic mode a row may change between its selection and its lock, so check it again.
    pub async fn scan_for_write(
        &mut self,
        range: Range<Bytes>,
        select: impl Fn(&[Pair]) -> Result<Vec<usize>>,
    ) -> Result<Vec<Pair>> {
        let (mut selected, mut bytes) = (Vec::new(), 0);
        let mut take = |page: &[Pair]| {
            for (key, value) in select(page)?.into_iter().map(|position| &page[position]) {
                bytes += key.len() + value.len();
                // A copy lets go of the rest of the page.
                selected.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
            }
            check_size("a transaction", bytes, MAX_TXN_BYTES)
        };
        let read_ts = match self.mode {
            Mode::Optimistic => IssuedTs::vouch_for(Timestamp(self.inner.start_timestamp().version())),
            Mode::Pessimistic => self.cluster.kv.pd().timestamp().await.map_err(unavailable)?,
        };
        let mut pages = prefetch(self.cluster.kv.clone(), range.clone(), read_ts);
        while let Some(mut page) = pages.recv().await.transpose()? {
            page.retain(|(key, _)| !self.held.contains_key(key));
            take(&page)?;
        }
        let own = self.held.range(range).filter_map(|(key, held)| Some((key.clone(), held.value.clone()?)));
        own.collect::<Vec<_>>().chunks(BATCH_KEYS).try_for_each(take)?;
        match self.mode {
            Mode::Optimistic => Ok(selected),
            Mode::Pessimistic => {
                self.read_for_write(&Vec::from_iter(selected.into_iter().map(|(key, _)| key))).await
            }
        }
    }

    /// Takes on a statement's changes, to keys that were read for writing.
    pub async fn write(&mut self, changes: Changes) -> Result<()> {
        let mut total = self.written_bytes;
        for (key, value) in &changes {
            let bytes = key.len() + value.as_ref().map_or(0, Bytes::len);
            check_size("a primary key", key.len(), MAX_KEY_BYTES)?;
            check_size("a row", bytes, MAX_ENTRY_BYTES)?;
            total += bytes;
        }
        check_size("a transaction", total, MAX_TXN_BYTES)?;
        if self.held.len() + changes.keys().filter(|&key| !self.held.contains_key(key)).count() <= BATCH_KEYS
        {
            let mutation = |(key, value): (&Bytes, &Option<Bytes>)| match value {
                Some(value) => Mutation::Put(key.to_vec().into(), value.to_vec()),
                None => Mutation::Delete(key.to_vec().into()),
            };
            let mutations: Vec<_> = changes.iter().map(mutation).collect();
            // This renews pessimistic locks, and a failure may have freed some: the transaction cannot go on.
            let lost = |error| Error { kind: ErrorKind::Conflict, ..classify(error) };
            self.inner.batch_mutate(mutations).await.map_err(lost)?;
        }
        self.written_bytes = total;
        self.held.extend(changes.into_iter().map(|(key, value)| (key, Held { value, changed: true })));
        Ok(())
    }

    /// After [`ErrorKind::Conflict`] nothing was committed. After another error that is unknown.
    pub async fn commit(mut self) -> Result<()> {
        if !self.held.values().any(|held| held.changed) {
            self.rollback().await;
            return Ok(());
        }
        let outcome = if self.held.len() > BATCH_KEYS {
            large::commit(&self).await
        } else {
            self.inner.commit().await.map(drop).map_err(classify)
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(error) if error.kind == ErrorKind::Conflict => {
                self.rollback().await;
                Err(error)
            }
            // Readers settle its locks. A rollback from here could undo a part of what they commit.
            Err(error) => {
                Err(Error::new(error.kind, format!("the commit may or may not have happened: {error}")))
            }
        }
    }

    /// Frees the locks. Any that it cannot reach expire.
    pub async fn rollback(mut self) {
        if let Err(error) = self.inner.rollback().await {
            tracing::warn!("a rollback left its locks to expire: {}", classify(error));
        }
    }
}

/// Reads ahead, so that the store and the statement work at the same time. It stops with its receiver.
fn prefetch(
    kv: Kv,
    range: Range<Bytes>,
    read_ts: IssuedTs,
) -> tokio::sync::mpsc::Receiver<Result<Vec<Pair>>> {
    let (sender, pages) = tokio::sync::mpsc::channel(PREFETCHED_PAGES);
    tokio::spawn(async move {
        let mut next = Some(range.start);
        while let Some(start) = next.take() {
            let page = kv.scan(start, &range.end, read_ts).await.map_err(unavailable).map(|page| {
                next = page.next;
                page.pairs
            });
            if sender.send(page).await.is_err() {
                break;
            }
        }
    });
    pages
}

fn check_size(what: &str, bytes: usize, limit: usize) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Exhausted,
        format!("{what} cannot exceed {}", indicatif::HumanBytes(limit as u64)),
    ))
}

fn owned(keys: &[Bytes]) -> Vec<Vec<u8>> {
    keys.iter().map(|key| key.to_vec()).collect()
}

fn pair(KvPair(key, value): KvPair) -> Pair {
    (Vec::from(key).into(), value.into())
}
