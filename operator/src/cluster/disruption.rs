//! Which storage nodes may be disturbed: one failure domain at a time, by restarts and node drains together.
//!
//! A domain is *out* while any of its nodes has a drive, a shard or an etcd member that the pool misses, or has
//! been drained and so may go at any moment. A domain that is already out may be disturbed further, which is
//! how a fix reaches it. The one domain that may be disturbed is *open*.
//!
//! A node that would take the only copy of something with it is *undrainable* until it has been emptied. That is a
//! storage node that a cloud deletes after a drain, and any node whose local tier is in use.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use millrace_core::pool_map::Target;
use millrace_crds::cluster::MetadataMember;
use millrace_protocol::{
    dataset::cache_report::CacheReport,
    view::{Health, PoolView},
};

use super::{
    fleet::Fleet,
    labels::{
        Component::{self, Client, Etcd, Guard, Storage},
        TIER_LABEL,
    },
};
use crate::kube::{is_deleted, nodes, pods};

/// A pod counts once it has been ready this long, so that one that fails soon after its start stops a rollout.
const SETTLING_S: i64 = 5;
/// An outdated pod that has not been ready for this long is doing the pool no good.
const HOPELESS_S: i64 = 20;
/// How many troubled nodes a condition's message names.
const NAMED_TROUBLES: usize = 3;

#[derive(Default)]
pub struct Plan<'a> {
    /// The outdated pods to delete now.
    pub restart: Vec<&'a Pod>,
    /// The nodes that the pool needs.
    pub guarded: BTreeSet<&'a str>,
    /// The guarded nodes that may be drained whatever happens to the rest.
    pub exempt: BTreeSet<&'a str>,
    /// The nodes that may not be drained, whether or not they are among the guarded.
    pub undrainable: BTreeSet<&'a str>,
    /// The undrainable nodes whose local tier is in use.
    pub tiered: BTreeSet<&'a str>,
    /// Why no node but the exempt may be drained or restarted.
    pub blocked_by: Option<String>,
}

/// Each node that the pool needs, with the first thing that is wrong with it, as the end of a sentence about it.
type Troubles<'a> = BTreeMap<&'a str, Option<&'static str>>;

pub fn plan<'a>(
    fleet: &'a Fleet,
    members: &'a [MetadataMember],
    view: Option<&'a PoolView>,
    caches: &[CacheReport],
) -> Plan<'a> {
    let troubles = troubles(fleet, members, view);
    let mut plan = if fleet.knows_domains() {
        plan_storage(fleet, members, view, &troubles)
    } else {
        plan_without_domains(fleet, &troubles)
    };

    for (name, node) in &fleet.nodes {
        let name = name.as_str();
        let is_tiered = may_have_backlog(fleet, caches, name);
        if is_tiered {
            plan.tiered.insert(name);
        }
        if is_tiered || (plan.guarded.contains(name) && nodes::is_disposable(node)) {
            plan.undrainable.insert(name);
            plan.exempt.remove(name);
        }
    }

    debug_assert!(plan.exempt.is_subset(&plan.guarded));
    debug_assert!(plan.exempt.is_disjoint(&plan.undrainable));
    plan
}

fn is_settled(fleet: &Fleet, component: Component, node: &str) -> bool {
    let readiness = fleet.pod(component, node).map(pods::readiness);
    readiness.is_some_and(|readiness| readiness.is_ready && fleet.now_s - readiness.since_s >= SETTLING_S)
}

fn target_trouble(fleet: &Fleet, view: &PoolView, target: &Target) -> Option<&'static str> {
    if view.served(target.id).is_none() {
        Some("has a drive that is down")
    } else if view.incomplete.contains(&target.id) {
        Some("has shards that await repair")
    } else if !is_settled(fleet, Storage, &target.node) {
        Some("has a storage pod that is not ready, or only just")
    } else {
        None
    }
}

fn troubles<'a>(fleet: &Fleet, members: &'a [MetadataMember], view: Option<&'a PoolView>) -> Troubles<'a> {
    let mut troubles = Troubles::new();
    if let Some(view) = view {
        for target in view.map.targets.iter().filter(|target| view.is_needed(target.id)) {
            let trouble = troubles.entry(&target.node).or_default();
            *trouble = trouble.or(target_trouble(fleet, view, target));
        }
    }
    for MetadataMember { node, .. } in members {
        let trouble = troubles.entry(node).or_default();
        if !is_settled(fleet, Etcd, node) {
            trouble.get_or_insert("has an etcd member that is not ready, or only just");
        }
    }
    for (node, trouble) in &mut troubles {
        if fleet.is_cordoned(node) && fleet.pod(Guard, node).is_none() {
            trouble.get_or_insert("has been drained, and is not yet uncordoned");
        }
    }
    troubles
}

/// Whether a node's local tier may have files that are nowhere else. While it has no client daemon, its guard remembers.
fn may_have_backlog(fleet: &Fleet, caches: &[CacheReport], node: &str) -> bool {
    match caches.iter().find(|cache| cache.node == node) {
        Some(cache) => cache.is_tier_in_use,
        None => fleet.pod(Guard, node).is_some_and(|guard| guard.labels().contains_key(TIER_LABEL)),
    }
}

