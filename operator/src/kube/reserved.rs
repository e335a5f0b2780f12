//! A claim that the operator makes for an object, and the PersistentVolume that is reserved for that claim.

use k8s_openapi::{
    api::core::v1::{
        CSIPersistentVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeClaim,
        PersistentVolumeClaimSpec, PersistentVolumeSpec, VolumeResourceRequirements,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{ResourceExt, api::ObjectMeta};
use millrace_csi::{DRIVER_NAME, handle::Handle};

use super::build::{selecting, storage};

const MIB: u64 = 1 << 20;

pub struct Reserved {
    /// The claim's. Its labels must be those of no other object's claim.
    pub metadata: ObjectMeta,
    pub is_read_only: bool,
}

impl Reserved {
    fn access_modes(&self) -> Option<Vec<String>> {
        Some(vec![if self.is_read_only { "ReadOnlyMany" } else { "ReadWriteMany" }.into()])
    }

    /// The claim. Its selector keeps it from binding to anything but its own volume.
    pub fn claim(&self) -> PersistentVolumeClaim {
        // A claim must ask for something, and is made before the size is known.
        let requests = Some(storage(Quantity(MIB.to_string())));
        let spec = PersistentVolumeClaimSpec {
            access_modes: self.access_modes(),
            // An absent name would mean the default class.
            storage_class_name: Some(String::new()),
            selector: self.metadata.labels.clone().map(selecting),
            resources: Some(VolumeResourceRequirements { requests, limits: None }),
            ..PersistentVolumeClaimSpec::default()
        };
        PersistentVolumeClaim { metadata: self.metadata.clone(), spec: Some(spec), status: None }
    }

    /// The PersistentVolume for `claim`. It is retained: the data does not go with the claim.
    pub fn volume(&self, claim: &PersistentVolumeClaim, handle: Handle, bytes: u64) -> PersistentVolume {
        let reserved_for = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("PersistentVolumeClaim".into()),
            namespace: self.metadata.namespace.clone(),
            name: self.metadata.name.clone(),
            uid: Some(claim.uid().unwrap_or_default()),
            ..ObjectReference::default()
        };
        let spec = PersistentVolumeSpec {
            access_modes: self.access_modes(),
            persistent_volume_reclaim_policy: Some("Retain".into()),
            capacity: Some(storage(Quantity(format!("{}Mi", bytes.div_ceil(MIB).max(1))))),
            claim_ref: Some(reserved_for),
            csi: Some(CSIPersistentVolumeSource {
                driver: DRIVER_NAME.into(),
                volume_handle: handle.to_string(),
                read_only: self.is_read_only.then_some(true),
                ..CSIPersistentVolumeSource::default()
            }),
            ..PersistentVolumeSpec::default()
        };
        let metadata = ObjectMeta {
            name: Some(handle.name),
            labels: self.metadata.labels.clone(),
            ..ObjectMeta::default()
        };
        PersistentVolume { metadata, spec: Some(spec), status: None }
    }
}
