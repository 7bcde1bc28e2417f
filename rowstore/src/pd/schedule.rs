//! The next step that brings a region closer to the placement rules.
//!
//! A region is first split at the rules' bounds. Then each rule claims the peers that suit it; one
//! that is short gets a learner, which a voter rule promotes once it has caught up. Last, peers that
//! no rule claims are removed.

use bytes::Bytes;
use tideline_proto::eraftpb::ConfChangeType;
use tideline_proto::metapb::{Peer, PeerRole, Region, StoreState};
use tideline_proto::pdpb::{self, RegionHeartbeatResponse};

use super::cluster::{Cluster, Report};
use super::rules::{Role, Rules};

/// What a region's leader can be told to do.
pub enum Order {
    /// At these encoded keys.
    Split(Vec<Bytes>),
    AddLearner {
        store_id: u64,
    },
    Promote(Peer),
    Remove(Peer),
    TransferLeader(Peer),
    MergeInto(Region),
}

impl Order {
    pub(super) fn into_response(self, alloc_id: impl FnOnce() -> u64) -> RegionHeartbeatResponse {
        let mut response = RegionHeartbeatResponse::default();
        let change = |change_type: ConfChangeType, peer| {
            let changes = vec![pdpb::ChangePeer { peer: Some(peer), change_type: change_type.into() }];
            Some(pdpb::ChangePeerV2 { changes })
        };
        match self {
            Self::Split(keys) => {
                response.split_region =
                    Some(pdpb::SplitRegion { policy: pdpb::CheckPolicy::Usekey.into(), keys });
            }
            Self::AddLearner { store_id } => {
                let peer =
                    Peer { id: alloc_id(), store_id, role: PeerRole::Learner.into(), is_witness: false };
                response.change_peer_v2 = change(ConfChangeType::AddLearnerNode, peer);
            }
            Self::Promote(peer) => {
                response.change_peer_v2 =
                    change(ConfChangeType::AddNode, Peer { role: PeerRole::Voter.into(), ..peer });
            }
            Self::Remove(peer) => response.change_peer_v2 = change(ConfChangeType::RemoveNode, peer),
            Self::TransferLeader(peer) => {
                response.transfer_leader = Some(pdpb::TransferLeader { peer: Some(peer) })
            }
            Self::MergeInto(target) => response.merge = Some(pdpb::Merge { target: Some(target) }),
        }
        response
    }
}

pub fn next_order(report: &Report, cluster: &Cluster, rules: &Rules) -> Option<Order> {
    let Report { region, leader, pending_peers, .. } = report;
    let bounds = rules.bounds_inside(region);
    if !bounds.is_empty() {
        return Some(Order::Split(bounds));
    }
    let is_learner = |peer: &Peer| peer.role() == PeerRole::Learner;
    let is_leaving =
        |peer: &Peer| cluster.store(peer.store_id).is_ok_and(|store| store.meta.state() != StoreState::Up);
    let mut unclaimed = region.peers.clone();
    unclaimed.sort_by_key(|peer| (is_leaving(peer), is_learner(peer), Some(*peer) != *leader));
    let mut settled = true;
    for rule in rules.in_force_at(&region.start_key) {
        let wants_voters = rule.role != Role::Learner;
        let suits = |peer: &mut Peer| {
            (wants_voters || is_learner(peer))
                && cluster.store(peer.store_id).is_ok_and(|store| rule.matches(&store.meta))
        };
        let claimed: Vec<Peer> = unclaimed.extract_if(.., suits).take(rule.count).collect();
        if claimed.len() < rule.count || claimed.iter().any(is_leaving) {
            let candidates = cluster.stores().filter(|store| {
                let is_free = region.peers.iter().all(|peer| peer.store_id != store.meta.id);
                is_free && store.takes_new_peers() && rule.matches(&store.meta)
            });
            if let Some(store) = candidates.min_by_key(|store| store.stats.region_count) {
                return Some(Order::AddLearner { store_id: store.meta.id });
            }
        }
        for peer in claimed.into_iter().filter(|peer| wants_voters && is_learner(peer)) {
            if !pending_peers.contains(&peer) {
                return Some(Order::Promote(peer));
            }
            settled = false;
        }
    }
    // A voter stays until the one that replaces it can vote.
    let orphan = unclaimed.iter().find(|peer| settled || is_learner(peer))?;
    if Some(*orphan) != *leader {
        return Some(Order::Remove(*orphan));
    }
    region
        .peers
        .iter()
        .find(|peer| !is_learner(peer) && !unclaimed.contains(peer))
        .copied()
        .map(Order::TransferLeader)
}
