//! A region as of its applied index. With the rows in its range and its open transactions, this is all
//! that a checkpoint keeps of it.

use std::collections::BTreeSet;

use prost::Message;
use serde::{Deserialize, Serialize};
use tideline_columnar::TableId;
use tideline_proto::metapb::{Region, RegionEpoch};
use tideline_safets::{LogIndex, ReadProgress, RegionId};

use super::log::PeerId;
use super::transactions::Transactions;
use crate::rows::{KeyRange, Undecoded};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RegionState {
    /// Before the first snapshot, only what the first message said.
    #[serde(with = "protobuf")]
    pub(super) region: Region,
    pub(super) peer: u64,
    /// Zero before the first snapshot.
    pub(super) applied: LogIndex,
    pub(super) applied_term: u64,
    /// How many mutations of the next entry are applied. None of them touches a lock.
    pub(super) applied_mutations: usize,
    /// Between PrepareMerge and its commit or rollback.
    pub(super) is_merging: bool,
    pub(super) progress: ReadProgress,
    /// The physical tables that may have rows in the range.
    pub(super) tables: BTreeSet<i64>,
    pub(super) faults: Vec<Fault>,
    #[serde(skip)]
    pub(crate) transactions: Transactions,
}

/// Something that the region's rows lack. What it touches is not served until a snapshot replaces them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    pub(super) scope: Scope,
    pub(crate) cause: String,
    /// False if it came in a snapshot, so that another would bring it again.
    pub(crate) is_curable: bool,
}

impl Fault {
    /// The fault that keeps `table` from being read. A curable one comes first: it may cure all.
    pub(crate) fn worst(faults: &[Self], table: TableId) -> Option<&Self> {
        let touches = |fault: &&Self| !matches!(fault.scope, Scope::Table(other) if other != table.0);
        faults.iter().filter(touches).min_by_key(|fault| !fault.is_curable)
    }
}

/// What a fault touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Scope {
    Table(i64),
    AllTables,
    /// Even the region's range and epoch are in doubt, so no later entry is applied either.
    Log,
}

/// Where a version, or a fault, came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Log,
    Snapshot,
    /// Our own files.
    Disk,
}

impl RegionState {
    /// A region at a snapshot's index, to be filled from its files.
    pub(crate) fn at_snapshot(region: Region, peer: u64, index: LogIndex, term: u64) -> Self {
        Self { region, peer, applied: index, applied_term: term, ..Self::default() }
    }

    pub(crate) fn id(&self) -> RegionId {
        RegionId(self.region.id)
    }

    pub(super) fn peer_id(&self) -> PeerId {
        PeerId(self.peer)
    }

    pub(crate) fn range(&self) -> KeyRange {
        KeyRange::of_region(&self.region)
    }

    pub(super) fn epoch(&self) -> RegionEpoch {
        self.region.region_epoch.unwrap_or_default()
    }

    pub(super) fn is_initialised(&self) -> bool {
        self.applied > LogIndex::default()
    }

    /// While a merge or a flashback is under way, no answer of the leader's covers all writes to the range.
    pub(super) fn is_frozen(&self) -> bool {
        self.is_merging || self.region.is_in_flashback
    }

    pub(super) fn is_halted(&self) -> bool {
        self.faults.iter().any(|fault| fault.scope == Scope::Log)
    }

    pub(super) fn fault_for(&self, table: TableId) -> Option<&Fault> {
        Fault::worst(&self.faults, table)
    }

    /// Keeps only the first fault of a scope, so that a stream of bad rows asks for one snapshot at most.
    pub(crate) fn fault(&mut self, scope: Scope, source: Source, cause: impl std::fmt::Display) {
        if self.faults.iter().all(|fault| fault.scope != scope) {
            let place = match source {
                Source::Log => "entry",
                Source::Snapshot => "snapshot at index",
                Source::Disk => "as stored at index",
            };
            let cause = format!("region {}, {place} {}: {cause}", self.id(), self.applied);
            match scope {
                Scope::Table(table) => tracing::warn!("not serving table {table} in {cause}"),
                Scope::AllTables | Scope::Log => tracing::warn!("not serving {cause}"),
            }
            self.faults.push(Fault { scope, cause, is_curable: source != Source::Snapshot });
        }
    }

    /// Notes what became of one version of `table`.
    pub(crate) fn account(&mut self, table: TableId, source: Source, outcome: Result<(), Undecoded>) {
        let scope = Scope::Table(table.0);
        match outcome {
            Ok(()) => drop(self.tables.insert(table.0)),
            Err(Undecoded::Malformed(cause)) => self.fault(scope, source, cause),
            Err(Undecoded::NotYet) => self.fault(scope, source, "a row from the future fits no schema"),
            // Curable from either source: the table may be recovered or chosen later.
            Err(Undecoded::UnknownTable) => {
                self.fault(scope, Source::Log, "the table was not in the schema when its rows came");
            }
        }
    }

    /// Takes out the part of this region that falls to `region` in a split.
    pub(super) fn part(&mut self, region: Region) -> Self {
        let range = KeyRange::of_region(&region);
        let is_here = |table: i64| range.handles(TableId(table)).is_some();
        let faults =
            self.faults.iter().filter(|fault| !matches!(fault.scope, Scope::Table(id) if !is_here(id)));
        let mut part = Self {
            region,
            progress: self.progress.clone(),
            tables: self.tables.iter().copied().filter(|table| is_here(*table)).collect(),
            faults: faults.cloned().collect(),
            transactions: Transactions::default(),
            ..*self
        };
        match self.transactions.split_off(&range) {
            Ok(transactions) => part.transactions = transactions,
            Err(error) => part.fault(Scope::Log, Source::Disk, error),
        }
        part
    }

    /// Takes in the source of the merge at the applied index.
    pub(super) fn absorb(&mut self, source: Self, merged: Region) {
        self.region = merged;
        self.progress.absorb(&source.progress, self.applied);
        if let Err(error) = self.transactions.absorb(source.transactions) {
            self.fault(Scope::Log, Source::Disk, error);
        }
        self.tables.extend(source.tables);
        let is_new = |fault: &Fault| self.faults.iter().all(|ours| ours.scope != fault.scope);
        let inherited: Vec<Fault> = source.faults.into_iter().filter(is_new).collect();
        self.faults.extend(inherited);
    }
}

mod protobuf {
    use serde::de::Error;

    use super::*;

    pub(super) fn serialize<S: serde::Serializer>(region: &Region, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&hex::encode(region.encode_to_vec()))
    }

    pub(super) fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Region, D::Error> {
        let bytes = hex::decode(String::deserialize(from)?).map_err(D::Error::custom)?;
        Region::decode(&bytes[..]).map_err(D::Error::custom)
    }
}
