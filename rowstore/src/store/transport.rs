//! Calls to other stores: one `BatchRaft` stream to each, and the rounds of `CheckLeader`.
//!
//! Raft messages may be lost, so a full queue or a broken stream drops them and Raft sends again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tideline_proto::kvrpcpb::CheckLeaderRequest;
use tideline_proto::raft_serverpb::RaftMessage;
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tokio::sync::mpsc;
use tonic::codec::CompressionEncoding;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use super::Store;

const MESSAGES_QUEUED_MAX: usize = 64 << 10;
/// A batch is closed once it has this much, so that with the largest entry it stays under TiKV's 10 MiB.
const BATCH_BYTES: usize = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a store that could not be reached is left alone.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
const CHECK_LEADER_TIMEOUT: Duration = Duration::from_secs(5);

/// The queue in front of a stream. It closes when the stream ends.
pub type Link = mpsc::Sender<RaftMessage>;

impl Store {
    /// A new connection to the address that a store has registered for its peers.
    pub(super) async fn connect(&self, store_id: u64) -> Result<TikvClient<Channel>, Status> {
        let store = self.pd.cluster(|cluster| cluster.store(store_id).map(|store| store.meta.clone()));
        let store = store.map_err(|refusal| Status::not_found(refusal.message))?;
        let addr = if store.peer_address.is_empty() { store.address } else { store.peer_address };
        let channel = async {
            Endpoint::new(format!("http://{addr}"))?.connect_timeout(CONNECT_TIMEOUT).connect().await
        };
        channel.await.map(TikvClient::new).map_err(|error| Status::from_error(error.into()))
    }

    pub(super) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("source_store_id", self.id.into());
        request
    }

    pub(super) fn send(self: &Arc<Self>, links: &mut HashMap<u64, Link>, message: RaftMessage) {
        let store_id = message.to_peer.unwrap_or_default().store_id;
        if links.get(&store_id).is_none_or(Link::is_closed) {
            let (link, queued) = mpsc::channel(MESSAGES_QUEUED_MAX);
            self.runtime.spawn(self.clone().stream(store_id, link.downgrade(), queued));
            links.insert(store_id, link);
        }
        _ = links[&store_id].try_send(message);
    }

    async fn stream(
        self: Arc<Self>,
        store_id: u64,
        link: mpsc::WeakSender<RaftMessage>,
        queued: mpsc::Receiver<RaftMessage>,
    ) {
        let ended = match self.connect(store_id).await {
            Ok(mut client) => {
                client.batch_raft(self.request(futures::stream::unfold(queued, next_batch))).await.err()
            }
            Err(status) => {
                tokio::time::sleep(RECONNECT_DELAY).await;
                drop(queued);
                Some(status)
            }
        };
        tracing::debug!(from = self.id, to = store_id, ?ended, "a Raft stream ended");
        let mut locked = self.lock();
        // Unless a new stream has already taken its place.
        if link.strong_count() > 0 {
            locked.state.links.remove(&store_id);
        }
        locked.node().report_unreachable(store_id);
    }

    /// Starts a round of resolved ts. The answers do not matter, since learners have no vote.
    pub(super) fn check_leaders(self: &Arc<Self>) {
        let (ts, store) = (self.pd.timestamp(), self.clone());
        let (resolutions, by_store) = self.lock().node().resolve_ts(ts);
        tokio::task::spawn_blocking(move || {
            let resolutions = resolutions.into_iter().map(|each| each.bound_by_locks()).collect();
            store.lock().node().resolved(resolutions);
        });
        for (store_id, regions) in by_store {
            let store = self.clone();
            tokio::spawn(tokio::time::timeout(CHECK_LEADER_TIMEOUT, async move {
                let mut client = store.connect(store_id).await?.send_compressed(CompressionEncoding::Gzip);
                client.check_leader(store.request(CheckLeaderRequest { regions, ts })).await
            }));
        }
    }
}

/// Waits for one message, and takes along those that are already there.
async fn next_batch(
    mut queued: mpsc::Receiver<RaftMessage>,
) -> Option<(BatchRaftMessage, mpsc::Receiver<RaftMessage>)> {
    let first = queued.recv().await?;
    let (mut bytes, mut msgs) = (first.encoded_len(), vec![first]);
    while bytes < BATCH_BYTES
        && let Ok(message) = queued.try_recv()
    {
        bytes += message.encoded_len();
        msgs.push(message);
    }
    Some((BatchRaftMessage { msgs, ..BatchRaftMessage::default() }, queued))
}
