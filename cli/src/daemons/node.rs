//! The flags that the storage daemon and the client daemon share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use millrace_telemetry::metrics;
use millrace_transport::{peers::Mode, rdma};

use super::monitoring::Monitoring;

#[derive(Args)]
pub struct Node {
    /// This node's name
    #[arg(long)]
    pub node: String,
    /// The folder with the cluster's keys
    #[arg(long, value_name = "DIR")]
    pub keys: PathBuf,
    /// The StorageCluster's name, as a label on every metric
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Auto, RDMA or TCP
    #[arg(long, env = "MILLRACE_TRANSPORT", default_value = "Auto")]
    pub transport: Mode,
    /// The DSCP of RDMA traffic, for a lossless RoCE fabric [default: the device's]
    #[arg(long, env = "MILLRACE_DSCP", value_parser = clap::value_parser!(u8).range(1..64))]
    dscp: Option<u8>,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Node {
    /// Sets the process up for its transport, and starts serving its probes and metrics.
    pub async fn prepare(&self) -> Result<()> {
        metrics::identify(&self.node, self.cluster.as_deref());
        if let Some(dscp) = self.dscp {
            rdma::set_dscp(dscp);
        }
        millrace_diagnostics::hardware::watch_node();
        self.monitoring.serve().await
    }
}
