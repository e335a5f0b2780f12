//! A client's end of an RDMA connection.

use std::sync::Arc;

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, endpoint::TransportKind, record};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    link::Link,
    queue_pair::QueuePair,
    wire::{Answer, Call},
};
use crate::{
    Connection, Error, MAX_PORTABLE_HEAD_BYTES, Message, Request,
    calls::{Calls, Pending},
    handshake::Channel,
};

/// The memory of one call, which the server may read or write until it has answered.
struct Exposed {
    _source: Option<Arc<Buffer>>,
    sink: Option<Buffer>,
    _in_flight: OwnedSemaphorePermit,
}

/// What the callers and the task that receives replies share. The queue pair is destroyed before the memory that it
/// exposes is dropped.
struct Shared {
    queue_pair: Arc<QueuePair>,
    calls: Calls<Exposed>,
}

pub struct Client {
    shared: Arc<Shared>,
    /// One permit for each call that may be in flight, which is one for each receive that awaits a reply.
    in_flight: Arc<Semaphore>,
}

impl Client {
    /// Takes over a link whose handshake is done, to a server that takes so many calls at once.
    pub fn start(mut link: Link, calls: usize) -> Self {
        let shared = Arc::new(Shared { queue_pair: link.queue_pair.clone(), calls: Calls::new() });
        let client = Self {
            shared: shared.clone(),
            in_flight: Arc::new(Semaphore::new(calls.min(link.queue_pair.own_receives as usize))),
        };
        tokio::spawn(async move {
            let receive = receive_replies(&mut link, &shared.calls);
            let outcome = shared.calls.closed.run_until_cancelled(receive).await;
            tracing::debug!(?outcome, "RDMA connection ended");
            shared.queue_pair.destroy();
            shared.calls.closed.cancel();
        });
        client
    }
}

/// Hands each reply to its caller, until the connection fails.
async fn receive_replies(link: &mut Link, calls: &Calls<Exposed>) -> Result<(), Error> {
    loop {
        let Answer { id, head, payload_len } = record::decode(&link.receive().await?)?;
        let Pending { caller, kept: exposed } = calls.finish(id)?;
        let mut payload = exposed.sink.filter(|_| payload_len > 0);
        if payload_len > payload.as_ref().map_or(0, |sink| sink.len()) {
            return Err(Error::reply_too_large());
        }
        if let Some(sink) = &mut payload {
            sink.set_len(payload_len);
        }
        let _ = caller.send(Message { head, payload });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.queue_pair.destroy();
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

#[async_trait]
impl Connection for Client {
    async fn call(&self, request: Request) -> Result<Message, Error> {
        request.check(MAX_PORTABLE_HEAD_BYTES)?;
        let Shared { queue_pair, calls } = &*self.shared;
        let in_flight = calls.closed.run_until_cancelled(self.in_flight.clone().acquire_owned()).await;
        let in_flight = in_flight.and_then(Result::ok).ok_or_else(Error::closed)?;
        let permit = queue_pair.reserve().await?;

        let sink = (request.reply_capacity > 0).then(|| Buffer::new(request.reply_capacity));
        let expose = |buffer: Option<&Buffer>| {
            buffer.filter(|buffer| !buffer.is_empty()).map(|buffer| queue_pair.expose(buffer)).transpose()
        };
        let source = expose(request.payload.as_deref())?;
        let remote_sink = expose(sink.as_ref())?;

        let (id, reply) = calls.begin(Exposed { _source: request.payload, sink, _in_flight: in_flight });
        let call = record::stored(&Call { id, head: request.head, source, sink: remote_sink });
        drop(queue_pair.send(permit, &call).inspect_err(|_| self.close())?);
        reply.await
    }

    fn close(&self) {
        self.shared.calls.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.shared.calls.closed.is_cancelled()
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Rdma
    }
}
