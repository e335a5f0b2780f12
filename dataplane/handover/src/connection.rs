//! A FUSE connection that can pass from one server to the next.
//!
//! The kernel keeps a connection for as long as any process holds its descriptor. Its INIT request is kept with it,
//! since that tells each server what the kernel can do.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
        fsmount, fsopen,
    },
};

use crate::{bind::Restrictions, mount_table};

const KERNEL_READ_AHEAD_KIB: &str = "4096";
/// The kernel refuses to be read with less than 8 KiB.
const INIT_BUFFER_BYTES: usize = 1 << 16;

pub struct Connection {
    pub device: OwnedFd,
    pub init: Vec<u8>,
}

/// The kernel's default of 128 KiB would cap the size of reads. Only root may change it.
pub fn raise_read_ahead(target: &Path) {
    if let Ok(Some(mount)) = mount_table::mount_at(target) {
        let _ =
            std::fs::write(format!("/sys/class/bdi/{}/read_ahead_kb", mount.device), KERNEL_READ_AHEAD_KIB);
    }
}

impl Connection {
    /// Makes a connection, and a mount of it that is attached nowhere yet. Anything that touches the mount waits until
    /// there is a server. With `is_unwritable`, no mount of the connection can be written, whatever its own flags.
    pub fn create(
        source: &str,
        is_unwritable: bool,
        restrictions: Restrictions,
    ) -> io::Result<(Self, OwnedFd)> {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let settings = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
        let number = device.as_raw_fd().to_string();
        for (key, value) in [
            ("source", source),
            ("subtype", "millrace"),
            ("fd", &number),
            ("rootmode", "40000"),
            ("user_id", "0"),
            ("group_id", "0"),
        ] {
            fsconfig_set_string(&settings, key, value)?;
        }
        for flag in ["allow_other", "default_permissions"].into_iter().chain(is_unwritable.then_some("ro")) {
            fsconfig_set_flag(&settings, flag)?;
        }
        fsconfig_create(&settings)?;
        let always = MountAttrFlags::MOUNT_ATTR_NOSUID
            | MountAttrFlags::MOUNT_ATTR_NODEV
            | MountAttrFlags::MOUNT_ATTR_NOATIME;
        let mount = fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, always | restrictions.attributes())?;
        Ok((Self::begin(device.into())?, mount))
    }

    /// For a device that has just been mounted.
    pub fn begin(device: OwnedFd) -> io::Result<Self> {
        let mut init = vec![0; INIT_BUFFER_BYTES];
        let len = rustix::io::read(&device, &mut init[..])?;
        init.truncate(len);
        Ok(Self { device, init })
    }

    /// False once it has been unmounted or aborted.
    pub fn is_alive(&self) -> bool {
        let mut watched = [PollFd::new(&self.device, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_err()
            || !watched[0].revents().contains(PollFlags::ERR)
    }
}
