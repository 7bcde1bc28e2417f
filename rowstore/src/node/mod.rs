//! One store's regions, as a state machine without sockets or threads.
//!
//! The shell hands in a message, a tick or a request and then calls [`Node::settle`], which runs
//! Raft and applies entries until nothing is left to do, and returns what to send. Nothing waits for
//! a tick or for another thread: with one voter, a write has been applied when `settle` returns.

mod apply;
mod inbox;
mod log;
mod merge;
mod peer;
mod propose;
mod reads;
mod timers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use raft::{ProgressState, SnapshotStatus};
use tideline_proto::errorpb;
use tideline_proto::kvrpcpb::Context;
use tideline_proto::metapb::{PeerRole, Region};
use tideline_proto::pdpb::RegionHeartbeatRequest;
use tideline_proto::raft_serverpb::RaftMessage;

use self::peer::Peer;
pub use self::propose::Command;
use crate::engine::Data;
use crate::pd::{OrderSender, Pd};
use crate::txn::{MaxTs, Refusal};
use crate::{Options, keys};

/// Something for another store.
pub enum Outgoing {
    Message(RaftMessage),
    /// A `MsgSnapshot` that still lacks its files, and what to build them from.
    Snapshot(RaftMessage, Region, Data),
}

/// What all the peers of a store share.
struct Shared {
    store_id: u64,
    options: Options,
    pd: Arc<Pd>,
    max_ts: MaxTs,
    outbox: Vec<Outgoing>,
    heartbeats: Vec<RegionHeartbeatRequest>,
}

/// What is left of a destroyed peer, to answer those who have not heard.
struct Tombstone {
    region: Region,
    peer_id: u64,
    merge_target: Option<Region>,
}

pub struct Node {
    shared: Shared,
    orders: OrderSender,
    /// By region id.
    peers: HashMap<u64, Box<Peer>>,
    /// The ids of the regions that have data here, by start key. They never overlap.
    starts: BTreeMap<Bytes, u64>,
    tombstones: HashMap<u64, Tombstone>,
    /// The regions that may have something to do.
    touched: Vec<u64>,
}

impl Node {
    /// An empty store. PD's orders are to come back through `orders` to [`Self::order`].
    pub fn new(store_id: u64, options: Options, pd: Arc<Pd>, orders: OrderSender) -> Self {
        let shared = Shared {
            store_id,
            options,
            pd,
            max_ts: MaxTs::default(),
            outbox: Vec::new(),
            heartbeats: Vec::new(),
        };
        let (peers, starts, tombstones, touched) = Default::default();
        Self { shared, orders, peers, starts, tombstones, touched }
    }

    /// Creates and leads the cluster's first region.
    pub fn bootstrap(&mut self, region: Region) {
        let mut peer = Peer::new(self.shared.store_id, region, Data::default());
        peer.campaign(&mut self.shared);
        self.insert(peer);
    }

    pub fn region_count(&self) -> usize {
        self.starts.len()
    }

    /// Finishes all the work that the last input caused.
    pub fn settle(&mut self) -> Vec<Outgoing> {
        while let Some(region_id) = self.touched.pop() {
            if let Some(peer) = self.peers.remove(&region_id) {
                self.drive(peer);
            }
        }
        if !self.shared.heartbeats.is_empty() {
            self.shared.pd.region_heartbeats(std::mem::take(&mut self.shared.heartbeats), &self.orders);
        }
        std::mem::take(&mut self.shared.outbox)
    }

    /// The peer is out of the map meanwhile, because applying an entry can change its neighbours.
    fn drive(&mut self, mut peer: Box<Peer>) {
        while peer.raft.has_ready() || peer.propose_next(&mut self.shared) {
            for entry in peer.take_committed(&mut self.shared) {
                self.apply(&mut peer, &entry);
                if !peer.is_member() {
                    return self.destroy(*peer, None);
                }
            }
            peer.raft.advance_apply_to(peer.applied_index);
        }
        peer.ask_before_snapshots(&mut self.shared);
        peer.report_if_changed(&mut self.shared);
        let (region_id, is_merging) = (peer.region.id, peer.merging.is_some());
        self.peers.insert(region_id, peer);
        if is_merging {
            self.advance_merge(region_id);
        }
    }

