//! What is known of the kernel's pages of one open file. [`crate::fs::pages`] has the design.

use std::{
    io,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use millrace_core::{budget::Share, buffer::Buffer, ids::InodeId, ranges::Ranges};
use millrace_protocol::{inode::Attr, metadata::MappedPages};

use super::baseline::{BLOCK_BYTES, Baseline, Folder, Original};

/// When a mount's baselines have taken this much, the larger ones are emptied as they grow.
const MAX_BASELINE_BYTES: u64 = 4 << 30;
const SMALL_BASELINE_BYTES: u64 = 1 << 20;
/// A file that is written this much with `write`, and never through a mapping, is not copied any further.
const MAX_WRITTEN_BYTES: u64 = 64 << 20;

/// All of a mount's baselines.
pub struct Baselines {
    pub folder: Folder,
    /// The room that they take.
    bytes: AtomicU64,
}

impl Baselines {
    pub fn new(folder: Folder) -> Self {
        Self { folder, bytes: AtomicU64::new(0) }
    }
}

/// Pages that the kernel has written back.
pub struct Dirty {
    pub offset: u64,
    pub bytes: Buffer,
    pub original: Original,
    /// Whether blocks that have no original are taken to have been as they are in the file now.
    pub is_trusted: bool,
    /// The data version at which the oldest of them was read.
    pub read_at: u64,
    pub _share: Share,
}

/// What the owner is told of a file's pages with a change to its locks.
pub struct LockReport {
    pub pages: MappedPages,
    /// The write-backs that it covers, to be passed to [`Pages::settle`] once they no longer matter.
    pub write_backs: u64,
}

/// Whether the kernel's pages are being copied to a baseline.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Copying {
    /// The file has no handle through which it could be mapped for writing.
    #[default]
    Unneeded,
    On,
    /// It took too much room, or failed. The next write-back starts it again.
    Stopped,
}

/// What is known of the kernel's pages of one open file.
#[derive(Default)]
pub struct Pages {
    /// The data version that they agree with. `None` while no handle could read them.
    pub agreed: Option<u64>,
    /// From this version up to `agreed`, only this mount has changed the file.
    alone_since: u64,
    /// No page is older than this version.
    pub oldest: u64,
    /// The size at the first open or the last invalidation, or any smaller one that the kernel has had since.
    pub size: u64,
    /// Whether the kernel may still have an older size than that of the first open.
    pub is_size_untold: bool,
    pub copying: Copying,
    pub baseline: Option<Baseline>,
    baseline_bytes: u64,
    /// How much has been written with `write` since the baseline was last emptied.
    pub written_bytes: u64,
    /// Whether the kernel has dropped the pages that it had before the copying began.
    pub has_begun: bool,
    /// The pages may be from a client that kept no baselines, whose mappings must go on working until they are dropped.
    pub is_inherited: bool,
    /// Whether there are any that a mapping could have changed.
    pub may_be_dirty: bool,
    /// During a purge: what the kernel has got since it began.
    pub refilled: Option<Ranges>,
    pub wants_purge: bool,
    /// How many write-backs there have been, and how many of them no longer bear on the file's locks.
    pub write_backs: u64,
    settled_write_backs: u64,
    /// Whether a conflict has been reported since the file was opened.
    pub is_reported: bool,
}

impl Pages {
    /// Notes that the kernel has no page from before this version.
    pub fn catch_up(&mut self, data_version: u64) {
        self.agreed = self.agreed.max(Some(data_version));
        self.alone_since = self.alone_since.max(data_version);
    }

    /// Notes this mount's own change, which its kernel knows of.
    pub fn advance(&mut self, attr: &Attr) {
        if self.agreed.is_some_and(|agreed| agreed + 1 == attr.data_version) {
            self.agreed = Some(attr.data_version);
        }
    }

    /// Notes a size that the kernel may take in place of a larger one.
    pub fn note_size(&mut self, size: u64) {
        self.size = self.size.min(size);
    }

    pub fn is_mapped(&self) -> bool {
        self.write_backs > 0
    }

    /// The latest data version at which a page that was read at `read_at` is known to have been as in the file.
    pub fn unchanged_since(&self, read_at: u64) -> u64 {
        if read_at >= self.alone_since { read_at.max(self.agreed.unwrap_or(0)) } else { read_at }
    }

    /// What to tell the owner with a change to the file's locks.
    /// `is_purged` is whether the kernel has just written back what it had.
    pub fn for_lock(&self, is_purged: bool) -> LockReport {
        if (self.may_be_dirty || self.is_mapped()) && !is_purged {
            LockReport { pages: MappedPages::Unchecked, write_backs: 0 }
        } else if self.write_backs > self.settled_write_backs {
            LockReport { pages: MappedPages::Written, write_backs: self.write_backs }
        } else {
            LockReport { pages: MappedPages::Clean, write_backs: 0 }
        }
    }

    pub fn settle(&mut self, write_backs: u64) {
        self.settled_write_backs = self.settled_write_backs.max(write_backs);
    }

    /// Forgets the baseline outside these ranges. A baseline that fails to do so is removed.
    pub fn keep_only(&mut self, baselines: &Baselines, inode: InodeId, kept: &Ranges) {
        if self.baseline.take_if(|baseline| baseline.keep_only(kept).is_err()).is_some() {
            baselines.folder.remove(inode);
        }
        baselines.bytes.fetch_sub(std::mem::take(&mut self.baseline_bytes), Ordering::Relaxed);
        self.written_bytes = 0;
    }

    /// Applies a change to the baseline, if one is being kept. `change` returns how much room it took.
    pub fn copy(
        &mut self,
        baselines: &Baselines,
        inode: InodeId,
        change: impl FnOnce(&Baseline) -> io::Result<u64>,
    ) {
        if self.copying != Copying::On {
            return;
        }
        let baseline = match self.baseline.take() {
            Some(baseline) => Ok(baseline),
            None => baselines.folder.create(inode),
        };
        let must_stop = match baseline.and_then(|baseline| change(self.baseline.insert(baseline))) {
            Ok(bytes) => {
                self.baseline_bytes += bytes;
                let total = baselines.bytes.fetch_add(bytes, Ordering::Relaxed);
                let is_large = total > MAX_BASELINE_BYTES && self.baseline_bytes > SMALL_BASELINE_BYTES;
                self.wants_purge |= is_large && self.is_mapped();
                !self.is_mapped() && (is_large || self.written_bytes > MAX_WRITTEN_BYTES)
            }
            Err(error) => {
                tracing::debug!(%inode, %error, "cannot keep a copy of the kernel's pages");
                true
            }
        };
        if must_stop {
            self.copying = Copying::Stopped;
            self.keep_only(baselines, inode, &Ranges::default());
        }
    }

    /// Removes the baseline of a file that is no longer open.
    pub fn remove_baseline(&mut self, baselines: &Baselines, inode: InodeId) {
        if self.baseline.take().is_some() {
            baselines.bytes.fetch_sub(std::mem::take(&mut self.baseline_bytes), Ordering::Relaxed);
            baselines.folder.remove(inode);
        }
    }

    /// Notes that the kernel has got pages in this range.
    pub fn note_filled(&mut self, range: &Range<u64>) {
        self.may_be_dirty = self.copying != Copying::Unneeded;
        if let Some(refilled) = &mut self.refilled {
            refilled.add(range.start / BLOCK_BYTES * BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES));
        }
    }
}
