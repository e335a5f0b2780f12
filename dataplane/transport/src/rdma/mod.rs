//! The RDMA transport: reliable connections through `rdma_cm`.
//!
//! Heads travel as SENDs. A request names the client's registered buffers, and the server moves the
//! payload with a one-sided READ or WRITE, so the server alone decides when its memory is used and never
//! gives out a key. The client sends keys only after the handshake, and keeps a call's buffers until the
//! reply arrives or the queue pair is destroyed.

mod device;
mod link;
mod manager;
pub mod ports;
mod queue_pair;
#[cfg(feature = "testing")]
pub mod testing;
mod verbs;

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, endpoint::TransportKind, record};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

pub use self::manager::set_dscp;
use self::{
    link::Link,
    queue_pair::{QueuePair, Remote},
};
use crate::{
    CONNECT_TIMEOUT, Connection, Error, Listener, MAX_PORTABLE_HEAD_BYTES, Message, Request, Service,
    Transport,
    admission::Gate,
    calls::Calls,
    check_sizes,
    credential::{Credential, Permissions},
    handshake,
    handshake::Channel,
};

const MAX_CALLS_PER_CONNECTION: usize = 32;

pub struct Rdma;

#[derive(Serialize, Deserialize)]
struct Call {
    id: u64,
    #[serde(with = "serde_bytes")]
    head: Vec<u8>,
    source: Option<Remote>,
    sink: Option<Remote>,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    id: u64,
    #[serde(with = "serde_bytes")]
    head: Vec<u8>,
    /// How much was written to the sink.
    payload_len: usize,
}

/// What the server may still reach for.
struct Exposed {
    _source: Option<Arc<Buffer>>,
    sink: Option<Buffer>,
    _slot: OwnedSemaphorePermit,
}

/// Fields drop in order: the queue pair goes before the memory that it exposes.
struct Shared {
    queue_pair: Arc<QueuePair>,
    calls: Calls<Exposed>,
}

struct Client {
    shared: Arc<Shared>,
    slots: Arc<Semaphore>,
}

impl Client {
    fn start(mut link: Link) -> Self {
        let shared = Arc::new(Shared { queue_pair: link.queue_pair.clone(), calls: Calls::new() });
        let client =
            Self { shared: shared.clone(), slots: Arc::new(Semaphore::new(MAX_CALLS_PER_CONNECTION)) };
        tokio::spawn(async move {
            let receive = async {
                loop {
                    let Answer { id, head, payload_len } = record::decode(&link.receive().await?)?;
                    let (caller, exposed) = shared.calls.finish(id)?;
                    let mut payload = exposed.sink.filter(|_| payload_len > 0);
                    if payload_len > payload.as_ref().map_or(0, |sink| sink.len()) {
                        return Err::<(), _>(Error::Protocol(
                            "the reply is larger than was asked for".into(),
                        ));
                    }
                    payload.iter_mut().for_each(|sink| sink.set_len(payload_len));
                    let _ = caller.send(Message { head, payload });
                }
            };
            let outcome = shared.calls.closed.run_until_cancelled(receive).await;
            tracing::debug!(?outcome, "RDMA connection ended");
            shared.queue_pair.destroy();
            shared.calls.closed.cancel();
        });
        client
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
        let slot = calls.closed.run_until_cancelled(self.slots.clone().acquire_owned()).await;
        let slot = slot.and_then(Result::ok).ok_or_else(Error::closed)?;
        let place = queue_pair.reserve().await?;
        let sink = (request.reply_capacity > 0).then(|| Buffer::new(request.reply_capacity));
        let expose = |buffer: Option<&Buffer>| {
            buffer.filter(|b| !b.is_empty()).map(|b| queue_pair.expose(b)).transpose()
        };
        let source = expose(request.payload.as_deref())?;
        let remote_sink = expose(sink.as_ref())?;
        let (id, reply) = calls.begin(Exposed { _source: request.payload, sink, _slot: slot });
        let call = record::stored(&Call { id, head: request.head, source, sink: remote_sink });
        drop(queue_pair.send(place, &call).inspect_err(|_| self.close())?);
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

async fn answer(
    queue_pair: &QueuePair,
    service: &Service,
    gate: &Gate,
    peer: Permissions,
    call: Call,
) -> Result<(), Error> {
    let [source_len, sink_len] = [call.source, call.sink].map(|remote| remote.map_or(0, |r| r.len as usize));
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
        return Err(Error::Protocol("the reply is larger than was asked for".into()));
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

async fn serve(mut link: Link, service: Service) -> Result<(), Error> {
    let admit = handshake::as_server(&mut link, &service.key);
    let peer = timeout(CONNECT_TIMEOUT, admit).await.map_err(|_| Error::timed_out())??;
    let gate = service.gate();
    let slots = Arc::new(Semaphore::new(2 * MAX_CALLS_PER_CONNECTION));
    loop {
        let call: Call = record::decode(&link.receive().await?)?;
        if peer.expired() {
            return Err(Error::Refused("the token has expired".into()));
        }
        let slot = slots.clone().acquire_owned().await;
        let queue_pair = link.queue_pair.clone();
        let service = service.clone();
        let gate = gate.clone();
        tokio::spawn(async move {
            if let Err(error) = answer(&queue_pair, &service, &gate, peer, call).await {
                crate::log_end("RDMA client", Err(error));
                queue_pair.destroy();
            }
            drop(slot);
        });
    }
}

#[async_trait]
impl Transport for Rdma {
    async fn connect(
        &self,
        address: SocketAddr,
        credential: &Credential,
    ) -> Result<Arc<dyn Connection>, Error> {
        let connect = async {
            let mut link = manager::connect(address).await?;
            handshake::as_client(&mut link, credential).await?;
            Ok(Arc::new(Client::start(link)) as Arc<dyn Connection>)
        };
        timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| Error::timed_out())?
    }

    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error> {
        let acceptor = manager::Acceptor::bind(address)?;
        let address = acceptor.address;
        let task = tokio::spawn(acceptor.run(move |link| {
            let serving = serve(link, service.clone());
            async move { crate::log_end("RDMA client", serving.await) }
        }));
        Ok(Listener { address, _task: AbortOnDropHandle::new(task) })
    }
}
