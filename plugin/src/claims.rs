//! Which claims and PersistentVolumes stand for which of a pool's volumes.

use std::collections::HashMap;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use millrace_csi::{DRIVER_NAME, handle::Handle};

use crate::{
    cluster::{Cluster, full_name},
    error::ApiError,
};

/// A PersistentVolume, and the volume that it names. Their names differ if a person wrote it.
pub(crate) struct Binding {
    pub persistent_volume: String,
    pub volume: String,
}

/// The volume that a PersistentVolume names, if that is Millrace's.
fn handle_of(persistent_volume: &PersistentVolume) -> Option<Handle> {
    let csi = persistent_volume.spec.as_ref()?.csi.as_ref()?;
    Handle::parse(&csi.volume_handle).filter(|_| csi.driver == DRIVER_NAME)
}

/// The PersistentVolume that a claim has, or asks for.
pub(crate) fn persistent_volume_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

impl Cluster {
    /// The name of a claim's volume in its pool. An empty `namespace` is the context's.
    pub async fn volume_of_claim(&self, namespace: &str, name: &str) -> Result<String> {
        let claim = self.get(self.in_namespace(namespace), name).await?;
        let bound = persistent_volume_of(&claim).with_context(|| format!("the claim {name} is not bound"))?;
        let handle = handle_of(&self.get(self.all(), bound).await?);
        Ok(handle.with_context(|| format!("the claim {name} is not Millrace's"))?.name)
    }

    /// The volume that a user means: that of the claim if `name` is NAMESPACE/NAME, and otherwise `name` itself.
    pub async fn volume_behind(&self, name: &str) -> Result<String> {
        match name.split_once('/') {
            Some((namespace, claim)) => self.volume_of_claim(namespace, claim).await,
            None => Ok(name.into()),
        }
    }

    /// Each PersistentVolume's claim, as NAMESPACE/NAME, in one namespace or in all.
    pub async fn claim_names(&self, namespace: Option<&str>) -> Result<HashMap<String, String>, ApiError> {
        let api = namespace.map_or_else(|| self.all(), |namespace| self.in_namespace(namespace));
        let claims = self.list(api).await?;
        Ok(claims
            .iter()
            .filter_map(|claim| Some((persistent_volume_of(claim)?.into(), full_name(claim))))
            .collect())
    }

    /// The PersistentVolumes of one StorageCluster.
    pub(crate) async fn bindings(&self, storage_cluster: &str) -> Result<Vec<Binding>, ApiError> {
        let binding = |persistent_volume: &PersistentVolume| {
            let handle = handle_of(persistent_volume).filter(|handle| handle.cluster == storage_cluster)?;
            Some(Binding { persistent_volume: persistent_volume.name_any(), volume: handle.name })
        };
        Ok(self.list(self.all()).await?.iter().filter_map(binding).collect())
    }
}
