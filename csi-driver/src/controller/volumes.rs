//! The Controller service's calls for volumes.

use csi_proto::v1::{validate_volume_capabilities_response::Confirmed, volume_content_source, *};
use millrace_protocol::volume::{Label, VolumeCopy, VolumeInfo, VolumeSpec};

use super::{
    capacity::{QuotaRange, capacity_bytes},
    clusters::{Cluster, Clusters},
    ids::{Found, IdKind, find, name_in_pool},
    parameters::{Parameters, parse_modification},
};
use crate::{access::Access, error::Error, handle::Handle};

pub async fn create(
    clusters: &dyn Clusters,
    request: CreateVolumeRequest,
) -> Result<CreateVolumeResponse, Error> {
    let name = name_in_pool(&request.name)?;
    require_some(&request.volume_capabilities)?;
    check_supported(&request.volume_capabilities)?;
    let modification = parse_modification(&request.mutable_parameters)?;
    let parameters = Parameters::parse(&request.parameters)?;
    let range = QuotaRange::parse(request.capacity_range)?;

    let cluster = clusters.find(parameters.cluster.as_deref()).await.map_err(Error::Operator)?;
    let mut spec = parameters.volume_spec(&name, cluster.protection);
    modification.apply_to(&mut spec);
    let made = match &request.volume_content_source {
        Some(source) => copy(clusters, &cluster, source, spec, range.quota_bytes).await?,
        None => cluster.metadata.create_volume(spec, range.quota_bytes).await?,
    };
    // An earlier call may have made the volume.
    if !range.allows(made.usage) {
        return Err(Error::ExistsWithAnotherSize(name));
    }

    let volume = Volume {
        capacity_bytes: capacity_bytes(made.usage),
        volume_id: Handle { cluster: cluster.name, name }.to_string(),
        content_source: request.volume_content_source,
    };
    Ok(CreateVolumeResponse { volume: Some(volume) })
}

/// Makes a volume in `cluster` that is a copy of a snapshot, or of another volume.
async fn copy(
    clusters: &dyn Clusters,
    cluster: &Cluster,
    source: &VolumeContentSource,
    spec: VolumeSpec,
    quota_bytes: Option<u64>,
) -> Result<VolumeInfo, Error> {
    let (kind, source_id) = match &source.r#type {
        Some(volume_content_source::Type::Snapshot(source)) => (IdKind::Snapshot, &source.snapshot_id),
        Some(volume_content_source::Type::Volume(source)) => (IdKind::Volume, &source.volume_id),
        None => return Err(Error::Missing("kind of content source")),
    };

    // A call that is repeated must find its volume, even if the source has gone since.
    if let Some(made) = cluster.metadata.find_volume(&spec.name).await?
        && made.volume.spec == spec
        && is_clone_of(&made, cluster, source_id)
    {
        return Ok(made);
    }

    let source = find(clusters, kind, source_id).await?;
    if source.cluster.name != cluster.name {
        return Err(Error::CopyToAnotherPool { source_cluster: source.cluster.name });
    }
    let copy = VolumeCopy { spec, quota_bytes, is_snapshot: false, label: Label::default() };
    Ok(cluster.metadata.copy_volume(source.volume.id, copy).await?)
}

fn is_clone_of(made: &VolumeInfo, cluster: &Cluster, source_id: &str) -> bool {
    let Some(origin) = &made.volume.origin else { return false };
    let source = Handle { cluster: cluster.name.clone(), name: origin.source_name.clone() };
    !origin.is_snapshot && source.to_string() == source_id
}

/// Deletes a volume, unless another PersistentVolume still names it. One that is already gone counts as deleted.
pub async fn delete(
    clusters: &dyn Clusters,
    request: DeleteVolumeRequest,
) -> Result<DeleteVolumeResponse, Error> {
    let Found { cluster, volume } = match find(clusters, IdKind::Volume, &request.volume_id).await {
        Ok(found) => found,
        Err(Error::NoSuchVolume(_)) => return Ok(DeleteVolumeResponse {}),
        Err(error) => return Err(error),
    };
    if volume.spec.is_dataset {
        return Err(Error::BelongsToDataset);
    }

    let persistent_volumes = clusters.holders(&request.volume_id).await.map_err(Error::Operator)?;
    if let Some(remaining) = persistent_volumes.remaining {
        tracing::info!(
            volume = request.volume_id,
            holder = remaining,
            "kept a volume that another PersistentVolume names"
        );
        return Ok(DeleteVolumeResponse {});
    }

    // The label tells, in the trash, whose volume this was.
    let label = Label { owner: persistent_volumes.last_claim, ..Label::default() };
    cluster.metadata.label_volume(volume.id, label).await?;
    cluster.metadata.delete_volume(volume.id).await?;
    Ok(DeleteVolumeResponse {})
}

/// Says whether a volume supports these capabilities. One that it does not is an answer, and not an error.
pub async fn validate(
    clusters: &dyn Clusters,
    request: ValidateVolumeCapabilitiesRequest,
) -> Result<ValidateVolumeCapabilitiesResponse, Error> {
    let volume_capabilities = request.volume_capabilities;
    require_some(&volume_capabilities)?;
    find(clusters, IdKind::Volume, &request.volume_id).await?;

    Ok(match check_supported(&volume_capabilities) {
        Ok(()) => ValidateVolumeCapabilitiesResponse {
            confirmed: Some(Confirmed { volume_capabilities }),
            message: String::new(),
        },
        Err(refusal) => ValidateVolumeCapabilitiesResponse { confirmed: None, message: refusal.to_string() },
    })
}

/// Raises a volume's quota. Its mounts need no change.
pub async fn expand(
    clusters: &dyn Clusters,
    request: ControllerExpandVolumeRequest,
) -> Result<ControllerExpandVolumeResponse, Error> {
    let range = QuotaRange::parse(request.capacity_range)?;
    let quota_bytes = range.quota_bytes.ok_or(Error::Missing("capacity range"))?;

    let Found { cluster, volume } = find(clusters, IdKind::Volume, &request.volume_id).await?;
    let usage = cluster.metadata.expand_volume(volume.id, quota_bytes).await?;
    Ok(ControllerExpandVolumeResponse {
        capacity_bytes: capacity_bytes(usage).max(quota_bytes as i64),
        node_expansion_required: false,
    })
}

/// Changes a volume's limits and tiers. Its mounts follow within seconds.
pub async fn modify(
    clusters: &dyn Clusters,
    request: ControllerModifyVolumeRequest,
) -> Result<ControllerModifyVolumeResponse, Error> {
    let modification = parse_modification(&request.mutable_parameters)?;
    let Found { cluster, volume } = find(clusters, IdKind::Volume, &request.volume_id).await?;
    cluster.metadata.modify_volume(volume.id, modification).await?;
    Ok(ControllerModifyVolumeResponse {})
}

fn require_some(capabilities: &[VolumeCapability]) -> Result<(), Error> {
    if capabilities.is_empty() { Err(Error::Missing("volume capabilities")) } else { Ok(()) }
}

fn check_supported(capabilities: &[VolumeCapability]) -> Result<(), Error> {
    for capability in capabilities {
        Access::parse(capability)?;
    }
    Ok(())
}
