//! Where a server listens, and how it is reached.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// Where a server listens. RDMA has its own port space, and uses the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub rdma: bool,
    /// Whether TCP to it goes inside TLS.
    #[serde(default, skip_serializing_if = "crate::record::is_default")]
    pub tls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TransportKind {
    Tcp,
    Rdma,
}

impl TransportKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Rdma => "RDMA",
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
