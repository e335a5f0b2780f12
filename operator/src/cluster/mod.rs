//! Turns a StorageCluster into keys, etcd members, DaemonSets, guards and a StorageClass.

mod disruption;
mod erase;
mod fleet;
mod guards;
mod keys;
mod members;
pub mod names;
mod objects;
mod placement;
mod pool;
mod presence;
mod status;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::{
    api::{apps::v1::DaemonSet, core::v1::Pod},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::ListParams,
    runtime::{controller::Action, events::EventType},
};
use millrace_core::layout::Protection;
use millrace_crds::cluster::{ClusterStatus, StorageCluster};
use millrace_transport::keys::Keys;

use self::{
    fleet::{Fleet, component},
    members::Choice,
    names::Names,
    objects::{
        CLIENT, CLUSTER_LABEL, FORMAT_ANNOTATION, GUARD, KEYS_ANNOTATION, LINEAGE_ANNOTATION, Objects,
        STORAGE,
    },
    status::Observed,
};
use crate::{Context, api, conditions, pods};

/// The pool's health is polled, since it is not in any Kubernetes object.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const BUSY_INTERVAL: Duration = Duration::from_secs(2);

pub fn protection(cluster: &StorageCluster) -> Result<Protection, String> {
    let wanted = &cluster.spec.protection;
    Protection::new(wanted.data as u8, wanted.parity as u8).map_err(|error| error.to_string())
}

/// `None` until the pool has served.
fn pool_id(cluster: &StorageCluster) -> Option<&str> {
    cluster.status.as_ref()?.pool_id.as_deref()
}

/// Where clients keep their caches now. A change of the spec waits for their local tiers.
fn cache_directory(cluster: &StorageCluster) -> &str {
    let current = cluster.status.as_ref().and_then(|status| status.cache_directory.as_deref());
    current.unwrap_or(&cluster.spec.clients.cache.directory)
}

pub async fn reconcile(cluster: Arc<StorageCluster>, context: Arc<Context>) -> Result<Action> {
    let kubernetes = &context.kubernetes;
    let is_doomed = erase::doomed(&cluster).is_some();
    let is_deleted = cluster.metadata.deletion_timestamp.is_some();
    erase::blocked_by(kubernetes, &cluster, is_doomed && (!is_deleted || erase::is_held(&cluster))).await?;
    if is_deleted && !(is_doomed && erase::is_held(&cluster)) {
        return Ok(Action::await_change());
    }
    let protection = protection(&cluster).map_err(anyhow::Error::msg)?;
    let earlier = cluster.status.clone().unwrap_or_default();
    let etcd = Choice {
        members: earlier.metadata_members.clone(),
        chosen_s: earlier.metadata_chosen_at,
        founding: earlier.metadata_founding,
        resets: earlier.metadata_resets,
    };
    let mut observed = Observed { etcd, erasing: erase::outlook(&cluster), ..Observed::default() };
    if let Err(error) = converge(&cluster, protection, &context, &mut observed).await {
        observed.obstacle.get_or_insert(("ApplyFailed", format!("{error:#}")));
    }
    let status = status::plan(&cluster, protection, observed);
    if status != earlier {
        kubernetes.set_status(&*cluster, &status).await?;
        conditions::announce(kubernetes, &*cluster, &earlier.conditions, &status.conditions).await;
        announce_losses(&context, &cluster, &earlier, &status).await;
    }
    let is_still =
        status.transport.is_some() && status.conditions.iter().all(|condition| condition.status == "True");
    Ok(Action::requeue(if is_still { POLL_INTERVAL } else { BUSY_INTERVAL }))
}

