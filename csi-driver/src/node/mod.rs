//! The Node service. Whether something is mounted is decided from the mount table, never by `stat`, and a
//! target is only ever removed with `rmdir`.

pub mod connections;
pub mod mounting;
pub mod registration;

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use csi_proto::v1::{
    node_service_capability::{Rpc, Type, rpc},
    volume_usage::Unit,
    *,
};
use millrace_handover::{
    bind,
    connection::raise_read_ahead,
    mount_table,
    mount_table::{FILE_SYSTEM_TYPE, Mount},
    pod_mounts::{PodMount, Subject},
    socket,
    socket::{Description, Reply},
};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use self::{
    connections::{Connections, QUICK, SLOW},
    mounting::{Mounter, Wanted, step},
};
use crate::{
    error::{Error, required, respond},
    handle::Handle,
    parameters::Access,
};

/// How long one call waits for the local tier. The kubelet then calls again.
const DRAIN_WAIT: std::time::Duration = std::time::Duration::from_secs(20);

/// As the mount itself reports: inode numbers are not a fixed stock.
const FREE_INODES: i64 = 1 << 40;

#[derive(Clone)]
pub struct Node {
    pub id: String,
    pub connections: Arc<Connections>,
    pub mounter: Arc<Mounter>,
    /// The targets of the calls in progress.
    pub busy: Arc<Mutex<HashSet<PathBuf>>>,
}

/// The pod that a mount is for.
struct Pod {
    namespace: String,
    name: String,
    uid: String,
    /// Whether it has itself asked for a read-only mount.
    is_read_only: bool,
}

fn mount_at(path: &Path) -> Result<Option<Mount>, Error> {
    mount_table::mount_at(path).map_err(step("look up the mount at", path))
}

/// `None` if the mount's server does not answer in time. The asking thread then ends with the mount.
fn answers(target: &Path, limit: Duration) -> Option<io::Result<()>> {
    let target = target.to_owned();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(rustix::fs::statfs(&target).map(drop).map_err(io::Error::from)));
    receiver.recv_timeout(limit).ok()
}

impl Node {
    /// Runs blocking work for a target, to its end even if the kubelet gives up, and one call at a time.
    async fn on_target<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Self, &Path) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let node = self.clone();
        let target = PathBuf::from(required("target path", path)?);
        if !self.busy.lock().insert(target.clone()) {
            return Err(Error::Busy(target));
        }
        blocking(move || {
            let outcome = work(&node, &target);
            node.busy.lock().remove(&target);
            outcome
        })
        .await
    }

    fn describe(&self, handle: &Handle) -> Result<Description, Error> {
        match self.connections.ask(
            &handle.cluster,
            &socket::Request::Describe(handle.name.clone()),
            None,
            SLOW,
        )? {
            (Reply::Described(description), _) => Ok(description),
            _ => Err(Error::NoSuchVolume(handle.to_string())),
        }
    }

    /// False only when every holder of the connection has died, so that it can never be served again.
    fn is_alive(&self, target: &Path, mount: &Mount) -> bool {
        mount.file_system_type != FILE_SYSTEM_TYPE
            || self.connections.holds(target)
            || !matches!(answers(target, QUICK), Some(Err(error)) if matches!(error.kind(), io::ErrorKind::NotConnected | io::ErrorKind::ConnectionAborted))
    }

    fn publish(&self, handle: &Handle, access: &Access, pod: &Pod, target: &Path) -> Result<(), Error> {
        let existing = mount_at(target)?.filter(|mount| self.is_alive(target, mount));
        let differs = || Error::Differs(format!("{} already has another mount", target.display()));
        if let Some(mount) = existing.as_ref().filter(|mount| mount.file_system_type == FILE_SYSTEM_TYPE) {
            let same = mount.source == Path::new(&handle.to_string())
                && (mount.read_only == (access.restrictions.is_read_only || pod.is_read_only)
                    || self.connections.has_loan(&handle.cluster, target));
            return if same { Ok(()) } else { Err(differs()) };
        }
        if existing.is_some() {
            return if self.connections.has_loan(&handle.cluster, target) { Ok(()) } else { Err(differs()) };
        }
        self.mounter.unmount(target)?;
        let mounted = self.mount(handle, access, pod, target);
        if mounted.is_err() {
            self.mounter.unmount(target)?;
            self.connections.end_loan(target);
        }
        mounted
    }

    fn mount(&self, handle: &Handle, access: &Access, pod: &Pod, target: &Path) -> Result<(), Error> {
        let volume = self.describe(handle)?;
        if access.is_exclusive {
            let connections = self.connections.of_cluster(&handle.cluster);
            let its_own = connections.iter().filter(|held| held.attachment.volume == volume.id);
            if let Some(other) = its_own.flat_map(|held| held.targets()).next() {
                return Err(Error::Taken(other));
            }
        }
        std::fs::create_dir_all(target).map_err(step("create", target))?;
        let mut revision = None;
        if volume.is_dataset {
            let request = socket::Request::Lend {
                volume: volume.id,
                claim: handle.name.clone(),
                target: target.into(),
                guarded: !pod.is_read_only,
            };
            match self.connections.ask(&handle.cluster, &request, None, SLOW)? {
                (Reply::Lent(_), Some(tree)) => {
                    return bind::attach(&tree, target).map_err(step("bind the Dataset at", target));
                }
                (Reply::Lent(lent), None) => revision = Some(lent),
                _ => return Err(Error::NoSuchVolume(handle.to_string())),
            }
        }
        let subject = Subject {
            volume: handle.name.clone(),
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            uid: pod.uid.clone(),
        };
        let member = PodMount { target: target.into(), subject };
        self.mounter.mount(Wanted {
            handle,
            volume: &volume,
            revision,
            access,
            is_read_only: pod.is_read_only,
            member,
        })?;
        let answer = answers(target, SLOW).ok_or_else(|| {
            Error::Unavailable(format!("the pool of StorageCluster {} does not answer", handle.cluster))
        })?;
        answer.map_err(step("use the new mount at", target))?;
        raise_read_ahead(target);
        Ok(())
    }

    fn stats(&self, id: &str, path: &Path) -> Result<NodeGetVolumeStatsResponse, Error> {
        let handle = Handle::parse(id).ok_or_else(|| Error::NoSuchVolume(id.into()))?;
        let mount = mount_at(path)?.ok_or_else(|| Error::NotPublished(path.into()))?;
        let (usage, trouble) = match self.describe(&handle) {
            Ok(volume) => {
                let [total, used, available, inodes] =
                    [volume.total_bytes, volume.used_bytes, volume.free_bytes, volume.inodes]
                        .map(|count| count as i64);
                let bytes = VolumeUsage { available, total, used, unit: Unit::Bytes.into() };
                let inodes = VolumeUsage {
                    available: FREE_INODES,
                    total: inodes + FREE_INODES,
                    used: inodes,
                    unit: Unit::Inodes.into(),
                };
                (vec![bytes, inodes], volume.trouble)
            }
            Err(error @ Error::NoSuchVolume(_)) => return Err(error),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let trouble = if self.is_alive(path, &mount) {
            trouble
        } else {
            Some("the mount is dead: recreate the pod".into())
        };
        let condition = VolumeCondition {
            abnormal: trouble.is_some(),
            message: trouble.unwrap_or_else(|| "healthy".into()),
        };
        Ok(NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) })
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Unavailable(error.to_string()))?
}

