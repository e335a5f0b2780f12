//! The RDMA transport. Every test here needs a device, whose address is in `VM_ADDR`: `make test-rdma` runs them in a
//! VM with Soft-RoCE.
//!
//! They must run one at a time, because some read the process's metrics, and one changes the device's addresses.
#![cfg(test)]

mod costs;
mod faults;
#[path = "../shared/mod.rs"]
mod shared;
mod support;

use millrace_core::endpoint::TransportKind;
use millrace_transport::{rdma::Rdma, tcp::Tcp};

use crate::{
    shared::{bed::Bed, suite},
    support::device_ip,
};

suite!(rdma, Bed::new(Rdma, device_ip()), #[ignore = "needs an RDMA device: make test-rdma"]);

#[tokio::test]
#[ignore = "needs an RDMA device: make test-rdma"]
async fn auto_chooses_for_each_peer() {
    assert_eq!(Bed::new(Rdma, device_ip()).await.auto_choice().await, [TransportKind::Rdma]);
    assert_eq!(Bed::new(Tcp::default(), device_ip()).await.auto_choice().await, [TransportKind::Tcp]);
}
