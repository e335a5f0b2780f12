//! Requests to targets, for one shard each. Retries and rebuilds are the business of [`crate::blob`].

use std::{sync::Arc, time::Duration};

use millrace_core::{
    buffer::Buffer,
    checksum::Checksums,
    ids::{BlobId, ShardId, TargetId},
    record,
};
use millrace_protocol::target::{Error as TargetError, Operation, Reply, Request};
use millrace_telemetry::metrics::Counter;

use super::{PoolClient, ShardKey, SharedShard};

const TARGET_TIMEOUT: Duration = Duration::from_secs(20);

static CORRUPT: Counter<0> =
    Counter::new("client_corrupt_shards", "Shard reads that failed their checksum", []);

type Result<T> = std::result::Result<T, TargetError>;

/// A target's reply to a request that succeeded.
struct Received {
    checksums: Checksums,
    payload: Option<Buffer>,
}

fn unavailable(error: impl std::error::Error) -> TargetError {
    TargetError::Unavailable(error.to_string())
}

impl PoolClient {
    /// Sends one request. A target that is unavailable or full becomes suspected.
    async fn call(
        &self,
        target: TargetId,
        operation: Operation,
        payload: Option<Arc<Buffer>>,
    ) -> Result<Received> {
        let view = self.view();
        let (Some(served), Some(known)) = (view.served(target), view.map.target(target)) else {
            return Err(TargetError::Unavailable("it is down".into()));
        };
        let reply_capacity = if let Operation::Get { len, .. } = operation { len as usize } else { 0 };
        let head =
            record::message(&Request { drive: known.drive, operation, background: self.is_background });
        let request = millrace_transport::Request { head, payload, reply_capacity };

        let outcome = match self.peers.call(served.endpoint, request, TARGET_TIMEOUT).await {
            Ok(reply) => match record::decode::<Reply>(&reply.head) {
                Ok(decoded) => decoded.map(|checksums| Received { checksums, payload: reply.payload }),
                Err(error) => Err(unavailable(error)),
            },
            Err(error) => Err(unavailable(error)),
        };
        if let Err(TargetError::Unavailable(_) | TargetError::Full) = outcome {
            self.suspect(target);
        }
        outcome
    }

    /// Stores a whole shard.
    pub async fn put(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        bytes: Arc<Buffer>,
    ) -> Result<()> {
        let checksums = Checksums::of(shard, 0, &bytes);
        self.call(target, Operation::Put { shard, cell_bytes, checksums }, Some(bytes)).await?;
        Ok(())
    }

    /// Fetches whole blocks of a shard. This is the only way that shard bytes enter the client, and they do so only if
    /// their checksums match.
    pub(crate) async fn get(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        offset: u32,
        len: u32,
    ) -> Result<Buffer> {
        let outcome = match self.call(target, Operation::Get { shard, cell_bytes, offset, len }, None).await {
            Ok(Received { checksums, payload: Some(bytes) })
                if bytes.len() == len as usize && checksums.matches(shard, offset, &bytes) =>
            {
                Ok(bytes)
            }
            Ok(_) => Err(TargetError::Corrupt),
            Err(error) => Err(error),
        };

        // It logs at every power of two, so that a rotten drive is noticed without flooding the log.
        if matches!(outcome, Err(TargetError::Corrupt)) && (CORRUPT.with([]).inc() + 1).is_power_of_two() {
            tracing::warn!(%target, %shard, total = CORRUPT.with([]).get(), "a shard failed its checksum");
        }
        outcome
    }

    /// Has a target verify a shard of this length, and repair it if it is wrong.
    pub(crate) async fn check(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        len: u32,
    ) -> Result<()> {
        self.call(target, Operation::Check { shard, cell_bytes, len }, None).await?;
        Ok(())
    }

    /// The cell through which concurrent reads share one fetch of a whole shard.
    pub(crate) fn shared_shard(&self, ShardId { blob, stripe, index }: ShardId) -> SharedShard {
        self.shared_shards.lock().get_or_insert(ShardKey { blob, stripe, index }, Arc::default).clone()
    }

    /// Whether to tell a target that a shard of this blob is corrupt or missing. Once for a blob is enough, and repair
    /// finds out for itself.
    pub(crate) fn should_report(&self, target: TargetId, blob: BlobId) -> bool {
        !self.is_background && self.reported.lock().put((target, blob), ()).is_none()
    }
}
