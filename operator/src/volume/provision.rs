//! Making the volume and the PersistentVolume of a new claim, and undoing that if it is left half done.

use csi_proto::v1::{
    DeleteVolumeRequest, VolumeContentSource,
    controller_server::Controller,
    volume_content_source::{Type, VolumeSource},
};
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::PostParams, runtime::events::EventType};
use millrace_csi::handle::Handle;
use serde_json::json;
use tonic::Request;

use super::{error::Error, objects};
use crate::{
    context::Context,
    kube::{Kubernetes, has_finalizer, volumes},
    pool::spec::has_served,
};

/// The finalizer of a claim whose volume may exist with no PersistentVolume to name it.
const PROVISIONING: &str = "millrace.dev/provisioning";

pub fn is_under_way(claim: &PersistentVolumeClaim) -> bool {
    has_finalizer(claim, PROVISIONING)
}

pub async fn provision(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    context: &Context,
) -> Result<(), Error> {
    let kubernetes = &context.kubernetes;
    let name = objects::volume_name(claim);
    let volumes = kubernetes.all::<PersistentVolume>();
    if volumes.get_opt(&name).await?.is_some() {
        return Ok(());
    }

    let class_name = spec.storage_class_name.as_deref().ok_or(Error::NoClass)?;
    let class = kubernetes.all::<StorageClass>().get(class_name).await?;
    let source = clone_source(claim, spec, kubernetes).await?;
    let request = objects::create_request(&name, spec, &class, source)?;

    if !is_under_way(claim) {
        let patch = json!({"metadata": {"uid": claim.uid(), "finalizers": [PROVISIONING]}});
        kubernetes.merge_strategically(claim, patch).await?;
    }
    let created = context.csi.create_volume(Request::new(request)).await?;
    let handle = created.into_inner().volume.ok_or(Error::NoVolume)?.volume_id;
    let volume = objects::persistent_volume(claim, spec, &class, &handle)?;
    volumes.create(&PostParams::default(), &volume).await?;

    let note = format!("made the volume {handle}");
    kubernetes.event(claim, EventType::Normal, "ProvisioningSucceeded", &note).await;
    Ok(())
}

/// The volume of the claim that this one is to be a clone of, if it names one.
async fn clone_source(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    kubernetes: &Kubernetes,
) -> Result<Option<VolumeContentSource>, Error> {
    // The API server copies dataSource here.
    let Some(reference) = &spec.data_source_ref else { return Ok(None) };
    let is_claim = reference.kind == "PersistentVolumeClaim"
        && reference.api_group.as_deref().unwrap_or_default().is_empty();
    let is_local = reference.namespace.is_none() || reference.namespace == claim.namespace();
    if !is_claim || !is_local {
        return Err(Error::UnsupportedSource);
    }

    let name = &reference.name;
    let source = kubernetes.beside::<PersistentVolumeClaim>(claim).get_opt(name).await?;
    let source = source.ok_or_else(|| Error::MissingSource { claim: name.clone() })?;
    let unbound = || Error::UnboundSource { claim: name.clone() };
    let volume = source.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()).ok_or_else(unbound)?;
    let volume = kubernetes.all::<PersistentVolume>().get(volume).await?;
    // Any claim can name any volume, but only the one that it is bound to may read it.
    if volumes::claim_of(&volume).and_then(|bound| bound.uid.clone()) != source.uid() {
        return Err(unbound());
    }

    let handle = volumes::handle_of(&volume).ok_or_else(|| Error::ForeignSource { claim: name.clone() })?;
    Ok(Some(VolumeContentSource { r#type: Some(Type::Volume(VolumeSource { volume_id: handle.into() })) }))
}

/// Removes the finalizer of a claim that has been bound or deleted. First it deletes any volume that was made for the
/// claim and never got a PersistentVolume.
pub async fn end(claim: &PersistentVolumeClaim, context: &Context) -> Result<(), Error> {
    let kubernetes = &context.kubernetes;
    if kubernetes.all::<PersistentVolume>().get_opt(&objects::volume_name(claim)).await?.is_none() {
        delete_unpublished(claim, context).await?;
    }

    let patch =
        json!({"metadata": {"uid": claim.uid(), "$deleteFromPrimitiveList/finalizers": [PROVISIONING]}});
    Ok(kubernetes.merge_strategically(claim, patch).await?)
}

/// Deletes the claim's volume from the pool that its class names, or from every pool if that cannot be told.
async fn delete_unpublished(claim: &PersistentVolumeClaim, context: &Context) -> Result<(), Error> {
    let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
    let class = context.kubernetes.all::<StorageClass>().get_opt(class).await?;
    let named = class.and_then(|class| class.parameters?.remove("cluster"));

    for cluster in context.pools.clusters.state() {
        if has_served(&cluster) && named.as_ref().is_none_or(|named| *named == cluster.name_any()) {
            let handle = Handle { cluster: cluster.name_any(), name: objects::volume_name(claim) };
            let request = DeleteVolumeRequest { volume_id: handle.to_string() };
            context.csi.delete_volume(Request::new(request)).await?;
        }
    }
    Ok(())
}
