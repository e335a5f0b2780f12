//! Removes from each pool the Datasets that no longer exist, once no pod can be using them. Client nodes
//! then drop their staged copies.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Api, ResourceExt, api::ListParams};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_meta::{
    protocol::Request,
    volume::{Usage, Volume},
};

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
    let mut stored: Vec<(Volume, Usage)> = metadata.call(Request::ListVolumes).await?;
    stored.retain(|(volume, _)| volume.spec.is_dataset);
    if stored.is_empty() {
        return Ok(());
    }
    let client = &context.kubernetes.client;
    let wanted: HashSet<String> = Api::<Dataset>::all(client.clone())
        .list(&ListParams::default())
        .await?
        .iter()
        .map(objects::volume_name)
        .collect();
    let volumes = Api::<PersistentVolume>::all(client.clone());
    for (volume, _) in stored.into_iter().filter(|(volume, _)| !wanted.contains(&volume.spec.name)) {
        // A claim outlives its Dataset for as long as a pod uses it.
        match volumes.get_opt(&volume.spec.name).await? {
            Some(published) if !is_released(&published) || !published.labels().contains_key(UID_LABEL) => {
                continue;
            }
            Some(published) => api::delete(&volumes, &published).await?,
            None => {}
        }
        tracing::info!(volume = volume.spec.name, "removing a deleted Dataset from the pool");
        metadata.call::<()>(Request::DeleteVolume(volume.id)).await?;
    }
    Ok(())
}
