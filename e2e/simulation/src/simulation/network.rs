//! A transport whose messages can be late, lost or cut off, in either direction.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, checksum::Checksums, endpoint::TransportKind, record};
use millrace_protocol::{
    metadata::{Reply, Response},
    target,
    target::Operation,
};
use millrace_transport::{
    Connection, Error, Listener, Message, Request, Service, Transport,
    admission::{Gate, RouteId},
    credential::{Credential, Permissions},
};
use tokio_util::sync::CancellationToken;

use super::world::{Bug, Process};

pub const DATA_PORT: u16 = 1;
pub const METADATA_PORT: u16 = 2;

pub struct Network(pub Arc<Process>);

struct Link {
    client: Arc<Process>,
    server: Arc<Process>,
    service: Service,
    gate: Gate,
    is_metadata: bool,
    closed: CancellationToken,
}

#[async_trait]
impl Transport for Network {
    async fn connect(
        &self,
        address: SocketAddr,
        _: &Credential,
        route: RouteId,
    ) -> Result<Arc<dyn Connection>, Error> {
        self.0.step().await;
        let found = self
            .0
            .world
            .listeners
            .lock()
            .get(&address)
            .cloned()
            .filter(|(_, _, closed)| !closed.is_cancelled());
        let (server, service, closed) = found.ok_or_else(|| Error::Connection("refused".into()))?;
        if !self.0.world.carry(self.0.host, server.host).await {
            tokio::time::sleep(Duration::from_secs(5)).await;
            return Err(Error::Connection("timed out".into()));
        }
        Ok(Arc::new(Link {
            client: self.0.clone(),
            closed: closed.child_token(),
            server,
            gate: service.gate(Some(route)),
            service,
            is_metadata: address.port() == METADATA_PORT,
        }))
    }

    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error> {
        let closed = self.0.dead.child_token();
        self.0.world.listeners.lock().insert(address, (self.0.clone(), service, closed.clone()));
        let closing = closed.drop_guard();
        Ok(Listener::new(address, async move {
            let _closing = closing;
            std::future::pending().await
        }))
    }
}

fn forge(request: &[u8], reply: &mut Message) {
    if let (Ok(target::Request { operation: Operation::Get { shard, offset, .. }, .. }), Some(bytes)) =
        (record::decode(request), &mut reply.payload)
    {
        bytes[0] ^= 1;
        reply.head = record::message(&target::Reply::Ok(Checksums::of(shard, offset, bytes)));
    }
}

fn drop_recalls(reply: &mut Message) {
    if let Ok(mut response) = record::decode::<Response>(&reply.head)
        && let Ok(Reply::Recalls(answer)) = &mut response.reply
    {
        answer.recalls.clear();
        reply.head = record::message(&response);
    }
}

#[async_trait]
impl Connection for Link {
    async fn call(&self, request: Request) -> Result<Message, Error> {
        self.client.step().await;
        let from = self.client.host;
        let server = self.server.clone();
        let handler = self.service.handler.clone();
        let closed = self.closed.clone();
        let gate = self.gate.clone();
        let is_metadata = self.is_metadata;
        // A task of its own, since a request may arrive after its sender has given up or died.
        let delivery = tokio::spawn(async move {
            let world = &server.world;
            let head = request.head.clone();
            let lost = || {
                // The connection is reset, or else the caller times out.
                fastrand::bool().then(|| closed.cancel());
                None
            };
            if !world.carry(from, server.host).await {
                return lost();
            }
            server.step().await;
            if is_metadata {
                server.queue().await;
            }
            let payload = request.payload.map(|bytes| Buffer::copy_of(&bytes));
            let mut pass = gate
                .admit(head.len() + payload.as_deref().map_or(0, <[u8]>::len) + request.reply_capacity)
                .await;
            let mut reply = pass
                .handle(handler.handle(Permissions::Cluster, Message { head: request.head, payload }))
                .await;
            world.traffic.lock().messages += 1;
            world.traffic.lock().message_bytes += (head.len() + reply.head.len()) as u64;
            if world.bug == Some(Bug::ChecksumsFollowTheBytes) {
                forge(&head, &mut reply);
            }
            if world.bug == Some(Bug::RecallsAreEmpty) {
                drop_recalls(&mut reply);
            }
            server.step().await;
            if pass.transfer(world.carry(server.host, from)).await { Some(reply) } else { lost() }
        });
        let reply = async {
            match delivery.await.unwrap() {
                Some(reply) => reply,
                None => std::future::pending().await,
            }
        };
        let reply = self.closed.run_until_cancelled(reply).await;
        self.client.step().await;
        reply.ok_or_else(|| Error::Connection("the connection closed".into()))
    }

    fn close(&self) {
        self.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }
}
