//! The TCP transport, plain and inside TLS, over the loopback interface. These tests need no device or privilege.
#![cfg(test)]

#[path = "../shared/mod.rs"]
mod shared;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use millrace_core::{
    endpoint::{Endpoint, TransportKind},
    sizes::Sizes,
};
use millrace_transport::{
    Handler, Message, Request, Service, Transport,
    admission::RouteId,
    credential::{ClusterKey, Permissions},
    keys::Keys,
    peers::Mode,
    tcp::Tcp,
};
use tokio::sync::Semaphore;

use crate::shared::{
    bed::{Bed, LOOPBACK, Mirror, NOWHERE, counter, peers, plain_tcp, request},
    rails::two_rails,
    suite,
};

suite!(tcp, Bed::new(Tcp::default(), LOOPBACK));
suite!(tls, Bed::new(Tcp::tls_server(&Keys::generate(&[]).unwrap()).unwrap(), LOOPBACK));

#[tokio::test]
async fn auto_falls_back_to_tcp_and_rdma_mode_does_not() {
    let bed = Bed::new(Tcp::default(), LOOPBACK).await;
    assert_eq!(bed.auto_choice().await, [TransportKind::Tcp]);

    let strict = peers(Mode::Rdma, &bed.key);
    let endpoint = Endpoint { address: bed.listener.address, rdma: true, tls: false };
    assert!(strict.connection(endpoint).await.is_err());
}

#[tokio::test]
async fn calls_outlive_a_rail_and_fall_back_to_the_servers_own_address() {
    two_rails(Tcp::default(), [LOOPBACK; 2], |listeners| listeners.truncate(1)).await;

    let bed = Bed::new(Tcp::default(), LOOPBACK).await;
    let peers = peers(Mode::Tcp, &bed.key);
    let server = plain_tcp(bed.listener.address);
    peers.set_rails(server, &[plain_tcp(NOWHERE)]);
    peers.call(server, request(0, b"x"), Duration::from_secs(30)).await.unwrap();
}

#[tokio::test]
async fn large_calls_spread_over_a_few_connections_and_hold_up_no_small_one() {
    /// Answers a request with no payload at once, and the others when it is told to.
    struct Gatekeeper {
        arrived: AtomicUsize,
        opened: Semaphore,
    }

    #[async_trait::async_trait]
    impl Handler for Gatekeeper {
        async fn handle(&self, _: Permissions, request: Message) -> Message {
            if request.payload.is_some() {
                self.arrived.fetch_add(1, Ordering::Relaxed);
                drop(self.opened.acquire().await);
            }
            Message::default()
        }
    }

    let key = ClusterKey::generate();
    let gatekeeper = Arc::new(Gatekeeper { arrived: 0.into(), opened: Semaphore::new(0) });
    let service = Service::new(key.clone(), gatekeeper.clone());
    let listener = Tcp::default().listen((LOOPBACK, 0).into(), service).await.unwrap();
    let peers = peers(Mode::Tcp, &key);
    let call = |request| peers.call(plain_tcp(listener.address), request, Duration::from_secs(120));
    let connections = || counter("millrace_transport_connections_total{transport=\"TCP\"}");
    let before = connections();

    // These are more than the server will ever admit from one client, so the last of them fills its connection.
    let large = Request { reply_capacity: 0, ..request(0, &vec![0; 4 << 20]) };
    let sizes = Sizes::current();
    let count = (sizes.reserve_bytes + sizes.server_bytes) / (4 << 20) + 8;
    let large_calls = join_all((0..count).map(|_| call(large.clone())));
    let small_call = async {
        while gatekeeper.arrived.load(Ordering::Relaxed) < 8 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        call(Request::default()).await.unwrap();
        gatekeeper.opened.add_permits(1);
    };
    tokio::join!(large_calls, small_call);

    while connections() - before <= sizes.tcp_connections as u64 {
        join_all((0..4).map(|_| call(large.clone()))).await;
    }
    join_all((0..8).map(|_| call(large.clone()))).await;
    assert_eq!(connections() - before, 1 + sizes.tcp_connections as u64);
}

#[tokio::test]
async fn neighbouring_steps_of_a_rotation_work_together_and_old_keys_end_refused() {
    let old = Keys::generate(&[]).unwrap();
    let trusting = old.clone().with_successor().unwrap();
    let switched = trusting.clone().switched(&[]).unwrap();
    let steps = [old, trusting, switched.clone(), switched.without_predecessor()]
        .map(|keys| Keys::from_files(|name| Ok(keys.to_files()[name].clone())).unwrap());

    for (server_step, server) in steps.iter().enumerate() {
        let service = Service::new(server.cluster_key.clone(), Arc::new(Mirror));
        let listener = Tcp::tls_server(server).unwrap().listen((LOOPBACK, 0).into(), service).await.unwrap();
        for (client_step, client) in steps.iter().enumerate() {
            let transport = Tcp::tls_client(&client.identity().authority).unwrap();
            let credential = client.cluster_key.issue(Permissions::Cluster);
            let connected =
                transport.connect(listener.address, &credential, RouteId::generate()).await.is_ok();
            assert_eq!(connected, server_step.abs_diff(client_step) <= 1, "{client_step} to {server_step}");
        }
    }
}