    fn touch(&mut self, region_id: u64) -> Option<(&mut Peer, &mut Shared)> {
        self.touched.push(region_id);
        Some((self.peers.get_mut(&region_id)?, &mut self.shared))
    }

    fn insert(&mut self, peer: Peer) {
        if peer.is_initialised() {
            self.starts.insert(peer.region.start_key.clone(), peer.region.id);
        }
        self.touched.push(peer.region.id);
        self.peers.insert(peer.region.id, Box::new(peer));
    }

    fn unindex(&mut self, region: &Region) {
        if self.starts.get(&region.start_key) == Some(&region.id) {
            self.starts.remove(&region.start_key);
        }
    }

    /// Takes a peer that is already out of the map.
    fn destroy(&mut self, mut peer: Peer, merge_target: Option<Region>) {
        peer.refuse_queued(region_not_found(peer.region.id));
        self.unindex(&peer.region);
        self.tombstones
            .insert(peer.region.id, Tombstone { region: peer.region, peer_id: peer.meta.id, merge_target });
    }

    /// The peers with data in a range of encoded keys.
    fn overlapping(&self, start: &[u8], end: &[u8]) -> impl Iterator<Item = &Peer> {
        let candidates =
            keys::from_floor(&self.starts, start).take_while(|(first, _)| keys::is_before(first, end));
        candidates.map(|(_, id)| &*self.peers[id]).filter(|peer| keys::overlaps(&peer.region, start, end))
    }

    /// The peer that a client's request is addressed to.
    fn addressed(&mut self, context: &Context) -> Result<(&mut Peer, &mut Shared), Refusal> {
        let (request_store_id, actual_store_id) =
            (context.peer.unwrap_or_default().store_id, self.shared.store_id);
        if request_store_id != actual_store_id {
            let store_not_match = Some(errorpb::StoreNotMatch { request_store_id, actual_store_id });
            return Err(errorpb::Error {
                message: "store not match".into(),
                store_not_match,
                ..Default::default()
            }
            .into());
        }
        self.touch(context.region_id).ok_or_else(|| region_not_found(context.region_id).into())
    }

    /// The stream to a store has broken, and what was in it is lost.
    pub fn report_unreachable(&mut self, store_id: u64) {
        for peer in self.peers.values_mut() {
            if let Some(other) = peer.region.peers.iter().find(|other| other.store_id == store_id) {
                peer.raft.report_unreachable(other.id);
            }
        }
    }

    pub fn report_snapshot(&mut self, region_id: u64, to_peer_id: u64, status: SnapshotStatus) {
        if let Some((peer, _)) = self.touch(region_id) {
            peer.raft.report_snapshot(to_peer_id, status);
        }
    }

    /// A region in the range with a peer that would never get data loaded outside the log.
    pub fn region_unfit_for_load(&self, start: &[u8], end: &[u8]) -> Option<u64> {
        let has_learner =
            |peer: &Peer| peer.region.peers.iter().any(|other| other.role() == PeerRole::Learner);
        let is_copied = |peer: &Peer| {
            peer.raft.raft.prs().iter().any(|(_, other)| other.state == ProgressState::Snapshot)
        };
        self.overlapping(start, end)
            .find(|peer| has_learner(peer) || is_copied(peer))
            .map(|peer| peer.region.id)
    }

    /// Changes the data of each region in a range, outside the log.
    pub fn edit_range(&mut self, start: &[u8], end: &[u8], mut edit: impl FnMut(&Region, &mut Data)) {
        for region_id in self.overlapping(start, end).map(|peer| peer.region.id).collect::<Vec<_>>() {
            if let Some((peer, _)) = self.touch(region_id) {
                edit(&peer.region, &mut peer.data);
            }
        }
    }
}

fn region_not_found(region_id: u64) -> errorpb::Error {
    let region_not_found = Some(errorpb::RegionNotFound { region_id });
    errorpb::Error {
        message: format!("region {region_id} not found"),
        region_not_found,
        ..Default::default()
    }
}
