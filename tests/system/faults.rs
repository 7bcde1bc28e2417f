//! Bad bytes from the cluster's side: they get an error, and stop no more than they must.

use anyhow::{Context, Result};
use futures::stream;
use tideline_proto::eraftpb::{Entry, Message, MessageType, Snapshot, SnapshotMetadata};
use tideline_proto::kvrpcpb::{CheckLeaderRequest, LeaderInfo};
use tideline_proto::metapb::{Peer, PeerRole};
use tideline_proto::raft_serverpb::{RaftMessage, SnapshotChunk};
use tideline_proto::tikvpb::BatchRaftMessage;
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tokio::io::AsyncWriteExt;
use tonic::codegen::http;
use tonic::transport::Channel;
use tower::ServiceExt;

use crate::fixture::{agreed, eventually, execute_all, playground, refusal};
use crate::wire::Table;

/// A protobuf field that claims more bytes than follow.
const GARBAGE: &[u8] = b"\x0a\xff\xff\xff\x7fshort";

#[tokio::test]
async fn a_malformed_row_stops_its_table_and_no_other() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    let statements = [
        "CREATE TABLE bad (id BIGINT PRIMARY KEY, v BIGINT)",
        "CREATE TABLE good (id BIGINT PRIMARY KEY, v BIGINT)",
        "INSERT INTO bad VALUES (1, 1)",
        "INSERT INTO good VALUES (1, 1)",
    ];
    execute_all(&mut session, &statements).await?;
    let table = Table::find(&server, "bad").await?;

    let client = tikv_client::TransactionClient::new(vec![server.pd_addr().await?]).await?;
    let mut transaction = client.begin_optimistic().await?;
    // A v2 row that announces five columns and then ends.
    transaction.put(table.key(2), vec![128, 0, 5, 0, 0, 0]).await?;
    transaction.commit().await?;

    let region = format!("region {}", table.region(2).await?.0.id);
    for id in [3, 4] {
        let status = refusal(session.query("SELECT count(*) FROM bad").await)?;
        assert!(status.message().contains(&region) && status.message().contains("row"), "{status}");
        session.execute(&format!("INSERT INTO bad VALUES ({id}, 1)")).await?;
        session.execute(&format!("INSERT INTO good VALUES ({id}, 1)")).await?;
    }
    assert_eq!(agreed(&mut session, "SELECT id FROM good ORDER BY id").await?, ["1", "3", "4"]);
    let stopped =
        session.query("SELECT table_name, error FROM tideline.tables WHERE error IS NOT NULL").await?;
    assert!(matches!(&stopped.0[..], [row] if row[0] == "bad" && row[1].contains(&region)), "{stopped:?}");
    server.stop().await
}

#[tokio::test]
async fn malformed_messages_leave_the_replica_serving() -> Result<()> {
    let server = playground(&["--empty"]).await?;
    let mut session = server.session().await?;
    execute_all(&mut session, &["CREATE TABLE t (id BIGINT PRIMARY KEY)", "INSERT INTO t VALUES (1)"])
        .await?;
    let table = Table::find(&server, "t").await?;
    let envelope = envelope(&table).await?;
    let address = table.pd.store(envelope.to_peer.context("no learner")?.store_id).await?.address;

    tokio::net::TcpStream::connect(&address).await?.write_all(b"not HTTP/2 at all, and not short").await?;
    let channel = Channel::from_shared(format!("http://{address}"))?.connect().await?;
    for method in ["Raft", "BatchRaft", "Snapshot", "CheckLeader"] {
        let status = send_garbage(channel.clone(), method).await?;
        assert!(status.is_some_and(|status| status.code() != tonic::Code::Ok), "{method} took garbage");
    }

    // Raft streams give no answer to a single message: a bad one may be dropped, or may end its stream.
    let mut replica = TikvClient::new(channel);
    for message in malformed(&envelope) {
        let batch = BatchRaftMessage { msgs: vec![message.clone()], ..Default::default() };
        replica.batch_raft(stream::iter([batch])).await.ok();
        let chunks = [
            SnapshotChunk { message: Some(message), ..Default::default() },
            SnapshotChunk { data: GARBAGE.into(), ..Default::default() },
        ];
        assert!(replica.snapshot(stream::iter(chunks)).await.is_err(), "the replica took a bad snapshot");
    }
    let regions = vec![LeaderInfo { region_id: envelope.region_id, ..Default::default() }];
    let confirmed = replica.check_leader(CheckLeaderRequest { regions, ts: u64::MAX }).await?;
    assert_eq!(confirmed.into_inner().regions, [0; 0]);

    session.execute("INSERT INTO t VALUES (2)").await?;
    assert_eq!(agreed(&mut session, "SELECT id FROM t ORDER BY id").await?, ["1", "2"]);
    server.stop().await
}

