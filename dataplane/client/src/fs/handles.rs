//! Opening files and releasing their handles.
//!
//! The owner keeps no record of open files. It asks about nameless ones with each heartbeat, and reclaims those that no
//! mount has in its table. A file therefore enters the table before the first request of its open is sent.

use std::sync::{Arc, atomic::Ordering};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Mutation, NewInode, Page, Query},
};
use tokio::time::Instant;

use super::{
    Context, FileSystem,
    journal::Fact,
    state::{Handle, OpenFile},
};
use crate::error::{Error, Result};

/// Keeps a file from being reclaimed while it is being opened, which may be given up at any wait.
struct Opening<'a> {
    fs: &'a FileSystem,
    answers: u64,
    file: Arc<OpenFile>,
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.fs.release_file(&self.file);
    }
}

/// The result of an open.
pub struct Opened {
    pub handle: u64,
    pub attr: Attr,
    /// Whether pages that the kernel cached earlier are still valid.
    pub unchanged: bool,
    /// Whether this client has no other handle on the file.
    pub is_alone: bool,
    /// How often the owner had answered `Follow` when the open began.
    pub(super) answers: u64,
}

impl FileSystem {
    /// Keeps the file from being reclaimed until `release_file`.
    pub(super) fn acquire_file(&self, inode: InodeId) -> Arc<OpenFile> {
        let mut table = self.table.lock();
        let file = table
            .files
            .entry(inode)
            .or_insert_with(|| Arc::new(OpenFile::new(inode, self.session.read().clone())));
        file.users.fetch_add(1, Ordering::Relaxed);
        file.clone()
    }

    fn release_file(&self, file: &Arc<OpenFile>) {
        let mut pages = file.pages.lock();
        let mut table = self.table.lock();
        let users = file.users.fetch_sub(1, Ordering::Relaxed);
        debug_assert!(users > 0);
        // After its session has ended, the table may have another `OpenFile` for the inode.
        if users == 1 && table.files.get(&file.inode).is_some_and(|known| Arc::ptr_eq(known, file)) {
            // Under the table's lock, since the next open makes a baseline of the same name.
            self.forget_pages(&mut pages, file.inode);
            table.files.remove(&file.inode);
        }
    }

    pub(super) fn file(&self, inode: InodeId) -> Option<Arc<OpenFile>> {
        self.table.lock().files.get(&inode).cloned()
    }

    /// Finds a handle. One that is not known is taken to be from a session that has ended.
    pub(super) fn handle(&self, handle: u64) -> Result<Arc<Handle>> {
        let found = self.table.lock().handles.get(&handle).cloned();
        found.filter(|handle| !handle.file.session.has_ended()).ok_or(MetadataError::SessionEnded.into())
    }

