//! What a mount knows of its kernel's page cache.
//!
//! FUSE reports neither `mmap` nor a write fault: a mapping shows only when the kernel writes back whole pages. So
//! for every file that is open for reading and writing, the mount keeps a *baseline* of the pages that the kernel
//! has. Written-back pages are committed whole if no other mount has written to them since they were read, and
//! otherwise only their changed bytes are [`merge`]d in. [`follow`] has the kernel drop what other mounts overwrite.
//!
//! The invariant is that a write-back never replaces a byte that the mapping did not change. Where a baseline is
//! lacking and a merge is needed, the write fails instead. The cost is one more copy of what such files move through
//! the page cache, up to 4 GiB for a mount.

mod follow;
mod merge;

use std::{
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering},
};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_core::{
    budget::{Budget, Share},
    buffer::Buffer,
    ids::InodeId,
    ranges::Ranges,
};

use super::{
    FileSystem, KernelNames, Opened,
    journal::Fact,
    state::{BLOCK_BYTES, BaselineFolder, Baselines, Copying, Dirty, OpenFile, Original, Pages},
};
use crate::error::{Conflict, Error, Result, Unwritable};

/// For written-back pages and their originals, until they are committed.
const DIRTY_BUDGET_BYTES: usize = 64 << 20;

/// The kernel that a file system is mounted in.
#[async_trait]
pub trait Kernel: KernelNames {
    /// Has it drop a file's cached pages. Returns once the changed ones have been written back to the file system.
    ///
    /// It must then take the file to have at least `least_size` bytes. A page fault, a write-back and `sendfile` all
    /// stop at the size that it has, and never ask for it.
    async fn invalidate(&self, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()>;

    /// Tells the mount's users why a program there has had an error.
    fn report(&self, inode: InodeId, conflict: &Conflict);
}

/// A mount's link to its kernel's page cache.
pub(super) struct PageCache {
    pub kernel: Arc<dyn Kernel>,
    baselines: Baselines,
    dirty_budget: Budget,
}

impl FileSystem {
    /// Has the mount keep a kernel's pages coherent with other mounts. It must be called before the first request.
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
        self.session.read().use_kernel(kernel.clone());
        let dirty_budget = Budget::new(DIRTY_BUDGET_BYTES);
        let _ = self.page_cache.set(PageCache { kernel, baselines: Baselines::new(folder), dirty_budget });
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
        // A native write may have come since the open looked.
        opened.unchanged &= self.table.lock().kernel_versions.contains(&opened.attr.id);
        if handle.writable {
            opened.unchanged &= pages.has_begun;
            if pages.copying == Copying::Unneeded {
                pages.copying = Copying::On;
            }
        }
    }

    /// Reads bytes that go into the kernel's cache.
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
        pages.copy(&cache.baselines, file.inode, |baseline| {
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
        let (Some(cache), Ok(handle)) = (self.page_cache.get(), self.handle(handle)) else { return };
        let file = &handle.file;
        let data_version = file.reads.lock().data_version;
        let range = offset..offset + bytes.len() as u64;
        let mut pages = file.pages.lock();
        pages.written_bytes += bytes.len() as u64;
        pages.note_filled(&range);
        pages.copy(&cache.baselines, file.inode, |baseline| {
            let room = baseline.write(offset, bytes)?;
            baseline.stamp(range, data_version).and(Ok(room))
        });
    }

    /// Notes a truncation or a hole, for which the kernel zeroes the parts of pages that it keeps.
    pub(super) fn note_zeroed(&self, file: &OpenFile, range: Range<u64>) {
        let mut pages = file.pages.lock();
        if let Some(cache) = self.page_cache.get()
            && pages.baseline.is_some()
        {
            pages.copy(&cache.baselines, file.inode, |baseline| baseline.zero(range).and(Ok(0)));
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
            pages.copy(&cache.baselines, file.inode, |baseline| baseline.write(offset, bytes));
        }
        let is_trusted = pages.is_inherited;
        Dirty { offset, bytes: Buffer::copy_of(bytes), original, is_trusted, read_at, _share: share }
    }

    pub(super) async fn invalidate(&self, file: &OpenFile, ranges: &Ranges, least_size: u64) -> Result<()> {
        let Some(cache) = self.page_cache.get() else { return Ok(()) };
        let dropped = self.pool.in_time(cache.kernel.invalidate(file.inode, ranges, least_size)).await?;
        dropped.map_err(|error| {
            Error::Unwritable(Unwritable::KernelPages { inode: file.inode, cause: error.to_string() })
        })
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
            if let Some(cache) = fs.page_cache.get()
                && outcome.is_ok()
            {
                pages.keep_only(&cache.baselines, file.inode, &refilled);
                pages.may_be_dirty = !refilled.is_empty();
                pages.is_inherited = false;
                pages.oldest = agreed;
            }
            outcome
        });
        purge.await.map_err(Error::writer_crashed)?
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

    /// Stops copying the pages of a file that is no longer open.
    pub(super) fn forget_pages(&self, pages: &mut Pages, inode: InodeId) {
        pages.copying = Copying::Unneeded;
        if let Some(cache) = self.page_cache.get() {
            pages.remove_baseline(&cache.baselines, inode);
        }
    }

    /// Lets a successor keep the kernel's pages. After a crash it has them dropped.
    pub fn record_cached_files(&self) -> Result<()> {
        for file in self.cached_files() {
            self.journal.record(Fact::Cached { inode: file.inode, data_version: file.data_version })?;
        }
        Ok(())
    }

    /// Reports the conflict, once for each time that the file is opened, and returns the program's error.
    pub(super) fn report(&self, file: &OpenFile, conflict: Conflict) -> Error {
        let is_new = !std::mem::replace(&mut file.pages.lock().is_reported, true);
        if let Some(cache) = self.page_cache.get()
            && is_new
        {
            cache.kernel.report(file.inode, &conflict);
        }
        match conflict {
            Conflict::SharedMemory { .. } => Error::from_errno(libc::ENOLCK),
            _ => Error::Unwritable(Unwritable::Conflict { inode: file.inode, conflict }),
        }
    }
}
