//! Getting the bytes of a whole shard, for a drive that should have it.

use millrace_core::{blob::Blob, buffer::Buffer, checksum::BLOCK_BYTES, ids::ShardId};
use millrace_protocol::target::Error as TargetError;

use super::reader::Range;
use crate::{
    error::{Error, Result},
    pool::PoolClient,
};

/// From its holder or, failing that, from the rest of its stripe. It does not wait for drives that are down.
/// The error is `Unreadable` only if waiting would not help.
pub async fn recover(pool: &PoolClient, blob: &Blob, shard: ShardId) -> Result<Buffer> {
    let mut parts = Vec::new();
    let mut ranges = vec![(0, blob.shard_len(shard.stripe, shard.index).next_multiple_of(BLOCK_BYTES))];
    while let Some((start, end)) = ranges.pop() {
        let range = Range { pool, blob, pinned: None, stripe: shard.stripe, start, end };
        match range.attempt(shard.index).await {
            Ok(bytes) => parts.push(bytes),
            // More shards than parity covers may be corrupt, and yet each in different blocks.
            Err(failures)
                if end - start > BLOCK_BYTES
                    && failures.iter().any(|(_, error)| *error == TargetError::Corrupt) =>
            {
                let middle = start + ((end - start) / 2).next_multiple_of(BLOCK_BYTES);
                ranges.extend([(middle, end), (start, middle)]);
            }
            Err(failures) => {
                let reasons: Vec<String> = failures.iter().map(|(_, error)| error.to_string()).collect();
                let what = format!("shard {shard}: {}", reasons.join("; "));
                return Err(if range.is_gone(&pool.view(), &failures) {
                    Error::Unreadable(what)
                } else {
                    Error::OutOfReach(what)
                });
            }
        }
    }
    let mut whole = Buffer::new(0);
    parts.iter().for_each(|part| whole.append(part));
    Ok(whole)
}
