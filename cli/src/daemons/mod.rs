//! The processes that run in Kubernetes, one to a file. The chart and the operator write these command lines.

pub mod client;
pub mod csi;
pub mod etcd;
pub mod guard;
pub mod import;
pub mod offsite;
pub mod operator;
pub mod storage;

mod monitoring;
mod node;

use tokio_util::sync::CancellationToken;

/// Tells the operator that an erasure is done, by answering `/readyz` until the pod is stopped.
async fn report_erased(stop: &CancellationToken) {
    millrace_telemetry::set_ready(true);
    stop.cancelled().await;
}
