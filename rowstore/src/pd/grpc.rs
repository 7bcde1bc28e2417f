//! PD's gRPC service: what clients, learners and a real `tikv-server` call.
//!
//! It is PD 8.5's, so the GC barrier calls of later versions answer `UNIMPLEMENTED`.

use std::sync::Arc;

use futures::StreamExt;
use tideline_proto::pdpb::*;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Status, Streaming};

use super::cluster::{Cluster, Refusal, Report};
use super::{Pd, order_channel, tso};
use crate::keys;
use crate::server::{Reply, reply};

const SPLIT_IDS_MAX: u64 = 1 << 20;

#[derive(Clone)]
pub struct Service(pub Arc<Pd>);

impl Service {
    fn check(&self, header: Option<RequestHeader>) -> Result<(), Status> {
        let (ours, theirs) = (self.0.cluster_id, header.unwrap_or_default().cluster_id);
        if ours == theirs {
            return Ok(());
        }
        Err(Status::failed_precondition(format!("mismatch cluster id, need {ours} but got {theirs}")))
    }

    /// Opens a request if it is meant for this cluster.
    fn accept<T>(&self, request: Request<T>, header: fn(&T) -> Option<RequestHeader>) -> Result<T, Status> {
        self.check(header(request.get_ref())).map(|()| request.into_inner())
    }

    fn ok(&self) -> Option<ResponseHeader> {
        self.0.header(None)
    }

    /// Uses the map of the cluster, which exists only after the bootstrap.
    fn lookup<T>(
        &self,
        action: impl FnOnce(&mut Cluster) -> Result<T, Refusal>,
    ) -> (Option<ResponseHeader>, Option<T>) {
        let outcome = self.0.cluster(|cluster| {
            if !cluster.is_bootstrapped() {
                return Err(Refusal::new(ErrorType::NotBootstrapped, "cluster is not bootstrapped"));
            }
            action(cluster)
        });
        match outcome {
            Ok(found) => (self.ok(), Some(found)),
            Err(refusal) => (self.0.header(Some(refusal)), None),
        }
    }

    fn region(&self, find: impl FnOnce(&Cluster) -> Option<&Report>) -> Reply<GetRegionResponse> {
        let (header, found) = self.lookup(|cluster| Ok(find(cluster).map(Report::to_wire)));
        let Region { region, leader, down_peers, pending_peers } = found.flatten().unwrap_or_default();
        reply(GetRegionResponse { header, region, leader, down_peers, pending_peers })
    }
}

#[tonic::async_trait]
impl pd_server::Pd for Service {
    async fn get_members(&self, _: Request<GetMembersRequest>) -> Reply<GetMembersResponse> {
        let urls = vec![format!("http://{}", self.0.addr)];
        let member = Member { name: "pd".into(), member_id: 1, peer_urls: urls.clone(), client_urls: urls };
        let (members, leader) = (vec![member.clone()], Some(member));
        reply(GetMembersResponse { header: self.ok(), members, etcd_leader: leader.clone(), leader })
    }

    async fn tso(&self, requests: Request<Streaming<TsoRequest>>) -> Reply<BoxStream<TsoResponse>> {
        let service = self.clone();
        let responses = requests.into_inner().map(move |request| {
            let TsoRequest { header, count } = request?;
            service.check(header)?;
            if !(1..=tso::BATCH_MAX).contains(&count) {
                return Err(Status::invalid_argument(format!("count must be from 1 to {}", tso::BATCH_MAX)));
            }
            Ok(TsoResponse {
                header: service.ok(),
                count,
                timestamp: Some(tso::to_wire(service.0.tso.issue(count))),
            })
        });
        reply(responses.boxed())
    }

