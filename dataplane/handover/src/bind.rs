//! Bind mounts that are made in one mount namespace and attached in another.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, StatxFlags, statx},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
        fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
    },
};

/// What one mount forbids. Other mounts of the same file system may allow it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Restrictions {
    pub is_read_only: bool,
    pub is_noexec: bool,
}

impl Restrictions {
    pub(crate) fn attributes(self) -> MountAttrFlags {
        let mut attributes = MountAttrFlags::empty();
        attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, self.is_read_only);
        attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, self.is_noexec);
        attributes
    }
}

/// A mount of `tree` that is attached nowhere yet, so it is never visible without its restrictions.
pub fn detached_read_only(tree: &Path) -> io::Result<OwnedFd> {
    let mount = clone(tree)?;
    let set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    change(mount, set, 0)
}

/// Another mount of what is mounted at `target`, if that is still the file system of this `major:minor`. Whatever
/// happens to `target` meanwhile, it is never the folder beneath.
pub fn detached_twin(target: &Path, device: &str, restrictions: Restrictions) -> io::Result<Option<OwnedFd>> {
    let mount = match clone(target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        mount => mount?,
    };
    if self::device(&mount)? != device {
        return Ok(None);
    }
    let set = restrictions.attributes().bits().into();
    change(mount, set, (libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOEXEC) & !set).map(Some)
}

/// The `major:minor` of a mount's file system. It asks nothing of a FUSE server.
pub fn device(mount: &OwnedFd) -> io::Result<String> {
    let found = statx(mount, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok(format!("{}:{}", found.stx_dev_major, found.stx_dev_minor))
}

fn clone(tree: &Path) -> io::Result<OwnedFd> {
    Ok(open_tree(CWD, tree, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

fn change(mount: OwnedFd, set: u64, clear: u64) -> io::Result<OwnedFd> {
    let attributes =
        libc::mount_attr { attr_set: set, attr_clr: clear, propagation: libc::MS_PRIVATE, userns_fd: 0 };
    // SAFETY: the descriptor is open, the path is a C string, and the size is that of `attributes`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &attributes,
            size_of_val(&attributes),
        )
    };
    if result == 0 { Ok(mount) } else { Err(io::Error::last_os_error()) }
}

/// A mount of a staged tree for a pod that did not ask for a read-only one. runc 1.2 and later clear a bind mount's flag
/// for such a container, and its root could then change what other pods read. An overlay with no upper layer
/// cannot be written whatever its flags. It needs a second layer, for which `empty` is an empty folder.
pub fn detached_unwritable(tree: &Path, empty: &Path) -> io::Result<OwnedFd> {
    let overlay = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&overlay, "lowerdir", format!("{}:{}", tree.display(), empty.display()))?;
    fsconfig_create(&overlay)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(fsmount(&overlay, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

pub fn attach(mount: &OwnedFd, target: &Path) -> io::Result<()> {
    Ok(move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
