//! A pool's status, with the names that Kubernetes has for its volumes and Datasets.

use std::collections::HashMap;

use anyhow::Result;
use millrace_admin::status::Status;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};

use crate::{
    claims::Binding,
    cluster::{Cluster, full_name},
    error::ApiError,
    volumes::dataset_volume,
};

/// What the operator last said of a pool, if that was that it is not ready.
async fn reported_outage(cluster: &Cluster, storage_cluster: &str) -> Option<Status> {
    let reported = cluster.get(cluster.all::<StorageCluster>(), storage_cluster).await.ok()?.status?;
    let mut conditions = reported.conditions.into_iter();
    let not_ready = conditions.find(|condition| condition.type_ == "Ready" && condition.status == "False")?;
    Some(Status::unavailable(reported.layout.unwrap_or_default(), not_ready.message))
}

/// Each volume's claim, as NAMESPACE/NAME.
async fn claims_by_volume(
    cluster: &Cluster,
    storage_cluster: &str,
    namespace: Option<&str>,
) -> Result<HashMap<String, String>, ApiError> {
    let (claims, bindings) = tokio::join!(cluster.claim_names(namespace), cluster.bindings(storage_cluster));
    // A user who may not list them goes without the names, but an empty namespace must not stand for a refusal.
    let (mut claims, bindings) = match namespace {
        Some(_) => (claims?, bindings?),
        None => (claims.unwrap_or_default(), bindings.unwrap_or_default()),
    };
    for Binding { persistent_volume, volume } in bindings {
        if let Some(claim) = claims.get(&persistent_volume).cloned() {
            claims.entry(volume).or_insert(claim);
        }
    }
    Ok(claims)
}

/// The Snapshots, and the Datasets whether or not they have a revision yet, as NAMESPACE/NAME by their names in the pool.
async fn unbound_objects(
    cluster: &Cluster,
    status: &Status,
    namespace: Option<&str>,
) -> Vec<(String, String)> {
    let api = namespace.map_or_else(|| cluster.all::<Dataset>(), |namespace| cluster.in_namespace(namespace));
    let datasets = cluster.list(api).await.unwrap_or_default();
    let mut names =
        Vec::from_iter(datasets.iter().map(|dataset| (dataset_volume(dataset), full_name(dataset))));

    let snapshots = status.volumes.iter().filter(|volume| volume.snapshot_of.is_some());
    let owned = snapshots.filter_map(|snapshot| Some((snapshot.name.clone(), snapshot.claim.clone()?)));
    names.extend(owned.filter(|(_, owner)| namespace.is_none() || owner.split('/').next() == namespace));
    names
}

/// Asks a storage pod for the status. If none answers, the operator's word stands in. With a `namespace`, it keeps only
/// the volumes and Datasets that are claimed there.
pub async fn observe(cluster: &Cluster, namespace: Option<&str>) -> Result<Status> {
    let storage = cluster.storage_pods().await?;
    let mut status: Status = match cluster.query_any(&storage, "status", &[]).await {
        Ok(status) => status,
        Err(error) => return reported_outage(cluster, &storage.storage_cluster).await.ok_or(error),
    };

    let mut claims = claims_by_volume(cluster, &storage.storage_cluster, namespace).await?;
    claims.extend(unbound_objects(cluster, &status, namespace).await);
    if namespace.is_some() {
        status.volumes.retain(|volume| claims.contains_key(&volume.name));
        status.datasets.retain(|dataset| claims.contains_key(&dataset.name));
        status
            .trash
            .retain(|volume| volume.claim.as_ref().and_then(|claim| claim.split('/').next()) == namespace);
    }

    for volume in &mut status.volumes {
        volume.claim = claims.remove(&volume.name);
    }
    for dataset in &mut status.datasets {
        if let Some(name) = claims.remove(&dataset.name) {
            dataset.name = name;
            dataset.last_object = None;
        }
    }
    Ok(status)
}
