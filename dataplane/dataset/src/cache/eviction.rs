//! Making room, by removing files from the trees that rank lowest. Everything here blocks.
//!
//! An eviction takes only as much of a tree as is needed, since a partial tree is still useful.

use std::{fs, io, os::unix::fs::MetadataExt};

use millrace_telemetry::metrics::Counter;
use walkdir::{DirEntry, WalkDir};

use super::{
    room::{DIRECTORY_BYTES, ENTRY_BYTES, Reservation, Reserved, UsageChange, file_cost},
    state::CacheState,
    tree::Tree,
};

/// An eviction frees at least the cache's capacity divided by this, so that it is worth the walk that it starts.
const LEAST_EVICTION_DIVISOR: u64 = 1000;

static EVICTED: Counter<0> =
    Counter::new("dataset_evicted_bytes", "Bytes removed from this node's cache", []);

/// What came of trimming a tree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trim {
    Done,
    /// The tree has a mount reference, and was left alone.
    Referenced,
}

impl CacheState {
    /// Evicts until the cache is within its limits, or no tree is left that may give way.
    pub fn relieve(&self) {
        self.keep_allowances();
        self.room.measure();
        loop {
            let excess = self.room.excess_bytes();
            if excess == 0 || !self.evict(excess, None) {
                return;
            }
        }
    }

    /// Reserves room in `tree`, and evicts from lower trees if it must. `None` if that does not make enough room.
    pub fn reserve(&self, tree: &Tree, bytes: u64) -> io::Result<Option<Reservation>> {
        if !tree.charge(bytes) {
            return Ok(None);
        }
        loop {
            let lacking_bytes = match self.room.reserve(bytes)? {
                Reserved::Granted(reservation) => return Ok(Some(reservation)),
                Reserved::Refused { lacking_bytes } => lacking_bytes,
            };
            let could_ever_fit = bytes <= self.room.capacity_bytes();
            if !could_ever_fit || !self.evict(lacking_bytes, Some(tree)) {
                tree.refund(bytes);
                return Ok(None);
            }
        }
    }

    /// Trims the lowest tree that can give way to `taker`, and returns whether there was one. Among trees of one rank,
    /// the one that was mounted least recently goes first.
    fn evict(&self, bytes: u64, taker: Option<&Tree>) -> bool {
        let mut victims = self.trees.evictable(taker);
        victims.retain(|victim| victim.tree.exists());
        victims
            .sort_by_cached_key(|victim| (victim.rank.precedence, victim.rank.order(), victim.tree.used()));

        let bytes = bytes.max(self.room.capacity_bytes() / LEAST_EVICTION_DIVISOR);
        for victim in &victims {
            match self.trim(&victim.tree, bytes) {
                Ok(Trim::Done) => return true,
                Ok(Trim::Referenced) => {}
                Err(error) => tracing::warn!(%error, "cannot evict"),
            }
        }
        false
    }

    /// Removes files from the tree until that many bytes are free, or nothing is left of it.
    pub fn trim(&self, tree: &Tree, bytes: u64) -> io::Result<Trim> {
        let _evicting = self.evicting.lock();
        let references = self.references.lock();
        if references.read().contains_key(&tree.key) {
            return Ok(Trim::Referenced);
        }
        tree.begin_eviction();
        let unsealed = tree.unseal();
        drop(references);

        let removed = unsealed.and_then(|()| self.room.change(|change| remove_files(tree, bytes, change)));
        tree.end_eviction();
        tree.forget_charges();
        removed.map(|()| Trim::Done)
    }
}

fn remove_files(tree: &Tree, bytes: u64, change: &mut UsageChange) -> io::Result<()> {
    // The manifest and the markers go last, and only with everything else.
    for root in [tree.files(), tree.manifest()] {
        for entry in WalkDir::new(root).contents_first(true).into_iter().flatten() {
            if change.freed_bytes() >= bytes {
                return Ok(());
            }
            change.free(remove_entry(&entry)?);
        }
    }
    if !tree.exists() {
        let _ = fs::remove_dir_all(&tree.folder);
    }
    if let Some(volume_folder) = tree.folder.parent() {
        // This fails while the volume has anything else.
        let _ = fs::remove_dir(volume_folder);
    }
    Ok(())
}

/// Removes a file or an empty directory, and returns the bytes freed. A directory stays if something has just been
/// staged into it.
fn remove_entry(entry: &DirEntry) -> io::Result<u64> {
    let Ok(metadata) = entry.metadata() else { return Ok(0) };
    let bytes = if metadata.is_dir() {
        DIRECTORY_BYTES
    } else if metadata.nlink() == 1 {
        file_cost(metadata.len())
    } else {
        // Another revision's tree keeps the contents.
        ENTRY_BYTES
    };

    let removed =
        if metadata.is_dir() { fs::remove_dir(entry.path()) } else { fs::remove_file(entry.path()) };
    match removed {
        Ok(()) => {
            EVICTED.with([]).inc_by(bytes);
            Ok(bytes)
        }
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::DirectoryNotEmpty) => {
            Ok(0)
        }
        Err(error) => Err(error),
    }
}
