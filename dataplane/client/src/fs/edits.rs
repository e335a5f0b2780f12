//! Changes to a file that move no bytes: its attributes, its size, holes, and copies that share blobs.
//!
//! The owner carries out each of them whole. The mount flushes its buffered writes to the file first, so that they keep
//! their order.

use std::sync::{Arc, atomic::Ordering};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Advice, Allocation, CachedFile, Changes, FileVersion, Mutation, Query, SetTime},
};

use super::{Context, FileSystem, state::Handle};
use crate::error::{Error, Result, Unwritable};

/// An offset in an open file.
#[derive(Clone, Copy)]
pub struct HandleOffset {
    pub handle: u64,
    pub offset: u64,
}

impl FileSystem {
    /// Orders this client's buffered writes before what follows. Their failure is their handles' to report.
    pub(super) async fn settle(self: &Arc<Self>, inode: InodeId) {
        if let Some(file) = self.file(inode) {
            let _ = self.flush(&file).await;
        }
    }

    /// Changes attributes. `handle` is the one through which the change is made, if any; it must still be valid.
    pub async fn set_attr(
        self: &Arc<Self>,
        context: &mut Context,
        inode: InodeId,
        handle: Option<u64>,
        mut changes: Changes,
    ) -> Result<Attr> {
        let through =
            handle.filter(|_| changes.size.is_some()).map(|handle| self.handle(handle)).transpose()?;
        let session = match &through {
            Some(handle) => handle.file.session.clone(),
            None => self.session().await?,
        };
        // Pages that were written back later would move the time that is being set.
        if let Some(file) = self.file(inode).filter(|_| changes.modified.is_some() && changes.size.is_none())
        {
            self.purge(&file).await?;
        }
        self.settle(inode).await;
        if let Some((handle, size)) = through.zip(changes.size) {
            handle.check()?;
            if self.is_idle_rollback(&handle, size).await? {
                changes =
                    Changes { size: None, modified: changes.modified.or(Some(SetTime::Now)), ..changes };
            }
        }

        if changes.size.is_some() {
            self.spill(inode);
        }
        let attr =
            self.or_removed(inode, session.mutate(context, Mutation::SetAttr(inode, changes)).await)?;
        if let Some(size) = changes.size {
            self.edited(context, attr, size..u64::MAX).await;
        }
        Ok(self.show(self.changed(attr)))
    }

    /// After an `O_DIRECT` write that fails, even before it is sent, the kernel truncates the file to the size that it
    /// last knew, in a request that looks like any other. One that could be that fails if the file has grown, and is
    /// idle if it has that size.
    async fn is_idle_rollback(&self, handle: &Handle, size: u64) -> Result<bool> {
        let file = &handle.file;
        let is_suspect =
            handle.rollback_until.lock().take().is_some_and(|until| until > tokio::time::Instant::now())
                || (handle.is_direct.load(Ordering::Relaxed)
                    && size == file.kernel_size.load(Ordering::Relaxed));
        if !is_suspect {
            return Ok(false);
        }
        let attr: Attr = file.session.query(&mut Context::default(), Query::GetAttr(file.inode)).await?;
        if attr.size > size {
            return Err(Error::Unwritable(Unwritable::StaleSize { inode: file.inode }));
        }
        Ok(attr.size == size)
    }

    /// Notes an edit that the kernel makes to its own pages too, and waits for other kernels to drop theirs.
    async fn edited(&self, context: &Context, attr: Attr, zeroed: std::ops::Range<u64>) {
        self.changed(attr);
        if let Some(file) = self.file(attr.id) {
            self.note_zeroed(&file, zeroed);
            file.pages.lock().advance(&attr);
        }
        if context.advice == Advice::AwaitReaders {
            self.await_readers_of(CachedFile { inode: attr.id, data_version: attr.data_version }).await;
        }
    }

    /// Extends a file or punches a hole in it, as `fallocate` does.
    pub async fn allocate(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        allocation: Allocation,
    ) -> Result<()> {
        let Allocation { offset, len, punch, keep_size } = allocation;
        self.sync(handle).await?;
        let file = self.handle(handle)?.file.clone();
        self.spill(file.inode);
        let allocate = Mutation::Allocate { inode: file.inode, offset, len, punch, keep_size };
        let attr = file.session.mutate(context, allocate).await?;
        file.kernel_size.fetch_max(if keep_size { 0 } else { offset + len }, Ordering::Relaxed);
        self.edited(context, attr, if punch { offset..offset + len } else { 0..0 }).await;
        Ok(())
    }

    /// Copies by sharing blobs, and returns how much, which may be less than `len`.
    pub async fn copy(
        self: &Arc<Self>,
        context: &mut Context,
        HandleOffset { handle: from, offset: source_offset }: HandleOffset,
        HandleOffset { handle: to, offset }: HandleOffset,
        len: u64,
    ) -> Result<u64> {
        let source = self.handle(from)?.file.inode;
        let file = self.handle(to)?.file.clone();
        self.settle(source).await;
        self.sync(to).await?;
        // The kernel then copies the bytes, which is quicker than waiting for them to drain.
        if self
            .file(source)
            .and_then(|source| self.local_copy(&source))
            .is_some_and(|spool| spool.is_backlog())
        {
            return Err(Error::from_errno(libc::EXDEV));
        }
        self.spill(file.inode);
        let (copied, attr) = file
            .session
            .mutate(context, Mutation::Copy { source, source_offset, inode: file.inode, offset, len })
            .await?;
        file.kernel_size.fetch_max(offset + copied, Ordering::Relaxed);
        self.edited(context, attr, 0..0).await;
        Ok(copied)
    }

    /// Appends a range of another volume's file by sharing its blobs. Returns false if it must be copied instead.
    pub async fn borrow(
        self: &Arc<Self>,
        source: FileVersion,
        source_offset: u64,
        HandleOffset { handle: to, offset }: HandleOffset,
        len: u64,
    ) -> Result<bool> {
        self.sync(to).await?;
        let file = self.handle(to)?.file.clone();
        let borrow = Mutation::Borrow { source, source_offset, inode: file.inode, offset, len };
        match file.session.mutate(&mut Context::default(), borrow).await {
            Err(Error::Metadata(MetadataError::Errno(libc::EXDEV) | MetadataError::Denied)) => Ok(false),
            outcome => {
                self.changed(outcome?);
                Ok(true)
            }
        }
    }
}
