//! PD's HTTP API: placement rules, the removal of stores, and a few figures. Every body is JSON.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tideline_proto::metapb::{Store, StoreLabel, StoreState};
use tideline_proto::pdpb::ErrorType;

use super::rules::{Config, Group, Role, Rule, Rules};
use super::{Pd, Refusal};
use crate::keys;

/// Room for a group of some hundred thousand rules.
const BODY_BYTES_MAX: usize = 64 << 20;

type Shared = State<Arc<Pd>>;
type Failure = (StatusCode, Json<String>);
type Reply<T = &'static str> = Result<Json<T>, Failure>;

/// A group with all its rules.
#[derive(Serialize, Deserialize)]
struct Bundle {
    #[serde(default)]
    group_id: String,
    #[serde(default)]
    group_index: i64,
    #[serde(default)]
    group_override: bool,
    #[serde(default)]
    rules: Option<Vec<Rule>>,
}

/// The routes under `/pd`.
pub fn router(pd: Arc<Pd>) -> Router {
    Router::new()
        // An order is worked out afresh each time, so none is ever under way.
        .route("/api/v1/operators", get(Json([(); 0])))
        .route("/api/v1/config/rule_group", post(set_group))
        .route("/api/v1/config/rule_group/{group}", get(group).delete(delete_group))
        .route("/api/v1/config/rule", post(set_rule))
        .route("/api/v1/config/rule/{group}/{id}", get(rule).delete(delete_rule))
        .route("/api/v1/config/rules", get(all_rules))
        .route("/api/v1/config/rules/group/{group}", get(rules_of_group))
        .route("/api/v1/config/placement-rule/{group}", get(bundle).post(set_bundle).delete(delete_bundle))
        .route("/api/v1/regions/accelerate-schedule", post(accelerate))
        .route("/api/v1/store/{id}/limit", post(set_store_limit))
        .route("/api/v1/store/{id}/label", post(set_store_labels))
        .route("/api/v1/store/{id}", get(store).delete(delete_store))
        .route("/api/v1/stats/region", get(region_stats))
        .route("/api/v1/config/replicate", get(Json(json!({"enable-placement-rules": "true"}))))
        .route("/api/v1/version", get(Json(json!({"version": "stand-in"}))))
        .fallback(StatusCode::NOT_FOUND)
        .layer(axum::extract::DefaultBodyLimit::max(BODY_BYTES_MAX))
        .with_state(pd)
}

fn bad_request(message: String) -> Failure {
    (StatusCode::BAD_REQUEST, Json(message))
}

fn not_found(what: &str) -> Failure {
    (StatusCode::NOT_FOUND, Json(format!("{what} not found")))
}

fn store_failure(refusal: Refusal) -> Failure {
    let buried = refusal.kind == ErrorType::StoreTombstone;
    (if buried { StatusCode::GONE } else { StatusCode::NOT_FOUND }, Json(refusal.message))
}

/// PD reads JSON whatever the content type, and answers 400 to any fault in it.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    serde_json::from_slice(body).map_err(|error| error.to_string())
}

/// Makes a change to the rules if the outcome is valid, and acts on it at once.
fn edit(pd: &Pd, change: impl FnOnce(&mut Config, &[Store]) -> Result<(), String>) -> Reply {
    let mut state = pd.state.lock();
    let stores: Vec<Store> = state.cluster.live_stores().cloned().collect();
    let mut config = state.rules.config().clone();
    change(&mut config, &stores).map_err(bad_request)?;
    // PD blames itself for rules that leave a range without voters.
    state.rules =
        Rules::from_config(config).map_err(|fault| (StatusCode::INTERNAL_SERVER_ERROR, Json(fault)))?;
    pd.patrol_now.notify_one();
    Ok(Json("Updated."))
}

fn rules_where(pd: &Pd, wanted: impl Fn(&Rule) -> bool) -> Vec<Rule> {
    pd.state.lock().rules.config().rules().filter(|rule| wanted(rule)).map(|rule| Rule::clone(rule)).collect()
}

async fn group(State(pd): Shared, Path(group): Path<String>) -> Reply<Group> {
    let state = pd.state.lock();
    let config = state.rules.config();
    config.has_group(&group).then(|| Json(config.group(&group))).ok_or_else(|| not_found("group"))
}

async fn set_group(State(pd): Shared, body: Bytes) -> Reply {
    edit(&pd, |config, _| parse(&body).map(|group| config.set_group(group)))
}

async fn delete_group(State(pd): Shared, Path(group): Path<String>) -> Reply {
    edit(&pd, |config, _| {
        config.delete_group(&group);
        Ok(())
    })
}

async fn rule(State(pd): Shared, Path((group, id)): Path<(String, String)>) -> Reply<Arc<Rule>> {
    let rule = pd.state.lock().rules.config().rule(group, id).cloned();
    rule.map(Json).ok_or_else(|| not_found("rule"))
}

async fn set_rule(State(pd): Shared, body: Bytes) -> Reply {
    edit(&pd, |config, stores| config.set_rule(parse(&body)?, stores))
}

