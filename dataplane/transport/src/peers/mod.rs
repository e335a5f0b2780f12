//! Connections to peers, made when needed, over the best transport that works.
//!
//! A peer may have *rails*: addresses on a storage network, one for each NIC. Calls take turns on those that work, and
//! use the peer's own address only while none does. Every address has one connection, which all calls share. That
//! keeps a server's connections few, at the price that a call which times out fails the others on its connection.

mod dialer;
mod rail;

use std::{
    collections::{BTreeSet, HashMap},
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

pub use self::dialer::Mode;
use self::{dialer::Dialer, rail::Rail};
use crate::{Connection, Error, Message, Request, Transport, credential::CredentialSource};

static PAYLOAD: Counter<2> = Counter::new(
    "transport_payload_bytes",
    "Payload bytes moved for this client",
    ["transport", "direction"],
);

static SECONDS: Histogram<1> =
    Histogram::seconds("transport_call_seconds", "How long calls that moved shards took", ["transport"]);

struct Peer {
    /// The address by which the peer is known.
    own: Arc<Rail>,
    rails: Mutex<Vec<Arc<Rail>>>,
    /// Counts calls, so that they take turns on the rails.
    turn: AtomicUsize,
}

impl Peer {
    /// How many of the addresses that calls should take have fallen back to TCP.
    fn fallbacks(&self) -> usize {
        let rails = self.rails.lock();
        if rails.is_empty() {
            return usize::from(self.own.has_fallen_back());
        }
        rails.iter().filter(|rail| rail.has_fallen_back()).count()
    }
}

/// A process's connections to all its peers.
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

    /// Sets the transport for the peers that ask for TLS.
    pub fn with_tls(self, tls: Arc<dyn Transport>) -> Self {
        let _ = self.dialer.tls.set(tls);
        self
    }

    /// How many addresses that offer RDMA are connected over TCP, other than by choice.
    pub fn fallbacks(&self) -> usize {
        if self.dialer.mode != Mode::Auto {
            return 0;
        }
        self.peers.lock().values().map(|peer| peer.fallbacks()).sum()
    }

    fn peer(&self, endpoint: Endpoint) -> Arc<Peer> {
        let new = || Arc::new(Peer { own: Rail::new(endpoint), rails: Mutex::default(), turn: 0.into() });
        self.peers.lock().entry(endpoint).or_insert_with(new).clone()
    }

    /// Replaces a peer's rails, and keeps the connections of those that stay. A call to a peer with rails may be
    /// carried out twice.
    pub fn set_rails(&self, peer: Endpoint, endpoints: &[Endpoint]) {
        let peer = self.peer(peer);
        let mut rails = peer.rails.lock();
        let kept = |endpoint: &Endpoint| rails.iter().find(|rail| rail.endpoint == *endpoint).cloned();
        *rails =
            endpoints.iter().map(|endpoint| kept(endpoint).unwrap_or_else(|| Rail::new(*endpoint))).collect();
    }

    /// Sends a request and waits for its reply.
    ///
    /// A call that outlasts `limit` closes its connection, so that the next one starts afresh. One that fails sooner on
    /// a rail is sent once more, if another is open.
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
        // A call that timed out is not repeated, because a drive that hangs would cost a second connection.
        if let (Err(Error::Connection(reason)), Some(request)) = (&outcome, spare)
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

    /// The connection that the next call to this peer would take, which is made if there is none.
    pub async fn connection(&self, endpoint: Endpoint) -> Result<Arc<dyn Connection>, Error> {
        self.choose(&self.peer(endpoint)).await
    }

    /// The connection of the open rail whose turn it is.
    fn next_rail(&self, peer: &Peer) -> Option<Arc<dyn Connection>> {
        let open: Vec<_> =
            peer.rails.lock().iter().filter_map(|rail| rail.open_or_redial(&self.dialer)).collect();
        open.get(peer.turn.fetch_add(1, Ordering::Relaxed).checked_rem(open.len())?).cloned()
    }

    /// An open connection if there is one, or else the first rail that connects, or else the peer's own address.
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

/// Makes one call on one connection, and records its payloads in the metrics.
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
