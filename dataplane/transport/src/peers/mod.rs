//! Connections to peers, made when needed, over the best transport that works.
//!
//! A peer may have *rails*: addresses on a storage network, one for each NIC. Calls take turns on those that work, and
//! use the peer's own address only while none does. Every address has one *route*, a few connections that all calls
//! share. That keeps a server's connections few, at the price that a call which times out fails the others on its route.

mod dialer;
mod rail;
mod route;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::future::select_ok;
use millrace_core::{
    endpoint::{Endpoint, TransportKind},
    sizes::Sizes,
};
use millrace_telemetry::metrics::{Counter, Histogram};
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::dialer::Mode;
use self::{dialer::Dialer, rail::Rail, route::Route};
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
        let tcp_connections = Sizes::current().tcp_connections;
        Self {
            dialer: Arc::new(Dialer { mode, tcp, tls: OnceLock::new(), credential, tcp_connections }),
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
        self.peers.lock().values().map(|peer| peer.fallbacks()).sum()
    }

    fn peer(&self, endpoint: Endpoint) -> Arc<Peer> {
        let new = || {
            Arc::new(Peer { own: Rail::new(endpoint, &self.dialer), rails: Mutex::default(), turn: 0.into() })
        };
        self.peers.lock().entry(endpoint).or_insert_with(new).clone()
    }

    /// Replaces a peer's rails, and keeps the connections of those that stay. A call to a peer with rails may be
    /// carried out twice.
    pub fn set_rails(&self, peer: Endpoint, endpoints: &[Endpoint]) {
        // What is left from before it gained or lost RDMA is of no more use.
        self.peers.lock().remove(&Endpoint { rdma: !peer.rdma, ..peer });
        let peer = self.peer(peer);
        let mut rails = peer.rails.lock();
        let kept = |endpoint: &Endpoint| rails.iter().find(|rail| rail.endpoint == *endpoint).cloned();
        *rails = endpoints
            .iter()
            .map(|endpoint| kept(endpoint).unwrap_or_else(|| Rail::new(*endpoint, &self.dialer)))
            .collect();
    }

    /// Sends a request and waits for its reply.
    ///
    /// A call that outlasts `limit` closes its route, so that the next one starts afresh. One that fails sooner on
    /// a rail is sent once more, if another is open.
    pub async fn call(
        &self,
        endpoint: Endpoint,
        request: Request,
        limit: Duration,
    ) -> Result<Message, Error> {
        let peer = self.peer(endpoint);
        let spare = (peer.rails.lock().len() > 1).then(|| request.clone());
        let route = self.choose(&peer).await?;
        let began = Instant::now();
        let outcome = call(&route, request, limit).await;
        // A call that timed out is not repeated, because a drive that hangs would cost a second route.
        if let (Err(Error::Connection(reason)), Some(request)) = (&outcome, spare)
            && began.elapsed() < limit
            && let Some(other) = self.next_rail(&peer)
        {
            tracing::info!(peer = %endpoint.address, reason, "sending a call again on another rail");
            return call(&other, request, limit).await;
        }
        outcome
    }

    /// The transports of the connections that calls take now.
    pub fn kinds_in_use(&self) -> BTreeSet<TransportKind> {
        let kinds = |peer: &Arc<Peer>| {
            let rails: Vec<_> = peer.rails.lock().iter().filter_map(|rail| rail.open()).collect();
            let own = peer.own.open().filter(|_| rails.is_empty());
            rails.into_iter().chain(own).map(|route| route.kind())
        };
        self.peers.lock().values().flat_map(kinds).collect()
    }

    /// The connection that the next small call to this peer would take, which is made if there is none.
    pub async fn connection(&self, endpoint: Endpoint) -> Result<Arc<dyn Connection>, Error> {
        Ok(self.choose(&self.peer(endpoint)).await?.first.clone())
    }

    /// The route of the open rail whose turn it is.
    fn next_rail(&self, peer: &Peer) -> Option<Arc<Route>> {
        let open: Vec<_> = peer.rails.lock().iter().filter_map(|rail| rail.open_or_redial()).collect();
        open.get(peer.turn.fetch_add(1, Ordering::Relaxed).checked_rem(open.len())?).cloned()
    }

    /// An open route if there is one, or else the first rail that connects, or else the peer's own address.
    async fn choose(&self, peer: &Peer) -> Result<Arc<Route>, Error> {
        if let Some(route) = self.next_rail(peer).or_else(|| peer.own.open()) {
            return Ok(route);
        }
        let rails = peer.rails.lock().clone();
        if !rails.is_empty() {
            match select_ok(rails.iter().map(|rail| Box::pin(rail.connect()))).await {
                Ok((route, _)) => return Ok(route),
                Err(error) => {
                    tracing::warn!(peer = %peer.own.endpoint.address, %error, "its storage network is out of reach")
                }
            }
        }
        peer.own.connect().await
    }
}

/// Makes one call on one route, and records its payloads in the metrics.
async fn call(route: &Arc<Route>, request: Request, limit: Duration) -> Result<Message, Error> {
    let sent = request.payload_len();
    let capacity = request.reply_capacity;
    let landing = request.landing.clone();
    let began = Instant::now();
    let reply = tokio::time::timeout(limit, route.call(request)).await.map_err(|_| {
        route.close();
        Error::timed_out()
    })??;

    let has_landed = landing.is_some_and(|landing| landing.is_filled());
    let received = if has_landed { capacity } else { reply.payload_len() };
    for (direction, bytes) in [("sent", sent), ("received", received)] {
        if bytes > 0 {
            PAYLOAD.with([route.kind().name(), direction]).inc_by(bytes as u64);
            SECONDS.with([route.kind().name()]).observe(began.elapsed().as_secs_f64());
        }
    }
    Ok(reply)
}
