//! What every transport must do. The RDMA cases need a device: `make test-rdma` runs them in a VM.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use millrace_core::{clock::unix_seconds, endpoint::Endpoint, ids::VolumeId};

use crate::{
    credential::CredentialSource,
    keys::Keys,
    peers::{Mode, Peers},
    rdma::Rdma,
    tcp::Tcp,
    *,
};

/// Returns the payload reversed and the peer's claims, after as many milliseconds as the head's first byte.
struct Mirror;

#[async_trait]
impl Handler for Mirror {
    async fn handle(&self, peer: Permissions, mut request: Message) -> Message {
        tokio::time::sleep(Duration::from_millis(request.head[0].into())).await;
        request.payload.iter_mut().for_each(|payload| payload.reverse());
        request.head[0] = u8::from(peer == Permissions::Cluster);
        request
    }
}

pub struct Bed {
    transport: Arc<dyn Transport>,
    pub key: ClusterKey,
    pub listener: Listener,
}

impl Bed {
    pub async fn new(transport: impl Transport + 'static, ip: IpAddr) -> Self {
        let key = ClusterKey::generate();
        let listener =
            transport.listen((ip, 0).into(), Service::new(key.clone(), Arc::new(Mirror))).await.unwrap();
        Self { transport: Arc::new(transport), key, listener }
    }

    pub async fn connect(&self, claims: Permissions) -> Result<Arc<dyn Connection>, Error> {
        self.transport.connect(self.listener.address, &self.key.issue(claims)).await
    }

    async fn auto_choice(&self, rdma: bool) -> Vec<TransportKind> {
        let credential = CredentialSource::Fixed(self.key.issue(Permissions::Cluster));
        let peers = Peers::new(Mode::Auto, Arc::new(Tcp::default()), credential);
        let endpoint = Endpoint { address: self.listener.address, rdma, tls: false };
        peers.call(endpoint, request(0, b"x"), Duration::from_secs(30)).await.unwrap();
        peers.kinds_in_use().into_iter().collect()
    }
}

pub fn request(delay_ms: u8, payload: &[u8]) -> Request {
    Request {
        head: vec![delay_ms],
        payload: Some(Arc::new(Buffer::copy_of(payload))),
        reply_capacity: payload.len(),
    }
}

pub async fn round_trip(connection: &dyn Connection, seed: u64, len: usize) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    let reply = connection.call(request(rng.u8(..20), &bytes)).await.unwrap();
    bytes.reverse();
    assert!(reply.payload.as_deref().unwrap_or_default() == bytes, "seed {seed}");
}

async fn carries_every_size(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    for len in [0, 1, 4095, 4096, 100_001, MAX_PAYLOAD_BYTES] {
        round_trip(&*connection, len as u64, len).await;
    }
    let head = vec![1; MAX_PORTABLE_HEAD_BYTES];
    assert_eq!(
        connection.call(Request { head: head.clone(), ..Request::default() }).await.unwrap().head,
        head
    );
    let too_large = connection.call(request(0, &vec![0; MAX_PAYLOAD_BYTES + 1])).await;
    assert!(matches!(too_large, Err(Error::Protocol(_))));
    round_trip(&*connection, 0, 10).await;
}

async fn keeps_concurrent_calls_apart(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    futures::future::join_all((0..400).map(|seed| round_trip(&*connection, seed, 50 * seed as usize))).await;
}

async fn survives_abandoned_calls(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    for seed in 0..80 {
        let abandoned = connection.call(request(30, &[0xee; 20_000]));
        assert!(futures::FutureExt::now_or_never(abandoned).is_none());
        round_trip(&*connection, seed, 20_000).await;
    }
}

