//! A client's end of a TCP connection. One task writes its requests and reads its replies.
//!
//! On a quiet connection, a caller writes a small request itself, which saves waking that task. On a busy one every
//! request is queued, so that many share a system call.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use millrace_core::{endpoint::TransportKind, shared::Landing};
use tokio::sync::{Mutex, mpsc};

use super::{
    MAX_HEAD_BYTES,
    stream::{MAX_QUEUED_FRAMES, Queued, Reader, Sent, Stream, Writer},
};
use crate::{
    Connection, Error, Message, Request,
    calls::{Calls, Pending},
};

/// A connection with more calls in flight than this is busy.
const QUIET_CALLS: usize = 8;

/// What a call has asked of its reply.
struct Expected {
    capacity: usize,
    landing: Option<Arc<Landing>>,
}

pub struct Client {
    calls: Arc<Calls<Expected>>,
    queue: mpsc::Sender<Queued<()>>,
    /// It belongs to the task, so that the socket closes when the task ends.
    writer: Weak<Mutex<Writer>>,
}

impl Client {
    /// Takes over a stream whose handshake is done.
    pub fn start(Stream { mut reader, writer }: Stream) -> Self {
        let (queue, queued) = mpsc::channel(MAX_QUEUED_FRAMES);
        let writer = Arc::new(Mutex::new(writer));
        let client = Self { calls: Arc::new(Calls::new()), queue, writer: Arc::downgrade(&writer) };
        let calls = client.calls.clone();
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = receive_replies(&mut reader, &calls) => outcome,
                outcome = Writer::send_all(&writer, queued) => outcome,
                () = calls.closed.cancelled() => Ok(()),
            };
            tracing::debug!(?outcome, "TCP connection ended");
            calls.closed.cancel();
        });
        client
    }

    /// Writes a request from the caller's thread, if the connection is quiet. The caller must have a place in the queue.
    fn send_if_quiet(&self, id: u64, request: &Request) -> Sent {
        let is_first = self.queue.capacity() == MAX_QUEUED_FRAMES - 1;
        if is_first
            && self.calls.in_flight() <= QUIET_CALLS
            && !self.is_closed()
            && let Some(writer) = self.writer.upgrade()
            && let Ok(mut writer) = writer.try_lock()
        {
            return writer.send_now(id, request);
        }
        Sent::Nothing
    }
}

/// Hands each reply to its caller, until the connection fails.
async fn receive_replies(reader: &mut Reader, calls: &Calls<Expected>) -> Result<(), Error> {
    loop {
        let header = reader.header().await?;
        let Pending { caller, kept: expected } = calls.finish(header.id)?;
        if header.payload_len > expected.capacity {
            return Err(Error::reply_too_large());
        }
        let reply = match expected.landing.filter(|landing| landing.takes(header.payload_len)) {
            Some(landing) => reader.body_into(&header, &landing).await?,
            None => reader.body(&header).await?,
        };
        let _ = caller.send(reply);
    }
}

#[async_trait]
impl Connection for Client {
    async fn call(&self, request: Request) -> Result<Message, Error> {
        request.check(MAX_HEAD_BYTES)?;
        let permit = self.queue.reserve().await.map_err(|_| Error::closed())?;
        let expected = Expected { capacity: request.reply_capacity, landing: request.landing.clone() };
        let (id, reply) = self.calls.begin(expected);
        match self.send_if_quiet(id, &request) {
            Sent::Nothing => permit.send(Queued { id, frame: Some(request), until_sent: () }),
            Sent::Buffered => permit.send(Queued { id, frame: None, until_sent: () }),
            Sent::All => drop(permit),
        }
        reply.await
    }

    fn close(&self) {
        self.calls.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.calls.closed.is_cancelled()
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }
}