async fn delete_rule(State(pd): Shared, Path((group, id)): Path<(String, String)>) -> Reply {
    edit(&pd, |config, _| {
        config.delete_rule(group, id);
        Ok(())
    })
}

async fn all_rules(State(pd): Shared) -> Json<Vec<Rule>> {
    Json(rules_where(&pd, |_| true))
}

/// As in PD, a group without rules gives `null`, not an empty list.
async fn rules_of_group(State(pd): Shared, Path(group): Path<String>) -> Json<Option<Vec<Rule>>> {
    Json(Some(rules_where(&pd, |rule| rule.group_id == group)).filter(|rules| !rules.is_empty()))
}

async fn bundle(State(pd): Shared, Path(group): Path<String>) -> Json<Bundle> {
    let Group { id, index, r#override } = pd.state.lock().rules.config().group(&group);
    let Json(rules) = rules_of_group(State(pd), Path(group)).await;
    Json(Bundle { group_id: id, group_index: index, group_override: r#override, rules })
}

async fn set_bundle(State(pd): Shared, Path(group): Path<String>, body: Bytes) -> Reply {
    edit(&pd, |config, stores| {
        let Bundle { group_id, group_index, group_override, rules } = parse(&body)?;
        let rules = rules.unwrap_or_default();
        if let Some(other) = rules
            .iter()
            .map(|rule| &rule.group_id)
            .chain([&group_id])
            .find(|id| !id.is_empty() && **id != group)
        {
            return Err(format!("group id '{other}' does not match '{group}' in the path"));
        }
        config.delete_rules_of(&group);
        config.set_group(Group { id: group.clone(), index: group_index, r#override: group_override });
        rules.into_iter().try_for_each(|mut rule| {
            rule.group_id.clone_from(&group);
            config.set_rule(rule, stores)
        })
    })
}

async fn delete_bundle(State(pd): Shared, Path(group): Path<String>) -> Reply {
    edit(&pd, |config, _| {
        config.delete_rules_of(&group);
        config.delete_group(&group);
        Ok(())
    })
}

async fn accelerate(State(pd): Shared) -> Reply {
    pd.patrol_now.notify_one();
    Ok(Json("Every region will be checked now."))
}

async fn set_store_limit(State(pd): Shared, Path(id): Path<u64>) -> Reply {
    pd.cluster(|cluster| cluster.store(id).map(drop)).map_err(store_failure)?;
    Ok(Json("Accepted; this PD does not limit the rate of new peers."))
}

async fn set_store_labels(State(pd): Shared, Path(id): Path<u64>, body: Bytes) -> Reply {
    let labels: BTreeMap<String, String> = parse(&body).map_err(bad_request)?;
    let labels = labels.into_iter().map(|(key, value)| StoreLabel { key, value }).collect();
    pd.cluster(|cluster| cluster.put_store(Store { labels, ..cluster.store(id)?.meta.clone() }))
        .map_err(store_failure)?;
    Ok(Json("The store's label is updated."))
}

async fn store(State(pd): Shared, Path(id): Path<u64>) -> Reply<Value> {
    let state = pd.state.lock();
    state.cluster.store(id).map_err(store_failure)?;
    let peers = state.cluster.regions_from(&[]).flat_map(|report| &report.region.peers);
    let region_count = peers.filter(|peer| peer.store_id == id).count();
    Ok(Json(json!({"store": {"id": id}, "status": {"region_count": region_count}})))
}

/// Counts the regions that overlap a range. Their sizes are not kept.
async fn region_stats(State(pd): Shared, RawQuery(query): RawQuery) -> Json<Value> {
    let bound = |name: &str| -> Vec<u8> {
        let value = query.iter().flat_map(|query| query.split('&')).find_map(|part| part.strip_prefix(name));
        percent_encoding::percent_decode_str(value.unwrap_or_default()).collect()
    };
    let (start, end) = (bound("start_key="), bound("end_key="));
    let count = pd.cluster(|cluster| {
        cluster
            .regions_from(&start)
            .take_while(|report| keys::is_before(&report.region.start_key, &end))
            .count()
    });
    Json(json!({"count": count, "storage_size": 0}))
}

async fn delete_store(State(pd): Shared, Path(id): Path<u64>, RawQuery(query): RawQuery) -> Reply {
    let force =
        query.is_some_and(|query| query.split('&').any(|part| part.split('=').next() == Some("force")));
    let mut state = pd.state.lock();
    let store = &state.cluster.store(id).map_err(store_failure)?.meta;
    let is_needed = |rule: &Rule| {
        let others =
            state.cluster.live_stores().filter(|other| other.id != id && other.state() == StoreState::Up);
        rule.role != Role::Learner
            && rule.matches(store)
            && others.filter(|other| rule.matches(other)).count() < rule.count
    };
    if !force && state.rules.config().rules().any(|rule| is_needed(rule)) {
        return Err(bad_request(format!("too few stores would be left for the voters without store {id}")));
    }
    state.cluster.take_offline(id, force).map_err(store_failure)?;
    pd.patrol_now.notify_one();
    Ok(Json("The store is set as Offline."))
}
