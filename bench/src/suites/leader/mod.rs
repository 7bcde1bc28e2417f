//! A Raft leader that stores nothing and only sends, so that the replica has the machine almost to itself.
//!
//! In a cluster the row store has machines of its own. Here the playground gives only PD and the schema: the
//! replica advertises a port that nobody serves, so the playground's regions never reach it. This leader
//! registers as a store, and brings regions of its own by TiKV's protocol: snapshots, appends, ReadIndex
//! replies and CheckLeader.

mod command;
mod snapshots;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
pub use command::Command;
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, TryStreamExt};
pub use snapshots::{Snapshot, Snapshots};
use tideline_bench::server::{ANY_PORT, Server};
use tideline_cluster::Pd;
use tideline_codec::read_index;
use tideline_proto::eraftpb::{self, Entry, Message, MessageType, SnapshotMetadata};
use tideline_proto::kvrpcpb::{CheckLeaderRequest, LeaderInfo, ReadState};
use tideline_proto::metapb::{Peer, PeerRole, Region, RegionEpoch, Store};
use tideline_proto::raft_serverpb::{Done, RaftMessage};
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tideline_proto::tikvpb::tikv_server::{Tikv, TikvServer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tonic::transport::Channel;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Streaming};

use crate::attached::{Cluster, reaches};
use crate::soak::free_address;

const TERM: u64 = 6;
const SNAPSHOT_INDEX: u64 = 10;
const SNAPSHOTS_AT_ONCE: usize = 8;
/// Batches that wait to be sent, and replies that wait to be read.
const QUEUE_BATCHES: usize = 8;
const QUEUE_REPLIES: usize = 1 << 16;
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Leader {
    pd: Pd,
    /// Ours, and the replica's.
    store_ids: [u64; 2],
    client: TikvClient<Channel>,
    outbox: mpsc::Sender<BatchRaftMessage>,
    inbox: mpsc::Receiver<RaftMessage>,
    /// In key order.
    logs: Vec<Log>,
    tasks: JoinSet<()>,
    _advertised: TcpListener,
}

/// A region, and how far its log goes. Every entry is committed as it is appended.
struct Log {
    region: Region,
    last: u64,
    acknowledged: u64,
}

impl Leader {
    /// Starts a replica of one table, and returns its leader, itself and the table's id.
    pub async fn start(cluster: &Cluster<'_>, table: &str) -> Result<(Self, Server, i64)> {
        let (advertised, listener) = (TcpListener::bind(ANY_PORT).await?, TcpListener::bind(ANY_PORT).await?);
        let (addr, unserved) = (free_address()?, advertised.local_addr()?.to_string());
        let args = ["--advertise-addr", &unserved];
        let mut replica = cluster.serve_at(&addr, &format!("test.{table}"), &args).await?;
        let find = format!("SELECT table_id FROM tideline.tables WHERE table_name = '{table}'");
        let table_id = reaches(&mut replica, &find, 0).await?;

        let pd = cluster.kv().await?.pd().clone();
        let theirs = pd.stores().await?.into_iter().find(|store| store.address == unserved);
        let theirs = theirs.context("the replica has not registered")?;
        let (id, address) = (pd.allocate_id().await?, listener.local_addr()?.to_string());
        pd.put_store(&Store { id, address, version: theirs.version, ..Store::default() }).await?;

        let client = TikvClient::connect(format!("http://{addr}")).await?;
        let ((outbox, batches), (replies, inbox)) =
            (mpsc::channel(QUEUE_BATCHES), mpsc::channel(QUEUE_REPLIES));
        let (mut tasks, mut sender) = (JoinSet::new(), client.clone());
        // Either one's end closes its channel, which is where it is noticed.
        tasks.spawn(async move { drop(sender.batch_raft(batches).await) });
        let server = tonic::transport::Server::builder();
        let served = server.serve_with_incoming(TikvServer::new(Inbox(replies)), TcpIncoming::from(listener));
        tasks.spawn(async move { drop(served.await) });
        let (store_ids, logs) = ([id, theirs.id], Vec::new());
        let leader = Self { pd, store_ids, client, outbox, inbox, logs, tasks, _advertised: advertised };
        Ok((leader, replica, table_id))
    }

    pub async fn timestamp(&self) -> Result<u64> {
        Ok(self.pd.timestamp().await?.get().0)
    }

    /// Makes a region of each snapshot, and sends them. Returns once the replica has them on disk.
    pub async fn copy(&mut self, snapshots: &[Snapshot]) -> Result<()> {
        let mut sends = Vec::new();
        for snapshot in snapshots {
            let log = Log { region: self.region_of(snapshot).await?, last: SNAPSHOT_INDEX, acknowledged: 0 };
            let metadata = Some(SnapshotMetadata { index: log.last, term: TERM, conf_state: None });
            let header = Some(eraftpb::Snapshot { data: snapshot.listing(&log.region), metadata });
            let message =
                log.envelope(MessageType::MsgSnapshot, Message { snapshot: header, ..Message::default() });
            let (mut client, chunks) = (self.client.clone(), snapshot.chunks(message));
            sends.push(async move { client.snapshot(futures::stream::iter(chunks)).await.map(drop) });
            self.logs.push(log);
        }
        futures::stream::iter(sends).buffer_unordered(SNAPSHOTS_AT_ONCE).try_collect::<()>().await?;
        self.await_acknowledgements().await
    }

