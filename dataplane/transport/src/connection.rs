//! What every transport offers.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::endpoint::TransportKind;

use crate::{Error, Listener, Message, Request, Service, admission::RouteId, credential::Credential};

/// How long a connection may take to be made, with its handshake.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A client's end of an authenticated connection.
#[async_trait]
pub trait Connection: Send + Sync {
    /// Sends a request and waits for its reply. Many calls can be in flight, and dropping the future abandons one
    /// safely.
    async fn call(&self, request: Request) -> Result<Message, Error>;
    /// Fails the calls in flight, and all later ones.
    fn close(&self);
    fn is_closed(&self) -> bool;
    fn kind(&self) -> TransportKind;
}

/// A way to make and accept connections.
#[async_trait]
pub trait Transport: Send + Sync {
    async fn connect(
        &self,
        address: SocketAddr,
        credential: &Credential,
        route: RouteId,
    ) -> Result<Arc<dyn Connection>, Error>;
    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error>;
}
