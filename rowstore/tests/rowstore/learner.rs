//! What a learner sees, step by step, as the recordings of a real TiKV show it.

use std::io::Cursor;
use std::time::{Duration, Instant};

use prost::Message as _;
use tideline_codec::{key, read_index, snapshot, sst};
use tideline_proto::eraftpb::{Entry, Message, MessageType};
use tideline_proto::kvrpcpb::{CheckLeaderRequest, CheckLeaderResponse, KeyRange, PrewriteRequest};
use tideline_proto::raft_cmdpb::{AdminCmdType, RaftCmdRequest, ReadIndexRequest};
use tideline_proto::raft_serverpb::{
    Done, ExtraMessage, ExtraMessageType, RaftMessage, RaftSnapshotData, SnapshotChunk,
};
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_proto::tikvpb::tikv_server::{Tikv, TikvServer};
use tideline_rowstore::{Error, Options, RowStore};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::codec::CompressionEncoding;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::wire::{Leader, Pd, learner_rule};
use crate::{PATIENCE, eventually};

/// A Raft message, and the files that came with it if it is a snapshot.
type Received = (RaftMessage, Vec<u8>);

struct Inbox(UnboundedSender<Received>, UnboundedSender<CheckLeaderRequest>);

#[tonic::async_trait]
impl Tikv for Inbox {
    async fn batch_raft(
        &self,
        request: Request<Streaming<BatchRaftMessage>>,
    ) -> Result<Response<Done>, Status> {
        let mut batches = request.into_inner();
        while let Some(batch) = batches.message().await? {
            batch.msgs.into_iter().for_each(|message| _ = self.0.send((message, Vec::new())));
        }
        Ok(Response::new(Done {}))
    }

    async fn snapshot(&self, request: Request<Streaming<SnapshotChunk>>) -> Result<Response<Done>, Status> {
        let mut chunks = request.into_inner();
        let mut received = (chunks.message().await?.unwrap().message.unwrap(), Vec::new());
        while let Some(chunk) = chunks.message().await? {
            received.1.extend(chunk.data);
        }
        _ = self.0.send(received);
        Ok(Response::new(Done {}))
    }

    async fn check_leader(
        &self,
        request: Request<CheckLeaderRequest>,
    ) -> Result<Response<CheckLeaderResponse>, Status> {
        assert_eq!(request.metadata().get("grpc-encoding").unwrap(), "gzip");
        _ = self.1.send(request.into_inner());
        Ok(Response::new(CheckLeaderResponse::default()))
    }
}

/// A learner of the raw keys from `a` to `z`, which does only what a test tells it to.
struct Learner {
    pd: Pd,
    leader: Leader,
    received: UnboundedReceiver<Received>,
    rounds: UnboundedReceiver<CheckLeaderRequest>,
    outgoing: UnboundedSender<BatchRaftMessage>,
    /// The first message that came.
    first: RaftMessage,
}

