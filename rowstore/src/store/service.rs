//! A store's gRPC service: transactional calls from clients, and Raft from other stores.

use std::io;
use std::sync::Arc;

use tideline_proto::kvrpcpb::*;
use tideline_proto::raft_serverpb::{Done, RaftMessage, SnapshotChunk};
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_proto::tikvpb::tikv_server::{Tikv, TikvServer};
use tokio::sync::oneshot;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Request, Status, Streaming};

use super::Store;
use crate::node::Command;
use crate::server::{Reply, reply};
use crate::txn::{self, Outcomes, Reader, Refusal, Txn};

const REQUEST_BYTES_MAX: usize = 256 << 20;

struct Service(Arc<Store>);

impl Store {
    pub(super) fn routes(self: &Arc<Self>) -> Routes {
        let service = TikvServer::new(Service(self.clone())).accept_compressed(CompressionEncoding::Gzip);
        Routes::new(service.max_decoding_message_size(REQUEST_BYTES_MAX))
    }

    pub(super) fn check_addressee(&self, envelope: &RaftMessage) -> Result<(), Status> {
        match envelope.to_peer.unwrap_or_default().store_id {
            to if to == self.id => Ok(()),
            to => {
                Err(Status::invalid_argument(format!("a message for store {to} came to store {}", self.id)))
            }
        }
    }
}

/// A request for one region.
trait Addressed {
    fn take_context(&mut self) -> Option<Context>;
}

macro_rules! addressed {
    ($($request:ty),*) => {$(
        impl Addressed for $request {
            fn take_context(&mut self) -> Option<Context> {
                self.context.take()
            }
        }
    )*};
}

addressed! {
    PrewriteRequest, CommitRequest, BatchRollbackRequest, PessimisticLockRequest, PessimisticRollbackRequest,
    TxnHeartBeatRequest, CheckTxnStatusRequest, CheckSecondaryLocksRequest, CleanupRequest, ScanLockRequest
}

/// A response that can carry a refusal.
trait Refusable: Sized {
    fn refused(refusal: Refusal) -> Self;
}

macro_rules! refusable {
    ($field:ident from $convert:expr; $($response:ty),*) => {$(
        impl Refusable for $response {
            #[allow(clippy::needless_update, reason = "some responses have no other field")]
            fn refused(refusal: Refusal) -> Self {
                match refusal {
                    Refusal::Region(error) => Self { region_error: Some(*error), ..Self::default() },
                    Refusal::Keys(errors) => Self { $field: $convert(errors), ..Self::default() },
                }
            }
        }
    )*};
}

refusable!(errors from std::convert::identity; PrewriteResponse, PessimisticLockResponse, PessimisticRollbackResponse);
refusable!(error from |mut errors: Vec<KeyError>| errors.pop();
    GetResponse, BatchGetResponse, ScanResponse, CommitResponse, BatchRollbackResponse, TxnHeartBeatResponse,
    CheckTxnStatusResponse, CheckSecondaryLocksResponse, CleanupResponse, ScanLockResponse, ResolveLockResponse);

fn respond<T: Refusable>(outcome: txn::Result<T>) -> Reply<T> {
    reply(outcome.unwrap_or_else(T::refused))
}

impl Service {
    fn reader(&self, context: &mut Option<Context>, read_ts: u64) -> txn::Result<Reader> {
        self.0.lock().node().reader(context.take().unwrap_or_default(), read_ts)
    }

