//! Applies committed entries: MVCC writes become versions, locks and prewritten values.
//!
//! Two kinds of failure must not be confused. An entry that TiKV itself fails, for a stale epoch say,
//! changes nothing on any replica, and changes nothing here. An entry that we cannot decode did change
//! TiKV's data: it becomes a fault, and what it touches is not served.

use bytes::Bytes;
use prost::Message;
use tideline_codec::mvcc::{LockRecord, Write, WriteKind};
use tideline_codec::{key, region};
use tideline_columnar::TableId;
use tideline_proto::eraftpb::{ConfChange, ConfChangeV2, Entry, EntryType};
use tideline_proto::raft_cmdpb::{AdminCmdType, CmdType, RaftCmdRequest, Request};
use tideline_safets::{LogIndex, RegionId, Timestamp};

use super::transactions::RawRow;
use super::{Effect, Machine, RegionState, Scope, Source};
use crate::Result;
use crate::rows::{Converter, KeyRange, Undecoded};

/// Marks the writes of a flashback in a command's header.
const FLASHBACK_FLAG: u64 = 8;

/// Whether apply stops once the drive's allowance is used up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    WhenSpent,
    /// For the last entries of a merge's source.
    Never,
}

/// Why an entry is not applied.
pub(super) enum Failure {
    /// It fails on TiKV too.
    Everywhere(String),
    /// We cannot tell what it does.
    Here(String),
    /// It builds on another region's entry, which apply may yet reach. It is tried again.
    Early,
    /// It commits more long values than one drive may take. The next goes on with it.
    Unfinished,
}

impl From<tideline_columnar::Error> for Failure {
    fn from(unreadable_spill: tideline_columnar::Error) -> Self {
        Self::Here(unreadable_spill.to_string())
    }
}

impl From<tideline_codec::Error> for Failure {
    fn from(error: tideline_codec::Error) -> Self {
        Self::Everywhere(error.to_string())
    }
}

#[derive(Clone, Copy)]
enum Family {
    Default,
    Lock,
    Write,
}

enum Mutation {
    Put(Family, Bytes, Bytes),
    Delete(Family, Bytes),
    DeleteRange(Family, KeyRange),
    Ingest,
}

impl Mutation {
    fn touches_locks(&self) -> bool {
        use Family::Lock;
        matches!(self, Self::Put(Lock, ..) | Self::Delete(Lock, _) | Self::DeleteRange(Lock, _))
    }
}

impl Machine {
    /// Applies a region's entries up to `last`, as far as this drive may. `at_hand` is the end of its log, which
    /// need not be read back.
    pub(super) fn apply_up_to(
        &mut self,
        id: RegionId,
        last: LogIndex,
        mut at_hand: Vec<raft::eraftpb::Entry>,
    ) -> Result<()> {
        at_hand.retain(|entry| entry.index <= last.0);
        let last_to_read = at_hand.first().map_or(last, |first| LogIndex(first.index - 1));
        let applied = |machine: &mut Self| machine.state_mut(id).map(|state| state.applied);
        if applied(self).is_some_and(|applied| applied < last_to_read) {
            self.apply_from_log(id, last_to_read, Stop::WhenSpent)?;
        }
        if applied(self) == Some(last_to_read) {
            self.apply_entries(id, at_hand.into_iter().map(Into::into), Stop::WhenSpent)?;
        }
        Ok(())
    }

    /// Applies some next entries of a region's own log, up to `last`. Returns whether it got anywhere.
    pub(super) fn apply_from_log(&mut self, id: RegionId, last: LogIndex, stop: Stop) -> Result<bool> {
        let Some(state) = self.peers.get_mut(&id).map(|peer| &mut peer.state) else { return Ok(false) };
        let entries =
            self.disks.log.entries(state.peer_id(), state.applied.next(), last, self.allowance_bytes);
        let entries =
            entries.inspect_err(|error| state.fault(Scope::Log, Source::Disk, error)).unwrap_or_default();
        let before = self.steps;
        self.apply_entries(id, entries.into_iter().map(Into::into), stop)?;
        Ok(self.steps > before)
    }

