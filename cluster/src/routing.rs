//! Finds the store that leads a key's region, and remembers it until a call says otherwise.
//!
//! PD goes on naming a dead leader until there is a new one, and the followers of a sleeping region hold no
//! election until a request wakes one of them. So when PD's choice does not answer, another voter is asked.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use tideline_codec::{key, region};
use tideline_proto::errorpb;
use tideline_proto::kvrpcpb::Context;
use tideline_proto::metapb::{Peer, PeerRole, Region};
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tonic::transport::Channel;

use crate::error::before_keys;
use crate::retry::Retry;
use crate::{Error, Kv, Pd, Result, Security};

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// A fuller cache is emptied, and fills again with the regions in use.
const MAX_CACHED_REGIONS: usize = 10_000;

pub(crate) struct Router {
    pub(crate) pd: Pd,
    /// By start key. An entry may be stale or overlap another; TiKV checks the epoch.
    regions: Mutex<BTreeMap<Bytes, (Arc<Region>, Peer)>>,
    stores: Mutex<HashMap<u64, TikvClient<Channel>>>,
}

/// Where to send one request.
pub struct Route {
    /// The region of the request's key, as last heard of.
    pub region: Arc<Region>,
    /// The store that leads it.
    pub client: TikvClient<Channel>,
    leader: Peer,
}

impl Route {
    /// What the request must carry.
    pub fn context(&self) -> Context {
        Context {
            region_id: self.region.id,
            region_epoch: self.region.region_epoch,
            peer: Some(self.leader),
            request_source: "external_tideline".into(),
            ..Context::default()
        }
    }
}

/// A reply that can say that the request went to the wrong place.
pub trait Routed {
    /// Takes that complaint, if it has one.
    fn take_region_error(&mut self) -> Option<errorpb::Error>;
}

macro_rules! routed {
    ($($reply:ident),*) => {$(
        impl Routed for tideline_proto::kvrpcpb::$reply {
            fn take_region_error(&mut self) -> Option<errorpb::Error> {
                self.region_error.take()
            }
        }
    )*};
}

routed!(GetResponse, ScanResponse, CheckTxnStatusResponse, CheckSecondaryLocksResponse, ResolveLockResponse);
routed!(PrewriteResponse, CommitResponse, BatchRollbackResponse, SplitRegionResponse);

impl Kv {
    /// Sends a request to the leader of `raw_key`'s region, and again while regions or leaders move. Returns
    /// the reply, and the region that gave it.
    pub async fn call<R, F>(&self, raw_key: &[u8], send: impl Fn(Route) -> F) -> Result<(R, Arc<Region>)>
    where
        R: Routed,
        F: Future<Output = tonic::Result<tonic::Response<R>>>,
    {
        self.router.call(raw_key, send).await
    }
}

impl Router {
    pub(crate) fn new(pd: Pd) -> Self {
        Self { pd, regions: Mutex::default(), stores: Mutex::default() }
    }

    /// See [`Kv::call`].
    pub(crate) async fn call<R, F>(
        &self,
        raw_key: &[u8],
        send: impl Fn(Route) -> F,
    ) -> Result<(R, Arc<Region>)>
    where
        R: Routed,
        F: Future<Output = tonic::Result<tonic::Response<R>>>,
    {
        let key = Bytes::from(key::encode(raw_key));
        let mut retry = Retry::new();
        loop {
            match self.attempt(&key, &send).await {
                Ok(reply) => return Ok(reply),
                Err(error) => retry.after(error).await?,
            }
        }
    }

    async fn attempt<R, F>(&self, key: &Bytes, send: &impl Fn(Route) -> F) -> Result<(R, Arc<Region>)>
    where
        R: Routed,
        F: Future<Output = tonic::Result<tonic::Response<R>>>,
    {
        let cached = self.cached(key);
        let is_pds_choice = cached.is_none();
        let (region, leader) = match cached {
            Some(cached) => cached,
            None => self.locate(key).await?,
        };
        let server = || format!("store {}, the leader of region {},", leader.store_id, region.id);
        let sent = async {
            let client = self.client(leader.store_id).await?;
            let call = send(Route { region: region.clone(), client, leader });
            let reply = tokio::time::timeout(CALL_TIMEOUT, call).await;
            let reply = reply.map_err(|elapsed| Error::unreachable(server(), &elapsed))?;
            reply.map_err(|status| Error::unreachable(server(), &status))
        };
        let mut reply = sent.await.map(tonic::Response::into_inner).inspect_err(|_| {
            let others =
                region.peers.iter().filter(|peer| peer.id != leader.id && peer.role() == PeerRole::Voter);
            self.expect_leader(&region, others.copied().choose(&mut rand::rng()).filter(|_| is_pds_choice));
            self.stores.lock().remove(&leader.store_id);
        })?;
        let Some(error) = reply.take_region_error() else { return Ok((reply, region)) };
        self.expect_leader(&region, error.not_leader.and_then(|hint| hint.leader));
        Err(Error::Unavailable(format!("{} refused: {}", server(), before_keys(&error.message))))
    }

    /// Says whom to ask next, or with `None` that PD is to be asked.
    fn expect_leader(&self, region: &Arc<Region>, leader: Option<Peer>) {
        match leader {
            Some(leader) => self.regions.lock().insert(region.start_key.clone(), (region.clone(), leader)),
            None => self.regions.lock().remove(&region.start_key),
        };
    }

    fn cached(&self, key: &Bytes) -> Option<(Arc<Region>, Peer)> {
        let regions = self.regions.lock();
        let (_, found) = regions.range::<Bytes, _>(..=key).next_back()?;
        Some(found).filter(|(region, _)| region::contains(region, key)).cloned()
    }

    async fn locate(&self, key: &Bytes) -> Result<(Arc<Region>, Peer)> {
        let reply = self.pd.region_at(key).await?;
        let (Some(region), Some(leader)) = (reply.region, reply.leader.filter(|leader| leader.id != 0))
        else {
            return Err(Error::Unavailable("PD knows no leader for a key that we need".into()));
        };
        let found = (Arc::new(region), leader);
        let mut regions = self.regions.lock();
        if regions.len() >= MAX_CACHED_REGIONS {
            regions.clear();
        }
        // Whatever starts between this region's start and the key has been merged into it.
        while let Some((stale, _)) = regions.range::<Bytes, _>(..=key).next_back() {
            if *stale <= found.0.start_key {
                break;
            }
            let stale = stale.clone();
            regions.remove(&stale);
        }
        regions.insert(found.0.start_key.clone(), found.clone());
        Ok(found)
    }

    async fn client(&self, store_id: u64) -> Result<TikvClient<Channel>> {
        if let Some(client) = self.stores.lock().get(&store_id) {
            return Ok(client.clone());
        }
        let client = store_client(self.pd.security(), &self.pd.store(store_id).await?.address)?;
        self.stores.lock().insert(store_id, client.clone());
        Ok(client)
    }
}

/// A page of rows is bounded in count, and a row by TiKV's entry limit.
pub(crate) fn store_client(security: &Security, address: &str) -> Result<TikvClient<Channel>> {
    Ok(TikvClient::new(security.dial(address)?).max_decoding_message_size(usize::MAX))
}
