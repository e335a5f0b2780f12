//! What decides RDMA's speed. Soft-RoCE's own speed means nothing, so costs are counted, not timed.

use millrace_transport::{
    Connection,
    credential::Permissions,
    rdma::{Rdma, set_dscp, testing::Settings},
};

use crate::{
    shared::bed::{Bed, request},
    support::{device_ip, raw_connection, system_calls, work_requests},
};

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_connection_has_deep_reads_and_the_traffic_class() {
    set_dscp(26);
    let bed = Bed::new(Rdma, device_ip()).await;
    let settings = raw_connection(&bed).await.settings().unwrap();
    assert_eq!(settings, Settings { read_depth: 16, traffic_class: 26 << 2 });
}

/// The process's running totals.
struct Totals {
    /// READs, WRITEs, SENDs and receives.
    work: [u64; 4],
    registrations: u64,
    event_reads: u64,
}

async fn totals_after_eight_calls(connection: &dyn Connection) -> Totals {
    for _ in 0..8 {
        connection.call(request(0, &[7; 1 << 20])).await.unwrap();
    }
    Totals {
        work: ["read", "write", "send", "receive"].map(work_requests),
        registrations: system_calls("register"),
        event_reads: system_calls("event"),
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn a_payload_costs_one_work_request_and_no_new_registration() {
    let bed = Bed::new(Rdma, device_ip()).await;
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    let before = totals_after_eight_calls(&*connection).await;
    let after = totals_after_eight_calls(&*connection).await;

    assert_eq!([0, 1, 2, 3].map(|kind| after.work[kind] - before.work[kind]), [8, 8, 16, 16]);
    assert!(before.registrations > 0, "registrations are not being counted");
    assert!(
        after.registrations - before.registrations < 4,
        "{} and then {}",
        before.registrations,
        after.registrations
    );
    println!("measured: {} reads of events for 8 MiB each way", after.event_reads - before.event_reads);
}
