//! The operations that the volume's owner carries out whole.

use std::sync::{Arc, atomic::Ordering};

use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, Name, cookie},
    metadata::{Advice, CachedFile, Changes, FileVersion, Listing, Mutation, Query, RenameMode, SetTime},
};

use super::{Context, FileSystem, handles::Handle};
use crate::error::{Error, Result};

/// How many files at or beneath a path are still in some node's local tier.
pub const BACKLOG_XATTR: &str = "user.millrace.backlog";
/// Names a file's present contents throughout its pool.
pub const VERSION_XATTR: &str = "user.millrace.version";

impl FileSystem {
    pub async fn lookup(&self, context: &mut Context, parent: InodeId, name: &[u8]) -> Result<Attr> {
        // The kernel asks for these two when a file is opened by handle.
        let inode = match name {
            b"." => parent,
            b".." => self.list(parent, 0, 1).await?.parent,
            _ => {
                let query = Query::Lookup { parent, name: Name::from(name) };
                return Ok(self.show(self.query(context, query).await?));
            }
        };
        let attr = self.attr(context, inode).await?;
        if attr.links > 0 { Ok(attr) } else { Err(Error::from_errno(libc::ESTALE)) }
    }

    pub async fn attr(&self, context: &mut Context, inode: InodeId) -> Result<Attr> {
        match self.query(context, Query::GetAttr(inode)).await {
            Ok(attr) => {
                self.drop_if_grown(&attr).await?;
                Ok(self.show(attr))
            }
            Err(error) => self.removed_directory(inode, &error).ok_or(error),
        }
    }

    /// The directory as it would be on a local disk, if this is the error for one that has been removed.
    fn removed_directory(&self, inode: InodeId, error: &Error) -> Option<Attr> {
        let last = self.table.lock().directories.get(&inode).copied();
        last.filter(|_| error.errno() == libc::ESTALE).map(|last| Attr { links: 0, size: 0, ..last })
    }

