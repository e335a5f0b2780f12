//! Faults and costs that only RDMA has. Soft-RoCE's speed means nothing, so costs are counted, not timed.

use std::{process::Command, time::Duration};

use super::{
    device::{CALLS, WORK},
    *,
};
use crate::suite::{Bed, rdma_ip, request, round_trip, two_rails};

async fn admitted(bed: &Bed) -> Link {
    let mut link = manager::connect(bed.listener.address).await.unwrap();
    handshake::as_client(&mut link, &bed.key.issue(Permissions::Cluster)).await.unwrap();
    link
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_connection_has_deep_reads_and_the_traffic_class() {
    set_dscp(26);
    assert_eq!(admitted(&Bed::new(Rdma, rdma_ip()).await).await.queue_pair.settings(), (16, 26 << 2));
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_payload_costs_one_work_request_and_no_new_registration() {
    let bed = Bed::new(Rdma, rdma_ip()).await;
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    let counts = || {
        (
            ["read", "write", "send", "receive"].map(|kind| WORK.with([kind]).get()),
            ["register", "event"].map(|kind| CALLS.with([kind]).get()),
        )
    };
    let calls = async |count| {
        for _ in 0..count {
            connection.call(request(0, &[7; 1 << 20])).await.unwrap();
        }
        counts()
    };
    let (work, [registered, events]) = calls(8).await;
    let (work_after, [registered_after, events_after]) = calls(8).await;
    assert_eq!([0, 1, 2, 3].map(|kind| work_after[kind] - work[kind]), [8, 8, 16, 16]);
    assert!(registered_after - registered < 4, "{registered} and then {registered_after}");
    println!("measured: {} reads of events for 8 MiB each way", events_after - events);
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn failed_queue_pairs_give_back_their_shared_receives() {
    let bed = Bed::new(Rdma, rdma_ip()).await;
    let bystander = bed.connect(Permissions::Cluster).await.unwrap();
    // More calls than the server has receives, each from memory that has gone by the time that it is read.
    for _ in 0..12 {
        let mut link = admitted(&bed).await;
        let gone: Remote = record::decode(&record::stored(&(4096u64, 0xde_ad00u32, 100u32))).unwrap();
        for id in 0..30 {
            let call = record::stored(&Call { id, head: vec![0], source: Some(gone), sink: None });
            drop(link.queue_pair.reserve().await.and_then(|place| link.queue_pair.send(place, &call)));
        }
        assert!(link.receive().await.is_err());
    }
    round_trip(&*bystander, 1, 100_000).await;
    let probes = WORK.with(["probe"]).get();
    while WORK.with(["probe"]).get() < probes + 4 && !bystander.is_closed() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    round_trip(&*bystander, 2, 100).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_late_reply_lands_in_no_buffer_that_is_in_use_again() {
    let bed = Bed::new(Rdma, rdma_ip()).await;
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    assert!(
        timeout(Duration::from_millis(100), connection.call(request(255, &[0xee; 50_000]))).await.is_err()
    );
    connection.close();
    tokio::time::sleep(Duration::from_millis(20)).await;
    let reused: Vec<Buffer> = (0..2).map(|_| Buffer::copy_of(&[1; 50_000])).collect();
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert!(reused.iter().all(|buffer| buffer[..] == [1; 50_000]));
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn calls_outlive_the_loss_of_a_link() {
    let address = |verb| {
        assert!(
            Command::new("ip")
                .args(["address", verb, "198.18.7.1/24", "dev", "roce0"])
                .status()
                .unwrap()
                .success()
        )
    };
    address("add");
    two_rails(Rdma, [rdma_ip(), [198, 18, 7, 1].into()], |_| address("delete")).await;
}
