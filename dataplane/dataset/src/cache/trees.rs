//! Finding the trees of a cache, and giving all users of a tree the same [`Tree`]. Everything here blocks.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use millrace_core::ids::VolumeId;
use parking_lot::Mutex;

use super::tree::{Key, Rank, Tree};

/// The length of a revision's digest in hexadecimal, and so of the name of a tree's folder.
const DIGEST_DIGITS: usize = 2 * blake3::OUT_LEN;

pub struct Trees {
    /// The pool's folder, which has a folder for each volume.
    root: PathBuf,
    known: Mutex<HashMap<Key, Arc<Tree>>>,
}

/// A tree with the rank that it had when it was chosen.
pub struct Ranked {
    pub rank: Rank,
    pub tree: Arc<Tree>,
}

impl Trees {
    pub fn new(root: PathBuf) -> Self {
        Self { root, known: Mutex::default() }
    }

    pub fn volume_folder(&self, volume: VolumeId) -> PathBuf {
        self.root.join(volume.to_string())
    }

    /// The tree with this key, whether or not it is on the disk.
    pub fn get(&self, key: Key) -> Arc<Tree> {
        let Key { volume, digest } = &key;
        let folder = self.volume_folder(*volume).join(digest);
        self.known.lock().entry(key.clone()).or_insert_with(|| Arc::new(Tree::new(key, folder))).clone()
    }

    /// The volume's trees that have a folder on the disk.
    pub fn of_volume(&self, volume: VolumeId) -> Vec<Arc<Tree>> {
        names_in(&self.volume_folder(volume))
            .filter(|name| name.len() == DIGEST_DIGITS)
            .map(|digest| self.get(Key { volume, digest }))
            .collect()
    }

    /// Every tree that has a folder on the disk.
    pub fn on_disk(&self) -> Vec<Arc<Tree>> {
        names_in(&self.root)
            .filter_map(|name| name.parse().ok())
            .flat_map(|id| self.of_volume(VolumeId(id)))
            .collect()
    }

    /// Whether another process has harmed any tree since the last call.
    pub fn take_any_harmed(&self) -> bool {
        let known: Vec<_> = self.known.lock().values().cloned().collect();
        let mut is_any_harmed = false;
        // Every tree is asked, because asking is what resets it.
        for tree in known {
            is_any_harmed |= tree.take_harmed();
        }
        is_any_harmed
    }

    /// Forgets the trees that nothing else refers to. The disk is not touched.
    pub fn forget_unused(&self) {
        self.known.lock().retain(|_, tree| Arc::strong_count(tree) > 1);
    }

    pub fn set_ranks(&self, rank: impl Fn(&Key) -> Rank) {
        for (key, tree) in self.known.lock().iter() {
            tree.set_rank(rank(key));
        }
    }

    /// The trees that may give way to `taker`, or to the cache's limits if there is no taker.
    pub fn evictable(&self, taker: Option<&Tree>) -> Vec<Ranked> {
        // The taker's rank is read under the lock too, so that all the ranks are from one `set_ranks`.
        let known = self.known.lock();
        let taker_rank = taker.map(Tree::rank);
        known
            .values()
            .map(|tree| Ranked { rank: tree.rank(), tree: tree.clone() })
            .filter(|ranked| ranked.rank.gives_way_to(taker_rank))
            .collect()
    }
}

/// The names in a folder that are UTF-8. A folder that cannot be read has none.
pub fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}
