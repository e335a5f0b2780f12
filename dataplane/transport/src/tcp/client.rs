//! A client's end of a TCP connection. One task writes its requests and reads its replies.

use std::sync::Arc;

use async_trait::async_trait;
use millrace_core::endpoint::TransportKind;
use tokio::sync::mpsc;

use super::{
    MAX_HEAD_BYTES,
    stream::{MAX_QUEUED_FRAMES, Queued, Reader, Stream},
};
use crate::{
    Connection, Error, Message, Request,
    calls::{Calls, Pending},
};

pub struct Client {
    /// The calls in flight, each with the reply capacity that it asked for.
    calls: Arc<Calls<usize>>,
    queue: mpsc::Sender<Queued<()>>,
}

impl Client {
    /// Takes over a stream whose handshake is done.
    pub fn start(Stream { mut reader, writer }: Stream) -> Self {
        let (queue, queued) = mpsc::channel(MAX_QUEUED_FRAMES);
        let client = Self { calls: Arc::new(Calls::new()), queue };
        let calls = client.calls.clone();
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = receive_replies(&mut reader, &calls) => outcome,
                outcome = writer.send_all(queued) => outcome,
                () = calls.closed.cancelled() => Ok(()),
            };
            tracing::debug!(?outcome, "TCP connection ended");
            calls.closed.cancel();
        });
        client
    }
}

/// Hands each reply to its caller, until the connection fails.
async fn receive_replies(reader: &mut Reader, calls: &Calls<usize>) -> Result<(), Error> {
    loop {
        let header = reader.header().await?;
        let Pending { caller, kept: reply_capacity } = calls.finish(header.id)?;
        if header.payload_len > reply_capacity {
            return Err(Error::reply_too_large());
        }
        let _ = caller.send(reader.body(&header).await?);
    }
}

#[async_trait]
impl Connection for Client {
    async fn call(&self, request: Request) -> Result<Message, Error> {
        request.check(MAX_HEAD_BYTES)?;
        let permit = self.queue.reserve().await.map_err(|_| Error::closed())?;
        let (id, reply) = self.calls.begin(request.reply_capacity);
        permit.send(Queued { id, frame: request, until_sent: () });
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