impl Learner {
    async fn attach(store: &RowStore) -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let mut pd = Pd::connect(store).await;
        pd.join(incoming.local_addr().unwrap().to_string()).await;
        let ((messages, mut received), (checks, rounds)) = (unbounded_channel(), unbounded_channel());
        let service = TikvServer::new(Inbox(messages, checks)).accept_compressed(CompressionEncoding::Gzip);
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        assert!(pd.post("/config/rule", learner_rule(b"a", b"z")).await.is_success());
        let (first, _) = tokio::time::timeout(PATIENCE, received.recv()).await.unwrap().unwrap();
        let (leader, (outgoing, queued)) = (Leader::of(store, "a").await, unbounded_channel());
        let mut grpc = leader.grpc.clone();
        tokio::spawn(async move { grpc.batch_raft(UnboundedReceiverStream::new(queued)).await });
        Self { pd, leader, received, rounds, outgoing, first }
    }

    async fn next(&mut self) -> Received {
        tokio::time::timeout(PATIENCE, self.received.recv()).await.expect("no message came").unwrap()
    }

    /// Passes over messages until one is wanted, and answers heartbeats meanwhile.
    async fn until(&mut self, wanted: impl Fn(&RaftMessage) -> bool) -> Received {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "the message never came");
            let received = self.next().await;
            if let Some(heartbeat) =
                received.0.message.as_ref().filter(|_| is(&received.0, MessageType::MsgHeartbeat))
            {
                self.send(
                    MessageType::MsgHeartbeatResponse,
                    Message { commit: heartbeat.commit, ..Message::default() },
                );
            }
            if wanted(&received.0) {
                return received;
            }
        }
    }

    fn post(&self, message: Option<Message>, extra_msg: Option<ExtraMessage>) {
        let RaftMessage { region_id, from_peer: to_peer, to_peer: from_peer, region_epoch, .. } = self.first;
        let envelope = RaftMessage {
            region_id,
            from_peer,
            to_peer,
            region_epoch,
            message,
            extra_msg,
            ..Default::default()
        };
        self.outgoing.send(BatchRaftMessage { msgs: vec![envelope], ..Default::default() }).unwrap();
    }

    fn send(&self, kind: MessageType, message: Message) {
        let Message { from: to, to: from, term, .. } = *self.first.message.as_ref().unwrap();
        let term = if kind == MessageType::MsgReadIndex { 0 } else { term };
        self.post(Some(Message { msg_type: kind.into(), from, to, term, ..message }), None);
    }

    fn send_extra(&self, kind: ExtraMessageType, snap_gen_precheck_passed: bool) {
        self.post(
            None,
            Some(ExtraMessage { r#type: kind.into(), snap_gen_precheck_passed, ..Default::default() }),
        );
    }

    fn acknowledge(&self, index: u64) {
        self.send(MessageType::MsgAppendResponse, Message { index, commit: index, ..Message::default() });
    }

    /// Rejects the first append, and waits to be asked about a snapshot.
    async fn reject(&mut self) {
        let index = self.first.message.as_ref().unwrap().index;
        self.send(MessageType::MsgAppendResponse, Message { index, reject: true, ..Message::default() });
        self.until(|envelope| is_extra(envelope, ExtraMessageType::MsgSnapGenPrecheckRequest)).await;
    }

    /// Returns the snapshot's index, its listing and its files.
    async fn take_snapshot(&mut self) -> (u64, RaftSnapshotData, Vec<u8>) {
        let (envelope, files) = loop {
            self.send_extra(ExtraMessageType::MsgSnapGenPrecheckResponse, true);
            let asks = |envelope: &_| is_extra(envelope, ExtraMessageType::MsgSnapGenPrecheckRequest);
            let received =
                self.until(|envelope| asks(envelope) || is(envelope, MessageType::MsgSnapshot)).await;
            if !asks(&received.0) {
                break received;
            }
        };
        let snapshot = envelope.message.unwrap().snapshot.unwrap();
        let index = snapshot.metadata.unwrap().index;
        self.acknowledge(index);
        (index, RaftSnapshotData::decode(snapshot.data).unwrap(), files)
    }

    /// Gets to where the leader streams entries without waiting, and returns the index of the last.
    async fn catch_up(&mut self, store: &RowStore) -> u64 {
        self.reject().await;
        self.take_snapshot().await;
        self.leader.put(store.timestamp(), "a", "first").await;
        self.entry().await;
        self.read_index(store.timestamp()).await.0
    }

    /// The next entry that is appended, and the commit index that came with it.
    async fn entry(&mut self) -> (Entry, RaftCmdRequest, u64) {
        let has_entries = |envelope: &RaftMessage| {
            envelope.message.as_ref().is_some_and(|message| !message.entries.is_empty())
        };
        let mut append = self.until(has_entries).await.0.message.unwrap();
        let entry = append.entries.remove(0);
        self.acknowledge(entry.index);
        (entry.clone(), RaftCmdRequest::decode(entry.data).unwrap(), append.commit)
    }

    fn ask_read_index(&self, start_ts: u64) {
        let read = Some(ReadIndexRequest { start_ts, key_ranges: vec![KeyRange::default()] });
        let entry =
            Entry { data: read_index::Request { id: [7; 16], read }.encode().into(), ..Entry::default() };
        self.send(MessageType::MsgReadIndex, Message { entries: vec![entry], ..Message::default() });
    }

    async fn read_index(&mut self, start_ts: u64) -> (u64, read_index::Reply) {
        self.ask_read_index(start_ts);
        let reply =
            self.until(|envelope| is(envelope, MessageType::MsgReadIndexResp)).await.0.message.unwrap();
        (reply.index, read_index::Reply::parse(&reply.entries[0].data).unwrap())
    }
}

fn is(envelope: &RaftMessage, kind: MessageType) -> bool {
    envelope.message.as_ref().is_some_and(|message| message.msg_type() == kind)
}

fn is_extra(envelope: &RaftMessage, kind: ExtraMessageType) -> bool {
    envelope.extra_msg.as_ref().is_some_and(|extra| extra.r#type() == kind)
}

/// With no ticks, every message has a cause in the test.
fn frozen() -> Options {
    Options { tick_interval: Duration::from_secs(3600), ..Options::default() }
}

#[tokio::test]
async fn a_learner_joins_by_append_heartbeat_precheck_and_snapshot() {
    let store = RowStore::start(frozen()).await.unwrap();
    store
        .bulk_load(
            store.timestamp(),
            [("0", "outside".into()), ("b", "short".into()), ("c", "long".repeat(99))],
        )
        .unwrap();
    Leader::of(&store, "").await.prewrite(store.timestamp(), &[("d", "open")], Default::default()).await;
    let mut learner = Learner::attach(&store).await;
    assert!(is(&learner.first, MessageType::MsgAppend) && learner.first.start_key.is_empty());
    let (heartbeat, _) = learner.next().await;
    assert!(is(&heartbeat, MessageType::MsgHeartbeat));
    assert_eq!([heartbeat.start_key, heartbeat.end_key], [key::encode(b"a"), key::encode(b"z")]);
    assert!(matches!(store.bulk_load(store.timestamp(), [("e", "missed")]), Err(Error::LearnerAttached(_))));

    learner.reject().await;
    learner.send_extra(ExtraMessageType::MsgSnapGenPrecheckResponse, false);
    learner.read_index(store.timestamp()).await;
    learner.leader.put(store.timestamp(), "f", "after the refusal").await;
    let (_, listing, files) = learner.take_snapshot().await;
    let (mut files, mut found) = (&files[..], Vec::new());
    for listed in listing.meta.unwrap().cf_files {
        let file = files.split_off(..listed.size as usize).unwrap();
        assert_eq!(crc32fast::hash(file), listed.checksum);
        if listed.cf == "lock" {
            found.push(format!(
                "lock {}",
                snapshot::LockReader::new(file).next_entry().unwrap().unwrap().0[0] as char
            ));
            continue;
        }
        let mut reader = sst::Reader::open(Cursor::new(file)).unwrap();
        while let Some((key, _)) = reader.next_entry().unwrap() {
            found.push(format!("{} {}", listed.cf, key[0] as char));
        }
    }
    assert_eq!(found, ["default c", "lock d", "write b", "write c", "write f"]);
}

#[tokio::test]
async fn the_log_has_tikvs_shape_and_only_a_read_index_announces_a_commit() {
    let store = RowStore::start(frozen()).await.unwrap();
    let mut learner = Learner::attach(&store).await;
    let index = learner.catch_up(&store).await;
    let start_ts = store.timestamp();
    learner.leader.pessimistic_lock(start_ts, "b").await;
    learner.leader.put(start_ts, "b", &"long".repeat(99)).await;
    let (entry, command, commit) = learner.entry().await;
    assert_eq!((entry.index, commit, command.header.unwrap().flags), (index + 1, index, 1));
    let cf = |at: usize| command.requests[at].put.clone().map(|put| put.cf);
    assert_eq!([cf(0), cf(1), cf(2)], [Some(String::new()), Some("write".into()), None]);

    let (start_ts, read_ts) = (store.timestamp(), store.timestamp());
    learner
        .send(MessageType::MsgReadIndex, Message { entries: vec![Entry::default()], ..Message::default() });
    learner.ask_read_index(read_ts);
    let reply = learner.next().await.0.message.unwrap();
    assert_eq!(
        (reply.msg_type(), reply.index, reply.term),
        (MessageType::MsgReadIndexResp, entry.index, entry.term)
    );
    let expected = read_index::Reply { id: [7; 16], locked: None, no_memory_lock_ts: Some(read_ts) };
    assert_eq!(read_index::Reply::parse(&reply.entries[0].data).unwrap(), expected);
    assert_eq!(learner.leader.put(start_ts, "c", "v").await, read_ts + 1);
    learner.entry().await;

    store.split(b"m").await.unwrap();
    let (entry, command, _) = learner.entry().await;
    let splits = command.admin_request.unwrap().splits.unwrap();
    assert!(splits.right_derive);
    learner
        .until(|envelope| envelope.message.as_ref().is_some_and(|message| message.commit == entry.index))
        .await;
    let child = learner
        .until(|envelope| envelope.region_id == splits.requests[0].new_region_id)
        .await
        .0
        .message
        .unwrap();
    assert_eq!((child.index, child.log_term, child.term), (5, 5, 6));
}

#[tokio::test]
async fn a_read_index_reports_a_one_phase_commit_in_flight() {
    let store = RowStore::start(Options { stores: 3, ..frozen() }).await.unwrap();
    let mut learner = Learner::attach(&store).await;
    let index = learner.catch_up(&store).await;
    let (mut writes, mut locks_seen) = (0, 0);
    // Each read races a write, and must find it in the log, in memory, or above its timestamp.
    while locks_seen < 3 {
        assert!(writes < 5000, "no read met a write in flight");
        let (mut leader, start_ts) = (learner.leader.clone(), store.timestamp());
        let write = tokio::spawn(async move { leader.put(start_ts, "b", "v").await });
        writes += 1;
        let mut reads = Vec::new();
        while !write.is_finished() {
            let read_ts = store.timestamp();
            reads.push((read_ts, learner.read_index(read_ts).await));
        }
        let commit_ts = write.await.unwrap();
        for (read_ts, (read_index, reply)) in reads {
            assert!(read_index == index + writes || reply.locked.is_some() || commit_ts > read_ts);
            locks_seen += usize::from(reply.locked.is_some_and(|lock| lock.lock_version == start_ts));
        }
    }
}

#[tokio::test]
async fn check_leader_trails_a_round_and_is_held_back_by_a_lock() {
    let store = RowStore::start(Options { advance_ts_interval: Duration::from_millis(20), ..frozen() })
        .await
        .unwrap();
    let mut learner = Learner::attach(&store).await;
    let start_ts = store.timestamp();
    learner.leader.prewrite(start_ts, &[("b", "v")], PrewriteRequest::default()).await;
    let locked_ts = store.timestamp();
    let mut next = async || {
        let round = tokio::time::timeout(PATIENCE, learner.rounds.recv()).await.unwrap().unwrap();
        let safe_ts = round.regions[0].read_state.unwrap().safe_ts;
        assert!(safe_ts < round.ts);
        (round.ts, safe_ts)
    };
    eventually(async || next().await.0 > locked_ts).await;
    for _ in 0..3 {
        assert!((start_ts..locked_ts).contains(&next().await.1));
    }
    let commit_ts = store.timestamp();
    learner.leader.commit(start_ts, "b", commit_ts).await;
    eventually(async || next().await.1 > commit_ts).await;
}

#[tokio::test]
async fn a_lagging_learner_is_compacted_away_and_an_idle_one_is_let_sleep() {
    let options =
        Options { tick_interval: Duration::from_millis(10), log_entries_max: 20, ..Options::default() };
    let store = RowStore::start(options).await.unwrap();
    let mut learner = Learner::attach(&store).await;
    let index = learner.catch_up(&store).await;
    for _ in 0..20 {
        learner.leader.put(store.timestamp(), "b", "v").await;
    }
    let compacts = |entry: &Entry| {
        let admin = RaftCmdRequest::decode(entry.data.clone()).ok().and_then(|command| command.admin_request);
        admin.is_some_and(|admin| admin.cmd_type() == AdminCmdType::CompactLog)
    };
    learner
        .until(|envelope| {
            envelope.message.as_ref().is_some_and(|message| message.entries.iter().any(compacts))
        })
        .await;
    let rejection = Message { index: index + 20, reject: true, reject_hint: index, ..Message::default() };
    learner.send(MessageType::MsgAppendResponse, rejection);
    assert_eq!(learner.take_snapshot().await.0, index + 21);

    learner.until(|envelope| is_extra(envelope, ExtraMessageType::MsgHibernateRequest)).await;
    learner.send_extra(ExtraMessageType::MsgHibernateResponse, false);
    eventually(async || tokio::time::timeout(Duration::from_millis(500), learner.next()).await.is_err())
        .await;
    learner.send_extra(ExtraMessageType::MsgRegionWakeUp, false);
    assert!(is(&learner.next().await.0, MessageType::MsgHeartbeat));
}

#[tokio::test]
async fn a_removed_learner_is_told_when_it_asks() {
    let store = RowStore::start(frozen()).await.unwrap();
    let mut learner = Learner::attach(&store).await;
    assert!(learner.pd.delete("/config/rule/tideline/rule").await.is_success());
    eventually(async || store.regions()[1].region.as_ref().unwrap().peers.len() == 1).await;
    learner.send_extra(ExtraMessageType::MsgCheckStalePeer, false);
    let (tombstone, _) = learner.until(|envelope| envelope.is_tombstone).await;
    assert_eq!((tombstone.to_peer, tombstone.message), (learner.first.to_peer, None));

    let [source, target] = [1, 2].map(|index| store.regions()[index].region.as_ref().unwrap().id);
    store.merge(source, target).await.unwrap();
    learner.send_extra(ExtraMessageType::MsgCheckStalePeer, false);
    let (notice, _) = learner.until(|envelope| envelope.merge_target.is_some()).await;
    assert_eq!((notice.merge_target.unwrap().id, notice.is_tombstone), (target, false));
}