    /// Applies entries in order, until one halts or removes the region.
    pub(super) fn apply_entries(
        &mut self,
        id: RegionId,
        entries: impl IntoIterator<Item = Entry>,
        stop: Stop,
    ) -> Result<()> {
        self.unsaved.changed(id);
        for entry in entries {
            if stop == Stop::WhenSpent && self.allowance_bytes == 0 {
                break;
            }
            let Some(state) = self.state_mut(id).filter(|state| !state.is_halted()) else { break };
            if LogIndex(entry.index) != state.applied.next() {
                state.fault(Scope::Log, Source::Log, format!("entry {} came next", entry.index));
                break;
            }
            let before = (state.applied, state.applied_term);
            (state.applied, state.applied_term) = (LogIndex(entry.index), entry.term);
            let command = command_in(&entry).and_then(|command| check(command, state));
            let outcome = match command {
                Ok(None) => Ok(()),
                Ok(Some(RaftCmdRequest { admin_request: Some(admin), .. })) => self.apply_admin(id, admin)?,
                Ok(Some(command)) => self.apply_writes(id, command.requests, stop),
                Err(failure) => Err(failure),
            };
            match (outcome, self.state_mut(id)) {
                (Ok(()), _) | (_, None) => {}
                (Err(unapplied @ (Failure::Early | Failure::Unfinished)), Some(state)) => {
                    (state.applied, state.applied_term) = before;
                    self.steps += u64::from(matches!(unapplied, Failure::Unfinished));
                    break;
                }
                (Err(Failure::Here(cause)), Some(state)) => state.fault(Scope::Log, Source::Log, cause),
                (Err(Failure::Everywhere(cause)), _) => {
                    tracing::debug!(
                        "entry {} of region {id} fails, as it does on TiKV: {cause}",
                        entry.index
                    );
                }
            }
            self.unsaved.applied(entry.data.len());
            self.growth.unweighed_bytes += entry.data.len();
            self.growth.backlog_bytes = self.growth.backlog_bytes.saturating_sub(entry.data.len());
            self.allowance_bytes = self.allowance_bytes.saturating_sub(entry.data.len() + 1);
            self.steps += 1;
        }
        Ok(())
    }

    pub(super) fn state_mut(&mut self, id: RegionId) -> Option<&mut RegionState> {
        self.peers.get_mut(&id).map(|peer| &mut peer.state)
    }

    fn apply_writes(&mut self, id: RegionId, requests: Vec<Request>, stop: Stop) -> Result<(), Failure> {
        if self.state_mut(id).is_some_and(|state| state.applied_mutations == 0) {
            self.note_commits(id, &requests);
        }
        let Some(state) = self.state_mut(id) else { return Ok(()) };
        let (range, raw_rows) = (state.range(), state.transactions.raw_rows.len());
        // One bad request undoes the others, so all are checked first.
        let mutations = requests.into_iter().filter_map(|request| mutation(request, &range).transpose());
        let mut mutations = mutations.collect::<Result<Vec<_>, _>>()?;
        // Locks come last, so safe-ts cannot pass a commit while the entry is unfinished.
        mutations.sort_by_key(Mutation::touches_locks);
        let done = std::mem::take(&mut state.applied_mutations);
        let (mut raw_key, mut outcome) = (Vec::new(), Ok(()));
        for (count, mutation) in (1..).zip(mutations).skip(done) {
            let value_bytes = self.mutate(id, mutation, &mut raw_key)?;
            self.allowance_bytes = self.allowance_bytes.saturating_sub(value_bytes);
            if stop == Stop::WhenSpent && self.allowance_bytes == 0 {
                self.peers.entry(id).and_modify(|peer| peer.state.applied_mutations = count);
                outcome = Err(Failure::Unfinished);
                break;
            }
        }
        let waiting = self.peers.get(&id).and_then(|peer| peer.state.transactions.raw_rows.get(raw_rows..));
        if let Some(new @ [_, ..]) = waiting {
            self.growth.raw_bytes +=
                new.iter().map(|row| size_of_val(row) + row.encoded_len()).sum::<usize>();
            self.await_schema(id);
        }
        outcome
    }

    /// Returns the size of any long value that it commits.
    fn mutate(&mut self, id: RegionId, mutation: Mutation, raw_key: &mut Vec<u8>) -> Result<usize, Failure> {
        let Some(state) = self.peers.get_mut(&id).map(|peer| &mut peer.state) else { return Ok(0) };
        match mutation {
            Mutation::Put(family, key, value) => {
                return put(state, family, &key, &value, raw_key, &mut self.converter);
            }
            Mutation::Delete(Family::Default, key) => state.transactions.delete_value(&key)?,
            Mutation::Delete(Family::Lock, key) => state.transactions.unlock(&key)?,
            // Only rollback records are ever deleted through the log.
            Mutation::Delete(Family::Write, _) => {}
            Mutation::DeleteRange(Family::Default, range) => state.transactions.delete_values(&range)?,
            Mutation::DeleteRange(Family::Lock, range) => state.transactions.delete_locks(&range)?,
            Mutation::DeleteRange(Family::Write, range) => {
                state.transactions.raw_rows.retain(|row| !range.contains(&row.key));
                for table in state.tables.clone() {
                    self.replace_rows(TableId(table), &range, None);
                }
            }
            Mutation::Ingest => {
                state.fault(
                    Scope::AllTables,
                    Source::Log,
                    "files were imported, which the log does not carry",
                );
            }
        }
        Ok(0)
    }

