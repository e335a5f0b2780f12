//! Reading files: a cache of their extents, and read-ahead for whoever reads in sequence.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, try_join_all},
};
use millrace_core::{buffer::Share, layout::DEFAULT_CELL_BYTES};
use millrace_protocol::{
    inode::{Attr, Extent, LocalOwnership},
    metadata::{Page, Query},
};
use tokio::time::Instant;

use super::{Context, FileSystem, handles::OpenFile};
use crate::{
    blob::reader,
    error::{Error, Result},
    pool::PoolClient,
};

const CHUNK_BYTES: u64 = DEFAULT_CELL_BYTES as u64;
const MAX_AHEAD_BYTES: u64 = 32 << 20;
/// Read-ahead starts once this much has been read in sequence.
const SEQUENTIAL_BYTES: u64 = 512 << 10;
const HOLE_BYTES: u64 = 4096;
const MAX_STREAMS: usize = 16;
const MAX_PAGES: usize = 64;
const UNUSED_AFTER: Duration = Duration::from_secs(3);
/// How often a read follows a file that keeps being rewritten under it.
const MAX_REFRESHES: usize = 16;

struct Chunk {
    parts: Shared<BoxFuture<'static, Result<Vec<Bytes>>>>,
    unread: u64,
    touched: Instant,
    _share: Arc<Share>,
}

struct Stream {
    next: u64,
    bytes_read: u64,
    fetched_to: u64,
}

/// Everything cached here is of one data version.
#[derive(Default)]
pub struct Reads {
    pub data_version: u64,
    pub size: u64,
    /// The hold that it had when it was first seen.
    pub ownership: LocalOwnership,
    /// By the offset from which each describes the file.
    pages: BTreeMap<u64, Arc<Page>>,
    chunks: BTreeMap<u64, Chunk>,
    streams: VecDeque<Stream>,
}

impl Reads {
    pub fn observe(&mut self, attr: &Attr) {
        if attr.data_version > self.data_version {
            *self = Self {
                data_version: attr.data_version,
                size: attr.size,
                ownership: attr.ownership,
                ..Self::default()
            };
        }
    }

    pub fn add_page(&mut self, offset: u64, page: Page) -> Arc<Page> {
        self.observe(&page.attr);
        let page = Arc::new(page);
        if page.attr.data_version == self.data_version {
            if self.pages.len() >= MAX_PAGES {
                self.pages.clear();
            }
            self.pages.insert(offset, page.clone());
        }
        page
    }

    fn page(&self, offset: u64) -> Option<Arc<Page>> {
        self.pages.range(..=offset).next_back().map(|(_, page)| page.clone()).filter(|page| offset < page.end)
    }

    pub fn forget_pages(&mut self) {
        self.pages.clear();
    }

    pub fn drop_unused(&mut self) {
        self.chunks.retain(|_, chunk| chunk.touched.elapsed() < UNUSED_AFTER);
    }

    /// Notes a read, and returns the range to fetch ahead of it. The kernel sends several reads of a
    /// sequence at once, so they may come a little out of order.
    fn follow(&mut self, offset: u64, len: u64) -> (u64, u64) {
        let known = self.streams.iter().position(|stream| stream.next.abs_diff(offset) <= 4 * len);
        let mut stream = known.and_then(|at| self.streams.remove(at)).unwrap_or(Stream {
            next: offset,
            bytes_read: 0,
            fetched_to: 0,
        });
        stream.next = stream.next.max(offset + len);
        stream.fetched_to = stream.fetched_to.max(stream.next.next_multiple_of(CHUNK_BYTES));
        let ahead = if stream.bytes_read >= SEQUENTIAL_BYTES {
            (2 * stream.bytes_read).min(MAX_AHEAD_BYTES)
        } else {
            0
        };
        let until = (stream.next + ahead).min(self.size);
        stream.bytes_read += len;
        self.streams.truncate(MAX_STREAMS - 1);
        self.streams.push_front(stream);
        (self.streams[0].fetched_to, until)
    }
}

pub(crate) fn zeros(mut len: u64, parts: &mut Vec<Bytes>) {
    static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; CHUNK_BYTES as usize].into());
    while len > 0 {
        parts.push(ZEROS.slice(..len.min(CHUNK_BYTES) as usize));
        len = len.saturating_sub(CHUNK_BYTES);
    }
}

pub(super) fn extents_within(page: &Page, start: u64, end: u64) -> impl Iterator<Item = Extent> {
    let first = page.extents.partition_point(|extent| extent.end() <= start);
    page.extents[first..].iter().map_while(move |extent| extent.clip(start, end))
}

/// The bytes of a range that `page` describes.
pub(super) async fn fetch(pool: &PoolClient, page: &Page, start: u64, end: u64) -> Result<Vec<Bytes>> {
    let read = async |extent: Extent| {
        let blob = page
            .blobs
            .iter()
            .find(|blob| blob.id == extent.blob && extent.blob_offset + extent.len <= blob.len);
        let blob = blob
            .ok_or_else(|| Error::Unreadable(format!("an extent that is not within blob {}", extent.blob)))?;
        Ok::<_, Error>((extent, reader::read(pool, blob, None, extent.blob_offset, extent.len).await?))
    };
    let reads: Vec<_> = extents_within(page, start, end).map(read).collect();
    let mut parts = Vec::new();
    let mut at = start;
    for (extent, bytes) in try_join_all(reads).await? {
        zeros(extent.offset - at, &mut parts);
        parts.extend(bytes);
        at = extent.end();
    }
    zeros(end - at, &mut parts);
    Ok(parts)
}

