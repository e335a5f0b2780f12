//! Connections to peers, made when needed, over the best transport that works.
//!
//! A peer may have *rails*: addresses on a storage network, one for each NIC. Calls take turns on those that
//! work, and use the peer's own address only while none does.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    str::FromStr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::future::select_ok;
use millrace_core::endpoint::{Endpoint, TransportKind};
use millrace_telemetry::metrics::{Counter, Histogram};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Connection, Error, Message, Request, Transport,
    credential::{Credential, CredentialSource},
};

/// After a failed attempt, callers get the same error for this long rather than each waiting in turn.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

const REDIAL_INTERVAL: Duration = Duration::from_secs(5);

static CONNECTIONS: Counter<1> =
    Counter::new("transport_connections", "Connections made to peers", ["transport"]);
static PAYLOAD: Counter<2> = Counter::new(
    "transport_payload_bytes",
    "Payload bytes moved for this client",
    ["transport", "direction"],
);

static SECONDS: Histogram<1> =
    Histogram::seconds("transport_call_seconds", "How long calls that moved shards took", ["transport"]);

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

/// One address of a peer.
struct Rail {
    endpoint: Endpoint,
    connection: Mutex<Option<Arc<dyn Connection>>>,
    /// Held while connecting.
    last_failure: tokio::sync::Mutex<Option<(Instant, Error)>>,
    redialled: Mutex<Option<Instant>>,
}

impl Rail {
    fn new(endpoint: Endpoint) -> Arc<Self> {
        let (connection, last_failure, redialled) = Default::default();
        Arc::new(Self { endpoint, connection, last_failure, redialled })
    }

    fn open(&self) -> Option<Arc<dyn Connection>> {
        self.connection.lock().clone().filter(|connection| !connection.is_closed())
    }

    /// No call waits for a rail while there is another way.
    fn open_or_redial(self: &Arc<Self>, dialer: &Arc<Dialer>) -> Option<Arc<dyn Connection>> {
        let open = self.open();
        let mut redialled = self.redialled.lock();
        if open.is_none() && redialled.is_none_or(|at| at.elapsed() > REDIAL_INTERVAL) {
            *redialled = Some(Instant::now());
            let rail = self.clone();
            let dialer = dialer.clone();
            tokio::spawn(async move { drop(rail.connect(&dialer).await) });
        }
        open
    }

    async fn connect(&self, dialer: &Dialer) -> Result<Arc<dyn Connection>, Error> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(connection) = self.open() {
            return Ok(connection);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.elapsed() < RECONNECT_DELAY) {
            return Err(error.clone());
        }
        let connection = dialer.connect(self.endpoint).await.inspect_err(|error| {
            *last_failure = Some((Instant::now(), error.clone()));
        })?;
        tracing::info!(peer = %self.endpoint.address, transport = %connection.kind(), "connected");
        CONNECTIONS.with([connection.kind().name()]).inc();
        *self.connection.lock() = Some(connection.clone());
        Ok(connection)
    }
}

struct Peer {
    own: Arc<Rail>,
    rails: Mutex<Vec<Arc<Rail>>>,
    turn: AtomicUsize,
}

struct Dialer {
    mode: Mode,
    tcp: Arc<dyn Transport>,
    tls: OnceLock<Arc<dyn Transport>>,
    credential: CredentialSource,
}

pub struct Peers {
    dialer: Arc<Dialer>,
    peers: Mutex<HashMap<Endpoint, Arc<Peer>>>,
}

impl Peers {
    pub fn new(mode: Mode, tcp: Arc<dyn Transport>, credential: CredentialSource) -> Self {
        Self {
            dialer: Arc::new(Dialer { mode, tcp, tls: OnceLock::new(), credential }),
            peers: Mutex::default(),
        }
    }

    /// Gives it a way to the peers that ask for TLS.
    pub fn with_tls(self, tls: Arc<dyn Transport>) -> Self {
        let _ = self.dialer.tls.set(tls);
        self
    }

    /// How many addresses that offer RDMA are connected over TCP, other than by choice.
    pub fn fallbacks(&self) -> usize {
        let has_fallen = |rail: &&Arc<Rail>| {
            rail.endpoint.rdma && rail.open().is_some_and(|open| open.kind() == TransportKind::Tcp)
        };
        let count = |peer: &Arc<Peer>| match &peer.rails.lock()[..] {
            [] => [&peer.own].into_iter().filter(has_fallen).count(),
            rails => rails.iter().filter(has_fallen).count(),
        };
        if self.dialer.mode == Mode::Auto { self.peers.lock().values().map(count).sum() } else { 0 }
    }

