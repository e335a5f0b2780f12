//! Cluster-wide locks. Giving one up flushes the file, and taking one looks at it afresh, so whatever was
//! written under a lock is seen by its next holder.
//!
//! The owner keeps no queue of waiters: a mount that waits for a lock polls. A failover therefore has no waiters to
//! restore, but waiters are not served in order.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Advice, Lock, LockMode, Mutation, Query, RELEASE_DELAY},
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Context, FileSystem,
    state::{LockReport, OpenFile},
};
use crate::error::{Conflict, Error, Result};

const LONGEST_POLL: Duration = Duration::from_millis(100);
const CLOSING: Error = Error::Metadata(MetadataError::Closing);

/// Sleeps that grow longer, between looks at a lock.
struct Polling {
    began: Instant,
    delay: Duration,
}

impl Polling {
    fn new() -> Self {
        Self { began: Instant::now(), delay: Duration::from_millis(1) }
    }

    async fn sleep(&mut self) {
        tokio::time::sleep(self.delay.mul_f64(fastrand::f64())).await;
        self.delay = (self.delay * 2).min(LONGEST_POLL);
    }
}

impl FileSystem {
    /// Finds a lock that is in the way of this one. It waits to see whether that outlives the `close` of one of its
    /// descriptors.
    pub async fn test_lock(&self, lock: Lock) -> Result<Option<Lock>> {
        let file = self.handle(lock.handle)?.file.clone();
        let mut polling = Polling::new();
        loop {
            match self.find_obstacle(&file, lock).await {
                Err(CLOSING) if polling.began.elapsed() < RELEASE_DELAY => polling.sleep().await,
                Err(CLOSING) => return Ok(Some(Lock { mode: LockMode::Exclusive, pid: 0, ..lock })),
                outcome => return outcome,
            }
        }
    }

    async fn find_obstacle(&self, file: &OpenFile, lock: Lock) -> Result<Option<Lock>> {
        let found =
            file.session.query(&mut Context::default(), Query::TestLock { inode: file.inode, lock }).await;
        found.map_err(|error| self.explain(file, error))
    }

    /// Reports a refusal that is due to shared memory, and returns the error for the program.
    fn explain(&self, file: &OpenFile, error: Error) -> Error {
        match error {
            Error::Metadata(MetadataError::SharedMemory { client }) => {
                self.report(file, Conflict::SharedMemory { client })
            }
            other => other,
        }
    }

    /// Makes all that has been written to the file visible. A failure to write is its handles' to report.
    pub(super) async fn publish(self: &Arc<Self>, file: &Arc<OpenFile>, with_mappings: bool) -> Result<()> {
        if with_mappings {
            self.purge(file).await?;
        }
        let _ = self.flush(file).await;
        self.await_readers(file).await;
        Ok(())
    }

    /// Publishes the file and asks for one change to its locks, again if the owner wants mapped pages written back
    /// first.
    async fn try_lock(
        self: &Arc<Self>,
        context: &mut Context,
        file: &Arc<OpenFile>,
        lock: Lock,
        is_closing: bool,
    ) -> Result<()> {
        let mut must_purge =
            lock.mode != LockMode::Exclusive && file.expects_write_back.load(Ordering::Relaxed);
        let mut may_end_guard = is_closing;
        loop {
            // For a `close`, the kernel has written back by itself.
            self.publish(file, must_purge && !is_closing).await?;
            // A database lets go of its shared memory before it closes the log that this describes.
            if may_end_guard && file.pages.lock().is_mapped() {
                let _ = self.flush_all().await;
            }
            let LockReport { pages, write_backs } = file.pages.lock().for_lock(must_purge || is_closing);
            let change = Mutation::SetLock { inode: file.inode, lock, pages, is_closing };
            let attr: Attr = match file.session.mutate(context, change).await {
                Err(Error::Metadata(MetadataError::MustWriteBack)) => {
                    must_purge = true;
                    may_end_guard = true;
                    continue;
                }
                outcome => outcome.map_err(|error| self.explain(file, error))?,
            };
            let expects_write_back = context.advice == Advice::WriteBackBeforeUnlock;
            file.expects_write_back.store(expects_write_back, Ordering::Relaxed);
            if !expects_write_back {
                file.pages.lock().settle(write_backs);
            }
            self.observe(attr);
            return if lock.mode == LockMode::Unlock {
                Ok(())
            } else {
                self.drop_if_stale(file, &attr).await
            };
        }
    }

    /// Takes, changes or gives up a lock. With `wait`, it polls until the lock is free or that token is cancelled.
    pub async fn set_lock(
        self: &Arc<Self>,
        context: &mut Context,
        lock: Lock,
        wait: Option<&CancellationToken>,
    ) -> Result<()> {
        let file = self.handle(lock.handle)?.file.clone();
        if lock.mode == LockMode::Unlock && !file.may_be_locked.load(Ordering::Relaxed) {
            return Ok(());
        }
        file.may_be_locked.store(true, Ordering::Relaxed);
        // The `close` of a killed process can outlast it, and the kernel may give its owner's id to another.
        drop(self.pool.in_time(file.closing.write()).await?);
        let taken = Error::from_errno(libc::EAGAIN);
        let mut polling = Polling::new();
        loop {
            let refusal = match self.try_lock(context, &file, lock, false).await {
                Err(refusal) if refusal == CLOSING || refusal == taken => refusal,
                outcome => return outcome,
            };
            let Some(cancel) = wait else {
                let may_be_freed = refusal == CLOSING && polling.began.elapsed() < RELEASE_DELAY;
                if may_be_freed && self.test_lock(lock).await?.is_none() {
                    continue;
                }
                return Err(taken);
            };
            context.release_retained();
            // As Linux does, or two holders that both convert to exclusive would wait for ever.
            if lock.is_flock {
                let unlock = Lock { mode: LockMode::Unlock, ..lock };
                self.try_lock(&mut Context::default(), &file, unlock, false).await?;
            }
            // Looking costs the owner no commit; trying does.
            loop {
                cancel.run_until_cancelled(polling.sleep()).await.ok_or(Error::from_errno(libc::EINTR))?;
                match self.find_obstacle(&file, lock).await {
                    Ok(None) => break,
                    Ok(Some(_)) | Err(CLOSING) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }

    /// A `close` of one descriptor: it syncs, and drops the process's `fcntl` locks on the file.
    pub async fn close(self: &Arc<Self>, handle: u64, owner: u64) -> Result<()> {
        let opened = self.handle(handle)?;
        let _closing = opened.file.closing.read().await;
        let synced = if opened.writable { self.finish_writes(handle).await } else { Ok(()) };
        if !opened.file.may_be_locked.load(Ordering::Relaxed) {
            return synced;
        }
        let unlock = Lock {
            is_flock: false,
            mode: LockMode::Unlock,
            owner,
            handle,
            pid: 0,
            start: 0,
            end: u64::MAX,
            guards_memory: false,
        };
        synced.and(self.try_lock(&mut Context::default(), &opened.file, unlock, true).await)
    }
}
