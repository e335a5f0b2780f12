//! Starting one of a cluster's etcd members. The operator writes this command line.

use std::{net::SocketAddr, os::unix::process::CommandExt, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use millrace_engine::{etcd, etcd::bootstrap};
use millrace_protocol::etcd::EtcdMembers;
use millrace_transport::keys::{CA_FILE, CERTIFICATE_FILE, Keys, PRIVATE_KEY_FILE};
use tokio_util::sync::CancellationToken;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Member {
    /// This node's name
    #[arg(long)]
    node: String,
    /// The folder with the cluster's keys
    #[arg(long, value_name = "DIR")]
    keys: PathBuf,
    /// A file that names the members, as JSON
    #[arg(long, value_name = "FILE")]
    roster: PathBuf,
    /// Where the member keeps its data
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Serve /metrics and /health here
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: SocketAddr,
    /// Delete the member's data, and then only answer /readyz
    #[arg(long)]
    erase: bool,
}

impl Member {
    /// The roster and the keys are read each time, since the kubelet updates them in place.
    async fn prepare(&self, waited: Duration) -> Result<Vec<String>> {
        let roster: EtcdMembers =
            serde_json::from_slice(&std::fs::read(&self.roster).context("--roster")?).context("--roster")?;
        Ok(bootstrap::Bootstrap(roster)
            .prepare(&self.node, &self.data_dir, &Keys::load(&self.keys)?, waited)
            .await?)
    }

    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        if self.erase {
            bootstrap::erase(&self.data_dir).context("cannot erase the member's data")?;
            crate::daemons::serve_metrics(self.metrics_address).await?;
            millrace_telemetry::set_ready(true);
            stop.cancelled().await;
            return Ok(());
        }
        etcd::check_program()?;
        let prepare = async {
            let began = std::time::Instant::now();
            loop {
                match self.prepare(began.elapsed()).await {
                    Ok(flags) => return flags,
                    Err(error) => tracing::warn!("waiting to start etcd: {error:#}"),
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        };
        let Some(mut flags) = stop.run_until_cancelled(prepare).await else { return Ok(()) };
        flags.extend([
            "--logger=zap".into(),
            format!("--listen-metrics-urls=http://{}", self.metrics_address),
        ]);
        for side in ["", "peer-"] {
            let files = [
                ("cert-file", CERTIFICATE_FILE),
                ("key-file", PRIVATE_KEY_FILE),
                ("trusted-ca-file", CA_FILE),
            ];
            flags.extend(
                files.map(|(flag, file)| format!("--{side}{flag}={}", self.keys.join(file).display())),
            );
            flags.push(format!("--{side}client-cert-auth"));
        }
        Err(Command::new("etcd").args(flags).exec()).context("cannot run etcd")
    }
}
