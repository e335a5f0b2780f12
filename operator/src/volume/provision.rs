//! Making the volume and the PersistentVolume of a new claim, and undoing that if it is left half done.

use std::{collections::HashMap, time::Duration};

use csi_proto::v1::{
    DeleteVolumeRequest, VolumeContentSource,
    controller_server::Controller,
    volume_content_source::{SnapshotSource, Type, VolumeSource},
};
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec},
    storage::v1::StorageClass,
};
use kube::{
    ResourceExt,
    api::PostParams,
    runtime::{controller::Action, events::EventType},
};
use millrace_crds::{GROUP, backup::Restore, snapshot::Snapshot};
use millrace_csi::handle::Handle;
use serde_json::json;
use tonic::Request;

use super::{attributes, error::Error, objects};
use crate::{
    backup::restore,
    context::Context,
    kube::{Kubernetes, has_finalizer, volumes},
    pool::spec::has_served,
};

/// The finalizer of a claim whose volume may exist with no PersistentVolume to name it.
const PROVISIONING: &str = "millrace.dev/provisioning";

const RESTORE_INTERVAL: Duration = Duration::from_secs(3);

pub fn is_under_way(claim: &PersistentVolumeClaim) -> bool {
    has_finalizer(claim, PROVISIONING)
}

pub async fn provision(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    context: &Context,
) -> Result<Action, Error> {
    let kubernetes = &context.kubernetes;
    let name = objects::volume_name(claim);
    let volumes = kubernetes.all::<PersistentVolume>();
    if volumes.get_opt(&name).await?.is_some() {
        return Ok(Action::await_change());
    }

    let class_name = spec.storage_class_name.as_deref().ok_or(Error::NoClass)?;
    let class = kubernetes.all::<StorageClass>().get(class_name).await?;
    let restore = restore_of(claim, spec, kubernetes).await?;
    let source = if restore.is_some() { None } else { clone_source(claim, spec, kubernetes).await? };
    let attributes = match attributes::class_name(spec) {
        Some(name) => attributes::parameters(kubernetes, name).await?,
        None => HashMap::new(),
    };
    let request = objects::create_request(&name, spec, &class, source, attributes)?;

    if !is_under_way(claim) {
        let patch = json!({"metadata": {"uid": claim.uid(), "finalizers": [PROVISIONING]}});
        kubernetes.merge_strategically(claim, patch).await?;
    }
    let created = context.csi.create_volume(Request::new(request)).await?;
    let handle = created.into_inner().volume.ok_or(Error::NoVolume)?.volume_id;
    if let Some(restore) = &restore {
        let handle = Handle::parse(&handle).ok_or(Error::NoVolume)?;
        let progress = restore::advance(context, claim, restore, &handle).await;
        let (kind, reason, note) = match &progress {
            Ok(_) => (EventType::Normal, "Restoring", format!("restoring from {}", restore.spec.bucket.url)),
            Err(trouble) => (EventType::Warning, "RestoreFailed", trouble.message.clone()),
        };
        kubernetes.event(claim, kind, reason, &note).await;
        if !matches!(progress, Ok(true)) {
            return Ok(Action::requeue(RESTORE_INTERVAL));
        }
    }
    let volume = objects::persistent_volume(claim, spec, &class, &handle)?;
    volumes.create(&PostParams::default(), &volume).await?;

    let note = format!("made the volume {handle}");
    kubernetes.event(claim, EventType::Normal, "ProvisioningSucceeded", &note).await;
    if restore.is_some()
        && let Err(trouble) = restore::end(context, claim).await
    {
        tracing::warn!("cannot remove the Job of a restore: {}", trouble.message);
    }
    Ok(Action::await_change())
}

/// The Restore that the claim names as its source, if it names one.
async fn restore_of(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    kubernetes: &Kubernetes,
) -> Result<Option<Restore>, Error> {
    let Some(source) = &spec.data_source_ref else { return Ok(None) };
    let is_local = source.namespace.is_none() || source.namespace == claim.namespace();
    if source.api_group.as_deref() != Some(GROUP) || source.kind != "Restore" || !is_local {
        return Ok(None);
    }
    let found = kubernetes.beside::<Restore>(claim).get_opt(&source.name).await?;
    found.map(Some).ok_or_else(|| Error::MissingSource { claim: source.name.clone() })
}

/// The volume or the snapshot that the claim is to be a clone of, if it names one.
async fn clone_source(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    kubernetes: &Kubernetes,
) -> Result<Option<VolumeContentSource>, Error> {
    // The API server copies dataSource here.
    let Some(reference) = &spec.data_source_ref else { return Ok(None) };
    let name = &reference.name;
    let is_local = reference.namespace.is_none() || reference.namespace == claim.namespace();
    match (reference.api_group.as_deref().unwrap_or_default(), reference.kind.as_str()) {
        ("", "PersistentVolumeClaim") if is_local => {}
        (GROUP, "Snapshot") if is_local => {
            let snapshot = kubernetes.beside::<Snapshot>(claim).get_opt(name).await?;
            let status = snapshot.ok_or_else(|| Error::MissingSource { claim: name.clone() })?.status;
            let handle = status.and_then(|status| status.handle);
            let snapshot_id = handle.ok_or_else(|| Error::UntakenSnapshot { name: name.clone() })?;
            return Ok(Some(VolumeContentSource {
                r#type: Some(Type::Snapshot(SnapshotSource { snapshot_id })),
            }));
        }
        _ => return Err(Error::UnsupportedSource),
    }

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
