//! Reading the bytes of one part: many ranges at once, within a window of memory, and handed on in order.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use super::workspace::Workspace;
use crate::{
    manifest::{PIECE_BYTES, Piece},
    source::{Range, Source},
    store::{Packs, Readahead},
};

/// The most that is read in one request, from a source or from a pack.
pub const RANGE_BYTES: u64 = 8 << 20;
/// The most that is read in one call for several ranges.
const MAX_BATCH_BYTES: u64 = 1 << 20;
/// The most that one part may have fetched and not yet packed.
const WINDOW_BYTES: u32 = 24 << 20;
const CONCURRENT_FETCHES: usize = 16;
/// The smallest file whose blobs are borrowed. Copying a smaller one costs the engine less.
const MIN_BORROWED_BYTES: u64 = 1 << 20;

/// A range of one piece.
#[derive(Clone, Copy)]
pub struct Span {
    /// The piece's index in its page.
    pub piece: usize,
    /// Where the range begins in the piece.
    pub offset: u64,
    pub len: u64,
}

/// What one fetch has read. It counts against the window until it is dropped.
pub struct Fetched {
    pub spans: Vec<Span>,
    /// The bytes of each span, unless the source is at fault.
    pub bytes: Vec<Bytes>,
    /// The version of a file in the pool that has these very bytes, and whose blobs can be borrowed.
    pub version_in_pool: Option<String>,
    _window: OwnedSemaphorePermit,
}

/// Fetches those of a part's pieces that are to do. Each fetch is a task, which is aborted if the stream is dropped.
pub fn fetch_all(
    source: &Arc<dyn Source>,
    workspace: &Workspace,
    pieces: Vec<Piece>,
) -> impl Stream<Item = Result<Fetched>> + use<> {
    let batches = batches(&pieces, source.batch());
    let fetcher = Arc::new(Fetcher {
        source: source.clone(),
        packs: workspace.packs.clone(),
        snapshot: workspace.plan.revision.snapshot.clone(),
        pieces,
        window: Arc::new(Semaphore::new(WINDOW_BYTES as usize)),
    });
    stream::iter(batches)
        .then(move |spans| fetcher.clone().admit(spans))
        .map(|admitted| AbortOnDropHandle::new(tokio::spawn(admitted.fetch())))
        .buffered(CONCURRENT_FETCHES)
        .map(|joined| joined?)
}

/// Cuts the pieces that are to do into spans, and groups small spans, so that a source that is cheap to read is not
/// paid for by the file. A batch is either all repacked or all new.
fn batches(pieces: &[Piece], max_spans: usize) -> Vec<Vec<Span>> {
    let mut batches: Vec<Vec<Span>> = Vec::new();
    let mut last_bytes = 0;
    for (index, piece) in pieces.iter().enumerate().filter(|(_, piece)| piece.is_to_do()) {
        for offset in (0..piece.len()).step_by(RANGE_BYTES as usize) {
            let span = Span { piece: index, offset, len: (piece.len() - offset).min(RANGE_BYTES) };
            if let Some(last) = batches.last_mut()
                && last.len() < max_spans
                && last_bytes + span.len <= MAX_BATCH_BYTES
                && pieces[last[0].piece].repack == piece.repack
            {
                last.push(span);
                last_bytes += span.len;
            } else {
                batches.push(vec![span]);
                last_bytes = span.len;
            }
        }
    }
    batches
}

/// What the fetches of one part share.
struct Fetcher {
    source: Arc<dyn Source>,
    packs: Arc<Packs>,
    snapshot: Option<String>,
    pieces: Vec<Piece>,
    window: Arc<Semaphore>,
}

impl Fetcher {
    /// Waits for room in the window.
    async fn admit(self: Arc<Self>, spans: Vec<Span>) -> Admitted {
        // The ranges of a sequential file must be read one after another, so each takes the whole window.
        let is_sequential = self.pieces[spans[0].piece].object.sequential;
        let bytes = if is_sequential { WINDOW_BYTES } else { spans.iter().map(|span| span.len as u32).sum() };
        debug_assert!(bytes <= WINDOW_BYTES, "a batch that is larger than the window would wait for ever");

        let window = self.window.clone().acquire_many_owned(bytes).await.expect("never closed");
        Admitted { fetcher: self, spans, window }
    }

    /// The version in the pool of the file that the ranges are from, if they are one range of a file worth borrowing.
    async fn version_in_pool(&self, ranges: &[Range<'_>]) -> Option<String> {
        match (self.source.as_directory(), ranges) {
            (Some(directory), [range]) if range.object.size >= MIN_BORROWED_BYTES => {
                directory.version_in_pool(range.object).await
            }
            _ => None,
        }
    }
}

/// A batch that has its room in the window.
struct Admitted {
    fetcher: Arc<Fetcher>,
    spans: Vec<Span>,
    window: OwnedSemaphorePermit,
}

impl Admitted {
    async fn fetch(self) -> Result<Fetched> {
        let Self { fetcher, spans, window } = self;
        let mut repacked = Vec::new();
        let mut ranges = Vec::new();
        for &Span { piece, offset, len } in &spans {
            let piece = &fetcher.pieces[piece];
            // A folder is read again even to repack, because an import may not read the blobs that it has borrowed.
            if let Some(old) = &piece.place
                && fetcher.source.as_directory().is_none()
            {
                let parts =
                    fetcher.packs.read(old.pack, old.offset + offset, len as u32, Readahead::Off).await?;
                repacked.push(parts.concat().into());
            } else {
                let offset = piece.number * PIECE_BYTES + offset;
                ranges.push(Range {
                    object: &piece.object,
                    snapshot: fetcher.snapshot.as_deref(),
                    offset,
                    len,
                });
            }
        }
        if ranges.is_empty() {
            return Ok(Fetched { spans, bytes: repacked, version_in_pool: None, _window: window });
        }

        // A version is that of the bytes that were read only if it is the same before and after.
        let before = fetcher.version_in_pool(&ranges).await;
        let bytes = fetcher.source.read_all(&ranges).await?;
        let is_unchanged = before.is_some() && before == fetcher.version_in_pool(&ranges).await;
        let version_in_pool = if is_unchanged { before } else { None };
        Ok(Fetched { spans, bytes, version_in_pool, _window: window })
    }
}
