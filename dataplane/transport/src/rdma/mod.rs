//! The RDMA transport: reliable connections through `rdma_cm`.
//!
//! Heads travel as SENDs. A request names the client's registered buffers, and the server moves the payload with a
//! one-sided READ or WRITE. A write therefore costs one more round trip than a SEND would, and in return the server
//! alone decides when its memory is used.
//!
//! # Invariants
//!
//! - The server never gives out a key to its memory, and the client sends keys only after the handshake. The two roles have
//!   protection domains of their own, so a process's keys as a client are of no use to those who connect to it.
//! - The client keeps a call's buffers until the reply arrives or the queue pair is destroyed.

mod alarms;
mod client;
mod device;
mod events;
mod link;
mod manager;
pub mod ports;
mod queue_pair;
mod server;
#[cfg(feature = "testing")]
pub mod testing;
mod verbs;
mod wire;

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use tokio::time::timeout;

use self::client::Client;
pub use self::{device::set_relaxed_ordering, events::set_dscp};
use crate::{
    Connection, Error, Listener, Service, Transport, admission::RouteId, connection::CONNECT_TIMEOUT,
    credential::Credential, error::log_end, handshake,
};

/// The RDMA transport, over whichever device leads to each address.
pub struct Rdma;

#[async_trait]
impl Transport for Rdma {
    async fn connect(
        &self,
        address: SocketAddr,
        credential: &Credential,
        route: RouteId,
    ) -> Result<Arc<dyn Connection>, Error> {
        let connect = async {
            let mut link = manager::connect(address).await?;
            let calls = handshake::as_client(&mut link, credential, route).await?;
            Ok(Arc::new(Client::start(link, calls)) as Arc<dyn Connection>)
        };
        timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| Error::timed_out())?
    }

    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error> {
        let acceptor = manager::Acceptor::bind(address)?;
        let address = acceptor.address;
        let accept = acceptor.run(move |link| {
            let serving = server::serve(link, service.clone());
            async move { log_end("RDMA client", serving.await) }
        });
        Ok(Listener::new(address, accept))
    }
}