    pub(super) fn await_schema(&mut self, id: RegionId) {
        if self.awaiting_schema.is_empty() {
            self.effects.push(Effect::ConfirmSchema);
        }
        self.awaiting_schema.insert(id);
    }

    /// Decodes the rows that were waiting for the schema, as far as it is now confirmed.
    pub fn schema_confirmed(&mut self) {
        let mut raw_key = Vec::new();
        self.growth.raw_bytes = 0;
        for id in std::mem::take(&mut self.awaiting_schema) {
            let Some(state) = self.peers.get_mut(&id).map(|peer| &mut peer.state) else { continue };
            for row in std::mem::take(&mut state.transactions.raw_rows) {
                if let Ok(Some((table, handle))) = row_of(&row.key, &mut raw_key) {
                    commit(
                        state,
                        table,
                        handle,
                        row.commit_ts,
                        row.row.as_deref(),
                        &row.key,
                        &mut self.converter,
                    );
                }
            }
            if !state.transactions.raw_rows.is_empty() {
                self.await_schema(id);
            }
            self.unsaved.changed(id);
            self.active.insert(id);
        }
        self.publish_rows();
    }

    /// Moves decoded rows into the columnar store.
    pub(super) fn publish_rows(&mut self) {
        for (table, versions) in self.converter.drain() {
            let Err(error) = self.columns.apply(table, versions) else { continue };
            for (id, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.state.tables.contains(&table.0)) {
                peer.state.fault(Scope::Table(table.0), Source::Log, &error);
                self.unsaved.changed(*id);
            }
        }
    }
}

/// The command in an entry. A new leader's first entry has none.
fn command_in(entry: &Entry) -> Result<Option<RaftCmdRequest>, Failure> {
    let malformed = |error: &dyn std::fmt::Display| Failure::Here(format!("malformed Raft command: {error}"));
    let data = entry.data.clone();
    let bytes = match EntryType::try_from(entry.entry_type).map_err(|error| malformed(&error))? {
        EntryType::EntryNormal if data.is_empty() => return Ok(None),
        EntryType::EntryNormal => Ok(data),
        EntryType::EntryConfChange => ConfChange::decode(data).map(|change| change.context),
        EntryType::EntryConfChangeV2 => ConfChangeV2::decode(data).map(|change| change.context),
    };
    let command = bytes.and_then(RaftCmdRequest::decode).map_err(|error| malformed(&error))?;
    if command.header.is_none() {
        return Err(malformed(&"it has no header"));
    }
    Ok(Some(command))
}

/// The checks that TiKV makes of every command.
fn check(command: Option<RaftCmdRequest>, state: &RegionState) -> Result<Option<RaftCmdRequest>, Failure> {
    let Some(command) = command else { return Ok(None) };
    region::check_epoch(&command, &state.region)?;
    let admin = command.admin_request.as_ref().map(|admin| admin.cmd_type());
    let is_flagged = command.header.as_ref().is_some_and(|header| header.flags & FLASHBACK_FLAG != 0);
    let is_exempt = matches!(admin, Some(AdminCmdType::PrepareFlashback | AdminCmdType::FinishFlashback));
    if is_flagged != state.region.is_in_flashback && !is_exempt {
        return Err(Failure::Everywhere("a flashback takes its own writes and no others".into()));
    }
    Ok(Some(command))
}

