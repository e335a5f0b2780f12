//! A server with two rails, one of which is cut while calls are in flight.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures::future::join_all;
use millrace_core::endpoint::Endpoint;
use millrace_transport::{
    Handler, Listener, Message, Service, Transport,
    credential::{ClusterKey, Permissions},
    peers::Mode,
};

use super::bed::{Mirror, NOWHERE, peers, plain_tcp, request};

/// A [`Mirror`] that counts the requests that reach it.
#[derive(Default)]
struct CountingMirror(AtomicUsize);

impl CountingMirror {
    fn arrived(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

#[async_trait]
impl Handler for CountingMirror {
    async fn handle(&self, peer: Permissions, request: Message) -> Message {
        self.0.fetch_add(1, Ordering::Relaxed);
        Mirror.handle(peer, request).await
    }
}

/// Checks that calls spread over both rails, and that none fails when `cut` takes the second away.
pub async fn two_rails(transport: impl Transport, ips: [IpAddr; 2], cut: impl FnOnce(&mut Vec<Listener>)) {
    let key = ClusterKey::generate();
    let mirrors = ips.map(|_| Arc::new(CountingMirror::default()));
    let mut listeners = Vec::new();
    for (ip, mirror) in ips.iter().zip(&mirrors) {
        let service = Service::new(key.clone(), mirror.clone());
        listeners.push(transport.listen((*ip, 0).into(), service).await.unwrap());
    }

    let peers = peers(Mode::Auto, &key);
    let rails: Vec<_> = listeners
        .iter()
        .map(|listener| Endpoint { address: listener.address, rdma: !ips[0].is_loopback(), tls: false })
        .collect();
    let server = plain_tcp(NOWHERE);
    peers.set_rails(server, &rails);

    let call = async |delay_ms| {
        let reply = peers.call(server, request(delay_ms, b"abc"), Duration::from_secs(120)).await.unwrap();
        assert_eq!(reply.payload.unwrap()[..], *b"cba");
    };
    while mirrors.iter().any(|mirror| mirror.arrived() < 5) {
        call(1).await;
    }

    // The cut waits until the requests have arrived, so only the replies are left to be lost.
    let arrived = || mirrors.iter().map(|mirror| mirror.arrived()).sum::<usize>();
    let wanted = arrived() + 8;
    let cutting = async {
        while arrived() < wanted {
            tokio::task::yield_now().await;
        }
        cut(&mut listeners)
    };
    tokio::join!(join_all((0..8).map(|_| call(200))), cutting);

    let before = mirrors[0].arrived();
    join_all((0..8).map(|_| call(0))).await;
    assert_eq!(mirrors[0].arrived(), before + 8);
}
