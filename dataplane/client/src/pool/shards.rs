//! Requests to targets, for one shard each. Retries and rebuilds are the business of [`crate::blob`].

use std::{sync::Arc, time::Duration};

use millrace_core::{
    buffer::Buffer,
    checksum::Checksums,
    ids::{BlobId, ShardId, TargetId},
    record,
    shared::{Landing, Span},
};
use millrace_protocol::target::{Error as TargetError, Operation, Reply, Request};
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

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

/// Closes a landing when it is dropped, so that a call which is given up writes nothing later.
struct Closing(Arc<Landing>);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.close();
    }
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
        landing: Option<Arc<Landing>>,
    ) -> Result<Received> {
        let view = self.view();
        let (Some(served), Some(known)) = (view.served(target), view.map.target(target)) else {
            return Err(TargetError::Unavailable("it is down".into()));
        };
        let reply_capacity = if let Operation::Get { len, .. } = operation { len as usize } else { 0 };
        let window = if payload.is_some() { &self.write_window } else { &self.read_window };
        let head = record::message(&Request { drive: known.drive, operation, sender: self.sender(window) });
        let bytes = reply_capacity + payload.as_ref().map_or(0, |payload| payload.len());
        let request = millrace_transport::Request { head, payload, reply_capacity, landing };

        let began = Instant::now();
        let outcome = match self.common.peers.call(served.endpoint, request, TARGET_TIMEOUT).await {
            Ok(reply) => match record::decode::<Reply>(&reply.head) {
                Ok(Reply::Ok(checksums)) => Ok(Received { checksums, payload: reply.payload }),
                Ok(Reply::Crowded(checksums, standing)) => {
                    window.note_standing(standing);
                    Ok(Received { checksums, payload: reply.payload })
                }
                Ok(Reply::Err(error)) => Err(error),
                Err(error) => Err(unavailable(error)),
            },
            Err(error) => Err(unavailable(error)),
        };
        self.common.pace.note_answer(bytes, began.elapsed());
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
        self.call(target, Operation::Put { shard, cell_bytes, checksums }, Some(bytes), None).await?;
        Ok(())
    }

    /// Fetches whole blocks of a shard. They are returned only if their checksums match.
    pub(crate) async fn get(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        offset: u32,
        len: u32,
    ) -> Result<Buffer> {
        let outcome =
            match self.call(target, Operation::Get { shard, cell_bytes, offset, len }, None, None).await {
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

    /// Fills `place` with whole blocks of a shard, and returns whether their checksums match. If they do not, the place
    /// is cleared. Nothing is reported, since whoever shares the place may have changed it.
    pub(crate) async fn get_into(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        offset: u32,
        place: &Span,
    ) -> bool {
        let landing = Closing(Arc::new(Landing::new(place.clone())));
        let operation = Operation::Get { shard, cell_bytes, offset, len: place.len() as u32 };
        let received = self.call(target, operation, None, Some(landing.0.clone())).await;
        landing.0.close();

        let is_right = received.is_ok_and(|Received { checksums, payload }| match payload {
            Some(bytes) if bytes.len() == place.len() && checksums.matches(shard, offset, &bytes) => {
                place.write(|place| place.copy_from_slice(&bytes));
                true
            }
            Some(_) => false,
            None => landing.0.is_filled() && place.read(|bytes| checksums.matches(shard, offset, bytes)),
        });
        if !is_right {
            place.write(|place| place.fill(0));
        }
        is_right
    }

    /// Has a target verify a shard of this length, and repair it if it is wrong.
    pub(crate) async fn check(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        len: u32,
    ) -> Result<()> {
        self.call(target, Operation::Check { shard, cell_bytes, len }, None, None).await?;
        Ok(())
    }

    /// The cell through which concurrent reads share one fetch of a whole shard.
    pub(crate) fn shared_shard(&self, ShardId { blob, stripe, index }: ShardId) -> SharedShard {
        self.common.shared_shards.lock().get_or_insert(ShardKey { blob, stripe, index }, Arc::default).clone()
    }

    /// Whether to tell a target that a shard of this blob is corrupt or missing. Once for a blob is enough, and repair
    /// finds out for itself.
    pub(crate) fn should_report(&self, target: TargetId, blob: BlobId) -> bool {
        !self.is_background && self.common.reported.lock().put((target, blob), ()).is_none()
    }
}
