//! A labelled folder, normally the root of a file system on one drive. `shards/NN/BLOB` holds the drive's
//! shards of one blob.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs,
    fs::File,
    io,
    num::NonZeroUsize,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use lru::LruCache;
use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    ids::{BlobId, DriveId, PoolId},
};
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use crate::{
    backend::{Backend, BlobFile, FOLDERS, Usage},
    direct_io::{DirectIo, blocking},
    flush::Flushed,
    label,
    label::Label,
};

const SHARDS: &str = "shards";
const OPEN_FILES: NonZeroUsize = NonZeroUsize::new(64).expect("not zero");

/// Why a drive does not open for metadata from before a restore.
#[derive(Debug, thiserror::Error)]
#[error("it has served metadata that was restored later than this")]
pub struct RestoredLater;

struct ShardFile {
    io: Arc<DirectIo>,
    flushed: Flushed,
    parent: Arc<Flushed>,
    /// Set once the file's name is known to be durable.
    named: OnceLock<()>,
}

pub struct Folder {
    root: PathBuf,
    pub(crate) label: Label,
    io: Arc<DirectIo>,
    open_flags: i32,
    parents: Vec<Arc<Flushed>>,
    files: Mutex<LruCache<BlobId, Arc<ShardFile>>>,
    /// Keeps a second daemon off the drive.
    lock: File,
}

impl Folder {
    /// Deletes the shards, and then the label, so that an interrupted erasure is taken up again.
    pub fn erase(root: &Path) -> io::Result<()> {
        if root.join(SHARDS).try_exists()? {
            fs::remove_dir_all(root.join(SHARDS))?;
        }
        rustix::fs::syncfs(File::open(root)?)?;
        fs::remove_file(root.join(label::FILE))?;
        File::open(root)?.sync_all()
    }

    /// Whether the folder holds nothing but, at most, an interrupted format.
    pub fn is_blank(root: &Path) -> io::Result<bool> {
        let interrupted = root.join(label::DRAFT_FILE).exists();
        for entry in fs::read_dir(root)? {
            let name = entry?.file_name();
            if name != "lost+found" && !(interrupted && (name == label::DRAFT_FILE || name == SHARDS)) {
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
            (0..FOLDERS).try_for_each(|number| fs::create_dir_all(parent(root, number)))?;
            File::open(root.join(SHARDS))?.sync_all()
        })
    }

    /// The pool that a labelled folder last served, and which of its drives it is.
    pub fn identify(root: &Path) -> io::Result<Option<(PoolId, DriveId)>> {
        Ok(Label::read(root)?.map(|label| (label.pool, label.drive)))
    }

