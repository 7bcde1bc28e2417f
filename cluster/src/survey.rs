//! What kind of cluster this is, and whether a replica can join it. Nothing here changes anything.
//!
//! PD does not say which engine or key format the stores use. Each TiKV's status address does.

use std::time::Duration;

use serde::Deserialize;
use tideline_proto::kvrpcpb::StoreSafeTsRequest;
use tideline_proto::metapb::Store;
use tonic::Code;

use crate::pd::answer_of;
use crate::routing::store_client;
use crate::{Error, Pd, Result, rules};

/// A status address behind a firewall delays a start by this much.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

/// How a TiKV keeps its data.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Storage {
    /// `raft-kv` for the first raftstore.
    pub engine: String,
    /// 1, or 2 for keys with a keyspace prefix.
    pub api_version: u8,
}

/// What PD knows of the regions that overlap a range.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct RangeSize {
    /// How many they are.
    #[serde(rename = "count")]
    pub regions: u64,
    /// Their approximate size before compression, old versions included.
    #[serde(rename = "storage_size")]
    pub mebibytes: u64,
}

impl Storage {
    /// Refuses what a replica cannot follow.
    pub fn check(&self) -> Result<()> {
        let Self { engine, api_version } = self;
        Err(Error::Refused(match (engine.as_str(), api_version) {
            ("raft-kv", 1) => return Ok(()),
            ("raft-kv", _) => format!(
                "the cluster uses API v{api_version} (storage.api-version), whose keyspaces Tideline cannot read"
            ),
            ("raft-kv2" | "partitioned-raft-kv", _) => format!(
                "the cluster uses raftstore v2 (storage.engine = {engine}), whose snapshots Tideline cannot read"
            ),
            _ => format!("the cluster uses storage.engine = {engine}, which Tideline does not know"),
        }))
    }
}

/// Whether a store is a TiKV, rather than a TiFlash or a replica.
pub fn is_tikv(store: &Store) -> bool {
    matches!(rules::label(store, "engine"), None | Some("" | "tikv"))
}

/// The cluster's version is the lowest of its stores', ours included, and it gates TiKV's features. So we
/// claim that of the newest TiKV.
pub fn version_to_mirror(stores: &[Store]) -> Result<String> {
    if stores.iter().any(|store| rules::label(store, "engine") == Some("tiflash_compute")) {
        let why = "the cluster runs disaggregated TiFlash, whose compute nodes would send their queries to this replica";
        return Err(Error::Refused(why.into()));
    }
    let tikvs = stores.iter().filter(|store| is_tikv(store));
    let versions =
        tikvs.filter_map(|store| semver::Version::parse(store.version.trim_start_matches('v')).ok());
    let newest =
        versions.max().ok_or_else(|| Error::Refused("no TiKV in the cluster reports a version".into()))?;
    Ok(newest.to_string())
}

impl Pd {
    /// PD's own version.
    pub async fn version(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Reply {
            version: String,
        }
        Ok(self.get::<Reply>("version").await?.version)
    }

    /// Refuses the settings under which PD would not register a replica's store.
    pub async fn check_placement(&self) -> Result<()> {
        let settings: serde_json::Value = self.get("config/replicate").await?;
        let why = if settings["enable-placement-rules"] == "false" {
            "PD has enable-placement-rules off, and a replica gets its data by placement rules"
        } else if settings["strictly-match-label"] == "true" {
            "PD has strictly-match-label on, and would refuse the labels of a replica's store"
        } else {
            return Ok(());
        };
        Err(Error::Refused(why.into()))
    }

    /// The size of a physical table's rows.
    pub async fn table_size(&self, table_id: i64) -> Result<RangeSize> {
        let escape = |key: Vec<u8>| key.iter().map(|byte| format!("%{byte:02X}")).collect::<String>();
        let [start, end] = rules::bounds(table_id).map(escape);
        self.get(&format!("stats/region?start_key={start}&end_key={end}")).await
    }

    /// Fails unless a store answers at the address that we would read from.
    pub async fn reach(&self, store: &Store) -> Result<()> {
        let mut client = store_client(self.security(), &store.address)?;
        let call = async {
            match client.get_store_safe_ts(StoreSafeTsRequest::default()).await {
                Err(status) if status.code() != Code::Unimplemented => Err(status),
                Ok(_) | Err(_) => Ok(()),
            }
        };
        answer_of(format!("store {} at {}", store.id, store.address), call).await
    }

    /// The storage settings of the first TiKV that tells. A cluster's stores all have the same.
    pub async fn storage(&self, stores: &[Store]) -> Result<Storage> {
        let tikvs = stores.iter().filter(|store| is_tikv(store) && !store.status_address.is_empty());
        let asked: Vec<_> = tikvs.map(|store| Box::pin(self.storage_at(&store.status_address))).collect();
        if asked.is_empty() {
            return Err(Error::Unavailable("no TiKV has a status address".into()));
        }
        Ok(futures::future::select_ok(asked).await?.0)
    }

    async fn storage_at(&self, address: &str) -> Result<Storage> {
        #[derive(Deserialize)]
        struct Reply {
            storage: Storage,
        }
        let request = self.http.get(self.security().url(address)? + "/config").timeout(STATUS_TIMEOUT);
        let reply = async { request.send().await?.error_for_status()?.json::<Reply>().await }.await;
        Ok(reply
            .map_err(|error| Error::unreachable(format!("TiKV's status address {address}"), &error))?
            .storage)
    }
}

#[cfg(test)]
mod tests {
    use tideline_proto::metapb::StoreLabel;

    use super::*;

    fn store(version: &str, engine: Option<&str>) -> Store {
        let labels = engine.map(|engine| StoreLabel { key: "engine".into(), value: engine.into() });
        Store { version: version.into(), labels: labels.into_iter().collect(), ..Store::default() }
    }

    #[test]
    fn we_claim_the_version_of_the_newest_tikv() {
        let stores = [store("8.5.10", None), store("v8.5.9", None), store("9.0.0", Some("tiflash"))];
        assert_eq!(version_to_mirror(&stores).unwrap(), "8.5.10");
    }

    #[test]
    fn disaggregated_tiflash_is_refused() {
        let stores = [store("8.5.0", None), store("8.5.0", Some("tiflash_compute"))];
        assert!(version_to_mirror(&stores).unwrap_err().to_string().contains("disaggregated"));
    }
}