fn mutation(request: Request, range: &KeyRange) -> Result<Option<Mutation>, Failure> {
    let family = |name: &str| match name {
        "" | "default" => Ok(Family::Default),
        "lock" => Ok(Family::Lock),
        "write" => Ok(Family::Write),
        unknown => Err(Failure::Here(format!("unknown column family {unknown:?}"))),
    };
    let inside = |is_inside: bool, mutation| match is_inside {
        true => Ok(Some(mutation)),
        false => Err(Failure::Everywhere("a key is outside the region".into())),
    };
    let kind = CmdType::try_from(request.cmd_type).map_err(|error| Failure::Here(error.to_string()))?;
    let empty = || Failure::Here(format!("a {kind:?} request is empty"));
    match kind {
        CmdType::Put => {
            let put = request.put.ok_or_else(empty)?;
            inside(range.contains(&put.key), Mutation::Put(family(&put.cf)?, put.key, put.value))
        }
        CmdType::Delete => {
            let delete = request.delete.ok_or_else(empty)?;
            inside(range.contains(&delete.key), Mutation::Delete(family(&delete.cf)?, delete.key))
        }
        CmdType::DeleteRange => {
            let delete = request.delete_range.ok_or_else(empty)?;
            let keys = KeyRange { start: delete.start_key, end: delete.end_key };
            let is_valid = !keys.is_empty() && range.encloses(&keys);
            let mutation = inside(is_valid, Mutation::DeleteRange(family(&delete.cf)?, keys))?;
            Ok(mutation.filter(|_| !delete.notify_only))
        }
        CmdType::IngestSst => Ok(Some(Mutation::Ingest)),
        CmdType::Get | CmdType::Snap => Ok(None),
        CmdType::Invalid | CmdType::Prewrite | CmdType::ReadIndex => {
            Err(Failure::Everywhere(format!("{kind:?} is not a write")))
        }
    }
}

/// The table and handle of an encoded key, or `None` for an index or meta key.
pub(crate) fn row_of<'a>(
    encoded: &[u8],
    raw_key: &'a mut Vec<u8>,
) -> tideline_codec::Result<Option<(TableId, &'a [u8])>> {
    raw_key.clear();
    key::decode_into(encoded, raw_key)?;
    Ok(key::parse_record(raw_key).map(|(table, handle)| (TableId(table), handle)))
}

/// Returns the size of any long value that it commits.
fn put(
    state: &mut RegionState,
    family: Family,
    key: &[u8],
    value: &[u8],
    raw_key: &mut Vec<u8>,
    converter: &mut Converter,
) -> Result<usize, Failure> {
    let split = if matches!(family, Family::Lock) { Ok((key, 0)) } else { key::split_ts(key) };
    let located = split.and_then(|(encoded, ts)| Ok(row_of(encoded, raw_key)?.map(|row| (encoded, ts, row))));
    let malformed = |error: &_| state.fault(Scope::AllTables, Source::Log, format!("malformed key: {error}"));
    let Ok(Some((encoded, ts, (table, handle)))) = located.inspect_err(malformed) else { return Ok(0) };
    let fault = |state: &mut RegionState, cause| state.fault(Scope::Table(table.0), Source::Log, cause);
    let mut version =
        |state: &mut _, row: Option<&[u8]>| commit(state, table, handle, ts, row, encoded, converter);
    match family {
        Family::Default => state.transactions.put_value(key, value),
        Family::Lock => match LockRecord::parse(value) {
            Ok(record) => state.transactions.put_lock(key, record)?,
            Err(error) => fault(state, format!("malformed lock: {error}")),
        },
        Family::Write => match Write::parse(value) {
            Err(error) => fault(state, format!("malformed write record: {error}")),
            // A rollback that lands on an old commit puts that record again, with a fence.
            Ok(
                Write { gc_fence: Some(_), .. } | Write { kind: WriteKind::Lock | WriteKind::Rollback, .. },
            ) => {}
            Ok(Write { kind: WriteKind::Delete, .. }) => version(state, None),
            Ok(Write { kind: WriteKind::Put, short_value: Some(row), .. }) => version(state, Some(row)),
            Ok(Write { kind: WriteKind::Put, start_ts, .. }) => {
                if let Some(row) = state.transactions.take_value(encoded, Timestamp(start_ts))? {
                    version(state, Some(&row));
                    return Ok(row.len());
                }
                fault(state, format!("transaction {start_ts} commits a value that it never wrote"));
            }
        },
    }
    Ok(0)
}

fn commit(
    state: &mut RegionState,
    table: TableId,
    handle: &[u8],
    commit_ts: u64,
    row: Option<&[u8]>,
    key: &[u8],
    converter: &mut Converter,
) {
    match converter.push(table, handle, Timestamp(commit_ts), row) {
        Err(Undecoded::NotYet) => {
            let (key, row) = (Bytes::copy_from_slice(key), row.map(Bytes::copy_from_slice));
            state.transactions.raw_rows.push(RawRow { key, commit_ts, row });
        }
        outcome => state.account(table, Source::Log, outcome),
    }
}
