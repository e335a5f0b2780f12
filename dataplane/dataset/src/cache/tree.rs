//! One revision's folder in the cache, and what its markers say of it. Everything here blocks.
//!
//! | Name | Holds |
//! |---|---|
//! | `files/` | the tree. A file with the right size, time and mode was verified before it had them. |
//! | `drafts/` | large files on their way |
//! | `manifest` | a copy of the pool's |
//! | `whole` | the inode and time of `files/`, written once every file is there and synced |
//! | `boot` | the boot in which files were last added. If that is not this one and the tree is not whole, the disk may have lost some of their contents, and they must be checked. |
//! | `scrubbed`, `used` | nothing: their times say when that last happened |

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{
        LazyLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use millrace_core::ids::VolumeId;
use parking_lot::Mutex;

use super::{Contents, Rank};

pub(super) const FILES: &str = "files";
pub(super) const DRAFTS: &str = "drafts";
pub(super) const SCRUBBED: &str = "scrubbed";
pub(super) const USED: &str = "used";
const WHOLE: &str = "whole";
const BOOT: &str = "boot";

static THIS_BOOT: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| fastrand::u128(..).to_string())
});

/// A volume, and a revision's digest.
pub type Key = (VolumeId, String);

pub struct Tree {
    pub key: Key,
    pub(super) folder: PathBuf,
    pub(super) rank: Mutex<Rank>,
    pub(super) contents: tokio::sync::Mutex<Weak<Contents>>,
    /// Files have been staged by use since anyone asked.
    pub(super) grown: AtomicBool,
    /// Odd while files are being evicted.
    evictions: Mutex<u64>,
    /// Whether this process last left the tree whole, and in existence.
    expected: Mutex<(bool, bool)>,
}

/// How the tree stood when a check of its files began.
#[derive(PartialEq)]
pub(super) struct Mark(u64, Option<String>);

impl Tree {
    pub(super) fn new(key: Key, folder: PathBuf) -> Self {
        let _ = fs::remove_dir_all(folder.join(DRAFTS));
        let (rank, contents, evictions, expected) = Default::default();
        Self { key, folder, rank, contents, grown: true.into(), evictions, expected }
    }

    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    /// It changes when the tree is replaced or emptied.
    fn stamp(&self) -> Option<String> {
        fs::metadata(self.files())
            .ok()
            .map(|files| format!("{} {}.{}\n", files.ino(), files.mtime(), files.mtime_nsec()))
    }

    pub fn is_whole(&self) -> bool {
        fs::read_to_string(self.folder.join(WHOLE)).is_ok_and(|marked| Some(marked) == self.stamp())
    }

    pub fn exists(&self) -> bool {
        self.files().exists()
    }

    /// Whether a file of the right size can be taken to have the right contents.
    pub fn is_trusted(&self) -> bool {
        fs::read_to_string(self.folder.join(BOOT)).is_ok_and(|boot| boot == *THIS_BOOT)
            || self.is_whole()
            || !self.exists()
    }

    pub fn take_grown(&self) -> bool {
        self.grown.swap(false, Relaxed)
    }

    /// Whether something other than this process has harmed the tree since the last call.
    pub(super) fn was_harmed(&self) -> bool {
        let mut expected = self.expected.lock();
        let before = *expected;
        let now = (self.is_whole(), self.exists());
        *expected = now;
        (before.0 && !now.0) || (before.1 && !now.1)
    }

    pub(super) fn time_of(&self, marker: &str) -> SystemTime {
        fs::metadata(self.folder.join(marker)).and_then(|file| file.modified()).unwrap_or(UNIX_EPOCH)
    }

    pub(super) fn set_time(&self, marker: &str, time: SystemTime) -> io::Result<()> {
        File::create(self.folder.join(marker))?.set_modified(time)
    }

    pub fn scrubbed(&self) -> SystemTime {
        self.time_of(SCRUBBED)
    }

    /// For a caller that trusts the files there are.
    pub(super) fn vouch(&self) -> io::Result<()> {
        let path = self.folder.join(BOOT);
        if fs::read_to_string(&path).is_ok_and(|boot| boot == *THIS_BOOT) {
            return Ok(());
        }
        fs::create_dir_all(&self.folder)?;
        if !self.exists() {
            self.set_time(SCRUBBED, SystemTime::now())?;
        }
        fs::write(path, &*THIS_BOOT)
    }

    /// Must come before any file is added or removed.
    pub(super) fn unseal(&self) -> io::Result<()> {
        let mut expected = self.expected.lock();
        // On a full disk the tree must still be able to shrink, and is then merely distrusted.
        let _ = self.is_trusted().then(|| self.vouch());
        expected.0 = false;
        match fs::remove_file(self.folder.join(WHOLE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| File::open(&self.folder)?.sync_all()),
        }
    }

    pub(super) fn mark(&self) -> Mark {
        Mark(*self.evictions.lock(), self.stamp())
    }

    /// Declares the tree whole, unless it has changed since `mark`.
    pub(super) fn seal(&self, mark: &Mark) -> io::Result<bool> {
        rustix::fs::syncfs(File::open(&self.folder)?)?;
        let evictions = self.evictions.lock();
        let mut expected = self.expected.lock();
        let is_steady = evictions.is_multiple_of(2) && *mark == Mark(*evictions, self.stamp());
        let Some(stamp) = mark.1.as_ref().filter(|_| is_steady) else { return Ok(false) };
        fs::write(self.folder.join(WHOLE), stamp)?;
        *expected = (true, true);
        Ok(true)
    }

    /// To be called before an eviction, and again after it.
    pub(super) fn count_eviction(&self) {
        *self.evictions.lock() += 1;
        self.expected.lock().1 = false;
    }
}
