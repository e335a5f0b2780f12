//! How much more the cache may store, by its own limit and by its disk's free space. Everything here blocks.
//!
//! The cache's size is an estimate, made from the sizes of its files. It is counted by a walk, and then kept up to date
//! by each change, until something happens that was not counted.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
};

use millrace_protocol::dataset::Revision;
use parking_lot::{Mutex, RwLock};
use rustix::fs::{StatVfs, statvfs};
use walkdir::{DirEntry, WalkDir};

use super::tree::FILES;
use crate::store::MANIFEST;

/// The kubelet evicts pods when 5% of a disk's inodes are free.
const FREE_INODES_PERCENT: u64 = 7;
const BLOCK_BYTES: u64 = 4096;
/// The allowance for an inode and its name.
pub const ENTRY_BYTES: u64 = 256;
pub const DIRECTORY_BYTES: u64 = BLOCK_BYTES + ENTRY_BYTES;

// Sizes come from tenants' manifests. These caps keep the sums of them within an `i64`.
const MAX_FILE_BYTES: u64 = 1 << 60;
pub const MAX_RESERVATION_BYTES: u64 = 1 << 61;
const MAX_LIMIT_BYTES: u64 = 1 << 62;

/// How far below the pool's folder a tree's own entries are: `VOLUME/DIGEST/files`.
const TREE_ENTRY_DEPTH: usize = 3;

/// The room that a file of this size takes.
pub fn file_cost(size: u64) -> u64 {
    size.min(MAX_FILE_BYTES).next_multiple_of(BLOCK_BYTES) + ENTRY_BYTES
}

/// The room that one name takes. The names of a file that several trees share split its blocks between them.
fn entry_cost(entry: Metadata) -> u64 {
    if entry.is_dir() {
        return DIRECTORY_BYTES;
    }
    let blocks = file_cost(entry.len()) - ENTRY_BYTES;
    blocks / entry.nlink().max(1) + ENTRY_BYTES
}

/// The room that a folder takes.
pub fn size_of(folder: &Path) -> u64 {
    WalkDir::new(folder).into_iter().filter_map(|entry| entry.ok()?.metadata().ok()).map(entry_cost).sum()
}

/// The room that a revision's tree takes at most, if it has a folder for every sixteen files.
pub fn estimate(revision: &Revision) -> u64 {
    let per_file = BLOCK_BYTES + ENTRY_BYTES + DIRECTORY_BYTES / 16;
    revision.bytes.saturating_add(revision.files.saturating_mul(per_file))
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub size_bytes: Option<u64>,
    /// How much of the disk the cache evicts to keep free. Unless this is zero, the cache keeps inodes free too, and
    /// staging stops one percentage point earlier, so that staging and eviction do not take turns.
    pub free_percent: u64,
}

pub struct Room {
    root: PathBuf,
    limits: Limits,
    /// The cache's size. It is kept true only where there is a size limit.
    used: AtomicI64,
    /// Whether files have come or gone that `used` does not count.
    stale: AtomicBool,
    /// Read-locked for each change, and write-locked to count.
    changing: RwLock<()>,
    /// The sum of the reservations.
    reserved: Mutex<u64>,
}

/// Room that is set aside for files on their way, until this is dropped.
pub struct Reservation {
    room: Arc<Room>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reserved = self.room.reserved.lock();
        debug_assert!(*reserved >= self.bytes, "the sum includes every reservation");
        *reserved -= self.bytes;
    }
}

/// The answer to a request for room.
pub enum Reserved {
    Granted(Reservation),
    Refused { lacking_bytes: u64 },
}

/// What one piece of work has stored and freed.
#[derive(Default)]
pub struct UsageChange {
    net_bytes: i64,
}

impl UsageChange {
    pub fn store(&mut self, bytes: u64) {
        self.net_bytes += bytes as i64;
    }

    pub fn free(&mut self, bytes: u64) {
        self.net_bytes -= bytes as i64;
    }

    /// How much more has been freed than stored.
    pub fn freed_bytes(&self) -> u64 {
        self.net_bytes.min(0).unsigned_abs()
    }
}

/// How the cache stands against one of its thresholds.
struct Space {
    /// What is left. It is negative if the cache is past the threshold.
    spare_bytes: i64,
    /// The most that the cache could store if it had the disk to itself.
    capacity_bytes: u64,
}

