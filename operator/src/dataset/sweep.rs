//! Ends claims that are no longer granted, and moves each pool's deleted Datasets to its trash, once no
//! pod can be using them. Client nodes then drop their staged copies. [`super::adoption`] says which count as deleted.
//!
//! This does not depend on a reader's own Dataset, whose namespace could otherwise keep a grant by removing it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::{PersistentVolume, Pod, Secret};
use kube::{
    ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use millrace_admin::connection::MetadataClient;
use millrace_core::{clock::unix_seconds, ids::VolumeId};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::{
    dataset::{Claim, DatasetUpdate},
    volume::Volume,
};
use serde_json::{Map, Value, json};

use super::{
    error::Error,
    names::{UID_LABEL, VOLUME_PREFIX, volume_name},
    serving::users,
    sharing::grants,
};
use crate::{
    context::Context,
    kube::{
        Kubernetes, definitions,
        error::{describe, is_not_found},
        pods, volumes,
    },
    pool::{spec, tokens},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// How often the API server is asked whatever the caches say. A watch can stall, and must not keep a grant open for
/// long.
const ROUNDS_PER_LISTING: u32 = 12;
/// The difference that is allowed between the clocks of a metadata server and the API server.
const SKEW_S: u64 = 5;

/// Datasets by [`volume_name`].
type Datasets = HashMap<String, Arc<Dataset>>;

fn by_volume_name(datasets: impl IntoIterator<Item = Arc<Dataset>>) -> Datasets {
    datasets.into_iter().map(|dataset| (volume_name(&dataset), dataset)).collect()
}

pub async fn run(context: &Context) {
    // The volumes that outlived their Datasets, by cluster, as they were when the API server was last asked.
    let mut orphans: HashMap<String, HashSet<VolumeId>> = HashMap::new();
    for round in (0..ROUNDS_PER_LISTING).cycle() {
        let trusts_caches = round > 0;
        for cluster in context.pools.clusters.state() {
            if !spec::is_serving(&cluster) {
                continue;
            }
            let orphans = orphans.entry(cluster.name_any()).or_default();
            if let Err(error) = sweep(context, &cluster, trusts_caches, orphans).await {
                let cause = describe(&error);
                tracing::warn!(cluster = cluster.name_any(), "cannot look for deleted Datasets: {cause}");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Sweeps one pool. The pool is listed first, and the API server itself after it, so whatever a listed volume was made
/// for is either seen or really gone.
async fn sweep(
    context: &Context,
    cluster: &StorageCluster,
    trusts_caches: bool,
    orphans: &mut HashSet<VolumeId>,
) -> Result<(), Error> {
    let (_, metadata) = context.pools.connect(cluster).await?;
    let stored = metadata.datasets().await?;
    if trusts_caches && is_accounted_for(context, &stored, orphans) {
        return Ok(());
    }

    let kubernetes = &context.kubernetes;
    let listed = kubernetes.all::<Dataset>().list(&ListParams::default()).await?;
    let datasets = by_volume_name(listed.into_iter().map(Arc::new));
    // It is read after the objects, since deleting the definition deletes them.
    let definition = definitions::standing::<Dataset>(kubernetes).await?;
    let bound = sweep_persistent_volumes(kubernetes, &datasets).await?;
    let retention = cluster.spec.trash.retention.duration().map_err(Error::InvalidSpec)?;
    let sweep = Sweep { kubernetes, metadata: &metadata, datasets, bound, retention };

    orphans.clear();
    for volume in &stored {
        let is_of_standing_definition = definition.is_some() && volume.label.definition == definition;
        if is_of_standing_definition || sweep.datasets.contains_key(&volume.spec.name) {
            sweep.volume(volume).await?;
        } else {
            orphans.insert(volume.id);
        }
    }
    Ok(())
}

/// Whether the caches show nothing to remove, so that the API server need not be asked.
fn is_accounted_for(context: &Context, stored: &[Volume], orphans: &HashSet<VolumeId>) -> bool {
    let datasets = by_volume_name(context.datasets.state());
    let may_stay = |volume: &Volume| {
        let is_only_locked = volume.dataset.claims.is_empty() && volume.locked_until_s().is_some();
        let Some(owner) = datasets.get(&volume.spec.name) else {
            return is_only_locked || orphans.contains(&volume.id);
        };
        let is_granted =
            |claim: &Claim| datasets.get(&claim.name).is_some_and(|reader| grants(owner, reader));
        volume.dataset.claims.iter().all(is_granted)
    };
    let published = context.dataset_volumes.state();
    stored.iter().all(may_stay) && published.iter().all(|volume| datasets.contains_key(&volume.name_any()))
}

/// Deletes the released PersistentVolumes of Datasets that have gone. Returns, by name, those that are not released.
async fn sweep_persistent_volumes(
    kubernetes: &Kubernetes,
    datasets: &Datasets,
) -> kube::Result<HashMap<String, PersistentVolume>> {
    let mut bound = HashMap::new();
    for published in
        kubernetes.all::<PersistentVolume>().list(&ListParams::default().labels(UID_LABEL)).await?
    {
        if !volumes::is_released(&published) {
            bound.insert(published.name_any(), published);
        } else if !datasets.contains_key(&published.name_any()) {
            kubernetes.delete(&published).await?;
        }
    }
    Ok(bound)
}

/// What the API server said after a pool was listed, by which that pool's volumes are judged.
struct Sweep<'a> {
    kubernetes: &'a Kubernetes,
    metadata: &'a MetadataClient,
    datasets: Datasets,
    /// The Datasets' PersistentVolumes that still have a claim, by name.
    bound: HashMap<String, PersistentVolume>,
    retention: Duration,
}

impl Sweep<'_> {
    /// Ends the volume's unwanted claims. A deleted Dataset's volume goes to the trash once it has no claim and no lock left.
    async fn volume(&self, volume: &Volume) -> Result<(), Error> {
        let is_deleted = !self.datasets.contains_key(&volume.spec.name);
        if is_deleted && volume.dataset.claims.is_empty() && volume.locked_until_s().is_none() {
            tracing::info!(volume = volume.spec.name, "moving a deleted Dataset to the trash");
            self.metadata.delete_volume(volume.id).await?;
            clear_import(self.kubernetes, volume).await?;
        }

        for claim in &volume.dataset.claims {
            if self.is_wanted(volume, claim) {
                continue;
            }
            let is_readers = claim.name != volume.spec.name;
            match claim.closed_s {
                None if is_readers => self.close(volume, claim).await?,
                Some(closed_s) if is_readers && self.may_be_mounted(claim, closed_s).await? => {}
                _ => self.release(volume, claim).await?,
            }
        }
        Ok(())
    }

    fn is_wanted(&self, volume: &Volume, claim: &Claim) -> bool {
        let owner = self.datasets.get(&volume.spec.name);
        if claim.name == volume.spec.name {
            // The owner's claim outlives its Dataset for as long as a pod uses it.
            return owner.is_some() || self.bound.contains_key(&claim.name);
        }
        owner.zip(self.datasets.get(&claim.name)).is_some_and(|(owner, reader)| grants(owner, reader))
    }

    /// Stops new pods from mounting a reader's claim.
    async fn close(&self, volume: &Volume, claim: &Claim) -> Result<(), Error> {
        let update = DatasetUpdate::Serve { claim: claim.name.clone(), digest: None };
        self.metadata.update_dataset(volume.id, update).await?;
        tracing::info!(
            volume = volume.spec.name,
            claim = claim.name,
            "closed a claim that is no longer granted"
        );
        Ok(())
    }

    /// Whether a pod may still have a closed claim mounted. A pod that was made after the claim closed cannot mount it,
    /// and would otherwise be waited on for ever.
    async fn may_be_mounted(&self, claim: &Claim, closed_s: u64) -> kube::Result<bool> {
        let Some(bound_to) = self.bound.get(&claim.name).and_then(volumes::claim_of) else {
            return Ok(false);
        };
        let namespace = bound_to.namespace.as_deref().unwrap_or_default();
        let name = bound_to.name.as_deref().unwrap_or_default();
        let came_too_late = |pod: &Pod| {
            let is_newer =
                pod.creation_timestamp().is_some_and(|made| made.0.as_second() > (closed_s + SKEW_S) as i64);
            is_newer && pods::phase(pod) == Some("Pending")
        };
        Ok(!users(self.kubernetes, namespace, name).await?.iter().all(came_too_late))
    }

    async fn release(&self, volume: &Volume, claim: &Claim) -> Result<(), Error> {
        // A reader that pinned nothing gets the newest revision if it is applied again.
        let is_spared = !self.datasets.contains_key(&volume.spec.name) || claim.policy.revision.is_some();
        let spared_until_s = is_spared.then(|| unix_seconds() + self.retention.as_secs());
        let update = DatasetUpdate::Release { claim: claim.name.clone(), spared_until_s };
        self.metadata.update_dataset(volume.id, update).await?;
        Ok(())
    }
}

/// Removes the token and spec that a Dataset leaves in its namespace's shared Secret if it is deleted during its import.
async fn clear_import(kubernetes: &Kubernetes, volume: &Volume) -> kube::Result<()> {
    let Some((namespace, _)) = volume.label.owner.as_ref().and_then(|owner| owner.split_once('/')) else {
        return Ok(());
    };
    let Some(uid) = volume.spec.name.strip_prefix(VOLUME_PREFIX) else { return Ok(()) };

    // The operator may patch the Secret and may not get it, so an empty patch reads it.
    let entries = patch_token_secret(kubernetes, namespace, json!({})).await?.data.unwrap_or_default();
    let removals: Map<String, Value> =
        entries.into_keys().filter(|key| key.starts_with(uid)).map(|key| (key, Value::Null)).collect();
    if !removals.is_empty() {
        patch_token_secret(kubernetes, namespace, json!({"data": removals})).await?;
    }
    Ok(())
}

/// Returns the Secret as it is after a merge patch. A missing Secret counts as an empty one.
async fn patch_token_secret(kubernetes: &Kubernetes, namespace: &str, patch: Value) -> kube::Result<Secret> {
    let secrets = kubernetes.within::<Secret>(namespace);
    match secrets.patch(tokens::SECRET, &PatchParams::default(), &Patch::Merge(patch)).await {
        Err(error) if is_not_found(&error) => Ok(Secret::default()),
        outcome => outcome,
    }
}
