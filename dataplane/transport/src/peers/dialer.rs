//! Choosing the transport for a new connection.

use std::{
    net::SocketAddr,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use millrace_core::endpoint::{Endpoint, TransportKind};
use millrace_telemetry::metrics::Counter;

use crate::{
    Connection, Error, Transport,
    admission::RouteId,
    credential::{Credential, CredentialSource},
};

static CONNECTIONS: Counter<1> =
    Counter::new("transport_connections", "Connections made to peers", ["transport"]);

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
    /// How many connections for large calls an address may have over TCP.
    pub tcp_connections: usize,
}

impl Dialer {
    /// Connects to an address. Only a failure to reach it over RDMA falls back to TCP, and a refusal does not.
    pub async fn connect(&self, endpoint: Endpoint, route: RouteId) -> Result<Arc<dyn Connection>, Error> {
        match self.mode {
            Mode::Rdma => return self.connect_over(TransportKind::Rdma, endpoint, route).await,
            Mode::Auto if endpoint.rdma => {
                match self.connect_over(TransportKind::Rdma, endpoint, route).await {
                    Err(Error::Connection(reason)) => {
                        tracing::warn!(peer = %endpoint.address, reason, "falling back to TCP")
                    }
                    outcome => return outcome,
                }
            }
            Mode::Auto | Mode::Tcp => {}
        }
        self.connect_over(TransportKind::Tcp, endpoint, route).await
    }

    pub async fn connect_over(
        &self,
        kind: TransportKind,
        endpoint: Endpoint,
        route: RouteId,
    ) -> Result<Arc<dyn Connection>, Error> {
        let credential = self.credential.current()?;
        let connection = match kind {
            TransportKind::Rdma => connect_rdma(endpoint.address, &credential, route).await?,
            TransportKind::Tcp => {
                let tcp = if endpoint.tls { self.tls.get() } else { Some(&self.tcp) };
                let tcp = tcp.ok_or_else(|| Error::Protocol("the peer asks for TLS".into()))?;
                tcp.connect(endpoint.address, &credential, route).await?
            }
        };
        CONNECTIONS.with([connection.kind().name()]).inc();
        Ok(connection)
    }
}

#[cfg(feature = "rdma")]
async fn connect_rdma(
    address: SocketAddr,
    credential: &Credential,
    route: RouteId,
) -> Result<Arc<dyn Connection>, Error> {
    crate::rdma::Rdma.connect(address, credential, route).await
}

#[cfg(not(feature = "rdma"))]
async fn connect_rdma(_: SocketAddr, _: &Credential, _: RouteId) -> Result<Arc<dyn Connection>, Error> {
    Err(Error::Connection("this build has no RDMA transport".into()))
}
