//! A region's snapshot, from the first chunk of its stream to data that the machine can install.
//!
//! The [`Offer`] in the first chunk lists the files. A [`Spool`] cuts the stream back into them, on disk,
//! and checks them. [`Spool::stage`] then turns them into Parquet. None of this needs the snapshot to fit
//! in memory, and none of it runs on the machine's thread.

mod spool;
mod stage;

use prost::Message;
pub use spool::Spool;
pub use stage::{StagedSnapshot, Stores};
use tideline_proto::eraftpb::MessageType;
use tideline_proto::metapb::Region;
use tideline_proto::raft_serverpb::{RaftMessage, RaftSnapshotData, SnapshotCfFile};
use tideline_safets::{LogIndex, RegionId};

use crate::Rejected;

/// The version that TiKV's `raft-kv` engine sends.
const FORMAT: u64 = 2;
/// Regions split at 96 or 256 MiB by default, and at 10 GiB with the largest advised setting.
const MAX_BYTES: u64 = 64 << 30;
/// A file holds 100 MiB before compression.
const MAX_FILES: usize = 256;

/// What a snapshot says of itself.
#[derive(Clone, Debug)]
pub struct Offer {
    pub(crate) envelope: RaftMessage,
    pub(crate) region: Region,
    /// The size of its files.
    pub(crate) bytes: u64,
    index: LogIndex,
    term: u64,
    files: Vec<SnapshotCfFile>,
}

impl Offer {
    /// Reads the message in a stream's first chunk.
    pub fn new(envelope: RaftMessage) -> Result<Self, Rejected> {
        let id = RegionId(envelope.region_id);
        let refuse = |cause: &str| Rejected::new(id, cause);
        let message =
            envelope.message.as_ref().filter(|message| message.msg_type() == MessageType::MsgSnapshot);
        let snapshot = message.and_then(|message| message.snapshot.as_ref());
        let (snapshot, metadata) = snapshot
            .and_then(|snapshot| Some((snapshot, snapshot.metadata.as_ref()?)))
            .ok_or_else(|| refuse("a snapshot stream does not start with a snapshot"))?;
        let data = RaftSnapshotData::decode(snapshot.data.clone());
        let data = data.map_err(|error| refuse(&format!("malformed snapshot header: {error}")))?;
        if data.version != FORMAT {
            return Err(refuse(&format!(
                "snapshot format {} is not supported, only TiKV's raft-kv engine",
                data.version
            )));
        }
        let is_ours = |region: &Region| {
            region.peers.iter().any(|peer| Some(peer.id) == envelope.to_peer.map(|to| to.id))
        };
        let region = data.region.filter(|region| region.id == id.0 && is_ours(region));
        let region = region.ok_or_else(|| refuse("a snapshot is for another region or peer"))?;
        let meta =
            data.meta.filter(|meta| !meta.for_witness).ok_or_else(|| refuse("a snapshot has no data"))?;

        let bytes = meta.cf_files.iter().fold(0_u64, |sum, file| sum.saturating_add(file.size));
        if bytes > MAX_BYTES || meta.cf_files.len() > MAX_FILES {
            return Err(refuse(&format!("a snapshot has over {} GiB or {MAX_FILES} files", MAX_BYTES >> 30)));
        }
        let mut families: Vec<&str> = meta.cf_files.iter().map(|file| file.cf.as_str()).collect();
        families.dedup();
        if families != ["default", "lock", "write"] {
            return Err(refuse(&format!("a snapshot has the column families {families:?}")));
        }
        let (index, term) = (LogIndex(metadata.index), metadata.term);
        Ok(Self { envelope, region, bytes, index, term, files: meta.cf_files })
    }

    /// The region that it is a snapshot of.
    pub fn region_id(&self) -> RegionId {
        RegionId(self.region.id)
    }
}
