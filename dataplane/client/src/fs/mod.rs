//! A volume as a file system, in terms of inodes and handles. The FUSE adapter, the Dataset importer and the tests all
//! drive this. `docs/concepts/semantics.md` says what it promises.
//!
//! There is one type, [`FileSystem`]. Its data is in `state`, and each of the other modules adds one job to it:
//!
//! | Modules | Job |
//! |---|---|
//! | `names`, `edits`, `set_id`, `xattrs`, `folders`, `locks` | operations that the volume's owner carries out |
//! | `handles`, `attributes` | opening and releasing files, and what the mount knows of them |
//! | `read`, `read_ahead`, `extents` | reads, and fetching ahead of them |
//! | `write`, `commit`, `joint`, `bundles` | buffered writes, and their commits |
//! | `native` | reads and writes that do not come through the kernel |
//! | `relaxed` | writes and syncs that go through a relaxed volume's change log |
//! | `local` | writes and reads that go to the node's local tier |
//! | `kernel_times` | how long the kernel may keep names and attributes |
//! | `pages` | keeping the kernel's page cache and mappings coherent with other mounts |
//! | `journal`, `resume` | what a successor must know after a crash, and how it takes over |
//! | `timers`, `terms`, `throttle` | heartbeats, periodic work on open files, settings that change, and the mount's share of its limits |
//! | `compaction`, `archiving`, `check`, `locate`, `snapshots` | work on whole files, mostly for storage nodes and commands |
//!
//! A mount outlives its sessions, but a handle does not. When a session ends, its locks are gone and its uncommitted
//! writes cannot commit, so its handles fail rather than carry on as if nothing had happened.

mod archiving;
mod attributes;
mod bundles;
mod check;
mod commit;
mod compaction;
mod edits;
mod extents;
mod folders;
mod handles;
mod joint;
mod journal;
mod kernel_times;
mod local;
mod locate;
mod locks;
mod names;
mod native;
mod pages;
mod read;
mod read_ahead;
mod relaxed;
mod resume;
mod set_id;
mod snapshots;
mod state;
mod terms;
mod throttle;
mod timers;
mod write;
mod xattrs;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use millrace_core::ids::VolumeId;
use millrace_protocol::{
    error::Error as MetadataError,
    metadata::{BROWSER_PREFIX, Mutation, Query, Reply},
    teams::{Audience, Terms},
};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

pub use self::{
    check::{Checked, Finding},
    edits::HandleOffset,
    folders::Space,
    handles::Opened,
    locate::{TargetBytes, Whereabouts},
    native::NativeAccess,
    pages::Kernel,
    state::BaselineFolder,
    throttle::Throttle,
    write::Placement,
    xattrs::{BACKLOG_XATTR, VERSION_XATTR},
};
use self::{
    journal::Journal,
    pages::PageCache,
    state::{Lanes, OpenFile, Table},
};
pub use crate::{
    error::Conflict,
    local_tier::LocalTier,
    session::{Context, InKernel, KernelNames, StaleName},
};
use crate::{
    error::{Error, Result},
    local_tier::Tier,
    pool::PoolClient,
    session::{Predecessor, Session},
};

/// How to mount a volume.
pub struct Options {
    /// Names the session. A client with the same name replaces this one or, with a journal, succeeds it.
    pub client: String,
    /// A folder in which to record open and unsynced files, for a successor after a crash.
    pub journal: Option<PathBuf>,
}

/// One mount of a volume.
pub struct FileSystem {
    pool: Arc<PoolClient>,
    client: String,
    session: RwLock<Arc<Session>>,
    /// Whether it has been unmounted. It is locked while an ended session is being replaced.
    closed: tokio::sync::Mutex<bool>,
    journal: Arc<Journal>,
    /// Where the journal is. Each session keeps its change log there too.
    journal_folder: Option<PathBuf>,
    table: Mutex<Table>,
    lanes: Lanes,
    audience: Mutex<Audience>,
    terms: watch::Sender<Terms>,
    throttle: Throttle,
    local: OnceLock<Arc<Tier>>,
    /// The most that the volume may have in that tier.
    local_limit_bytes: AtomicU64,
    page_cache: OnceLock<PageCache>,
    /// How often the owner has answered `Follow`.
    follow_answers: AtomicU64,
    /// Read-locked from the making of a nameless file until it is open.
    creating: tokio::sync::RwLock<()>,
}

