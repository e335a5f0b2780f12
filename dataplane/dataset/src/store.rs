//! The directories and files of a Dataset's volume. Each file is written once, from start to end.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use lru::LruCache;
use millrace_client::{
    error::Error,
    fs::{Context, FileSystem, Options, Placement},
    pool::PoolClient,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    dataset::DatasetUpdate,
    inode::{Attr, cookie},
    metadata::{Lock, LockMode, RenameMode},
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::manifest::Page;

pub(crate) const MANIFEST: &str = "manifest";
const TRANSFER_BYTES: usize = 1 << 20;
const OPEN_PACKS: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");

pub(crate) fn pack_name(pack: u64) -> String {
    format!("pack-{pack:016x}")
}

fn unless<T>(errno: i32, outcome: Result<T, Error>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.errno() == errno => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// Ends the session when the last directory or file of it is dropped.
/// The text is how its client's drafts are named.
struct Session(Arc<FileSystem>, String);

impl Drop for Session {
    fn drop(&mut self) {
        let fs = self.0.clone();
        in_background(async move { drop(fs.unmount().await) });
    }
}

fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}

#[derive(Clone)]
pub(crate) struct Directory {
    session: Arc<Session>,
    inode: InodeId,
}

impl Directory {
    /// The volume's root, in a session that ends any other named `client`.
    pub async fn root(pool: &Arc<PoolClient>, volume: VolumeId, client: String) -> Result<Self> {
        let drafts = format!("draft-{:016x}-", cookie(client.as_bytes()));
        let fs = FileSystem::mount(pool.clone(), volume, Options { client, journal: None }).await?;
        Ok(Self { session: Arc::new(Session(fs, drafts)), inode: InodeId::ROOT })
    }

    fn fs(&self) -> &Arc<FileSystem> {
        &self.session.0
    }

    /// For a process that is about to exit. What cannot be ended is left to expire.
    pub async fn close(&self) {
        let _ = self.fs().unmount().await;
    }

    pub async fn stat(&self, name: &str) -> Result<Option<Attr>> {
        unless(libc::ENOENT, self.fs().lookup(&mut Context::default(), self.inode, name.as_bytes()).await)
    }

    pub async fn child(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.stat(name).await?.map(|attr| Self { inode: attr.id, ..self.clone() }))
    }

    async fn make(&self, name: &str, mode: u32) -> Result<Attr, Error> {
        self.fs().create(&mut Context::default(), (self.inode, name.as_bytes()), (mode, 0, 0), 0, None).await
    }

    pub async fn make_child(&self, name: &str) -> Result<Self> {
        Ok(Self { inode: self.make(name, 0o040_755).await?.id, ..self.clone() })
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut after = 0;
        loop {
            let entries = self.fs().list(self.inode, after, 1024).await?.entries;
            let Some(last) = entries.last() else { return Ok(names) };
            after = cookie(&last.name);
            names.extend(entries.iter().map(|entry| String::from_utf8_lossy(&entry.name).into_owned()));
        }
    }

    pub async fn open(&self, name: &str) -> Result<Option<File>> {
        let Some(attr) = self.stat(name).await? else { return Ok(None) };
        let opened = self.fs().open(attr.id, false).await?;
        Ok(Some(File { session: self.session.clone(), handle: opened.handle, len: opened.attr.size }))
    }

    async fn create(&self, name: &str) -> Result<File> {
        let handle = self.fs().open_created(self.make(name, 0o100_444).await?, true)?.handle;
        Ok(File { session: self.session.clone(), handle, len: 0 })
    }

    pub async fn open_or_create(&self, name: &str) -> Result<File> {
        unless(libc::EEXIST, self.make(name, 0o100_444).await)?;
        self.open(name).await?.with_context(|| format!("{name} has gone"))
    }

    /// A file that is to get its name only when it is whole.
    pub async fn draft(&self) -> Result<Draft> {
        let name = format!("{}{:016x}", self.session.1, fastrand::u64(..));
        Ok(Draft { file: self.create(&name).await?, directory: self.clone(), name })
    }

    /// Removes what earlier sessions of this client left unfinished.
    pub async fn remove_drafts(&self) -> Result<()> {
        let mut names = self.names().await?;
        names.retain(|name| name.starts_with(&self.session.1));
        self.remove_all(&names).await
    }

    pub async fn link(&self, file: InodeId, name: &str) -> Result<()> {
        Ok(self.fs().link(&mut Context::default(), file, self.inode, name.as_bytes()).await.map(drop)?)
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        unless(
            libc::ENOENT,
            self.fs().remove(&mut Context::default(), self.inode, name.as_bytes(), false).await,
        )
        .map(drop)
    }

    /// Several at once, so that they share commits.
    pub async fn remove_all(&self, names: &[String]) -> Result<()> {
        for batch in names.chunks(64) {
            futures::future::try_join_all(batch.iter().map(|name| self.remove(name))).await?;
        }
        Ok(())
    }
}

