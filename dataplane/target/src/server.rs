//! The server for all of a node's drives, behind one address.
//!
//! A blob's id names its volume, so a request is checked against the peer's permissions with no metadata.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use async_trait::async_trait;
use millrace_core::{
    buffer::Buffer,
    checksum::Checksums,
    crowd::{Crowd, Standing},
    ids::{DriveId, ShardId},
    record,
};
use millrace_protocol::target::{Error, Operation, Reply, Request};
use millrace_telemetry::metrics::{Buckets, Count, Counter, Histogram, Scoped};
use millrace_transport::{Handler, MAX_PAYLOAD_BYTES, Message, credential::Permissions};
use parking_lot::RwLock;
use tokio::time::Instant;

use crate::{drive::Drive, queue::Queue};

/// What a request costs a node, besides its bytes, when teams' use is compared.
const REQUEST_COST_BYTES: usize = 32 << 10;

static SECONDS: Histogram<2> = Histogram::seconds(
    "target_request_seconds",
    "How long a drive took over requests for shards",
    ["drive", "operation"],
);
static BYTES: Counter<2> =
    Counter::new("target_bytes", "Shard bytes that a drive stored, sent or checked", ["drive", "operation"]);
static ERRORS: Counter<2> =
    Counter::new("target_errors", "Requests for shards that failed", ["drive", "operation"]);

/// The metrics of one operation on one drive.
struct Meter {
    seconds: Scoped<Buckets>,
    bytes: Scoped<Count>,
    errors: Scoped<Count>,
}

impl Meter {
    fn new(drive: &str, operation: &str) -> Self {
        let labels = [drive, operation];
        Self { seconds: SECONDS.scoped(labels), bytes: BYTES.scoped(labels), errors: ERRORS.scoped(labels) }
    }

    async fn run<T>(&self, len: usize, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let began = Instant::now();
        let outcome = work.await;
        self.seconds.observe(began.elapsed().as_secs_f64());
        if outcome.is_ok() {
            self.bytes.inc_by(len as u64);
        } else {
            self.errors.inc();
        }
        outcome
    }
}

/// A drive that is being served.
struct Target {
    drive: Arc<Drive>,
    queue: Queue,
    put: Meter,
    get: Meter,
    check: Meter,
}

/// What a request that succeeds is answered with.
#[derive(Default)]
struct Answer {
    checksums: Checksums,
    payload: Option<Buffer>,
}

/// Answers requests for the shards of the drives that have been added to it.
#[derive(Default)]
pub struct Server {
    targets: RwLock<HashMap<DriveId, Arc<Target>>>,
    crowd: Crowd,
}

impl Server {
    /// Serves a drive, in place of any with the same id. `path` names it in metrics.
    pub fn add(&self, drive: Arc<Drive>, path: &str) {
        let id = drive.id();
        let target = Target {
            drive,
            queue: Queue::new(),
            put: Meter::new(path, "put"),
            get: Meter::new(path, "get"),
            check: Meter::new(path, "check"),
        };
        self.targets.write().insert(id, Arc::new(target));
    }

    async fn serve(
        &self,
        peer: Permissions,
        request: Request,
        payload: Option<Buffer>,
    ) -> Result<Answer, Error> {
        let Request { drive, sender, operation } = request;
        let is_read = matches!(operation, Operation::Get { .. });
        let target_for = |shard: ShardId| {
            let volume = shard.blob.volume;
            if !(peer.allows(volume) || (is_read && peer.may_read_blobs_of(volume))) {
                return Err(Error::Denied);
            }
            let target = self.target(drive)?;
            if sender.is_some() {
                target.drive.client_requests.fetch_add(1, Ordering::Relaxed);
            }
            Ok(target)
        };

        match operation {
            Operation::Put { shard, cell_bytes, checksums } => {
                let target = target_for(shard)?;
                let _queued = target.queue.join()?;
                let bytes = payload.ok_or_else(|| Error::Invalid("a shard must have a payload".into()))?;
                target.put.run(bytes.len(), target.drive.put(shard, cell_bytes, checksums, bytes)).await?;
                Ok(Answer::default())
            }
            Operation::Get { shard, cell_bytes, offset, len } => {
                let target = target_for(shard)?;
                let _queued = target.queue.join()?;
                let (checksums, bytes) =
                    target.get.run(len as usize, target.drive.get(shard, cell_bytes, offset, len)).await?;
                Ok(Answer { checksums, payload: Some(bytes) })
            }
            Operation::Check { shard, cell_bytes, len } => {
                let target = target_for(shard)?;
                let _queued = target.queue.join()?;
                let checked =
                    target.check.run(len as usize, target.drive.check(shard, cell_bytes, len)).await;
                checked.inspect_err(|_| target.drive.note_damage(shard.blob))?;
                Ok(Answer::default())
            }
            Operation::Echo { .. } if peer != Permissions::Cluster => Err(Error::Denied),
            Operation::Echo { len } => {
                let mut zeros = Buffer::new(MAX_PAYLOAD_BYTES.min(len as usize));
                zeros.fill(0);
                Ok(Answer { checksums: Checksums::default(), payload: Some(zeros) })
            }
        }
    }

    fn standing(&self, request: &Request, payload: Option<&Buffer>) -> Standing {
        let bytes = match request.operation {
            Operation::Get { len, .. } => len as usize,
            _ => payload.map_or(0, |payload| payload.len()),
        };
        request.sender.map_or(Standing::Clear, |sender| self.crowd.count(sender, REQUEST_COST_BYTES + bytes))
    }

    fn target(&self, drive: DriveId) -> Result<Arc<Target>, Error> {
        let target = self.targets.read().get(&drive).cloned();
        target.ok_or_else(|| Error::Unavailable("this node does not have it".into()))
    }
}

#[async_trait]
impl Handler for Server {
    async fn handle(&self, peer: Permissions, message: Message) -> Message {
        let mut standing = Standing::Clear;
        let served = match record::decode::<Request>(&message.head) {
            Ok(request) => {
                standing = self.standing(&request, message.payload.as_ref());
                self.serve(peer, request, message.payload).await
            }
            Err(error) => Err(Error::Invalid(error.to_string())),
        };
        let (reply, payload) = match served {
            Ok(Answer { checksums, payload }) if standing == Standing::Clear => {
                (Reply::Ok(checksums), payload)
            }
            Ok(Answer { checksums, payload }) => (Reply::Crowded(checksums, standing), payload),
            Err(error) => (Reply::Err(error), None),
        };
        Message { head: record::message(&reply), payload }
    }
}
