//! Destroying a pool with its StorageCluster, where the spec names the pool. A finalizer keeps the object while its
//! daemons are replaced by ones that erase, and that become ready when they have.

use kube::ResourceExt;
use millrace_admin::connection::MetadataClient;
use millrace_core::clock::{date, unix_seconds};
use millrace_crds::cluster::{DeletionPolicy, MetadataMember, StorageCluster};
use millrace_protocol::volume::Volume;
use serde_json::json;

use super::{
    fleet::Fleet,
    labels::Component::{self, Client, Etcd, Storage},
    observed::Observed,
};
use crate::{
    kube::{
        Kubernetes,
        conditions::{Finding, Reason, Verdict, has_reason},
        has_finalizer, is_deleted, nodes, pods,
    },
    pool::spec,
};

const FINALIZER: &str = "millrace.dev/erase";

/// The UUID of the pool that deleting the object destroys, if it destroys one.
pub fn doomed_pool(cluster: &StorageCluster) -> Option<&str> {
    let named = cluster.spec.erase_pool_id.as_deref()?;
    let is_doomed =
        cluster.spec.deletion_policy == DeletionPolicy::Erase && spec::pool_id(cluster) == Some(named);
    is_doomed.then_some(named)
}

/// The condition `Erasing` of an object that has not been deleted.
pub fn outlook(cluster: &StorageCluster) -> Option<Verdict> {
    let named = cluster.spec.erase_pool_id.as_ref()?;
    if doomed_pool(cluster).is_none() {
        let message = "spec.erasePoolId is not status.poolId, so deleting this object keeps the pool";
        return Some(Err(Reason::WrongPool.with(message)));
    }

    let mut message =
        format!("deleting this object destroys the pool {named}, and waits until the operator has done that");
    if cluster.spec.archive.is_some() && !spec::owns_archive(cluster) {
        message += "; its archived objects stay, unless ArchiveReady is true by then";
    }
    Some(Err(Reason::Armed.with(message)))
}

/// Whether the pool's daemons have been told to erase.
pub fn has_begun(cluster: &StorageCluster) -> bool {
    cluster
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .any(|condition| has_reason(condition, &[Reason::Erasing]))
}

/// Asks the pool when its last lock ends. If it does not answer, what it last said stands.
pub async fn note_locks(metadata: &MetadataClient, observed: &mut Observed) {
    if let Ok(records) = metadata.volume_records().await {
        observed.locked_until_s = records.iter().filter_map(Volume::locked_until_s).max();
    }
}

/// Why erasing must wait, if it must.
pub fn locked(observed: &Observed) -> Option<Finding> {
    let until = date(observed.locked_until_s.filter(|until_s| *until_s > unix_seconds())?);
    Some(Reason::Locked.with(format!(
        "a snapshot or a revision is locked until {until}, and the pool serves until then; deletionPolicy: Retain ends \
         the wait, and keeps the pool"
    )))
}

/// Whether the object should have the finalizer. Kubernetes lets none be added to an object that has been deleted.
pub fn needs_finalizer(cluster: &StorageCluster) -> bool {
    doomed_pool(cluster).is_some() && (!is_deleted(cluster) || has_finalizer(cluster, FINALIZER))
}

/// Adds or removes the finalizer, as the spec requires.
pub async fn keep_finalizer(kubernetes: &Kubernetes, cluster: &StorageCluster) -> kube::Result<()> {
    if !needs_finalizer(cluster) {
        return remove_finalizer(kubernetes, cluster).await;
    }
    if !has_finalizer(cluster, FINALIZER) {
        let mut finalizers = cluster.finalizers().to_vec();
        finalizers.push(FINALIZER.into());
        set_finalizers(kubernetes, cluster, finalizers).await?;
    }
    Ok(())
}

pub async fn remove_finalizer(kubernetes: &Kubernetes, cluster: &StorageCluster) -> kube::Result<()> {
    if has_finalizer(cluster, FINALIZER) {
        let mut finalizers = cluster.finalizers().to_vec();
        finalizers.retain(|name| name != FINALIZER);
        set_finalizers(kubernetes, cluster, finalizers).await?;
    }
    Ok(())
}

async fn set_finalizers(
    kubernetes: &Kubernetes,
    cluster: &StorageCluster,
    finalizers: Vec<String>,
) -> kube::Result<()> {
    // The list is replaced whole, so it must be the one that was seen.
    let patch =
        json!({"metadata": {"resourceVersion": cluster.resource_version(), "finalizers": finalizers}});
    kubernetes.merge(cluster, patch).await
}

/// Deletes, all at once, the daemons' pods that are not yet the ones that erase.
pub async fn replace_daemons(kubernetes: &Kubernetes, fleet: &Fleet) -> kube::Result<()> {
    for pod in fleet.pods() {
        let is_daemon = matches!(Component::of(pod), Some(Storage | Etcd | Client));
        if is_daemon && !is_deleted(pod) && fleet.is_outdated(pod) {
            kubernetes.delete_pod(pod).await?;
        }
    }
    Ok(())
}

/// A pod that must erase its part of the pool.
struct Eraser<'a> {
    component: Component,
    node: &'a str,
}

fn erasers<'a>(cluster: &StorageCluster, fleet: &'a Fleet, members: &'a [MetadataMember]) -> Vec<Eraser<'a>> {
    let mut erasers = Vec::new();
    for node in fleet.domains.keys() {
        erasers.push(Eraser { component: Storage, node });
        if spec::has_used_etcd(cluster) {
            erasers.push(Eraser { component: Etcd, node });
        }
    }
    for member in members.iter().filter(|member| fleet.nodes.contains_key(&member.node)) {
        erasers.push(Eraser { component: Etcd, node: &member.node });
    }
    for (name, node) in &fleet.nodes {
        // A client node that is down keeps its cache.
        if nodes::is_ready(node) && nodes::is_client(node, cluster) {
            erasers.push(Eraser { component: Client, node: name });
        }
    }
    erasers
}

/// What erasing is waiting for, as a message, or `None` once it is done.
pub fn awaited(cluster: &StorageCluster, fleet: &Fleet, members: &[MetadataMember]) -> Option<String> {
    let has_erased = |eraser: &Eraser| {
        let pod = fleet.pod(eraser.component, eraser.node);
        pod.is_some_and(|pod| pods::is_ready(pod) && !fleet.is_outdated(pod))
    };
    let Eraser { component, node } =
        erasers(cluster, fleet, members).into_iter().find(|eraser| !has_erased(eraser))?;

    let trouble = fleet.pod(component, node).and_then(pods::trouble);
    let trouble = trouble.map(|trouble| format!(" ({trouble})")).unwrap_or_default();
    Some(format!(
        "waiting for the {component} pod on {node}{trouble}; deletionPolicy: Retain ends the wait, and \
         leaves what is not yet erased"
    ))
}
