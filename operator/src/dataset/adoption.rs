//! Datasets that outlive their objects.
//!
//! A rebuilt Kubernetes cluster, a restore of its objects into another, or a deleted CustomResourceDefinition takes a Dataset's
//! object away, and nobody has asked for its data to go. So a volume is labelled with the UID of the definition, and a
//! missing object counts as deleted only while that same definition stands. Any other is an *orphan*, and stays.
//!
//! A new Dataset of the same name and source adopts an orphan once its own import has listed the source. Until then it
//! has only a volume of its own, so its token reaches nothing of the orphan's. A claim's name is no proof of whose it
//! is, so a claim must also list as it did for the orphan.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    ResourceExt,
    runtime::{events::EventType, reflector::ObjectRef},
};
use millrace_crds::dataset::Dataset;
use millrace_protocol::{
    dataset::{DatasetUpdate, Proof},
    volume::{Label, Volume},
};
use serde_json::json;

use super::{
    error::Error,
    names::{UID_LABEL, uid, volume_name},
    record::Record,
    runs::import_spec,
};
use crate::{
    context::Context,
    kube::{Kubernetes, build::owned_by, definitions, digest},
};

fn label_of(dataset: &Dataset, definition: Option<String>) -> Label {
    // Waiting changes when a source is read, and not which source it is.
    let mut unwaiting = dataset.clone();
    if let Some(claim) = &mut unwaiting.spec.source.pvc {
        claim.wait_for_writers = None;
    }
    Label {
        owner: Some(format!("{}/{}", dataset.namespace().unwrap_or_default(), dataset.name_any())),
        source: Some(digest(&import_spec(&unwaiting))),
        definition,
    }
}

async fn keep_label(
    dataset: &Dataset,
    kubernetes: &Kubernetes,
    record: &mut Record<'_>,
) -> Result<(), Error> {
    let definition = match &record.volume.label.definition {
        Some(known) => Some(known.clone()),
        None => definitions::standing::<Dataset>(kubernetes).await?,
    };
    let label = label_of(dataset, definition);
    if label != record.volume.label {
        record.metadata.label_volume(record.volume.id, label.clone()).await?;
        record.volume.label = label;
    }
    Ok(())
}

/// The orphans that had this Dataset's name and source. One that was deleted from this cluster is none of them.
async fn namesakes(record: &Record<'_>) -> Result<Vec<Volume>, Error> {
    let own = &record.volume.label;
    let mut volumes: Vec<Volume> = record.metadata.datasets().await?;
    volumes.retain(|Volume { id, label, dataset, .. }| {
        *id != record.volume.id
            && label.owner == own.owner
            && label.source == own.source
            && own.definition.is_some()
            && label.definition != own.definition
            && !dataset.revisions.is_empty()
    });
    Ok(volumes)
}

/// Labels the Dataset's volume, and takes the next step of any adoption. That replaces `record`'s volume.
pub async fn advance(
    dataset: &Dataset,
    kubernetes: &Kubernetes,
    record: &mut Record<'_>,
) -> Result<(), Error> {
    keep_label(dataset, kubernetes, record).await?;
    let state = &record.volume.dataset;
    let is_new = state.requested.is_none() && state.imported.is_none();
    match state.proof.clone() {
        None if is_new && !namesakes(record).await?.is_empty() => {
            record.update(DatasetUpdate::WantProof(true)).await?;
        }
        Some(Proof::Listing(listing)) => {
            let is_listed = |orphan: &Volume| {
                dataset.spec.source.pvc.is_none()
                    || orphan.dataset.revision(None).is_some_and(|newest| newest.listing == listing)
            };
            match namesakes(record).await?.into_iter().rfind(is_listed) {
                Some(orphan) => adopt(dataset, kubernetes, record, &orphan).await?,
                None => record.update(DatasetUpdate::WantProof(false)).await?,
            }
        }
        None | Some(Proof::Wanted) => {}
    }
    Ok(())
}

async fn adopt(
    dataset: &Dataset,
    kubernetes: &Kubernetes,
    record: &mut Record<'_>,
    orphan: &Volume,
) -> Result<(), Error> {
    record.metadata.adopt_dataset(orphan.id, volume_name(dataset)).await?;
    record.volume = record.metadata.volume(orphan.id).await?.volume;
    let note = format!("adopted {}, which the pool kept from an earlier object", orphan.spec.name);
    kubernetes.event(dataset, EventType::Normal, "Adopted", &note).await;
    keep_label(dataset, kubernetes, record).await
}

/// Has the garbage collector remove a claim that was made for an earlier object of this name, and restored without its
/// owner. It selects that object's volume, and a selector cannot be changed.
pub async fn clear_earlier_claim(dataset: &Dataset, context: &Context) -> Result<(), Error> {
    let name = dataset.name_any();
    let key = ObjectRef::new(&name).within(&dataset.namespace().unwrap_or_default());
    let Some(claim) = context.dataset_claims.get(&key) else { return Ok(()) };
    let Some(earlier) = claim.labels().get(UID_LABEL).filter(|label| **label != uid(dataset)) else {
        return Ok(());
    };

    if claim.owner_references().iter().all(|owner| owner.uid != *earlier) {
        let owner = OwnerReference { uid: earlier.clone(), ..owned_by(dataset) };
        let patch =
            json!({"metadata": {"resourceVersion": claim.resource_version(), "ownerReferences": [owner]}});
        context.kubernetes.merge(&*claim, patch).await?;
    }
    Err(Error::EarlierClaim { claim: name })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_the_same_source_whether_or_not_its_writers_are_awaited() {
        let label = |pvc| {
            let spec = serde_json::from_value(json!({"source": {"pvc": pvc}})).unwrap();
            label_of(&Dataset::new("d", spec), None)
        };
        assert!(
            label(json!({"claimName": "a"})) == label(json!({"claimName": "a", "waitForWriters": false}))
        );
        assert!(label(json!({"claimName": "a"})) != label(json!({"claimName": "b"})));
    }
}
