//! Turns a snapshot's files into staged Parquet and open transactions, in one pass.
//!
//! The write CF gives each key's versions, newest first. A long value is in the default CF under the same
//! key, so the two are walked side by side. A damaged file refuses the snapshot, since another may be sound.
//! A record or row that cannot be decoded would come again, so it becomes a fault of its table.

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;

use tideline_codec::mvcc::{LockRecord, Write, WriteKind};
use tideline_codec::snapshot::LockReader;
use tideline_codec::{key, sst};
use tideline_columnar::{Staged, Stager, Store, TableId};
use tideline_safets::Timestamp;

use super::{Offer, Spool};
use crate::Rejected;
use crate::machine::{RegionState, Scope, Source, SpillMap, Spills, Transactions, row_of};
use crate::rows::{Converter, KeyRange, Layouts};

/// What a snapshot is staged with, away from its machine.
#[derive(Clone)]
pub struct Stores {
    pub(crate) columns: Arc<Store>,
    pub(crate) layouts: Arc<Layouts>,
    pub(crate) spills: Arc<Spills>,
}

/// A snapshot that is ready for [`crate::machine::Machine::install`]. Dropping it removes its files.
pub struct StagedSnapshot {
    pub(crate) offer: Offer,
    pub(crate) state: RegionState,
    pub(crate) tables: Vec<(TableId, Staged)>,
    pub(crate) gc_safe_point: Timestamp,
}

impl Spool {
    /// Reads the files, which takes a while. Both the schema and `gc_safe_point` must have been
    /// read after the snapshot arrived: it lacks history up to that point, and none of its rows is newer.
    pub fn stage(mut self, stores: &Stores, gc_safe_point: Timestamp) -> Result<StagedSnapshot, Rejected> {
        let (values, locks, writes) = (self.take("default")?, self.take("lock")?, self.take("write")?);
        let offer = self.offer;
        let peer = offer.envelope.to_peer.unwrap_or_default().id;
        let state = RegionState::at_snapshot(offer.region.clone(), peer, offer.index, offer.term);
        let mut staging = Staging {
            range: state.range(),
            state,
            stores,
            gc_safe_point,
            converter: Converter::blocking(stores.layouts.clone()),
            stagers: Vec::new(),
        };
        let tables = staging.run(values, locks, writes);
        let tables = tables.map_err(|error| {
            Rejected::new(offer.region_id(), format!("cannot read the snapshot: {error}"))
        })?;
        Ok(StagedSnapshot { offer, state: staging.state, tables, gc_safe_point })
    }
}

struct Staging<'a> {
    state: RegionState,
    range: KeyRange,
    stores: &'a Stores,
    gc_safe_point: Timestamp,
    converter: Converter,
    stagers: Vec<(TableId, Stager)>,
}

/// The key whose versions are being read.
#[derive(Default)]
struct Row {
    encoded: Vec<u8>,
    raw: Vec<u8>,
    /// By `start_ts`, whose order need not be that of the commits.
    long_values: SpillMap,
    /// The commit of the version before, in file order.
    newer_commit_ts: Option<Timestamp>,
}

