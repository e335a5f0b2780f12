//! Giving pods mounts of FUSE connections, and taking them away.
//!
//! Pods that see a volume alike get mounts of one connection, and so share its page cache and its locks. There is no
//! staging mount: each is cloned from another pod's, and the connection ends with the last. A mount is listed before it
//! is attached, so a crash can leave a listed mount that does not exist, but never an unlisted one of a shared connection.

use std::{io, path::Path, sync::Arc};

use millrace_handover::{
    bind::{self, Restrictions},
    connection::{Connection, MountOptions},
    messages::{Attachment, Description, Sharing},
    mount_table,
    pod_mounts::{PodMount, PodMounts},
};
use millrace_protocol::dataset::Revision;
use parking_lot::Mutex;
use rustix::mount::UnmountFlags;

use super::{
    connections::{Connections, KeptConnection},
    run_dir::{OtherPods, RunDir},
};
use crate::{
    access::Access,
    error::{Error, cannot},
    handle::Handle,
};

/// The FUSE mount that a pod is to get.
pub struct FuseMount<'a> {
    pub handle: &'a Handle,
    pub volume: &'a Description,
    /// Set for a Dataset, whose pods each get a connection.
    pub revision: Option<Revision>,
    pub access: &'a Access,
    /// Whether the pod has itself asked for a read-only mount.
    pub is_read_only: bool,
    pub pod_mount: PodMount,
}

impl FuseMount<'_> {
    /// Whether the connection itself must be read-only. runc clears a mount's own flag for a container that did not ask
    /// for it, so that flag cannot enforce what the volume demands.
    fn is_unwritable(&self) -> bool {
        self.volume.is_dataset || self.access.restrictions.is_read_only
    }

    fn restrictions(&self) -> Restrictions {
        Restrictions { is_read_only: self.is_unwritable() || self.is_read_only, ..self.access.restrictions }
    }

    /// Whether a connection's pods see the volume as this one will.
    fn can_share(&self, attachment: &Attachment, sharing: &Sharing) -> bool {
        // The pool's id changes with a restore.
        let is_same_volume = attachment.pool == self.volume.pool
            && attachment.volume == self.volume.id
            && attachment.subject.volume == self.handle.name
            && attachment.guest == self.volume.guest;
        let is_same_namespace = attachment.subject.namespace == self.pod_mount.subject.namespace;
        let is_same_access =
            attachment.group == self.access.group && sharing.is_unwritable == self.is_unwritable();
        is_same_volume && is_same_namespace && is_same_access
    }
}

pub struct Mounter {
    run_dir: RunDir,
    connections: Arc<Connections>,
    /// Locked while a connection gains or loses a mount. Nothing that is done under it waits for a daemon.
    changing: Mutex<()>,
}

impl Mounter {
    pub fn new(run_dir: RunDir, connections: Arc<Connections>) -> Self {
        Self { run_dir, connections, changing: Mutex::default() }
    }

    /// Mounts a connection that the pod can share, or else a new one, and tells the daemon. After an error, the caller
    /// must [`unmount`](Self::unmount).
    pub fn mount(&self, wanted: FuseMount) -> Result<(), Error> {
        let target = &wanted.pod_mount.target;
        self.connections.fetch_shared(&wanted.handle.cluster)?;
        let kept = {
            let _changing = self.changing.lock();
            match self.share_connection(&wanted).map_err(cannot("share a mount at", target))? {
                Some(kept) => kept,
                None => self.create_connection(&wanted).map_err(cannot("mount FUSE at", target))?,
            }
        };
        self.connections.give(&kept)
    }

    /// Clones another pod's mount, if there is one that suits, and returns its connection.
    fn share_connection(&self, wanted: &FuseMount) -> io::Result<Option<Arc<KeptConnection>>> {
        for kept in self.connections.live_of(&wanted.handle.cluster) {
            let Some(sharing) = &kept.attachment.sharing else { continue };
            if !wanted.can_share(&kept.attachment, sharing) {
                continue;
            }
            for other in kept.targets() {
                if let Some(mount) = bind::detached_clone(&other, &sharing.device, wanted.restrictions())? {
                    kept.pod_mounts.add(&wanted.pod_mount)?;
                    bind::attach(&mount, &wanted.pod_mount.target)?;
                    return Ok(Some(kept));
                }
            }
        }
        Ok(None)
    }

    fn create_connection(&self, wanted: &FuseMount) -> io::Result<Arc<KeptConnection>> {
        let FuseMount { handle, volume, pod_mount, .. } = wanted;
        let is_unwritable = wanted.is_unwritable();
        let options =
            MountOptions { source: &handle.to_string(), is_unwritable, restrictions: wanted.restrictions() };
        let (connection, mount) = Connection::create(options)?;

        let id = fastrand::u64(..);
        let mut sharing = None;
        if volume.can_share {
            sharing = Some(Sharing { device: bind::device_of(&mount)?, is_unwritable });
            PodMounts::of(&self.run_dir.cluster(&handle.cluster), id).add(pod_mount)?;
        }
        bind::attach(&mount, &pod_mount.target)?;

        let attachment = Attachment {
            id,
            pool: volume.pool,
            volume: volume.id,
            target: pod_mount.target.clone(),
            group: wanted.access.group,
            revision: wanted.revision.clone(),
            init: connection.init.clone(),
            subject: pod_mount.subject.clone(),
            sharing,
            guest: volume.guest.clone(),
        };
        Ok(self.connections.keep(&handle.cluster, attachment, connection))
    }

    /// Unmounts whatever is at `target`, and needs nothing of a server.
    ///
    /// The last mount of a connection is forced, which aborts the connection. The pods' processes are gone by then, and
    /// whatever they wrote is with the daemon, which flushes it when the connection ends.
    pub fn unmount(&self, target: &Path) -> Result<(), Error> {
        let _changing = self.changing.lock();
        let other_pods = self.run_dir.remove_pod_mount(target);
        unmount_all(target, other_pods).map_err(cannot("unmount", target))
    }
}

fn unmount_all(target: &Path, other_pods: OtherPods) -> io::Result<()> {
    while let Some(mount) = mount_table::mount_at(target)? {
        let is_last = mount.is_millrace_fuse()
            && other_pods == OtherPods::NoneListed
            && mount_table::count(&mount.device)? == 1;
        let mut flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        flags.set(UnmountFlags::FORCE, is_last);
        rustix::mount::unmount(target, flags)?;
    }
    Ok(())
}
