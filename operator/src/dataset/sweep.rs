//! Ends claims that are no longer granted, and moves each pool's deleted Datasets to its trash, once no
//! pod can be using them. Client nodes then drop their staged copies. [`super::adoption`] says which count as deleted.
//!
//! This does not depend on a reader's own Dataset, whose namespace could otherwise keep a grant by removing it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolume, Secret};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use millrace_core::{clock::unix_seconds, ids::VolumeId};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::{
    dataset::{Claim, DatasetUpdate},
    volume::{Label, Volume},
};
use serde_json::{Map, Value, json};

use super::{UID_LABEL, adoption, grants, objects, users};
use crate::{Context, api, volume::is_released};

const INTERVAL: Duration = Duration::from_secs(5);
/// A watch can stall, and must not keep a grant open for long.
const ROUNDS_PER_LISTING: u32 = 12;
/// Allowed between the clocks of a metadata server and the API server.
const SKEW_S: u64 = 5;

pub async fn run(context: &Context) {
    // By cluster, as they were when the API server was last asked.
    let mut orphans: HashMap<String, HashSet<VolumeId>> = HashMap::new();
    for round in (0..ROUNDS_PER_LISTING).cycle() {
        let has_started = |cluster: &Arc<StorageCluster>| {
            cluster.status.as_ref().is_some_and(|status| status.can_lose.is_some())
        };
        for cluster in context.pools.clusters.state().into_iter().filter(has_started) {
            if let Err(error) =
                sweep(context, &cluster, round > 0, orphans.entry(cluster.name_any()).or_default()).await
            {
                tracing::warn!(cluster = cluster.name_any(), "cannot look for deleted Datasets: {error:#}");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Whether the caches show nothing to remove, so that the API server need not be asked.
fn is_accounted_for(context: &Context, stored: &[Volume], orphans: &HashSet<VolumeId>) -> bool {
    let datasets: HashMap<String, Arc<Dataset>> = context
        .datasets
        .state()
        .into_iter()
        .map(|dataset| (objects::volume_name(&dataset), dataset))
        .collect();
    let is_wanted = |Volume { spec, dataset, .. }: &Volume| {
        datasets.get(&spec.name).is_some_and(|owner| {
            dataset
                .claims
                .iter()
                .all(|claim| datasets.get(&claim.name).is_some_and(|reader| grants(owner, reader)))
        })
    };
    stored.iter().all(|volume| {
        is_wanted(volume) || orphans.contains(&volume.id) && !datasets.contains_key(&volume.spec.name)
    }) && context.volumes.state().iter().all(|volume| datasets.contains_key(&volume.name_any()))
}

/// The pool is listed first, and the API server itself after it, so whatever a listed volume was made for
/// is either seen or really gone.
async fn sweep(
    context: &Context,
    cluster: &StorageCluster,
    trusts_caches: bool,
    orphans: &mut HashSet<VolumeId>,
) -> Result<()> {
    let (_, metadata) = context.pools.connect(cluster).await?;
    let stored = metadata.datasets().await?;
    if trusts_caches && is_accounted_for(context, &stored, orphans) {
        return Ok(());
    }
    let client = &context.kubernetes.client;
    let datasets = Api::<Dataset>::all(client.clone()).list(&ListParams::default()).await?;
    let datasets: HashMap<String, &Dataset> =
        datasets.iter().map(|dataset| (objects::volume_name(dataset), dataset)).collect();
    // After the objects, since deleting the definition deletes them.
    let definition = adoption::standing_definition(context).await?;
    let volumes = Api::<PersistentVolume>::all(client.clone());
    let mut bound = HashMap::new();
    for published in volumes.list(&ListParams::default().labels(UID_LABEL)).await? {
        if !is_released(&published) {
            bound.insert(published.name_any(), published);
        } else if !datasets.contains_key(&published.name_any()) {
            api::delete(&volumes, &published).await?;
        }
    }
    let retention = cluster.spec.trash.retention.duration().map_err(anyhow::Error::msg)?;
    orphans.clear();
    for Volume { id, spec, dataset, label, .. } in stored {
        let is_orphan = definition.is_none() || label.definition != definition;
        if is_orphan && !datasets.contains_key(&spec.name) {
            orphans.insert(id);
            continue;
        }
        let owner = datasets.get(&spec.name);
        let update = |update| metadata.update_dataset(id, update);
        if owner.is_none() && dataset.claims.is_empty() {
            tracing::info!(volume = spec.name, "moving a deleted Dataset to the trash");
            metadata.delete_volume(id).await?;
            clear_import(context, &spec.name, &label).await?;
        }
        for Claim { name, closed_s, policy, .. } in dataset.claims {
            let is_wanted = match closed_s {
                // The owner's claim outlives its Dataset for as long as a pod uses it.
                _ if name == spec.name => owner.is_some() || bound.contains_key(&name),
                _ if owner.zip(datasets.get(&name)).is_some_and(|(owner, reader)| grants(owner, reader)) => {
                    true
                }
                Some(closed_s) => may_be_mounted(context, bound.get(&name), closed_s).await?,
                None => {
                    update(DatasetUpdate::Serve { claim: name.clone(), digest: None }).await?;
                    tracing::info!(
                        volume = spec.name,
                        claim = name,
                        "closed a claim that is no longer granted"
                    );
                    true
                }
            };
            if !is_wanted {
                // A reader that pinned nothing gets the newest revision if it is applied again.
                let is_spared = owner.is_none() || policy.revision.is_some();
                let spared_until_s = is_spared.then(|| unix_seconds() + retention.as_secs());
                update(DatasetUpdate::Release { claim: name, spared_until_s }).await?;
            }
        }
    }
    Ok(())
}

/// A pod that was made after the claim closed cannot mount it, and would otherwise be waited on for ever.
async fn may_be_mounted(
    context: &Context,
    published: Option<&PersistentVolume>,
    closed_s: u64,
) -> Result<bool> {
    let Some(claim) = published.and_then(|published| published.spec.as_ref()?.claim_ref.clone()) else {
        return Ok(false);
    };
    let pods = users(context, &claim.namespace.unwrap_or_default(), &claim.name.unwrap_or_default()).await?;
    Ok(pods.iter().any(|pod| {
        pod.status.as_ref().is_none_or(|status| status.phase.as_deref() != Some("Pending"))
            || pod.creation_timestamp().is_none_or(|made| made.0.as_second() <= (closed_s + SKEW_S) as i64)
    }))
}

/// A Dataset that was deleted during its import has left its token and spec in the namespace's shared Secret.
async fn clear_import(context: &Context, volume_name: &str, label: &Label) -> Result<()> {
    let namespace = label.owner.as_ref().and_then(|owner| Some(owner.split_once('/')?.0));
    let Some((namespace, uid)) = namespace.zip(volume_name.strip_prefix(objects::VOLUME_PREFIX)) else {
        return Ok(());
    };
    let secrets = Api::<Secret>::namespaced(context.kubernetes.client.clone(), namespace);
    let patch = async |patch: Value| match secrets
        .patch(objects::TOKEN_SECRET, &PatchParams::default(), &Patch::Merge(patch))
        .await
    {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Secret::default()),
        outcome => outcome,
    };
    // The operator may patch the Secret, and not get it.
    let keys = patch(json!({})).await?.data.unwrap_or_default().into_keys();
    let removals: Map<String, Value> =
        keys.filter(|key| key.starts_with(uid)).map(|key| (key, Value::Null)).collect();
    if !removals.is_empty() {
        patch(json!({"data": removals})).await?;
    }
    Ok(())
}
