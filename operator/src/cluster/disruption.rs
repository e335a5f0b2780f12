//! Which storage nodes may be disturbed: one failure domain at a time, by restarts and node drains together.
//!
//! A domain is *out* while any of its nodes has a drive, a shard or an etcd member that the pool misses, or has
//! been drained and so may go at any moment. A domain that is already out may be disturbed further, which is
//! how a fix reaches it.
//!
//! A node that would take the only copy of something with it is *held*: it may not be drained at all until it has been
//! emptied. That is a storage node that a cloud deletes after a drain, and any node whose local tier is in use.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use millrace_crds::cluster::MetadataMember;
use millrace_protocol::{
    dataset::cache_report::CacheReport,
    view::{Health, PoolView},
};

use super::{
    fleet::{Fleet, component},
    guards::TIER_LABEL,
    objects::{CLIENT, ETCD, GUARD, STORAGE},
};
use crate::{nodes, pods};

/// A pod counts once it has been ready this long, so that one that fails soon after its start stops a rollout.
const SETTLING_S: i64 = 5;
/// An outdated pod that has not been ready for this long is doing the pool no good.
const HOPELESS_S: i64 = 20;

#[derive(Default)]
pub struct Plan<'a> {
    pub restart: Vec<&'a Pod>,
    /// The nodes that the pool needs.
    pub guarded: BTreeSet<&'a str>,
    /// Those of them that may be drained whatever happens to the rest.
    pub exempt: BTreeSet<&'a str>,
    /// The nodes that may not be drained, whether or not they are among the guarded.
    pub held: BTreeSet<&'a str>,
    /// Those of the held whose local tier is in use.
    pub tiered: BTreeSet<&'a str>,
    /// Why no other may be drained or restarted.
    pub blocked_by: Option<String>,
}

fn is_settled(fleet: &Fleet, kind: &str, node: &str) -> bool {
    fleet
        .pod(kind, node)
        .map(pods::readiness)
        .is_some_and(|(is_ready, since_s)| is_ready && fleet.now_s - since_s >= SETTLING_S)
}

/// Each node that the pool needs, and what is wrong with it.
fn troubles<'a>(
    fleet: &Fleet,
    members: &'a [MetadataMember],
    view: Option<&'a PoolView>,
) -> BTreeMap<&'a str, Option<&'static str>> {
    let mut found: BTreeMap<&str, Option<&str>> = BTreeMap::new();
    let mut note = |node: &'a str, trouble| {
        let first = found.entry(node).or_default();
        *first = first.or(trouble);
    };
    if let Some(view) = view {
        for target in view.map.targets.iter().filter(|target| view.is_needed(target.id)) {
            let reasons = [
                (view.served(target.id).is_none(), "has a drive that is down"),
                (view.incomplete.contains(&target.id), "has shards that await repair"),
                (
                    !is_settled(fleet, STORAGE, &target.node),
                    "has a storage pod that is not ready, or only just",
                ),
            ];
            note(&target.node, reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason)));
        }
    }
    for MetadataMember { node, .. } in members {
        note(
            node,
            (!is_settled(fleet, ETCD, node)).then_some("has an etcd member that is not ready, or only just"),
        );
    }
    for (name, trouble) in &mut found {
        if fleet.nodes.get(*name).is_some_and(|node| nodes::is_cordoned(node))
            && fleet.pod(GUARD, name).is_none()
        {
            trouble.get_or_insert("has been drained, and is not yet uncordoned");
        }
    }
    found
}

/// Whether a node's local tier may have files that are nowhere else. While it has no client daemon, its guard remembers.
fn may_have_backlog(fleet: &Fleet, caches: &[CacheReport], node: &str) -> bool {
    match caches.iter().find(|cache| cache.node == node) {
        Some(cache) => cache.is_tier_in_use,
        None => fleet.pod(GUARD, node).is_some_and(|guard| guard.labels().contains_key(TIER_LABEL)),
    }
}

pub fn plan<'a>(
    fleet: &'a Fleet,
    members: &'a [MetadataMember],
    view: Option<&'a PoolView>,
    caches: &[CacheReport],
) -> Plan<'a> {
    let mut plan = if fleet.domains.is_empty() {
        plan_without_domains(fleet, members, view)
    } else {
        plan_storage(fleet, members, view)
    };
    for (name, node) in &fleet.nodes {
        if may_have_backlog(fleet, caches, name) {
            plan.tiered.insert(name);
        }
        if plan.tiered.contains(&**name) || (plan.guarded.contains(&**name) && nodes::is_disposable(node)) {
            plan.held.insert(name);
            plan.exempt.remove(&**name);
        }
    }
    plan
}

