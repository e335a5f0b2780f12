//! What a mount knows of its kernel's page cache.
//!
//! FUSE reports neither `mmap` nor a write fault: a mapping shows only when the kernel writes back whole pages. So
//! for every file that is open for reading and writing, the mount keeps a [`baseline`] of the pages that the kernel
//! has. Written-back pages are committed whole if no other mount has written to them since they were read, and
//! otherwise only their changed bytes are [`merge`]d in. [`follow`] has the kernel drop what other mounts overwrite.
//!
//! The invariant is that a write-back never replaces a byte that the mapping did not change. Where a baseline is
//! lacking and a merge is needed, the write fails instead. The cost is one more copy of what such files move through
//! the page cache, up to [`MAX_BASELINE_BYTES`] for a mount.

mod baseline;
mod follow;
mod merge;

use std::{
    fmt, io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_core::{
    buffer::{Budget, Buffer, Share},
    ids::InodeId,
    ranges::Ranges,
};
use millrace_protocol::{inode::Attr, metadata::MappedPages};

pub use self::baseline::Folder as BaselineFolder;
use self::baseline::{BLOCK_BYTES, Baseline, Original};
pub(super) use self::merge::Dirty;
use super::{FileSystem, Opened, handles::OpenFile, journal::Fact};
use crate::error::{Error, Result};

/// When a mount's baselines have taken this much, the larger ones are emptied as they grow.
const MAX_BASELINE_BYTES: u64 = 4 << 30;
const SMALL_BASELINE_BYTES: u64 = 1 << 20;
/// A file that is written this much with `write`, and never through a mapping, is not copied any further.
const MAX_WRITTEN_BYTES: u64 = 64 << 20;
/// For written-back pages and their originals, until they are committed.
const DIRTY_BUDGET_BYTES: u32 = 64 << 20;

/// The kernel that a file system is mounted in.
#[async_trait]
pub trait Kernel: Send + Sync {
    /// Has it drop a file's cached pages. Returns once the changed ones have been written back to the file system.
    ///
    /// It must then take the file to have at least `least_size` bytes. A page fault, a write-back and `sendfile` all
    /// stop at the size that it has, and never ask for it.
    async fn invalidate(&self, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()>;

    /// Tells the mount's users why a program there has had an error.
    fn report(&self, inode: InodeId, conflict: &Conflict);
}

/// A use of a mapped file that cannot work between mounts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Conflict {
    SameByte {
        offset: u64,
    },
    /// The page has no baseline.
    SamePage {
        offset: u64,
    },
    SharedMemory {
        client: String,
    },
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SameByte { offset } => write!(
                f,
                "a mapping here and a program on another mount both changed byte {offset}, so the mapping's writes were refused"
            ),
            Self::SamePage { offset } => write!(
                f,
                "a mapping here and a program on another mount both wrote to the page at byte {offset}, and this node had no copy to merge them by, so the mapping's writes were refused"
            ),
            Self::SharedMemory { client } => write!(
                f,
                "a program on the mount {client} uses it as shared memory, as SQLite in WAL mode and LMDB do, so its locks are refused here"
            ),
        }
    }
}

