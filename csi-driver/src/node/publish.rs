//! Publishing a volume for a pod, and unpublishing it.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::Path,
    time::{Duration, Instant},
};

use millrace_core::ids::VolumeId;
use millrace_handover::{
    bind,
    connection::raise_read_ahead,
    messages::{Reply, Request},
    mount_table::Mount,
    pod_mounts::{PodMount, Subject},
    socket::Packet,
};
use millrace_protocol::dataset::Revision;

use super::{
    Node,
    daemon::{DaemonClient, POOL_TIMEOUT},
    mounting::FuseMount,
    probe::{Probe, is_dead, mount_at, probe},
};
use crate::{
    access::Access,
    error::{Error, cannot},
    handle::Handle,
};

/// How long one call waits for the local tier to drain. The kubelet then calls again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// A request to publish a volume, checked.
pub struct Publication {
    pub handle: Handle,
    pub access: Access,
    pub subject: Subject,
    /// Whether the pod has itself asked for a read-only mount.
    pub is_read_only: bool,
}

/// How a pod is to get its Dataset.
enum DatasetSource {
    /// The revision is wholly staged, and this is a detached mount of its tree.
    StagedTree(OwnedFd),
    /// It must be served through FUSE.
    Fuse(Revision),
}

impl Node {
    /// Mounts the volume at `target`, unless an earlier call has. A dead mount is replaced.
    pub(super) fn publish(&self, publication: &Publication, target: &Path) -> Result<(), Error> {
        if let Some(existing) = mount_at(target)?
            && !is_dead(&self.connections, target, &existing)
        {
            return if self.is_as_asked(&existing, publication, target) {
                Ok(())
            } else {
                Err(Error::HasAnotherMount(target.into()))
            };
        }

        self.mounter.unmount(target)?;
        let mounted = self.mount(publication, target);
        if mounted.is_err() {
            self.release(target)?;
        }
        mounted
    }

    /// Unmounts `target`, waits for what was written through it to leave the node, and removes it.
    pub(super) fn unpublish(&self, target: &Path) -> Result<(), Error> {
        self.release(target)?;
        self.await_drain(target)?;
        match fs::remove_dir(target) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(cannot("remove", target)),
        }
    }

    /// Whether a mount that is already at `target` is what the request asks for.
    fn is_as_asked(&self, existing: &Mount, publication: &Publication, target: &Path) -> bool {
        let Publication { handle, access, is_read_only, .. } = publication;
        let is_dataset = || self.run_dir.has_mount_reference(&handle.cluster, target);
        if !existing.is_millrace_fuse() {
            return is_dataset();
        }

        // A Dataset's mount is read-only whatever was asked.
        let wants_read_only = access.restrictions.is_read_only || *is_read_only;
        existing.source == Path::new(&handle.to_string())
            && (existing.read_only == wants_read_only || is_dataset())
    }

    /// After an error, the caller must [`release`](Self::release) the target.
    fn mount(&self, publication: &Publication, target: &Path) -> Result<(), Error> {
        let Publication { handle, access, subject, is_read_only } = publication;
        let volume = DaemonClient::new(&self.run_dir, &handle.cluster).describe(handle)?;
        if access.is_exclusive {
            self.check_not_mounted(&handle.cluster, volume.id)?;
        }
        fs::create_dir_all(target).map_err(cannot("create", target))?;

        let mut revision = None;
        if volume.is_dataset {
            match self.add_mount_reference(publication, volume.id, target)? {
                DatasetSource::StagedTree(tree) => {
                    return bind::attach(&tree, target).map_err(cannot("bind the Dataset at", target));
                }
                DatasetSource::Fuse(served) => revision = Some(served),
            }
        }

        self.mounter.mount(FuseMount {
            handle,
            volume: &volume,
            revision,
            access,
            is_read_only: *is_read_only,
            pod_mount: PodMount { target: target.into(), subject: subject.clone() },
        })?;
        await_server(&handle.cluster, target)?;
        raise_read_ahead(target);
        Ok(())
    }

    /// Fails if a pod on this node has the volume mounted.
    fn check_not_mounted(&self, cluster: &str, volume: VolumeId) -> Result<(), Error> {
        let connections = self.connections.live_of(cluster);
        let its_own = connections.iter().filter(|kept| kept.attachment.volume == volume);
        match its_own.flat_map(|kept| kept.targets()).next() {
            Some(other) => Err(Error::MountedForAnotherPod(other)),
            None => Ok(()),
        }
    }

    fn add_mount_reference(
        &self,
        publication: &Publication,
        volume: VolumeId,
        target: &Path,
    ) -> Result<DatasetSource, Error> {
        let handle = &publication.handle;
        let request = Request::AddMountReference {
            volume,
            claim: handle.name.clone(),
            target: target.into(),
            must_be_unwritable: !publication.is_read_only,
        };
        let Packet { message, descriptor } =
            DaemonClient::new(&self.run_dir, &handle.cluster).ask(&request, POOL_TIMEOUT)?;
        match (message, descriptor) {
            (Reply::ReferenceAdded(_), Some(tree)) => Ok(DatasetSource::StagedTree(tree)),
            (Reply::ReferenceAdded(revision), None) => Ok(DatasetSource::Fuse(revision)),
            _ => Err(Error::NoSuchVolume(handle.to_string())),
        }
    }

    /// Unmounts `target`, and only then lets go of the staged tree that it may have shown.
    fn release(&self, target: &Path) -> Result<(), Error> {
        self.mounter.unmount(target)?;
        self.run_dir.remove_mount_reference(target);
        Ok(())
    }

    /// Waits for the pod's local-tier drain. The pod stays until this succeeds, and a node's drain waits for its pods.
    fn await_drain(&self, target: &Path) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            let files = self.run_dir.backlog(target);
            if files == 0 {
                return Ok(());
            }
            if began.elapsed() > DRAIN_TIMEOUT {
                return Err(Error::NotDrained { files });
            }
            std::thread::sleep(DRAIN_CHECK_INTERVAL);
        }
    }
}

/// Waits until a new mount answers, so that no pod starts on one that would hang.
fn await_server(cluster: &str, target: &Path) -> Result<(), Error> {
    match probe(target, POOL_TIMEOUT) {
        Probe::Answered => Ok(()),
        Probe::Failed(errno) => Err(cannot("use the new mount at", target)(errno.into())),
        Probe::TimedOut => Err(Error::PoolTimeout { cluster: cluster.into() }),
    }
}