async fn announce_losses(
    context: &Context,
    cluster: &StorageCluster,
    earlier: &ClusterStatus,
    now: &ClusterStatus,
) {
    let drives = now.troubled_drives.iter().filter(|drive| {
        let is_known = earlier
            .troubled_drives
            .iter()
            .any(|old| (&old.node, &old.path) == (&drive.node, &drive.path) && old.state == drive.state);
        ["Lost", "Retired"].contains(&&*drive.state) && !is_known
    });
    let mut notes: Vec<_> = drives
        .map(|drive| {
            (format!("Drive{}", drive.state), format!("{} on {}: {}", drive.path, drive.node, drive.reason))
        })
        .collect();
    let moved = earlier.metadata_members.iter().zip(&now.metadata_members).filter(|(old, new)| old != new);
    notes.extend(moved.map(|(old, new)| {
        (
            "MemberReplaced".into(),
            format!("the etcd member on {} is replaced by one on {}", old.node, new.node),
        )
    }));
    for (reason, note) in notes {
        context.kubernetes.event(cluster, EventType::Warning, &reason, &note).await;
    }
}

async fn converge(
    cluster: &StorageCluster,
    protection: Protection,
    context: &Context,
    observed: &mut Observed,
) -> Result<()> {
    let kubernetes = &context.kubernetes;
    let nodes = context.nodes.state();
    let names = Names::of(cluster, &context.settings.namespace);
    let domains = placement::storage_nodes(cluster, &nodes);
    observed.obstacle = domains.clone().err().map(|message| ("InvalidNodes", message));
    let is_new = observed.etcd.members.is_empty() && pool_id(cluster).is_none();
    if is_new && let Some(clash) = placement::port_clash(cluster, &context.pools.clusters.state(), &nodes) {
        observed.obstacle = Some(("PortsInUse", clash));
        return Ok(());
    }
    if observed.etcd.members.is_empty() && cluster.spec.metadata.postgres.is_none() {
        let label = names.member_label();
        match domains.and_then(|domains| placement::choose_members(cluster, &label, &nodes, &domains)) {
            Ok(members) => {
                observed.etcd = Choice {
                    members,
                    chosen_s: Timestamp::now().as_second(),
                    founding: nodes.iter().all(|node| !node.labels().contains_key(&label)),
                    resets: 0,
                }
            }
            Err(message) => drop(observed.obstacle.get_or_insert(("TooFewNodes", message))),
        }
        return Ok(());
    }

    let etcd = observed.etcd.clone();
    let pod_api = Api::<Pod>::namespaced(kubernetes.client.clone(), names.namespace);
    let all = pod_api.list(&ours(&names)).await?.items;
    observed.fleet =
        Fleet::new(Timestamp::now().as_second(), nodes, domains.clone().unwrap_or_default(), all);
    let have_arrived = |keys: &Keys| {
        let current = api::digest(&keys.ca_pem);
        let mut holders = observed.fleet.pods_in_reach().filter(|pod| component(pod) != GUARD);
        holders.all(|pod| pod.annotations().get(KEYS_ANNOTATION) == Some(&current) && pods::readiness(pod).0)
    };
    let keyring = keys::keep(cluster, context, &names, &etcd.members, have_arrived).await?;
    observed.is_rotating =
        keyring.state.step != keys::Step::Settled || keyring.state.generation != cluster.spec.key_generation;
    let erase = erase::doomed(cluster).filter(|_| cluster.metadata.deletion_timestamp.is_some());
    let objects = Objects {
        cluster,
        settings: &context.settings,
        names: &names,
        etcd: &etcd,
        keyring: &keyring,
        erase,
    };
    apply(context, &objects, &mut observed.fleet, domains.is_ok()).await?;
    // Any storage node may have been a member once, and still have its data.
    let is_chosen = |node: &str| {
        etcd.includes(node)
            || (erase.is_some() && !etcd.members.is_empty() && observed.fleet.domains.contains_key(node))
    };
    let member_label = names.member_label();
    let storage_label = placement::storage_label(cluster);
    presence::label(context, &observed.fleet, &member_label, &etcd.members.len().to_string(), is_chosen)
        .await?;
    if domains.is_ok() {
        let is_storage =
            |node: &str| observed.fleet.domains.contains_key(node) || observed.fleet.has_pod(STORAGE, node);
        presence::label(context, &observed.fleet, &storage_label, "true", is_storage).await?;
        presence::start_on_tainted(context, &objects, &observed.fleet).await?;
    }

    if erase.is_some() {
        let wait = match domains {
            Ok(_) => erase::advance(cluster, &pod_api, &observed.fleet, &etcd.members).await?,
            Err(message) => Some(message),
        };
        let Some(wait) = wait else {
            for key in [member_label, storage_label] {
                presence::label(context, &observed.fleet, &key, "", |_| false).await?;
            }
            return erase::blocked_by(kubernetes, cluster, false).await;
        };
        observed.obstacle = Some(("Erasing", "the pool is being destroyed".into()));
        observed.erasing = Some(Ok(("Erasing", wait)));
        return Ok(());
    }

    // Pods with unrelated keys, or of different formats, cannot work together, so nothing is gained by taking them in
    // turns.
    let format = millrace_core::pool_map::FORMAT.to_string();
    let has_new_templates = domains.is_ok();
    let is_estranged = |pod: &&Pod| {
        pod.annotations().get(LINEAGE_ANNOTATION).is_some_and(|lineage| *lineage != keyring.state.lineage)
            || (has_new_templates
                && component(pod) == STORAGE
                && pod.annotations().get(FORMAT_ANNOTATION) != Some(&format))
    };
    for pod in
        observed.fleet.pods().filter(|pod| pod.metadata.deletion_timestamp.is_none()).filter(is_estranged)
    {
        api::delete_pod(&pod_api, pod).await?;
    }
    let metadata = context.pools.connection(cluster, &keyring.keys)?;
    pool::observe(cluster, protection, &metadata, observed).await;
    if !observed.fleet.pods().any(|pod| component(pod) == CLIENT && pods::readiness(pod).0) {
        observed
            .obstacle
            .get_or_insert(("Starting", "no client pod is ready: check them, and spec.clients".into()));
    }
    let plan = disruption::plan(&observed.fleet, &etcd.members, observed.view.as_ref(), &observed.caches);
    observed.tiered = plan.tiered.first().map(|node| (*node).into());
    observed.leaving =
        plan.held.iter().filter(|node| observed.fleet.is_leaving(node)).map(|node| (*node).into()).collect();
    if pool_id(cluster).is_some() {
        guards::keep(kubernetes, &objects, &observed.fleet, &plan).await?;
    }
    for pod in &plan.restart {
        tracing::info!(pod = pod.name_any(), node = pods::node(pod), "restarting an outdated pod");
        api::delete_pod(&pod_api, pod).await?;
    }
    // One change at a time: a member that is about to restart still looks ready.
    if domains.is_ok() && plan.restart.is_empty() {
        observed.etcd = etcd.next(cluster, &observed.fleet);
    }
    observed.blocked_by = plan.blocked_by;
    Ok(())
}

fn ours(names: &Names) -> ListParams {
    ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", names.cluster))
}

async fn apply(
    context: &Context,
    objects: &Objects<'_>,
    fleet: &mut Fleet,
    knows_domains: bool,
) -> Result<()> {
    let mut applied = Vec::new();
    fleet.expect(&guards::template(objects));
    for object in objects.all(knows_domains.then_some(&fleet.domains)) {
        fleet.expect(&object["spec"]["template"]);
        applied.push(context.kubernetes.ensure(object).await?.uid());
    }
    let daemon_sets =
        Api::<DaemonSet>::namespaced(context.kubernetes.client.clone(), objects.names.namespace);
    for daemon_set in daemon_sets.list(&ours(objects.names)).await? {
        if knows_domains && !applied.contains(&daemon_set.uid()) {
            api::delete(&daemon_sets, &daemon_set).await?;
        }
    }
    Ok(())
}