impl FileSystem {
    /// Opens a session, takes over what the journal has, and starts the background tasks.
    pub async fn mount(pool: Arc<PoolClient>, volume: VolumeId, options: Options) -> Result<Arc<Self>> {
        let predecessor = if options.journal.is_some() { Predecessor::Resume } else { Predecessor::Replace };
        let session = Session::open(pool.clone(), volume, &options.client, predecessor).await?;
        let session = Arc::new(session);
        if let Some(folder) = &options.journal {
            session.use_journal(folder).await?;
        }
        let fs = Arc::new(Self {
            pool,
            client: options.client,
            audience: Mutex::default(),
            terms: watch::Sender::new(terms::at_first(&session.volume)),
            throttle: Throttle::new(),
            local_limit_bytes: 0.into(),
            session: session.into(),
            journal_folder: options.journal.clone(),
            closed: false.into(),
            journal: Arc::new(Journal::open(options.journal)?),
            table: Table::new().into(),
            lanes: Lanes::new(),
            local: OnceLock::new(),
            page_cache: OnceLock::new(),
            follow_answers: 0.into(),
            creating: Default::default(),
        });
        fs.restore_handles()?;

        fs.renew_share().await?;
        fs.start_throttle();
        tokio::spawn(timers::send_heartbeats(Arc::downgrade(&fs)));
        tokio::spawn(timers::tend_files(Arc::downgrade(&fs)));
        tokio::spawn(compaction::run(Arc::downgrade(&fs)));
        Ok(fs)
    }

    /// Flushes everything and ends the session.
    pub async fn unmount(self: &Arc<Self>) -> Result<()> {
        let flushed = self.flush_all().await.and(self.check_nothing_is_lost());
        // Forgetting a use loses nothing.
        let _ = self.report_use().await;
        *self.closed.lock().await = true;
        let session = self.session.read().clone();
        match session.close().await {
            Err(Error::Metadata(MetadataError::SessionEnded | MetadataError::NoSuchVolume)) => flushed,
            closed => flushed.and(closed),
        }
    }

    /// The current session. One that has expired is replaced, and its handles fail from then on.
    pub(crate) async fn session(&self) -> Result<Arc<Session>> {
        let session = self.session.read().clone();
        if !session.has_ended() {
            return Ok(session);
        }
        let closed = self.pool.in_time(self.closed.lock()).await?;
        if !*closed && Arc::ptr_eq(&session, &self.session.read()) {
            tracing::warn!(
                volume = session.volume.spec.name,
                "the session ended; files that were open will fail"
            );
            let fresh =
                Session::open(self.pool.clone(), session.volume.id, &self.client, Predecessor::Replace)
                    .await?;
            self.journal.begin(fresh.tenure.session, fresh.incarnation())?;
            if session.has_lost_changes() {
                fresh.note_lost_changes();
            } else if session.is_outdated() || session.incarnation() != fresh.incarnation() {
                fresh.outdate();
            }
            for file in self.open_files() {
                self.forget_pages(&mut file.pages.lock(), file.inode);
            }
            let fresh = Arc::new(fresh);
            if let Some(folder) = &self.journal_folder {
                fresh.use_journal(folder).await?;
            }
            if let Some(cache) = self.page_cache.get() {
                fresh.use_kernel(cache.kernel.clone());
            }
            let mut table = self.table.lock();
            table.handles.clear();
            table.files.clear();
            table.kernel_versions.clear();
            table.committed.clear();
            *self.session.write() = fresh;
        }
        Ok(self.session.read().clone())
    }

    /// Answers a query, in a new session if this one turns out to have ended.
    async fn query<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        match self.session().await?.query(context, query.clone()).await {
            Err(Error::Metadata(MetadataError::SessionEnded)) => {
                self.session().await?.query(context, query).await
            }
            outcome => outcome,
        }
    }

    /// Applies a mutation. It is never repeated in a new session, which could not know whether it had applied.
    pub(crate) async fn mutate<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<T> {
        self.session().await?.mutate(context, mutation).await
    }

    /// Mounts a snapshot of this volume, in a session that does not keep the snapshot from being deleted.
    pub async fn browse(&self, snapshot: VolumeId) -> Result<Arc<Self>> {
        let options = Options { client: format!("{BROWSER_PREFIX}{}", self.client), journal: None };
        Self::mount(self.pool.clone(), snapshot, options).await
    }

    pub fn volume(&self) -> VolumeId {
        self.session.read().volume.id
    }

    pub fn pool(&self) -> &PoolClient {
        &self.pool
    }

    fn open_files(&self) -> Vec<Arc<OpenFile>> {
        self.table.lock().files.values().cloned().collect()
    }
}
