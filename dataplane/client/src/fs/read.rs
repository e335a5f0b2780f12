//! Reading files.
//!
//! A read first waits for this mount's buffered writes to the file to commit, so it never merges buffers with stored
//! bytes. If the node's local tier has the file, the read is served from there. Otherwise it takes two steps: the
//! volume's owner says where the bytes are, and the targets send them.
//!
//! # Map pages
//!
//! The owner answers with a *map page*: the file's attributes, a bounded number of its extents from some offset on, and
//! their blobs. An open file caches its map pages, so a random read costs one round trip to a drive and none to the
//! owner. All that is cached is of one data version, and is forgotten when attributes of a later one are seen.
//!
//! Blobs never change, so a stale map page gives either the bytes of its own version or, once its blobs have been
//! deleted, an error. After an error, the read asks for the page again, and goes on only if the extents are different.
//!
//! # Caches
//!
//! A read takes what it can from the chunks that [read-ahead](super::read_ahead) has fetched, and fetches the rest
//! itself. Bytes that are read again are the business of the kernel's page cache. A handle that passes that cache by
//! cannot change its mind, so for such handles the file has a *reread cache*, which keeps what is read a second time.
//!
//! # Invariants
//!
//! - Bytes are taken for a hole only within the range that their map page describes. That a gap between extents is a
//!   hole, and not a lost extent, is for the owner to check.
//! - A chunk serves only reads whose map page is of the chunk's data version, and the reread cache takes only bytes
//!   whose map pages are of its own.
//! - A cached map page is not trusted to say that a read begins past the end of the file.
//!
//! # Trade-offs
//!
//! A long read that meets another mount's commit may return bytes from both before and after it.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use millrace_core::buffer::PAGE_BYTES;
use millrace_protocol::{
    inode::Attr,
    metadata::{Page, Query},
};
use tokio::time::Instant;

use super::{
    Context, FileSystem,
    extents::{extents_within, fetch},
    state::{Handle, OpenFile, Step},
};
use crate::{
    error::{Error, Result},
    parts::slice,
};

/// The size of the blocks in which `seek` finds holes.
const HOLE_BYTES: u64 = 4096;
/// A smaller file passes the page cache by only while it is appended to, and is not worth its share of memory.
const LEAST_REREAD_BYTES: u64 = 32 << 20;
/// How often a read follows a file that keeps being rewritten under it.
const MAX_REFRESHES: usize = 16;

/// The bytes of a read from the pool.
pub(super) struct FromPool {
    pub parts: Vec<Bytes>,
    /// The data version that all of them are of, unless the file changed meanwhile.
    data_version: Option<u64>,
}

impl FileSystem {
    /// Asks for the map page that begins at `offset`, and caches it.
    async fn load_page(&self, file: &OpenFile, offset: u64) -> Result<Arc<Page>> {
        let page =
            file.session.query(&mut Context::default(), Query::Map { inode: file.inode, offset }).await?;
        Ok(file.reads.lock().add_page(offset, page))
    }

    /// A map page that describes the byte at `offset`, from the cache if it has one.
    pub(super) async fn page_at(&self, file: &OpenFile, offset: u64) -> Result<Arc<Page>> {
        let cached = file.reads.lock().page(offset);
        match cached {
            Some(page) => Ok(page),
            None => self.load_page(file, offset).await,
        }
    }

    /// Reads a range of a file. The result is short only where the file ends.
    pub async fn read(self: &Arc<Self>, handle: u64, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let file = self.begin_read(handle).await?;
        match self.read_locally(&file, offset, len).await? {
            Some(parts) => Ok(parts),
            None => Ok(self
                .read_from_pool(&file, Some(handle), offset..offset.saturating_add(len.into()))
                .await?
                .parts),
        }
    }

    /// Does what [`read`](Self::read) does, for a reader that has no cache of its own and has not asked to go without.
    pub async fn read_and_keep(self: &Arc<Self>, handle: u64, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let file = self.begin_read(handle).await?;
        if let Some(parts) = self.read_locally(&file, offset, len).await? {
            return Ok(parts);
        }
        let range = offset..offset.saturating_add(len.into());
        match self.reread(&file, handle, range.clone()).await? {
            Some(parts) => Ok(parts),
            None => Ok(self.read_from_pool(&file, Some(handle), range).await?.parts),
        }
    }

    /// Brings what is known of a handle's file up to date, for a read.
    pub(super) async fn begin_read(self: &Arc<Self>, handle: u64) -> Result<Arc<OpenFile>> {
        let handle = self.handle(handle)?;
        self.note_read(&handle);
        let file = handle.file.clone();
        // A failure is for the writers' handles to report.
        let _ = self.flush_batches(&file).await;
        self.check_attributes(&handle).await?;
        Ok(file)
    }

    /// Fetches the file's attributes, if the kernel does not do so for this handle and the last ones have expired.
    async fn check_attributes(&self, handle: &Handle) -> Result<()> {
        if handle.checked_until.lock().is_some_and(|until| until <= Instant::now()) {
            let file = &handle.file;
            let mut context = Context::default();
            self.observe(file.session.query(&mut context, Query::GetAttr(file.inode)).await?);
            *handle.checked_until.lock() = context.cache_until;
        }
        Ok(())
    }

