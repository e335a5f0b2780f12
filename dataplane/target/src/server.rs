//! Serves all of a node's drives behind one address.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, checksum::Checksums, ids::DriveId, record};
use millrace_protocol::target::{Error, Operation, Reply, Request};
use millrace_telemetry::metrics::{Buckets, Count, Counter, Histogram, Scoped};
use millrace_transport::{Handler, MAX_PAYLOAD_BYTES, Message, admission::OVERDUE, credential::Permissions};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::drive::Drive;

static SECONDS: Histogram<2> = Histogram::seconds(
    "target_request_seconds",
    "How long a drive took over requests for shards",
    ["drive", "operation"],
);
static BYTES: Counter<2> =
    Counter::new("target_bytes", "Shard bytes that a drive stored, sent or checked", ["drive", "operation"]);
static ERRORS: Counter<2> =
    Counter::new("target_errors", "Requests for shards that failed", ["drive", "operation"]);

struct Meter {
    seconds: Scoped<Buckets>,
    bytes: Scoped<Count>,
    errors: Scoped<Count>,
}

/// A drive that has finished nothing for a while is given no more than this many requests.
const MAX_STALLED_REQUESTS: usize = 8;

/// A drive's requests in progress.
struct Queue {
    len: usize,
    /// When one last ended, or the first of them began.
    moved: Instant,
}

/// A request's place in its drive's queue.
struct Queued(Arc<Target>);

impl Queued {
    /// Fails if the drive has hung, since each request that waited for it would hold the node's memory.
    fn join(target: Arc<Target>) -> Result<Self, Error> {
        let mut queue = target.queue.lock();
        if queue.len == 0 {
            queue.moved = Instant::now();
        } else if queue.len >= MAX_STALLED_REQUESTS && queue.moved.elapsed() >= OVERDUE {
            return Err(Error::Unavailable("it does not answer".into()));
        }
        queue.len += 1;
        drop(queue);
        Ok(Self(target))
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.len -= 1;
        queue.moved = Instant::now();
    }
}

struct Target {
    drive: Arc<Drive>,
    queue: Mutex<Queue>,
    put: Meter,
    get: Meter,
    check: Meter,
}

#[derive(Default)]
pub struct Server {
    targets: RwLock<HashMap<DriveId, Arc<Target>>>,
}

impl Meter {
    async fn run<T>(&self, len: usize, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let began = Instant::now();
        let outcome = work.await;
        self.seconds.observe(began.elapsed().as_secs_f64());
        if outcome.is_ok() {
            self.bytes.inc_by(len as u64)
        } else {
            self.errors.inc()
        };
        outcome
    }
}

impl Server {
    /// `path` names it in metrics.
    pub fn add(&self, drive: Arc<Drive>, path: &str) {
        let [put, get, check] =
            ["put", "get", "check"].map(|operation| [path, operation]).map(|labels| Meter {
                seconds: SECONDS.scoped(labels),
                bytes: BYTES.scoped(labels),
                errors: ERRORS.scoped(labels),
            });
        let queue = Mutex::new(Queue { len: 0, moved: Instant::now() });
        self.targets.write().insert(drive.id(), Arc::new(Target { drive, queue, put, get, check }));
    }

    async fn serve(
        &self,
        peer: Permissions,
        request: Request,
        payload: Option<Buffer>,
    ) -> Result<(Checksums, Option<Buffer>), Error> {
        let target = |volume| {
            let target = self.targets.read().get(&request.drive).cloned();
            let target = target.ok_or_else(|| Error::Unavailable("this node does not have it".into()));
            let target = if peer.allows(volume) { target? } else { return Err(Error::Denied) };
            target.drive.client_requests.fetch_add((!request.background).into(), Ordering::Relaxed);
            Queued::join(target)
        };
        match request.operation {
            Operation::Put { shard, cell_bytes, checksums } => {
                let queued = target(shard.blob.volume)?;
                let Target { drive, put, .. } = &*queued.0;
                let bytes = payload.ok_or_else(|| Error::Invalid("a shard must have a payload".into()))?;
                put.run(bytes.len(), drive.put(shard, cell_bytes, checksums, bytes)).await?;
            }
            Operation::Get { shard, cell_bytes, offset, len } => {
                let queued = target(shard.blob.volume)?;
                let Target { drive, get, .. } = &*queued.0;
                let (checksums, bytes) =
                    get.run(len as usize, drive.get(shard, cell_bytes, offset, len)).await?;
                return Ok((checksums, Some(bytes)));
            }
            Operation::Check { shard, cell_bytes, len } => {
                let queued = target(shard.blob.volume)?;
                let Target { drive, check, .. } = &*queued.0;
                let checked = check.run(len as usize, drive.check(shard, cell_bytes, len)).await;
                checked.inspect_err(|_| drive.note_damage(shard.blob))?;
            }
            Operation::Echo { .. } if peer != Permissions::Cluster => return Err(Error::Denied),
            Operation::Echo { len } => {
                let mut zeros = Buffer::new(MAX_PAYLOAD_BYTES.min(len as usize));
                zeros.fill(0);
                return Ok((Checksums::default(), Some(zeros)));
            }
        }
        Ok((Checksums::default(), None))
    }
}

#[async_trait]
impl Handler for Server {
    async fn handle(&self, peer: Permissions, message: Message) -> Message {
        let served = match record::decode::<Request>(&message.head) {
            Ok(request) => self.serve(peer, request, message.payload).await,
            Err(error) => Err(Error::Invalid(error.to_string())),
        };
        let (reply, payload): (Reply, _) = match served {
            Ok((checksums, payload)) => (Ok(checksums), payload),
            Err(error) => (Err(error), None),
        };
        Message { head: record::message(&reply), payload }
    }
}