    async fn region_heartbeat(
        &self,
        requests: Request<Streaming<RegionHeartbeatRequest>>,
    ) -> Reply<BoxStream<RegionHeartbeatResponse>> {
        let (service, mut requests) = (self.clone(), requests.into_inner());
        let (orders, queued) = order_channel();
        let receiving = tokio::spawn(async move {
            while let Ok(Some(heartbeat)) = requests.message().await
                && service.check(heartbeat.header).is_ok()
            {
                service.0.region_heartbeats(vec![heartbeat], &orders);
            }
        });
        reply(ReceiverStream::new(queued).map(Ok).take_until(receiving).boxed())
    }

    /// TiKV opens this on connecting, and takes its end for a lost connection.
    async fn report_buckets(
        &self,
        requests: Request<Streaming<ReportBucketsRequest>>,
    ) -> Reply<ReportBucketsResponse> {
        let mut requests = requests.into_inner();
        while requests.message().await?.is_some() {}
        reply(ReportBucketsResponse { header: self.ok() })
    }

    async fn bootstrap(&self, request: Request<BootstrapRequest>) -> Reply<BootstrapResponse> {
        let request = self.accept(request, |request| request.header)?;
        let (store, region) = (request.store.unwrap_or_default(), request.region.unwrap_or_default());
        let outcome = self.0.cluster(|cluster| cluster.bootstrap(store, region));
        reply(BootstrapResponse { header: self.0.header(outcome.err()) })
    }

    async fn is_bootstrapped(
        &self,
        request: Request<IsBootstrappedRequest>,
    ) -> Reply<IsBootstrappedResponse> {
        self.accept(request, |request| request.header)?;
        let bootstrapped = self.0.cluster(|cluster| cluster.is_bootstrapped());
        reply(IsBootstrappedResponse { header: self.ok(), bootstrapped })
    }

    async fn alloc_id(&self, request: Request<AllocIdRequest>) -> Reply<AllocIdResponse> {
        self.accept(request, |request| request.header)?;
        reply(AllocIdResponse { header: self.ok(), id: self.0.alloc_id() })
    }

    async fn is_snapshot_recovering(
        &self,
        request: Request<IsSnapshotRecoveringRequest>,
    ) -> Reply<IsSnapshotRecoveringResponse> {
        self.accept(request, |request| request.header)?;
        reply(IsSnapshotRecoveringResponse { header: self.ok(), marked: false })
    }

    async fn get_store(&self, request: Request<GetStoreRequest>) -> Reply<GetStoreResponse> {
        let request = self.accept(request, |request| request.header)?;
        let (header, found) = self
            .lookup(|cluster| cluster.store(request.store_id).map(|store| (store.meta.clone(), store.stats)));
        let (store, stats) = found.unzip();
        reply(GetStoreResponse { header, store, stats })
    }

    async fn put_store(&self, request: Request<PutStoreRequest>) -> Reply<PutStoreResponse> {
        let request = self.accept(request, |request| request.header)?;
        let (header, _) = self.lookup(|cluster| cluster.put_store(request.store.unwrap_or_default()));
        reply(PutStoreResponse { header })
    }

    async fn get_all_stores(&self, request: Request<GetAllStoresRequest>) -> Reply<GetAllStoresResponse> {
        let request = self.accept(request, |request| request.header)?;
        let (header, stores) = self.lookup(|cluster| {
            Ok(if request.exclude_tombstone_stores {
                cluster.live_stores().cloned().collect()
            } else {
                cluster.stores().map(|store| store.meta.clone()).collect()
            })
        });
        reply(GetAllStoresResponse { header, stores: stores.unwrap_or_default() })
    }

    async fn store_heartbeat(
        &self,
        request: Request<StoreHeartbeatRequest>,
    ) -> Reply<StoreHeartbeatResponse> {
        let request = self.accept(request, |request| request.header)?;
        let header = self.0.header(self.0.store_heartbeat(request.stats.unwrap_or_default()).err());
        reply(StoreHeartbeatResponse { header, cluster_version: self.0.cluster(|cluster| cluster.version()) })
    }

