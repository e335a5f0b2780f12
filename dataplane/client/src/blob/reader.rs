//! Reading a blob.
//!
//! A read is cut at the blob's cells, and all the parts are fetched at once. Each part is widened to whole blocks,
//! since a block is what a checksum covers. A healthy read therefore touches one drive for each cell, and moves less
//! than a block more than was asked for at each end.
//!
//! If a shard is missing, corrupt or late, the same blocks of other shards of its stripe are fetched, and the part is
//! computed from them: see [`BlockRange::attempt`]. That moves as many times the bytes as the stripe has data cells.
//! Rebuilds are therefore limited in number, and those of a sequential read share the cells that they fetch.
//!
//! If too few shards answer, the read refreshes its view of the pool and tries again, until the I/O timeout. It fails
//! sooner only if the stripe has lost more than its parity covers, and its group has not changed meanwhile. A read
//! never returns bytes that it could not verify or compute from verified ones.
//!
//! An archived blob has no stripes. A storage node fetches its frames, and the client verifies them.

use std::ops::Range;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use millrace_core::{
    blob::Blob, checksum::BLOCK_BYTES, frames, layout::DEFAULT_CELL_BYTES, pool_map::PoolMap, shared::Span,
};
use millrace_protocol::{inode::Name, metadata::Request};

use super::block_range::BlockRange;
use crate::{
    error::{Error, Result, Unreadable},
    pool::PoolClient,
};

/// The most that one request fetches of an archived blob.
const ARCHIVE_REQUEST_BYTES: u64 = DEFAULT_CELL_BYTES as u64;

/// Reads a range that lies within a blob.
///
/// `pinned` is the map by which the blob was written, if it is not committed. Moves do not know of such a blob, so it
/// has stayed where it was written.
pub async fn read(
    pool: &PoolClient,
    blob: &Blob,
    pinned: Option<&PoolMap>,
    offset: u64,
    len: u64,
) -> Result<Vec<Bytes>> {
    if !blob.fits(&pool.view().map) && !blob.fits(&pool.refresh().await?.map) {
        return Err(Error::Unreadable(Unreadable::BlobRecord { blob: blob.id }));
    }

    let end = offset + len;
    if blob.is_archived() {
        let starts = (offset..end).step_by(ARCHIVE_REQUEST_BYTES as usize);
        let ranges = starts.map(|start| start..(start + ARCHIVE_REQUEST_BYTES).min(end));
        return try_join_all(ranges.map(|range| read_archived(pool, blob, range))).await;
    }

    let read_cell = async |part: CellPart<'_>| {
        let CellPart { blocks, index, within } = part;
        let bytes = blocks.read(index).await?;
        Ok(bytes.slice((within.start - blocks.start) as usize..(within.end - blocks.start) as usize))
    };
    try_join_all(cell_parts(pool, blob, pinned, offset..end).map(read_cell)).await
}

/// Has the bytes from `offset` on put straight into `place`, and returns whether that worked. It does so only for whole
/// blocks, since the rest of a block may be another file's.
pub async fn land(pool: &PoolClient, blob: &Blob, offset: u64, place: &Span) -> bool {
    let end = offset + place.len() as u64;
    let is_boundary = |offset: u64| offset.is_multiple_of(BLOCK_BYTES.into()) || offset == blob.len;
    if blob.is_archived() || !blob.fits(&pool.view().map) || !is_boundary(offset) || !is_boundary(end) {
        return false;
    }

    let mut done = 0;
    let landings = cell_parts(pool, blob, None, offset..end).map(|CellPart { blocks, index, within }| {
        let place = place.part(done..done + within.len()).expect("the parts add up to the whole");
        done += within.len();
        async move { blocks.land(index, &place).await }
    });
    join_all(landings).await.into_iter().all(|has_landed| has_landed)
}

/// The part of a read that is in one cell.
struct CellPart<'a> {
    blocks: BlockRange<'a>,
    /// The cell's index in its stripe.
    index: u8,
    /// Where the wanted bytes are in the cell.
    within: Range<u32>,
}

fn cell_parts<'a>(
    pool: &'a PoolClient,
    blob: &'a Blob,
    pinned: Option<&'a PoolMap>,
    range: Range<u64>,
) -> impl Iterator<Item = CellPart<'a>> {
    let cell_bytes = u64::from(blob.layout.cell_bytes);
    let data_cells = u64::from(blob.layout.protection.data());
    (range.start / cell_bytes..range.end.div_ceil(cell_bytes)).map(move |cell| {
        let from = range.start.saturating_sub(cell * cell_bytes) as u32;
        let to = (range.end - cell * cell_bytes).min(cell_bytes) as u32;
        let blocks = BlockRange {
            pool,
            blob,
            pinned,
            stripe: (cell / data_cells) as u32,
            start: from - from % BLOCK_BYTES,
            end: to.next_multiple_of(BLOCK_BYTES),
        };
        CellPart { blocks, index: (cell % data_cells) as u8, within: from..to }
    })
}

async fn read_archived(pool: &PoolClient, blob: &Blob, range: Range<u64>) -> Result<Bytes> {
    let span = frames::span(blob.len, &range);
    let request =
        Request::ReadArchive { blob: blob.id, offset: span.start, len: (span.end - span.start) as u32 };
    let stored: Name = match pool.metadata.call(request).await {
        Ok(stored) => stored,
        Err(cause) => return Err(Error::Unreadable(Unreadable::Archive { blob: blob.id, cause })),
    };

    match frames::decode(blob.id, &range, &stored) {
        Some(bytes) => Ok(bytes.into()),
        None => Err(Error::Unreadable(Unreadable::ArchiveChecksum { blob: blob.id })),
    }
}