#[tonic::async_trait]
impl node_server::Node for Node {
    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Result<Response<NodePublishVolumeResponse>, Status> {
        let NodePublishVolumeRequest {
            volume_id,
            target_path,
            volume_capability,
            readonly,
            mut volume_context,
        } = request.into_inner();
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|field| {
            volume_context.remove(&format!("csi.storage.k8s.io/pod.{field}")).unwrap_or_default()
        });
        let publish = self.on_target(&target_path, move |node, target| {
            required("volume id", &volume_id)?;
            let access = Access::parse(&volume_capability.ok_or(Error::Missing("volume capability"))?)?;
            node.publish(
                &Handle::parse(&volume_id).ok_or(Error::NoSuchVolume(volume_id))?,
                &access,
                &Pod { namespace, name, uid, is_read_only: readonly },
                target,
            )?;
            Ok(NodePublishVolumeResponse {})
        });
        respond("NodePublishVolume", publish).await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>, Status> {
        let NodeUnpublishVolumeRequest { volume_id, target_path } = request.into_inner();
        let unpublish = self.on_target(&target_path, move |node, target| {
            required("volume id", &volume_id)?;
            node.mounter.unmount(target)?;
            node.connections.end_loan(target);
            // The pod stays until this succeeds, and a node's drain waits for its pods.
            let began = std::time::Instant::now();
            while let files @ 1.. = node.connections.backlog(target) {
                if began.elapsed() > DRAIN_WAIT {
                    return Err(Error::Unavailable(format!(
                        "{files} files of this pod have yet to drain from the node's local tier"
                    )));
                }
                std::thread::sleep(std::time::Duration::from_millis(200));
            }
            match std::fs::remove_dir(target) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(step("remove", target)(error)),
                _ => Ok(NodeUnpublishVolumeResponse {}),
            }
        });
        respond("NodeUnpublishVolume", unpublish).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>, Status> {
        let node = self.clone();
        let NodeGetVolumeStatsRequest { volume_id, volume_path } = request.into_inner();
        let stats = blocking(move || {
            node.stats(required("volume id", &volume_id)?, Path::new(required("volume path", &volume_path)?))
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
        Ok(Response::new(NodeGetInfoResponse { node_id: self.id.clone() }))
    }
}
