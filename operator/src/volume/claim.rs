//! The reconciler of claims.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::{
    ResourceExt,
    runtime::{controller::Action, events::EventType},
};
use millrace_crds::GROUP;
use millrace_csi::DRIVER_NAME;

use super::{attributes, error::Error, expand::expand, provision};
use crate::{
    context::Context,
    kube::{error::describe, is_deleted},
};

/// Kubernetes sets this annotation when the claim is ready to be provisioned, in either binding mode.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

pub async fn reconcile(claim: Arc<PersistentVolumeClaim>, context: Arc<Context>) -> Result<Action, Error> {
    let spec = claim.spec.clone().unwrap_or_default();
    let bound_to = spec.volume_name.as_deref().filter(|name| !name.is_empty());
    if provision::is_under_way(&claim) && (bound_to.is_some() || is_deleted(&*claim)) {
        provision::end(&claim, &context).await?;
    }
    if is_deleted(&*claim) {
        return Ok(Action::await_change());
    }

    // The sidecars pass over a claim whose source is of a kind that they do not know.
    if context.settings.sidecars && (bound_to.is_some() || source_group(&spec) != Some(GROUP)) {
        return Ok(Action::await_change());
    }

    if let Some(volume) = bound_to {
        let outcome = expand(&claim, &spec, volume, &context).await;
        report(&claim, &context, "VolumeResizeFailed", outcome).await?;
        let outcome = attributes::modify(&claim, &spec, volume, &context).await;
        report(&claim, &context, "VolumeModifyFailed", outcome).await?;
    } else if claim.annotations().get(PROVISIONER).is_some_and(|name| name == DRIVER_NAME)
        && !is_for_populator(&spec)
    {
        let outcome = provision::provision(&claim, &spec, &context).await;
        return report(&claim, &context, "ProvisioningFailed", outcome).await;
    }
    Ok(Action::await_change())
}

/// Whether a volume populator is to fill a claim of its own, and then hand that claim's volume to this one.
fn is_for_populator(spec: &PersistentVolumeClaimSpec) -> bool {
    source_group(spec).is_some_and(|group| !matches!(group, "" | GROUP | "snapshot.storage.k8s.io"))
}

fn source_group(spec: &PersistentVolumeClaimSpec) -> Option<&str> {
    spec.data_source_ref.as_ref()?.api_group.as_deref()
}

/// Records a failure as an event on the claim, and passes the outcome on.
async fn report<T>(
    claim: &PersistentVolumeClaim,
    context: &Context,
    reason: &str,
    outcome: Result<T, Error>,
) -> Result<T, Error> {
    if let Err(error) = &outcome {
        context.kubernetes.event(claim, EventType::Warning, reason, &describe(error)).await;
    }
    outcome
}
