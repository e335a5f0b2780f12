//! One connection for each peer, made when needed, over the best transport that works.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{Connection, Error, Kind, Message, Request, Transport, credential::CredentialSource, rdma::Rdma};

/// After a failed attempt, callers get the same error for this long rather than each waiting in turn.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

static CONNECTIONS: Counter<1> =
    Counter::new("transport_connections", "Connections made to peers", ["transport"]);
static PAYLOAD: Counter<2> = Counter::new(
    "transport_payload_bytes",
    "Payload bytes moved for this client",
    ["transport", "direction"],
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// RDMA to each peer that it reaches, and TCP to the others.
    Auto,
    /// Never falls back.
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

/// Where a server listens. RDMA has its own port space, and uses the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub rdma: bool,
}

#[derive(Default)]
struct Peer {
    connection: Mutex<Option<Arc<dyn Connection>>>,
    /// Held while connecting.
    last_failure: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

impl Peer {
    fn open_connection(&self) -> Option<Arc<dyn Connection>> {
        self.connection.lock().clone().filter(|connection| !connection.is_closed())
    }
}

pub struct Peers {
    mode: Mode,
    tcp: Arc<dyn Transport>,
    rdma: Arc<dyn Transport>,
    credential: CredentialSource,
    peers: Mutex<HashMap<Endpoint, Arc<Peer>>>,
}

impl Peers {
    pub fn new(mode: Mode, tcp: Arc<dyn Transport>, credential: CredentialSource) -> Self {
        Self { mode, tcp, rdma: Arc::new(Rdma), credential, peers: Mutex::default() }
    }

    /// A call that outlasts `limit` closes its connection, so that the next one starts afresh.
    pub async fn call(
        &self,
        endpoint: Endpoint,
        request: Request,
        limit: Duration,
    ) -> Result<Message, Error> {
        let connection = self.connection(endpoint).await?;
        let sent = request.payload_len();
        let reply = tokio::time::timeout(limit, connection.call(request)).await.map_err(|_| {
            connection.close();
            Error::timed_out()
        })??;
        for (direction, bytes) in [("sent", sent), ("received", reply.payload_len())] {
            if bytes > 0 {
                PAYLOAD.with([connection.kind().name(), direction]).inc_by(bytes as u64);
            }
        }
        Ok(reply)
    }

    /// The transports of the connections that are open now.
    pub fn kinds_in_use(&self) -> BTreeSet<Kind> {
        self.peers.lock().values().filter_map(|peer| Some(peer.open_connection()?.kind())).collect()
    }

    pub async fn connection(&self, endpoint: Endpoint) -> Result<Arc<dyn Connection>, Error> {
        let peer = self.peers.lock().entry(endpoint).or_default().clone();
        if let Some(connection) = peer.open_connection() {
            return Ok(connection);
        }
        let mut last_failure = peer.last_failure.lock().await;
        if let Some(connection) = peer.open_connection() {
            return Ok(connection);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.elapsed() < RECONNECT_DELAY) {
            return Err(error.clone());
        }
        let connection = self.connect(endpoint).await.inspect_err(|error| {
            *last_failure = Some((Instant::now(), error.clone()));
        })?;
        tracing::info!(peer = %endpoint.address, transport = %connection.kind(), "connected");
        CONNECTIONS.with([connection.kind().name()]).inc();
        *peer.connection.lock() = Some(connection.clone());
        Ok(connection)
    }

    async fn connect(&self, Endpoint { address, rdma }: Endpoint) -> Result<Arc<dyn Connection>, Error> {
        let credential = self.credential.current()?;
        match self.mode {
            Mode::Rdma => return self.rdma.connect(address, &credential).await,
            Mode::Auto if rdma => match self.rdma.connect(address, &credential).await {
                Err(Error::Connection(reason)) => {
                    tracing::warn!(peer = %address, reason, "falling back to TCP")
                }
                outcome => return outcome,
            },
            Mode::Auto | Mode::Tcp => {}
        }
        self.tcp.connect(address, &credential).await
    }
}
