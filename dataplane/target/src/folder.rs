//! A labelled folder, normally the root of a file system on one drive: the backend outside the simulation.
//!
//! `shards/NN/BLOB` has the drive's shards of one blob, unless they are in the shard log, which is beneath `shards`
//! too. The label is written last when a folder is formatted, and removed last when it is erased, so either can be
//! interrupted and run again.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs,
    fs::{File, OpenOptions},
    io,
    num::NonZeroUsize,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use lru::LruCache;
use millrace_core::{
    buffer::PAGE_BYTES,
    ids::{BlobId, DriveId, PoolId},
};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use uuid::Uuid;

use crate::{
    backend::{Backend, BlobFile, FOLDERS, Usage},
    direct_io::{DirectIo, blocking},
    file_filter::FileFilter,
    flush::Flusher,
    label,
    label::Label,
    shard_file::ShardFile,
};

pub(crate) const SHARDS: &str = "shards";

/// Why a folder or a device does not open as one of a pool's drives.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("it is missing")]
    Missing,
    #[error("it is empty")]
    Blank,
    #[error("it holds other files, and no label")]
    Unlabelled,
    #[error("it belongs to another pool, {0}")]
    OtherPool(Uuid),
    /// A device that is not mounted shows only the start of its pool's UUID.
    #[error("it belongs to another pool, {uuid_start}-…")]
    OtherPoolsDevice { uuid_start: String },
    /// The drive has a later incarnation than the metadata, which is therefore an old copy.
    #[error("it has served metadata that was restored later than this")]
    RestoredLater,
    #[error("another Millrace process is using it")]
    Locked,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl OpenError {
    /// The UUID of the pool that the drive belongs to, or its start, if that is why the drive does not open.
    pub fn other_pool(&self) -> Option<String> {
        match self {
            Self::OtherPool(uuid) => Some(uuid.to_string()),
            Self::OtherPoolsDevice { uuid_start } => Some(uuid_start.clone()),
            _ => None,
        }
    }
}

/// What tells a folder from another at the same path.
#[derive(Clone, Copy, PartialEq)]
struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    fn of(folder: &fs::Metadata) -> Self {
        Self { device: folder.dev(), inode: folder.ino() }
    }

    /// `NotFound` unless the path leads to this folder.
    fn check(self, path: &Path) -> io::Result<()> {
        if Self::of(&fs::metadata(path)?) == self { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    }
}

/// An open drive's folder.
pub struct Folder {
    pub(crate) root: PathBuf,
    pub(crate) label: Label,
    pub(crate) io: Arc<DirectIo>,
    open_flags: i32,
    /// The [`FOLDERS`], in order.
    parents: Vec<Arc<Flusher>>,
    /// What each of the [`FOLDERS`] may have in it.
    filters: Vec<Arc<FileFilter>>,
    files: Mutex<LruCache<BlobId, Arc<ShardFile>>>,
    /// The root, locked to keep a second daemon off the drive.
    lock: File,
    identity: Identity,
}

impl Folder {
    /// Deletes the shards, and then the label. The caller must have checked the label with [`Self::identify`].
    pub fn erase(root: &Path) -> io::Result<()> {
        if root.join(SHARDS).try_exists()? {
            fs::remove_dir_all(root.join(SHARDS))?;
        }
        rustix::fs::syncfs(File::open(root)?)?;
        fs::remove_file(root.join(label::FILE))?;
        File::open(root)?.sync_all()
    }

