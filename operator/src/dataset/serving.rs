//! Giving pods a Dataset's files: which revision its claim serves.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{ResourceExt, api::ListParams};
use millrace_crds::dataset::Dataset;
use millrace_protocol::dataset::DatasetUpdate;

use super::{error::Error, names::volume_name, record::Record};
use crate::kube::Kubernetes;

/// The pods that have a claim and have not ended, straight from the API server.
pub async fn users(kubernetes: &Kubernetes, namespace: &str, claim: &str) -> kube::Result<Vec<Pod>> {
    let not_ended = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    let mut pods = kubernetes.within::<Pod>(namespace).list(&not_ended).await?.items;
    pods.retain(|pod| {
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        volumes
            .filter_map(|volume| volume.persistent_volume_claim.as_ref())
            .any(|source| source.claim_name == claim)
    });
    Ok(pods)
}

/// The name of one of the pods that use the Dataset's claim.
async fn first_user(dataset: &Dataset, kubernetes: &Kubernetes) -> kube::Result<Option<String>> {
    let pods = users(kubernetes, &dataset.namespace().unwrap_or_default(), &dataset.name_any()).await?;
    Ok(pods.first().map(ResourceExt::name_any))
}

/// Gives the claim the revision that the spec asks for. Returns the pod that stands in the way, if one does.
///
/// The claim is closed before the pods are listed for the last time. A pod that mounted earlier is in that
/// list, and one that comes later gets the new revision, so pods that overlap never differ.
pub async fn advance(
    dataset: &Dataset,
    kubernetes: &Kubernetes,
    record: &mut Record<'_>,
) -> Result<Option<String>, Error> {
    let name = volume_name(dataset);
    let state = &record.volume.dataset;
    let claim = state.claim(&name);
    let current = claim.and_then(|claim| claim.revision.clone());
    let mut is_closed = claim.is_some_and(|claim| claim.closed_s.is_some());
    let asked_for = state.revision(dataset.spec.revision.as_deref());
    let wanted = asked_for.map(|revision| revision.digest.clone()).or(current.clone());

    let mut blocker = None;
    if current.is_some() && wanted != current {
        blocker = first_user(dataset, kubernetes).await?;
        if blocker.is_none() {
            record.update(DatasetUpdate::Serve { claim: name.clone(), digest: None }).await?;
            is_closed = true;
            blocker = first_user(dataset, kubernetes).await?;
        }
    }

    let next = if blocker.is_some() { &current } else { &wanted };
    if next.is_some() && (is_closed || *next != current) {
        record.update(DatasetUpdate::Serve { claim: name, digest: next.clone() }).await?;
    }
    Ok(blocker)
}

pub fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
}
