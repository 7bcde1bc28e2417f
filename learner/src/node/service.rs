//! What the cluster calls: Raft streams, snapshots, CheckLeader and imports over gRPC, and the status pages
//! that TiDB polls on every store labelled as TiFlash. One port serves both, and no call on it returns a row.

use std::sync::Arc;

use axum::routing::get;
use prost::Message;
use tideline_proto::import_sstpb::import_sst_server::ImportSstServer;
use tideline_proto::kvrpcpb::{
    CheckLeaderRequest, CheckLeaderResponse, StoreSafeTsRequest, StoreSafeTsResponse,
};
use tideline_proto::raft_serverpb::{Done, RaftMessage, SnapshotChunk};
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_proto::tikvpb::tikv_server::{Tikv, TikvServer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use super::Shared;
use super::import::Import;
use crate::snapshot::{Offer, Spool};
use crate::{Error, ReadError, Rejected, Result};

/// A batch is 10 MiB by default, but holds one entry however large, and TiDB allows a row 120 MiB.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const MAX_WINDOW_BYTES: u32 = 4 << 20;
/// Past this many snapshots in hand, leaders are asked not to build more for now.
const BUSY_AT_SNAPSHOTS: usize = 32;
const MAX_SNAPSHOTS: usize = 64;

/// Past `queue_bytes` of messages that the machine has yet to take, streams are not read and their senders wait.
pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>, queue_bytes: usize) -> Result<()> {
    let window_bytes = MAX_WINDOW_BYTES.min(queue_bytes as u32 / 8);
    let security = shared.kv.pd().security().clone();
    let import = ImportSstServer::new(Import(shared.kv.clone()))
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let service = Service { shared, queue_bytes, queued_bytes: Arc::new(Semaphore::new(queue_bytes)) };
    let grpc = TikvServer::new(service)
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    // Any region id here would be counted as a real TiFlash replica, and draw TiDB's queries to it.
    let routes = Routes::new(grpc)
        .add_service(import)
        .into_axum_router()
        .route("/tiflash/sync-status/{*table}", get("0\n\n"))
        .route("/tiflash/sync-schema/{*table}", get(""))
        .route("/config", get("{}"));
    let router = Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(window_bytes)
        .initial_connection_window_size(window_bytes)
        .add_routes(routes.into());
    security
        .serve(router, listener)
        .await
        .map_err(|error| Error::Unsupported(format!("cannot serve the cluster: {error}")))
}

/// How many snapshots are in hand, and whose turn it is to use a core.
pub(super) struct Snapshots {
    places: Semaphore,
    turns: Semaphore,
}

impl Snapshots {
    pub(super) fn new(threads: usize) -> Self {
        Self { places: Semaphore::new(MAX_SNAPSHOTS), turns: Semaphore::new(threads) }
    }

    pub(super) fn in_hand(&self) -> usize {
        MAX_SNAPSHOTS - self.places.available_permits()
    }
}

struct Service {
    shared: Arc<Shared>,
    queue_bytes: usize,
    queued_bytes: Arc<Semaphore>,
}

#[tonic::async_trait]
impl Tikv for Service {
    async fn batch_raft(
        &self,
        request: Request<Streaming<BatchRaftMessage>>,
    ) -> tonic::Result<Response<Done>> {
        let mut batches = request.into_inner();
        while let Some(batch) = batches.message().await? {
            self.deliver(batch.encoded_len(), batch.msgs).await;
        }
        Ok(Response::new(Done {}))
    }

    async fn raft(&self, request: Request<Streaming<RaftMessage>>) -> tonic::Result<Response<Done>> {
        let mut messages = request.into_inner();
        while let Some(message) = messages.message().await? {
            self.deliver(message.encoded_len(), vec![message]).await;
        }
        Ok(Response::new(Done {}))
    }

    async fn snapshot(&self, request: Request<Streaming<SnapshotChunk>>) -> tonic::Result<Response<Done>> {
        let mut chunks = request.into_inner();
        let envelope = chunks.message().await?.and_then(|first| first.message);
        let envelope =
            envelope.ok_or_else(|| Status::invalid_argument("a snapshot must start with its message"))?;
        let Shared { snapshots, mailbox, .. } = &*self.shared;
        let report_load = || {
            let is_busy = snapshots.in_hand() >= BUSY_AT_SNAPSHOTS;
            mailbox.post(move |machine| machine.set_busy(is_busy));
        };
        let place = snapshots
            .places
            .try_acquire()
            .map_err(|_| Status::resource_exhausted("too many snapshots at once"))?;
        report_load();
        // The leader may hang up at any await.
        let _held = OnDrop(Some(|| {
            drop(place);
            report_load();
        }));
        let Err(failure) = self.take_snapshot(envelope, chunks).await else {
            return Ok(Response::new(Done {}));
        };
        tracing::warn!("refused a snapshot of {failure}");
        let status = Status::aborted(failure.to_string());
        mailbox.post(move |machine| machine.snapshot_failed(&failure));
        Err(status)
    }

    async fn check_leader(
        &self,
        request: Request<CheckLeaderRequest>,
    ) -> tonic::Result<Response<CheckLeaderResponse>> {
        let request = request.into_inner();
        let reply = self.shared.mailbox.ask(move |machine| machine.check_leader(&request)).await;
        reply.map(Response::new).map_err(|error| Status::unavailable(error.to_string()))
    }

    /// TiDB takes the minimum over all stores for its stale reads, and leaves out a zero.
    async fn get_store_safe_ts(
        &self,
        _: Request<StoreSafeTsRequest>,
    ) -> tonic::Result<Response<StoreSafeTsResponse>> {
        Ok(Response::new(StoreSafeTsResponse { safe_ts: 0 }))
    }
}

impl Service {
    async fn deliver(&self, bytes: usize, messages: Vec<RaftMessage>) {
        let bytes = (bytes + size_of_val(&messages[..])).clamp(1, self.queue_bytes);
        if let Ok(room) = self.queued_bytes.clone().acquire_many_owned(bytes as u32).await {
            self.shared.mailbox.deliver(messages, room);
        }
    }

    async fn take_snapshot(
        &self,
        envelope: RaftMessage,
        mut chunks: Streaming<SnapshotChunk>,
    ) -> Result<(), Rejected> {
        let shared = &self.shared;
        let offer = Offer::new(envelope)?;
        let id = offer.region_id();
        let stopping = |error: ReadError| Rejected::new(id, error);
        let offered = offer.clone();
        shared.mailbox.ask(move |machine| machine.consider_snapshot(&offered)).await.map_err(stopping)??;

        let mut spool = Spool::new(offer, shared.dir.path());
        while let Some(chunk) =
            chunks.message().await.map_err(|status| Rejected::new(id, status.message()))?
        {
            let written = tokio::task::spawn_blocking(move || spool.write(&chunk.data).map(|()| spool)).await;
            spool = written.map_err(|error| Rejected::new(id, error))??;
        }
        let _turn = shared.snapshots.turns.acquire().await;
        let read_after_arrival = tokio::try_join!(shared.schemas.refresh(), shared.kv.pd().collected_below());
        let (_, gc_safe_point) = read_after_arrival.map_err(|error| Rejected::new(id, error))?;
        let stores = shared.stores.clone();
        let staged = tokio::task::spawn_blocking(move || spool.stage(&stores, gc_safe_point)).await;
        let staged = staged.map_err(|error| Rejected::new(id, error))??;
        shared.mailbox.call(|machine| machine.install(staged)).await.map_err(stopping)?
    }
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}
