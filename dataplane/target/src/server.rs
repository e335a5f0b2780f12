//! Serves all of a node's drives behind one address.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, checksum::Checksums, ids::DriveId, record};
use millrace_telemetry::metrics::{Counter, outcome};
use millrace_transport::{Handler, Message, credential::Claims};
use parking_lot::RwLock;

use crate::{
    drive::Drive,
    protocol::{Error, Operation, Reply, Request},
};

static REQUESTS: Counter<2> =
    Counter::new("target_requests", "Requests served by targets", ["operation", "result"]);
static BYTES: Counter<1> =
    Counter::new("target_bytes", "Shard bytes read and written by targets", ["operation"]);

#[derive(Default)]
pub struct Server {
    drives: RwLock<HashMap<DriveId, Arc<Drive>>>,
}

impl Server {
    pub fn add(&self, drive: Arc<Drive>) {
        self.drives.write().insert(drive.id(), drive);
    }

    async fn serve(
        &self,
        peer: Claims,
        request: Request,
        payload: Option<Buffer>,
    ) -> Result<(Checksums, Option<Buffer>), Error> {
        let (Operation::Put { shard, .. } | Operation::Get { shard, .. } | Operation::Check { shard, .. }) =
            request.operation;
        if !peer.allows(shard.blob.volume) {
            return Err(Error::Denied);
        }
        let drive = self.drives.read().get(&request.drive).cloned();
        let drive = drive.ok_or_else(|| Error::Unavailable("this node does not have it".into()))?;
        drive.client_requests.fetch_add((!request.background).into(), Ordering::Relaxed);
        match request.operation {
            Operation::Put { shard, cell_bytes, checksums } => {
                let bytes = payload.ok_or_else(|| Error::Invalid("a shard must have a payload".into()))?;
                let len = bytes.len() as u64;
                drive.put(shard, cell_bytes, checksums, bytes).await?;
                BYTES.with(["put"]).inc_by(len);
            }
            Operation::Get { shard, cell_bytes, offset, len } => {
                let (checksums, bytes) = drive.get(shard, cell_bytes, offset, len).await?;
                BYTES.with(["get"]).inc_by(len.into());
                return Ok((checksums, Some(bytes)));
            }
            Operation::Check { shard, cell_bytes, len } => {
                drive.check(shard, cell_bytes, len).await.inspect_err(|_| drive.note_damage(shard.blob))?
            }
        }
        Ok((Checksums::default(), None))
    }
}

#[async_trait]
impl Handler for Server {
    async fn handle(&self, peer: Claims, message: Message) -> Message {
        let served = match record::decode::<Request>(&message.head) {
            Ok(request) => {
                let name = match request.operation {
                    Operation::Put { .. } => "put",
                    Operation::Get { .. } => "get",
                    Operation::Check { .. } => "check",
                };
                let served = self.serve(peer, request, message.payload).await;
                REQUESTS.with([name, outcome(&served)]).inc();
                served
            }
            Err(error) => Err(Error::Invalid(error.to_string())),
        };
        let (reply, payload): (Reply, _) = match served {
            Ok((checksums, payload)) => (Ok(checksums), payload),
            Err(error) => (Err(error), None),
        };
        Message { head: record::message(&reply), payload }
    }
}
