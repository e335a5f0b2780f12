//! A node's staged copies of Datasets: plain directory trees, at `v1/POOL/VOLUME/DIGEST/files` in the cache's folder.
//!
//! A [`Tree`] is one revision's folder. Opening it gives its [`Contents`], which stages files ahead of time or as they
//! are read, always a whole file at a time.
//!
//! # Invariants
//!
//! - The disk is the only record of what is staged, so a restart loses nothing and a wipe is noticed.
//! - A file gets its final mode and time only after its bytes have been verified.
//! - Nothing is evicted from a tree that has a mount reference.
//!
//! # Trade-offs
//!
//! - Staged files are not synced one by one. In return, a partial tree must be scrubbed after the machine restarts.
//! - A tree takes room only from trees of a lower [`Rank`], and never from itself. LRU would give no hits at all on
//!   training epochs that are larger than the cache.

mod allowance;
mod batches;
mod contents;
mod disk;
mod eviction;
mod inherit;
mod manifest_copy;
mod pace;
mod read;
mod references;
mod room;
mod scrub;
mod stage;
mod state;
mod tree;
mod trees;

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{Arc, Weak},
    time::SystemTime,
};

use anyhow::{Context as _, Result, ensure};
use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::dataset::Revision;
use parking_lot::Mutex;

pub use self::{
    contents::Contents,
    pace::Pace,
    read::Read,
    room::{Limits, estimate},
    tree::{Key, Rank, Tree},
};
use self::{
    references::MountReferences,
    state::{CacheState, blocking},
};

/// The folder, within a cache's own, that has a folder of trees for each pool.
pub const FOLDER: &str = "v1";

pub struct Settings {
    pub folder: PathBuf,
    /// The node's name, which goes into the names of its sessions.
    pub node: String,
    pub limits: Limits,
    /// The folder of mount references, which has a file for each mount of a tree. Whoever unmounts the tree removes
    /// the file. `None` is for a cache whose trees are never mounted.
    pub mount_references: Option<PathBuf>,
}

/// The contents of one tree, for as long as anyone has them open. It is locked while they are being opened.
type OpenContents = tokio::sync::Mutex<Weak<Contents>>;

/// One pool's trees on this node.
pub struct Cache {
    state: Arc<CacheState>,
    open: Mutex<HashMap<Key, Arc<OpenContents>>>,
}

impl Cache {
    pub fn open(pool: Arc<PoolClient>, settings: Settings) -> io::Result<Arc<Self>> {
        let root = settings.folder.join(FOLDER).join(pool.view().map.pool.uuid.to_string());
        fs::create_dir_all(&root)?;
        let references = MountReferences::open(settings.mount_references)?;

        let state = CacheState::new(pool, settings.node, root, settings.limits, references);
        Ok(Arc::new(Self { state: Arc::new(state), open: Mutex::default() }))
    }

    /// The tree of a revision. Nothing of it need be on the disk yet.
    pub fn tree(&self, volume: VolumeId, revision: &Revision) -> Result<Arc<Tree>> {
        ensure!(revision.is_well_formed(), "the revision is malformed");
        Ok(self.state.trees.get(Key { volume, digest: revision.digest.clone() }))
    }

    /// The volume's trees that are on the disk.
    pub fn trees_of(&self, volume: VolumeId) -> Vec<Arc<Tree>> {
        self.state.trees.of_volume(volume)
    }

    /// Every tree on the disk. This is also where the cache notices what another process has removed.
    pub fn survey(&self) -> Vec<Arc<Tree>> {
        let trees = &self.state.trees;
        let found = trees.on_disk();
        if trees.take_any_harmed() {
            self.state.room.mark_stale();
        }
        trees.forget_unused();
        found
    }

    /// Opens a tree, and fetches its manifest if the disk has no good copy. All who have it open share the result.
    pub async fn contents(self: &Arc<Self>, tree: &Arc<Tree>, revision: &Revision) -> Result<Arc<Contents>> {
        let entry = self.open_contents(&tree.key);
        let mut shared = entry.lock().await;
        if let Some(contents) = shared.upgrade() {
            return Ok(contents);
        }

        let contents = Arc::new(Contents::open(&self.state, tree, revision).await?);
        *shared = Arc::downgrade(&contents);
        Ok(contents)
    }

    /// The tree's entry in `open`. It first drops the entries of trees that nobody has open or is opening.
    fn open_contents(&self, key: &Key) -> Arc<OpenContents> {
        let mut open = self.open.lock();
        open.retain(|_, entry| Arc::get_mut(entry).is_none_or(|idle| idle.get_mut().strong_count() > 0));
        open.entry(key.clone()).or_default().clone()
    }

    /// Acquires the volume's lock, which excludes this machine's other processes. Closing the file releases it.
    pub async fn take_turn(&self, volume: VolumeId) -> Result<File> {
        let folder = self.state.trees.volume_folder(volume);
        let file = fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join("lock")))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        blocking(move || {
            file.lock()?;
            Ok(file)
        })
        .await
    }

    /// Adds the mount reference `name`, which keeps the tree from eviction until that file is removed. Returns whether
    /// the tree is whole.
    pub fn add_mount_reference(&self, tree: &Tree, name: &str) -> Result<bool> {
        let references = self.state.references.lock();
        let is_whole = tree.is_whole();
        references.add(name, &tree.key, is_whole)?;
        // The time only breaks ties between trees of one rank.
        let _ = tree.set_used(SystemTime::now());
        Ok(is_whole)
    }

    /// The trees that have mount references, each with whether any pod got it whole and so counts on its staying whole.
    pub fn referenced_trees(&self) -> HashMap<Key, bool> {
        self.state.references.lock().read()
    }

    /// Ranks every tree at once, so that none is weighed against one that has no rank yet.
    pub fn set_ranks(&self, rank: impl Fn(&Key) -> Rank) {
        self.state.trees.set_ranks(rank);
    }

    /// How much more can be staged without evicting anything.
    pub fn spare_bytes(&self) -> u64 {
        self.state.room.spare_bytes()
    }

    /// Evicts until the cache is within its limits, or no tree is left that may give way. This blocks.
    pub fn relieve(&self) {
        self.state.relieve();
    }

    /// Removes the whole tree, unless it has a mount reference. This blocks.
    pub fn remove(&self, tree: &Tree) -> io::Result<()> {
        self.state.trim(tree, u64::MAX)?;
        Ok(())
    }
}
