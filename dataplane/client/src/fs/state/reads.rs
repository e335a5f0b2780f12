//! What is cached for the reads of one open file. [`crate::fs::read`] has the design.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use millrace_core::{buffer::Share, layout::DEFAULT_CELL_BYTES};
use millrace_protocol::{
    inode::{Attr, LocalOwnership},
    metadata::Page,
};
use tokio::time::Instant;

use crate::error::Result;

/// The unit of read-ahead. In a file that was written in sequence, a chunk is one request to one drive.
pub const CHUNK_BYTES: u64 = DEFAULT_CELL_BYTES as u64;
/// The furthest that one stream is read ahead.
const MAX_AHEAD_BYTES: u64 = 32 << 20;
/// Read-ahead starts once this much has been read in sequence.
const SEQUENTIAL_BYTES: u64 = 512 << 10;
/// How many streams are followed in one file. The least recently read is forgotten.
const MAX_STREAMS: usize = 16;
/// How many map pages are cached for one file. One more empties the cache.
const MAX_PAGES: usize = 64;
/// A chunk that has not been read for this long gives its memory back.
const UNUSED_AFTER: Duration = Duration::from_secs(3);

/// A chunk's bytes, which may still be on their way.
type ChunkFetch = Shared<BoxFuture<'static, Result<Vec<Bytes>>>>;

/// An aligned range of the file that has been fetched ahead.
pub struct Chunk {
    pub parts: ChunkFetch,
    /// How many of its bytes no read has asked for yet.
    pub unread: u64,
    pub touched: Instant,
    /// Its part of the read-ahead budget, which the task that fetches it shares.
    pub _share: Arc<Share>,
}

/// A run of reads, each of which began about where the last one ended.
struct Stream {
    /// Where the next read is expected.
    next: u64,
    bytes_read: u64,
    /// Where read-ahead has got to.
    fetched_to: u64,
}

/// A file's cached map pages and chunks. All of them are of one data version.
#[derive(Default)]
pub struct Reads {
    pub data_version: u64,
    pub size: u64,
    /// The file's local ownership when this version was first seen.
    pub ownership: LocalOwnership,
    /// By the offset from which each describes the file.
    pages: BTreeMap<u64, Arc<Page>>,
    /// By their offsets.
    pub chunks: BTreeMap<u64, Chunk>,
    /// The most recently read comes first.
    streams: VecDeque<Stream>,
}

impl Reads {
    /// Forgets everything if the attributes are of a later data version.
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

    /// Caches the answer to a query from `offset`, unless a later data version is already known.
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

    /// The cached map page that describes the byte at `offset`.
    pub fn page(&self, offset: u64) -> Option<Arc<Page>> {
        self.pages.range(..=offset).next_back().map(|(_, page)| page.clone()).filter(|page| offset < page.end)
    }

    pub fn forget_pages(&mut self) {
        self.pages.clear();
    }

    /// Counts `len` bytes of the chunk at `base` as read, if there is one. A chunk is dropped once all of it is read.
    pub fn consume(&mut self, base: u64, len: u64) -> Option<ChunkFetch> {
        let chunk = self.chunks.get_mut(&base)?;
        chunk.unread = chunk.unread.saturating_sub(len);
        chunk.touched = Instant::now();
        let parts = chunk.parts.clone();
        if chunk.unread == 0 {
            self.chunks.remove(&base);
        }
        Some(parts)
    }

    pub fn drop_unused(&mut self) {
        self.chunks.retain(|_, chunk| chunk.touched.elapsed() < UNUSED_AFTER);
    }

    /// Notes a read, and returns the range to fetch ahead of it. The kernel sends several reads of a
    /// sequence at once, so they may come a little out of order.
    pub fn follow(&mut self, offset: u64, len: u64) -> Range<u64> {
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
        let wanted = stream.fetched_to..(stream.next + ahead).min(self.size);
        stream.bytes_read += len;

        self.streams.truncate(MAX_STREAMS - 1);
        self.streams.push_front(stream);
        wanted
    }

    /// Notes how far read-ahead got for the stream that was last passed to [`follow`](Self::follow).
    pub fn note_fetched_to(&mut self, offset: u64) {
        self.streams[0].fetched_to = offset;
    }
}
