//! The flags of the commands that mount a local pool's volume.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::Args;
use millrace_local::{
    StateDir,
    mount::{LocalTier, MountPoint},
};
use millrace_protocol::volume::parse_local_tier;
use millrace_telemetry::access::Access;
use millrace_transport::peers::Mode;

use crate::process;

#[derive(Args)]
pub struct MountOptions {
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// How to reach the drives: Auto, RDMA or TCP
    #[arg(long, default_value = "Auto")]
    pub transport: Mode,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    /// Write new files to this folder first, and drain them to the pool; until then it has their only copy
    #[arg(long, value_name = "DIR")]
    local_tier: Option<PathBuf>,
    /// The most that the volume may have there
    #[arg(long, value_name = "SIZE", default_value = "100Gi", value_parser = parse_local_tier, requires = "local_tier")]
    local_tier_size: u64,
}

impl MountOptions {
    pub fn state_dir(&self) -> StateDir {
        StateDir(self.state.clone())
    }

    /// Makes `folder` ready to be mounted on, and the process ready to serve it.
    pub async fn prepare(&self, folder: &Path) -> Result<MountPoint> {
        let local_tier =
            self.local_tier.clone().map(|folder| LocalTier { folder, limit_bytes: self.local_tier_size });
        let mount_point = MountPoint::prepare(self.state_dir(), folder, local_tier)?;
        if let Some(address) = self.metrics_address {
            process::serve_probes(address, Access::Anyone).await?;
            millrace_diagnostics::hardware::watch_node();
        }
        Ok(mount_point)
    }
}
