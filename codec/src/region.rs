//! What a Raft command does to a region's range, peers and epoch.
//!
//! A committed command can still fail when it is applied, and every replica must fail the same ones. These
//! functions are pure, and an error from one means just that: the entry changes nothing.

use tideline_proto::eraftpb::{ConfChangeType, ConfState};
use tideline_proto::metapb::{Peer, PeerRole, Region, RegionEpoch};
use tideline_proto::raft_cmdpb::{AdminCmdType, BatchSplitRequest, ChangePeerRequest, RaftCmdRequest};

use crate::Result;
use crate::error::{bail, ensure, error};

/// Whether `epoch` is behind `other` in either part.
pub fn is_stale(epoch: &RegionEpoch, other: &RegionEpoch) -> bool {
    epoch.version < other.version || epoch.conf_ver < other.conf_ver
}

/// Whether an encoded key is in the region.
pub fn contains(region: &Region, key: &[u8]) -> bool {
    *region.start_key <= *key && (region.end_key.is_empty() || *key < *region.end_key)
}

/// Fails if the command was proposed under another epoch, in the parts that matter to its kind.
///
/// An unknown admin command passes, so that the caller stops at it instead of skipping it.
pub fn check_epoch(command: &RaftCmdRequest, region: &Region) -> Result<()> {
    let (version_matters, conf_ver_matters) = match &command.admin_request {
        None => (true, false),
        Some(admin) => AdminCmdType::try_from(admin.cmd_type).map_or((false, false), epoch_parts_checked),
    };
    if !version_matters && !conf_ver_matters {
        return Ok(());
    }
    let Some(theirs) = command.header.as_ref().and_then(|header| header.region_epoch) else {
        bail!("the command has no epoch");
    };
    let ours = epoch(region);
    let differs = (version_matters && theirs.version != ours.version)
        || (conf_ver_matters && theirs.conf_ver != ours.conf_ver);
    ensure!(!differs, "the command is for {theirs:?}, and region {} is at {ours:?}", region.id);
    Ok(())
}

/// Whether `version` is checked, and whether `conf_ver` is.
fn epoch_parts_checked(command: AdminCmdType) -> (bool, bool) {
    use AdminCmdType::*;
    match command {
        InvalidAdmin | CompactLog | TransferLeader | ComputeHash | VerifyHash | UpdateGcPeer => {
            (false, false)
        }
        ChangePeer | ChangePeerV2 | BatchSwitchWitness => (false, true),
        Split | BatchSplit | PrepareMerge | CommitMerge | RollbackMerge => (true, true),
        PrepareFlashback | FinishFlashback => (true, true),
    }
}

/// The parts of a split region, in key order. The last keeps its id under `right_derive`, else the first.
pub fn split(region: &Region, split: &BatchSplitRequest) -> Result<Vec<Region>> {
    ensure!(!split.requests.is_empty(), "a split has no keys");
    let mut parent = region.clone();
    let version = &mut parent.region_epoch.get_or_insert_default().version;
    *version = version.saturating_add(split.requests.len() as u64);

    let mut parts = Vec::with_capacity(split.requests.len() + 1);
    let mut bounds = vec![&region.start_key];
    for request in &split.requests {
        let key = &request.split_key;
        let in_order = bounds.last().is_some_and(|&previous| previous < key) && contains(region, key);
        ensure!(in_order, "a split key is out of order or not inside region {}", region.id);
        let (ids, peers) = (request.new_peer_ids.len(), region.peers.len());
        ensure!(ids == peers, "a split names {ids} new peers for a region that has {peers}");
        let peers = region.peers.iter().zip(&request.new_peer_ids).map(|(peer, &id)| Peer { id, ..*peer });
        parts.push(Region { id: request.new_region_id, peers: peers.collect(), ..parent.clone() });
        bounds.push(key);
    }
    bounds.push(&region.end_key);
    parts.insert(if split.right_derive { parts.len() } else { 0 }, parent);
    for (part, range) in parts.iter_mut().zip(bounds.windows(2)) {
        (part.start_key, part.end_key) = (range[0].clone(), range[1].clone());
    }
    Ok(parts)
}