async fn authenticates(bed: Bed) {
    let stranger = ClusterKey::generate().issue(Permissions::Cluster);
    assert!(matches!(bed.transport.connect(bed.listener.address, &stranger).await, Err(Error::Refused(_))));

    let token = |expires_unix_s| Permissions::Volume { volume: VolumeId(7), expires_unix_s };
    assert!(matches!(bed.connect(token(1)).await, Err(Error::Refused(_))));
    let promoted = Credential { claims: Permissions::Cluster, ..bed.key.issue(token(u64::MAX)) };
    assert!(matches!(bed.transport.connect(bed.listener.address, &promoted).await, Err(Error::Refused(_))));

    let expiry = unix_seconds() + 4;
    let connection = bed.connect(token(expiry)).await.unwrap();
    assert_eq!(connection.call(request(0, b"")).await.unwrap().head, [0]);
    while unix_seconds() < expiry {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(connection.call(request(0, b"")).await.is_err());
}

async fn fails_calls_when_the_server_goes(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    let (reply, ()) = tokio::join!(connection.call(request(255, b"x")), async { drop(bed.listener) });
    assert!(matches!(reply, Err(Error::Connection(_))));
    assert!(connection.call(request(0, b"x")).await.is_err());
    assert!(connection.is_closed());
}

macro_rules! suite {
    ($name:ident, $bed:expr $(, #[$mark:meta])?) => {
        mod $name {
            use super::*;
            suite!(@case carries_every_size, $bed $(, $mark)?);
            suite!(@case keeps_concurrent_calls_apart, $bed $(, $mark)?);
            suite!(@case survives_abandoned_calls, $bed $(, $mark)?);
            suite!(@case authenticates, $bed $(, $mark)?);
            suite!(@case fails_calls_when_the_server_goes, $bed $(, $mark)?);
        }
    };
    (@case $case:ident, $bed:expr $(, $mark:meta)?) => {
        #[tokio::test]
        $(#[$mark])?
        async fn $case() {
            super::$case($bed.await).await;
        }
    };
}

const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

pub fn rdma_ip() -> IpAddr {
    std::env::var("VM_ADDR").expect("VM_ADDR must be the address of an RDMA device").parse().unwrap()
}

suite!(tcp, Bed::new(Tcp::default(), LOOPBACK));
suite!(tls, Bed::new(Tcp::tls_server(&Keys::generate(&[]).unwrap()).unwrap(), LOOPBACK));
suite!(rdma, Bed::new(Rdma, rdma_ip()), #[ignore = "needs an RDMA device: make test-rdma"]);

#[tokio::test]
async fn auto_falls_back_to_tcp_and_rdma_mode_does_not() {
    let bed = Bed::new(Tcp::default(), LOOPBACK).await;
    assert_eq!(bed.auto_choice(true).await, [TransportKind::Tcp]);
    let strict = Peers::new(
        Mode::Rdma,
        Arc::new(Tcp::default()),
        CredentialSource::Fixed(bed.key.issue(Permissions::Cluster)),
    );
    assert!(
        strict.connection(Endpoint { address: bed.listener.address, rdma: true, tls: false }).await.is_err()
    );
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn auto_chooses_for_each_peer() {
    assert_eq!(Bed::new(Rdma, rdma_ip()).await.auto_choice(true).await, [TransportKind::Rdma]);
    assert_eq!(Bed::new(Tcp::default(), rdma_ip()).await.auto_choice(true).await, [TransportKind::Tcp]);
}

struct Counting(AtomicUsize);

#[async_trait]
impl Handler for Counting {
    async fn handle(&self, peer: Permissions, request: Message) -> Message {
        self.0.fetch_add(1, Ordering::Relaxed);
        Mirror.handle(peer, request).await
    }
}

/// Calls spread over both rails, and none fails when `cut` takes the second away.
pub async fn two_rails(transport: impl Transport, ips: [IpAddr; 2], cut: impl FnOnce(&mut Vec<Listener>)) {
    let key = ClusterKey::generate();
    let counts = ips.map(|_| Arc::new(Counting(0.into())));
    let mut listeners = Vec::new();
    for (ip, count) in ips.iter().zip(&counts) {
        listeners
            .push(transport.listen((*ip, 0).into(), Service::new(key.clone(), count.clone())).await.unwrap());
    }
    let peers = Peers::new(
        Mode::Auto,
        Arc::new(Tcp::default()),
        CredentialSource::Fixed(key.issue(Permissions::Cluster)),
    );
    let rails: Vec<_> = listeners
        .iter()
        .map(|listener| Endpoint { address: listener.address, rdma: !ips[0].is_loopback(), tls: false })
        .collect();
    // Nothing listens at the server's own address.
    let server = Endpoint { address: (LOOPBACK, 1).into(), rdma: false, tls: false };
    peers.set_rails(server, &rails);
    let call = async |delay_ms| {
        let reply = peers.call(server, request(delay_ms, b"abc"), Duration::from_secs(120)).await.unwrap();
        assert_eq!(reply.payload.unwrap()[..], *b"cba");
    };
    while counts.iter().any(|count| count.0.load(Ordering::Relaxed) < 5) {
        call(1).await;
    }
    // The requests have arrived, so only the replies are left to be lost.
    let arrived = || counts.iter().map(|count| count.0.load(Ordering::Relaxed)).sum::<usize>();
    let wanted = arrived() + 8;
    let cutting = async {
        while arrived() < wanted {
            tokio::task::yield_now().await;
        }
        cut(&mut listeners)
    };
    tokio::join!(futures::future::join_all((0..8).map(|_| call(200))), cutting);
    let before = counts[0].0.load(Ordering::Relaxed);
    futures::future::join_all((0..8).map(|_| call(0))).await;
    assert_eq!(counts[0].0.load(Ordering::Relaxed), before + 8);
}

#[tokio::test]
async fn calls_outlive_a_rail_and_fall_back_to_the_servers_own_address() {
    two_rails(Tcp::default(), [LOOPBACK; 2], |listeners| drop(listeners.pop())).await;
    let bed = Bed::new(Tcp::default(), LOOPBACK).await;
    let peers = Peers::new(
        Mode::Tcp,
        Arc::new(Tcp::default()),
        CredentialSource::Fixed(bed.key.issue(Permissions::Cluster)),
    );
    let [server, rail] = [bed.listener.address, (LOOPBACK, 1).into()].map(|address| Endpoint {
        address,
        rdma: false,
        tls: false,
    });
    peers.set_rails(server, &[rail]);
    peers.call(server, request(0, b"x"), Duration::from_secs(30)).await.unwrap();
}

mod tcp_keys {
    use super::*;

    #[tokio::test]
    async fn neighbouring_steps_of_a_rotation_work_together_and_old_keys_end_refused() {
        let old = Keys::generate(&[]).unwrap();
        let trusting = old.clone().with_successor().unwrap();
        let switched = trusting.clone().switched(&[]).unwrap();
        let steps = [old, trusting, switched.clone(), switched.without_predecessor()]
            .map(|keys| Keys::from_files(|name| Ok(keys.to_files()[name].clone())).unwrap());
        for (server_step, server) in steps.iter().enumerate() {
            let service = Service::new(server.cluster_key.clone(), Arc::new(Mirror));
            let listener =
                Tcp::tls_server(server).unwrap().listen((LOOPBACK, 0).into(), service).await.unwrap();
            for (client_step, client) in steps.iter().enumerate() {
                let transport = Tcp::tls_client(&client.identity().authority).unwrap();
                let credential = client.cluster_key.issue(Permissions::Cluster);
                let connected = transport.connect(listener.address, &credential).await.is_ok();
                assert_eq!(
                    connected,
                    server_step.abs_diff(client_step) <= 1,
                    "{client_step} to {server_step}"
                );
            }
        }
    }
}
