//! Questions about a PersistentVolume: which Millrace volume it names, and whether its claim has gone.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client, ResourceExt, api::ListParams};
use millrace_csi::{DRIVER_NAME, controller::Holders, handle::Handle};

use super::{Kubernetes, error::WriteError};

/// The CSI handle of the volume, or `None` if it is another driver's.
pub fn handle_of(volume: &PersistentVolume) -> Option<&str> {
    let csi = volume.spec.as_ref()?.csi.as_ref()?;
    (csi.driver == DRIVER_NAME).then_some(&csi.volume_handle)
}

/// The claim that the volume is, or was, bound to. Any claim can name any volume, so only this says whose it is.
pub fn claim_of(volume: &PersistentVolume) -> Option<&ObjectReference> {
    volume.spec.as_ref()?.claim_ref.as_ref()
}

pub fn phase(volume: &PersistentVolume) -> Option<&str> {
    volume.status.as_ref()?.phase.as_deref()
}

/// Whether the volume's claim has been deleted. The phase alone lags: an administrator may just have cleared `claimRef`
/// to reuse the volume.
pub fn is_released(volume: &PersistentVolume) -> bool {
    let had_claim = claim_of(volume).is_some_and(|claim| claim.uid.is_some());
    had_claim && phase(volume) == Some("Released")
}

/// Whether the volume is released, and its reclaim policy says to delete its data.
pub fn is_doomed(volume: &PersistentVolume) -> bool {
    let policy = volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
    is_released(volume) && policy == Some("Delete")
}

/// The Millrace volume that a claim is bound to, straight from the API server.
pub async fn behind_claim(
    kubernetes: &Kubernetes,
    namespace: &str,
    name: &str,
) -> kube::Result<Option<Handle>> {
    let Some(claim) = kubernetes.within::<PersistentVolumeClaim>(namespace).get_opt(name).await? else {
        return Ok(None);
    };
    let bound_to =
        claim.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()).filter(|name| !name.is_empty());
    let Some(name) = bound_to else { return Ok(None) };
    let volume = kubernetes.all::<PersistentVolume>().get_opt(name).await?;
    let is_its_own =
        |volume: &PersistentVolume| claim_of(volume).is_some_and(|bound| bound.uid == claim.uid());
    Ok(volume.filter(is_its_own).as_ref().and_then(handle_of).and_then(Handle::parse))
}

/// The Millrace volume of each claim that is bound to one of these, by the claim's NAMESPACE/NAME.
pub fn by_claim(volumes: &[Arc<PersistentVolume>]) -> BTreeMap<String, Handle> {
    let entry = |volume: &Arc<PersistentVolume>| {
        let claim = claim_of(volume).filter(|_| phase(volume) == Some("Bound"))?;
        let name = format!("{}/{}", claim.namespace.as_ref()?, claim.name.as_ref()?);
        Some((name, Handle::parse(handle_of(volume)?)?))
    };
    volumes.iter().filter_map(entry).collect()
}

/// What the PersistentVolumes that have this handle say of it. It asks the API server itself, since a cache may lack a
/// PersistentVolume that was just made.
pub async fn holders(client: &Client, volume_id: &str) -> kube::Result<Holders> {
    let mut holders = Holders::default();
    for volume in Api::<PersistentVolume>::all(client.clone()).list(&ListParams::default()).await? {
        if handle_of(&volume) != Some(volume_id) {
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

/// Makes the PersistentVolume that is reserved for an unbound claim, unless it exists.
pub async fn publish(kubernetes: &Kubernetes, wanted: PersistentVolume) -> Result<(), WriteError> {
    match kubernetes.all::<PersistentVolume>().get_opt(&wanted.name_any()).await? {
        // Its claim was deleted, and has been made again. The next reconciliation makes a new one.
        Some(existing) if is_released(&existing) => kubernetes.delete(&existing).await?,
        Some(_) => {}
        None => {
            kubernetes.ensure(wanted).await?;
        }
    }
    Ok(())
}
