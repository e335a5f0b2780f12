//! Turns a StorageCluster into keys, etcd members, DaemonSets and a StorageClass.

pub mod names;
mod objects;
mod placement;
mod status;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Node, Pod},
    },
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::controller::Action,
};
use millrace_client::metadata::Metadata;
use millrace_core::layout::Protection;
use millrace_crds::cluster::StorageCluster;
use millrace_meta::{error::Error as MetaError, protocol::Request};
use millrace_transport::keys::Keys;
use serde_json::json;

use self::{
    names::Names,
    objects::{CLUSTER_LABEL, KEYS_ANNOTATION, Objects},
    status::Observed,
};
use crate::{Context, api, conditions};

/// The pool's health is polled, since it is not in any Kubernetes object.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const STARTING_INTERVAL: Duration = Duration::from_secs(2);
/// A new pool waits this long for every selected node, so that its first groups spread over all of them.
const GATHERING_SECONDS: i64 = 120;

pub fn protection(cluster: &StorageCluster) -> Result<Protection, String> {
    let wanted = &cluster.spec.protection;
    Protection::new(wanted.data as u8, wanted.parity as u8).map_err(|error| error.to_string())
}

pub async fn reconcile(cluster: Arc<StorageCluster>, context: Arc<Context>) -> Result<Action> {
    if cluster.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let protection = protection(&cluster).map_err(anyhow::Error::msg)?;
    let earlier = cluster.status.clone().unwrap_or_default();
    let mut observed = Observed { members: earlier.metadata_members.clone(), ..Observed::default() };
    if let Err(error) = converge(&cluster, protection, &context, &mut observed).await {
        observed.obstacle.get_or_insert(("ApplyFailed", format!("{error:#}")));
    }
    let status = status::plan(&cluster, protection, observed);
    if status != earlier {
        context.kubernetes.set_status(&*cluster, &status).await?;
        conditions::announce(&context.kubernetes, &*cluster, &earlier.conditions, &status.conditions).await;
    }
    Ok(Action::requeue(if status.transport.is_some() { POLL_INTERVAL } else { STARTING_INTERVAL }))
}

async fn converge(
    cluster: &StorageCluster,
    protection: Protection,
    context: &Context,
    observed: &mut Observed,
) -> Result<()> {
    let (kubernetes, nodes) = (&context.kubernetes, context.nodes.state());
    let names = Names::of(cluster, &context.settings.namespace);
    let domains = placement::storage_nodes(cluster, &nodes);
    observed.domains = domains.clone().unwrap_or_default();
    observed.obstacle = domains.clone().err().map(|message| ("InvalidNodes", message));

    // The choice is acted on only once it has been read back from the status, so it is made just once.
    if observed.members.is_empty() {
        match domains
            .and_then(|domains| placement::choose_members(cluster, &names.member_label(), &nodes, &domains))
        {
            Ok(members) => observed.members = members,
            Err(message) => drop(observed.obstacle.get_or_insert(("TooFewNodes", message))),
        }
        return Ok(());
    }
    let is_member = |node: &&Arc<Node>| observed.members.iter().any(|member| member.node == node.name_any());
    for node in
        nodes.iter().filter(is_member).filter(|node| !node.labels().contains_key(&names.member_label()))
    {
        let label = Patch::Merge(
            json!({"metadata": {"labels": {names.member_label(): observed.members.len().to_string()}}}),
        );
        Api::<Node>::all(kubernetes.client.clone())
            .patch(&node.name_any(), &PatchParams::default(), &label)
            .await?;
    }

    let stored = context.pools.keys(cluster).await?;
    let addresses: Vec<String> = observed.members.iter().map(|member| member.address.clone()).collect();
    let keys = stored.clone().map_or_else(|| Keys::generate(&addresses), Ok)?;
    let objects = Objects {
        cluster,
        settings: &context.settings,
        names: &names,
        members: &observed.members,
        keys: &keys,
    };
    if stored.is_none() {
        kubernetes.ensure(objects.secret()).await?;
    }
    let mut applied = Vec::new();
    for object in objects.all(domains.as_ref().ok()) {
        applied.push(kubernetes.ensure(object).await?);
    }
    observed.members_ready = applied[0].data["status"]["numberReady"].as_u64().unwrap_or(0) as usize;
    let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", names.cluster));
    let daemon_sets = Api::<DaemonSet>::namespaced(kubernetes.client.clone(), names.namespace);
    for daemon_set in daemon_sets.list(&ours).await? {
        if domains.is_ok() && applied.iter().all(|object| object.uid() != daemon_set.uid()) {
            api::delete(&daemon_sets, &daemon_set).await?;
        }
    }

    let metadata = context.pools.connection(cluster, &keys)?;
    if let Err(error) = observe_pool(cluster, protection, &metadata, observed).await {
        let pod_api = Api::<Pod>::namespaced(kubernetes.client.clone(), names.namespace);
        let pods = pod_api.list(&ours).await?;
        // A pod with new keys cannot join those with old ones, so a rolling update would never end.
        let current = api::digest(&keys.ca_pem);
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            if pod.annotations().get(KEYS_ANNOTATION).is_some_and(|digest| *digest != current) {
                api::delete(&pod_api, pod).await?;
            }
        }
        let has_served = cluster.status.as_ref().is_some_and(|status| status.pool_id.is_some());
        observed.obstacle.get_or_insert(match (error, pods.iter().find_map(crate::pods::trouble)) {
            (MetaError::TooSmall(message), _) => {
                ("TooFewDrives", format!("{message}; see spec.storage[].drives and status.unusedDrives"))
            }
            (_, Some(trouble)) => ("PodFailing", trouble),
            (error, None) if has_served => ("MetadataUnavailable", error.to_string()),
            (_, None) => ("Starting", "waiting for etcd and the storage pods".into()),
        });
    }
    let clients = &applied[1].data["status"];
    if clients["numberReady"] == 0 && observed.obstacle.is_none() {
        observed.obstacle = Some(("Starting", "no client pod is ready: check them, and spec.clients".into()));
    }
    Ok(())
}

async fn observe_pool(
    cluster: &StorageCluster,
    protection: Protection,
    metadata: &Metadata,
    observed: &mut Observed,
) -> Result<(), MetaError> {
    let view = metadata.view().await?;
    if let Some(known) = cluster
        .status
        .as_ref()
        .and_then(|status| status.pool_id.as_ref())
        .filter(|known| **known != view.map.pool.uuid.to_string())
    {
        let message = format!(
            "etcd no longer holds the pool {known}, whose drives are untouched: restore spec.metadata.directory on its nodes"
        );
        observed.obstacle = Some(("PoolReplaced", message));
        return Ok(());
    }
    let view = observed.view.insert(view);
    let age_s = cluster
        .creation_timestamp()
        .map_or(0, |created| Timestamp::now().as_second() - created.0.as_second());
    if view.map.groups_of(protection).next().is_none()
        && (view.members.len() >= observed.domains.len() || age_s > GATHERING_SECONDS)
    {
        metadata.call::<()>(Request::Cover(protection)).await?;
        *view = metadata.view().await?;
    }
    observed.caches = metadata.call(Request::ListCaches).await?;
    Ok(())
}
