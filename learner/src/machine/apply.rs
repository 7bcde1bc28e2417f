//! Applies committed entries: MVCC writes become versions, locks and prewritten values.
//!
//! Two kinds of failure must not be confused. An entry that TiKV itself fails, for a stale epoch say,
//! changes nothing on any replica, and changes nothing here. An entry that we cannot decode did change
//! TiKV's data: it becomes a fault, and what it touches is not served.

use bytes::Bytes;
use prost::Message;
use tideline_codec::mvcc::{Write, WriteKind};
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

/// Why an entry had no effect.
pub(super) enum Failure {
    /// It fails on TiKV too.
    Everywhere(String),
    /// We cannot tell what it does.
    Here(String),
    /// It builds on another region's entry, which replay may yet reach. It is tried again.
    Early,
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

impl Machine {
    /// Applies the next entries of a region's own log, up to `last` and about `max_bytes`. Returns their size,
    /// or zero if it got nowhere.
    pub(super) fn apply_from_log(&mut self, id: RegionId, last: LogIndex, max_bytes: usize) -> Result<usize> {
        let Some(state) = self.peers.get_mut(&id).map(|peer| &mut peer.state) else { return Ok(0) };
        let entries = self.disks.log.entries(state.peer_id(), state.applied.next(), last, max_bytes);
        let entries =
            entries.inspect_err(|error| state.fault(Scope::Log, Source::Disk, error)).unwrap_or_default();
        let (bytes, before) = (entries.iter().map(|entry| entry.data.len() + 1).sum(), self.applied_entries);
        self.apply_entries(id, entries.into_iter().map(Into::into))?;
        Ok(if self.applied_entries == before { 0 } else { bytes })
    }

    /// Applies entries in order, until one halts or removes the region.
    pub(super) fn apply_entries(
        &mut self,
        id: RegionId,
        entries: impl IntoIterator<Item = Entry>,
    ) -> Result<()> {
        self.unsaved.changed(id);
        for entry in entries {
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
                Ok(Some(command)) => {
                    self.note_commits(id, &command.requests);
                    self.apply_writes(id, command.requests)
                }
                Err(failure) => Err(failure),
            };
            match (outcome, self.state_mut(id)) {
                (Ok(()), _) | (_, None) => {}
                (Err(Failure::Early), Some(state)) => {
                    (state.applied, state.applied_term) = before;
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
            self.applied_entries += 1;
        }
        Ok(())
    }

    pub(super) fn state_mut(&mut self, id: RegionId) -> Option<&mut RegionState> {
        self.peers.get_mut(&id).map(|peer| &mut peer.state)
    }

    fn apply_writes(&mut self, id: RegionId, requests: Vec<Request>) -> Result<(), Failure> {
        let Some(range) = self.state_mut(id).map(|state| state.range()) else { return Ok(()) };
        // One bad request undoes the others, so all are checked first.
        let mutations = requests.into_iter().filter_map(|request| mutation(request, &range).transpose());
        let mutations = mutations.collect::<Result<Vec<_>, _>>()?;
        let mut raw_key = Vec::new();
        for mutation in mutations {
            let Some(state) = self.peers.get_mut(&id).map(|peer| &mut peer.state) else { break };
            match mutation {
                Mutation::Put(family, key, value) => {
                    put(state, family, key, value, &mut raw_key, &mut self.converter)
                }
                Mutation::Delete(Family::Default, key) => state.transactions.delete_value(&key),
                Mutation::Delete(Family::Lock, key) => state.transactions.unlock(&key),
                // Only rollback records are ever deleted through the log.
                Mutation::Delete(Family::Write, _) => {}
                Mutation::DeleteRange(Family::Default, range) => state.transactions.delete_values(&range),
                Mutation::DeleteRange(Family::Lock, range) => state.transactions.delete_locks(&range),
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
        }
        if self.state_mut(id).is_some_and(|state| !state.transactions.raw_rows.is_empty()) {
            self.await_schema(id);
        }
        Ok(())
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

fn put(
    state: &mut RegionState,
    family: Family,
    key: Bytes,
    value: Bytes,
    raw_key: &mut Vec<u8>,
    converter: &mut Converter,
) {
    let split = if matches!(family, Family::Lock) { Ok((&key[..], 0)) } else { key::split_ts(&key) };
    let located = split.and_then(|(encoded, ts)| Ok(row_of(encoded, raw_key)?.map(|row| (encoded, ts, row))));
    let (encoded, ts, (table, handle)) = match located {
        Ok(Some(located)) => located,
        Ok(None) => return,
        Err(error) => return state.fault(Scope::AllTables, Source::Log, format!("malformed key: {error}")),
    };
    let outcome = match family {
        Family::Default => {
            state.transactions.put_value(key, value);
            Ok(())
        }
        Family::Lock => {
            state.transactions.put_lock(key, &value).map_err(|error| format!("malformed lock: {error}"))
        }
        Family::Write => committed_row(state, encoded, &value).map(|version| {
            if let Some(row) = version {
                commit(state, table, handle, ts, row.as_deref(), encoded, converter);
            }
        }),
    };
    if let Err(cause) = outcome {
        state.fault(Scope::Table(table.0), Source::Log, cause);
    }
}

/// The version that a write record makes, if any: a row, or none for a deletion.
fn committed_row(
    state: &mut RegionState,
    key: &[u8],
    record: &Bytes,
) -> Result<Option<Option<Bytes>>, String> {
    let write = Write::parse(record).map_err(|error| format!("malformed write record: {error}"))?;
    // A rollback that lands on an old commit puts that record again, with a fence.
    if write.gc_fence.is_some() {
        return Ok(None);
    }
    match (write.kind, write.short_value) {
        (WriteKind::Lock | WriteKind::Rollback, _) => Ok(None),
        (WriteKind::Delete, _) => Ok(Some(None)),
        (WriteKind::Put, Some(row)) => Ok(Some(Some(record.slice_ref(row)))),
        (WriteKind::Put, None) => match state.transactions.take_value(key, Timestamp(write.start_ts)) {
            Some(row) => Ok(Some(Some(row))),
            None => Err(format!("transaction {} commits a value that it never wrote", write.start_ts)),
        },
    }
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