fn slice(parts: &[Bytes], mut skip: usize, mut len: usize) -> Vec<Bytes> {
    let mut kept = Vec::new();
    for part in parts {
        let start = skip.min(part.len());
        let count = len.min(part.len() - start);
        kept.extend((count > 0).then(|| part.slice(start..start + count)));
        skip -= start;
        len -= count;
    }
    kept
}

impl FileSystem {
    async fn load_page(&self, file: &OpenFile, offset: u64) -> Result<Arc<Page>> {
        let page =
            file.session.query(&mut Context::default(), Query::Map { inode: file.inode, offset }).await?;
        Ok(file.reads.lock().add_page(offset, page))
    }

    pub(super) async fn page_at(&self, file: &OpenFile, offset: u64) -> Result<Arc<Page>> {
        let cached = file.reads.lock().page(offset);
        match cached {
            Some(page) => Ok(page),
            None => self.load_page(file, offset).await,
        }
    }

    /// Short only where the file ends.
    pub async fn read(self: &Arc<Self>, handle: u64, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let handle = self.handle(handle)?;
        self.note_read(&handle);
        let file = handle.file.clone();
        let _ = self.flush_batches(&file).await;
        if handle.checked_until.lock().is_some_and(|until| until <= Instant::now()) {
            let mut context = Context::default();
            self.observe(file.session.query(&mut context, Query::GetAttr(file.inode)).await?);
            *handle.checked_until.lock() = context.cache_until;
        }
        if let Some(parts) = self.read_locally(&file, offset, len).await? {
            return Ok(parts);
        }
        let mut parts = Vec::new();
        let mut at = offset;
        let end = offset.saturating_add(len.into());
        let mut refreshes = 0;
        while at < end {
            // Before saying that nothing is there, ask: another client may have appended.
            let cached = file.reads.lock().page(at).filter(|page| offset < page.attr.size);
            let page = match cached {
                Some(page) => page,
                None => self.load_page(&file, at).await?,
            };
            let stop = end.min(page.end).min(page.attr.size).min((at + 1).next_multiple_of(CHUNK_BYTES));
            if stop <= at {
                break;
            }
            match self.read_within_chunk(&file, &page, at, stop).await {
                Ok(bytes) => {
                    parts.extend(bytes);
                    at = stop;
                }
                // The blob may have been deleted since, by an overwrite or by compaction.
                Err(error) => {
                    file.reads.lock().forget_pages();
                    let fresh = self.load_page(&file, at).await?;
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

    /// For a file that never changes, and a caller that plans its own reads: the whole range is fetched at
    /// once, with no read-ahead. Short only where the file ends.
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

    async fn read_within_chunk(
        &self,
        file: &OpenFile,
        page: &Arc<Page>,
        start: u64,
        end: u64,
    ) -> Result<Vec<Bytes>> {
        let base = start - start % CHUNK_BYTES;
        let ready = {
            let mut reads = file.reads.lock();
            if reads.data_version == page.attr.data_version {
                self.read_ahead(&mut reads, page, start, end - start);
                let ready = reads.chunks.get_mut(&base).map(|chunk| {
                    chunk.unread = chunk.unread.saturating_sub(end - start);
                    chunk.touched = Instant::now();
                    (chunk.parts.clone(), chunk.unread == 0)
                });
                if let Some((_, true)) = ready {
                    reads.chunks.remove(&base);
                }
                ready
            } else {
                None
            }
        };
        if let Some((parts, _)) = ready
            && let Ok(parts) = parts.await
        {
            return Ok(slice(&parts, (start - base) as usize, (end - start) as usize));
        }
        fetch(&self.pool, page, start, end).await
    }

    /// Fetches whole chunks that `page` describes, as far as the memory budget allows.
    fn read_ahead(&self, reads: &mut Reads, page: &Arc<Page>, offset: u64, len: u64) {
        let (mut start, until) = reads.follow(offset, len);
        while start < until {
            let end = (start + CHUNK_BYTES).min(page.attr.size);
            if let Entry::Vacant(place) = reads.chunks.entry(start) {
                let Some(share) =
                    self.pool.read_ahead_budget.try_take((end - start) as usize).filter(|_| end <= page.end)
                else {
                    break;
                };
                let pool = self.pool.clone();
                let page = page.clone();
                let share = Arc::new(share);
                let while_fetching = share.clone();
                let task = tokio::spawn(async move {
                    let parts = fetch(&pool, &page, start, end).await;
                    drop(while_fetching);
                    parts
                });
                let parts = task
                    .map(|joined| joined.unwrap_or_else(|error| Err(Error::Unreadable(error.to_string()))))
                    .boxed()
                    .shared();
                place.insert(Chunk { parts, unread: end - start, touched: Instant::now(), _share: share });
            }
            start += CHUNK_BYTES;
        }
        reads.streams[0].fetched_to = start;
    }

    /// Where the next data, or the next hole, begins. The end of the file counts as a hole. Holes are whole blocks,
    /// as on a local disk, since programs infer a block size from them.
    pub async fn seek(self: &Arc<Self>, handle: u64, offset: u64, want_data: bool) -> Result<u64> {
        let file = self.handle(handle)?.file.clone();
        self.purge(&file).await?;
        let _ = self.flush(&file).await;
        if self.local_copy(&file).is_some_and(|spool| spool.is_backlog()) {
            let size = self.attr(&mut Context::default(), file.inode).await?.size;
            return (offset < size)
                .then_some(if want_data { offset } else { size })
                .ok_or(Error::from_errno(libc::ENXIO));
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
