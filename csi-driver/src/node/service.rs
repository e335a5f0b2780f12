//! The Node service's gRPC calls, which check their requests and run the work on blocking threads.

use std::path::{Path, PathBuf};

use csi_proto::v1::{
    node_service_capability::{Rpc, Type, rpc},
    *,
};
use millrace_handover::pod_mounts::Subject;
use tokio::task::spawn_blocking;
use tonic::{Request, Response, Status};

use super::{Node, publish::Publication};
use crate::{
    access::Access,
    call::{required, respond},
    error::Error,
    handle::Handle,
};

#[tonic::async_trait]
impl node_server::Node for Node {
    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Result<Response<NodePublishVolumeResponse>, Status> {
        let request = request.into_inner();
        let publish = self.on_target(request.target_path.clone(), move |node, target| {
            node.publish(&parse_publication(request)?, target)?;
            Ok(NodePublishVolumeResponse {})
        });
        respond("NodePublishVolume", publish).await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>, Status> {
        let NodeUnpublishVolumeRequest { volume_id, target_path } = request.into_inner();
        let unpublish = self.on_target(target_path, move |node, target| {
            required("volume id", &volume_id)?;
            node.unpublish(target)?;
            Ok(NodeUnpublishVolumeResponse {})
        });
        respond("NodeUnpublishVolume", unpublish).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>, Status> {
        let NodeGetVolumeStatsRequest { volume_id, volume_path } = request.into_inner();
        let stats = self.on_blocking_thread(move |node| {
            let id = required("volume id", &volume_id)?;
            let path = required("volume path", &volume_path)?;
            node.stats(id, Path::new(path))
        });
        respond("NodeGetVolumeStats", stats).await
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Result<Response<NodeGetCapabilitiesResponse>, Status> {
        let kinds = [
            rpc::Type::GetVolumeStats,
            rpc::Type::VolumeCondition,
            rpc::Type::SingleNodeMultiWriter,
            rpc::Type::VolumeMountGroup,
        ];
        let capabilities =
            kinds.map(|kind| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: kind.into() })) });
        Ok(Response::new(NodeGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> Result<Response<NodeGetInfoResponse>, Status> {
        Ok(Response::new(NodeGetInfoResponse { node_id: self.name.clone() }))
    }
}

impl Node {
    /// Runs blocking work for a target, or fails if another call for that target is in progress.
    async fn on_target<T: Send + 'static>(
        &self,
        path: String,
        work: impl FnOnce(&Self, &Path) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let target = PathBuf::from(required("target path", &path)?);
        if !self.busy_targets.lock().insert(target.clone()) {
            return Err(Error::Busy(target));
        }
        self.on_blocking_thread(move |node| {
            let outcome = work(node, &target);
            node.busy_targets.lock().remove(&target);
            outcome
        })
        .await
    }

    /// Runs `work` to its end, even if the kubelet gives up on the call.
    async fn on_blocking_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let node = self.clone();
        spawn_blocking(move || work(&node)).await?
    }
}

fn parse_publication(request: NodePublishVolumeRequest) -> Result<Publication, Error> {
    let NodePublishVolumeRequest { volume_id, volume_capability, readonly, mut volume_context, .. } = request;
    required("volume id", &volume_id)?;
    let access = Access::parse(&volume_capability.ok_or(Error::Missing("volume capability"))?)?;
    let handle = Handle::parse(&volume_id).ok_or(Error::NoSuchVolume(volume_id))?;

    let mut pod_field =
        |name| volume_context.remove(&format!("csi.storage.k8s.io/pod.{name}")).unwrap_or_default();
    let subject = Subject {
        volume: handle.name.clone(),
        namespace: pod_field("namespace"),
        pod: pod_field("name"),
        uid: pod_field("uid"),
    };
    Ok(Publication { handle, access, subject, is_read_only: readonly })
}