pub(super) struct PageCache {
    kernel: Arc<dyn Kernel>,
    folder: BaselineFolder,
    baseline_bytes: AtomicU64,
    dirty_budget: Budget,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Copying {
    /// The file has no handle through which it could be mapped for writing.
    #[default]
    Unneeded,
    On,
    /// It took too much room, or failed. The next write-back starts it again.
    Stopped,
}

/// What is known of the kernel's pages of one open file.
#[derive(Default)]
pub(super) struct Pages {
    /// The data version that they agree with. `None` while no handle could read them.
    pub agreed: Option<u64>,
    /// From this version up to `agreed`, only this mount has changed the file.
    alone_since: u64,
    /// No page is older than this version.
    oldest: u64,
    /// The size at the first open or the last invalidation, or any smaller one that the kernel has had since.
    size: u64,
    /// Whether the kernel may still have an older size than that of the first open.
    is_size_untold: bool,
    copying: Copying,
    baseline: Option<Baseline>,
    baseline_bytes: u64,
    written_bytes: u64,
    /// Whether the kernel has dropped the pages that it had before the copying began.
    has_begun: bool,
    /// The pages may be from a client that kept no baselines, whose mappings must go on working until they are dropped.
    is_inherited: bool,
    /// Whether there are any that a mapping could have changed.
    may_be_dirty: bool,
    /// During a purge: what the kernel has got since it began.
    refilled: Option<Ranges>,
    wants_purge: bool,
    /// How many write-backs there have been, and how many of them no longer bear on the file's locks.
    write_backs: u64,
    settled_write_backs: u64,
    is_reported: bool,
}

impl Pages {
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

    /// What to tell the owner with a change to the file's locks, and what to `settle` once it no longer matters.
    /// `is_purged` is whether the kernel has just written back what it had.
    pub fn for_lock(&self, is_purged: bool) -> (MappedPages, u64) {
        if (self.may_be_dirty || self.is_mapped()) && !is_purged {
            (MappedPages::Unchecked, 0)
        } else if self.write_backs > self.settled_write_backs {
            (MappedPages::Written, self.write_backs)
        } else {
            (MappedPages::Clean, 0)
        }
    }

    pub fn settle(&mut self, write_backs: u64) {
        self.settled_write_backs = self.settled_write_backs.max(write_backs);
    }

    fn keep_only(&mut self, cache: &PageCache, inode: InodeId, kept: &Ranges) {
        if self.baseline.take_if(|baseline| baseline.keep_only(kept).is_err()).is_some() {
            cache.folder.remove(inode);
        }
        cache.baseline_bytes.fetch_sub(std::mem::take(&mut self.baseline_bytes), Ordering::Relaxed);
        self.written_bytes = 0;
    }

    /// `change` returns how much room it took.
    fn copy(&mut self, cache: &PageCache, inode: InodeId, change: impl FnOnce(&Baseline) -> io::Result<u64>) {
        if self.copying != Copying::On {
            return;
        }
        let baseline = match self.baseline.take() {
            Some(baseline) => Ok(baseline),
            None => cache.folder.create(inode),
        };
        let must_stop = match baseline.and_then(|baseline| change(self.baseline.insert(baseline))) {
            Ok(bytes) => {
                self.baseline_bytes += bytes;
                let total = cache.baseline_bytes.fetch_add(bytes, Ordering::Relaxed);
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
            self.keep_only(cache, inode, &Ranges::default());
        }
    }

    fn note_filled(&mut self, range: &Range<u64>) {
        self.may_be_dirty = self.copying != Copying::Unneeded;
        if let Some(refilled) = &mut self.refilled {
            refilled.add(range.start / BLOCK_BYTES * BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES));
        }
    }
}

impl FileSystem {
    /// To be called before the first request.
    pub fn use_page_cache(self: &Arc<Self>, kernel: Arc<dyn Kernel>, folder: BaselineFolder) {
        let restored: Vec<_> = self.table.lock().handles.values().cloned().collect();
        for handle in restored.iter().filter(|handle| handle.writable) {
            let mut pages = handle.file.pages.lock();
            pages.baseline = folder.open(handle.file.inode);
            pages.is_inherited = pages.baseline.is_none();
            pages.copying = Copying::On;
            pages.may_be_dirty = true;
            // Nothing says how much room the baseline takes, or that it is whole.
            pages.wants_purge = true;
        }
        let dirty_budget = Budget::new(DIRTY_BUDGET_BYTES);
        let _ = self.page_cache.set(PageCache { kernel, folder, baseline_bytes: 0.into(), dirty_budget });
        tokio::spawn(follow::run(Arc::downgrade(self)));
    }