/// The region after a conf change. One change is simple, several enter the joint state, and none leaves it.
pub fn change_peers(region: &Region, changes: &[ChangePeerRequest]) -> Result<Region> {
    let mut changed = region.clone();
    let count = if changes.is_empty() {
        leave_joint(&mut changed.peers)?
    } else {
        ensure!(!is_joint(region), "region {} is still in a joint state", region.id);
        changes.iter().try_for_each(|change| change_peer(&mut changed.peers, change, changes.len() > 1))?;
        changes.len()
    };
    let conf_ver = &mut changed.region_epoch.get_or_insert_default().conf_ver;
    *conf_ver = conf_ver.saturating_add(count as u64);
    Ok(changed)
}

fn change_peer(peers: &mut Vec<Peer>, change: &ChangePeerRequest, joint: bool) -> Result<()> {
    use ConfChangeType::{AddLearnerNode, AddNode, RemoveNode};
    let kind =
        ConfChangeType::try_from(change.change_type).map_err(|unknown| error!("conf change: {unknown}"))?;
    let Some(peer) = change.peer else { bail!("a conf change names no peer") };
    let (promoted, demoted) = if joint {
        (PeerRole::IncomingVoter, PeerRole::DemotingVoter)
    } else {
        (PeerRole::Voter, PeerRole::Learner)
    };
    let Some(position) = peers.iter().position(|other| other.store_id == peer.store_id) else {
        let role = match kind {
            AddNode => promoted,
            AddLearnerNode => PeerRole::Learner,
            RemoveNode => bail!("store {} has no peer to remove", peer.store_id),
        };
        peers.push(Peer { role: role.into(), ..peer });
        return Ok(());
    };
    let present = &mut peers[position];
    ensure!(present.id == peer.id, "store {} has peer {}, not {}", peer.store_id, present.id, peer.id);
    match (kind, present.role()) {
        (AddNode, PeerRole::Learner) => present.set_role(promoted),
        (AddLearnerNode, PeerRole::Voter) => present.set_role(demoted),
        (AddNode | AddLearnerNode, role) => bail!("peer {} is already a {role:?}", peer.id),
        (RemoveNode, role) => {
            ensure!(*present == peer, "the removal of {peer:?} does not match {present:?}");
            ensure!(
                !joint || role == PeerRole::Learner,
                "voter {} must be demoted before its removal",
                peer.id
            );
            peers.remove(position);
        }
    }
    Ok(())
}

/// Settles the roles, and returns how many changed.
fn leave_joint(peers: &mut [Peer]) -> Result<usize> {
    let mut count = 0;
    for peer in peers {
        match peer.role() {
            PeerRole::IncomingVoter => peer.set_role(PeerRole::Voter),
            PeerRole::DemotingVoter => peer.set_role(PeerRole::Learner),
            PeerRole::Voter | PeerRole::Learner => continue,
        }
        count += 1;
    }
    ensure!(count > 0, "the region is not in a joint state");
    Ok(count)
}

fn is_joint(region: &Region) -> bool {
    region.peers.iter().any(|peer| matches!(peer.role(), PeerRole::IncomingVoter | PeerRole::DemotingVoter))
}

/// The region's peers as Raft sees them.
pub fn conf_state(region: &Region) -> ConfState {
    use PeerRole::{DemotingVoter, IncomingVoter, Learner, Voter};
    let ids = |roles: &[PeerRole]| {
        region.peers.iter().filter(|peer| roles.contains(&peer.role())).map(|peer| peer.id).collect()
    };
    ConfState {
        voters: ids(&[Voter, IncomingVoter]),
        learners: ids(&[Learner]),
        voters_outgoing: if is_joint(region) { ids(&[Voter, DemotingVoter]) } else { Vec::new() },
        learners_next: ids(&[DemotingVoter]),
        auto_leave: false,
    }
}

/// The target after it has taken over its neighbour `source`.
pub fn merged(target: &Region, source: &Region) -> Result<Region> {
    let precedes =
        |left: &Region, right: &Region| !left.end_key.is_empty() && left.end_key == right.start_key;
    let mut merged = target.clone();
    if precedes(target, source) {
        merged.end_key = source.end_key.clone();
    } else {
        ensure!(precedes(source, target), "regions {} and {} are not neighbours", source.id, target.id);
        merged.start_key = source.start_key.clone();
    }
    let version = epoch(target).version.max(epoch(source).version).saturating_add(1);
    merged.region_epoch.get_or_insert_default().version = version;
    Ok(merged)
}

fn epoch(region: &Region) -> RegionEpoch {
    region.region_epoch.unwrap_or_default()
}
