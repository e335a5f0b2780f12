//! What a claim becomes: a request to the CSI Controller service, and a PersistentVolume.

use std::collections::HashMap;

use csi_proto::v1::{
    CapacityRange, CreateVolumeRequest, VolumeCapability, VolumeContentSource,
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
};
use k8s_openapi::{
    api::{
        core::v1::{
            CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec,
            PersistentVolumeSpec,
        },
        storage::v1::StorageClass,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use millrace_core::size;
use millrace_csi::DRIVER_NAME;

use super::{attributes, error::Error};
use crate::kube::build::{storage, text_map};

/// The annotation that names the driver that made a PersistentVolume.
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The upstream provisioner's finalizer. It keeps a PersistentVolume that is deleted before its claim from leaking its
/// data.
pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

/// The name of the claim's PersistentVolume, and of its volume in the pool.
pub fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid().unwrap_or_default())
}

/// The size that a claim asks for.
pub struct RequestedSize<'a> {
    /// As the claim writes it.
    pub quantity: &'a Quantity,
    pub range: CapacityRange,
}

pub fn requested_size(spec: &PersistentVolumeClaimSpec) -> Result<RequestedSize<'_>, Error> {
    let requests = spec.resources.as_ref().and_then(|resources| resources.requests.as_ref());
    let quantity = requests.and_then(|requests| requests.get("storage")).ok_or(Error::NoSize)?;
    let required_bytes = size::parse(&quantity.0)?.try_into()?;
    Ok(RequestedSize { quantity, range: CapacityRange { required_bytes, limit_bytes: 0 } })
}

fn capability(access_mode: &str, access_type: &AccessType) -> VolumeCapability {
    let mode = match access_mode {
        "ReadWriteOnce" => Mode::SingleNodeMultiWriter,
        "ReadWriteOncePod" => Mode::SingleNodeSingleWriter,
        "ReadOnlyMany" => Mode::MultiNodeReaderOnly,
        "ReadWriteMany" => Mode::MultiNodeMultiWriter,
        _ => Mode::Unknown,
    };
    VolumeCapability {
        access_mode: Some(AccessMode { mode: mode.into() }),
        access_type: Some(access_type.clone()),
    }
}

pub fn create_request(
    name: &str,
    spec: &PersistentVolumeClaimSpec,
    class: &StorageClass,
    source: Option<VolumeContentSource>,
    mutable_parameters: HashMap<String, String>,
) -> Result<CreateVolumeRequest, Error> {
    if spec.selector.is_some() {
        return Err(Error::HasSelector);
    }
    let access_type = match spec.volume_mode.as_deref() {
        Some("Block") => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume {
            mount_flags: class.mount_options.clone().unwrap_or_default(),
            ..MountVolume::default()
        }),
    };
    let access_modes = spec.access_modes.iter().flatten();
    Ok(CreateVolumeRequest {
        name: name.into(),
        capacity_range: Some(requested_size(spec)?.range),
        volume_capabilities: access_modes.map(|mode| capability(mode, &access_type)).collect(),
        parameters: class.parameters.clone().unwrap_or_default().into_iter().collect(),
        volume_content_source: source,
        mutable_parameters,
    })
}

/// The PersistentVolume for a claim whose volume has this CSI handle.
pub fn persistent_volume(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    class: &StorageClass,
    handle: &str,
) -> Result<PersistentVolume, Error> {
    let metadata = ObjectMeta {
        name: Some(volume_name(claim)),
        annotations: Some(text_map([(PROVISIONED_BY, DRIVER_NAME)])),
        finalizers: Some(vec![FINALIZER.into()]),
        ..ObjectMeta::default()
    };
    let spec = PersistentVolumeSpec {
        access_modes: spec.access_modes.clone(),
        capacity: Some(storage(requested_size(spec)?.quantity.clone())),
        claim_ref: Some(claim.object_ref(&())),
        storage_class_name: Some(class.name_any()),
        volume_attributes_class_name: attributes::class_name(spec).map(String::from),
        mount_options: class.mount_options.clone(),
        persistent_volume_reclaim_policy: class.reclaim_policy.clone(),
        csi: Some(CSIPersistentVolumeSource {
            driver: DRIVER_NAME.into(),
            volume_handle: handle.into(),
            ..CSIPersistentVolumeSource::default()
        }),
        ..PersistentVolumeSpec::default()
    };
    Ok(PersistentVolume { metadata, spec: Some(spec), status: None })
}
