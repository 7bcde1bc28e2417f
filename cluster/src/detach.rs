//! Takes one replica set out of the cluster, with only PD's help.
//!
//! ```text
//! fence its stores ─▶ delete its rules ─▶ wait until they hold no peer ─▶ remove them
//! ```
//!
//! The fence is an exclusive label that no rule names. PD refuses a rule that matches no store, so a replica
//! that still runs cannot put its rules back. Every step can be repeated: a detach that was cut short is
//! finished by another.

use std::time::Duration;

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;
use tideline_proto::metapb::Store;
use tideline_safets::RegionId;
use tokio::time::{Instant, sleep};

use crate::pd::LONE_PD_BUDGET;
use crate::rules::{self, ReplicaSet};
use crate::{Error, Pd, Result};

/// A replica reports every 10 s, and one report may be lost to a change of PD's leader.
pub const MIN_SILENCE: Duration = Duration::from_secs(30);
const FENCE_LABEL: &str = "$tideline-detached";
const POLL: Duration = Duration::from_millis(500);
/// PD's default is 30, at which 10,000 peers would take over five hours to go.
const REMOVALS_PER_MINUTE: u32 = 6000;
/// A wait in which nothing changes for this long is given up.
const STALL: Duration = Duration::from_secs(600);

/// What a replica set has in PD.
#[derive(Debug)]
pub struct Footprint {
    /// How many placement rules.
    pub rules: usize,
    /// Its stores, each with the number of its peers.
    pub stores: Vec<(Store, u64)>,
}

/// Whether a detach of this store has begun.
pub fn is_fenced(store: &Store) -> bool {
    rules::label(store, FENCE_LABEL).is_some()
}

impl Pd {
    /// The stores of `set` that have not been removed, in id order.
    pub async fn stores_of(&self, set: &ReplicaSet) -> Result<Vec<Store>> {
        let mut stores = self.stores().await?;
        stores.retain(|store| ReplicaSet::of(store).as_ref() == Some(set));
        stores.sort_by_key(|store| store.id);
        Ok(stores)
    }

    /// What [`Self::detach`] would remove.
    pub async fn footprint(&self, set: &ReplicaSet) -> Result<Footprint> {
        let mut stores = Vec::new();
        for store in self.stores_of(set).await? {
            let peers = self.peer_count(store.id).await?;
            stores.push((store, peers));
        }
        Ok(Footprint { rules: self.rule_count(set).await?, stores })
    }

    /// Removes the rules, the peers and the stores of `set`, and tells `report` how it goes.
    pub async fn detach(&self, set: &ReplicaSet, report: impl Fn(String)) -> Result<()> {
        let ids: Vec<u64> = self.stores_of(set).await?.iter().map(|store| store.id).collect();
        for id in &ids {
            let fence = ("label", json!({FENCE_LABEL: "true"}));
            let haste = ("limit", json!({"type": "remove-peer", "rate": REMOVALS_PER_MINUTE}));
            for (setting, body) in [fence, haste] {
                // PD refuses these under some of its settings, and that must not keep a dead replica in.
                if let Err(error) =
                    self.http(Method::POST, &format!("store/{id}/{setting}"), Some(body.to_string())).await
                {
                    report(format!("going on without the {setting} of store {id}: {error}"));
                }
            }
        }
        self.remove_rules(set).await?;
        report(format!("deleted the rule group {}", set.group()));
        for id in &ids {
            let peers = || async { self.cancel_a_merge(*id).await.and(self.peer_count(*id).await) };
            count_down(&format!("peers left on store {id}"), peers, &report).await?;
            // Without `force`, PD up to 8.5 keeps even an empty store while it has few TiKVs.
            let removal = self.http(Method::DELETE, &format!("store/{id}?force=true"), None).await;
            if removal.is_err() && self.stores_left(&[*id]).await? > 0 {
                return removal.map(drop);
            }
        }
        count_down("stores left for PD to remove", || self.stores_left(&ids), &report).await
    }

