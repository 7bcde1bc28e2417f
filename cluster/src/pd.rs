//! Calls to PD. Each goes to the leader, carries the cluster id, and looks for a new leader if it fails.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::RwLock;
use tideline_proto::metapb::{Store, StoreState};
use tideline_proto::pdpb::pd_client::PdClient;
use tideline_proto::pdpb::{self, ErrorType, RequestHeader, ResponseHeader, StoreStats};
use tideline_safets::{RegionId, Timestamp};
use tonic::transport::Channel;

use crate::retry::Retry;
use crate::tso::{IssuedTs, Oracle};
use crate::{Error, Result, Security};

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a PD of one member is waited for. There is none to take its place.
pub(crate) const LONE_PD_BUDGET: Duration = Duration::from_secs(5);
/// How long a PD of several members is waited for. Replacing a dead leader can take them over 10 s.
const ELECTION_BUDGET: Duration = Duration::from_secs(30);

/// A handle to one cluster's PD. Clones share their connections.
#[derive(Clone)]
pub struct Pd {
    pub(crate) members: Arc<Members>,
    pub(crate) http: reqwest::Client,
    oracle: Oracle,
}

/// Who PD's members are, and which of them leads.
pub(crate) struct Members {
    cluster_id: u64,
    endpoints: Vec<String>,
    security: Security,
    leader: RwLock<Leader>,
}

#[derive(Clone)]
pub(crate) struct Leader {
    pub(crate) url: String,
    pub(crate) client: PdClient<Channel>,
    fellows: Vec<String>,
}

/// Sends one unary request to the leader and checks the header of the reply.
macro_rules! call {
    ($pd:expr, $method:ident, $request:ident { $($field:ident: $value:expr),* }) => {
        $pd.members.with_leader(|mut leader: Leader| {
            let request = pdpb::$request { header: $pd.members.header(), $($field: $value),* };
            async move {
                let reply = answer(&leader.url, leader.client.$method(request)).await?.into_inner();
                check(reply.header.as_ref())?;
                Ok(reply)
            }
        }).await
    };
}

impl Pd {
    /// Connects to a cluster that does not use TLS.
    pub async fn connect(endpoints: &[String]) -> Result<Self> {
        Self::connect_with(endpoints, Security::default()).await
    }

    /// Finds the leader through any of `endpoints`, each `host:port` or a URL.
    pub async fn connect_with(endpoints: &[String], security: Security) -> Result<Self> {
        let endpoints =
            endpoints.iter().map(|endpoint| security.url(endpoint)).collect::<Result<Vec<_>>>()?;
        let http = security.http_client()?;
        let mut retry = retry_among(&endpoints);
        let (cluster_id, leader) = loop {
            match find_leader(&security, &endpoints, None).await {
                Ok(found) => break found,
                Err(error) => retry.after(error).await?,
            }
        };
        let members = Arc::new(Members { cluster_id, endpoints, security, leader: RwLock::new(leader) });
        Ok(Self { oracle: Oracle::spawn(members.clone()), members, http })
    }

    /// How connections to and from this cluster are protected.
    pub fn security(&self) -> &Security {
        &self.members.security
    }

    /// The id of the cluster.
    pub fn cluster_id(&self) -> u64 {
        self.members.cluster_id
    }

    /// A timestamp above that of every commit acknowledged before this call.
    pub async fn timestamp(&self) -> Result<IssuedTs> {
        self.oracle.timestamp().await
    }

    /// PD's clock, from the timestamps that it has given. Before the first, it is this host's.
    pub fn time(&self) -> crate::PdTime {
        self.oracle.clock.read(std::time::Instant::now())
    }

    /// Whether a first TiKV has joined.
    pub async fn is_bootstrapped(&self) -> Result<bool> {
        Ok(call!(self, is_bootstrapped, IsBootstrappedRequest {})?.bootstrapped)
    }

    /// An id that nothing else in the cluster has.
    pub async fn allocate_id(&self) -> Result<u64> {
        Ok(call!(self, alloc_id, AllocIdRequest {})?.id)
    }

    /// Registers a store, or updates its record.
    pub async fn put_store(&self, store: &Store) -> Result<()> {
        call!(self, put_store, PutStoreRequest { store: Some(store.clone()) }).map(drop)
    }

    /// The record of one store.
    pub async fn store(&self, id: u64) -> Result<Store> {
        let store = call!(self, get_store, GetStoreRequest { store_id: id })?.store;
        let store = store.filter(|store| store.state() != StoreState::Tombstone);
        store.ok_or_else(|| Error::Refused(format!("store {id} is no longer in the cluster")))
    }

    /// Every store that has not been removed.
    pub async fn stores(&self) -> Result<Vec<Store>> {
        Ok(call!(self, get_all_stores, GetAllStoresRequest { exclude_tombstone_stores: true })?.stores)
    }

    /// Tells PD that a store is alive, and how full it is.
    pub async fn store_heartbeat(&self, stats: StoreStats) -> Result<()> {
        call!(self, store_heartbeat, StoreHeartbeatRequest { stats: Some(stats) }).map(drop)
    }

    /// The region that holds an encoded key, and its leader.
    pub(crate) async fn region_at(&self, key: &Bytes) -> Result<pdpb::GetRegionResponse> {
        call!(self, get_region, GetRegionRequest { region_key: key.clone() })
    }

    /// A region as its leader last reported it. `None` if it was merged away, or is not reported yet.
    pub async fn region(&self, id: RegionId) -> Result<Option<tideline_proto::metapb::Region>> {
        Ok(call!(self, get_region_by_id, GetRegionByIdRequest { region_id: id.0 })?.region)
    }

