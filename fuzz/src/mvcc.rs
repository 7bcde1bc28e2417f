//! The input is tried as each small format: a write record, a lock record, a key and a ReadIndex context.

use tideline_codec::key;
use tideline_codec::mvcc::{LockRecord, Write};
use tideline_codec::read_index::{Reply, Request};

use crate::Recording;

/// Whatever parses must come back the same from its own encoding.
pub fn check(input: &[u8]) -> bool {
    key::raw_bound(input);
    let encoded = key::split_ts(input).map_or(input, |(encoded, _)| encoded);
    let accepted = [
        Write::parse(input).map(|write| assert_eq!(Write::parse(&write.encode()), Ok(write))),
        LockRecord::parse(input).map(|lock| assert_eq!(LockRecord::parse(&lock.encode()), Ok(lock))),
        Request::parse(input).map(|request| assert_eq!(Request::parse(&request.encode()), Ok(request))),
        Reply::parse(input).map(|reply| assert_eq!(Reply::parse(&reply.encode()), Ok(reply))),
        key::decode(encoded).map(|raw| {
            assert_eq!(key::encode(&raw), encoded);
            key::parse_record(&raw).inspect(|(table, handle)| assert_eq!(key::record(*table, handle), raw));
        }),
    ];
    accepted.iter().any(Result::is_ok)
}

pub(crate) fn seeds(recording: &Recording) -> Vec<Vec<u8>> {
    let replies = recording.messages.iter().flat_map(|envelope| &envelope.message);
    let replies =
        replies.filter(|reply| reply.msg_type() == tideline_proto::eraftpb::MessageType::MsgReadIndexResp);
    let contexts = replies.flat_map(|reply| &reply.entries).map(|entry| entry.data.to_vec());
    recording.puts().flat_map(|put| [put.key.into(), put.value.into()]).chain(contexts).collect()
}
