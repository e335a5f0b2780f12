//! Getting the bytes of a whole shard, for a drive that should have it.

use millrace_core::{blob::Blob, buffer::Buffer, checksum::BLOCK_BYTES, ids::ShardId};
use millrace_protocol::target::Error as TargetError;

use super::block_range::{BlockRange, StripeFate};
use crate::{
    error::{Error, Result, Unreadable, UnrecoveredShard},
    pool::PoolClient,
};

/// Fetches a shard from its target or, failing that, rebuilds it from the rest of its stripe.
///
/// It does not wait for drives that are down. The error is [`Error::OutOfReach`] if waiting could help, and
/// [`Error::Unreadable`] only if it could not: a move may end without a shard that is unreadable.
pub async fn recover(pool: &PoolClient, blob: &Blob, shard: ShardId) -> Result<Buffer> {
    let len = blob.shard_len(shard.stripe, shard.index).next_multiple_of(BLOCK_BYTES);
    let mut parts = Vec::new();
    // The last of these is the first in the shard.
    let mut ranges = vec![BlockRange { pool, blob, pinned: None, stripe: shard.stripe, start: 0, end: len }];
    while let Some(range) = ranges.pop() {
        let failures = match range.attempt(shard.index).await {
            Ok(bytes) => {
                parts.push(bytes);
                continue;
            }
            Err(failures) => failures,
        };

        // More shards than parity covers may be corrupt, and yet each in different blocks.
        let len = range.end - range.start;
        if len > BLOCK_BYTES && failures.iter().any(|failure| failure.cause == TargetError::Corrupt) {
            let middle = range.start + (len / 2).next_multiple_of(BLOCK_BYTES);
            ranges.push(BlockRange { start: middle, ..range });
            ranges.push(BlockRange { end: middle, ..range });
            continue;
        }

        let fate = range.fate(&pool.view(), &failures);
        let unrecovered = UnrecoveredShard { shard, failures };
        return Err(match fate {
            StripeFate::Lost => Error::Unreadable(Unreadable::Shard(unrecovered)),
            StripeFate::MayReturn => Error::OutOfReach(unrecovered),
        });
    }

    let mut whole = Buffer::new(0);
    for part in &parts {
        whole.append(part);
    }
    Ok(whole)
}