    /// The store that leads a region.
    pub(crate) async fn leader_of(&self, id: RegionId) -> Result<Store> {
        let leader = call!(self, get_region_by_id, GetRegionByIdRequest { region_id: id.0 })?.leader;
        let leader = leader.filter(|leader| leader.id != 0);
        self.store(
            leader.ok_or_else(|| Error::Unavailable(format!("PD knows no leader of region {id}")))?.store_id,
        )
        .await
    }

    /// The regions that overlap a range of encoded keys.
    pub async fn regions(&self, start: &Bytes, end: &Bytes) -> Result<Vec<pdpb::Region>> {
        let reply = call!(
            self,
            scan_regions,
            ScanRegionsRequest { start_key: start.clone(), end_key: end.clone(), limit: 0 }
        );
        Ok(reply?.regions)
    }

    /// The timestamp below which TiKV may have dropped old versions.
    pub async fn gc_safe_point(&self) -> Result<Timestamp> {
        Ok(Timestamp(call!(self, get_gc_safe_point, GetGcSafePointRequest {})?.safe_point))
    }

    /// Sets a service's hold on GC, or removes it if `ttl` is zero. Returns the lowest hold.
    pub(crate) async fn set_service_safe_point(
        &self,
        id: &str,
        at: Timestamp,
        ttl: Duration,
    ) -> Result<Timestamp> {
        let (id, ttl) = (Bytes::copy_from_slice(id.as_bytes()), ttl.as_secs().cast_signed());
        let reply = call!(
            self,
            update_service_gc_safe_point,
            UpdateServiceGcSafePointRequest { service_id: id.clone(), ttl: ttl, safe_point: at.0 }
        );
        Ok(Timestamp(reply?.min_safe_point))
    }
}

impl Members {
    pub(crate) fn header(&self) -> Option<RequestHeader> {
        Some(RequestHeader { cluster_id: self.cluster_id, sender_id: 0 })
    }

    pub(crate) fn leader(&self) -> Leader {
        self.leader.read().clone()
    }

    pub(crate) fn retry(&self) -> Retry {
        retry_among(&self.leader.read().fellows)
    }

    /// Runs `attempt` against the leader until it works, is refused or the budget is spent.
    pub(crate) async fn with_leader<T, F>(&self, attempt: impl Fn(Leader) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut retry = self.retry();
        loop {
            match attempt(self.leader()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => self.recover(&mut retry, error).await?,
            }
        }
    }

    /// Pauses after a failed call, then asks who leads now. The next attempt reports a failure to find out.
    pub(crate) async fn recover(&self, retry: &mut Retry, error: Error) -> Result<()> {
        retry.after(error).await?;
        let candidates = [self.endpoints.clone(), self.leader().fellows].concat();
        if let Ok((_, leader)) = find_leader(&self.security, &candidates, Some(self.cluster_id)).await {
            *self.leader.write() = leader;
        }
        Ok(())
    }
}

fn retry_among(members: &[String]) -> Retry {
    Retry::within(if members.len() > 1 { ELECTION_BUDGET } else { LONE_PD_BUDGET })
}

/// Asks all `candidates` at once, so that a dead one costs no time.
async fn find_leader(
    security: &Security,
    candidates: &[String],
    expected_id: Option<u64>,
) -> Result<(u64, Leader)> {
    if candidates.is_empty() {
        return Err(Error::Refused("no PD address was given".into()));
    }
    let asked = candidates.iter().map(|url| Box::pin(ask_for_leader(security, url, expected_id)));
    Ok(futures::future::select_ok(asked).await?.0)
}

async fn ask_for_leader(security: &Security, url: &str, expected_id: Option<u64>) -> Result<(u64, Leader)> {
    let request = pdpb::GetMembersRequest::default();
    let reply = answer(url, PdClient::new(security.dial(url)?).get_members(request)).await?.into_inner();
    let cluster_id = check(reply.header.as_ref())?;
    if expected_id.is_some_and(|expected| expected != cluster_id) {
        return Err(Error::Refused(format!("PD at {url} now serves another cluster, {cluster_id}")));
    }
    let leader_url = reply.leader.and_then(|leader| leader.client_urls.into_iter().next());
    let url = leader_url.ok_or_else(|| Error::Unavailable(format!("PD at {url} has no leader")))?;
    let client = PdClient::new(security.dial(&url)?).max_decoding_message_size(usize::MAX);
    let fellows = reply.members.into_iter().flat_map(|member| member.client_urls).collect();
    Ok((cluster_id, Leader { url, client, fellows }))
}

/// Waits a bounded time for PD's reply.
pub(crate) async fn answer<T>(url: &str, call: impl Future<Output = tonic::Result<T>>) -> Result<T> {
    answer_of(format!("PD at {url}"), call).await
}

pub(crate) async fn answer_of<T>(server: String, call: impl Future<Output = tonic::Result<T>>) -> Result<T> {
    match tokio::time::timeout(CALL_TIMEOUT, call).await {
        Ok(reply) => reply.map_err(|status| Error::unreachable(server, &status)),
        Err(elapsed) => Err(Error::unreachable(server, &elapsed)),
    }
}

/// Returns the cluster id of a reply whose header reports no failure.
pub(crate) fn check(header: Option<&ResponseHeader>) -> Result<u64> {
    let header = header.ok_or_else(|| Error::Refused("PD sent a reply without a header".into()))?;
    let Some(error) = &header.error else { return Ok(header.cluster_id) };
    match ErrorType::try_from(error.r#type) {
        Ok(ErrorType::Ok) => Ok(header.cluster_id),
        Ok(ErrorType::StoreTombstone) => Err(Error::StoreRemoved),
        Ok(ErrorType::NotBootstrapped) => Err(Error::Unavailable("no TiKV has joined PD yet".into())),
        _ => Err(Error::Refused(format!("PD refused: {}", error.message))),
    }
}
