//! A view beneath [`Connection`](crate::Connection), for the tests in `tests/rdma`. Only the `testing` feature builds
//! it.

use std::net::SocketAddr;

use millrace_core::record;

pub use super::queue_pair::Settings;
use super::{
    link::Link,
    manager,
    wire::{Call, Remote},
};
use crate::{
    Error,
    admission::RouteId,
    credential::Credential,
    handshake::{self, Channel},
};

/// A client's connection that has passed the handshake, and keeps no record of its calls.
pub struct RawConnection(Link);

impl RawConnection {
    pub async fn open(address: SocketAddr, credential: &Credential) -> Result<Self, Error> {
        let mut link = manager::connect(address).await?;
        handshake::as_client(&mut link, credential, RouteId::generate()).await?;
        Ok(Self(link))
    }

    /// Asks the device how it has set up this connection.
    pub fn settings(&self) -> Result<Settings, Error> {
        self.0.queue_pair.settings()
    }

    /// Sends a call whose payload is not in registered memory, as when a client dies in the middle of a call. The
    /// server's READ then fails.
    pub async fn send_call_whose_payload_has_gone(&self, id: u64, head: Vec<u8>) -> Result<(), Error> {
        let gone = Remote { address: 4096, key: 0xde_ad00, len: 100 };
        let call = record::stored(&Call { id, head, source: Some(gone), sink: None });
        let permit = self.0.queue_pair.reserve().await?;
        self.0.queue_pair.send(permit, &call)?;
        Ok(())
    }

    /// The server's next message, undecoded.
    pub async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        self.0.receive().await
    }
}
