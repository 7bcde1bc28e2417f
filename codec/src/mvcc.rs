//! Percolator's records: the [`Lock`] that a transaction holds on a key, and the [`Write`] that ends it.
//!
//! Each has a fixed head and then optional fields, each after a tag byte. TiKV adds new fields only at the
//! end, so parsing stops without an error at a tag that it does not know.

use crate::Result;
use crate::error::{bail, ensure};
use crate::wire::{Put, Take};

/// The longest value that rides inside a record. Longer ones go to the default CF at `start_ts`.
pub const SHORT_VALUE_MAX_BYTES: usize = 255;

/// The short value of a rollback record that later rollbacks must not delete.
pub const PROTECTED_ROLLBACK: &[u8] = b"p";

/// How a transaction ended on a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum WriteKind {
    /// It committed a value.
    Put = b'P',
    /// It committed a deletion.
    Delete = b'D',
    /// It committed without changing the value.
    Lock = b'L',
    /// It rolled back.
    Rollback = b'R',
}

/// A shortcut past records that changed nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LastChange {
    /// When the value last changed.
    pub commit_ts: u64,
    /// About how many records back that is.
    pub distance: u64,
}

/// A value of the write CF.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Write<'a> {
    /// How the transaction ended.
    pub kind: WriteKind,
    /// The transaction.
    pub start_ts: u64,
    /// The value, if it has at most [`SHORT_VALUE_MAX_BYTES`].
    pub short_value: Option<&'a [u8]>,
    /// The transaction that started at this record's commit_ts was rolled back.
    pub overlapped_rollback: bool,
    /// Set when a rollback rewrote this record: the commit_ts of the next version, or 0 if there was none.
    pub gc_fence: Option<u64>,
    /// Where the value last changed.
    pub last_change: Option<LastChange>,
    /// Which tool wrote it; 0 for an ordinary client.
    pub txn_source: u64,
}

impl<'a> Write<'a> {
    /// A record with no optional field but the value.
    pub fn new(kind: WriteKind, start_ts: u64, short_value: Option<&'a [u8]>) -> Self {
        Self {
            kind,
            start_ts,
            short_value,
            overlapped_rollback: false,
            gc_fence: None,
            last_change: None,
            txn_source: 0,
        }
    }

    /// Parses a record without allocating.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::parse_fields(bytes).map_err(|error| error.within("write record"))
    }

    #[inline]
    fn parse_fields(mut input: &'a [u8]) -> Result<Self> {
        let kind = match input.byte()? {
            b'P' => WriteKind::Put,
            b'D' => WriteKind::Delete,
            b'L' => WriteKind::Lock,
            b'R' => WriteKind::Rollback,
            other => bail!("unknown type {other:#04x}"),
        };
        let mut write = Self::new(kind, input.uvarint()?, None);
        while let Some(tag) = input.split_off_first() {
            match tag {
                b'v' => write.short_value = Some(take_short_value(&mut input)?),
                b'R' => write.overlapped_rollback = true,
                b'F' => write.gc_fence = Some(input.u64_be()?),
                b'l' => write.last_change = Some(take_last_change(&mut input)?),
                b'S' => write.txn_source = input.uvarint()?,
                _ => break,
            }
        }
        Ok(write)
    }

    /// The record's bytes. Panics if the short value is too long to be one.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(16 + self.short_value.map_or(0, <[u8]>::len));
        self.encode_into(&mut out);
        out
    }

    /// Appends what [`Self::encode`] returns.
    pub fn encode_into(&self, out: &mut Vec<u8>) {
        out.push(self.kind as u8);
        out.put_uvarint(self.start_ts);
        put_short_value(out, self.short_value);
        if self.overlapped_rollback {
            out.push(b'R');
        }
        if let Some(fence) = self.gc_fence {
            out.push(b'F');
            out.put_u64_be(fence);
        }
        put_last_change(out, self.last_change);
        put_txn_source(out, b'S', self.txn_source);
    }
}

/// What a transaction means to do to a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum LockKind {
    /// Write a value.
    Put = b'P',
    /// Delete the value.
    Delete = b'D',
    /// Commit without changing the value.
    Lock = b'L',
    /// It has not said yet: the key is reserved ahead of the prewrite.
    Pessimistic = b'S',
}

