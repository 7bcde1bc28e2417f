//! The input is a batch of Raft messages, whose commands go through the real checks and the real apply.
//!
//! A snapshot among them is installed with no files, which is how regions come to be.

use prost::Message;
use tideline_proto::eraftpb::{Entry, MessageType};
use tideline_proto::raft_serverpb::RaftMessage;
use tideline_proto::tikvpb::BatchRaftMessage;

use crate::{Recording, replica};

/// A seed leaves out the command of a longer entry.
const MAX_SEED_ENTRY_BYTES: usize = 1024;

/// Delivers the messages, then replays the log that they left. No reply may be one that harms a TiKV.
pub fn check(input: &[u8]) -> bool {
    let messages = BatchRaftMessage::decode(input).unwrap_or_default().msgs;
    let Some(first) = messages.first() else { return false };
    let (mut learner, mut is_accepted) = (replica::start(first), true);
    for envelope in messages {
        is_accepted &= match kind(&envelope) {
            Some(MessageType::MsgSnapshot) => {
                replica::send_snapshot(&mut learner, envelope, Default::default())
            }
            _ => learner.receive(envelope).is_ok(),
        };
    }
    learner.restart().machine.region_count() > 0 && is_accepted
}

fn kind(envelope: &RaftMessage) -> Option<MessageType> {
    envelope.message.as_ref().map(|message| message.msg_type())
}

/// The whole scenario, and each append on its own, after a snapshot that ends just before it.
pub(crate) fn seeds(recording: &Recording) -> Vec<Vec<u8>> {
    let mut whole: Vec<RaftMessage> = Vec::new();
    for mut envelope in recording.messages.iter().map(replica::without_sizes) {
        let entries = envelope.message.iter_mut().flat_map(|message| &mut message.entries);
        entries.filter(|entry| entry.data.len() > MAX_SEED_ENTRY_BYTES).for_each(|entry| entry.data.clear());
        if !whole.contains(&envelope) {
            whole.push(envelope);
        }
    }
    let mut batches: Vec<Vec<RaftMessage>> =
        (0..whole.len()).filter_map(|end| alone(&whole[..=end])).collect();
    // Heartbeats and bare commits add length and little else.
    let entries = |envelope: &RaftMessage| envelope.message.as_ref().map(|message| message.entries.len());
    whole.retain(|envelope| entries(envelope) != Some(0) || kind(envelope) == Some(MessageType::MsgSnapshot));
    batches.insert(0, whole);
    batches.into_iter().map(|msgs| BatchRaftMessage { msgs, ..Default::default() }.encode_to_vec()).collect()
}

fn alone(messages: &[RaftMessage]) -> Option<Vec<RaftMessage>> {
    let mut append = messages.last().filter(|last| kind(last) == Some(MessageType::MsgAppend))?.clone();
    let is_its_snapshot = |other: &&RaftMessage| {
        kind(other) == Some(MessageType::MsgSnapshot) && other.region_id == append.region_id
    };
    let mut snapshot = messages.iter().rfind(is_its_snapshot)?.clone();
    let message = append.message.as_mut()?;
    message.commit = message.entries.last().map(|Entry { index, .. }| *index)?;
    let metadata = snapshot.message.as_mut()?.snapshot.as_mut()?.metadata.as_mut()?;
    (metadata.index, metadata.term) = (message.index, message.log_term);
    Some(vec![snapshot, append])
}
