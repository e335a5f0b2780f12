//! Cluster-wide locks. Giving one up flushes the file, and taking one looks at it afresh, so whatever was
//! written under a lock is seen by its next holder.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use millrace_meta::{
    inode::Attr,
    protocol::{Lock, LockMode, Mutation, Query},
};
use tokio_util::sync::CancellationToken;

use super::{Context, FileSystem};
use crate::error::{Error, Result};

const LONGEST_POLL: Duration = Duration::from_millis(100);

impl FileSystem {
    pub async fn test_lock(&self, lock: Lock) -> Result<Option<Lock>> {
        let file = self.handle(lock.handle)?.file.clone();
        file.session.query(&mut Context::default(), Query::TestLock { inode: file.inode, lock }).await
    }

    /// With `wait`, polls until the lock is free or that token is cancelled.
    pub async fn set_lock(
        self: &Arc<Self>,
        context: &mut Context,
        lock: Lock,
        wait: Option<&CancellationToken>,
    ) -> Result<()> {
        let file = self.handle(lock.handle)?.file.clone();
        let inode = file.inode;
        if lock.mode == LockMode::Unlock && !file.may_be_locked.load(Ordering::Relaxed) {
            return Ok(());
        }
        file.may_be_locked.store(true, Ordering::Relaxed);
        let _ = self.flush(&file).await;
        let mut delay = Duration::from_millis(1);
        loop {
            match (file.session.mutate::<Attr>(context, Mutation::SetLock { inode, lock }).await, wait) {
                (Ok(attr), _) => {
                    self.observe(attr);
                    return Ok(());
                }
                (Err(error), Some(cancel)) if error.errno() == libc::EAGAIN => {
                    context.held = None;
                    // As Linux does, or two holders that both convert to exclusive would wait for ever.
                    if lock.is_flock {
                        let unlock =
                            Mutation::SetLock { inode, lock: Lock { mode: LockMode::Unlock, ..lock } };
                        file.session.mutate::<Attr>(&mut Context::default(), unlock).await?;
                    }
                    // Looking costs the owner no commit; trying does.
                    loop {
                        let nap = tokio::time::sleep(delay.mul_f64(fastrand::f64()));
                        cancel.run_until_cancelled(nap).await.ok_or(Error::from_errno(libc::EINTR))?;
                        delay = (delay * 2).min(LONGEST_POLL);
                        if self.test_lock(lock).await?.is_none() {
                            break;
                        }
                    }
                }
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// A `close` of one descriptor: it syncs, and drops the process's `fcntl` locks on the file.
    pub async fn close(self: &Arc<Self>, handle: u64, owner: u64) -> Result<()> {
        let synced = if self.handle(handle)?.writable { self.sync(handle).await } else { Ok(()) };
        let unlock =
            Lock { is_flock: false, mode: LockMode::Unlock, owner, handle, pid: 0, start: 0, end: u64::MAX };
        synced.and(self.set_lock(&mut Context::default(), unlock, None).await)
    }
}
