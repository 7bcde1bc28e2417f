//! Conversions between the wire's Raft types and those of the `raft` crate.
//!
//! `raft` uses `protobuf` 2, whose parser is unsafe on hostile input. So bytes from the network are
//! parsed by `prost` into [`crate::eraftpb`] and moved over field by field, without copying payloads.
//! Towards `raft` that is `try_into()`, which fails on an enum value that it does not know; back it
//! is `into()`.

use raft::eraftpb as native;

use crate::eraftpb as wire;

/// An enum field holds a number that Raft does not define.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("unknown {name} {value}")]
pub struct UnknownEnum {
    /// The enum's name.
    pub name: &'static str,
    /// The number that was received.
    pub value: i32,
}

fn known<E: protobuf::ProtobufEnum>(name: &'static str, value: i32) -> Result<E, UnknownEnum> {
    E::from_i32(value).ok_or(UnknownEnum { name, value })
}

impl TryFrom<wire::Message> for native::Message {
    type Error = UnknownEnum;

    fn try_from(message: wire::Message) -> Result<Self, UnknownEnum> {
        Ok(Self {
            msg_type: known("message type", message.msg_type)?,
            to: message.to,
            from: message.from,
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            entries: message.entries.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            commit: message.commit,
            commit_term: message.commit_term,
            snapshot: message.snapshot.map(Into::into).into(),
            request_snapshot: message.request_snapshot,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context,
            deprecated_priority: message.deprecated_priority,
            priority: message.priority,
            ..Self::default()
        })
    }
}

impl From<native::Message> for wire::Message {
    fn from(message: native::Message) -> Self {
        Self {
            msg_type: message.msg_type as i32,
            to: message.to,
            from: message.from,
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            entries: message.entries.into_iter().map(Into::into).collect(),
            commit: message.commit,
            commit_term: message.commit_term,
            snapshot: message.snapshot.into_option().map(Into::into),
            request_snapshot: message.request_snapshot,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context,
            deprecated_priority: message.deprecated_priority,
            priority: message.priority,
        }
    }
}

impl TryFrom<wire::Entry> for native::Entry {
    type Error = UnknownEnum;

    fn try_from(entry: wire::Entry) -> Result<Self, UnknownEnum> {
        let wire::Entry { entry_type, term, index, data, context } = entry;
        Ok(Self {
            entry_type: known("entry type", entry_type)?,
            term,
            index,
            data,
            context,
            ..Self::default()
        })
    }
}

impl From<native::Entry> for wire::Entry {
    fn from(entry: native::Entry) -> Self {
        let native::Entry { entry_type, term, index, data, context, .. } = entry;
        Self { entry_type: entry_type as i32, term, index, data, context }
    }
}

impl From<wire::Snapshot> for native::Snapshot {
    fn from(snapshot: wire::Snapshot) -> Self {
        let metadata = snapshot.metadata.map(|metadata| native::SnapshotMetadata {
            conf_state: metadata.conf_state.map(Into::into).into(),
            index: metadata.index,
            term: metadata.term,
            ..native::SnapshotMetadata::default()
        });
        Self { data: snapshot.data, metadata: metadata.into(), ..Self::default() }
    }
}

impl From<native::Snapshot> for wire::Snapshot {
    fn from(snapshot: native::Snapshot) -> Self {
        let metadata = snapshot.metadata.into_option().map(|metadata| wire::SnapshotMetadata {
            conf_state: metadata.conf_state.into_option().map(Into::into),
            index: metadata.index,
            term: metadata.term,
        });
        Self { data: snapshot.data, metadata }
    }
}

impl From<wire::ConfState> for native::ConfState {
    fn from(state: wire::ConfState) -> Self {
        let wire::ConfState { voters, learners, voters_outgoing, learners_next, auto_leave } = state;
        Self { voters, learners, voters_outgoing, learners_next, auto_leave, ..Self::default() }
    }
}

impl From<native::ConfState> for wire::ConfState {
    fn from(state: native::ConfState) -> Self {
        let native::ConfState { voters, learners, voters_outgoing, learners_next, auto_leave, .. } = state;
        Self { voters, learners, voters_outgoing, learners_next, auto_leave }
    }
}

impl TryFrom<wire::ConfChangeV2> for native::ConfChangeV2 {
    type Error = UnknownEnum;

    fn try_from(change: wire::ConfChangeV2) -> Result<Self, UnknownEnum> {
        let single = |single: wire::ConfChangeSingle| {
            Ok(native::ConfChangeSingle {
                change_type: known("conf change type", single.change_type)?,
                node_id: single.node_id,
                ..native::ConfChangeSingle::default()
            })
        };
        Ok(Self {
            transition: known("conf change transition", change.transition)?,
            changes: change.changes.into_iter().map(single).collect::<Result<_, _>>()?,
            context: change.context,
            ..Self::default()
        })
    }
}

impl From<native::ConfChangeV2> for wire::ConfChangeV2 {
    fn from(change: native::ConfChangeV2) -> Self {
        let single = |single: native::ConfChangeSingle| wire::ConfChangeSingle {
            change_type: single.change_type as i32,
            node_id: single.node_id,
        };
        Self {
            transition: change.transition as i32,
            changes: change.changes.into_iter().map(single).collect(),
            context: change.context,
        }
    }
}

/// The older form is a simple change of one peer.
impl From<wire::ConfChange> for wire::ConfChangeV2 {
    fn from(change: wire::ConfChange) -> Self {
        let wire::ConfChange { change_type, node_id, context, .. } = change;
        Self { changes: vec![wire::ConfChangeSingle { change_type, node_id }], context, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message() -> wire::Message {
        let entry = wire::Entry { entry_type: 2, term: 3, index: 4, data: "d".into(), context: "c".into() };
        let conf_state = Some(wire::ConfState {
            voters: vec![1],
            learners: vec![2],
            voters_outgoing: vec![3],
            learners_next: vec![4],
            auto_leave: true,
        });
        let metadata = Some(wire::SnapshotMetadata { conf_state, index: 5, term: 6 });
        wire::Message {
            msg_type: 7,
            to: 1,
            from: 2,
            term: 3,
            log_term: 4,
            index: 5,
            entries: vec![entry],
            commit: 6,
            snapshot: Some(wire::Snapshot { data: "s".into(), metadata }),
            reject: true,
            reject_hint: 7,
            context: "x".into(),
            request_snapshot: 8,
            deprecated_priority: 9,
            commit_term: 10,
            priority: -11,
        }
    }

    #[test]
    fn our_schema_reads_what_raft_writes() {
        let converted = native::Message::try_from(message()).unwrap();
        let bytes = protobuf::Message::write_to_bytes(&converted).unwrap();
        assert_eq!(<wire::Message as prost::Message>::decode(&bytes[..]).unwrap(), message());
        assert_eq!(wire::Message::from(converted), message());
    }

    #[test]
    fn a_conf_change_survives_the_round_trip() {
        let old = wire::ConfChange { id: 0, change_type: 2, node_id: 9, context: "c".into() };
        let change = wire::ConfChangeV2 { transition: 2, ..old.into() };
        let converted = native::ConfChangeV2::try_from(change.clone()).unwrap();
        assert_eq!(converted.changes[0].change_type, native::ConfChangeType::AddLearnerNode);
        assert_eq!(wire::ConfChangeV2::from(converted), change);
    }

    #[test]
    fn an_unknown_enum_value_is_an_error() {
        let mut message = message();
        message.entries[0].entry_type = 3;
        assert_eq!(native::Message::try_from(message), Err(UnknownEnum { name: "entry type", value: 3 }));
    }
}
