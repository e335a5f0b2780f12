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
//! # Read-ahead
//!
//! The kernel's read-ahead is too short to keep a stripe's drives busy, and direct I/O has none. Reads are therefore
//! sorted into *streams*, so that several readers of one file do not disturb each other:
//!
//! ```text
//!            read           fetched, or on its way
//! ──────────────────────┬───┬───────┬───────┬───────┬────────
//!                       │   │ chunk │ chunk │ chunk │
//! ──────────────────────┴───┴───────┴───────┴───────┴────────
//!                      next                     fetched_to
//! ```
//!
//! Once a stream has read 512 KiB, it is fetched ahead by twice what it has read, up to 32 MiB. Each chunk of 1 MiB has
//! a task of its own. A read takes slices of a chunk's buffers, with no copy. The chunk is dropped when all of it has
//! been read, or after 3 s without a read.
//!
//! # Invariants
//!
//! - Bytes are taken for a hole only within the range that their map page describes. That a gap between extents is a
//!   hole, and not a lost extent, is for the owner to check.
//! - A chunk serves only reads whose map page is of the chunk's data version.
//! - Read-ahead never fails a read, and never waits for memory. If a chunk failed, or the client's read-ahead budget had
//!   no room for it, the read fetches its own bytes.
//! - A cached map page is not trusted to say that a read begins past the end of the file.
//!
//! # Trade-offs
//!
//! There is no cache of data here, since the kernel has one: a range that is read twice is fetched twice. A reader that
//! stops early has wasted up to twice what it read. Read-ahead stops at the end of a map page, so a stream through a
//! file of many small extents pauses at each page. A long read that meets another mount's commit may return bytes
//! from both before and after it.

use std::{collections::btree_map::Entry, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::FutureExt;
use millrace_core::buffer::Share;
use millrace_protocol::metadata::{Page, Query};
use tokio::time::Instant;

use super::{
    Context, FileSystem,
    extents::{extents_within, fetch},
    state::{CHUNK_BYTES, Chunk, Handle, OpenFile, Reads},
};
use crate::{
    error::{Error, Result},
    parts::slice,
};

/// The size of the blocks in which `seek` finds holes.
const HOLE_BYTES: u64 = 4096;
/// How often a read follows a file that keeps being rewritten under it.
const MAX_REFRESHES: usize = 16;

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
        let handle = self.handle(handle)?;
        self.note_read(&handle);
        let file = handle.file.clone();
        // A failure is for the writers' handles to report.
        let _ = self.flush_batches(&file).await;
        self.check_attributes(&handle).await?;

        match self.read_locally(&file, offset, len).await? {
            Some(parts) => Ok(parts),
            None => self.read_from_pool(&file, offset, len).await,
        }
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

    /// Reads a range in steps, each of which is within one map page and one chunk.
    async fn read_from_pool(&self, file: &OpenFile, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let mut parts = Vec::new();
        let mut at = offset;
        let end = offset.saturating_add(len.into());
        let mut refreshes = 0;
        while at < end {
            // Before saying that nothing is there, ask: another client may have appended.
            let cached = file.reads.lock().page(at).filter(|page| offset < page.attr.size);
            let page = match cached {
                Some(page) => page,
                None => self.load_page(file, at).await?,
            };
            let stop = end.min(page.end).min(page.attr.size).min((at + 1).next_multiple_of(CHUNK_BYTES));
            if stop <= at {
                break;
            }

            match self.read_within_chunk(file, &page, at, stop).await {
                Ok(bytes) => {
                    parts.extend(bytes);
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
        Ok(parts)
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

    /// Takes a range from its chunk if that has been fetched ahead, and otherwise fetches only the range.
    async fn read_within_chunk(
        &self,
        file: &OpenFile,
        page: &Arc<Page>,
        start: u64,
        end: u64,
    ) -> Result<Vec<Bytes>> {
        let base = start - start % CHUNK_BYTES;
        debug_assert!(start < end && end - base <= CHUNK_BYTES);
        let fetched_ahead = {
            let mut reads = file.reads.lock();
            if reads.data_version == page.attr.data_version {
                self.read_ahead(&mut reads, page, start, end - start);
                reads.consume(base, end - start)
            } else {
                None
            }
        };

        if let Some(parts) = fetched_ahead
            && let Ok(parts) = parts.await
        {
            return Ok(slice(&parts, (start - base) as usize, (end - start) as usize));
        }
        fetch(&self.pool, page, start, end).await
    }

    /// Notes a read, and starts to fetch the chunks ahead of it, as far as `page` and the read-ahead budget reach.
    fn read_ahead(&self, reads: &mut Reads, page: &Arc<Page>, offset: u64, len: u64) {
        let Range { mut start, end: until } = reads.follow(offset, len);
        while start < until {
            let end = (start + CHUNK_BYTES).min(page.attr.size);
            if let Entry::Vacant(vacant) = reads.chunks.entry(start) {
                if end > page.end {
                    break;
                }
                let Some(share) = self.pool.read_ahead_budget.try_take((end - start) as usize) else { break };
                vacant.insert(self.fetch_chunk(page, start, end, share));
            }
            start += CHUNK_BYTES;
        }
        reads.note_fetched_to(start);
    }

    /// Starts a chunk's task. The share is given back only when the task has ended and the chunk has been dropped.
    fn fetch_chunk(&self, page: &Arc<Page>, start: u64, end: u64, share: Share) -> Chunk {
        let pool = self.pool.clone();
        let page = page.clone();
        let share = Arc::new(share);
        let while_fetching = share.clone();
        let task = tokio::spawn(async move {
            let parts = fetch(&pool, &page, start, end).await;
            drop(while_fetching);
            parts
        });

        let parts = task.map(|joined| joined.unwrap_or_else(|error| Err(Error::reader_crashed(error))));
        Chunk { parts: parts.boxed().shared(), unread: end - start, touched: Instant::now(), _share: share }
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
