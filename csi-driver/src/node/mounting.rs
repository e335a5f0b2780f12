//! Giving pods mounts of FUSE connections, and taking them away.
//!
//! Pods that see a volume alike get mounts of one connection, and so share its page cache and its locks. There is no
//! staging mount: each is cloned from another pod's, and the connection ends with the last. Everything here blocks.

use std::{io, path::Path, sync::Arc};

use millrace_handover::{
    bind,
    bind::Restrictions,
    connection::Connection,
    mount_table,
    mount_table::FILE_SYSTEM_TYPE,
    pod_mounts::PodMount,
    socket::{Attachment, Description, Sharing},
};
use millrace_protocol::dataset::Revision;
use parking_lot::Mutex;
use rustix::mount::UnmountFlags;

use super::connections::{Connections, Held};
use crate::{error::Error, handle::Handle, parameters::Access};

pub fn step(step: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    let path = path.to_owned();
    move |source| Error::Step { step, path, source }
}

pub struct Wanted<'a> {
    pub handle: &'a Handle,
    pub volume: &'a Description,
    /// Set for a Dataset, whose pods each get a connection.
    pub revision: Option<Revision>,
    pub access: &'a Access,
    /// Whether the pod has itself asked for a read-only mount.
    pub is_read_only: bool,
    pub member: PodMount,
}

impl Wanted<'_> {
    /// runc clears a mount's own flag for a container that did not ask for it, so this must hold for the connection.
    fn is_unwritable(&self) -> bool {
        self.volume.is_dataset || self.access.restrictions.is_read_only
    }

    fn restrictions(&self) -> Restrictions {
        Restrictions { is_read_only: self.is_unwritable() || self.is_read_only, ..self.access.restrictions }
    }

    /// The connection's device, if its pods see the volume as this one will. The pool's id changes with a restore.
    fn fits<'h>(&self, held: &'h Held) -> Option<&'h str> {
        let Attachment { pool, volume, group, subject, sharing, .. } = &held.attachment;
        let Sharing { device, is_unwritable } = sharing.as_ref()?;
        let fits = (*pool, *volume) == (self.volume.pool, self.volume.id)
            && (&subject.volume, &subject.namespace) == (&self.handle.name, &self.member.subject.namespace)
            && (*group, *is_unwritable) == (self.access.group, self.is_unwritable());
        fits.then_some(device)
    }
}

pub struct Mounter {
    connections: Arc<Connections>,
    /// Held while a connection gains or loses a mount. Nothing that is done under it waits for a daemon.
    changing: Mutex<()>,
}

impl Mounter {
    pub fn new(connections: Arc<Connections>) -> Self {
        Self { connections, changing: Mutex::default() }
    }

    /// After an error, the caller must `unmount`.
    pub fn mount(&self, wanted: Wanted) -> Result<(), Error> {
        self.connections.recover(&wanted.handle.cluster)?;
        let held = {
            let _changing = self.changing.lock();
            match self.join(&wanted).map_err(step("share a mount at", &wanted.member.target))? {
                Some(held) => held,
                None => self.create(&wanted).map_err(step("mount FUSE at", &wanted.member.target))?,
            }
        };
        self.connections.give(&held)
    }

    fn join(&self, wanted: &Wanted) -> io::Result<Option<Arc<Held>>> {
        for held in self.connections.of_cluster(&wanted.handle.cluster) {
            let Some(device) = wanted.fits(&held) else { continue };
            for other in held.targets() {
                if let Some(mount) = bind::detached_twin(&other, device, wanted.restrictions())? {
                    held.members.add(&wanted.member)?;
                    bind::attach(&mount, &wanted.member.target)?;
                    return Ok(Some(held));
                }
            }
        }
        Ok(None)
    }

    fn create(&self, wanted: &Wanted) -> io::Result<Arc<Held>> {
        let Wanted { handle, volume, member, .. } = wanted;
        let is_unwritable = wanted.is_unwritable();
        let (connection, mount) =
            Connection::create(&handle.to_string(), is_unwritable, wanted.restrictions())?;
        let id = fastrand::u64(..);
        let mut sharing = None;
        if volume.can_share {
            sharing = Some(Sharing { device: bind::device(&mount)?, is_unwritable });
            self.connections.members(&handle.cluster, id).add(member)?;
        }
        bind::attach(&mount, &member.target)?;
        let attachment = Attachment {
            id,
            pool: volume.pool,
            volume: volume.id,
            target: member.target.clone(),
            group: wanted.access.group,
            revision: wanted.revision.clone(),
            init: connection.init.clone(),
            subject: member.subject.clone(),
            sharing,
        };
        Ok(self.connections.keep(&handle.cluster, attachment, connection))
    }

    /// It needs nothing of a server. The last mount of a connection is forced, which aborts that. The pods' processes are
    /// gone, and whatever they wrote is with the daemon, which flushes it when the connection ends.
    pub fn unmount(&self, target: &Path) -> Result<(), Error> {
        let _changing = self.changing.lock();
        let unmount = || {
            let has_other_pods = self.connections.leave(target);
            while let Some(mount) = mount_table::mount_at(target)? {
                let is_last = mount.file_system_type == FILE_SYSTEM_TYPE
                    && !has_other_pods
                    && mount_table::count(&mount.device)? == 1;
                let force = if is_last { UnmountFlags::FORCE } else { UnmountFlags::empty() };
                rustix::mount::unmount(target, force | UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
            }
            Ok(())
        };
        unmount().map_err(step("unmount", target))
    }
}
