//! A revision that is open on this node. Its operations are in `read`, `stage`, `inherit` and `scrub`.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use millrace_protocol::dataset::Revision;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::OnceCell};

use super::{
    disk::Disk,
    manifest_copy,
    state::{CacheState, blocking},
    tree::Tree,
};
use crate::{
    index::Index,
    manifest::PIECE_BYTES,
    store::{MANIFEST, Packs, Readahead},
};

/// An open tree: the revision's index, and the means to read and stage its files.
pub struct Contents {
    pub index: Index,
    pub revision: Revision,
    pub(super) cache: Arc<CacheState>,
    pub(super) tree: Arc<Tree>,
    /// The files that some task is staging.
    pub(super) staging: Mutex<HashSet<u32>>,
    /// The revision in the pool. It is opened only when something is not on the disk.
    packs: OnceCell<Packs>,
    /// Whether a read has found the tree trusted, after which reads stop asking.
    pub(super) is_trusted: AtomicBool,
    /// When a read last failed to stage its file.
    pub(super) staging_failed_at: Mutex<Option<Instant>>,
}

impl Contents {
    pub(super) async fn open(cache: &Arc<CacheState>, tree: &Arc<Tree>, revision: &Revision) -> Result<Self> {
        let local = tree.clone();
        let (index, packs) = match blocking(move || manifest_copy::load(&local)).await {
            Ok(index) => (index, None),
            // Whether the copy is absent or damaged, the pool has the original.
            Err(_) => {
                let packs = cache.open_packs(tree.volume(), revision).await?;
                (download_index(cache, tree, &packs).await?, Some(packs))
            }
        };
        Ok(Self {
            index,
            revision: revision.clone(),
            cache: cache.clone(),
            tree: tree.clone(),
            staging: Mutex::default(),
            packs: OnceCell::new_with(packs),
            is_trusted: AtomicBool::new(false),
            staging_failed_at: Mutex::default(),
        })
    }

    /// Ends the session with the pool, if there is one. It is for a process that is about to exit.
    pub async fn close(&self) {
        if let Some(packs) = self.packs.get() {
            packs.directory.close().await;
        }
    }

    pub(super) fn disk(&self) -> Disk<'_> {
        Disk::new(self.tree.files(), &self.index)
    }

    /// Runs work on the disk, on a thread that may block.
    pub(super) async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let contents = self.clone();
        blocking(move || work(&contents)).await
    }

    pub(super) async fn packs(&self) -> Result<&Packs> {
        self.packs.get_or_try_init(|| self.cache.open_packs(self.tree.volume(), &self.revision)).await
    }

    /// Reads a range, which must be within the file, from the pool. It is not checked against the pieces' digests.
    pub(super) async fn read_pool(
        &self,
        id: u32,
        mut offset: u64,
        len: u64,
        readahead: Readahead,
    ) -> Result<Vec<Bytes>> {
        let end = offset + len;
        debug_assert!(end <= self.index.node(id).size, "the range is within the file");

        let mut parts = Vec::new();
        while offset < end {
            let location = self.index.locations(id)[(offset / PIECE_BYTES) as usize];
            let within = offset % PIECE_BYTES;
            let len = (end - offset).min(PIECE_BYTES - within);
            let in_pack = location.offset.saturating_add(within);
            parts.extend(self.packs().await?.read(location.pack, in_pack, len as u32, readahead).await?);
            offset += len;
        }
        Ok(parts)
    }
}

async fn download_index(cache: &Arc<CacheState>, tree: &Arc<Tree>, packs: &Packs) -> Result<Index> {
    let manifest = packs.directory.open(MANIFEST).await?.context("the revision has no manifest")?;
    let cache = cache.clone();
    let tree = tree.clone();
    let runtime = Handle::current();
    blocking(move || manifest_copy::download(&cache, &tree, manifest, runtime)).await
}