/// Removes a directory that the catalog has retired, and says so.
pub async fn remove_retired(pool: &Arc<PoolClient>, volume: VolumeId, name: &str) -> Result<()> {
    let root = Directory::root(pool, volume, "manager".into()).await?;
    let remove = async {
        if let Some(directory) = root.child(name).await? {
            directory.remove_all(&directory.names().await?).await?;
            root.fs().remove(&mut Context::default(), root.inode, name.as_bytes(), true).await?;
        }
        let update = DatasetUpdate::Removed { directory: name.into() };
        Ok(pool.metadata.update_dataset(volume, update).await?)
    };
    let outcome = remove.await;
    root.close().await;
    outcome
}

/// Dropping it closes it, which frees its locks.
pub(crate) struct File {
    session: Arc<Session>,
    handle: u64,
    pub len: u64,
}

impl Drop for File {
    fn drop(&mut self) {
        let session = self.session.clone();
        let handle = self.handle;
        in_background(async move { drop(session.0.release(handle).await) });
    }
}

impl File {
    pub async fn append(&mut self, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(TRANSFER_BYTES) {
            let written = self
                .session
                .0
                .write(&mut Context::default(), self.handle, Placement::At(self.len), part)
                .await;
            written.context("cannot write to the pool")?;
            self.len += part.len() as u64;
        }
        Ok(())
    }

    /// Appends a range of the file that `version` names by sharing its blobs, and returns whether it could.
    pub async fn borrow(&mut self, version: &str, offset: u64, len: u64) -> Result<bool> {
        let fs = &self.session.0;
        let Some(source) = fs.parse_version(version) else { return Ok(false) };
        let is_shared = fs.borrow((source, offset), (self.handle, self.len), len).await?;
        self.len += if is_shared { len } else { 0 };
        Ok(is_shared)
    }

    pub async fn sync(&self) -> Result<()> {
        self.session.0.sync(self.handle).await.context("cannot write to the pool")
    }

    /// Exactly `len` bytes. `ahead` is for a reader whose next read cannot be foreseen.
    pub async fn read(&self, offset: u64, len: u32, ahead: bool) -> Result<Vec<Bytes>> {
        let fs = &self.session.0;
        let parts = if ahead {
            fs.read(self.handle, offset, len).await?
        } else {
            fs.read_fixed(self.handle, offset, len).await?
        };
        ensure!(
            parts.iter().map(Bytes::len).sum::<usize>() == len as usize,
            "a file of the Dataset ends early"
        );
        Ok(parts)
    }

    /// The page at `offset`, which is moved past it, or `None` at the end.
    pub async fn page(&self, offset: &mut u64) -> Result<Option<Page>> {
        if *offset >= self.len {
            return Ok(None);
        }
        let len = Page::body_len(&self.read(*offset, 4, false).await?.concat())?;
        let body = self.read(*offset + 4, len as u32, false).await?.concat();
        *offset += 4 + len as u64;
        Page::decode(&body).map(Some)
    }

    async fn set_lock(
        &self,
        byte: u64,
        mode: LockMode,
        wait: Option<&CancellationToken>,
    ) -> Result<(), Error> {
        let lock = Lock {
            is_flock: false,
            mode,
            owner: self.handle,
            handle: self.handle,
            pid: 0,
            start: byte,
            end: byte,
            guards_memory: false,
        };
        self.session.0.set_lock(&mut Context::default(), lock, wait).await
    }

    pub async fn lock(&self, byte: u64) -> Result<()> {
        Ok(self.set_lock(byte, LockMode::Exclusive, Some(&CancellationToken::new())).await?)
    }

    pub async fn try_lock(&self, byte: u64) -> Result<bool> {
        Ok(unless(libc::EAGAIN, self.set_lock(byte, LockMode::Exclusive, None).await)?.is_some())
    }

    pub async fn unlock(&self, byte: u64) -> Result<()> {
        Ok(self.set_lock(byte, LockMode::Unlock, None).await?)
    }
}

pub(crate) struct Draft {
    pub file: File,
    directory: Directory,
    name: String,
}

impl Draft {
    /// Makes it durable, and puts it in place of any file of that name.
    pub async fn finish(self, name: &str) -> Result<()> {
        self.file.sync().await?;
        let Directory { session, inode } = &self.directory;
        let from = (*inode, self.name.as_bytes());
        let to = (*inode, name.as_bytes());
        Ok(session.0.rename(&mut Context::default(), from, to, RenameMode::Replace).await?)
    }
}

/// The packs of one directory, kept open while they are being read.
pub(crate) struct Packs {
    pub directory: Directory,
    open: Mutex<LruCache<u64, Arc<File>>>,
}

impl Packs {
    pub fn new(directory: Directory) -> Self {
        Self { directory, open: LruCache::new(OPEN_PACKS).into() }
    }

    pub async fn read(&self, pack: u64, offset: u64, len: u32, ahead: bool) -> Result<Vec<Bytes>> {
        let held = self.open.lock().get(&pack).cloned();
        // A handle fails once its session has ended, and a new one then works.
        if let Some(file) = held
            && let Ok(parts) = file.read(offset, len, ahead).await
        {
            return Ok(parts);
        }
        let file = Arc::new(
            self.directory.open(&pack_name(pack)).await?.context("a pack of the revision is missing")?,
        );
        self.open.lock().put(pack, file.clone());
        file.read(offset, len, ahead).await
    }
}
