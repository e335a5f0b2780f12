//! The reconciler of PersistentVolumes. It moves a released one's volume to the trash, if its reclaim policy says so.

use std::sync::Arc;

use csi_proto::v1::{DeleteVolumeRequest, controller_server::Controller};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{
    ResourceExt,
    runtime::{controller::Action, events::EventType},
};
use millrace_csi::{DRIVER_NAME, handle::Handle};
use serde_json::json;
use tonic::Request;

use super::{
    error::Error,
    objects::{FINALIZER, PROVISIONED_BY},
};
use crate::{
    context::Context,
    kube::{
        has_finalizer, is_deleted,
        volumes::{self, handle_of, is_doomed},
    },
};

pub async fn reconcile(cached: Arc<PersistentVolume>, context: Arc<Context>) -> Result<Action, Error> {
    let is_ours = cached.annotations().get(PROVISIONED_BY).is_some_and(|name| name == DRIVER_NAME);
    if !is_ours || !(is_doomed(&cached) || is_deleted(&*cached)) {
        return Ok(Action::await_change());
    }
    // Data is never deleted on the word of a cache.
    let kubernetes = &context.kubernetes;
    let Some(volume) = kubernetes.all::<PersistentVolume>().get_opt(&cached.name_any()).await? else {
        return Ok(Action::await_change());
    };

    // Deleting a PersistentVolume whose StorageCluster has gone gives up on its data.
    let is_abandoned = is_deleted(&volume) && !has_cluster(&volume, &context);
    if is_doomed(&volume) && !is_abandoned {
        move_to_trash(&volume, &context).await?;
        if !is_deleted(&volume) {
            kubernetes.delete(&volume).await?;
        }
    }

    let is_bound = volumes::phase(&volume) == Some("Bound");
    if is_deleted(&volume) && !is_bound && has_finalizer(&volume, FINALIZER) {
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        kubernetes.merge_strategically(&volume, patch).await?;
    }
    Ok(Action::await_change())
}

fn has_cluster(volume: &PersistentVolume, context: &Context) -> bool {
    let handle = handle_of(volume).and_then(Handle::parse);
    handle.is_some_and(|handle| context.pools.cluster(Some(&handle.cluster)).is_ok())
}

async fn move_to_trash(volume: &PersistentVolume, context: &Context) -> Result<(), Error> {
    let request = DeleteVolumeRequest { volume_id: handle_of(volume).unwrap_or_default().into() };
    if let Err(refusal) = context.csi.delete_volume(Request::new(request)).await {
        context.kubernetes.event(volume, EventType::Warning, "VolumeFailedDelete", refusal.message()).await;
        return Err(refusal.into());
    }
    Ok(())
}
