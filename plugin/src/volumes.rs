//! Changes to volumes that must first be checked against Kubernetes, which a storage pod cannot ask.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{ResourceExt, api::ListParams, core::PartialObjectMeta};
use millrace_admin::trash::{Entry, Selector};
use millrace_crds::dataset::Dataset;

use crate::{
    claims::persistent_volume_of,
    cluster::{Cluster, full_name},
};

/// What the name of a Dataset object's volume begins with, before the object's UID.
pub const DATASET_VOLUME_PREFIX: &str = "dataset-";

pub(crate) fn dataset_volume(dataset: &impl ResourceExt) -> String {
    format!("{DATASET_VOLUME_PREFIX}{}", dataset.uid().unwrap_or_default())
}

/// Every Dataset's metadata. Their specs are not decoded, so one that this release cannot read stops nothing.
async fn datasets(cluster: &Cluster) -> Result<Vec<PartialObjectMeta<Dataset>>> {
    Ok(cluster.list(cluster.all()).await?)
}

/// Fails if any claim, Dataset or PersistentVolume refers to the volume.
///
/// Claims are read first, so that one that gets its PersistentVolume meanwhile is seen one way or the other.
async fn ensure_unclaimed(cluster: &Cluster, name: &str) -> Result<()> {
    let storage = cluster.storage_pods().await?;

    let is_owner = |claim: &&PersistentVolumeClaim| {
        persistent_volume_of(claim) == Some(name)
            || name == format!("pvc-{}", claim.uid().unwrap_or_default())
    };
    if let Some(claim) = cluster.list(cluster.all()).await?.iter().find(is_owner) {
        bail!("{name} belongs to {}: delete its claim", full_name(claim));
    }

    if name.starts_with(DATASET_VOLUME_PREFIX)
        && let Some(dataset) =
            datasets(cluster).await?.iter().find(|dataset| name == dataset_volume(*dataset))
    {
        bail!("{name} belongs to the Dataset {}: delete that", full_name(dataset));
    }

    let bindings = cluster.bindings(&storage.storage_cluster).await?;
    if let Some(binding) = bindings.iter().find(|binding| binding.volume == name) {
        bail!(
            "the PersistentVolume {} names {name}: delete it first, after any claim on it",
            binding.persistent_volume
        );
    }
    Ok(())
}

/// Moves a volume to the trash, unless something in Kubernetes refers to it.
pub async fn remove(cluster: &Cluster, name: &str) -> Result<()> {
    ensure_unclaimed(cluster, name).await?;
    cluster.forward("volume", &["remove", "--unclaimed", "--", name]).await
}

pub(crate) async fn find_in_trash(cluster: &Cluster, selector: Selector<'_>) -> Result<Entry> {
    Ok(selector.choose(cluster.query("volumes", &[]).await?)?)
}

/// Deletes an entry of the trash for good.
pub async fn purge(cluster: &Cluster, selector: Selector<'_>) -> Result<()> {
    let Entry { id, status, .. } = find_in_trash(cluster, selector).await?;
    cluster.forward("volume", &["purge", &format!("--id={}", id.0), "--", &status.name]).await
}

/// Whether a Dataset only reads another one. It is listed by name, since users need no right to get Datasets.
async fn is_shared_copy(cluster: &Cluster, dataset: &PartialObjectMeta<Dataset>) -> Result<bool> {
    let api = cluster.in_namespace::<Dataset>(&dataset.namespace().unwrap_or_default());
    let by_name = ListParams::default().fields(&format!("metadata.name={}", dataset.name_any()));
    let found = cluster.send(api.list(&by_name)).await?;
    Ok(found.iter().any(|dataset| dataset.spec.source.dataset.is_some()))
}

/// Gives a volume whose Dataset object has gone to `heir`, which is a Dataset as NAMESPACE/NAME.
pub async fn adopt(cluster: &Cluster, volume: &str, heir: &str) -> Result<()> {
    let datasets = datasets(cluster).await?;
    if let Some(owner) = datasets.iter().find(|dataset| dataset_volume(*dataset) == volume) {
        bail!("{volume} belongs to the Dataset {}", full_name(owner));
    }

    let dataset = datasets.iter().find(|dataset| full_name(*dataset) == heir).with_context(|| {
        format!("there is no Dataset {heir}: apply it first, and name it as NAMESPACE/NAME")
    })?;
    ensure!(
        !is_shared_copy(cluster, dataset).await?,
        "{heir} reads another Dataset, and has no data of its own"
    );
    cluster.forward("dataset", &["adopt", "--", volume, &dataset_volume(dataset)]).await
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use serde_json::json;

    use super::*;
    use crate::fixture::{PODS, cluster_of, list_of, storage_pod};

    #[tokio::test]
    async fn a_volume_that_anything_refers_to_is_not_removed() {
        let metadata = |name: &str, uid: &str| json!({"namespace": "team", "name": name, "uid": uid});
        let claims = [
            json!({"metadata": metadata("new", "1")}),
            json!({"metadata": metadata("old", "2"), "spec": {"volumeName": "bound"}}),
        ];
        let persistent_volumes = [("here", "fast/kept"), ("elsewhere", "second/free")].map(|(name, handle)| {
            json!({"metadata": {"name": name}, "spec": {"csi": {"driver": millrace_csi::DRIVER_NAME, "volumeHandle": handle}}})
        });
        let routes = Router::new()
            .route(PODS, list_of([storage_pod("a", "fast")]))
            .route("/api/v1/persistentvolumeclaims", list_of(claims))
            .route("/api/v1/persistentvolumes", list_of(persistent_volumes))
            .route(
                "/apis/storage.millrace.dev/v1alpha1/datasets",
                list_of([json!({"metadata": metadata("d", "3")})]),
            );
        let cluster = cluster_of(routes).await;

        for (name, owner) in
            [("pvc-1", "team/new"), ("bound", "team/old"), ("dataset-3", "team/d"), ("kept", "here")]
        {
            let error = ensure_unclaimed(&cluster, name).await.unwrap_err().to_string();
            assert!(error.contains(owner), "{error}");
        }
        ensure_unclaimed(&cluster, "free").await.unwrap();
    }
}
