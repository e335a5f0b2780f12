//! The server's side, whatever the transport.

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Message,
    admission::{Gate, Memory, RouteId},
    credential::{ClusterKey, Permissions},
};

/// The code that answers a server's requests.
#[async_trait]
pub trait Handler: Send + Sync {
    /// Answers a request. The peer has proved its permissions, and the handler decides whether they allow the request.
    async fn handle(&self, peer: Permissions, request: Message) -> Message;
}

/// What a listener serves. Clones share one memory budget.
#[derive(Clone)]
pub struct Service {
    pub(crate) key: ClusterKey,
    pub handler: Arc<dyn Handler>,
    memory: Memory,
}

impl Service {
    pub fn new(key: ClusterKey, handler: Arc<dyn Handler>) -> Self {
        Self { key, handler, memory: Memory::new() }
    }

    /// The gate for a new connection.
    pub fn gate(&self, route: Option<RouteId>) -> Gate {
        self.memory.gate(route)
    }
}

/// A server that is listening. Dropping it stops listening and closes the connections that it accepted.
pub struct Listener {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Listener {
    /// Runs `accept`, which serves connections to `address`, until the listener is dropped.
    pub fn new(address: SocketAddr, accept: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { address, _task: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }
}
