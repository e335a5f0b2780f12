//! Open files, and the handles on them.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, Striping},
    metadata::{Mutation, Page, Query},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Context, FileSystem, journal::Fact, local::Spooling, pages::Pages, read::Reads, write::Writes};
use crate::{
    error::{Error, Result},
    session::Session,
};

/// What all of this client's handles on one file share.
pub struct OpenFile {
    pub inode: InodeId,
    pub session: Arc<Session>,
    /// Handles, and opens under way. Changed only under the table's lock.
    users: AtomicUsize,
    pub striping: Mutex<Striping>,
    pub reads: Mutex<Reads>,
    pub writes: Mutex<Writes>,
    /// How many things keep the journal saying that the file is unsynced.
    pub unsynced: Arc<Mutex<u32>>,
    pub may_be_locked: AtomicBool,
    /// Whether the owner has said that the next unlock needs the kernel's pages written back.
    pub expects_write_back: AtomicBool,
    /// Taken after `writes`, and before the table.
    pub(super) pages: Mutex<Pages>,
    pub purging: tokio::sync::Mutex<()>,
    pub dropping: tokio::sync::Mutex<()>,
    /// Read-locked by each `close` in progress.
    pub closing: tokio::sync::RwLock<()>,
    /// The size that the kernel takes the file to have.
    pub kernel_size: AtomicU64,
    /// The version of a commit that other mounts' kernels may not have heard of, or zero.
    pub unheard_version: AtomicU64,
    pub spooling: Arc<tokio::sync::Mutex<Spooling>>,
    /// In a drainer: the token of the hold under which it writes.
    pub draining: Mutex<Option<u64>>,
}

pub struct Handle {
    pub file: Arc<OpenFile>,
    pub writable: bool,
    /// Set when writes to the file have been lost. Every later write, sync and close reports it.
    pub failure: OnceLock<Error>,
    pub is_direct: AtomicBool,
    /// Until when the next truncation may be the kernel's own, to undo a write that failed.
    pub rollback_until: Mutex<Option<Instant>>,
    /// The file's data version at the open, until the first read.
    opened_version: Mutex<Option<u64>>,
    /// If the kernel does not check the file's attributes before a read: until when they are known.
    pub checked_until: Mutex<Option<Instant>>,
}

impl Handle {
    fn new(file: Arc<OpenFile>, writable: bool) -> Self {
        Self {
            file,
            writable,
            failure: OnceLock::new(),
            is_direct: false.into(),
            rollback_until: None.into(),
            opened_version: None.into(),
            checked_until: None.into(),
        }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// Keeps a file from being reclaimed while it is being opened, which may be given up at any wait.
struct Opening<'a> {
    fs: &'a FileSystem,
    answers: u64,
    file: Arc<OpenFile>,
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.fs.let_go(&self.file);
    }
}

pub struct Opened {
    pub handle: u64,
    pub attr: Attr,
    /// Whether pages that the kernel cached earlier still hold.
    pub unchanged: bool,
    /// Whether this client has no other handle on the file.
    pub is_alone: bool,
    /// How often the owner had answered `Follow` when the open began.
    pub(super) answers: u64,
}

impl FileSystem {
    /// Keeps the file from being reclaimed until `let_go`.
    fn hold(&self, inode: InodeId) -> Arc<OpenFile> {
        let mut table = self.table.lock();
        let file = table.files.entry(inode).or_insert_with(|| {
            Arc::new(OpenFile {
                inode,
                session: self.session.read().clone(),
                users: 0.into(),
                striping: Mutex::default(),
                reads: Mutex::default(),
                writes: Mutex::default(),
                unsynced: Arc::default(),
                may_be_locked: false.into(),
                expects_write_back: false.into(),
                pages: Mutex::default(),
                purging: Default::default(),
                dropping: Default::default(),
                closing: Default::default(),
                kernel_size: 0.into(),
                unheard_version: 0.into(),
                spooling: Arc::default(),
                draining: None.into(),
            })
        });
        file.users.fetch_add(1, Ordering::Relaxed);
        file.clone()
    }

    fn let_go(&self, file: &Arc<OpenFile>) {
        let mut pages = file.pages.lock();
        let mut table = self.table.lock();
        if file.users.fetch_sub(1, Ordering::Relaxed) == 1
            && table.files.get(&file.inode).is_some_and(|held| Arc::ptr_eq(held, file))
        {
            // Under the table's lock, since the next open makes a baseline of the same name.
            self.forget_pages(&mut pages, file.inode);
            table.files.remove(&file.inode);
        }
    }

    pub(super) fn file(&self, inode: InodeId) -> Option<Arc<OpenFile>> {
        self.table.lock().files.get(&inode).cloned()
    }

    pub(super) fn handle(&self, handle: u64) -> Result<Arc<Handle>> {
        let found = self.table.lock().handles.get(&handle).cloned();
        found
            .filter(|handle| !handle.file.session.has_ended())
            .ok_or(millrace_protocol::error::Error::SessionEnded.into())
    }

