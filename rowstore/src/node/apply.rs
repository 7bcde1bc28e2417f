//! Applying committed entries to a region's data and to its place among the others.

use bytes::Bytes;
use prost::Message;
use raft::eraftpb::{Entry, EntryType};
use tideline_codec::region;
use tideline_proto::eraftpb;
use tideline_proto::raft_cmdpb::{
    AdminCmdType, AdminRequest, BatchSplitRequest, ChangePeerV2Request, RaftCmdRequest, Request,
};

use super::Node;
use super::peer::Peer;
use super::propose::conf_change;
use crate::engine::Cf;

pub type Failure = Box<dyn std::error::Error>;

impl Node {
    pub(super) fn apply(&mut self, peer: &mut Peer, entry: &Entry) {
        // Every replica fails alike, and as in TiKV a failed entry moves only the applied index.
        if let Err(cause) = self.execute(peer, entry) {
            tracing::error!(region = peer.region.id, index = entry.index, cause, "an entry failed");
        }
        peer.applied_index = entry.index;
        peer.finish_proposal(entry.index, entry.term);
    }

    fn execute(&mut self, peer: &mut Peer, entry: &Entry) -> Result<(), Failure> {
        let command = RaftCmdRequest::decode(match entry.entry_type {
            // A new leader's first entry.
            EntryType::EntryNormal if entry.data.is_empty() => return Ok(()),
            EntryType::EntryNormal => entry.data.clone(),
            EntryType::EntryConfChangeV2 => eraftpb::ConfChangeV2::decode(entry.data.clone())?.context,
            EntryType::EntryConfChange => {
                return Err("no embedded store proposes the older conf change".into());
            }
        })?;
        region::check_epoch(&command, &peer.region)?;
        match command.admin_request {
            Some(admin) => self.execute_admin(peer, admin, entry.index),
            None => command.requests.iter().try_for_each(|request| peer.write(request)),
        }
    }

    fn execute_admin(&mut self, peer: &mut Peer, admin: AdminRequest, index: u64) -> Result<(), Failure> {
        peer.last_admin_index = index;
        match admin.cmd_type() {
            AdminCmdType::BatchSplit => self.split(peer, &admin.splits.unwrap_or_default())?,
            AdminCmdType::ChangePeerV2 => peer.change_peers(&admin.change_peer_v2.unwrap_or_default())?,
            AdminCmdType::CompactLog => {
                peer.raft.mut_store().compact(admin.compact_log.unwrap_or_default().compact_index)
            }
            AdminCmdType::PrepareMerge => peer.start_merging(admin.prepare_merge.unwrap_or_default(), index),
            AdminCmdType::CommitMerge => self.commit_merge(peer, admin.commit_merge.unwrap_or_default())?,
            AdminCmdType::RollbackMerge => peer.stop_merging(),
            other @ (AdminCmdType::InvalidAdmin
            | AdminCmdType::ChangePeer
            | AdminCmdType::Split
            | AdminCmdType::TransferLeader
            | AdminCmdType::ComputeHash
            | AdminCmdType::VerifyHash
            | AdminCmdType::PrepareFlashback
            | AdminCmdType::FinishFlashback
            | AdminCmdType::BatchSwitchWitness
            | AdminCmdType::UpdateGcPeer) => {
                return Err(format!("no embedded store proposes {other:?}").into());
            }
        }
        Ok(())
    }

    fn split(&mut self, parent: &mut Peer, request: &BatchSplitRequest) -> Result<(), Failure> {
        let parts = region::split(&parent.region, request)?;
        // From the right, so that each part's pages move once.
        for part in parts.into_iter().rev() {
            if part.id == parent.region.id {
                self.starts.insert(part.start_key.clone(), part.id);
                parent.set_region(part);
                continue;
            }
            let data = parent.data.take(&part.start_key, &part.end_key);
            let locks = parent.pessimistic_locks.take(&part.start_key, &part.end_key);
            let mut child = Peer::new(self.shared.store_id, part, data);
            if parent.is_leader() {
                child.pessimistic_locks = locks;
                child.campaign(&mut self.shared);
            }
            self.insert(child);
        }
        Ok(())
    }
}

impl Peer {
    fn write(&mut self, request: &Request) -> Result<(), Failure> {
        let (cf, key, value) = match (&request.put, &request.delete) {
            (Some(put), _) => (&put.cf, &put.key, Some(&put.value)),
            (None, Some(delete)) => (&delete.cf, &delete.key, None),
            (None, None) => return Err("embedded stores propose only puts and deletes".into()),
        };
        let cf = Cf::named(cf).ok_or("unknown column family")?;
        if cf == Cf::Lock {
            self.pessimistic_locks.delete(key);
        }
        match value {
            Some(value) => self.data[cf].put(key, value),
            None => self.data[cf].delete(key),
        }
        Ok(())
    }

    fn change_peers(&mut self, request: &ChangePeerV2Request) -> Result<(), Failure> {
        let changed = region::change_peers(&self.region, &request.changes)?;
        self.raft.apply_conf_change(&conf_change(request, Bytes::new()))?;
        self.set_region(changed);
        // Raft has just sent a new peer an append, but only a heartbeat creates it.
        self.raft.ping();
        Ok(())
    }
}
