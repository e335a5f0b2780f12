//! A mount that lasts as long as the command that made it. Users other than root go through `fusermount3`.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use fuser::{MountOption, Session, SessionACL};
use millrace_client::fs::FileSystem;
use rustix::mount::UnmountFlags;

use crate::{Subject, adapter::Adapter, connection, requests::Served, table};

/// How long a stop waits for the kernel to write back mapped pages.
const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(30);

fn detach(target: &Path) -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(rustix::mount::unmount(target, UnmountFlags::DETACH)?);
    }
    let status = Command::new("fusermount3").arg("-uz").arg(target).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other("fusermount3 could not unmount")) }
}

/// Makes the folder ready to mount on, clearing a mount that a killed Millrace left, and returns its path.
pub fn prepare(target: &Path) -> io::Result<PathBuf> {
    while table::mount_at(target)?.is_some_and(|mount| mount.file_system_type == table::FILE_SYSTEM_TYPE) {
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

/// Serves until `stop` completes or someone unmounts, and then flushes and ends the session.
pub async fn serve(
    fs: Arc<FileSystem>,
    source: &str,
    volume: &str,
    target: &Path,
    on_ready: impl FnOnce(),
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let subject =
        Subject { volume: volume.into(), namespace: String::new(), pod: target.display().to_string() };
    let served = Served::new(fs.clone(), None, None, &subject);
    let mut config = connection::config();
    config.acl = if rustix::process::geteuid().is_root() { SessionACL::All } else { SessionACL::Owner };
    // As a custom option, the subtype also reaches a mount that is made without fusermount3.
    let subtype = MountOption::CUSTOM("subtype=millrace".into());
    config.mount_options = vec![MountOption::FSName(source.into()), subtype, MountOption::DefaultPermissions];
    let session = Session::new(Adapter(served.clone()), target, &config)?;
    let ended = connection::run(session)?;
    connection::raise_read_ahead(target);
    on_ready();
    tokio::select! {
        _ = ended => {}
        () = stop => {
            let path = target.to_owned();
            let write_back = tokio::task::spawn_blocking(move || File::open(path).map(rustix::fs::syncfs));
            let _ = tokio::time::timeout(WRITE_BACK_TIMEOUT, write_back).await;
            let path = target.to_owned();
            if let Err(error) = tokio::task::spawn_blocking(move || detach(&path)).await? {
                tracing::warn!(%error, "cannot unmount");
            }
        }
    }
    served.quiesce().await.and(fs.unmount().await).map_err(io::Error::other)
}
