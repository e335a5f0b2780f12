//! Choosing the transport for a new connection.

use std::{
    net::SocketAddr,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use millrace_core::endpoint::Endpoint;

use crate::{
    Connection, Error, Transport,
    credential::{Credential, CredentialSource},
};

/// Which transports a client may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// RDMA to each peer that it reaches, and TCP to the others.
    Auto,
    /// RDMA only, with no fallback to TCP.
    Rdma,
    Tcp,
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "rdma" => Ok(Self::Rdma),
            "tcp" => Ok(Self::Tcp),
            _ => Err("choose Auto, RDMA or TCP".into()),
        }
    }
}

/// All that it takes to connect to any peer.
pub struct Dialer {
    pub mode: Mode,
    pub tcp: Arc<dyn Transport>,
    pub tls: OnceLock<Arc<dyn Transport>>,
    pub credential: CredentialSource,
}

impl Dialer {
    /// Connects to an address. Only a failure to reach it over RDMA falls back to TCP, and a refusal does not.
    pub async fn connect(&self, endpoint: Endpoint) -> Result<Arc<dyn Connection>, Error> {
        let Endpoint { address, rdma, tls } = endpoint;
        let credential = self.credential.current()?;
        match self.mode {
            Mode::Rdma => return connect_rdma(address, &credential).await,
            Mode::Auto if rdma => match connect_rdma(address, &credential).await {
                Err(Error::Connection(reason)) => {
                    tracing::warn!(peer = %address, reason, "falling back to TCP")
                }
                outcome => return outcome,
            },
            Mode::Auto | Mode::Tcp => {}
        }
        let tcp = if tls { self.tls.get() } else { Some(&self.tcp) };
        tcp.ok_or_else(|| Error::Protocol("the peer asks for TLS".into()))?
            .connect(address, &credential)
            .await
    }
}

#[cfg(feature = "rdma")]
async fn connect_rdma(address: SocketAddr, credential: &Credential) -> Result<Arc<dyn Connection>, Error> {
    crate::rdma::Rdma.connect(address, credential).await
}

#[cfg(not(feature = "rdma"))]
async fn connect_rdma(_: SocketAddr, _: &Credential) -> Result<Arc<dyn Connection>, Error> {
    Err(Error::Connection("this build has no RDMA transport".into()))
}
