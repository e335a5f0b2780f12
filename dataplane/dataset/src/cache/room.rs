//! How much more the cache may hold, by its own limit and by its disk's free space. Everything here blocks.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, RwLock};

use super::tree::FILES;
use crate::store::MANIFEST;

/// The kubelet evicts pods when 5% of a disk's inodes are free.
const FREE_INODES_PERCENT: u64 = 7;
const BLOCK_BYTES: u64 = 4096;
/// Allowed for an inode and its name.
pub const ENTRY_BYTES: u64 = 256;
pub const DIRECTORY_BYTES: u64 = BLOCK_BYTES + ENTRY_BYTES;

/// What a file of this size takes.
pub fn cost(size: u64) -> u64 {
    size.min(1 << 60).next_multiple_of(BLOCK_BYTES) + ENTRY_BYTES
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub size_bytes: Option<u64>,
    /// How much of the disk the cache gives way to keep free; with any, it keeps inodes free too. Staging stops a point earlier, so that the
    /// two do not take turns.
    pub free_percent: u64,
}

pub struct Room {
    root: PathBuf,
    limits: Limits,
    /// Kept true only where there is a size limit.
    used: AtomicI64,
    /// Files have come or gone uncounted.
    stale: AtomicBool,
    /// Read-locked for each change, and write-locked to count.
    changing: RwLock<()>,
    reserved: Mutex<u64>,
}

pub struct Reservation(Arc<Room>, u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.0.reserved.lock() -= self.1;
    }
}

impl Room {
    pub fn new(root: PathBuf, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            root,
            limits,
            used: 0.into(),
            stale: limits.size_bytes.is_some().into(),
            changing: RwLock::new(()),
            reserved: 0.into(),
        })
    }

    pub fn forget(&self) {
        self.stale.store(self.limits.size_bytes.is_some(), Relaxed);
    }

    pub fn is_stale(&self) -> bool {
        self.stale.load(Relaxed)
    }

    /// Counts again if it has to.
    pub fn measure(&self) {
        let Some(_alone) = self.is_stale().then(|| self.changing.write()).filter(|_| self.is_stale()) else {
            return;
        };
        // Drafts are counted by their reservations, and markers are too few to matter.
        let entries = walkdir::WalkDir::new(&self.root).min_depth(3).into_iter().filter_entry(|entry| {
            entry.depth() != 3 || entry.file_name() == FILES || entry.file_name() == MANIFEST
        });
        let share = |file: std::fs::Metadata| {
            if file.is_dir() {
                DIRECTORY_BYTES
            } else {
                (cost(file.len()) - ENTRY_BYTES) / file.nlink().max(1) + ENTRY_BYTES
            }
        };
        self.used.store(
            entries.filter_map(|entry| entry.ok()?.metadata().ok()).map(share).sum::<u64>() as i64,
            Relaxed,
        );
        self.stale.store(false, Relaxed);
    }

    /// `work` adds to its argument what it stores, and subtracts what it frees.
    pub fn change<T>(&self, work: impl FnOnce(&mut i64) -> T) -> T {
        let _shared = self.changing.read();
        let mut bytes = 0;
        let outcome = work(&mut bytes);
        self.used.fetch_add(bytes, Relaxed);
        outcome
    }

    /// What is left, which may be negative, and what there could be at most.
    fn space(&self, free_percent: u64) -> io::Result<(i64, u64)> {
        let disk = rustix::fs::statvfs(&self.root).or_else(|_| {
            std::fs::create_dir_all(&self.root).and_then(|()| Ok(rustix::fs::statvfs(&self.root)?))
        })?;
        let size = disk.f_blocks * disk.f_frsize;
        let limit = self.limits.size_bytes.unwrap_or(u64::MAX).min(1 << 62);
        let kept_free = size / 100 * free_percent;
        let mut on_disk = (disk.f_bavail * disk.f_frsize) as i64 - kept_free as i64;
        let inode_percent = FREE_INODES_PERCENT + free_percent - self.limits.free_percent;
        let lacking_inodes = (disk.f_files / 100 * inode_percent).saturating_sub(disk.f_favail);
        if free_percent > 0 && lacking_inodes > 0 {
            on_disk = on_disk.min(-((lacking_inodes * cost(1)) as i64));
        }
        Ok((on_disk.min(limit as i64 - self.used.load(Relaxed)), limit.min(size - kept_free)))
    }

    fn space_to_stage(&self) -> io::Result<(i64, u64)> {
        self.space(self.limits.free_percent + u64::from(self.limits.free_percent > 0))
    }

    pub fn spare_bytes(&self) -> u64 {
        self.space_to_stage().map_or(0, |(spare, _)| spare.max(0) as u64)
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.space_to_stage().map_or(0, |(_, most)| most)
    }

    /// How much the cache must give up.
    pub fn excess_bytes(&self) -> u64 {
        self.space(self.limits.free_percent).map_or(0, |(spare, _)| (-spare).max(0) as u64)
    }

    /// The inner error is how much is lacking.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> io::Result<Result<Reservation, u64>> {
        self.measure();
        let mut reserved = self.reserved.lock();
        let lacking = (*reserved + bytes) as i64 - self.space_to_stage()?.0;
        if lacking > 0 {
            return Ok(Err(lacking as u64));
        }
        *reserved += bytes;
        Ok(Ok(Reservation(self.clone(), bytes)))
    }
}