    fn or_removed<T>(&self, inode: InodeId, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            self.removed_directory(inode, &error).map_or(error, |_| Error::from_errno(libc::ENOENT))
        })
    }

    pub async fn read_link(&self, inode: InodeId) -> Result<Name> {
        self.query(&mut Context::default(), Query::ReadLink(inode)).await
    }

    pub async fn list(&self, directory: InodeId, after: u64, limit: u32) -> Result<Listing> {
        self.query(&mut Context::default(), Query::List { directory, after, limit, with_attrs: false }).await
    }

    pub async fn list_with_attrs(
        &self,
        context: &mut Context,
        directory: InodeId,
        after: u64,
        limit: u32,
    ) -> Result<Listing> {
        let mut listing: Listing =
            self.query(context, Query::List { directory, after, limit, with_attrs: true }).await?;
        listing.attrs.iter_mut().for_each(|attr| *attr = self.show(*attr));
        Ok(listing)
    }

    /// `mode` includes the type. `device` is for device nodes, and `target` for symbolic links.
    pub async fn create(
        &self,
        context: &mut Context,
        (parent, name): (InodeId, &[u8]),
        (mode, uid, gid): (u32, u32, u32),
        device: u32,
        target: Option<Name>,
    ) -> Result<Attr> {
        let create = Mutation::Create { parent, name: Name::from(name), mode, uid, gid, device, target };
        Ok(self.observe(self.mutate(context, create).await?))
    }

    pub async fn link(
        &self,
        context: &mut Context,
        inode: InodeId,
        parent: InodeId,
        name: &[u8],
    ) -> Result<Attr> {
        Ok(self.show(self.mutate(context, Mutation::Link { inode, parent, name: Name::from(name) }).await?))
    }

    pub async fn remove(
        &self,
        context: &mut Context,
        parent: InodeId,
        name: &[u8],
        directory: bool,
    ) -> Result<()> {
        self.mutate(context, Mutation::Remove { parent, name: Name::from(name), directory }).await
    }

    pub async fn rename(
        &self,
        context: &mut Context,
        from: (InodeId, &[u8]),
        to: (InodeId, &[u8]),
        mode: RenameMode,
    ) -> Result<()> {
        let name = Name::from(from.1);
        let new_name = Name::from(to.1);
        self.mutate(context, Mutation::Rename { parent: from.0, name, new_parent: to.0, new_name, mode })
            .await
    }

    /// Orders this client's buffered writes before what follows. Their failure is their handles' to report.
    async fn settle(self: &Arc<Self>, inode: InodeId) {
        if let Some(file) = self.file(inode) {
            let _ = self.flush(&file).await;
        }
    }

    /// `handle` is the one through which the change is made, if any; it must still be valid.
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
        changes.size.inspect(|_| self.spill(inode));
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
            return Err(Error::Unwritable("a size that may be from before another mount's writes".into()));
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

    pub async fn allocate(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        (offset, len): (u64, u64),
        punch: bool,
        keep_size: bool,
    ) -> Result<()> {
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
        (from, source_offset): (u64, u64),
        (to, offset): (u64, u64),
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
        (source, source_offset): (FileVersion, u64),
        (to, offset): (u64, u64),
        len: u64,
    ) -> Result<bool> {
        self.sync(to).await?;
        let file = self.handle(to)?.file.clone();
        let borrow = Mutation::Borrow { source, source_offset, inode: file.inode, offset, len };
        match file.session.mutate(&mut Context::default(), borrow).await {
            Err(Error::Metadata(MetadataError::Errno(libc::EXDEV) | MetadataError::Denied)) => Ok(false),
            outcome => outcome.map(|attr| self.changed(attr)).and(Ok(true)),
        }
    }

    /// The file that a value of [`VERSION_XATTR`] stands for, if it is in this pool.
    pub fn parse_version(&self, value: &str) -> Option<FileVersion> {
        let mut numbers = value.strip_prefix(&self.pool_name())?.split(' ').map(|number| number.parse().ok());
        Some(FileVersion {
            volume: VolumeId(numbers.next()??),
            inode: InodeId(numbers.next()??),
            data_version: numbers.next()??,
        })
    }

    fn pool_name(&self) -> String {
        let pool = self.pool.view().map.pool;
        format!("v1 {} {} ", pool.uuid, pool.incarnation)
    }

    /// Calls `visit` for each regular file at or beneath an inode.
    pub async fn walk(&self, top: InodeId, mut visit: impl FnMut(&Attr)) -> Result<()> {
        let context = &mut Context::default();
        let mut found = vec![self.attr(context, top).await?];
        let mut listings = Vec::new();
        loop {
            found.iter().filter(|attr| attr.is_file()).for_each(&mut visit);
            listings.extend(found.drain(..).filter(Attr::is_directory).map(|attr| (attr.id, 0)));
            let Some((directory, after)) = listings.pop() else { return Ok(()) };
            match self.list_with_attrs(context, directory, after, 1024).await {
                Err(error) if matches!(error.errno(), libc::ESTALE | libc::ENOENT) => {}
                listing => {
                    let Listing { entries, attrs, .. } = listing?;
                    listings.extend(entries.last().map(|last| (directory, cookie(&last.name))));
                    found = attrs;
                }
            }
        }
    }

    pub async fn get_xattr(self: &Arc<Self>, inode: InodeId, name: &[u8]) -> Result<Name> {
        if name == BACKLOG_XATTR.as_bytes() {
            let mut count = 0;
            self.walk(inode, |attr| count += u64::from(attr.ownership.exists())).await?;
            Ok(Name::from(count.to_string()))
        } else if name == VERSION_XATTR.as_bytes() {
            self.settle(inode).await;
            let version = self.attr(&mut Context::default(), inode).await?.data_version;
            let volume = self.session.read().volume.id;
            Ok(Name::from(format!("{}{} {} {version}", self.pool_name(), volume.0, inode.0)))
        } else {
            let query = Query::GetXattr { inode, name: Name::from(name) };
            self.or_removed(inode, self.query(&mut Context::default(), query).await)
        }
    }

    pub async fn list_xattrs(&self, inode: InodeId) -> Result<Vec<Name>> {
        self.or_removed(inode, self.query(&mut Context::default(), Query::ListXattrs(inode)).await)
    }

    pub async fn set_xattr(
        &self,
        context: &mut Context,
        inode: InodeId,
        name: &[u8],
        value: Option<Name>,
        must_exist: Option<bool>,
    ) -> Result<()> {
        let change = Mutation::SetXattr { inode, name: Name::from(name), value, must_exist };
        self.or_removed(inode, self.mutate(context, change).await)
    }
}
