//! Authenticated requests and replies between Millrace's processes.
//!
//! A message is a small *head* and an optional *payload*. The head is opaque here. The payload lives in
//! a pooled buffer, and moves by whatever is cheapest: the byte stream on TCP, one-sided transfers on RDMA.

pub mod admission;
pub mod credential;
pub mod keys;
pub mod network;
pub mod peers;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod tcp;

mod calls;
mod handshake;

use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, endpoint::TransportKind, layout::MAX_CELL_BYTES};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    admission::{Gate, Memory},
    credential::{ClusterKey, Credential, Permissions},
};

pub const MAX_PAYLOAD_BYTES: usize = MAX_CELL_BYTES as usize;
/// The largest head that every transport carries. TCP carries more.
pub const MAX_PORTABLE_HEAD_BYTES: usize = 15 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request may or may not have been carried out.
    #[error("{0}")]
    Connection(String),
    #[error("authentication failed: {0}")]
    Refused(String),
    #[error("protocol error: {0}")]
    Protocol(String),
}

impl Error {
    fn closed() -> Self {
        Self::Connection("the connection closed".into())
    }

    fn timed_out() -> Self {
        Self::Connection("timed out".into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Connection(error.to_string())
    }
}

impl From<millrace_core::record::DecodeError> for Error {
    fn from(error: millrace_core::record::DecodeError) -> Self {
        Self::Protocol(error.to_string())
    }
}

#[derive(Clone, Default)]
pub struct Request {
    pub head: Vec<u8>,
    /// Shared, so that the caller can send it again while an abandoned call still holds it.
    pub payload: Option<Arc<Buffer>>,
    /// The most payload that the reply may carry.
    pub reply_capacity: usize,
}

impl Request {
    fn check(&self, max_head_bytes: usize) -> Result<(), Error> {
        check_sizes(self.head.len(), max_head_bytes, self.payload_len(), self.reply_capacity)
    }

    fn payload_len(&self) -> usize {
        self.payload.as_ref().map_or(0, |payload| payload.len())
    }
}

fn check_sizes(head: usize, max_head: usize, payload: usize, reply_capacity: usize) -> Result<(), Error> {
    if head > max_head || payload.max(reply_capacity) > MAX_PAYLOAD_BYTES {
        return Err(Error::Protocol(format!(
            "a message exceeds the limits of {max_head} bytes of head and {MAX_PAYLOAD_BYTES} of payload"
        )));
    }
    Ok(())
}

#[derive(Default)]
pub struct Message {
    pub head: Vec<u8>,
    pub payload: Option<Buffer>,
}

impl Message {
    fn payload_len(&self) -> usize {
        self.payload.as_ref().map_or(0, |payload| payload.len())
    }
}

#[async_trait]
pub trait Connection: Send + Sync {
    /// Many calls can be in flight. Dropping the future abandons the call safely.
    async fn call(&self, request: Request) -> Result<Message, Error>;
    /// Fails the calls in flight, and all later ones.
    fn close(&self);
    fn is_closed(&self) -> bool;
    fn kind(&self) -> TransportKind;
}

#[async_trait]
pub trait Handler: Send + Sync {
    /// `peer` has proved its claims; whether they allow this request is for the handler to say.
    async fn handle(&self, peer: Permissions, request: Message) -> Message;
}

/// What a listener serves. Clones share one memory budget.
#[derive(Clone)]
pub struct Service {
    key: ClusterKey,
    pub handler: Arc<dyn Handler>,
    memory: Memory,
}

impl Service {
    pub fn new(key: ClusterKey, handler: Arc<dyn Handler>) -> Self {
        Self { key, handler, memory: Memory::new() }
    }

    /// For a new connection.
    pub fn gate(&self) -> Gate {
        self.memory.gate()
    }
}

/// Dropping it stops listening and closes the connections that it accepted.
pub struct Listener {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Listener {
    pub fn new(address: SocketAddr, accept: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { address, _task: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }
}

#[async_trait]
pub trait Transport: Send + Sync {
    async fn connect(
        &self,
        address: SocketAddr,
        credential: &Credential,
    ) -> Result<Arc<dyn Connection>, Error>;
    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error>;
}

/// Connections come and go; only a refusal or a broken protocol deserves an operator's attention.
fn log_end(peer: impl fmt::Display, outcome: Result<(), Error>) {
    match outcome {
        Ok(()) | Err(Error::Connection(_)) => tracing::debug!(%peer, ?outcome, "connection ended"),
        Err(error) => tracing::warn!(%peer, %error, "closed a connection"),
    }
}
