//! Keys, in their three layers.
//!
//! ```text
//! raw        t <table id> _r <handle>       what TiDB and transactional clients use
//! encoded    groups of 8 bytes + a marker   region bounds and the lock CF; sorts as the raw key does
//! versioned  encoded + !timestamp           the write and default CFs; the newest version sorts first
//! ```
//!
//! A *handle* is always the raw bytes after `_r`, ordered by `memcmp`. Functions named `_into` append to
//! their buffer, so clear it between keys.

pub mod meta;

use std::ops::Range;

use crate::Result;
use crate::error::ensure;
use crate::wire::{Put, Take, int_from_sortable, int_to_sortable};

/// The byte that TiKV puts before every key in its storage engine, and so in snapshot files.
pub const DATA_PREFIX: u8 = b'z';

const GROUP_BYTES: usize = 8;
/// The marker of a group without padding. Each byte of padding lowers it by one.
const FULL_GROUP: u8 = 0xff;
const RECORD_SEPARATOR: &[u8] = b"_r";

/// The memcomparable encoding of a raw key.
pub fn encode(raw: &[u8]) -> Vec<u8> {
    let mut encoded =
        Vec::with_capacity((raw.len() / GROUP_BYTES + 1) * (GROUP_BYTES + 1) + size_of::<u64>());
    encode_into(raw, &mut encoded);
    encoded
}

/// Appends the memcomparable encoding of a raw key.
pub fn encode_into(raw: &[u8], out: &mut Vec<u8>) {
    let (groups, rest) = raw.as_chunks::<GROUP_BYTES>();
    for group in groups {
        out.extend_from_slice(group);
        out.push(FULL_GROUP);
    }
    let padding = GROUP_BYTES - rest.len();
    out.extend_from_slice(rest);
    out.resize(out.len() + padding, 0);
    out.push(FULL_GROUP - padding as u8);
}

/// The raw key of an encoded key that has no timestamp.
pub fn decode(encoded: &[u8]) -> Result<Vec<u8>> {
    let mut raw = Vec::with_capacity(encoded.len());
    decode_into(encoded, &mut raw)?;
    Ok(raw)
}

/// Appends the raw key of an encoded key that has no timestamp.
pub fn decode_into(mut encoded: &[u8], out: &mut Vec<u8>) -> Result<()> {
    take_encoded(&mut encoded, out).map_err(|error| error.within("encoded key"))?;
    ensure!(encoded.is_empty(), "encoded key: {} bytes follow its end", encoded.len());
    Ok(())
}

/// Decodes one memcomparable string from the front of `input`.
pub(crate) fn take_encoded(input: &mut &[u8], out: &mut Vec<u8>) -> Result<()> {
    loop {
        let [group @ .., marker] = input.array::<{ GROUP_BYTES + 1 }>()?;
        if marker == FULL_GROUP {
            out.extend_from_slice(&group);
            continue;
        }
        let padding = usize::from(FULL_GROUP - marker);
        ensure!(padding <= GROUP_BYTES, "{marker:#04x} is not a group marker");
        let (data, padding) = group.split_at(GROUP_BYTES - padding);
        ensure!(padding.iter().all(|&byte| byte == 0), "the padding is not zero");
        out.extend_from_slice(data);
        return Ok(());
    }
}

/// The least raw key whose encoding is at or above `bound`, which may be any bytes.
///
/// A region holds exactly the raw keys from the `raw_bound` of its start up to that of its end. An empty
/// end means "unbounded", which is the caller's to check.
pub fn raw_bound(mut bound: &[u8]) -> Vec<u8> {
    let mut raw = Vec::with_capacity(bound.len());
    while bound.get(GROUP_BYTES) == Some(&FULL_GROUP) {
        raw.extend_from_slice(&bound[..GROUP_BYTES]);
        bound = &bound[GROUP_BYTES + 1..];
    }
    // The keys that pad to this last group differ only in trailing zeros, and each zero raises the marker.
    let group = &bound[..bound.len().min(GROUP_BYTES)];
    let mut tail = group[..group.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].to_vec();
    while encode(&tail).as_slice() < bound {
        tail.push(0);
    }
    raw.extend(tail);
    raw
}

/// Appends a timestamp to an encoded key.
pub fn append_ts(encoded: &mut Vec<u8>, ts: u64) {
    encoded.put_u64_be(!ts);
}

/// Splits a key of the write or default CF into its encoded key and its timestamp.
pub fn split_ts(mut versioned: &[u8]) -> Result<(&[u8], u64)> {
    let len = versioned.len();
    ensure!(len > size_of::<u64>(), "a key of {len} bytes is too short to end in a timestamp");
    Ok((versioned.bytes(len - size_of::<u64>())?, !versioned.u64_be()?))
}

/// The raw prefix of all of a physical table's keys, its indexes' included.
pub fn table_prefix(table_id: i64) -> Vec<u8> {
    let mut raw = Vec::new();
    table_prefix_into(table_id, &mut raw);
    raw
}

fn table_prefix_into(table_id: i64, out: &mut Vec<u8>) {
    out.push(b't');
    out.put_u64_be(int_to_sortable(table_id));
}

/// The raw key of a row.
pub fn record(table_id: i64, handle: &[u8]) -> Vec<u8> {
    let mut raw = Vec::with_capacity(1 + size_of::<i64>() + RECORD_SEPARATOR.len() + handle.len());
    record_into(table_id, handle, &mut raw);
    raw
}

/// Appends the raw key of a row.
pub fn record_into(table_id: i64, handle: &[u8], out: &mut Vec<u8>) {
    table_prefix_into(table_id, out);
    out.extend_from_slice(RECORD_SEPARATOR);
    out.extend_from_slice(handle);
}

/// The physical table id and the handle of a raw key, or `None` if it is not a row's.
pub fn parse_record(raw: &[u8]) -> Option<(i64, &[u8])> {
    let (table_id, rest) = raw.strip_prefix(b"t")?.split_first_chunk()?;
    Some((int_from_sortable(u64::from_be_bytes(*table_id)), rest.strip_prefix(RECORD_SEPARATOR)?))
}

/// The raw keys of all of a physical table's rows.
pub fn record_range(table_id: i64) -> Range<Vec<u8>> {
    prefix_range(record(table_id, &[]))
}

/// The keys that start with `prefix`, whose last byte is below 0xff.
fn prefix_range(prefix: Vec<u8>) -> Range<Vec<u8>> {
    let mut end = prefix.clone();
    *end.last_mut().expect("a prefix is never empty") += 1;
    prefix..end
}

/// The handle of an integer primary key or a hidden row id. An unsigned key is cast to `i64` first.
pub fn int_handle(value: i64) -> [u8; 8] {
    int_to_sortable(value).to_be_bytes()
}

/// The value of an integer handle.
pub fn parse_int_handle(mut handle: &[u8]) -> Result<i64> {
    ensure!(handle.len() == size_of::<i64>(), "an integer handle has 8 bytes, not {}", handle.len());
    handle.u64_be().map(int_from_sortable)
}
