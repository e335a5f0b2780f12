//! Faults that only RDMA has.

use std::{process::Command, time::Duration};

use millrace_core::buffer::Buffer;
use millrace_transport::{credential::Permissions, rdma::Rdma};
use tokio::time::{sleep, timeout};

use crate::{
    shared::{
        bed::{Bed, request, round_trip},
        rails::two_rails,
    },
    support::{device_ip, raw_connection, work_requests},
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
    let change_address = |verb| {
        let status = Command::new("ip").args(["address", verb, "198.18.7.1/24", "dev", "roce0"]).status();
        assert!(status.unwrap().success());
    };
    change_address("add");
    two_rails(Rdma, [device_ip(), [198, 18, 7, 1].into()], |_| change_address("delete")).await;
}
