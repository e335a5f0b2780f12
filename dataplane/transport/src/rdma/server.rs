//! A server's end of an RDMA connection. Each call is a task, and one that fails ends the connection.

use std::sync::Arc;

use millrace_core::{record, sizes::MAX_RAIL_CALLS};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    link::Link,
    queue_pair::QueuePair,
    wire::{Answer, Call},
};
use crate::{
    Error, MAX_PORTABLE_HEAD_BYTES, Message, Service,
    admission::Gate,
    connection::CONNECT_TIMEOUT,
    credential::Permissions,
    error::log_end,
    handshake::{self, Channel, Peer},
    message::check_sizes,
};

/// Serves one client until its connection ends.
pub async fn serve(mut link: Link, service: Service) -> Result<(), Error> {
    let authenticate = handshake::as_server(&mut link, &service.key);
    let Peer { permissions: peer, route } =
        timeout(CONNECT_TIMEOUT, authenticate).await.map_err(|_| Error::timed_out())??;
    let gate = service.gate(route);
    let in_progress = Arc::new(Semaphore::new(2 * MAX_RAIL_CALLS));
    loop {
        let call: Call = record::decode(&link.receive().await?)?;
        if peer.expired() {
            return Err(Error::token_expired());
        }
        let permit = in_progress.clone().acquire_owned().await;
        let queue_pair = link.queue_pair.clone();
        let service = service.clone();
        let gate = gate.clone();
        tokio::spawn(async move {
            if let Err(error) = answer(&queue_pair, &service, &gate, peer, call).await {
                log_end("RDMA client", Err(error));
                queue_pair.destroy();
            }
            drop(permit);
        });
    }
}

/// Reads a call's payload, runs the handler, and sends the reply.
async fn answer(
    queue_pair: &QueuePair,
    service: &Service,
    gate: &Gate,
    peer: Permissions,
    call: Call,
) -> Result<(), Error> {
    let source_len = call.source.map_or(0, |source| source.len as usize);
    let sink_len = call.sink.map_or(0, |sink| sink.len as usize);
    check_sizes(call.head.len(), MAX_PORTABLE_HEAD_BYTES, source_len, sink_len)?;
    let mut pass = gate.admit(source_len + sink_len).await;
    let payload = match call.source {
        Some(source) => Some(pass.transfer(queue_pair.read(source)).await?),
        None => None,
    };

    let reply = pass.handle(service.handler.handle(peer, Message { head: call.head, payload })).await;
    let payload_len = reply.payload_len();
    check_sizes(reply.head.len(), MAX_PORTABLE_HEAD_BYTES, payload_len, 0)?;
    if payload_len > sink_len {
        return Err(Error::reply_too_large());
    }

    let send = async {
        // A reliable connection keeps order: the bytes are in place before the answer arrives.
        if let (Some(payload), Some(sink)) = (reply.payload.filter(|_| payload_len > 0), call.sink) {
            drop(queue_pair.write(queue_pair.reserve().await?, payload, sink)?);
        }
        let answer = record::stored(&Answer { id: call.id, head: reply.head, payload_len });
        queue_pair.send(queue_pair.reserve().await?, &answer)?.wait().await.map(drop)
    };
    pass.transfer(send).await
}