/// One transaction's lock on a key. A number is 0 where the record leaves it out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lock<'a> {
    /// What the transaction means to do.
    pub kind: LockKind,
    /// The raw key whose record decides the transaction.
    pub primary: &'a [u8],
    /// The transaction.
    pub start_ts: u64,
    /// How long after `start_ts` others may roll it back.
    pub ttl_ms: u64,
    /// The value, if it has at most [`SHORT_VALUE_MAX_BYTES`].
    pub short_value: Option<&'a [u8]>,
    /// When a pessimistic transaction read the key.
    pub for_update_ts: u64,
    /// About how many keys the transaction has in this region.
    pub txn_size: u64,
    /// The transaction commits at or after this.
    pub min_commit_ts: u64,
    /// Present for async commit. The primary's lock lists the other raw keys; theirs are empty.
    pub async_secondaries: Option<Vec<&'a [u8]>>,
    /// Transactions rolled back on this key while it was locked.
    pub rollback_ts: Vec<u64>,
    /// Where the value last changed.
    pub last_change: Option<LastChange>,
    /// Which tool wrote it; 0 for an ordinary client.
    pub txn_source: u64,
    /// The lock was granted despite a newer version.
    pub locked_with_conflict: bool,
    /// Which flush of a pipelined transaction wrote it.
    pub generation: u64,
}

impl<'a> Lock<'a> {
    /// A lock with no optional field.
    pub fn new(kind: LockKind, primary: &'a [u8], start_ts: u64, ttl_ms: u64) -> Self {
        Self {
            kind,
            primary,
            start_ts,
            ttl_ms,
            short_value: None,
            for_update_ts: 0,
            txn_size: 0,
            min_commit_ts: 0,
            async_secondaries: None,
            rollback_ts: Vec::new(),
            last_change: None,
            txn_source: 0,
            locked_with_conflict: false,
            generation: 0,
        }
    }

    /// Parses a lock that is known not to be shared. For a real TiKV's, use [`LockRecord::parse`].
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::parse_fields(bytes).map_err(|error| error.within("lock record"))
    }

    fn parse_fields(mut input: &'a [u8]) -> Result<Self> {
        let kind = match input.byte()? {
            b'P' => LockKind::Put,
            b'D' => LockKind::Delete,
            b'L' => LockKind::Lock,
            b'S' => LockKind::Pessimistic,
            other => bail!("unknown type {other:#04x}"),
        };
        let (primary, start_ts) = (input.compact_bytes()?, input.uvarint()?);
        let ttl_ms = if input.is_empty() { 0 } else { input.uvarint()? };
        let mut lock = Self::new(kind, primary, start_ts, ttl_ms);
        while let Some(tag) = input.split_off_first() {
            match tag {
                b'v' => lock.short_value = Some(take_short_value(&mut input)?),
                b'f' => lock.for_update_ts = input.u64_be()?,
                b't' => lock.txn_size = input.u64_be()?,
                b'c' => lock.min_commit_ts = input.u64_be()?,
                b'a' => lock.async_secondaries = Some(take_list(&mut input, Take::compact_bytes)?),
                b'r' => lock.rollback_ts = take_list(&mut input, Take::u64_be)?,
                b'l' => lock.last_change = Some(take_last_change(&mut input)?),
                b's' => lock.txn_source = input.uvarint()?,
                b'F' => lock.locked_with_conflict = true,
                b'g' => lock.generation = input.u64_be()?,
                _ => break,
            }
        }
        Ok(lock)
    }

    /// The record's bytes. Panics if the short value is too long to be one.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(48 + self.primary.len() + self.short_value.map_or(0, <[u8]>::len));
        out.push(self.kind as u8);
        out.put_compact_bytes(self.primary);
        out.put_uvarint(self.start_ts);
        out.put_uvarint(self.ttl_ms);
        put_short_value(&mut out, self.short_value);
        put_unless_zero(&mut out, b'f', self.for_update_ts);
        put_unless_zero(&mut out, b't', self.txn_size);
        put_unless_zero(&mut out, b'c', self.min_commit_ts);
        if let Some(secondaries) = &self.async_secondaries {
            put_list(&mut out, b'a', secondaries, |out, key| out.put_compact_bytes(key));
        }
        if !self.rollback_ts.is_empty() {
            put_list(&mut out, b'r', &self.rollback_ts, |out, &ts| out.put_u64_be(ts));
        }
        put_last_change(&mut out, self.last_change);
        put_txn_source(&mut out, b's', self.txn_source);
        if self.locked_with_conflict {
            out.push(b'F');
        }
        put_unless_zero(&mut out, b'g', self.generation);
        out
    }

    /// Whether the transaction could still commit a change that a read at `read_ts` must see.
    pub fn blocks(&self, read_ts: u64) -> bool {
        match self.kind {
            LockKind::Put | LockKind::Delete => self.start_ts <= read_ts && self.min_commit_ts <= read_ts,
            LockKind::Lock | LockKind::Pessimistic => false,
        }
    }
}

