//! A revision that is open on this node: its index, and reads that stage what they touch.

use std::{
    collections::HashSet,
    fs,
    fs::File,
    io,
    io::{BufReader, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use bytes::{Buf, Bytes};
use millrace_protocol::dataset::Revision;
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::OnceCell};

use super::{Cache, Pace, Tree, blocking, disk::Disk, fill::CHUNK_BYTES, room::cost, tree::DRAFTS};
use crate::{
    index::Index,
    manifest::PIECE_BYTES,
    store,
    store::{Directory, MANIFEST, Packs},
};

/// How long reads stop staging after that has failed.
const REST: Duration = Duration::from_secs(30);

static READ: Counter<1> = Counter::new("dataset_read_bytes", "Bytes of Datasets read through FUSE", ["from"]);

pub struct Contents {
    pub index: Index,
    pub revision: Revision,
    pub(super) cache: Arc<Cache>,
    pub(super) tree: Arc<Tree>,
    /// The files that some task is staging.
    pub(super) staging: Mutex<HashSet<u32>>,
    /// Reached only when something is not on the disk.
    packs: OnceCell<Packs>,
    is_trusted: AtomicBool,
    failed_at: Mutex<Option<Instant>>,
}

pub struct Read {
    pub parts: Vec<Bytes>,
    /// Whether the file was staged already.
    pub is_hit: bool,
}

/// The pool's manifest, for a thread that may block. It is copied to the disk as it goes, if that works.
struct Download {
    file: store::File,
    offset: u64,
    held: Bytes,
    copy: Option<File>,
    runtime: Handle,
}

impl io::Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.file.len - self.offset).min(CHUNK_BYTES);
        if self.held.is_empty() && len > 0 {
            self.held = self
                .runtime
                .block_on(self.file.read(self.offset, len as u32, false))
                .map_err(io::Error::other)?
                .concat()
                .into();
            self.offset += len;
            self.copy.take_if(|copy| copy.write_all(&self.held).is_err());
        }
        (&mut self.held).reader().read(buffer)
    }
}

impl Tree {
    /// From the copy on the disk. This blocks.
    pub(super) fn index(&self) -> Result<Index> {
        Index::read(BufReader::new(File::open(self.folder.join(MANIFEST))?), &self.key.1)
    }
}

impl Cache {
    async fn packs(&self, tree: &Tree, revision: &Revision) -> Result<Packs> {
        let root =
            Directory::root(&self.pool, tree.key.0, format!("stage:{}:{:.12}", self.node, revision.digest))
                .await?;
        Ok(Packs::new(
            root.child(&revision.directory).await?.context("the revision is no longer in the pool")?,
        ))
    }

    fn download(&self, tree: &Tree, file: store::File, runtime: Handle) -> Result<Index> {
        let draft = tree.folder.join(DRAFTS).join(MANIFEST);
        let len = file.len;
        let reservation = self.reserve(tree, cost(len)).ok().flatten();
        let copy = reservation
            .as_ref()
            .and_then(|_| fs::create_dir_all(draft.parent()?).and_then(|()| File::create(&draft)).ok());
        let mut download = Download { file, offset: 0, held: Bytes::new(), copy, runtime };
        let index = Index::read(&mut download, &tree.key.1);
        if index.is_ok() && download.copy.is_some() {
            let _ = self.room.change(|change| {
                fs::rename(&draft, tree.folder.join(MANIFEST)).map(|()| *change += cost(len) as i64)
            });
        }
        let _ = fs::remove_file(draft);
        index
    }

    /// Shared by all who have the tree open.
    pub async fn contents(self: &Arc<Self>, tree: &Arc<Tree>, revision: &Revision) -> Result<Arc<Contents>> {
        let mut shared = tree.contents.lock().await;
        if let Some(contents) = shared.upgrade() {
            return Ok(contents);
        }
        let cache = self.clone();
        let local = tree.clone();
        let (index, packs) = match blocking(move || local.index()).await {
            Ok(index) => (index, None),
            Err(_) => {
                let packs = self.packs(tree, revision).await?;
                let file = packs.directory.open(MANIFEST).await?.context("the revision has no manifest")?;
                let tree = tree.clone();
                let runtime = Handle::current();
                (blocking(move || cache.download(&tree, file, runtime)).await?, Some(packs))
            }
        };
        let cache = self.clone();
        let tree = tree.clone();
        let revision = revision.clone();
        let packs = OnceCell::new_with(packs);
        let (staging, is_trusted, failed_at) = Default::default();
        let contents =
            Arc::new(Contents { index, revision, cache, tree, staging, packs, is_trusted, failed_at });
        *shared = Arc::downgrade(&contents);
        Ok(contents)
    }
}