    /// Runs a read that may be long, off the threads that serve other calls.
    async fn read<T: Refusable + Send + 'static>(
        reader: txn::Result<Reader>,
        read: impl FnOnce(Reader) -> txn::Result<T> + Send + 'static,
    ) -> Reply<T> {
        respond(tokio::task::spawn_blocking(|| read(reader?)).await.map_err(io::Error::from)?)
    }

    /// Runs a command in its region's turn, and waits until its changes are applied.
    async fn execute<T: Send + 'static>(
        &self,
        context: Option<Context>,
        command: impl FnOnce(&mut Txn) -> txn::Result<T> + Send + 'static,
    ) -> Result<txn::Result<T>, Status> {
        let ((done, applied), (result, output)) = (oneshot::channel(), oneshot::channel());
        let run = Box::new(|txn: &mut Txn| command(txn).map(|value| _ = result.send(value)));
        self.0.lock().node().submit(Command { context: context.unwrap_or_default(), run, done });
        let unknown =
            |_| Status::unavailable("the peer lost track of the command, which may yet take effect");
        match applied.await.map_err(unknown)? {
            Ok(()) => output.await.map(Ok).map_err(unknown),
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    async fn write<R: Addressed + Send + 'static, T: Refusable + Send + 'static>(
        &self,
        request: Request<R>,
        command: fn(&mut Txn, &R) -> txn::Result<T>,
    ) -> Reply<T> {
        let mut request = request.into_inner();
        respond(self.execute(request.take_context(), move |txn| command(txn, &request)).await?)
    }

    fn receive(&self, envelope: RaftMessage) -> Result<(), Status> {
        self.0.check_addressee(&envelope).map(|()| self.0.lock().node().receive(envelope))
    }
}

#[tonic::async_trait]
impl Tikv for Service {
    async fn kv_get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        drop(self.0.point_reads.read().await);
        let mut request = request.into_inner();
        let found =
            self.reader(&mut request.context, request.version).and_then(|reader| reader.get(&request.key));
        respond(found.map(|value| GetResponse {
            not_found: value.is_none(),
            value: value.unwrap_or_default(),
            ..Default::default()
        }))
    }

    async fn kv_batch_get(&self, request: Request<BatchGetRequest>) -> Reply<BatchGetResponse> {
        let mut request = request.into_inner();
        let reader = self.reader(&mut request.context, request.version);
        Self::read(reader, move |reader| {
            Ok(BatchGetResponse { pairs: reader.batch_get(&request.keys)?, ..Default::default() })
        })
        .await
    }

    async fn kv_scan(&self, request: Request<ScanRequest>) -> Reply<ScanResponse> {
        let mut request = request.into_inner();
        let reader = self.reader(&mut request.context, request.version);
        Self::read(reader, move |reader| {
            Ok(ScanResponse { pairs: reader.scan(&request), ..Default::default() })
        })
        .await
    }

    async fn kv_prewrite(&self, request: Request<PrewriteRequest>) -> Reply<PrewriteResponse> {
        self.write(request, |txn, request| txn.prewrite(request)).await
    }

    async fn kv_commit(&self, request: Request<CommitRequest>) -> Reply<CommitResponse> {
        self.write(request, |txn, request| {
            txn.commit(request)
                .map(|()| CommitResponse { commit_version: request.commit_version, ..Default::default() })
        })
        .await
    }

    async fn kv_batch_rollback(
        &self,
        request: Request<BatchRollbackRequest>,
    ) -> Reply<BatchRollbackResponse> {
        self.write(request, |txn, request| {
            txn.batch_rollback(&request.keys, request.start_version).map(|()| Default::default())
        })
        .await
    }

    async fn kv_pessimistic_lock(
        &self,
        request: Request<PessimisticLockRequest>,
    ) -> Reply<PessimisticLockResponse> {
        self.write(request, |txn, request| txn.pessimistic_lock(request)).await
    }

    async fn kv_pessimistic_rollback(
        &self,
        request: Request<PessimisticRollbackRequest>,
    ) -> Reply<PessimisticRollbackResponse> {
        self.write(request, |txn, request| txn.pessimistic_rollback(request).map(|()| Default::default()))
            .await
    }

    async fn kv_txn_heart_beat(&self, request: Request<TxnHeartBeatRequest>) -> Reply<TxnHeartBeatResponse> {
        self.write(request, |txn, request| {
            Ok(TxnHeartBeatResponse { lock_ttl: txn.heart_beat(request)?, ..Default::default() })
        })
        .await
    }

    async fn kv_check_txn_status(
        &self,
        request: Request<CheckTxnStatusRequest>,
    ) -> Reply<CheckTxnStatusResponse> {
        self.write(request, |txn, request| txn.check_txn_status(request)).await
    }

    async fn kv_check_secondary_locks(
        &self,
        request: Request<CheckSecondaryLocksRequest>,
    ) -> Reply<CheckSecondaryLocksResponse> {
        self.write(request, |txn, request| txn.check_secondary_locks(request)).await
    }

    async fn kv_cleanup(&self, request: Request<CleanupRequest>) -> Reply<CleanupResponse> {
        self.write(request, |txn, request| {
            Ok(CleanupResponse { commit_version: txn.cleanup(request)?, ..Default::default() })
        })
        .await
    }

    async fn kv_scan_lock(&self, request: Request<ScanLockRequest>) -> Reply<ScanLockResponse> {
        self.write(request, |txn, request| {
            Ok(ScanLockResponse { locks: txn.scan_lock(request), ..Default::default() })
        })
        .await
    }

    async fn kv_resolve_lock(&self, request: Request<ResolveLockRequest>) -> Reply<ResolveLockResponse> {
        let ResolveLockRequest { context, start_version, commit_version, txn_infos, keys } =
            request.into_inner();
        let listed = txn_infos.iter().map(|info| (info.txn, info.status));
        let outcomes: Arc<Outcomes> =
            Arc::new(listed.chain((start_version != 0).then_some((start_version, commit_version))).collect());
        if !keys.is_empty() {
            let resolved = self.execute(context, move |txn| txn.resolve_keys(&outcomes, &keys)).await?;
            return respond(resolved.map(|()| ResolveLockResponse::default()));
        }
        let mut next = Ok(Some(Vec::new()));
        while let Ok(Some(start)) = next {
            let outcomes = outcomes.clone();
            next = self.execute(context.clone(), move |txn| txn.resolve_from(&outcomes, &start)).await?;
        }
        respond(next.map(|_| ResolveLockResponse::default()))
    }

    /// Any store takes it, and has PD order the split. The reply lists no regions.
    async fn split_region(&self, request: Request<SplitRegionRequest>) -> Reply<SplitRegionResponse> {
        for raw_key in request.into_inner().split_keys {
            self.0.pd.split(&raw_key).await.map_err(|error| Status::unavailable(error.to_string()))?;
        }
        reply(SplitRegionResponse::default())
    }

    async fn unsafe_destroy_range(
        &self,
        request: Request<UnsafeDestroyRangeRequest>,
    ) -> Reply<UnsafeDestroyRangeResponse> {
        let request = request.into_inner();
        let (start, end) = (txn::encode_bound(&request.start_key), txn::encode_bound(&request.end_key));
        self.0.lock().node().edit_range(&start, &end, |_, data| drop(data.take(&start, &end)));
        reply(UnsafeDestroyRangeResponse::default())
    }

    async fn batch_raft(&self, request: Request<Streaming<BatchRaftMessage>>) -> Reply<Done> {
        let mut batches = request.into_inner();
        while let Some(batch) = batches.message().await? {
            batch.msgs.into_iter().try_for_each(|envelope| self.receive(envelope))?;
        }
        reply(Done {})
    }

    async fn snapshot(&self, request: Request<Streaming<SnapshotChunk>>) -> Reply<Done> {
        self.0.receive_snapshot(request.into_inner()).await?;
        reply(Done {})
    }
}