    /// Notes that a new handle can read through the kernel's cache, and decides whether that may keep its pages.
    pub fn note_readable(&self, opened: &mut Opened) {
        let Ok(handle) = self.handle(opened.handle) else { return };
        let mut pages = handle.file.pages.lock();
        if pages.agreed.is_none() {
            pages.catch_up(opened.attr.data_version);
            pages.oldest = opened.attr.data_version;
            pages.size = opened.attr.size;
            pages.is_size_untold = true;
        }
        // The owner may have told of a change when the file was not yet among those that this mount lists.
        if opened.answers != self.follow_answers.load(Ordering::SeqCst) {
            opened.unchanged = false;
            *handle.checked_until.lock() = Some(tokio::time::Instant::now());
        }
        if handle.writable {
            opened.unchanged &= pages.has_begun;
            if pages.copying == Copying::Unneeded {
                pages.copying = Copying::On;
            }
        }
    }

    /// A read whose bytes go into the kernel's cache.
    pub async fn read_pages(self: &Arc<Self>, handle: u64, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let opened = self.handle(handle)?;
        let file = &opened.file;
        let data_version = file.reads.lock().data_version;
        let parts = self.read(handle, offset, len).await?;
        let Some(cache) = self.page_cache.get() else { return Ok(parts) };
        let range = offset..offset + u64::from(len);
        let mut pages = file.pages.lock();
        pages.has_begun |= opened.writable;
        let end = offset + parts.iter().map(Bytes::len).sum::<usize>() as u64;
        if end < range.end {
            pages.note_size(end);
        }
        pages.note_filled(&range);
        pages.copy(cache, file.inode, |baseline| {
            let mut at = offset;
            let mut room = 0;
            for part in &parts {
                room += baseline.write(at, part)?;
                at += part.len() as u64;
            }
            // Past the end of the file, the kernel's last page has zeros.
            if at < range.end {
                baseline.zero(at..range.end)?;
            }
            baseline.stamp(range, data_version).and(Ok(room))
        });
        Ok(parts)
    }

    /// Notes a write that has been accepted, and that the kernel has also put into its cache.
    pub fn note_written_through(&self, handle: u64, offset: u64, bytes: &[u8]) {
        let Some((cache, handle)) = self.page_cache.get().zip(self.handle(handle).ok()) else { return };
        let file = &handle.file;
        let data_version = file.reads.lock().data_version;
        let range = offset..offset + bytes.len() as u64;
        let mut pages = file.pages.lock();
        pages.written_bytes += bytes.len() as u64;
        pages.note_filled(&range);
        pages.copy(cache, file.inode, |baseline| {
            let room = baseline.write(offset, bytes)?;
            baseline.stamp(range, data_version).and(Ok(room))
        });
    }

    /// Notes a truncation or a hole, for which the kernel zeroes the parts of pages that it keeps.
    pub(super) fn note_zeroed(&self, file: &OpenFile, range: Range<u64>) {
        let mut pages = file.pages.lock();
        if let Some(cache) = self.page_cache.get().filter(|_| pages.baseline.is_some()) {
            pages.copy(cache, file.inode, |baseline| baseline.zero(range).and(Ok(0)));
        }
    }

    pub(super) async fn dirty_share(&self, len: usize) -> Result<Share> {
        let cache = self.page_cache.get().ok_or(Error::from_errno(libc::EINVAL))?;
        Ok(cache.dirty_budget.take(2 * len).await)
    }

