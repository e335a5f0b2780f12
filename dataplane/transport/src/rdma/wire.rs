//! The messages that travel as SENDs. They are encoded by position, so the order of their fields is the protocol.

use serde::{Deserialize, Serialize};

/// A range of the peer's registered memory.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

/// A request.
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub id: u64,
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
    /// Where the server is to READ the request's payload.
    pub source: Option<Remote>,
    /// Where the server is to WRITE the reply's payload.
    pub sink: Option<Remote>,
}

/// A reply.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub id: u64,
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
    /// How much was written to the sink.
    pub payload_len: usize,
}
