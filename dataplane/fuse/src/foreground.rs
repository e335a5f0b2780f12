//! A mount that lasts as long as the command that made it. Users other than root go through `fusermount3`.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use millrace_client::fs::{BaselineFolder, FileSystem};
use millrace_core::ids::InodeId;
use millrace_handover::{
    bind::{self, Restrictions},
    connection::{Connection, MountOptions, raise_read_ahead},
    mount_table::{Mount, mount_at},
    pod_mounts::{PodMount, Subject},
    socket,
};
use rustix::{io::Errno, mount::UnmountFlags, process::geteuid};

use crate::{
    incidents::Incidents,
    pods::Pods,
    served::{ServedConnection, VolumeSettings},
    watchdog::Watchdog,
};

/// How long a stop waits for the kernel to write back mapped pages.
const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(30);

/// Makes the folder ready to mount on, clearing any mount that a killed Millrace left, and returns its canonical path.
pub fn prepare(target: &Path) -> io::Result<PathBuf> {
    while mount_at(target)?.is_some_and(|mount| mount.is_millrace_fuse()) {
        match rustix::fs::statfs(target) {
            Err(Errno::NOTCONN | Errno::CONNABORTED) => detach(target)?,
            _ => return Err(io::Error::other("another Millrace process is serving it")),
        }
    }
    if let Err(error) = File::options().read(true).write(true).open("/dev/fuse") {
        return Err(io::Error::other(format!(
            "/dev/fuse: {error}; load the fuse module, and run as root or give /dev/fuse its usual mode, 666"
        )));
    }

    if target.exists() && !target.is_dir() {
        return Err(io::Error::other("it is not a folder"));
    }
    std::fs::create_dir_all(target)?;
    target.canonicalize()
}

/// Mounts `fs` at `target`, and serves until `stop` completes or someone unmounts. It then flushes and ends the session.
///
/// `source` is what the mount table shows, and `volume` is the name in the mount's metrics. `scratch` is a folder on a
/// local disk, for the baselines of mapped files.
pub async fn serve(
    fs: Arc<FileSystem>,
    source: &str,
    volume: &str,
    target: &Path,
    scratch: PathBuf,
    on_ready: impl FnOnce(),
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let subject = Subject { volume: volume.into(), pod: target.display().to_string(), ..Subject::default() };
    let pods = Pods::new(PodMount { target: target.into(), subject }, None, Incidents::default());
    let settings = VolumeSettings {
        group: None,
        top: InodeId::ROOT,
        pods,
        baselines: BaselineFolder::Scratch(scratch),
        plugin: None,
    };
    let options =
        MountOptions { source, is_unwritable: fs.is_snapshot(), restrictions: Restrictions::default() };
    let served = ServedConnection::volume(&mount(options, target)?, None, fs.clone(), settings)?;

    let ours = mount_at(target)?;
    let _watchdog =
        Watchdog::start(target).inspect_err(|error| tracing::debug!(%error, "cannot watch over the mount"));
    raise_read_ahead(target);
    on_ready();

    tokio::select! {
        () = served.ended() => {}
        () = stop => unmount_if_ours(target, ours).await?,
    }
    let handed_over = served.hand_over().await;
    let unmounted = fs.unmount().await.map_err(io::Error::other);
    handed_over.and(unmounted)
}

/// Writes back mapped pages and unmounts, if `target` still has our mount. After a lazy unmount, it may have another.
async fn unmount_if_ours(target: &Path, ours: Option<Mount>) -> io::Result<()> {
    let (Some(current), Some(ours)) = (mount_at(target)?, ours) else { return Ok(()) };
    if current.device != ours.device {
        return Ok(());
    }

    let path = target.to_owned();
    let write_back = tokio::task::spawn_blocking(move || File::open(path).map(rustix::fs::syncfs));
    let _ = tokio::time::timeout(WRITE_BACK_TIMEOUT, write_back).await;

    let path = target.to_owned();
    if let Err(error) = tokio::task::spawn_blocking(move || detach(&path)).await? {
        tracing::warn!(%error, "cannot unmount");
    }
    Ok(())
}

fn mount(options: MountOptions, target: &Path) -> io::Result<Connection> {
    if !geteuid().is_root() {
        return mount_with_fusermount(options, target);
    }
    let (connection, mount) = match Connection::create(options) {
        // An emulator such as qemu-user lacks the calls that make a detached mount.
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            return mount_with_fusermount(options, target);
        }
        created => created?,
    };
    bind::attach(&mount, target)?;
    Ok(connection)
}

/// `fusermount3` mounts, and sends the device back over the socket that `_FUSE_COMMFD` names: here, its standard input.
fn mount_with_fusermount(options: MountOptions, target: &Path) -> io::Result<Connection> {
    let (ours, theirs) = UnixStream::pair()?;
    let access = if options.is_unwritable { "ro" } else { "rw" };
    let source = options.source.replace('\\', "\\\\").replace(',', "\\,");
    let options = format!("{access},fsname={source},subtype=millrace,default_permissions,noatime");
    let output = Command::new("fusermount3")
        .args(["-o", &options, "--"])
        .arg(target)
        .env("_FUSE_COMMFD", "0")
        .stdin(OwnedFd::from(theirs))
        .output()
        .map_err(|error| io::Error::other(format!("fusermount3: {error}; install fuse3, or run as root")))?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }

    let device = socket::receive_bytes(ours)?.descriptor;
    Connection::read_init(device.ok_or_else(|| io::Error::other("fusermount3 sent no descriptor"))?)
}

/// Unmounts lazily: files that are open stay usable.
fn detach(target: &Path) -> io::Result<()> {
    if geteuid().is_root() {
        return Ok(rustix::mount::unmount(target, UnmountFlags::DETACH)?);
    }
    let status = Command::new("fusermount3").arg("-uz").arg(target).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other("fusermount3 could not unmount")) }
}