/// A value of the lock CF.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LockRecord<'a> {
    /// One transaction holds the key.
    Exclusive(Lock<'a>),
    /// Several hold it and none may change it, so it never blocks a read.
    Shared {
        /// TiKV's own state bits.
        flags: u8,
        /// The holders.
        locks: Vec<Lock<'a>>,
    },
}

impl<'a> LockRecord<'a> {
    /// Parses either form.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match bytes.strip_prefix(b"H") {
            Some(shared) => Self::parse_shared(shared).map_err(|error| error.within("shared lock record")),
            None => Lock::parse(bytes).map(Self::Exclusive),
        }
    }

    fn parse_shared(mut input: &'a [u8]) -> Result<Self> {
        let (mut flags, mut locks) = (0, Vec::new());
        while let Some(tag) = input.split_off_first() {
            match tag {
                b'i' => flags = input.byte()?,
                b'h' => locks = take_list(&mut input, |input| Lock::parse(input.compact_bytes()?))?,
                _ => break,
            }
        }
        ensure!(!locks.iter().any(|lock| lock.blocks(u64::MAX)), "one of its holders changes the value");
        Ok(Self::Shared { flags, locks })
    }

    /// The record's bytes.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Exclusive(lock) => lock.encode(),
            Self::Shared { flags, locks } => {
                let mut out = vec![b'H'];
                if *flags != 0 {
                    out.extend([b'i', *flags]);
                }
                put_list(&mut out, b'h', locks, |out, lock| out.put_compact_bytes(&lock.encode()));
                out
            }
        }
    }
}

#[inline]
fn take_short_value<'a>(input: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = input.byte()?;
    input.bytes(len.into())
}

fn take_last_change(input: &mut &[u8]) -> Result<LastChange> {
    Ok(LastChange { commit_ts: input.u64_be()?, distance: input.uvarint()? })
}

/// The list grows as items are read, so a false count runs out of input and not out of memory.
fn take_list<'a, T>(input: &mut &'a [u8], take: impl Fn(&mut &'a [u8]) -> Result<T>) -> Result<Vec<T>> {
    (0..input.uvarint()?).map(|_| take(input)).collect()
}

fn put_list<T>(out: &mut Vec<u8>, tag: u8, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
    out.push(tag);
    out.put_uvarint(items.len() as u64);
    items.iter().for_each(|item| put(out, item));
}

fn put_short_value(out: &mut Vec<u8>, value: Option<&[u8]>) {
    if let Some(value) = value {
        out.extend([b'v', u8::try_from(value.len()).expect("a short value has at most 255 bytes")]);
        out.extend_from_slice(value);
    }
}

fn put_last_change(out: &mut Vec<u8>, change: Option<LastChange>) {
    if let Some(change) = change {
        out.push(b'l');
        out.put_u64_be(change.commit_ts);
        out.put_uvarint(change.distance);
    }
}

fn put_txn_source(out: &mut Vec<u8>, tag: u8, source: u64) {
    if source != 0 {
        out.push(tag);
        out.put_uvarint(source);
    }
}

fn put_unless_zero(out: &mut Vec<u8>, tag: u8, value: u64) {
    if value != 0 {
        out.push(tag);
        out.put_u64_be(value);
    }
}