    pub(crate) fn open(root: &Path, pool: PoolId, io: impl FnOnce() -> DirectIo) -> io::Result<Self> {
        let Some(mut label) = Label::read(root)? else {
            return Err(io::Error::other(match Self::is_blank(root) {
                Ok(true) => "it is empty".into(),
                Ok(false) => "it holds other files, and no label".into(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => "it is missing".into(),
                Err(error) => error.to_string(),
            }));
        };
        if label.pool.uuid != pool.uuid {
            return Err(io::Error::other(format!("it belongs to another pool, {}", label.pool.uuid)));
        }
        if label.pool.incarnation > pool.incarnation {
            return Err(io::Error::other(RestoredLater));
        }
        let lock = File::open(root)?;
        lock.try_lock().map_err(|_| io::Error::other("another Millrace process is using it"))?;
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
            (0..FOLDERS).map(|number| File::open(parent(root, number)).map(Flushed::new).map(Arc::new));
        Ok(Self {
            root: root.into(),
            label,
            io: Arc::new(io()),
            open_flags: if direct { libc::O_DIRECT } else { 0 },
            parents: parents.collect::<io::Result<_>>()?,
            files: Mutex::new(LruCache::new(OPEN_FILES)),
            lock,
        })
    }

    fn path(&self, blob: BlobId) -> PathBuf {
        parent(&self.root, blob.spread() % FOLDERS).join(blob.to_string())
    }
}

fn parent(root: &Path, number: u64) -> PathBuf {
    root.join(format!("{SHARDS}/{number:02}"))
}

#[async_trait]
impl Backend for Folder {
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>> {
        let cached = self.files.lock().get(&blob).cloned();
        match cached {
            Some(file) if !file.is_removed()? => return Ok(file),
            Some(_) => drop(self.files.lock().pop(&blob)),
            None => {}
        }
        let mut options = File::options();
        options.read(true).write(true).create(create).mode(0o600).custom_flags(self.open_flags);
        let path = self.path(blob);
        let file = ShardFile {
            io: self.io.clone(),
            flushed: Flushed::new(blocking(move || options.open(path)).await?),
            parent: self.parents[(blob.spread() % FOLDERS) as usize].clone(),
            named: OnceLock::new(),
        };
        let mut files = self.files.lock();
        // Checked under the lock that `remove` takes, or a cached descriptor could pin a deleted file.
        if file.is_removed()? {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(files.get_or_insert(blob, || Arc::new(file)).clone())
    }

    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()> {
        let paths: Vec<PathBuf> = blobs.iter().map(|blob| self.path(*blob)).collect();
        blocking(move || {
            paths.iter().try_for_each(|path| match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                other => other,
            })
        })
        .await?;
        let closing: Vec<_> = blobs.iter().filter_map(|blob| self.files.lock().pop(blob)).collect();
        // Closing the last descriptor of a large deleted file takes a while.
        tokio::task::spawn_blocking(|| drop(closing));
        // Unflushed, a deletion could be undone by a power cut after its record has gone.
        for (number, parent) in (0..).zip(&self.parents) {
            if blobs.iter().any(|blob| blob.spread() % FOLDERS == number) {
                parent.flush(&self.io).await?;
            }
        }
        Ok(())
    }

    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>> {
        let path = parent(&self.root, folder);
        let blob = |entry: io::Result<fs::DirEntry>| {
            entry.map(|entry| BlobId::parse(entry.file_name().to_str()?)).transpose()
        };
        blocking(move || fs::read_dir(path)?.filter_map(blob).collect()).await
    }

    async fn probe(&self) -> io::Result<()> {
        let root = self.root.clone();
        let flags = self.open_flags;
        let open = move || {
            fs::metadata(root.join(SHARDS))?;
            File::options().read(true).custom_flags(flags).open(root.join(label::FILE))
        };
        let gone = || io::Error::other("its contents are gone");
        let file = blocking(open)
            .await
            .map_err(|error| if error.kind() == io::ErrorKind::NotFound { gone() } else { error })?;
        let label = Label::decode(&self.io.read(&Arc::new(file), 0, PAGE_BYTES).await?)?;
        if label == self.label { Ok(()) } else { Err(gone()) }
    }

    fn usage(&self) -> io::Result<Usage> {
        let stats = rustix::fs::fstatvfs(&self.lock)?;
        Ok(Usage {
            disk: self.lock.metadata()?.dev(),
            capacity_bytes: stats.f_blocks * stats.f_frsize,
            free_bytes: stats.f_bavail * stats.f_frsize,
        })
    }
}

impl ShardFile {
    fn is_removed(&self) -> io::Result<bool> {
        Ok(self.flushed.file.metadata()?.nlink() == 0)
    }
}

#[async_trait]
impl BlobFile for ShardFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.flushed.file.metadata()?.len())
    }

    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        self.io.read(&self.flushed.file, offset, len).await
    }

    async fn read_both(&self, offset: u64, lengths: [usize; 2]) -> io::Result<[Buffer; 2]> {
        self.io.read_both(&self.flushed.file, offset, lengths).await
    }

    async fn write(&self, offset: u64, buffers: [Buffer; 2]) -> io::Result<()> {
        self.io.write(&self.flushed.file, offset, buffers).await
    }

    async fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        let file = self.flushed.file.clone();
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        blocking(move || Ok(rustix::fs::fallocate(&file, flags, offset, len)?)).await
    }

    async fn flush(&self) -> io::Result<()> {
        let name = async {
            if self.named.get().is_none() {
                self.parent.flush(&self.io).await?;
                let _ = self.named.set(());
            }
            Ok(())
        };
        let (data, name) = tokio::join!(self.flushed.flush(&self.io), name);
        data.and(name)?;
        if self.is_removed()? {
            Err(io::Error::new(io::ErrorKind::NotFound, "the shard's file was removed"))
        } else {
            Ok(())
        }
    }
}
