//! A volume as a file system, in terms of inodes and handles. The FUSE adapter, the dataset importer and
//! the tests all drive this. `docs/concepts/semantics.md` says what it promises.

mod archiving;
mod check;
mod compaction;
mod handles;
mod journal;
mod local;
mod locate;
mod locks;
mod names;
mod pages;
mod read;
mod rewrite;
mod throttle;
mod write;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Arc, OnceLock, Weak, atomic::AtomicU64},
    time::Duration,
};

use lru::LruCache;
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Call, Mutation, Query, Reply},
    volume::{Rates, Usage},
};
use parking_lot::{Mutex, RwLock};

pub(crate) use self::read::zeros;
pub use self::{
    check::{Checked, Finding},
    handles::Opened,
    local::LocalTier,
    locate::Whereabouts,
    names::{BACKLOG_XATTR, VERSION_XATTR},
    pages::{BaselineFolder, Conflict, Kernel},
    throttle::Throttle,
    write::Placement,
};
use self::{
    handles::{Handle, OpenFile},
    journal::Journal,
    pages::PageCache,
};
pub use crate::session::Context;
use crate::{
    error::{Error, Result},
    pool::PoolClient,
    session::Session,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(200);
const REMEMBERED_INODES: NonZeroUsize = NonZeroUsize::new(16_384).expect("not zero");
const REMEMBERED_COMMITS: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");

pub struct Options {
    /// Names the session. A client with the same name replaces this one or, with a journal, succeeds it.
    pub client: String,
    /// A folder in which to record open and unsynced files, for a successor after a crash.
    pub journal: Option<PathBuf>,
}

pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub inodes: u64,
}

/// No other lock is taken, and nothing is awaited, while this is held.
struct Table {
    handles: HashMap<u64, Arc<Handle>>,
    files: BTreeMap<InodeId, Arc<OpenFile>>,
    last_handle: u32,
    /// The results of this client's latest commits, which an answer already under way may not show.
    committed: LruCache<InodeId, Attr>,
    /// The data version of each file that the kernel may have cached pages of.
    kernel_versions: LruCache<InodeId, u64>,
    /// Windows of files that were written in small pieces, for compaction to look at.
    fragmented: BTreeSet<(InodeId, u64)>,
    /// If the volume is archived: the files opened since the owner was last told.
    opened: BTreeSet<InodeId>,
    /// Nameless files that the owner may have been told this client does not have open.
    releasing: BTreeSet<InodeId>,
    /// As last seen, for `stat` of one that is removed while it is open.
    directories: LruCache<InodeId, Attr>,
}

pub struct FileSystem {
    pool: Arc<PoolClient>,
    client: String,
    session: RwLock<Arc<Session>>,
    /// Held while replacing an ended session; true once closed for good.
    closed: tokio::sync::Mutex<bool>,
    journal: Arc<Journal>,
    table: Mutex<Table>,
    throttle: Option<Throttle>,
    local: OnceLock<LocalTier>,
    page_cache: OnceLock<PageCache>,
    /// How often the owner has answered `Follow`.
    follow_answers: AtomicU64,
    /// Read-locked from the making of a nameless file until it is open.
    creating: tokio::sync::RwLock<()>,
}

