//! Making a claim from a Snapshot.

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{
        PersistentVolumeClaim, PersistentVolumeClaimSpec, TypedObjectReference, VolumeResourceRequirements,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::api::{ObjectMeta, PostParams};
use millrace_crds::{GROUP, snapshot::Snapshot};

use crate::Cluster;

/// The new claim is like the snapshot's own. If that has gone, it is of the pool's class, and a tenth larger than the files.
pub async fn claim(cluster: &Cluster, namespace: Option<&str>, snapshot: &str, name: &str) -> Result<()> {
    let namespace = namespace.unwrap_or(cluster.client.default_namespace());
    let found: Snapshot = cluster.get(cluster.in_namespace(namespace), snapshot).await?;
    let status = found.status.unwrap_or_default();
    let (handle, bytes) = status.handle.zip(status.bytes).with_context(|| {
        format!("the Snapshot has not been taken: see `kubectl describe snapshots.{GROUP} {snapshot}`")
    })?;

    let claims = cluster.in_namespace::<PersistentVolumeClaim>(namespace);
    let source = cluster
        .send(claims.get_opt(&found.spec.claim_name))
        .await?
        .and_then(|claim| claim.spec)
        .unwrap_or_default();
    let size = Quantity(format!("{}Mi", ((bytes + bytes / 10) >> 20) + 1));
    let fitted =
        VolumeResourceRequirements { requests: Some([("storage".into(), size)].into()), limits: None };
    let spec = PersistentVolumeClaimSpec {
        access_modes: source.access_modes.or(Some(vec!["ReadWriteMany".into()])),
        resources: source.resources.or(Some(fitted)),
        storage_class_name: source
            .storage_class_name
            .filter(|class| !class.is_empty())
            .or(handle.split('/').next().map(String::from)),
        volume_attributes_class_name: source.volume_attributes_class_name,
        data_source_ref: Some(TypedObjectReference {
            api_group: Some(GROUP.into()),
            kind: "Snapshot".into(),
            name: snapshot.into(),
            namespace: None,
        }),
        ..PersistentVolumeClaimSpec::default()
    };
    let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
    cluster
        .send(claims.create(
            &PostParams::default(),
            &PersistentVolumeClaim { metadata, spec: Some(spec), status: None },
        ))
        .await?;
    Ok(())
}
