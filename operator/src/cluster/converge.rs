//! The steps that bring a cluster towards its spec, in order. Each notes what it sees in [`Observed`].

use std::sync::Arc;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::ResourceExt;
use millrace_core::layout::Protection;
use millrace_crds::cluster::StorageCluster;

use super::{
    admission, apply, disruption, erase,
    error::Error,
    exchange,
    fleet::Fleet,
    guards,
    labels::{Component, FORMAT_ANNOTATION, LINEAGE_ANNOTATION},
    members::EtcdChoice,
    objects::Objects,
    observed::Observed,
    placement::{self, Domains, PlacementError},
    presence,
};
use crate::{
    context::Context,
    kube::{Kubernetes, conditions::Reason, error::describe, is_deleted, pods},
    pool::{names::Names, spec},
};

pub async fn converge(
    cluster: &StorageCluster,
    protection: Protection,
    context: &Context,
    observed: &mut Observed,
) -> Result<(), Error> {
    let kubernetes = &context.kubernetes;
    let names = Names::of(cluster, &context.settings.namespace);
    let nodes = context.nodes.state();
    let domains = placement::storage_nodes(cluster, &nodes);
    if let Err(error) = &domains {
        observed.obstruct(Reason::InvalidNodes.with(error.to_string()));
    }

    let has_members = !observed.etcd.members.is_empty();
    let is_new = !has_members && !spec::has_served(cluster);
    if is_new && let Some(clash) = placement::port_clash(cluster, &context.pools.clusters.state(), &nodes) {
        observed.obstacle = Some(Reason::PortsInUse.with(clash));
        return Ok(());
    }
    if spec::uses_etcd(cluster) && !has_members {
        if let Ok(domains) = &domains {
            choose_first_members(cluster, &names, &nodes, domains, observed);
        }
        // The choice is acted on once it has been read back from the status.
        return Ok(());
    }

    let pods = context.pods.pods(kubernetes, &names).await?;
    observed.fleet =
        Fleet::new(Timestamp::now().as_second(), nodes, domains.clone().unwrap_or_default(), pods);
    if let Some(node) = presence::excluded_node(context, &observed.fleet).await? {
        observed.obstacle = Some(Reason::InvalidNodes.with(format!(
            "the chart's image.architectures leaves out {node}, which has pods of this pool, so none is changed: \
             put its architecture back, or first take the node out of the StorageCluster"
        )));
        return Ok(());
    }
    let etcd = observed.etcd.clone();
    let keyring = apply::keyring(cluster, context, &names, &etcd, &observed.fleet).await?;
    observed.is_rotating = keyring.is_rotating(cluster);

    let metadata = context.pools.connection(cluster, &keyring.keys)?;
    let mut erase = erase::doomed_pool(cluster).filter(|_| is_deleted(cluster));
    if erase.is_some() && !erase::has_begun(cluster) {
        erase::note_locks(&metadata, observed).await;
        if let Some(obstacle) = erase::locked(observed) {
            observed.erasing = Some(Err(obstacle));
            erase = None;
        }
    }
    let settings = &context.settings;
    let objects = Objects { cluster, settings, names: &names, etcd: &etcd, keyring: &keyring, erase };
    match apply::workloads(kubernetes, &objects, &mut observed.fleet).await {
        Ok(daemon_sets) => {
            match admission::check(kubernetes, names.namespace, &daemon_sets, &observed.fleet).await {
                Ok(unplaced) => observed.unplaced = unplaced,
                Err(error) => tracing::warn!("cannot tell whether pods are refused: {}", describe(&error)),
            }
        }
        // The pool goes on serving with the pods that it has, and still needs its status and its guards.
        Err(error) if spec::has_served(cluster) && erase.is_none() => {
            observed.unapplied = Some(describe(&error));
            observed.fleet.expect_nothing();
        }
        Err(error) => return Err(error.into()),
    }
    presence::keep(kubernetes, &objects, &observed.fleet).await?;
    if erase.is_some() {
        return erase_pool(kubernetes, &objects, domains.err(), observed).await;
    }

    if observed.unapplied.is_none() {
        restart_incompatible_pods(kubernetes, &objects, &observed.fleet).await?;
    }
    exchange::run(cluster, protection, &metadata, observed).await;
    if observed.view.is_some() {
        erase::note_locks(&metadata, observed).await;
    }
    if !observed.fleet.pods_of(Component::Client).any(pods::is_ready) {
        observed.obstruct(Reason::Starting.with("no client pod is ready: check them, and spec.clients"));
    }
    disrupt(kubernetes, &objects, observed).await
}