    fn begin_open(&self, inode: InodeId) -> Opening<'_> {
        Opening {
            fs: self,
            answers: self.follow_answers.load(Ordering::SeqCst),
            file: self.acquire_file(inode),
        }
    }

    fn add_handle(&self, opening: Opening<'_>, attr: Attr, writable: bool) -> Result<Opened> {
        let file = opening.file.clone();
        let attr = self.observe(attr);
        let is_alone = file.users.load(Ordering::Relaxed) == 1;
        if is_alone {
            file.kernel_size.store(attr.size, Ordering::Relaxed);
        }

        let handle = {
            let mut table = self.table.lock();
            if self.terms().tiers.archive_after_s.is_some() {
                table.opened.insert(attr.id);
            }
            table.last_handle = table.last_handle.wrapping_add(1);
            // The writer id keeps it apart from the handles of earlier processes.
            file.session.tenure.writer.0 << 32 | u64::from(table.last_handle)
        };
        self.journal.record(Fact::Open { handle, inode: attr.id, writable })?;

        let mut table = self.table.lock();
        file.users.fetch_add(1, Ordering::Relaxed);
        let opened = Handle { opened_version: Some(attr.data_version).into(), ..Handle::new(file, writable) };
        table.handles.insert(handle, Arc::new(opened));
        let unchanged = table.kernel_versions.get(&attr.id) == Some(&attr.data_version);
        drop(table);
        Ok(Opened { handle, attr, is_alone, unchanged, answers: opening.answers })
    }

    /// A read through a handle shows that the kernel has finished opening it, and so has dropped the pages
    /// of older versions. Until then, a concurrent open must not be told to keep them.
    pub(super) fn note_read(&self, handle: &Handle) {
        if let Some(version) = handle.opened_version.lock().take().filter(|_| handle.check().is_ok()) {
            self.table.lock().kernel_versions.put(handle.file.inode, version);
        }
    }

    /// Has each read through the handle see other clients' writes, with no help from the kernel.
    pub fn check_each_read(&self, handle: u64) {
        if let Ok(handle) = self.handle(handle) {
            *handle.checked_until.lock() = Some(Instant::now());
        }
    }

    /// Opens a file. If the session turns out to have ended, the file is opened in a new one.
    pub async fn open(&self, inode: InodeId, writable: bool) -> Result<Opened> {
        match self.try_open(inode, writable).await {
            Err(Error::Metadata(MetadataError::SessionEnded)) => {}
            outcome => return outcome,
        }
        self.session().await?;
        self.try_open(inode, writable).await
    }

    async fn try_open(&self, inode: InodeId, writable: bool) -> Result<Opened> {
        if writable && self.session.read().is_read_only() {
            return Err(Error::from_errno(libc::EROFS));
        }
        let opening = self.begin_open(inode);
        let attr = self.fetch_for_open(&opening.file, writable).await?;
        if attr.links == 0 && !self.is_kept(&opening.file).await? {
            return Err(Error::from_errno(libc::ESTALE));
        }
        self.add_handle(opening, attr, writable)
    }

    /// Whether a file that has lost its name, perhaps since it was looked up, will last while it is open.
    async fn is_kept(&self, file: &OpenFile) -> Result<bool> {
        if self.table.lock().releasing.contains(&file.inode) {
            return Ok(false);
        }
        let kept: Option<InodeId> =
            file.session.query(&mut Context::default(), Query::Kept(file.inode)).await?;
        Ok(kept.is_some())
    }

    /// Fetches a file's attributes, with its first map page if it is in the pool. A writer does not wait for another
    /// node's local ownership to end, since it may be about to empty the file.
    async fn fetch_for_open(&self, file: &OpenFile, writable: bool) -> Result<Attr> {
        let inode = file.inode;
        // A writer may never read, and a file that is appended to again and again has a long map.
        if writable && let Some(attr) = file.session.known_attr(inode) {
            return Ok(attr);
        }
        let context = &mut Context::default();
        let map = Query::Map { inode, offset: 0 };
        let page: Page = match file.session.query_now(context, map.clone()).await {
            Err(Error::Metadata(MetadataError::LocallyOwned { .. })) => {
                let attr: Attr = file.session.query(context, Query::GetAttr(inode)).await?;
                if writable || self.spool_of(inode, attr.ownership, attr.data_version).is_some() {
                    return Ok(attr);
                }
                file.session.query(context, map).await?
            }
            page => page?,
        };
        Ok(file.reads.lock().add_page(0, page).attr)
    }

    /// Opens a file in order to commit the bytes of its spool.
    pub(crate) fn open_to_drain(&self, attr: Attr) -> Result<u64> {
        let opening = self.begin_open(attr.id);
        *opening.file.draining.lock() = Some(attr.ownership.token);
        Ok(self.add_handle(opening, attr, true)?.handle)
    }

    /// Opens a file that this client has just created, with no request.
    pub fn open_created(&self, attr: Attr, writable: bool) -> Result<Opened> {
        self.add_handle(self.begin_open(attr.id), attr, writable)
    }

    /// Makes and opens a file that has no name, as `O_TMPFILE` does.
    pub async fn open_nameless(
        &self,
        context: &mut Context,
        parent: InodeId,
        new: NewInode,
    ) -> Result<Opened> {
        let _creating = self.creating.read().await;
        let attr = self.mutate(context, Mutation::CreateNameless { parent, new }).await?;
        self.open_created(attr, true)
    }

    /// Ends a handle: it syncs, and drops the handle's locks. The handle is gone even if that fails.
    pub async fn release(self: &Arc<Self>, id: u64) -> Result<()> {
        let Some(handle) = self.table.lock().handles.get(&id).cloned() else { return Ok(()) };
        let file = &handle.file;
        let inode = handle.file.inode;
        let mut outcome = if handle.writable { self.finish_writes(id).await } else { Ok(()) };
        if file.may_be_locked.load(Ordering::Relaxed) {
            let _ = self.publish(file, file.expects_write_back.load(Ordering::Relaxed)).await;
            outcome = outcome.and(
                file.session.mutate(&mut Context::default(), Mutation::DropLocks { inode, handle: id }).await,
            );
        }

        if self.table.lock().handles.remove(&id).is_some() {
            let is_written = || {
                self.table.lock().handles.values().any(|other| other.writable && other.file.inode == inode)
            };
            if handle.writable && self.local.get().is_some() && !is_written() {
                self.spill(inode);
            }
            self.release_file(file);
        }

        self.journal.forget(Fact::Open { handle: id, inode, writable: handle.writable });
        if handle.failure.get().is_some() {
            self.journal.forget(Fact::Failed(id));
        }
        if handle.is_direct.load(Ordering::Relaxed) {
            self.journal.forget(Fact::Direct(id));
        }
        outcome
    }

    /// Marks every handle that could have written to the file. Returns false if the journal did not take that.
    pub(super) fn fail_writers(&self, file: &Arc<OpenFile>, error: &Error) -> bool {
        let mut table = self.table.lock();
        table.kernel_versions.pop(&file.inode);
        let writers =
            table.handles.iter().filter(|(_, handle)| handle.writable && Arc::ptr_eq(&handle.file, file));

        let mut is_recorded = true;
        for (id, handle) in writers {
            if handle.failure.set(error.clone()).is_ok() {
                is_recorded &= self.journal.record(Fact::Failed(*id)).is_ok();
            }
        }
        is_recorded
    }
}
