//! `fcntl` and `flock` locks.

use millrace_client::{error::Result, fs::Context};
use millrace_protocol::metadata::{Lock, LockMode};
use tokio_util::sync::CancellationToken;

use super::VolumeHandler;
use crate::kernel::{abi, reply::Reply};

impl VolumeHandler {
    /// Replies with a lock that stands in the way of the one that is asked about, or with F_UNLCK.
    pub(super) async fn test_lock(&self, asked: abi::LockIn) -> Result<Reply> {
        let found = match self.fs.test_lock(from_kernel(asked)).await? {
            Some(Lock { mode, start, end, pid, .. }) => {
                let kind = if mode == LockMode::Shared { libc::F_RDLCK } else { libc::F_WRLCK };
                abi::FileLock { start, end, kind, pid }
            }
            None => abi::FileLock { kind: libc::F_UNLCK, pid: 0, ..asked.lock },
        };
        Ok(Reply::of(&found))
    }

    /// Acquires or releases a lock. It waits for the lock only if it is given `interrupted`, and until that is cancelled.
    pub(super) async fn set_lock(
        &self,
        context: &mut Context,
        asked: abi::LockIn,
        interrupted: Option<&CancellationToken>,
    ) -> Result<()> {
        self.fs.set_lock(context, from_kernel(asked), interrupted).await
    }
}

fn from_kernel(asked: abi::LockIn) -> Lock {
    let abi::FileLock { start, end, kind, pid } = asked.lock;
    let mode = match kind {
        libc::F_RDLCK => LockMode::Shared,
        libc::F_WRLCK => LockMode::Exclusive,
        _ => LockMode::Unlock,
    };
    let is_flock = asked.flags & abi::LOCK_FLOCK != 0;
    let end = if is_flock { u64::MAX } else { end };
    Lock { is_flock, mode, owner: asked.owner, handle: asked.handle, pid, start, end, guards_memory: false }
}