    async fn region_of(&self, snapshot: &Snapshot) -> Result<Region> {
        let mut peers = Vec::new();
        for (store_id, role) in self.store_ids.into_iter().zip([PeerRole::Voter, PeerRole::Learner]) {
            peers.push(Peer {
                id: self.pd.allocate_id().await?,
                store_id,
                role: role.into(),
                is_witness: false,
            });
        }
        Ok(Region {
            id: self.pd.allocate_id().await?,
            start_key: snapshot.keys.start.clone(),
            end_key: snapshot.keys.end.clone(),
            region_epoch: Some(RegionEpoch { conf_ver: 2, version: 2 }),
            peers,
            ..Region::default()
        })
    }

    /// Appends one entry to each region that has some of `items`, which are in the order of their encoded keys.
    pub async fn append<T>(
        &mut self,
        mut items: &[T],
        key: impl Fn(&T) -> &[u8],
        mut write: impl FnMut(&mut Command, &T),
    ) -> Result<()> {
        let mut msgs = Vec::new();
        for log in &mut self.logs {
            let here;
            (here, items) = items.split_at(items.partition_point(|item| *key(item) < *log.region.end_key));
            if !here.is_empty() {
                let mut command = Command::new(&log.region, here.len());
                here.iter().for_each(|item| write(&mut command, item));
                msgs.push(log.append(command.finish()));
            }
        }
        self.send(msgs).await
    }

    /// Tells the replica that the logs hold every commit up to `safe_ts`, which lets it compact up to there.
    pub fn promise(&mut self, safe_ts: u64) {
        let info = |Log { region, last, .. }: &Log| LeaderInfo {
            region_id: region.id,
            peer_id: region.peers[0].id,
            term: TERM,
            region_epoch: region.region_epoch,
            read_state: Some(ReadState { applied_index: *last, safe_ts }),
        };
        let request = CheckLeaderRequest { regions: self.logs.iter().map(info).collect(), ts: safe_ts };
        let mut client = self.client.clone();
        while self.tasks.try_join_next().is_some() {}
        // As for TiKV, the next makes up for one that fails.
        self.tasks.spawn(async move { drop(client.check_leader(request).await) });
    }

    /// Takes what the replica has sent so far. No transaction may be between its timestamp and its commit.
    pub async fn attend(&mut self) -> Result<()> {
        while let Ok(envelope) = self.inbox.try_recv() {
            self.receive(envelope).await?;
        }
        Ok(())
    }

    /// Answers the replica until `work`, such as a query, is done.
    pub async fn attend_during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return done,
                Some(envelope) = self.inbox.next() => self.receive(envelope).await?,
            }
        }
    }

    /// Returns once the replica has said that all logs are on its disk.
    pub async fn await_acknowledgements(&mut self) -> Result<()> {
        let all = async {
            while self.logs.iter().any(|log| log.acknowledged < log.last) {
                let envelope = self.inbox.next().await.context("the leader's server has ended")?;
                self.receive(envelope).await?;
            }
            Ok(())
        };
        tokio::time::timeout(ACKNOWLEDGEMENT_TIMEOUT, all)
            .await
            .context("the replica does not acknowledge")?
    }

    async fn receive(&mut self, envelope: RaftMessage) -> Result<()> {
        let log = self.logs.iter_mut().find(|log| log.region.id == envelope.region_id);
        let Some((log, message)) = log.zip(envelope.message) else { return Ok(()) };
        if message.msg_type() == MessageType::MsgAppendResponse {
            ensure!(!message.reject, "the replica rejects an append to region {}", log.region.id);
            log.acknowledged = log.acknowledged.max(message.index);
        } else if let (MessageType::MsgReadIndex, [entry]) = (message.msg_type(), &message.entries[..]) {
            let id = read_index::Request::parse(&entry.data)?.id;
            let data = read_index::Reply { id, locked: None, no_memory_lock_ts: None }.encode().into();
            let entries = vec![Entry { data, ..Entry::default() }];
            let reply = Message { index: log.last, entries, ..Message::default() };
            let reply = log.envelope(MessageType::MsgReadIndexResp, reply);
            self.send(vec![reply]).await?;
        }
        Ok(())
    }

    async fn send(&mut self, msgs: Vec<RaftMessage>) -> Result<()> {
        let batch = BatchRaftMessage { msgs, last_observed_time: 0 };
        self.outbox.feed(batch).await.context("the replica has closed the Raft stream")
    }
}

impl Log {
    fn append(&mut self, data: Bytes) -> RaftMessage {
        let index = self.last;
        self.last += 1;
        let entries = vec![Entry { index: self.last, term: TERM, data, ..Entry::default() }];
        let message = Message { index, log_term: TERM, entries, commit: self.last, ..Message::default() };
        self.envelope(MessageType::MsgAppend, message)
    }

    fn envelope(&self, kind: MessageType, message: Message) -> RaftMessage {
        RaftMessage {
            region_id: self.region.id,
            from_peer: Some(self.region.peers[0]),
            to_peer: Some(self.region.peers[1]),
            region_epoch: self.region.region_epoch,
            message: Some(Message { msg_type: kind.into(), term: TERM, ..message }),
            ..RaftMessage::default()
        }
    }
}

/// Where the replica's messages arrive.
struct Inbox(mpsc::Sender<RaftMessage>);

#[tonic::async_trait]
impl Tikv for Inbox {
    async fn batch_raft(
        &self,
        request: Request<Streaming<BatchRaftMessage>>,
    ) -> tonic::Result<Response<Done>> {
        let (mut batches, mut replies) = (request.into_inner(), self.0.clone());
        while let Some(batch) = batches.message().await? {
            let mut messages = futures::stream::iter(batch.msgs).map(Ok);
            replies
                .send_all(&mut messages)
                .await
                .map_err(|_| tonic::Status::unavailable("the leader is gone"))?;
        }
        Ok(Response::new(Done {}))
    }
}