    /// Pairs written-back pages with what they were before, and makes them the baseline.
    pub(super) fn note_written_back(
        &self,
        file: &OpenFile,
        offset: u64,
        bytes: &[u8],
        share: Share,
    ) -> Dirty {
        let mut pages = file.pages.lock();
        let original =
            pages.baseline.as_ref().and_then(|baseline| baseline.original(offset, bytes.len()).ok());
        let original = original.unwrap_or_else(|| Original {
            bytes: vec![0; bytes.len()],
            versions: vec![None; bytes.len().div_ceil(BLOCK_BYTES as usize)],
        });
        let read_at =
            original.versions.iter().map(|version| version.unwrap_or(pages.oldest)).min().unwrap_or(0);
        pages.write_backs += 1;
        if pages.copying != Copying::On {
            pages.copying = Copying::On;
            pages.wants_purge = true;
        }
        if let Some(cache) = self.page_cache.get() {
            pages.copy(cache, file.inode, |baseline| baseline.write(offset, bytes));
        }
        let is_trusted = pages.is_inherited;
        Dirty { offset, bytes: Buffer::copy_of(bytes), original, is_trusted, read_at, _share: share }
    }

    async fn invalidate(&self, file: &OpenFile, ranges: &Ranges, least_size: u64) -> Result<()> {
        let Some(cache) = self.page_cache.get() else { return Ok(()) };
        let dropped = self.pool.in_time(cache.kernel.invalidate(file.inode, ranges, least_size)).await?;
        dropped.map_err(|error| Error::Unwritable(format!("the kernel's pages: {error}")))
    }

    /// Has the kernel write back and drop all of the file's pages, if a mapping could have changed any.
    pub(super) async fn purge(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        if !file.pages.lock().may_be_dirty {
            return Ok(());
        }
        let fs = self.clone();
        let file = file.clone();
        // As a task, since the caller may be dropped.
        let purge = tokio::spawn(async move {
            let _turn = file.purging.lock().await;
            let agreed = {
                let mut pages = file.pages.lock();
                pages.refilled = Some(Ranges::default());
                pages.agreed.unwrap_or(0)
            };
            let outcome = fs.invalidate(&file, &Ranges::everything(), 0).await;
            let mut pages = file.pages.lock();
            let refilled = pages.refilled.take().unwrap_or_default();
            if let Some(cache) = fs.page_cache.get().filter(|_| outcome.is_ok()) {
                pages.keep_only(cache, file.inode, &refilled);
                pages.may_be_dirty = !refilled.is_empty();
                pages.is_inherited = false;
                pages.oldest = agreed;
            }
            outcome
        });
        purge.await.map_err(|error| Error::Unwritable(error.to_string()))?
    }

    pub(super) fn purge_if_wanted(self: &Arc<Self>, file: &Arc<OpenFile>) {
        let mut pages = file.pages.lock();
        if pages.wants_purge && pages.refilled.is_none() {
            pages.wants_purge = false;
            let fs = self.clone();
            let file = file.clone();
            tokio::spawn(async move { fs.purge(&file).await });
        }
    }

    /// For a file that is no longer open.
    pub(super) fn forget_pages(&self, pages: &mut Pages, inode: InodeId) {
        pages.copying = Copying::Unneeded;
        if let Some(cache) = self.page_cache.get().filter(|_| pages.baseline.take().is_some()) {
            cache.baseline_bytes.fetch_sub(std::mem::take(&mut pages.baseline_bytes), Ordering::Relaxed);
            cache.folder.remove(inode);
        }
    }

    /// Lets a successor keep the kernel's pages. After a crash it has them dropped.
    pub fn record_cached_files(&self) -> Result<()> {
        self.cached_files().into_iter().try_for_each(|file| {
            self.journal.record(Fact::Cached { inode: file.inode, data_version: file.data_version })
        })
    }

    /// Reports the conflict, once for each time that the file is opened, and returns the program's error.
    pub(super) fn report(&self, file: &OpenFile, conflict: Conflict) -> Error {
        let is_new = !std::mem::replace(&mut file.pages.lock().is_reported, true);
        if let Some(cache) = self.page_cache.get().filter(|_| is_new) {
            cache.kernel.report(file.inode, &conflict);
        }
        match conflict {
            Conflict::SharedMemory { .. } => Error::from_errno(libc::ENOLCK),
            _ => Error::Unwritable(format!("inode {}: {conflict}", file.inode)),
        }
    }
}
