//! The Controller service: making, growing and deleting volumes.

mod snapshots;

use std::sync::Arc;

use csi_proto::v1::{
    controller_service_capability::{Rpc, Type, rpc},
    *,
};
use millrace_admin::connection::MetadataClient;
use millrace_core::layout::Protection;
use millrace_protocol::volume::{
    Label, Origin, Usage, Volume as PoolVolume, VolumeCopy, VolumeInfo, VolumeSpec,
};
use tonic::{Request, Response, Status};

use crate::{
    error::{Error, required, respond},
    handle::Handle,
    parameters::{Access, Parameters},
};

/// With a cluster's name, this keeps an id within the 128 bytes that the specification allows.
const MAX_PLAIN_NAME_BYTES: usize = 80;

#[derive(Clone)]
pub struct Cluster {
    pub name: String,
    pub protection: Protection,
    pub metadata: Arc<MetadataClient>,
}

/// The PersistentVolumes that name a volume.
#[derive(Default)]
pub struct Holders {
    /// One that is not to be deleted.
    pub remaining: Option<String>,
    /// The claim that one of the others had, as NAMESPACE/NAME.
    pub last_claim: Option<String>,
}

#[tonic::async_trait]
pub trait Clusters: Send + Sync {
    /// The named cluster, or with no name the only one. The error says why there is none.
    async fn find(&self, name: Option<&str>) -> Result<Cluster, String>;

    fn names(&self) -> Vec<String>;

    /// Who has a volume that is to be deleted. The error says why that is not known.
    async fn holders(&self, volume_id: &str) -> Result<Holders, String>;
}

#[derive(Clone)]
pub struct Controller(pub Arc<dyn Clusters>);

/// The quota that a range asks for, and the most that it allows.
fn bounds(range: CapacityRange) -> Result<(Option<u64>, u64), Error> {
    match (u64::try_from(range.required_bytes), u64::try_from(range.limit_bytes)) {
        (Ok(0), Ok(0)) => Ok((None, u64::MAX)),
        (Ok(least), Ok(0)) => Ok((Some(least), u64::MAX)),
        (Ok(least), Ok(most)) if least <= most => Ok((Some(if least == 0 { most } else { least }), most)),
        _ => Err(Error::OutOfRange("the capacity range is negative or empty".into())),
    }
}

pub(crate) fn pool_name(name: &str) -> Result<String, Error> {
    Ok(match required("name", name)? {
        name if name.len() > MAX_PLAIN_NAME_BYTES => blake3::hash(name.as_bytes()).to_string(),
        name => name.into(),
    })
}

/// Zero stands for no limit.
pub(crate) fn capacity(usage: Usage) -> i64 {
    usage.quota_bytes.unwrap_or(0) as i64
}

impl Controller {
    /// Volumes and snapshots have ids of one form, and neither passes for the other.
    pub(crate) async fn find_either(
        &self,
        id: &str,
        is_snapshot: bool,
    ) -> Result<(Cluster, PoolVolume), Error> {
        let missing = || Error::NoSuchVolume(id.into());
        let handle = Handle::parse(required(if is_snapshot { "snapshot id" } else { "volume id" }, id)?)
            .ok_or_else(missing)?;
        let cluster = self.0.find(Some(&handle.cluster)).await.map_err(Error::Unavailable)?;
        let found = cluster
            .metadata
            .find_volume(&handle.name)
            .await?
            .filter(|VolumeInfo { volume, .. }| volume.is_snapshot() == is_snapshot);
        Ok((cluster, found.ok_or_else(missing)?.volume))
    }

    pub(crate) async fn find(&self, id: &str) -> Result<(Cluster, PoolVolume), Error> {
        self.find_either(id, false).await
    }

    async fn create(&self, request: CreateVolumeRequest) -> Result<CreateVolumeResponse, Error> {
        let name = pool_name(&request.name)?;
        request.volume_capabilities.first().ok_or(Error::Missing("volume capabilities"))?;
        request.volume_capabilities.iter().try_for_each(|capability| Access::parse(capability).map(drop))?;
        if !request.mutable_parameters.is_empty() {
            return Err(Error::Invalid(
                "Millrace has no mutable parameters: remove volumeAttributesClassName from the claim".into(),
            ));
        }
        let parameters = Parameters::parse(&request.parameters)?;
        let range = request.capacity_range.unwrap_or_default();
        let (quota_bytes, most) = bounds(range)?;
        let cluster = self.0.find(parameters.cluster.as_deref()).await.map_err(Error::Unavailable)?;
        let mut spec = VolumeSpec::new(&name, parameters.protection.unwrap_or(cluster.protection));
        (spec.layout, spec.stripe_count) = spec.striped(parameters.striping);
        spec.limits = parameters.limits;
        spec.tiers = parameters.tiers;
        let VolumeInfo { volume: _, usage } = match &request.volume_content_source {
            Some(source) => {
                self.fill(&cluster, source, VolumeCopy { spec, quota_bytes, is_snapshot: false }).await?
            }
            None => cluster.metadata.create_volume(spec, quota_bytes).await?,
        };
        if !(range.required_bytes as u64..=most).contains(&usage.quota_bytes.unwrap_or(u64::MAX)) {
            return Err(Error::Differs(format!("the volume {name} exists with another size")));
        }
        let volume_id = Handle { cluster: cluster.name, name }.to_string();
        Ok(CreateVolumeResponse {
            volume: Some(Volume {
                capacity_bytes: capacity(usage),
                volume_id,
                content_source: request.volume_content_source,
            }),
        })
    }

