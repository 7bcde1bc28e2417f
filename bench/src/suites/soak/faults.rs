//! What is done to the cluster and to the replica. Each kind of trouble has a loop of its own, so they overlap.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rand::seq::IndexedRandom;
use reqwest::Method;
use serde_json::{Value, json};
use tideline_bench::bank::ACCOUNTS;
use tideline_codec::key;

use super::cluster::{Node, Region};
use super::{Soak, until};

/// In seconds, as are the other ranges. It makes about 60 kills in ten minutes.
const REPLICA_UP: Range<f64> = 1.0..16.0;
const REPLICA_DOWN: Range<f64> = 0.0..2.0;
const TIKV_UP: Range<f64> = 70.0..110.0;
/// From well within an election to well past one.
const TIKV_DOWN: Range<f64> = 0.0..30.0;
const PD_UP: Range<f64> = 40.0..70.0;
const PD_DOWN: Range<f64> = 5.0..15.0;
const BETWEEN_ORDERS: Range<f64> = 1.0..4.0;

impl Soak {
    /// Pauses for some time in `seconds`, or until the run is over. Says whether it goes on.
    async fn pause(&self, seconds: Range<f64>) -> bool {
        let wanted = Duration::from_secs_f64(rand::random_range(seconds));
        let left = self.duration.saturating_sub(self.started.elapsed());
        tokio::time::sleep(wanted.min(left)).await;
        wanted < left
    }

    pub(super) async fn kill_replicas(&self) -> Result<()> {
        while self.pause(REPLICA_UP).await {
            self.kill_replica()?;
            self.count("kills of the replica");
            self.pause(REPLICA_DOWN).await;
            self.start_replica().await?;
        }
        Ok(())
    }

    pub(super) async fn kill_tikvs(&self, tikvs: &mut [Node]) -> Result<()> {
        while self.pause(TIKV_UP).await {
            self.restart(&mut tikvs[rand::random_range(0..tikvs.len())], TIKV_DOWN).await?;
            self.count("kills of a TiKV");
        }
        Ok(())
    }

    /// Kills PD's leader, and has it resign, by turns.
    pub(super) async fn unseat_pds(&self, pds: &mut [Node]) -> Result<()> {
        let mut kills = false;
        while self.pause(PD_UP).await {
            let Ok(leader) = self.api.get("leader").await else { continue };
            let leader =
                pds.iter_mut().find(|pd| leader["name"] == pd.name).context("a stranger leads PD")?;
            kills = !kills;
            if kills {
                self.restart(leader, PD_DOWN).await?;
                self.count("kills of PD's leader");
            } else if self.api.call(Method::POST, "leader/resign", &Value::Null).await.is_ok() {
                self.log(format_args!("{} resigned", leader.name));
                self.count("transfers of PD's leader");
            }
        }
        Ok(())
    }

    async fn restart(&self, node: &mut Node, down: Range<f64>) -> Result<()> {
        node.kill()?;
        self.log(format_args!("killed {}", node.name));
        self.last_outage.set(Some(self.started.elapsed()));
        self.pause(down).await;
        self.log(format_args!("starting {}", node.name));
        node.revive()
    }

    /// Orders splits and leader transfers; PD merges by itself. What is counted is what PD then reports.
    pub(super) async fn move_regions(&self) -> Result<()> {
        let mut leaders: HashMap<u64, u64> = HashMap::new();
        while self.pause(BETWEEN_ORDERS).await {
            let Ok(regions) = self.regions().await else { continue };
            for region in &regions {
                match leaders.insert(region.id, region.leader.store_id) {
                    None if leaders.len() > 1 => self.count("splits"),
                    Some(old) if old != region.leader.store_id => self.count("changes of a region's leader"),
                    None | Some(_) => {}
                }
            }
            let gone = leaders.extract_if(|id, _| regions.iter().all(|region| region.id != *id));
            gone.for_each(|_| self.count("merges"));
            let Some(region) = regions.choose(&mut rand::rng()) else { continue };
            // PD refuses an order for a region that has one, or whose leader is where it should go.
            let _ =
                if rand::random() { self.split(region).await } else { self.transfer_leader(region).await };
        }
        Ok(())
    }

    fn hex_key(&self, account: i64) -> String {
        hex::encode_upper(key::encode(&key::record(self.table_id, &key::int_handle(account))))
    }

    /// The regions that hold accounts. Fails while PD's map of them has a hole.
    pub(super) async fn regions(&self) -> Result<Vec<Region>> {
        let (first, last, mut regions) = (self.hex_key(0), self.hex_key(ACCOUNTS), self.api.regions().await?);
        regions.retain(|region| {
            region.start_key < last && (region.end_key.is_empty() || first < region.end_key)
        });
        regions.sort_by(|left, right| left.start_key.cmp(&right.start_key));
        let is_whole = regions.first().is_some_and(|region| region.start_key <= first)
            && regions.windows(2).all(|pair| pair[0].end_key == pair[1].start_key)
            && regions.last().is_some_and(|region| region.end_key.is_empty() || last <= region.end_key);
        Some(regions).filter(|_| is_whole).context("PD's regions have a hole")
    }

    async fn split(&self, region: &Region) -> Result<Value> {
        let keys = (1..ACCOUNTS).map(|account| self.hex_key(account));
        let inside = Vec::from_iter(keys.filter(|key| region.start_key < *key && *key < region.end_key));
        let mut keys = Vec::from_iter(inside.choose_multiple(&mut rand::rng(), 2));
        ensure!(!keys.is_empty(), "region {} has one account", region.id);
        keys.sort();
        let order = json!({"name": "split-region", "region_id": region.id, "policy": "usekey", "keys": keys});
        self.api.call(Method::POST, "operators", &order).await
    }

    async fn transfer_leader(&self, region: &Region) -> Result<Value> {
        let voters = Vec::from_iter(region.peers.iter().filter(|peer| !peer.is_learner));
        let to = voters.choose(&mut rand::rng()).context("no voter")?.store_id;
        let order = json!({"name": "transfer-leader", "region_id": region.id, "to_store_id": to});
        self.api.call(Method::POST, "operators", &order).await
    }

    /// Kills the replica for good, and sees merges stop until it is detached.
    pub(super) async fn abandon(&self) -> Result<()> {
        /// Long enough for an order under way to end, and then for PD to merge whatever it can.
        const WATCH: Duration = Duration::from_secs(20);
        self.kill_replica()?;
        tokio::time::sleep(WATCH).await;
        let is_split = async || {
            let regions = self.regions().await?;
            Ok(regions.len() > 1 || self.split(&regions[0]).await.map(|_| false)?)
        };
        until("a split", is_split).await?;
        let before = self.regions().await?.len();
        tokio::time::sleep(2 * WATCH).await;
        let after = self.regions().await?.len();
        self.log(format_args!("beside a dead replica, {before} regions became {after} in {:?}", 2 * WATCH));
        ensure!(after > 1, "the dead replica held up no merge, so none can be seen to resume");
        let began = self.started.elapsed();
        self.command(&["detach", "--yes", "--pd", &self.pd]).await?;
        until("the regions to merge", async || Ok(self.regions().await?.len() == 1)).await?;
        self.log(format_args!(
            "they were one region {:.0?} after `detach` began",
            self.started.elapsed() - began
        ));
        Ok(())
    }
}
