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
use millrace_handover::{
    bind,
    bind::Restrictions,
    connection,
    connection::Connection,
    mount_table,
    pod_mounts::{PodMount, Subject},
    socket,
};
use rustix::mount::UnmountFlags;

use crate::{
    Served, Settings,
    pods::{Incidents, Pods},
    rescue::Rescuer,
};

/// How long a stop waits for the kernel to write back mapped pages.
const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(30);

fn mount(source: &str, target: &Path) -> io::Result<Connection> {
    if rustix::process::geteuid().is_root() {
        let (connection, mount) = Connection::create(source, false, Restrictions::default())?;
        return bind::attach(&mount, target).and(Ok(connection));
    }
    let (ours, theirs) = UnixStream::pair()?;
    let source = source.replace('\\', "\\\\").replace(',', "\\,");
    let options = format!("fsname={source},subtype=millrace,default_permissions,noatime");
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
    let (_, device) = socket::receive(ours)?;
    Connection::begin(device.ok_or_else(|| io::Error::other("fusermount3 sent no descriptor"))?)
}

fn detach(target: &Path) -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(rustix::mount::unmount(target, UnmountFlags::DETACH)?);
    }
    let status = Command::new("fusermount3").arg("-uz").arg(target).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other("fusermount3 could not unmount")) }
}

/// Makes the folder ready to mount on, clearing a mount that a killed Millrace left, and returns its path.
pub fn prepare(target: &Path) -> io::Result<PathBuf> {
    while mount_table::mount_at(target)?
        .is_some_and(|mount| mount.file_system_type == mount_table::FILE_SYSTEM_TYPE)
    {
        match rustix::fs::statfs(target) {
            Err(rustix::io::Errno::NOTCONN | rustix::io::Errno::CONNABORTED) => detach(target)?,
            _ => return Err(io::Error::other("another Millrace process is serving it")),
        }
    }
    if let Err(error) = File::options().read(true).write(true).open("/dev/fuse") {
        return Err(io::Error::other(format!(
            "/dev/fuse: {error}; load the fuse module, and run as root or give /dev/fuse its usual mode, 666"
        )));
    }
    std::fs::create_dir_all(target)?;
    target.canonicalize()
}

/// Serves until `stop` completes or someone unmounts, and then flushes and ends the session. `scratch` is a folder on
/// a local disk, for files that have no names.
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
    let settings = Settings { group: None, pods, baselines: BaselineFolder::Scratch(scratch), plugin: None };
    let served = Served::volume(&mount(source, target)?, None, fs.clone(), settings)?;
    let ours = mount_table::mount_at(target)?;
    let _rescuer =
        Rescuer::start(target).inspect_err(|error| tracing::debug!(%error, "cannot watch over the mount"));
    connection::raise_read_ahead(target);
    on_ready();
    tokio::select! {
        () = served.ended() => {}
        // After a lazy unmount, the folder may have another mount.
        () = stop => if mount_table::mount_at(target)?.is_some_and(|mount| Some(mount.device) == ours.map(|ours| ours.device)) {
            let path = target.to_owned();
            let write_back = tokio::task::spawn_blocking(move || File::open(path).map(rustix::fs::syncfs));
            let _ = tokio::time::timeout(WRITE_BACK_TIMEOUT, write_back).await;
            let path = target.to_owned();
            if let Err(error) = tokio::task::spawn_blocking(move || detach(&path)).await? {
                tracing::warn!(%error, "cannot unmount");
            }
        }
    }
    served.hand_over().await.and(fs.unmount().await.map_err(io::Error::other))
}
