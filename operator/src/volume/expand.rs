//! Growing the volume of a claim that asks for more than it has.

use csi_proto::v1::{ControllerExpandVolumeRequest, controller_server::Controller};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
    runtime::events::EventType,
};
use millrace_core::size;
use serde_json::json;
use tonic::Request;

use super::{
    error::Error,
    objects::{RequestedSize, requested_size},
};
use crate::{context::Context, kube::volumes};

fn capacity_bytes(claim: &PersistentVolumeClaim) -> Option<u64> {
    let quantity = claim.status.as_ref()?.capacity.as_ref()?.get("storage")?;
    size::parse(&quantity.0).ok()
}

/// Grows the volume, then its PersistentVolume and last the claim's status, so that a failure leaves the claim to be
/// expanded again. It does nothing for a claim that is large enough, or is another driver's.
pub async fn expand(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    volume_name: &str,
    context: &Context,
) -> Result<(), Error> {
    let Ok(RequestedSize { quantity, range }) = requested_size(spec) else { return Ok(()) };
    if capacity_bytes(claim).is_none_or(|bytes| bytes >= range.required_bytes as u64) {
        return Ok(());
    }
    let kubernetes = &context.kubernetes;
    let Some(volume) = kubernetes.all::<PersistentVolume>().get_opt(volume_name).await? else {
        return Ok(());
    };
    let Some(handle) = volumes::handle_of(&volume) else { return Ok(()) };

    let request = ControllerExpandVolumeRequest { volume_id: handle.into(), capacity_range: Some(range) };
    context.csi.controller_expand_volume(Request::new(request)).await?;

    let capacity = json!({"capacity": {"storage": quantity}});
    kubernetes.merge(&volume, json!({"spec": capacity})).await?;
    let claims = kubernetes.beside::<PersistentVolumeClaim>(claim);
    let patch = Patch::Merge(json!({"status": capacity}));
    claims.patch_status(&claim.name_any(), &PatchParams::default(), &patch).await?;

    let note = format!("the volume now holds {}", quantity.0);
    kubernetes.event(claim, EventType::Normal, "VolumeResizeSuccessful", &note).await;
    Ok(())
}
