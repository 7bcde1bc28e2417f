//! The real region logic on disks in memory, for the targets that need more than a parser.

use std::sync::Arc;

use prost::Message;
use tideline_learner::Layouts;
use tideline_learner::machine::Settings;
use tideline_proto::raft_serverpb::{RaftMessage, RaftSnapshotData, SnapshotChunk};
use tideline_safets::Timestamp;

use crate::disks::Hardware;
use crate::harness::{self, Learner};

const RECORDED_TABLE: i64 = 100;

/// An empty learner of the recordings' table, on the store that `first` is for.
pub(crate) fn start(first: &RaftMessage) -> Learner {
    let layouts = Arc::<Layouts>::default();
    layouts.learn(&harness::table(RECORDED_TABLE));
    layouts.confirm(Timestamp::MAX);
    let store_id = first.to_peer.unwrap_or_default().store_id;
    let settings = Settings { store_id, nonce: 1, delta_bytes: 1 << 20, columnar: Default::default() };
    Learner::open(settings, Hardware::default().mount(&Arc::default()), layouts, tempfile::tempdir().unwrap())
}

/// Sends a snapshot with one file each for the default, lock and write CFs. Where the header lists such a
/// file without a size, it gets the file's size and checksum, which no fuzzer would guess.
pub(crate) fn send_snapshot(learner: &mut Learner, mut first: RaftMessage, files: [Vec<u8>; 3]) -> bool {
    edit_header(&mut first, |header| {
        let listed = header.meta.iter_mut().flat_map(|meta| &mut meta.cf_files);
        for (listed, file) in listed.zip(&files).filter(|(listed, _)| listed.size == 0) {
            (listed.size, listed.checksum) = (file.len() as u64, crc32fast::hash(file));
        }
    });
    let rest = SnapshotChunk { message: None, data: files.concat().into() };
    learner.receive_snapshot(&[SnapshotChunk { message: Some(first), ..Default::default() }, rest]).is_ok()
}

/// The message, with any snapshot's header left for [`send_snapshot`] to fill in.
pub(crate) fn without_sizes(envelope: &RaftMessage) -> RaftMessage {
    let mut envelope = envelope.clone();
    edit_header(&mut envelope, |header| {
        let files = &mut header.meta.get_or_insert_default().cf_files;
        files.dedup_by(|left, right| left.cf == right.cf);
        files.iter_mut().for_each(|file| (file.size, file.checksum) = (0, 0));
    });
    envelope
}

fn edit_header(envelope: &mut RaftMessage, edit: impl FnOnce(&mut RaftSnapshotData)) {
    if let Some(snapshot) = envelope.message.as_mut().and_then(|message| message.snapshot.as_mut())
        && let Ok(mut header) = RaftSnapshotData::decode(snapshot.data.clone())
    {
        edit(&mut header);
        snapshot.data = header.encode_to_vec().into();
    }
}
