//! A node's staged copies: plain directory trees, at `v1/POOL/VOLUME/DIGEST/files` in the cache's folder.
//!
//! The disk is the only record of what is staged, so a restart loses nothing and a wipe is noticed. A tree
//! fills ahead of time or as it is read, a whole file at a time. It takes room only from trees of a lower
//! rank, never from itself: LRU would give no hits on epochs that are larger than the cache.

mod contents;
mod disk;
mod fill;
mod room;
mod scrub;
mod tree;

use std::{
    collections::HashMap,
    fs,
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context as _, Result};
use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::dataset::Revision;
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::{
    contents::{Contents, Read},
    fill::Pace,
    room::Limits,
    tree::{Key, Tree},
};
use self::{
    room::{DIRECTORY_BYTES, ENTRY_BYTES, Reservation, Room, cost},
    tree::USED,
};
use crate::store::MANIFEST;

/// Within a cache's folder: the one that has a folder of trees for each pool.
pub const FOLDER: &str = "v1";

/// With `fill::CHUNK_BYTES`, this bounds the memory that staging takes.
const CHUNKS_IN_FLIGHT: usize = 12;

static EVICTED: Counter<0> =
    Counter::new("dataset_evicted_bytes", "Bytes removed from this node's cache", []);

/// Which trees give way to which: the fields count in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Never evicted.
    pub pinned: bool,
    /// `None` for a revision that no claim has or wants.
    pub priority: Option<i32>,
    /// Never evicted either.
    pub in_use: bool,
    pub warm: bool,
}

pub struct Settings {
    pub folder: PathBuf,
    /// Names this node's sessions.
    pub node: String,
    pub limits: Limits,
    /// A folder with a file for each mount of a tree, which whoever unmounts it removes.
    pub loans: Option<PathBuf>,
}

pub struct Cache {
    pool: Arc<PoolClient>,
    root: PathBuf,
    node: String,
    loans: Option<PathBuf>,
    room: Arc<Room>,
    chunks: Arc<Semaphore>,
    trees: Mutex<HashMap<Key, Arc<Tree>>>,
    /// Held to lend a tree, and to decide to evict from one.
    lending: Mutex<()>,
    evicting: Mutex<()>,
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

impl Cache {
    pub fn open(
        pool: Arc<PoolClient>,
        Settings { folder, node, limits, loans }: Settings,
    ) -> io::Result<Arc<Self>> {
        let root = folder.join(FOLDER).join(pool.view().map.pool.uuid.to_string());
        [&root].into_iter().chain(&loans).try_for_each(fs::create_dir_all)?;
        let room = Room::new(root.clone(), limits);
        let chunks = Semaphore::new(CHUNKS_IN_FLIGHT).into();
        let (trees, lending, evicting) = Default::default();
        Ok(Arc::new(Self { pool, root, node, loans, room, chunks, trees, lending, evicting }))
    }

    fn tree_at(&self, key: Key) -> Arc<Tree> {
        let folder = self.root.join(key.0.to_string()).join(&key.1);
        self.trees.lock().entry(key.clone()).or_insert_with(|| Tree::new(key, folder).into()).clone()
    }

    /// Nothing of it need be on the disk yet.
    pub fn tree(&self, volume: VolumeId, revision: &Revision) -> Result<Arc<Tree>> {
        anyhow::ensure!(revision.is_well_formed(), "the revision is malformed");
        Ok(self.tree_at((volume, revision.digest.clone())))
    }

    /// The volume's trees that are on the disk.
    pub fn trees_of(&self, volume: VolumeId) -> Vec<Arc<Tree>> {
        names(&self.root.join(volume.to_string()))
            .filter(|name| name.len() == 64)
            .map(|digest| self.tree_at((volume, digest)))
            .collect()
    }

    /// Every tree on the disk. What was removed behind the cache's back is noticed here.
    pub fn survey(&self) -> Vec<Arc<Tree>> {
        let found: Vec<_> = names(&self.root)
            .filter_map(|name| name.parse().ok())
            .flat_map(|id| self.trees_of(VolumeId(id)))
            .collect();
        let known: Vec<_> = self.trees.lock().values().cloned().collect();
        if known.into_iter().filter(|tree| tree.was_harmed()).count() > 0 {
            self.room.forget();
        }
        self.trees.lock().retain(|_, tree| Arc::strong_count(tree) > 1);
        found
    }

    /// Waits until no other process of this machine holds the result.
    pub async fn take_turn(&self, volume: VolumeId) -> Result<File> {
        let folder = self.root.join(volume.to_string());
        let file = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
        let file = file.with_context(|| format!("cannot write in {}", folder.display()))?;
        blocking(move || Ok(file.lock().map(|()| file)?)).await
    }

    /// Keeps the tree from eviction until the file `name` is removed from the loans' folder. Returns whether
    /// it is whole.
    pub fn lend(&self, tree: &Tree, name: &str) -> Result<bool> {
        let _lending = self.lending.lock();
        let (volume, digest) = &tree.key;
        let is_whole = tree.is_whole();
        fs::write(
            self.loans.as_ref().context("this cache cannot lend")?.join(name),
            format!("{volume} {digest} {is_whole}"),
        )?;
        let _ = tree.set_time(USED, SystemTime::now());
        Ok(is_whole)
    }

