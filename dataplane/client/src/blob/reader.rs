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
use futures::future::try_join_all;
use millrace_core::{
    blob::Blob, checksum::BLOCK_BYTES, frames, layout::DEFAULT_CELL_BYTES, pool_map::PoolMap,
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

    let cell_bytes = u64::from(blob.layout.cell_bytes);
    let data_cells = u64::from(blob.layout.protection.data());
    let read_cell = async |cell: u64| {
        let from = offset.saturating_sub(cell * cell_bytes) as u32;
        let to = (end - cell * cell_bytes).min(cell_bytes) as u32;
        let blocks = BlockRange {
            pool,
            blob,
            pinned,
            stripe: (cell / data_cells) as u32,
            start: from - from % BLOCK_BYTES,
            end: to.next_multiple_of(BLOCK_BYTES),
        };
        let bytes = blocks.read((cell % data_cells) as u8).await?;
        Ok(bytes.slice((from - blocks.start) as usize..(to - blocks.start) as usize))
    };
    try_join_all((offset / cell_bytes..end.div_ceil(cell_bytes)).map(read_cell)).await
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
