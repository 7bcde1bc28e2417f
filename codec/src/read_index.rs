//! The context that rides in a `MsgReadIndex` and its reply.
//!
//! It is a 16-byte id, then tagged fields. The reply keeps only the id, so match on that alone. TiKV
//! crashes on a shorter context, which these types cannot produce.

use prost::Message;
use tideline_proto::kvrpcpb::LockInfo;
use tideline_proto::raft_cmdpb::ReadIndexRequest;

use crate::Result;
use crate::error::{ensure, error};
use crate::wire::{Put, Take};

/// What pairs a reply with its request. It must be unique among a leader's pending requests.
pub type Id = [u8; 16];

const REQUEST: u8 = b'r';
const LOCKED: u8 = b'l';
const NO_MEMORY_LOCK: u8 = b'm';
const TIMESTAMP_BYTES: u64 = 8;

/// What a learner asks its leader.
#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    /// Comes back in the reply.
    pub id: Id,
    /// The timestamp that later commits must exceed, and the **encoded** ranges to check for locks.
    pub read: Option<ReadIndexRequest>,
}

impl Request {
    /// The context's bytes.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.id.to_vec();
        put_message(&mut out, REQUEST, self.read.as_ref());
        out
    }

    /// Parses a context, ignoring fields that it does not know.
    pub fn parse(mut input: &[u8]) -> Result<Self> {
        Ok(Self { id: take_id(&mut input)?, read: take_message(&mut input, REQUEST)? })
    }
}

/// What the leader answers, beside its commit index.
#[derive(Debug, Clone, PartialEq)]
pub struct Reply {
    /// The request's.
    pub id: Id,
    /// A lock in the leader's memory that blocks the read. Stored locks are not reported.
    pub locked: Option<LockInfo>,
    /// The request's timestamp, if the whole region had no lock in memory. Only recent TiKVs say so.
    pub no_memory_lock_ts: Option<u64>,
}

impl Reply {
    /// The context's bytes.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.id.to_vec();
        put_message(&mut out, LOCKED, self.locked.as_ref());
        if let Some(ts) = self.no_memory_lock_ts {
            out.push(NO_MEMORY_LOCK);
            out.put_u64_be(TIMESTAMP_BYTES);
            out.extend(ts.to_le_bytes());
        }
        out
    }

    /// Parses a context, ignoring fields that it does not know.
    ///
    /// A context that still holds the request is an error: the leader has then checked nothing.
    pub fn parse(mut input: &[u8]) -> Result<Self> {
        let id = take_id(&mut input)?;
        ensure!(input.first() != Some(&REQUEST), "a read index reply holds its request, unanswered");
        let mut reply = Self { id, locked: take_message(&mut input, LOCKED)?, no_memory_lock_ts: None };
        if let Some(mut field) = input.strip_prefix(&[NO_MEMORY_LOCK]) {
            ensure!(field.u64_be()? == TIMESTAMP_BYTES, "a read index reply has a timestamp of another size");
            reply.no_memory_lock_ts = Some(u64::from_le_bytes(field.array()?));
        }
        Ok(reply)
    }
}

fn take_id(input: &mut &[u8]) -> Result<Id> {
    input.array().map_err(|error| error.within("read index id"))
}

fn take_message<M: Message + Default>(input: &mut &[u8], tag: u8) -> Result<Option<M>> {
    let Some(rest) = input.strip_prefix(&[tag]) else { return Ok(None) };
    *input = rest;
    M::decode(input.sized_bytes()?).map(Some).map_err(|cause| error!("read index context: {cause}"))
}

fn put_message(out: &mut Vec<u8>, tag: u8, message: Option<&impl Message>) {
    if let Some(message) = message {
        out.push(tag);
        out.extend(message.encode_length_delimited_to_vec());
    }
}