    async fn get_region(&self, request: Request<GetRegionRequest>) -> Reply<GetRegionResponse> {
        let request = self.accept(request, |request| request.header)?;
        self.region(|cluster| cluster.region_of(&request.region_key))
    }

    async fn get_region_by_id(&self, request: Request<GetRegionByIdRequest>) -> Reply<GetRegionResponse> {
        let request = self.accept(request, |request| request.header)?;
        self.region(|cluster| cluster.region(request.region_id))
    }

    async fn scan_regions(&self, request: Request<ScanRegionsRequest>) -> Reply<ScanRegionsResponse> {
        let request = self.accept(request, |request| request.header)?;
        let limit = if request.limit > 0 { request.limit as usize } else { usize::MAX };
        let (header, regions) = self.lookup(|cluster| {
            let inside = |report: &&Report| keys::is_before(&report.region.start_key, &request.end_key);
            Ok(cluster
                .regions_from(&request.start_key)
                .take_while(inside)
                .take(limit)
                .map(Report::to_wire)
                .collect())
        });
        reply(ScanRegionsResponse { header, regions: regions.unwrap_or_default() })
    }

    async fn ask_batch_split(&self, request: Request<AskBatchSplitRequest>) -> Reply<AskBatchSplitResponse> {
        let request = self.accept(request, |request| request.header)?;
        let region = request.region.unwrap_or_default();
        if u64::from(request.split_count) * (region.peers.len() as u64 + 1) > SPLIT_IDS_MAX {
            return Err(Status::invalid_argument(format!("a split may take at most {SPLIT_IDS_MAX} ids")));
        }
        let ids = (0..request.split_count).map(|_| self.0.split_id(&region)).collect();
        reply(AskBatchSplitResponse { header: self.ok(), ids })
    }

    /// As in PD, the map learns of a split only from the heartbeats of its parts.
    async fn report_batch_split(
        &self,
        request: Request<ReportBatchSplitRequest>,
    ) -> Reply<ReportBatchSplitResponse> {
        self.accept(request, |request| request.header)?;
        reply(ReportBatchSplitResponse { header: self.ok() })
    }

    async fn report_min_resolved_ts(
        &self,
        request: Request<ReportMinResolvedTsRequest>,
    ) -> Reply<ReportMinResolvedTsResponse> {
        self.accept(request, |request| request.header)?;
        reply(ReportMinResolvedTsResponse { header: self.ok() })
    }

    async fn get_gc_safe_point(
        &self,
        request: Request<GetGcSafePointRequest>,
    ) -> Reply<GetGcSafePointResponse> {
        self.accept(request, |request| request.header)?;
        reply(GetGcSafePointResponse { header: self.ok(), safe_point: self.0.safe_points.lock().raise(0) })
    }

    async fn update_gc_safe_point(
        &self,
        request: Request<UpdateGcSafePointRequest>,
    ) -> Reply<UpdateGcSafePointResponse> {
        let request = self.accept(request, |request| request.header)?;
        let new_safe_point = self.0.safe_points.lock().raise(request.safe_point);
        reply(UpdateGcSafePointResponse { header: self.ok(), new_safe_point })
    }

    async fn update_service_gc_safe_point(
        &self,
        request: Request<UpdateServiceGcSafePointRequest>,
    ) -> Reply<UpdateServiceGcSafePointResponse> {
        let request = self.accept(request, |request| request.header)?;
        let now_unix_s = (tso::physical_ms(self.0.timestamp()) / 1000) as i64;
        let (service_id, lowest) =
            self.0.safe_points.lock().hold(request.service_id, request.safe_point, request.ttl, now_unix_s);
        let ttl = lowest.expires_unix_s - now_unix_s;
        reply(UpdateServiceGcSafePointResponse {
            header: self.ok(),
            service_id,
            ttl,
            min_safe_point: lowest.safe_point,
        })
    }
}
