//! Finding out what is mounted at a path and whether it works, without ever hanging on it.

use std::{path::Path, sync::mpsc, time::Duration};

use millrace_handover::mount_table::{self, Mount};
use rustix::io::Errno;

use super::{connections::Connections, daemon::LOCAL_TIMEOUT};
use crate::error::{Error, cannot};

/// What came of asking a mount for its `statfs`.
pub enum Probe {
    Answered,
    Failed(Errno),
    TimedOut,
}

pub fn mount_at(path: &Path) -> Result<Option<Mount>, Error> {
    mount_table::mount_at(path).map_err(cannot("look up the mount at", path))
}

/// Asks the mount at `target` from another thread. After a timeout, that thread lasts until the mount answers or ends.
pub fn probe(target: &Path, timeout: Duration) -> Probe {
    let target = target.to_owned();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let _ = sender.send(rustix::fs::statfs(&target));
    });
    match receiver.recv_timeout(timeout) {
        Ok(Ok(_)) => Probe::Answered,
        Ok(Err(errno)) => Probe::Failed(errno),
        Err(_) => Probe::TimedOut,
    }
}

/// Whether every process that had the mount's connection has died, so that it can never be served again. A mount that
/// only does not answer is not dead.
pub fn is_dead(connections: &Connections, target: &Path, mount: &Mount) -> bool {
    if !mount.is_millrace_fuse() || connections.has_live_at(target) {
        return false;
    }
    matches!(probe(target, LOCAL_TIMEOUT), Probe::Failed(Errno::NOTCONN | Errno::CONNABORTED))
}
