//! Turning a device or a folder into one of the pool's drives. Only what is blank is ever formatted, and
//! only this pool's file systems are ever mounted. Everything here blocks.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use millrace_core::{ids::PoolId, size};
use rustix::{
    fs::{FallocateFlags, fallocate},
    mount::{MountFlags, mount},
};
use uuid::Uuid;

use crate::{
    drive::Drive,
    folder::{Folder, OpenError},
    probe,
    select::Device,
};

/// The least that `mkfs.xfs` accepts.
const MIN_DEVICE_BYTES: u64 = 300 << 20;

/// The features that Linux 5.14 can mount. Later versions of `mkfs.xfs` turn on others unless they are told not to.
const XFS_FEATURES: [&str; 4] = ["-m", "crc=1,finobt=1,bigtime=1,inobtcount=1,rmapbt=0", "-i", "nrext64=0"];

/// Opens a folder as a drive, labelling it first if it is blank.
pub fn folder(root: &Path, pool: PoolId) -> Result<Drive, OpenError> {
    if Folder::is_blank(root)? {
        Folder::format(root, pool)?;
    }
    Drive::open(root, pool)
}

/// Mounts a device beneath `mount_root`, formatting it first if it is blank, and returns where.
pub fn device(device: &Device, pool: PoolId, mount_root: &Path) -> Result<PathBuf, OpenError> {
    format_if_blank(device, pool)?;
    existing_device(device, pool.uuid, mount_root)?
        .ok_or_else(|| io::Error::other("it is still blank").into())
}

/// Formats a blank device, and leaves alone one that is already some pool's. It fails for any other device, and for
/// a network-attached one that the selector does not ask for.
pub fn format_if_blank(device: &Device, pool: PoolId) -> io::Result<()> {
    if probe::millrace_uuid(device)?.is_some() {
        return Ok(());
    }
    if let Some(attachment) = &device.unwanted_attachment {
        return Err(io::Error::other(format!(
            "it is attached over a network ({attachment}), and may be another tenant's: set \
             drives.networkAttached to use it"
        )));
    }
    if let Some(objection) = probe::objection(device)? {
        return Err(io::Error::other(objection));
    }
    format(device, new_file_system_uuid(pool.uuid))
}

/// A UUID for a new file system. It begins with the first half of the pool's, so the superblock alone tells this pool's
/// drives from another's. Mounting to find out would replay a stranger's log.
fn new_file_system_uuid(pool: Uuid) -> Uuid {
    Uuid::from_u64_pair(pool.as_u64_pair().0, Uuid::new_v4().as_u64_pair().1)
}

fn is_of_pool(file_system: Uuid, pool: Uuid) -> bool {
    file_system.as_u64_pair().0 == pool.as_u64_pair().0
}

/// Mounts a device if it is this pool's, and returns where. It returns `None` if the device is no pool's, and fails
/// if it is another's.
pub fn existing_device(device: &Device, pool: Uuid, mount_root: &Path) -> Result<Option<PathBuf>, OpenError> {
    match probe::millrace_uuid(device)? {
        Some(uuid) if is_of_pool(uuid, pool) => Ok(Some(attach(device, uuid, mount_root)?)),
        Some(uuid) => Err(OpenError::OtherPoolsDevice { uuid_start: uuid.to_string()[..18].into() }),
        None => Ok(None),
    }
}

/// Mounts the device at a folder named for its file system, unless it is there already.
fn attach(device: &Device, uuid: Uuid, mount_root: &Path) -> io::Result<PathBuf> {
    let root = mount_root.join(uuid.to_string());
    fs::create_dir_all(&root)?;
    let is_mounted = fs::metadata(&root)?.dev() == fs::metadata(&device.local_path)?.rdev();
    if !is_mounted {
        let flags = MountFlags::NOATIME | MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC;
        // XFS trims what is deleted in the background, and ignores the option on a drive that cannot.
        mount(&device.local_path, &root, "xfs", flags, Some(c"discard"))
            .map_err(|error| io::Error::other(format!("cannot mount its XFS file system: {error}")))?;
    }
    Ok(root)
}

fn format(device: &Device, uuid: Uuid) -> io::Result<()> {
    if device.size_bytes < MIN_DEVICE_BYTES {
        return Err(io::Error::other(format!("it is smaller than {}", size::display(MIN_DEVICE_BYTES))));
    }

    tracing::info!(device = %device.path.display(), "formatting a blank drive");
    // Without -f, mkfs.xfs makes its own check that the device is unused.
    let output = Command::new("mkfs.xfs")
        .args(["-q", "-K", "-L", probe::XFS_LABEL, "-m", &format!("uuid={uuid}")])
        .args(XFS_FEATURES)
        .arg(&device.local_path)
        .output()
        .map_err(|error| io::Error::other(format!("cannot run mkfs.xfs (install xfsprogs): {error}")))?;
    if !output.status.success() {
        return Err(io::Error::other(format!(
            "mkfs.xfs failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(())
}

/// Makes a device blank again if its superblock says that it is this pool's, and returns whether it was. It fails
/// if the device is mounted.
pub fn erase_device(device: &Device, pool: Uuid) -> io::Result<bool> {
    const HEAD_BYTES: u64 = 1 << 20;
    let is_ours = probe::millrace_uuid(device)?.is_some_and(|uuid| is_of_pool(uuid, pool));
    if !is_ours {
        return Ok(false);
    }

    let file = fs::File::options().write(true).custom_flags(libc::O_EXCL).open(&device.local_path)?;
    // The superblock goes last, so that an interrupted erasure is taken up again.
    zero(&file, HEAD_BYTES, device.size_bytes - HEAD_BYTES)?;
    zero(&file, 0, HEAD_BYTES)?;
    Ok(true)
}

/// Makes a range of a device read as zeros, durably. Not every device can do that by discarding.
fn zero(device: &fs::File, offset: u64, len: u64) -> io::Result<()> {
    let zero_by = |how| fallocate(device, how | FallocateFlags::KEEP_SIZE, offset, len);
    zero_by(FallocateFlags::PUNCH_HOLE).or_else(|_| zero_by(FallocateFlags::ZERO_RANGE))?;
    device.sync_all()
}