/// While a mistake in the nodes' labels or the spec hides the failure domains, no storage node may be disturbed.
fn plan_without_domains<'a>(fleet: &'a Fleet, troubles: &Troubles<'a>) -> Plan<'a> {
    let mut guarded: BTreeSet<&str> = troubles.keys().copied().collect();
    // The same mistake can take the storage pods away, and leave only their guards.
    guarded.extend(fleet.pods_of(Storage).chain(fleet.pods_of(Guard)).map(pods::node));
    Plan { guarded, blocked_by: Some("the nodes' failure domains are not known".into()), ..Plan::default() }
}

fn plan_storage<'a>(
    fleet: &'a Fleet,
    members: &'a [MetadataMember],
    view: Option<&'a PoolView>,
    troubles: &Troubles<'a>,
) -> Plan<'a> {
    let mut plan = Plan { guarded: troubles.keys().copied().collect(), ..Plan::default() };
    let (hopeless, outdated): (Vec<&Pod>, Vec<&Pod>) = fleet
        .pods_in_reach()
        .filter(|pod| needs_restart(fleet, troubles, pod))
        .partition(|pod| is_hopeless(fleet, pod));
    // When etcd has no quorum, every pod looks hopeless. That is no reason to spread an image that does not start.
    if fleet.pods_in_reach().all(|pod| fleet.is_outdated(pod) || pods::trouble(pod).is_none()) {
        plan.restart = hopeless;
    }

    let Some(view) = view else {
        plan.guarded.extend(fleet.domains.keys().map(String::as_str));
        plan.blocked_by = Some("the pool's state is not known".into());
        return plan;
    };
    // A pool with no groups has no data to protect.
    if view.map.groups.is_empty() {
        plan.restart.extend(outdated);
        plan.guarded.clear();
        return plan;
    }

    plan.blocked_by = describe(troubles).or_else(|| view.trouble());
    let Some(open) = open_domain(fleet, view, troubles, &outdated) else { return plan };
    plan.blocked_by.get_or_insert_with(|| format!("the pods in {open} are restarting"));

    let (etcd_pods, other_pods): (Vec<&Pod>, Vec<&Pod>) = outdated
        .into_iter()
        .filter(|pod| fleet.domain(pods::node(pod)) == open)
        .partition(|pod| Etcd.includes(pod));
    let spare = spare_member(fleet, members, troubles, open, &etcd_pods);
    plan.restart.extend(other_pods);
    plan.restart.extend(etcd_pods.into_iter().filter(|pod| Some(pods::node(pod)) == spare));

    let etcd_needs = |node: &str| Some(node) != spare && members.iter().any(|member| member.node == node);
    plan.exempt =
        plan.guarded.iter().copied().filter(|node| fleet.domain(node) == open && !etcd_needs(node)).collect();
    plan
}

/// Whether the pod is outdated, and is the operator's to restart.
fn needs_restart(fleet: &Fleet, troubles: &Troubles, pod: &Pod) -> bool {
    let node = pods::node(pod);
    match Component::of(pod) {
        // Its DaemonSet restarts it.
        Some(Client) => false,
        // Its going would be taken for the end of a drain.
        Some(Guard) if fleet.is_cordoned(node) => false,
        // It goes by itself once its node's local tier is empty.
        Some(Guard) if !troubles.contains_key(node) => false,
        _ => !is_deleted(pod) && fleet.is_outdated(pod),
    }
}

fn is_hopeless(fleet: &Fleet, pod: &Pod) -> bool {
    let readiness = pods::readiness(pod);
    !readiness.is_ready && fleet.now_s - readiness.since_s >= HOPELESS_S
}

/// The first few troubles as a message, if there are any.
fn describe(troubles: &Troubles) -> Option<String> {
    let clauses = troubles.iter().filter_map(|(node, trouble)| Some(format!("{node} {}", (*trouble)?)));
    let clauses: Vec<String> = clauses.take(NAMED_TROUBLES).collect();
    (!clauses.is_empty()).then(|| clauses.join("; "))
}

/// The domain that may be disturbed: the only one that is out, or in a healthy pool the first with outdated pods.
fn open_domain<'a>(
    fleet: &'a Fleet,
    view: &PoolView,
    troubles: &Troubles<'a>,
    outdated: &[&'a Pod],
) -> Option<&'a str> {
    let troubled = troubles.iter().filter(|(_, trouble)| trouble.is_some());
    let out: BTreeSet<&str> = troubled.map(|(node, _)| fleet.domain(node)).collect();
    match out.len() {
        0 if view.health() == Health::Healthy => {
            outdated.iter().map(|pod| fleet.domain(pods::node(pod))).min()
        }
        1 => out.first().copied(),
        _ => None,
    }
}

/// The node of the one etcd member that may be away, since a domain may have several. It is the member that is away
/// already, or else the open domain's first outdated member, or else that domain's first member.
fn spare_member<'a>(
    fleet: &Fleet,
    members: &'a [MetadataMember],
    troubles: &Troubles,
    open: &str,
    outdated_etcd_pods: &[&'a Pod],
) -> Option<&'a str> {
    let member_nodes = || members.iter().map(|member| member.node.as_str());
    let is_away = |node: &&str| {
        let is_unguarded = troubles[node].is_some() && fleet.pod(Guard, node).is_none();
        !is_settled(fleet, Etcd, node) || is_unguarded
    };
    member_nodes()
        .find(is_away)
        .or_else(|| outdated_etcd_pods.first().map(|pod| pods::node(pod)))
        .or_else(|| member_nodes().find(|node| fleet.domain(node) == open))
}
