//! Finding the device, and reading what the transport has asked of it.

use std::net::IpAddr;

use millrace_transport::{credential::Permissions, rdma::testing::RawConnection};

use crate::shared::bed::{Bed, counter};

pub fn device_ip() -> IpAddr {
    std::env::var("VM_ADDR").expect("VM_ADDR must be the address of an RDMA device").parse().unwrap()
}

pub async fn raw_connection(bed: &Bed) -> RawConnection {
    RawConnection::open(bed.listener.address, &bed.key.issue(Permissions::Cluster)).await.unwrap()
}

/// How many work requests of this kind the process has posted, as client and as server.
pub fn work_requests(kind: &str) -> u64 {
    of_kind("millrace_rdma_work_requests_total", kind)
}

/// How many calls of this kind the process has made into the kernel, as client and as server.
pub fn system_calls(kind: &str) -> u64 {
    of_kind("millrace_rdma_system_calls_total", kind)
}

/// How many events of this kind the device has reported.
pub fn device_events(kind: &str) -> u64 {
    of_kind("millrace_rdma_events_total", kind)
}

fn of_kind(name: &str, kind: &str) -> u64 {
    counter(&format!("{name}{{kind=\"{kind}\"}}"))
}
