//! Placement rules: which stores should hold peers of which key ranges.
//!
//! The rules' bounds cut the key space into segments, each with the rules in force there. A change
//! is taken whole or not at all, and every segment always has a rule for voters.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tideline_codec::key;
use tideline_proto::metapb::{Region, Store};

use crate::keys;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Voter,
    Leader,
    Follower,
    Learner,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Op {
    In,
    NotIn,
    Exists,
    NotExists,
}

#[derive(Clone, Serialize, Deserialize)]
struct Constraint {
    key: String,
    op: Op,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rule {
    #[serde(default)]
    pub group_id: String,
    id: String,
    #[serde(default)]
    index: i64,
    /// Cancels the earlier rules of its group.
    #[serde(default)]
    r#override: bool,
    #[serde(default, serialize_with = "to_hex", deserialize_with = "from_hex")]
    start_key: Vec<u8>,
    #[serde(default, serialize_with = "to_hex", deserialize_with = "from_hex")]
    end_key: Vec<u8>,
    pub role: Role,
    pub count: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    label_constraints: Vec<Constraint>,
}

fn to_hex<S: Serializer>(key: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&hex::encode(key))
}

fn from_hex<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    hex::decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl Rule {
    /// Whether a peer on `store` can count for this rule.
    pub fn matches(&self, store: &Store) -> bool {
        let named = |key: &str| self.label_constraints.iter().any(|constraint| constraint.key == key);
        let exclusive = |key: &str| key.starts_with('$') || key == "engine" || key == "exclusive";
        let holds = |Constraint { key, op, values }: &Constraint| {
            let value = store.labels.iter().find(|label| label.key == *key).map(|label| &label.value);
            match op {
                Op::In => value.is_some_and(|value| values.contains(value)),
                Op::NotIn => value.is_none_or(|value| !values.contains(value)),
                Op::Exists => value.is_some(),
                Op::NotExists => value.is_none(),
            }
        };
        store.labels.iter().all(|label| !exclusive(&label.key) || named(&label.key))
            && self.label_constraints.iter().all(holds)
    }

    fn check(&self, stores: &[Store]) -> Result<(), String> {
        let encoded = |bound: &[u8]| bound.is_empty() || key::decode(bound).is_ok();
        let fault = if self.group_id.is_empty() || self.id.is_empty() {
            "the group id and the id must not be empty"
        } else if !encoded(&self.start_key) || !encoded(&self.end_key) {
            "start_key and end_key must be encoded keys"
        } else if !keys::is_before(&self.start_key, &self.end_key) {
            "end_key must be greater than start_key"
        } else if self.count == 0 || (self.role == Role::Leader && self.count > 1) {
            "invalid count"
        } else if !stores.is_empty() && !stores.iter().any(|store| self.matches(store)) {
            "it can not match any store"
        } else {
            return Ok(());
        };
        Err(format!("invalid rule '{}' of group '{}': {fault}", self.id, self.group_id))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub id: String,
    #[serde(default)]
    pub index: i64,
    /// Cancels the rules of all earlier groups.
    #[serde(default)]
    pub r#override: bool,
}

/// The rules and groups as configured.
#[derive(Clone, Default)]
pub struct Config {
    groups: BTreeMap<String, Group>,
    /// By group id and id.
    rules: BTreeMap<(String, String), Arc<Rule>>,
}

impl Config {
    /// A group that was never defined has the default settings.
    pub fn group(&self, id: &str) -> Group {
        self.groups.get(id).cloned().unwrap_or_else(|| Group { id: id.into(), index: 0, r#override: false })
    }

    pub fn has_group(&self, id: &str) -> bool {
        self.groups.contains_key(id) || self.rules().any(|rule| rule.group_id == id)
    }

    pub fn set_group(&mut self, group: Group) {
        self.groups.insert(group.id.clone(), group);
    }

    /// Forgets a group's settings and keeps its rules.
    pub fn delete_group(&mut self, id: &str) {
        self.groups.remove(id);
    }

    pub fn rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.values()
    }

    pub fn rule(&self, group: String, id: String) -> Option<&Arc<Rule>> {
        self.rules.get(&(group, id))
    }

    /// Adds or replaces a rule, if it is well formed and matches one of `stores`.
    pub fn set_rule(&mut self, rule: Rule, stores: &[Store]) -> Result<(), String> {
        rule.check(stores)?;
        self.rules.insert((rule.group_id.clone(), rule.id.clone()), Arc::new(rule));
        Ok(())
    }

    pub fn delete_rule(&mut self, group: String, id: String) {
        self.rules.remove(&(group, id));
    }

    pub fn delete_rules_of(&mut self, group: &str) {
        self.rules.retain(|_, rule| rule.group_id != group);
    }
}

pub struct Rules {
    config: Config,
    /// By start key, from the empty key on: the rules in force up to the next.
    segments: BTreeMap<Bytes, Vec<Arc<Rule>>>,
}

impl Rules {
    /// PD's default rule alone.
    pub fn new(voters: usize) -> Self {
        let rule = Arc::new(Rule {
            group_id: "pd".into(),
            id: "default".into(),
            index: 0,
            r#override: false,
            start_key: Vec::new(),
            end_key: Vec::new(),
            role: Role::Voter,
            count: voters,
            label_constraints: Vec::new(),
        });
        let rules = [((rule.group_id.clone(), rule.id.clone()), rule.clone())].into();
        Self { config: Config { rules, ..Config::default() }, segments: [(Bytes::new(), vec![rule])].into() }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn from_config(config: Config) -> Result<Self, String> {
        let bounds =
            config.rules().flat_map(|rule| [&rule.start_key[..], &rule.end_key[..]]).chain([&[][..]]);
        let mut segments: BTreeMap<Bytes, Vec<Arc<Rule>>> =
            bounds.map(|bound| (Bytes::copy_from_slice(bound), Vec::new())).collect();
        let mut ordered: Vec<_> = config.rules().map(|rule| (config.group(&rule.group_id), rule)).collect();
        ordered.sort_by(|(a, x), (b, y)| (a.index, &a.id, x.index).cmp(&(b.index, &b.id, y.index)));
        for (group, rule) in ordered {
            let covered = segments.range_mut(Bytes::copy_from_slice(&rule.start_key)..);
            for (_, rules) in covered.take_while(|(start, _)| keys::is_before(start, &rule.end_key)) {
                rules.retain(
                    |old| if old.group_id == group.id { !rule.r#override } else { !group.r#override },
                );
                rules.push(rule.clone());
            }
        }
        let has_voter =
            |rules: &[Arc<Rule>]| rules.iter().any(|rule| matches!(rule.role, Role::Voter | Role::Leader));
        match segments.iter().find(|(_, rules)| !has_voter(rules)) {
            Some((start, _)) => {
                Err(format!("the range from {:?} needs a leader or voter", hex::encode(start)))
            }
            None => Ok(Self { config, segments }),
        }
    }

    /// The rule bounds that lie strictly inside a region.
    pub fn bounds_inside(&self, region: &Region) -> Vec<Bytes> {
        let later = self.segments.range::<Bytes, _>((Excluded(&region.start_key), Unbounded));
        later
            .map(|(start, _)| start.clone())
            .take_while(|start| keys::is_before(start, &region.end_key))
            .collect()
    }

    pub fn in_force_at(&self, key: &[u8]) -> &[Arc<Rule>] {
        keys::from_floor(&self.segments, key).next().map_or(&[], |(_, rules)| rules)
    }
}
