//! Raft snapshots on the wire, in TiKV's format.
//!
//! The first chunk is the `MsgSnapshot`, which lists one file for each column family. The files
//! follow end to end, cut into chunks with no regard for where one ends.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use raft::SnapshotStatus;
use tideline_codec::snapshot::{LockReader, LockWriter};
use tideline_codec::sst;
use tideline_proto::metapb::Region;
use tideline_proto::raft_serverpb::{
    RaftMessage, RaftSnapshotData, SnapshotCfFile, SnapshotChunk, SnapshotMeta,
};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tonic::{Status, Streaming};

use super::Store;
use crate::engine::{Cf, Data, Map, MapBuilder};

const FORMAT_VERSION: u64 = 2;
const CHUNK_BYTES: usize = 1 << 20;
const BUILDING_MAX: usize = 2;
/// Each holds its files in memory.
const SENDING_MAX: usize = 16;
const SEND_TIMEOUT: Duration = Duration::from_secs(600);
const RECEIVED_BYTES_MAX: usize = 1 << 30;

/// A snapshot waits its turn for each of these.
pub struct SnapshotSlots {
    building: Semaphore,
    sending: Semaphore,
}

impl Default for SnapshotSlots {
    fn default() -> Self {
        Self { building: Semaphore::new(BUILDING_MAX), sending: Semaphore::new(SENDING_MAX) }
    }
}

impl Store {
    pub(super) async fn send_snapshot(self: Arc<Self>, envelope: RaftMessage, region: Region, data: Data) {
        let (region_id, to) = (region.id, envelope.to_peer.unwrap_or_default());
        let _slot = self.snapshot_slots.sending.acquire().await;
        let sent = tokio::time::timeout(SEND_TIMEOUT, self.build_and_send(envelope, region, data)).await;
        let status = match sent
            .unwrap_or_else(|_| Err(Status::deadline_exceeded("the snapshot took too long")))
        {
            Ok(()) => SnapshotStatus::Finish,
            Err(status) => {
                tracing::info!(region = region_id, store = to.store_id, %status, "a snapshot was not delivered");
                SnapshotStatus::Failure
            }
        };
        self.lock().node().report_snapshot(region_id, to.id, status);
    }

    async fn build_and_send(
        &self,
        mut envelope: RaftMessage,
        region: Region,
        data: Data,
    ) -> Result<(), Status> {
        let slot = self.snapshot_slots.building.acquire().await;
        let (cf_files, files) =
            spawn_blocking(move || write_files(&data)).await.map_err(io::Error::from)??;
        drop(slot);
        let meta = Some(SnapshotMeta { cf_files, ..SnapshotMeta::default() });
        let listing = RaftSnapshotData {
            region: Some(region),
            file_size: files.len() as u64,
            version: FORMAT_VERSION,
            meta,
        };
        envelope.message.get_or_insert_default().snapshot.get_or_insert_default().data =
            listing.encode_to_vec().into();

        let mut client = self.connect(envelope.to_peer.unwrap_or_default().store_id).await?;
        let mut chunks = vec![SnapshotChunk { message: Some(envelope), data: Bytes::new() }];
        chunks.extend(
            files
                .chunks(CHUNK_BYTES)
                .map(|data| SnapshotChunk { message: None, data: files.slice_ref(data) }),
        );
        client.snapshot(self.request(futures::stream::iter(chunks))).await.map(drop)
    }

    pub(super) async fn receive_snapshot(
        self: &Arc<Self>,
        mut chunks: Streaming<SnapshotChunk>,
    ) -> Result<(), Status> {
        let envelope = chunks.message().await?.and_then(|first| first.message).unwrap_or_default();
        self.check_addressee(&envelope)?;
        let snapshot = envelope.message.as_ref().and_then(|message| message.snapshot.as_ref());
        let listing = snapshot.and_then(|snapshot| RaftSnapshotData::decode(snapshot.data.clone()).ok());
        let Some(RaftSnapshotData {
            region: Some(region), meta: Some(meta), version: FORMAT_VERSION, ..
        }) = listing
        else {
            return Err(Status::invalid_argument("the first chunk must list a snapshot of version 2"));
        };
        let mut files = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            if files.len() + chunk.data.len() > RECEIVED_BYTES_MAX {
                return Err(Status::resource_exhausted(format!(
                    "a snapshot may have {RECEIVED_BYTES_MAX} bytes"
                )));
            }
            files.extend_from_slice(&chunk.data);
        }
        let data =
            spawn_blocking(move || read_files(&meta.cf_files, &files)).await.map_err(io::Error::from)??;
        self.lock().node().receive_snapshot(envelope, region, data);
        Ok(())
    }
}

fn write_files(data: &Data) -> io::Result<(Vec<SnapshotCfFile>, Bytes)> {
    let (mut listed, mut files) = (Vec::new(), Vec::new());
    for cf in Cf::ALL {
        let start = files.len();
        if !data[cf].is_empty() {
            write_file(cf, &data[cf], &mut files)?;
        }
        let file = &files[start..];
        listed.push(SnapshotCfFile {
            cf: cf.name().into(),
            size: file.len() as u64,
            checksum: crc32fast::hash(file),
        });
    }
    Ok((listed, files.into()))
}

fn write_file(cf: Cf, map: &Map, output: &mut Vec<u8>) -> io::Result<()> {
    if cf == Cf::Lock {
        let mut writer = LockWriter::new(output);
        map.iter().try_for_each(|(key, value)| writer.add(key, value))?;
        writer.finish().map(drop)
    } else {
        let mut writer = sst::Writer::new(output)?;
        map.iter().try_for_each(|(key, value)| writer.add(key, value))?;
        writer.finish().map(drop)
    }
}

fn read_files(listed: &[SnapshotCfFile], mut files: &[u8]) -> io::Result<Data> {
    let mut data = Data::default();
    for SnapshotCfFile { cf, size, checksum } in listed.iter().filter(|file| file.size > 0) {
        let file = files.split_off(..*size as usize).filter(|file| crc32fast::hash(file) == *checksum);
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, format!("the {cf:?} file is damaged"));
        let (cf, file) = Cf::named(cf).zip(file).ok_or_else(damaged)?;
        let mut map = MapBuilder::default();
        if cf == Cf::Lock {
            let mut reader = LockReader::new(file);
            while let Some((key, value)) = reader.next_entry()? {
                map.push(key, value);
            }
        } else {
            let mut reader = sst::Reader::open(Cursor::new(file))?;
            while let Some((key, value)) = reader.next_entry()? {
                map.push(key, value);
            }
        }
        data[cf].absorb(&map.finish());
    }
    Ok(data)
}
