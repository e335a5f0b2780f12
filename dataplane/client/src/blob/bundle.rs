//! Storing the bytes of many small files as one blob. [`millrace_core::bundle`] decides where each goes.

use std::sync::Arc;

use millrace_core::{budget::Share, bundle::Arrangement};
use millrace_protocol::{inode::Extent, metadata::Piece, volume::VolumeSpec};

use super::{
    draft::{BlobIds, Draft},
    writer::{BlobWriter, Sealed},
};
use crate::{error::Result, pool::PoolClient};

/// One file's part of a bundle.
pub struct Part<'a> {
    pub bytes: &'a [u8],
    /// Where the bytes belong in the file. Each `blob_offset` is an offset in `bytes`.
    pub pieces: &'a [Piece],
}

/// A bundle that has been sent to the drives.
pub struct StoredBundle {
    /// They must be committed even after a failure, with no members, so that their shards are deleted.
    pub blobs: Vec<Draft>,
    /// The pieces of each part, or why some bytes were not stored.
    pub pieces: Result<Vec<Vec<Piece>>>,
}

/// Stores parts that are each small, and together within a bundle's capacity. `shard_bytes` is what one more shard is
/// taken to cost, and `share` is of the write budget.
pub async fn store(
    pool: &Arc<PoolClient>,
    ids: &Arc<BlobIds>,
    volume: &VolumeSpec,
    parts: &[Part<'_>],
    shard_bytes: u64,
    mut share: Share,
) -> StoredBundle {
    let lens = Vec::from_iter(parts.iter().map(|part| part.bytes.len() as u64));
    let Arrangement { layout, offsets, .. } = Arrangement::cheapest(volume.layout, &lens, shard_bytes);
    let mut order = Vec::from_iter(0..parts.len());
    order.sort_by_key(|&part| offsets[part]);

    let mut writer = BlobWriter::new(pool.clone(), ids.clone(), layout, volume.stripe_count);
    let mut placed = vec![Vec::new(); parts.len()];
    let mut end = 0;
    for part in order {
        let Part { bytes, pieces } = parts[part];
        writer.append(0, &vec![0; (offsets[part] - end) as usize], &mut share);
        let Extent { blob, blob_offset: start, len, .. } = writer.append(0, bytes, &mut share);
        end = start + len;
        for &Piece { extent, append } in pieces {
            let extent = Extent { blob, blob_offset: start + extent.blob_offset, ..extent };
            placed[part].push(Piece { extent, append });
        }
    }

    let Sealed { blobs, pieces } = writer.seal(placed.concat()).await;
    let pieces = pieces.map(|pieces| {
        // No piece crosses a cell, so a detour moves pieces and never splits one.
        assert_eq!(pieces.len(), placed.iter().map(Vec::len).sum::<usize>());
        let mut pieces = pieces.into_iter();
        placed.iter().map(|part| pieces.by_ref().take(part.len()).collect()).collect()
    });
    StoredBundle { blobs, pieces }
}