    async fn fill(
        &self,
        cluster: &Cluster,
        source: &VolumeContentSource,
        fork: VolumeCopy,
    ) -> Result<VolumeInfo, Error> {
        let (id, is_snapshot) =
            match source.r#type.as_ref().ok_or(Error::Missing("kind of content source"))? {
                volume_content_source::Type::Snapshot(source) => (&source.snapshot_id, true),
                volume_content_source::Type::Volume(source) => (&source.volume_id, false),
            };
        // A call that is repeated must find its volume, even if the source has gone since.
        let is_its = |origin: &Origin| {
            !origin.is_snapshot && format!("{}/{}", cluster.name, origin.source_name) == *id
        };
        let made = cluster.metadata.find_volume(&fork.spec.name).await?;
        if let Some(made) = made.filter(|VolumeInfo { volume, .. }| {
            volume.spec == fork.spec && volume.origin.as_ref().is_some_and(is_its)
        }) {
            return Ok(made);
        }
        let (home, source) = self.find_either(id, is_snapshot).await?;
        if home.name != cluster.name {
            return Err(Error::Invalid(format!(
                "a copy stays in its source's pool: use a StorageClass of StorageCluster {}",
                home.name
            )));
        }
        Ok(cluster.metadata.copy_volume(source.id, fork).await?)
    }

    async fn delete(&self, request: DeleteVolumeRequest) -> Result<DeleteVolumeResponse, Error> {
        match self.find(&request.volume_id).await {
            Ok((_, volume)) if volume.spec.is_dataset => {
                return Err(Error::Invalid("this volume is a Dataset's: delete the Dataset".into()));
            }
            Ok((cluster, volume)) => {
                let holders = self.0.holders(&request.volume_id).await.map_err(Error::Unavailable)?;
                if let Some(holder) = holders.remaining {
                    tracing::info!(
                        volume = request.volume_id,
                        holder,
                        "kept a volume that another PersistentVolume names"
                    );
                    return Ok(DeleteVolumeResponse {});
                }
                let label = Label { owner: holders.last_claim, ..Label::default() };
                cluster.metadata.label_volume(volume.id, label).await?;
                cluster.metadata.delete_volume(volume.id).await?
            }
            Err(Error::NoSuchVolume(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(DeleteVolumeResponse {})
    }

    async fn validate(
        &self,
        request: ValidateVolumeCapabilitiesRequest,
    ) -> Result<ValidateVolumeCapabilitiesResponse, Error> {
        let volume_capabilities = request.volume_capabilities;
        volume_capabilities.first().ok_or(Error::Missing("volume capabilities"))?;
        self.find(&request.volume_id).await?;
        Ok(match volume_capabilities.iter().find_map(|capability| Access::parse(capability).err()) {
            Some(refusal) => {
                ValidateVolumeCapabilitiesResponse { confirmed: None, message: refusal.to_string() }
            }
            None => {
                let confirmed =
                    Some(validate_volume_capabilities_response::Confirmed { volume_capabilities });
                ValidateVolumeCapabilitiesResponse { confirmed, message: String::new() }
            }
        })
    }

    async fn expand(
        &self,
        request: ControllerExpandVolumeRequest,
    ) -> Result<ControllerExpandVolumeResponse, Error> {
        let (quota_bytes, _) = bounds(request.capacity_range.unwrap_or_default())?;
        let quota_bytes = quota_bytes.ok_or(Error::Missing("capacity range"))?;
        let (cluster, volume) = self.find(&request.volume_id).await?;
        let usage: Usage = cluster.metadata.expand_volume(volume.id, quota_bytes).await?;
        Ok(ControllerExpandVolumeResponse {
            capacity_bytes: capacity(usage).max(quota_bytes as i64),
            node_expansion_required: false,
        })
    }
}

#[tonic::async_trait]
impl controller_server::Controller for Controller {
    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Result<Response<CreateVolumeResponse>, Status> {
        respond("CreateVolume", self.create(request.into_inner())).await
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>, Status> {
        respond("DeleteVolume", self.delete(request.into_inner())).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<ValidateVolumeCapabilitiesResponse>, Status> {
        respond("ValidateVolumeCapabilities", self.validate(request.into_inner())).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>, Status> {
        respond("ControllerExpandVolume", self.expand(request.into_inner())).await
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Result<Response<CreateSnapshotResponse>, Status> {
        respond("CreateSnapshot", snapshots::create(self, request.into_inner())).await
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Result<Response<DeleteSnapshotResponse>, Status> {
        respond("DeleteSnapshot", snapshots::delete(self, request.into_inner())).await
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Result<Response<ListSnapshotsResponse>, Status> {
        respond("ListSnapshots", snapshots::list(self, request.into_inner())).await
    }

    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Result<Response<ControllerGetCapabilitiesResponse>, Status> {
        let kinds = [
            rpc::Type::CreateDeleteVolume,
            rpc::Type::CreateDeleteSnapshot,
            rpc::Type::ListSnapshots,
            rpc::Type::CloneVolume,
            rpc::Type::ExpandVolume,
            rpc::Type::SingleNodeMultiWriter,
        ];
        let capabilities = kinds
            .map(|kind| ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })) });
        Ok(Response::new(ControllerGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }
}
