//! The labels and placement rules that bring a replica set its learner peers, and nothing else.
//!
//! `engine=tiflash` keeps voters, follower reads and TiDB's GC away from the store. `engine_role=write`
//! keeps TiDB's queries away. `$tideline=<set>` is exclusive, so only rules that name it match the store.
//! Each set has a rule group of its own, which it replaces whole.

use std::time::Duration;

use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tideline_codec::key;
use tideline_proto::metapb::{Store, StoreLabel};

use crate::pd::Leader;
use crate::{Error, Pd, Result};

const ENGINE: (&str, &str) = ("engine", "tiflash");
const ENGINE_ROLE: (&str, &str) = ("engine_role", "write");
const SET_LABEL: &str = "$tideline";
/// Above the override groups of TiDB's placement policies (up to 80), which would cancel ours.
const GROUP_INDEX: u32 = 121;
const HTTP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_NAME_BYTES: usize = 64;

/// The name of a group of replicas that share one set of rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaSet(String);

impl std::str::FromStr for ReplicaSet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_');
        let edge = |c: char| c.is_ascii_alphanumeric();
        if plain && name.starts_with(edge) && name.ends_with(edge) && name.len() <= MAX_NAME_BYTES {
            return Ok(Self(name.to_ascii_lowercase()));
        }
        Err(Error::Refused(format!(
            "a replica set's name is up to {MAX_NAME_BYTES} letters and digits, with `-` or `_` between them"
        )))
    }
}

impl std::fmt::Display for ReplicaSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl ReplicaSet {
    /// The labels that a store of this set registers with.
    pub fn labels(&self) -> Vec<StoreLabel> {
        let labels = [ENGINE, ENGINE_ROLE, (SET_LABEL, &self.0)];
        labels.map(|(key, value)| StoreLabel { key: key.into(), value: value.into() }).into()
    }

    /// The set that a store belongs to, if it is a replica's.
    pub fn of(store: &Store) -> Option<Self> {
        label(store, SET_LABEL).filter(|_| label(store, ENGINE.0) == Some(ENGINE.1))?.parse().ok()
    }

    /// The name of its rule group.
    pub fn group(&self) -> String {
        format!("tideline-{}", self.0)
    }

    fn rules_path(&self) -> String {
        format!("config/placement-rule/{}", self.group())
    }

    /// The rule that brings it a physical table.
    pub fn rule(&self, table_id: i64) -> Value {
        let [start_key, end_key] = bounds(table_id).map(hex::encode);
        let constraint = |(key, value)| json!({"key": key, "op": "in", "values": [value]});
        json!({
            "group_id": self.group(),
            "id": format!("table-{table_id}"),
            "role": "learner",
            "count": 1,
            "start_key": start_key,
            "end_key": end_key,
            "label_constraints": [constraint(ENGINE), constraint((SET_LABEL, &self.0))],
        })
    }
}

/// A rule's encoded range is TiDB's own for TiFlash. It leaves out index keys, and so the ingests of ADD INDEX.
pub(crate) fn bounds(table_id: i64) -> [Vec<u8>; 2] {
    [key::record(table_id, &[]), key::table_prefix(table_id.saturating_add(1))].map(|raw| key::encode(&raw))
}

/// The value of one of a store's labels.
pub fn label<'a>(store: &'a Store, key: &str) -> Option<&'a str> {
    store.labels.iter().find(|label| label.key == key).map(|label| label.value.as_str())
}

impl Pd {
    /// Makes these physical tables, and no others, the ones that PD places on `set`.
    pub async fn place_tables(&self, set: &ReplicaSet, table_ids: &[i64]) -> Result<()> {
        // A rule as a `Value` takes ten times the memory of its text, and there may be tens of thousands.
        let rules = Vec::from_iter(table_ids.iter().map(|id| set.rule(*id).to_string())).join(",");
        // An overriding group would cancel the cluster's voter rules.
        let group = json!(set.group());
        let bundle = format!(
            r#"{{"group_id": {group}, "group_index": {GROUP_INDEX}, "group_override": false, "rules": [{rules}]}}"#
        );
        self.http(Method::POST, &set.rules_path(), Some(bundle)).await?;
        Ok(())
    }

    pub(crate) async fn rule_count(&self, set: &ReplicaSet) -> Result<usize> {
        #[derive(serde::Deserialize)]
        struct Bundle {
            rules: Option<Vec<IgnoredAny>>,
        }
        Ok(self.get::<Bundle>(&set.rules_path()).await?.rules.map_or(0, |rules| rules.len()))
    }

    pub(crate) async fn remove_rules(&self, set: &ReplicaSet) -> Result<()> {
        self.http(Method::DELETE, &set.rules_path(), None).await.map(drop)
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let text = self.http(Method::GET, path, None).await?;
        serde_json::from_str(&text)
            .map_err(|error| Error::Refused(format!("cannot read PD's answer to {path}: {error}")))
    }

    pub(crate) async fn http(&self, method: Method, path: &str, json: Option<String>) -> Result<String> {
        let attempt = |Leader { url, .. }| {
            let request = self.http.request(method.clone(), format!("{url}/pd/api/v1/{path}"));
            let request =
                request.header(CONTENT_TYPE, "application/json").body(json.clone().unwrap_or_default());
            async move {
                let unreachable = |error| Error::unreachable(format!("PD at {url}"), &error);
                let reply = request.timeout(HTTP_TIMEOUT).send().await.map_err(unreachable)?;
                let status = reply.status();
                let text = reply.text().await.map_err(unreachable)?;
                let complaint = || format!("PD answered {status} to {path}: {}", text.trim());
                match status {
                    _ if status.is_success() => Ok(text),
                    _ if status.is_server_error() => Err(Error::Unavailable(complaint())),
                    _ => Err(Error::Refused(complaint())),
                }
            }
        };
        self.members.with_leader(attempt).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_asks_for_one_learner_on_the_sets_stores_over_the_tables_rows() {
        let expected = json!({
            "group_id": "tideline-r1", "id": "table-77", "role": "learner", "count": 1,
            "start_key": "7480000000000000ff4d5f720000000000fa",
            "end_key": "7480000000000000ff4e00000000000000f8",
            "label_constraints": [
                {"key": "engine", "op": "in", "values": ["tiflash"]},
                {"key": "$tideline", "op": "in", "values": ["r1"]},
            ],
        });
        assert_eq!("R1".parse::<ReplicaSet>().unwrap().rule(77), expected);
    }

    #[test]
    fn a_name_that_could_address_another_group_is_refused() {
        for name in ["", "../pd", "a/b", "a?partial=true", "-a", "a b"] {
            assert!(name.parse::<ReplicaSet>().is_err(), "{name}");
        }
    }
}
