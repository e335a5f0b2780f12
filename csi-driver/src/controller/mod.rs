//! The Controller service: making, growing, changing, copying and deleting volumes.
//!
//! It keeps no state. An id names a cluster and a volume of that cluster's pool, and each call asks the pool afresh. A
//! cluster that cannot be reached is therefore an error to try again, and never a sign that its volumes are gone.

mod capacity;
mod clusters;
mod ids;
mod parameters;
mod snapshots;
mod volumes;

use std::sync::Arc;

use csi_proto::v1::{
    controller_service_capability::{Rpc, Type, rpc},
    *,
};
use tonic::{Request, Response, Status};

pub use self::clusters::{Cluster, Clusters, Holders};
use crate::call::respond;

/// The service, over the clusters that the operator knows.
#[derive(Clone)]
pub struct Controller(pub Arc<dyn Clusters>);

impl Controller {
    fn clusters(&self) -> &dyn Clusters {
        &*self.0
    }
}

#[tonic::async_trait]
impl controller_server::Controller for Controller {
    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Result<Response<CreateVolumeResponse>, Status> {
        respond("CreateVolume", volumes::create(self.clusters(), request.into_inner())).await
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>, Status> {
        respond("DeleteVolume", volumes::delete(self.clusters(), request.into_inner())).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<ValidateVolumeCapabilitiesResponse>, Status> {
        respond("ValidateVolumeCapabilities", volumes::validate(self.clusters(), request.into_inner())).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>, Status> {
        respond("ControllerExpandVolume", volumes::expand(self.clusters(), request.into_inner())).await
    }

    async fn controller_modify_volume(
        &self,
        request: Request<ControllerModifyVolumeRequest>,
    ) -> Result<Response<ControllerModifyVolumeResponse>, Status> {
        respond("ControllerModifyVolume", volumes::modify(self.clusters(), request.into_inner())).await
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Result<Response<CreateSnapshotResponse>, Status> {
        respond("CreateSnapshot", snapshots::create(self.clusters(), request.into_inner())).await
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Result<Response<DeleteSnapshotResponse>, Status> {
        respond("DeleteSnapshot", snapshots::delete(self.clusters(), request.into_inner())).await
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Result<Response<ListSnapshotsResponse>, Status> {
        respond("ListSnapshots", snapshots::list(self.clusters(), request.into_inner())).await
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
            rpc::Type::ModifyVolume,
        ];
        let capabilities = kinds
            .map(|kind| ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })) });
        Ok(Response::new(ControllerGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }
}
