//! A listening server with a cluster key of its own, and ways to call it.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use millrace_core::{
    buffer::Buffer,
    endpoint::{Endpoint, TransportKind},
};
use millrace_transport::{
    Connection, Error, Handler, Listener, Message, Request, Service, Transport,
    admission::RouteId,
    credential::{ClusterKey, CredentialSource, Permissions},
    peers::{Mode, Peers},
    tcp::Tcp,
};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// An address at which nothing listens.
pub const NOWHERE: SocketAddr = SocketAddr::new(LOOPBACK, 1);

/// A handler that replies with the payload reversed, after as many milliseconds as the head's first byte. That byte
/// comes back as 1 if the peer has the cluster's permissions, and otherwise as 0.
pub struct Mirror;

#[async_trait]
impl Handler for Mirror {
    async fn handle(&self, peer: Permissions, mut request: Message) -> Message {
        tokio::time::sleep(Duration::from_millis(request.head[0].into())).await;
        if let Some(payload) = &mut request.payload {
            payload.reverse();
        }
        request.head[0] = u8::from(peer == Permissions::Cluster);
        request
    }
}

/// A [`Mirror`] that listens on one transport.
pub struct Bed {
    pub transport: Arc<dyn Transport>,
    pub key: ClusterKey,
    pub listener: Listener,
}

impl Bed {
    pub async fn new(transport: impl Transport + 'static, ip: IpAddr) -> Self {
        let key = ClusterKey::generate();
        let service = Service::new(key.clone(), Arc::new(Mirror));
        let listener = transport.listen((ip, 0).into(), service).await.unwrap();
        Self { transport: Arc::new(transport), key, listener }
    }

    pub async fn connect(&self, permissions: Permissions) -> Result<Arc<dyn Connection>, Error> {
        self.transport.connect(self.listener.address, &self.key.issue(permissions), RouteId::generate()).await
    }

    /// The transports that `Mode::Auto` reaches this server by, when told that the server offers RDMA.
    pub async fn auto_choice(&self) -> Vec<TransportKind> {
        let peers = peers(Mode::Auto, &self.key);
        let endpoint = Endpoint { address: self.listener.address, rdma: true, tls: false };
        peers.call(endpoint, request(0, b"x"), Duration::from_secs(30)).await.unwrap();
        peers.kinds_in_use().into_iter().collect()
    }
}

pub fn peers(mode: Mode, key: &ClusterKey) -> Peers {
    let credential = CredentialSource::Fixed(key.issue(Permissions::Cluster));
    Peers::new(mode, Arc::new(Tcp::default()), credential)
}

pub fn plain_tcp(address: SocketAddr) -> Endpoint {
    Endpoint { address, rdma: false, tls: false }
}

/// A request that a [`Mirror`] answers after `delay_ms`.
pub fn request(delay_ms: u8, payload: &[u8]) -> Request {
    Request {
        head: vec![delay_ms],
        payload: Some(Arc::new(Buffer::copy_of(payload))),
        reply_capacity: payload.len(),
        landing: None,
    }
}

/// Sends `len` random bytes to a [`Mirror`], and checks its reply.
pub async fn round_trip(connection: &dyn Connection, seed: u64, len: usize) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);

    let reply = connection.call(request(rng.u8(..20), &bytes)).await.unwrap();
    bytes.reverse();
    assert!(reply.payload.as_deref().unwrap_or_default() == bytes, "seed {seed}");
}

/// The value of one of the process's series. A series is not exported until it is first used, and until then counts as
/// zero.
pub fn counter(series: &str) -> u64 {
    let exported = millrace_telemetry::metrics::render();
    exported
        .lines()
        .find_map(|line| line.strip_prefix(series))
        .map_or(0, |value| value.trim().parse().unwrap())
}