    /// Each with whether any borrower got it whole, and so counts on its staying so.
    pub fn lent(&self) -> HashMap<Key, bool> {
        let (_lending, Some(folder)) = (self.lending.lock(), &self.loans) else { return HashMap::new() };
        read_loans(folder)
    }

    pub fn set_ranks(&self, rank: impl Fn(&Key) -> Rank) {
        // All at once, so that no tree is weighed against one that has no rank yet.
        self.trees.lock().iter().for_each(|(key, tree)| *tree.rank.lock() = rank(key));
    }

    pub fn spare_bytes(&self) -> u64 {
        self.room.spare_bytes()
    }

    /// Brings the cache back within its limits, as far as it may. This blocks, as does all below.
    pub fn relieve(&self) {
        self.room.measure();
        while let excess @ 1.. = self.room.excess_bytes()
            && self.evict(excess, None)
        {}
    }

    fn reserve(&self, tree: &Tree, bytes: u64) -> io::Result<Option<Reservation>> {
        loop {
            match self.room.reserve(bytes)? {
                Ok(reservation) => return Ok(Some(reservation)),
                Err(lacking) if bytes <= self.room.capacity_bytes() && self.evict(lacking, Some(tree)) => {}
                Err(_) => return Ok(None),
            }
        }
    }

    /// Takes from the lowest tree that can give way to `taker`. Returns whether there was one.
    fn evict(&self, bytes: u64, taker: Option<&Tree>) -> bool {
        let mut victims: Vec<(Rank, Arc<Tree>)> = {
            let trees = self.trees.lock();
            let above = taker.map(|tree| *tree.rank.lock());
            let gives_way =
                |rank: &Rank| !rank.pinned && !rank.in_use && above.is_none_or(|above| *rank < above);
            trees
                .values()
                .map(|tree| (*tree.rank.lock(), tree.clone()))
                .filter(|(rank, _)| gives_way(rank))
                .collect()
        };
        victims.retain(|(_, tree)| tree.exists());
        victims.sort_by_cached_key(|(rank, tree)| (*rank, tree.time_of(USED)));
        // Each eviction starts a walk, so it takes enough to be worth that.
        let bytes = bytes.max(self.room.capacity_bytes() / 1000);
        victims.iter().any(|(_, tree)| {
            self.trim(tree, bytes)
                .inspect_err(|error| tracing::warn!(%error, "cannot evict"))
                .unwrap_or(false)
        })
    }

    /// Removes the whole tree, unless it is lent.
    pub fn remove(&self, tree: &Tree) -> io::Result<()> {
        self.trim(tree, u64::MAX).map(drop)
    }

    /// Removes files until that many bytes are free. Returns false if the tree is lent.
    fn trim(&self, tree: &Tree, bytes: u64) -> io::Result<bool> {
        let _evicting = self.evicting.lock();
        let lending = self.lending.lock();
        if self.loans.as_ref().is_some_and(|folder| read_loans(folder).contains_key(&tree.key)) {
            return Ok(false);
        }
        tree.count_eviction();
        let unsealed = tree.unseal();
        drop(lending);
        let removed = unsealed.and_then(|()| {
            self.room.change(|change| {
                // The manifest and the markers go last, and only with everything else.
                for root in [tree.files(), tree.folder.join(MANIFEST)] {
                    for entry in walkdir::WalkDir::new(root).contents_first(true).into_iter().flatten() {
                        if change.unsigned_abs() >= bytes {
                            return Ok(());
                        }
                        *change -= remove_entry(&entry)? as i64;
                    }
                }
                if !tree.exists() {
                    let _ = fs::remove_dir_all(&tree.folder);
                }
                // Once the volume has no other tree.
                let _ = tree.folder.parent().map(fs::remove_dir);
                Ok(())
            })
        });
        tree.count_eviction();
        removed.map(|()| true)
    }
}

/// Returns the bytes freed. What is being staged meanwhile may stay.
fn remove_entry(entry: &walkdir::DirEntry) -> io::Result<u64> {
    let Ok(metadata) = entry.metadata() else { return Ok(0) };
    let (removed, bytes) = match metadata.nlink() {
        _ if metadata.is_dir() => (fs::remove_dir(entry.path()), DIRECTORY_BYTES),
        1 => (fs::remove_file(entry.path()), cost(metadata.len())),
        _ => (fs::remove_file(entry.path()), ENTRY_BYTES),
    };
    match removed {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::DirectoryNotEmpty) => {
            Ok(0)
        }
        other => other.map(|()| bytes).inspect(|bytes| _ = EVICTED.with([]).inc_by(*bytes)),
    }
}

fn read_loans(folder: &Path) -> HashMap<Key, bool> {
    let mut loans = HashMap::new();
    for text in names(folder).filter_map(|name| fs::read_to_string(folder.join(name)).ok()) {
        if let [volume, digest, whole] = text.split(' ').collect::<Vec<_>>()[..]
            && let Ok(volume) = volume.parse()
        {
            *loans.entry((VolumeId(volume), digest.to_owned())).or_default() |= whole == "true";
        }
    }
    loans
}
