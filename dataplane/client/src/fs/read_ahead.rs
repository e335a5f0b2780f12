//! Fetching ahead of a file's reads.
//!
//! The kernel's read-ahead is too short to keep a stripe's drives busy, knows no strides, and does nothing for direct
//! I/O. So the file's streams say what is likely to be read next, and that is fetched in *chunks*:
//!
//! ```text
//!            read           fetched, or on its way
//! ──────────────────────┬───┬───────┬───────┬───────┬────────
//!                       │   │ chunk │ chunk │ chunk │
//! ──────────────────────┴───┴───────┴───────┴───────┴────────
//! ```
//!
//! Each chunk has a task of its own. A read takes slices of a chunk's buffers, with no copy. Streams share chunks, and a
//! chunk is dropped once every stream that it was ahead of has passed it or stopped. When read-ahead comes to the end of
//! the cached map, it asks for the next map page in the background, and goes on at a later read.
//!
//! # Invariants
//!
//! - A chunk lies within one map page.
//! - Read-ahead never fails a read, and never waits for memory. If a chunk failed, or the client's read-ahead budget had
//!   no room for it, the read fetches its own bytes.
//!
//! # Trade-offs
//!
//! A reader that stops early has wasted about twice the range that it had crossed. Ranks on several mounts that read
//! short, interleaved records each fetch the others' records too.

use std::{ops::Range, sync::Arc};

use futures::FutureExt;
use millrace_core::{budget::Share, layout::DEFAULT_CELL_BYTES};
use millrace_protocol::metadata::{Page, Query};

use super::{
    Context, FileSystem,
    extents::{extents_within, fetch},
    state::{Ahead, Allowance, Chunk, OpenFile, Reads},
};
use crate::error::Error;

/// Chunks end at multiples of this. In a file that was written in sequence, a chunk is then one request to one drive.
const CHUNK_BYTES: u64 = DEFAULT_CELL_BYTES as u64;
/// Where a file has many small extents, a longer chunk has more that are neighbours in a blob, and share a request.
const FRAGMENTED_CHUNK_BYTES: u64 = 4 * CHUNK_BYTES;
/// More extents than this in a chunk are many.
const FEW_EXTENTS: usize = 4;

/// Where a chunk that begins at `start` should end.
fn chunk_boundary(page: &Page, start: u64) -> u64 {
    let is_fragmented = extents_within(page, start, start + CHUNK_BYTES).nth(FEW_EXTENTS).is_some();
    (start + 1).next_multiple_of(if is_fragmented { FRAGMENTED_CHUNK_BYTES } else { CHUNK_BYTES })
}

/// Starts to load the map page at `offset`, unless another is on its way. A failure is for a read to find.
fn load_page_ahead(file: &Arc<OpenFile>, reads: &mut Reads, offset: u64) {
    if std::mem::replace(&mut reads.is_loading_ahead, true) {
        return;
    }
    let file = file.clone();
    tokio::spawn(async move {
        let page =
            file.session.query_now(&mut Context::default(), Query::Map { inode: file.inode, offset }).await;
        let mut reads = file.reads.lock();
        reads.is_loading_ahead = false;
        if let Ok(page) = page {
            reads.add_page(offset, page);
        }
    });
}

impl FileSystem {
    /// Notes a read, and starts to fetch what is likely to follow it. `reads` is the file's.
    pub(super) fn read_ahead(&self, file: &Arc<OpenFile>, reads: &mut Reads, handle: u64, read: Range<u64>) {
        reads.drop_passed();
        let allowance = Allowance {
            budget_bytes: self.pool.read_ahead_bytes(),
            stream_bytes: self.pool.sizes.stream_bytes,
            streams: &self.pool.streams,
        };
        match reads.streams.follow(handle, read, allowance) {
            Ahead::Nothing => {}
            Ahead::Sequence(range) => _ = self.fetch_ahead(file, reads, range, u64::MAX),
            Ahead::Records(records) => {
                for record in records {
                    let end = record.end;
                    if self.fetch_ahead(file, reads, record, end) < end {
                        break;
                    }
                }
            }
        }
    }

    /// Covers a range with chunks that end by `limit`, as far as the file, its cached map and the read-ahead budget reach.
    /// Returns how far that is.
    fn fetch_ahead(&self, file: &Arc<OpenFile>, reads: &mut Reads, range: Range<u64>, limit: u64) -> u64 {
        let mut at = range.start;
        while at < range.end.min(reads.size) {
            at = match reads.chunk_end(at) {
                Some(end) => end.min(limit),
                None => {
                    let Some(page) = reads.page(at) else {
                        load_page_ahead(file, reads, at);
                        break;
                    };
                    let end = chunk_boundary(&page, at).min(limit).min(page.end).min(reads.size);
                    let end = end.min(reads.next_chunk(at));
                    let Some(share) = self.pool.read_ahead_budget.try_take((end - at) as usize) else {
                        break;
                    };
                    reads.add_chunk(self.fetch_chunk(page, at..end, share));
                    end
                }
            };
            reads.streams.note_fetched_to(at);
        }
        at
    }

    /// Starts a chunk's task. The share is given back only when the task has ended and the chunk has been dropped.
    fn fetch_chunk(&self, page: Arc<Page>, range: Range<u64>, share: Share) -> Chunk {
        let Range { start, end } = range;
        let pool = self.pool.clone();
        let share = Arc::new(share);
        let while_fetching = share.clone();
        let task = tokio::spawn(async move {
            let parts = fetch(&pool, &page, start, end).await;
            drop(while_fetching);
            parts
        });

        let parts = task.map(|joined| joined.unwrap_or_else(|error| Err(Error::reader_crashed(error))));
        Chunk { range, parts: parts.boxed().shared(), unread: end - start, _share: share }
    }
}
