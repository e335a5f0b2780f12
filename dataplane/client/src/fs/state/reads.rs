//! What is cached for the reads of one open file. [`crate::fs::read`] has the design.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use millrace_core::budget::Share;
use millrace_protocol::{
    inode::{Attr, LocalOwnership},
    metadata::Page,
};

use super::{rereads::Rereads, streams::Streams};
use crate::error::Result;

/// How many map pages are cached for one file. One more empties the cache.
const MAX_PAGES: usize = 64;

/// A chunk's bytes, which may still be on their way.
type ChunkFetch = Shared<BoxFuture<'static, Result<Vec<Bytes>>>>;

/// A range of the file that has been fetched ahead.
pub struct Chunk {
    pub range: Range<u64>,
    pub parts: ChunkFetch,
    /// How many of its bytes no read has asked for yet.
    pub unread: u64,
    /// Its part of the read-ahead budget, which the task that fetches it shares.
    pub _share: Arc<Share>,
}

/// The first part of a read, which is either all in one chunk or in none.
pub struct Step {
    pub end: u64,
    /// The chunk's bytes, and how many of them come before the read.
    pub fetched: Option<(ChunkFetch, u64)>,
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
    /// Whether a map page is being loaded for read-ahead.
    pub is_loading_ahead: bool,
    /// By their starts. They do not overlap.
    chunks: BTreeMap<u64, Chunk>,
    pub streams: Streams,
    /// Made by the first read that passes the page cache by.
    pub rereads: Option<Arc<Rereads>>,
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

    /// Where the chunk that has the byte at `offset` ends, if there is one.
    pub fn chunk_end(&self, offset: u64) -> Option<u64> {
        let (_, chunk) = self.chunks.range(..=offset).next_back()?;
        (offset < chunk.range.end).then_some(chunk.range.end)
    }

    /// Where the first chunk from `offset` on begins, or `u64::MAX` if there is none.
    pub fn next_chunk(&self, offset: u64) -> u64 {
        self.chunks.range(offset..).next().map_or(u64::MAX, |(start, _)| *start)
    }

    pub fn add_chunk(&mut self, chunk: Chunk) {
        let Range { start, end } = chunk.range;
        debug_assert!(self.chunk_end(start).is_none() && end <= self.next_chunk(start));
        self.chunks.insert(start, chunk);
    }

    /// Finds the first step of reading a range, and counts its bytes as read.
    pub fn take(&mut self, Range { start, end }: Range<u64>) -> Step {
        let found = self.chunks.range_mut(..=start).next_back().map(|(_, chunk)| chunk);
        let Some(chunk) = found.filter(|chunk| start < chunk.range.end) else {
            return Step { end: end.min(self.next_chunk(start)), fetched: None };
        };

        let end = end.min(chunk.range.end);
        chunk.unread = chunk.unread.saturating_sub(end - start);
        let fetched = Some((chunk.parts.clone(), start - chunk.range.start));
        if chunk.unread == 0 {
            self.drop_passed();
        }
        Step { end, fetched }
    }

    /// Drops the chunks that no stream is going to read.
    pub fn drop_passed(&mut self) {
        let streams = &self.streams;
        self.chunks.retain(|_, chunk| match chunk.unread {
            0 => streams.will_reach(&chunk.range),
            _ => streams.may_want(&chunk.range),
        });
    }

    /// Gives back the read-ahead of the streams that have stopped. It is for a timer to call.
    pub fn drop_unused(&mut self) {
        self.streams.age();
        self.drop_passed();
    }
}
