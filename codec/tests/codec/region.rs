//! Region commands, and the ways in which they fail at apply.

use tideline_codec::region::{change_peers, check_epoch, conf_state, merged, split};
use tideline_proto::eraftpb::ConfChangeType::{self, AddLearnerNode, AddNode, RemoveNode};
use tideline_proto::metapb::PeerRole::{self, Learner, Voter};
use tideline_proto::metapb::{Peer, Region, RegionEpoch};
use tideline_proto::raft_cmdpb::{
    AdminCmdType, AdminRequest, BatchSplitRequest, ChangePeerRequest, RaftCmdRequest, RaftRequestHeader,
    SplitRequest,
};

fn peer(id: u64, role: PeerRole) -> Peer {
    Peer { id, store_id: id, role: role.into(), is_witness: false }
}

fn region() -> Region {
    let region_epoch = Some(RegionEpoch { conf_ver: 5, version: 5 });
    let peers = vec![peer(1, Voter), peer(2, Voter), peer(3, Learner)];
    Region { id: 1, start_key: "b".into(), end_key: "y".into(), region_epoch, peers, ..Region::default() }
}

fn split_at(keys: &[&'static str], right_derive: bool) -> BatchSplitRequest {
    let request = |(new_region_id, &key): (u64, &&'static str)| SplitRequest {
        split_key: key.into(),
        new_region_id,
        new_peer_ids: vec![7, 8, 9],
        right_derive,
    };
    BatchSplitRequest { requests: (10..).zip(keys).map(request).collect(), right_derive }
}

fn change(kind: ConfChangeType, id: u64, role: PeerRole) -> ChangePeerRequest {
    ChangePeerRequest { change_type: kind.into(), peer: Some(peer(id, role)) }
}

#[test]
fn a_split_and_its_merges_cover_the_same_range() {
    for (right_derive, ids) in [(true, [10, 11, 1]), (false, [1, 10, 11])] {
        let parts = split(&region(), &split_at(&["f", "m"], right_derive)).unwrap();
        assert!(parts.iter().map(|part| part.id).eq(ids));
        assert_eq!((&parts[1].start_key[..], &parts[1].end_key[..]), (&b"f"[..], &b"m"[..]));
        assert_eq!(parts[1].peers[2], Peer { id: 9, ..peer(3, Learner) });
        assert!(merged(&parts[0], &parts[2]).is_err());
        let whole = merged(&merged(&parts[1], &parts[0]).unwrap(), &parts[2]).unwrap();
        assert_eq!((whole.start_key, whole.end_key), (region().start_key, region().end_key));
        assert_eq!(whole.region_epoch, Some(RegionEpoch { conf_ver: 5, version: 9 }));
    }
    for keys in [&[][..], &[""], &["b"], &["y"], &["m", "f"], &["f", "f"]] {
        assert!(split(&region(), &split_at(keys, true)).is_err(), "{keys:?}");
    }
}

#[test]
fn a_joint_change_swaps_roles_in_two_steps() {
    let joint =
        change_peers(&region(), &[change(AddNode, 3, Voter), change(AddLearnerNode, 2, Learner)]).unwrap();
    let state = conf_state(&joint);
    assert_eq!((state.voters, state.voters_outgoing, state.learners_next), (vec![1, 3], vec![1, 2], vec![2]));
    assert!(change_peers(&joint, &[change(AddLearnerNode, 4, Learner)]).is_err());
    let left = change_peers(&joint, &[]).unwrap();
    assert_eq!(left.peers, [peer(1, Voter), peer(2, Learner), peer(3, Voter)]);
    assert_eq!((left.region_epoch.unwrap().conf_ver, conf_state(&left).voters_outgoing), (9, vec![]));
    assert_eq!(change_peers(&left, &[change(RemoveNode, 2, Learner)]).unwrap().peers.len(), 2);
}

#[test]
fn impossible_conf_changes_fail() {
    for changes in [
        vec![],
        vec![change(AddNode, 1, Voter)],
        vec![change(AddLearnerNode, 3, Learner)],
        vec![change(RemoveNode, 4, Voter)],
        vec![change(RemoveNode, 3, Voter)],
        vec![change(AddNode, 4, Voter), change(RemoveNode, 1, Voter)],
    ] {
        assert!(change_peers(&region(), &changes).is_err(), "{changes:?}");
    }
}

#[test]
fn each_kind_of_command_checks_its_own_parts_of_the_epoch() {
    for (admin, passes) in [
        (None, [true, false, true]),
        (Some(AdminCmdType::ChangePeerV2), [true, true, false]),
        (Some(AdminCmdType::BatchSplit), [true, false, false]),
        (Some(AdminCmdType::CompactLog), [true, true, true]),
    ] {
        let outcomes = [(5, 5), (5, 6), (4, 5)].map(|(conf_ver, version)| {
            let header = RaftRequestHeader {
                region_epoch: Some(RegionEpoch { conf_ver, version }),
                ..Default::default()
            };
            let admin_request =
                admin.map(|kind| AdminRequest { cmd_type: kind.into(), ..Default::default() });
            check_epoch(&RaftCmdRequest { header: Some(header), requests: vec![], admin_request }, &region())
                .is_ok()
        });
        assert_eq!(outcomes, passes, "{admin:?}");
    }
}
