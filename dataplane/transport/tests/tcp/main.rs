//! The TCP transport, plain and inside TLS, over the loopback interface. These tests need no device or privilege.
#![cfg(test)]

#[path = "../shared/mod.rs"]
mod shared;

use std::{sync::Arc, time::Duration};

use millrace_core::endpoint::{Endpoint, TransportKind};
use millrace_transport::{Service, Transport, credential::Permissions, keys::Keys, peers::Mode, tcp::Tcp};

use crate::shared::{
    bed::{Bed, LOOPBACK, Mirror, NOWHERE, peers, plain_tcp, request},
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
            let connected = transport.connect(listener.address, &credential).await.is_ok();
            assert_eq!(connected, server_step.abs_diff(client_step) <= 1, "{client_step} to {server_step}");
        }
    }
}
