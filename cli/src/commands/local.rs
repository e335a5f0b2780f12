//! `millrace local`: runs a pool on this machine, and mounts its default volume.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, value_parser};
use millrace_core::layout::Protection;
use millrace_local::{DEFAULT_VOLUME, DriveChoice, LocalPool, MAX_DRIVES, Options};
use millrace_metadata::server::DEFAULT_SESSION_TIMEOUT;
use millrace_storage_node::config::Timing;
use tokio_util::sync::CancellationToken;

use crate::options::{mount::MountOptions, s3, values};

#[derive(Args)]
pub struct Local {
    #[command(flatten)]
    pub client: MountOptions,
    /// Where to mount the volume "default"
    #[arg(long, value_name = "MNT")]
    mount: PathBuf,
    /// How many drive folders the pool has, each its own failure domain; raise it to add some [default: 6]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DRIVES)))]
    drives: Option<u32>,
    /// A new pool's data and parity cells in a stripe [default: 4+2]
    #[arg(long, value_name = "DATA+PARITY")]
    protection: Option<Protection>,
    /// In place of folders, format and use the blank block devices whose model matches
    #[arg(long, value_name = "GLOB", conflicts_with = "drives")]
    drive_model: Option<String>,
    /// In place of folders, format and use the blank block devices whose path matches
    #[arg(long, value_name = "GLOB", conflicts_with = "drives")]
    drive_path: Vec<String>,
    /// The address to serve on; RDMA needs that of an RDMA device
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    address: IpAddr,
    /// Encrypt the shards that travel over TCP
    #[arg(long)]
    data_tls: bool,
    /// How long a silent client keeps its locks and open files
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_SESSION_TIMEOUT.as_secs(), value_parser = value_parser!(u64).range(3..=3600))]
    session_timeout: u64,
    /// How often each drive verifies its shards
    #[arg(long, value_name = "DURATION", default_value = millrace_crds::cluster::DEFAULT_SCRUB_INTERVAL, value_parser = values::interval)]
    scrub_interval: Duration,
    /// How long deleted volumes, snapshots and Datasets are kept
    #[arg(long, value_name = "DURATION", default_value = millrace_crds::cluster::DEFAULT_TRASH_RETENTION, value_parser = values::interval)]
    trash_retention: Duration,
    #[command(flatten)]
    archive: s3::Archive,
}

impl Local {
    fn pool_options(self) -> Result<Options> {
        let has_devices = self.drive_model.is_some() || !self.drive_path.is_empty();
        let devices =
            has_devices.then_some(DriveChoice::Devices { model: self.drive_model, paths: self.drive_path });
        Ok(Options {
            drives: self.drives.map(DriveChoice::Folders).or(devices),
            protection: self.protection,
            address: self.address,
            transport: self.client.transport,
            data_tls: self.data_tls,
            archive: self.archive.open()?,
            timing: Timing {
                session_timeout: Duration::from_secs(self.session_timeout),
                scrub_interval: self.scrub_interval,
                trash_retention: self.trash_retention,
                ..Timing::default()
            },
        })
    }

    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let mount_point = self.client.prepare(&self.mount).await?;
        let state = self.client.state_dir();
        let transport = self.client.transport;
        let start = LocalPool::start(&state, self.pool_options()?);
        let Some(pool) = stop.run_until_cancelled(start).await.transpose()? else { return Ok(()) };
        millrace_telemetry::exit_on_panic();

        // It is pinned here, so that a mount which is still being served outlives the pool's stop.
        let mut mount = std::pin::pin!(mount_point.serve(DEFAULT_VOLUME, transport, stop));
        let outcome = tokio::select! {
            outcome = &mut mount => outcome,
            reason = pool.orphaned() => Err(reason),
        };
        pool.stop().await;
        outcome
    }
}