impl Room {
    pub fn new(root: PathBuf, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            root,
            limits,
            used: AtomicI64::new(0),
            stale: AtomicBool::new(limits.size_bytes.is_some()),
            changing: RwLock::new(()),
            reserved: Mutex::new(0),
        })
    }

    /// Notes that files have come or gone uncounted. That matters only where there is a size limit.
    pub fn mark_stale(&self) {
        self.stale.store(self.limits.size_bytes.is_some(), Relaxed);
    }

    pub fn is_stale(&self) -> bool {
        self.stale.load(Relaxed)
    }

    /// Counts the cache's size again, if the count is stale.
    pub fn measure(&self) {
        if !self.is_stale() {
            return;
        }
        let _alone = self.changing.write();
        // Another thread may have counted while this one waited.
        if !self.is_stale() {
            return;
        }

        // Drafts are counted by their reservations, and markers are too few to matter.
        let is_counted = |entry: &DirEntry| {
            entry.depth() != TREE_ENTRY_DEPTH || entry.file_name() == FILES || entry.file_name() == MANIFEST
        };
        let entries =
            WalkDir::new(&self.root).min_depth(TREE_ENTRY_DEPTH).into_iter().filter_entry(is_counted);
        let used: u64 = entries.filter_map(|entry| entry.ok()?.metadata().ok()).map(entry_cost).sum();
        self.used.store(used as i64, Relaxed);
        self.stale.store(false, Relaxed);
    }

    /// Runs `work`, which records what it stores and frees. That is counted whether or not the work succeeds.
    pub fn change<T>(&self, work: impl FnOnce(&mut UsageChange) -> T) -> T {
        let _shared = self.changing.read();
        let mut change = UsageChange::default();
        let outcome = work(&mut change);
        self.used.fetch_add(change.net_bytes, Relaxed);
        outcome
    }

    /// The disk's statistics. The cache's folder is made again if it has been wiped.
    fn disk_statistics(&self) -> io::Result<StatVfs> {
        if let Ok(disk) = statvfs(&self.root) {
            return Ok(disk);
        }
        fs::create_dir_all(&self.root)?;
        Ok(statvfs(&self.root)?)
    }

    /// The space within the limits, with a further `margin_percent` of the disk and of its inodes kept free.
    fn space(&self, margin_percent: u64) -> io::Result<Space> {
        let disk = self.disk_statistics()?;
        let free_percent = self.limits.free_percent + margin_percent;
        let disk_bytes = disk.f_blocks * disk.f_frsize;
        let kept_free = disk_bytes / 100 * free_percent;
        let mut spare_on_disk = (disk.f_bavail * disk.f_frsize) as i64 - kept_free as i64;

        // A lack of inodes counts as an excess of that many of the smallest files.
        let inodes_kept_free = disk.f_files / 100 * (FREE_INODES_PERCENT + margin_percent);
        let lacking_inodes = inodes_kept_free.saturating_sub(disk.f_favail);
        if free_percent > 0 && lacking_inodes > 0 {
            spare_on_disk = spare_on_disk.min(-((lacking_inodes * file_cost(1)) as i64));
        }

        let limit = self.limits.size_bytes.unwrap_or(u64::MAX).min(MAX_LIMIT_BYTES);
        let spare_in_limit = limit as i64 - self.used.load(Relaxed);
        Ok(Space {
            spare_bytes: spare_on_disk.min(spare_in_limit),
            capacity_bytes: limit.min(disk_bytes - kept_free),
        })
    }

    fn space_to_stage(&self) -> io::Result<Space> {
        let margin_percent = if self.limits.free_percent > 0 { 1 } else { 0 };
        self.space(margin_percent)
    }

    /// How much more may be staged, with no regard to reservations.
    pub fn spare_bytes(&self) -> u64 {
        self.space_to_stage().map_or(0, |space| space.spare_bytes.max(0) as u64)
    }

    /// The most that could ever be staged.
    pub fn capacity_bytes(&self) -> u64 {
        self.space_to_stage().map_or(0, |space| space.capacity_bytes)
    }

    /// How much the cache must give up.
    pub fn excess_bytes(&self) -> u64 {
        self.space(0).map_or(0, |space| (-space.spare_bytes).max(0) as u64)
    }

    pub fn reserve(self: &Arc<Self>, bytes: u64) -> io::Result<Reserved> {
        self.measure();
        let mut reserved = self.reserved.lock();
        let lacking = (*reserved + bytes) as i64 - self.space_to_stage()?.spare_bytes;
        if lacking > 0 {
            return Ok(Reserved::Refused { lacking_bytes: lacking as u64 });
        }
        *reserved += bytes;
        Ok(Reserved::Granted(Reservation { room: self.clone(), bytes }))
    }
}