    /// Serves a range that has been read before, from the reread cache or by way of it. Returns `None` for any other.
    async fn reread(
        &self,
        file: &Arc<OpenFile>,
        handle: u64,
        range: Range<u64>,
    ) -> Result<Option<Vec<Bytes>>> {
        let rereads;
        let size;
        let data_version;
        {
            let mut reads = file.reads.lock();
            rereads = reads.rereads.get_or_insert_default().clone();
            size = reads.size;
            data_version = reads.data_version;
        }
        let range = range.start..range.end.min(size);
        if range.is_empty() || size < LEAST_REREAD_BYTES {
            return Ok(None);
        }
        if let Some(bytes) = rereads.get(&range) {
            return Ok(Some(vec![bytes]));
        }
        if !rereads.note_read(&range) {
            return Ok(None);
        }

        let start = range.start - range.start % PAGE_BYTES as u64;
        let end = range.end.next_multiple_of(PAGE_BYTES as u64).min(size);
        let read = self.read_from_pool(file, Some(handle), start..end).await?;
        let len: usize = read.parts.iter().map(Bytes::len).sum();
        if read.data_version != Some(data_version) || len as u64 != end - start {
            return Ok(None);
        }
        rereads.put(start, &read.parts);
        Ok(Some(slice(&read.parts, (range.start - start) as usize, (range.end - range.start) as usize)))
    }

    /// Whether the file is still as a cached map page describes it. A cache grant answers that with no request.
    async fn is_current(&self, file: &OpenFile, page: &Page) -> Result<bool> {
        let attr: Attr = file.session.query(&mut Context::default(), Query::GetAttr(file.inode)).await?;
        Ok(attr.data_version == page.attr.data_version)
    }

    /// Reads a range in steps, each of which is within one map page, and within one chunk or none. It is read ahead of
    /// only if it names its `handle`.
    pub(super) async fn read_from_pool(
        &self,
        file: &Arc<OpenFile>,
        handle: Option<u64>,
        range: Range<u64>,
    ) -> Result<FromPool> {
        let mut read = FromPool { parts: Vec::new(), data_version: None };
        let mut at = range.start;
        let mut refreshes = 0;
        while at < range.end {
            let cached = file.reads.lock().page(at);
            let page = match cached {
                // Before saying that nothing is there, ask: another client may have appended.
                Some(page) if range.start < page.attr.size || self.is_current(file, &page).await? => page,
                _ => self.load_page(file, at).await?,
            };
            let is_uniform = at == range.start || read.data_version == Some(page.attr.data_version);
            read.data_version = is_uniform.then_some(page.attr.data_version);
            let end = range.end.min(page.attr.size);
            if end <= at {
                break;
            }

            let mut step = Step { end: end.min(page.end), fetched: None };
            {
                let mut reads = file.reads.lock();
                if reads.data_version == page.attr.data_version {
                    if let Some(handle) = handle.filter(|_| at == range.start && refreshes == 0) {
                        self.read_ahead(file, &mut reads, handle, at..end);
                    }
                    step = reads.take(at..step.end);
                }
            }

            let stop = step.end;
            match self.read_step(&page, at, step).await {
                Ok(bytes) => {
                    read.parts.extend(bytes);
                    at = stop;
                }
                // The blob may have been deleted since, by an overwrite or by compaction.
                Err(error) => {
                    file.reads.lock().forget_pages();
                    let fresh = self.load_page(file, at).await?;
                    refreshes += 1;
                    if refreshes > MAX_REFRESHES
                        || extents_within(&fresh, at, stop).eq(extents_within(&page, at, stop))
                    {
                        return Err(error);
                    }
                }
            }
        }
        Ok(read)
    }

    /// Takes a step's bytes from their chunk, or fetches them if they have none or it has failed.
    async fn read_step(&self, page: &Page, start: u64, step: Step) -> Result<Vec<Bytes>> {
        if let Some((parts, skipped)) = step.fetched
            && let Ok(parts) = parts.await
        {
            return Ok(slice(&parts, skipped as usize, (step.end - start) as usize));
        }
        fetch(&self.pool, page, start, step.end).await
    }

    /// Reads a file that never changes, for a caller that plans its own reads. The whole range is fetched at once, with
    /// no read-ahead. The result is short only where the file ends.
    pub async fn read_fixed(&self, handle: u64, mut offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let file = self.handle(handle)?.file.clone();
        let end = offset.saturating_add(len.into());
        let mut parts = Vec::new();
        while offset < end {
            let page = self.page_at(&file, offset).await?;
            let stop = end.min(page.end).min(page.attr.size);
            if stop <= offset {
                break;
            }
            parts.extend(fetch(&self.pool, &page, offset, stop).await?);
            offset = stop;
        }
        Ok(parts)
    }

    /// Where the next data, or the next hole, begins. The end of the file counts as a hole. Holes are whole blocks,
    /// as on a local disk, since programs infer a block size from them.
    pub async fn seek(self: &Arc<Self>, handle: u64, offset: u64, want_data: bool) -> Result<u64> {
        let file = self.handle(handle)?.file.clone();
        self.purge(&file).await?;
        let _ = self.flush(&file).await;
        if self.local_copy(&file).is_some_and(|spool| spool.is_backlog()) {
            let size = self.attr(&mut Context::default(), file.inode).await?.size;
            if offset >= size {
                return Err(Error::from_errno(libc::ENXIO));
            }
            // A file that has yet to drain is shown with no holes.
            return Ok(if want_data { offset } else { size });
        }

        let block_of = |offset: u64| offset - offset % HOLE_BYTES;
        let mut at = block_of(offset);
        loop {
            let page = self.load_page(&file, at).await?;
            if offset >= page.attr.size || (want_data && page.extents.is_empty()) {
                return Err(Error::from_errno(libc::ENXIO));
            }
            if want_data {
                return Ok(offset.max(block_of(page.extents[0].offset)));
            }
            for extent in &page.extents {
                if block_of(extent.offset) <= at {
                    at = extent.end().next_multiple_of(HOLE_BYTES);
                }
            }
            if at < page.end {
                return Ok(at.clamp(offset, page.attr.size));
            }
        }
    }
}
