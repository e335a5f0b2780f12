//! One revision's folder in the cache, and what its markers say of it. Everything here blocks.
//!
//! | Name | Contents |
//! |---|---|
//! | `files/` | The revision's files. One with the right size, time and mode was verified before it had them. |
//! | `drafts/` | Large files, and the manifest, on their way. |
//! | `manifest` | A copy of the pool's. |
//! | `whole` | The inode and time of `files/`. It is written once every file is there and synced. |
//! | `boot` | The boot in which the files were last known to be right. |
//! | `scrubbed`, `used` | Nothing. Their times say when the tree was last scrubbed, and last mounted. |
//!
//! To *seal* a tree is to write `whole`. A tree that is not sealed may have files that were never synced. It is
//! therefore *trusted* only during the boot that `boot` names, and must be scrubbed after that.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use millrace_core::ids::VolumeId;
use parking_lot::Mutex;

use crate::store::MANIFEST;

pub(super) const FILES: &str = "files";
const DRAFTS: &str = "drafts";
const SCRUBBED: &str = "scrubbed";
const USED: &str = "used";
const WHOLE: &str = "whole";
const BOOT: &str = "boot";

/// The kernel's id for this boot. Where that cannot be read, each process counts as a boot of its own.
static THIS_BOOT: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| fastrand::u128(..).to_string())
});

/// What identifies a tree: a Dataset's volume, and a revision's digest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub volume: VolumeId,
    pub digest: String,
}

/// A tree's standing when room is short. Within a team, a lower rank gives way to a higher, and the first four fields count in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    /// A pinned tree is never evicted.
    pub pinned: bool,
    /// The Dataset's priority, or `None` for a revision that no claim has or wants.
    pub priority: Option<i32>,
    /// A tree that is in use is never evicted.
    pub in_use: bool,
    /// Whether the tree is to be staged on this node ahead of use.
    pub warm: bool,
    /// Tells teams apart. Between them, only `precedence` counts.
    pub team: u64,
    pub precedence: i32,
    /// The most that the tree may have, if its team's part of the cache cannot take all of it.
    pub allowance_bytes: Option<u64>,
}

impl Rank {
    /// The fields that count within a team.
    pub fn order(self) -> impl Ord {
        (self.pinned, self.priority, self.in_use, self.warm)
    }

    /// Whether a tree of this rank may be evicted for one of rank `taker`, or for the cache's limits if that is `None`.
    pub(super) fn gives_way_to(self, taker: Option<Self>) -> bool {
        let is_lower = |taker: Self| {
            let is_wanted = |rank: Self| rank.warm || rank.in_use;
            match taker.team == self.team {
                true => self.order() < taker.order(),
                // What another team neither uses nor keeps warm is there for the taking.
                false => (is_wanted(self), self.precedence) < (is_wanted(taker), taker.precedence),
            }
        };
        !self.pinned && !self.in_use && taker.is_none_or(is_lower)
    }
}

/// One revision's folder in the cache. Nothing of it need be on the disk.
pub struct Tree {
    pub key: Key,
    pub(super) folder: PathBuf,
    rank: Mutex<Rank>,
    /// What it has been given of its allowance. It is `None` until that has been counted.
    pub(super) charged_bytes: Mutex<Option<u64>>,
    /// Whether reads may have staged files since the last `take_grown`.
    grown: AtomicBool,
    /// Raised as an eviction begins and again as it ends, and so odd during one. It is locked before `expected`.
    evictions: Mutex<u64>,
    /// How this process last left the tree, or last saw it.
    expected: Mutex<Presence>,
}

#[derive(Clone, Copy, Default)]
struct Presence {
    is_whole: bool,
    exists: bool,
}

/// How the tree stood when a check of its files began.
#[derive(PartialEq)]
pub(super) struct Observation {
    evictions: u64,
    stamp: Option<String>,
}

impl Tree {
    /// Removes any drafts, so no other `Tree` for this folder may be staging.
    pub(super) fn new(key: Key, folder: PathBuf) -> Self {
        let _ = fs::remove_dir_all(folder.join(DRAFTS));
        Self {
            key,
            folder,
            rank: Mutex::default(),
            charged_bytes: Mutex::default(),
            grown: AtomicBool::new(true),
            evictions: Mutex::default(),
            expected: Mutex::default(),
        }
    }

    pub(super) fn volume(&self) -> VolumeId {
        self.key.volume
    }

    pub(super) fn digest(&self) -> &str {
        &self.key.digest
    }

    /// The folder that pods see.
    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    pub(super) fn drafts(&self) -> PathBuf {
        self.folder.join(DRAFTS)
    }

    pub(super) fn manifest(&self) -> PathBuf {
        self.folder.join(MANIFEST)
    }

    pub(super) fn rank(&self) -> Rank {
        *self.rank.lock()
    }

    pub(super) fn set_rank(&self, rank: Rank) {
        *self.rank.lock() = rank;
    }

