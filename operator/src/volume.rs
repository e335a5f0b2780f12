//! Moves to the trash the volumes of released PersistentVolumes whose reclaim policy says so.

use std::sync::Arc;

use anyhow::Result;
use csi_proto::v1::{DeleteVolumeRequest, controller_server::Controller};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::{controller::Action, events::EventType},
};
use millrace_csi::{DRIVER_NAME, controller::Holders, handle::Handle};
use serde_json::json;

use crate::{Context, api, claim::refusal};

pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The upstream provisioner's, so that either can take over from the other. It keeps a PersistentVolume
/// that is deleted before its claim from leaking its data.
pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

pub fn handle_of(volume: &PersistentVolume) -> Option<String> {
    volume
        .spec
        .as_ref()?
        .csi
        .as_ref()
        .filter(|csi| csi.driver == DRIVER_NAME)
        .map(|csi| csi.volume_handle.clone())
}

/// The phase lags: an administrator may just have cleared `claimRef` to reuse the volume.
pub fn is_released(volume: &PersistentVolume) -> bool {
    let had_claim = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.as_ref()).is_some();
    had_claim && volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Released"))
}

fn is_doomed(volume: &PersistentVolume) -> bool {
    is_released(volume)
        && volume
            .spec
            .as_ref()
            .is_some_and(|spec| spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete"))
}

/// Asks the API server itself, since a cache may lack a PersistentVolume that was just made.
pub async fn holders(client: &Client, volume_id: &str) -> Result<Holders> {
    let mut holders = Holders::default();
    for volume in Api::<PersistentVolume>::all(client.clone()).list(&ListParams::default()).await? {
        if handle_of(&volume).as_deref() != Some(volume_id) {
            continue;
        }
        if !is_doomed(&volume) {
            holders.remaining = Some(volume.name_any());
        } else if let Some(claim) = volume.spec.and_then(|spec| spec.claim_ref) {
            holders.last_claim =
                claim.namespace.zip(claim.name).map(|(namespace, name)| format!("{namespace}/{name}"));
        }
    }
    Ok(holders)
}

pub async fn reconcile(seen: Arc<PersistentVolume>, context: Arc<Context>) -> Result<Action> {
    let ours = seen.annotations().get(PROVISIONED_BY).is_some_and(|name| name == DRIVER_NAME);
    if !ours || !(is_doomed(&seen) || seen.metadata.deletion_timestamp.is_some()) {
        return Ok(Action::await_change());
    }
    // Data is never deleted on the word of a cache.
    let volumes = Api::<PersistentVolume>::all(context.kubernetes.client.clone());
    let Some(volume) = volumes.get_opt(&seen.name_any()).await? else { return Ok(Action::await_change()) };
    let volume_id = handle_of(&volume).unwrap_or_default();
    let deleting = volume.metadata.deletion_timestamp.is_some();
    let has_cluster =
        Handle::parse(&volume_id).is_some_and(|handle| context.pools.cluster(Some(&handle.cluster)).is_ok());
    if is_doomed(&volume) && (has_cluster || !deleting) {
        if let Err(error) = context
            .csi
            .delete_volume(tonic::Request::new(DeleteVolumeRequest { volume_id }))
            .await
            .map_err(refusal)
        {
            context
                .kubernetes
                .event(&volume, EventType::Warning, "VolumeFailedDelete", &error.to_string())
                .await;
            return Err(error);
        }
        if !deleting {
            return api::delete(&volumes, &volume).await.map(|()| Action::await_change());
        }
    }
    let bound = volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
    if deleting && !bound && volume.finalizers().iter().any(|name| name == FINALIZER) {
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        volumes.patch(&volume.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await?;
    }
    Ok(Action::await_change())
}