    /// Whether the folder has nothing in it but, at most, an interrupted format.
    pub fn is_blank(root: &Path) -> io::Result<bool> {
        let interrupted = root.join(label::DRAFT_FILE).exists();
        for entry in fs::read_dir(root)? {
            let name = entry?.file_name();
            let is_leftover = interrupted && (name == label::DRAFT_FILE || name == SHARDS);
            if name != "lost+found" && !is_leftover {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Labels a blank folder, and refuses any other.
    pub fn format(root: &Path, pool: PoolId) -> io::Result<()> {
        if !Self::is_blank(root)? {
            return Err(io::Error::other("it holds other files"));
        }
        Label::generate(pool).write(root, || {
            for number in 0..FOLDERS {
                fs::create_dir_all(parent(root, number))?;
            }
            File::open(root.join(SHARDS))?.sync_all()
        })
    }

    /// The pool that a labelled folder last served, and which of its drives it is.
    pub fn identify(root: &Path) -> io::Result<Option<(PoolId, DriveId)>> {
        Ok(Label::read(root)?.map(|label| (label.pool, label.drive)))
    }

    /// Opens and locks a folder of this pool. If the pool has been restored since, the label gets the new incarnation.
    pub(crate) fn open(root: &Path, pool: PoolId, io: impl FnOnce() -> DirectIo) -> Result<Self, OpenError> {
        let mut label = Label::read(root)?.ok_or_else(|| Self::why_unlabelled(root))?;
        if label.pool.uuid != pool.uuid {
            return Err(OpenError::OtherPool(label.pool.uuid));
        }
        if label.pool.incarnation > pool.incarnation {
            return Err(OpenError::RestoredLater);
        }

        let lock = File::open(root)?;
        lock.try_lock().map_err(|_| OpenError::Locked)?;
        if label.pool != pool {
            label.pool = pool;
            label.write(root, || Ok(()))?;
        }

        let direct =
            File::options().read(true).custom_flags(libc::O_DIRECT).open(root.join(label::FILE)).is_ok();
        if !direct {
            tracing::warn!(drive = %root.display(), "the file system has no O_DIRECT; using the page cache");
        }

        let parents =
            (0..FOLDERS).map(|number| File::open(parent(root, number)).map(Flusher::new).map(Arc::new));
        Ok(Self {
            root: root.into(),
            label,
            io: Arc::new(io()),
            open_flags: if direct { libc::O_DIRECT } else { 0 },
            parents: parents.collect::<io::Result<_>>()?,
            filters: (0..FOLDERS).map(|_| Arc::default()).collect(),
            files: Mutex::new(LruCache::new(open_files_limit())),
            identity: Identity::of(&lock.metadata()?),
            lock,
        })
    }

    fn why_unlabelled(root: &Path) -> OpenError {
        match Self::is_blank(root) {
            Ok(true) => OpenError::Blank,
            Ok(false) => OpenError::Unlabelled,
            Err(error) if error.kind() == io::ErrorKind::NotFound => OpenError::Missing,
            Err(error) => OpenError::Io(error),
        }
    }

    /// Fails if the drive's path now leads to another folder, even to a copy. The log's files stay open, so they would
    /// go on being written where no later start looks. It blocks.
    pub(crate) fn check_in_place(&self) -> io::Result<()> {
        self.identity.check(&self.root)
    }

    /// How the files that have shards are opened.
    pub(crate) fn file_options(&self) -> OpenOptions {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(self.open_flags);
        options
    }

    fn path(&self, blob: BlobId) -> PathBuf {
        parent(&self.root, parent_number(blob)).join(blob.to_string())
    }
}

/// How many blobs' files a drive keeps open. Opening one takes a thread, which costs a small read more than the read
/// does. The share of the process's descriptors leaves room for dozens of drives and for the connections.
fn open_files_limit() -> NonZeroUsize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    NonZeroUsize::new((descriptors / 128).clamp(64, 4096) as usize).expect("not zero")
}

/// Which of the [`FOLDERS`] has a blob's file.
fn parent_number(blob: BlobId) -> u64 {
    blob.spread() % FOLDERS
}

fn blobs_in(parent: &Path) -> io::Result<Vec<BlobId>> {
    let mut blobs = Vec::new();
    for entry in fs::read_dir(parent)? {
        if let Some(blob) = entry?.file_name().to_str().and_then(BlobId::parse) {
            blobs.push(blob);
        }
    }
    Ok(blobs)
}

fn parent(root: &Path, number: u64) -> PathBuf {
    root.join(format!("{SHARDS}/{number:02}"))
}

#[async_trait]
impl Backend for Folder {
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>> {
        let cached = self.files.lock().get(&blob).cloned();
        if let Some(file) = cached {
            if !file.is_removed()? {
                return Ok(file);
            }
            self.files.lock().pop(&blob);
        }

        let mut options = self.file_options();
        options.create(create);
        let path = self.path(blob);
        let identity = self.identity;
        let root = self.root.clone();
        let open = move || {
            // A shard that leaves the log must not land in a folder that has taken this one's place.
            if create {
                identity.check(&root)?;
            }
            options.open(path)
        };
        let file = blocking(open).await?;
        self.filters[parent_number(blob) as usize].insert(blob);
        let file = ShardFile::new(file, self.parents[parent_number(blob) as usize].clone(), self.io.clone());

        let mut files = self.files.lock();
        // Checked under the lock that `remove` takes, or a cached descriptor could pin a deleted file.
        if file.is_removed()? {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(files.get_or_insert(blob, || Arc::new(file)).clone())
    }

    fn may_have_file(&self, blob: BlobId) -> bool {
        self.filters[parent_number(blob) as usize].may_have(blob)
    }

    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()> {
        let parent_of = |blob: BlobId| self.parents[parent_number(blob) as usize].clone();
        let names: Vec<_> = blobs.iter().map(|blob| (self.path(*blob), parent_of(*blob))).collect();
        blocking(move || {
            for (path, parent) in names {
                match fs::remove_file(path) {
                    Ok(()) => parent.note_change(),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
        .await?;

        let closing: Vec<_> = blobs.iter().filter_map(|blob| self.files.lock().pop(blob)).collect();
        // Closing the last descriptor of a large deleted file takes a while.
        tokio::task::spawn_blocking(|| drop(closing));

        // Unflushed, a deletion could be undone by a power cut after its record has gone.
        for (number, parent) in (0..).zip(&self.parents) {
            if blobs.iter().any(|blob| parent_number(*blob) == number) {
                parent.flush_changes(&self.io).await?;
            }
        }
        Ok(())
    }

    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>> {
        let path = parent(&self.root, folder);
        let filter = self.filters[folder as usize].clone();
        blocking(move || filter.refresh(|| blobs_in(&path))).await
    }

    async fn probe(&self) -> io::Result<()> {
        let root = self.root.clone();
        let flags = self.open_flags;
        let identity = self.identity;
        let open = move || {
            identity.check(&root)?;
            fs::metadata(root.join(SHARDS))?;
            File::options().read(true).custom_flags(flags).open(root.join(label::FILE))
        };
        let gone = || io::Error::other("its contents are gone");
        let file = match blocking(open).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(gone()),
            other => other?,
        };

        let label = Label::decode(&self.io.read(&Arc::new(file), 0, PAGE_BYTES).await?)?;
        if label.with_log() == self.label.with_log() { Ok(()) } else { Err(gone()) }
    }

    fn usage(&self) -> io::Result<Usage> {
        let stats = rustix::fs::fstatvfs(&self.lock)?;
        Ok(Usage {
            disk: self.identity.device,
            capacity_bytes: stats.f_blocks * stats.f_frsize,
            free_bytes: stats.f_bavail * stats.f_frsize,
        })
    }
}