    /// The inode and time of `files/`, which change when the tree is replaced or emptied.
    fn stamp(&self) -> Option<String> {
        let files = fs::metadata(self.files()).ok()?;
        Some(format!("{} {}.{}\n", files.ino(), files.mtime(), files.mtime_nsec()))
    }

    /// Whether the tree is sealed, and has not been replaced or emptied since.
    pub fn is_whole(&self) -> bool {
        fs::read_to_string(self.folder.join(WHOLE)).is_ok_and(|sealed| Some(sealed) == self.stamp())
    }

    pub fn exists(&self) -> bool {
        self.files().exists()
    }

    fn is_from_this_boot(&self) -> bool {
        fs::read_to_string(self.folder.join(BOOT)).is_ok_and(|boot| boot == *THIS_BOOT)
    }

    /// Whether a file with the right size, time and mode can be taken to have the right contents.
    pub fn is_trusted(&self) -> bool {
        self.is_from_this_boot() || self.is_whole() || !self.exists()
    }

    pub(super) fn mark_grown(&self) {
        self.grown.store(true, Relaxed);
    }

    /// Whether reads may have staged files since the last call. The first call says that they may.
    pub fn take_grown(&self) -> bool {
        self.grown.swap(false, Relaxed)
    }

    /// Whether something other than this process has unsealed or removed the tree since the last call.
    pub(super) fn take_harmed(&self) -> bool {
        let mut expected = self.expected.lock();
        let now = Presence { is_whole: self.is_whole(), exists: self.exists() };
        let before = std::mem::replace(&mut *expected, now);
        (before.is_whole && !now.is_whole) || (before.exists && !now.exists)
    }

    fn marker_time(&self, marker: &str) -> SystemTime {
        fs::metadata(self.folder.join(marker)).and_then(|file| file.modified()).unwrap_or(UNIX_EPOCH)
    }

    fn set_marker_time(&self, marker: &str, time: SystemTime) -> io::Result<()> {
        File::create(self.folder.join(marker))?.set_modified(time)
    }

    /// When the last scrub that finished began, or else when staging did.
    pub fn scrubbed(&self) -> SystemTime {
        self.marker_time(SCRUBBED)
    }

    pub(super) fn set_scrubbed(&self, time: SystemTime) -> io::Result<()> {
        self.set_marker_time(SCRUBBED, time)
    }

    /// When the tree was last mounted.
    pub(super) fn used(&self) -> SystemTime {
        self.marker_time(USED)
    }

    pub(super) fn set_used(&self, time: SystemTime) -> io::Result<()> {
        self.set_marker_time(USED, time)
    }

    /// Makes the tree trusted for the rest of this boot. The caller must know that the files which are there are right.
    pub(super) fn mark_trusted(&self) -> io::Result<()> {
        if self.is_from_this_boot() {
            return Ok(());
        }
        fs::create_dir_all(&self.folder)?;
        if !self.exists() {
            self.set_scrubbed(SystemTime::now())?;
        }
        fs::write(self.folder.join(BOOT), &*THIS_BOOT)
    }

    /// Durably removes the seal. This must come before any of the revision's files is added or removed.
    pub(super) fn unseal(&self) -> io::Result<()> {
        let mut expected = self.expected.lock();
        if self.is_trusted() {
            // On a full disk the tree must still be able to shrink, and is then merely distrusted.
            let _ = self.mark_trusted();
        }
        expected.is_whole = false;

        match fs::remove_file(self.folder.join(WHOLE)) {
            Ok(()) => File::open(&self.folder)?.sync_all(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) fn observe(&self) -> Observation {
        Observation { evictions: *self.evictions.lock(), stamp: self.stamp() }
    }

    /// Syncs the tree and seals it, unless it has changed since `before`. Returns whether it is sealed.
    pub(super) fn seal(&self, before: &Observation) -> io::Result<bool> {
        rustix::fs::syncfs(File::open(&self.folder)?)?;

        let evictions = self.evictions.lock();
        let mut expected = self.expected.lock();
        let is_evicting = !evictions.is_multiple_of(2);
        if is_evicting || *before != (Observation { evictions: *evictions, stamp: self.stamp() }) {
            return Ok(false);
        }
        let Some(stamp) = &before.stamp else { return Ok(false) };

        fs::write(self.folder.join(WHOLE), stamp)?;
        *expected = Presence { is_whole: true, exists: true };
        Ok(true)
    }

    /// Keeps the tree from being sealed on the strength of any check that began before `end_eviction`.
    pub(super) fn begin_eviction(&self) {
        let count = self.count_eviction();
        debug_assert!(!count.is_multiple_of(2), "evictions take turns");
    }

    pub(super) fn end_eviction(&self) {
        let count = self.count_eviction();
        debug_assert!(count.is_multiple_of(2), "an eviction had begun");
    }

    fn count_eviction(&self) -> u64 {
        let mut evictions = self.evictions.lock();
        *evictions += 1;
        let count = *evictions;
        drop(evictions);

        self.expected.lock().exists = false;
        count
    }
}