    fn peer(&self, endpoint: Endpoint) -> Arc<Peer> {
        let new = || Arc::new(Peer { own: Rail::new(endpoint), rails: Mutex::default(), turn: 0.into() });
        self.peers.lock().entry(endpoint).or_insert_with(new).clone()
    }

    /// A call to a peer with rails may be carried out twice.
    pub fn set_rails(&self, peer: Endpoint, endpoints: &[Endpoint]) {
        let peer = self.peer(peer);
        let mut rails = peer.rails.lock();
        let kept = |endpoint: &Endpoint| rails.iter().find(|rail| rail.endpoint == *endpoint).cloned();
        *rails =
            endpoints.iter().map(|endpoint| kept(endpoint).unwrap_or_else(|| Rail::new(*endpoint))).collect();
    }

    /// A call that outlasts `limit` closes its connection, so that the next one starts afresh. One that fails sooner on a
    /// rail is sent once more, if another is open.
    pub async fn call(
        &self,
        endpoint: Endpoint,
        request: Request,
        limit: Duration,
    ) -> Result<Message, Error> {
        let peer = self.peer(endpoint);
        let spare = (peer.rails.lock().len() > 1).then(|| request.clone());
        let connection = self.choose(&peer).await?;
        let began = Instant::now();
        let outcome = call(&*connection, request, limit).await;
        if let (Err(Error::Connection(reason)), Some(request)) = (&outcome, spare)
            // It may be the drive that hangs, and would then cost a second connection.
 && began.elapsed() < limit
            && let Some(other) = self.next_rail(&peer)
        {
            tracing::info!(peer = %endpoint.address, reason, "sending a call again on another rail");
            return call(&*other, request, limit).await;
        }
        outcome
    }

    /// The transports of the connections that calls take now.
    pub fn kinds_in_use(&self) -> BTreeSet<TransportKind> {
        let kinds = |peer: &Arc<Peer>| {
            let rails: Vec<_> = peer.rails.lock().iter().filter_map(|rail| rail.open()).collect();
            let own = peer.own.open().filter(|_| rails.is_empty());
            rails.into_iter().chain(own).map(|connection| connection.kind())
        };
        self.peers.lock().values().flat_map(kinds).collect()
    }

    pub async fn connection(&self, endpoint: Endpoint) -> Result<Arc<dyn Connection>, Error> {
        self.choose(&self.peer(endpoint)).await
    }

    fn next_rail(&self, peer: &Peer) -> Option<Arc<dyn Connection>> {
        let open: Vec<_> =
            peer.rails.lock().iter().filter_map(|rail| rail.open_or_redial(&self.dialer)).collect();
        open.get(peer.turn.fetch_add(1, Ordering::Relaxed).checked_rem(open.len())?).cloned()
    }

    async fn choose(&self, peer: &Peer) -> Result<Arc<dyn Connection>, Error> {
        if let Some(connection) = self.next_rail(peer).or_else(|| peer.own.open()) {
            return Ok(connection);
        }
        let rails = peer.rails.lock().clone();
        if !rails.is_empty() {
            match select_ok(rails.iter().map(|rail| Box::pin(rail.connect(&self.dialer)))).await {
                Ok((connection, _)) => return Ok(connection),
                Err(error) => {
                    tracing::warn!(peer = %peer.own.endpoint.address, %error, "its storage network is out of reach")
                }
            }
        }
        peer.own.connect(&self.dialer).await
    }
}

async fn call(connection: &dyn Connection, request: Request, limit: Duration) -> Result<Message, Error> {
    let sent = request.payload_len();
    let began = Instant::now();
    let reply = tokio::time::timeout(limit, connection.call(request)).await.map_err(|_| {
        connection.close();
        Error::timed_out()
    })??;
    for (direction, bytes) in [("sent", sent), ("received", reply.payload_len())] {
        if bytes > 0 {
            PAYLOAD.with([connection.kind().name(), direction]).inc_by(bytes as u64);
            SECONDS.with([connection.kind().name()]).observe(began.elapsed().as_secs_f64());
        }
    }
    Ok(reply)
}

impl Dialer {
    async fn connect(&self, Endpoint { address, rdma, tls }: Endpoint) -> Result<Arc<dyn Connection>, Error> {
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
