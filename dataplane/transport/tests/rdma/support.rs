//! Finding the device, and reading what the transport has asked of it.

use std::net::IpAddr;

use millrace_telemetry::metrics;
use millrace_transport::{credential::Permissions, rdma::testing::RawConnection};

use crate::shared::bed::Bed;

pub fn device_ip() -> IpAddr {
    std::env::var("VM_ADDR").expect("VM_ADDR must be the address of an RDMA device").parse().unwrap()
}

pub async fn raw_connection(bed: &Bed) -> RawConnection {
    RawConnection::open(bed.listener.address, &bed.key.issue(Permissions::Cluster)).await.unwrap()
}

/// How many work requests of this kind the process has posted, as client and as server.
pub fn work_requests(kind: &str) -> u64 {
    counter("millrace_rdma_work_requests_total", kind)
}

/// How many calls of this kind the process has made into the kernel, as client and as server.
pub fn system_calls(kind: &str) -> u64 {
    counter("millrace_rdma_system_calls_total", kind)
}

/// A counter's value. A series is not exported until it is first used, and until then counts as zero.
fn counter(name: &str, kind: &str) -> u64 {
    let series = format!("{name}{{kind=\"{kind}\"}} ");
    let exported = metrics::render();
    exported.lines().find_map(|line| line.strip_prefix(&series)).map_or(0, |value| value.parse().unwrap())
}