/// While a mistake in the nodes' labels or the spec hides the failure domains, no storage node may be disturbed.
fn plan_without_domains<'a>(
    fleet: &'a Fleet,
    members: &'a [MetadataMember],
    view: Option<&'a PoolView>,
) -> Plan<'a> {
    let mut guarded: BTreeSet<&str> = troubles(fleet, members, view).into_keys().collect();
    // The same mistake can take the storage pods away, and leave only their guards.
    guarded.extend(fleet.pods().filter(|pod| [STORAGE, GUARD].contains(&component(pod))).map(pods::node));
    Plan { guarded, blocked_by: Some("the nodes' failure domains are not known".into()), ..Plan::default() }
}

fn plan_storage<'a>(fleet: &'a Fleet, members: &'a [MetadataMember], view: Option<&'a PoolView>) -> Plan<'a> {
    let troubles = troubles(fleet, members, view);
    let domain = |node: &'a str| fleet.domains.get(node).map_or(node, String::as_str);
    let troubled = || troubles.iter().filter_map(|(node, trouble)| Some((*node, (*trouble)?)));
    let out: BTreeSet<&str> = troubled().map(|(node, _)| domain(node)).collect();
    let mut plan = Plan { guarded: troubles.keys().copied().collect(), ..Plan::default() };

    let is_replaceable = |pod: &&Pod| match component(pod) {
        CLIENT => false,
        // Its going would be taken for the end of a drain.
        GUARD if nodes::is_cordoned(&fleet.nodes[pods::node(pod)]) => false,
        // It goes by itself once its node's local tier is empty.
        GUARD if !troubles.contains_key(pods::node(pod)) => false,
        _ => pod.metadata.deletion_timestamp.is_none() && fleet.is_stale(pod),
    };
    let is_hopeless =
        |pod: &&Pod| matches!(pods::readiness(pod), (false, since_s) if fleet.now_s - since_s >= HOPELESS_S);
    let (hopeless, stale): (Vec<&Pod>, Vec<&Pod>) =
        fleet.pods_in_reach().filter(is_replaceable).partition(is_hopeless);
    // When etcd has no quorum, every pod looks hopeless. That is no reason to spread an image that does not start.
    if fleet.pods_in_reach().all(|pod| fleet.is_stale(pod) || pods::trouble(pod).is_none()) {
        plan.restart = hopeless;
    }
    let Some(view) = view else {
        plan.guarded.extend(fleet.domains.keys().map(String::as_str));
        plan.blocked_by = Some("the pool's state is not known".into());
        return plan;
    };
    if view.map.groups.is_empty() {
        plan.restart.extend(stale);
        plan.guarded.clear();
        return plan;
    }

    let reasons: Vec<String> =
        troubled().take(3).map(|(node, trouble)| format!("{node} {trouble}")).collect();
    plan.blocked_by = if reasons.is_empty() { view.trouble() } else { Some(reasons.join("; ")) };
    let open = match out.len() {
        0 if view.health() == Health::Healthy => stale.iter().map(|pod| domain(pods::node(pod))).min(),
        1 => out.first().copied(),
        _ => None,
    };
    let Some(open) = open else { return plan };
    plan.blocked_by.get_or_insert_with(|| format!("the pods in {open} are restarting"));

    // A domain may have several of etcd's members, of which only one may be away.
    let is_member = |node: &str| members.iter().any(|member| member.node == node);
    let stale = stale.into_iter().filter(|pod| domain(pods::node(pod)) == open);
    let (etcd, others): (Vec<&Pod>, Vec<&Pod>) = stale.partition(|pod| component(pod) == ETCD);
    let away = members.iter().map(|member| &*member.node).find(|node| {
        !is_settled(fleet, ETCD, node) || (troubles[node].is_some() && fleet.pod(GUARD, node).is_none())
    });
    let spare = away
        .or(etcd.first().map(|pod| pods::node(pod)))
        .or(members.iter().map(|member| &*member.node).find(|node| domain(node) == open));
    plan.restart
        .extend(others.into_iter().chain(etcd.into_iter().filter(|pod| Some(pods::node(pod)) == spare)));
    plan.exempt = plan
        .guarded
        .iter()
        .copied()
        .filter(|node| domain(node) == open && (!is_member(node) || Some(*node) == spare))
        .collect();
    plan
}
