//! The parts of a recording that seeds are made of.

use std::path::Path;
use std::{fs, io};

use bytes::Bytes;
use prost::Message;
use serde_json::Value;
use tideline_proto::raft_cmdpb::{PutRequest, RaftCmdRequest};
use tideline_proto::raft_serverpb::{RaftMessage, RaftSnapshotData, SnapshotChunk};
use tideline_proto::tikvpb::BatchRaftMessage;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/recordings");

/// What a real TiKV sent to a learner in one scenario.
#[derive(Default)]
pub struct Recording {
    /// In order, with the first message of each snapshot among them.
    pub(crate) messages: Vec<RaftMessage>,
    /// Each one's first message, and the bytes of its files.
    snapshots: Vec<(RaftMessage, Vec<u8>)>,
}

/// A file of a snapshot, after the name of its column family.
pub(crate) type SnapshotFile<'a> = (String, &'a [u8]);

impl Recording {
    /// The scenarios in `tests/recordings`.
    pub fn names() -> io::Result<Vec<String>> {
        fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// Reads one of them. Panics if it is not a recording.
    pub fn named(name: &str) -> Self {
        let read = |file| fs::read(Path::new(FOLDER).join(name).join(file)).expect("a recording's file");
        let (index, bytes) = (read("index.jsonl"), Bytes::from(read("messages.bin")));
        let mut recording = Self::default();
        let records = serde_json::Deserializer::from_slice(&index).into_iter::<Value>().map(Result::unwrap);
        for record in records.filter(|record| record["dir"] == "in") {
            let number = |field| record[field].as_u64().unwrap() as usize;
            let message = &bytes[number("offset")..][..number("length")];
            if record["type"] == "tikvpb.BatchRaftMessage" {
                recording.messages.extend(BatchRaftMessage::decode(message).unwrap().msgs);
            } else if record["type"] == "raft_serverpb.SnapshotChunk" {
                let chunk = SnapshotChunk::decode(message).unwrap();
                recording.messages.extend(chunk.message.clone());
                recording.snapshots.extend(chunk.message.map(|first| (first, Vec::new())));
                recording.snapshots.last_mut().unwrap().1.extend(chunk.data);
            }
        }
        recording
    }

    /// Each snapshot that came whole, with the files that are not empty.
    pub(crate) fn snapshots(&self) -> impl Iterator<Item = (&RaftMessage, Vec<SnapshotFile<'_>>)> {
        self.snapshots.iter().filter_map(|(first, bytes)| {
            let header = RaftSnapshotData::decode(first.message.clone()?.snapshot?.data).ok()?;
            let (listed, mut rest) = (header.meta?.cf_files.into_iter(), &bytes[..]);
            let files = listed.filter(|file| file.size > 0);
            let files = files.map(|file| Some((file.cf, rest.split_off(..file.size as usize)?)));
            Some((first, files.collect::<Option<_>>()?))
        })
    }

    /// What the log's entries write.
    pub(crate) fn puts(&self) -> impl Iterator<Item = PutRequest> {
        let entries =
            self.messages.iter().flat_map(|envelope| &envelope.message).flat_map(|sent| &sent.entries);
        let commands = entries.filter_map(|entry| RaftCmdRequest::decode(entry.data.clone()).ok());
        commands.flat_map(|command| command.requests).filter_map(|request| request.put)
    }
}
