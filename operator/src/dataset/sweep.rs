//! Removes from each pool the Datasets that no longer exist, once no pod can be using them. Client nodes
//! then drop their staged copies.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Api, ResourceExt, api::ListParams};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_meta::{dataset::DatasetUpdate, protocol::Request, volume::Volume};

use super::{UID_LABEL, objects};
use crate::{Context, api, volume::is_released};

const INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(context: &Context) {
    loop {
        for cluster in context.pools.clusters.state() {
            if let Err(error) = sweep(context, &cluster).await {
                tracing::debug!(cluster = cluster.name_any(), "cannot look for deleted Datasets: {error:#}");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The pool is listed first, and the API server itself after it, so whatever a listed volume was made for
/// is either seen or really gone.
async fn sweep(context: &Context, cluster: &StorageCluster) -> Result<()> {
    let (_, metadata) = context.pools.connect(cluster).await?;
    let stored: Vec<Volume> = metadata.call(Request::ListDatasets).await?;
    let client = &context.kubernetes.client;
    let mut wanted: HashSet<String> = Api::<Dataset>::all(client.clone())
        .list(&ListParams::default())
        .await?
        .iter()
        .map(objects::volume_name)
        .collect();
    let volumes = Api::<PersistentVolume>::all(client.clone());
    for published in volumes.list(&ListParams::default().labels(UID_LABEL)).await? {
        // A claim outlives its Dataset for as long as a pod uses it.
        if !is_released(&published) {
            wanted.insert(published.name_any());
        } else if !wanted.contains(&published.name_any()) {
            api::delete(&volumes, &published).await?;
        }
    }
    for Volume { id, spec, dataset, .. } in stored {
        let (kept, ended): (Vec<_>, Vec<_>) =
            dataset.claims.into_iter().map(|claim| claim.name).partition(|claim| wanted.contains(claim));
        if kept.is_empty() && !wanted.contains(&spec.name) {
            tracing::info!(volume = spec.name, "removing a deleted Dataset from the pool");
            metadata.call::<()>(Request::DeleteVolume(id)).await?;
            continue;
        }
        for claim in ended {
            metadata.call::<()>(Request::UpdateDataset(id, DatasetUpdate::Release { claim })).await?;
        }
    }
    Ok(())
}
