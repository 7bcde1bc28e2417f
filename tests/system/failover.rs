//! The cluster client while leaders die or resign, against mocks that answer as real followers do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::BoxStream;
use tideline_bench::server::ANY_PORT;
use tideline_cluster::{Kv, Pd};
use tideline_proto::kvrpcpb::{GetRequest, GetResponse};
use tideline_proto::metapb::{Peer, Region, Store};
use tideline_proto::pdpb::pd_server::{self, PdServer};
use tideline_proto::pdpb::{self, ResponseHeader};
use tideline_proto::tikvpb::tikv_server::{Tikv, TikvServer};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::fixture::eventually;

type Reply<T> = tonic::Result<Response<T>>;

const HEADER: Option<ResponseHeader> = Some(ResponseHeader { cluster_id: 7, error: None });

/// One of three servers. Each is a PD, and a TiKV with a voter of the only region; what it says gives its number.
#[derive(Clone)]
struct Member {
    number: usize,
    addresses: Vec<String>,
    leader: Arc<AtomicUsize>,
}

impl Member {
    fn as_leader<T>(&self, reply: T) -> tonic::Result<T> {
        (self.leader.load(SeqCst) == self.number)
            .then_some(reply)
            .ok_or_else(|| Status::unavailable("not leader"))
    }
}

#[tonic::async_trait]
impl pd_server::Pd for Member {
    async fn get_members(&self, _: Request<pdpb::GetMembersRequest>) -> Reply<pdpb::GetMembersResponse> {
        let member =
            |address| pdpb::Member { client_urls: vec![format!("http://{address}")], ..Default::default() };
        let members: Vec<_> = self.addresses.iter().map(member).collect();
        let leader = members.get(self.leader.load(SeqCst)).cloned();
        Ok(Response::new(pdpb::GetMembersResponse { header: HEADER, members, leader, ..Default::default() }))
    }

    async fn tso(
        &self,
        requests: Request<Streaming<pdpb::TsoRequest>>,
    ) -> Reply<BoxStream<'static, tonic::Result<pdpb::TsoResponse>>> {
        let (member, physical) = (self.clone(), 1 + self.number as i64);
        let timestamp = Some(pdpb::Timestamp { physical, ..Default::default() });
        let reply = move |_| member.as_leader(pdpb::TsoResponse { header: HEADER, count: 1, timestamp });
        Ok(Response::new(requests.into_inner().map(reply).boxed()))
    }

    async fn alloc_id(&self, _: Request<pdpb::AllocIdRequest>) -> Reply<pdpb::AllocIdResponse> {
        self.as_leader(Response::new(pdpb::AllocIdResponse { header: HEADER, id: self.number as u64 }))
    }

    /// The first store led the region when it last reported.
    async fn get_region(&self, _: Request<pdpb::GetRegionRequest>) -> Reply<pdpb::GetRegionResponse> {
        let peers = Vec::from_iter((1..=3).map(|id| Peer { id, store_id: id, ..Default::default() }));
        let (leader, region) = (Some(peers[0]), Some(Region { id: 9, peers, ..Default::default() }));
        self.as_leader(Response::new(pdpb::GetRegionResponse {
            header: HEADER,
            region,
            leader,
            ..Default::default()
        }))
    }

    async fn get_store(&self, request: Request<pdpb::GetStoreRequest>) -> Reply<pdpb::GetStoreResponse> {
        let address = self.addresses[request.get_ref().store_id as usize - 1].clone();
        let store = Some(Store { address, ..Default::default() });
        self.as_leader(Response::new(pdpb::GetStoreResponse { header: HEADER, store, ..Default::default() }))
    }
}

#[tonic::async_trait]
impl Tikv for Member {
    async fn kv_get(&self, _: Request<GetRequest>) -> Reply<GetResponse> {
        Ok(Response::new(GetResponse { value: vec![self.number as u8].into(), ..Default::default() }))
    }
}

/// Returns the first member's address, who leads, and for each member what stops it when dropped.
async fn start() -> Result<(String, Arc<AtomicUsize>, Vec<DropGuard>)> {
    let listeners = futures::future::try_join_all([ANY_PORT; 3].map(TcpListener::bind)).await?;
    let addresses: Vec<_> =
        listeners.iter().map(|each| Ok(each.local_addr()?.to_string())).collect::<Result<_>>()?;
    let leader = Arc::new(AtomicUsize::new(0));
    let serve = |(number, listener)| {
        let member = Member { number, addresses: addresses.clone(), leader: leader.clone() };
        let routes = Routes::new(PdServer::new(member.clone())).add_service(TikvServer::new(member));
        let (server, stop) =
            (tonic::transport::Server::builder().add_routes(routes), CancellationToken::new());
        tokio::spawn(
            server.serve_with_incoming_shutdown(TcpIncoming::from(listener), stop.clone().cancelled_owned()),
        );
        stop.drop_guard()
    };
    let guards = listeners.into_iter().enumerate().map(serve).collect();
    Ok((addresses[0].clone(), leader, guards))
}

#[tokio::test]
async fn pds_leader_is_followed_even_once_the_only_member_that_was_given_is_dead() -> Result<()> {
    let (first, leader, mut members) = start().await?;
    let pd = Pd::connect(&[first]).await?;
    for next in [0, 1, 0, 2] {
        leader.store(next, SeqCst);
        if next == 2 {
            members.remove(0);
        }
        assert_eq!(pd.allocate_id().await?, next as u64);
        assert_eq!(pd.timestamp().await?.get().0 >> 18, 1 + next as u64);
    }
    Ok(())
}

#[tokio::test]
async fn calls_outlast_a_slow_election() -> Result<()> {
    let (first, leader, _members) = start().await?;
    let pd = Pd::connect(&[first]).await?;
    leader.store(usize::MAX, SeqCst);
    let election = async {
        tokio::time::sleep(Duration::from_secs(7)).await;
        leader.store(2, SeqCst);
        Ok(())
    };
    let (id, timestamp, ()) = tokio::try_join!(pd.allocate_id(), pd.timestamp(), election)?;
    assert_eq!((id, timestamp.get().0 >> 18), (2, 3));
    Ok(())
}

#[tokio::test]
async fn a_read_reaches_another_voter_while_pd_still_names_a_dead_leader() -> Result<()> {
    let (first, leader, mut members) = start().await?;
    leader.store(1, SeqCst);
    let kv = Kv::new(Pd::connect(&[first]).await?);
    let read_ts = kv.pd().timestamp().await?;
    assert_eq!(kv.get("key".into(), read_ts).await?, Some(vec![0].into()));
    members.remove(0);
    eventually("another voter", async || Ok(kv.get("key".into(), read_ts).await?.filter(|by| by[0] != 0)))
        .await?;
    Ok(())
}
