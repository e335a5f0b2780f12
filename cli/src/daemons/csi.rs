//! `millrace csi`: a node's CSI plugin.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use millrace_csi::server::{NodeConfig, serve_node};
use millrace_telemetry::metrics;
use tokio_util::sync::CancellationToken;

use super::monitoring::Monitoring;

#[derive(Args)]
pub struct Csi {
    /// This node's name
    #[arg(long)]
    node: String,
    /// The kubelet's folder, at the same path as on the host
    #[arg(long, value_name = "DIR")]
    kubelet_dir: PathBuf,
    /// The folder that holds a folder for each cluster's client daemon
    #[arg(long, value_name = "DIR")]
    run_dir: PathBuf,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Csi {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let Self { node, kubelet_dir, run_dir, monitoring } = self;
        metrics::identify(&node, None);
        monitoring.serve().await?;
        Ok(serve_node(NodeConfig { node, kubelet_dir, run_dir }, stop.cancelled()).await?)
    }
}