    /// Waits until a store of `set` reports, comes or goes, and says whether `silence` passed first.
    ///
    /// The silence is timed here and PD must answer throughout, since its record of the last heartbeat falls
    /// behind when its leader changes.
    pub async fn stays_silent(&self, set: &ReplicaSet, silence: Duration) -> Result<bool> {
        let heartbeats = || async {
            let stores = self.stores_of(set).await?;
            Ok::<Vec<_>, Error>(stores.iter().map(|store| (store.id, store.last_heartbeat)).collect())
        };
        let first = heartbeats().await?;
        let (mut silent, mut looked_at) = (Duration::ZERO, Instant::now());
        while silent < silence {
            sleep(POLL).await;
            if heartbeats().await? != first {
                return Ok(false);
            }
            // Time in which PD was slow, or this process was suspended, is no evidence. After an election
            // the replica has to find PD again, so the silence starts anew.
            let gap = std::mem::replace(&mut looked_at, Instant::now()).elapsed();
            silent = if gap > LONE_PD_BUDGET { Duration::ZERO } else { silent + gap.min(2 * POLL) };
        }
        Ok(true)
    }

    /// A merge waits for a dead learner, for ten minutes, and PD gives a region one order at a time. So a merge
    /// that includes one of the store's peers has to give way. PD orders it again once the peer is gone.
    async fn cancel_a_merge(&self, store_id: u64) -> Result<()> {
        let orders: Option<Vec<String>> = self.get("operators").await?;
        for id in orders.iter().flatten().filter_map(|order| merging_region(order)) {
            let peers = self.region(id).await?.unwrap_or_default().peers;
            if peers.iter().any(|peer| peer.store_id == store_id) {
                return self.http(Method::DELETE, &format!("operators/{id}"), None).await.map(drop);
            }
        }
        Ok(())
    }

    async fn peer_count(&self, store_id: u64) -> Result<u64> {
        #[derive(Deserialize)]
        struct Reply {
            status: Status,
        }
        #[derive(Deserialize)]
        struct Status {
            #[serde(default)]
            region_count: u64,
        }
        Ok(self.get::<Reply>(&format!("store/{store_id}")).await?.status.region_count)
    }

    async fn stores_left(&self, ids: &[u64]) -> Result<u64> {
        Ok(self.stores().await?.iter().filter(|store| ids.contains(&store.id)).count() as u64)
    }
}

/// The region of an operator as PD prints it, if that is one of the two of a merge.
fn merging_region(operator: &str) -> Option<RegionId> {
    let (name, rest) = operator.split_once(", region:")?;
    rest.split_once('(').filter(|_| name.contains("merge-region"))?.0.parse().ok().map(RegionId)
}

/// Waits until `count` gives zero, through outages of PD, for as long as it keeps falling.
async fn count_down<F>(what: &str, count: impl Fn() -> F, report: &impl Fn(String)) -> Result<()>
where
    F: Future<Output = Result<u64>>,
{
    let (mut lowest, mut fell_at) = (u64::MAX, Instant::now());
    loop {
        let stalled = fell_at.elapsed() > STALL;
        match count().await {
            Ok(0) => return Ok(()),
            Ok(left) if left < lowest => {
                (lowest, fell_at) = (left, Instant::now());
                report(format!("{what}: {left}"));
            }
            Ok(left) if stalled => {
                return Err(Error::Unavailable(format!(
                    "{what}: still {left} after {STALL:?}. PD removes a peer only while its scheduling is on \
                     and the region's voters are healthy; detach again to go on"
                )));
            }
            Ok(_) => {}
            Err(Error::Unavailable(_)) if !stalled => {}
            Err(error) => return Err(error),
        }
        sleep(POLL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_real_pds_operators_only_merges_are_picked() {
        let merge = "merge-region {merge: region 3001 to 3006} (kind:merge, region:3006(67, 6), createAt:";
        let split =
            "admin-split-region {split: region 2091 use policy USEKEY} (kind:admin, region:2091(62, 6)";
        assert_eq!([merge, split].map(merging_region), [Some(RegionId(3006)), None]);
    }
}