impl Staging<'_> {
    fn run(
        &mut self,
        values: Vec<File>,
        locks: Vec<File>,
        writes: Vec<File>,
    ) -> io::Result<Vec<(TableId, Staged)>> {
        locks.into_iter().try_for_each(|file| self.read_locks(file))?;
        let (mut values, mut writes) = (Family::open(values)?, Family::open(writes)?);
        let mut row = Row::default();
        while let Some((encoded, commit_ts, record)) = writes.current()? {
            if encoded != row.encoded {
                if *encoded < *row.encoded || !self.range.contains(encoded) {
                    return Err(io::Error::other("a key is out of order, or outside the region"));
                }
                encoded.clone_into(&mut row.encoded);
                row_of(encoded, &mut row.raw).map_err(io::Error::other)?;
                row.newer_commit_ts = None;
                row.long_values = SpillMap::default();
                self.read_values(&mut values, Some(&mut row))?;
            }
            self.read_write(&mut row, Timestamp(commit_ts), record).map_err(io::Error::other)?;
            if self.converter.is_full() {
                self.flush()?;
            }
            writes.advance()?;
        }
        self.read_values(&mut values, None)?;
        self.flush()?;
        let finish =
            |(table, stager): (TableId, Stager)| Ok((table, stager.finish().map_err(io::Error::other)?));
        std::mem::take(&mut self.stagers).into_iter().map(finish).collect()
    }

    fn read_locks(&mut self, file: File) -> io::Result<()> {
        let (mut locks, mut raw_key) = (LockReader::new(BufReader::new(file)), Vec::new());
        while let Some((encoded, record)) = locks.next_entry()? {
            let Some((table, _)) = row_of(encoded, &mut raw_key).map_err(io::Error::other)? else { continue };
            match LockRecord::parse(record) {
                Ok(record) => self.change_transactions(|open| open.put_lock(encoded, record))?,
                Err(error) => {
                    self.state.fault(
                        Scope::Table(table.0),
                        Source::Snapshot,
                        format!("malformed lock: {error}"),
                    );
                }
            }
        }
        Ok(())
    }

    fn change_transactions(
        &mut self,
        change: impl FnOnce(&mut Transactions) -> tideline_columnar::Result<()>,
    ) -> io::Result<()> {
        let (open, spills) = (&mut self.state.transactions, &self.stores.spills);
        change(open).map_err(io::Error::other)?;
        if open.memory_bytes() > spills.region_bytes {
            open.spill(spills).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Reads the default CF up to and including `row`'s key, or to its end. A value whose lock is still
    /// held belongs to an open transaction.
    fn read_values(&mut self, values: &mut Family, mut row: Option<&mut Row>) -> io::Result<()> {
        while let Some((encoded, start_ts, value)) = values.current()? {
            match &mut row {
                Some(row) if *encoded > *row.encoded => break,
                Some(row) if encoded == row.encoded => {
                    row.long_values.insert(&start_ts.to_be_bytes(), value);
                    // No region splits within one key, however many versions it has.
                    if row.long_values.memory_bytes() > self.stores.spills.region_bytes {
                        row.long_values.spill(&self.stores.spills).map_err(io::Error::other)?;
                    }
                }
                _ => {}
            }
            self.change_transactions(|open| open.put_value_if_locked(encoded, Timestamp(start_ts), value))?;
            values.advance()?;
        }
        Ok(())
    }

    fn read_write(
        &mut self,
        row: &mut Row,
        commit_ts: Timestamp,
        record: &[u8],
    ) -> tideline_columnar::Result<()> {
        let Some((table, handle)) = key::parse_record(&row.raw) else { return Ok(()) };
        let (table, scope) = (TableId(table), Scope::Table(table));
        // No read can see what lies behind the version at the safe point, and TiKV may have half removed it.
        if row.newer_commit_ts.is_some_and(|newer| newer <= self.gc_safe_point) {
            return Ok(());
        }
        let write = match Write::parse(record) {
            Ok(write) if matches!(write.kind, WriteKind::Lock | WriteKind::Rollback) => return Ok(()),
            Ok(write) => write,
            Err(error) => {
                self.state.fault(scope, Source::Snapshot, format!("malformed write record: {error}"));
                return Ok(());
            }
        };
        let mut push = |state: &mut RegionState, commit_ts, row| {
            state.account(table, Source::Snapshot, self.converter.push(table, handle, commit_ts, row));
        };
        // A fence is the commit of the next version. If that has been collected, it was a deletion.
        let fence = write.gc_fence.map(Timestamp).filter(|fence| *fence > commit_ts);
        if let Some(fence) = fence.filter(|fence| row.newer_commit_ts.is_none_or(|newer| newer > *fence)) {
            push(&mut self.state, fence, None);
        }
        row.newer_commit_ts = Some(commit_ts);
        if fence.is_some_and(|fence| fence <= self.gc_safe_point) {
            return Ok(());
        }
        let long_value = row.long_values.get(&write.start_ts.to_be_bytes())?;
        match (write.kind, write.short_value.or(long_value.as_deref())) {
            (WriteKind::Put, Some(value)) => push(&mut self.state, commit_ts, Some(value)),
            (WriteKind::Put, None) => {
                self.state.fault(
                    scope,
                    Source::Snapshot,
                    format!("the value of transaction {} is missing", write.start_ts),
                );
            }
            (WriteKind::Delete | WriteKind::Lock | WriteKind::Rollback, _) => {
                push(&mut self.state, commit_ts, None)
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        for (table, versions) in self.converter.drain() {
            let position =
                self.stagers.iter().rposition(|(staged, _)| *staged == table).unwrap_or_else(|| {
                    self.stagers.push((table, self.stores.columns.stage(table)));
                    self.stagers.len() - 1
                });
            self.stagers[position].1.push(versions).map_err(io::Error::other)?;
        }
        Ok(())
    }
}

/// An encoded key, its timestamp and its value.
type Entry<'a> = (&'a [u8], u64, &'a [u8]);

/// A cursor over the SST files of one column family.
struct Family {
    reader: Option<sst::Reader<File>>,
    rest: std::vec::IntoIter<File>,
}

impl Family {
    fn open(files: Vec<File>) -> io::Result<Self> {
        let mut family = Self { reader: None, rest: files.into_iter() };
        family.advance()?;
        Ok(family)
    }

    fn current(&self) -> io::Result<Option<Entry<'_>>> {
        let Some((versioned_key, value)) = self.reader.as_ref().and_then(sst::Reader::current) else {
            return Ok(None);
        };
        let (encoded, ts) = key::split_ts(versioned_key).map_err(io::Error::other)?;
        Ok(Some((encoded, ts, value)))
    }

    fn advance(&mut self) -> io::Result<()> {
        loop {
            if let Some(reader) = &mut self.reader
                && reader.next_entry()?.is_some()
            {
                return Ok(());
            }
            self.reader = self.rest.next().map(sst::Reader::open).transpose()?;
            if self.reader.is_none() {
                return Ok(());
            }
        }
    }
}
