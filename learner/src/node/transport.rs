//! Sends Raft messages. Streams run one way, so replies go on a `BatchRaft` call of our own to each store.
//!
//! Raft recovers from lost messages, so when a store is slow or down they are dropped, never hoarded.

use std::collections::HashMap;
use std::time::Duration;

use tideline_cluster::{Error, Kv};
use tideline_proto::raft_serverpb::RaftMessage;
use tideline_proto::tikvpb::BatchRaftMessage;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::tasks::Tasks;

/// Our messages are some hundred bytes each, and TiKV takes batches of 10 MiB.
const MAX_BATCH_MESSAGES: usize = 1024;
const MAX_QUEUED_BATCHES: usize = 1024;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

pub(super) struct Transport {
    store_id: u64,
    kv: Kv,
    tasks: Tasks,
    gathered: HashMap<u64, Vec<RaftMessage>>,
    /// A queue is closed once its call has failed and the pause after that is over.
    queues: HashMap<u64, mpsc::Sender<BatchRaftMessage>>,
}

impl Transport {
    pub(super) fn new(store_id: u64, kv: Kv, tasks: Tasks) -> Self {
        Self { store_id, kv, tasks, gathered: HashMap::new(), queues: HashMap::new() }
    }

    pub(super) fn queue(&mut self, message: RaftMessage) {
        self.gathered.entry(message.to_peer.unwrap_or_default().store_id).or_default().push(message);
    }

    pub(super) fn flush(&mut self) {
        for (store_id, mut messages) in std::mem::take(&mut self.gathered) {
            if self.queues.get(&store_id).is_none_or(mpsc::Sender::is_closed) {
                self.queues.retain(|_, queue| !queue.is_closed());
                let queue = self.connect(store_id);
                self.queues.insert(store_id, queue);
            }
            while !messages.is_empty() {
                let msgs = messages.drain(..messages.len().min(MAX_BATCH_MESSAGES)).collect();
                let _ = self.queues[&store_id].try_send(BatchRaftMessage { msgs, last_observed_time: 0 });
            }
        }
    }

    fn connect(&self, store_id: u64) -> mpsc::Sender<BatchRaftMessage> {
        let (queue, mut queued) = mpsc::channel(MAX_QUEUED_BATCHES);
        let (kv, source) = (self.kv.clone(), self.store_id);
        self.tasks.spawn("the Raft sender", async move {
            let (stream, streamed) = mpsc::channel(1);
            let mut request = tonic::Request::new(ReceiverStream::new(streamed));
            request.metadata_mut().insert("source_store_id", source.into());
            let call = async {
                let ended = kv.raft_client(store_id).await?.batch_raft(request).await;
                ended.map_err(|status| Error::Unavailable(status.message().to_owned()))
            };
            let forward = async {
                while let Some(batch) = queued.recv().await {
                    let _ = stream.send(batch).await;
                }
            };
            if let Err(error) = tokio::select! { ended = call => ended.map(drop), () = forward => Ok(()) } {
                tracing::debug!("the Raft stream to store {store_id} ended: {error}");
            }
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            drop(queued);
            Ok(())
        });
        queue
    }
}