impl FileSystem {
    pub async fn mount(pool: Arc<PoolClient>, volume: VolumeId, options: Options) -> Result<Arc<Self>> {
        let session = Session::open(pool.clone(), volume, &options.client, options.journal.is_some()).await?;
        let table = Table {
            handles: HashMap::new(),
            files: BTreeMap::new(),
            last_handle: 0,
            committed: LruCache::new(REMEMBERED_COMMITS),
            kernel_versions: LruCache::new(REMEMBERED_INODES),
            fragmented: BTreeSet::new(),
            opened: BTreeSet::new(),
            releasing: BTreeSet::new(),
            directories: LruCache::new(REMEMBERED_INODES),
        };
        let fs = Arc::new(Self {
            pool,
            client: options.client,
            throttle: (session.volume.spec.limits != Rates::default()).then(Throttle::new),
            session: Arc::new(session).into(),
            closed: false.into(),
            journal: Arc::new(Journal::new(options.journal)),
            table: table.into(),
            local: OnceLock::new(),
            page_cache: OnceLock::new(),
            follow_answers: 0.into(),
            creating: Default::default(),
        });
        fs.restore_handles()?;
        if fs.throttle.is_some() {
            fs.renew_share().await?;
            tokio::spawn(throttle::run(Arc::downgrade(&fs)));
        }
        tokio::spawn(beat(Arc::downgrade(&fs)));
        tokio::spawn(tick(Arc::downgrade(&fs)));
        tokio::spawn(compaction::run(Arc::downgrade(&fs)));
        Ok(fs)
    }

    /// Flushes everything and ends the session.
    pub async fn unmount(self: &Arc<Self>) -> Result<()> {
        let flushed = self.flush_all().await;
        // Forgetting a use loses nothing.
        let _ = self.report_use().await;
        *self.closed.lock().await = true;
        let session = self.session.read().clone();
        match session.call(&mut Context::default(), Call::Close(session.tenure)).await {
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
            let fresh = Session::open(self.pool.clone(), session.volume.id, &self.client, false).await?;
            self.journal.begin(fresh.tenure.session, fresh.incarnation())?;
            if session.is_outdated() || session.incarnation() != fresh.incarnation() {
                fresh.outdate();
            }
            for file in self.open_files() {
                self.forget_pages(&mut file.pages.lock(), file.inode);
            }
            let mut table = self.table.lock();
            table.handles.clear();
            table.files.clear();
            table.kernel_versions.clear();
            table.committed.clear();
            *self.session.write() = Arc::new(fresh);
        }
        Ok(self.session.read().clone())
    }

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

    pub(crate) async fn mutate<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<T> {
        self.session().await?.mutate(context, mutation).await
    }

    pub async fn space(&self) -> Result<Space> {
        let usage: Usage = self.query(&mut Context::default(), Query::Usage).await?;
        let protection = self.session.read().volume.spec.layout.protection;
        let (total_bytes, free_bytes) = self.pool.view().space(protection, usage);
        Ok(Space { total_bytes, free_bytes, inodes: usage.inodes })
    }

    fn open_files(&self) -> Vec<Arc<OpenFile>> {
        self.table.lock().files.values().cloned().collect()
    }
}

/// Keeps the session alive, and tells the owner which nameless files this client does not have open.
async fn beat(fs: Weak<FileSystem>) {
    let mut released = Vec::new();
    loop {
        if released.is_empty() {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
        let Some(fs) = fs.upgrade() else { return };
        let round = async {
            let session = fs.session().await?;
            let call = Call::Heartbeat { tenure: session.tenure, released: std::mem::take(&mut released) };
            let orphans: Vec<InodeId> = session.call(&mut Context::default(), call).await?;
            fs.report_use().await?;
            session.settle_doubts().await.map(|()| orphans)
        };
        match round.await {
            Ok(orphans) if orphans.is_empty() => fs.table.lock().releasing.clear(),
            Ok(orphans) => {
                if let Ok(_none_is_being_made) = tokio::time::timeout(TICK, fs.creating.write()).await {
                    let mut table = fs.table.lock();
                    released = orphans.into_iter().filter(|inode| !table.files.contains_key(inode)).collect();
                    table.releasing = released.iter().copied().collect();
                }
            }
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => return,
            Err(_) if *fs.closed.lock().await => return,
            Err(error) => tracing::warn!(%error, "a heartbeat failed"),
        }
    }
}

async fn tick(fs: Weak<FileSystem>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(fs) = fs.upgrade() else { return };
        for file in fs.open_files() {
            fs.seal_if_overdue(&file);
            fs.purge_if_wanted(&file);
            file.reads.lock().drop_unused();
        }
    }
}