    fn begin_open(&self, inode: InodeId) -> Opening<'_> {
        Opening { fs: self, answers: self.follow_answers.load(Ordering::SeqCst), file: self.hold(inode) }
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
            table.opened.extend(file.session.volume.spec.tiers.archive_after_s.map(|_| attr.id));
            table.last_handle = table.last_handle.wrapping_add(1);
            // The lease keeps it apart from the handles of earlier processes.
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
        let _ = self.handle(handle).map(|handle| *handle.checked_until.lock() = Some(Instant::now()));
    }

    pub async fn open(&self, inode: InodeId, writable: bool) -> Result<Opened> {
        // Renews the session first if it has ended, so that the file is held under the new one.
        let renewed = match self.try_open(inode, writable).await {
            Err(Error::Metadata(millrace_protocol::error::Error::SessionEnded)) => self.session().await,
            outcome => return outcome,
        };
        renewed?;
        self.try_open(inode, writable).await
    }

    async fn try_open(&self, inode: InodeId, writable: bool) -> Result<Opened> {
        if writable && self.session.read().is_read_only() {
            return Err(Error::from_errno(libc::EROFS));
        }
        let opening = self.begin_open(inode);
        let attr = self.look(&opening.file, writable).await?;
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

    /// A writer does not wait for another node's hold, since it may be about to empty the file.
    async fn look(&self, file: &OpenFile, writable: bool) -> Result<Attr> {
        let inode = file.inode;
        let context = &mut Context::default();
        let map = Query::Map { inode, offset: 0 };
        let page: Page = match file.session.query_now(context, map.clone()).await {
            Err(Error::Metadata(millrace_protocol::error::Error::LocallyOwned { .. })) => {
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

    /// Opens a file in order to commit what its hold stands for.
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
        (permissions, uid, gid): (u32, u32, u32),
    ) -> Result<Opened> {
        let _creating = self.creating.read().await;
        let attr = self.mutate(context, Mutation::CreateNameless { parent, permissions, uid, gid }).await?;
        self.open_created(attr, true)
    }

    pub async fn release(self: &Arc<Self>, id: u64) -> Result<()> {
        let Some(handle) = self.table.lock().handles.get(&id).cloned() else { return Ok(()) };
        let file = &handle.file;
        let inode = handle.file.inode;
        let mut outcome = if handle.writable { self.sync(id).await } else { Ok(()) };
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
            self.let_go(file);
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

    /// Marks every handle that could have written to the file. False if that could not be recorded.
    pub(super) fn fail_writers(&self, file: &Arc<OpenFile>, error: &Error) -> bool {
        let mut table = self.table.lock();
        table.kernel_versions.pop(&file.inode);
        let writers =
            table.handles.iter().filter(|(_, handle)| handle.writable && Arc::ptr_eq(&handle.file, file));
        let unrecorded = writers.filter(|(id, handle)| {
            handle.failure.set(error.clone()).is_ok() && self.journal.record(Fact::Failed(**id)).is_err()
        });
        unrecorded.count() == 0
    }

    /// Takes over the handles of the process that held this session before.
    pub(super) fn restore_handles(&self) -> Result<()> {
        let session = self.session.read().clone();
        let facts = self.journal.begin(session.tenure.session, session.incarnation())?;
        if facts
            .iter()
            .any(|fact| matches!(fact, Fact::Incarnation(number) if *number != session.incarnation()))
        {
            session.outdate();
        }
        let lost = || Error::Unwritable("what was buffered when the client stopped".into());
        for fact in &facts {
            if let Fact::Open { handle, inode, writable } = *fact {
                let file = self.hold(inode);
                file.may_be_locked.store(true, Ordering::Relaxed);
                file.pages.lock().agreed = Some(0);
                let restored =
                    Handle { checked_until: Some(Instant::now()).into(), ..Handle::new(file, writable) };
                self.table.lock().handles.insert(handle, Arc::new(restored));
            }
        }
        for fact in facts {
            match fact {
                Fact::Failed(id) => drop(self.handle(id).map(|handle| handle.failure.set(lost()))),
                Fact::Unsynced(inode) => {
                    tracing::warn!(%inode, "unsynced writes were lost; the file's writers will be told");
                    if self.file(inode).is_none_or(|file| self.fail_writers(&file, &lost())) {
                        self.journal.forget(fact);
                    }
                }
                Fact::Direct(id) => self.note_direct(id),
                Fact::Cached { inode, data_version } => {
                    if let Some(file) = self.file(inode) {
                        file.pages.lock().catch_up(data_version);
                    }
                    self.journal.forget(fact);
                }
                Fact::Session(_) | Fact::Open { .. } | Fact::Incarnation(_) => {}
            }
        }
        Ok(())
    }

    /// As `observe`, for attributes that go to the kernel.
    pub(super) fn show(&self, attr: Attr) -> Attr {
        let attr = self.observe(attr);
        if let Some(file) = self.file(attr.id) {
            file.kernel_size.store(attr.size, Ordering::Relaxed);
            file.pages.lock().note_size(attr.size);
        }
        attr
    }

    /// Notes attributes from the owner, and returns them as this client's own writes have changed them.
    pub(super) fn observe(&self, mut attr: Attr) -> Attr {
        if attr.is_directory() {
            self.table.lock().directories.put(attr.id, attr);
            return attr;
        }
        let file = self.file(attr.id);
        // In this order: a commit is remembered before its writes stop being pending.
        let pending = file.as_ref().and_then(|file| file.writes.lock().pending);
        if let Some(newer) =
            self.table.lock().committed.peek(&attr.id).filter(|newer| newer.data_version > attr.data_version)
        {
            attr = Attr { mode: attr.mode, uid: attr.uid, gid: attr.gid, links: attr.links, ..*newer };
        }
        if let Some(file) = file {
            *file.striping.lock() = attr.striping;
            file.reads.lock().observe(&attr);
        }
        let spooled =
            self.spool_of(attr.id, attr.ownership, attr.data_version).and_then(|spool| spool.unsynced());
        for (size, written) in [spooled, pending].into_iter().flatten() {
            attr.stored_bytes += size.saturating_sub(attr.size);
            attr.size = attr.size.max(size);
            attr.touch(written);
        }
        attr
    }
}
