//! Destroying a pool with its StorageCluster, where the spec names the pool. Its daemons are
//! replaced by ones that erase, and are ready when they have.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use millrace_crds::cluster::{DeletionPolicy, MetadataMember, StorageCluster};
use serde_json::json;

use super::{
    fleet::{Fleet, component},
    objects::{CLIENT, ETCD, STORAGE},
};
use crate::{
    api::{self, Kubernetes},
    conditions::Verdict,
    nodes, pods,
};

const FINALIZER: &str = "millrace.dev/erase";

/// The pool that deleting the object destroys.
pub fn doomed(cluster: &StorageCluster) -> Option<&str> {
    let named = cluster
        .spec
        .erase_pool_id
        .as_deref()
        .filter(|_| cluster.spec.deletion_policy == DeletionPolicy::Erase);
    named.filter(|_| named == super::pool_id(cluster))
}

/// Whether the pool's archived objects go with it. A copy of a pool must leave them to the original.
pub fn includes_archive(cluster: &StorageCluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.owns_archive == Some(true))
}

/// The condition `Erasing` of an object that has not been deleted.
pub fn outlook(cluster: &StorageCluster) -> Option<Verdict> {
    let named = cluster.spec.erase_pool_id.as_ref()?;
    let exception = match cluster.spec.archive.is_some() && !includes_archive(cluster) {
        true => "; its archived objects stay, unless ArchiveReady is true by then",
        false => "",
    };
    Some(Err(match doomed(cluster) {
        Some(_) => (
            "Armed",
            format!(
                "deleting this object destroys the pool {named}, and waits until the operator has done that{exception}"
            ),
        ),
        None => (
            "WrongPool",
            "spec.erasePoolId is not status.poolId, so deleting this object keeps the pool".into(),
        ),
    }))
}

pub fn is_held(cluster: &StorageCluster) -> bool {
    cluster.finalizers().iter().any(|name| name == FINALIZER)
}

pub async fn blocked_by(kubernetes: &Kubernetes, cluster: &StorageCluster, wanted: bool) -> Result<()> {
    if is_held(cluster) != wanted {
        let others = cluster.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
        let finalizers: Vec<&str> = others.chain(wanted.then_some(FINALIZER)).collect();
        let patch =
            json!({"metadata": {"resourceVersion": cluster.resource_version(), "finalizers": finalizers}});
        Api::<StorageCluster>::all(kubernetes.client.clone())
            .patch(&cluster.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await?;
    }
    Ok(())
}

/// Returns what it is waiting for.
pub async fn advance(
    cluster: &StorageCluster,
    api: &Api<Pod>,
    fleet: &Fleet,
    members: &[MetadataMember],
) -> Result<Option<String>> {
    let is_outdated = |pod: &&Pod| {
        [STORAGE, ETCD, CLIENT].contains(&component(pod))
            && pod.metadata.deletion_timestamp.is_none()
            && fleet.is_stale(pod)
    };
    for pod in fleet.pods().filter(is_outdated) {
        api::delete_pod(api, pod).await?;
    }
    let kinds = if members.is_empty() { &[STORAGE][..] } else { &[STORAGE, ETCD] };
    let members = members.iter().filter(|member| fleet.nodes.contains_key(&member.node));
    // A client node that is down keeps its cache.
    let clients = &cluster.spec.clients;
    let is_client = |node: &&String| {
        fleet.is_in_reach(node)
            && nodes::is_selected(&fleet.nodes[*node], &clients.node_selector, &clients.tolerations)
    };
    let mut wanted = fleet
        .domains
        .keys()
        .flat_map(|node| kinds.iter().map(move |kind| (*kind, node)))
        .chain(members.map(|member| (ETCD, &member.node)))
        .chain(fleet.nodes.keys().filter(is_client).map(|node| (CLIENT, node)));
    let late = wanted.find(|(kind, node)| {
        !fleet.is_ready(kind, node) || fleet.pod(kind, node).is_some_and(|pod| fleet.is_stale(pod))
    });
    Ok(late.map(|(kind, node)| {
        let trouble = fleet.pod(kind, node).and_then(pods::trouble).map(|trouble| format!(" ({trouble})")).unwrap_or_default();
        format!("waiting for the {kind} pod on {node}{trouble}; deletionPolicy: Retain ends the wait, and leaves what is not yet erased")
    }))
}
