//! Snapshot reads from the row store. Keys are raw, and a read waits out or resolves the locks it meets.

use std::sync::Arc;

use bytes::Bytes;
use tideline_codec::key;
use tideline_proto::import_sstpb::import_sst_client::ImportSstClient;
use tideline_proto::kvrpcpb::{Context, GetRequest, KeyError, ScanRequest};
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tideline_safets::RegionId;
use tonic::transport::Channel;

use crate::error::before_keys;
use crate::locks::Inquiries;
use crate::retry::Retry;
use crate::routing::{Route, Router, store_client};
use crate::{Blocker, Error, Fate, IssuedTs, Pd, Result};

const PAGE_ROWS: u32 = 1024;

/// A handle to the cluster's stores. Clones share their connections and what they know of regions.
#[derive(Clone)]
pub struct Kv {
    pub(crate) router: Arc<Router>,
    pub(crate) inquiries: Arc<Inquiries>,
}

/// One stretch of a scan.
#[derive(Debug)]
pub struct Page {
    /// Keys and values, in key order. A page can be empty without being the last.
    pub pairs: Vec<(Bytes, Bytes)>,
    /// Where the next page starts, unless this one is the last.
    pub next: Option<Bytes>,
}

/// One read's way past locks.
struct Reader<'a> {
    kv: &'a Kv,
    read_ts: IssuedTs,
    retry: Retry,
    /// Transactions that cannot commit at or below `read_ts`, whose locks TiKV may pass over.
    ignorable: Vec<u64>,
}

impl Kv {
    /// Reaches the stores that `pd` knows.
    pub fn new(pd: Pd) -> Self {
        Self { router: Arc::new(Router::new(pd)), inquiries: Arc::default() }
    }

    /// The cluster's PD.
    pub fn pd(&self) -> &Pd {
        &self.router.pd
    }

    /// A connection of its own to the address at which a store takes Raft messages.
    pub async fn raft_client(&self, store_id: u64) -> Result<TikvClient<Channel>> {
        let store = self.pd().store(store_id).await?;
        let address = if store.peer_address.is_empty() { &store.address } else { &store.peer_address };
        store_client(self.pd().security(), address)
    }

    /// A connection of its own to the import service of the store that leads a region.
    pub async fn import_client(&self, region: RegionId) -> Result<ImportSstClient<Channel>> {
        let store = self.pd().leader_of(region).await?;
        Ok(ImportSstClient::new(self.pd().security().dial(&store.address)?))
    }

    /// The value of `key` at `read_ts`.
    pub async fn get(&self, key: Bytes, read_ts: IssuedTs) -> Result<Option<Bytes>> {
        let mut reader = Reader::new(self, read_ts);
        loop {
            let send = |mut route: Route| {
                let context = reader.context(&route);
                let request = GetRequest { context, key: key.clone(), version: read_ts.get().0 };
                async move { route.client.kv_get(request).await }
            };
            let (reply, _) = self.router.call(&key, send).await?;
            match reply.error {
                Some(error) => reader.get_past(error).await?,
                None => return Ok((!reply.not_found).then_some(reply.value)),
            }
        }
    }

    /// The first page of `start..end` at `read_ts`.
    pub async fn scan(&self, start: Bytes, end: &Bytes, read_ts: IssuedTs) -> Result<Page> {
        let mut reader = Reader::new(self, read_ts);
        let clip = |region_end: &[u8]| match Bytes::from(key::raw_bound(region_end)) {
            region_end if !region_end.is_empty() && region_end < *end => region_end,
            _ => end.clone(),
        };
        loop {
            let send = |mut route: Route| {
                let request = ScanRequest {
                    context: reader.context(&route),
                    start_key: start.clone(),
                    end_key: clip(&route.region.end_key),
                    limit: PAGE_ROWS,
                    version: read_ts.get().0,
                    ..ScanRequest::default()
                };
                async move { route.client.kv_scan(request).await }
            };
            let (mut reply, region) = self.router.call(&start, send).await?;
            let locked = reply.pairs.iter_mut().find_map(|pair| pair.error.take());
            if let Some(error) = reply.error.or(locked) {
                reader.get_past(error).await?;
                continue;
            }
            let next = match reply.pairs.get(PAGE_ROWS as usize - 1..).and_then(<[_]>::last) {
                Some(last) => Some([&last.key[..], &[0]].concat().into()),
                None => Some(clip(&region.end_key)),
            };
            let pairs = reply.pairs.into_iter().map(|pair| (pair.key, pair.value)).collect();
            return Ok(Page { pairs, next: next.filter(|next| next < end) });
        }
    }

    /// All of a range that is known to be small.
    pub async fn scan_all(
        &self,
        start: Bytes,
        end: &Bytes,
        read_ts: IssuedTs,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        let (mut pairs, mut next) = (Vec::new(), Some(start));
        while let Some(start) = next {
            let page = self.scan(start, end, read_ts).await?;
            pairs.extend(page.pairs);
            next = page.next;
        }
        Ok(pairs)
    }
}

impl<'a> Reader<'a> {
    fn new(kv: &'a Kv, read_ts: IssuedTs) -> Self {
        Self { kv, read_ts, retry: Retry::new(), ignorable: Vec::new() }
    }

    fn context(&self, route: &Route) -> Option<Context> {
        Some(Context { resolved_locks: self.ignorable.clone(), ..route.context() })
    }

    async fn get_past(&mut self, error: KeyError) -> Result<()> {
        let Some(lock) = error.locked else { return Err(refusal(&error)) };
        let blocker = Blocker::from(lock);
        let start_ts = blocker.start_ts.0;
        let held = Error::Unavailable(format!("transaction {start_ts} holds a lock in the row store"));
        let fate = self.kv.resolve(&blocker, self.read_ts).await?;
        if fate.earliest_commit_ts() > self.read_ts.get() && !self.ignorable.contains(&start_ts) {
            self.ignorable.push(start_ts);
            return Ok(());
        }
        match fate {
            Fate::Committed(_) | Fate::RolledBack => self.retry.progressed(held),
            Fate::Open { .. } => self.retry.after(held).await,
        }
    }
}

/// Says what TiKV objected to. It leaves out the keys, which are the user's data.
pub(crate) fn refusal(error: &KeyError) -> Error {
    if !error.retryable.is_empty() {
        Error::Unavailable(format!("TiKV asked us to try again: {}", before_keys(&error.retryable)))
    } else if !error.abort.is_empty() {
        Error::Refused(format!("TiKV refused: {}", before_keys(&error.abort)))
    } else {
        Error::Unavailable("TiKV reported a conflict on a key".into())
    }
}
