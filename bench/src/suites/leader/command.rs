//! A `RaftCmdRequest`, written straight into its bytes. The generated types would allocate for every field.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, int32};
use tideline_proto::metapb::Region;
use tideline_proto::raft_cmdpb::{CmdType, RaftCmdRequest, RaftRequestHeader};

/// The numbers of `RaftCmdRequest.requests`, and of `Request`'s fields.
const REQUESTS: u32 = 2;
const CMD_TYPE: u32 = 1;
const PUT: u32 = 4;
const DELETE: u32 = 5;
/// Enough for a row that fits in its lock.
const ROW_BYTES: usize = 384;

pub struct Command(Vec<u8>);

impl Command {
    pub(super) fn new(region: &Region, rows: usize) -> Self {
        let header = RaftRequestHeader {
            region_id: region.id,
            region_epoch: region.region_epoch,
            ..RaftRequestHeader::default()
        };
        let mut bytes = RaftCmdRequest { header: Some(header), ..RaftCmdRequest::default() }.encode_to_vec();
        bytes.reserve(rows * ROW_BYTES);
        Self(bytes)
    }

    pub fn put(&mut self, cf: &str, key: &[u8], value: &[u8]) {
        self.request(CmdType::Put, PUT, &[cf.as_bytes(), key, value]);
    }

    pub fn delete(&mut self, cf: &str, key: &[u8]) {
        self.request(CmdType::Delete, DELETE, &[cf.as_bytes(), key]);
    }

    /// `fields` are numbered from 1.
    fn request(&mut self, kind: CmdType, number: u32, fields: &[&[u8]]) {
        let framed = |len: usize| 1 + encoded_len_varint(len as u64) + len;
        let len = fields.iter().map(|field| framed(field.len())).sum();
        self.open(REQUESTS, int32::encoded_len(CMD_TYPE, &kind.into()) + framed(len));
        int32::encode(CMD_TYPE, &kind.into(), &mut self.0);
        self.open(number, len);
        for (number, field) in (1..).zip(fields) {
            self.open(number, field.len());
            self.0.extend_from_slice(field);
        }
    }

    fn open(&mut self, number: u32, len: usize) {
        encode_key(number, WireType::LengthDelimited, &mut self.0);
        encode_varint(len as u64, &mut self.0);
    }

    pub(super) fn finish(self) -> Bytes {
        self.0.into()
    }
}