impl Contents {
    pub(super) fn disk(&self) -> Disk<'_> {
        Disk::new(self.tree.files(), &self.index)
    }

    pub(super) async fn packs(&self) -> Result<&Packs> {
        self.packs.get_or_try_init(|| self.cache.packs(&self.tree, &self.revision)).await
    }

    /// For a process that is about to exit.
    pub async fn close(&self) {
        if let Some(packs) = self.packs.get() {
            packs.directory.close().await;
        }
    }

    /// Runs work on the disk in a thread that may block.
    pub(super) async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let contents = self.clone();
        blocking(move || work(&contents)).await
    }

    /// The inner `None` is a file that is not staged, and the outer a tree that is not to be believed yet.
    async fn read_staged(
        self: &Arc<Self>,
        id: u32,
        offset: u64,
        len: usize,
    ) -> Result<Option<Option<Bytes>>> {
        self.on_disk(move |contents| {
            let is_trusted = contents.is_trusted.load(Relaxed) || contents.tree.is_trusted();
            contents.is_trusted.store(is_trusted, Relaxed);
            Ok(is_trusted.then(|| contents.disk().read(id, offset, len).ok()))
        })
        .await
    }

    /// Stages the file if there is room, and returns whether it did.
    async fn stage_on_use(self: Arc<Self>, id: u32) -> bool {
        let staged = self.stage(vec![id], &Pace::default()).await;
        if let Err(error) = &staged {
            tracing::warn!(volume = %self.tree.key.0, "cannot stage a file that was read: {error:#}");
            *self.failed_at.lock() = Some(Instant::now());
        }
        self.tree.grown.store(true, Relaxed);
        matches!(staged, Ok(0))
    }

    /// Short only where the file ends. `id` must be a file of the index.
    pub async fn read(self: &Arc<Self>, id: u32, offset: u64, len: u32) -> Result<Read> {
        let size = self.index.node(id).size;
        let len = size.saturating_sub(offset).min(len.into());
        if len == 0 {
            return Ok(Read { parts: Vec::new(), is_hit: true });
        }
        let found = self.read_staged(id, offset, len as usize).await?;
        let is_hit = matches!(found, Some(Some(_)));
        READ.with([if is_hit { "cache" } else { "pool" }]).inc_by(len);

        let may_stage = found == Some(None)
            && !self.cache.room.is_stale()
            && !self.staging.lock().contains(&id)
            && self.failed_at.lock().is_none_or(|at| at.elapsed() > REST);
        let mut found = found.flatten();
        if may_stage && size > CHUNK_BYTES {
            tokio::spawn(self.clone().stage_on_use(id));
        } else if may_stage && self.clone().stage_on_use(id).await {
            found = self.read_staged(id, offset, len as usize).await?.flatten();
        }
        let parts = match found {
            Some(bytes) => vec![bytes],
            None => self.read_pool(id, offset, len, size > CHUNK_BYTES).await?,
        };
        Ok(Read { parts, is_hit })
    }

    /// A range within the file.
    pub(super) async fn read_pool(
        &self,
        id: u32,
        mut offset: u64,
        len: u64,
        ahead: bool,
    ) -> Result<Vec<Bytes>> {
        let mut parts = Vec::new();
        let end = offset + len;
        while offset < end {
            let place = self.index.places(id)[(offset / PIECE_BYTES) as usize];
            let within = offset % PIECE_BYTES;
            let len = (end - offset).min(PIECE_BYTES - within);
            parts.extend(
                self.packs()
                    .await?
                    .read(place.pack, place.offset.saturating_add(within), len as u32, ahead)
                    .await?,
            );
            offset += len;
        }
        Ok(parts)
    }
}