fn choose_first_members(
    cluster: &StorageCluster,
    names: &Names,
    nodes: &[Arc<Node>],
    domains: &Domains,
    observed: &mut Observed,
) {
    let label = names.member_label();
    match placement::choose_members(cluster, &label, nodes, domains) {
        Ok(members) => {
            // A node with the label has the data of an earlier object of this name.
            let founding = nodes.iter().all(|node| !node.labels().contains_key(&label));
            observed.etcd =
                EtcdChoice { members, chosen_s: Timestamp::now().as_second(), founding, resets: 0 };
        }
        Err(error) => observed.obstruct(Reason::TooFewNodes.with(error.to_string())),
    }
}

/// Takes the next step of erasing the pool, and lets the object go once every node has erased its part.
async fn erase_pool(
    kubernetes: &Kubernetes,
    objects: &Objects<'_>,
    invalid_nodes: Option<PlacementError>,
    observed: &mut Observed,
) -> Result<(), Error> {
    let fleet = &observed.fleet;
    let awaited = match invalid_nodes {
        Some(error) => Some(error.to_string()),
        None => {
            erase::replace_daemons(kubernetes, fleet).await?;
            erase::awaited(objects.cluster, fleet, &objects.etcd.members)
        }
    };

    if let Some(awaited) = awaited {
        observed.obstacle = Some(Reason::Erasing.with("the pool is being destroyed"));
        observed.erasing = Some(Ok(Reason::Erasing.with(awaited)));
    } else {
        presence::remove_labels(kubernetes, objects, fleet).await?;
        erase::remove_finalizer(kubernetes, objects.cluster).await?;
    }
    Ok(())
}

/// Restarts, all at once, the pods that have unrelated keys or another format. Those cannot work with the new pods, so
/// nothing is gained by taking them in turns. Nor is it before there is a pool.
async fn restart_incompatible_pods(
    kubernetes: &Kubernetes,
    objects: &Objects<'_>,
    fleet: &Fleet,
) -> kube::Result<()> {
    let format = millrace_core::pool_map::FORMAT.to_string();
    for pod in fleet.pods().filter(|pod| !is_deleted(*pod)) {
        let lineage = pod.annotations().get(LINEAGE_ANNOTATION);
        let has_unrelated_keys = lineage.is_some_and(|lineage| *lineage != objects.keyring.state.lineage);
        // While the domains are unknown, the storage DaemonSets keep their old templates.
        let has_other_format = fleet.knows_domains()
            && Component::Storage.includes(pod)
            && pod.annotations().get(FORMAT_ANNOTATION) != Some(&format);
        let is_of_no_pool = !spec::has_served(objects.cluster) && Component::Storage.includes(pod);
        if has_unrelated_keys || has_other_format || (is_of_no_pool && fleet.is_outdated(pod)) {
            kubernetes.delete_pod(pod).await?;
        }
    }
    Ok(())
}

/// Plans which nodes may be disturbed. It then sets the guards, and restarts outdated pods or moves an etcd member.
async fn disrupt(
    kubernetes: &Kubernetes,
    objects: &Objects<'_>,
    observed: &mut Observed,
) -> Result<(), Error> {
    let fleet = &observed.fleet;
    let needed_members = if spec::has_moved(objects.cluster) { &[] } else { &objects.etcd.members[..] };
    let plan = disruption::plan(fleet, needed_members, observed.view.as_deref(), &observed.caches);
    observed.tiered = plan.tiered.first().map(ToString::to_string);
    observed.leaving =
        plan.undrainable.iter().filter(|node| fleet.is_leaving(node)).map(ToString::to_string).collect();

    if spec::has_served(objects.cluster) {
        guards::keep(kubernetes, objects, fleet, &plan).await?;
    }
    for pod in &plan.restart {
        tracing::info!(pod = pod.name_any(), node = pods::node(pod), "restarting an outdated pod");
        kubernetes.delete_pod(pod).await?;
    }
    // One change at a time: an etcd member that is about to restart still looks ready.
    if fleet.knows_domains() && plan.restart.is_empty() && observed.unapplied.is_none() {
        observed.etcd = objects.etcd.next(objects.cluster, fleet);
    }
    observed.blocked_by = plan.blocked_by;
    Ok(())
}
