//! Faults that only RDMA has.

use std::{path::Path, process::Command, sync::Arc, time::Duration};

use millrace_core::{
    buffer::Buffer,
    endpoint::{Endpoint, TransportKind},
};
use millrace_transport::{Service, Transport, credential::Permissions, peers::Mode, rdma::Rdma, tcp::Tcp};
use tokio::time::{sleep, timeout};

use crate::{
    shared::{
        bed::{Bed, Mirror, peers, request, round_trip},
        rails::two_rails,
    },
    support::{device_events, device_ip, raw_connection, work_requests},
};

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn failed_queue_pairs_give_back_their_shared_receives() {
    let bed = Bed::new(Rdma, device_ip()).await;
    let bystander = bed.connect(Permissions::Cluster).await.unwrap();

    // These are more calls than the server has receives.
    for _ in 0..12 {
        let mut connection = raw_connection(&bed).await;
        for id in 0..30 {
            // The first call ends the connection, so later ones may not be sent.
            let _ = connection.send_call_whose_payload_has_gone(id, vec![0]).await;
        }
        assert!(connection.receive().await.is_err());
    }
    round_trip(&*bystander, 1, 100_000).await;

    let probes = work_requests("probe");
    while work_requests("probe") < probes + 4 && !bystander.is_closed() {
        sleep(Duration::from_millis(100)).await;
    }
    round_trip(&*bystander, 2, 100).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_late_reply_lands_in_no_buffer_that_is_in_use_again() {
    let bed = Bed::new(Rdma, device_ip()).await;
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    let slow_call = connection.call(request(255, &[0xee; 50_000]));
    assert!(timeout(Duration::from_millis(100), slow_call).await.is_err());
    connection.close();
    sleep(Duration::from_millis(20)).await;

    let reused: Vec<Buffer> = (0..2).map(|_| Buffer::copy_of(&[1; 50_000])).collect();
    sleep(Duration::from_millis(500)).await;
    assert!(reused.iter().all(|buffer| buffer[..] == [1; 50_000]));
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn calls_outlive_the_loss_of_a_link() {
    let change_address = |verb| run(&format!("ip address {verb} 198.18.7.1/24 dev roce0"));
    change_address("add");
    two_rails(Rdma, [device_ip(), [198, 18, 7, 1].into()], |_| change_address("delete")).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_rail_that_fell_back_to_tcp_returns_to_rdma() {
    let bed = Bed::new(Tcp::default(), device_ip()).await;
    let peers = peers(Mode::Auto, &bed.key);
    let endpoint = Endpoint { address: bed.listener.address, rdma: true, tls: false };
    let call = async || peers.call(endpoint, request(0, &[7; 100_000]), Duration::from_secs(120)).await;
    call().await.unwrap();
    assert_eq!(peers.fallbacks(), 1);

    let _rdma = Rdma.listen(endpoint.address, Service::new(bed.key.clone(), Arc::new(Mirror))).await.unwrap();
    let is_on_rdma = async || call().await.is_ok() && peers.kinds_in_use() == [TransportKind::Rdma].into();
    eventually("it returns to RDMA", is_on_rdma).await;
}

/// Soft-RoCE stops its connection manager for good when its link goes down, so this test has a link of its own.
#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_flap_is_counted() {
    add_link("flap0", "198.18.8.1");
    add_device("flap0");
    let bed = Bed::new(Rdma, [198, 18, 8, 1].into()).await;
    round_trip(&*bed.connect(Permissions::Cluster).await.unwrap(), 1, 100).await;

    for (state, event) in [("down", "port_down"), ("up", "port_up")] {
        run(&format!("ip link set flap0 {state}"));
        eventually(event, async || device_events(event) > 0).await;
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn calls_go_on_while_a_device_is_gone_and_return_to_its_successor() {
    const ADDRESS: &str = "198.18.9.1";
    add_link("first0", ADDRESS);
    add_device("first0");
    let bed = Bed::new(Tcp::default(), ADDRESS.parse().unwrap()).await;
    let endpoint = Endpoint { address: bed.listener.address, rdma: true, tls: false };
    let _rdma = Rdma.listen(endpoint.address, Service::new(bed.key.clone(), Arc::new(Mirror))).await.unwrap();
    let peers = peers(Mode::Auto, &bed.key);
    let uses = async |kind| {
        let reply = peers.call(endpoint, request(0, &[7; 100_000]), Duration::from_secs(20)).await;
        reply.is_ok() && peers.kinds_in_use() == [kind].into()
    };
    assert!(uses(TransportKind::Rdma).await);

    // Soft-RoCE cannot take its device away from a process, so the command ends only when this one has.
    let delete = "ip link delete first0 >/dev/null 2>&1 &";
    assert!(Command::new("sh").args(["-c", delete]).status().unwrap().success());
    eventually("the link goes", async || !Path::new("/sys/class/net/first0").exists()).await;
    add_link("second0", ADDRESS);
    eventually("it falls back to TCP", async || uses(TransportKind::Tcp).await).await;
    add_device("second0");
    eventually("it returns to RDMA", async || uses(TransportKind::Rdma).await).await;
}

fn add_link(name: &str, address: &str) {
    run(&format!("ip link add {name} up mtu 9000 type dummy"));
    run(&format!("ip address add {address}/24 dev {name}"));
}

fn add_device(link: &str) {
    run(&format!("rdma link add {link} type rxe netdev {link}"));
}

fn run(command: &str) {
    let words: Vec<_> = command.split(' ').collect();
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{command}");
}

async fn eventually(what: &str, check: impl AsyncFn() -> bool) {
    let wait = async {
        while !check().await {
            sleep(Duration::from_millis(50)).await;
        }
    };
    assert!(timeout(Duration::from_secs(60), wait).await.is_ok(), "timed out: {what}");
}
