//! The claim through which pods mount a Dataset, and the PersistentVolume that it binds to.

use k8s_openapi::{
    api::core::v1::{
        CSIPersistentVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeClaim,
        PersistentVolumeClaimSpec, PersistentVolumeSpec, VolumeResourceRequirements,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{ResourceExt, api::ObjectMeta};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_csi::{DRIVER_NAME, handle::Handle};

use crate::{
    dataset::names::{labels, metadata, volume_name},
    kube::build::{selecting, storage},
};

const ACCESS_MODE: &str = "ReadOnlyMany";
const MIB: u64 = 1 << 20;

/// The Dataset's claim. Its selector keeps it from binding to anything but the Dataset's own volume, which appears at
/// Ready.
pub fn claim(dataset: &Dataset) -> PersistentVolumeClaim {
    // A claim must ask for something, and is made before the size is known.
    let requests = Some(storage(Quantity(MIB.to_string())));
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec![ACCESS_MODE.into()]),
        // An absent name would mean the default class.
        storage_class_name: Some(String::new()),
        selector: Some(selecting(labels(dataset))),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..PersistentVolumeClaimSpec::default()
    };
    PersistentVolumeClaim { metadata: metadata(dataset, dataset.name_any()), spec: Some(spec), status: None }
}

/// The PersistentVolume that is reserved for `claim`. It is retained: the data goes with the Dataset, and not with its
/// claim.
pub fn volume(
    dataset: &Dataset,
    cluster: &StorageCluster,
    claim: &PersistentVolumeClaim,
    bytes: u64,
) -> PersistentVolume {
    let handle = Handle { cluster: cluster.name_any(), name: volume_name(dataset) };
    let reserved_for = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("PersistentVolumeClaim".into()),
        namespace: dataset.namespace(),
        name: Some(dataset.name_any()),
        uid: Some(claim.uid().unwrap_or_default()),
        ..ObjectReference::default()
    };
    let spec = PersistentVolumeSpec {
        access_modes: Some(vec![ACCESS_MODE.into()]),
        persistent_volume_reclaim_policy: Some("Retain".into()),
        capacity: Some(storage(Quantity(format!("{}Mi", bytes.div_ceil(MIB).max(1))))),
        claim_ref: Some(reserved_for),
        csi: Some(CSIPersistentVolumeSource {
            driver: DRIVER_NAME.into(),
            volume_handle: handle.to_string(),
            read_only: Some(true),
            ..CSIPersistentVolumeSource::default()
        }),
        ..PersistentVolumeSpec::default()
    };
    let metadata =
        ObjectMeta { name: Some(handle.name), labels: Some(labels(dataset)), ..ObjectMeta::default() };
    PersistentVolume { metadata, spec: Some(spec), status: None }
}
