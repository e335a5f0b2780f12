//! Giving a volume the limits and tiers of its claim's VolumeAttributesClass.

use std::collections::HashMap;

use csi_proto::v1::{ControllerModifyVolumeRequest, controller_server::Controller};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::events::EventType,
};
use millrace_csi::DRIVER_NAME;
use serde_json::{Value, json};
use tonic::Request;

use super::error::Error;
use crate::{
    context::Context,
    kube::{Kubernetes, volumes},
};

/// The API is stable from Kubernetes 1.34, and can be turned on from 1.31.
const VERSIONS: [&str; 2] = ["v1", "v1beta1"];

pub fn class_name(spec: &PersistentVolumeClaimSpec) -> Option<&str> {
    spec.volume_attributes_class_name.as_deref().filter(|name| !name.is_empty())
}

/// The parameters of a class.
pub async fn parameters(kubernetes: &Kubernetes, name: &str) -> Result<HashMap<String, String>, Error> {
    for version in VERSIONS {
        let kind = GroupVersionKind::gvk("storage.k8s.io", version, "VolumeAttributesClass");
        let resource = ApiResource::from_gvk_with_plural(&kind, "volumeattributesclasses");
        if let Some(class) =
            Api::<DynamicObject>::all_with(kubernetes.client.clone(), &resource).get_opt(name).await?
            && class.data["driverName"] == DRIVER_NAME
        {
            return Ok(serde_json::from_value(class.data["parameters"].clone()).unwrap_or_default());
        }
    }
    Err(Error::NoAttributesClass { name: name.into() })
}

/// Changes the volume, then its PersistentVolume and last the claim's status, so that a failure leaves the claim to be
/// changed again. It does nothing for a claim that has its class, or is another driver's.
pub async fn modify(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    volume_name: &str,
    context: &Context,
) -> Result<(), Error> {
    let Some(status) = claim.status.as_ref().filter(|status| status.phase.as_deref() == Some("Bound")) else {
        return Ok(());
    };
    let Some(wanted) = class_name(spec) else { return Ok(()) };
    if status.current_volume_attributes_class_name.as_deref() == Some(wanted)
        && status.modify_volume_status.is_none()
    {
        return Ok(());
    }
    let kubernetes = &context.kubernetes;
    let Some(volume) = kubernetes.all::<PersistentVolume>().get_opt(volume_name).await? else {
        return Ok(());
    };
    let Some(handle) = volumes::handle_of(&volume) else { return Ok(()) };

    let change = async {
        let mutable_parameters = parameters(kubernetes, wanted).await?;
        let request = ControllerModifyVolumeRequest { volume_id: handle.into(), mutable_parameters };
        context.csi.controller_modify_volume(Request::new(request)).await?;
        Ok(kubernetes.merge(&volume, json!({"spec": {"volumeAttributesClassName": wanted}})).await?)
    };
    let outcome: Result<(), Error> = change.await;
    let status = match outcome {
        Ok(()) => json!({"currentVolumeAttributesClassName": wanted, "modifyVolumeStatus": Value::Null}),
        Err(_) => {
            json!({"modifyVolumeStatus": {"status": "Pending", "targetVolumeAttributesClassName": wanted}})
        }
    };
    let patch = Patch::Merge(json!({"status": status}));
    kubernetes
        .beside::<PersistentVolumeClaim>(claim)
        .patch_status(&claim.name_any(), &PatchParams::default(), &patch)
        .await?;

    outcome?;
    let note = format!("the volume now has the settings of {wanted}");
    kubernetes.event(claim, EventType::Normal, "VolumeModifySuccessful", &note).await;
    Ok(())
}