/// An empty message from the table's leader to its learner.
async fn envelope(table: &Table) -> Result<RaftMessage> {
    eventually("PD to know the learner", async || {
        let (region, leader) = table.region(1).await?;
        let learner = region.peers.iter().find(|peer| peer.role() == PeerRole::Learner);
        Ok(learner.map(|learner| RaftMessage {
            region_id: region.id,
            from_peer: Some(leader),
            to_peer: Some(*learner),
            region_epoch: region.region_epoch,
            ..Default::default()
        }))
    })
    .await
}

/// Messages that parse but make no sense, for the table's region and for one that does not exist.
fn malformed(envelope: &RaftMessage) -> Vec<RaftMessage> {
    let id = |peer: Option<Peer>| peer.map_or(0, |peer| peer.id);
    let (from, to) = (id(envelope.from_peer), id(envelope.to_peer));
    let of_type = |kind: MessageType| Message { msg_type: kind.into(), from, to, ..Default::default() };
    let entry = |index| Entry { index, term: 1, data: GARBAGE.into(), ..Default::default() };
    let metadata = Some(SnapshotMetadata { index: u64::MAX, term: 1, conf_state: None });
    let bodies = [
        Message { msg_type: 99, from, to, ..Default::default() },
        of_type(MessageType::MsgHup),
        of_type(MessageType::MsgSnapshot),
        Message {
            snapshot: Some(Snapshot { data: GARBAGE.into(), metadata }),
            ..of_type(MessageType::MsgSnapshot)
        },
        Message { commit: u64::MAX, ..of_type(MessageType::MsgHeartbeat) },
        Message { entries: vec![entry(9), entry(3)], commit: 9, ..of_type(MessageType::MsgAppend) },
        Message { entries: vec![Entry { entry_type: 99, ..entry(1) }], ..of_type(MessageType::MsgAppend) },
        of_type(MessageType::MsgReadIndexResp),
    ];
    let mut messages = vec![RaftMessage::default(), envelope.clone()];
    for body in bodies {
        let known = RaftMessage { message: Some(body.clone()), ..envelope.clone() };
        let unknown =
            RaftMessage { region_id: u64::MAX, message: Some(Message { term: 6, ..body }), ..known.clone() };
        let bare = RaftMessage { from_peer: None, to_peer: None, region_epoch: None, ..known.clone() };
        messages.extend([known, unknown, bare]);
    }
    messages
}

/// Calls a method with a gRPC frame that is not protobuf, and returns the status that ended the call at once.
async fn send_garbage(channel: Channel, method: &str) -> Result<Option<tonic::Status>> {
    let frame = [&[0], &(GARBAGE.len() as u32).to_be_bytes()[..], GARBAGE].concat();
    let request = http::Request::post(format!("/tikvpb.Tikv/{method}"))
        .header("content-type", "application/grpc")
        .body(tonic::body::Body::new(axum::body::Body::from(frame)))?;
    Ok(tonic::Status::from_header_map(channel.oneshot(request).await?.headers()))
}
